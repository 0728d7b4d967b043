"""Probing runs: short passes that record, in order, what goes into and comes out of every module."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from math import prod
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor, nn

from mechdx.engine.worker.executor import apply
from mechdx.engine.worker.nnsight_compat import forget_pending_read, observe_values, stop, torch_module
from mechdx.engine.worker.sites import main_input

if TYPE_CHECKING:
    from mechdx.engine.worker.types import Envoy, ModelInputs, ResolvedSite

Side = Literal["input", "output"]
EventKey = tuple[str, str | None, Side]
"""A module's path, the name of an operation in its source or None, and the side."""

Length = tuple[int, int]
"""A stack's number of positions, and how many of the last ones are padding that the model has added."""

NUDGED = -3
"""The position that the nudged run changes at the entry of every layer."""

WINDOW = 7
"""The positions that a probe looks at. Of a longer input, they are the last."""

_ROUTER = re.compile(r"gate|router|gating|router_gate")


class Event:
    """The first time that a module, or an operation in its source, was entered or left.

    A tensor that has the positions of `length` is cut down to the last `WINDOW` before the padding.
    """

    def __init__(self, key: EventKey, order: int, served: Any, length: Length = (0, 0)) -> None:
        self.path, self.op, self.at = key
        self.order = order
        self.times = 1
        """How often it happened in the run."""
        self.others: dict[int | str, Tensor] = {}
        """An input's other floating tensors, by position or keyword."""
        self.arity: int | None = None
        """The length of an output that is a tuple."""
        self.n_arguments = 0
        """How many arguments an input has by position."""
        self.keys = list(served) if isinstance(served, dict) else []
        """Those of an output that is a dict."""
        self.hands_on = False
        """Whether an output has further floating tensors."""
        if self.at == "input":
            args, kwargs = served
            self.n_arguments = len(args)
            main = main_input(args, kwargs)
            named = [*enumerate(args), *kwargs.items()]
            self.others = {name: _cpu_copy(value, length) for name, value in named[1:] if _is_floating(value)}
        elif isinstance(served, tuple | list):
            self.arity = len(served)
            self.hands_on = any(map(_is_floating, served[1:]))
            main = next(iter(served), None)
        elif isinstance(served, dict):
            main = served.get("logits", next(iter(served.values()), None))
        else:
            main = served
        self.value = _cpu_copy(main, length) if _is_floating(main) else None
        """The main tensor, in float32 on the CPU, if it is a floating one."""
        self.shape: tuple[int, ...] = tuple(getattr(main, "shape", ()))
        """The main tensor's, before it was cut."""
        self.position_first = len(self.shape) == 3 and length[0] > 1 and self.shape[:2] == (length[0], 1)
        self.padded = bool(length[1]) and length[0] in self.shape[:2]
        self.dtype: Any = getattr(main, "dtype", None)
        self.device: Any = getattr(main, "device", None)

    def within(self, path: str) -> bool:
        """Return whether it happened in the module at `path`, or in one inside that."""
        return not path or self.path == path or self.path.startswith(f"{path}.")

    def site(self, name: str) -> ResolvedSite:
        """Return the place where it happened, as a site with this name."""
        site: ResolvedSite = {"name": name, "path": self.path, "at": self.at}
        if self.op:
            site["op"] = self.op
        if self.position_first:
            site["position_first"] = True
        if self.padded:
            site["padded"] = True
        return site


Recording = dict[EventKey, Event]


class Probes:
    """The three runs from which a layout is read.

    `plain` is the model's own. In `nudged`, each layer got its plain input except at the position `NUDGED`. In
    `retokenized`, the token at that position is another. `length` counts the tokens, and `eps` is the rounding of
    the model's dtype.
    """

    has_source = False
    """Whether the layers are a decoder's that reads an encoder."""
    is_decoder_only = True

    def __init__(
        self, model: nn.Module, plain: Recording, nudged: Recording, retokenized: Recording, length: int, eps: float
    ) -> None:
        self.model = model
        self.plain = plain
        self.nudged = nudged
        self.retokenized = retokenized
        self.length = length
        self.eps = eps

    def rows(self, event: Event) -> Tensor | None:
        """Return the event's value as [position, feature], if it has one row for each position."""
        value = event.value
        if value is None or value.shape[:-1] not in ((1, self.length), (self.length,)):
            return None
        return value.reshape(self.length, -1)

    def nudge_has_spread(self, event: Event) -> bool:
        """Return whether, at this event, the nudge had reached later positions."""
        counterpart = self.nudged.get((event.path, event.op, event.at))
        if counterpart is None:
            return False
        plain, nudged = self.rows(event), self.rows(counterpart)
        if plain is None or nudged is None or plain.shape != nudged.shape:
            return False
        return bool((plain - nudged)[NUDGED + 1 :].abs().max() > 1e-6 * plain[NUDGED + 1 :].abs().max())


