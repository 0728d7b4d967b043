"""Giving cases ids and grades, and the table of them that a report shows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from mechdx.core.case import Case, Label, is_token_ids
from mechdx.core.errors import MechdxError
from mechdx.core.formatting import abridged_list, count, shortened
from mechdx.core.journal import Journal
from mechdx.diagnosis.case_texts import cell_text, earlier_messages, media_names, prompt_of, reply_of
from mechdx.diagnosis.columns import columns_of, spelled
from mechdx.diagnosis.evaluator import Evaluator, Graded
from mechdx.diagnosis.examples import Example
from mechdx.diagnosis.study import Study
from mechdx.models.batching import case_ids
from mechdx.readers import read_cases


def identified(cases: Any, caveats: list[str]) -> list[Case]:
    """Read the cases, and give each an id of its own."""
    case_list = read_cases(cases)
    if any(is_token_ids(case.prompt) for case in case_list):
        raise MechdxError(
            "A diagnosis or a comparison reads and rewrites the words of prompts, and some of these are token ids. "
            "Give them as text, or run a white-box analyzer such as `causal_trace` on them."
        )
    journal = Journal()
    named = [replace(case, id=name) for case, name in zip(case_list, case_ids(case_list, journal), strict=True)]
    caveats += journal.caveats
    return named


def graded_within(evaluator: Evaluator, cases: Sequence[Case], most: int, seed: int) -> list[Graded]:
    """Grade the cases, putting at most `most` to the model: a seeded sample, if there are more."""
    waiting = sorted(filter(evaluator.needs_asking, cases), key=lambda case: case.seed(seed, "answered"))
    dropped = {case.id for case in waiting[most:]}
    done = iter(evaluator.graded([case for case in cases if case.id not in dropped]))
    problem = "The budget left no room to answer it."
    return [
        Graded(replace(case, label=Label.UNKNOWN), problem=problem) if case.id in dropped else next(done)
        for case in cases
    ]


def ungraded_caveats(graded: Sequence[Graded], set_apart: Collection[str] = ()) -> list[str]:
    """Return a sentence for each of the commonest reasons why cases could not be graded. The `set_apart` ids fail."""
    reasons = Counter(outcome.problem for outcome in graded if outcome.problem)
    caveats = []
    for reason, number in reasons.most_common(5):
        ids = [outcome.case.id for outcome in graded if outcome.problem == reason]
        caveats.append(f"{count(number, 'case')} could not be graded ({abridged_list(ids)}): {reason}")
    unknown = (outcome.case for outcome in graded if outcome.case.label == Label.UNKNOWN and not outcome.problem)
    if undecided := [case for case in unknown if case.id not in set_apart]:
        first = undecided[0]
        example = f"“{shortened(cell_text(first.observed), 80)}”"
        example += f" for “{shortened(cell_text(first.expected), 80)}”" if first.expected is not None else ""
        caveats.append(
            f"{count(len(undecided), 'case')} could not be graded ({abridged_list([case.id for case in undecided])}): "
            f"The grader cannot tell whether the reply is right, as with {example}. A `grader` of your own can decide."
        )
    return caveats


def case_table(study: Study, explanations: Sequence[str]) -> pd.DataFrame:
    """Return the table that `Report.cases` describes."""
    cases = study.cases
    apart = [study.set_apart.get(name, "") for name in study.row_of]
    columns: dict[str, Any] = {
        "id": list(study.row_of),
        "label": ["fail" if why else str(case.label) for case, why in zip(cases, apart, strict=True)],
        "half": ["confirmation" if side else "discovery" for side in study.confirming],
        "set_apart": apart,
        "explanation": list(explanations),
        "prompt": list(map(prompt_of, cases)),
        "expected": [cell_text(case.expected) for case in cases],
        "reply": list(map(reply_of, cases)),
    }
    by_margin = zip(study.row_of, pd.notna(study.margins), strict=True)
    optional: dict[str, list[Any]] = {
        "prediction": [study.evaluator.answer_to(name) if scored else "" for name, scored in by_margin],
        "steps": [len(example.trajectory.steps) if example.trajectory else 0 for example in study.examples],
        "earlier_messages": list(map(earlier_messages, cases)),
        "foil": [cell_text(case.foil) for case in cases],
        "media": list(map(media_names, cases)),
    }
    columns |= {name: values for name, values in optional.items() if any(values)}
    if pd.notna(study.margins).any():
        columns["margin"] = study.margins
    return pd.DataFrame(columns | metadata(study.examples))


def metadata(examples: Sequence[Example]) -> dict[str, Any]:
    """Return the metadata that varies, and that most cases have or that has few values. A list is one text."""
    table = {}
    for name, column in columns_of([example.fields for example in examples]).items():
        values = [spelled(value) if isinstance(value, tuple) else value for value in column.values]
        values = [None if value == "" else value for value in values]
        if len(set(values)) > 1 and (2 * values.count(None) < len(values) or len(set(values)) <= 20):
            table[f"meta.{name}"] = pd.Series(values, dtype=object)
    return table
