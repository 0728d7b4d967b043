"""Summaries of a stream, against the same summaries of all values at once."""

import numpy as np
from numpy.testing import assert_allclose

from mechdx.stats.streaming import Histograms, Lowest, Moments


def test_histograms_and_moments_are_exact_however_the_range_grows():
    parts = [np.random.default_rng(power + 3).normal(size=(50, 2)) * [10.0**power, 1] for power in range(-3, 3)]
    histograms = Histograms(2)
    for index, part in enumerate(parts):
        histograms.add("ab"[index % 2], part)
    for group, values in {"a": np.vstack(parts[::2]), "b": np.vstack(parts[1::2])}.items():
        for counts, starts, column in zip(histograms.counts[group], histograms.starts(), values.T, strict=True):
            assert counts.tolist() == np.histogram(column, [*starts, np.inf])[0].tolist() and counts.sum() == 150
    moments = sum(map(Moments.of, parts), Moments())
    assert_allclose([moments.mean, moments.variance], [np.vstack(parts).mean(0), np.vstack(parts).var(0)])


def test_the_lowest_keys_are_kept_once():
    lowest = Lowest(3)
    for key in (5, 1, 9, 1, 7, 3, 9):
        lowest.add(key, f"item {key}")
    assert lowest.items() == ["item 1", "item 3", "item 5"]
