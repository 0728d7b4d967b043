"""The mechanism step: from failures down to the layers and heads of an open model.

It traces pairs (`counterfactuals`), finds the heads that write the wrong answer, and searches for heads to scale
(`head_search`). A scaling that helps becomes a lead and a remedy. Failing that, the heads that carry a pair's
difference become a lead.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np

from mechdx.analyzers.base.leads import Change, sentence
from mechdx.analyzers.lens.head_attribution import HeadAttribution
from mechdx.core.case import Case
from mechdx.core.edits import Scale
from mechdx.core.errors import CheckFailed, MechdxError
from mechdx.core.formatting import count
from mechdx.diagnosis.mechanism import counterfactuals, head_search, wrong_steps
from mechdx.diagnosis.mechanism.context import BudgetSpent, Head, Heads, MechanismContext, heads_at, heads_text, name_of
from mechdx.diagnosis.mechanism.result import KEY, QUESTION, factor_text, scaling_result
from mechdx.diagnosis.records import PlanStep
from mechdx.diagnosis.remedies.treatment import Treatment
from mechdx.diagnosis.study import Candidate, StepOutput, Study
from mechdx.grading.gold_answers import is_blank
from mechdx.models.base import Capability, Model
from mechdx.stats import binary
from mechdx.stats.bootstrap import Floats

if TYPE_CHECKING:
    from mechdx.engine.model import WhiteBoxModel

FEWEST_CALLS = 200
FEWEST_FAILURES = 3
CONTROLS = 4
TESTED = {"margin": 100, "reply": 40}
"""At most this many cases of the confirmation half, by how they are graded."""
_DEFAULT_CALLS = (800, 4000)
_DEFAULT_WORK = 4000 * 16 * 12 * 768**2
"""Rows × tokens × layers × width²: 4,000 short rows of GPT-2."""
_PROMISING = 0.15
"""The two-sided p, against the model as it is, at which the discovery half speaks for a change."""


class Allocation(NamedTuple):
    """How the step's calls are divided."""

    controls: int
    discovery: int
    confirmation: int
    """These two count the cases on which a change is set against its controls."""
    pairs: int
    search: int

    @property
    def calls(self) -> int:
        return (self.discovery + self.confirmation) * (2 + self.controls) + self.pairs + self.search


class Writers(NamedTuple):
    """The heads that write the failures' wrong answer straight to the output, and those that write the right one."""

    wrong: Heads = ()
    right: Heads = ()


def planned(model: Model, cases: Sequence[Case], calls: int | None) -> PlanStep | str:
    """Return the step, within `calls` (None for its default), or the reason why there is none. It runs nothing."""
    if why := model.lacks(Capability.HIDDEN_STATES, prove=False) or model.lacks(Capability.LOGITS, prove=False):
        return f"It needs the inside of {model.name}, but {why}."
    if not (usable := [case for case in cases if not is_blank(case.expected)]):
        return "No case has an `expected` answer to trace."
    model = cast("WhiteBoxModel", model)
    if not any(len(heads_at(model, site)) > 1 for site in ("heads", "attn_out")):
        return f"Neither the heads nor the attention layers of {model.name} can be reached."
    if calls is not None and calls < FEWEST_CALLS:
        return f"The budget leaves it {count(calls, 'call')}, and it needs at least {FEWEST_CALLS}."
    calls = _default_calls(model, usable) if calls is None else calls
    return PlanStep(key="mechanism", question=QUESTION, cases=len(usable), calls=_allocate(model, cases, calls).calls)


