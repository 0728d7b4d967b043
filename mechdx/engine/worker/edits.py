"""An edited model's standing edits, which every pass of it makes.

`layout["edits"]` lists them by site. `types.Edit` describes them, and `types.Frame` what they need to know of a batch.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import count
from typing import TYPE_CHECKING, Any, cast

import torch

from mechdx.engine.worker.attention import to_device
from mechdx.engine.worker.attention_edits import weigh
from mechdx.engine.worker.edited_tokens import for_rows, touched
from mechdx.engine.worker.kv_cache import caches_in
from mechdx.engine.worker.nnsight_compat import OutOfOrderError, set_step
from mechdx.engine.worker.sites import handle, settle_features
from mechdx.engine.worker.templates import value_rows
from mechdx.engine.worker.user_edits import applied

if TYPE_CHECKING:
    from jaxtyping import Float, Int
    from torch import Tensor

    from mechdx.engine.worker.types import (
        AttentionWeight,
        Edit,
        Envoy,
        Frame,
        Layout,
        ModelInputs,
        ResolvedSite,
        SiteKey,
    )

FRAME = "mechdx_frame"
"""The key under which a frame goes along with a model's inputs. The model itself never gets it."""


def edits_at(layout: Layout, site: SiteKey) -> list[Edit]:
    """Return the standing edits of any site but a `pattern`."""
    return cast("list[Edit]", layout.get("edits", {}).get(site, []))


def weights_at(layout: Layout, layer: int) -> list[AttentionWeight]:
    """Return the standing edits of a layer's `pattern`."""
    return cast("list[AttentionWeight]", layout.get("edits", {}).get((layer, "pattern"), []))


def frame_of(layout: Layout, prompts: list[list[int]], starts: list[int]) -> Frame:
    """Return the frame of a batch whose prompts, without their replies, begin at `starts`."""
    replies = [start + len(prompt) for start, prompt in zip(starts, prompts, strict=True)]
    frame: Frame = {"starts": starts, "replies": replies}
    for key, (op, template) in layout.get("templates", {}).items():
        frame[key] = [value_rows(template, prompt, op) for prompt in prompts]
    return frame


def other_stacks(layout: Layout, frame: Frame | None, later: bool) -> list[tuple[Layout, Frame]]:
    """Return the edited stacks that run before this one on a batch, or with `later` after it, each with its frame."""
    stacks = []
    for name, stack in layout.get("other_stacks", {}).items():
        own = {key.removeprefix(f"{name}/"): rows for key, rows in (frame or {}).items() if key.startswith(f"{name}/")}
        if own and (name == "decoder") == later:
            stacks.append((stack, own))
    return stacks


def edit_stack(root: Envoy, layout: Layout, frame: Frame | None, n_rows: int, end: int) -> None:
    """Make all of a stack's standing edits in a running trace. `end` is one past the last position of the pass."""
    for index, layer in enumerate(layout["layers"]):
        for name, site in layer["sites"].items():
            if not layout.get("edits", {}).get((index, name)):
                continue
            if name == "pattern":
                weigh(root, site, weights_at(layout, index), frame, end)
            elif name == "features":
                edit_features(root, {**site, "rows": n_rows}, edits_at(layout, (index, name)), frame, end)
            else:
                target = handle(root, {**site, "rows": n_rows, "length": end})
                apply_edits(target, edits_at(layout, (index, name)), frame, end)


def edit_other_stacks(
    root: Envoy, layout: Layout, frame: Frame | None, n_rows: int, later: bool, step: int = 0
) -> None:
    """Make the standing edits of the stacks that run before this one, or with `later` after it."""
    for stack, own in other_stacks(layout, frame, later):
        lengths = own["lengths"]
        # A tower holds pictures of unequal size end to end. Only edits of all its positions are made on those.
        edit_stack(root, stack, own, n_rows if len(set(lengths)) == 1 or stack["embed"] else 1, max(lengths) + step)


def without_frame(inputs: ModelInputs) -> ModelInputs:
    return {name: value for name, value in inputs.items() if name != FRAME}


