"""The analyzers' side of attribution graphs: where a model has nodes, and the jobs that measure them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from mechdx.core.errors import MechdxError
from mechdx.core.sites import Site
from mechdx.engine.attribution import Contrast, Floats
from mechdx.engine.inputs.pairs import Pair
from mechdx.engine.job_types import JobOptions
from mechdx.engine.module_sites import module_site

if TYPE_CHECKING:
    from mechdx.engine.checked_model import CheckedModel
    from mechdx.engine.worker.attribution.types import Node, NodeSite, RuledModules, Subgraph
    from mechdx.engine.worker.types import Layout

Method = Literal["ig", "relp", "gradient"]


class NodeEffects(NamedTuple):
    """What some nodes do to one case's score. Each effect is a drop: positive if the node raises the score."""

    estimate: Floats
    exact: Floats
    activation: Floats
    """Of a unit: its clean value, or at all positions the largest in size."""
    direct: Floats
    """As [source, target]. The last target is the score itself."""


def node_sites(layout: Layout, layers: Sequence[int]) -> list[NodeSite]:
    """Return the sites that hold nodes, in the order of execution: the tokens, and each layer's units and error term.

    A layer's units are its features, or else its neurons, or else its experts. Its error term is whatever else they
    leave in the site that they write. Neurons leave nothing.
    """
    found: list[NodeSite] = [{"site": (0, "resid_pre"), "kind": "token"}]
    for index in layers:
        sites = layout["layers"][index]["sites"]
        if "features" in sites:
            if layout.get("edits", {}).get((index, "features")):
                raise MechdxError(
                    f"The features of layer {index} are edited, so they no longer follow from the nodes below them. "
                    "Draw the graph of the model with `Splice` alone."
                )
            found.append({"site": (index, "features"), "kind": "feature"})
            found.append({"site": (index, sites["features"]["writes"]), "kind": "error", "units": (index, "features")})
        elif "neurons" in sites:
            found.append({"site": (index, "neurons"), "kind": "neuron"})
        elif "experts" in sites and "mlp_out" in sites:
            found.append({"site": (index, "experts"), "kind": "expert"})
            found.append({"site": (index, "mlp_out"), "kind": "error", "units": (index, "experts")})
        elif "mlp_out" in sites:
            found.append({"site": (index, "mlp_out"), "kind": "error"})
    if not any(map(holds_units, found)):
        raise MechdxError(
            "None of these layers has neurons, experts or features, so a graph would have no nodes. `circuit` finds "
            "one of heads and whole MLPs."
        )
    return found


def holds_units(holder: NodeSite) -> bool:
    """Return whether a site's nodes are neurons, features or experts, and not whole vectors."""
    from mechdx.engine.worker.attribution.nodes import WHOLE_VECTORS

    return holder["kind"] not in WHOLE_VECTORS


def ruled_modules(model: CheckedModel) -> list[RuledModules] | str:
    """Make sites of the modules that relevance rules apply to, and return them by layer; or why they cannot apply."""
    from mechdx.engine.worker.attribution.relevance_rules import find_ruled_modules

    if "stack" in model.layout:
        return "they end in the final norm and the output head of a decoder-only model"
    rules: list[RuledModules] = model.execute(find_ruled_modules)
    for index, (layer, modules) in enumerate(zip(model.layout["layers"], rules, strict=True)):
        if not modules["norms"]:
            return f"layer {index} has no module that computes a layer norm or an RMS norm"
        if "neurons" in layer["sites"] and len(modules["activations"]) != 1:
            return f"the activation of layer {index}'s neurons is not one module of its own"
    try:
        for name in _site_names(rules):
            module_site(model, Site(name))
    except MechdxError as error:
        return str(error).rstrip(".")
    return rules


def _site_names(rules: list[RuledModules]) -> list[str]:
    paths = dict.fromkeys(path for modules in rules for path in (*modules["norms"], *modules["activations"]))
    return [f"{path}.{side}" for path in paths for side in ("input", "output")]


@dataclass(frozen=True, kw_only=True)
class NodeContrast(Contrast):
    """Runs pairs of equal length through the jobs of an attribution graph."""

    node_sites: list[NodeSite]
    by_position: bool
    midpoints: int
    """The steps of integrated gradients; 0 for one gradient, in the clean run."""
    rules: list[RuledModules] | None
    """The relevance rules that this one gradient follows, if any."""

    def node_scores(self, pairs: Sequence[Pair], pool: list[Node] | None = None) -> list[Floats]:
        """Return every node's estimated effect, summed over the pairs: for each site, [position, unit].

        With a `pool`, integrated gradients are taken with all other units ablated.
        """
        from mechdx.engine.worker.attribution.nodes import score_nodes

        totals: list[Floats] = [np.zeros(())] * len(self.node_sites)
        options = self._options if pool is None else {**self._options, "pool": pool}
        for _, _, out in self._run(score_nodes, pairs, options, self._names):
            if parts := out.pop("node_scores", None):  # a job's sum is taken with the first of its pairs
                totals = [total + part.numpy() for total, part in zip(totals, parts, strict=True)]
        return totals

    def subgraphs(self, pairs: Sequence[Pair], subgraphs: list[Subgraph]) -> Iterator[Floats]:
        """Yield each pair's clean score, and then its score under each subgraph."""
        from mechdx.engine.worker.attribution.nodes import run_subgraphs

        for _, case, _ in self._run(run_subgraphs, pairs, {**self._options, "subgraphs": subgraphs}, self._names):
            yield np.delete(np.mean(case["circuits"], axis=0), 1)

    def node_effects(self, pairs: Sequence[Pair], nodes: list[Node]) -> Iterator[NodeEffects]:
        """Yield each pair's effects of these nodes, which are sorted."""
        from mechdx.engine.worker.attribution.node_patches import patch_nodes

        for _, case, _ in self._run(patch_nodes, pairs, {**self._options, "nodes": nodes}, self._names):
            yield NodeEffects(*(case[name].double().numpy() for name in NodeEffects._fields))

    @property
    def _options(self) -> JobOptions:
        return {name: getattr(self, name) for name in ("node_sites", "by_position", "midpoints", "rules")}

    @property
    def _names(self) -> list[str]:
        """The checks that the jobs rest on."""
        of_rules = [*_site_names(self.rules), "unembed"] if self.rules else []
        return [*dict.fromkeys(holder["site"][1] for holder in self.node_sites), "gradients", *of_rules]
