"""Applies the stored rules of a report's findings to new cases."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any

import numpy as np
import pandas as pd
from pydantic import Field, TypeAdapter, ValidationError

from mechdx.analyzers.base import registry
from mechdx.analyzers.base.judges import GraderOption
from mechdx.core.case import Case, Label
from mechdx.core.errors import MechdxError, first_line
from mechdx.diagnosis import case_table
from mechdx.diagnosis.evaluator import Evaluator
from mechdx.diagnosis.examples import Features, read_examples
from mechdx.diagnosis.hypotheses.how.actions import Actions, Calls
from mechdx.diagnosis.hypotheses.how.consensus import Consensus
from mechdx.diagnosis.hypotheses.how.criteria import Criteria
from mechdx.diagnosis.hypotheses.how.favourites import Favourites
from mechdx.diagnosis.hypotheses.how.languages import OtherLanguage
from mechdx.diagnosis.hypotheses.how.substitutions import Substitution
from mechdx.diagnosis.hypotheses.how.working import Declines, ReplyPhrase, StrayNumber
from mechdx.diagnosis.hypotheses.how.wrong_answers import Switch, WrongAnswer
from mechdx.diagnosis.hypotheses.rules import Rule
from mechdx.diagnosis.hypotheses.sample import Sample
from mechdx.diagnosis.hypotheses.where.conditions import Both, Levels, Passage, Range, RightAnswer, RightOption, Wording
from mechdx.diagnosis.hypotheses.where.topics import Topic
from mechdx.diagnosis.records import Finding
from mechdx.diagnosis.scores import Scoring
from mechdx.diagnosis.triage import triage
from mechdx.models.budget import CallBudget
from mechdx.stats.bootstrap import Floats

_Where = Levels | Range | Wording | Passage | RightAnswer | RightOption | Both | Topic
_Answer = WrongAnswer | Switch | Substitution | Favourites | OtherLanguage
_How = _Answer | Consensus | StrayNumber | ReplyPhrase | Declines | Criteria | Actions | Calls
_RULES: TypeAdapter[Rule] = TypeAdapter(Annotated[_Where | _How, Field(discriminator="kind")])


def check_features(features: object) -> None:
    """Raise unless `features` maps names to functions."""
    if not isinstance(features, Mapping) or not all(isinstance(n, str) and callable(f) for n, f in features.items()):
        raise MechdxError(
            f'`features` is a dict of names and functions of a case, such as {{"carries": carries}}; '
            f"got {features!r:.80}."
        )


def mark(
    findings: Sequence[Finding],
    cases: Any,
    features: Features,
    judge: Any,
    grader: GraderOption,
    score: Mapping[str, Any] | None,
) -> pd.DataFrame:
    """Return the table that `Report.mark` describes. `score` is the report's `Scoring`, as stored."""
    check_features(features)
    caveats: list[str] = []
    cases = case_table.identified(cases, caveats)
    if score is not None:
        cases = Scoring(**score).labelled(cases)
    graded = Evaluator(None, cases, CallBudget(), grader=grader, progress=False).graded(cases)
    cases = [outcome.case for outcome in graded]
    feature_errors: list[str] = []
    examples = read_examples(cases, features, feature_errors)
    for error in feature_errors:
        warnings.warn(error, stacklevel=3)
    triaged = triage(graded, examples, grader is not None or score is not None, False)
    failed = np.array([case.label == Label.FAIL and case.id not in triaged.set_apart for case in cases])
    sample = Sample(examples, failed, np.arange(len(cases)))

    table = {}
    for number, finding in enumerate(findings, 1):
        rule = finding.rule or {}
        values: Floats | None = None
        if rule.get("kind") == "no_wrong_answer":
            reasons = triaged.reasons
            values = np.array([reasons.get(str(case.id)) in rule["reasons"] for case in cases], float)
        elif rule.get("kind") == "signal":
            values = _by_signal(rule, cases, judge)
        elif rule:
            values = _read_rule(rule, number, sample, features).marks(sample)
        if values is not None:
            table[number] = pd.Series(values).astype("boolean").array
    return pd.DataFrame(table, index=pd.Index([case.id for case in cases], name="id"))


def _read_rule(stored: Mapping[str, Any], number: int, sample: Sample, features: Features) -> Rule:
    """Return a stored rule. Raise an error if the cases lack a column that it reads."""
    try:
        rule = _RULES.validate_python(stored)
    except ValidationError as error:
        raise MechdxError(f"The rule of finding {number} cannot be read ({first_line(error)}).") from error
    for part in rule.parts() or (rule,):
        name = part.name if isinstance(part, Range) and part.source != "prompt" else getattr(part, "column", None)
        if name is not None and name not in features and not sample.column(name).present.any():
            raise MechdxError(
                f"Finding {number} reads `{name}`, which no case has. If it was a feature, pass it in `features=`."
            )
    return rule


def _by_signal(rule: Mapping[str, Any], cases: Sequence[Case], judge: Any) -> Floats | None:
    """Run a rule's analyzer and return its marks; None if it needs a model."""
    analyzer = registry.analyzers.get(rule["analyzer"])
    if analyzer.requires:
        return None
    options = {}
    if "question" in rule:
        if judge is None:
            raise MechdxError(f"A finding rests on the question “{rule['question']}”. Pass `judge=` to answer it.")
        options = {"question": rule["question"], "judge": judge}
    table = analyzer(**options).run(None, [replace(case, label=None) for case in cases], progress=False).table
    values = table[rule["signal"]].to_numpy(float) if rule["signal"] in table else np.full(len(cases), np.nan)
    return np.where(np.isnan(values), np.nan, values > rule["above"] if "above" in rule else values < rule["below"])