def apply_edits(
    target: Float[Tensor, "row position ..."], edits: Sequence[Edit], frame: Frame | None, end: int
) -> None:
    """Make edits in place. `end` is one past the last position that `target` holds."""
    if not len(target):
        return
    frame = frame or {"starts": [0], "replies": [end]}
    positions = torch.arange(end - target.shape[1], end, device=target.device)
    own_positions = positions - for_rows(to_device(frame["starts"], target), len(target))[:, None]
    templates = {edit["template"] for edit in edits if "template" in edit} & frame.keys()
    rows_by_template = {key: _rows_taken(frame[key], own_positions) for key in templates}
    for edit in edits:
        part = target if edit["index"] is None else target[:, :, edit["index"]]
        rows = rows_by_template[edit["template"]] if edit.get("template") in templates else own_positions
        changed = _changed(part.to(torch.float32, copy=True), edit, rows)
        if edit["on"] != "both" or "stretches" in edit or "span" in edit:
            chosen = for_rows(touched(edit, frame, positions), len(target))
            changed = torch.where(_with_axes_of(chosen, part), changed, part)
        part.copy_(changed)


def edit_features(
    root: Envoy, site: ResolvedSite, edits: Sequence[Edit], frame: Frame | None, end: int, n_spared: int = 0
) -> Tensor:
    """Make the standing edits of `features` in all rows but the last `n_spared`, and return what later readers get."""
    features = handle(root, site)
    apply_edits(features[: len(features) - n_spared], edits, frame, end)
    settle_features(root, site, features)
    return features


def edits_features_at(layout: Layout, site: SiteKey) -> bool:
    """Return whether standing edits of a dictionary's features change this site."""
    layer, name = site
    return bool(edits_at(layout, (layer, "features"))) and layout["dictionaries"][layer]["writes"] == name


def carry(
    layout: Layout, differences: Float[Tensor, "n row position d"], site: SiteKey, frame: Frame | None, end: int
) -> bool:
    """Take differences between two runs through a site's standing edits, in place. Return whether it has any.

    A difference passes through an affine edit's linear part. A user's function and a dictionary have none, so they are
    refused.
    """
    if edits_features_at(layout, site):
        raise ValueError(f"the features of `{site[1]}` in layer {site[0]} are edited, so it is no sum of parts")
    edits = edits_at(layout, site)
    if any(edit["op"] == "apply" for edit in edits):
        raise ValueError(f"`Apply` edits `{site[1]}` in layer {site[0]}, so what follows is no sum of parts")
    if linear := linear_parts(edits):
        for difference in differences:
            apply_edits(difference, linear, frame, end)
    return bool(edits)


def linear_parts(edits: Sequence[Edit]) -> list[Edit]:
    """Return affine edits without the constants that they add."""
    return [
        {**edit, "op": "scale", "value": 0.0} if edit["op"] in ("replace", "mean", "resample") else edit
        for edit in edits
        if edit["op"] != "add"
    ]


def with_edits(root: Envoy, layout: Layout, frame: Frame | None) -> Envoy:
    """Return the nnsight model, with the edits made ahead of any trace's body, at every step of a generation."""
    if not (layout.get("edits") or layout.get("other_stacks")):
        return root
    edit_all = _edit_every_step_of_stack if "stack" in layout else _edit_every_step
    with root.edit() as (_, edited):
        edit_all(root, layout, frame)
    return edited


def _changed(part: Tensor, edit: Edit, rows: Tensor) -> Tensor:
    """Return `part` after an edit. `rows` says which row of a "mean" or "resample" value each token takes."""
    op = edit["op"]
    if op == "apply":
        return applied(edit["function"], part)
    value = to_device(edit["value"], part).to(part.dtype)
    if op in ("mean", "resample"):
        return value[rows.clamp(0, len(value) - 1)]
    if op == "project":
        with torch.autocast(part.device.type, enabled=False):
            return part - (part.reshape(*part.shape[:2], -1) @ value.T @ value).reshape(part.shape)
    if op == "low_rank":
        read, write = value[0], value[1]
        with torch.autocast(part.device.type, enabled=False):
            return part + (part.reshape(*part.shape[:2], -1) @ read.T @ write).reshape(part.shape)
    if op == "replace":
        return value
    if op == "scale":
        return part * value
    if op == "add":
        return part + value
    raise ValueError(f"there is no edit {op!r}")


