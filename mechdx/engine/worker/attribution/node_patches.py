"""The kept nodes of an attribution graph, patched one by one: their exact effects, and their direct ones.

For its direct effects a node is set to its baseline while every later node is held at its clean value. So the change
travels only through the residual and the mixers. What it would have done to another node is read there, and is
multiplied by the score's gradient at that node. What it does to the score itself needs no gradient.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import torch

from mechdx.engine.worker.attention import to_device
from mechdx.engine.worker.attribution.nodes import WHOLE_VECTORS, baselines, node_estimates, node_reads, slopes_under
from mechdx.engine.worker.attribution.paired_runs import count_passes, fuses, joined, needs_logits, paired_batches
from mechdx.engine.worker.executor import forward
from mechdx.engine.worker.scores import score_of
from mechdx.engine.worker.sweep.batches import after_prefix, grow, in_batches, stacked, with_embedding_std

if TYPE_CHECKING:
    from typing import TypeAlias, TypedDict

    from jaxtyping import Float
    from torch import Tensor

    from mechdx.engine.worker.attribution.types import (
        AttributionOutput,
        AttributionSettings,
        CaseResult,
        Gradients,
        Node,
        NodeSite,
        PairRow,
    )
    from mechdx.engine.worker.types import Actions, Advance, Envoy, JobCase, KVCache, Layout, Pass, Reads, SiteKey

    class Patched(TypedDict):
        """One row of a batch, whose nodes are patched. Its values are by site, as [position, unit]."""

        row: PairRow
        cut: int
        """The position at which the values start."""
        prefix: tuple[KVCache, int]
        """A cache of the positions before that, and which of its rows is this one's."""
        clean: Reads
        baseline: Reads
        slopes: Gradients
        explained: dict[SiteKey | None, Tensor]
        """In the running pass, what has reached a dictionary's features, to be taken off its error term."""

    Arrivals: TypeAlias = list[tuple[dict[int, Node], Float[Tensor, "row position target"]]]
    """For each site, some of its nodes by their numbers, and the (clean − value) · gradient that reached them."""


def patch_nodes(
    root: Envoy, layout: Layout, cases: list[JobCase], settings: AttributionSettings, advance: Advance | None = None
) -> AttributionOutput:
    """Give each case the `estimate`, `exact` effect, `activation` and `direct` effects of each of the `nodes`."""
    cases, embedding_std = with_embedding_std(root, layout, cases, settings)
    reads: Actions = {(index, "resid_pre"): [{"op": "read"}] for index in range(len(layout["layers"]))}
    reads |= node_reads(layout, settings)
    results: list[CaseResult] = []
    passes = 0
    with torch.no_grad():
        for batch in paired_batches(root, layout, cases, settings, reads, results, advance):
            estimates = node_estimates(root, layout, batch, settings)
            baseline = baselines(batch, settings)
            slopes = slopes_under(root, layout, batch, {}, list(baseline))
            passes += count_passes(batch) + max(settings["midpoints"], 1) + 1
            for index, row in enumerate(batch["rows"]):
                patched: Patched = {
                    "row": row,
                    "cut": batch["cut"],
                    "prefix": (batch["sides"]["clean"]["plan"].get("cache"), index),
                    "clean": _row_of(batch["sides"]["clean"]["reads"], index),
                    "baseline": _row_of(baseline, index),
                    "slopes": _row_of(slopes, index),
                    "explained": {},
                }
                exact, direct, n_passes = _all_effects(root, layout, settings, patched)
                passes += n_passes
                own = [estimates[holder][index, max(position, 0), unit] for holder, position, unit in settings["nodes"]]
                result, draws = row["result"], row["case"]["draws"]
                result["estimate"] = result.get("estimate", 0) + torch.stack(own) / draws
                result["activation"] = _activations(settings, patched)
                result["exact"] = result.get("exact", 0) + exact / draws
                result["direct"] = result.get("direct", 0) + direct / draws
    return {"cases": results, "passes": passes, "embedding_std": embedding_std}


def _row_of(values: Reads, index: int) -> Reads:
    return {site: value[index] for site, value in values.items()}


def _activations(settings: AttributionSettings, patched: Patched) -> Float[Tensor, "node"]:
    found = []
    for index, position, unit in settings["nodes"]:
        values = patched["clean"][settings["node_sites"][index]["site"]].flatten(1)[:, unit]
        at = values.abs().argmax() if position < 0 else max(position - patched["cut"], 0)
        found.append(values[at].float().cpu())
    return torch.stack(found)


