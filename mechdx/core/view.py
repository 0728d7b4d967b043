"""How a result wants to be drawn, as data. `mechdx.views` turns it into a figure."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class View:
    """A signed quantity over named axes of `Result.arrays`."""

    kind: Literal["heatmap", "curve"]
    title: str
    subtitle: str = ""
    value: str
    """The array to draw."""
    value_label: str
    interval: list[str] = field(default_factory=list)
    """The arrays that hold the low and high ends of its 95% interval, if it has one."""
    axes: list[str]
    """A curve's x; or a heatmap's y and x, then at most one axis to put on a slider."""
    labels: dict[str, str] = field(default_factory=dict)
    """For an axis, the coordinate whose text labels its ticks. Ticks with an empty label are left out."""
    axis_titles: dict[str, str] = field(default_factory=dict)
