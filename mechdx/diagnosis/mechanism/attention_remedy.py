"""The remedy of more attention on a medium or a span."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from math import ceil

import numpy as np

from mechdx.core.case import MEDIA, Case
from mechdx.core.edits import Attend
from mechdx.core.errors import CheckFailed
from mechdx.core.formatting import count
from mechdx.core.stacks import StackKind
from mechdx.diagnosis.records import PlanStep
from mechdx.diagnosis.remedies.treatment import Treatment
from mechdx.diagnosis.study import Candidate, StepOutput, Study
from mechdx.models.base import Capability, Model

KEY = "attention_remedy"
WEIGHTS = (2.0, 4.0, 8.0)
_MOST_SOURCES = 2
_FEWEST_CASES = 6
"""In each half. Fewer could not reach significance even if every one were fixed."""
_USUAL_CASES = {"text": 80, "media": 32}
_CALLS_TO_CONFIRM = 3
"""A case as it is, with the remedy and with its control."""


def planned(model: Model, cases: Sequence[Case], calls: int | None) -> PlanStep | str:
    """Return the step, within `calls` (None for its default), or the reason why there is none. It runs nothing."""
    if model.lacks(Capability.ATTENTION, prove=False) or model.stack_kind != StackKind.DECODER:
        return "It needs a decoder-only model whose attention can be edited."
    sources = _common_sources(model, cases)
    if not sources:
        return f"Fewer than {2 * _FEWEST_CASES} cases share a medium or a named span to attend to."
    calls_a_case = _calls_a_case(sources)
    usable = [case for case in cases if _sources_of(case) & sources.keys()]
    usual = _USUAL_CASES["media" if any(case.modalities - {"text"} for case in usable) else "text"]
    # The halves are not drawn yet, and related cases can make them unequal.
    n = min(ceil(0.6 * max(sources.values())), usual if calls is None else calls // calls_a_case)
    if n < _FEWEST_CASES:
        return f"It needs at least {calls_a_case * _FEWEST_CASES} calls."
    question = f"Does more attention on {' or on '.join(map(_source_text, sources))} fix failures?"
    return PlanStep(key=KEY, question=question, cases=min(2 * n, len(usable)), calls=n * calls_a_case)


def investigate(study: Study, step: PlanStep, so_far: StepOutput) -> StepOutput:
    """Try each weight on the discovery half, and offer the one that fixes the most, net of what it breaks."""
    assert study.model is not None
    sources = _common_sources(study.model, study.cases)
    n = step.calls // _calls_a_case(sources)
    has_source = {name: np.array([name in _sources_of(case) for case in study.cases]) for name in sources}
    rows = study.rows(confirming=False, most=n, among=np.any(list(has_source.values()), 0))
    before = study.right(rows)
    wrong = rows[before == 0]
    right = rows[before == 1]
    if not len(wrong):
        return StepOutput(outcome=f"None of the {count(len(rows), 'discovery case')} that it looked at fails.")

    best = None
    best_gain = 0
    summary = ""
    try:
        edits = [Attend(name, weight) for name in sources for weight in WEIGHTS]
        after = {edit: study.right(wrong[has_source[edit.source][wrong]], _treatment(edit)) for edit in edits}
        fixed = {edit: int(np.nansum(outcomes)) for edit, outcomes in after.items()}
        for edit in sorted(edits, key=lambda edit: (-fixed[edit], edit.weight)):
            if fixed[edit] > best_gain:  # or it cannot win, whatever it leaves unbroken
                broken = int((study.right(right[has_source[edit.source][right]], _treatment(edit)) != 1).sum())
                if not summary or fixed[edit] - broken > best_gain:
                    summary = (
                        f"{_edit_text(edit)} fixed {fixed[edit]} of "
                        f"{count(len(wrong), 'failure')} and broke {broken} of {count(len(right), 'right answer')} "
                        "in the discovery half"
                    )
                if fixed[edit] - broken > best_gain:
                    best = edit
                    best_gain = fixed[edit] - broken
    except CheckFailed as error:
        return StepOutput(not_run={KEY: str(error)}, outcome="The edit was refused on this model.")
    if not any(np.isfinite(outcomes).any() for outcomes in after.values()):
        reason = "No case could be answered under the edit: its span was not found, or the budget was spent."
        return StepOutput(not_run={KEY: reason}, outcome="No case could be answered under the edit.")
    if best is None:
        nothing = f"No weight up to {WEIGHTS[-1]:g} fixed any of {count(len(wrong), 'failure')} of the discovery half."
        return StepOutput(outcome=f"{summary}. No weight fixed more than it broke." if summary else nothing)

    is_medium = best.source in MEDIA
    candidate = Candidate(
        name=_edit_text(best),
        treatment=_treatment(best),
        controls=[_treatment(Attend(best.source, best.weight, elsewhere=study.seed))],
        control=f"the same weight on {'the words of the prompt' if is_medium else 'a stretch of other tokens'}",
        among=has_source[best.source],
        most=n,
    )
    caveat = f"More attention on {_source_text(best.source)} helps only where a case marks that span, as these do."
    return StepOutput(candidates=[candidate], caveats=[] if is_medium else [caveat], outcome=f"{summary}.")


def _sources_of(case: Case) -> set[str]:
    """Return the names of a case's spans and media."""
    return {*case.spans, *case.modalities - {"text"}}


def _common_sources(model: Model, cases: Sequence[Case]) -> dict[str, int]:
    """Return the commonest media and spans, with how many cases have each."""
    counts = Counter(name for case in cases if case.modalities <= model.modalities for name in _sources_of(case))
    common = sorted(counts, key=lambda name: (-counts[name], name not in MEDIA, name))[:_MOST_SOURCES]
    return {name: counts[name] for name in common if counts[name] >= 2 * _FEWEST_CASES}


def _calls_a_case(sources: dict[str, int]) -> int:
    """Return the calls that one case in each half takes."""
    return 1 + len(sources) * len(WEIGHTS) + _CALLS_TO_CONFIRM


def _treatment(edit: Attend) -> Treatment:
    return Treatment("edits", {"edits": [edit.to_dict()]})


def _source_text(source: str) -> str:
    return f"the {source}" if source in MEDIA else f"the span `{source}`"


def _edit_text(edit: Attend) -> str:
    return f"Multiplying attention to {_source_text(edit.source)} by {edit.weight:g}"
