"""The tests behind a diagnosis, against SciPy and brute force."""

from itertools import product

import numpy as np
import pytest
from scipy import stats

from mechdx.stats import one_sided


@pytest.mark.parametrize("seed", range(5))
def test_unrelated_cases_get_the_exact_tests(seed):
    draws, alone = np.random.default_rng(seed), np.arange(40)
    x, y = draws.random((2, 40)) < 0.4
    table = [[(x & y).sum(), (x & ~y).sum()], [(~x & y).sum(), (~x & ~y).sum()]]
    assert one_sided.fisher_p(y, x, alone) == pytest.approx(stats.fisher_exact(table, alternative="greater")[1])
    mcnemar = stats.binomtest((y & ~x).sum(), (y != x).sum(), alternative="greater").pvalue
    assert one_sided.gains(x * 1.0, y * 1.0, alone) == pytest.approx(mcnemar)
    assert one_sided.exceeds(x, 0.3, alone) == pytest.approx(stats.binomtest(x.sum(), 40, 0.3, "greater").pvalue)


def test_one_arm_against_the_mean_of_three_is_any_arm_of_the_four():
    arms = np.array([[1, 1, 1, 0], [1, 0, 0, 0], [1, 1, 0, 1], [0, 1, 1, 1], [1, 0, 1, 0], [1, 1, 1, 1]], float)
    totals = [arms[range(6), picks].sum() for picks in product(range(4), repeat=6)]
    expected = np.mean(np.array(totals) >= arms[:, 0].sum())
    assert one_sided.gains(arms[:, 1:].mean(1), arms[:, 0], np.arange(6)) == pytest.approx(expected)


@pytest.mark.parametrize("sizes", [[5] * 24, [1] * 70 + [10] * 5])
def test_copies_of_a_case_are_not_further_evidence(sizes):
    draws, groups = np.random.default_rng(0), np.repeat(np.arange(len(sizes)), sizes)
    runs = [(draws.random((2, len(sizes))) < 0.5)[:, groups] for _ in range(300)]
    naive = np.mean([one_sided.fisher_p(x, y, np.arange(len(groups))) < 0.05 for x, y in runs])
    assert naive > 0.15
    assert np.mean([one_sided.fisher_p(x, y, groups) < 0.05 for x, y in runs]) < 0.09
    assert np.mean([one_sided.gains(x * 1.0, y * 1.0, groups) < 0.05 for x, y in runs]) < 0.09


def test_a_shadow_adds_nothing_once_its_cause_is_known():
    draws = np.random.default_rng(0)
    cause = draws.random(400) < 0.4
    shadow, failed = cause ^ (draws.random(400) < 0.15), draws.random(400) < np.where(cause, 0.8, 0.1)
    assert one_sided.fisher_p(failed, shadow, np.arange(400)) < 1e-6
    assert (
        one_sided.mantel_haenszel_p(failed, shadow, cause) > 0.01 > one_sided.mantel_haenszel_p(failed, cause, shadow)
    )


def test_clusters_cost_a_mark_that_is_constant_within_them_and_not_one_that_is_balanced():
    draws = np.random.default_rng(0)
    clusters = np.repeat(np.arange(20), 10)
    outcomes = draws.random((400, 200)) < draws.choice([0.1, 0.9], (400, 20))[:, clusters]
    alarms = [one_sided.clustered_p(outcome.astype(float), clusters < 8, clusters) < 0.05 for outcome in outcomes]
    assert 0.02 < np.mean(alarms) < 0.08
    marked = np.arange(200) % 2 == 0
    outcome = (outcomes[0] | marked).astype(float)
    alone = one_sided.clustered_p(outcome, marked, np.arange(200))
    assert one_sided.clustered_p(outcome, marked, clusters) == alone < 1e-6
