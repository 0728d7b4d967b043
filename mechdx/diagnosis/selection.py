"""Which leads hold: chosen on the discovery half, confirmed on the other, and merged where they say the same."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from itertools import zip_longest

import numpy as np
from scipy.stats import rankdata

from mechdx.analyzers.base import registry
from mechdx.analyzers.base.leads import Change, Flag, Lead, Share
from mechdx.diagnosis.hypotheses.sample import FEWEST_PASSES
from mechdx.diagnosis.relatedness import FEWEST_GROUPS
from mechdx.diagnosis.study import Mask, Study
from mechdx.stats import one_sided
from mechdx.stats.arms import holm
from mechdx.stats.bootstrap import Floats

FALSE_DISCOVERIES = 0.1
"""Benjamini and Hochberg's rate on the discovery half, within each family of leads."""
ALPHA = 0.05
"""Holm's level on the confirmation half, over all leads that are tested there."""
WORTH_CONFIRMING = 0.1
"""The p on the discovery half below which calls are spent on the confirmation half."""
_MOST_TESTED = 12
"""The families take turns for these places on the confirmation half."""
NEARLY_ALL = 0.8
"""A slice of a larger share of the cases tells more of the others than of its own."""
ROLES = {"audit": 0, "cause": 0, "symptom": 1, "weakness": 2}
"""The order in which findings are listed, by their role."""


@dataclass(eq=False)
class TestedLead:
    """A lead, with its values laid over all the study's cases."""

    study: Study
    analyzer: str
    lead: Lead
    family: str
    scale: float = 1.0
    """How many cases each of those that were examined stands for."""
    named: bool = True
    """Whether it names a cause, and does not merely say where the failures are."""
    within: Sequence[Mask] = ()
    """For two conditions together, the cases that meet each. It has to hold within both."""
    p: float = 1.0
    """The corrected p on the confirmation half."""
    merged: list[TestedLead] = field(default_factory=list)

    def values(self, name: str) -> Floats:
        """Return one of the lead's arrays by row of the study, with NaN for the cases that it did not see."""
        spread = np.full(len(self.study.cases), np.nan)
        spread[self._rows] = np.asarray(getattr(self.lead, name), float)
        return spread

    @cached_property
    def _rows(self) -> list[int]:
        return [self.study.row_of[name] for name in self.lead.ids]

    @cached_property
    def known(self) -> Mask:
        """The graded cases for which the lead has all its values."""
        parts = ["before", "after"] if isinstance(self.lead, Change) else ["marked"]
        if isinstance(self.lead, Change) and self.lead.controlled:
            parts.append("own")
        return np.asarray(np.isfinite([self.study.failed, *map(self.values, parts)]).all(0))

    def half(self, confirming: bool) -> Mask:
        """Return the known cases of one half."""
        return self.known & (self.study.confirming if confirming else ~self.study.confirming)

    def test(self, rows: Mask) -> float:
        """Return the lead's one-sided p on these cases, uncorrected."""
        groups = self.study.groups[rows]
        if isinstance(self.lead, Change):
            rivals = [self.values("before")]
            if self.lead.controlled:
                rivals.append(self.own)
            return max(one_sided.gains(rival[rows], self.values("after")[rows], groups) for rival in rivals)
        if isinstance(self.lead, Share):
            return one_sided.exceeds(self.marked[rows], self.chance[rows], groups)
        return max(self.p_of_difference(rows & part) for part in (rows, *self.within))

    def p_of_difference(self, rows: Mask) -> float:
        """Return the p that the marked cases among these do no worse than the others."""
        study, marked = self.study, self.marked[rows]
        if study.severity is None:
            outcome = study.failed[rows]
            p = one_sided.fisher_p(outcome == 1, marked, study.groups[rows])
        else:
            outcome = rankdata(study.severity[rows])
            p = one_sided.rank_p(outcome, marked, study.groups[rows])
        if np.array_equal(study.clusters, study.groups):
            return p
        return max(p, one_sided.clustered_p(outcome, marked, study.clusters[rows]))

    @cached_property
    def chance(self) -> Floats:
        """For a share, each case's chance of a mark."""
        return self.values("floor")

    @cached_property
    def discovery_p(self) -> float:
        """The uncorrected p on the discovery half."""
        return self.test(self.half(False))

    @property
    def confirmed(self) -> bool:
        return self.p <= ALPHA

    @cached_property
    def own(self) -> Floats:
        """For a change, whether each case is right with the model as it is."""
        return self.values("before" if getattr(self.lead, "own", None) is None else "own")

    @cached_property
    def marked(self) -> Mask:
        """The cases that the lead is about."""
        if isinstance(self.lead, Change):
            before = self.values("before") if self.lead.role == "weakness" else self.own
            return self.known & (self.values("after") > before)
        return self.known & (self.values("marked") > 0.5)

    @cached_property
    def failing(self) -> Mask:
        """The failures among the marked cases."""
        return np.asarray(self.marked & (self.study.failed == 1))

    def excess(self, rows: Mask) -> float:
        """Return how many of the failures among `rows` the lead accounts for.

        For a change, these are the cases that it fixes less those that it breaks. For a way of being wrong, they are
        the marked failures beyond chance, or beyond the share of the passes. For a slice, they would go if its cases
        failed no more often than the others.
        """
        failed, marked = self.study.failed, rows & self.marked
        if self.lead.role == "weakness":
            return 0.0
        if isinstance(self.lead, Change):
            excess = np.nansum((self.values("after") - self.own)[rows])
        elif isinstance(self.lead, Share):
            excess = failed[marked].sum() - (self.chance[rows].sum() if self.lead.clause else 0)
        elif self.lead.clause:
            passes = rows & (failed == 0)
            excess = failed[marked].sum() - failed[rows].sum() * (self.marked[passes].mean() if passes.any() else 0)
        else:
            others = rows & ~self.marked
            excess = (failed[marked] - (failed[others].mean() if others.any() else 0)).sum()
        return float(np.clip(excess * self.scale, 0, np.nansum(failed)))

    def worth(self, rows: Mask) -> float:
        """Return what leads are ranked by: the failures accounted for, by how much the lead says of them."""
        worth = self.excess(rows) * self.lead.weight * (1.25 if self.lead.intervention else 1)
        if isinstance(self.lead, Flag) and not self.lead.clause and rows.any():
            worth *= min(float((~self.marked[rows]).mean()) / (1 - NEARLY_ALL), 1)
        return worth

    @property
    def priority(self) -> int:
        """Which of several leads that say the same is reported: an intervention, else one that names a cause."""
        return 2 if self.lead.intervention else int(self.named)


