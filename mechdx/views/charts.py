"""Curves, bars and scatter plots."""

from __future__ import annotations

from typing import Any

import numpy as np
import plotly.graph_objects as go
import xarray as xr

from mechdx.core.view import View
from mechdx.views.axes import BLUE, GREY, HOVER, SERIES, axis_of, hover_texts, labels_of, literal


def curve(view: View, arrays: xr.Dataset) -> go.Figure:
    lines = [go.Scatter(**one, mode="lines+markers") for one in _series(view, arrays)]
    return _framed(go.Figure(lines), view, arrays)


def bars(view: View, arrays: xr.Dataset) -> go.Figure:
    drawn = go.Figure([go.Bar(**one) for one in _series(view, arrays)])
    for place in np.flatnonzero(arrays[view.value].isnull().all(view.axes[1:])):  # it would look like a zero
        drawn.add_annotation(x=place, y=0, text="not measured", showarrow=False, yshift=12)
    return _framed(drawn, view, arrays).update_xaxes(range=[-0.6, arrays.sizes[view.axes[0]] - 0.4])


def scatter(view: View, arrays: xr.Dataset) -> go.Figure:
    """Two arrays that should agree, beside the line on which they would."""
    x, y = (arrays[name].transpose(*view.axes).values for name in (view.against, view.value))
    at = np.argwhere(np.isfinite(x) & np.isfinite(y))
    x, y, labels = x[tuple(at.T)], y[tuple(at.T)], [labels_of(view, arrays, axis) for axis in view.axes]
    places = [
        "<br>".join(f"{axis} {names[index]}" for axis, names, index in zip(view.axes, labels, one, strict=True))
        for one in at
    ]
    low, high = min([0, *x, *y]), max([0, *x, *y])
    ends = [low - 0.06 * (high - low or 1), high + 0.06 * (high - low or 1)]
    points = go.Scatter(x=x, y=y, mode="markers", marker={"color": BLUE, "opacity": 0.65}, text=places)
    points.hovertemplate = "%{text}<br>%{x:.3f} against %{y:.3f}<extra></extra>"
    line = go.Scatter(x=ends, y=ends, mode="lines", line={"color": GREY}, hoverinfo="skip")
    return go.Figure([line, points]).update_layout(
        xaxis={"title": literal(view.axis_titles.get(str(view.against), str(view.against))), "range": ends},
        yaxis={"title": literal(view.value_label), "range": ends},
        showlegend=False,
        width=680,
        height=520,
    )


def _series(view: View, arrays: xr.Dataset) -> list[dict[str, Any]]:
    x, *others = view.axes
    names = labels_of(view, arrays, others[0]) if others else [None]
    series = []
    for index, name in enumerate(names):
        part = arrays.isel({others[0]: index}) if others else arrays
        value = part[view.value].values
        one = {
            "x": _positions(view, arrays),
            "y": value,
            "name": name,
            "marker": {"color": SERIES[index % len(SERIES)]},
        }
        if view.interval:
            low, high = (part[bound].values for bound in view.interval)
            one["error_y"] = {"array": high - value, "arrayminus": value - low, "thickness": 1, "width": 3}
        series.append({**one, "text": hover_texts(view, part, [x]).tolist(), "hovertemplate": HOVER})
    return series


def _positions(view: View, arrays: xr.Dataset) -> list[float]:
    """On a log axis, a zero stands one step to the left of the rest."""
    values = arrays[view.axes[0]].values
    if view.spacing == "even":
        return list(range(len(values)))
    positions: list[float] = np.log(np.where(values > 0, values, values[values > 0].min() / 2.5)).tolist()
    return positions


def _framed(drawn: go.Figure, view: View, arrays: xr.Dataset) -> go.Figure:
    ticks = axis_of(view, arrays, view.axes[0])
    ticks["tickvals"] = [_positions(view, arrays)[index] for index in ticks["tickvals"]]
    return drawn.update_traces(textposition="none", selector={"type": "bar"}).update_layout(
        xaxis=ticks | {"mirror": False},
        yaxis={"title": literal(view.value_label), "zeroline": True, "zerolinecolor": GREY, "rangemode": "tozero"},
        showlegend=len(view.axes) > 1,
        width=760,
        height=400,
    )
