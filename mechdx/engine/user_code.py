"""The user's own code on a model: hooks, replaced `forward`s and wrappers, and how a trace comes to see their work.

nnsight hands a module's values to a trace from inside its `forward`. That is before the module's hooks have run, and
not at all once the `forward` is replaced. So while mechdx uses the model, such a module's output is handed over where
its caller receives it. The call of the whole model is in the same way the call of the wrapper that the user handed in.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from mechdx.core.digest import is_library
from mechdx.engine.worker.nnsight_compat import (
    NO_SKIP,
    STATE,
    Controller,
    State,
    add_child_envoy,
    envoy_of,
    has_framework_forward,
    torch_module,
)
from mechdx.engine.worker.types import Envoy

BEFORE_HOOKS = "before_hooks"
"""A stand-in child of a hooked layer, through which its own output passes. There the layer's parts still add up."""

_LIBRARIES = ("accelerate", "nnsight", "peft", "torch", "transformer_lens", "transformers")
_ABSENT = object()


def user_code(module: nn.Module) -> list[Callable[..., Any]]:
    """Return the user's hooks on this module, global ones included, and a `forward` that replaces its own."""
    code = user_hooks(module)
    forward = _replaced_forward(module)
    if forward and is_users(forward):
        code.append(forward)
    return code


def runs_user_code(module: nn.Module) -> bool:
    """Return whether a module has `user_code`, or a class whose `forward` is of neither a library nor a checkpoint."""
    home = _home_package(type(module).forward)
    return bool(user_code(module)) or not (is_library(home) or home in (*_LIBRARIES, "transformers_modules"))


def is_users(function: Any) -> bool:
    """Return whether a function comes from outside the libraries that models are made of."""
    return _home_package(function) not in _LIBRARIES


def user_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """Return the forward hooks and pre-hooks on a module, except those by which transformers collects outputs."""
    shared = torch.nn.modules.module
    tables = (
        shared._global_forward_pre_hooks,
        shared._global_forward_hooks,
        module._forward_pre_hooks,
        module._forward_hooks,
    )
    return [hook for table in tables for hook in table.values() if _home_package(hook) != "transformers"]


def _replaced_forward(module: nn.Module) -> Any:
    """Return the `forward` that was set on this very module, before or after nnsight wrapped it; or None."""
    forward = vars(module).get("forward")
    if not isinstance(forward, Controller):
        return forward
    return None if forward.state.original is type(module).forward else forward.state.original


def _home_package(function: Any) -> str:
    """Return the package where a function was written.

    Its globals tell: `functools.wraps` copies a function's `__module__`, but not those.
    """
    function = function.func if isinstance(function, partial) else function
    home = getattr(function, "__globals__", {}).get("__name__") or getattr(function, "__module__", None)
    return str(home).partition(".")[0]


def follow_classes(model: nn.Module) -> None:
    """Point nnsight at the present `forward` of each module's class.

    Left alone, it keeps calling the one that the class had when the module was wrapped.
    """
    for module in model.modules():
        controller = vars(module).get("forward")
        if not isinstance(controller, Controller):
            continue
        state = controller.state
        forward = type(module).forward
        wraps_class_forward = state.original is controller.__wrapped__
        if wraps_class_forward and controller.__wrapped__ is not forward:
            controller.__wrapped__ = state.original = state.body = forward
            state.sourced = False
            state.compiled = None


def add_stand_ins(root: Envoy) -> None:
    """Give each hooked layer of an nnsight model its `BEFORE_HOOKS`. The torch model gets no such child."""
    for stack in root.modules(lambda envoy: isinstance(torch_module(envoy), nn.ModuleList)):
        for layer in stack:
            if user_code(torch_module(layer)):
                add_child_envoy(layer, BEFORE_HOOKS, nn.Identity())


@contextmanager
def seen_by_traces(root: Envoy, wrapper: nn.Module | None) -> Iterator[None]:
    """Make traces of `root` read what the user's code returns. Afterwards the modules are left as they were."""
    with ExitStack() as stack:
        for module in torch_module(root).modules():
            call = module._call_impl
            if module is torch_module(root) and wrapper is not None:
                call = partial(_call_eagerly, wrapper)
            elif not (user_hooks(module) or _lost_controller(module) or module._compiled_call_impl):
                continue
            if STATE not in vars(module):
                continue
            stand_in = vars(envoy_of(root, module)).get(BEFORE_HOOKS)
            if stand_in is not None:
                stack.enter_context(_temporary_attribute(module, BEFORE_HOOKS, torch_module(stand_in)))
            stack.enter_context(
                _temporary_attribute(module, "_compiled_call_impl", partial(_call_with_hooks, module, call, stand_in))
            )
        yield


def _lost_controller(module: nn.Module) -> bool:
    """Return whether the module's `forward` was replaced by one that does not go through nnsight."""
    forward = vars(module).get("forward")
    return not isinstance(forward, Controller) and (is_users(forward) or not has_framework_forward(module))


def _call_eagerly(wrapper: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Call a wrapper with compilation off, since a compiled graph has no modules to stop at."""
    with torch.compiler.set_stance("force_eager"):
        return wrapper(*args, **kwargs)


def _call_with_hooks(
    module: nn.Module, call: Callable[..., Any], stand_in: Envoy | None, /, *args: Any, **kwargs: Any
) -> Any:
    """Call a module with its hooks, and only then hand its output to the trace.

    It is installed as the module's `_compiled_call_impl`, which torch calls in place of its own `_call_impl`.
    """
    state = vars(module)[STATE]
    if isinstance(state, _SilencedState):  # its wrapper calls it, or the body of a trace does
        return module._call_impl(*args, **kwargs)
    state.__class__ = _SilencedState
    try:
        with _temporary_attribute(module, "forward", _InputController(module, state, stand_in)):
            output = call(*args, **kwargs)
    finally:
        state.__class__ = State
    interleaver, _, locations = state.active()
    if interleaver is None:
        return output
    _, _, output_location = locations
    return interleaver.handle(output_location, output)


class _SilencedState(State):  # type: ignore[misc]
    """Makes nnsight's controller, which a user's `forward` may still call, hand its values to no one."""

    __slots__ = ()

    def active(self) -> tuple[Any, Any, tuple[str, ...]]:
        interleaver, path, _ = State.active(self)
        return interleaver, path, ("unheard.input", "unheard.skip", "unheard.output")


class _InputController(Controller):  # type: ignore[misc]
    """The first half of a controller's work: it hands over the input as the pre-hooks left it, and obeys a skip."""

    def __init__(self, module: nn.Module, state: Any, stand_in: Envoy | None) -> None:
        Controller.__init__(self, module, state)
        self.forward = module.forward
        self.stand_in = stand_in

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        interleaver, _, locations = State.active(self.state)
        if interleaver is None:
            return self.forward(*args, **kwargs)
        input_location, skip_location, _ = locations
        args, kwargs = interleaver.handle(input_location, (args, kwargs))
        output = interleaver.handle(skip_location, NO_SKIP)
        if output is NO_SKIP:
            output = self.forward(*args, **kwargs)
        if self.stand_in is not None:
            torch_module(self.stand_in).forward(output[0] if isinstance(output, tuple | list) else output)
        return output


@contextmanager
def _temporary_attribute(module: nn.Module, name: str, value: Any) -> Iterator[None]:
    """Set an attribute within the block, bypassing torch's registry of children."""
    attributes = vars(module)
    before = attributes.get(name, _ABSENT)
    attributes[name] = value
    try:
        yield
    finally:
        if before is _ABSENT:
            del attributes[name]
        else:
            attributes[name] = before
