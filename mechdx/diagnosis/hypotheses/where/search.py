"""The proposers of where a model fails: the best slice of each feature, of the wording, and of two conditions."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
from scipy.stats import rankdata

from mechdx.diagnosis.hypotheses.rules import Hypothesis, Proposals
from mechdx.diagnosis.hypotheses.sample import Sample
from mechdx.diagnosis.hypotheses.where import slices
from mechdx.diagnosis.hypotheses.where.conditions import Both, Levels, Range
from mechdx.stats import one_sided
from mechdx.stats.bootstrap import Floats
from mechdx.stats.one_sided import Flags

_CUTS = 19
_TRIALS_A_NUMBER = 4
"""A number's thresholds overlap so much that they count as this many trials."""
_SIMPLER = 1.15
"""How many times a simpler slice's score a range with two bounds, or a set of levels, has to have."""
_MOST_JOINED = 6
"""The most levels or phrases in one slice."""
_MOST_PAIRED = 300


def outcomes(sample: Sample) -> Floats:
    """Return what slices are scored on: failure, or the rank of a graded score."""
    return sample.failed.astype(float) if sample.severity is None else rankdata(sample.severity) / len(sample)


def score(marks: Floats, outcome: Floats) -> float:
    """Return the z of the correlation between the marks and the outcome."""
    known = np.isfinite(marks)
    marks, outcome = marks[known], outcome[known]
    if min(marks.sum(), (1 - marks).sum()) < slices.FEWEST or not outcome.var():
        return 0.0
    return float((marks - marks.mean()) @ outcome / np.sqrt(len(marks) * marks.var() * outcome.var()))


def by_columns(sample: Sample, left_out: Collection[str]) -> Proposals:
    """Propose the best slice of each column."""
    proposals = _best_of_each(sample, slices.by_columns(sample, left_out, _CUTS))
    proposals.hypotheses = [_with_more_levels(sample, best) for best in proposals.hypotheses]
    return proposals


def by_prompt(sample: Sample) -> Proposals:
    """Propose the best slice of each computed feature of the prompt."""
    return _best_of_each(sample, slices.by_prompt(sample, _CUTS))


def by_answer(sample: Sample) -> Proposals:
    """Propose slices by the gold answer, and leanings to one of two answers."""
    return _best_of_each(sample, [*slices.by_right_answer(sample), *slices.by_right_option(sample)])


def _best_of_each(sample: Sample, offered: Iterable[Hypothesis]) -> Proposals:
    """Return the slice with the highest score for each cause."""
    outcome = outcomes(sample)
    by_cause: defaultdict[str, list[Hypothesis]] = defaultdict(list)
    for hypothesis in offered:
        by_cause[hypothesis.cause].append(hypothesis)

    def merit(hypothesis: Hypothesis) -> float:
        rule = hypothesis.rule
        z = score(rule.marks(sample), outcome)
        return z / _SIMPLER if isinstance(rule, Range) and None not in (rule.at_least, rule.under) else z

    proposals = Proposals()
    for rivals in by_cause.values():
        ranges = sum(isinstance(rival.rule, Range) for rival in rivals)
        proposals.tried += len(rivals) - ranges + min(ranges, _TRIALS_A_NUMBER)
        proposals.hypotheses.append(max(rivals, key=merit))
    return proposals


def _with_more_levels(sample: Sample, best: Hypothesis) -> Hypothesis:
    """Return a slice of one level, widened by the other levels of its column that also fail more."""
    rule = best.rule
    if not isinstance(rule, Levels) or rule.negated:
        return best
    column = sample.columns[rule.column]
    rows = {level: rows for level, rows in column.rows_of.items() if len(rows) >= slices.FEWEST}
    levels = joined(sample, rows, column.present, rule.levels[0])
    return slices.levels_slice(column, levels)


