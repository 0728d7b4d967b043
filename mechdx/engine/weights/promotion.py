"""The tokens whose logits a head, a neuron, a feature or a direction raises on the direct path."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from math import prod
from numbers import Integral
from typing import Any, NamedTuple, cast

import pandas as pd
import torch
from einops import einsum, repeat
from jaxtyping import Float
from torch import Tensor

from mechdx.core.errors import MechdxError
from mechdx.core.sites import RESIDUALS, Site
from mechdx.core.stacks import StackKind
from mechdx.engine.checked_model import CheckedModel
from mechdx.engine.corpus import in_chunks
from mechdx.engine.dictionaries.splicing import dictionaries_of
from mechdx.engine.model_sites import site_shape
from mechdx.engine.units import Unit
from mechdx.engine.weights.access import with_weights
from mechdx.engine.weights.reader import WeightReader

ReadValues = Callable[[list[int], int], Float[Tensor, "position key_value_head d_head"]]
"""Runs the model on token ids, and returns a layer's `v`."""
_UNITS_AT_ONCE = 64


def promoted_tokens(
    model: CheckedModel, given: Any, source: str | int | None, top: int | None, read_values: ReadValues
) -> pd.DataFrame:
    """Return the `token`, `id` and `logit` of the tokens that a site promotes most; see `Patched.promoted_tokens`."""
    site = Site.parse(given)
    if site.name not in ("heads", "neurons") or site.index is None:
        raise MechdxError(f'`promoted_tokens` takes one head or neuron, as "9.6" or "neurons.3.1520"; got {given!r}.')
    if site.name == "heads" and source is None:
        raise MechdxError("What a head writes depends on what it reads. Give the token that it attends to as `source`.")
    if site.name == "neurons" and source is not None:
        raise MechdxError("A neuron always writes the same direction. Leave `source` out.")
    (layer,) = site.layers_in(model.layout)
    index = site.index
    token = None if source is None else _token_id(model, source)
    caveats: list[str] = []

    def direct_logits(weights: WeightReader) -> Float[Tensor, " vocab"]:
        if token is None:
            rows = weights.writer(layer, "mlp").weight
        else:
            if weights.attention(layer).is_gated():
                caveats.append("A gate that depends on the input scales this head. It is taken as open.")
            rows = _head_writes(weights, layer, read_values([_start_token(model), token], layer)[-1])
        if not -len(rows) <= index < len(rows):
            raise MechdxError(f"the {site.name} of layer {layer} run from 0 to {len(rows) - 1}")
        factor = _factor(weights.stream_factors(), layer, "mlp_out" if token is None else "attn_out")
        unembedding = weights.of_model("W_U")
        return factor * rows[index].to(unembedding) @ unembedding

    logits = with_weights(model, f"`promoted_tokens({str(site)!r})`", direct_logits, fold=True, center=True)
    ranked = logits[: len(model.encoder.tokenizer)].cpu().sort(descending=True)  # further columns are padding
    ids = ranked.indices[:top].tolist()
    table = pd.DataFrame({"token": model.encoder.words(ids), "id": ids, "logit": ranked.values[:top].tolist()})
    table.attrs["caveats"] = caveats
    return table


class Promoted(NamedTuple):
    """Tokens, from the most promoted down."""

    tokens: list[str]
    logits: list[float]


def promoted_by(model: CheckedModel, units: Sequence[Unit], top: int) -> list[Promoted]:
    """Return the tokens that each unit promotes as its activation grows stronger; none if it writes to no stream."""
    if model.stack_kind != StackKind.DECODER:
        raise MechdxError("They are read off the direct path to the next token of a decoder-only model.")

    def ranked(weights: WeightReader) -> list[Promoted]:
        unembedding = weights.of_model("W_U")[:, : len(model.encoder.tokenizer)]  # further columns are padding
        factors = weights.stream_factors()
        writer = cache(lambda layer: weights.writer(layer, "mlp").weight)
        writes: dict[int, Tensor] = {}
        for number, unit in enumerate(units):
            layer, name = unit.site.key
            if unit.direction is not None:
                written = torch.tensor(unit.direction)
            else:
                written = torch.zeros(site_widths[unit.site.key])
                written[unit.site.index] = 1
            if name == "features":
                dictionary = dictionaries_of(model)[layer]
                name, written = dictionary.convention.writes.name, written.to(dictionary.decoder) @ dictionary.decoder
            if name == "neurons":
                name, written = "mlp_out", written.to(writer(layer)) @ writer(layer)
            if name in (*RESIDUALS, "attn_out", "mlp_out"):
                writes[number] = unit.sign * _factor(factors, layer, name) * written.to(unembedding)
        found = [Promoted([], []) for _ in units]
        for numbers in in_chunks(writes, _UNITS_AT_ONCE):
            logits = torch.stack([writes[number] for number in numbers]) @ unembedding
            for number, values, ids in zip(numbers, *logits.topk(min(top, logits.shape[1])), strict=True):
                found[number] = Promoted(model.encoder.words(ids.tolist()), values.tolist())
        return found

    site_widths = {unit.site.key: site_shape(model, replace(unit.site, index=None))[0] for unit in units}
    return with_weights(model, "Reading the weights", ranked, fold=True, center=True)


def _factor(factors: list[dict[str, float]], layer: int, name: str) -> float:
    """Return the factor with which a layer's residual or branch enters the last residual."""
    own, *later = factors[layer:]
    first = 1.0 if name == "resid_post" else own["resid_pre" if name == "resid_mid" else name]
    return first * prod(of_layer["resid_pre"] for of_layer in later)


def _head_writes(
    weights: WeightReader, layer: int, values: Float[Tensor, "key_value_head d_head"]
) -> Float[Tensor, "head d_model"]:
    """Return what each head's OV circuit makes of the residual that gave these values.

    The values come from a run, since a token's embedding is not what later layers read: given the embedding of a
    name, GPT-2's name movers seem not to copy it.
    """
    bias, W_O = (cast(Tensor, weights.of_layer(layer, name)) for name in ("b_V", "W_O"))
    values = repeat(values.to(bias), "shared d -> (shared group) d", group=len(bias) // len(values))
    return einsum(values - bias, W_O, "head d, head d d_model -> head d_model")


def _start_token(model: CheckedModel) -> int:
    """Return a token to put first. The first position is an attention sink, whose values say little of its token."""
    start: int | None = model.encoder.tokenizer.bos_token_id
    if start is not None and start < model.layout["vocabulary"]:
        return start
    return model.encoder.continuation("", "\n")[-1]


def _token_id(model: CheckedModel, source: str | int) -> int:
    """Return the id of a token that is given as such, or as its text."""
    if isinstance(source, Integral):
        if not 0 <= int(source) < model.layout["vocabulary"]:
            raise MechdxError(f"Token ids run from 0 to {model.layout['vocabulary'] - 1}; got {source}.")
        return int(source)
    ids = model.encoder.continuation("\n", str(source)) if source else []
    if len(ids) != 1:
        raise MechdxError(f"`source` is one token; {source!r} is {len(ids)}: {model.encoder.words(ids)}.")
    return ids[0]
