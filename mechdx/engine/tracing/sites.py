"""What a hand-written trace can touch. With a remote model this travels to the server, so its classes are plain."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from mechdx.core.errors import MechdxError, MissingName
from mechdx.engine.tracing.layer import Layer, replace_value
from mechdx.engine.tracing.order import in_order
from mechdx.engine.tracing.sizes import SIZES, Sizes, model_size
from mechdx.engine.tracing.state import TraceState
from mechdx.engine.weights.names import LAYER_WEIGHTS, MODEL_WEIGHTS, ModelWeights
from mechdx.engine.worker.checks.run import unembed_residual
from mechdx.engine.worker.sites import handle

if TYPE_CHECKING:
    from jaxtyping import Float
    from torch import Tensor

    from mechdx.engine.worker.types import Envoy, Layout, ResolvedSite


class _MediaTokens:
    """A medium's tokens as they leave the projector, [token, d_model], for all rows of the batch in order."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, state: TraceState | None, owner: type) -> Any:
        if state is None:
            return self
        site = self._site(state)
        return in_order(state.layout, None, self._name, lambda: handle(state.nnsight, site))

    def __set__(self, state: TraceState, value: Tensor) -> None:
        site = self._site(state)
        in_order(state.layout, None, self._name, lambda: replace_value(state.nnsight, site, value, self._name))

    def _site(self, state: TraceState) -> ResolvedSite:
        state.require_trace(self._name)
        if self._name not in state.media_sites:
            raise MechdxError(f"`{self._name}` needs a trace of a Case that has {self._name.partition('_')[0]}.")
        state.require(self._name)
        return state.media_sites[self._name]


class _Layers(list[Layer]):
    """A model's layers, which say how many they are if one past the end is asked for."""

    def __getitem__(self, index: Any) -> Any:
        try:
            return list.__getitem__(self, index)
        except IndexError:
            raise IndexError(f"There is no layer {index}: the model has layers 0 to {len(self) - 1}.") from None


class Names(TraceState, ModelWeights, Sizes):
    """The standard names of one nnsight model. Whatever is not defined here is looked up on that, `m.nnsight`."""

    image_tokens = _MediaTokens("image_tokens")
    audio_tokens = _MediaTokens("audio_tokens")
    video_tokens = _MediaTokens("video_tokens")

    def __init__(self, root: Envoy, layout: Layout) -> None:
        TraceState.__init__(self, root, layout)
        self.layers: list[Layer] = _Layers(Layer(self, index) for index in range(len(layout["layers"])))

    @property
    def n_layers(self) -> int:
        self.follow_model()
        return len(self.layers)

    @property
    def d_model(self) -> int:
        self.follow_model()
        return self.layout["width"]

    @property
    def d_vocab(self) -> int:
        """The number of token embeddings, which may be more than the tokenizer has tokens."""
        self.follow_model()
        return self.layout["vocabulary"]

    @property
    def logits(self) -> Float[Tensor, "batch position vocab"]:
        """The model's output, which can be read or assigned inside a trace."""
        self.require_trace("logits")
        logits: Tensor = in_order(self.layout, None, "logits", lambda: self.nnsight.output)["logits"]
        return logits

    @logits.setter
    def logits(self, value: Float[Tensor, "batch position vocab"]) -> None:
        self.require_trace("logits")
        output = in_order(self.layout, None, "logits", lambda: self.nnsight.output)
        self.nnsight.output = type(output)(**{**output, "logits": value})

    @property
    def tokenizer(self) -> Any:
        return self.nnsight.tokenizer

    def unembed(self, h: Float[Tensor, "... d_model"]) -> Float[Tensor, "... vocab"]:
        """Return a residual's logits: through the final norm and the output head, with any scaling and soft cap."""
        self.require("unembed")
        return unembed_residual(self.nnsight, self.layout, h)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "nnsight":
            raise AttributeError(name)
        if name in MODEL_WEIGHTS:
            return self.read_weight(None, name)
        if name in SIZES:
            return model_size(self, name)
        if name in LAYER_WEIGHTS:
            raise MissingName(f"`{name}` belongs to a layer: use `m.layers[i].{name}`.")
        if name == "edit":
            raise MechdxError(
                "nnsight's lasting edits would change every analysis of this model unseen. Use `model.edited`."
            )
        return getattr(self.nnsight, name)

    def __dir__(self) -> list[str]:
        return [*object.__dir__(self), *MODEL_WEIGHTS, *SIZES]
