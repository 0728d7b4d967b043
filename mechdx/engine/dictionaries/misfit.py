"""Whether a dictionary belongs where it is put, and if not, the likely cause."""

from __future__ import annotations

from mechdx.engine.checked_model import CheckedModel
from mechdx.engine.dictionaries.coder import Convention
from mechdx.engine.dictionaries.fit import Fit, Sample
from mechdx.engine.dictionaries.placement import Placement

_LEAST_EXPLAINED = 0.2


def judge(model: CheckedModel, placement: Placement, convention: Convention) -> tuple[Fit, str | None]:
    """Return a dictionary's figures, and why it does not fit; None if it does."""
    sample = Sample(model, convention)
    fit = sample.fit(placement, sample.reconstruct(placement))
    return fit, None if fit.explained_variance >= _LEAST_EXPLAINED else "It explains too little."
