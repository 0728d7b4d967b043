"""Down to the layers and heads, where the model is open."""

from __future__ import annotations

from collections.abc import Sequence

from mechdx.core.case import Case
from mechdx.core.model import Model
from mechdx.diagnosis.report import Step
from mechdx.diagnosis.study import Found, Study


def planned(model: Model, cases: Sequence[Case], calls: int | None) -> Step | str:
    """The step, within `calls` (None for its default), or why there is none. It runs nothing."""
    raise NotImplementedError


def investigate(study: Study, step: Step, so_far: Found) -> Found:
    raise NotImplementedError
