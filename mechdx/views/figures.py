"""A result's `View`, drawn with Plotly or as a `Page`."""

from __future__ import annotations

from functools import cache

import plotly.graph_objects as go
import plotly.io as pio
import xarray as xr

from mechdx.views.attention_browser import attention_browser
from mechdx.views.axes import MARGIN, read
from mechdx.views.charts import bars, curve, scatter
from mechdx.views.colours import INK
from mechdx.views.examples import examples
from mechdx.views.explorer import explorer
from mechdx.views.graphs import graph, titled
from mechdx.views.heatmaps import heatmap
from mechdx.views.overlays import overlay
from mechdx.views.pages import Page
from mechdx.views.passages import passages
from mechdx.views.spec import PlotlyJson, View
from mechdx.views.text_layout import stacked, wrapped

_KINDS = {
    "heatmap": heatmap,
    "curve": curve,
    "bars": bars,
    "scatter": scatter,
    "graph": graph,
    "text": passages,
    "overlay": overlay,
}
_PAGES = {"explorer": explorer, "examples": examples, "attention": attention_browser}


def figure(view: View, arrays: xr.Dataset) -> go.Figure | Page:
    """Draw one view of a result's arrays."""
    if view.is_page:
        return Page(view, _PAGES[view.kind](view, arrays))
    view = titled(view, arrays)
    spec = _KINDS[view.kind](view, _without_padding(view, arrays))
    spec["layout"] |= _heading(view, spec["layout"]) | {
        "template": _template(),
        "font": {"family": "Helvetica, Arial, sans-serif", "size": 13, "color": INK},
        "hoverlabel": {"bgcolor": "white"},
    }
    return _unvalidated_figure(spec)


def _without_padding(view: View, arrays: xr.Dataset) -> xr.Dataset:
    """Return the arrays without the places whose label is empty throughout."""
    kept = {}
    for axis, label in view.labels.items():
        others = [str(other) for other in arrays[label].dims if other != axis] if label in arrays else []
        kept[axis] = (read(arrays, label, [axis, *others]) != "").any(axis=tuple(range(1, 1 + len(others))))
    return arrays.isel(kept)


def _heading(view: View, layout: PlotlyJson) -> PlotlyJson:
    """Return the title and subtitle, wrapped, with the margin and height that they need."""
    margin = MARGIN | layout.get("margin", {})
    left = min(margin["l"], MARGIN["l"])
    room = layout["width"] - left - 15
    title, subtitle = wrapped(view.title, room, 18), wrapped(view.subtitle, room, 12)
    extra_height = 24 * (len(title) - 1) + 16 * (len(subtitle) - 1)
    height = layout["height"] + extra_height
    return {
        "title": {
            "text": stacked(title),
            "subtitle": {"text": stacked(subtitle), "font": {"size": 12}},
            "x": left / layout["width"],
            "xanchor": "left",
            "y": 1 - 40 / height,
            "yanchor": "bottom" if len(title) == 1 else "top",
        },
        "margin": margin | {"t": margin["t"] + extra_height},
        "height": height,
    }


@cache
def _template() -> PlotlyJson:
    """Return the parts of Plotly's "simple_white" that bear on flat figures."""
    whole = pio.templates["simple_white"].to_plotly_json()
    unused = ("colorscale", "geo", "map", "mapbox", "polar", "scene", "ternary")
    return {
        "data": {kind: whole["data"][kind] for kind in ("bar", "heatmap", "scatter")},
        "layout": {key: value for key, value in whole["layout"].items() if key not in unused},
    }


def _unvalidated_figure(spec: PlotlyJson) -> go.Figure:
    """Build the figure without Plotly's validation, which takes longer than all the rest.

    The tests validate figures, and validation is switched back on for the user's own changes.
    """
    drawn = go.Figure(spec, _validate=False)
    for part in (drawn, drawn.layout, *drawn.data):
        part._validate = True
    return drawn
