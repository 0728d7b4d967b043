"""A short run that records, in order, what goes into and comes out of every module."""

from __future__ import annotations

import inspect
import re
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from nnsight.intervention.interleaver import Mediator
from torch import Tensor, nn

from mechdx.engine.graph.sites import main_input

_ROUTER = re.compile(r"gate|router|gating|router_gate")


@dataclass
class Event:
    """The first time that a module, or an operation in its source, was entered or left."""

    path: str
    at: str
    op: str | None
    order: int
    value: Tensor | None
    """The main tensor, in float32 on the CPU, if it is a floating one."""
    others: dict[int | str, Tensor]
    """An input's other floating tensors, by position or keyword."""
    arity: int | None
    """The length of an output that is a tuple."""
    times: int = 1

    def within(self, path: str) -> bool:
        return not path or self.path == path or self.path.startswith(f"{path}.")

    @property
    def site(self) -> dict[str, Any]:
        return {"path": self.path, "at": self.at, **({"op": self.op} if self.op else {})}


Recording = dict[tuple[str, str | None, str], Event]


def record(root: Any, inputs: dict[str, Any], replace: dict[str, Tensor] | None = None) -> Recording:
    """Run the model once. `replace` gives modules, in the order of execution, another input."""
    events: Recording = {}

    def observe(key: tuple[str, str | None, str], served: Any) -> None:
        if key in events:
            events[key].times += 1
            return
        others, arity = {}, None
        if key[2] == "input":
            main = main_input(*served)
            named = [*enumerate(served[0]), *served[1].items()]
            others = {name: _kept(value) for name, value in named if _floating(value) and value is not main}
        else:
            arity = len(served) if isinstance(served, tuple | list) else None
            main = served.get("logits", next(iter(served.values()), None)) if isinstance(served, dict) else served
            main = served[0] if arity else main
        value = _kept(main) if _floating(main) else None
        events[key] = Event(key[0], key[2], key[1], len(events), value, others, arity)

    watched = _locations(root)
    observer = SimpleNamespace(subscriptions=lambda: watched, observe_selected=observe)
    with torch.no_grad():  # noqa: SIM117 - nnsight reads a trace's source, and needs the `with` to itself
        with root.trace(**inputs, use_cache=False):
            Mediator.current("the probe").caches.append(observer)
            for path, value in (replace or {}).items():
                module = root.get(path)
                module.input = value.to(module.input)
    return events


def is_attention_call(op: str | None) -> bool:
    return bool(op and re.fullmatch(r"attention_interface_\d+", op))


def is_router(path: str, model: nn.Module) -> bool:
    """A gate that has experts beside it."""
    parent, _, name = path.rpartition(".")
    if not _ROUTER.fullmatch(name):
        return False
    return any(
        "expert" in type(sibling).__name__.lower() + n for n, sibling in model.get_submodule(parent).named_children()
    )


def _locations(root: Any) -> dict[str, tuple[str, str | None, str]]:
    """Every module's input and output; the attention calls; and the operations inside routers."""
    watched: dict[str, tuple[str, str | None, str]] = {}
    for envoy in root.modules():
        path, module = envoy.path.removeprefix(root.path).lstrip("."), envoy._module
        if path == "generator" or path.startswith("generator."):  # nnsight's own
            continue
        watched |= {f"{envoy.path}.{at}": (path, None, at) for at in ("input", "output")}
        code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
        if code and "attention_interface" in code.co_varnames:
            ops = [op for op in envoy.source.names if is_attention_call(op)]
        elif type(module) is not nn.Linear and is_router(path, root._module):
            ops = list(envoy.source.names)
        else:
            continue
        watched |= {f"{envoy.path}.source.{op}.output": (path, op, "output") for op in ops}
    return watched


def _floating(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and not value.is_meta


def _kept(value: Tensor) -> Tensor:
    return value.detach().to("cpu", torch.float32, copy=True)
