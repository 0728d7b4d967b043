"""The sizes of a model and of its layers, read off the shapes of their checked names. They travel with a trace."""

from __future__ import annotations

from typing import TYPE_CHECKING

from mechdx.core.errors import MissingName

if TYPE_CHECKING:
    from mechdx.engine.tracing.state import TraceState

SIZES = {
    "n_heads": ("heads", 0),
    "d_head": ("heads", 1),
    "n_key_value_heads": ("k", 0),
    "d_mlp": ("neurons", 0),
    "n_experts": ("router", 0),
}
"""For each size, a standard name and the axis of one token's value that has it."""


class Sizes:
    """Declares the sizes that a layer has, and a model if its layers agree. A subclass looks each up."""

    n_heads: int
    d_head: int
    n_key_value_heads: int
    d_mlp: int
    """The number of neurons in a dense MLP."""
    n_experts: int


def layer_size(state: TraceState, index: int, size: str) -> int:
    """Return one of a layer's `SIZES`."""
    by_layer = _by_layer(state, size)
    if index not in by_layer:
        kind = state.layout["layers"][index]["kind"]
        raise MissingName(f"Layer {index} ({kind}) has no `{SIZES[size][0]}`, and so no `{size}`.")
    return by_layer[index]


def model_size(state: TraceState, size: str) -> int:
    """Return one of the `SIZES`, if all layers that have it agree."""
    layers: dict[int, list[int]] = {}
    for index, value in _by_layer(state, size).items():
        layers.setdefault(value, []).append(index)
    if not layers:
        raise MissingName(f"No layer of this model has `{SIZES[size][0]}`, so it has no `{size}`.")
    if len(layers) > 1:
        values = ", and ".join([f"{value} in layers {indices}" for value, indices in layers.items()])
        raise MissingName(f"The model has no single `{size}`: it is {values}. Use `m.layers[i].{size}`.")
    return min(layers)


def _by_layer(state: TraceState, size: str) -> dict[int, int]:
    name, axis = SIZES[size]
    state.check_names()
    if name in state.refusals:
        state.require(name)
    return {index: shape[axis] for index, shape in state.shapes.get(name, {}).items()}
