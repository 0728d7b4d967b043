"""The few features of a dictionary that a case's runs have. Patching any other copies zeros over zeros."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from mechdx.engine.worker.executor import forward
from mechdx.engine.worker.sweep.batches import noise_actions, start_runs, with_embedding_std

if TYPE_CHECKING:
    from jaxtyping import Bool, Float
    from torch import Tensor

    from mechdx.engine.worker.types import Envoy, JobCase, Layout, Pass, Settings, SiteKey


def active_features(
    root: Envoy, layout: Layout, cases: list[JobCase], sites: list[SiteKey], settings: Settings
) -> list[list[list[int]]]:
    """Return, by case and site, the features that are not zero in one of its runs or in its `given` values."""
    cases, _ = with_embedding_std(root, layout, cases, settings)
    by_case = []
    for case in cases:
        reads = []
        for run in start_runs(root, layout, case, []):
            actions = noise_actions([(0, run)])
            for site in sites:
                actions[site] = [{"op": "read", "keep": _is_active}]
            plan: Pass = {"entry": run["entry"], "inputs": run["inputs"], "actions": actions, "scored": 0}
            reads.append(forward(root, layout, plan)["reads"])
        reads += [{site: _is_active(value)} for site, value in case.get("given", {}).items() if value.ndim]
        by_site = [torch.stack([read[site] for read in reads if site in read]).any(0) for site in sites]
        by_case.append([active.nonzero().flatten().tolist() for active in by_site])
    return by_case


def _is_active(features: Float[Tensor, "... feature"]) -> Bool[Tensor, "feature"]:
    return features.reshape(-1, features.shape[-1]).ne(0).any(0).cpu()
