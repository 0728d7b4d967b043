"""Measures that read the residual as words, through the model's own final norm and output head.

Depth l is the residual entering layer l, and the last depth is the one before the final norm. Logits are formed for a
few positions at a time and reduced at once.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from mechdx.engine.worker.attention import to_device
from mechdx.engine.worker.checks.run import read_out, unembed_residual
from mechdx.engine.worker.decoding.sampling import nucleus
from mechdx.engine.worker.executor import apply, forward, placed
from mechdx.engine.worker.scores import aim

if TYPE_CHECKING:
    from typing import NotRequired, TypedDict

    from jaxtyping import Float
    from torch import Tensor

    from mechdx.engine.worker.measures.types import MarginTokens, MeasureSettings, PositionsCase
    from mechdx.engine.worker.types import Action, Envoy, JobCase, Layout, Pass, Score, SiteKey

    class Translators(TypedDict):
        """The tuned lens's affine maps, one for each depth but the last."""

        weight: Float[Tensor, "depth d d"]
        bias: Float[Tensor, "depth d"]

    class LensSettings(MeasureSettings):
        translators: NotRequired[Translators | None]

    class GridCase(JobCase, total=False):
        grid: list[int]
        """Further positions to read at every depth."""
        last: int
        """The answer position, if it is not the final one."""

    class StatesCase(PositionsCase, total=False):
        pooled: bool
        """Whether their mean stands for the positions."""

    class ContrastSettings(MeasureSettings):
        candidates: list[int]
        """The depths of which DoLa contrasts the most different one with the output."""
        plausibility: float
        """DoLa keeps the tokens that have this share of the top token's probability."""
        preceding: list[int]
        """The depths of which DeCo adds the most confident one to the output."""
        top_p: float
        """DeCo keeps the tokens in this nucleus."""
        deco_weight: float


_LOGITS_AT_ONCE = 2**22
_TOP = 5


def depth_sites(layout: Layout) -> list[SiteKey]:
    """Return the site of each depth."""
    last = len(layout["layers"]) - 1
    return [*((layer, "resid_pre") for layer in range(last + 1)), (last, "resid_post")]


def residuals(
    root: Envoy, layout: Layout, plan: Pass, positions: list[list[int]]
) -> list[Float[Tensor, "depth position d"]]:
    """Run the pass, and return each row's residuals at its own `positions`. Zeros fill up a narrower stage's."""
    sites = depth_sites(layout)
    read: Action = {"op": "read", "keep": partial(_at_positions, positions)}
    reads = forward(root, layout, {**plan, "actions": {site: [read] for site in sites}, "scored": 0})["reads"]
    device = reads[sites[-1]][0].device
    by_row = zip(*(reads[site] for site in sites), strict=True)
    width = max(reads[site][0].shape[-1] for site in sites)
    return [
        torch.stack([torch.nn.functional.pad(value.to(device), (0, width - value.shape[-1])) for value in depths])
        for depths in by_row
    ]


def states(
    root: Envoy, layout: Layout, plan: Pass, cases: list[StatesCase], settings: MeasureSettings
) -> list[dict[str, Tensor]]:
    """Measure the residuals themselves, as `states`, at each case's positions."""
    rows = residuals(root, layout, plan, [case["positions"] for case in cases])
    return [
        {"states": hidden.float().mean(1, keepdim=True) if case.get("pooled") else hidden}
        for hidden, case in zip(rows, cases, strict=True)
    ]


def lens(
    root: Envoy, layout: Layout, plan: Pass, cases: list[GridCase], settings: LensSettings
) -> list[dict[str, Any]]:
    """Measure every depth's `reading` at the answer position, and its top token at each position of the `grid`.

    With `translators` the readings are the tuned lens's, and the plain lens's come as plain_NAME.
    """
    hidden = residuals(root, layout, plan, [[*case["grid"], case.get("last", -1)] for case in cases])
    results: list[dict[str, Any]] = apply(root, _read_all, root, layout, hidden, cases, settings.get("translators"))
    return results