def investigate(study: Study, step: PlanStep, so_far: StepOutput) -> StepOutput:
    """Search the discovery half for heads that cause the failures, within the step's calls."""
    model = cast("WhiteBoxModel", study.model)
    output = StepOutput()
    made = study.evaluator.call_budget.made
    chains = wrong_steps.locate(study, model, step.calls, output)
    step = replace(step, calls=step.calls + made - study.evaluator.call_budget.made)
    rows = study.rows(confirming=False)
    failures = rows[study.failed[rows] == 1]
    if len(failures) < FEWEST_FAILURES:
        return _not_run(
            output, f"The discovery half has {count(len(failures), 'failure')}; it needs {FEWEST_FAILURES}."
        )
    if (site := _finest_site(model, output)) is None:
        return _not_run(output, output.caveats.pop())
    context = MechanismContext(study, model, site, chains=chains)
    failing = context.traceable(failures, 2 * counterfactuals.PROBED)
    if len(failing) < FEWEST_FAILURES:
        return _not_run(output, f"Too few failures can be traced. {context.refused.most_common(1)[0][0]}")

    allocation = _allocate(model, study.cases, step.calls)
    call_budget = study.evaluator.call_budget
    start = call_budget.made
    trace = counterfactuals.Trace()
    search = head_search.Search()
    try:
        try:
            counterfactuals.trace(context, trace, failing, so_far.candidates, allocation.pairs)
        except CheckFailed as refusal:
            output.caveats.append(f"The pairs were not traced. {refusal}")
        writers = _writers(context, failing[: allocation.search // 20], output)
        allowance = start + allocation.pairs + allocation.search - call_budget.made
        head_search.search(context, search, allowance, trace.carriers(4), writers.wrong)
        _offer_scaling(context, search, writers, allocation, output)
        if not output.leads:
            _offer_carriers(context, trace, allocation.controls, start + step.calls - call_budget.made, output)
    except BudgetSpent:
        output.caveats.append("The budget was spent before the search for heads had ended.")
    if search.shortlist and any(search.margins[row] <= 0 for row in search.verified):
        output.results[KEY] = scaling_result(context, search)
    output.results |= trace.results
    if trace.pairing is None:
        output.not_run["causal_trace"] = "No pair was found. Give the cases a `corrupted` prompt to trace."
    output.caveats += [f"{count(n, 'failure')} could not be traced: {why}" for why, n in context.refused.items()]
    carried = f" {sentence(_carriers_text(trace))}" if trace.shares and trace.carriers(3) else ""
    output.outcome = (output.outcome or "No scaling of heads clearly mends the discovery half.") + carried
    return output


def _not_run(output: StepOutput, why: str) -> StepOutput:
    output.not_run["mechanism"] = output.outcome = why
    return output


def _finest_site(model: WhiteBoxModel, output: StepOutput) -> str | None:
    """Return the finest site that the model has and that passes the native-logit check."""
    reasons: list[str] = []
    for site in ("heads", "attn_out"):
        why: str | None = "it has none"
        if len(heads_at(model, site)) > 1:
            why = model.check_failure("resid_pre") or model.check_failure(site)
        if why is None:
            if reasons:
                output.caveats.append(f"Whole layers were tried, as the model's heads cannot be: {reasons[0]}.")
            return site
        reasons.append(why)
    output.caveats.append(f"Neither heads nor attention layers can be changed in {model.name}: {reasons[-1]}.")
    return None


def _writers(context: MechanismContext, rows: Sequence[int], output: StepOutput) -> Writers:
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
        wrong=tuple((int(layer), int(head)) for layer, head in wrong.index),
        right=tuple((int(layer), int(head)) for layer, head in right.index),
    )


def _default_calls(model: WhiteBoxModel, cases: Sequence[Case]) -> int:
    """Return the step's calls by default: fewer for long prompts and large models, unless on a GPU or a server."""
    if model.remote or model.setup[1].type == "cuda":
        return _DEFAULT_CALLS[1]
    lengths = []
    for case in cases[:: max(len(cases) // 8, 1)]:
        with suppress(Exception):  # it is reported when the case is answered
            lengths.append(len(model.encoder.encode_case(case)) * (1 if case.modalities == {"text"} else 2))
    work = np.mean(lengths or [16]) * model.n_layers * model.layout["width"] ** 2
    return int(np.clip(_DEFAULT_WORK / work, *_DEFAULT_CALLS))


def _allocate(model: WhiteBoxModel, cases: Sequence[Case], calls: int) -> Allocation:
    """Divide `calls` between the parts of the step."""
    n = len(cases)
    n_heads = len(heads_at(model, "heads")) or model.n_layers
    graded_by = "margin" if all(case.foil is not None for case in cases) else "reply"
    controls = CONTROLS if graded_by == "margin" and calls >= 2000 else 2
    most_discovery = min(n, TESTED[graded_by] // 2)
    most_confirmation = min(n, TESTED[graded_by])
    tested = min(most_discovery + most_confirmation, n, calls * 2 // 5 // (2 + controls))
    rest = calls - tested * (2 + controls)
    pairs = min(counterfactuals.most_rows(n_heads, model.n_layers, n), rest * 3 // 10)
    discovery = min(most_discovery, max(tested - most_confirmation, tested // 3))
    return Allocation(
        controls, discovery, tested - discovery, pairs, min(head_search.most_rows(n_heads, n), rest - pairs)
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


def _offer_scaling(
    context: MechanismContext,
    search: head_search.Search,
    writers: Writers,
    allocation: Allocation,
    output: StepOutput,
) -> None:
    """Add a lead and a candidate remedy for the search's chosen scaling, if it helps on the discovery half."""
    study = context.study
    chosen = search.chosen
    if chosen is None:
        return

    def scaling(heads: Heads) -> Treatment:
        return Treatment("edits", {"edits": [Scale(context.site_of(head), chosen.factor).to_dict() for head in heads]})

    treatment = scaling(chosen.heads)
    discovery, confirming = _tested_rows(study, allocation)
    name = f"Scaling {heads_text(chosen.heads)} by {factor_text(chosen.factor)}"
    if not _promising(study.right(discovery), study.right(discovery, treatment)):
        return
    rows = discovery + confirming
    controls = [scaling(heads) for heads in context.random_sets(chosen.heads, allocation.controls)]
    random = f"{count(len(chosen.heads), 'random ' + _noun(context))} scaled alike"
    holding = [head for head in dict.fromkeys([*search.holding_back[:2], *writers.right]) if head not in chosen.heads]
    writing = [head for head in writers.wrong if head not in chosen.heads]
    lead = Change(
        cause=f"{heads_text(chosen.heads)} scaled",
        headline=_headline(chosen.heads, chosen.factor, writing, holding),
        ids=[str(case.id) for case in study.pick(rows)],
        controlled=True,
        own=study.right(rows),
        after=study.right(rows, treatment),
        before=np.mean([study.right(rows, control) for control in controls], 0),
        before_as=f"with {random}",
        after_as=f"with {heads_text(chosen.heads)} scaled by {factor_text(chosen.factor)}",
        details={
            **_head_details(chosen.heads),
            "holding_back": [name_of(head) for head in holding],
            "writing": [name_of(head) for head in writers.wrong],
            "factor": chosen.factor,
        },
        plot=(KEY, "silenced"),
    )
    output.leads.append((KEY, lead))
    control = f"{random} (the mean of {len(controls)} draws)"
    output.candidates.append(
        Candidate(name=name, treatment=treatment, controls=controls, control=control, most=allocation.confirmation)
    )
    output.outcome = f"{name} mends failures in the discovery half."


def _offer_carriers(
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
        rows, more = counterfactuals.patched(context, pairing, rows, sets)
        ids += [str(case.id) for case in study.pick(rows)]
        margins = np.concatenate([margins, more])
        right = margins > 0  # the columns: as it is, with the carriers, and with each control
        if not confirming and not _promising(right[:, 0].astype(float), right[:, 1].astype(float)):
            return
    lead = Change(
        cause=f"{heads_text(carriers)} patched",
        headline=sentence(_carriers_text(trace, len(carriers))),
        ids=ids,
        role="symptom",
        controlled=True,
        own=right[:, 0].astype(float),
        after=right[:, 1].astype(float),
        before=right[:, 2:].mean(1),
        before_as=f"with {count(len(carriers), 'random ' + _noun(context))} taken from that run",
        after_as=f"with {heads_text(carriers)} taken from that run",
        details={**_head_details(carriers), "pair": pairing.name},
        plot=(trace.key, None),
    )
    output.leads.append((trace.key, lead))


def _carriers_text(trace: counterfactuals.Trace, most: int = 3) -> str:
    assert trace.pairing is not None
    carriers = trace.carriers(most)
    verb = _verb(carriers, "carries", "carry")
    return f"{heads_text(carriers)} {verb} more than others of the difference from the same case {trace.pairing.name}"


def _headline(chosen: Heads, factor: float, writing: Sequence[Head], holding: Sequence[Head]) -> str:
    pushing = f"{heads_text(chosen)} {_verb(chosen, 'pushes', 'push')}"
    if factor > 1:
        return sentence(f"{pushing} the right answer, but too weakly")
    clauses = [f"{pushing} the model towards the wrong answer"]
    if writing:
        clauses.append(f"{heads_text(writing)} also {_verb(writing, 'writes', 'write')} it to the output")
    if holding:
        clauses.append(f"{heads_text(holding)} {_verb(holding, 'holds', 'hold')} it back")
    return sentence("; ".join(clauses))


def _verb(subject: Sequence[Head], singular: str, plural: str) -> str:
    return plural if len(subject) > 1 else singular


def _head_details(heads: Heads) -> dict[str, object]:
    names = [name_of(head) for head in heads if head[1] is not None]
    return {"heads": names, "layers": sorted({layer for layer, _ in heads})}


def _noun(context: MechanismContext) -> str:
    return "head" if context.site == "heads" else "layer"
