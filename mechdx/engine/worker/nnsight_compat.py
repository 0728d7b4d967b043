"""The one module that touches nnsight's private parts, with the workarounds that nnsight 0.8 needs.

A function travels to an NDIF server with the globals that it names, and with nothing else of its module. So the
names that only the client uses may be missing from the server's nnsight.

NDIF's sandbox runs a job in a process of its own, which is sent copies of the model's values.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from nnsight.intervention.eproperty import WriteBack
from nnsight.intervention.interleaver import EarlyStopException, Event, Interleaver, Mediator, OutOfOrderError
from nnsight.intervention.source import NO_SKIP, STATE, Controller, State
from nnsight.intervention.source import _framework_forward as has_framework_forward
from nnsight.intervention.tracer import InterleavingTracer, Invoker
from nnsight.tracing.tracer import WithBlockNotFoundError

if TYPE_CHECKING:
    from torch import Tensor

    from mechdx.engine.worker.types import Envoy, Tracer

__all__ = [
    "NO_SKIP",
    "STATE",
    "Controller",
    "InterleavingTracer",
    "Invoker",
    "OutOfOrderError",
    "State",
    "WithBlockNotFoundError",
    "add_child_envoy",
    "batcher_of",
    "child_envoy",
    "envoy_of",
    "forget_pending_read",
    "has_framework_forward",
    "has_passed",
    "is_tracing",
    "keep_write_backs",
    "noted_by_any",
    "noted_output",
    "observe_values",
    "occurrence_of",
    "pending_write_back",
    "release",
    "set_step",
    "set_write_back",
    "stop",
    "torch_module",
    "worker_notes",
]


def torch_module(envoy: Envoy) -> Any:
    """Return the torch module that an envoy wraps."""
    return envoy._module


def child_envoy(envoy: Envoy, name: str) -> Envoy:
    """Return an envoy's child. nnsight renames those whose names it uses itself."""
    return getattr(envoy, f"E_{name}" if name in ("input", "inputs", "output", "source") else name)


def add_child_envoy(envoy: Envoy, name: str, module: Any) -> None:
    """Give an envoy a child that wraps `module`. The torch model gets no such child."""
    envoy._wrap_envoy(name, module)


def envoy_of(root: Envoy, module: Any) -> Envoy:
    """Return the envoy that wraps one of the model's modules, or `root` if there is none."""
    return root.interleaver.envoys.get(id(module), root)


def is_tracing(root: Envoy) -> bool:
    """Return whether a trace of the model is running."""
    return bool(root.interleaver.interleaving)


def batcher_of(root: Envoy) -> Any:
    """Return the object that divides the running trace's batch among its invokes."""
    return root.interleaver.batcher


def occurrence_of(location: str) -> int:
    """Return which of the model's visits to `location` the running trace is at: the step, in a generation."""
    occurrence: int = Mediator.current(location).wanted(location)
    return occurrence


def set_step(step: int) -> None:
    """Make the running trace's next reads and writes those of this step of a generation."""
    Mediator.current("an edited model").iteration = step


def observe_values(tracer: Tracer, observe: Callable[..., Any], modules: Sequence[Envoy], **options: Any) -> None:
    """Have `observe` called with the values of `modules`. `options` are those of `tracer.cache`.

    A cache is the one way to be told of values without knowing their order, in a sandbox too.
    """
    tracer.cache(modules=modules, device=None, detach=False, **options)._cache._record = observe


def forget_pending_read() -> None:
    """Call this between two `observe_values`: a sandbox takes the first one's cache for a read."""
    Mediator.current("the probe").pending = None


def pending_write_back(name: str, location: str) -> Any:
    """Return the write-back of the value `name`, if it was handed out and has not gone back into the model yet.

    Its `view` is the tensor that was handed out, and its `fn` makes what the model gets.
    """
    mediator = Mediator.current(location)
    pending = mediator.transform
    if pending and pending.key == (name, location, mediator.wanted(location)):
        return pending
    return None


