"""Where the answer is lost: whether the right one is present inside the model on the cases that it fails.

The best readout is chosen on the discovery half, whose cases are also read with the right candidate in other places:
its own failures are few to choose among hundreds of heads. Only held-out failures, as they are, test it.

A head or a probe that points to the right answer shows that it was found and lost, and a logit lens that ranks it first
shows that later layers overruled it. All this is observation.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from mechdx.analyzers.base.leads import Share, sentence
from mechdx.core.formatting import count, listed, percent
from mechdx.core.sites import Site
from mechdx.core.stacks import StackKind
from mechdx.diagnosis.mechanism.chance import UNREAD, hit_rates
from mechdx.diagnosis.mechanism.context import MechanismContext
from mechdx.diagnosis.mechanism.readouts import Kind, Reading, Readout, all_picks, read
from mechdx.diagnosis.mechanism.units import unit_details, units_text
from mechdx.diagnosis.study import StepOutput
from mechdx.results.result import Result
from mechdx.stats import one_sided
from mechdx.stats.bootstrap import Floats
from mechdx.views.spec import View

KEY = "answer_presence"
QUESTION = "On the failures, is the right answer present inside the model?"
MOST_CALLS = 300
FEWEST_CALLS = 40
_FEWEST_FAILURES = 8
_PROMISING = 0.005
"""The p on the discovery half, which the choice among readouts flatters, below which the other half is run."""
_SHOWN = 0.05
_MOST_JOINED = 2
"""So many runners-up may join the best head. Together they are a steadier readout than any one."""
_NAMES: dict[Kind, str] = {
    "head": "the heads' attention",
    "lens": "the logit lens",
    "probe": "a probe of the residual",
    "tower": "a probe of the tower's output",
}


class Rate(NamedTuple):
    """How often a readout points to the right answer on some failures."""

    share: float
    chance: float
    readings: list[Reading]
    hits: list[bool]

    @property
    def excess(self) -> float:
        return self.share - self.chance

    @property
    def by_row(self) -> dict[int, bool]:
        """The hits of the cases as they are."""
        return {one.row: hit for one, hit in zip(self.readings, self.hits, strict=True) if not one.is_moved}

    def p(self, groups: one_sided.Groups) -> float:
        """Return the p that the share is no higher than chance. `groups` are those of all the study's cases."""
        return one_sided.exceeds(np.array(self.hits), self.chance, groups[[one.row for one in self.readings]])


class Seen(NamedTuple):
    """What was observed, in a sentence."""

    text: str = ""
    is_absence: bool = False


@dataclass(frozen=True)
class Scan:
    """The readouts of one kind, on the discovery half."""

    rates: dict[Readout, Rate]
    best: Readout
    rate: Rate
    """That of the `best`, which may be several heads."""
    p: float
    """Of the best, uncorrected."""

    @property
    def is_promising(self) -> bool:
        return self.p <= _PROMISING


