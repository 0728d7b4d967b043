"""The data of the graph explorer, whose script is `templates/explorer.js`."""

from __future__ import annotations

from typing import Any

import numpy as np
import xarray as xr

from mechdx.core.errors import MechdxError
from mechdx.views.axes import read, texts_of
from mechdx.views.spec import View


def explorer(view: View, arrays: xr.Dataset) -> dict[str, Any]:
    """Return the nodes with their examples, and the edges from the strongest to the weakest."""
    node, edge = view.axes
    columns = {name: texts_of(arrays, f"node_{name}", [node]).tolist() for name in ("label", "kind", "token")}
    columns |= {name: read(arrays, f"node_{name}", [node]).astype(int).tolist() for name in ("layer", "position")}
    columns |= {name: _numbers(read(arrays, f"node_{name}", [node])) for name in ("effect", "exact")}
    if "node_promotes" in arrays.variables:
        columns["promotes"] = texts_of(arrays, "node_promotes", [node]).tolist()
    if "example_token" in arrays.variables:
        columns["examples"] = _examples(arrays, node)
    nodes = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]

    ends = np.stack([read(arrays, name, [edge]).astype(int) for name in ("edge_from", "edge_to")], 1)
    if ends.size and not 0 <= ends.min() <= ends.max() < len(nodes):
        raise MechdxError(f"The graph {view.name!r} has an edge to a node that is not among its {len(nodes)}.")
    weights = read(arrays, view.value, [edge]).astype(float)
    order = np.argsort(-np.abs(weights), kind="stable")
    order = order[np.isfinite(weights[order])]
    edges = [[*pair, weight] for pair, weight in zip(ends[order].tolist(), _numbers(weights[order]), strict=True)]
    return {"nodes": nodes, "edges": edges}


def _examples(arrays: xr.Dataset, node: str) -> list[list[dict[str, Any]]]:
    """Return each node's passages, without padding."""
    axes = [node, *(str(axis) for axis in arrays["example_token"].dims if axis != node)]
    tokens = texts_of(arrays, "example_token", axes)
    activations = read(arrays, "example_activation", axes)
    return [
        [
            {"tokens": texts[texts != ""].tolist(), "values": _numbers(values[texts != ""])}
            for texts, values in zip(node_tokens, node_activations, strict=True)
            if (texts != "").any()
        ]
        for node_tokens, node_activations in zip(tokens, activations, strict=True)
    ]


def _numbers(values: np.ndarray) -> list[float | None]:
    """Return the values to five digits, with None for those that JSON cannot hold."""
    return [float(f"{value:.5g}") if np.isfinite(value) else None for value in values.astype(float).tolist()]
