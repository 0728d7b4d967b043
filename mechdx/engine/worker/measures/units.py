"""Measures of single neurons, features and directions along a text."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from mechdx.engine.worker.attention import to_device
from mechdx.engine.worker.executor import forward

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import TypedDict

    from jaxtyping import Float
    from torch import Tensor

    from mechdx.engine.worker.measures.types import MeasureSettings
    from mechdx.engine.worker.types import Actions, Envoy, JobCase, Layout, Pass, SiteKey

    class UnitReading(TypedDict):
        index: int | None
        """The neuron, feature or head; None for the site's whole vector."""
        direction: list[float] | None
        """What that is projected on, unless it is a single number."""

    class ValuesSettings(MeasureSettings):
        sites: list[SiteKey]
        units: list[list[UnitReading]]
        """For each site."""

    class SummarySettings(MeasureSettings):
        sites: list[SiteKey]
        sign: int
        """With −1, a `peak` is the lowest value, negated."""

    class WindowCase(JobCase):
        measured: list[int]
        """The first position that counts, and the one after the last."""


def unit_values(
    root: Envoy, layout: Layout, plan: Pass, cases: list[WindowCase], settings: ValuesSettings
) -> list[dict[str, Float[Tensor, "position unit"]]]:
    """Measure the `values` of some units at the measured positions, site after site."""
    return [
        {"values": row}
        for row in _read(root, layout, plan, settings, [partial(_chosen, units, cases) for units in settings["units"]])
    ]


def unit_summaries(
    root: Envoy, layout: Layout, plan: Pass, cases: list[WindowCase], settings: SummarySettings
) -> list[dict[str, Float[Tensor, " unit"]]]:
    """Measure every unit of the sites over the measured positions: its `peak`, and its sums."""
    keeps = [partial(_summaries, settings["sign"], cases)] * len(settings["sites"])
    names = ("peak", "total", "squares", "positive")
    return [dict(zip(names, row, strict=True)) for row in _read(root, layout, plan, settings, keeps)]


def _read(
    root: Envoy, layout: Layout, plan: Pass, settings: Any, keeps: Sequence[Callable[[Tensor], list[Tensor]]]
) -> list[Tensor]:
    """Return, for each row, what is kept of each site, joined along the last axis."""
    sites = settings["sites"]
    actions: Actions = {site: [{"op": "read", "keep": keep}] for site, keep in zip(sites, keeps, strict=True)}
    reads = forward(root, layout, {**plan, "actions": actions})["reads"]
    by_row = zip(*(reads[site] for site in sites), strict=True)
    return [torch.cat([part.to(parts[0].device) for part in parts], -1) for parts in by_row]


def _chosen(
    units: list[UnitReading], cases: list[WindowCase], value: Float[Tensor, "row position ..."]
) -> list[Float[Tensor, "position unit"]]:
    columns = []
    for unit in units:
        part = (value if unit["index"] is None else value[:, :, unit["index"]]).float()
        if unit["direction"] is not None:
            part = (part.flatten(2) * to_device(unit["direction"], part)).sum(-1)
        columns.append(part)
    return [row[slice(*case["measured"])] for row, case in zip(torch.stack(columns, -1), cases, strict=True)]


def _summaries(
    sign: int, cases: list[WindowCase], value: Float[Tensor, "row position unit"]
) -> list[Float[Tensor, "4 unit"]]:
    summaries = []
    for row, case in zip(value, cases, strict=True):
        part = row[slice(*case["measured"])].float()
        peak = part.amax(0) if sign > 0 else -part.amin(0)
        summaries.append(torch.stack([peak, part.sum(0), part.square().sum(0), (part > 0).sum(0).float()]))
    return summaries