def label_lens(
    root: Envoy, layout: Layout, plan: Pass, cases: list[JobCase], settings: MeasureSettings
) -> list[dict[str, Any]]:
    """Measure every depth's `reading` of a classifier, whose own pooler and head get that depth's whole residual."""
    sites = depth_sites(layout)
    reads = forward(root, layout, {**plan, "actions": {site: [{"op": "read"}] for site in sites}})["reads"]
    skips_layers = "skip_layers" in settings["shortcuts"]
    by_depth = [read_out(root, layout, plan, reads.pop(site), skips_layers) for site in sites]
    results = []
    for case, logits in zip(cases, torch.cat(by_depth, 1).float(), strict=True):
        aimed = aim(case["score"], logits[-1:])
        results.append({**reading(logits, aimed), "aim": margin_tokens(aimed)})
    results[0]["passes"] = len(sites)
    return results


def contrast(
    root: Envoy, layout: Layout, plan: Pass, cases: list[GridCase], settings: ContrastSettings
) -> list[dict[str, Any]]:
    """Measure `contrast_layers` at the answer position; or for a case with a `grid`, the divergences there."""
    hidden = residuals(root, layout, plan, [case.get("grid") or [-1] for case in cases])
    results: list[dict[str, Any]] = apply(root, _contrast_all, root, layout, hidden, cases, settings)
    return results


