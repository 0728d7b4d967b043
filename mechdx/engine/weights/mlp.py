"""Finds the maps that lead to a dense MLP's neurons."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import permutations

from torch import Tensor
from torch.nn import functional

from mechdx.core.errors import MissingName
from mechdx.engine.weights.branches import branch_of
from mechdx.engine.weights.projections import Affine, linear_calls, named_projections, projection_of
from mechdx.engine.weights.recording import Call, Mismatch, Recording, is_within, relative_error

_FUNCTIONS = (functional.silu, functional.relu, functional.gelu, partial(functional.gelu, approximate="tanh"))
"""Activations that a model may apply without a module."""


def mlp_paths(recording: Recording, index: int) -> list[str]:
    """Return the paths of the modules that make up a layer's dense MLP, or raise if it has none."""
    layer = recording.layout["layers"][index]
    if "neurons" not in layer["sites"]:
        if "router" in layer["sites"]:
            raise MissingName("its MLP is a mixture, with a matrix for each expert. They are under `.module`")
        raise MissingName("no dense MLP was found in it")
    feeds = [name for name in layer["sites"] if name.startswith("_feed")]
    return [layer["sites"][name]["path"] for name in (*feeds, "neurons")]


def find_readers(recording: Recording, index: int) -> dict[str, Affine]:
    """Return the map "in", and "gate" if there is one: `neurons` is `f(in)`, or `f(gate) * in`."""
    layer = recording.layout["layers"][index]
    feed = branch_of(recording, index, "mlp")["inlets"][0]
    x, real = recording.site(index, feed), recording.site(index, "neurons")
    affines = [
        projection_of(recording, call)
        for call in linear_calls(recording, layer["path"])
        if recording.agree(call.input, x) and not any(is_within(call.path, mixer) for mixer in layer["mixers"])
    ]
    named = named_projections(recording, layer["sites"][feed]["path"])
    affines += [affine for name, affine in named.items() if name != "W_out"]
    parts = [(part, part(x)) for affine in affines for part in _parts(affine, real.shape[-1])]
    calls = recording.calls_within(layer["path"])

    attempts = [
        (relative_error(activated, real), {"in": part})
        for part, image in parts
        for activated in _activations(recording, calls, image)
    ]
    attempts += [
        (relative_error(activated * image, real), {"in": part, "gate": gate})
        for (gate, gate_image), (part, image) in permutations(parts, 2)
        for activated in _activations(recording, calls, gate_image)
    ]
    if not attempts:
        raise Mismatch("no projection from the MLP's input to its neurons was found")
    error, readers = min(attempts, key=lambda attempt: attempt[0])
    recording.require_small(error, "its projections do not reproduce `neurons`, with a gate or without")
    return readers


def _parts(affine: Affine, d_mlp: int) -> list[Affine]:
    """Return the maps of `d_mlp` columns that a projection may consist of: itself, its halves, or alternate columns."""
    if len(affine.bias) == 2 * d_mlp:
        halves = (slice(d_mlp), slice(d_mlp, None), slice(0, None, 2), slice(1, None, 2))
        return [affine.columns(half) for half in halves]
    return [affine] if len(affine.bias) == d_mlp else []


def _activations(recording: Recording, calls: list[Call], image: Tensor) -> Iterator[Tensor]:
    """Yield what an activation may have made of `image`."""
    for function in _FUNCTIONS:
        yield function(image)
    for call in calls:
        assert call.output is not None
        takes_image = call.output.numel() == image.numel() and recording.agree(call.input, image)
        if takes_image and not recording.agree(call.output, image):
            yield call.output.float().reshape(image.shape)
