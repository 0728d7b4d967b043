"""Fitting the tuned lens: for each depth, an affine map under which its reading comes closest to the output.

Belrose et al. 2023 start from the logit lens and read the whole vocabulary at every step. Here a map starts from a
ridge regression to the last residual, which leaves little to learn, and each step reads a sample of the vocabulary.
The KL that is reported is over all of it.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

import torch

from mechdx.engine.worker.attention import to_device
from mechdx.engine.worker.checks.run import unembed_residual
from mechdx.engine.worker.executor import apply
from mechdx.engine.worker.fitting import advance_share
from mechdx.engine.worker.measures.lenses import divergence, residuals, translate
from mechdx.engine.worker.scores import head_rows
from mechdx.engine.worker.sites import final_norm, finish_logits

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

    class Head(TypedDict):
        whole: Readout
        part: Callable[[list[int]], Readout] | None
        """Makes a readout of these tokens alone. None if the output head cannot be read by rows."""

    class FitSettings(Settings):
        steps: int
        batch_size: int
        learning_rate: float
        seed: int

    class Snapshot(TypedDict):
        """One depth's map after some `steps` of Adam, with its loss on the "stop" part."""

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
_STARTS_SHARE = 0.25
"""About how much of a fit's time goes to choosing where it starts."""
_RIDGES = (0.01, 0.1, 1.0)
"""The penalties that a regression is tried with, as multiples of the residuals' mean variance."""
_SAMPLED = 4096
"""The number of the vocabulary's tokens that a batch is read on."""
_EVENLY = 0.1
"""The weight that all tokens share when they are sampled, beside the output's 1. The lens may favour any of them."""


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
    head: Head = {
        "whole": lambda h: unembed_residual(root, layout, h[None])[0],
        "part": partial(_readout_of, root, layout) if "answer_rows" in settings["shortcuts"] else None,
    }
    fitted: Fitted = apply(root, train, head, data, settings, advance)
    return fitted


def _readout_of(root: Envoy, layout: Layout, tokens: list[int]) -> Readout:
    """Return the function that gives these tokens' logits, from their rows of the output head."""
    weight, bias = head_rows(root, layout, tokens)
    return lambda h: finish_logits(
        layout, torch.nn.functional.linear(final_norm(root, layout, h[None])[0].to(weight), weight, bias)
    )


def _residuals_of(
    root: Envoy, layout: Layout, sequences: list[tuple[ModelInputs, list[int]]]
) -> Float[Tensor, "depth token d"]:
    hidden = [
        residuals(root, layout, {"entry": "model", "inputs": inputs}, [positions])[0] for inputs, positions in sequences
    ]
    return torch.cat(hidden, 1)


