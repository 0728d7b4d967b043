"""The cases' patched scores, gathered into arrays on common axes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import xarray as xr

from mechdx.analyzers.base.types import Measurement
from mechdx.analyzers.patching._arrays import effect_arrays, own_effects, token_axis
from mechdx.analyzers.patching._base import PairedScores, last_phrase
from mechdx.analyzers.patching._grid import SiteGrid
from mechdx.core.journal import Journal
from mechdx.engine.sweeps import Direction
from mechdx.media.thumbnails import Picture
from mechdx.media.token_maps import Map
from mechdx.stats.bootstrap import Floats, IntervalEstimate, mean, ratio_of_means, with_interval

if TYPE_CHECKING:
    from mechdx.engine.model import WhiteBoxModel

ENDS = ("source", "last")
"""The two spans between which the effect travels."""


@dataclass(frozen=True)
class TracedMedium:
    """How a case's columns lie on its picture or sound."""

    token_map: Map | None
    """Its grids hold the columns' indices. It is dropped, with its items, once the case has been measured."""
    box: np.ndarray | None
    """The case's `bbox`."""
    regions: tuple[str, ...] = ()
    unplaced: tuple[str, ...] = ()
    """In a trace by region, the columns that show a part of the medium, and those that show none."""
    pictures: list[Picture] = field(default_factory=list)


@dataclass(frozen=True)
class TracedCase:
    """One case's patched scores, as (row, column, unit) of the grid. A column is a position or a span's name."""

    paired: PairedScores
    direction: Direction
    columns: list[Any]
    grid: Floats
    labels: dict[str, str] = field(default_factory=dict)
    """The labels of the spans that are named by their first words, or by their seconds."""
    medium: TracedMedium | None = None

    @property
    def last_injection(self) -> int:
        """The last layer at which the model adds media features again; 0 if it never does."""
        return max(self.paired.scores.reinjected, default=0)

    @property
    def gain(self) -> Floats:
        """How far each patch moved the score towards the other run's: the numerator of recovery."""
        scores = self.paired.scores
        return self.grid - scores.corrupted if self.direction == "denoising" else scores.clean - self.grid


def crossings(source: Floats, last: Floats, layers: Sequence[int], after: int) -> dict[str, int | None]:
    """Return the hand-off layer and the readout layer, each None if there is none.

    At the hand-off, the source's recovery first drops below a half, having been above it. At the readout, the last
    token's first reaches a half. Up to layer `after`, features are still added to the source, so it has no hand-off.
    """
    settled = np.array(layers) >= after
    dropped = np.flatnonzero((source < 0.5) & np.maximum.accumulate((source >= 0.5) & settled))
    reached = np.flatnonzero(last >= 0.5)
    return {
        "handoff": layers[dropped[0]] if len(dropped) else None,
        "readout": layers[reached[0]] if len(reached) else None,
    }


def recovery_arrays(
    measured: Sequence[Measurement],
    model: WhiteBoxModel,
    *,
    grid: SiteGrid,
    by: str,
    ablated: bool,
    weak: bool,
    seed: int,
    journal: Journal,
) -> xr.Dataset:
    """Return the cases' patched scores and recoveries, and their means; if `ablated`, drops in place of recoveries.

    `by` names the columns' axis.
    """
    cases: list[TracedCase] = [measurement.data for measurement in measured]
    pairs = [case.paired for case in cases]
    variables, coords = effect_arrays(measured, pairs)
    columns = _columns(cases, by)
    patched = _stack(cases, columns, "grid")
    gain = _stack(cases, columns, "gain")
    effects = variables["effect"][1]
    own = own_effects(pairs)
    divisors = np.full_like(effects, np.nan) if weak else effects

    site = grid.dims(by)
    variables |= {"patched": (("case", *site), patched), "n_cases": (site, np.isfinite(patched).sum(0))}
    estimates: dict[str, tuple[tuple[str, ...], IntervalEstimate]]
    if ablated:
        del variables["corrupted"], variables["effect"]
        variables["drop"] = (("case", *site), gain)
        estimates = {"mean_drop": (site, mean(gain, seed))}
    else:
        variables["case_recovery"] = (("case", *site), gain / own[:, None, None, None])
        estimates = {"recovery": (site, ratio_of_means(gain, divisors, seed))}
    if weak:  # there is nothing to divide by, so the picture falls back on this
        estimates["change"] = (site, mean(gain, seed))
    if not (grid.unit_axis or ablated):
        for name in (end for end in ENDS if end in cases[0].columns):
            span_gain = _stack(cases, [name], "gain")[..., 0, 0]
            estimates[f"{name}_recovery"] = ((grid.row_axis,), ratio_of_means(span_gain, divisors, seed))
    for name, (dims, estimate) in estimates.items():
        variables |= with_interval(name, dims, estimate)

    coords |= grid.coords(model) | {by: columns}
    if by == "position":
        variables["tokens"], coords["token"] = token_axis(pairs, model, len(columns), journal)
    elif by == "span":
        coords["label"] = ("span", _span_labels(cases, columns))
    arrays = xr.Dataset(variables, coords)
    return arrays.isel({"all": 0, "unit": 0}, drop=True, missing_dims="ignore")


def _columns(cases: list[TracedCase], by: str) -> list[Any]:
    """Return all cases' columns, in the order in which they are plotted."""
    names = list(dict.fromkeys(name for case in cases for name in case.columns))
    if by == "position":
        return sorted(name for name in names if name not in ENDS)
    return sorted(names, key=lambda name: {"source": 0, "between": 2, "earlier": 2, "other": 2, "last": 3}.get(name, 1))


def _stack(cases: list[TracedCase], columns: list[Any], part: Literal["grid", "gain"]) -> Floats:
    """Return the cases' grids or gains as (case, row, column, unit), with NaN where a case has no such column."""
    stacked = np.full((len(cases), cases[0].grid.shape[0], len(columns), cases[0].grid.shape[2]), np.nan)
    places = {name: place for place, name in enumerate(columns)}
    for row, case in zip(stacked, cases, strict=True):
        own = [index for index, name in enumerate(case.columns) if name in places]
        row[:, [places[case.columns[index]] for index in own]] = getattr(case, part)[:, own]
    return stacked


def _span_labels(cases: list[TracedCase], spans: list[str]) -> list[str]:
    """Return the spans' labels. A span that is the source in every case gets "", so that it is shown once."""
    sources = {case.paired.pair.source_name for case in cases}
    source_name = sources.pop() if len(sources) == 1 else None
    labels = {"last": last_phrase(cases[0].paired), "between": "tokens between", "earlier": "earlier tokens"}
    labels["other"] = "other positions"
    for name in spans:
        if len(own := {case.labels[name] for case in cases if name in case.labels}) == 1:
            labels[name] = own.pop()
    if source_name is not None:
        labels |= {source_name: "", "source": "source" if source_name == "source" else f"{source_name} (source)"}
    return [labels.get(name, name) for name in spans]
