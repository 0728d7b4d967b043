"""The two areas by which MIB (Mueller et al. 2025) judges a ranking of edges, CPR and CMD."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from scipy.integrate import trapezoid

from mechdx.analyzers.patching._graph import ComputationGraph, Edges
from mechdx.stats.bootstrap import Floats, ratio_of_means, with_interval
from mechdx.views.spec import View

PERCENTS = (0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100)
"""The sizes of MIB's circuits, in percent of all edges."""
RANKINGS = ("by score (CPR)", "by absolute score (CMD)")


def area_sizes(graph: ComputationGraph) -> list[int]:
    """Return the number of edges at each of `PERCENTS`, rounded down."""
    return [round(10 * percent) * graph.n_edges // 1000 for percent in PERCENTS]


def area_rankings(graph: ComputationGraph, scores: Floats, effect: float) -> list[Edges]:
    """Return all edges in the order of each of `RANKINGS`. An edge helps if its score has the sign of the `effect`.

    MIB goes on to drop the edges that lead nowhere or come from no kept input, which changes no run's result.
    """
    return [graph.ranked(np.copysign(1, effect) * scores), graph.ranked(np.abs(scores))]


@dataclass(frozen=True)
class Areas:
    """The curves of faithfulness under both rankings, and their areas."""

    gains: Floats
    """[case, ranking, percent]: a circuit's score minus the corrupted run's."""
    effects: Floats
    """Each case's clean score minus its corrupted one; NaN if the effect is too weak to divide by."""
    seed: int

    def arrays(self) -> xr.Dataset:
        curves = ratio_of_means(self.gains, self.effects, self.seed)
        variables = with_interval("ranked_faithfulness", ("ranking", "percent"), curves)
        return xr.Dataset(variables, {"ranking": list(RANKINGS), "percent": list(PERCENTS)})

    def summary(self) -> dict[str, Any]:
        """Return the areas, by the trapezoid rule on a linear axis from 0.001 to 1."""
        shares = np.array(PERCENTS) / 100
        cpr = ratio_of_means(trapezoid(self.gains[:, 0], shares), self.effects, self.seed)
        by_absolute = ratio_of_means(self.gains[:, 1], self.effects, self.seed).value
        return {
            "cpr": float(cpr.value),
            "cpr_interval": [float(cpr.low), float(cpr.high)],
            "cmd": float(trapezoid(np.abs(1 - by_absolute), shares)),
        }


def areas_view(summary: dict[str, Any], subtitle: str) -> View:
    return View(
        name="areas",
        kind="curve",
        title=f"Circuits of the top edges: CPR {summary['cpr']:.2f}, CMD {summary['cmd']:.3f}",
        subtitle=subtitle,
        value="ranked_faithfulness",
        value_label="faithfulness",
        interval=["ranked_faithfulness_low", "ranked_faithfulness_high"],
        axes=["percent", "ranking"],
        axis_titles={"percent": "% of edges (the areas are taken on a linear axis)"},
        spacing="log",
    )
