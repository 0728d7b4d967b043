"""One cache made of the rows of several, so that replies which began apart can be written together.

Keys and values are padded on the left, as those of a padded batch are, and recurrent state is put row after row. The
new cache has room for further positions, which a step fills in place; transformers' own copies all of it at each step.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from math import inf
from typing import TYPE_CHECKING, Any

import torch

from mechdx.engine.worker.kv_cache import shallow_copy

if TYPE_CHECKING:
    from jaxtyping import Float
    from torch import Tensor

    from mechdx.engine.worker.types import KVCache

SPARE = 64
"""The most positions that room is made for at once, in steps."""
_OF_KEYS = ("DynamicLayer", "DynamicSlidingWindowLayer")
_KNOWN = (
    *_OF_KEYS,
    "DummyLayer",
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
)


def croppable_length(cache: KVCache) -> float:
    """Return the greatest length at which a cache of this kind can still forget its last positions."""
    layers = [layer for layer in cache.layers if type(layer).__name__ != "DummyLayer"]
    if any(type(layer).__name__ not in _OF_KEYS for layer in layers):
        return 0
    return min(getattr(layer, "sliding_window", inf) - 1 for layer in layers)


def joined_cache(parts: Sequence[tuple[KVCache, list[int], int]], width: int, spare: int) -> KVCache:
    """Return a new cache with these rows, in order.

    Args:
        parts: Each is a cache, some of its rows, and the number of its last positions to leave out.
        width: The length of the new cache. Longer rows lose their start, which has to be padding.
        spare: The positions to make room for.
    """
    first = parts[0][0]
    for held, known in ((first, ("DynamicCache",)), *((layer, _KNOWN) for layer in first.layers)):
        if type(held).__name__ not in known:
            raise ValueError(f"the rows of a {type(held).__name__} cannot be joined")
    stretches = [(cache, rows, drop) for cache, all_rows, drop in parts for rows in _as_slices(all_rows)]
    cache = shallow_copy(first)
    for index, template in enumerate(first.layers):
        layer = cache.layers[index] = shallow_copy(template)
        sources = [(held.layers[index], rows, drop) for held, rows, drop in stretches]
        for name in ("conv_states", "recurrent_states"):
            for slot, state in getattr(template, name, {}).items():
                if state is not None:
                    getattr(layer, name)[slot] = torch.cat([getattr(one, name)[slot][rows] for one, rows, _ in sources])
        if getattr(template, "keys", None) is not None:
            _join_keys(layer, sources, width, spare)
    cache.update = partial(_update, cache.layers)
    return cache


def _as_slices(rows: list[int]) -> list[slice]:
    """Return rows as runs of consecutive ones, which can be read without a copy."""
    slices: list[slice] = []
    for row in rows:
        if slices and slices[-1].stop == row:
            slices[-1] = slice(slices[-1].start, row + 1)
        else:
            slices.append(slice(row, row + 1))
    return slices


def _join_keys(layer: Any, sources: list[tuple[Any, slice, int]], width: int, spare: int) -> None:
    if hasattr(layer, "sliding_window"):
        layer.cumulative_length = width
        width = min(width, layer.sliding_window - 1)
    grows = type(layer).__name__ == "DynamicLayer"
    buffers = [
        _right_aligned([_cropped(getattr(one, name)[rows], drop) for one, rows, drop in sources], width, spare * grows)
        for name in ("keys", "values")
    ]
    layer.keys, layer.values = (buffer[:, :, :width] for buffer in buffers)
    if grows:
        layer.buffers = buffers


def _cropped(held: Float[Tensor, "row head position d"], drop: int) -> Tensor:
    return held[:, :, : held.shape[2] - drop]


def _right_aligned(blocks: list[Tensor], width: int, spare: int) -> Float[Tensor, "row head position d"]:
    """Return the blocks' rows, each ending at `width`, with `spare` positions after that which are not written yet."""
    _, n_heads, _, size = blocks[0].shape
    buffer = blocks[0].new_empty(sum(map(len, blocks)), n_heads, width + spare, size)
    for target, block in zip(buffer.split(list(map(len, blocks))), blocks, strict=True):
        padding = max(width - block.shape[2], 0)
        if padding:
            target[:, :, :padding] = 0
        target[:, :, padding:width] = block[:, :, block.shape[2] - width + padding :]
    return buffer


def _update(layers: list[Any], keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
    """Stand in for a cache's `update`, and write into a layer's buffers if it has some."""
    layer = layers[layer_idx]
    if not hasattr(layer, "buffers"):
        return layer.update(keys, values, *args, **kwargs)
    start = layer.keys.shape[2]
    stop = start + keys.shape[2]
    if stop > layer.buffers[0].shape[2]:
        layer.buffers = [_right_aligned([held], start, stop - start + SPARE) for held in (layer.keys, layer.values)]
    for buffer, new in zip(layer.buffers, (keys, values), strict=True):
        buffer[:, :, start:stop] = new
    layer.keys, layer.values = (buffer[:, :, :stop] for buffer in layer.buffers)
    return layer.keys, layer.values