class LeadSet:
    """All the leads of a diagnosis."""

    def __init__(self, study: Study) -> None:
        self.study = study
        self.leads: list[TestedLead] = []
        self.unlisted: Counter[str] = Counter()
        """By family, leads that were tried on the discovery half and dropped."""

    def add(
        self,
        analyzer: str,
        lead: Lead,
        family: str = "",
        *,
        scale: float = 1.0,
        named: bool = True,
        within: Sequence[Mask] = (),
    ) -> None:
        """Add a lead. By default its family is its role, among the analyzers' leads."""
        failed = self.study.failed
        if isinstance(lead, Flag) and lead.floor is not None and (failed == 0).sum() < 2 * FEWEST_PASSES:
            is_failure = failed[[self.study.row_of[name] for name in lead.ids]] == 1
            shared = {entry.name: getattr(lead, entry.name) for entry in fields(Lead)}
            marked = np.where(is_failure, lead.marked, np.nan)
            lead = Share(**shared, marked=marked, floor=lead.floor, among="failures", what=lead.clause)
        self.leads.append(TestedLead(self.study, analyzer, lead, family or lead.role, scale, named, within))

    @property
    def tried(self) -> int:
        return len(self.leads) + self.unlisted.total()

    def chosen(self) -> list[TestedLead]:
        """Return the leads for the confirmation half: of each family in turn, the best that survives its correction."""
        if len(set(self.study.groups[np.isfinite(self.study.failed)])) < FEWEST_GROUPS:
            return []
        families: defaultdict[str, list[TestedLead]] = defaultdict(list)
        for tested in sorted(self.leads, key=lambda tested: tested.discovery_p):
            families[tested.family].append(tested)
        queues = []
        for family, ranked in families.items():
            passed = ranked[: _discoveries([tested.discovery_p for tested in ranked], self.unlisted[family])]
            if family in ROLES:  # for each cause, each analyzer's best
                queues.append(list({(t.analyzer, t.lead.cause): t for t in reversed(passed)}.values())[::-1])
                queues[-1].sort(key=lambda tested: tested.discovery_p)
            else:
                queues.append([alike[0] for alike in _alike(passed, ~self.study.confirming)])
        return [tested for turn in zip_longest(*queues) for tested in turn if tested is not None][:_MOST_TESTED]

    def confirm(self) -> list[TestedLead]:
        """Test the chosen leads on the confirmation half, and return them merged."""
        chosen = self.chosen()
        for tested, p in zip(chosen, holm([tested.test(tested.half(True)) for tested in chosen]), strict=True):
            tested.p = p
        sets = _alike(chosen, np.ones(len(self.study.cases), bool))
        for main, *others in sets:
            main.merged = others
        return [alike[0] for alike in sets]


