"""How a result wants to be drawn, as data. `mechdx.views` turns it into a figure."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class View:
    """A signed quantity over named axes of `Result.arrays`."""

    name: str
    """What `Result.plot` knows it by."""
    kind: Literal["heatmap", "curve", "bars", "scatter", "graph"]
    title: str
    subtitle: str = ""
    value: str
    """The array to draw."""
    value_label: str
    interval: list[str] = field(default_factory=list)
    """The arrays that hold the low and high ends of its 95% interval, if it has one."""
    axes: list[str]
    """A heatmap's y and x, then at most one axis to put on a slider. The x of a curve or of bars, then at most one
    axis of series. All of a scatter plot's. A graph's edges, with `from`, `to`, their `_depth`s, and `role` on them."""
    labels: dict[str, str] = field(default_factory=dict)
    """For an axis, the coordinate whose text labels its ticks. Ticks with an empty label are left out."""
    axis_titles: dict[str, str] = field(default_factory=dict)
    spacing: Literal["even", "log"] = "even"
    """Of a curve's x."""
    marks: str | None = None
    """A boolean array: the heatmap's cells that get a dot."""
    against: str | None = None
    """The array on a scatter plot's x."""
