"""What the analyzers of stored trajectories share: reading a case's run, and labelling it by its outcome."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from mechdx.agents.rendering import trajectory_of
from mechdx.analyzers.base.session import Inquiry
from mechdx.core.case import Case, Label
from mechdx.core.errors import CaseError
from mechdx.core.journal import Journal


def with_trajectory(case: Case) -> Case:
    """Return the case with its log read as a `Trajectory`, and the run's outcome as its label if it had none."""
    trajectory = trajectory_of(case)
    if not any(step.role == "assistant" or step.actions for step in trajectory.steps):
        raise CaseError("The trajectory holds no step of an agent.")
    if trajectory.meta.get("content_recorded") is False:
        raise CaseError("The trace records no arguments or results of its tool calls. Turn on content capture.")
    return replace(case, trajectory=trajectory, label=trajectory.success if case.label is None else case.label)


def note_outcome(inquiry: Inquiry) -> None:
    """Label the measurement with the run's outcome, which may have come from the trajectory."""
    if inquiry.case.label is not None:
        inquiry.measurement.label = Label.parse(inquiry.case.label)


def warn_of_repeated_trials(cases: Mapping[str, Case], journal: Journal) -> None:
    if len({str(case.meta["epoch"]) for case in cases.values() if "epoch" in case.meta}) > 1:
        journal.caveat(
            "Some runs are trials of the same task. Intervals and tests treat them as independent, and so "
            "overstate what is known of other tasks."
        )
