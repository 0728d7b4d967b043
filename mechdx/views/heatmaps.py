"""A signed quantity over two axes, and perhaps a slider."""

from __future__ import annotations

import numpy as np
import plotly.graph_objects as go
import xarray as xr

from mechdx.core.view import View
from mechdx.views.axes import GREY, HOVER, INK, axis_of, hover_texts, labels_of, literal

_SCALE = ["#67001f", "#b2182b", "#ef8a62", "#fddbc7", "#ffffff", "#d1e5f0", "#67a9cf", "#2166ac", "#053061"]


def heatmap(view: View, arrays: xr.Dataset) -> go.Figure:
    y, x, *slider = view.axes
    values, hover = arrays[view.value].transpose(*view.axes).values, hover_texts(view, arrays, view.axes)
    if not slider:
        values, hover = values[..., None], hover[..., None]
    sizes = np.nan_to_num(np.abs(values)).max(axis=(0, 1))
    reach, first = float(sizes.max()) or 1.0, int(sizes.argmax())
    drawn = go.Figure(
        go.Heatmap(
            z=values[..., first],
            text=hover[..., first].tolist(),
            hovertemplate=HOVER,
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
        xaxis=axis_of(view, arrays, x) | {"tickangle": (-45 if columns <= 32 else -90) if slanted else 0},
        yaxis=axis_of(view, arrays, y),
        plot_bgcolor=GREY,
        width=int(np.clip(230 + 34 * columns, 760, 1100)),
        height=int(np.clip(190 + 24 * rows, 380, 720)) + 50 * slanted + 90 * bool(slider),
    )
    if view.marks and not slider:
        down, across = np.nonzero(arrays[view.marks].transpose(y, x).values)
        dot = {"color": INK, "size": 6, "line": {"color": "white", "width": 1}}
        drawn.add_scatter(x=across, y=down, mode="markers", marker=dot, hoverinfo="skip")
        drawn.update_layout(xaxis_range=[-0.5, columns - 0.5], yaxis_range=[-0.5, rows - 0.5])
    if slider:
        steps = [
            {"label": label, "method": "restyle", "args": [{"z": [values[..., i]], "text": [hover[..., i].tolist()]}]}
            for i, label in enumerate(labels_of(view, arrays, slider[0]))
        ]
        current = {"prefix": f"{literal(view.axis_titles.get(slider[0], slider[0]))}: "}
        drawn.update_layout(sliders=[{"steps": steps, "active": first, "currentvalue": current, "pad": {"t": 55}}])
    return drawn
