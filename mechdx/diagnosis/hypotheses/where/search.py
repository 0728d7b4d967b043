"""The proposers of where a model fails: the best slice of each feature, of the wording, and of two conditions."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.stats import rankdata

from mechdx.diagnosis import passages
from mechdx.diagnosis.hypotheses.rules import Hypothesis, Proposals
from mechdx.diagnosis.hypotheses.sample import Sample
from mechdx.diagnosis.hypotheses.where import slices
from mechdx.diagnosis.hypotheses.where.conditions import Both, Levels, Range, RightAnswer, measured
from mechdx.stats import one_sided
from mechdx.stats.bootstrap import Floats
from mechdx.stats.one_sided import Flags

_CUTS = 19
_TRIALS_A_NUMBER = 4
"""A number's thresholds overlap so much that they count as this many trials."""
_SIMPLER = 1.15
"""How many times a simpler slice's score a range with two bounds, or a longer phrase, has to have."""
_MOST_JOINED = 6
"""The most levels or phrases in one slice."""
_MOST_PHRASES = 4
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
    proposals.hypotheses = [_sharpened(sample, _with_more_levels(sample, best)) for best in proposals.hypotheses]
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


def _sharpened(sample: Sample, best: Hypothesis) -> Hypothesis:
    """Return a range that was found among a few thresholds, with each bound moved to the value where it fits best."""
    rule = best.rule
    if not isinstance(rule, Range) or not slices.is_continuous(sample, rule.source, rule.name):
        return best
    values = sample.kept(measured, rule.source, rule.name)
    known = np.isfinite(values)
    distinct, place = np.unique(values[known], return_inverse=True)
    outcome = outcomes(sample)[known]
    # Entry i is about the cases below the i-th value.
    excess, size = (np.append(0, np.bincount(place, each).cumsum()) for each in (outcome - outcome.mean(), None))

    def fit(start: Any, stop: Any) -> Floats:
        inside, outside = size[stop] - size[start], size[-1] - size[stop] + size[start]
        z = (excess[stop] - excess[start]) / np.sqrt(np.maximum(inside * outside, 1))
        return np.where(np.minimum(inside, outside) >= slices.FEWEST, z, -np.inf)

    inner = np.arange(1, len(distinct))
    start, stop = 0, len(distinct) if rule.under is None else int(np.searchsorted(distinct, rule.under))
    at_least = under = None
    if rule.at_least is not None:
        start = int(inner[np.argmax(fit(inner, stop))])
        at_least = float(distinct[start])
    if rule.under is not None:
        under = float(distinct[inner[np.argmax(fit(start, inner))]])
    return slices.range_slice(sample, rule.source, rule.name, at_least, under)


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
        if sample.severity is None:
            p = one_sided.fisher_p(sample.failed[left], marked[left], sample.groups[left])
        else:
            p = one_sided.rank_p(outcome[left], marked[left], sample.groups[left])
        # A part that fails a little more than the rest would blur a slice whose others fail far more.
        wider, as_it_is = (score(np.where(among, marks, np.nan), outcome) for marks in (~left | marked, ~left))
        stands_out = p * len(rows) <= 0.1 and wider >= as_it_is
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
    return Proposals(_wording_among(sample, np.ones(len(sample), bool)), len(sample.kept(slices.phrase_rows)))


def _wording_among(sample: Sample, among: Flags) -> list[Hypothesis]:
    """Return the slice of the phrases that go most with failure `among` some cases, if any phrase parts those."""
    rows = {
        phrase: holders
        for phrase, holders in sample.kept(slices.phrase_rows).items()
        if slices.FEWEST <= among[holders].sum() <= among.sum() - slices.FEWEST
    }
    if not rows:
        return []
    phrases = (_shortened(sample, phrase, among) for phrase in joined(sample, rows, among)[:_MOST_PHRASES])
    return [slices.wording_slice(list(dict.fromkeys(phrases)))]


def _shortened(sample: Sample, phrase: str, among: Flags) -> str:
    """Return a part of a phrase that marks more cases and fits nearly as well, or else the phrase.

    A further word that drops a few passes by chance always fits a little better.
    """
    rows, outcome, words = sample.kept(slices.all_phrase_rows), outcomes(sample), phrase.split()

    def fit(part: str) -> float:
        return score(np.where(among, np.isin(np.arange(len(sample)), rows[part]), np.nan), outcome)

    parts = (" ".join(words[start : start + n]) for n in range(1, len(words)) for start in range(len(words) - n + 1))
    wider = [part for part in parts if slices.has_content(part) and len(rows[part]) > len(rows[phrase])]
    return max([phrase, *wider], key=lambda part: fit(part) / _SIMPLER ** (part == phrase))


def by_passage(sample: Sample) -> Proposals:
    """Propose the long shared texts that go most with failure. A phrase of theirs would fit as well, and mislead."""
    texts = [passages.whole_text(example.case) for example in sample.examples]
    shared = passages.shared_passages(texts, len(set(texts)) - slices.FEWEST)
    openings = {
        "\n".join(opening): opening
        for opening, rows in shared.items()
        if len(set(sample.groups[rows])) >= max(slices.FEWEST, len(sample) / 50)
    }
    if len(openings) < 2:  # one text that some prompts have besides their question is a matter of wording
        return Proposals()
    chosen = joined(sample, {name: shared[opening] for name, opening in openings.items()}, np.ones(len(sample), bool))
    return Proposals([slices.passage_slice([openings[name] for name in chosen])], len(openings))


def by_two_conditions(sample: Sample, left_out: Collection[str], singles: Sequence[Hypothesis]) -> Proposals:
    """Propose the two conditions that together go with failure far more than either does without the other.

    The candidates are the best single slices, and the levels of small columns: these can matter together and not alone.
    So can the wording within a gold answer that fails more than the others.
    """
    levels = [part for part in slices.by_columns(sample, left_out, 1) if part.column or isinstance(part.rule, Range)]
    answers = [*slices.by_right_answer(sample)]
    worded = [
        wording
        for single in singles
        if isinstance(single.rule, RightAnswer) and score(marked := single.rule.marks(sample), outcomes(sample)) > 2
        for wording in _wording_among(sample, marked == 1)
    ]
    parts = list({part.rule: part for part in (*singles, *worded, *answers, *levels)}.values())[:_MOST_PAIRED]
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
    # Two causes that merely add up are two findings. So neither does much alone, or one clearly does next to nothing.
    alone = np.maximum(rates[1, 0], rates[0, 1])
    interacts = rates[1, 1] - alone > 3 * (alone - rates[0, 0])
    weaker = np.minimum(rates[1, 0], rates[0, 1]) - rates[0, 0]
    error = np.sqrt(outcome.var() * sum(1 / np.maximum(size, 1) for size in sizes.values()))
    interacts |= (rates[1, 1] - alone > 5 * weaker) & (rates[1, 1] - alone - weaker > 2 * error)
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
