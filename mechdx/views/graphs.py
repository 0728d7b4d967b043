"""A directed graph whose nodes stand at their depths, such as a circuit."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import pandas as pd
import xarray as xr

from mechdx.views.axes import HOVER
from mechdx.views.colours import BLUE, INK, RED
from mechdx.views.spec import PlotlyJson, View
from mechdx.views.text_layout import literal

MOST_EDGES = 200
_DASHES = {"q": "dash", "k": "dot"}


def graph(view: View, arrays: xr.Dataset) -> PlotlyJson:
    """Draw the first `MOST_EDGES` edges, from the input at the bottom to the logits at the top."""
    names = (view.value, "from", "to", "role", "from_depth", "to_depth")
    edges = pd.DataFrame({name: arrays[name].values[:MOST_EDGES] for name in names})
    edges["size"] = edges[view.value].abs() / (edges[view.value].abs().max() or 1)
    x, y = _layout(edges)
    data: list[PlotlyJson] = []
    middles = []
    for _, edge in edges.sort_values("size").iterrows():
        xs, ys = _arc(edge, x, y)
        line = {"color": BLUE if edge[view.value] >= 0 else RED, "width": 0.6 + 5 * edge["size"] ** 0.7}
        line["dash"] = _DASHES.get(edge["role"], "solid")
        style = {"line": line, "opacity": 0.25 + 0.7 * edge["size"] ** 0.5, "hoverinfo": "skip", "showlegend": False}
        data.append({"x": xs, "y": ys, "mode": "lines"} | style)
        into = edge["to"] + ("" if edge["role"] in ("mlp", "late", "logits") else f" ({edge['role']})")
        text = f"{literal(edge['from'])} → {literal(into)}<br>{literal(view.value_label)} <b>{edge[view.value]:.3g}</b>"
        middles.append((xs[len(xs) // 2], ys[len(ys) // 2], text))
    across, up, texts = map(list, zip(*middles, strict=True))
    hover_only = {"mode": "markers", "marker": {"opacity": 0}, "hovertemplate": HOVER, "showlegend": False}
    data.append({"x": across, "y": up, "text": texts} | hover_only)
    keys = [("carries the effect", BLUE, "solid"), ("works against it", RED, "solid")]
    for name, colour, dash in (*keys, ("into queries", INK, "dash"), ("into keys", INK, "dot")):
        data.append({"x": [None], "y": [None], "mode": "lines", "name": name, "line": {"color": colour, "dash": dash}})
    boxes = [
        {"x": x[node], "y": y[node], "text": literal(node), "bgcolor": "white" if "." in node else "#eef1f4"}
        | {"showarrow": False, "bordercolor": INK, "borderpad": 2, "font": {"size": 11}}
        for node in x
    ]
    layout = {
        "annotations": boxes,
        "xaxis": {"visible": False},
        "yaxis": {"visible": False, "range": [-0.6, max(y.values()) + 0.6]},
        "legend": {"orientation": "h", "y": 0, "yanchor": "top"},
        "width": 900,
        "height": int(np.clip(170 + 38 * max(y.values()), 420, 1500)),
    }
    return {"data": [{"type": "scatter"} | trace for trace in data], "layout": layout}


def titled(view: View, arrays: xr.Dataset) -> View:
    """Return the view, with a subtitle that says so if edges are left out."""
    cut = view.kind == "graph" and arrays.sizes[view.axes[0]] > MOST_EDGES
    return replace(view, subtitle=f"{view.subtitle} · its first {MOST_EDGES} edges") if cut else view


def _layout(edges: pd.DataFrame) -> tuple[dict[str, float], dict[str, int]]:
    """Return each node's x and y. Each depth has a row: MLPs and the ends in the middle, heads on both sides."""
    depths = dict(zip([*edges["from"], *edges["to"]], [*edges["from_depth"], *edges["to_depth"]], strict=True))
    x: dict[str, float] = {}
    y: dict[str, int] = {}
    for row, depth in enumerate(sorted(set(depths.values()))):
        nodes = sorted((node for node in depths if depths[node] == depth), key=lambda node: (len(node), node))
        left = (len(nodes) + row // 2 % 2) // 2
        for place, node in enumerate(nodes):
            aside = place - left + 1 + 0.4 if place >= left else place - left - 0.4
            x[node] = aside if "." in node else 0.0
            y[node] = row
    return x, y


def _arc(edge: pd.Series[float], x: dict[str, float], y: dict[str, int]) -> tuple[np.ndarray, np.ndarray]:
    """Return the points of an edge, bent so that it neither runs through other nodes nor hides a parallel edge."""
    start, end = str(edge["from"]), str(edge["to"])
    t = np.linspace(0, 1, 15)
    bends_right = x[start] + x[end] > 0 or (x[start] == x[end] == 0 and y[start] % 4 < 2)
    bend = 0.11 * (y[end] - y[start] - 1) ** 0.8 * (1 if bends_right else -1)
    bend += {"q": -0.08, "k": 0.08}.get(str(edge["role"]), 0)
    return x[start] + (x[end] - x[start]) * t + 4 * bend * t * (1 - t), y[start] + (y[end] - y[start]) * t