def _all_effects(
    root: Envoy, layout: Layout, settings: AttributionSettings, patched: Patched
) -> tuple[Float[Tensor, "node"], Float[Tensor, "node target"], int]:
    """Return what `_effects` does for all nodes, and the number of passes that it took."""
    nodes = settings["nodes"]
    run = patched["row"]["clean"]
    sizes = settings["bytes"]
    cuts = [_cut_for(patched, position) for _, position, _ in nodes]
    exact, direct = torch.zeros(len(nodes)), torch.zeros(len(nodes), len(nodes) + 1)
    passes = 0
    for cut in sorted(set(cuts)):
        later = _from_position(root, layout, patched, cut)
        tokens = run["length"] - cut
        per_token = sizes["token"] + 3 * sizes.get("features", 0) + run["length"] * sizes["pair"]
        size = tokens * per_token + run["length"] * sizes["cached"] + sizes["row"] + run["scored"] * sizes["logits"]
        for numbers in in_batches([number for number, own in enumerate(cuts) if own == cut], size, tokens, settings):
            exact[numbers], direct[numbers] = _effects(root, layout, settings, later, [nodes[n] for n in numbers])
            passes += 2
    return exact, direct, passes


def _cut_for(patched: Patched, position: int) -> int:
    """Return where a node's rows start: 1, 4, 16 or more tokens from the end, so that many can share a pass."""
    run = patched["row"]["clean"]
    tokens = run["scored"]
    while run["length"] - tokens > position:
        tokens *= 4
    return max(run["length"] - tokens, patched["cut"]) if run["reusable"] else patched["cut"]


def _from_position(root: Envoy, layout: Layout, patched: Patched, cut: int) -> Patched:
    """Return the row as passes take it that start at a later position."""
    skipped = cut - patched["cut"]
    if not skipped:
        return patched
    clean, baseline, slopes = (
        {site: value[skipped:] for site, value in values.items()}
        for values in (patched["clean"], patched["baseline"], patched["slopes"])
    )
    prefix = grow(root, layout, [patched["row"]["clean"]], None, 0, cut), 0
    return {**patched, "cut": cut, "prefix": prefix, "clean": clean, "baseline": baseline, "slopes": slopes}


def _effects(
    root: Envoy, layout: Layout, settings: AttributionSettings, patched: Patched, sources: list[Node]
) -> tuple[Float[Tensor, "source"], Float[Tensor, "source target"]]:
    """Return some nodes' exact effects, and their direct effects on all nodes and then on the score.

    Where rows share a pass, an unpatched one goes first, and the others are measured from it. That cancels what
    batches of another shape round differently.
    """
    row = patched["row"]
    first = int("share_batches" in settings["shortcuts"])
    plan = _plan(layout, settings, patched, sources, first)
    holders = settings["node_sites"]
    patches: Actions = {}
    held: Actions = {}
    arrivals: Arrivals = []
    for index, holder in enumerate(holders):
        # An error term's site is not held in the rows of its own units, which act through it.
        n_earlier = sum(own < index and holders[own]["site"] != holder.get("units") for own, _, _ in sources)
        holds = _holds(layout, settings, index, patched, first + n_earlier, arrivals) if n_earlier else {}
        rows = {number: node for number, node in enumerate(sources, first) if node[0] == index}
        own_patches = _patches(layout, holder, patched, rows)
        patches, held = joined(patches, own_patches), joined(held, holds, own_patches)
    outs = (forward(root, layout, {**plan, "actions": actions}) for actions in (patches, held))
    scores = [score_of(root, layout, row["aim"], out, slice(None)).cpu() for out in outs]
    arriving = torch.zeros(first + len(sources), len(settings["nodes"]) + 1)
    _enter(arrivals, patched["cut"], arriving)
    exact, arriving[:, -1] = (row["clean_score"] - score for score in scores)
    if first:
        exact, arriving = exact[1:] - exact[0], arriving[1:] - arriving[0]
    is_later = torch.tensor([[target[0] > source[0] for target in settings["nodes"]] + [True] for source in sources])
    return exact, arriving * is_later


def _plan(layout: Layout, settings: AttributionSettings, patched: Patched, sources: list[Node], first: int) -> Pass:
    """Return a pass with `first` unpatched rows and a row for each source. Each row starts at its own layer."""
    row = patched["row"]
    run = row["clean"]
    plan: Pass = {"entry": run["entry"], "inputs": run["inputs"], "scored": run["scored"]}
    plan["unembed"], plan["fuse"] = needs_logits([row]), fuses(settings)
    if patched["cut"]:
        cache, cache_row = patched["prefix"]
        cache_rows = torch.full((first + len(sources),), cache_row)
        plan = {**plan, **after_prefix(run["inputs"], patched["cut"], run["length"], cache, cache_rows)}
    if first:
        skips = "skip_layers" in settings["shortcuts"]
        layers = [settings["node_sites"][holder]["site"][0] if skips else 0 for holder, _, _ in sources]
        if "stack" in layout:  # its rows cannot join a pass midway, and each has inputs of its own
            layers = [layers[0]] * len(sources)
            plan["inputs"] = stacked([run] * (first + len(sources)))
        plan["joins"] = {}
        for layer in (layers[0], *layers):
            plan["joins"].setdefault(layer, []).append(patched["clean"][layer, "resid_pre"])
    return plan


