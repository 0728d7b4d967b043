"""Columns that were made from the grade or the reply. They would account for every failure, and explain none."""

from __future__ import annotations

import re
from collections.abc import Collection

import numpy as np
from scipy.stats import rankdata

from mechdx.diagnosis.columns import Column, atoms, level_of, words_in
from mechdx.diagnosis.hypotheses.sample import Sample
from mechdx.readers.cells import as_grade
from mechdx.stats.one_sided import Flags
from mechdx.stats.separation import auroc

GRADE = "restates the grade"
REPLY = "was made from the reply"
_VERDICT = re.compile(
    r"(?:very |not |un|in)?(?:good|bad|poor|ok(?:ay)?|right|wrong|correct|accurate|pass(?:ed)?|fail(?:ed|ure)?|error"
    r"|success(?:ful)?|accept(?:ed|able)?|reject(?:ed)?|valid|(?:mis)?match(?:ed)?|solved|resolved|win|loss|hit|miss)"
)
_MERITS = re.compile(
    r".*(?:score|reward|rating|correct(?:ness)?|accuracy)s?|acc|grade[ds]?|pass(?:ed)?|success|solved|resolved|match"
    r"|f1|em|bleu\d?|rouge\w?|verdict|judge?ment|outcome|result|ok|right"
)
_FAULTS = re.compile(r"errors?|mistakes?|fail(?:ed|ures?)?|wrong|incorrect|loss|wer|cer")
_CLOSE = 0.9
"""The AUROC from which a column may be the grade in another form."""


def is_verdict(level: str) -> bool:
    """Return whether a value says only how well a case went, as "FAIL", "good" and "none" do."""
    return bool(as_grade(level) or _VERDICT.fullmatch(level) or level == "none")


def restating_columns(sample: Sample, trusted: Collection[str] = ()) -> dict[str, str]:
    """Return `GRADE` or `REPLY` for each column that is no property of the input, but for the `trusted` ones."""
    reasons = {}
    for name, column in sample.columns.items():
        if name in trusted or (len(column.rows_of) < 2 and column.present.all()):
            continue
        if _follows_the_reply(sample, column):
            reasons[name] = REPLY
        elif sample.failed.any() and not sample.failed.all() and _follows_the_grade(sample, column):
            reasons[name] = GRADE
    return reasons


def _follows_the_reply(sample: Sample, column: Column) -> bool:
    """Return whether a column holds the reply, its answer, or its length."""
    copies = np.full(len(sample), np.nan)
    for row, (example, value) in enumerate(zip(sample.examples, column.values, strict=True)):
        if example.reply and (held := {level_of(atom) for atom in atoms(value)}):
            own = (example.reply, example.answer, example.options.get(example.answer, ""))
            copies[row] = held <= set(map(level_of, own))
    # A column that only the failures copy is a wrong answer that lures the model, and one that only passes do is gold.
    failures, passes = (copies[np.isfinite(copies) & side] for side in (sample.failed, ~sample.failed))
    if len(failures) >= 5 and failures.mean() >= 0.9 and passes.sum() >= 0.9 * len(passes):
        return True
    if column.numbers is None or (known := np.isfinite(column.numbers)).sum() < 10:
        return False
    lengths = np.array([(len(example.reply), len(example.case.asked)) for example in sample.examples])[known]
    ranks = rankdata(np.column_stack([column.numbers[known], lengths]), axis=0)
    with np.errstate(invalid="ignore", divide="ignore"):
        _, with_reply, with_prompt = np.nan_to_num(np.corrcoef(ranks.T)[0])
    return bool(with_reply > 0.9 and with_reply > with_prompt + 0.02 and len(column.rows_of) > 20)


def _follows_the_grade(sample: Sample, column: Column) -> bool:
    """Return whether a column holds verdicts or scores that go with the grade.

    A close fit alone proves nothing, since a cause can decide every case. What tells them apart is what they hold.
    Verdicts are words such as "FAIL", or ones and zeros. A score is higher where a case passes, and is a fraction or a
    rating. Only where the values could be either, as with a loss or a level of noise, does the last word of the name
    decide.
    """
    failed = sample.failed
    if _coincide(column.present, failed) or _coincide(~column.present, failed):
        return True
    failed = failed[column.present]
    if failed.all() or not failed.any() or len(failed) < len(sample) / 3:
        return False
    last_word = "".join(words_in(column.name)[-1:])
    if column.numbers is not None:
        values = column.numbers[column.present]
        known = np.isfinite(values)
        if failed[known].all() or not failed[known].any():
            return False
        return _is_score(values[known], float(auroc(values[known], ~failed[known])), last_word)

    said = {level: len(rows) for level, rows in column.rows_of.items() if level != "none"}
    verdicts = sum(size for level, size in said.items() if is_verdict(level.split(":")[0]))
    mostly_verdicts = verdicts >= max(0.4 * sum(said.values()), 1)
    if column.is_list:
        bad = np.array([any(as_grade(atom) == "fail" for atom in atoms(value)) for value in column.values])
        empty = np.array([not atoms(value) for value in column.values])
        names_failures = mostly_verdicts and (bad[column.present] == failed).mean() > 0.75
        return bool(names_failures or _coincide(~empty[column.present], failed))
    if len(column.rows_of) > len(failed) / 3 and not mostly_verdicts:  # any outcome fits so many levels
        return False
    rates = np.zeros(len(sample))
    for rows in column.rows_of.values():
        rates[rows] = sample.failed[rows].mean()
    fit = float(auroc(rates[column.present], failed))
    named = _MERITS.fullmatch(last_word) or any(map(_FAULTS.fullmatch, words_in(column.name)))
    return (mostly_verdicts and fit > 0.75) or (bool(named) and fit > _CLOSE)


def _coincide(flags: Flags, failed: Flags) -> bool:
    """Return whether the flagged cases are the failures, near enough, however rare failing or passing is."""
    return bool((flags == failed).mean() >= 0.98 and flags[failed].mean() - flags[~failed].mean() > 0.75)


def _is_score(values: np.ndarray, with_passing: float, last_word: str) -> bool:
    """Return whether numbers are a grade, given the AUROC with which high ones pick out the passing cases."""
    distinct = np.unique(values)
    if len(distinct) == 2 and with_passing in (0, 1):
        return True
    if with_passing < 0.5:
        return bool(_FAULTS.fullmatch(last_word)) and with_passing < 0.4
    is_fraction = distinct[0] >= -1 and distinct[-1] <= 1
    is_rating = distinct[0] in (0, 1) and distinct[-1] in (5, 10, 100)
    return ((is_fraction or is_rating) and with_passing > _CLOSE) or (
        bool(_MERITS.fullmatch(last_word)) and with_passing > 0.6
    )
