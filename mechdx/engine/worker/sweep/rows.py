"""From the variants that a sweep asks for to the rows that it has to compute.

A variant is a list of `types.SitePatch`. It becomes a `types.Row`, unless it changes nothing.
"""

from __future__ import annotations

from itertools import pairwise
from typing import TYPE_CHECKING

import torch

from mechdx.engine.worker.shortcuts import can_hold
from mechdx.engine.worker.sweep.towers import skipped_outputs

if TYPE_CHECKING:
    from torch import Tensor

    from mechdx.engine.worker.types import (
        Action,
        Alignment,
        Layout,
        Row,
        Run,
        Settings,
        SiteKey,
        SitePatch,
        Trial,
        WriteAction,
    )

    Changes = dict[SiteKey, list[bytes]]
    """For each head or feature of a site, or once for all, a byte a position: 1 where the two runs differ."""


def stored_sites(layout: Layout, trials: list[Trial], settings: Settings) -> set[SiteKey]:
    """Return the sites that the unpatched runs have to keep for these trials."""
    variants = [variant for trial in trials for variant in trial["variants"]]
    patches = [patch for variant in variants for patch in variant]
    # A row can start where any of its patches is, but for an edit, which always counts, and a pin, which never does.
    start_layers = {patch["layer"] for patch in patches if _copies_donor(patch)}
    for variant in variants:
        if edited_layers := [patch["layer"] for patch in variant if "action" in patch]:
            start_layers.add(min(edited_layers))
    if relay := settings.get("relay"):
        start_layers.add(min(relay)[0])

    sites = {_site_of(patch) for patch in patches if "ranges" in patch}
    sites.add((0, "resid_pre"))
    if "skip_layers" in settings["shortcuts"]:
        sites |= {(layer, "resid_pre") for layer in start_layers}
        sites |= set(skipped_outputs(layout, max(start_layers, default=0)).values())
    past_mixers = {_site_of(patch) for patch in patches} & sites_past_mixers(layout, settings)
    return sites | {(layer, "heads") for layer, _ in past_mixers if layer in start_layers}


def sites_past_mixers(layout: Layout, settings: Settings) -> set[SiteKey]:
    """Return the sites that a row can be patched at without going through their layer's mixer."""
    if "skip_mixers" not in settings["shortcuts"]:
        return set()
    relayed_layers = {layer for layer, _ in settings.get("relay") or ()}
    sites = set()
    for index, layer in enumerate(layout["layers"]):
        if can_hold(layer) and index not in relayed_layers and (index, "features") not in layout.get("edits", {}):
            names = list(layer["sites"])
            sites |= {(index, name) for name in names[names.index("heads") :] if "." not in name}
    return sites


def plan_rows(trial: Trial, base: Run, donor: Run, past_mixers: set[SiteKey], settings: Settings) -> list[Row | None]:
    """Return for each variant its row, or None if it changes nothing."""
    skips_layers = "skip_layers" in settings["shortcuts"]
    alignment = trial.get("align") or [(0, 0, base["length"])]
    changes = None
    if "skip_unchanged" in settings["shortcuts"]:
        copied = {_site_of(patch) for variant in trial["variants"] for patch in variant if _copies_donor(patch)}
        changes = _find_changes(base, donor, copied, alignment, settings["tolerance"])
    rows: list[Row | None] = []
    for variant in trial["variants"]:
        first_changes = [(patch["layer"], _first_change(patch, changes)) for patch in variant]
        effective = [(layer, position) for layer, position in first_changes if position is not None]
        if not effective:
            rows.append(None)
            continue
        # After the first patch that changes something, the run is no longer the base run: all later ones count.
        first_layer = min(layer for layer, _ in effective)
        patches = [patch for patch in variant if patch["layer"] >= first_layer]
        held = _held_layers(patches, first_layer if skips_layers else None, past_mixers, base["length"])
        whole = any(patch.get("whole") for patch in variant)
        cut = 0
        if base["reusable"] and not whole:
            cut = min(base["length"] - base["scored"], *(position for _, position in effective))
        rows.append(
            {
                "base": base,
                "actions": _actions(patches, base, donor, alignment, held),
                "start": first_layer if skips_layers else 0,
                "cut": cut,
                "own_cut": cut,
                "whole": whole,
                "held": held,
            }
        )
    return rows


def rows_by_cut(layout: Layout, rows: list[Row], settings: Settings) -> dict[int, list[Row]]:
    """Group rows by their cut, in the order in which they join a pass.

    A few rows are moved to an earlier cut, where that costs less than another pass.
    """
    by_cut: dict[int, list[Row]] = {}
    for row in rows:
        by_cut.setdefault(row["cut"], []).append(row)
    if "share_batches" in settings["shortcuts"]:
        for cut, earlier in pairwise(sorted(by_cut, reverse=True)):
            depths = [len(layout["layers"]) - row["start"] for row in by_cut[cut]]
            if (cut - earlier) * sum(depths) < settings["pass_tokens"] * max(depths):
                for row in by_cut.pop(cut):
                    row["cut"] = earlier
                    by_cut[earlier].append(row)
    return {cut: sorted(group, key=_joining_order) for cut, group in by_cut.items()}


