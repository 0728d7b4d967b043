"""A causal trace in words, and the picture that suits its axes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from mechdx.analyzers.patching._base import Effect
from mechdx.analyzers.patching._recovery import ENDS, Traced, crossings
from mechdx.core.case import MEDIA
from mechdx.core.view import View
from mechdx.core.words import count, percent

if TYPE_CHECKING:
    from mechdx.analyzers.patching.causal_trace import CausalTrace
    from mechdx.engine.model import WhiteBoxModel

_COMPONENTS = {
    "resid_pre": "residual stream",
    "attn_out": "attention output",
    "mlp_out": "MLP output",
    "head": "head output",
}
_NOTABLE = 0.05
"""The smallest share of the effect that a finding mentions."""


def locate(
    trace: CausalTrace, arrays: xr.Dataset, depth: int, effect: Effect, cases: list[Traced]
) -> tuple[str, dict[str, Any]]:
    """Where the effect is carried, as a sentence and as entries for the summary."""
    floor = effect.noise / abs(effect.summary["effect"])
    ranked = [site for site in _ranked(arrays) if abs(site["recovery"]) > floor]
    found: dict[str, Any] = {"top_sites": sorted(ranked, key=lambda site: -abs(site["recovery"]))[:10]}
    if trace.component == "resid_pre" and trace.by != "all":
        source, last = (arrays[f"{name}_recovery"].values for name in ENDS)
        layers = arrays["layer"].values.tolist()
        crossed = crossings(source, last, layers, max(case.last_injection for case in cases))
        for name, layer in crossed.items():
            found |= {f"{name}_layer": layer, f"{name}_depth": None if layer is None else layer / depth}
        sentence = _journey(_called({case.measured.pair.source_name for case in cases}), source, last, layers, crossed)
        if len(layers) < depth:
            sentence = f"Of the {count(len(layers), 'layer')} traced: {sentence[0].lower()}{sentence[1:]}"
        aligned = sum(bool(np.isfinite(case.grid[:, case.columns.index("source")]).any()) for case in cases)
        if 0 < aligned < len(cases):
            sentence += f" The source could be patched in only {aligned} of the {len(cases)} cases."
        return sentence, found
    if trace.component == "resid_pre":
        return "Patching the residual at all positions cannot locate it; use by='position' or 'span'.", found
    return _strongest(trace, ranked), found


def trace_view(trace: CausalTrace, model: WhiteBoxModel, arrays: xr.Dataset, effect: Effect) -> View:
    value = "change" if effect.weak else "recovery"
    axes: list[str] = [axis for axis in ("layer", "head", "position", "span") if axis in arrays[value].dims]
    verb, share = ("Restoring", "recovered") if trace.direction == "denoising" else ("Corrupting", "removed")
    window = f", {trace.window} layers at a time" if trace.window > 1 else ""
    numbers = effect.summary
    starred = "token" in arrays.coords and bool((arrays["token"] != arrays["tokens"][0]).any())
    return View(
        kind="heatmap" if axes[1:] else "curve",
        title=f"{verb} {'each' if trace.component == 'head' else 'the'} {_COMPONENTS[trace.component]}{window}",
        subtitle=(
            f"{model.name} · {count(arrays.sizes['case'], 'case')} · {trace.score_name}: "
            f"clean {numbers['clean']:+.2f}, corrupted {numbers['corrupted']:+.2f}"
            + (" · grey: not measured" if axes[1:] and arrays[value].isnull().any() else "")
        ),
        value=value,
        value_label=f"{trace.score_name} {share} (effect too weak for shares)"
        if effect.weak
        else f"share of effect {share}",
        interval=[f"{value}_low", f"{value}_high"],
        axes=axes,
        labels={axis: label for axis, label in (("position", "token"), ("span", "label")) if axis in axes},
        axis_titles={"position": "token (* varies across cases)" if starred else "token"},
    )


def _ranked(arrays: xr.Dataset) -> list[dict[str, Any]]:
    """The sites at both ends of the order by recovery, highest first."""
    if "span" in arrays.dims:
        arrays = arrays.isel(span=arrays["label"].values != "")
    recovery = arrays["recovery"]
    flat = recovery.values.ravel()
    order = [int(index) for index in np.argsort(-flat, kind="stable") if np.isfinite(flat[index])]
    sites = []
    for index in dict.fromkeys(order[:10] + order[-10:]):
        at = dict(zip(map(str, recovery.dims), np.unravel_index(index, recovery.shape), strict=True))
        site = {axis: arrays[axis].values[i].item() for axis, i in at.items()}
        for axis, label in (("position", "token"), ("span", "label")):
            if axis in at:
                site[label] = str(arrays[label].values[at[axis]])
        interval = [arrays[end].values.flat[index] for end in ("recovery_low", "recovery_high")]
        sites.append({**site, "recovery": float(flat[index]), "interval": interval})
    return sites


def _called(sources: set[str | None]) -> str:
    name = next(iter(sources)) if len(sources) == 1 else "source"
    return "The changed text" if name is None else f"The {name}" if name in (*MEDIA, "source") else f"The span {name!r}"


def _journey(
    called: str, source: np.ndarray, last: np.ndarray, layers: list[int], crossed: dict[str, int | None]
) -> str:
    handoff, readout = crossed["handoff"], crossed["readout"]
    if np.isnan(source).all():
        opening = f"{called} has no aligned tokens to patch"
    elif handoff is not None:
        held = layers.index(handoff) - 1
        opening = f"{called} carries most of it up to layer {layers[held]} ({percent(source[held])})"
    elif source[-1] >= 0.5:
        opening = f"{called} still carries most of it at layer {layers[-1]} ({percent(source[-1])})"
    else:
        opening = f"{called} never carries half of it ({percent(np.nanmax(source))} at most)"
    if readout is None:
        return f"{opening}; the last token never carries half ({percent(np.nanmax(last))} at most)."
    return f"{opening}; the last token carries most from layer {readout} ({percent(last[layers.index(readout)])})."


def _strongest(trace: CausalTrace, ranked: list[dict[str, Any]]) -> str:
    def listed(sites: list[dict[str, Any]]) -> str:
        names = [f"{_name(site)} ({percent(site['recovery'])})" for site in sites]
        return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))

    noun = "head" if trace.component == "head" else _COMPONENTS[trace.component]
    helping = [site for site in ranked[:3] if site["recovery"] >= _NOTABLE]
    opposing = [site for site in ranked[::-1][:2] if site["recovery"] <= -_NOTABLE]
    sentence = f"No single {noun} carries {percent(_NOTABLE)} of it"
    if helping:
        several = len(helping) > 1
        sentence = f"The {noun}{'s that carry' if several else ' that carries'} the most {'are' if several else 'is'} "
        sentence += listed(helping)
    if opposing:
        sentence += f"; {listed(opposing)} {'work' if opposing[1:] else 'works'} against it"
    return sentence + "."


def _name(site: dict[str, Any]) -> str:
    name = f"{site['layer']}.{site['head']}" if "head" in site else f"layer {site['layer']}"
    if "position" in site:
        return f"{name} at token {site['position']}, {site['token']!r}"
    return f"{name} at the {site['label']}" if "span" in site else name
