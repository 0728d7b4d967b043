"""One decoder layer, as a hand-written trace sees it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from nnsight.intervention.interleaver import OutOfOrderError
from torch import Tensor

from mechdx.core.errors import MechdxError, suggest
from mechdx.engine.graph import Spec
from mechdx.engine.graph.sites import assign, handle

if TYPE_CHECKING:
    from mechdx.engine.patched import Patched

NAMES = ("resid_pre", "pattern", "heads", "attn_out", "mlp_out", "resid_post")
"""The standard names, in the order in which a layer computes them."""


class MissingName(MechdxError, AttributeError):
    """The layer has no such name. Being an AttributeError too, it lets `hasattr` answer."""


class Layer:
    """Inside a trace, each name is a plain tensor that can be read, edited in place or assigned.

    resid_pre, attn_out, mlp_out, resid_post    [batch, position, d_model]
    pattern                                     [batch, head, query, key]
    heads                                       [batch, position, head, d_head]

    `kind` is "softmax" or "linear", `names` lists those that the layer has, and `module` is its nnsight envoy.
    """

    _patched: Patched
    _sites: dict[str, Spec]
    index: int
    kind: str
    names: tuple[str, ...]
    module: Any

    def __init__(self, patched: Patched, index: int) -> None:
        layout = patched.loaded.layout["layers"][index]
        vars(self).update(_patched=patched, _sites=layout["sites"], index=index, kind=layout["kind"])
        vars(self).update(names=tuple(layout["sites"]), module=patched.nnsight.get(layout["path"]))

    def __getattr__(self, name: str) -> Tensor:
        if name.startswith("_"):
            raise AttributeError(name)
        site = self._site(name)
        try:
            return handle(self._patched.nnsight, site)
        except OutOfOrderError as error:
            error.add_note(
                f"layers[{self.index}].{name} was asked for too late. A trace follows the model: "
                f"layer by layer, within a layer {', '.join(self.names)}, and the logits last."
            )
            raise

    def __setattr__(self, name: str, value: Any) -> None:
        current = self.__getattr__(name)
        try:
            value = torch.as_tensor(value).expand_as(current)
        except (RuntimeError, TypeError, ValueError) as error:
            given = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
            raise MechdxError(f"layers[{self.index}].{name} has shape {tuple(current.shape)}; got {given}.") from error
        assign(self._patched.nnsight, self._sites[name], value)

    def __dir__(self) -> list[str]:
        return [*self.names, "index", "kind", "module", "names"]

    def __repr__(self) -> str:
        return f"Layer({self.index}, {self.kind}: {', '.join(self.names)})"

    def _site(self, name: str) -> Spec:
        if name in NAMES and name not in self._sites:
            raise MissingName(f"Layer {self.index} ({self.kind}) has no `{name}`. It has {', '.join(self.names)}.")
        if name not in self._sites:
            raise MissingName(f"A layer has no `{name}`.{suggest(name, self.names)} nnsight's own are under `.module`.")
        self._patched.require_trace(name)
        self._patched.require(name)
        return self._sites[name]
