"""A clean and a corrupted run side by side, in batches, and the gradients along the straight path between them.

A case is as a sweep takes it, with `draws`, how many of the runs after the first are its corruptions; `align`, if
their lengths differ; and `cut`, the first position at which they can differ. Runs without `has_path`, such as those
of unequal length, take one step. A row is one corruption of one case.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

import torch

from mechdx.engine.worker.edits import FRAME
from mechdx.engine.worker.executor import decoder_inputs, forward
from mechdx.engine.worker.scores import aim, score_of
from mechdx.engine.worker.stacks import ENCODER_OUTPUT
from mechdx.engine.worker.sweep.batches import (
    after_prefix,
    chunks,
    group_runs,
    grow,
    in_batches,
    input_routes,
    noise_actions,
    stacked,
    start_runs,
)

if TYPE_CHECKING:
    from jaxtyping import Float
    from torch import Tensor

    from mechdx.engine.worker.attribution.types import AttributionSettings, CaseResult, Gradients, PairBatch, PairRow
    from mechdx.engine.worker.types import (
        Actions,
        Advance,
        Envoy,
        JobCase,
        Layout,
        Pass,
        PassOutput,
        Reads,
        Run,
        SiteKey,
    )


def paired_batches(
    root: Envoy,
    layout: Layout,
    cases: list[JobCase],
    settings: AttributionSettings,
    reads: Actions,
    results: list[CaseResult],
    advance: Advance | None,
) -> Iterator[PairBatch]:
    """Yield batches whose clean and corrupted sides have been run with these `reads`.

    `results` gets an entry for each case, with its runs' scores and the tokens scored. A batch's values are let go
    when the next is asked for.
    """
    shortcuts = settings["shortcuts"]
    for chunk in chunks(cases, settings):
        rows: list[PairRow] = []
        for case in chunk:
            clean, *corruptions = start_runs(root, layout, case, shortcuts)
            result: CaseResult = {"runs": [None] * len(case["runs"])}
            results.append(result)
            rows += [
                {"case": case, "result": result, "run": index, "clean": clean, "corrupted": corrupted}
                for index, corrupted in enumerate(corruptions, 1)
            ]
        for group in _group_rows(rows, "share_batches" in shortcuts):
            cut = _shared_prefix(layout, group)
            length = max(group[0]["clean"]["length"], group[0]["corrupted"]["length"])
            size = _row_bytes(layout, settings, length, cut, group[0]["clean"]["scored"])
            for batch_rows in in_batches(group, size, length - cut, settings):
                batch = _run_both(root, layout, batch_rows, cut, settings, reads)
                if _is_draw(batch_rows[0]):
                    yield batch
                batch["sides"].clear()
                batch.pop("first_step", None)
                if advance:
                    advance(sum(1 / (len(row["case"]["runs"]) - 1) for row in batch_rows) / len(cases))


def count_passes(batch: PairBatch) -> int:
    """Return how many forward passes a batch takes, with those of `gradients`."""
    prefix_passes = 1 if batch["cut"] else 0
    gradient_passes = batch["steps"] if batch["steps"] > 1 else 0
    return 2 + prefix_passes + gradient_passes


def _is_draw(row: PairRow) -> bool:
    """Return whether the row is a real corruption. The runs after those only show what rounding does."""
    return row["run"] <= row["case"]["draws"]


def gradients(
    root: Envoy, layout: Layout, batch: PairBatch, settings: AttributionSettings, also_read: Sequence[SiteKey] = ()
) -> Iterator[tuple[Gradients, Reads]]:
    """Yield the score's gradients, and the values at `also_read`, at each of the batch's `steps` midpoints.

    A single step has been taken already, in the corrupted run itself, or for "noising" in the clean one.
    """
    if batch["steps"] == 1:
        yield batch["first_step"]
        return
    sites = settings["sites"]
    encoded = _encoder_outputs(root, layout, batch)
    for step in range(batch["steps"]):
        share = (step + 0.5) / batch["steps"]
        moves = _towards_corrupted(batch, share)
        actions = joined(moves, {site: [{"op": "read"}] for site in also_read})
        plan: Pass = {**batch["sides"]["clean"]["plan"], "actions": actions}
        if encoded:
            plan["inputs"] = {**plan["inputs"], ENCODER_OUTPUT: encoded[0].lerp(encoded[1], share)}
        out, tracked = run_tracked(root, layout, plan, sites)
        yield score_gradients(root, layout, batch, out, tracked), out["reads"]


def run_tracked(
    root: Envoy, layout: Layout, plan: Pass, sites: list[SiteKey]
) -> tuple[PassOutput, list[tuple[SiteKey, Tensor]]]:
    """Run a pass. Return its output, and the values at `sites`, by which its score can be differentiated."""
    keeping: Actions = {site: [{"op": "keep", "as": (*site, "kept")}] for site in sites}
    # A pattern cannot be handed out once it has been read, since the attention call has then returned.
    patterns = {site: keeping.pop(site) for site in sites if site[1].endswith("pattern")}
    actions = joined(patterns, plan["actions"], keeping)
    out = forward(root, layout, {**plan, "actions": actions, "gradients": bool(sites)})
    tracked = [(site, out["reads"].pop((*site, "kept"))) for site in sites]
    return {**out, "reads": {site: value.detach() for site, value in out["reads"].items()}}, tracked


def score_gradients(
    root: Envoy, layout: Layout, batch: PairBatch, out: PassOutput, tracked: list[tuple[SiteKey, Tensor]]
) -> Gradients:
    """Return the gradient of the summed scores at each tracked value. `tracked` is emptied, to free their memory."""
    with torch.enable_grad():
        total = row_scores(root, layout, batch, out).sum()
    if not total.requires_grad:
        raise ValueError("the metric has no gradient: it must return a tensor computed from the logits")
    sites, values = zip(*tracked, strict=True)
    tracked.clear()
    return dict(zip(sites, torch.autograd.grad(total, values, materialize_grads=True), strict=True))


def row_scores(root: Envoy, layout: Layout, batch: PairBatch, out: PassOutput) -> Float[Tensor, "row"]:
    """Return each row's score in a pass of the batch."""
    return torch.cat([score_of(root, layout, row["aim"], out, [index]) for index, row in enumerate(batch["rows"])])


