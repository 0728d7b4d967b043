"""Estimates as a `value`, its 95% `interval` and its `n`: from signals, in words, and as bars."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from mechdx.analyzers import _arms
from mechdx.analyzers._report import Report
from mechdx.core.words import count, percent
from mechdx.stats import bootstrap

Estimated = dict[str, Any]


def mean_of(report: Report, values: str | np.ndarray) -> Estimated:
    """The mean of a signal over the cases that have it, reweighted to the whole batch."""
    given = report.signal(values) if isinstance(values, str) else values
    return _arms.mean_of(given, report.weights, report.analyzer.seed)


def rate_of(report: Report, values: str | np.ndarray) -> Estimated:
    """Likewise of one that is 0 or 1, with Wilson's interval and the `hits`."""
    return _arms.rate_of(report.signal(values) if isinstance(values, str) else values, report.weights)


def told(estimate: Mapping[str, Any], form: Callable[[float], str] = percent, noun: str = "") -> str:
    """As in "60% (6 of 10; 95% interval 31% to 83%)"."""
    if (value := estimate["value"]) is None or np.isnan(value):
        return "not measured"
    parts, (low, high) = [], estimate["interval"]
    if "hits" in estimate:
        whole = count(estimate["n"], noun) if noun else f"{estimate['n']:,}"
        sampled = abs(estimate["hits"] / estimate["n"] - value) > 1e-9
        parts.append(f"{'reweighted from ' * sampled}{estimate['hits']:,} of {whole}")
    if low is not None and form(low) != form(high):
        parts.append(f"95% interval {form(low)} to {form(high)}")
    return form(value) + f" ({'; '.join(parts)})" * bool(parts)


def decimal(value: float) -> str:
    return f"{round(value, 2) + 0:.2f}".replace("-", "−")


def keep_estimates(
    report: Report, name: str, axes: Mapping[str, Sequence[Any]], flat: Sequence[Mapping[str, Any]]
) -> None:
    """Store estimates, listed with the last axis running fastest, as NAME, NAME_low and NAME_high."""
    for axis, names in axes.items():
        report.axis(axis, axis, names)
    values = np.array([[one["value"], *one["interval"]] for one in flat], float).T
    shaped = values.reshape(3, *map(len, axes.values()))
    report.arrays.update(bootstrap.with_interval(name, tuple(axes), shaped))


def estimate_bars(report: Report, name: str, parts: Mapping[str, Mapping[str, Any]], title: str, label: str) -> None:
    axis, note = f"{name}_part", "whiskers are 95% intervals"
    keep_estimates(report, name, {axis: list(parts)}, list(parts.values()))
    report.view(name, "bars", title, name, label, [axis], axis_titles={axis: ""}, note=note)


def compared(report: Report, *arms: str) -> Estimated | None:
    """Two arms' signals ARM_correct, in pairs, on the cases that have both. They are kept as `correct` too."""
    correct = np.stack([report.signal(f"{arm}_correct") for arm in arms], 1)
    if not (both := np.isfinite(correct).all(1)).any():
        return None
    report.axis("arm", "arm", arms)
    report.arrays["correct"] = (("case", "arm"), correct)
    return _arms.paired(correct[both] == 1, report.weights[both], report.analyzer.seed)
