"""Two sides' outcomes on the same cases: the paired test, the slices, the words and the plots."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from mechdx.analyzers.base.estimates import format_bounds
from mechdx.analyzers.base.types import Conclusion
from mechdx.core.formatting import bracketed, count, listed, p_value, percent, shortened
from mechdx.diagnosis.examples import Example
from mechdx.diagnosis.hypotheses.restated import restating_columns
from mechdx.diagnosis.hypotheses.rules import Hypothesis
from mechdx.diagnosis.hypotheses.sample import Sample
from mechdx.diagnosis.hypotheses.where import slices
from mechdx.diagnosis.hypotheses.where.conditions import Levels, Range
from mechdx.diagnosis.records import Finding
from mechdx.diagnosis.study import Mask
from mechdx.stats import binary, bootstrap, one_sided
from mechdx.stats.arms import holm
from mechdx.stats.bootstrap import Floats
from mechdx.views.spec import View

_MOST_IN_FINDING = 3
_MOST_DRAWN = 12
_CUTS = 3
_SAME_CASES = 0.8
"""The overlap, as intersection over union, from which a slice and a finding are about the same cases."""


@dataclass(kw_only=True, eq=False)
class _SliceChange:
    """How the outcomes change within one slice."""

    topic: str
    where: str
    is_level: bool
    """Whether it is one value of a column."""
    is_complement: bool
    marked: Mask
    n: int
    gain: float
    before: float
    after: float
    fixed: int
    broken: int
    p_unlike_rest: float
    """The uncorrected p that it changes as the other cases do."""
    p: float
    """The larger of that and the p of its own change. Once all slices are measured, it is corrected."""

    @property
    def differs(self) -> bool:
        return self.p < 0.05

    def to_dict(self) -> dict[str, object]:
        names = ("topic", "where", "n", "gain", "before", "after", "fixed", "broken", "p", "differs")
        return {name: getattr(self, name) for name in names}


def conclude(
    names: Sequence[str],
    cases: Sequence[Example],
    table: pd.DataFrame,
    groups: one_sided.Groups,
    reasons: Sequence[Finding],
) -> Conclusion:
    """Compare the two sides' labels in `table`, over all cases and in each slice. `reasons` say why cases broke."""
    before, after = (np.asarray(table[f"label_{side}"] == "pass", np.float64) for side in "ab")
    summary = binary.paired((before == 1).tolist(), (after == 1).tolist())
    summary["p"] = p = _two_sided(before, after, groups)
    sizes = np.bincount(groups)
    gain = bootstrap.ratio_of_means(
        one_sided.sums_by(groups, after - before)[sizes > 0], sizes[sizes > 0].astype(float)
    )
    summary["gain_interval"] = [float(gain.low), float(gain.high)]
    changes = _slices(cases, before, after, groups)
    summary["slices"] = [change.to_dict() for change in changes]

    text = (
        f"From {names[0]} to {names[1]}, accuracy goes from {percent(before.mean())} to "
        f"{percent(after.mean())} on {count(len(cases), 'case')}: {summary['fixed']:,} fixed and "
        f"{summary['broken']:,} broken"
    )
    direction = "gain" if summary["gain"] > 0 else "loss"
    judged = "which chance could explain" if p >= 0.05 else f"a real {direction}"
    text += f", {judged} ({p_value(p)})." if (before != after).any() else "."
    hows = [finding for finding in reasons if "clause" in finding.details][:_MOST_IN_FINDING]
    for finding in hows:
        text += (
            f" In {finding.failures:,} of the {count(summary['broken'], 'broken case')} {finding.details['clause']}."
        )
    text += _set_apart_sentences(table, with_broken=not any(finding.role == "audit" for finding in hows))
    differing = _best_of_each_topic([change for change in changes if change.differs])
    told, broken_in = differing, np.zeros(len(cases), bool)
    if where := next((finding for finding in reasons if "clause" not in finding.details), None):
        # It was confirmed on held-out cases, so it goes before any slice. One with the same cases gives its figures.
        marked = table["id"].isin(where.cases).to_numpy()
        same = [change for change in differing if _overlap(change.marked & (before == 1), marked) >= _SAME_CASES]
        if same:
            told = [same[0], *(change for change in differing if change not in same)]
        else:
            broken_in = marked
            text += f" Among the cases that passed before: {where.headline}"
    for change in _without_proxies(told, broken_in, before, after, groups)[:_MOST_IN_FINDING]:
        text += (
            f" In the {count(change.n, 'case')} {change.where} it goes from {percent(change.before)} to "
            f"{percent(change.after)}, unlike in the others (corrected {p_value(change.p)})."
        )
    if changes and not differing and not where and (before != after).any():
        text += f" None of {count(len(changes), 'slice')} changes differently from the rest."
    summary["is_loss"] = bool(p < 0.05 and summary["gain"] < 0)
    summary["findings"] = [asdict(finding) for finding in reasons]
    if summary["is_loss"] and not reasons:
        text += " No cause of the loss was confirmed."
    for name, noun in (("margin", "margin"), ("score", "mean score")):
        if {f"{name}_a", f"{name}_b"} <= set(table.columns):
            moved = bootstrap.mean((table[f"{name}_b"] - table[f"{name}_a"]).to_numpy(float))
            summary[f"{name}_change"] = {"value": moved.value, "interval": [moved.low, moved.high]}
            text += f" The {noun} moves by {moved.value:+.2f}{bracketed(format_bounds(moved, '{:+.2f}'.format))}."

    arrays = xr.Dataset(
        {"correct": (("case", "side"), np.stack([before, after], 1))},
        {"case": list(table["id"]), "side": [shortened(name, 48) for name in names], "change": ["fixed", "broken"]},
    )
    shown = differing + [change for change in _levels_first(changes) if change not in differing]
    parts = [("all", np.ones(len(cases), bool)), *((change.where, change.marked) for change in shown)]
    views = _views(arrays, parts[:_MOST_DRAWN], before, after)
    return Conclusion(text, summary, arrays, views)


