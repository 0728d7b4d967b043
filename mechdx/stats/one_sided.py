"""One-sided tests in which related cases do not count as independent. `groups` gives those one number."""

import numpy as np
from numpy.typing import NDArray

from mechdx.stats.bootstrap import Floats

Groups = NDArray[np.intp]
Flags = NDArray[np.bool_]
_ENUMERATED = 16


def fisher_p(outcome: Flags, marked: Flags, groups: Groups) -> float:
    """Return Fisher's one-sided p that the marked cases have the outcome no more often than the others."""
    from scipy.stats import hypergeom

    if marked.all() or not marked.any() or outcome.all() or not outcome.any():
        return 1.0
    p = float(hypergeom.sf((outcome & marked).sum() - 1, len(outcome), outcome.sum(), marked.sum()))
    return _adjust_for_groups(p, (marked - marked.mean()) * (outcome - outcome.mean()), groups)


def rank_p(scores: Floats, marked: Flags, groups: Groups) -> float:
    """Return the one-sided p that the marked cases score no higher than the others (Mann and Whitney)."""
    from scipy.stats import mannwhitneyu, rankdata

    if marked.all() or not marked.any() or not np.ptp(scores):
        return 1.0
    p = float(mannwhitneyu(scores[marked], scores[~marked], alternative="greater").pvalue)
    ranks = rankdata(scores)
    return _adjust_for_groups(p, (marked - marked.mean()) * (ranks - ranks.mean()), groups)


def clustered_p(outcome: Floats, marked: Flags, clusters: Groups) -> float:
    """Return the p that the marked cases' outcome is no higher, where each cluster has a level of its own.

    The variance grows by Moulton's factor. So a mark that is constant within clusters has only as much evidence as
    there are clusters, and one that is balanced within them loses none.
    """
    from scipy.stats import norm

    if marked.all() or not marked.any() or not np.ptp(outcome):
        return 1.0
    x, y = marked - marked.mean(), outcome - outcome.mean()
    sizes = np.bincount(clusters)
    covariance = (np.square(sums_by(clusters, y)).sum() - y @ y) / max((sizes * (sizes - 1)).sum(), 1)
    shared = np.clip(covariance, 0, y.var())
    variance = (y.var() - shared) * (x @ x) + shared * np.square(sums_by(clusters, x)).sum()
    return float(norm.sf(x @ y / np.sqrt(max(variance, y.var() * (x @ x)))))


def mantel_haenszel_p(outcome: Flags, marked: Flags, strata: Flags) -> float:
    """Return the p of `fisher_p` among cases that are alike in `strata` (Mantel and Haenszel)."""
    from scipy.stats import norm

    excess = variance = 0.0
    for rows in (strata, ~strata):
        if (n := rows.sum()) > 1:
            x, y = marked[rows], outcome[rows]
            excess += (x & y).sum() - n * x.mean() * y.mean()
            variance += n**2 / (n - 1) * x.var() * y.var()
    return float(norm.sf((excess - 0.5) / np.sqrt(variance))) if variance else 1.0


def gains(before: Floats, after: Floats, groups: Groups) -> float:
    """Return the p that `after` is no higher than `before`. On right-or-wrong outcomes it is McNemar's exact test.

    Where `before` is the mean of several such outcomes, `after` is under the null any one of them all. Flipping signs
    would overstate that evidence, since the differences are skewed.
    """
    arms = next((n for n in range(1, 26) if np.allclose(before * n, np.round(before * n))), None)
    if arms is None or not np.isin(after, (0, 1)).all():
        return _sign_flip_p(sums_by(groups, after - before))
    chances = (np.round(before * arms) + after) / (arms + 1)
    undecided = (chances > 0) & (chances < 1)
    distribution = np.ones(1)
    for chance in chances[undecided]:
        distribution = np.convolve(distribution, [1 - chance, chance])
    return _adjust_for_groups(
        min(float(distribution[int(after[undecided].sum()) :].sum()), 1.0), after - before, groups
    )


def exceeds(marked: Flags, chance: float | Floats, groups: Groups) -> float:
    """Return the binomial p that cases are marked no more often than by `chance`, which may be each case's own.

    Unequal chances are replaced by their mean, which can only raise a small p (Hoeffding 1956).
    """
    from scipy.stats import binom

    chances = np.broadcast_to(chance, marked.shape)
    undecided = (marked & (chances < 1)) | (~marked & (chances > 0))
    if not undecided.any():
        return 1.0
    marked, chances = marked[undecided], chances[undecided]
    p = float(binom.sf(marked.sum() - 1, len(marked), chances.mean()))
    return _adjust_for_groups(p, marked - chances, groups[undecided])


def sums_by(groups: Groups, values: Floats) -> Floats:
    """Return the sum of the values in each group."""
    return np.bincount(groups, values).astype(float)


def _adjust_for_groups(p: float, scores: Floats, groups: Groups) -> float:
    """Return a p that allows for related cases, and is never below the given one.

    Where most cases have relatives, the groups' sums have to agree. Where few have, the variance is widened.
    """
    from scipy.stats import norm

    if (distinct := len(np.unique(groups))) == len(groups):
        return p
    sums = sums_by(groups, scores)
    if distinct <= len(groups) / 2:
        return max(p, _sign_flip_p(sums))
    centred = scores - scores.mean()
    widening = np.square(np.bincount(groups, centred)).sum() / max(np.square(centred).sum(), 1e-12)
    return max(p, float(norm.sf(norm.isf(p) / np.sqrt(max(widening, 1)))))


def _sign_flip_p(sums: Floats) -> float:
    """Return how often random signs give the sums as large a total: exactly for a few, else by the normal curve."""
    from scipy.stats import norm

    sums = sums[np.abs(sums) > 1e-12]
    if len(sums) > _ENUMERATED:
        return float(norm.sf(sums.sum() / np.sqrt(np.square(sums).sum())))
    totals = np.zeros(1)
    for group_sum in sums:
        totals = np.concatenate([totals + group_sum, totals - group_sum])
    return float((totals >= sums.sum() - 1e-9).mean())
