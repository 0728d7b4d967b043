"""A relation between a wrong answer and its case, and the ways of drawing other wrong answers to compare it with."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from mechdx.diagnosis.hypotheses.how.like_cases import LikeCases, labels_of, like_cases
from mechdx.diagnosis.hypotheses.sample import Sample
from mechdx.grading.gold_answers import Gold

Trait = tuple[str, ...]
"""One thing that can be true of an answer: a name, and any arguments."""
Draw = Callable[[Sample, int], Sequence[str]]
"""The wrong answers that the case in a row might as well have got, each as likely as the next."""
DEALT = 16
"""How many other cases' answers are dealt to each."""
DESCRIPTIVE = 0.6
"""The weight of a trait that says what the error looks like, and not where it comes from."""
_FEWEST = 4
_RAREST = 0.05


class Meaning(NamedTuple):
    """A trait in words."""

    clause: str
    """Completes "In 37 of 124 failures ..."."""
    weight: float = 1.0
    cause: str = ""
    """Only where another source can name the same cause."""


class Relation(NamedTuple):
    """A family of traits. One has to be commoner in the wrong answers than under every one of the `draws`."""

    kinds: tuple[str, ...]
    """The types of gold answer that it is about."""
    traits: Callable[[Sample, int, str], Iterable[Trait]]
    """The traits of an answer to the case in a row."""
    draws: tuple[Draw, ...]
    meaning: Callable[[Sample, Trait], Meaning]
    as_written: bool = False
    """Whether it reads `written_answer`. Passes can differ from their golds in that, so a trait must beat them."""


def fewest_holders(sample: Sample) -> float:
    """Return how many failures have to share a trait for it to be tried."""
    return max(_FEWEST, _RAREST * int(sample.failed.sum()))


def miswritten(sample: Sample) -> list[int]:
    """Return the rows of the failures whose answer is written otherwise than the gold, even if it means the same.

    One label for another is left out. It is a choice, and no edit of the right one.
    """
    rows = []
    for row, example in enumerate(sample.examples):
        if sample.failed[row] and example.written_answer not in ("", example.written_gold):
            labels = sample.kept(labels_of, sample.kept(like_cases)[row]) if example.kind == "text" else set()
            rows += [] if example.answer in labels - {example.gold} else [row]
    return rows


def donors(sample: Sample, row: int) -> list[int]:
    """Return a failure's row, and those of the next few wrong answers to like cases."""
    rows = sample.kept(_wrong_among, sample.kept(like_cases)[row])
    first = bisect_left(rows, row)
    return [rows[(first + step) % len(rows)] for step in range(min(DEALT, len(rows)))]


def _wrong_among(sample: Sample, like: LikeCases) -> list[int]:
    return sorted(set(like.rows).intersection(sample.wrong))


def dealt(sample: Sample, row: int) -> list[str]:
    """Return the wrong answers of other cases, and the case's own."""
    answers = (sample.examples[donor].answer for donor in donors(sample, row))
    return [answer for answer in answers if answer != sample.examples[row].gold]


def dealt_as_written(sample: Sample, row: int) -> list[str]:
    """Return what `dealt` does, as the replies write it."""
    others = (sample.examples[donor] for donor in donors(sample, row))
    return [other.written_answer for other in others if other.answer != sample.examples[row].gold]


def wrong_options(sample: Sample, row: int) -> list[str]:
    """Return the labels of the wrong options."""
    example = sample.examples[row]
    right = {example.gold, *(alias.text for alias in example.accepted if isinstance(alias, Gold))}
    return [label for label in example.options if label not in right]
