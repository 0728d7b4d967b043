"""A remedy beside its baseline: accuracy and invented objects, compared in pairs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from mechdx.analyzers.base.arms import moved, verdict
from mechdx.analyzers.base.decoding import grade_reply
from mechdx.analyzers.base.options import Grading
from mechdx.analyzers.base.report_builder import Report
from mechdx.analyzers.base.types import Measurement, Signal
from mechdx.core.case import Case, Label
from mechdx.core.formatting import count
from mechdx.core.reply import Outcome, Reply
from mechdx.grading import caption_objects, yes_no
from mechdx.stats import binary, bootstrap

if TYPE_CHECKING:
    from mechdx.engine.model import WhiteBoxModel

ARMS = ("plain", "remedy")
_CORRECT = "1 if the reply {} the remedy is right, 0 if it is wrong."
_CHAIR = "The share of the objects named in the reply {} the remedy that are not among `objects`."
REMEDY_SIGNALS = (
    Signal("plain_correct", _CORRECT.format("without"), bad="low", from_correctness=True),
    Signal("remedy_correct", _CORRECT.format("with"), bad="low", from_correctness=True),
    Signal("plain_chair", _CHAIR.format("without"), bad="high", from_correctness=True),
    Signal("remedy_chair", _CHAIR.format("with"), bad="high", from_correctness=True),
)

Rates = dict[str, list[Any]]
"""For each bar of the chart, both arms' rates. Each has a `value` and an `interval`."""


@dataclass
class ArmOutcome:
    """What one arm's reply to one case came to."""

    n_tokens: int
    ending: Outcome = "complete"
    """Whether the reply is complete, or why it may hold no answer."""
    label: Label | None = None
    """The grade, if the case can be graded."""
    yes: bool | None = None
    """For a yes-or-no question, which of the two the reply says."""
    n_named: int | None = None
    """How many objects the reply mentions, if the case has `objects` and cannot be graded."""
    n_invented: int = 0
    recall: float | None = None
    """The share of the case's `objects` that the reply mentions."""


def record_arms(
    options: Grading, model: WhiteBoxModel, case: Case, measurement: Measurement, replies: Sequence[Reply]
) -> None:
    """Record the replies without and with a remedy, graded by `expected` or else checked against `objects`."""
    for arm, reply in zip(ARMS, replies, strict=True):
        text = (case.response or "") + reply.text
        outcome = ArmOutcome(len(reply.ids), replace(reply, text=text).outcome)
        measurement.texts |= {f"{arm}_reply": reply.text, f"{arm}_finish_reason": reply.finish_reason}
        if options.can_grade(case):
            outcome.label = grade_reply(options, model, case, reply.text, reply.finish_reason)
            if isinstance(case.expected, str) and yes_no(case.expected) is not None:
                outcome.yes = yes_no(text)
            correct = None if outcome.label == Label.UNKNOWN else outcome.label == Label.PASS
            measurement.signals[f"{arm}_correct"] = correct
        elif case.objects is not None:
            objects = caption_objects(text, case.objects)
            outcome.n_named = len(objects.mentions)
            outcome.n_invented = len(objects.invented)
            outcome.recall = objects.recall
            measurement.signals[f"{arm}_chair"] = outcome.n_invented / outcome.n_named if outcome.n_named else None
        measurement.data.arrays[arm] = outcome


def describe_remedy(report: Report, names: tuple[str, str]) -> tuple[str, dict[str, Any]]:
    """Add the bars that compare a remedy with its baseline, and return the comparison in words and as a summary.

    `names` are what the finding calls the baseline and the remedy.
    """
    tried = [measurement for measurement in report.measured if "remedy" in measurement.data.arrays]
    changed = sum(measurement.texts["plain_reply"] != measurement.texts["remedy_reply"] for measurement in tried)
    text = f" {names[1]} changes {changed} of {count(len(tried), 'reply')}"
    summary: dict[str, Any] = {"changed": changed}
    if tried and all(_is_silent(outcome) for outcome in _outcomes(tried)[1]):
        return f"{text}, but none of its replies reached an answer, so nothing was measured for it.", summary
    rates: Rates = {}
    if graded := [measurement for measurement in tried if measurement.data.arrays["plain"].label is not None]:
        text += _compare_accuracy(graded, summary, rates)
    if described := [measurement for measurement in tried if measurement.data.arrays["plain"].n_named is not None]:
        text += _compare_objects(described, summary, rates, report.analyzer.seed)
    if not rates:
        return text + "; to see whether for the better, give the cases `expected` or `objects`.", summary
    report.axis("rate", "rate", list(rates))
    report.axis("arm", "arm", names)
    if "right" in rates:
        correct = [[_correctness(measurement.data.arrays.get(arm)) for arm in ARMS] for measurement in report.measured]
        report.arrays["correct"] = (("case", "arm"), correct)
    values = np.array([[[rate["value"], *rate["interval"]] for rate in pair] for pair in rates.values()], float)
    report.arrays.update(bootstrap.with_interval("arm_rate", ("rate", "arm"), np.moveaxis(values, -1, 0)))
    title = f"{names[1]} beside {names[0]}"
    note = "whiskers are 95% intervals"
    report.view("remedy", "bars", title, "arm_rate", "share", ["rate", "arm"], axis_titles={"rate": ""}, note=note)
    return text + ".", summary


