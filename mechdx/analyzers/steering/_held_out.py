"""Pairs divided into those that fit and those that are held out, with related pairs on one side."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from mechdx.core.case import MEDIA
from mechdx.core.groups import connected_groups, medium_name, related
from mechdx.engine.interchange import Interchange

_ENOUGH_GROUPS = 12


def related_pairs(pairs: Sequence[Interchange], column: str | None) -> list[int]:
    """Return a group number for each pair, counted in the order given.

    Pairs are one group if they share a prompt or a medium on either side, or a value in `column`. So are those with the
    same tokens in another order, and then those with the same two answers, unless that leaves too few groups: in some
    tasks all pairs are alike in that way.
    """
    keys = [[f"case {number}"] for number in related([one.case for one in pairs], column)]
    for own, one in zip(keys, pairs, strict=True):
        media = (getattr(one.case, side + name) for name in MEDIA for side in ("", "corrupted_"))
        own += [f"medium {medium_name(medium)}" for medium in media if medium is not None]
        own += [f"tokens {encoded.all_ids}" for encoded in one.pair.inputs if not encoded.items]
    reordered = [
        [f"bag {list(map(sorted, encoded.all_ids))}" for encoded in one.pair.inputs if not encoded.items]
        for one in pairs
    ]
    answers = [[f"answers {sorted(map(str, (one.case.expected, one.case.foil)))}"] for one in pairs]
    for likeness in (reordered, answers):
        merged = [own + more for own, more in zip(keys, likeness, strict=True)]
        if _can_be_halved(connected_groups(merged)):
            keys = merged
    numbers: dict[str, int] = {}
    return [numbers.setdefault(leader, len(numbers)) for leader in connected_groups(keys)]


def held_out(groups: Sequence[int]) -> list[bool]:
    """Return whether each pair is held out. Each group, the largest first, goes to the side that has fewer pairs."""
    sizes = {False: 0, True: 0}
    sides = {}
    for group, size in Counter(groups).most_common():
        sides[group] = sizes[True] < sizes[False]
        sizes[sides[group]] += size
    return [sides[group] for group in groups]


def _can_be_halved(groups: Sequence[str]) -> bool:
    return len(set(groups)) >= _ENOUGH_GROUPS and max(Counter(groups).values()) <= len(groups) / 2
