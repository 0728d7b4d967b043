"""The kept nodes of an attribution graph, patched one by one: their exact effects, and their direct ones.

For its direct effects a node is set to its baseline while every later node is held at its clean value. So the change
travels only through the residual and the mixers. What it would have done to another node is read there, and is
multiplied by the score's gradient at that node. What it does to the score itself needs no gradient.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

import torch

from mechdx.engine.worker.attention import to_device
from mechdx.engine.worker.attribution.nodes import WHOLE_VECTORS, baselines, node_estimates, node_reads, slopes_under
from mechdx.engine.worker.attribution.paired_runs import count_passes, joined, needs_logits, paired_batches
from mechdx.engine.worker.executor import forward
from mechdx.engine.worker.scores import score_of
from mechdx.engine.worker.sweep.batches import after_prefix, in_batches, with_embedding_std

if TYPE_CHECKING:
    from typing import TypedDict

    from jaxtyping import Float
    from torch import Tensor

    from mechdx.engine.worker.attribution.types import (
        AttributionOutput,
        AttributionSettings,
        CaseResult,
        Gradients,
        Node,
        PairBatch,
    )
    from mechdx.engine.worker.types import Actions, Advance, Envoy, JobCase, Layout, Pass, Reads, SiteKey

    class Patched(TypedDict):
        """One row of a batch, whose nodes are patched. Its values are by site, as [position, unit]."""

        batch: PairBatch
        index: int
        clean: Reads
        baseline: Reads
        slopes: Gradients


def patch_nodes(
    root: Envoy, layout: Layout, cases: list[JobCase], settings: AttributionSettings, advance: Advance | None = None
) -> AttributionOutput:
    """Give each case the `estimate`, the `exact` effect and the `direct` effects of each of the `nodes`."""
    cases, embedding_std = with_embedding_std(root, layout, cases, settings)
    starts: Actions = {(index, "resid_pre"): [{"op": "read"}] for index in range(len(layout["layers"]))}
    results: list[CaseResult] = []
    passes = 0
    with torch.no_grad():
        for batch in paired_batches(root, layout, cases, settings, starts | node_reads(settings), results, advance):
            estimates = node_estimates(root, layout, batch, settings)
            baseline = baselines(batch, settings)
            slopes = slopes_under(root, layout, batch, {}, list(baseline))
            passes += count_passes(batch) + max(settings["midpoints"], 1) + 1
            for index, row in enumerate(batch["rows"]):
                patched: Patched = {
                    "batch": batch,
                    "index": index,
                    "clean": _row_of(batch["sides"]["clean"]["reads"], index),
                    "baseline": _row_of(baseline, index),
                    "slopes": _row_of(slopes, index),
                }
                parts = [_effects(root, layout, settings, patched, nodes) for nodes in _node_batches(batch, settings)]
                passes += 2 * len(parts)
                own = [estimates[holder][index, max(position, 0), unit] for holder, position, unit in settings["nodes"]]
                result, draws = row["result"], row["case"]["draws"]
                result["estimate"] = result.get("estimate", 0) + torch.stack(own) / draws
                result["exact"] = result.get("exact", 0) + torch.cat([exact for exact, _ in parts]) / draws
                result["direct"] = result.get("direct", 0) + torch.cat([direct for _, direct in parts]) / draws
    return {"cases": results, "passes": passes, "embedding_std": embedding_std}


def _row_of(values: Reads, index: int) -> Reads:
    return {site: value[index] for site, value in values.items()}


def _node_batches(batch: PairBatch, settings: AttributionSettings) -> list[list[Node]]:
    """Return the nodes in batches that fit the budget. Each node takes a row."""
    run = batch["rows"][0]["clean"]
    sizes = settings["bytes"]
    tokens = run["length"] - batch["cut"]
    size = tokens * (sizes["token"] + run["length"] * sizes["pair"]) + run["length"] * sizes["cached"] + sizes["row"]
    return list(in_batches(settings["nodes"], size + run["scored"] * sizes["logits"], tokens, settings))


def _effects(
    root: Envoy, layout: Layout, settings: AttributionSettings, patched: Patched, sources: list[Node]
) -> tuple[Float[Tensor, "source"], Float[Tensor, "source target"]]:
    """Return some nodes' exact effects, and their direct effects on all nodes and then on the score.

    Where rows share a pass, an unpatched one goes first, and the others are measured from it. That cancels what
    batches of another shape round differently.
    """
    row = patched["batch"]["rows"][patched["index"]]
    first = int("share_batches" in settings["shortcuts"])
    plan = _plan(settings, patched, sources, first)
    patches = _patches(settings, patched, sources, first)
    arriving = torch.zeros(first + len(sources), len(settings["nodes"]) + 1)
    holds = _holds(settings, patched, sources, first, arriving)
    exact, arriving[:, -1] = (
        row["clean_score"] - score_of(root, layout, row["aim"], out, slice(None)).cpu()
        for out in (
            forward(root, layout, {**plan, "actions": actions}) for actions in (patches, joined(holds, patches))
        )
    )
    if first:
        exact, arriving = exact[1:] - exact[0], arriving[1:] - arriving[0]
    is_later = torch.tensor([[target[0] > source[0] for target in settings["nodes"]] + [True] for source in sources])
    return exact, arriving * is_later


def _plan(settings: AttributionSettings, patched: Patched, sources: list[Node], first: int) -> Pass:
    """Return a pass with `first` unpatched rows and a row for each source. Each row starts at its own layer."""
    batch = patched["batch"]
    row = batch["rows"][patched["index"]]
    run = row["clean"]
    plan: Pass = {"entry": run["entry"], "inputs": run["inputs"], "scored": run["scored"]}
    plan["unembed"] = needs_logits([row])
    if batch["cut"]:
        prefix = batch["sides"]["clean"]["plan"]["cache"]
        cache_rows = torch.full((first + len(sources),), patched["index"])
        plan = {**plan, **after_prefix(run["inputs"], batch["cut"], run["length"], prefix, cache_rows)}
    if first:
        skips = "skip_layers" in settings["shortcuts"]
        layers = [settings["node_sites"][holder]["site"][0] if skips else 0 for holder, _, _ in sources]
        plan["joins"] = {}
        for layer in (layers[0], *layers):
            plan["joins"].setdefault(layer, []).append(patched["clean"][layer, "resid_pre"])
    return plan


def _patches(settings: AttributionSettings, patched: Patched, sources: list[Node], first: int) -> Actions:
    """Return the actions that set each source to its baseline in its own row.

    An error term is a site less its units' part. So the whole site is moved, and the units as far the other way.
    """
    cut = patched["batch"]["cut"]
    actions: Actions = {}
    for row, (index, position, unit) in enumerate(sources, first):
        holder = settings["node_sites"][index]
        if 0 <= position < cut:  # the two runs are the same there
            continue
        at = slice(None) if position < 0 else position - cut
        part = (at, slice(None) if holder["kind"] in WHOLE_VECTORS else unit)
        moves = [(holder["site"], -1), *([(holder["units"], 1)] if "units" in holder else [])]
        for site, sign in moves:
            gap = patched["clean"][site][part].float() - patched["baseline"][site][part]
            actions.setdefault(site, []).append({"op": "call", "function": partial(_add, (row, *part), sign * gap)})
    return actions


def _add(part: tuple[int | slice, ...], step: Tensor, target: Tensor) -> None:
    target[part] += step


def _holds(
    settings: AttributionSettings, patched: Patched, sources: list[Node], first: int, arriving: Tensor
) -> Actions:
    """Return the actions that note in `arriving` what reaches each node, and hold it, in the rows of earlier nodes."""
    holders = settings["node_sites"]
    cut = patched["batch"]["cut"]
    actions: Actions = {}
    for index, holder in enumerate(holders):
        # A source's own units are not held against it, and neither is the site that they write.
        n_earlier = sum(source < index and holders[source]["site"] != holder.get("units") for source, _, _ in sources)
        if not n_earlier:
            continue
        targets = {
            number: (position - cut if position >= 0 else -1, unit)
            for number, (own, position, unit) in enumerate(settings["nodes"])
            if own == index and not 0 <= position < cut
        }
        is_whole = holder["kind"] in WHOLE_VECTORS
        hold = partial(_hold, patched, holder["site"], is_whole, targets, arriving[: first + n_earlier])
        actions[holder["site"]] = [{"op": "call", "function": hold}]
    return actions


def _hold(
    patched: Patched,
    site: SiteKey,
    is_whole: bool,
    targets: dict[int, tuple[int, int]],
    arriving: Tensor,
    value: Tensor,
) -> None:
    """Note the first rows' (clean − value) · gradient at the targets, and give those rows their clean value."""
    rows = value[: len(arriving)]
    if targets:
        positions, units = (to_device(list(part), value) for part in zip(*targets.values(), strict=True))
        columns = slice(None) if is_whole else units
        products = (patched["clean"][site][:, columns].float() - rows[..., columns]) * patched["slopes"][site][
            :, columns
        ]
        if is_whole:
            products = products.sum(-1, keepdim=True).expand(-1, -1, len(targets))
        with_total = torch.cat([products, products.sum(1, keepdim=True)], 1)  # which position -1 then picks
        arriving[:, list(targets)] = with_total[:, positions, torch.arange(len(targets), device=value.device)].cpu()
    rows.copy_(patched["clean"][site])
