"""The standard names of weights, declared so that editors complete them. They travel with a remote trace."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from mechdx.core.errors import MechdxError

if TYPE_CHECKING:
    from jaxtyping import Float
    from torch import Tensor

    from mechdx.engine.weights.factored import Factored


class ModelWeights:
    """The weights at the two ends of the residual stream. A subclass looks each up when it is read."""

    W_E: Float[Tensor, "d_vocab d_model"]
    """The token embeddings, times any factor that the model gives them."""
    W_pos: Float[Tensor, "n_ctx d_model"]
    """The position embeddings, in a model that adds them to the residual."""
    W_U: Float[Tensor, "d_model d_vocab"]
    """The unembedding, times any factor on the logits."""
    b_U: Float[Tensor, " d_vocab"]

    def __setattr__(self, name: str, value: Any) -> None:
        refuse_assignment(name)
        object.__setattr__(self, name, value)


class LayerWeights:
    """The weights of one layer. A subclass looks each up when it is read."""

    W_Q: Float[Tensor, "head d_model d_head"]
    W_K: Float[Tensor, "head d_model d_head"]
    """Keys that a group of heads shares are repeated for each."""
    W_V: Float[Tensor, "head d_model d_head"]
    """Values that a group of heads shares are repeated for each."""
    W_O: Float[Tensor, "head d_head d_model"]
    b_Q: Float[Tensor, "head d_head"]
    b_K: Float[Tensor, "head d_head"]
    b_V: Float[Tensor, "head d_head"]
    b_O: Float[Tensor, " d_model"]
    W_in: Float[Tensor, "d_model d_mlp"]
    """In a gated MLP, the map that the activation is not applied to."""
    W_gate: Float[Tensor, "d_model d_mlp"]
    """In a gated MLP, the map that the activation is applied to."""
    W_out: Float[Tensor, "d_mlp d_model"]
    b_in: Float[Tensor, " d_mlp"]
    b_gate: Float[Tensor, " d_mlp"]
    b_out: Float[Tensor, " d_model"]
    OV: Factored
    """Each head's `W_V @ W_O`."""
    QK: Factored
    """Each head's `W_Q @ W_K.T`, with queries on the left."""


MODEL_WEIGHTS = tuple(ModelWeights.__annotations__)
LAYER_WEIGHTS = tuple(LayerWeights.__annotations__)


def refuse_assignment(name: str) -> None:
    """Raise if `name` is a weight's."""
    if name in MODEL_WEIGHTS or name in LAYER_WEIGHTS:
        raise MechdxError(
            f"`{name}` is a copy, and cannot be assigned. Use `model.edited`, or change the torch model's own weights."
        )
