"""Cheap estimates of what exact patches would give: by gradients, and by a head's direct path to the logits."""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

import torch

from mechdx.engine.worker.attention import to_device
from mechdx.engine.worker.attribution.head_outputs import head_reads, head_writes
from mechdx.engine.worker.attribution.paired_runs import count_passes, gradients, joined, needs_logits, paired_batches
from mechdx.engine.worker.edits import FRAME, carry
from mechdx.engine.worker.executor import apply
from mechdx.engine.worker.scores import from_logits, score_of
from mechdx.engine.worker.sites import final_norm, unembed
from mechdx.engine.worker.sweep.batches import with_embedding_std

if TYPE_CHECKING:
    from jaxtyping import Float
    from torch import Tensor

    from mechdx.engine.worker.attribution.types import AttributionOutput, AttributionSettings, CaseResult, PairBatch
    from mechdx.engine.worker.types import Actions, Advance, Envoy, JobCase, Layout, PassOutput, SiteKey


def attribute(
    root: Envoy, layout: Layout, cases: list[JobCase], settings: AttributionSettings, advance: Advance | None = None
) -> AttributionOutput:
    """Estimate each case's patches as (clean − corrupted) · gradient, by [site, clean position, head].

    The estimate is NaN at a position with no counterpart.
    """
    cases, embedding_std = with_embedding_std(root, layout, cases, settings)
    reads: Actions = {site: [{"op": "read"}] for site in settings["sites"]}
    results: list[CaseResult] = []
    passes = 0
    with torch.no_grad():
        for batch in paired_batches(root, layout, cases, settings, reads, results, advance):
            estimates = _patch_estimates(root, layout, batch, settings)
            _add_estimates(batch, estimates if settings["by_position"] else _over_positions(estimates))
            passes += count_passes(batch)
    return {"cases": results, "passes": passes, "embedding_std": embedding_std}


def _patch_estimates(
    root: Envoy, layout: Layout, batch: PairBatch, settings: AttributionSettings
) -> Float[Tensor, "row site position head"]:
    sites = settings["sites"]
    cut = batch["cut"]
    length = batch["rows"][0]["clean"]["length"]
    stretches = batch["rows"][0]["case"]["align"] or [(0, 0, length - cut)]
    in_clean = [start + offset for start, _, size in stretches for offset in range(size)]
    in_corrupted = [start + offset for _, start, size in stretches for offset in range(size)]
    in_differentiated = in_corrupted if settings["direction"] == "denoising" else in_clean
    clean, corrupted = batch["sides"]["clean"]["reads"], batch["sides"]["corrupted"]["reads"]

    sums: dict[int, Tensor] = {}
    for slopes_at, _ in gradients(root, layout, batch, settings):
        for index, site in enumerate(sites):
            slope = slopes_at[site]
            gap = (
                clean[site][:, to_device(in_clean, slope)].float() - corrupted[site][:, to_device(in_corrupted, slope)]
            )
            products = (gap * slope[:, to_device(in_differentiated, slope)]).sum(-1)
            sums[index] = sums.get(index, 0) + products.reshape(*gap.shape[:2], -1) / batch["steps"]
    estimates = torch.full((len(batch["rows"]), len(sites), length, _most_heads(layout, sites)), torch.nan)
    for index, summed in sums.items():
        n_heads = summed.shape[-1]
        estimates[:, index, :cut, :n_heads] = 0  # the two runs are the same there
        estimates[:, index, [cut + position for position in in_clean], :n_heads] = summed.cpu()
    return estimates


def _most_heads(layout: Layout, sites: list[SiteKey]) -> int:
    return max(layout["layers"][index]["sites"][name].get("heads", 1) for index, name in sites)


def slopes(
    root: Envoy, layout: Layout, cases: list[JobCase], settings: AttributionSettings, advance: Advance | None = None
) -> AttributionOutput:
    """Estimate the derivative of each case's score by a factor on a head's output, as [site, head]."""
    # The clean input stands on both sides, since only the gradient is needed.
    cases = [{**case, "runs": [{"input": 0}, {"input": 0}], "draws": 1, "cut": 0} for case in cases]
    sites = settings["sites"]
    reads: Actions = {site: [{"op": "read"}] for site in sites}
    results: list[CaseResult] = []
    passes = 0
    with torch.no_grad():
        for batch in paired_batches(root, layout, cases, {**settings, "steps": 1}, reads, results, advance):
            slopes_at, values = batch["first_step"]
            shape = (len(batch["rows"]), len(sites), _most_heads(layout, sites))
            estimates = torch.full(shape, torch.nan, device=slopes_at[sites[0]].device)
            for index, site in enumerate(sites):
                summed = (values[site].float() * slopes_at[site]).sum((1, -1)).reshape(len(estimates), -1)
                estimates[:, index, : summed.shape[-1]] = summed
            _add_estimates(batch, estimates.cpu())
            passes += count_passes(batch)
    return {"cases": results, "passes": passes, "embedding_std": settings["embedding_std"]}


