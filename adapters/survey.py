"""The first run of a model with stacks, which shows which of its modules are a stack's layers."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from mechdx.core.errors import MechdxError
from mechdx.engine.worker.nnsight_compat import torch_module
from mechdx.engine.worker.stacks import ARGUMENT

from .probe import Side, record

if TYPE_CHECKING:
    from mechdx.engine.worker.types import Envoy, ModelInputs

Part = Callable[[str], bool]
"""Says by a module's path whether it belongs to some part of a model."""


class Untraceable(Exception):
    """Says why a stack has no layout, in words that follow "it cannot be traced:"."""


class Survey:
    """One run of a model, with the input and the output of every module that is in a list.

    Args:
        root: The nnsight model.
        inputs: An input of one row, as `worker.stacks` takes it.
    """

    def __init__(self, root: Envoy, inputs: ModelInputs) -> None:
        self.root = root
        self.model = torch_module(root)
        self.inputs = inputs
        takes_cache = "use_cache" in inspect.signature(type(self.model).forward).parameters
        self.options = {"use_cache": False} if takes_cache or self.model.can_generate() else {}
        own = {name.removeprefix(ARGUMENT): value for name, value in inputs.items() if name.startswith(ARGUMENT)}
        self.arguments: ModelInputs = own | self.options
        lists = {
            path: _members(path, module)
            for path, module in self.model.named_modules()
            if isinstance(module, nn.ModuleList | nn.Sequential)
        }
        listed = {member for members in lists.values() for member in members}
        with _keeping_its_modules(self.model):
            self.events = record(root, self.arguments, only=listed.__contains__)
        self._lists = {path: ran for path, members in lists.items() if (ran := self._in_order(members))}

    def layers_of(self, part: Part) -> list[str]:
        """Return the modules of the largest list in a part of the model, and those like them in lists beside it.

        They are in the order of execution, and each has run once, from a tensor to a tensor.
        """
        largest = self.largest_list(part)
        if not largest:
            raise Untraceable("it calls no list of layers")
        classes = {type(self.model.get_submodule(layer)) for layer in largest} - {nn.Sequential}
        alike = {
            member
            for path, members in self._lists.items()
            if part(path) and not any(inside(layer)(path) for layer in largest)
            for member in members
            if type(self.model.get_submodule(member)) in classes
        }
        layers = self._in_order([*{*largest, *alike}])
        for layer in layers:
            if (times := self.events[layer, None, "input"].times) > 1:
                raise Untraceable(f"one layer, {layer!r}, runs {times} times with the same weights")
        return layers

    def largest_list(self, part: Part) -> list[str]:
        """Return the modules that ran, in order, of the list with the most weights in a part of the model."""
        return max((members for path, members in self._lists.items() if part(path)), key=self._size, default=[])

    def value(self, layer: str, side: Side) -> Tensor | None:
        """Return the tensor that a module took or gave, if it ran once and there was one."""
        event = self.events.get((layer, None, side))
        return event.value if event and event.times == 1 else None

    def is_one_sequence(self, layers: list[str]) -> bool:
        """Return whether all these layers take and give a sequence of one and the same shape."""
        values = [self.value(layer, side) for layer in layers for side in ("input", "output")]
        shapes = {() if value is None else value.shape for value in values}
        return len(shapes) == 1 and len(shapes.pop()) in (2, 3)

    def require_one_stream(self, layers: list[str]) -> None:
        """Raise unless the sequence that these layers take and give is the residual stream, and the only one."""
        gaps = [(self.events[a, None, "output"], self.events[b, None, "input"]) for a, b in pairwise(layers)]
        for given, taken in gaps:
            earlier = self.events[given.path, None, "input"].others
            for name, other in taken.others.items():
                is_like_residual = taken.value is not None and other.shape == taken.value.shape
                if given.hands_on and is_like_residual and not _equal(other, earlier.get(name)):
                    raise Untraceable("its layers pass on two residual streams")
        if gaps and not any(_equal(given.value, taken.value) for given, taken in gaps):
            raise Untraceable(
                f"no module is a whole layer: those in {layers[0].rpartition('.')[0]!r} do not take each other's output"
            )

    def n_positions(self, layer: str) -> int:
        """Return the number of positions of the sequence that a layer takes."""
        value = self.value(layer, "input")
        assert value is not None
        return value.shape[:-1].numel()

    def logits(self, replace: dict[str, Tensor] | None = None, **arguments: Any) -> Tensor:
        """Run the model again, with these inputs of modules and these other arguments, and return its logits."""
        events = record(self.root, self.arguments | arguments, replace, only=lambda path: not path)
        output = events["", None, "output"]
        if output.value is None or "logits" not in output.keys:
            raise Untraceable("its output has no `logits`")
        return output.value

    def _in_order(self, paths: list[str]) -> list[str]:
        ran = [path for path in paths if (path, None, "input") in self.events]
        return sorted(ran, key=lambda path: self.events[path, None, "input"].order)

    def _size(self, layers: list[str]) -> int:
        return sum(weight.numel() for layer in layers for weight in self.model.get_submodule(layer).parameters())


def inside(path: str) -> Part:
    """Return the part of a model that is the module at `path`."""
    return lambda other: not path or other == path or other.startswith(f"{path}.")


def _members(path: str, modules: nn.Module) -> list[str]:
    """Return the paths of a list's modules. A list in it, which cannot be called, stands for its own."""
    members = []
    for name, child in modules.named_children():
        members += _members(f"{path}.{name}", child) if isinstance(child, nn.ModuleList) else [f"{path}.{name}"]
    return members


def _equal(a: Tensor | None, b: Tensor | None) -> bool:
    return a is not None and b is not None and torch.equal(a, b)


@contextmanager
def _keeping_its_modules(model: nn.Module) -> Iterator[None]:
    """Put back, and refuse, a model that rebuilds itself in a run. BigBird does, for good, on a short text."""
    before = {
        module: (dict(module._modules), {name: value for name, value in vars(module).items() if isinstance(value, str)})
        for module in model.modules()
    }
    yield
    if all(module._modules == children for module, (children, _) in before.items()):
        return
    for module, (children, settings) in before.items():
        module._modules.update(children)
        vars(module).update(settings)
    raise MechdxError(
        f"{type(model).__name__} cannot be traced: it replaces some of its own modules when an input is short. "
        "Load it in the form that it takes then, as with attention_type='original_full'."
    )