def set_write_back(name: str, location: str, occurrence: int, value: Tensor, pack: Callable[[], Any]) -> None:
    """Hand out `value`, and have `pack()` go into the model at `location` when the trace moves on."""
    Mediator.current(location).transform = WriteBack(pack, value, name, location, occurrence)


def noted_output(envoy: Envoy, location: str) -> Any:
    """Return the output of a module that runs before `location`. It is kept, so it can be asked for again there."""
    mediator = Mediator.current(location)
    key = (envoy.path, mediator.wanted(location))
    if vars(mediator).get("noted", [None])[0] != key:
        mediator.noted = (key, envoy.output)
    return mediator.noted[1]


def worker_notes() -> dict[Any, Any]:
    """Return a dict that belongs to the running trace's body, or to its running invoke."""
    notes: dict[Any, Any] = vars(Mediator.current("a standard name")).setdefault("notes", {})
    return notes


def noted_by_any(key: Any) -> Any:
    """Return the latest of the running trace's `worker_notes` under a key, whoever made it; None if there is none.

    An edited model's edits are made by a worker of their own, on the whole batch. An invoke gets its own rows.
    """
    own = Mediator.current("a standard name")
    if key in worker_notes():
        return worker_notes()[key]
    for mediator in reversed(own.interleaver.mediators):
        if mediator.batch_group is None and key in vars(mediator).get("notes", ()):
            batcher = own.interleaver.batcher
            return mediator.notes[key] if batcher is None else batcher.narrow(mediator.notes[key], own.batch_group)
    return None


def has_passed(location: str, occurrence: int) -> bool:
    """Return whether the model has gone past this visit to a location."""
    return bool(Mediator.current(location).occurrence(location) > occurrence)


def stop(root: Envoy, tracer: Tracer) -> None:
    """End a pass early; call `release` after it. The sandbox loses step with the model after a stop, so it runs on."""
    if type(root.interleaver) is Interleaver:
        try:
            tracer.stop()
        except EarlyStopException as stopping:
            tracer.stopping = stopping
            raise


def release(tracer: Tracer) -> None:
    """Break the cycle between a stopped pass's exception and its frames.

    They hold every caller's tensors, and would until Python's next full collection.
    """
    if stopping := tracer.__dict__.pop("stopping", None):
        stopping.__traceback__ = stopping.__context__ = None
        vars(stopping).clear()


def keep_write_backs() -> None:
    """Make the sandbox write a handed-out value back when a trace moves on, as nnsight itself does.

    The sandbox's `Mediator.event` leaves that step out, so edits would be lost without an error. It is put back in
    the job's own process, which ends with the job.
    """
    event = Mediator.event.__func__
    if "flush" not in event.__code__.co_names:

        def flushing_event(cls, *args):  # type: ignore[no-untyped-def]  # annotations would not travel
            cls.current(args[1]).flush()
            return event(cls, *args)

        Mediator.flush = lambda mediator: _write_back(event, mediator)
        Mediator.event = classmethod(flushing_event)


def _write_back(event: Callable[..., Any], mediator: Any) -> None:
    pending = mediator.transform
    if pending is not None:
        mediator.transform = None
        step = mediator.iteration
        mediator.iteration = None  # the value goes to where the model stands, whichever step comes next
        event(Mediator, Event.SWAP, pending.location, pending.fn())
        mediator.iteration = step


def _let_anyio_coexist() -> None:
    """Let anyio be imported: nnsight gives every object a `save` method, and anyio refuses unannotated members."""
    try:
        from anyio import TypedAttributeSet
    except ImportError:
        return
    check = TypedAttributeSet.__init_subclass__.__func__  # type: ignore[attr-defined]

    def allowing_save(cls: type) -> None:
        cls.__annotations__ = {**cls.__annotations__, "save": Any}
        check(cls)

    TypedAttributeSet.__init_subclass__ = classmethod(allowing_save)  # type: ignore[assignment, method-assign]


_let_anyio_coexist()
