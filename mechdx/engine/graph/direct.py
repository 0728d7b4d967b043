"""A look that divides the margin among what writes to the residual, with the final norm's scale frozen."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from mechdx.engine.graph import Spec
from mechdx.engine.graph.executor import apply, forward
from mechdx.engine.graph.lenses import aimed_tokens
from mechdx.engine.graph.scores import aim, head_rows
from mechdx.engine.graph.sites import module_at
from mechdx.engine.graph.writers import head_writes

if TYPE_CHECKING:
    from jaxtyping import Float
    from torch import Tensor

_NAMES = ("resid_pre", "heads", "attn_out", "_summed", "mlp_out", "resid_post")


def contributions(root: Any, layout: Spec, plan: Spec, cases: list[Spec], settings: Spec) -> list[Spec]:
    """By layer: `heads`, `mlp`, `mixer` (its bias, or all of one whose heads are unknown) and `input` (what enters the
    residual there from outside). With the `constant`, they add up to the `margin`, which is before any soft cap.
    """
    read = {"op": "read", "keep": lambda value: value[:, -1:].clone()}
    sites = [(i, name) for i, layer in enumerate(layout["layers"]) for name in _NAMES if name in layer["sites"]]
    out = forward(root, layout, {**plan, "actions": {site: [read] for site in sites}, "scored": 1})
    aims = [aim(case["score"], logits) for case, logits in zip(cases, out["logits"], strict=True)]
    parts = apply(root, _divided, root, layout, out["reads"], aims, settings["tolerance"])
    return [
        {
            **{name: value[row] for name, value in parts.items()},
            "capped": float(out["logits"][row, 0, one["for"][0]].float() - out["logits"][row, 0, one["against"][0]]),
            "size": float(out["logits"][row].abs().max()),
            "aim": aimed_tokens(one),
        }
        for row, one in enumerate(aims)
    ]


def _divided(root: Any, layout: Spec, reads: Spec, aims: list[Spec], tolerance: float) -> Spec:
    depth = len(layout["layers"])
    final = reads[depth - 1, "resid_post"]
    direction, constant, margin = _direction(root, layout, final, aims)
    along = lambda value: (value[..., 0, :].to(direction) * direction).sum(-1)  # noqa: E731 - [..., row, 1, d] to [..., row]
    n_heads = max(layer["sites"].get("heads", {}).get("heads", 1) for layer in layout["layers"])
    parts = {name: direction.new_zeros(len(aims), depth) for name in ("input", "mixer", "mlp")}
    parts["heads"] = direction.new_full((len(aims), depth, n_heads), torch.nan)
    for index, layer in enumerate(layout["layers"]):
        own = {name: along(reads[index, name]) for name in _NAMES if name != "heads" and (index, name) in reads}
        parts["input"][:, index] = own["resid_pre"] - (along(reads[index - 1, "resid_post"]) if index else 0)
        if "attn_out" in own:
            _scale(parts, layer["sums"]["attn_out"]["gain"])
            writes = _heads(root, layer, index, reads, tolerance)
            if writes is not None:
                parts["heads"][:, index, : len(writes)] = along(writes).T
            parts["mixer"][:, index] = own["attn_out"] - parts["heads"][:, index].nansum(-1)
        if "mlp_out" in own:
            identity = layer["sums"]["mlp_out"]
            _scale(parts, 1 if "attn_out" in identity["parts"] else identity["gain"])
            parts["mlp"][:, index] = own["mlp_out"]
        if "_summed" in own:
            _scale(parts, layer["carry"])
            parts["input"][:, index] += own["resid_post"] - layer["carry"] * own["_summed"]
    return {**parts, "constant": constant, "margin": margin}


def _scale(parts: Spec, factor: float) -> None:
    """A layer that rescales the residual rescales all that has been written to it."""
    for value in parts.values():
        value *= factor


def _heads(root: Any, layer: Spec, index: int, reads: Spec, tolerance: float) -> Any:
    if (index, "heads") not in reads or not layer["outlet"]:
        return None
    silent = {(index, name): torch.zeros_like(reads[index, name]) for name in ("heads", "attn_out")}
    writes, total = head_writes(root, layer, index, reads, silent, None), reads[index, "attn_out"].float()
    # What is left of a plain projection is its bias. Behind a norm, it could be anything.
    stray = (writes.sum(0) - total).abs().max() > 10 * tolerance * total.abs().max()
    return None if layer["outlet"]["norm"] and stray else writes


def _direction(
    root: Any, layout: Spec, final: Float[Tensor, "row 1 d"], aims: list[Spec]
) -> tuple[Tensor, Tensor, Tensor]:
    """u and c, for which the margin is u·h + c as long as the norm divides by what it divided by; and that margin.

    The norm is only called, so its gain may be stored in any way. Zeros give its bias, ones show whether it centres,
    and alternating signs give its gain.
    """
    width = final.shape[-1]
    signs = torch.tensor([1.0, -1.0]).repeat(width)[:width].to(final)
    probes = torch.stack([signs * 0, signs * 0 + 1, signs])[:, None]
    normed = torch.cat([probes, final])
    for path in layout["final"]:
        normed = module_at(root, path)(normed)
    raw = module_at(root, layout["head"])(normed[3:])[:, 0].float()
    bias, flat, alternating, actual = (*normed[:3, 0].float(), normed[3:, 0].float())
    centres = bool((flat - bias).abs().max() < 0.1 * (alternating - bias).abs().max())
    centred = lambda x: x - x.mean(-1, keepdim=True) if centres else x  # noqa: E731
    gain = (alternating - bias) / centred(signs.to(bias))
    unscaled = gain * centred(final[:, 0].to(bias))
    scale = ((actual - bias) * unscaled).sum(-1, True) / unscaled.square().sum(-1, True).clamp_min(1e-30)

    right, wrong = ([one[side][0] for one in aims] for side in ("for", "against"))
    rows, offsets = _head_rows(root, layout, right + wrong, normed)
    n, at = len(aims), list(range(len(aims)))
    weight, offset = (rows[:n] - rows[n:]).to(bias), (offsets[:n] - offsets[n:]).to(bias)
    direction, constant = centred(weight * gain * scale), weight @ bias + offset
    return direction * layout["scale"], constant * layout["scale"], (raw[at, right] - raw[at, wrong]) * layout["scale"]


def _head_rows(root: Any, layout: Spec, tokens: list[int], like: Tensor) -> tuple[Tensor, Tensor]:
    """Weights that are packed, adapted or out of reach are found by calling the head on unit vectors."""
    try:
        rows, offsets = head_rows(root, {**layout, "after_decoder": []}, tokens)
        return rows, rows.new_zeros(len(rows)) if offsets is None else offsets
    except (ValueError, AttributeError):
        units, head = torch.eye(like.shape[-1] + 1, like.shape[-1]).to(like), module_at(root, layout["head"])
        images = torch.cat([head(some[None])[0][:, tokens].float() for some in units.split(128)])
        return (images[:-1] - images[-1]).T, images[-1]
