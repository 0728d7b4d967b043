"""What the first layer of a stack of patches or frames receives, and from which pixels."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from mechdx.engine.worker.executor import forward, placed

if TYPE_CHECKING:
    from jaxtyping import Float, Int
    from torch import Tensor

    from mechdx.engine.worker.types import Actions, Envoy, Layout, ModelInputs, Pass, ResolvedSite


def first_residual(root: Envoy, layout: Layout, inputs: ModelInputs) -> Float[Tensor, "position d_model"]:
    """Return what the stack's first layer receives; for an encoder-decoder, its encoder's."""
    return _entering(root, layout, inputs, gradients=False)[0].float().cpu()


def pixel_owners(root: Envoy, layout: Layout, inputs: ModelInputs, name: str) -> tuple[Int[Tensor, " entry"], int, int]:
    """Return the position that each entry of the input `name` feeds; and the numbers of positions and of tiles.

    An entry that feeds none, or several, has -1.

    A position's number is read bit by bit: the gradient of the positions that have a bit set is exactly zero at the
    pixels that none of them depends on.
    """
    pixels = placed(inputs[name], root).clone().requires_grad_(True)
    residual, n_tiles = _entering(root, layout, {**inputs, name: pixels}, gradients=True)
    if not residual.requires_grad:
        return torch.full((pixels.numel(),), -1), len(residual), n_tiles
    direction = torch.randn(residual.shape, generator=torch.Generator().manual_seed(0)).to(residual)
    numbers = torch.arange(len(residual), device=residual.device)[:, None]
    owners = torch.zeros(pixels.numel(), dtype=torch.int32, device=pixels.device)
    is_known = torch.ones_like(owners, dtype=torch.bool)
    for bit in range(max(len(residual) - 1, 1).bit_length()):
        has_bit = (numbers >> bit) % 2 == 1
        feeds_set, feeds_clear = (
            torch.autograd.grad(residual, pixels, direction * chosen, retain_graph=True, materialize_grads=True)[0]
            .flatten()
            .ne(0)
            for chosen in (has_bit, ~has_bit)
        )
        owners += feeds_set.int() << bit
        is_known &= feeds_set ^ feeds_clear
    return owners.masked_fill(~is_known, -1).long().cpu(), len(residual), n_tiles


def _entering(root: Envoy, layout: Layout, inputs: ModelInputs, gradients: bool) -> tuple[Tensor, int]:
    """Return the first layer's input, and the number of tiles that the model holds it in."""
    stack = layout["stack"].get("source", layout)
    layer = stack["layers"][0]
    site = layer["sites"]["resid_pre"]
    as_held: ResolvedSite = {"name": "_held", "path": layer["path"], "at": "input"}
    unedited: Layout = {**stack, "edits": {}, "layers": [{**layer, "sites": {"resid_pre": site, "_held": as_held}}]}
    actions: Actions = {(0, "resid_pre"): [{"op": "read"}], (0, "_held"): [{"op": "read", "keep": torch.Tensor.size}]}
    plan: Pass = {"entry": "model", "inputs": inputs, "scored": 0, "actions": actions, "gradients": gradients}
    reads = forward(root, unedited, plan)["reads"]
    held = reads[0, "_held"]
    with torch.set_grad_enabled(gradients):
        return reads[0, "resid_pre"][0], held[0] if site.get("flat") and len(held) > 2 else 1
