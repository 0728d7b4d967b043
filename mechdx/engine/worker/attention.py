"""Attention probabilities, computed from the arguments of transformers' attention call.

Fused kernels never form them, and writing to the ones that eager attention returns changes nothing. So they are
rebuilt from the queries and keys, and an edit goes back in as `pattern @ values`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from jaxtyping import Bool, Float
    from torch import Tensor

    from mechdx.engine.worker.types import AttentionCall, PatternSource

_ALL = slice(None)
_BLOCK = 2**20
"""The number of attention weights that are formed at once."""


def arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> AttentionCall:
    """Return the attention call's arguments by name."""
    return {**dict(zip(("module", "query", "key", "value", "attention_mask"), args, strict=False)), **kwargs}


def to_device(values: Any, like: Tensor) -> Tensor:
    """Return indices, masks or numbers on the device of `like`. A copy from the CPU does not wait for its queue."""
    tensor = torch.as_tensor(values)
    return tensor.to(like.device, non_blocking=tensor.is_cpu)


def one_row(source: PatternSource, row: int) -> PatternSource:
    """Return the source for one row of its batch. A tensor of one row stands for all rows, and is kept."""
    narrowed = dict(source)
    for name in ("query", "key", "value", "attention_mask", "position_bias", "pattern", "scores"):
        if isinstance(source.get(name), torch.Tensor) and len(source[name]) > 1:
            narrowed[name] = source[name][row : row + 1]
    return narrowed


def query_blocks(queries: Tensor, per_query: int) -> tuple[Tensor, ...]:
    """Split the indices of queries, each of which has `per_query` weights, into blocks to form at once."""
    return queries.split(max(8, _BLOCK // per_query)) if len(queries) else ()


def probabilities(call: AttentionCall) -> Float[Tensor, "batch head query key"]:
    """Return the call's attention pattern, in the dtype of its queries."""
    weights: Tensor = masked_scores(call).softmax(-1)[..., : call["key"].shape[2]].to(call["query"].dtype)
    return weights


def masked_scores(call: AttentionCall, queries: Tensor | slice = _ALL) -> Float[Tensor, "batch head query key_or_sink"]:
    """Return what goes into the softmax for these queries, in float32, and −inf where a key is masked."""
    query = call["query"][:, :, queries]
    key = call["key"].repeat_interleave(query.shape[1] // call["key"].shape[1], dim=1)
    scores: Tensor = query.float() @ key.float().transpose(-1, -2) * (call.get("scaling") or query.shape[-1] ** -0.5)
    if call.get("softcap"):
        scores = torch.tanh(scores / call["softcap"]) * call["softcap"]
    if call.get("position_bias") is not None:
        scores = scores + call["position_bias"][..., queries, :]
    if _has_additive_mask(call):
        added = _mask_rows(call, queries)
        scores = scores + added.masked_fill(is_masked(added), 0)
    scores = scores.masked_fill(~_visible(call, queries), float("-inf"))
    if call.get("s_aux") is not None:  # a learned sink takes its share, so the rows sum to less than one
        scores = torch.cat([scores, call["s_aux"].to(scores).reshape(-1, 1, 1).expand(*scores.shape[:-1], 1)], -1)
    return scores


def blocks(
    source: PatternSource, queries: Tensor | Sequence[int] | None = None
) -> Iterator[tuple[Tensor, Float[Tensor, "batch head query key"], Tensor]]:
    """Yield `queries` (by default all) a block at a time: its indices, its weights in float32, and the keys it sees."""
    is_formed = "pattern" in source
    whole = source["pattern"] if is_formed else source["query"]
    n_rows, n_heads, n_query = whole.shape[:3]
    n_key = whole.shape[3] if is_formed else source["key"].shape[2]
    wanted = torch.arange(n_query, device=whole.device) if queries is None else to_device(queries, whole)
    for block in query_blocks(wanted, n_rows * n_heads * n_key):
        if is_formed:
            yield block, whole[:, :, block].float(), ~is_masked(source["scores"][:, :1, block])
        else:
            visible = _visible(source, block)
            visible = visible[:, :1] if visible.ndim == 4 else visible[None, None]
            yield block, masked_scores(source, block).softmax(-1)[..., :n_key], visible


def mix(
    pattern: Float[Tensor, "batch head query key"], call: AttentionCall
) -> Float[Tensor, "batch query head d_head"]:
    """Return what the call would return if its attention weights were `pattern`."""
    value = call["value"].repeat_interleave(pattern.shape[1] // call["value"].shape[1], dim=1)
    mixed: Tensor = (pattern @ value).transpose(1, 2).contiguous()
    return mixed


def additive_mask(call: AttentionCall) -> Float[Tensor, "... query key"]:
    """Return the call's mask, whatever form it has, as what is added to the scores."""
    if _has_additive_mask(call):
        added = call["attention_mask"][..., : call["key"].shape[2]]
    else:
        added = call["query"].new_zeros(())
    return torch.where(_visible(call, _ALL), added, torch.finfo(added.dtype).min)


def is_masked(scores: Tensor) -> Tensor:
    """Return where an additive mask, or the scores that it was added to, hide a key."""
    return scores <= torch.finfo(scores.dtype).min / 2


def _has_additive_mask(call: AttentionCall) -> bool:
    mask = call.get("attention_mask")
    return mask is not None and mask.ndim == 4 and mask.is_floating_point()


def _mask_rows(call: AttentionCall, queries: Tensor | slice) -> Tensor:
    """Return these queries' rows of a mask with four axes. It may have one row for all."""
    mask: Tensor = call["attention_mask"][..., : call["key"].shape[2]]
    return mask.expand(-1, -1, call["query"].shape[2], -1)[..., queries, :]


def _visible(call: AttentionCall, queries: Tensor | slice) -> Bool[Tensor, "... query key"]:
    """Return which keys each of these queries can see."""
    n_query, n_key = call["query"].shape[2], call["key"].shape[2]
    mask = call.get("attention_mask")
    device = call["query"].device
    distance = torch.arange(n_key - n_query, n_key, device=device)[queries, None] - torch.arange(n_key, device=device)
    visible: Tensor
    if mask is not None and mask.ndim == 4:
        mask = _mask_rows(call, queries)
        visible = ~is_masked(mask) if mask.is_floating_point() else mask.bool()
    else:
        visible = distance.abs() < (call.get("sliding_window") or n_key + n_query)
        is_causal = call.get("is_causal")
        if getattr(call.get("module"), "is_causal", True) if is_causal is None else is_causal:
            visible = visible & (distance >= 0)
        if mask is not None:
            visible = visible & mask[:, None, None, -n_key:].bool()
    # A padding token sees nothing. It attends to itself, so that its row too sums to one.
    return visible | ((distance == 0) & ~visible.any(-1, keepdim=True))
