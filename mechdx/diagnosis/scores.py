"""Graded scores, such as a judge's 1 to 5, as the outcome of a diagnosis or a comparison."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mechdx.core.case import Case, Label
from mechdx.core.errors import MechdxError, suggest
from mechdx.core.formatting import abridged_list, count
from mechdx.diagnosis.columns import Column, flattened, words_in
from mechdx.diagnosis.evaluator import Graded
from mechdx.stats.bootstrap import Floats
from mechdx.stats.separation import auroc

_NAMES = {"score", "rating", "grade", "stars", "reward"}
_RATERS = re.compile(
    r"judge|grader|rater|annotator|reviewer|review|expert|human|user|llm|ai|gpt\d?|o|claude|gemini|model|auto|eval"
    r"|evaluation|evaluator|feedback|rubric|likert|star|overall|final|total|mean|avg|average|median|raw|normali[sz]ed"
    r"|answer|response|reply|output|task|test|results?|metrics?|scores?|meta(?:data)?|info"
)
"""Words that say who gave a score or to what, and leave its direction the usual one."""
_MERITS = re.compile(
    r"quality|helpful(?:ness)?|useful(?:ness)?|correct(?:ness)?|accuracy|relevanc[ey]|faithfulness|factuality|fluency"
    r"|groundedness|coherence|consistency|completeness|clarity|adequacy|satisfaction|success|pass|match|similarity"
    r"|reward|stars|f1|bleu\d?|rouge\w?|meteor|chrf|comet|bert"
)
_FAULTS = re.compile(
    r"toxic\w*|harm(?:s|ful\w*)?|hallucinat\w+|bias\w*|risk\w*|severity|errors?|mistakes?|fail\w*|loss|penalty|cost"
    r"|violations?|unsafe|hate\w*|refusals?|latency|distance|perplexity|ppl|wer|cer|ter|rank"
)
"""Words for which more is mostly worse. Some tools turn such a score round, so they only raise a doubt."""
_LONGEST_GOLD = 8
"""In words. A longer gold answer is a reference for a judge, and not a string to match."""
_MOST_OFF_SCALE = 0.05


@dataclass(frozen=True)
class Scoring:
    """The column that holds the scores, and which of them count as failures."""

    column: str
    cut: float
    """The best score that counts as a failure."""
    higher_is_better: bool = True
    codes: Sequence[float] = ()
    """Values that are no scores, as 99 is among ratings of 1 to 5."""

    @classmethod
    def of(
        cls, cases: Sequence[Case], score: str | None, caveats: list[str], *, is_graded_otherwise: bool
    ) -> Scoring | None:
        """Return the scoring by the user's column; or by the one column of scores, if nothing else grades the cases.

        Args:
            cases: The cases.
            score: The column's name, perhaps after + or - to say that higher or lower is better.
            caveats: Takes the sentences that say how the scores were read.
            is_graded_otherwise: Whether there is a grader.
        """
        if score is None and (is_graded_otherwise or any(map(_can_be_graded, cases))):
            return None
        names = list(dict.fromkeys(name for case in cases for name in flattened(case.meta)))
        if (score := score or _only_scores(cases, names, caveats)) is None:
            return None
        sign = score[0] if score[0] in "+-" and score not in names else ""
        column = score.removeprefix(sign)
        if column not in names:
            raise MechdxError(f"`score` names {column!r}, which is not a column of the cases.{suggest(column, names)}")
        if (values := _numbers(cases, column)) is None:
            raise MechdxError(f"`score` names {column!r}, which does not hold numbers.")
        higher_is_better = sign == "+" if sign else _higher_is_better(cases, column, values)
        return cls._cut_in_the_middle(column, values[np.isfinite(values)], higher_is_better, caveats)

    @classmethod
    def _cut_in_the_middle(cls, column: str, values: Floats, higher_is_better: bool, caveats: list[str]) -> Scoring:
        low, high = _scale(values)
        if low == high:
            raise MechdxError(f"Every case has the score {low:g} in {column!r}, so none is worse than another.")
        is_whole = not (values % 1).any()
        cut = (low + high) / 2 if is_whole else round((low + high) / 2, 1 - int(np.floor(np.log10(high - low))))
        ends = f"{low:,.0f} to {high:,.0f}" if is_whole else f"{low:.4g} to {high:.4g}"
        better, worse = ("higher", "less") if higher_is_better else ("lower", "more")
        caveats.append(
            f"The outcome is `{column}`, and {better} is taken to be better. Its scores run from {ends}, and one of "
            f"{cut:,.12g} (the middle) or {worse} counts as a failure. Slices are tested on the scores themselves."
        )
        outliers = values[(values < low) | (values > high)]
        codes = np.unique(outliers).tolist() if is_whole and high - low <= 10 else []
        if len(outliers):
            shown = abridged_list([f"{value:g}" for value in np.unique(outliers)])
            effect = "was taken for no score" if codes else "counts, but does not move that middle"
            caveats.append(
                f"In {count(len(outliers), 'case')} `{column}` is far off that scale ({shown}), and {effect}."
            )
        return cls(column, cut, higher_is_better, codes)

    def values(self, cases: Sequence[Case]) -> Floats:
        """Return each case's score, or NaN."""
        values = _numbers(cases, self.column)
        return np.full(len(cases), np.nan) if values is None else np.where(np.isin(values, self.codes), np.nan, values)

    def severity(self, scores: Floats) -> Floats:
        """Return how far each score is on the failing side of the cut: the higher, the worse."""
        return self.cut - scores if self.higher_is_better else scores - self.cut

    def labelled(self, cases: Sequence[Case]) -> list[Case]:
        """Return the cases with the labels that their scores give."""
        labels = [Label.UNKNOWN if np.isnan(bad) else bad < 0 for bad in self.severity(self.values(cases)).tolist()]
        return [replace(case, label=label) for case, label in zip(cases, labels, strict=True)]

    def with_reasons(self, graded: Sequence[Graded]) -> list[Graded]:
        """Return the outcomes of `labelled` cases, with the true reason for each that is ungraded."""
        reason = f"It has no score in `{self.column}`."
        return [one._replace(problem=reason) if one.case.label == Label.UNKNOWN else one for one in graded]


