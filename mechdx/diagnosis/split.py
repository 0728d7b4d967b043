"""The discovery half and the confirmation half."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from mechdx.core.case import Case
from mechdx.stats.bootstrap import Floats


def halves(cases: Sequence[Case], groups: NDArray[np.intp], failed: Floats, seed: int) -> NDArray[np.bool_]:
    """Return whether each case is for confirmation.

    A group stays in one half, and the halves get about as many failures, passes and other cases each.
    """
    members: defaultdict[int, list[int]] = defaultdict(list)
    for row, group in enumerate(groups):
        members[group].append(row)
    kinds = np.where(np.isnan(failed), 2, failed).astype(int)  # 0 passed, 1 failed, 2 neither
    held = np.zeros((2, 3))  # by half and kind
    confirming = np.zeros(len(cases), bool)
    drawn = [(min(cases[row].seed(seed, "half") for row in rows), rows) for rows in members.values()]
    for draw, rows in sorted(drawn, key=lambda entry: (-len(entry[1]), entry[0])):
        counts = np.bincount(kinds[rows], minlength=3)
        imbalance = (held[0] - held[1]) @ counts
        side = int(imbalance > 0) if imbalance else draw % 2
        held[side] += counts
        confirming[rows] = side
    return confirming
