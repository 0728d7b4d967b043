"""Relevance rules (RelP; Jafari et al. 2025): a backward pass that takes norms and activations for linear maps.

A norm's scale and an activation's gate count as constants, and each side of a gated MLP's product gets half. Attention
keeps its gradient. Every value of the forward pass stays what it was. The modules are told by what they compute.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from mechdx.engine.worker.attribution.paired_runs import joined, needs_logits, run_tracked, score_gradients
from mechdx.engine.worker.executor import apply
from mechdx.engine.worker.nnsight_compat import torch_module
from mechdx.engine.worker.sites import final_norm, module_at, unembed

if TYPE_CHECKING:
    from jaxtyping import Float
    from torch import Tensor

    from mechdx.engine.worker.attribution.types import Gradients, PairBatch, RuledModules
    from mechdx.engine.worker.types import Actions, Envoy, Layer, Layout, Pass, PassOutput, SiteKey

_FIT = 0.05
"""The share by which a module's output may differ from a norm's. It allows for 16 bits, and nothing else comes near."""


def find_ruled_modules(root: Envoy, layout: Layout) -> list[RuledModules]:
    """Return each layer's norms, and the activation of its neurons."""
    found: list[RuledModules] = apply(root, _ruled_modules, root, layout)
    return found


def relevance_gradients(
    root: Envoy, layout: Layout, batch: PairBatch, rules: list[RuledModules], sites: list[SiteKey]
) -> Gradients:
    """Return the score's gradients at `sites` in the batch's clean run, under the rules."""
    plan = batch["sides"]["clean"]["plan"]
    last = (len(layout["layers"]) - 1, "resid_post")
    seen: dict[Any, Tensor] = {}
    parts = [_layer_rules(root, layout["layers"][index], index, modules, seen) for index, modules in enumerate(rules)]
    actions = joined(*parts, {last: [{"op": "keep", "as": ("final",)}, _noting(seen, last)]})
    unscored: Pass = {**plan, "actions": actions, "scored": 0}
    _, tracked = run_tracked(root, layout, unscored, sites)
    with torch.enable_grad():
        residual = seen.pop(last)[:, -plan["scored"] :]
        norm = partial(final_norm, root, layout)
        out: PassOutput = {"hidden": norm(residual).clone()}
        if _is_norm(norm, residual):
            _hold_scale(norm, residual, out["hidden"])
        if needs_logits(batch["rows"]) or plan["entry"] == "model":
            out["logits"] = unembed(root, layout, out["hidden"])
    slopes = score_gradients(root, layout, batch, out, tracked)
    if (last[0], "features") in slopes and layout["dictionaries"][last[0]]["writes"] == last[1]:
        slopes[last[0], "features"] = _through_decoder(layout, batch, last, slopes[last])
    return slopes


def _through_decoder(layout: Layout, batch: PairBatch, site: SiteKey, slope: Tensor) -> Tensor:
    """Return the gradient at a dictionary's features from that at the site which it writes.

    The score above is taken from the last residual, before any features there are written back.
    """
    index, _ = site
    dictionary = layout["dictionaries"][index]
    clean = batch["sides"]["clean"]["reads"]
    with torch.enable_grad():
        change = torch.zeros_like(clean[index, "features"], requires_grad=True)
        written = dictionary["write"](clean[index, dictionary["reads"]], clean[site], change)
        return torch.autograd.grad(written, change, slope)[0]


def _layer_rules(root: Envoy, layer: Layer, index: int, modules: RuledModules, seen: dict[Any, Tensor]) -> Actions:
    """Return the actions that make one layer's rules. Each leaves its module's input in `seen` for its output."""
    rules: dict[str, Callable[[Tensor, Tensor], None]] = {
        path: partial(_hold_scale, module_at(root, f"{layer['path']}.{path}")) for path in modules["norms"]
    }
    rules |= dict.fromkeys(modules["activations"], _hold_gate)
    actions: Actions = {}
    for path, rule in rules.items():
        actions[index, f"{path}.input"] = [_noting(seen, path)]
        actions[index, f"{path}.output"] = [{"op": "call", "early": True, "function": partial(_on, seen, path, rule)}]
    for path in modules["activations"]:
        actions[index, f"{path}.output"].append(_noting(seen, "activated"))
        actions[index, "neurons"] = [
            {"op": "call", "early": True, "function": partial(_on, seen, "activated", _halve_product)}
        ]
    return actions


def _noting(seen: dict[Any, Tensor], key: Any) -> Any:
    """Return the action that leaves a site's value, with its gradient, in `seen`."""
    return {"op": "call", "function": partial(_note, seen, key)}


def _note(seen: dict[Any, Tensor], key: Any, value: Tensor) -> None:
    seen[key] = value