def joined(*parts: Actions) -> Actions:
    """Return the actions of all `parts`, in that order at each site."""
    actions: Actions = {}
    for part in parts:
        for site, site_actions in part.items():
            actions.setdefault(site, []).extend(site_actions)
    return actions


def _group_rows(rows: list[PairRow], share: bool) -> list[list[PairRow]]:
    """Return the rows in groups that can share a batch; or without `share`, each alone."""
    if not share:
        return [[row] for row in rows]
    clean_groups = _group_numbers([row["clean"] for row in rows])
    corrupted_groups = _group_numbers([row["corrupted"] for row in rows])
    groups: dict[tuple[int, int, str, bool, bool], list[PairRow]] = {}
    for row in rows:
        key = (
            clean_groups[id(row["clean"])],
            corrupted_groups[id(row["corrupted"])],
            repr(row["case"]["align"]),
            row["case"].get("has_path", True),
            _is_draw(row),
        )
        groups.setdefault(key, []).append(row)
    return list(groups.values())


def _group_numbers(runs: list[Run]) -> dict[int, int]:
    """Return, by each run's id, the number of its group of runs that can share a batch."""
    return {id(run): number for number, group in enumerate(group_runs(runs, True)) for run in group}


def _shared_prefix(layout: Layout, group: list[PairRow]) -> int:
    """Return how many leading positions can be computed once for both sides.

    Recurrent state is updated in place, which a gradient cannot pass; so only keys and values are reused.
    """
    first = group[0]
    clean = first["clean"]
    only_attention = all(layer["kind"] in ("softmax", "mlp") for layer in layout["layers"])
    if not (only_attention and clean["reusable"]) or layout["sandbox"] or first["case"]["align"]:
        return 0
    if clean["inputs"].get(FRAME) != first["corrupted"]["inputs"].get(FRAME):  # edits may differ at any position
        return 0
    cuts = [row["case"]["cut"] if _is_draw(row) else 0 for row in group]
    return min(clean["length"] - clean["scored"], *cuts)


def _row_bytes(layout: Layout, settings: AttributionSettings, length: int, cut: int, scored: int) -> int:
    """Return the memory that one row takes. A backward pass holds every layer's work at once."""
    sizes = settings["bytes"]
    layer = (length - cut) * (sizes["token"] + length * sizes["pair"]) + length * sizes["cached"] + sizes["row"]
    features = 6 * len(layout.get("dictionaries", {})) * sizes.get("features", 0)
    per_token = sizes.get("ledger", 0) + features
    return int(len(layout["layers"]) * layer + (length - cut) * per_token + 2 * scored * sizes["logits"])