def _patches(layout: Layout, holder: NodeSite, patched: Patched, sources: dict[int, Node]) -> Actions:
    """Return the actions that set each of a site's nodes to its baseline, in the row under which it is listed."""
    cut = patched["cut"]
    actions: Actions = {}
    for site, step in _steps_to_baseline(layout, holder, patched).items() if sources else ():
        for row, (_, position, unit) in sources.items():
            if 0 <= position < cut:  # the two runs are the same there
                continue
            at = slice(None) if position < 0 else position - cut
            part = (at, slice(None) if holder["kind"] in WHOLE_VECTORS else unit)
            actions.setdefault(site, []).append({"op": "call", "function": partial(_add, (row, *part), step[part])})
    return actions


def _steps_to_baseline(layout: Layout, holder: NodeSite, patched: Patched) -> Reads:
    """Return what to add, and where, to take a site's nodes to their baselines.

    An error term is a site less its units' part. So the whole site is moved, and that part is put back.
    """
    clean, site = patched["clean"], holder["site"]
    step = patched["baseline"][site].float() - clean[site]
    if "units" not in holder:
        return {site: step}
    units = holder["units"]
    gap = clean[units].float() - patched["baseline"][units]
    if units[1] != "features":
        return {site: step, units: gap}
    dictionary = layout["dictionaries"][site[0]]
    decoded = dictionary["write"](clean[site[0], dictionary["reads"]][None], clean[site][None], gap[None])[0]
    return {site: step + decoded - clean[site]}


def _add(part: tuple[int | slice, ...], step: Tensor, target: Tensor) -> None:
    target[part] += step


def _holds(
    layout: Layout, settings: AttributionSettings, index: int, patched: Patched, n_rows: int, arrivals: Arrivals
) -> Actions:
    """Return the actions that note what reaches a site's nodes, and hold them, in the first `n_rows` rows.

    Features are held with their error term, at the site that they write. They are encoded where they are read.
    """
    holder = settings["node_sites"][index]
    site = holder["site"]
    own = {number: node for number, node in enumerate(settings["nodes"]) if node[0] == index}
    targets = {number: node for number, node in own.items() if not 0 <= node[1] < patched["cut"]}
    if holder["kind"] == "feature":
        dictionary = layout["dictionaries"][site[0]]
        note = partial(_note_features, patched, site, dictionary["encode"], targets, n_rows, arrivals)
        return {(site[0], dictionary["reads"]): [{"op": "call", "function": note}]}
    return {site: [{"op": "call", "function": partial(_hold, patched, holder, targets, n_rows, arrivals)}]}


def _note_features(
    patched: Patched,
    site: SiteKey,
    encode: Callable[[Tensor], Tensor],
    targets: dict[int, Node],
    n_rows: int,
    arrivals: Arrivals,
    read: Tensor,
) -> None:
    products = (patched["clean"][site] - encode(read[:n_rows])) * patched["slopes"][site]
    patched["explained"][site] = products.sum(-1, keepdim=True)
    _note(products, targets, arrivals)


def _hold(
    patched: Patched, holder: NodeSite, targets: dict[int, Node], n_rows: int, arrivals: Arrivals, value: Tensor
) -> None:
    site = holder["site"]
    rows = value[:n_rows]
    if targets:
        products = (patched["clean"][site].float() - rows).mul_(patched["slopes"][site])
        if holder["kind"] in WHOLE_VECTORS:
            products = products.flatten(2).sum(-1, keepdim=True) - patched["explained"].pop(holder.get("units"), 0)
        _note(products, targets, arrivals)
    rows.copy_(patched["clean"][site])


def _note(products: Float[Tensor, "row position unit"], targets: dict[int, Node], arrivals: Arrivals) -> None:
    """Keep the targets' products. They stay on their device, so that the pass does not wait for it."""
    if targets:
        arrivals.append((targets, products[..., to_device([unit for _, _, unit in targets.values()], products)]))


def _enter(arrivals: Arrivals, cut: int, arriving: Float[Tensor, "row node"]) -> None:
    """Write what reached each target into its column of `arriving`."""
    for targets, products in arrivals:
        own = products.cpu()
        own = torch.cat([own, own.sum(1, keepdim=True)], 1)  # the sum is for the position -1
        positions = [max(position - cut, -1) for _, position, _ in targets.values()]
        arriving[: len(own), list(targets)] = own[:, positions, list(range(len(targets)))]
