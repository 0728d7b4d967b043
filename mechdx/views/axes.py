"""What all figures share: colours, tick labels and hover texts."""

from __future__ import annotations

import html
from typing import Any

import numpy as np
import xarray as xr

from mechdx.core.view import View

INK, BLUE, RED, GREY = "#1f2933", "#2166ac", "#b2182b", "#c9ced4"
SERIES = [BLUE, "#e08214", "#1b7837", "#762a83", RED]
HOVER = "%{text}<extra></extra>"
_MOST_TICKS = 64


def literal(text: str) -> str:
    """Text that Plotly shows as it is: it would otherwise read tags, links and TeX."""
    visible = text.replace("\n", "\\n").replace("\t", "\\t").replace("\r", "\\r")
    return html.escape(visible, quote=False).replace("$", "&#36;")


def labels_of(view: View, arrays: xr.Dataset, axis: str) -> list[str]:
    texts = [f"{one:g}" if isinstance(one, float) else str(one) for one in arrays[view.labels.get(axis, axis)].values]
    return [literal(text if text.strip(" ") else "·" * len(text)) for text in texts]


def _places(view: View, arrays: xr.Dataset, axis: str) -> list[str]:
    """How the hover names each place on an axis."""
    labels, values = labels_of(view, arrays, axis), arrays[axis].values
    if axis in view.labels and values.dtype.kind == "i":
        return [f"{axis} {value}: {label}" for value, label in zip(values, labels, strict=True)]
    return [f"{axis} {label}" for label in labels]


def axis_of(view: View, arrays: xr.Dataset, axis: str) -> dict[str, Any]:
    """Ticks sit at 0, 1, 2, so that a token that repeats keeps its own column."""
    labels = labels_of(view, arrays, axis)
    step = -(-len(labels) // (_MOST_TICKS if axis in view.labels else _MOST_TICKS // 2))
    return {
        "title": literal(view.axis_titles.get(axis, axis)),
        "tickvals": list(range(len(labels)))[::step],
        "ticktext": labels[::step],
        "automargin": True,
        "showline": True,
        "mirror": True,
    }


def hover_texts(view: View, arrays: xr.Dataset, axes: list[str]) -> np.ndarray:
    value, *bounds = (arrays[name].transpose(*axes).values for name in (view.value, *view.interval))
    places = [_places(view, arrays, axis) for axis in axes]
    texts = np.empty(value.shape, dtype=object)
    for at in np.ndindex(value.shape):
        lines = [names[index] for names, index in zip(places, at, strict=True)]
        lines.append(
            "not measured" if np.isnan(value[at]) else f"{literal(view.value.replace('_', ' '))} <b>{value[at]:.3f}</b>"
        )
        if bounds and np.isfinite(bounds[0][at]):
            lines.append(f"95% interval {bounds[0][at]:.3f} to {bounds[1][at]:.3f}")
        texts[at] = "<br>".join(lines)
    return texts