def _with_axes_of(by_token: Tensor, part: Tensor) -> Tensor:
    """Return a [row, position] tensor with trailing axes, so that it broadcasts against `part`."""
    return by_token[(..., *[None] * (part.ndim - 2))]


def _rows_taken(by_prompt: list[list[int]], positions: Int[Tensor, "row position"]) -> Int[Tensor, "row position"]:
    """Return the row of a value that each position takes.

    Each prompt's list ends with the row of its reply's first token, from which later tokens count on.
    """
    width = max(map(len, by_prompt))
    padded = [[*rows, *range(rows[-1] + 1, rows[-1] + 1 + width - len(rows))] for rows in by_prompt]
    table = to_device(padded, positions).repeat_interleave(len(positions) // len(padded), 0)
    inside = positions.clamp(0, width - 1)
    return table.gather(1, inside) + (positions - inside).clamp_min(0)


def _edit_every_step(root: Envoy, layout: Layout, frame: Frame | None) -> None:
    prompt_end = 0
    for step in count():
        set_step(step)
        try:
            args, kwargs = root.inputs
        except OutOfOrderError:  # there is no further step
            return
        candidates = (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds"))
        tokens = next(value for value in candidates if value is not None)
        if step == 0:
            prompt_end = tokens.shape[1] + _cached_positions(kwargs)
            frame = frame or _frame_from_mask(layout, tokens, kwargs.get("attention_mask"), prompt_end)
            edit_other_stacks(root, layout, frame, len(tokens), later=False)
        edit_stack(root, layout, frame, len(tokens), prompt_end + step)


def _edit_every_step_of_stack(root: Envoy, layout: Layout, frame: Frame | None) -> None:
    """Make the edits in a trace of any stack but a decoder-only model's. Only a decoder runs after the first step."""
    if frame is None:
        return
    n_rows = len(frame["starts"])
    is_inner = layout["stack"]["kind"] == "inner"
    for step in count():
        set_step(step)
        try:
            if step == 0:
                edit_other_stacks(root, layout, frame, n_rows, later=False)
            else:
                root.inputs  # noqa: B018 - it waits for the step
            if step == 0 or not is_inner:
                edit_stack(root, layout, frame, n_rows, max(frame["lengths"]) + step)
            edit_other_stacks(root, layout, frame, n_rows, later=True, step=step)
        except OutOfOrderError:  # there is no further step
            return


def _cached_positions(inputs: ModelInputs) -> int:
    """Return how many positions come before a call's tokens, if the user has handed it a cache."""
    try:
        return sum(int(cache.get_seq_length()) for cache in caches_in(inputs).values())
    except (AttributeError, ValueError):  # a cache of recurrent state alone may not count them
        return 0


def _frame_from_mask(layout: Layout, tokens: Tensor, mask: Any, width: int) -> Frame:
    """Return the frame of inputs that come without one. A tokenizer may have padded them on either side."""
    ids = torch.full((len(tokens), width), -1)  # those of embeddings and of cached positions are unknown
    if tokens.ndim == 2:
        ids[:, width - tokens.shape[1] :] = tokens.cpu()
    has_mask = isinstance(mask, torch.Tensor) and mask.shape == ids.shape
    unpadded = (mask.cpu() != 0).long() if has_mask else torch.ones_like(ids)
    starts = unpadded.argmax(1).tolist()
    stops = (width - unpadded.flip(1).argmax(1)).tolist()
    prompts = [row[start:stop] for row, start, stop in zip(ids.tolist(), starts, stops, strict=True)]
    return frame_of(layout, prompts, starts)