def joined(sample: Sample, rows: Mapping[str, Sequence[int]], among: Flags, first: str | None = None) -> list[str]:
    """Return the part that goes most with failure, and each further one that stands out among the cases that are left.

    Args:
        sample: The cases.
        rows: The rows of each part, by its name.
        among: The cases that the parts are compared within.
        first: The part to start with, if that is known.
    """
    outcome = outcomes(sample)
    chosen: list[str] = []
    left = among.copy()
    while len(chosen) < _MOST_JOINED and (not chosen or left.sum() > 2 * slices.FEWEST):
        name = first if first is not None and not chosen else _best_part(outcome, rows, left)
        marked = np.isin(np.arange(len(sample)), rows[name])
        stands_out = one_sided.rank_p(outcome[left], marked[left], sample.groups[left]) * len(rows) <= 0.1
        if stands_out or not chosen:
            chosen.append(name)
        if not stands_out:
            break
        left &= ~marked
    return chosen


def _best_part(outcome: Floats, rows: Mapping[str, Sequence[int]], among: Flags) -> str:
    """Return the part that correlates most with the outcome `among` some cases."""
    excess = np.where(among, outcome - outcome[among].mean(), 0)
    sizes = np.array([among[holders].sum() for holders in rows.values()])
    sums = np.array([excess[holders].sum() for holders in rows.values()])
    scores = np.where(sizes >= slices.FEWEST, sums / np.sqrt(np.maximum(sizes * (among.sum() - sizes), 1)), -np.inf)
    return list(rows)[int(np.argmax(scores))]


def by_wording(sample: Sample) -> Proposals:
    """Propose the phrase that goes most with failure, with those that add to it."""
    rows = sample.kept(slices.phrase_rows)
    if not rows:
        return Proposals()
    return Proposals([slices.wording_slice(joined(sample, rows, np.ones(len(sample), bool))[:4])], len(rows))


def by_two_conditions(sample: Sample, left_out: Collection[str], singles: Sequence[Hypothesis]) -> Proposals:
    """Propose the two conditions that together go with failure far more than either does without the other.

    The candidates are the best single slices, and the levels of small columns: these can matter together and not alone.
    """
    levels = [part for part in slices.by_columns(sample, left_out, 1) if part.column or isinstance(part.rule, Range)]
    answers = [*slices.by_right_answer(sample)]
    parts = list({part.rule: part for part in (*singles, *answers, *levels)}.values())[:_MOST_PAIRED]
    if len(parts) < 2:
        return Proposals()
    outcome = outcomes(sample)
    marks = np.array([part.rule.marks(sample) for part in parts])
    sides = {1: (marks == 1).astype(float), 0: (marks == 0).astype(float)}
    sizes = {(a, b): sides[a] @ sides[b].T for a in sides for b in sides}
    rates = {(a, b): (sides[a] * outcome) @ sides[b].T / np.maximum(size, 1) for (a, b), size in sizes.items()}

    def z_against(cell: tuple[int, int]) -> Floats:
        spread = np.sqrt(outcome.var() * (1 / np.maximum(sizes[1, 1], 1) + 1 / np.maximum(sizes[cell], 1)))
        return np.asarray((rates[1, 1] - rates[cell]) / np.maximum(spread, 1e-12))

    causes = np.array([part.cause for part in parts])
    eligible = np.triu(causes[:, None] != causes) & (np.min(list(sizes.values()), 0) >= slices.FEWEST)
    # Two causes that merely add up are two findings.
    alone = np.maximum(rates[1, 0], rates[0, 1])
    interacts = rates[1, 1] - alone > 3 * (alone - rates[0, 0])
    scores = np.where(eligible & interacts, np.minimum(z_against((1, 0)), z_against((0, 1))), 0)
    if scores.max() <= 0:
        return Proposals(tried=int(eligible.sum()))
    best = np.unravel_index(np.argmax(scores), scores.shape)
    first, second = (parts[index] for index in best)
    or_neither = bool(rates[0, 0][best] - alone[best] > (rates[1, 1][best] - alone[best]) / 2)
    pair = replace(
        first,
        rule=Both.model_validate({"first": first.rule, "second": second.rule, "or_neither": or_neither}),
        cause="the slice by two conditions",
        where=f"{first.where} and {second.where}{', or with neither of these' if or_neither else ''}",
        headline="",
        weight=(first.weight + second.weight) / 2,
        column=None,
        remedy=None,
        details={},
    )
    return Proposals([pair], int(eligible.sum()))