def _overlap(first: Mask, second: Mask) -> float:
    return float((first & second).sum() / max((first | second).sum(), 1))


def _without_proxies(
    changes: Sequence[_SliceChange], broken_in: Mask, before: Floats, after: Floats, groups: one_sided.Groups
) -> list[_SliceChange]:
    """Return the slices that still change outside those before them, and for a loss outside `broken_in`."""
    explained = {True: np.zeros_like(broken_in), False: broken_in}
    kept = []
    for change in changes:
        is_gain = change.gain > 0
        rest = change.marked & ~explained[is_gain]
        moves_alike = (after - before)[rest].sum() * change.gain > 0
        if moves_alike and _two_sided(before[rest], after[rest], groups[rest]) < 0.05:
            kept.append(change)
            explained[is_gain] = explained[is_gain] | change.marked
    return kept


def _set_apart_sentences(table: pd.DataFrame, *, with_broken: bool) -> str:
    """Return sentences about the changes that are not between a right and a wrong answer."""
    text = ""
    for change, column, side in (("broken", "note_b", "now"), ("fixed", "note_a", "before")):
        notes: Any = table[column][table["change"] == change].value_counts() if column in table else {}
        parts = [f"{number:,} {note}" for note, number in notes.items()]
        if parts and (with_broken or change == "fixed"):
            text += f" Among the {change} cases are replies that were no wrong answers {side}: {listed(parts)}."
    return text


def _by_wording(cases: Sample, change: Floats) -> tuple[list[Hypothesis], int]:
    """Return the slices of the phrases with the clearest gain and loss, and how many other phrases were tried."""
    phrases = slices.phrase_rows(cases)
    excess = change - change.mean()

    def score(phrase: str) -> float:
        rows = phrases[phrase]
        return float(excess[rows].sum() / np.sqrt(len(rows) * (len(cases) - len(rows))))

    ranked = sorted(phrases, key=score)
    best = [slices.wording_slice([phrase]) for phrase in dict.fromkeys(ranked[:1] + ranked[-1:])]
    return best, len(phrases) - len(best)


def _two_sided(before: Floats, after: Floats, groups: one_sided.Groups) -> float:
    low, high = (before, after) if after.sum() >= before.sum() else (after, before)
    return min(2 * one_sided.gains(low, high, groups), 1.0)


