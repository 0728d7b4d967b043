"""Fitting the tuned lens: for each depth, an affine map under which its reading comes closest to the output."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

import torch

from mechdx.engine.worker.checks.run import unembed_residual
from mechdx.engine.worker.executor import apply
from mechdx.engine.worker.fitting import advance_share
from mechdx.engine.worker.measures.lenses import divergence, residuals, translate

if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import TypeAlias, TypedDict

    from jaxtyping import Float, Int
    from torch import Tensor

    from mechdx.engine.worker.types import Advance, Envoy, Layout, ModelInputs, Settings

    Readout: TypeAlias = Callable[[Tensor], Tensor]
    """Gives the logits of residuals."""
    Maps: TypeAlias = dict[int, list[Tensor]]
    """By depth, the weight and the bias of its affine map."""

    class FitSettings(Settings):
        steps: int
        batch_size: int
        learning_rate: float
        seed: int

    class Snapshot(TypedDict):
        """One depth's map after some `steps`, with its loss on the "stop" part."""

        weight: Tensor
        bias: Tensor
        loss: float
        steps: int

    class Fitted(TypedDict):
        """Each depth's best map, and the KL on the "test" part with it and without."""

        weight: Float[Tensor, "depth d d"]
        bias: Float[Tensor, "depth d"]
        steps: Int[Tensor, "depth"]
        tuned_kl: Float[Tensor, "depth"]
        plain_kl: Float[Tensor, "depth"]


PARTS = ("train", "stop", "test")
_PATIENCE = 3
"""Evaluations without a gain, after which a depth is left as it was at its best."""


def fit(
    root: Envoy,
    layout: Layout,
    sequences: dict[str, list[tuple[ModelInputs, list[int]]]],
    settings: FitSettings,
    advance: Advance | None = None,
) -> Fitted:
    """Fit the tuned lens. `sequences` lists, for each of `PARTS`, pairs of a model's inputs and the positions to use.

    "stop" decides when each depth has learned enough. "test" is used for nothing but the KL that is reported.
    """
    data = {part: _residuals_of(root, layout, sequences[part]) for part in PARTS}
    fitted: Fitted = apply(root, train, lambda h: unembed_residual(root, layout, h[None])[0], data, settings, advance)
    return fitted


def _residuals_of(
    root: Envoy, layout: Layout, sequences: list[tuple[ModelInputs, list[int]]]
) -> Float[Tensor, "depth token d"]:
    hidden = [
        residuals(root, layout, {"entry": "model", "inputs": inputs}, [positions])[0] for inputs, positions in sequences
    ]
    return torch.cat(hidden, 1)


def train(
    readout: Readout,
    data: dict[str, Float[Tensor, "depth token d"]],
    settings: FitSettings,
    advance: Advance | None = None,
) -> Fitted:
    """Fit a map for each depth but the last. Depths learn side by side, as many as the memory budget holds."""
    n_depths, _, width = data["train"].shape
    together = max(1, settings["store_bytes"] // (20 * width * width))
    best: list[Snapshot] = []
    for depths in torch.arange(n_depths - 1).split(together):
        report = partial(advance_share, advance, len(depths) / (n_depths - 1))
        best += _train_depths(readout, data, depths.tolist(), settings, report)
    maps = {depth: [snapshot["weight"], snapshot["bias"]] for depth, snapshot in enumerate(best)}
    tuned_kl = _losses(readout, data["test"], maps, settings)
    plain_kl = tuned_kl  # with no steps, the maps are still zero
    if settings["steps"]:
        zero_maps = {depth: [weight * 0, bias * 0] for depth, (weight, bias) in maps.items()}
        plain_kl = _losses(readout, data["test"], zero_maps, settings)
    return {
        "weight": torch.stack([snapshot["weight"] for snapshot in best]),
        "bias": torch.stack([snapshot["bias"] for snapshot in best]),
        "steps": torch.tensor([snapshot["steps"] for snapshot in best]),
        "tuned_kl": torch.tensor(list(tuned_kl.values())),
        "plain_kl": torch.tensor(list(plain_kl.values())),
    }


def _train_depths(
    readout: Readout, data: dict[str, Tensor], depths: list[int], settings: FitSettings, advance: Advance
) -> list[Snapshot]:
    """Train the maps of some depths with Adam, and return each at its best. One that stops gaining is dropped early."""
    states = data["train"]
    steps = settings["steps"]
    width = states.shape[-1]
    generator = torch.Generator().manual_seed(settings["seed"])
    maps = {
        depth: [torch.zeros(shape, device=states.device) for shape in ((width, width), (width,))] for depth in depths
    }
    optimizers = {depth: torch.optim.Adam(maps[depth], lr=settings["learning_rate"]) for depth in depths}
    first_losses = _losses(readout, data["stop"], maps, settings) if steps else dict.fromkeys(depths, 0.0)
    best = {depth: _snapshot(maps[depth], first_losses[depth], 0) for depth in depths}
    interval = max(1, steps // 10)
    for step in range(1, steps + 1):
        if maps:
            rows = torch.randperm(states.shape[1], generator=generator)[: settings["batch_size"]]
            target = readout(states[-1, rows]).float().softmax(-1)
            for depth, parameters in maps.items():
                _set_gradients(readout, states[depth, rows], parameters, target)
                optimizers[depth].param_groups[0]["lr"] = settings["learning_rate"] * (1 - (step - 1) / steps)
                optimizers[depth].step()
        if maps and (steps - step) % interval == 0:
            for depth, loss in _losses(readout, data["stop"], maps, settings).items():
                if loss < best[depth]["loss"]:
                    best[depth] = _snapshot(maps[depth], loss, step)
                elif best[depth]["steps"] and step - best[depth]["steps"] >= _PATIENCE * interval:
                    del maps[depth]
        advance(1 / steps)
    return list(best.values())


def _set_gradients(
    readout: Readout, states: Float[Tensor, "token d"], parameters: list[Tensor], target: Float[Tensor, "token vocab"]
) -> None:
    """Give one map's parameters the gradient of the mean KL(target ‖ lens)."""
    with torch.enable_grad():
        leaves = [parameter.detach().requires_grad_(True) for parameter in parameters]
        logits = readout(translate(states, *leaves))
    # The gradient of the KL with respect to the logits is the difference of the two distributions.
    slope = logits.detach().float().softmax(-1).sub_(target)
    gradients = torch.autograd.grad(logits, leaves, slope.to(logits.dtype))
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient / len(states)


def _snapshot(parameters: list[Tensor], loss: float, steps: int) -> Snapshot:
    weight, bias = parameters
    return {"weight": weight.to("cpu", copy=True), "bias": bias.to("cpu", copy=True), "loss": loss, "steps": steps}


def _losses(
    readout: Readout, states: Float[Tensor, "depth token d"], maps: Maps, settings: FitSettings
) -> dict[int, float]:
    """Return the mean of KL(output ‖ lens) at each depth of `maps`."""
    totals = dict.fromkeys(maps, 0.0)
    for batch in states.split(settings["batch_size"], 1):
        final = readout(batch[-1]).float().log_softmax(-1)
        for depth, (weight, bias) in maps.items():
            logits = readout(translate(batch[depth], weight.to(batch.device), bias.to(batch.device)))
            totals[depth] += float(divergence(final, logits.float().log_softmax(-1)).sum()) / states.shape[1]
    return totals
