"""Rows that began in different passes, as one batch: replies that join others, and prompts that continue a prefix."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from mechdx.engine.worker.decoding.joined_cache import joined_cache
from mechdx.engine.worker.decoding.steps import extend
from mechdx.engine.worker.edits import FRAME

if TYPE_CHECKING:
    from torch import Tensor

    from mechdx.engine.worker.decoding.steps import StepState
    from mechdx.engine.worker.types import Envoy, Frame, Layout, ModelInputs

    Part = tuple[StepState, list[int], int]
    """A state, some of its rows, and the number of its last tokens to take back."""


def joined(layout: Layout, parts: Sequence[Part], spare: int) -> StepState:
    """Return a state with copies of these rows, padded no more than they need, and with room for `spare` tokens."""
    first = parts[0][0]
    masks = [state["mask"][rows, : state["mask"].shape[1] - drop] for state, rows, drop in parts]
    width = max(int(mask.sum(1).max()) for mask in masks)
    shifts = [width - mask.shape[1] for mask in masks]
    return {
        "logits": first["logits"][:0],
        "cache": {
            name: joined_cache([(state["cache"][name], rows, drop) for state, rows, drop in parts], width, spare)
            for name in first["cache"]
        },
        "mask": torch.cat([torch.nn.functional.pad(mask, (by, 0)) for mask, by in zip(masks, shifts, strict=True)]),
        "positions": _joined_positions(parts) if layout["takes_positions"] else None,
        "frame": _joined_frame(layout, parts, shifts) if first["frame"] else None,
        "source": {},
    }


def begin_after(root: Envoy, layout: Layout, inputs: ModelInputs, prefixes: list[StepState], spare: int) -> StepState:
    """Run the ends of some prompts, and return the state before their first token.

    Args:
        root: The nnsight model.
        layout: Its layout.
        inputs: The mask and frame of the whole prompts, and the same number of last tokens of each. A prompt with fewer
            tokens after its prefix takes some of the prefix's again, since no padding may come between the two.
        prefixes: For each prompt, the state after its prefix.
        spare: The tokens to make room for, after the prompts.
    """
    tokens = inputs["input_ids"]
    cuts = (inputs["attention_mask"].sum(1) - tokens.shape[1]).tolist()
    parts = [(prefix, [0], prefix["mask"].shape[1] - cut) for prefix, cut in zip(prefixes, cuts, strict=True)]
    state = joined(layout, parts, tokens.shape[1] + spare)
    return extend(root, layout, {**state, "frame": inputs.get(FRAME)}, tokens, {})


def _joined_positions(parts: Sequence[Part]) -> Tensor:
    """Return the position of each row's last token. A model that was given none has counted the cache's."""
    lasts = []
    for state, rows, drop in parts:
        positions = state["positions"]
        if positions is None:
            n_rows, width = state["mask"].shape
            positions = torch.full((n_rows, 1), width - 1, device=state["logits"].device)
        lasts.append(positions[..., rows, :] - drop)
    axes = max((last.shape[:-2] for last in lasts), key=len)  # of multimodal positions
    return torch.cat([last.to(lasts[0].device).expand(*axes, -1, -1) for last in lasts], -2)


def _joined_frame(layout: Layout, parts: Sequence[Part], shifts: list[int]) -> Frame:
    """Return the frame of these rows, each moved along by its part's shift. Other stacks have run, and are left out."""
    frame: Frame = {}
    for (state, rows, _), shift in zip(parts, shifts, strict=True):
        for key, by_row in (state["frame"] or {}).items():
            if key.partition("/")[0] in layout.get("other_stacks", ()):
                continue
            entries = [by_row[row] for row in rows]
            if key in ("starts", "replies"):
                entries = [position + shift for position in entries]
            elif key not in layout.get("templates", ()):
                entries = [[(start + shift, stop + shift) for start, stop in ranges] for ranges in entries]
            frame.setdefault(key, []).extend(entries)
    return frame
