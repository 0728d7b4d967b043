"""From the variants that a sweep asks for to the rows that it has to compute.

A patch is a dict with a `layer` and a `site`. It copies the donor's values over its `ranges`, for one `head` or all;
if `pinned`, the base run's own. Or it is an `action` of the executor, which changes nothing before position `first`,
and which may need the `whole` sequence in its pass.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from mechdx.engine.graph import Spec

if TYPE_CHECKING:
    from jaxtyping import Float
    from torch import Tensor

Changes = dict[tuple[int, str], list[list[bool]]]


def sites_of(trial: Spec) -> set[tuple[int, str]]:
    return {(patch["layer"], patch["site"]) for variant in trial["variants"] for patch in variant if "ranges" in patch}


def plan_rows(trial: Spec, base: Spec, donor: Spec, on: list[str], tolerance: float) -> list[Spec | None]:
    """For each variant its row: the `start` layer, the `cut` position and the `actions`; None if it is a no-op."""
    donated = {site: _aligned(trial, base, donor, site) for site in sites_of(trial) | {(0, "resid_pre")}}
    changed = _changed(base, donated, tolerance) if "skip_unchanged" in on else None
    rows: list[Spec | None] = []
    for variant in trial["variants"]:
        firsts = [(patch["layer"], _first_change(patch, changed)) for patch in variant]
        live = [(layer, position) for layer, position in firsts if position is not None]
        if not live:
            rows.append(None)
            continue
        # After the first patch that changes something, the run is no longer the base run: all later ones count.
        earliest = min(layer for layer, _ in live)
        actions = [
            (site, patch.get("action") or _copy(patch, (base["reads"] if patch.get("pinned") else donated)[site]))
            for patch in variant
            if (site := (patch["layer"], patch["site"]))[0] >= earliest
        ]
        cut = min(base["length"] - base["scored"], *(position for _, position in live))
        whole = any(patch.get("whole") for patch in variant)
        rows.append(
            {
                "base": base,
                "actions": actions,
                "start": earliest if "skip_layers" in on else 0,
                "cut": cut if base["reusable"] and not whole else 0,
                "whole": whole,
            }
        )
    return rows


def _copy(patch: Spec, value: Tensor) -> Spec:
    return {"op": "copy", "ranges": patch["ranges"], "head": patch.get("head"), "value": value}


def _aligned(trial: Spec, base: Spec, donor: Spec, site: tuple[int, str]) -> Float[Tensor, "position ..."]:
    """The donor's activations at the base's positions. `align` lists (base start, donor start, length)."""
    if not trial.get("align"):
        given: Tensor = donor["reads"][site]
        return given
    moved: Tensor = base["reads"][site].clone()
    for to, start, length in trial["align"]:
        moved[to : to + length] = donor["reads"][site][start : start + length]
    return moved


def _changed(base: Spec, donated: dict[tuple[int, str], Tensor], tolerance: float) -> Changes:
    """For each site, nested lists that say at which [position][head] the two runs differ.

    Any difference counts, with one exception. Before the first input that differs, a causal model's runs can
    differ only by rounding, when they came from batches of different shapes; there a tenth of the tolerance is
    allowed. Attention that looks ahead leaves real differences there, which are far larger.
    """
    embedded = (base["reads"][0, "resid_pre"] != donated[0, "resid_pre"]).any(-1).tolist()
    shared = embedded.index(True) if True in embedded else 0
    changed = {}
    for site, theirs in donated.items():
        ours = base["reads"][site]
        allowed = ours.abs().amax(-1) * (tolerance / 10)
        allowed[shared:] = 0
        changed[site] = torch.logical_not((ours - theirs).abs().amax(-1) <= allowed).reshape(len(ours), -1).tolist()
    return changed


def _first_change(patch: Spec, changed: Changes | None) -> int | None:
    if "action" in patch or patch.get("pinned"):
        return patch.get("first")
    positions = (position for start, stop in patch["ranges"] for position in range(start, stop))
    if changed is None:
        return next(positions, None)
    differs, head = changed[patch["layer"], patch["site"]], patch.get("head")
    return next((p for p in positions if (any(differs[p]) if head is None else differs[p][head])), None)
