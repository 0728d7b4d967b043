"""An edited model's standing edits, which every pass of it makes.

`layout["edits"]` lists them by (layer, name), in the order in which they are made. Each has an `op` ("replace",
"resample", "scale", "add" or "project") with its `value`, an `index` (a head or a neuron) or None, and `on`:
"prompt", "generated" or "both". Those of a `pattern` are as `attention_edits.weigh` takes them.

A frame says where each row's prompt `starts`, where its `replies` start, and which stretches each source of those
covers. One entry may stand for all rows.
"""

from __future__ import annotations

from itertools import count
from typing import TYPE_CHECKING, Any

import torch
from nnsight.intervention.interleaver import Mediator, OutOfOrderError

from mechdx.engine.graph import Spec
from mechdx.engine.graph.attention import sent
from mechdx.engine.graph.attention_edits import weigh
from mechdx.engine.graph.sites import handle

if TYPE_CHECKING:
    from jaxtyping import Float
    from torch import Tensor

FRAME = "mechdx_frame"
"""The key under which a frame goes along with a model's inputs. The model itself never gets it."""


def without_frame(inputs: Spec) -> Spec:
    return {name: value for name, value in inputs.items() if name != FRAME}


def apply_edits(target: Float[Tensor, "row position ..."], edits: list[Spec], frame: Spec | None, end: int) -> None:
    """In place. `end` is one past the last position that `target` holds."""
    positions = torch.arange(end - target.shape[1], end, device=target.device)
    starts, replies = (
        sent((frame or {}).get(name, [default]), target)[:, None] for name, default in (("starts", 0), ("replies", end))
    )
    if 1 < len(starts) < len(target):  # beams, or several samples of each prompt
        starts, replies = (one.repeat_interleave(len(target) // len(one), 0) for one in (starts, replies))
    for edit in edits:
        part = target if edit["index"] is None else target[:, :, edit["index"]]
        changed = _changed(part.to(torch.float32, copy=True), edit, positions - starts)
        if edit["on"] != "both":
            chosen = (positions >= replies) == (edit["on"] == "generated")
            changed = torch.where(chosen[(..., *[None] * (part.ndim - 2))], changed, part)
        part.copy_(changed)


def carry(
    layout: Spec, differences: Float[Tensor, "n row position d"], site: tuple[int, str], frame: Spec | None, end: int
) -> bool:
    """Edits are affine, so a difference between two runs passes through their linear part. Returns if there are any."""
    edits = layout.get("edits", {}).get(site, [])
    linear = [
        {**edit, "op": "scale", "value": 0.0} if edit["op"] in ("replace", "resample") else edit
        for edit in edits
        if edit["op"] != "add"
    ]
    for difference in differences if linear else ():
        apply_edits(difference, linear, frame, end)
    return bool(edits)


def _changed(part: Tensor, edit: Spec, own_positions: Tensor) -> Tensor:
    value = sent(edit["value"], part).to(part.dtype)
    if edit["op"] == "resample":
        return value[own_positions.clamp(0, len(value) - 1)]
    if edit["op"] == "project":
        unit = value / value.norm()
        along = (part * unit).reshape(*part.shape[:2], -1).sum(-1)
        projected: Tensor = part - along[(..., *[None] * (part.ndim - 2))] * unit
        return projected
    return {"replace": lambda: value, "scale": lambda: part * value, "add": lambda: part + value}[edit["op"]]()


def with_edits(root: Any, layout: Spec, frame: Spec | None) -> Any:
    """The nnsight model, with the edits made ahead of the body of any trace of it, at every step of a generation."""
    if not layout.get("edits"):
        return root
    with root.edit() as (_, holder):
        _stand(root, layout, frame)
    return holder


def _stand(root: Any, layout: Spec, frame: Spec | None) -> None:
    mediator, width = Mediator.current("an edited model"), 0
    for step in count():
        mediator.iteration = step
        try:
            args, kwargs = root.inputs
        except OutOfOrderError:  # there is no further step
            return
        tokens = next(
            one for one in (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds")) if one is not None
        )
        if not step:
            width, mask = tokens.shape[1], kwargs.get("attention_mask")
            padded = isinstance(mask, torch.Tensor) and mask.ndim == 2
            frame = frame or {"starts": (mask == 0).sum(1).tolist() if padded else [0], "replies": [width]}
        for index, layer in enumerate(layout["layers"]):
            for name, site in layer["sites"].items():
                edits = layout["edits"].get((index, name))
                if edits and name == "pattern":
                    weigh(root, site, edits, frame, width + step)
                elif edits:
                    apply_edits(handle(root, {**site, "rows": len(tokens)}), edits, frame, width + step)