def direct_effects(
    root: Envoy, layout: Layout, cases: list[JobCase], settings: AttributionSettings, advance: Advance | None = None
) -> AttributionOutput:
    """Estimate each head's direct effect on each case, as [chosen layer, head].

    That is how far the clean score falls when the head's corrupted-minus-clean output is added to the final residual,
    past every later MLP.
    """
    cases, embedding_std = with_embedding_std(root, layout, cases, settings)
    reads = joined(
        *(head_reads(layout["layers"][index], index) for index in settings["layers"]),
        {(len(layout["layers"]) - 1, "resid_post"): [{"op": "read"}]},
    )
    results: list[CaseResult] = []
    passes = 0
    with torch.no_grad():
        for batch in paired_batches(root, layout, cases, settings, reads, results, advance):
            _add_estimates(batch, apply(root, _direct_drops, root, layout, batch, settings["layers"]))
            passes += count_passes(batch)
    return {"cases": results, "passes": passes, "embedding_std": embedding_std}


def _direct_drops(root: Envoy, layout: Layout, batch: PairBatch, layers: list[int]) -> Float[Tensor, "row layer head"]:
    """Do the work of `direct_effects` for one batch, inside a trace."""
    rows = batch["rows"]
    run = rows[0]["clean"]
    clean, corrupted = (
        {site: value[:, -run["scored"] :] for site, value in batch["sides"][side]["reads"].items()}
        for side in ("clean", "corrupted")
    )
    n_layers = len(layout["layers"])
    final = clean[n_layers - 1, "resid_post"]
    most_heads = max(layout["layers"][index]["sites"]["heads"]["heads"] for index in layers)
    drops = torch.full((len(rows), len(layers), most_heads), torch.nan, device=final.device)
    for place, index in enumerate(layers):
        writes = head_writes(root, layout["layers"][index], index, corrupted, clean, None)
        n_heads = len(writes)
        for site in _sites_after_heads(index, n_layers):  # standing edits on the way act on each head's part too
            carry(layout, writes, site, run["inputs"].get(FRAME), run["length"])
        moved = (final + writes.to(final.device)).to(final.dtype).transpose(0, 1)
        out: PassOutput = {"hidden": final_norm(root, layout, moved.flatten(0, 1))}
        one_by_one = "positions" in rows[0]["aim"]  # the logits of many positions are too large to hold for all heads
        if needs_logits(rows) and not one_by_one:
            out["logits"] = unembed(root, layout, out["hidden"])
        for number, row in enumerate(rows):
            own = slice(number * n_heads, (number + 1) * n_heads)
            if one_by_one:
                logits = (unembed(root, layout, hidden) for hidden in out["hidden"][own].split(1))
                scores = torch.cat([from_logits(row["aim"], of_head) for of_head in logits])
            else:
                scores = score_of(root, layout, row["aim"], out, own)
            drops[number, place, :n_heads] = cast("float", row["result"]["runs"][0]) - scores
    return drops.cpu()


def _sites_after_heads(index: int, n_layers: int) -> list[SiteKey]:
    """Return the sites that the output of layer `index`'s heads passes on its direct path to the logits."""
    later = [(layer, name) for layer in range(index + 1, n_layers) for name in ("resid_pre", "resid_mid", "resid_post")]
    return [(index, "attn_out"), (index, "resid_mid"), (index, "resid_post"), *later]


def _over_positions(total: Float[Tensor, "row site position head"]) -> Float[Tensor, "row site 1 head"]:
    """Return the sum over the positions; NaN where all are NaN."""
    return total.nansum(2, keepdim=True).masked_fill(total.isnan().all(2, keepdim=True), torch.nan)


def _add_estimates(batch: PairBatch, estimates: Tensor) -> None:
    """Add each row's estimate to its case's, which is the mean over the case's corruptions."""
    for row, estimate in zip(batch["rows"], estimates, strict=True):
        row["result"]["estimate"] = row["result"].get("estimate", 0) + estimate / row["case"]["draws"]
