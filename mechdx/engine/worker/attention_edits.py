"""Changing how later positions read a source: the one mechanism of the attention analyzers and of `edit_attention`.

`types.AttentionEdit` describes an edit. A linear layer has no scores, so it takes `weight` alone, as
absent + weight × (real − absent), where absent is its output on the sequence without the source.

A standing edit, a `types.AttentionWeight`, goes in ahead of the softmax instead: the model's own kernel then makes it
for all rows at once, and whatever forms or differentiates a pattern meets it there. It is checked against the other.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from math import log
from typing import TYPE_CHECKING, Any

import torch

from mechdx.engine.worker.attention import arguments, masked_scores, mix, one_row, query_blocks, to_device
from mechdx.engine.worker.edited_tokens import for_rows, in_span, touched
from mechdx.engine.worker.kv_cache import is_cache
from mechdx.engine.worker.sites import add_to_scores, handle, main_input, module_at, owner_of, scores_behind

if TYPE_CHECKING:
    from jaxtyping import Bool, Float
    from torch import Tensor

    from mechdx.engine.worker.types import (
        AttentionEdit,
        AttentionWeight,
        Envoy,
        Frame,
        Layer,
        Layout,
        Ranges,
        ResolvedSite,
    )

EDITED_AT = {"softmax": "pattern", "linear": "heads"}
"""For each kind of layer that takes an edit, the name that it is made at."""


def why_not_editable(layout: Layout) -> str | None:
    """Return why this model's attention cannot be edited, as far as its layout shows; None if it can."""
    for index, layer in enumerate(layout["layers"]):
        kind = layer["kind"]
        if kind == "mlp":
            continue
        if kind not in EDITED_AT:
            return f"layer {index} has a {kind} mixer, for which no edit has been verified"
        if len(layer["mixers"]) > 1:
            return f"layer {index} has a second mixer, for which no edit has been verified"
        site = layer["sites"].get(EDITED_AT[kind])
        if site is None or (kind == "linear" and site["at"] != "input"):
            return f"layer {index} has no `{EDITED_AT[kind]}` to edit"
        if site.get("read_only"):
            return f"in layer {index}, {site['read_only']}"
    return None


def attend(root: Envoy, layer: Layer, edits: Sequence[AttentionEdit], end: int | None) -> None:
    """Make attention edits inside a trace, before the layer's mixer has run.

    `end` is one past the last position of a pass with a cache.
    """
    if layer["kind"] == "linear":
        _attend_linear(root, layer, edits, end)
        return
    site = layer["sites"]["pattern"]
    pattern = handle(root, site)
    scores = scores_behind(root, site)
    queries, keys = _positions("cpu", pattern.shape[2], pattern.shape[3], end or pattern.shape[2])
    for edit in edits:
        source = to_device(within(keys, edit["source"]), pattern)
        readers = to_device(readers_of(queries, edit).nonzero()[:, 0], pattern)
        current = pattern[edit["row"]][:, readers]
        pattern[edit["row"]][:, readers] = _reweighted(current, scores[edit["row"]][:, readers], source, edit)


def attend_unformed(root: Envoy, site: ResolvedSite, edits: Sequence[AttentionEdit], end: int) -> None:
    """Make attention edits where nothing else needs the pattern, forming only the edited queries' weights."""
    owner = owner_of(root, site)
    call = arguments(*owner.inputs)
    output = owner.output
    mixed = output[0].clone()
    _, n_heads, n_query, _ = call["query"].shape
    n_key = call["key"].shape[2]
    queries, keys = _positions("cpu", n_query, n_key, end)
    for row in dict.fromkeys(edit["row"] for edit in edits):
        row_edits = [edit for edit in edits if edit["row"] == row]
        row_call = one_row(call, row)
        readers = torch.stack([readers_of(queries, edit) for edit in row_edits])
        for block in query_blocks(readers.any(0).nonzero()[:, 0], n_heads * n_key):
            block_on_device = to_device(block, mixed)
            scores = masked_scores(row_call, block_on_device)[0]
            weights = scores.softmax(-1)[..., :n_key].to(call["query"].dtype)
            for edit, is_reader in zip(row_edits, readers, strict=True):
                edited = _reweighted(weights, scores, to_device(within(keys, edit["source"]), mixed), edit)
                weights = torch.where(to_device(is_reader[block, None], mixed), edited, weights)
            mixed[row, block_on_device] = mix(weights[None], row_call)[0].to(mixed.dtype)
    owner.output = (mixed, *output[1:])


def weigh(root: Envoy, site: ResolvedSite, edits: Sequence[AttentionWeight], frame: Frame | None, end: int) -> None:
    """Make the standing edits of a `pattern`, for the sources that some row of the frame has."""
    if not frame:
        return
    present = [edit for edit in edits if any(frame.get(edit["source"], ()))]
    if present:
        add_to_scores(root, site, partial(_log_weights, present, frame, end))


def readers_of(positions: Tensor, edit: AttentionEdit) -> Bool[Tensor, "position"]:
    """Return which of these positions are queries that the edit changes."""
    outside = ~within(positions, edit["source"])
    queries = edit.get("queries")
    return outside if queries is None else outside & within(positions, queries)


def within(positions: Tensor, ranges: Ranges) -> Bool[Tensor, "position"]:
    """Return which of these positions lie in any of the ranges."""
    bounds = to_device(ranges, positions).reshape(-1, 2)
    return ((positions[:, None] >= bounds[:, 0]) & (positions[:, None] < bounds[:, 1])).any(-1)


