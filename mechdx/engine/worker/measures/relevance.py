"""Measures that take the margin's gradient: Grad-CAM, and attention weighted by its gradient."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from mechdx.engine.worker.attention import blocks
from mechdx.engine.worker.executor import forward
from mechdx.engine.worker.measures.lenses import margin_tokens
from mechdx.engine.worker.scores import aim, score_of
from mechdx.engine.worker.sites import module_at
from mechdx.engine.worker.sweep.run import difference

if TYPE_CHECKING:
    from jaxtyping import Float
    from torch import Tensor

    from mechdx.engine.worker.measures.types import MeasureSettings, PositionsCase
    from mechdx.engine.worker.types import (
        Actions,
        Envoy,
        JobCase,
        Layer,
        Layout,
        Pass,
        PassOutput,
        PatternSource,
        Reads,
        ResolvedSite,
        SiteKey,
    )

    class GradCamSettings(MeasureSettings):
        layer: int
        elementwise: bool
        """Whether each token is weighted by its own gradient, in place of the mean over the tokens."""


_RULE_ARGUMENTS = ("query", "key", "value")


def margins(
    root: Envoy, layout: Layout, plan: Pass, cases: list[JobCase], settings: MeasureSettings
) -> list[dict[str, Any]]:
    """Measure each case's `margin`, and as `aim` the tokens that it is between."""
    return _margins_of(root, layout, forward(root, layout, {**plan, "scored": 1}), cases, settings)


def gradcam(
    root: Envoy, layout: Layout, plan: Pass, cases: list[PositionsCase], settings: GradCamSettings
) -> list[dict[str, Any]]:
    """Measure the Grad-CAM `map` over a case's positions in one layer, and their `share` of |gradient × activation|."""
    site = (settings["layer"], "resid_pre")
    results, reads, (gradients,) = _margin_gradients(
        root, layout, plan, {site: [{"op": "keep"}]}, [site], cases, settings
    )
    activations = reads[site].detach().float()
    for result, case, states, slopes in zip(results, cases, activations, gradients.float(), strict=True):
        positions = case["positions"]
        sizes = (states * slopes).abs().sum(-1)
        result["map"] = class_map(states[positions], slopes[positions], settings["elementwise"])
        result["share"] = sizes[positions].sum() / sizes.sum()
    return results


def class_map(states: Float[Tensor, "token d"], slopes: Float[Tensor, "token d"], elementwise: bool) -> Tensor:
    """Return each token's activations, weighted by the gradient and summed, where that is positive."""
    return (states * (slopes if elementwise else slopes.mean(0))).sum(-1).relu()


def generic(
    root: Envoy, layout: Layout, plan: Pass, cases: list[PositionsCase], settings: MeasureSettings
) -> list[dict[str, Any]]:
    """Measure the mean `relevance` row of a case's positions, with their own term, and the `layers` that went into it.

    A mixer's output is A·v, so the gradient of A is that of the output times vᵀ. No layer's A is held: each is formed
    again from its queries and keys, from the top layer down.
    """
    extended: Layout = {**layout, "layers": [_with_mixing_sites(root, layer) for layer in layout["layers"]]}
    layers = [index for index, layer in enumerate(extended["layers"]) if "_mixed" in layer["sites"]]
    actions: Actions = {(index, "_mixing"): [{"op": "rows", "keep": dict}] for index in layers}
    actions |= {(index, "_mixed"): [{"op": "keep"}] for index in layers}
    sites = [(index, "_mixed") for index in layers]
    results, reads, gradients = _margin_gradients(root, extended, plan, actions, sites, cases, settings)

    position_axis = 2 if "pattern" in reads[layers[-1], "_mixing"] else 1
    relevance = torch.zeros(len(cases), gradients[-1].shape[position_axis], device=gradients[-1].device)
    for row, case in zip(relevance, cases, strict=True):
        row[case["positions"]] = 1 / len(case["positions"])
    used: list[int] = []
    for index, gradient in zip(reversed(layers), reversed(gradients), strict=True):
        source = reads.pop((index, "_mixing"))
        output = reads.pop((index, "_mixed"))
        relevance = relevance.to(gradient.device)
        with torch.no_grad():
            if layout["layers"][index]["kind"] == "softmax":
                step = _softmax_step(relevance, source, gradient)
            else:
                step = _delta_step(relevance, source, gradient, output, settings["tolerance"])
        if step is not None:
            relevance = relevance + step
            used.insert(0, index)
    return [{**result, "relevance": row, "layers": used} for result, row in zip(results, relevance, strict=True)]