def _run_both(
    root: Envoy, layout: Layout, rows: list[PairRow], cut: int, settings: AttributionSettings, reads: Actions
) -> PairBatch:
    """Run the rows' clean pass and then their corrupted one, and note their scores. A single step is taken here."""
    routes = input_routes(layout, settings["reinjected"])
    entering = joined(
        {site: [{"op": "read", "early": True, "as": (*site, "entering")}] for site in routes},
        {
            (index - 1, "resid_post"): [{"op": "read", "as": (index, "resid_pre", "carried")}]
            for index in settings["reinjected"]
        },
    )
    steps = settings.get("steps", 0)
    if rows[0]["case"]["align"] or not rows[0]["case"].get("has_path", True):
        steps = min(steps, 1)
    batch: PairBatch = {"rows": rows, "cut": cut, "routes": routes, "steps": steps, "sides": {}}
    runs_of = {"clean": [row["clean"] for row in rows], "corrupted": [row["corrupted"] for row in rows]}
    prefix = grow(root, layout, runs_of["clean"], None, 0, cut) if cut else None
    differentiated = "clean" if settings.get("direction") == "noising" else "corrupted"
    for side, runs in runs_of.items():
        plan: Pass = {"entry": runs[0]["entry"], "inputs": stacked(runs), "scored": runs[0]["scored"]}
        if cut:
            plan = {**plan, **after_prefix(plan["inputs"], cut, runs[0]["length"], prefix, torch.arange(len(rows)))}
        plan["fuse"] = fuses(settings)
        plan["actions"] = noise_actions(list(enumerate(runs)))
        plan["unembed"] = side == "clean" or needs_logits(rows)
        sites = settings["sites"] if steps == 1 and side == differentiated else []
        out, tracked = run_tracked(root, layout, {**plan, "actions": joined(plan["actions"], entering, reads)}, sites)
        if side == "clean":
            _aim_rows(rows, out, "answer_rows" in settings["shortcuts"] and "hidden" in out)
        _note_scores(rows, side, row_scores(root, layout, batch, out).tolist())
        if sites:
            batch["first_step"] = (score_gradients(root, layout, batch, out, tracked), out["reads"])
        plan["unembed"] = needs_logits(rows)  # for the later passes that start from this plan
        batch["sides"][side] = {"plan": plan, "reads": out["reads"]}
    return batch


def fuses(settings: AttributionSettings) -> bool:
    """Return whether passes may fuse a GELU. Relevance rules replace its gradient, and need the module itself."""
    return "fit_kernels" in settings["shortcuts"] and not settings["half"] and not settings.get("rules")


def needs_logits(rows: list[PairRow]) -> bool:
    """Return whether any row's score needs more than a few rows of the output head."""
    return not all(row["aim"]["by_rows"] for row in rows)


def _aim_rows(rows: list[PairRow], clean: PassOutput, by_rows: bool) -> None:
    """Settle, on the clean pass, which tokens each row is scored on."""
    for index, row in enumerate(rows):
        logits = clean["logits"][index].detach()
        aimed = aim(row["case"]["score"], row["case"].get("aim_at", logits).to(logits.device), by_rows)
        row["aim"] = aimed
        row["result"]["tokens"] = {"top": aimed.get("top"), "for": aimed.get("for"), "against": aimed.get("against")}


def _note_scores(rows: list[PairRow], side: str, scores: list[float]) -> None:
    for row, score in zip(rows, scores, strict=True):
        if side == "clean":
            row["clean_score"] = score
            row["result"]["runs"][0] = score
        else:
            row["corrupted_score"] = score
            row["result"]["runs"][row["run"]] = score


def _towards_corrupted(batch: PairBatch, share: float) -> Actions:
    """Return actions that move what enters the clean run, by every route, this far towards the corrupted run's."""
    actions: Actions = {}
    for site in batch["routes"]:
        clean = _entering(batch["sides"]["clean"]["reads"], site)
        corrupted = _entering(batch["sides"]["corrupted"]["reads"], site)
        actions[site] = [{"op": "call", "early": True, "function": partial(_add, share * (corrupted - clean))}]
    return actions


def _encoder_outputs(root: Envoy, layout: Layout, batch: PairBatch) -> list[Tensor]:
    """Return what an encoder-decoder's decoder attends to in the clean runs and in the corrupted ones; else nothing."""
    if "stack" not in layout or "source" not in layout["stack"]:
        return []
    sides = (batch["sides"][side]["plan"]["inputs"] for side in ("clean", "corrupted"))
    return [
        (inputs if ENCODER_OUTPUT in inputs else decoder_inputs(root, layout, inputs))[ENCODER_OUTPUT]
        for inputs in sides
    ]


def _entering(reads: Reads, site: SiteKey) -> Tensor:
    """Return what enters the model at a site, without the residual that the layer before carried there."""
    value: Tensor = reads[*site, "entering"].float() - reads.get((*site, "carried"), 0)
    return value


def _add(step: Tensor, target: Tensor) -> None:
    target.add_(step)
