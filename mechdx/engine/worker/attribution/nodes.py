"""The nodes of an attribution graph: every one scored by gradients, and sets of them ablated for real.

A node's *baseline* is its value in the corrupted run, or the value that the case is `given`. A *unit* is a neuron, a
feature or an expert.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

import torch

from mechdx.engine.worker.attention import to_device
from mechdx.engine.worker.attribution.paired_runs import (
    count_passes,
    joined,
    paired_batches,
    row_scores,
    run_tracked,
    score_gradients,
)
from mechdx.engine.worker.attribution.relevance_rules import relevance_gradients
from mechdx.engine.worker.executor import forward
from mechdx.engine.worker.sweep.batches import with_embedding_std, with_given

if TYPE_CHECKING:
    from jaxtyping import Bool, Float
    from torch import Tensor

    from mechdx.engine.worker.attribution.types import (
        AttributionOutput,
        AttributionSettings,
        CaseResult,
        Gradients,
        NodeSite,
        PairBatch,
        Subgraph,
    )
    from mechdx.engine.worker.types import Actions, Advance, Envoy, JobCase, Layout, Reads, SiteKey

WHOLE_VECTORS = ("token", "error")
"""The kinds of node that are no unit."""


def score_nodes(
    root: Envoy, layout: Layout, cases: list[JobCase], settings: AttributionSettings, advance: Advance | None = None
) -> AttributionOutput:
    """Estimate every node's effect, summed over the cases."""
    cases, embedding_std = with_embedding_std(root, layout, cases, settings)
    results: list[CaseResult] = []
    totals = [torch.zeros(())] * len(settings["node_sites"])
    passes = 0
    with torch.no_grad():
        for batch in paired_batches(root, layout, cases, settings, node_reads(layout, settings), results, advance):
            weights = torch.tensor([1 / row["case"]["draws"] for row in batch["rows"]])
            estimates = node_estimates(root, layout, batch, settings)
            totals = [total + torch.tensordot(weights, part, 1) for total, part in zip(totals, estimates, strict=True)]
            passes += count_passes(batch) + max(settings["midpoints"], 1)
    return {"cases": results, "node_scores": totals, "passes": passes, "embedding_std": embedding_std}


def run_subgraphs(
    root: Envoy, layout: Layout, cases: list[JobCase], settings: AttributionSettings, advance: Advance | None = None
) -> AttributionOutput:
    """Score each case under each of the `subgraphs`. What is not ablated is computed anew, from what is."""
    cases, embedding_std = with_embedding_std(root, layout, cases, settings)
    results: list[CaseResult] = []
    passes = 0
    with torch.no_grad():
        for batch in paired_batches(root, layout, cases, settings, node_reads(layout, settings), results, advance):
            plan = batch["sides"]["clean"]["plan"]
            baseline = baselines(batch, settings)
            ablations = (_ablation(batch, settings, baseline, subgraph) for subgraph in settings["subgraphs"])
            outs = (forward(root, layout, {**plan, "actions": actions}) for actions in ablations)
            scores = torch.stack([row_scores(root, layout, batch, out) for out in outs], 1).cpu()
            for row, own in zip(batch["rows"], scores.tolist(), strict=True):
                row["result"].setdefault("circuits", []).append([row["clean_score"], row["corrupted_score"], *own])
            passes += count_passes(batch) + len(settings["subgraphs"])
    return {"cases": results, "passes": passes, "embedding_std": embedding_std}


def node_reads(layout: Layout, settings: AttributionSettings) -> Actions:
    """Return the actions that read every site that holds nodes, and those that dictionaries read."""
    sites = [holder["site"] for holder in settings["node_sites"]]
    sites += [(index, dictionary["reads"]) for index, dictionary in layout.get("dictionaries", {}).items()]
    return {site: [{"op": "read"}] for site in sites}


def baselines(batch: PairBatch, settings: AttributionSettings) -> Reads:
    """Return the baseline of every site that holds nodes."""
    corrupted = {
        holder["site"]: batch["sides"]["corrupted"]["reads"][holder["site"]] for holder in settings["node_sites"]
    }
    if "given" not in batch["rows"][0]["case"]:
        return corrupted
    rows = [
        with_given({site: value[index] for site, value in corrupted.items()}, row["case"]["given"])
        for index, row in enumerate(batch["rows"])
    ]
    return {site: torch.stack([row[site] for row in rows]) for site in corrupted}


