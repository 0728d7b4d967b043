"""The cases of a diagnosis, graded and halved: what every later step works from."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from mechdx.analyzers.base.leads import Lead
from mechdx.core.case import Case
from mechdx.diagnosis.evaluator import Evaluator
from mechdx.diagnosis.examples import Example
from mechdx.diagnosis.hypotheses.sample import Sample
from mechdx.diagnosis.remedies.treatment import Treatment
from mechdx.models.base import Model
from mechdx.results.result import Result
from mechdx.stats.bootstrap import Floats

Rows = NDArray[np.intp]
"""Positions in `Study.cases`."""
Mask = NDArray[np.bool_]
"""A flag for each of `Study.cases`."""


@dataclass(kw_only=True, eq=False)
class Study:
    """The graded cases of a diagnosis, in two halves. Each array has an entry for each of `cases`."""

    evaluator: Evaluator
    cases: list[Case]
    """Each has an id of its own, and its `label`; and `observed`, unless it was graded by its margin."""
    failed: Floats
    """1 or 0; NaN for a case that is ungraded or set apart."""
    margins: Floats
    """NaN for a case that was not graded by its margin."""
    groups: NDArray[np.intp]
    """The runs and wordings of one question share a number."""
    clusters: NDArray[np.intp]
    """The `groups`, joined where they ask about one passage."""
    confirming: Mask
    """Whether a case is in the confirmation half. Nothing may be chosen by looking at those."""
    set_apart: dict[str, str] = field(default_factory=dict)
    """The reason, by id."""
    examples: list[Example] = field(default_factory=list)
    """The cases as hypotheses read them."""
    scores: Floats | None = None
    """Where the outcome is a graded score, each case's."""
    severity: Floats | None = None
    """The `scores`, turned so that higher is worse."""
    seed: int = 0
    progress: bool = True

    @property
    def model(self) -> Model | None:
        """The model as it was loaded. Replies are asked of `evaluator.asked`, which shares and counts them."""
        return self.evaluator.model

    @cached_property
    def row_of(self) -> dict[str, int]:
        """Each case's row, by its id, in the order of the cases."""
        return {str(case.id): row for row, case in enumerate(self.cases)}

    def rows(
        self, *, confirming: bool, most: int | None = None, among: Mask | None = None, with_set_apart: bool = False
    ) -> Rows:
        """Return graded cases of one half, in a seeded order that ignores their outcomes.

        Args:
            confirming: Whether to take the confirmation half, or else the discovery half.
            most: Return at most this many.
            among: Take only these cases.
            with_set_apart: Also take cases that have no grade, such as those that were set apart.
        """
        mask = self.confirming == confirming
        if not with_set_apart:
            mask &= np.isfinite(self.failed)
        if among is not None:
            mask &= among
        rows: Rows = self._order[mask[self._order]][:most]
        return rows

    def sample(self, rows: Rows) -> Sample:
        """Return some graded cases, cut off from all the others."""
        severity = None if self.severity is None else self.severity[rows]
        return Sample([self.examples[row] for row in rows], self.failed[rows] == 1, self.groups[rows], severity)

    @cached_property
    def _order(self) -> Rows:
        return np.argsort([case.seed(self.seed, "order") for case in self.cases], kind="stable")

    def pick(self, rows: Iterable[int | np.integer]) -> list[Case]:
        return [self.cases[row] for row in rows]

    def right(self, rows: Iterable[int | np.integer], treatment: Treatment | None = None) -> Floats:
        """Answer and grade these cases afresh, under a treatment if one is given.

        Returns 1 for a right answer, 0 for a wrong one and NaN for an error. No call is paid for twice.
        """
        return self.evaluator.right(self.pick(rows), treatment)


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """A remedy that the discovery half speaks for."""

    name: str
    treatment: Treatment
    controls: Sequence[Treatment] = ()
    """Treatments that are like it in all but what should matter. Their outcomes are averaged."""
    control: str = "the same model asked again"
    among: Mask | None = None
    """A mask of the cases that it applies to; by default all."""
    most: int | None = None
    """Test it on at most this many."""
    calls: int = 1
    """The calls that it takes for each case."""
    is_fitted: bool = False
    """Whether it was trained on the discovery half. It could then gain by learning only what answers look like."""


@dataclass(kw_only=True)
class StepOutput:
    """What a step adds to a diagnosis."""

    leads: list[tuple[str, Lead]] = field(default_factory=list)
    """Each with its analyzer's key."""
    candidates: list[Candidate] = field(default_factory=list)
    results: dict[str, Result] = field(default_factory=dict)
    not_run: dict[str, str] = field(default_factory=dict)
    caveats: list[str] = field(default_factory=list)
    outcome: str = ""
    """A sentence for the plan's table."""