def _on(seen: dict[Any, Tensor], key: Any, rule: Callable[[Tensor, Tensor], None], output: Tensor) -> None:
    rule(seen.pop(key), output)


def _with_gradient_of(stand_in: Tensor, output: Tensor) -> None:
    """Give `output` the gradient of `stand_in`, in place, and leave its value."""
    output.copy_(output.detach() + (stand_in - stand_in.detach()).to(output))


def _hold_scale(norm: Callable[[Tensor], Tensor], entering: Tensor, output: Tensor) -> None:
    linear, _ = _as_linear(norm, entering.to(output.device), output)
    _with_gradient_of(linear, output)


def _hold_gate(entering: Tensor, output: Tensor) -> None:
    gate = (output.float() / entering.float()).detach().nan_to_num(0, 0, 0)
    _with_gradient_of(gate * entering, output)


def _halve_product(activated: Tensor, neurons: Tensor) -> None:
    """Apply the half rule, if the neurons are a product and not the activation's own output."""
    if not torch.equal(activated, neurons):
        _with_gradient_of(neurons / 2, neurons)


def _as_linear(
    norm: Callable[[Tensor], Tensor], entering: Float[Tensor, "row position d"], output: Float[Tensor, "row position d"]
) -> tuple[Float[Tensor, "row position d"], Float[Tensor, "d"]]:
    """Return a norm's output as a linear function of its input, with each token's scale a constant; and its bias."""
    with torch.no_grad():
        signs = 1 - 2.0 * (torch.arange(entering.shape[-1], device=entering.device) % 2)
        signs -= signs.mean()
        probes = torch.stack([0 * signs, signs, torch.ones_like(signs)])
        bias, signed, level = norm(probes[None].to(entering.dtype))[0].float().to(entering.device)
        gain = (signed - bias) / signs
        centres = (level - bias).norm() < gain.norm() / 2
    values = entering.float()
    unscaled = gain * (values - centres * values.mean(-1, keepdim=True))
    with torch.no_grad():
        scale = ((output.to(values) - bias) * unscaled).sum(-1, keepdim=True) / unscaled.square().sum(-1, keepdim=True)
    return scale.nan_to_num(0, 0, 0) * unscaled, bias


def _ruled_modules(root: Envoy, layout: Layout) -> list[RuledModules]:
    found: list[RuledModules] = []
    for layer in layout["layers"]:
        module = torch_module(module_at(root, layer["path"]))
        weights = [weight for weight in module.parameters() if weight.is_floating_point() and not weight.is_meta]
        like = torch.zeros(layout["width"]).to(weights[0]) if weights else torch.zeros(layout["width"])
        candidates = {path: module_at(root, f"{layer['path']}.{path}") for path in _without_matrices(module, layer)}
        found.append(
            {
                "norms": [path for path, candidate in candidates.items() if _is_norm(candidate, like)],
                "activations": [
                    path
                    for path, candidate in candidates.items()
                    if "neurons" in layer["sites"] and _is_activation(candidate, like)
                ],
            }
        )
    return found


def _without_matrices(module: Any, layer: Layer) -> list[str]:
    """Return the paths of a layer's outermost modules that have no matrix, but for those in mixers and experts."""
    closed = [path.removeprefix(f"{layer['path']}.") for path in layer["mixers"]]
    paths = []
    for path, child in module.named_modules():
        is_routed = "router" in layer["sites"] and "." in path
        if not path or is_routed or any(f"{path}.".startswith(f"{other}.") for other in closed):
            continue
        if all(weight.ndim < 2 for weight in (*child.parameters(), *child.buffers())):
            paths.append(path)
            closed.append(path)
    return paths


def _probe(like: Tensor) -> Float[Tensor, "1 position d"]:
    """Return two tokens of the width, dtype and device of `like`, with neither a mean of 0 nor a size of 1."""
    return (torch.randn(1, 2, like.shape[-1], generator=torch.Generator().manual_seed(0)) * 3 + 1).to(like)


def _is_norm(module: Callable[[Tensor], Tensor], like: Tensor) -> bool:
    probe = _probe(like)
    try:
        with torch.no_grad():
            output = module(probe).float()
            linear, bias = _as_linear(module, probe, output)
            misfits = (linear + bias - output, module(2 * probe) - output)
    except Exception:  # it takes other arguments, or another width
        return False
    return all(misfit.norm() < _FIT * linear.norm() for misfit in misfits)


def _is_activation(module: Callable[[Tensor], Tensor], like: Tensor) -> bool:
    """Return whether a module changes each number by itself, and is not linear."""
    probe = _probe(like)
    try:
        output = module(probe.clone())
        alone = module(probe[..., :3].clone())
        is_odd = torch.allclose(module(-probe), -output)
        return output.shape == probe.shape and torch.allclose(alone, output[..., :3], _FIT, _FIT) and not is_odd
    except Exception:
        return False
