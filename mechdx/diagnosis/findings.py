"""The sentences of a report: findings from tested leads and set-apart cases, and the verdict."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from mechdx.analyzers.base.leads import Change, Flag, Share
from mechdx.core.formatting import count, fine_percent, listed, p_value, percent, shortened
from mechdx.diagnosis import finding_spans
from mechdx.diagnosis.explanations import of_the_finding
from mechdx.diagnosis.records import Bar, Finding, Status
from mechdx.diagnosis.relatedness import FEWEST_GROUPS
from mechdx.diagnosis.selection import NEARLY_ALL, ROLES, TestedLead
from mechdx.diagnosis.study import Mask, Study
from mechdx.diagnosis.triage import MISGRADED, REASONS, UNANSWERED, UNFINISHED, Triage
from mechdx.stats.binary import rate
from mechdx.stats.bootstrap import Floats

HALVES = {"discovery": False, "confirmation": True}
_BAR_LABELS = {Change: "share of cases that are right", Flag: "share of cases that fail", Share: "share of cases"}
_NOUNS = {
    "audit": ("finding", "findings"),
    "cause": ("finding", "findings"),
    "symptom": ("symptom", "symptoms"),
    "weakness": ("weakness", "weaknesses"),
}
"""What the verdict calls one finding, and several, of each role."""
_MOST_UNCONFIRMED = 3
_RECURS = 2
"""Set-apart cases are counted, not inferred. They are a pattern if each half has this many unrelated ones."""


def bar(half: str, label: str, values: Floats) -> Bar:
    """Return the bar for the share of `values`, each 1 or 0."""
    share = rate(values.tolist())
    low, high = share["interval"]
    return {"half": half, "label": label, "value": share["value"], "low": low, "high": high, "n": len(values)}


def ranked_findings(
    study: Study, triage: Triage, leads: Sequence[TestedLead], explanations: Sequence[str]
) -> list[Finding]:
    """Return a finding for each lead and each kind of set-apart case, in the order of `Report.findings`."""
    explanations = _without_slices(explanations, leads)
    ranked = [(float(finding.failures), finding) for finding in _counted_findings(study, triage)]
    counted = {REASONS[reason].cause for _, finding in ranked for reason in finding.details["reasons"]}
    for tested in sorted(leads, key=lambda tested: tested.test(tested.known)):
        if tested.lead.cause not in counted:
            ranked.append((tested.worth(tested.known), _finding(tested, explanations)))
    ranked.sort(key=lambda entry: (not entry[1].confirmed, ROLES[entry[1].role], -entry[0]))
    return [finding for _, finding in ranked][: sum(finding.confirmed for _, finding in ranked) + _MOST_UNCONFIRMED]


def _without_slices(explanations: Sequence[str], leads: Sequence[TestedLead]) -> list[str]:
    """Return the explanations without the sentences on which slices a case is in, which make a poor example."""
    texts = list(explanations)
    for tested in leads:
        if tested.confirmed and isinstance(tested.lead, Flag) and not tested.lead.clause:
            for row in np.flatnonzero(tested.failing):
                texts[row] = texts[row].replace(of_the_finding(tested), "").replace("  ", " ").strip()
    return texts


def _in_failures(study: Study, number: int, clause: str) -> str:
    """Return the headline "In 37 of 124 failures ..."."""
    return f"In {number:,} of {count(int(np.nansum(study.failed)) + len(study.set_apart), 'failure')} {clause}."


def _headline(tested: TestedLead) -> str:
    lead = tested.lead
    return _in_failures(tested.study, int(tested.failing.sum()), lead.clause) if lead.clause else lead.headline


def _count_and_share(values: Floats) -> str:
    return f"{values.sum():,.0f} of {len(values):,} ({fine_percent(values.mean())})" if len(values) else "none of 0"


def _sides(tested: TestedLead, rows: Mask) -> dict[str, Floats]:
    """Return the outcomes that a lead compares among `rows`, by their labels."""
    lead = tested.lead
    failed = tested.study.failed
    if isinstance(lead, Change):
        own = {"with no change": tested.own[rows]} if lead.controlled else {}
        return own | {lead.before_as: tested.values("before")[rows], lead.after_as: tested.values("after")[rows]}
    if isinstance(lead, Flag):
        return {lead.where: failed[rows & tested.marked], "the others": failed[rows & ~tested.marked]}
    assert isinstance(lead, Share)
    if lead.clause or lead.internal:
        return {"observed": tested.marked[rows].astype(float), "by chance": tested.chance[rows]}
    return {lead.what: tested.marked[rows].astype(float)}


def _evidence(tested: TestedLead, after_headline: bool = True) -> str:
    """Return a lead's figures over both halves, as a sentence. It may refer to the headline, if it follows that."""
    lead, study = tested.lead, tested.study
    sides = _sides(tested, tested.known)
    if isinstance(lead, Change):
        *others, changed = (f"{percent(side.mean())} {label}" for label, side in sides.items())
        return f"Accuracy on {count(int(tested.known.sum()), 'case')} is {changed}, against {listed(others)}."
    if isinstance(lead, Flag):
        marked, rest = map(_count_and_share, sides.values())
        cases = "those" if lead.in_headline and after_headline else f"the cases {lead.where}"
        text = f"Of {cases}, {marked} fail, against {rest} of the others."
        if study.scores is not None:
            inside, outside = (study.scores[tested.known & side].mean() for side in (tested.marked, ~tested.marked))
            text += f" Their mean score is {inside:.3g}, against {outside:.3g}."
        return text
    assert isinstance(lead, Share)
    if not lead.clause:
        return f"In {_count_and_share(next(iter(sides.values())))} {lead.among}, {lead.what}."
    observed, chance = sides.values()
    rival = f"against {percent(chance.mean())} by chance"
    if np.isscalar(lead.floor):
        rival = f"against at most {percent(chance.mean())} in sound replies"
    if tested.scale == 1 and np.array_equal(tested.known, study.failed == 1) and not study.set_apart:
        return f"That is {percent(observed.mean())} of them, {rival}."
    passes = int((study.failed[tested.known] == 0).sum())
    checked = f"{len(observed):,} {lead.among} that could be checked" + (
        f", {passes:,} of which pass" if passes else ""
    )
    return f"Of the {checked}, it happens in {observed.sum():,.0f} ({percent(observed.mean())}), {rival}."


