"""How far two raters agree."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike


def kappa(one: ArrayLike, other: ArrayLike, weights: ArrayLike) -> float | None:
    """Cohen's κ over weighted items. None if there are none, or if both raters always give the same one class."""
    one, other, weights = np.asarray(one), np.asarray(other), np.asarray(weights, float)
    if len(classes := np.union1d(one, other)) < 2:
        return None
    shares = weights / weights.sum()
    chance = sum(shares[one == kind].sum() * shares[other == kind].sum() for kind in classes)
    return float((shares[one == other].sum() - chance) / (1 - chance))
