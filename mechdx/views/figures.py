"""A result's `View`, drawn with Plotly."""

from __future__ import annotations

import plotly.graph_objects as go
import xarray as xr

from mechdx.core.errors import MechdxError, suggest
from mechdx.core.result import Result
from mechdx.core.view import View
from mechdx.views.axes import INK, literal
from mechdx.views.charts import bars, curve, scatter
from mechdx.views.graphs import graph, titled
from mechdx.views.heatmaps import heatmap

_KINDS = {"heatmap": heatmap, "curve": curve, "bars": bars, "scatter": scatter, "graph": graph}


def figure(result: Result, name: str | None = None) -> go.Figure:
    if not result.views:
        raise MechdxError(f"There is nothing to plot. {result.finding}")
    named = {view.name: view for view in result.views}
    if name is not None and name not in named:
        raise MechdxError(f"This result has no plot {name!r}.{suggest(name, named)}")
    view = titled(result.views[0] if name is None else named[name], result.arrays)
    drawn = _KINDS[view.kind](view, _shown(view, result.arrays))
    return drawn.update_layout(
        template="simple_white",
        font={"family": "Helvetica, Arial, sans-serif", "size": 13, "color": INK},
        title={
            "text": literal(view.title),
            "subtitle": {"text": literal(view.subtitle), "font": {"size": 12}},
            "x": 0,
            "xref": "paper",
        },
        margin={"l": 70, "r": 30, "t": 80, "b": 60},
        hoverlabel={"bgcolor": "white"},
    )


def _shown(view: View, arrays: xr.Dataset) -> xr.Dataset:
    return arrays.isel({axis: arrays[label].values != "" for axis, label in view.labels.items()})