def train(
    head: Head, data: dict[str, Float[Tensor, "depth token d"]], settings: FitSettings, advance: Advance | None = None
) -> Fitted:
    """Fit a map for each depth but the last. Depths learn side by side, as many as the memory budget holds.

    With no `steps`, the maps are zero, and the lens is the logit lens.
    """
    n_depths, _, width = data["train"].shape
    zero = [torch.zeros(shape, device=data["train"].device) for shape in ((width, width), (width,))]
    exact: Head = {**head, "part": None}
    plain_kl = tuned_kl = _losses(exact, data["test"], dict.fromkeys(range(n_depths - 1), zero), settings)
    best = [_snapshot(zero, 0.0, 0)] * (n_depths - 1)
    if settings["steps"]:
        best = []
        for depths in torch.arange(n_depths - 1).split(max(1, settings["store_bytes"] // (20 * width * width))):
            share = len(depths) / (n_depths - 1)
            starting = partial(advance_share, advance, share * _STARTS_SHARE)
            training = partial(advance_share, advance, share * (1 - _STARTS_SHARE))
            starts = _best_starts(head, data, dict.fromkeys(depths.tolist(), zero), settings, starting)
            best += _train_depths(head, data, starts, settings, training)
        maps = {depth: [snapshot["weight"], snapshot["bias"]] for depth, snapshot in enumerate(best)}
        tuned_kl = _losses(exact, data["test"], maps, settings)
    return {
        "weight": torch.stack([snapshot["weight"] for snapshot in best]),
        "bias": torch.stack([snapshot["bias"] for snapshot in best]),
        "steps": torch.tensor([snapshot["steps"] for snapshot in best]),
        "tuned_kl": torch.tensor(list(tuned_kl.values())),
        "plain_kl": torch.tensor(list(plain_kl.values())),
    }


def _best_starts(
    head: Head, data: dict[str, Tensor], zero_maps: Maps, settings: FitSettings, advance: Advance
) -> dict[int, Snapshot]:
    """Return for each depth of `zero_maps` whichever does best on the "stop" part: that map, or a regression."""
    states = data["train"]
    losses = _losses(head, data["stop"], zero_maps, settings)
    best = {depth: _snapshot(zero_maps[depth], loss, 0) for depth, loss in losses.items()}
    for ridge in _RIDGES:
        maps = {depth: regression(states[depth], states[-1], ridge) for depth in zero_maps}
        for depth, loss in _losses(head, data["stop"], maps, settings).items():
            if loss < best[depth]["loss"]:
                best[depth] = _snapshot(maps[depth], loss, 0)
        advance(1 / len(_RIDGES))
    return best


def regression(states: Float[Tensor, "token d"], final: Float[Tensor, "token d"], ridge: float) -> list[Tensor]:
    """Return the weight and bias that best predict what the later layers add to `states`, by ridge regression."""
    states = states.float()
    added = final.float() - states
    mean = states.mean(0)
    centred = states - mean
    covariance = centred.T @ centred
    covariance.diagonal().add_(ridge * covariance.diagonal().mean())
    # A singular system gives a map that is not finite, and so is never the best.
    weight = torch.linalg.solve_ex(covariance, centred.T @ added).result.T.contiguous()
    return [weight, added.mean(0) - weight @ mean]


def _train_depths(
    head: Head, data: dict[str, Tensor], best: dict[int, Snapshot], settings: FitSettings, advance: Advance
) -> list[Snapshot]:
    """Train some depths' maps on from `best` with Adam, and return each at its best. One that stops gaining is dropped.

    Adam sees a map of the centred residual, so that the weight's steps do not move the mean. Its rates are in units of
    the last residual's spread, so that one rate suits every depth and model.
    """
    states = data["train"]
    steps = settings["steps"]
    generator = torch.Generator().manual_seed(settings["seed"])
    rate = settings["learning_rate"] * float(states[-1].float().std(0).median())
    means = {depth: states[depth].float().mean(0) for depth in best}
    centred: Maps = {}
    optimizers = {}
    for depth, start in best.items():
        weight = start["weight"].to(states.device, copy=True)
        centred[depth] = [weight, start["bias"].to(states.device) + weight @ means[depth]]
        length = float((states[depth] - means[depth]).norm(dim=-1).mean()) or 1.0
        groups = [{"params": centred[depth][:1], "first": rate / length}, {"params": centred[depth][1:], "first": rate}]
        optimizers[depth] = torch.optim.Adam(groups)
    interval = max(1, steps // 10)
    batches = _shuffled_batches(states.shape[1], settings["batch_size"], generator)
    for step in range(1, steps + 1):
        if centred:
            rows = next(batches)
            readout, target = sampled_vocabulary(head, states[-1, rows], generator)
            probabilities = target.exp()
            for depth, parameters in centred.items():
                _set_gradients(readout, states[depth, rows], means[depth], parameters, probabilities)
                for group in optimizers[depth].param_groups:
                    group["lr"] = group["first"] * (1 - (step - 1) / steps)
                optimizers[depth].step()
        if centred and (steps - step) % interval == 0:
            maps = {depth: [weight, bias - weight @ means[depth]] for depth, (weight, bias) in centred.items()}
            for depth, loss in _losses(head, data["stop"], maps, settings).items():
                if loss < best[depth]["loss"]:
                    best[depth] = _snapshot(maps[depth], loss, step)
                elif best[depth]["steps"] and step - best[depth]["steps"] >= _PATIENCE * interval:
                    del centred[depth]
        advance(1 / steps)
    return list(best.values())


def _shuffled_batches(n_rows: int, size: int, generator: torch.Generator) -> Iterator[Int[Tensor, " row"]]:
    """Yield whole batches without end, in a new order for each epoch."""
    while True:
        yield from torch.randperm(n_rows, generator=generator).split(size)[: max(1, n_rows // size)]


def sampled_vocabulary(
    head: Head, final: Float[Tensor, "row d"], generator: torch.Generator
) -> tuple[Readout, Float[Tensor, "row sampled"]]:
    """Return a readout of some tokens that stand for the vocabulary, and the output's log-probabilities among them.

    Tokens are drawn without replacement by their mean probability in these rows (priority sampling; Duffield, Lund and
    Thorup 2007), so the likely ones are always in. Each logit is raised by the log of the number of tokens that it
    stands for. A lens that equals the output still has no loss. A small vocabulary is read whole.
    """
    logits = head["whole"](final).float()
    size = logits.shape[-1]
    if head["part"] is None or size <= 2 * _SAMPLED:
        return head["whole"], logits.log_softmax(-1)
    weights = logits.softmax(-1).mean(0) + _EVENLY / size
    priorities, tokens = (weights / to_device(1 - torch.rand(size, generator=generator), weights)).topk(_SAMPLED + 1)
    tokens = tokens[:-1]
    raised = (priorities[-1] / weights[tokens]).log().clamp_min(0)
    readout = head["part"](tokens.tolist())
    return lambda h: readout(h) + raised, (logits[:, tokens] + raised).log_softmax(-1)


def _set_gradients(
    readout: Readout,
    states: Float[Tensor, "row d"],
    mean: Float[Tensor, " d"],
    parameters: list[Tensor],
    target: Float[Tensor, "row vocab"],
) -> None:
    """Give the parameters of a map of `states - mean` the gradient of the mean KL(target ‖ lens)."""
    with torch.enable_grad():
        weight, bias = leaves = [parameter.detach().requires_grad_(True) for parameter in parameters]
        moved = states + torch.nn.functional.linear(states.float() - mean, weight, bias)
        logits = readout(moved.to(states.dtype))
    # The gradient of the KL with respect to the logits is the difference of the two distributions.
    slope = logits.detach().float().softmax(-1).sub_(target)
    gradients = torch.autograd.grad(logits, leaves, slope.to(logits.dtype))
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient / len(states)


def _snapshot(parameters: list[Tensor], loss: float, steps: int) -> Snapshot:
    weight, bias = parameters
    return {"weight": weight.to("cpu", copy=True), "bias": bias.to("cpu", copy=True), "loss": loss, "steps": steps}


def _losses(head: Head, states: Float[Tensor, "depth token d"], maps: Maps, settings: FitSettings) -> dict[int, float]:
    """Return the mean of KL(output ‖ lens) at each depth of `maps`. Every call samples the vocabulary alike."""
    generator = torch.Generator().manual_seed(settings["seed"])
    totals = dict.fromkeys(maps, 0.0)
    for batch in states.split(settings["batch_size"], 1):
        readout, final = sampled_vocabulary(head, batch[-1], generator)
        for depth, (weight, bias) in maps.items():
            logits = readout(translate(batch[depth], weight.to(batch.device), bias.to(batch.device)))
            totals[depth] += float(divergence(final, logits.float().log_softmax(-1)).sum()) / states.shape[1]
    return totals