def logits_of(
    root: Envoy, layout: Layout, hidden: Float[Tensor, "depth position d"]
) -> Iterator[Float[Tensor, "depth vocab"]]:
    """Yield the logits of one position after another. Call it inside a trace."""
    for block in hidden.split(max(1, _LOGITS_AT_ONCE // (len(hidden) * layout["vocabulary"])), 1):
        yield from unembed_residual(root, layout, block.transpose(0, 1).contiguous()).float()


def translated(root: Envoy, hidden: Float[Tensor, "depth position d"], translators: Translators | None) -> Tensor:
    """Return the residuals after the tuned lens's maps, if there are any. The last depth has none."""
    if translators is None:
        return hidden
    pairs = zip(hidden, translators["weight"], translators["bias"], strict=False)
    moved = [
        translate(h, placed(weight, root).to(h.device), placed(bias, root).to(h.device)) for h, weight, bias in pairs
    ]
    return torch.stack([*moved, hidden[-1]])


def translate(h: Float[Tensor, "... d"], weight: Float[Tensor, "d d"], bias: Float[Tensor, "d"]) -> Tensor:
    """Return a residual plus an affine map of it, computed in float32."""
    return (h.float() + torch.nn.functional.linear(h.float(), weight, bias)).to(h.dtype)


def divergence(reference: Float[Tensor, "... vocab"], other: Float[Tensor, "... vocab"]) -> Float[Tensor, "..."]:
    """Return KL(reference ‖ other), of log-probabilities."""
    return (reference.exp() * (reference - other)).masked_fill(reference.isneginf(), 0).sum(-1).clamp_min(0)


def jensen_shannon(a: Float[Tensor, "... vocab"], b: Float[Tensor, "... vocab"]) -> Float[Tensor, "..."]:
    """Return the Jensen–Shannon divergence, of log-probabilities."""
    middle = torch.logaddexp(a, b) - a.new_tensor(2).log()
    return (divergence(a, middle) + divergence(b, middle)) / 2


def reading(logits: Float[Tensor, "depth vocab"], aimed: Score) -> dict[str, Tensor]:
    """Return what each depth predicts.

    `probability` and `rank` are (depth, 2): of the predicted token, and of the one that the margin is for.
    """
    (right,), (wrong,) = aimed["for"], aimed["against"]
    logprobs = logits.log_softmax(-1)
    tracked = logprobs[:, [aimed["top"], right]]
    best = logprobs.topk(min(_TOP, logits.shape[-1]))
    return {
        "top_tokens": best.indices,
        "top_probability": best.values.exp(),
        "probability": tracked.exp(),
        "rank": 1 + torch.stack([(logprobs > column[:, None]).sum(-1) for column in tracked.T], -1),
        "kl": divergence(logprobs[-1:], logprobs),
        "margin": logits[:, right] - logits[:, wrong],
    }


def contrast_layers(logits: Float[Tensor, "depth vocab"], aimed: Score, settings: ContrastSettings) -> dict[str, Any]:
    """Return what DoLa and DeCo make of choice position. `tokens` are the choices of the output, DoLa and DeCo."""
    candidates, preceding = settings["candidates"], settings["preceding"]
    logprobs = logits.log_softmax(-1)
    final = logprobs[-1]
    distances = jensen_shannon(logprobs[-1:], logprobs)
    premature = candidates[int(distances[candidates].argmax())]
    scores = final - logprobs[premature]
    dola = scores.masked_fill(final < final.max() + final.new_tensor(settings["plausibility"]).log(), -torch.inf)

    in_nucleus = nucleus(final.exp(), settings["top_p"])
    confidence, index = logprobs[preceding].masked_fill(~in_nucleus, -torch.inf).amax(-1).max(0)
    anchor = preceding[int(index)]
    deco = (logits[-1] + settings["deco_weight"] * confidence.exp() * logits[anchor]).masked_fill(
        ~in_nucleus, -torch.inf
    )
    return {
        "divergence": distances,
        "premature": premature,
        "anchor": anchor,
        "agreement": float((logits[candidates].argmax(-1) == final.argmax()).float().mean()),
        "contrast_margin": float(scores[aimed["for"][0]] - scores[aimed["against"][0]]),
        "tokens": [int(choice.argmax()) for choice in (final, dola, deco)],
    }


def margin_tokens(aimed: Score) -> MarginTokens:
    """Return the tokens of a margin that `scores.aim` has settled."""
    gold = sorted({token for spelling in aimed["spellings"] for token in spelling["for"]})
    return {"top": aimed["top"], "for": aimed["for"][0], "against": aimed["against"][0], "gold": gold}


def _at_positions(positions: list[list[int]], value: Tensor) -> list[Tensor]:
    return [row[to_device(row_positions, value)] for row, row_positions in zip(value, positions, strict=True)]


def _read_all(
    root: Envoy, layout: Layout, hidden: list[Tensor], cases: list[GridCase], translators: Translators | None
) -> list[dict[str, Any]]:
    """Do the work of `lens` inside a trace. Each row of `hidden` has its grid's positions, and then the last."""
    last = torch.stack([row[:, -1] for row in hidden], 1)
    results: list[dict[str, Any]] = []
    aims = []
    for case, logits in zip(cases, logits_of(root, layout, translated(root, last, translators)), strict=True):
        aimed = aim(case["score"], logits[-1:])
        aims.append(aimed)
        results.append({**reading(logits, aimed), "aim": margin_tokens(aimed)})
    if translators:
        for result, aimed, logits in zip(results, aims, logits_of(root, layout, last), strict=True):
            result |= {f"plain_{name}": value for name, value in reading(logits, aimed).items()}
    for result, row in zip(results, hidden, strict=True):
        if row.shape[1] > 1:
            grid = translated(root, row[:, :-1], translators)
            result["grid_tokens"], result["grid_probability"] = _top_tokens(root, layout, grid)
    return results


def _top_tokens(root: Envoy, layout: Layout, hidden: Float[Tensor, "depth position d"]) -> tuple[Tensor, Tensor]:
    """Return the top token and its probability at each depth and position."""
    # Made first: small tensors kept between the logits would stop the allocator from reusing their memory.
    tokens = hidden.new_empty(hidden.shape[:2], dtype=torch.long)
    probabilities = hidden.new_empty(hidden.shape[:2], dtype=torch.float32)
    for column, logits in enumerate(logits_of(root, layout, hidden)):
        probabilities[:, column], tokens[:, column] = logits.softmax(-1).max(-1)
    return tokens, probabilities


def _contrast_all(
    root: Envoy, layout: Layout, hidden: list[Tensor], cases: list[GridCase], settings: ContrastSettings
) -> list[dict[str, Any]]:
    """Do the work of `contrast` inside a trace."""
    columns = logits_of(root, layout, torch.cat(hidden, 1))
    results: list[dict[str, Any]] = []
    for case in cases:
        if case.get("grid"):
            by_position = (next(columns).log_softmax(-1) for _ in case["grid"])
            distances = [jensen_shannon(logprobs[-1:], logprobs) for logprobs in by_position]
            results.append({"grid": torch.stack(distances, 1)})
        else:
            logits = next(columns)
            aimed = aim(case["score"], logits[-1:])
            results.append({**contrast_layers(logits, aimed, settings), "aim": margin_tokens(aimed)})
    return results
