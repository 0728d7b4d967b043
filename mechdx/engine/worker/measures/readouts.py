"""A measure of all that the answer position shows of some candidate answers, from one pass."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

import torch

from mechdx.engine.worker.attention import one_row, to_device
from mechdx.engine.worker.executor import apply, forward
from mechdx.engine.worker.measures.attention import query_scores
from mechdx.engine.worker.measures.lenses import depth_sites, logits_of
from mechdx.engine.worker.scores import aim

if TYPE_CHECKING:
    from typing import NotRequired, TypedDict

    from jaxtyping import Float
    from torch import Tensor

    from mechdx.engine.worker.measures.attention import LayersSettings
    from mechdx.engine.worker.types import Actions, Envoy, JobCase, Layout, Pass, PatternSource

    class CandidatesCase(JobCase):
        evidence: list[list[int]]
        """For each candidate, the positions at which it stands in the prompt."""
        tokens: list[list[int]]
        """For each candidate, the tokens that may begin it. With none, the two sides of the margin are read."""
        media: list[int]

    class Readouts(TypedDict):
        states: Float[Tensor, "depth d"]
        """The residuals at the answer position."""
        media: NotRequired[Float[Tensor, " d"]]
        """The mean of the media's tokens as they enter the decoder."""
        attention: list[Float[Tensor, "head candidate"]]
        """For each of the `layers`, the answer position's weight on each candidate's evidence."""
        logits: Float[Tensor, "depth candidate"]
        contest: list[int]
        """The two tokens that the margin is between."""


def readouts(
    root: Envoy, layout: Layout, plan: Pass, cases: list[CandidatesCase], settings: LayersSettings
) -> list[Readouts]:
    """Measure the answer position's residuals, its logit lens and its attention, for each case's candidates."""
    sites = depth_sites(layout)
    actions: Actions = {site: [{"op": "read", "keep": lambda value: value[:, -1].clone()}] for site in sites}
    actions[sites[0]] = [{"op": "read"}]
    for layer in settings["layers"]:
        actions[layer, "pattern"] = [{"op": "rows", "keep": partial(_on_evidence, cases)}]
    reads = forward(root, layout, {**plan, "actions": actions, "scored": 0})["reads"]
    entering = reads[sites[0]]
    device = reads[sites[-1]].device
    states = torch.stack([entering[:, -1].to(device), *(reads[site].to(device) for site in sites[1:])])
    lensed = apply(root, _candidate_logits, root, layout, states, cases)
    results: list[Readouts] = []
    for row, (case, (logits, contest)) in enumerate(zip(cases, lensed, strict=True)):
        attention = [reads[layer, "pattern"][row] for layer in settings["layers"]]
        results.append({"states": states[:, row], "attention": attention, "logits": logits, "contest": contest})
        if case["media"]:
            results[-1]["media"] = entering[row, to_device(case["media"], entering)].float().mean(0)
    return results


def _on_evidence(cases: list[CandidatesCase], source: PatternSource) -> list[Float[Tensor, "head candidate"]]:
    masses = []
    for row, case in enumerate(cases):
        weights = query_scores(one_row(source, row), [-1])["weights"]
        spans = [weights[:, to_device(span, weights).long()].sum(-1) for span in case["evidence"] or [[]]]
        masses.append(torch.stack(spans, -1))
    return masses


def _candidate_logits(
    root: Envoy, layout: Layout, states: Float[Tensor, "depth row d"], cases: list[CandidatesCase]
) -> list[tuple[Float[Tensor, "depth candidate"], list[int]]]:
    """Return each row's logits at every depth, and the tokens of its margin. Call it inside a trace."""
    results = []
    for case, logits in zip(cases, logits_of(root, layout, states), strict=True):
        aimed = aim(case["score"], logits[-1:])
        sides = case["tokens"] or [aimed["for"], aimed["against"]]
        by_candidate = torch.stack([logits[:, tokens].amax(-1) for tokens in sides], -1)
        results.append((by_candidate, [*aimed["for"], *aimed["against"]]))
    return results
