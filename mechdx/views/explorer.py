"""The data of the graph explorer, whose script is `templates/explorer.js`."""

from __future__ import annotations

from typing import Any

import numpy as np
import xarray as xr

from mechdx.core.errors import MechdxError
from mechdx.views.axes import read, texts_of
from mechdx.views.examples import shaded_passages
from mechdx.views.packing import rounded
from mechdx.views.spec import View


def explorer(view: View, arrays: xr.Dataset) -> dict[str, Any]:
    """Return the nodes with their examples, and the edges from the strongest to the weakest."""
    node, edge = view.axes
    columns = {name: texts_of(arrays, f"node_{name}", [node]).tolist() for name in ("label", "kind", "token")}
    columns |= {name: read(arrays, f"node_{name}", [node]).astype(int).tolist() for name in ("layer", "position")}
    columns |= {name: rounded(read(arrays, f"node_{name}", [node])) for name in ("effect", "exact")}
    if "node_promotes" in arrays.variables:
        columns["promotes"] = texts_of(arrays, "node_promotes", [node]).tolist()
    if "example_token" in arrays.variables:
        others = [str(axis) for axis in arrays["example_token"].dims if axis != node]
        columns["examples"] = shaded_passages(arrays, [node, *others])
    nodes = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]

    ends = np.stack([read(arrays, name, [edge]).astype(int) for name in ("edge_from", "edge_to")], 1)
    if ends.size and not 0 <= ends.min() <= ends.max() < len(nodes):
        raise MechdxError(f"The graph {view.name!r} has an edge to a node that is not among its {len(nodes)}.")
    weights = read(arrays, view.value, [edge]).astype(float)
    order = np.argsort(-np.abs(weights), kind="stable")
    order = order[np.isfinite(weights[order])]
    edges = [[*pair, weight] for pair, weight in zip(ends[order].tolist(), rounded(weights[order]), strict=True)]
    return {"nodes": nodes, "edges": edges}
