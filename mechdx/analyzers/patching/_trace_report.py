"""A causal trace in words, and the picture that suits its axes."""

from __future__ import annotations

from typing import Any

import numpy as np
import xarray as xr

from mechdx.analyzers.patching._base import Effect, last_phrase, source_phrase
from mechdx.analyzers.patching._recovery import ENDS, TracedCase, crossings
from mechdx.analyzers.patching._sites import COMPONENTS, describe_strongest, ranked_sites
from mechdx.core.formatting import count, percent
from mechdx.engine.sweeps import Direction
from mechdx.views.spec import View


def locate(
    arrays: xr.Dataset, effect: Effect, cases: list[TracedCase], *, component: str, by: str, depth: int
) -> tuple[str, dict[str, Any]]:
    """Return where the effect is carried, as a sentence and as entries for the summary."""
    ranked = ranked_sites(arrays, "recovery", "recovery", effect)
    summary: dict[str, Any] = {"top_sites": sorted(ranked, key=lambda site: -abs(site["recovery"]))[:10]}
    if component == "resid_pre" and by != "all":
        source, last = (arrays[f"{name}_recovery"].values for name in ENDS)
        layers = arrays["layer"].values.tolist()
        crossed = crossings(source, last, layers, max(case.last_injection for case in cases))
        for name, layer in crossed.items():
            summary |= {f"{name}_layer": layer, f"{name}_depth": None if layer is None else layer / depth}
        source_name = source_phrase([case.paired for case in cases])
        sentence = _describe_route(f"T{source_name[1:]}", last_phrase(cases[0].paired), source, last, layers, crossed)
        if len(layers) < depth:
            sentence = f"Of the {count(len(layers), 'layer')} traced: {sentence[0].lower()}{sentence[1:]}"
        aligned = sum(bool(np.isfinite(case.grid[:, case.columns.index("source")]).any()) for case in cases)
        if 0 < aligned < len(cases):
            sentence += f" The source could be patched in only {aligned} of the {len(cases)} cases."
        return sentence, summary
    if component == "resid_pre":
        return "Patching the residual at all positions cannot locate it; use by='position' or 'span'.", summary
    return describe_strongest("head" if component == "head" else COMPONENTS[component], ranked, "recovery"), summary


def trace_view(
    arrays: xr.Dataset,
    effect: Effect,
    *,
    component: str,
    direction: Direction,
    window: int,
    score_name: str,
    subtitle: str,
) -> View:
    """Return the heatmap or curve of the recoveries; of the raw changes, if the effect is weak."""
    value = "change" if effect.weak else "recovery"
    axes: list[str] = [axis for axis in ("layer", "head", "position", "span") if axis in arrays[value].dims]
    verb, share = ("Restoring", "recovered") if direction == "denoising" else ("Corrupting", "removed")
    title = f"{verb} {'each' if component == 'head' else 'the'} {COMPONENTS[component]}"
    if window > 1:
        title += f", {window} layers at a time"
    if len(axes) > 1 and arrays[value].isnull().any():
        subtitle += " · grey: not measured"
    value_label = f"{score_name} {share} (effect too weak for shares)" if effect.weak else f"share of effect {share}"
    starred = "token" in arrays.coords and bool((arrays["token"] != arrays["tokens"][0]).any())
    return View(
        name="recovery",
        kind="heatmap" if len(axes) > 1 else "curve",
        title=title,
        subtitle=subtitle,
        value=value,
        value_label=value_label,
        interval=[f"{value}_low", f"{value}_high"],
        axes=axes,
        labels={axis: label for axis, label in (("position", "token"), ("span", "label")) if axis in axes},
        axis_titles={"position": "token (* varies across cases)" if starred else "token"},
    )


def _describe_route(
    source_name: str,
    last_name: str,
    source: np.ndarray,
    last: np.ndarray,
    layers: list[int],
    crossed: dict[str, int | None],
) -> str:
    """Return a sentence on how long the source carries the effect, and from where the last token does."""
    handoff = crossed["handoff"]
    readout = crossed["readout"]
    if np.isnan(source).all():
        opening = f"{source_name} has no aligned tokens to patch"
    elif handoff is not None:
        held = layers.index(handoff) - 1
        opening = f"{source_name} carries most of it up to layer {layers[held]} ({percent(source[held])})"
    elif source[-1] >= 0.5:
        opening = f"{source_name} still carries most of it at layer {layers[-1]} ({percent(source[-1])})"
    else:
        opening = f"{source_name} never carries half of it ({percent(np.nanmax(source))} at most)"
    if readout is None:
        return f"{opening}; the {last_name} never carries half ({percent(np.nanmax(last))} at most)."
    return f"{opening}; the {last_name} carries most from layer {readout} ({percent(last[layers.index(readout)])})."
