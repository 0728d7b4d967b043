"""What the search and the trace put forward: a scaling as a lead and a remedy, or else the heads that carry a pair."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mechdx.analyzers.base.leads import Change, sentence
from mechdx.analyzers.lens.head_attribution import HeadAttribution
from mechdx.core.edits import Scale
from mechdx.core.errors import MechdxError
from mechdx.core.formatting import count
from mechdx.core.sites import Site
from mechdx.diagnosis.mechanism import counterfactuals, unit_search
from mechdx.diagnosis.mechanism.allocation import TESTED, Allocation
from mechdx.diagnosis.mechanism.context import MechanismContext
from mechdx.diagnosis.mechanism.result import KEY, factor_text
from mechdx.diagnosis.mechanism.units import NOUNS, Units, name_of, unit_details, units_text, verb
from mechdx.diagnosis.remedies.treatment import Treatment
from mechdx.diagnosis.study import Candidate, StepOutput, Study
from mechdx.stats import binary
from mechdx.stats.bootstrap import Floats

_PROMISING = 0.15
"""The two-sided p, against the model as it is, at which the discovery half speaks for a change."""


class Writers(NamedTuple):
    """The heads that write the failures' wrong answer straight to the output, and those that write the right one."""

    wrong: Units = ()
    right: Units = ()


