"""Which tokens of a batch an edit touches, by its `on` and its `at`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from mechdx.engine.worker.attention import to_device

if TYPE_CHECKING:
    from jaxtyping import Bool, Int
    from torch import Tensor

    from mechdx.engine.worker.types import EditedTokens, Frame


def touched(edit: EditedTokens, frame: Frame, positions: Int[Tensor, "position"]) -> Bool[Tensor, "row position"]:
    """Return which of a batch's `positions` the edit touches, with a row for each of the frame's."""
    starts = to_device(frame["starts"], positions)[:, None]
    replies = to_device(frame["replies"], positions)[:, None]
    chosen = torch.ones(len(starts), len(positions), dtype=torch.bool, device=positions.device)
    if edit["on"] != "both":
        chosen = (positions >= replies) == (edit["on"] == "generated")
    if "span" in edit:
        chosen = chosen & in_span(frame, edit["span"], positions)
    if "stretches" in edit:
        ends = to_device(edit["stretches"], positions)
        first, last = (ends + torch.where(ends < 0, replies[..., None], starts[..., None]))[:, None].unbind(-1)
        chosen = chosen & (positions >= starts) & ((positions[:, None] >= first) & (positions[:, None] <= last)).any(-1)
    return chosen


def in_span(frame: Frame, key: str, positions: Int[Tensor, "position"]) -> Bool[Tensor, "row position"]:
    """Return which `positions` lie in the span or medium that the frame lists under `key`; none if it has no such."""
    ranges_by_row = frame.get(key, [[]])
    most = max(1, *map(len, ranges_by_row))
    bounds = [[*ranges, *[(0, 0)] * (most - len(ranges))] for ranges in ranges_by_row]
    starts, stops = to_device(bounds, positions)[:, None].unbind(-1)
    return ((positions[:, None] >= starts) & (positions[:, None] < stops)).any(-1)


def for_rows(by_prompt: Tensor, n_rows: int) -> Tensor:
    """Return a tensor that has a row for each prompt, repeated for that prompt's beams or samples."""
    return by_prompt.repeat_interleave(n_rows // len(by_prompt), 0) if 1 < len(by_prompt) < n_rows else by_prompt
