"""Some graded cases, cut off from the rest: what a proposer is handed, and what a rule is applied to."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from mechdx.diagnosis.columns import Column, columns_of
from mechdx.diagnosis.examples import Example
from mechdx.stats.bootstrap import Floats
from mechdx.stats.one_sided import Flags, Groups

Kept = TypeVar("Kept")
FEWEST_PASSES = 5
"""With fewer passing cases in a half, failures are compared with chance alone."""


@dataclass(eq=False)
class Sample:
    """One half of a diagnosis, or new cases. It holds no reference to any other case."""

    examples: list[Example]
    failed: Flags
    groups: Groups
    severity: Floats | None = None
    """Where the outcome is a graded score, how bad each case's is: the higher, the worse."""
    _kept: dict[Hashable, Any] = field(default_factory=dict, repr=False)

    def __len__(self) -> int:
        return len(self.examples)

    @property
    def has_passes(self) -> bool:
        return int((~self.failed).sum()) >= FEWEST_PASSES

    @cached_property
    def columns(self) -> dict[str, Column]:
        """The metadata and the user's features, in the order of their names."""
        return dict(sorted(columns_of([example.fields for example in self.examples]).items()))

    def column(self, name: str) -> Column:
        """Return a column, which may be empty or rare here."""
        return self.columns.get(name) or Column(name, [example.fields.get(name) for example in self.examples])

    @cached_property
    def wrong(self) -> list[int]:
        """The rows of the failures that give another answer than the gold."""
        return [
            row
            for row in np.flatnonzero(self.failed).tolist()
            if (example := self.examples[row]).answer and example.answer != example.gold
        ]

    def kept(self, work: Callable[..., Kept], *arguments: Hashable) -> Kept:
        """Return `work(self, *arguments)`, which is computed once."""
        key = (work, *arguments)
        if key not in self._kept:
            self._kept[key] = work(self, *arguments)
        result: Kept = self._kept[key]
        return result
