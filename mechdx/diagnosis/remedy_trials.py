"""Remedies: chosen on the discovery half, and tested on the other against the model as it is and a control."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mechdx.core.formatting import count, percent
from mechdx.diagnosis.findings import bar, p_value
from mechdx.diagnosis.remedies.treatment import Remedy, Treatment
from mechdx.diagnosis.selection import ALPHA, LeadSet, TestedLead
from mechdx.diagnosis.study import Candidate, Rows, Study
from mechdx.diagnosis.triage import CUT_OFF
from mechdx.stats import one_sided
from mechdx.stats.arms import holm
from mechdx.stats.bootstrap import Floats

MOST = 100
"""Cases of each half on which a remedy is tried."""
_PROMISING = 0.1
"""The p on the discovery half below which a remedy goes on to the confirmation half."""
_FEWEST = 6
_NEUTRAL = Treatment("prompt", {"template": "{prompt}\n\nThank you."})


class _Trial(NamedTuple):
    """A candidate on the confirmation half. The arrays say whether each of `rows` is right."""

    candidate: Candidate
    rows: Rows
    before: Floats
    control: Floats
    after: Floats


def candidates(lead_set: LeadSet) -> list[Candidate]:
    """Return, of each kind of treatment, the proposal that does best on the discovery half, if it helps there."""
    study = lead_set.study
    chosen = lead_set.chosen()
    # A lead that is itself the trial of a remedy need only be promising.
    promising = [
        tested for tested in lead_set.leads if tested.lead.role == "symptom" and tested.discovery_p < _PROMISING
    ]
    proposed = [tested for tested in dict.fromkeys([*chosen, *promising]) if tested.lead.remedy]
    options = [*map(_candidate, proposed), *_longer_replies(study)]
    best: dict[str, tuple[float, Candidate]] = {}
    for candidate in options:
        rows = _affordable_rows(study, candidate, False, study.evaluator.call_budget.left / (2 * len(options)))
        before = study.right(rows)
        after = study.right(rows, candidate.treatment)
        known = np.isfinite(before + after)
        if one_sided.gains(before[known], after[known], study.groups[rows][known]) < _PROMISING:
            gain = float((after - before)[known].mean())
            kind = candidate.treatment.kind
            if kind not in best or gain > best[kind][0]:
                best[kind] = (max(gain, 0), candidate)
    return [candidate for _, candidate in best.values()]


def _candidate(tested: TestedLead) -> Candidate:
    """Return the remedy that a lead proposes, with its control."""
    study = tested.study
    proposal = tested.lead.remedy
    assert proposal is not None
    treatment = Treatment(proposal.kind, dict(proposal.settings))
    # The cases that its analyzer saw, whose replies are already paid for.
    among = np.isnan(study.margins) & np.isin(list(study.row_of), list(tested.lead.ids))
    if proposal.kind == "debias":
        return Candidate(name=proposal.name, treatment=treatment, among=among, most=MOST, calls=0)
    control = "a neutral addition to the prompt"
    return Candidate(
        name=proposal.name, treatment=treatment, controls=[_NEUTRAL], control=control, among=among, most=MOST
    )


def _longer_replies(study: Study) -> Iterator[Candidate]:
    """Yield the remedy of a higher token limit, if enough replies were cut off."""
    cut = np.array([study.set_apart.get(name) == CUT_OFF for name in study.row_of])
    if cut.sum() >= _FEWEST:
        # A service's own limit is not known, so it is judged by the longest reply that was cut off.
        longest = max(len(case.observed or "") // 3 for case in study.pick(np.flatnonzero(cut)))
        tokens = 4 * (study.evaluator.max_new_tokens or max(longest, 256))
        name = f"Allowing {tokens:,} new tokens, on the replies that were cut off,"
        yield Candidate(name=name, treatment=Treatment("longer", {"max_new_tokens": tokens}), among=cut, most=16)


def _affordable_rows(study: Study, candidate: Candidate, confirming: bool, calls: float) -> Rows:
    """Return the cases of one half on which the candidate can be tried within `calls`."""
    treatments = 1 + len(candidate.controls) if confirming else 1
    calls_a_case = candidate.calls * treatments
    most = candidate.most or len(study.cases)
    if candidate.treatment.kind != "edits" and calls_a_case:  # the step that offers an edit has paid for its trial
        most = int(min(most, calls / calls_a_case))
    with_set_apart = candidate.treatment.kind == "longer"
    return study.rows(confirming=confirming, most=most, among=candidate.among, with_set_apart=with_set_apart)


def confirm(study: Study, chosen: Sequence[Candidate]) -> list[Remedy]:
    """Test the candidates on the confirmation half, and return them as remedies, the best first."""
    trials = []
    for index, candidate in enumerate(chosen):
        rows = _affordable_rows(study, candidate, True, study.evaluator.call_budget.left / (len(chosen) - index))
        before = study.right(rows)
        after = study.right(rows, candidate.treatment)
        with warnings.catch_warnings(action="ignore"):  # a case may have no outcome under any control
            control = np.nanmean([study.right(rows, treatment) for treatment in candidate.controls] or [before], 0)
        known = np.isfinite(before + after + control)
        if known.sum() >= _FEWEST:
            trials.append(_Trial(candidate, rows[known], before[known], control[known], after[known]))
    p_values = [
        max(one_sided.gains(rival, trial.after, study.groups[trial.rows]) for rival in (trial.before, trial.control))
        for trial in trials
    ]
    remedies = [_remedy(study, trial, p) for trial, p in zip(trials, holm(p_values), strict=True)]
    return sorted(remedies, key=lambda remedy: (not remedy.confirmed, len(remedy.broken) - len(remedy.fixed)))


def _remedy(study: Study, trial: _Trial, p: float) -> Remedy:
    candidate, rows, before, control, after = trial
    fixed = [str(case.id) for case in study.pick(rows[after > before])]
    broken = [str(case.id) for case in study.pick(rows[after < before])]
    against = f", against {percent(control.mean())} with {candidate.control}" if candidate.controls else ""
    text = (
        f"{candidate.name} takes the share that is right from {percent(before.mean())} to {percent(after.mean())} on "
        f"{count(len(rows), 'held-out case')}{against}: it fixes {len(fixed):,} and breaks {len(broken):,}. "
        f"{'Confirmed' if p <= ALPHA else 'Not confirmed'} (corrected {p_value(p)})."
    )
    sides = {"as it is": before, "control": control, "remedy": after}
    if not candidate.controls:
        del sides["control"]
    return Remedy(
        name=candidate.name.rstrip(","),
        treatment=candidate.treatment,
        control=candidate.control,
        text=text,
        confirmed=p <= ALPHA,
        p=p,
        n=len(rows),
        before=float(before.mean()),
        after=float(after.mean()),
        controlled=float(control.mean()),
        fixed=fixed,
        broken=broken,
        bars=[bar("confirmation", label, values) for label, values in sides.items()],
    )
