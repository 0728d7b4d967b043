"""Summaries of a stream of values, in memory that does not depend on its length, or in outcome on its order."""

from __future__ import annotations

from bisect import insort
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

Item = TypeVar("Item")


class Lowest(Generic[Item]):
    """The `size` items with the lowest keys. With hashes as keys, a uniform sample. An equal key is a repeat."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._keys: list[Any] = []
        self._items: dict[Any, Item] = {}

    def takes(self, key: Any) -> bool:
        """Return whether an item with this key would be kept."""
        return key not in self._items and (len(self._keys) < self._size or key < self._keys[-1])

    def add(self, key: Any, item: Item) -> None:
        if self.takes(key):
            insort(self._keys, key)
            self._items[key] = item
            if len(self._keys) > self._size:
                del self._items[self._keys.pop()]

    def items(self) -> list[Item]:
        """Return the items, from the lowest key up."""
        return [self._items[key] for key in self._keys]


@dataclass(frozen=True)
class Moments:
    """The sums from which several quantities' means, spreads and shares above zero follow."""

    count: int = 0
    total: Any = 0.0
    squares: Any = 0.0
    positive: Any = 0.0

    @classmethod
    def of(cls, values: np.ndarray) -> Moments:
        """Return the moments of each column."""
        values = values.astype(float)
        return cls(len(values), values.sum(0), np.square(values).sum(0), (values > 0).sum(0))

    def __add__(self, other: Moments) -> Moments:
        sums = (self.total + other.total, self.squares + other.squares, self.positive + other.positive)
        return Moments(self.count + other.count, *sums)

    def __getitem__(self, columns: Any) -> Moments:
        return Moments(self.count, self.total[columns], self.squares[columns], self.positive[columns])

    @property
    def mean(self) -> Any:
        return self.total / self.count

    @property
    def variance(self) -> Any:
        return np.maximum(self.squares / self.count - self.mean**2, 0)

    def standardized_difference(self, other: Moments) -> Any:
        """Return the difference of means over the root mean variance (d′); 0 where the means are equal."""
        spread = np.sqrt((self.variance + other.variance) / 2)
        return (self.mean - other.mean) / np.maximum(spread, 1e-6 * (abs(self.mean) + abs(other.mean)) + 1e-30)


class Histograms:
    """Exact counts of several quantities, by group, in bins on both sides of zero.

    A quantity's bins have a power of two as their width, which doubles whenever a value would fall outside.
    """

    N_BINS = 128

    def __init__(self, n_quantities: int) -> None:
        self.widths = np.full(n_quantities, 2.0**-40)
        self.counts: dict[str, np.ndarray] = {}
        """For each group, (quantity, bin). Bin `N_BINS // 2` begins at zero."""

    def add(self, group: str, values: np.ndarray) -> None:
        """Count finite values, given as (observation, quantity)."""
        half = self.N_BINS // 2
        reach = np.abs(values).max(0)
        while (outgrown := reach >= half * self.widths).any():
            self.widths[outgrown] *= 2
            for counts in self.counts.values():
                merged = counts[outgrown, ::2] + counts[outgrown, 1::2]
                counts[outgrown] = np.pad(merged, ((0, 0), (half // 2, half // 2)))
        counts = self.counts.setdefault(group, np.zeros((len(self.widths), self.N_BINS), int))
        bins = np.floor(values / self.widths).astype(int) + half
        np.add.at(counts, (np.arange(len(self.widths)), bins), 1)

    def starts(self) -> np.ndarray:
        """Return where each bin begins, as (quantity, bin)."""
        return np.outer(self.widths, np.arange(self.N_BINS) - self.N_BINS // 2)
