"""Follows the user's own model object: what is known about it lasts only as long as it stays the same."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from nnsight import Envoy
from torch import nn

from mechdx.engine.added_sites import keep_module_sites
from mechdx.engine.tower_outputs import TowerOutputs
from mechdx.engine.user_code import runs_user_code, seen_by_traces, user_code, user_hooks
from mechdx.engine.worker.nnsight_compat import torch_module
from mechdx.engine.worker.types import Layout

_SCALARS = frozenset({bool, int, float, str, type(None)})
_BOOKKEEPING = frozenset(vars(nn.Module())) | {"_persistent_id", "_output_capturing_hooks_installed"}
"""Attributes that torch, nnsight and transformers keep on a module for themselves."""


@dataclass
class Opened:
    """A model made ready for traces, with all that is known of it in its present state."""

    root: Any
    """The nnsight model."""
    layout: Layout
    wrapper: nn.Module | None = None
    """What the user calls, if that is not the root's own module: a PEFT or a compiled model."""
    lens: Any = None
    """The TransformerLens model that the root stands for."""
    reference: tuple[torch.Tensor, torch.Tensor] | None = None
    """If the model was converted, some token ids and the original's logits for them."""
    proofs: dict[str, dict[Any, Any]] = field(default_factory=dict)
    """The tables of `Checks`."""
    tower_outputs: TowerOutputs | None = None
    """What its towers have made, if that may be kept."""


class Live:
    """Watches a model for changes, and opens it again after one. A model and its edited twins share one.

    Args:
        open_model: Wraps the model and finds its layout. It is given the last root if no module has been swapped
            since, so that envoys which the user holds stay good.
        watched: The objects that the user holds. A model on a server has none.
    """

    _opened: Opened

    def __init__(self, open_model: Callable[[Any], Opened], watched: Sequence[Any] = ()) -> None:
        self._open = open_model
        self._watched = list(watched)
        self._depth = 0
        self._tree: list[tuple[str, nn.Module]] = []
        self.remembered: dict[Any, Any] = {}
        """What was computed from the weights. A write to their `.data` leaves no mark, so it lasts for one call."""
        self.reopen()

    @property
    def opened(self) -> Opened:
        """The model, ready for traces. Outside a call, it is first opened again if it has changed."""
        if not self._depth:
            self.reopen_if_changed()
        return self._opened

    @property
    def module(self) -> Any:
        """The torch model. Asking for it runs nothing, so a hook that the user has just added sees no probe."""
        return torch_module(self._opened.root)

    def reopen_if_changed(self) -> None:
        """Open the model again if it has changed."""
        if self._watched and fingerprint(self._models()) != self._fingerprint:
            self.reopen()

    def reopen(self) -> None:
        """Open the model again, forgetting its layout and its checks."""
        root = self._opened.root if self._tree and _module_tree(self._opened.root) == self._tree else None
        with torch.inference_mode(False):
            opened = self._open(root)
        if root is not None:
            keep_module_sites(self._opened.layout, opened.layout)
        self._opened = opened
        opened.tower_outputs = self._new_tower_outputs()
        self._tree = _module_tree(self._opened.root)
        self._fingerprint = fingerprint(self._models())

    def _new_tower_outputs(self) -> TowerOutputs | None:
        """Return an empty store; none if the weights cannot be read, or the user's code may read a switch."""
        layout = self._opened.layout
        if not self._watched or not layout["towers"] or "whole_calls" in layout:
            return None
        towers = [self.module.get_submodule(path) for path in layout["towers"]]
        is_offloaded = any(weight.is_meta for tower in towers for weight in tower.parameters())
        if is_offloaded or any(map(runs_user_code, _modules(towers))):
            return None
        return TowerOutputs(towers, self.remembered)

    @contextmanager
    def in_use(self, check_changes: bool = False) -> Iterator[None]:
        """Mark a call that uses the model. The outermost use checks for changes; an inner one only if told to."""
        outermost = self._depth == 0
        if check_changes or outermost:
            self.reopen_if_changed()
        if self._watched and outermost:
            self.remembered.clear()
        with self._without_reopening():
            yield

    @contextmanager
    def running_passes(self) -> Iterator[None]:
        """Mark passes through the model as it was last opened. They read what the user's own code returns."""
        opened = self._opened
        with self._without_reopening(), seen_by_traces(opened.root, opened.wrapper) if self._watched else nullcontext():
            yield

    @contextmanager
    def _without_reopening(self) -> Iterator[None]:
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    def user_code(self) -> dict[str, list[Callable[..., Any]]]:
        """Return the user's hooks and `forward`s, by the path of their module."""
        paths = {module: path for path, module in self.module.named_modules()}
        by_path = {}
        for module in _modules(self._models()):
            if code := user_code(module):
                by_path[paths.get(module) or type(module).__name__] = code
        return by_path

    def settings(self) -> list[Any]:
        """Return the plain attributes of every module, such as which adapter is on."""
        return [_settings(module) for module in _modules(self._models())]

    def _models(self) -> list[Any]:
        """Return the objects whose changes count: the user's, and a TransformerLens model made from them."""
        lens = self._opened.lens
        return self._watched if lens is None else [*self._watched, lens]


def fingerprint(models: Sequence[Any]) -> list[Any]:
    """Return all that can be seen of the models' state without reading a weight, to compare with a later one."""
    state: list[Any] = []
    configs: dict[int, Any] = {}
    for module in _modules(models):
        attributes = vars(module)
        weights = [
            (id(weight), weight.is_inference() or weight._version)
            for weight in module._parameters.values()
            if weight is not None
        ]
        hooks = user_hooks(module)
        state += (
            module,
            type(module).forward,
            attributes.get("forward"),
            *module._modules,
            hooks,
            weights,
            _settings(module),
        )
        configs |= {
            id(attributes[name]): attributes[name]
            for name in ("config", "cfg")
            if hasattr(attributes.get(name), "__dict__")
        }
    for config in configs.values():
        state.append({name: _as_text(value) for name, value in vars(config).items() if not name.startswith("_")})
    return [*state, *(len(model._edits) for model in models if isinstance(model, Envoy))]


def _module_tree(root: Any) -> list[tuple[str, nn.Module]]:
    return list(torch_module(root).named_modules(remove_duplicate=False))


def _modules(models: Sequence[Any]) -> list[nn.Module]:
    """Return every module of these torch or nnsight models, once each."""
    holders = [torch_module(model) if isinstance(model, Envoy) else model for model in models]
    return list(dict.fromkeys(module for holder in holders for module in holder.modules()))


def _settings(module: nn.Module) -> list[tuple[str, Any]]:
    """Return a module's scalar attributes and flat collections of scalars, as (name, text)."""
    attributes = vars(module)
    # An attribute that is None counts as absent: a forward may fill it with a tensor.
    plain = (
        (name, _as_text(attributes[name]))
        for name in sorted(attributes.keys() - _BOOKKEEPING)
        if attributes[name] is not None
    )
    return [(name, value) for name, value in plain if value is not None]


def _as_text(value: Any) -> str | None:
    """Return a scalar or a flat collection of scalars as text; None for anything else."""
    if type(value) is dict:
        members: Iterable[Any] = value.values()
    elif type(value) in (list, tuple, set):
        members = value
    else:
        members = [value]
    return repr(value) if _SCALARS.issuperset(map(type, members)) else None
