"""A favourite wrong answer within one template, or within one value of a column."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection
from typing import Literal

import numpy as np

from mechdx.core.formatting import listed, shortened
from mechdx.diagnosis.hypotheses.how import numbers
from mechdx.diagnosis.hypotheses.how.like_cases import Scope, scopes
from mechdx.diagnosis.hypotheses.how.relation import fewest_holders, wrong_options
from mechdx.diagnosis.hypotheses.how.sources import quoted
from mechdx.diagnosis.hypotheses.rules import Hypothesis, Rule
from mechdx.diagnosis.hypotheses.sample import Sample
from mechdx.stats.bootstrap import Floats
from mechdx.stats.one_sided import exceeds

_FEWEST_GOLDS = 3
"""Where a scope has fewer gold answers, its favourite is a confusion of two labels."""
_MOST_NAMED = 3


def _wrong_in(sample: Sample, scope: Scope) -> list[int]:
    return sorted(set(scope.rows(sample)).intersection(sample.wrong))


def _chances(sample: Sample, scope: Scope, answer: str) -> Floats:
    """Return the chance that each wrong answer in a scope is `answer`, under the draw that explains most.

    It may be drawn as the scope's golds are, evenly among the scope's answers or the options, as the wrong answers
    outside the scope are, or as a number near the gold.
    """
    rows = sample.kept(_wrong_in, scope)
    golds = Counter(sample.examples[row].gold for row in scope.rows(sample))
    given = {sample.examples[row].answer for row in rows}
    distinct = given if len(given) > 4 else given | set(golds)
    outside = [sample.examples[row] for row in set(sample.wrong).difference(rows)]
    elsewhere = [example.answer == answer for example in outside if example.gold != answer]
    share_elsewhere = sum(elsewhere) / max(len(elsewhere), 1)
    draws = np.zeros((len(rows), 5))
    for place, row in enumerate(rows):
        if (gold := sample.examples[row].gold) != answer:
            near = [sample.kept(draw, row) for draw in (wrong_options, numbers.same_size)]
            draws[place] = (
                golds[answer] / max(golds.total() - golds[gold], 1),
                1 / (len(distinct) - (gold in distinct)),
                share_elsewhere,
                *(answers.count(answer) / max(len(answers), 1) for answers in near),
            )
    return draws[:, draws.sum(0).argmax()]


class Favourites(Rule, frozen=True):
    """A failure gives the answer that goes with its scope. Of several scopes, the first that holds it counts."""

    kind: Literal["favourites"] = "favourites"
    column: str | None = None
    answers: tuple[tuple[str, str], ...]
    """The `level` of each scope, with its answer."""

    def marks(self, sample: Sample) -> Floats:
        values = np.full(len(sample), np.nan)
        for level, answer in reversed(self.answers):
            rows = sample.kept(_wrong_in, Scope(column=self.column, level=level))
            values[rows] = [sample.examples[row].answer == answer for row in rows]
        return values

    def chance(self, sample: Sample) -> Floats:
        values = np.zeros(len(sample))
        for level, answer in reversed(self.answers):
            scope = Scope(column=self.column, level=level)
            values[sample.kept(_wrong_in, scope)] = _chances(sample, scope, answer)
        return values


def propose(sample: Sample, left_out: Collection[str]) -> list[Hypothesis]:
    """Propose, for each column and for the templates, the scopes whose wrong answers crowd on one of their own."""
    tried = [scope for scope in sample.kept(scopes) if scope.column not in left_out] if sample.wrong else []
    found: defaultdict[str | None, list[tuple[float, Scope, str, set[int]]]] = defaultdict(list)
    for scope in tried:
        rows = sample.kept(_wrong_in, scope)
        answers = [sample.examples[row].answer for row in rows]
        if len({sample.examples[row].gold for row in rows}) < _FEWEST_GOLDS - 1:
            continue
        answer, size = Counter(answers).most_common(1)[0]
        is_named = f" {answer.casefold()} " in f" {scope.level} "  # then it is copied, which another rule says
        if size < 3 or is_named or len({sample.examples[row].gold for row in scope.rows(sample)}) < _FEWEST_GOLDS:
            continue
        marked = np.array([given == answer for given in answers])
        if (p := exceeds(marked, _chances(sample, scope, answer), sample.groups[rows])) < 0.05 / len(tried):
            found[scope.column].append((p, scope, answer, set(rows)))
    hypotheses = []
    for column, candidates in found.items():
        chosen: list[tuple[Scope, str]] = []
        covered: set[int] = set()
        for _, scope, answer, inside in sorted(candidates, key=lambda candidate: candidate[0]):
            if 2 * len(inside & covered) < len(inside):
                chosen.append((scope, answer))
                covered |= inside
        rule = Favourites(column=column, answers=tuple((scope.level, answer) for scope, answer in chosen))
        if np.nansum(rule.marks(sample)) >= fewest_holders(sample):
            clause = _clause(sample, chosen)
            # A column says more plainly than a phrase which cases are meant.
            weight, details = 1.1 if column else 1.05, {"answers": [answer for _, answer in chosen]}
            hypotheses.append(Hypothesis(rule=rule, cause=clause, clause=clause, weight=weight, details=details))
    return hypotheses


def _clause(sample: Sample, chosen: list[tuple[Scope, str]]) -> str:
    parts = []
    for scope, answer in chosen[:_MOST_NAMED]:
        if scope.column is None:
            where = f"the prompt has “{shortened(scope.level.replace('#', '<number>'), 60)}”"
        else:
            where = f"`{scope.column}` is “{shortened(sample.column(scope.column).spelling(scope.level), 60)}”"
        is_option = answer in sample.examples[scope.rows(sample)[0]].options
        parts.append(f"{f'option {answer}' if is_option else quoted(sample, answer)} where {where}")
    if len(chosen) > _MOST_NAMED:
        parts.append(f"{len(chosen) - _MOST_NAMED} more such")
    return f"the model falls back on {listed(parts)}"
