"""How often a readout would point to the right answer on failures if it knew nothing of it.

One in K is too low a bar. On a failure the model's own answer is wrong, so a readout that merely avoids it does
better, and so does one that favours the places or the words that the model neglects. So each such trait of the
candidates is tried as the readout's whole rule: a failure's chance is how often, in the *other* cases, the readout
picks a candidate with the trait that this failure's right answer has. The trait that explains most sets the chance.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from jaxtyping import Float, Int

UNREAD = -2
"""The pick of a readout that does not apply to a case."""
TIE = -1


@dataclass(frozen=True)
class Lineup:
    """One case's candidates, as a readout chooses among them."""

    names: tuple[Hashable, ...]
    right: int
    given: int | None
    failed: bool
    lengths: tuple[int, ...] = ()
    """The tokens that each has in the prompt. Without them the candidates have no places."""

    @property
    def is_forced(self) -> bool:
        """Whether all that is not the model's answer is one candidate. Then only passes show what avoiding it gives."""
        return len(self.names) - (self.given is not None) < 2

    def traits(self, index: int) -> list[Hashable]:
        """Return what a candidate could be picked for. The first trait is the coarsest."""
        size = len(self.names)
        is_given = index == self.given
        given_name = None if self.given is None else self.names[self.given]
        traits: list[Hashable] = [None, self.names[index], given_name, (given_name, self.names[index])]
        if self.lengths:
            longer = sum(length > self.lengths[index] for length in self.lengths)
            offset = None if self.given is None else index - self.given
            traits += [index, index - size, offset, (size, self.given, index), longer]
        else:
            traits += [None] * 5
        return [
            (kind, is_given, self.is_forced, size if not kind else None, trait) for kind, trait in enumerate(traits)
        ]


def picks_of(scores: Float[np.ndarray, "readout candidate"]) -> Int[np.ndarray, " readout"]:
    """Return the candidate that each readout scores highest."""
    is_tie = (scores == scores.max(-1, keepdims=True)).sum(-1) != 1
    return np.where(is_tie, TIE, scores.argmax(-1))


def hit_rates(
    lineups: Sequence[Lineup], picks: Int[np.ndarray, "case readout"]
) -> tuple[Float[np.ndarray, " readout"], Float[np.ndarray, " readout"]]:
    """Return each readout's share of the failures in which it picks the right answer, and that share's chance level.

    The readouts have to apply to all of these cases, of which at least one fails.
    """
    picked: defaultdict[Hashable, np.ndarray] = defaultdict(lambda: np.zeros(picks.shape[1]))
    offered: defaultdict[Hashable, int] = defaultdict(int)
    for lineup, own in zip(lineups, picks, strict=True):
        if lineup.failed or lineup.is_forced:
            for index in range(len(lineup.names)):
                for trait in lineup.traits(index):
                    picked[trait] += own == index
                    offered[trait] += 1

    hits, chances = [], []
    for lineup, own in zip(lineups, picks, strict=True):
        if not lineup.failed:
            continue
        traits = [lineup.traits(index) for index in range(len(lineup.names))]
        rates = [np.full(picks.shape[1], 1 / len(lineup.names))]
        for kind, trait in enumerate(traits[lineup.right]):
            alike = [index for index, its in enumerate(traits) if its[kind] == trait]
            others = offered[trait] - len(alike)
            rates.append((picked[trait] - np.isin(own, alike)) / others if others else rates[min(kind, 1)])
        hits.append(own == lineup.right)
        chances.append(rates)
    return np.mean(hits, 0), np.mean(chances, 0).max(0)