def _outcomes(measured: Sequence[Measurement]) -> list[list[ArmOutcome]]:
    """Return the cases' outcomes for each arm."""
    return [[measurement.data.arrays[arm] for measurement in measured] for arm in ARMS]


def _is_silent(outcome: ArmOutcome) -> bool:
    """Return whether a reply is empty, or ended before it could be graded."""
    return outcome.ending == "empty" or (outcome.ending != "complete" and outcome.label == Label.UNKNOWN)


def _correctness(outcome: ArmOutcome | None) -> float:
    """Return 1 for a right reply, 0 for any other, and NaN if none was written or the case cannot be graded."""
    if outcome is None or outcome.label is None:
        return np.nan
    return float(outcome.label == Label.PASS)


def _compare_accuracy(measured: Sequence[Measurement], summary: dict[str, Any], rates: Rates) -> str:
    """Add the arms' accuracies to `summary` and `rates`, and return them in words.

    A reply that cannot be graded counts against its arm, or a remedy could win by evading the question.
    """
    arms = _outcomes(measured)
    weights = [measurement.weight for measurement in measured]
    plain, remedy = ([outcome.label == Label.PASS for outcome in arm] for arm in arms)
    test = binary.paired(plain, remedy, weights)
    ungraded = [sum(outcome.label == Label.UNKNOWN for outcome in arm) for arm in arms]
    summary["accuracy"] = {**test, "ungraded": ungraded}
    rates["right"] = [test["before"], test["after"]]
    text = f". Accuracy goes {moved(*rates['right'])} on {count(len(weights), 'case')}: {verdict(test)}"
    if any(ungraded):
        text += f"; {ungraded[0]} and {ungraded[1]} replies gave no answer to grade, and count as not right"
    votes = [
        [(outcome.yes, weight) for outcome, weight in zip(arm, weights, strict=True) if outcome.yes is not None]
        for arm in arms
    ]
    if all(votes):
        summary["yes_rate"] = rates["answered yes"] = [binary.rate(*zip(*arm, strict=True)) for arm in votes]
        text += f". The share of yes answers goes {moved(*rates['answered yes'])}"
    return text


def _compare_objects(measured: Sequence[Measurement], summary: dict[str, Any], rates: Rates, seed: int) -> str:
    """Add the arms' CHAIR rates and recall to `summary` and `rates`, and return them in words."""
    arms = _outcomes(measured)
    weights = [measurement.weight for measurement in measured]
    plain, remedy = ([not outcome.n_invented for outcome in arm] for arm in arms)
    # An empty description invents nothing, and must not win by that.
    sound = ([not outcome.n_invented and not _is_silent(outcome) for outcome in arm] for arm in arms)
    test = binary.paired(next(sound), next(sound), weights)
    sentences = [binary.rate([not clean for clean in arm], weights) for arm in (plain, remedy)]

    def weighted_ratio(numerators: Sequence[float | None], denominators: Sequence[float | None]) -> Any:
        top = np.array(numerators, float)
        bottom = np.array(denominators, float)
        value, *interval = map(float, bootstrap.ratio_of_means(top * weights, bottom * weights, seed))
        return {"value": value, "interval": interval, "n": int(bottom.sum())}

    instances = []
    recalls = []
    for arm in arms:
        instances.append(weighted_ratio([case.n_invented for case in arm], [case.n_named for case in arm]))
        recalls.append(weighted_ratio([case.recall for case in arm], [1] * len(arm)))
    rates |= {"replies with an invented object": sentences, "mentions invented": instances, "objects found": recalls}
    lengths = [np.mean([outcome.n_tokens for outcome in arm]) for arm in arms]
    summary["chair"] = {
        "chair_s": sentences,
        "chair_i": instances,
        "recall": recalls,
        "tokens": lengths,
        "paired": test,
    }
    recall_clause = "" if np.isnan(recalls[0]["value"]) else f", and the share of real objects named {moved(*recalls)}"
    return (
        f". Of {len(weights)} descriptions, the share with an invented object (CHAIR_s) goes {moved(*sentences)}"
        f"{recall_clause}: {verdict(test)}"
    )