def _sureness(tested: TestedLead) -> str:
    """Return what the confirmation half showed, as a sentence."""
    lead, held_out = tested.lead, tested.half(True)
    sides = list(_sides(tested, held_out).values())
    outcome = "Confirmed" if tested.confirmed else "Not confirmed"
    p = f"corrected {p_value(tested.p)}"
    if not held_out.any():
        return f"{outcome}: it applies to no held-out case."
    if isinstance(lead, Change):
        shares = " against ".join(percent(side.mean()) for side in sides[:-3:-1])
        return f"{outcome} on {count(int(held_out.sum()), 'held-out case')} ({shares}, {p})."
    if isinstance(lead, Flag):
        marked, rest = map(_count_and_share, sides)
        figures = f"of such cases {marked} fail, against {rest} of the others"
        if (scores := tested.study.scores) is not None and all(map(len, sides)):
            inside, outside = (scores[held_out & side].mean() for side in (tested.marked, ~tested.marked))
            figures = f"the {len(sides[0]):,} such cases have a mean score of {inside:.3g}, against {outside:.3g}"
    else:
        figures = f"it happens in {_count_and_share(sides[0])}"
        figures += f", against {percent(sides[1].mean())} expected" if sides[1:] else ""
    return f"{outcome} on the held-out half: {figures}; {p}."


def _reach(tested: TestedLead) -> str:
    """Return the sentence that says how many failures a lead is about, or why that is not known."""
    lead, study = tested.lead, tested.study
    failures = int(tested.failing.sum())
    if lead.role == "weakness":
        return "This shows in cases that pass, so how many of the failures it causes is not known."
    if lead.role == "symptom" and isinstance(lead, Flag):
        return "This goes with failure, but does not show what causes it."
    if lead.internal:
        return "" if lead.intervention else "This is an observation: it does not show that the model uses it."
    if lead.clause or not (tested.confirmed and failures):
        return ""
    seen = int(study.failed[tested.known].sum())
    if isinstance(lead, Change):
        broken = int((tested.values("after") < tested.own)[tested.known].sum())
        return f"That fixes {failures:,} of their {count(seen, 'failure')}, and breaks {count(broken, 'case')}."
    total = int(np.nansum(study.failed)) + len(study.set_apart)
    among = (
        f"the {count(total, 'failure')}" if tested.scale == 1 else f"the {count(seen, 'failure')} that were examined"
    )
    if isinstance(lead, Flag):
        if tested.marked[tested.known].mean() > NEARLY_ALL:  # then they hold nearly all failures as a matter of course
            return ""
        excess = tested.excess(tested.known) / tested.scale
        return (
            f"They hold {failures:,} of {among}, about {excess:,.0f} more than if they failed as often as the others."
        )
    return f"It covers {failures:,} of {among}."


