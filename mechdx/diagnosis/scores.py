"""Graded scores, such as a judge's 1 to 5, as the outcome of a diagnosis."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mechdx.core.case import Case, Label
from mechdx.core.errors import MechdxError, suggest
from mechdx.diagnosis.columns import Column, flattened, words_in
from mechdx.stats.bootstrap import Floats

_NAMES = {"score", "rating", "grade", "stars", "reward"}
_LONGEST_GOLD = 8
"""In words. A longer gold answer is a reference for a judge, and not a string to match."""


@dataclass(frozen=True)
class Scoring:
    """The column that holds the scores, and the highest score that counts as a failure."""

    column: str
    cut: float

    @classmethod
    def of(cls, cases: Sequence[Case], column: str | None, *, is_graded_otherwise: bool) -> Scoring | None:
        """Return the scoring by the user's `column`; or by the one column of scores, if nothing else grades the cases.

        A failure is a score up to the middle of the range that occurs.
        """
        if column is None and (is_graded_otherwise or any(map(_can_be_graded, cases))):
            return None
        names = list(dict.fromkeys(name for case in cases for name in flattened(case.meta)))
        if column is None:
            named = [name for name in names if _NAMES.intersection(words_in(name)[-1:])]
            found = [name for name in named if _numbers(cases, name) is not None]
            if len(found) != 1 or all(case.observed is None and case.expected is not None for case in cases):
                return None
            column = found[0]
        if column not in names:
            raise MechdxError(f"`score` names {column!r}, which is not a column of the cases.{suggest(column, names)}")
        values = _numbers(cases, column)
        if values is None:
            raise MechdxError(f"`score` names {column!r}, which does not hold numbers.")
        low, high = np.nanmin(values), np.nanmax(values)
        if low == high:
            raise MechdxError(f"Every case has the score {low:g} in {column!r}, so none is worse than another.")
        return cls(column, float(values[values <= (low + high) / 2].max()))

    def values(self, cases: Sequence[Case]) -> Floats:
        """Return each case's score, or NaN."""
        values = _numbers(cases, self.column)
        return np.full(len(cases), np.nan) if values is None else values

    def labelled(self, cases: Sequence[Case]) -> list[Case]:
        """Return the cases with the labels that their scores give."""
        labels = [Label.UNKNOWN if np.isnan(score) else score > self.cut for score in self.values(cases).tolist()]
        return [replace(case, label=label) for case, label in zip(cases, labels, strict=True)]

    @property
    def caveat(self) -> str:
        return (
            f"The outcome is `{self.column}`, and higher is taken to be better. A score of {self.cut:g} or less counts "
            "as a failure; slices are tested on the scores themselves."
        )


def _can_be_graded(case: Case) -> bool:
    has_gold = case.expected is not None and len(str(case.expected).split()) <= _LONGEST_GOLD
    return has_gold or case.label is not None


def _numbers(cases: Sequence[Case], name: str) -> Floats | None:
    values = Column(name, [flattened(case.meta).get(name) for case in cases]).numbers
    return None if values is None else np.where(np.isfinite(values), values, np.nan)
