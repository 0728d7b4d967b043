"""Results with interactive views, made from arrays alone."""

import numpy as np
import pandas as pd
import xarray as xr

from mechdx.results.result import Result
from mechdx.views.spec import View

HOSTILE = "</script><img src=//x.invalid onerror=alert(1)>'\"&amp;$x$"
WORDS = ["The", " war", " lasted", " from", " the", " year", " 17", "32", " to", " the", " year", " 17"]


def result_of(view, arrays):
    table = pd.DataFrame({"id": ["0"], "status": ["ok"]})
    return Result(analyzer="made", finding="Made up.", summary={}, table=table, arrays=arrays, views=[view])


def graph(n_neurons=200, n_edges=3000, words=WORDS, label="{}.{}".format, title="A graph"):
    """Tokens, neurons that crowd at the last position, an error term and the answer. Edges lead upwards."""
    rng = np.random.default_rng(0)
    last = len(words) - 1
    layers = np.sort(rng.choice([0, 1, 2, 5, 7, 8, 8, 9, 9, 10, 10, 10, 11], n_neurons))
    nodes = [(word, "token", -1, position) for position, word in enumerate(words)]
    for index, layer in enumerate(layers):
        nodes.append(
            (label(layer, 1000 + index), "neuron", layer, last if layer > 6 else rng.integers(last // 2, last))
        )
    nodes += [("error 11", "error", 11, -1), ("33", "answer", 12, last)]
    labels, kinds, depths, positions = map(np.array, zip(*nodes, strict=True))
    pairs = rng.permutation(np.argwhere(depths[:, None] < depths))[:n_edges]
    effect = rng.laplace(0.02, 0.03, len(nodes))
    is_neuron = kinds == "neuron"
    examples = np.where(is_neuron[:, None, None], np.array([words, [*words[:2], *[""] * (last - 1)]]), "")
    arrays = xr.Dataset(
        {
            "node_label": ("node", labels),
            "node_kind": ("node", kinds),
            "node_layer": ("node", depths),
            "node_position": ("node", positions),
            "node_token": ("node", [words[position] if position >= 0 else "" for position in positions]),
            "node_effect": ("node", effect),
            "node_exact": ("node", np.where(is_neuron, 1.1 * effect, np.nan)),
            "node_promotes": ("node", np.where(is_neuron, words[1], "")),
            "edge_from": ("edge", pairs[:, 0]),
            "edge_to": ("edge", pairs[:, 1]),
            "weight": ("edge", rng.laplace(0.2, 0.5, len(pairs)) ** 3),
            "example_token": (("node", "example", "token"), examples),
            "example_activation": (("node", "example", "token"), rng.exponential(1, examples.shape) ** 2),
        }
    )
    view = View(name="graph", kind="explorer", title=title, value="weight", value_label="weight", axes=["node", "edge"])
    return result_of(view, arrays)