def _discoveries(p_values: Sequence[float], unlisted: int) -> int:
    """Return how many of the ascending `p_values` pass Benjamini and Hochberg's procedure, with none above `ALPHA`.

    `unlisted` more tests were made, and failed.
    """
    step = FALSE_DISCOVERIES / (len(p_values) + unlisted)
    return max((rank for rank, p in enumerate(p_values, 1) if p <= min(rank * step, ALPHA)), default=0)


def _alike(leads: Sequence[TestedLead], rows: Mask) -> list[list[TestedLead]]:
    """Return the sets of leads that say the same of these cases, each with its best lead first."""
    followed = {tested.lead.details.get("follows") for tested in leads}

    def rank(tested: TestedLead) -> tuple[float, ...]:
        known = tested.known & rows
        # Of slices that overlap, the one that fits best is the likeliest to be the real one.
        p = tested.p_of_difference(known) if tested.within else tested.test(known)
        fit = -np.log(max(p, 1e-300)) * tested.lead.weight**0.5
        return (
            not tested.confirmed,
            ROLES[tested.lead.role],
            -tested.priority,
            tested.lead.cause not in followed,
            -(tested.worth(known) if tested.lead.clause else fit),
            _breadth(tested),
        )

    sets: list[list[TestedLead]] = []
    for tested in sorted(leads, key=rank):
        for alike in sets:
            if any(_says_the_same(member, tested, rows) for member in (alike[:1] if tested.lead.clause else alike)):
                alike.append(tested)
                break
        else:
            sets.append([tested])
    return sets


def _breadth(tested: TestedLead) -> int:
    """Return how many causes the lead's analyzer looks for. One that looks for fewer gives a more exact name."""
    return sum(len(kind.causes()) for kind in registry.analyzers if kind.key == tested.analyzer)


def _says_the_same(main: TestedLead, other: TestedLead, among: Mask) -> bool:
    """Return whether two leads name one cause, or mark much the same cases with `other` adding nothing."""
    if main.lead.cause == other.lead.cause or other.lead.cause == main.lead.details.get("follows"):
        return True
    if main.lead.internal or other.lead.internal:
        return False
    if other.lead.clause:
        return bool(main.lead.clause) and _describes_the_same(main, other, among)
    rows = main.known & other.known & among
    main_marks = main.marked[rows]
    other_marks = other.marked[rows]
    if "weakness" in (main.lead.role, other.lead.role) or not (rows.any() and main_marks.std() and other_marks.std()):
        return False
    if isinstance(main.lead, Change) and other.named and other.lead.role == "cause":
        return False  # that one change fixes them does not make two causes one
    if main.lead.clause and other.lead.weight >= 0.7:
        return False  # how they are wrong does not say where
    adds = one_sided.mantel_haenszel_p(main.study.failed[rows] == 1, other_marks, main_marks) < 0.01
    is_minor = main.excess(main.known & among) >= other.excess(other.known & among) / 2
    return bool(np.corrcoef(main_marks, other_marks)[0, 1] > 0.3 and not adds and is_minor)


def _describes_the_same(main: TestedLead, other: TestedLead, among: Mask) -> bool:
    """Return whether one way of being wrong is another in other words, or a side effect of it."""
    first, second = main.failing & among, other.failing & among
    shared = (first & second).sum()
    if shared >= 0.85 * max(first.sum(), second.sum()):
        return True
    is_side_effect = other.lead.weight <= min(main.lead.weight, 0.9)
    is_most_of_it = other.lead.weight <= main.lead.weight + 0.15 and second.sum() >= first.sum() / 2
    beyond = other.known & among & ~first
    return bool(
        (shared >= 0.75 * second.sum() and (is_side_effect or is_most_of_it))
        or (is_side_effect and shared >= second.sum() / 3 and other.test(beyond) > 0.01)
    )
