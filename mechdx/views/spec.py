"""How a result wants to be drawn, as data. `mechdx.views` turns it into a figure."""

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True, kw_only=True)
class View:
    """A quantity over named axes of `Result.arrays`. What `axes` holds depends on the `kind`:

    heatmap        y and x, then at most one axis to put on a slider, or side by side with `panels`
    curve, bars    x, then at most one axis of series. With `panels`, a curve has a third axis, of quantities that are
                   drawn one above the other, each on its own scale and named by its label
    scatter        all of them
    graph          the edges, with `from`, `to`, their `_depth`s and `role` on them
    text           the passages and their tokens; both have `labels`
    overlay        "patch", on which `patch_picture` indexes the axis "picture", and `patch_left`, `_top`, `_right` and
                   `_bottom` are fractions of it. On "picture" are `picture_jpeg` (in base64), `picture_aspect` (width
                   over height), `picture_caption`, `picture_group` (a number that those of one case and medium share)
                   and `picture_seconds` (the length of a sound whose waveform it is, else NaN). `picture_box`, if
                   it is there, has four such fractions for each picture, to be framed
    explorer       the nodes and the edges of a graph, whose weights are the `value`. On the nodes are `node_label`,
                   `node_kind` ("token", "neuron", "feature", "error" or "answer"), `node_layer` (−1 for a token),
                   `node_position` (−1 for all), `node_token`, `node_effect`, `node_exact` (or NaN) and perhaps
                   `node_promotes`. `edge_from` and `edge_to` index them. `example_token` ("" for padding) and
                   `example_activation`, if they are there, are over nodes, examples and tokens
    examples       the units, their examples and the tokens, with the arrays that `top_examples` makes
    attention      examples, layers, heads, queries and keys. The examples and the queries have `labels`, and
                   QUERIES_position has each token's place in its prompt, or −1 for padding
    """

    name: str
    """What `Result.plot` knows it by."""
    kind: Literal[
        "heatmap", "curve", "bars", "scatter", "graph", "text", "overlay", "explorer", "examples", "attention"
    ]
    title: str
    subtitle: str = ""
    value: str
    """The array to draw."""
    value_label: str
    interval: list[str] = field(default_factory=list)
    """The arrays that hold the low and high ends of its 95% interval, if it has one."""
    axes: list[str]
    labels: dict[str, str] = field(default_factory=dict)
    """For an axis, the coordinate whose text labels its ticks. Ticks with an empty label are left out. It may also
    run along a slider's axis, or along the passages of a text."""
    axis_titles: dict[str, str] = field(default_factory=dict)
    spacing: Literal["even", "log"] = "even"
    """Of a curve's x."""
    marks: str | None = None
    """A boolean array: the heatmap's cells that get a dot, or a text's tokens that get a frame."""
    against: str | None = None
    """The array on a scatter plot's x."""
    scale: Literal["signed", "unsigned", "relative", "rank"] = "signed"
    """Colours diverge from zero; or rise from it; or rise to the largest value of each passage or group of pictures.
    A curve of ranks has a log axis with 1 at the top."""
    words: str | None = None
    """An array of text to write in a heatmap's cells or on an overlay's patches, or to add to a token's hover."""
    panels: bool = False
    downward: bool = False
    """Whether a heatmap's first row is at the top."""
    band: list[str] = field(default_factory=list)
    """The arrays between which a curve's background is shaded."""
    band_label: str = ""

    @property
    def is_page(self) -> bool:
        """Whether it is drawn as a `Page`, with a script of its own, and not by Plotly."""
        return self.kind in ("explorer", "examples", "attention")


PlotlyJson = dict[str, Any]
"""A figure or a part of one, in the plain form of Plotly's JSON."""