def find_writers(context: MechanismContext, rows: Sequence[int], output: StepOutput) -> Writers:
    """Find the heads that write to the output on these failures, by direct logit attribution."""
    if context.site != "heads" or not rows:
        return Writers()
    context.spend(len(rows))
    try:
        result = HeadAttribution().run(
            context.model, [context.cases[row] for row in rows], progress=context.study.progress
        )
    except MechdxError as refusal:
        output.not_run[HeadAttribution.key] = str(refusal)
        return Writers()
    if "contribution_mean" not in result.arrays:
        return Writers()
    output.results[HeadAttribution.key] = result
    written = result.arrays["contribution_mean"].to_series().dropna()
    strong = written[written.abs() > written.abs().max() / 4]
    wrong = strong[strong < 0].nsmallest(min(5, len(written) // 2))
    right = strong[strong > 0].nlargest(2)
    return Writers(
        wrong=tuple(Site("heads", int(layer), int(head)) for layer, head in wrong.index),
        right=tuple(Site("heads", int(layer), int(head)) for layer, head in right.index),
    )


def _tested_rows(study: Study, allocation: Allocation) -> tuple[list[int], list[int]]:
    """Return the rows of each half to test a change on. Discovery may use what a small confirmation half leaves."""
    confirming = study.rows(confirming=True, most=allocation.confirmation).tolist()
    most = min(allocation.discovery + allocation.confirmation - len(confirming), TESTED["margin"] // 2)
    return study.rows(confirming=False, most=most).tolist(), confirming


def _promising(own: Floats, after: Floats) -> bool:
    """Return whether the outcomes `after` a change are better than the model's `own`, by more than chance."""
    known = np.isfinite(own + after)
    test = binary.paired(own[known].tolist(), after[known].tolist()) if known.any() else None
    return test is not None and test["gain"] > 0 and test["p"] <= _PROMISING


def offer_scaling(
    context: MechanismContext,
    search: unit_search.Search,
    writers: Writers,
    habit: str,
    allocation: Allocation,
    output: StepOutput,
) -> None:
    """Add a lead and a candidate remedy for the search's chosen scaling, if it helps on the discovery half.

    The headline opens with the `habit`, a clause on what the model does, if there is one.
    """
    study = context.study
    chosen = search.chosen
    if chosen is None:
        return

    def scaling(units: Units) -> Treatment:
        return Treatment("edits", {"edits": [Scale(unit, chosen.factor).to_dict() for unit in units]})

    treatment = scaling(chosen.units)
    discovery, confirming = _tested_rows(study, allocation)
    name = f"Scaling {units_text(chosen.units)} by {factor_text(chosen.factor)}"
    if not _promising(study.right(discovery), study.right(discovery, treatment)):
        return
    rows = discovery + confirming
    controls = [scaling(units) for units in context.random_sets(chosen.units, allocation.controls)]
    random = f"{count(len(chosen.units), 'random ' + NOUNS[chosen.units[0].name])} scaled alike"
    helping = [unit for unit in search.holding_back if unit.name != "neurons"]
    holding = [head for head in dict.fromkeys([*helping[:2], *writers.right]) if head not in chosen.units]
    writing = [head for head in writers.wrong if head not in chosen.units]
    lead = Change(
        cause=f"{units_text(chosen.units)} scaled",
        headline=_headline(habit, chosen, writing, holding),
        ids=[str(case.id) for case in study.pick(rows)],
        controlled=True,
        own=study.right(rows),
        after=study.right(rows, treatment),
        before=np.mean([study.right(rows, control) for control in controls], 0),
        before_as=f"with {random}",
        after_as=f"with {units_text(chosen.units)} scaled by {factor_text(chosen.factor)}",
        details={
            **unit_details(chosen.units),
            "holding_back": [name_of(head) for head in holding],
            "writing": [name_of(head) for head in writers.wrong],
            "factor": chosen.factor,
            "habit": habit,
        },
        plot=(KEY, "trials" if chosen.units[0].name == "neurons" else "silenced"),
    )
    output.leads.append((KEY, lead))
    control = f"{random} (the mean of {len(controls)} draws)"
    output.candidates.append(
        Candidate(name=name, treatment=treatment, controls=controls, control=control, most=allocation.confirmation)
    )
    output.outcome = f"{name} mends failures in the discovery half."


def offer_carriers(
    context: MechanismContext, trace: counterfactuals.Trace, controls: int, allowance: int, output: StepOutput
) -> None:
    """Add a lead for the heads that carry a pair's difference, if patching them helps on the discovery half.

    Passing cases are patched too, so that merely flipping answers gains nothing. A foil that was taken from the
    model's own wrong reply would favour any change, so only cases with a foil of their own count.
    """
    study = context.study
    pairing = trace.pairing
    carriers = trace.carriers(min(5, len(context.heads) // 2))
    if pairing is None or not carriers:
        return
    sets = [carriers, *context.random_sets(carriers, controls)]
    ids: list[str] = []
    margins = np.empty((0, 1 + len(sets)))
    most = min(allowance // 2 // (2 + len(sets)), TESTED["reply"])
    has_foil = [case.foil is not None for case in study.cases]
    for confirming in (False, True):
        rows = context.traceable(study.rows(confirming=confirming, among=np.array(has_foil)), most)
        rows, _, more = counterfactuals.patched(context, pairing, rows, sets)
        ids += [str(case.id) for case in study.pick(rows)]
        margins = np.concatenate([margins, more])
        right = margins > 0  # the columns: as it is, with the carriers, and with each control
        if not confirming and not _promising(right[:, 0].astype(float), right[:, 1].astype(float)):
            return
    lead = Change(
        cause=f"{units_text(carriers)} patched",
        headline=sentence(carriers_text(trace, len(carriers))),
        ids=ids,
        role="symptom",
        controlled=True,
        own=right[:, 0].astype(float),
        after=right[:, 1].astype(float),
        before=right[:, 2:].mean(1),
        before_as=f"with {count(len(carriers), 'random ' + NOUNS[context.site])} taken from that run",
        after_as=f"with {units_text(carriers)} taken from that run",
        details={**unit_details(carriers), "pair": pairing.name},
        plot=(trace.key, None),
    )
    output.leads.append((trace.key, lead))


def carriers_text(trace: counterfactuals.Trace, most: int = 3) -> str:
    assert trace.pairing is not None
    carriers = trace.carriers(most)
    carry = verb(carriers, "carries", "carry")
    return f"{units_text(carriers)} {carry} more than others of the difference from the same case {trace.pairing.name}"


def _headline(habit: str, chosen: unit_search.Scaled, writing: Sequence[Site], holding: Sequence[Site]) -> str:
    opening = f"{sentence(habit)} " if habit else ""
    pushing = f"{units_text(chosen.units)} {verb(chosen.units, 'pushes', 'push')}"
    if chosen.factor > 1:
        return opening + sentence(f"{pushing} the right answer, but too weakly")
    clauses = [f"{pushing} the model towards the wrong answer"]
    if writing:
        also = "" if chosen.units[0].name == "neurons" else "also "
        clauses.append(f"{units_text(writing)} {also}{verb(writing, 'writes', 'write')} it to the output")
    if holding:
        clauses.append(f"{units_text(holding)} {verb(holding, 'holds', 'hold')} it back")
    return opening + sentence("; ".join(clauses))