def _finding(tested: TestedLead, explanations: Sequence[str]) -> Finding:
    lead = tested.lead
    study = tested.study
    rows = sorted(np.flatnonzero(tested.marked), key=lambda row: -study.failed[row])
    bars = [
        bar(half, label, values)
        for half, confirming in HALVES.items()
        for label, values in _bar_values(tested, tested.half(confirming))
        if len(values)
    ]
    others = [other for other in tested.merged if other.confirmed]
    details = {**lead.details, "merged": [other.analyzer for other in others]}
    if tested.family != "judge":  # nobody knows how many hypotheses a judge weighed
        details["discovery_p"] = tested.discovery_p
    if lead.clause:
        details["clause"] = lead.clause
    return Finding(
        headline=_headline(tested),
        evidence=f"{_evidence(tested)} {_reach(tested)}".strip(),
        sureness=_sureness(tested),
        analyzer=tested.analyzer,
        cause=lead.cause,
        kind="intervention" if lead.intervention else "correlation",
        role=lead.role,
        confirmed=tested.confirmed,
        p=tested.p,
        failures=int(tested.failing.sum()),
        cases=[str(case.id) for case in study.pick(rows)],
        bars=bars,
        bars_label=_BAR_LABELS[type(lead)],
        plot=list(lead.plot or (tested.analyzer, None)),
        also=[_also(other, lead.cause) for other in others if other.lead.weight > 0.6 or not other.lead.clause],
        details=details,
        spans=finding_spans.of_lead(tested),
        rule=None if lead.rule is None else dict(lead.rule),
        example=_example(tested, explanations) if lead.clause and tested.confirmed else "",
    )


def _also(other: TestedLead, cause: str) -> str:
    if other.lead.clause:
        return _headline(other)
    if other.lead.cause == cause or not other.named:
        return _evidence(other, after_headline=False)
    return f"{_headline(other)} {_evidence(other)}"


