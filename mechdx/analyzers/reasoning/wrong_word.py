"""The word of a failed reply after which rollouts stop succeeding, and the word that a right rollout has there."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Sequence
from os.path import commonprefix
from typing import NamedTuple

from mechdx.grading.graded_reply import GradedReply
from mechdx.grading.phrases import UNSPACED
from mechdx.models.scheduler import CallGenerator

PROBES = 5
"""The most prefixes that are tried within a step."""
_WORD = re.compile(rf"[<\[][/|]?\w+\|?[>\]]|\d+(?:[.,]\d+)*|[{UNSPACED}]|\w+|[^\w\s]+")
"""A marker such as <think>, a number, a word, or a run of punctuation."""

RollOut = Callable[[Sequence[str]], CallGenerator[list[list[GradedReply]]]]
"""Samples new rollouts from each of some starts of the reply."""


class Fork(NamedTuple):
    """Where a failed reply and a right one part. Each word comes with the white space before it."""

    before: str
    wrong: str
    right: str


def find_fork(
    reply: str, solutions: Sequence[str], hopeless: Collection[int], roll_out: RollOut
) -> CallGenerator[Fork | None]:
    """Return where the reply parts from the right rollout that follows it furthest, after closing in by halving.

    Args:
        reply: The failed reply.
        solutions: Right rollouts, each with its forced start. There is at least one.
        hopeless: Lengths, in characters, of the reply's prefixes from which no rollout was right.
        roll_out: Samples more.
    """
    words = list(_WORD.finditer(reply))
    dead_ends = {len(words), *(sum(word.end() <= length for word in words) for length in hopeless)}

    def shared(solution: str) -> int:
        return len(commonprefix([[word[0] for word in words], _WORD.findall(solution)]))

    best = max(solutions, key=shared)
    for _ in range(PROBES):
        # A right rollout that runs through a dead end overrules it: a few rollouts can all fail by chance.
        kept = shared(best)
        middle = (kept + min((end for end in dead_ends if end > kept), default=kept)) // 2
        if middle == kept:
            break
        (rollouts,) = yield from roll_out([reply[: words[middle - 1].end()]])
        best = max([best, *(rollout.whole for rollout in rollouts if rollout.right)], key=shared)
        dead_ends.add(middle)

    kept = shared(best)
    others = list(_WORD.finditer(best))
    if kept in (len(words), len(others)):
        return None
    start, other_start = (side[kept - 1].end() if kept else 0 for side in (words, others))
    return Fork(reply[:start], reply[start : words[kept].end()], best[other_start : others[kept].end()])
