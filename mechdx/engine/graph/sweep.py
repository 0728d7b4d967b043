"""The sweep engine: many patched runs, each scored, for the least arithmetic.

A case is a dict of `inputs` (for the model, one unpadded row each), `runs` ({input, noise}; the first is the clean
one), a `score`, and `trials`. A trial patches its `base` run from its `donor` run, once for each of its `variants`.
A variant is a list of patches, as `graph.patches` describes them. `entered` gives the inputs as the decoder receives
them, if they are known already.

With `settings["relay"]`, {(layer, name): heads}, a patched run only supplies those heads' values there. They go into
an otherwise unpatched run, and that one is scored.

`settings["shortcuts"]` names the savings to use. With none, this is the plain path: one whole forward a variant.

    decoder_entry    towers run once an input, and only scored positions are unembedded; all the rest need it
    skip_unchanged   a patch that copies equal values takes no pass
    skip_layers      a row starts at its patch's layer, from the stored residual
    reuse_prefix     and at its first changed position, from the stored keys, values and recurrent state
    share_batches    rows of one length and cut share a pass, whatever their case; each joins at its own layer
    answer_rows      a margin needs two rows of the output head
    last_mlp         the last MLP runs on scored positions alone
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from mechdx.engine.graph import Spec
from mechdx.engine.graph.executor import forward
from mechdx.engine.graph.patches import plan_rows, sites_of
from mechdx.engine.graph.runs import (
    after_prefix,
    capture,
    chunks,
    group_runs,
    in_batches,
    noise_actions,
    prefixes,
    start_runs,
    with_spread,
)
from mechdx.engine.graph.scores import aim, score_of

SHORTCUTS = (
    "decoder_entry",
    "skip_unchanged",
    "skip_layers",
    "reuse_prefix",
    "share_batches",
    "answer_rows",
    "last_mlp",
)


def sweep(root: Any, layout: Spec, cases: list[Spec], settings: Spec, advance: Any = None) -> Spec:
    """Score every run and every variant of `cases`. `advance` is told each share of the work as it is done.

    Beside the scores come `drift` and `noise`. Each cut also sends an unpatched row down the shortened path:
    `drift` is the most that its final state strayed from the whole run's, and `noise` the most that its score did.
    """
    tally: Spec = {"passes": 0, "rows": 0, "drift": [], "noise": []}
    cases, spread = with_spread(root, layout, cases, settings)
    results = []
    with torch.no_grad():
        for chunk in chunks(cases, settings):
            results += _sweep_chunk(root, layout, chunk, settings, tally, advance, len(chunk) / len(cases))
    worst = {name: _worst(tally[name]) for name in ("drift", "noise")}
    return {"cases": results, **tally, **worst, "embedding_std": spread}


def _sweep_chunk(
    root: Any, layout: Spec, cases: list[Spec], settings: Spec, tally: Spec, advance: Any, share: float
) -> list[Spec]:
    on = settings["shortcuts"]
    runs = [start_runs(root, layout, case, on) for case in cases]
    groups = group_runs([run for some in runs for run in some], "share_batches" in on)
    sites = {site for case in cases for trial in case["trials"] for site in sites_of(trial)}
    sites |= {(layer, "resid_pre") for layer in range(len(layout["layers"]) if "skip_layers" in on else 1)}
    caches = [capture(root, layout, group, sites) for group in groups]

    planned = [_plan_case(root, layout, case, own, settings) for case, own in zip(cases, runs, strict=True)]
    rows = [row for trials in planned for trial in trials for row in trial if row]
    tally.update(passes=tally["passes"] + len(groups), rows=tally["rows"] + len(rows))
    work = sum(_work(layout, row) for row in rows)
    for group, cache in zip(groups, caches, strict=True):
        for batch in _run_group(root, layout, group, cache, settings, tally):
            if advance:
                advance(share * sum(_work(layout, row) for row in batch if row["actions"]) / work)

    results = [_collect(case, own, trials) for case, own, trials in zip(cases, runs, planned, strict=True)]
    for run in (run for some in runs for run in some):
        run.clear()  # runs and rows refer to each other, and hold every stored activation
    return results


def difference(ours: torch.Tensor, native: torch.Tensor) -> torch.Tensor:
    """The largest difference, relative to the largest native value."""
    native = native.float()
    finite = native.isfinite()
    gaps = torch.where(ours == native, 0, (ours.float() - native).abs())
    return gaps.max() / torch.where(finite, native.abs(), 0).max().clamp_min(1e-30)


def _plan_case(root: Any, layout: Spec, case: Spec, runs: list[Spec], settings: Spec) -> list[list[Spec | None]]:
    on = settings["shortcuts"]
    score = aim(case["score"], runs[0]["out"]["logits"][0], "answer_rows" in on)
    for run in runs:
        run.update(aim=score, score=score_of(root, layout, score, run["out"], slice(None))[0], rows=[])
    planned = []
    for trial in case["trials"]:
        base = runs[trial["base"]]
        planned.append(plan_rows(trial, base, runs[trial["donor"]], on, settings["tolerance"]))
        base["rows"] += [row for row in planned[-1] if row]
    return planned


def _run_group(root: Any, layout: Spec, group: list[Spec], cache: Any, settings: Spec, tally: Spec) -> Any:
    """Compute the rows that start from this group's runs, yielding each batch once it is scored."""
    on = settings["shortcuts"]
    by_cut: dict[int, list[Spec]] = {}
    for row in sorted((row for run in group for row in run["rows"]), key=lambda row: row["start"]):
        by_cut.setdefault(row["cut"], []).append(row)
    for cut, prefix in prefixes(root, layout, group, cache, sorted(by_cut)):
        rows = by_cut[cut]
        if {"skip_layers", "reuse_prefix", "share_batches", "last_mlp"} & set(on):
            rows = [{**rows[0], "actions": []}, *rows]
        for batch in in_batches(rows, *_row_size(rows, settings), settings):
            plan = _plan_pass(batch, prefix, on)
            if settings.get("relay"):
                plan = _relayed(
                    root,
                    layout,
                    plan,
                    _plan_pass([{**row, "actions": []} for row in batch], prefix, on),
                    settings["relay"],
                )
            out = forward(root, layout, plan)
            _score_batch(root, layout, batch, out)
            tally["passes"] += 1
            if not batch[0]["actions"]:
                base = batch[0]["base"]
                tally["drift"].append(difference(out["hidden"][:1], base["out"]["hidden"]))
                tally["noise"].append((batch[0]["score"] - base["score"]).abs().flatten()[0])
            yield batch