def _example(tested: TestedLead, explanations: Sequence[str]) -> str:
    """Return the explanation of one of a lead's failures: a fairly short one."""
    study = tested.study
    rows = np.flatnonzero(tested.failing).tolist()
    texts = sorted((len(explanations[row]), str(study.cases[row].id), row) for row in rows)
    if not texts or not explanations[row := texts[len(texts) // 4][2]]:
        return ""
    return f"For example, case {study.cases[row].id}: {explanations[row]}"


def _bar_values(tested: TestedLead, rows: Mask) -> list[tuple[str, Floats]]:
    """Return the label and outcomes of each bar: one for each of a column's values, or else for each side."""
    if (given := getattr(tested.lead, "levels", None)) is None:
        return list(_sides(tested, rows).items())
    levels = np.array(given)
    return [
        (shortened(level, 40), tested.study.failed[rows & (levels == level)]) for level in sorted(set(given) - {""})
    ]


def _counted_findings(study: Study, triage: Triage) -> Iterator[Finding]:
    """Yield a finding for each kind of failure that is no wrong answer, if more than a few are of that kind."""
    reasons = triage.reasons
    reason_of = np.array([reasons.get(name, "") for name in study.row_of])
    failed = (study.failed == 1) | (reason_of != "")
    sizes = Counter(reasons.values())
    for names in (UNFINISHED, *((name,) for name in REASONS if name not in UNFINISHED)):
        present = sorted((name for name in names if sizes[name]), key=lambda name: -sizes[name])
        marked = np.isin(reason_of, present)
        number = int(marked.sum())
        if not number or (number < 2 * _RECURS and number < failed.sum() / 10):  # the groups list it
            continue
        main = REASONS[present[0]]
        cause, clause = main.cause, main.clause
        parts = listed([f"{sizes[name]:,} {REASONS[name].plural}" for name in present])
        evidence = f"These {parts}." if present == [MISGRADED] else ""
        if len(present) > 1:
            clause = f"the reply never reaches an answer: {parts}"
            if sizes[present[0]] < 0.8 * number:
                cause = "the reply never reaches an answer"
        if triage.marker and names == UNFINISHED:
            evidence += (
                f" They stop before the answer marker, such as “{triage.marker}”, that the passing replies have."
            )
        if present != [UNANSWERED]:
            left_out = "those that did not end by themselves" if UNANSWERED in present else "these cases"
            evidence += f" The other findings leave out {left_out}, since they show no wrong answer."
        sides = {half: failed & (study.confirming == side) for half, side in HALVES.items()}
        first, second = (int(marked[side].sum()) for side in sides.values())
        recurs = all(len(set(study.groups[marked & side])) >= _RECURS for side in sides.values())
        yield Finding(
            headline=_in_failures(study, number, clause),
            evidence=evidence.strip(),
            sureness=f"This is a count, not a test: {first:,} are in one half of the cases and {second:,} in the other"
            + ("." if recurs else ", too few to call a pattern."),
            analyzer=main.analyzer,
            cause=cause,
            kind="correlation",
            role="audit",
            confirmed=recurs,
            p=None,
            failures=number,
            cases=[str(case.id) for case in study.pick(np.flatnonzero(marked))],
            bars=[bar(half, "counted", marked[side].astype(float)) for half, side in sides.items() if side.any()],
            bars_label="share of the failures",
            plot=[main.analyzer, None],
            details={"reasons": present, "clause": clause.partition(":")[0]},
            spans=finding_spans.of_set_apart(study, marked, reasons),
            rule={"kind": "no_wrong_answer", "reasons": list(names)},
        )


def verdict(
    status: Status,
    counts: dict[str, int],
    findings: Sequence[Finding],
    model_name: str | None,
    incomplete: str | None = None,
) -> str:
    """Return how many cases fail and what was confirmed. A run that was cut short says so, and rules nothing out."""
    failed = counts["failed"]
    graded = counts["passed"] + failed
    failing = f"{failed:,} of {count(graded, 'case')}"
    verb = "fails" if graded == 1 else "fail"
    text = f"{model_name} fails {failing}" if model_name else f"{failing} {verb}"
    text += f" ({percent(failed / graded)})."
    if counts["ungraded"]:
        text += f" Another {counts['ungraded']:,} could not be graded."
    if incomplete:
        text = f"{incomplete} {text}"
        if not any(finding.confirmed for finding in findings):
            return f"{text} Nothing was confirmed in the part that ran."
    if status == "no_failures":
        return f"{text} There is nothing to explain."
    if status == "all_failed":
        text += " With no passing case, it can be told how they are wrong, and not where the model fails."
    if confirmed := Counter(_NOUNS[finding.role] for finding in findings if finding.confirmed):
        kinds = [f"{n} {plural if n > 1 else singular}" for (singular, plural), n in confirmed.items()]
        text += f" Confirmed on both halves of the cases: {listed(kinds)}."
        if _NOUNS["cause"] in confirmed or incomplete:
            return text
        return f"{text} No cause was shown in the failures themselves."
    if status == "all_failed":
        return f"{text} Nothing was confirmed, so the failures are counted in groups."
    if status == "too_few":
        needs = "it takes about 40, with at least 10 failures and 10 passes"
        if graded >= 40 and counts["groups"] < FEWEST_GROUPS <= graded - counts["set_apart"]:
            questions = count(counts["groups"], "group")
            needs = f"related cases count as one question, and they form only {questions}, of the 12 it takes"
        return f"{text} That is too few cases to confirm anything: {needs}. The failures are counted in groups instead."
    if status == "nothing_confirmed":
        tried = f"of {count(counts['leads'], 'explanation')} tried, none held on both halves of the cases"
        text += f" Nothing was confirmed: {tried if counts['leads'] else 'the cases offer no explanation to try'}."
        text += " The failures may be scattered, or have a cause that was not tested."
    return text
