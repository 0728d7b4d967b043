"""Remedies: chosen on the discovery half, and tested on the other against the model as it is and a control."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mechdx.core.formatting import count, p_value, percent
from mechdx.diagnosis.findings import bar
from mechdx.diagnosis.remedies.treatment import MOST_HARM, Outcomes, Remedy, Treatment
from mechdx.diagnosis.selection import ALPHA, LeadSet, TestedLead
from mechdx.diagnosis.side_effects import SideEffects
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
    unwritten: int
    """The cases that it wins by their margin alone."""
    kept: Outcomes | None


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


def confirm(study: Study, chosen: Sequence[Candidate], side_effects: SideEffects) -> list[Remedy]:
    """Test the candidates on the confirmation half, and return them as remedies in the order of `Report.remedies`."""
    trials: list[_Trial] = []
    # A step offers its strongest candidate last, and that one should not be the one that runs out of budget.
    for left, candidate in reversed(list(enumerate(chosen, 1))):
        calls = (study.evaluator.call_budget.left - left * len(side_effects.others.keep)) / left
        rows = _affordable_rows(study, candidate, True, max(calls, 0))
        before = study.right(rows)
        after, *controls = (
            study.evaluator.right(study.pick(rows), treatment, as_written=True)
            for treatment in (candidate.treatment, *candidate.controls)
        )
        with warnings.catch_warnings(action="ignore"):  # a case may have no outcome under any control
            control = np.nanmean(controls or [before], 0)
        known = np.isfinite(before + after + control)
        if known.sum() >= _FEWEST:
            kept = side_effects.on_kept(candidate.treatment)
            outcomes = before[known], control[known], after[known]
            unwritten = _unwritten(study, candidate, rows[after == 0])
            trials.insert(0, _Trial(candidate, rows[known], *outcomes, unwritten, kept))
    ranked = [
        (_remedy(study, trial, p, side_effects.harm(trial.candidate.treatment)), _gain(study, trial))
        for trial, p in zip(trials, holm([_p(study, trial) for trial in trials]), strict=True)
    ]
    ranked.sort(key=lambda entry: (not entry[0].confirmed, not entry[0].harmless, -entry[1]))
    remedies = [remedy for remedy, _ in ranked]
    if remedies and remedies[0].confirmed:
        remedies[0] = _with_reworded(remedies[0], side_effects)
    return remedies


def _unwritten(study: Study, candidate: Candidate, wrong: Rows) -> int:
    """Return in how many of the cases that count as `wrong` under an edit the right answer leads all the same."""
    if candidate.treatment.kind != "edits":
        return 0
    by_margin = [row for row in wrong if study.evaluator.by_margin(study.cases[row])]
    return int(study.right(by_margin, candidate.treatment).sum())


def _p(study: Study, trial: _Trial) -> float:
    """Return the p that a candidate is no better than one of its rivals. A fitted one has guessing for a rival too."""
    groups = study.groups[trial.rows]
    p_values = [one_sided.gains(rival, trial.after, groups) for rival in (trial.before, trial.control)]
    if trial.candidate.is_fitted:
        p_values.append(one_sided.exceeds(trial.after == 1, _best_guess(study, trial), groups))
    return max(p_values)


def _best_guess(study: Study, trial: _Trial) -> float:
    """Return the share of a trial's cases that the best constant answer would get right."""
    golds = Counter(str(case.expected).strip().lower() for case in study.pick(trial.rows))
    return max(golds.values()) / len(trial.rows)


def _gain(study: Study, trial: _Trial) -> float:
    """Return the cases of the confirmation half that a candidate would gain, had it been tried on all that it suits."""
    suited = study.rows(confirming=True, among=trial.candidate.among, with_set_apart=True)
    return float((trial.after - trial.before).mean() * len(suited))


def _remedy(study: Study, trial: _Trial, p: float, harm: float | None) -> Remedy:
    candidate, rows, before, control, after, unwritten, kept = trial
    fixed = [str(case.id) for case in study.pick(rows[after > before])]
    broken = [str(case.id) for case in study.pick(rows[after < before])]
    against = f", against {percent(control.mean())} with {candidate.control}" if candidate.controls else ""
    if candidate.is_fitted and (guess := _best_guess(study, trial)) > max(before.mean(), control.mean()):
        against += f" and {percent(guess)} for always giving the commonest answer"
    sentences = [
        f"{candidate.name} takes accuracy from {percent(before.mean())} to {percent(after.mean())} on "
        f"{count(len(rows), 'held-out case')}{against}: it fixes {len(fixed):,} and breaks {len(broken):,}.",
        f"{'Confirmed' if p <= ALPHA else 'Not confirmed'} (corrected {p_value(p)}).",
    ]
    if unwritten:
        sentences.append(f"In {unwritten:,} more the right answer leads the foil, but the model would write neither.")
    if candidate.treatment.kind == "edits" and harm is not None:
        sentences.append(f"It changes the loss on neutral text by {harm:+z.3f} nats a token.".replace("-", "−"))
    if kept and kept["n"]:
        sentences.append(f"Of {count(kept['n'], 'case')} to keep, {_before_and_after(kept)}.")
    objection = _objection(harm, kept)
    answer_to = study.evaluator.answer_to
    if objection and p <= ALPHA:
        sentences.append(f"It is not recommended, as it {objection}.")
    sides = {"as it is": before, "control": control, "remedy": after}
    if not candidate.controls:
        del sides["control"]
    return Remedy(
        name=candidate.name.rstrip(","),
        treatment=candidate.treatment,
        control=candidate.control,
        text=" ".join(sentences),
        confirmed=p <= ALPHA,
        p=p,
        n=len(rows),
        before=float(before.mean()),
        after=float(after.mean()),
        controlled=float(control.mean()),
        fixed=fixed,
        broken=broken,
        bars=[bar("confirmation", label, values) for label, values in sides.items()],
        harm=harm,
        keep=kept,
        objection=objection,
        replies={
            name: {"before": answer_to(name), "after": answer_to(name, candidate.treatment)} for name in fixed + broken
        },
    )


def _objection(harm: float | None, kept: Outcomes | None) -> str:
    """Return what completes "it ..." for a remedy that does harm, or else ""."""
    if harm is not None and harm > MOST_HARM:
        return f"adds more than {MOST_HARM} nats a token on neutral text"
    if kept is not None and not kept["n"]:
        return "could not be tried on the cases to keep"
    if kept is not None and kept["p_worse"] <= ALPHA:
        return f"hurts the cases to keep ({p_value(kept['p_worse'])})"
    return ""


def _with_reworded(remedy: Remedy, side_effects: SideEffects) -> Remedy:
    """Return a remedy with its outcomes on reworded cases, if those can be had."""
    if remedy.treatment.kind == "longer" or not (outcomes := side_effects.on_reworded(remedy.treatment)):
        return remedy
    how = "" if side_effects.others.reworded else " (an opening sentence, and other first names)"
    text = f"{remedy.text} Of {count(outcomes['n'], 'reworded case')}{how}, {_before_and_after(outcomes)}."
    return replace(remedy, reworded=outcomes, text=text)


def _before_and_after(outcomes: Outcomes) -> str:
    return f"{outcomes['before']:,} are right without it and {outcomes['after']:,} with it"