def _relayed(root: Any, layout: Spec, patched: Spec, plain: Spec, relay: dict[tuple[int, str], list[int]]) -> Spec:
    """The `plain` pass, given the relay's values in the `patched` one. Both have the same rows at every layer."""
    start = min(patched.get("joins", [0]))
    relay = {site: heads for site, heads in relay.items() if site[0] >= start}
    if relay:
        actions = {**patched["actions"], **{site: [{"op": "read"}] for site in relay}}
        reads = forward(root, layout, {**patched, "actions": actions, "scored": 0, "trim": False})["reads"]
        for site, heads in relay.items():
            plain["actions"][site] = [{"op": "call", "function": partial(_take_heads, reads[site], heads)}]
    return plain


def _take_heads(value: torch.Tensor, heads: list[int], target: torch.Tensor) -> None:
    target[:, :, heads] = value[:, :, heads]


def _row_size(rows: list[Spec], settings: Spec) -> tuple[int, int]:
    """In bytes and in tokens."""
    base, sizes = rows[0]["base"], settings["bytes"]
    tokens = base["length"] - rows[0]["cut"]
    size = tokens * (sizes["token"] + base["length"] * sizes["pair"]) + base["length"] * sizes["cached"]
    size += sizes["row"]
    if not all(row["base"]["aim"]["by_rows"] for row in rows):
        size += base["scored"] * sizes["logits"]
    return size * (2 if rows[-1]["whole"] else 1), tokens


def _plan_pass(batch: list[Spec], prefix: Any, on: list[str]) -> Spec:
    base, cut = batch[0]["base"], batch[0]["cut"]
    plan = {
        "entry": base["entry"],
        "inputs": base["inputs"],
        "scored": base["scored"],
        "unembed": not all(row["base"]["aim"]["by_rows"] for row in batch),
        "trim": "last_mlp" in on and base["length"] - cut > base["scored"],
    }
    if cut:
        rows = torch.tensor([row["base"]["row"] for row in batch]).to(base["out"]["hidden"].device)
        plan |= after_prefix(base["inputs"], cut, base["length"], prefix, rows)
    plan["actions"] = noise_actions([(index, row["base"]) for index, row in enumerate(batch)])
    if "skip_layers" in on or "share_batches" in on:
        plan["joins"] = {}
        for row in batch:
            plan["joins"].setdefault(row["start"], []).append(row["base"]["reads"][row["start"], "resid_pre"][cut:])
        for (layer, name), noises in plan["actions"].items():  # a stored residual has the noise up to there in it
            noises[:] = [one for one in noises if batch[one["row"]]["start"] + (name == "resid_pre") <= layer]
    for index, row in enumerate(batch):
        for site, action in row["actions"]:
            plan["actions"].setdefault(site, []).append({**action, "row": index})
    return plan


def _score_batch(root: Any, layout: Spec, batch: list[Spec], out: Spec) -> None:
    by_case: dict[int, list[int]] = {}
    for index, row in enumerate(batch):
        by_case.setdefault(id(row["base"]["aim"]), []).append(index)
    for indices in by_case.values():
        scores = score_of(root, layout, batch[indices[0]]["base"]["aim"], out, indices)
        for index, score in zip(indices, scores, strict=True):
            batch[index]["score"] = score


def _collect(case: Spec, runs: list[Spec], planned: list[list[Spec | None]]) -> Spec:
    trials = []
    for trial, rows in zip(case["trials"], planned, strict=True):
        scores = [(row or runs[trial["base"]])["score"] for row in rows]
        trials.append(torch.stack(scores).tolist() if scores else [])
    tokens = {name: runs[0]["aim"].get(name) for name in ("top", "for", "against")}
    return {"runs": [run["score"].tolist() for run in runs], "trials": trials, "tokens": tokens}


def _work(layout: Spec, row: Spec) -> int:
    return int((len(layout["layers"]) - row["start"]) * (row["base"]["length"] - row["cut"]))


def _worst(values: Any) -> float | None:
    return float(torch.stack(values).max()) if values else None
