"""A result's `View`, drawn with Plotly."""

from __future__ import annotations

import html
from typing import Any

import numpy as np
import plotly.graph_objects as go
import xarray as xr

from mechdx.core.errors import MechdxError
from mechdx.core.result import Result
from mechdx.core.view import View

_INK, _BLUE, _UNMEASURED = "#1f2933", "#2166ac", "#c9ced4"
_SCALE = ["#67001f", "#b2182b", "#ef8a62", "#fddbc7", "#ffffff", "#d1e5f0", "#67a9cf", "#2166ac", "#053061"]
_MOST_TICKS = 64


def figure(result: Result) -> go.Figure:
    view = result.view
    if view is None:
        raise MechdxError(f"There is nothing to plot. {result.finding}")
    drawn = {"heatmap": _heatmap, "curve": _curve}[view.kind](view, _shown(view, result.arrays))
    return drawn.update_layout(
        template="simple_white",
        font={"family": "Helvetica, Arial, sans-serif", "size": 13, "color": _INK},
        title={
            "text": literal(view.title),
            "subtitle": {"text": literal(view.subtitle), "font": {"size": 12}},
            "x": 0,
            "xref": "paper",
        },
        margin={"l": 70, "r": 30, "t": 80, "b": 60},
        hoverlabel={"bgcolor": "white"},
    )


def literal(text: str) -> str:
    """Text that Plotly shows as it is: it would otherwise read tags, links and TeX."""
    visible = text.replace("\n", "\\n").replace("\t", "\\t").replace("\r", "\\r")
    return html.escape(visible, quote=False).replace("$", "&#36;")


def _shown(view: View, arrays: xr.Dataset) -> xr.Dataset:
    return arrays.isel({axis: arrays[label].values != "" for axis, label in view.labels.items()})


def _labels(view: View, arrays: xr.Dataset, axis: str) -> list[str]:
    texts = [str(text) for text in arrays[view.labels.get(axis, axis)].values]
    return [literal(text if text.strip(" ") else "·" * len(text)) for text in texts]


def _places(view: View, arrays: xr.Dataset, axis: str) -> list[str]:
    """How the hover names each place on an axis."""
    labels, values = _labels(view, arrays, axis), arrays[axis].values
    if axis in view.labels and values.dtype.kind == "i":
        return [f"{axis} {value}: {label}" for value, label in zip(values, labels, strict=True)]
    return [f"{axis} {label}" for label in labels]


def _axis(view: View, arrays: xr.Dataset, axis: str) -> dict[str, Any]:
    """Ticks sit at 0, 1, 2, so that a token that repeats keeps its own column."""
    labels = _labels(view, arrays, axis)
    step = -(-len(labels) // (_MOST_TICKS if axis in view.labels else _MOST_TICKS // 2))
    return {
        "title": literal(view.axis_titles.get(axis, axis)),
        "tickvals": list(range(len(labels)))[::step],
        "ticktext": labels[::step],
        "automargin": True,
        "showline": True,
        "mirror": True,
    }


def _hover(view: View, arrays: xr.Dataset, axes: list[str]) -> np.ndarray:
    value, *bounds = (arrays[name].transpose(*axes).values for name in (view.value, *view.interval))
    places = [_places(view, arrays, axis) for axis in axes]
    texts = np.empty(value.shape, dtype=object)
    for at in np.ndindex(value.shape):
        lines = [names[index] for names, index in zip(places, at, strict=True)]
        lines.append("not measured" if np.isnan(value[at]) else f"{literal(view.value)} <b>{value[at]:.3f}</b>")
        if bounds and np.isfinite(bounds[0][at]):
            lines.append(f"95% interval {bounds[0][at]:.3f} to {bounds[1][at]:.3f}")
        texts[at] = "<br>".join(lines)
    return texts


def _heatmap(view: View, arrays: xr.Dataset) -> go.Figure:
    y, x, *slider = view.axes
    values, hover = arrays[view.value].transpose(*view.axes).values, _hover(view, arrays, view.axes)
    if not slider:
        values, hover = values[..., None], hover[..., None]
    sizes = np.nan_to_num(np.abs(values)).max(axis=(0, 1))
    reach, first = float(sizes.max()) or 1.0, int(sizes.argmax())
    drawn = go.Figure(
        go.Heatmap(
            z=values[..., first],
            text=hover[..., first].tolist(),
            hovertemplate="%{text}<extra></extra>",
            colorscale=_SCALE,
            zmid=0,
            zmin=-reach,
            zmax=reach,
            colorbar={
                "title": {"text": literal(view.value_label), "side": "right"},
                "thickness": 14,
                "outlinewidth": 0,
            },
        )
    )
    rows, columns = values.shape[:2]
    slanted = x in view.labels and columns > 6
    drawn.update_layout(
        xaxis=_axis(view, arrays, x) | {"tickangle": (-45 if columns <= 32 else -90) if slanted else 0},
        yaxis=_axis(view, arrays, y),
        plot_bgcolor=_UNMEASURED,
        width=int(np.clip(230 + 34 * columns, 680, 1100)),
        height=int(np.clip(190 + 24 * rows, 380, 720)) + 50 * slanted + 90 * bool(slider),
    )
    if slider:
        steps = [
            {"label": label, "method": "restyle", "args": [{"z": [values[..., i]], "text": [hover[..., i].tolist()]}]}
            for i, label in enumerate(_labels(view, arrays, slider[0]))
        ]
        current = {"prefix": f"{literal(view.axis_titles.get(slider[0], slider[0]))}: "}
        drawn.update_layout(sliders=[{"steps": steps, "active": first, "currentvalue": current, "pad": {"t": 55}}])
    return drawn


def _curve(view: View, arrays: xr.Dataset) -> go.Figure:
    (x,) = view.axes
    value = arrays[view.value].values
    line = go.Scatter(
        y=value,
        mode="lines+markers",
        line={"color": _BLUE},
        text=_hover(view, arrays, [x]).tolist(),
        hovertemplate="%{text}<extra></extra>",
    )
    if view.interval:
        low, high = (arrays[name].values for name in view.interval)
        line.error_y = {"array": high - value, "arrayminus": value - low, "thickness": 1, "width": 3}
    return go.Figure(line).update_layout(
        xaxis=_axis(view, arrays, x) | {"mirror": False},
        yaxis={
            "title": literal(view.value_label),
            "zeroline": True,
            "zerolinecolor": _UNMEASURED,
            "rangemode": "tozero",
        },
        width=680,
        height=400,
    )
