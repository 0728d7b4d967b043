"""Plain runs of many cases, of which a little is kept."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from mechdx.engine.graph import Spec
from mechdx.engine.graph.executor import forward
from mechdx.engine.graph.runs import chunks, group_runs, in_batches, stacked, start_runs

if TYPE_CHECKING:
    from jaxtyping import Float
    from torch import Tensor


def collect(root: Any, layout: Spec, cases: list[Spec], settings: Spec, advance: Any = None) -> Spec:
    """For each case, `settings["keep"](value, case)` at each of `settings["sites"]`, from its first run.

    With `settings["top"]`, also that many of the likeliest next `tokens`, and their `probabilities`.
    """
    on, sizes, top = settings["shortcuts"], settings["bytes"], settings.get("top")
    results: list[Spec] = []
    passes = 0
    for chunk in chunks(cases, settings):
        runs = [start_runs(root, layout, {**case, "runs": case["runs"][:1]}, on)[0] | {"case": case} for case in chunk]
        for group in group_runs(runs, "share_batches" in on):
            length = group[0]["length"]
            size = length * (sizes["token"] + length * sizes["pair"]) + sizes["row"] + sizes["logits"]
            for batch in in_batches(group, size, length, settings):
                read = {"op": "read", "keep": partial(_by_row, settings["keep"], [run["case"] for run in batch])}
                plan = {"entry": batch[0]["entry"], "inputs": stacked(batch), "scored": 1 if top else 0}
                out = forward(root, layout, {**plan, "actions": {site: [read] for site in settings["sites"]}})
                for row, run in enumerate(batch):
                    run["kept"] = {"values": [out["reads"][site][row] for site in settings["sites"]]}
                    if top:
                        best = out["logits"][row, -1].float().softmax(-1).topk(min(top, out["logits"].shape[-1]))
                        run["kept"] |= {"tokens": best.indices.cpu(), "probabilities": best.values.cpu()}
                passes += 1
                if advance:
                    advance(len(batch) / len(cases))
        results += [run["kept"] for run in runs]
    return {"cases": results, "passes": passes}


def at_positions(value: Float[Tensor, "position ..."], case: Spec) -> Tensor:
    """The value at each of the case's `positions`, or with `pooled` their mean."""
    chosen = value[case["positions"]].float()
    return chosen.mean(0) if case["pooled"] else chosen


def source_attention(pattern: Float[Tensor, "head query key"], case: Spec) -> Float[Tensor, "2"]:
    """From the answer position: the weight on the `source`, and its entropy there out of 1; means over heads."""
    weights = pattern[:, case["last"], case["source"]].float()
    mass = weights.sum(-1, keepdim=True)
    entropy = torch.special.entr(weights / mass).sum(-1) / torch.tensor(len(case["source"])).log()
    return torch.stack([mass.mean(), entropy.nanmean()])


def _by_row(keep: Any, cases: list[Spec], value: Tensor) -> list[Tensor]:
    return [keep(row, case).cpu().clone() for row, case in zip(value, cases, strict=True)]
