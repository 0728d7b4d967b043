"""Whether a comparison of two arms rests on any case."""

from __future__ import annotations

import math

from mechdx.analyzers.base.leads import Change


def is_measured(lead: Change) -> bool:
    """Return whether any case has an outcome both before and after the change."""
    return any(math.isfinite(before + after) for before, after in zip(lead.before, lead.after, strict=True))
