"""How strongly each head reads what each earlier head writes, from the weights alone."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
import xarray as xr
from einops import einsum
from jaxtyping import Float
from torch import Tensor

from mechdx.core.errors import MechdxError
from mechdx.engine.weights.factored import Factored
from mechdx.engine.weights.reader import WeightReader


def composition(weights: WeightReader, kind: str) -> xr.DataArray:
    """Return the "Q", "K" or "V" composition scores of Elhage et al. (2021) between all softmax heads."""
    weights.stream_factors()  # it raises if what a head writes is changed on the way
    kinds = [layer["kind"] for layer in weights.recording.layout["layers"]]
    layers = [index for index, layer_kind in enumerate(kinds) if layer_kind == "softmax"]
    if not layers:
        raise MechdxError("the model has no softmax attention")
    writers: list[Tensor] = []
    blocks = {}
    gated = []
    for to_at, index in enumerate(layers):
        with _in_layer(index):
            ov = weights.ov(index)
            read = ov if kind == "V" else weights.qk(index)
            if weights.attention(index).is_gated():
                gated.append(index)
        reader = _unit_rows(read if kind == "K" else read.T)
        for at, writer in enumerate(writers):
            products = einsum(writer.to(reader), reader, "head a d, to_head b d -> head to_head a b")
            blocks[at, to_at] = torch.linalg.matrix_norm(products).cpu().numpy()
        writers.append(_unit_rows(ov))

    n_heads = max(map(len, writers))
    scores = np.zeros((len(layers), n_heads, len(layers), n_heads), np.float32)
    for (at, to_at), block in blocks.items():
        scores[at, : block.shape[0], to_at, : block.shape[1]] = block
    for at, writer in enumerate(writers):
        scores[at, len(writer) :] = scores[:, :, at, len(writer) :] = np.nan
    caveats = []
    if others := sorted(set(kinds) - {"softmax", "mlp"}):
        caveats.append(f"The {' and '.join(others)} layers have no QK or OV circuit, and are left out.")
    if gated:
        caveats.append(f"A gate that depends on the input scales the heads of layers {gated}. It is taken as open.")
    coords = {"layer": layers, "head": range(n_heads), "to_layer": layers, "to_head": range(n_heads)}
    return xr.DataArray(scores, coords, list(coords), name=f"{kind}-composition", attrs={"caveats": caveats})


def _unit_rows(circuit: Factored) -> Float[Tensor, "head d_head d_model"]:
    """Return a short matrix `M` for each head, such that |M @ X| = |circuit @ X| / |circuit| for any `X`."""
    rows = torch.linalg.qr(circuit.A, mode="r").R @ circuit.B
    unit: Tensor = rows / torch.linalg.matrix_norm(rows, keepdim=True).clamp_min(1e-30)
    return unit


@contextmanager
def _in_layer(index: int) -> Iterator[None]:
    """Add the layer to the reason for a refusal."""
    try:
        yield
    except MechdxError as error:
        raise type(error)(f"in layer {index}, {error}") from None