def record(
    root: Envoy,
    inputs: ModelInputs,
    replace: dict[str, Tensor] | None = None,
    only: Callable[[str], bool] | None = None,
    length: Length = (0, 0),
    until: str | None = None,
) -> Recording:
    """Run the model once and return its events.

    Args:
        root: The nnsight model.
        inputs: Its arguments.
        replace: Gives modules, in the order of execution, another input.
        only: Says by a module's path whether to record it. By default all are.
        length: As `Event` takes it.
        until: The path of a module after which the run stops.
    """
    events: Recording = {}
    modules, ops = apply(root, _what_to_record, root, only)

    def observe(source: str, at: str, served: Any) -> None:
        path, _, op = source.removeprefix(root.path).lstrip(".").partition(".source.")
        key: EventKey = (path, op or None, "output" if at == "output" else "input")
        if key in events:
            events[key].times += 1
        else:
            events[key] = Event(key, len(events), served, length)

    with torch.no_grad():  # noqa: SIM117 - nnsight reads a trace's source, and needs the `with` to itself
        with root.trace(**inputs) as tracer:
            observe_values(tracer, observe, modules + ops)
            forget_pending_read()
            observe_values(tracer, observe, modules, include_output=False, include_inputs=True)
            for path, value in (replace or {}).items():
                module = root.get(path)
                module.input = value.to(module.input)
            if until is not None:
                root.get(until).output  # noqa: B018 - asking for it waits for it
                stop(root, tracer)
    return events


def is_attention_call(op: str | None) -> bool:
    """Return whether an operation is transformers' call of its attention implementation."""
    return bool(op and re.fullmatch(r"attention_interface_\d+", op))


def is_router(path: str, model: nn.Module) -> bool:
    """Return whether the module at `path` is a gate that has experts beside it."""
    parent, _, name = path.rpartition(".")
    if not _ROUTER.fullmatch(name):
        return False
    siblings = model.get_submodule(parent).named_children()
    return any("expert" in type(sibling).__name__.lower() + sibling_name for sibling_name, sibling in siblings)


def _what_to_record(root: Envoy, only: Callable[[str], bool] | None) -> tuple[list[str], list[str]]:
    """Return the nnsight paths of every module; and of the attention calls and the operations inside routers."""
    modules, ops = [], []
    for envoy in root.modules():
        path = envoy.path.removeprefix(root.path).lstrip(".")
        module = torch_module(envoy)
        if path == "generator" or path.startswith("generator."):  # nnsight's own
            continue
        if only is not None and not only(path):
            continue
        modules.append(envoy.path)
        code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
        if code and "attention_interface" in code.co_varnames:
            ops += [f"{envoy.path}.source.{op}" for op in envoy.source.names if is_attention_call(op)]
        elif type(module) is not nn.Linear and is_router(path, torch_module(root)):
            ops += [f"{envoy.path}.source.{op}" for op in envoy.source.names]
    return modules, ops


def _is_floating(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and not value.is_meta


def _cpu_copy(value: Tensor, length: Length) -> Tensor:
    n_positions, n_padding = length
    if n_positions and value.ndim > 2 and prod(value.shape[:2]) == n_positions:
        value = value.flatten(0, 1)[None, : n_positions - n_padding][:, -WINDOW:]
    elif n_positions and value.ndim > 1 and len(value) == n_positions:
        value = value[: n_positions - n_padding][-WINDOW:]
    return value.detach().to("cpu", torch.float32, copy=True)
