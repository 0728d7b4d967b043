"""One layer of a stack, as a hand-written trace sees it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from mechdx.core.errors import MechdxError, MissingName, suggest
from mechdx.core.sites import NAMES, NO_FEATURES
from mechdx.engine.tracing.attention import edit_attention
from mechdx.engine.tracing.order import in_order
from mechdx.engine.tracing.sizes import SIZES, Sizes, layer_size
from mechdx.engine.weights.names import LAYER_WEIGHTS, LayerWeights, refuse_assignment
from mechdx.engine.worker.nnsight_compat import batcher_of
from mechdx.engine.worker.sites import assign, handle, module_at

if TYPE_CHECKING:
    from jaxtyping import Float

    from mechdx.engine.tracing.attention import AttentionOptions
    from mechdx.engine.tracing.state import TraceState
    from mechdx.engine.worker.types import Envoy, ResolvedSite


class Layer(LayerWeights, Sizes):
    """A layer: its activations, weights and sizes.

    Inside a trace, each activation is a plain tensor that can be read, edited in place or assigned. `kind` is
    "softmax", "linear", "mamba", "mlp" or the like, `names` lists the activations that the layer has, and `module` is
    its nnsight envoy.
    """

    resid_pre: Float[Tensor, "batch position d_model"]
    """The residual that enters the layer."""
    q: Float[Tensor, "batch position head d_head"]
    """The queries, after any norm and rotation."""
    k: Float[Tensor, "batch position key_value_head d_head"]
    """The keys, after any norm and rotation."""
    v: Float[Tensor, "batch position key_value_head d_head"]
    """The values."""
    pattern: Float[Tensor, "batch head query key"]
    """The attention probabilities."""
    heads: Float[Tensor, "batch position head d_head"]
    """What enters the output projection."""
    attn_out: Float[Tensor, "batch position d_model"]
    """What the mixer adds to the residual."""
    resid_mid: Float[Tensor, "batch position d_model"]
    """The residual between the mixer and the MLP."""
    cross_pattern: Float[Tensor, "batch head query source"]
    """In an encoder-decoder's decoder, the attention probabilities over the encoder's positions."""
    cross_heads: Float[Tensor, "batch position head d_head"]
    """What enters cross-attention's output projection."""
    cross_attn_out: Float[Tensor, "batch position d_model"]
    """What cross-attention adds to the residual."""
    resid_cross: Float[Tensor, "batch position d_model"]
    """The residual between cross-attention and the MLP."""
    router: Float[Tensor, "batch position expert"]
    """A mixture's logits, before experts are chosen."""
    experts: Float[Tensor, "batch position expert"]
    """A mixture's routing weights, which are 0 for the experts that were not chosen."""
    neurons: Float[Tensor, "batch position d_mlp"]
    """What enters a dense MLP's output projection."""
    mlp_out: Float[Tensor, "batch position d_model"]
    """What the MLP or the experts add to the residual."""
    resid_post: Float[Tensor, "batch position d_model"]
    """The residual that leaves the layer."""
    features: Float[Tensor, "batch position feature"]
    """A spliced dictionary's activations, in float32. A change to them is added to the site that it writes."""

    _state: TraceState
    index: int

    def __init__(self, state: TraceState, index: int) -> None:
        vars(self).update(_state=state, index=index)  # `__setattr__` is for the standard names

    @property
    def kind(self) -> str:
        return self._state.layout["layers"][self.index]["kind"]

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(name for name in self._sites if name in NAMES)

    @property
    def module(self) -> Envoy:
        return module_at(self._state.nnsight, self._state.layout["layers"][self.index]["path"])

    @property
    def _sites(self) -> dict[str, ResolvedSite]:
        return self._state.layout["layers"][self.index]["sites"]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in LAYER_WEIGHTS:
            return self._state.read_weight(self.index, name)
        if name in SIZES:
            return layer_size(self._state, self.index, name)
        return self._activation(name)

    def __setattr__(self, name: str, value: Any) -> None:
        refuse_assignment(name)
        self._activation(name)  # a read first, for its advice if the assignment comes too late
        site = self._site(name)
        if site.get("read_only"):
            raise MechdxError(f"`{name}` can be read but not edited in layer {self.index}: {site['read_only']}.")
        replace_value(self._state.nnsight, site, value, f"layers[{self.index}].{name}")

    def edit_attention(
        self,
        source: Any,
        weight: float = 1.0,
        *,
        temperature: float = 1.0,
        scope: str = "within",
        boost: float = 0.0,
        queries: Any = None,
    ) -> None:
        """Change how other positions read the `source` in this layer, as the attention analyzers do.

        Call it before `heads` is touched. A linear layer is run again without the source, and takes `weight` alone.

        Args:
            source: The positions that are read: an index of the position axis, or a [batch, position] mask.
            weight: Multiplies the odds of attending to the source; 0 cuts it off.
            temperature: Divides the scores within the source.
            scope: With "all" in place of "within", `temperature` divides every score.
            boost: The share of each source score's size that is added to it.
            queries: The positions that read, given like `source`. By default, all others.
        """
        options: AttentionOptions = {"weight": weight, "temperature": temperature, "scope": scope, "boost": boost}
        self._state.require_trace("edit_attention")
        in_order(
            self._state.layout,
            self.index,
            "edit_attention",
            lambda: edit_attention(self._state, self.index, source, queries, options),
        )

    def __dir__(self) -> list[str]:
        sizes = [size for size, (name, _) in SIZES.items() if name in self._sites]
        return [*self.names, *LAYER_WEIGHTS, *sizes, "edit_attention", "index", "kind", "module", "names"]

    def __repr__(self) -> str:
        return f"Layer({self.index}, {self.kind}: {', '.join(self.names)})"

    def _activation(self, name: str) -> Tensor:
        site = self._site(name)
        value: Tensor = in_order(self._state.layout, self.index, name, lambda: handle(self._state.nnsight, site))
        self._state.note_value(f"layers[{self.index}].{name}", value)
        return value

    def _site(self, name: str) -> ResolvedSite:
        """Return the site of a name for the present trace, or raise if it may not be used."""
        if name == "features" and name not in self._sites:
            raise MissingName(f"Layer {self.index} has no `features`. {NO_FEATURES}")
        if name in NAMES and name not in self._sites:
            raise MissingName(f"Layer {self.index} ({self.kind}) has no `{name}`. It has {', '.join(self.names)}.")
        if name not in self._sites:
            raise MissingName(f"A layer has no `{name}`.{suggest(name, dir(self))} nnsight's own are under `.module`.")
        self._state.require_trace(name)
        self._state.require(name)
        site: ResolvedSite = {**self._sites[name], "packed": self._state.packed}
        if self._feeds_edited_transcoder(site):
            site["read_only"] = "the model's edits of `features` have read it already. Make those in the trace too"
        if site.get("padded"):
            if not self._state.shape:
                raise MechdxError(f"This model pads its tokens, so `{name}` needs a trace of texts or Cases.")
            site["length"] = self._state.shape[1]
        if site.get("flat") or site.get("position_first"):
            batcher = batcher_of(self._state.nnsight)
            if batcher.batching:
                raise MechdxError(f"`{name}` cannot be split among invokes in this model. Trace one batch instead.")
            site["rows"] = self._state.shape[0] if self._state.shape else batcher.total
        return site

    def _feeds_edited_transcoder(self, site: ResolvedSite) -> bool:
        """Return whether the site is where a transcoder reads, whose features the model edits ahead of the trace."""
        if (self.index, "features") not in self._state.layout.get("edits", ()):
            return False
        read = self._sites["features"].get("passes")
        return read is not None and (read["path"], read["at"]) == (site["path"], site["at"])


def replace_value(root: Envoy, site: ResolvedSite, value: Any, label: str) -> None:
    """Assign `value`, broadcast to the site's shape. `label` is what an error calls the site."""
    current = handle(root, site)
    try:
        value = torch.as_tensor(value).expand_as(current)
    except (RuntimeError, TypeError, ValueError) as error:
        given = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
        raise MechdxError(f"{label} has shape {tuple(current.shape)}; got {given}.") from error
    assign(root, site, value)
