"""What the agent analyzers read of a case."""

from mechdx.core.case import Case
from mechdx.core.trajectory import Trajectory
from mechdx.readers.trajectories import read_trajectory


def trajectory_of(case: Case) -> Trajectory:
    return read_trajectory(case.trajectory)
