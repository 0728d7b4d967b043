"""The nodes of an attribution graph: which are kept, what they are called, and which edges between them are drawn."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from mechdx.analyzers.patching._arrays import Variables
from mechdx.core.arrays import padded
from mechdx.core.formatting import listed
from mechdx.core.sites import Site
from mechdx.engine.attribution_graph import holds_units
from mechdx.stats.bootstrap import Floats

if TYPE_CHECKING:
    from mechdx.engine.worker.attribution.types import Node, NodeSite

_MOST_WHOLE_VECTORS = {"token": 32, "error": 24}
"""How many nodes of these kinds a graph has at most."""
_EDGES_A_SIDE = 5
_WEAKEST_EDGE = 1e-4
"""A node keeps this many of its inputs and of its outputs, if they have this share of the strongest edge's weight."""


@dataclass(frozen=True)
class NodeScores:
    """Every node's estimated effect, as a mean over the cases that choose the graph."""

    sites: list[NodeSite]
    scores: list[Floats]
    """For each site, as [position, unit]."""
    by_position: bool

    @cached_property
    def unit_sites(self) -> list[int]:
        """The indices of the sites whose nodes are units."""
        return [index for index, holder in enumerate(self.sites) if holds_units(holder)]

    @property
    def n_units(self) -> int:
        return sum(self.scores[index].size for index in self.unit_sites)

    @property
    def has_errors(self) -> bool:
        return any(holder["kind"] == "error" for holder in self.sites)

    @property
    def noun(self) -> str:
        """What the units are called together, such as "neurons and features"."""
        return listed(list(dict.fromkeys(f"{self.sites[index]['kind']}s" for index in self.unit_sites)))

    def strongest_units(self, n: int, sign: int) -> list[Node]:
        """Return up to `n` units, strongest first: those whose effect has this sign, or with 0 those of either."""
        return self._strongest(self.unit_sites, n, sign)

    def whole_vectors(self) -> list[Node]:
        """Return the strongest tokens and error terms."""
        nodes = []
        for kind, most in _MOST_WHOLE_VECTORS.items():
            nodes += self._strongest([i for i, holder in enumerate(self.sites) if holder["kind"] == kind], most, 0)
        return nodes

    def random_like(self, nodes: Sequence[Node], seed: int) -> list[Node]:
        """Return as many other units, of the same layers and positions, drawn among those with any effect at all."""
        rng = np.random.default_rng(seed)
        drawn: list[Node] = []
        for index, position in sorted({node[:2] for node in nodes}):
            own = [unit for *place, unit in nodes if place == [index, position]]
            others = np.setdiff1d(np.flatnonzero(self.scores[index][max(position, 0)]), own)
            drawn += [(index, position, int(unit)) for unit in rng.permutation(others)[: len(own)]]
        return drawn

    def error_share(self) -> float:
        """Return the error terms' part of all layers' effects. Each layer's units count together, and by size."""
        sizes = np.array([abs(scores.sum()) for scores in self.scores])
        errors = sizes[[holder["kind"] == "error" for holder in self.sites]].sum()
        return float(errors / (errors + sizes[self.unit_sites].sum())) if errors else 0.0

    def by_layer(self) -> tuple[Variables, Variables]:
        """Return the variable `estimate`, of every unit at all positions together, and its coordinates."""
        rows = [self.scores[index].sum(0) for index in self.unit_sites]
        table = padded(rows, dtype=rows[0].dtype)
        layers = [self.sites[index]["site"][0] for index in self.unit_sites]
        return {"estimate": (("layer", "unit"), table)}, {"layer": layers, "unit": np.arange(table.shape[1])}

    def score_of(self, node: Node) -> float:
        index, position, unit = node
        return float(self.scores[index][max(position, 0), unit])

    def site_of(self, node: Node) -> Site | None:
        """Return a node as the site that an edit takes; None for an error term beside units, which is no site."""
        holder = self.sites[node[0]]
        layer, name = holder["site"]
        return None if "units" in holder else Site(name, layer, node[2] if holds_units(holder) else None)

    def label_of(self, node: Node, tokens: Sequence[str]) -> str:
        """Return a node's name, such as "10.2326"; a feature's or an expert's begins with a letter, as "f8.1520"."""
        index, position, unit = node
        kind, (layer, _) = self.sites[index]["kind"], self.sites[index]["site"]
        if kind == "token":
            return tokens[position] if position >= 0 else "prompt"
        return f"error {layer}" if kind == "error" else f"{'' if kind == 'neuron' else kind[0]}{layer}.{unit}"

    def _strongest(self, indices: list[int], n: int, sign: int) -> list[Node]:
        candidates: list[tuple[float, Node]] = []
        for index in indices:
            scores = self.scores[index]
            strengths = np.nan_to_num(sign * scores if sign else np.abs(scores)).ravel()
            for flat in np.argpartition(-strengths, min(n, len(strengths)) - 1)[:n]:
                position, unit = divmod(int(flat), scores.shape[1])
                candidates.append((-strengths[flat], (index, position if self.by_position else -1, unit)))
        return [node for weakness, node in sorted(candidates)[:n] if weakness < 0]


def drawn_edges(direct: Floats) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the sources and targets of each node's strongest edges, and of all edges to the answer."""
    sizes = np.abs(direct)
    among_outputs, among_inputs = ((-sizes).argsort(axis).argsort(axis) < _EDGES_A_SIDE for axis in (1, 0))
    kept = among_outputs | among_inputs
    kept[:, -1] = True
    sources, targets = np.nonzero(kept & (sizes > _WEAKEST_EDGE * sizes.max(initial=0)))
    return sources, targets
