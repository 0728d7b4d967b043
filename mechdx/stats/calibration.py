"""Whether confidence matches accuracy (Guo et al. 2017). `right` is 1 or 0 for each answer."""

import warnings
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from mechdx.stats import binary
from mechdx.stats.bootstrap import Estimate, Floats
from mechdx.stats.separation import Flags, auroc

Binning = Literal["width", "mass"]

RESAMPLES = 1000
COVERAGES = np.arange(1, 11) / 10
TEMPERATURES = (0.02, 50.0)
"""The range in which a temperature is sought."""
_FOLDS = 5
_CELLS_AT_ONCE = 2**20


def binned(confidence: Floats, weights: Floats, bins: int = 10, binning: Binning = "width") -> NDArray[np.int_]:
    """Each answer's bin. A bin includes its upper edge, and equal confidences always share one."""
    if binning == "mass":
        _, places = np.unique(confidence.round(12), return_inverse=True)
        mass = np.bincount(places, weights) / weights.sum()
        confidence = (mass.cumsum() - mass / 2)[places]
    numbers: NDArray[np.int_] = np.clip(np.ceil((confidence * bins).round(9)).astype(int) - 1, 0, bins - 1)
    return numbers


def calibration(
    confidence: Floats, right: Floats, weights: Floats, bins: int = 10, binning: Binning = "width", seed: int = 0
) -> dict[str, Any]:
    """`ece`, `max_gap`, `brier`, `overconfidence` and `auroc`, each a `value` with its `interval`; and the `bins`.

    Few answers give an ECE above zero by luck alone. `ece_by_chance` is the mean ECE of a perfectly calibrated model
    with these confidences, and `p` how often it reaches the measured one. The AUROC is not weighted.
    """
    order = np.lexsort((weights, right, confidence))  # so that the draws do not depend on the order of the cases
    confidence, right, weights = confidence[order], right[order], weights[order]
    n, draws, places = len(right), np.random.default_rng(seed), binned(confidence, weights, bins, binning)
    starts = np.flatnonzero(np.diff(places, prepend=-1))

    def gaps(outcomes: Floats, counts: Floats) -> Floats:
        return np.abs(np.add.reduceat(counts * (confidence - outcomes), starts, axis=-1))

    def measured(rows: NDArray[np.int_]) -> Floats:
        counts = _counts(rows) * weights
        total, gap, error = counts.sum(1), gaps(right, counts), confidence - right
        worst = np.nanmax(gap / np.add.reduceat(counts, starts, axis=1), axis=1)
        means = [(counts * part).sum(1) / total for part in (error**2, error)]
        return np.stack([gap.sum(1) / total, worst, *means, auroc(confidence[rows].T, right[rows].T == 1)], 1)

    with warnings.catch_warnings(action="ignore"):
        values = measured(np.arange(n)[None])[0]
        bounds = _bounds(np.concatenate([measured(draws.integers(0, n, (size, n))) for size in _sizes(n)]), n)
    imagined = ((draws.random((size, n)) < confidence).astype(float) for size in _sizes(n))
    lucky = np.concatenate([gaps(outcomes, weights).sum(1) for outcomes in imagined]) / weights.sum()
    names = ("ece", "max_gap", "brier", "overconfidence", "auroc")
    filled = [
        {
            "range": [places[some][0] / bins, (places[some][0] + 1) / bins]
            if binning == "width"
            else confidence[some][[0, -1]].tolist(),
            "confidence": float(np.average(confidence[some], weights=weights[some])),
            "accuracy": binary.rate(right[some].tolist(), weights[some].tolist()),
        }
        for some in np.split(np.arange(n), starts[1:])
    ]
    return {
        "n": n,
        "confidence": float(np.average(confidence, weights=weights)),
        "accuracy": binary.rate(right.tolist(), weights.tolist()),
        **{name: {"value": values[at], "interval": bounds[:, at].tolist()} for at, name in enumerate(names)},
        "ece_by_chance": float(lucky.mean()),
        "p": (1 + int((lucky >= values[0] - 1e-9).sum())) / (1 + RESAMPLES),
        "bins": filled,
    }


def risk_coverage(confidence: Floats, right: Floats, weights: Floats, seed: int = 0) -> Estimate:
    """The error rate among the most confident answers, for each share of `COVERAGES`. Ties are taken evenly."""
    order = np.lexsort((weights, right, -confidence))
    wrong, weights, n = 1 - right[order], weights[order], len(order)
    ends = np.flatnonzero(np.diff(confidence[order].round(12), append=-1))

    def risks(counts: Floats) -> Floats:
        kept, errors = (np.r_[0, part.cumsum()[ends]] / counts.sum() for part in (counts, counts * wrong))
        return np.asarray(np.interp(COVERAGES, kept, errors) / COVERAGES)

    draws = np.random.default_rng(seed)
    drawn = [risks(row * weights) for size in _sizes(n) for row in _counts(draws.integers(0, n, (size, n)))]
    return Estimate(risks(weights), *_bounds(np.array(drawn), n))


def scaled(logits: Floats, temperature: float | Floats) -> Floats:
    """Log-probabilities over each row's options. A place that holds no option is −inf."""
    from scipy.special import log_softmax

    return np.asarray(log_softmax(logits / np.reshape(temperature, (-1, 1)), axis=1))


def fit_temperature(logits: Floats, gold: Flags, weights: Floats) -> float:
    """The temperature that gives the right options, which `gold` marks in each row, the greatest likelihood."""
    from scipy.optimize import minimize_scalar

    def loss(logarithm: float) -> float:
        logprobs = np.where(gold, scaled(logits, np.exp(logarithm)), -np.inf)
        return float(-np.average(np.logaddexp.reduce(logprobs, axis=1), weights=weights))

    return float(np.exp(minimize_scalar(loss, bounds=np.log(TEMPERATURES), method="bounded").x))


def cross_fit(logits: Floats, gold: Flags, weights: Floats, folds: NDArray[np.int_]) -> Floats:
    """For each row, a temperature that was fitted without it. Rows with the same number in `folds` stay together."""
    folds, temperatures = folds % _FOLDS, np.ones(len(logits))
    for fold in np.unique(folds):
        rest = folds != fold
        temperatures[~rest] = fit_temperature(logits[rest], gold[rest], weights[rest])
    return temperatures


def _sizes(n: int) -> list[int]:
    step = max(_CELLS_AT_ONCE // n, 1)
    return [min(step, RESAMPLES - start) for start in range(0, RESAMPLES, step)]


def _counts(rows: NDArray[np.int_]) -> Floats:
    """How often each resample holds each answer."""
    flat = rows + rows.shape[1] * np.arange(len(rows))[:, None]
    return np.bincount(flat.ravel(), minlength=rows.size).reshape(rows.shape).astype(float)


def _bounds(drawn: Floats, n: int) -> Floats:
    with warnings.catch_warnings(action="ignore"):
        return np.nanquantile(drawn, [0.025, 0.975], axis=0) if n > 1 else np.full((2, drawn.shape[1]), np.nan)