def node_estimates(
    root: Envoy, layout: Layout, batch: PairBatch, settings: AttributionSettings
) -> list[Float[Tensor, "row position unit"]]:
    """Return each site's (value − baseline) · gradient; at one position that stands for all, unless `by_position`."""
    clean = batch["sides"]["clean"]["reads"]
    baseline = baselines(batch, settings)
    gaps = {site: clean[site].float() - value for site, value in baseline.items()}
    totals = [torch.zeros(())] * len(settings["node_sites"])
    for unit_gaps, slopes in _slopes(root, layout, batch, settings, baseline):
        for index, holder in enumerate(settings["node_sites"]):
            products = _products(holder, gaps, unit_gaps, slopes)
            totals[index] = totals[index] + (products if settings["by_position"] else products.sum(1, keepdim=True))
    before = batch["cut"] if settings["by_position"] else 0  # the two runs are the same there
    steps = max(settings["midpoints"], 1)
    estimates = [torch.nn.functional.pad(total / steps, (0, 0, before, 0)) for total in totals]
    return [estimate.cpu() for estimate in estimates]  # in a row, so that the device is waited for once


def slopes_under(root: Envoy, layout: Layout, batch: PairBatch, actions: Actions, sites: list[SiteKey]) -> Gradients:
    """Return the score's gradients at `sites`, in the batch's clean run with these actions."""
    out, tracked = run_tracked(root, layout, {**batch["sides"]["clean"]["plan"], "actions": actions}, sites)
    return score_gradients(root, layout, batch, out, tracked)


def _slopes(
    root: Envoy, layout: Layout, batch: PairBatch, settings: AttributionSettings, baseline: Reads
) -> Iterator[tuple[Reads, Gradients]]:
    """Yield the gradients at each step, with the units' distances from their baselines where those are not the clean's.

    Integrated gradients fade all units in together, from the run that ablates them all to the clean one. Each is
    computed from the faded ones below it, so the units' estimates add up to the difference of those two runs.
    """
    sites = list(baseline)
    if settings["rules"]:
        yield {}, relevance_gradients(root, layout, batch, settings["rules"], sites)
    elif not settings["midpoints"]:
        yield {}, slopes_under(root, layout, batch, {}, sites)
    pruning = (
        _ablation(batch, settings, baseline, {"nodes": settings["pool"], "alone": True}) if "pool" in settings else {}
    )
    for step in range(settings["midpoints"]):
        gaps: Reads = {}
        share = (step + 0.5) / settings["midpoints"]
        fading: Actions = {
            site: [{"op": "call", "function": partial(_fade, gaps, site, baseline[site], share)}]
            for site in (holder["site"] for holder in settings["node_sites"] if holder["kind"] not in WHOLE_VECTORS)
        }
        yield gaps, slopes_under(root, layout, batch, joined(pruning, fading), sites)


def _fade(gaps: Reads, site: SiteKey, baseline: Tensor, share: float, units: Tensor) -> None:
    gaps[site] = units.detach().float() - baseline
    units.mul_(share).add_(baseline, alpha=1 - share)


def _products(holder: NodeSite, gaps: Reads, unit_gaps: Reads, slopes: Gradients) -> Float[Tensor, "row position unit"]:
    """Return one step's estimates at a site. An error term's is that of the whole site, less that of its units.

    That holds in the clean run alone, so it is NaN where the units are faded.
    """
    site = holder["site"]
    products: Tensor = (gaps | unit_gaps)[site] * slopes[site]
    if holder["kind"] not in WHOLE_VECTORS:
        return products
    total = products.flatten(2).sum(-1, keepdim=True)
    if "units" in holder and unit_gaps:
        return total * torch.nan
    if "units" in holder:
        total -= (gaps[holder["units"]] * slopes[holder["units"]]).sum(-1, keepdim=True).to(total.device)
    return total


def _ablation(batch: PairBatch, settings: AttributionSettings, baseline: Reads, subgraph: Subgraph) -> Actions:
    """Return the actions that set a subgraph's units to their baselines; or if it is to stand `alone`, all others."""
    actions: Actions = {}
    for index, holder in enumerate(settings["node_sites"]):
        if holder["kind"] in WHOLE_VECTORS:
            continue
        values = baseline[holder["site"]]
        chosen = torch.zeros(batch["cut"] + values.shape[1], values.shape[2], dtype=torch.bool)
        for _, position, unit in (node for node in subgraph["nodes"] if node[0] == index):
            chosen[slice(None) if position < 0 else position, unit] = True
        ablated = to_device(chosen[batch["cut"] :] != subgraph["alone"], values)
        actions[holder["site"]] = [{"op": "call", "function": partial(_replace, ablated, values)}]
    return actions


def _replace(ablated: Bool[Tensor, "position unit"], baseline: Tensor, units: Tensor) -> None:
    units.copy_(torch.where(ablated, baseline, units))