def _joining_order(row: Row) -> tuple[int, bool]:
    """Of the rows that join at one layer, the held ones come last, so that the mixer can take a slice of the batch."""
    return row["start"], row["start"] in row["held"]


def _site_of(patch: SitePatch) -> SiteKey:
    return patch["layer"], patch["site"]


def _copies_donor(patch: SitePatch) -> bool:
    return "ranges" in patch and not patch.get("pinned")


def _held_layers(patches: list[SitePatch], start: int | None, past_mixers: set[SiteKey], length: int) -> set[int]:
    """Return the layers where a row's heads are its base run's: the one it starts in, and those that first pin them."""
    held, seen = set(), set()
    for patch in patches:
        layer = patch["layer"]
        if layer not in seen and (layer == start or _pins_all_heads(patch, length)):
            held.add(layer)
        seen.add(layer)
    return held - {patch["layer"] for patch in patches if _site_of(patch) not in past_mixers}


def _pins_all_heads(patch: SitePatch, length: int) -> bool:
    if not patch.get("pinned") or patch["site"] != "heads" or patch.get("index") is not None:
        return False
    return [(start, stop) for start, stop in patch["ranges"]] == [(0, length)]


def _actions(
    patches: list[SitePatch], base: Run, donor: Run, alignment: Alignment, held: set[int]
) -> list[tuple[SiteKey, Action]]:
    """Return a row's patches as actions of the executor. Where the row is held, its heads need no pin."""
    actions: list[tuple[SiteKey, Action]] = []
    for patch in patches:
        site = _site_of(patch)
        if "action" in patch:
            actions.append((site, patch["action"]))
        elif not patch.get("pinned"):
            actions += [(site, copy) for copy in _copies(patch, donor["reads"][site], alignment)]
        elif patch["site"] != "heads" or patch["layer"] not in held:
            actions += [(site, copy) for copy in _copies(patch, base["reads"][site], [(0, 0, base["length"])])]
    return actions


def _copies(patch: SitePatch, value: Tensor, alignment: Alignment) -> list[WriteAction]:
    """Return the actions that copy `value` over the patch's ranges: one for each aligned stretch."""
    actions: list[WriteAction] = []
    for base_start, donor_start, length in alignment:
        ranges = [(max(start, base_start), min(stop, base_start + length)) for start, stop in patch["ranges"]]
        shift = donor_start - base_start
        actions.append({"op": "copy", "ranges": ranges, "index": patch.get("index"), "value": value, "shift": shift})
    return actions


def _find_changes(base: Run, donor: Run, sites: set[SiteKey], alignment: Alignment, tolerance: float) -> Changes:
    """Return where two runs differ at these sites. Any difference counts, with one exception.

    Before the first input that differs, a causal model's runs can differ only by rounding, when they came from
    batches of different shapes; there a tenth of the tolerance is allowed. Attention that looks ahead leaves real
    differences there, which are far larger.
    """
    if not sites:
        return {}
    input_differs = _gaps(base, donor, (0, "resid_pre"), alignment).ne(0).any(-1)
    shared = ((input_differs.cumsum(0) == 0) & input_differs.any())[:, None]
    parts = []
    for site in sites:
        gaps = _gaps(base, donor, site, alignment)
        sizes = base["reads"][site].abs().amax(-1).reshape(len(gaps), -1)
        allowed = sizes * (tolerance / 10) * shared.to(gaps.device)
        parts.append(torch.logical_not(gaps <= allowed).T.to(input_differs.device))
    by_head = iter(torch.cat(parts).tolist())  # the one wait for the device
    return {site: [bytes(next(by_head)) for _ in part] for site, part in zip(sites, parts, strict=True)}


def _gaps(base: Run, donor: Run, site: SiteKey, alignment: Alignment) -> Tensor:
    """Return the largest difference at each [position, head or feature]; 0 where there is no counterpart."""
    base_value, donor_value = base["reads"][site], donor["reads"][site]
    if site[1] == "features":  # most are zero in both runs
        base_value, donor_value = base_value[..., None], donor_value[..., None]
    gaps = base_value.new_zeros(base_value.shape[:-1])
    for base_start, donor_start, length in alignment:
        in_base, in_donor = slice(base_start, base_start + length), slice(donor_start, donor_start + length)
        gaps[in_base] = (base_value[in_base] - donor_value[in_donor]).abs_().amax(-1)
    return gaps.reshape(len(base_value), -1)


def _first_change(patch: SitePatch, changes: Changes | None) -> int | None:
    """Return the first position that a patch changes, if any. Without `changes`, every copy counts."""
    if "action" in patch or patch.get("pinned"):
        return patch.get("first")
    if changes is None:
        return next((start for start, stop in patch["ranges"] if start < stop), None)
    by_head = changes[_site_of(patch)]
    index = patch.get("index")
    if index is not None and len(by_head) > 1:  # neurons and experts share one entry
        by_head = [by_head[index]]
    positions = [differs.find(1, start, stop) for differs in by_head for start, stop in patch["ranges"]]
    return min((position for position in positions if position >= 0), default=None)