def log_weight(weight: float) -> float:
    """Return what is added to a score to multiply its odds by `weight`."""
    return log(weight) if weight else -torch.inf


def _log_weights(
    edits: list[AttentionWeight], frame: Frame, end: int, like: Tensor, n_rows: int, n_query: int, n_key: int
) -> Float[Tensor, "row 1 query key"]:
    """Return what the standing edits add to the scores."""
    queries, keys = _positions(like.device, n_query, n_key, end)
    total = torch.zeros(len(frame["replies"]), n_query, n_key, device=like.device)
    for edit in edits:
        readers = touched(edit, frame, queries) & ~in_span(frame, edit["source"], queries)
        key_in_source = in_span(frame, edit["source"], keys)
        total += torch.where(readers[:, :, None] & key_in_source[:, None], log_weight(edit["weight"]), 0)
    return for_rows(total, n_rows)[:, None]


def _positions(device: torch.device | str, n_query: int, n_key: int, end: int) -> tuple[Tensor, Tensor]:
    """Return the positions of the queries and of the keys. A sliding window may have dropped the earliest keys."""
    keys = torch.arange(n_key, device=device) + max(end - n_key, 0)
    return torch.arange(end - n_query, end, device=device), keys


def _reweighted(
    current: Float[Tensor, "head query key"],
    scores: Float[Tensor, "head query key_or_sink"],
    source: Bool[Tensor, "key"],
    edit: AttentionEdit,
) -> Float[Tensor, "head query key"]:
    """Return the `current` weights after an edit.

    It works on scores, since a probability that has underflowed is still there to take over from the source.
    """
    n_key = current.shape[-1]
    natural = scores.softmax(-1)[..., :n_key]
    # Where the pattern has been written to already, the edit starts from what was written.
    log_total = scores.logsumexp(-1, keepdim=True)
    written = current.float().clamp_min(1e-38).log().masked_fill(current == 0, -torch.inf) + log_total
    # Elsewhere nothing of it is used: its rounding depends on the source, and would carry a trace of it past a cut.
    limits = torch.finfo(current.dtype)
    untouched = torch.isclose(current.to(natural), natural, rtol=max(2 * limits.eps, 1e-5), atol=limits.tiny)
    key_scores = torch.where(untouched, scores[..., :n_key], written)
    mass = 1 + torch.where(untouched, 0, current - natural).sum(-1, keepdim=True)

    visible = key_scores.isfinite()
    key_scores = key_scores.masked_fill(~visible, 0)
    in_source = visible & source
    affected = in_source.any(-1, keepdim=True)
    temperature = edit.get("temperature", 1)
    if edit.get("scope") == "all":
        key_scores = key_scores / temperature
    elif temperature != 1:
        inside = key_scores.masked_fill(~in_source & affected, -torch.inf)
        # This keeps the source's total weight.
        correction = inside.logsumexp(-1, keepdim=True) - (inside / temperature).logsumexp(-1, keepdim=True)
        key_scores = torch.where(in_source, key_scores / temperature + correction, key_scores)
    weight = edit.get("weight", 1)
    raised = key_scores + edit.get("boost", 0) * key_scores.abs() + log(weight or 1)
    key_scores = torch.where(in_source, raised, key_scores)
    if not weight:
        visible = visible & ~in_source
    affected = affected & visible.any(-1, keepdim=True)  # a whole row is never masked
    edited = torch.cat([key_scores.masked_fill(~visible & affected, -torch.inf), scores[..., n_key:]], -1).softmax(-1)
    return torch.where(affected, (edited[..., :n_key] * mass).to(current.dtype), current)


def _attend_linear(root: Envoy, layer: Layer, edits: Sequence[AttentionEdit], end: int | None) -> None:
    """Give the mixer one more row an edit: the edited row with its source moved to the end, where nothing reads it."""
    mixer = module_at(root, layer["mixer"])
    projection = module_at(root, layer["sites"]["heads"]["path"])
    args, kwargs = mixer.inputs
    n_rows, length = main_input(args, kwargs).shape[:2]
    if end not in (None, length):
        raise ValueError("a linear layer has to be re-run on the whole sequence, and it was given a part")
    positions = torch.arange(length)
    orders = [(edit["row"], within(positions, edit["source"]).int().argsort(stable=True)) for edit in edits]
    mixer.inputs = (
        tuple(_with_extra_rows(value, n_rows, orders) for value in args),
        {name: _with_extra_rows(value, n_rows, orders, name != "position_ids") for name, value in kwargs.items()},
    )
    heads = projection.input
    blended = heads[:n_rows].clone()
    for edit, (row, order), extra_row in zip(edits, orders, heads[n_rows:], strict=True):
        reader_positions = readers_of(positions, edit).nonzero()[:, 0]
        absent = extra_row[to_device(order.argsort()[reader_positions], heads)].float()
        readers = to_device(reader_positions, heads)
        blended[row, readers] = (absent + edit["weight"] * (heads[row, readers] - absent)).to(blended.dtype)
    projection.input = blended


def _with_extra_rows(value: Any, n_rows: int, orders: list[tuple[int, Tensor]], reorder: bool = True) -> Any:
    """Return a mixer's argument with one more row for each (row, order of its positions). A cache is left out."""
    if is_cache(value):
        return None
    length = len(orders[0][1])
    if not isinstance(value, torch.Tensor) or tuple(value.shape[:2]) not in ((1, length), (n_rows, length)):
        return value
    value = value.expand(n_rows, *value.shape[1:])
    extra = [value[row, to_device(order, value)] if reorder else value[row] for row, order in orders]
    return torch.cat([value, torch.stack(extra)])