def weighted_attention(
    source: PatternSource, gradient: Tensor
) -> Iterator[tuple[Tensor, Float[Tensor, "row head query key"]]]:
    """Yield A ⊙ ∂margin/∂A, some queries at a time.

    `gradient` is that of the pattern if the source has one, and else that of the attention's output.
    """
    for queries, weights, _ in blocks(source):
        if "pattern" in source:
            yield queries, weights * gradient[:, :, queries]
        else:
            values = source["value"].repeat_interleave(weights.shape[1] // source["value"].shape[1], dim=1)
            yield queries, weights * torch.einsum("rqhd,rhkd->rhqk", gradient[:, queries].float(), values.float())


def delta_attention(
    query: Float[Tensor, "row position d"], key: Tensor, decay: Float[Tensor, "row position"], beta: Tensor
) -> Float[Tensor, "row query key"]:
    """Return what one head of a gated delta rule would output for identity values. `decay` is a logarithm."""
    total = decay.cumsum(-1)
    causal = torch.ones(total.shape[-1], total.shape[-1], dtype=torch.bool, device=total.device).tril()
    retained = (total[:, :, None] - total[:, None]).masked_fill(~causal, -torch.inf).exp()
    erased = (beta[..., None] * (key @ key.mT) * retained).tril(-1)
    written = torch.linalg.solve_triangular(erased, torch.diag_embed(beta), upper=False, unitriangular=True)
    weights: Tensor = ((query @ key.mT) * retained) @ written
    return weights


def _softmax_step(relevance: Float[Tensor, "row position"], source: PatternSource, gradient: Tensor) -> Any:
    """Return what a softmax layer adds to the relevance."""
    parts = weighted_attention(source, gradient)
    return sum(
        torch.einsum("rq,rqk->rk", relevance[:, queries], weighted.relu().mean(1)) for queries, weighted in parts
    )


def _delta_step(
    relevance: Float[Tensor, "row position"], source: PatternSource, gradient: Tensor, output: Tensor, tolerance: float
) -> Tensor | None:
    """Return what a delta-rule layer adds to the relevance; None if its rebuilt weights do not give its real output."""
    query, key, value = (source[name].float() for name in _RULE_ARGUMENTS)
    if source.get("use_qk_l2norm_in_kernel"):
        query, key = (tensor * (tensor.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for tensor in (query, key))
    n_heads = value.shape[2]
    step = torch.zeros_like(relevance)
    rebuilt = []
    for head in range(n_heads):
        key_head = head * query.shape[2] // n_heads
        decay = source["g"][:, :, head].float()
        beta = source["beta"][:, :, head].float()
        weights = delta_attention(query[:, :, key_head] * query.shape[-1] ** -0.5, key[:, :, key_head], decay, beta)
        rebuilt.append(weights @ value[:, :, head])
        weighted = weights * (gradient[:, :, head].float() @ value[:, :, head].mT)
        step += torch.einsum("rq,rqk->rk", relevance, weighted.relu()) / n_heads
    return step if difference(torch.stack(rebuilt, 2), output) <= 10 * tolerance else None


def _with_mixing_sites(root: Envoy, layer: Layer) -> Layer:
    """Return the layer with two more sites: `_mixing`, what its weights are made of, and `_mixed`, what they give."""
    mixing = _mixing_site(root, layer)
    if mixing is None:
        return layer
    next_site = "pattern" if "pattern" in layer["sites"] else "heads"
    sites: dict[str, ResolvedSite] = {}
    for name, site in layer["sites"].items():
        if name == next_site:
            sites["_mixing"] = {**mixing, "name": "_mixing"}
            sites["_mixed"] = {**mixing, "name": "_mixed", "at": "output"}
        sites[name] = site
    return {**layer, "sites": sites}


def _mixing_site(root: Envoy, layer: Layer) -> ResolvedSite | None:
    """Return the site of the layer's attention pattern, or else of its one call of a delta rule; or None."""
    if "pattern" in layer["sites"]:
        return layer["sites"]["pattern"]
    rule = layer.get("delta_rule")
    if not rule or "heads" not in layer["sites"]:
        return None
    calls = [name for name in module_at(root, rule["path"]).source.names if rule["op"] in name]
    return {"path": rule["path"], "op": calls[0], "positional": _RULE_ARGUMENTS} if len(calls) == 1 else None


def _margin_gradients(
    root: Envoy,
    layout: Layout,
    plan: Pass,
    actions: Actions,
    sites: list[SiteKey],
    cases: Sequence[JobCase],
    settings: MeasureSettings,
) -> tuple[list[dict[str, Any]], Reads, tuple[Tensor, ...]]:
    """Run the pass with `actions`. Return the margins, the reads, and the margins' gradient at each of the `sites`."""
    out = forward(root, layout, {**plan, "actions": actions, "scored": 1, "gradients": True})
    with torch.enable_grad():
        results = _margins_of(root, layout, out, cases, settings)
        total = torch.stack([result["margin"] for result in results]).sum()
    gradients = torch.autograd.grad(total, [out["reads"][site] for site in sites], materialize_grads=True)
    return results, out["reads"], gradients


def _margins_of(
    root: Envoy, layout: Layout, out: PassOutput, cases: Sequence[JobCase], settings: MeasureSettings
) -> list[dict[str, Any]]:
    by_rows = "answer_rows" in settings["shortcuts"] and "hidden" in out
    aims = [aim(case["score"], logits.detach(), by_rows) for case, logits in zip(cases, out["logits"], strict=True)]
    return [
        {"margin": score_of(root, layout, aimed, out, [row])[0], "aim": margin_tokens(aimed)}
        for row, aimed in enumerate(aims)
    ]