def _only_scores(cases: Sequence[Case], names: Sequence[str], caveats: list[str]) -> str | None:
    """Return the one column that is named as scores are, provided that its name says which way is better."""
    named = [name for name in names if _NAMES.intersection(words_in(name)[-1:])]
    found = [name for name in named if _numbers(cases, name) is not None]
    if len(found) != 1 or all(case.observed is None and case.expected is not None for case in cases):
        return None
    *qualifiers, last = words_in(found[0])
    others = [word for word in qualifiers if not _RATERS.fullmatch(word)]
    if not others or any(map(_MERITS.fullmatch, [*others, last])):
        return found[0]
    if any(case.expected is not None for case in cases):
        caveats.append(f"The cases were graded by their gold answers, and not by a score. {_which_way(found[0])}")
        return None
    raise MechdxError(f"Only a score could grade the cases. {_which_way(found[0])}")


def _higher_is_better(cases: Sequence[Case], column: str, values: Floats) -> bool:
    """Return the direction that stored labels show, or else the usual one. Raise if the name casts doubt on that."""
    labelled = np.array([case.label in (Label.PASS, Label.FAIL) for case in cases]) & np.isfinite(values)
    passed = np.array([case.label == Label.PASS for case in cases])[labelled]
    if min(passed.sum(), (~passed).sum()) >= 10 and abs((fit := float(auroc(values[labelled], passed))) - 0.5) > 0.25:
        return fit > 0.5
    if any(map(_FAULTS.fullmatch, words_in(column))):
        raise MechdxError(_which_way(column))
    return True


def _which_way(column: str) -> str:
    return (
        f'It is not known whether a high `{column}` is good or bad. Pass `score="-{column}"` if lower is better, or '
        f'`score="+{column}"` if higher is; on the command line, --score=-{column} or --score=+{column}.'
    )


def _scale(values: Floats) -> tuple[float, float]:
    """Return the lowest and the highest score, leaving out the few that lie far beyond all the others.

    Those are further from the rest than the rest are wide, and larger in size. So a rare 1 among ratings of 8 to 10 is
    on the scale, as is anything from 0 to 5.
    """
    ordered = np.sort(values)
    few = int(_MOST_OFF_SCALE * len(ordered) + 0.5)
    low, high = ordered[few], ordered[-few - 1]
    while True:
        is_near = (ordered >= 2 * low - high) & (ordered <= 2 * high - low)
        is_small = (np.abs(ordered) <= max(abs(low), abs(high))) | ((ordered >= 0) & (ordered <= 5))
        first, last = ordered[is_near | is_small][[0, -1]]
        if (first, last) == (low, high):
            return (float(low), float(high)) if low < high else (float(ordered[0]), float(ordered[-1]))
        low, high = first, last


def _can_be_graded(case: Case) -> bool:
    has_gold = case.expected is not None and len(str(case.expected).split()) <= _LONGEST_GOLD
    return has_gold or case.label is not None


def _numbers(cases: Sequence[Case], name: str) -> Floats | None:
    values = Column(name, [flattened(case.meta).get(name) for case in cases]).numbers
    return None if values is None else np.where(np.isfinite(values), values, np.nan)
