"""The search for units as a Result. Every number that it draws is exact; gradients only chose what to try."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from mechdx.core.formatting import count, listed
from mechdx.core.sites import Site
from mechdx.diagnosis.mechanism.context import MechanismContext
from mechdx.diagnosis.mechanism.unit_search import Scaled, Search, silenced
from mechdx.diagnosis.mechanism.units import name_of, unit_details, units_text
from mechdx.results.result import Result
from mechdx.stats import binary, bootstrap
from mechdx.views.spec import View

KEY = "head_scaling"
QUESTION = "Which heads or neurons push the wrong answer, and does scaling them mend it?"


def factor_text(factor: float) -> str:
    return f"{factor:g}".replace("-", "−")


def scaling_result(context: MechanismContext, search: Search) -> Result:
    """Return what the search measured, with a view of the silenced heads and one of the trials."""
    rows = list(search.margins)
    margins = np.array([search.margins[row] for row in rows])
    ids = [str(context.study.cases[row].id) for row in rows]
    arrays = _silencing_arrays(context, search, rows).assign_coords(case=ids).assign(margin=("case", margins))
    views = [_silencing_view(context, arrays)] if arrays["change_mean"].count() else []
    if search.trials:
        arrays.update(_trial_arrays(search))
        views.append(
            View(
                name="trials",
                kind="bars",
                title="Scaling sets of heads or neurons",
                subtitle=f"{context.model.name} · {count(len(search.tried), 'case')} of the discovery half",
                value="right",
                value_label="share where the right answer leads",
                interval=["right_low", "right_high"],
                axes=["trial"],
                axis_titles={"trial": ""},
            )
        )
    table = pd.DataFrame({"id": ids, "status": "ok", "reason": None, "margin": margins})
    caveats = [*context.journal.caveats, "These cases chose the units, so they flatter them; most are failures."]
    caveats.append("A failure counts as mended only if its right answer also grows no less likely.")
    if (chosen := search.chosen) is not None:
        table["scaled_margin"] = [search.scaled[chosen].get(row, np.nan) for row in rows]
    summary = {
        "n_cases": len(rows),
        "n_ok": len(rows),
        **unit_details(chosen.units if chosen else ()),
        "factor": chosen and chosen.factor,
        "change_when_silenced": {_short_name(unit): search.change(unit) for unit in search.shortlist},
    }
    return Result(
        analyzer=KEY,
        finding=_finding(search),
        summary=summary,
        table=table,
        arrays=arrays,
        checks=list(context.journal.checks.values()),
        caveats=caveats,
        views=views,
        about={
            "question": QUESTION,
            "evidence": "interventional",
            "signals": {"margin": "The margin as it is.", "scaled_margin": "The margin with the chosen units scaled."},
            "options": {"seed": context.study.seed},
            "model": context.model.describe(),
            "calls": context.journal.calls,
        },
    )


def _silencing_arrays(context: MechanismContext, search: Search, rows: list[int]) -> xr.Dataset:
    """Return the change in each case's margin when each head is silenced, and its mean over the failures."""
    shape = (context.model.n_layers, 1 + max(head.index or 0 for head in context.heads))
    change = np.full((len(rows), *shape), np.nan)
    chosen = np.zeros(shape, bool)
    for head in context.heads:
        after = search.scaled.get(silenced(head), {})
        change[:, head.layer, head.index or 0] = [after.get(row, np.nan) - search.margins[row] for row in rows]
        chosen[head.layer, head.index or 0] = search.chosen is not None and head in search.chosen.units
    with warnings.catch_warnings(action="ignore"):  # heads that were not tried
        mean = bootstrap.mean(change[[search.margins[row] <= 0 for row in rows]], context.study.seed)
    variables: dict[str, Any] = bootstrap.with_interval("change_mean", ("layer", "head"), mean)
    variables |= {"change": (("case", "layer", "head"), change), "chosen": (("layer", "head"), chosen)}
    arrays = xr.Dataset(variables, {"layer": range(shape[0]), "head": range(shape[1])})
    return arrays if context.site == "heads" else arrays.isel(head=0, drop=True)


def _silencing_view(context: MechanismContext, arrays: xr.Dataset) -> View:
    tried = arrays["change"].where(arrays["margin"] <= 0).count("case").values
    least, most = int(tried[tried > 0].min()), int(tried.max())
    scope = count(most, "failure")
    if least < most:
        scope += f" for the strongest, {least} for the rest"
    by_head = "head" in arrays.dims
    subtitle = [context.model.name, scope]
    if by_head and arrays["chosen"].any():
        subtitle.append("dots: chosen")
    if by_head and (tried == 0).any():
        subtitle.append("grey: not measured")
    return View(
        name="silenced",
        kind="heatmap" if by_head else "bars",
        title="Silencing each head" if by_head else "Silencing each layer's attention",
        subtitle=" · ".join(subtitle),
        value="change_mean",
        value_label="margin gained by the right answer",
        interval=["change_mean_low", "change_mean_high"],
        axes=["layer", "head"] if by_head else ["layer"],
        marks="chosen" if by_head else None,
    )


def _trial_arrays(search: Search) -> xr.Dataset:
    """Return the share of cases that is right under each trial."""
    trials = sorted(
        search.trials, key=lambda trial: (trial.factor > 1, len(trial.units), str(trial.units), -trial.factor)
    )
    outcomes = [search.margins, *(search.earned[trial] for trial in trials)]
    rates = [binary.rate([margins[row] > 0 for row in search.tried]) for margins in outcomes]
    values = np.array([[rate["value"], *rate["interval"]] for rate in rates]).T
    names = ["as it is", *(_label(trial, chosen=trial == search.chosen) for trial in trials)]
    return xr.Dataset(bootstrap.with_interval("right", ("trial",), values), {"trial": names})


def _short_name(unit: Site) -> str:
    return f"neuron {name_of(unit)}" if unit.name == "neurons" else name_of(unit)


def _label(trial: Scaled, chosen: bool) -> str:
    names = [_short_name(unit) for unit in trial.units]
    units = ", ".join(names) if len(names) < 3 else f"{names[0]} and {len(names) - 1} more"
    label = f"{units} × {factor_text(trial.factor)}"
    return f"{label} (chosen)" if chosen else label


def _finding(search: Search) -> str:
    def changes(units: list[Site]) -> str:
        return listed([f"{units_text([unit])} ({search.change(unit):+.2f})" for unit in units])

    raising = sorted((unit for unit in search.shortlist if search.change(unit) > 0), key=search.change, reverse=True)[
        :3
    ]
    parts = []
    if raising:
        parts.append(f"The failures' margin rises most on silencing {changes(raising)}.")
    if search.holding_back:
        parts.append(f"It falls most on silencing {changes(search.holding_back)}.")
    if search.chosen is None:
        return " ".join([*parts, "No scaling that was tried mends more cases than it breaks."])
    fixed, broken = (int((search.flips(search.chosen) == side).sum()) for side in (1, -1))
    scaling = f"Scaling {units_text(search.chosen.units)} by {factor_text(search.chosen.factor)}"
    return " ".join([*parts, f"{scaling} mends {fixed} and breaks {broken} of {count(len(search.tried), 'case')}."])