def _slices(cases: Sequence[Example], before: Floats, after: Floats, groups: one_sided.Groups) -> list[_SliceChange]:
    """Measure the change in each slice. One differs if its own change is real, and larger than the other cases'."""
    from scipy.stats import norm

    changes = []
    # The metadata is the first side's, so a column may restate that side's grade.
    sample = Sample(list(cases), before == 0, groups)
    by_wording, other_phrases = _by_wording(sample, after - before)
    offered = [*slices.by_columns(sample, restating_columns(sample), _CUTS), *slices.by_prompt(sample, _CUTS)]
    for part in (*offered, *slices.by_right_answer(sample), *by_wording):
        rule, topic = part.rule, part.cause.removeprefix("the slice by ")
        marked = rule.marks(sample)
        inside = marked == 1
        n = int(inside.sum())
        known = (after - before)[np.isfinite(marked)]
        if not 0 < n < len(known) or (isinstance(rule, Range) and None not in (rule.at_least, rule.under)):
            continue
        gain = float((after - before)[inside].mean())
        spread = np.sqrt(known.var() * (1 / n - 1 / len(known)) * len(known) / (len(known) - 1))
        p_unlike_rest = 2 * norm.sf(np.sign(gain) * (gain - known.mean()) / spread) if spread else 1.0
        p = max(min(p_unlike_rest, 1.0), _two_sided(before[inside], after[inside], groups[inside]))
        if topic == "wording":
            p *= 1 + other_phrases
        changes.append(
            _SliceChange(
                topic=topic,
                where=part.where,
                is_level=isinstance(rule, Levels) and not rule.negated,
                is_complement=isinstance(rule, Levels) and rule.negated,
                marked=inside,
                n=n,
                gain=gain,
                before=before[inside].mean(),
                after=after[inside].mean(),
                fixed=int((after > before)[inside].sum()),
                broken=int((after < before)[inside].sum()),
                p_unlike_rest=p_unlike_rest,
                p=min(p, 1.0),
            )
        )
    for change, corrected in zip(changes, holm([change.p for change in changes]), strict=True):
        change.p = corrected
    return sorted(changes, key=lambda change: (not change.differs, change.p_unlike_rest))


def _best_of_each_topic(changes: Sequence[_SliceChange]) -> list[_SliceChange]:
    """Return, for each column, the strongest gain and the strongest loss."""
    best: dict[tuple[str, bool], _SliceChange] = {}
    for change in sorted(changes, key=lambda change: change.is_complement):
        if not any(np.array_equal(change.marked, other.marked) for other in best.values()):
            best.setdefault((change.topic, change.gain > 0), change)
    return list(best.values())


def _levels_first(changes: Sequence[_SliceChange]) -> list[_SliceChange]:
    """Return the slices that are one value of a column, by column and value."""
    topics = list(dict.fromkeys(change.topic for change in changes))
    levels = [change for change in changes if change.is_level]
    return sorted(levels, key=lambda change: (topics.index(change.topic), change.where))


def _views(arrays: xr.Dataset, parts: Sequence[tuple[str, Mask]], before: Floats, after: Floats) -> list[View]:
    """Add to `arrays` the figures for these parts of the cases, each a description and a mask, and return the views."""
    labels = []
    rates = []
    changes = []
    for where, marked in parts:
        name = where.removeprefix("whose ").removeprefix("where ").replace("`", "")
        labels.append(f"{name} ({marked.sum():,})")
        rates.append([binary.rate((side[marked] == 1).tolist()) for side in (before, after)])
        changes.append([int((after > before)[marked].sum()), int((after < before)[marked].sum())])
    arrays.coords["slice"] = labels
    values = np.array([[[rate["value"], *rate["interval"]] for rate in row] for row in rates])
    arrays.update(bootstrap.with_interval("accuracy", ("slice", "side"), values.transpose(2, 0, 1)))
    arrays["changes"] = (("slice", "change"), changes)
    common: dict[str, Any] = {
        "kind": "bars",
        "axis_titles": {"slice": ""},
        "subtitle": "the number of cases is in brackets",
    }
    return [
        View(
            name="accuracy",
            title="Accuracy, with 95% intervals",
            value="accuracy",
            value_label="share right",
            axes=["slice", "side"],
            interval=["accuracy_low", "accuracy_high"],
            **common,
        ),
        View(
            name="changes",
            title="Cases fixed and broken",
            value="changes",
            value_label="cases",
            axes=["slice", "change"],
            **common,
        ),
    ]
