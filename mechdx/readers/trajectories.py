"""A case's `trajectory`, in any form that a user may give it."""

from typing import Any

from mechdx.core.errors import CaseError
from mechdx.core.trajectory import Trajectory


def read_trajectory(given: Any) -> Trajectory:
    if isinstance(given, Trajectory):
        return given
    raise CaseError(f"`trajectory` is a `Trajectory`; got {given!r:.80}.")