def investigate(context: MechanismContext, allowance: int, has_choices: bool, output: StepOutput) -> Seen:
    """Add the leads and the result, within `allowance` calls, and return what was seen.

    Without `has_choices`, each failure is a contest of two, whose chance level takes as many passing cases.
    """
    if context.model.stack_kind != StackKind.DECODER:
        return _not_run(output, "It needs a decoder-only model.")
    if allowance < FEWEST_CALLS:
        return _not_run(output, f"The budget leaves it fewer than {FEWEST_CALLS} calls.")
    if why := context.model.check_failure("resid_post") or context.model.check_failure("unembed"):
        return _not_run(output, f"The layers cannot be read: {why}.")
    rows = _sample(context, False, allowance // 2, 1 / 4 if has_choices else 1 / 2)
    if context.study.failed[rows].sum() < _FEWEST_FAILURES:
        return _not_run(output, f"It needs {_FEWEST_FAILURES} failures in the discovery half that can be traced.")
    to_confirm = int(context.study.failed[context.study.rows(confirming=True)].sum())
    discovery = read(context, rows, max(allowance - len(rows) - to_confirm, 0) if has_choices else 0)
    scans = _scans(context, discovery)
    if not scans:
        return _not_run(output, "No readout applies to enough of the failures.")

    promising = [scan for scan in scans.values() if scan.is_promising]
    present = sorted((scan for scan in promising if scan.best.kind != "lens"), key=lambda scan: scan.p)
    chosen = present[:1] + [scan for scan in promising if scan.best.kind == "lens"]
    held_out: list[Reading] = []
    if chosen:
        needs_passes = any(reading.lineup.failed and reading.lineup.is_forced for reading in discovery)
        passing = (1 / 4 if has_choices else 1 / 2) if needs_passes else 0
        held_out = read(context, _sample(context, True, allowance - len(discovery), passing))
    said = []
    for scan in chosen:
        if held_out and (tested := _rates(context, [scan.best], discovery, held_out)):
            lead = _lead(context, scan, tested[scan.best])
            output.leads.append((KEY, lead))
            if tested[scan.best].p(context.study.groups) <= _SHOWN:
                said.append(_figures(context, scan.best, tested[scan.best]))
    finding = " ".join(said) or _nothing_found(scans)
    output.results[KEY] = _result(context, discovery, scans, finding)
    return Seen(finding, not said)


def _not_run(output: StepOutput, why: str) -> Seen:
    output.not_run[KEY] = why
    return Seen()


def _sample(context: MechanismContext, confirming: bool, calls: int, passing: float) -> list[int]:
    """Return traceable cases of one half, of which up to the share `passing` pass."""
    study = context.study
    rows = study.rows(confirming=confirming)
    passes = context.traceable(rows[study.failed[rows] == 0], int(passing * calls))
    failures = context.traceable(rows[study.failed[rows] == 1], calls - len(passes))
    return failures + passes[: 2 * len(failures)]


def _rates(
    context: MechanismContext, alike: Sequence[Readout], discovery: Sequence[Reading], held_out: Sequence[Reading] = ()
) -> dict[Readout, Rate]:
    """Return the rates of readouts of one kind on the `held_out` failures, or without those on the `discovery` ones."""
    readings = held_out or discovery
    picks = all_picks(context, alike, discovery, held_out)
    applies = (picks != UNREAD).all(1)
    kept = [reading for reading, is_read in zip(readings, applies, strict=True) if is_read]
    failures = [(one, own) for one, own in zip(kept, picks[applies], strict=True) if one.lineup.failed]
    if sum(not one.is_moved for one, _ in failures) < _FEWEST_FAILURES:
        return {}
    shares, chances = hit_rates([reading.lineup for reading in kept], picks[applies])
    return {
        readout: Rate(
            float(shares[column]),
            float(chances[column]),
            [one for one, _ in failures],
            [bool(own[column] == one.lineup.right) for one, own in failures],
        )
        for column, readout in enumerate(alike)
    }


def _scans(context: MechanismContext, discovery: Sequence[Reading]) -> dict[Kind, Scan]:
    readouts = dict.fromkeys(readout for reading in discovery for readout in (*reading.scores, *reading.features))
    scans: dict[Kind, Scan] = {}
    for kind in _NAMES:
        alike = [readout for readout in readouts if readout.kind == kind]
        if alike and (rates := _rates(context, alike, discovery)):
            first, *others = sorted(rates, key=lambda readout: -rates[readout].excess)
            tried = {first: rates[first]}
            if kind == "head":
                sets = [first._replace(joined=tuple(others[: 1 + more])) for more in range(_MOST_JOINED)]
                tried |= _rates(context, sets, discovery)
            best = max(tried, key=lambda readout: tried[readout].excess)
            scans[kind] = Scan(rates, best, tried[best], tried[best].p(context.study.groups))
    return scans


def _heads(readout: Readout) -> list[Site]:
    return [Site("heads", member.layer, member.head) for member in readout.members if member.kind == "head"]


def _evidence(context: MechanismContext, readout: Readout) -> str:
    """Return what a readout does when it points to the right answer, which is "it"."""
    attending = (
        f"{units_text(_heads(readout))} {'together attend' if readout.joined else 'attends'}" if _heads(readout) else ""
    )
    depth = f"after {readout.layer} of {count(context.model.n_layers, 'layer')}"
    return {
        "head": f"{attending} to it more than to any other candidate in the prompt",
        "lens": f"{depth}, the logit lens ranks it first of the candidates",
        "probe": f"{depth}, a linear probe reads it from the residual",
        "tower": "a linear probe reads it from what the tower hands to the decoder",
    }[readout.kind]


def _figures(context: MechanismContext, readout: Readout, rate: Rate) -> str:
    return (
        f"In {percent(rate.share)} of {count(len(rate.hits), 'held-out failure')}, where chance gives "
        f"{percent(rate.chance)}, the right answer shows: {_evidence(context, readout)}."
    )


def _lead(context: MechanismContext, scan: Scan, held_out: Rate) -> Share:
    study = context.study
    readout = scan.best
    halves = (scan.rate, held_out)
    marked = {row: float(hit) for rate in halves for row, hit in rate.by_row.items()}
    floor = {row: rate.chance for rate in halves for row in rate.by_row}
    # The passes that these failures stand beside, so that the lead is scaled by the share of failures examined.
    passes = np.flatnonzero(study.failed == 0)
    rows = [*marked, *passes[: round(len(passes) * len(marked) / np.nansum(study.failed))].tolist()]
    is_lens = readout.kind == "lens"
    what = "the right answer leads at first and is overruled" if is_lens else "the right answer is found and then lost"
    clause = f"{what}: {_evidence(context, readout)}"
    where = unit_details(_heads(readout))
    if readout.kind in ("lens", "probe"):
        where["layers"] = [readout.layer - 1]
    return Share(
        cause=what,
        headline=sentence(clause),
        clause=clause,
        what=clause,
        among="failures",
        ids=[str(case.id) for case in study.pick(rows)],
        marked=[marked.get(row, np.nan) for row in rows],
        floor=[floor.get(row, np.nan) for row in rows],
        weight=0.5,
        internal=True,
        details={
            "state": "overruled" if is_lens else "lost",
            "readout": readout.kind,
            **where,
            "share": held_out.share,
            "chance": held_out.chance,
        },
        plot=(KEY, "heads" if readout.kind == "head" else "layers"),
    )


def _nothing_found(scans: dict[Kind, Scan]) -> str:
    failures = max(len(scan.rate.by_row) for scan in scans.values())
    return (
        f"No sign was seen that the model finds the right answer: searched on {count(failures, 'failure')}, it did not "
        f"show beyond chance on both halves in {listed([_NAMES[kind] for kind in scans])}. That is an absence "
        "of evidence, and the model may hold the answer in a form that these do not read."
    )


def _excess(context: MechanismContext, scan: Scan) -> Floats:
    """Return each readout's share less its chance, by layer and head."""
    table = np.full((context.model.n_layers + 1, 1 + max(readout.head or 0 for readout in scan.rates)), np.nan)
    for readout, rate in scan.rates.items():
        table[readout.layer, readout.head or 0] = rate.excess
    return table


def _result(context: MechanismContext, discovery: Sequence[Reading], scans: dict[Kind, Scan], finding: str) -> Result:
    """Return every readout's lead over chance on the discovery half, by layer and by head."""
    model = context.model
    failures = [reading.row for reading in discovery if reading.lineup.failed and not reading.is_moved]
    n_moved = sum(reading.lineup.failed and reading.is_moved for reading in discovery)
    tables = {kind: _excess(context, scan) for kind, scan in scans.items()}
    # A head of layer l has acted once l + 1 layers are passed.
    curves = [np.roll(np.fmax.reduce(table, 1), int(kind == "head")) for kind, table in tables.items()]
    names = [{"head": "best head", "lens": "logit lens"}.get(kind, kind) for kind in tables]
    arrays = xr.Dataset(
        {"above_chance": (("depth", "readout"), np.stack(curves, 1))},
        {"depth": range(model.n_layers + 1), "readout": names},
    )
    subtitle = f"{model.name} · {count(len(failures), 'failure')} of the discovery half"
    if n_moved:
        subtitle += f", and {n_moved:,} with the right answer moved"
    label = "share of failures, above chance"
    views = [
        View(
            name="layers",
            kind="curve",
            title="How often each layer points to the right answer",
            subtitle=subtitle,
            value="above_chance",
            value_label=label,
            axes=["depth", "readout"],
            axis_titles={"depth": "layers passed"},
        )
    ]
    if "head" in scans:
        by_head = tables["head"][:-1]
        chosen = np.zeros(by_head.shape, bool)
        for member in scans["head"].best.members:
            chosen[member.layer, member.head] = scans["head"].is_promising
        arrays = arrays.assign_coords(layer=range(len(by_head)), head=range(by_head.shape[1]))
        arrays = arrays.assign(head_above_chance=(("layer", "head"), by_head), chosen=(("layer", "head"), chosen))
        views.append(
            View(
                name="heads",
                kind="heatmap",
                title="How often each head attends most to the right answer",
                subtitle=subtitle,
                value="head_above_chance",
                value_label=label,
                axes=["layer", "head"],
                marks="chosen",
            )
        )
    table = pd.DataFrame(
        {"id": [str(case.id) for case in context.study.pick(failures)], "status": "ok", "reason": None}
    )
    best = {}
    for kind, scan in scans.items():
        rate = scan.rate
        table[kind] = pd.Series(rate.by_row, dtype=float).reindex(failures).to_numpy()
        best[kind] = {"readout": _evidence(context, scan.best), "share": rate.share, "chance": rate.chance}
    return Result(
        analyzer=KEY,
        finding=finding,
        summary={"n_cases": len(failures), "n_ok": len(failures), "best": best},
        table=table,
        arrays=arrays,
        checks=list(context.journal.checks.values()),
        caveats=[
            *context.journal.caveats,
            "The plots and the best scores are of the cases that chose the readouts, so they flatter those.",
            "That the right answer can be read does not show that the model uses it.",
        ],
        views=views,
        about={
            "question": QUESTION,
            "evidence": "observational",
            "signals": {kind: f"1 if the best of {_NAMES[kind]} points to the right answer." for kind in scans},
            "options": {"seed": context.study.seed},
            "model": model.describe(),
            "calls": context.journal.calls,
        },
    )
