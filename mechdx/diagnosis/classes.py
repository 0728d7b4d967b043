"""The classes of a task with a closed set of answers. The grader sees one case at a time, and cannot know them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

from mechdx.core.case import MEDIA, Case, aliases
from mechdx.core.errors import CaseError
from mechdx.core.groups import medium_name
from mechdx.grading import gold_answers, phrases

_RECURRING = 0.9
"""The share of the questions whose answer another question has too, from which the answers are a closed set."""
_LONGEST = 200
"""The most characters in the name of a class."""


class Classes:
    """The right answers of some cases, if they are a closed set."""

    def __init__(self, cases: Sequence[Case]) -> None:
        self._cases = cases

    @cached_property
    def _names(self) -> set[tuple[str, ...]]:
        questions = {
            (case.asked, repr([medium_name(getattr(case, medium)) for medium in MEDIA]), case.expected)
            for case in self._cases
            if isinstance(case.expected, str) and len(case.expected) <= _LONGEST and case.options is None
        }
        sizes = Counter(gold for *_, gold in questions)
        is_closed = sum(size for size in sizes.values() if size > 1) >= _RECURRING * len(questions)
        return set(map(phrases.key, sizes)) - {()} if is_closed else set()

    def names_another(self, case: Case, reply: str) -> bool:
        """Return whether a whole reply is another class than the case's own, as "Billing dispute" is for "Billing"."""
        if len(reply) > _LONGEST or case.options is not None:
            return False
        said = phrases.key(reply)
        if said in map(phrases.key, aliases(case.expected)) or said not in self._names:
            return False
        with suppress(CaseError):  # values are compared as values: 0.5 is 1/2, whichever other cases have
            golds = gold_answers.read_gold(case.expected, None)
            return isinstance(golds, list) and bool(golds) and all(gold.kind == "text" for gold in golds)
        return False
