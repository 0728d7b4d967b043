"""What each head writes to the residual, and the matrices of a layer's inlets and its outlet."""

from __future__ import annotations

from operator import attrgetter
from typing import TYPE_CHECKING, cast

import torch

from mechdx.engine.worker.nnsight_compat import torch_module
from mechdx.engine.worker.sites import first, module_at

if TYPE_CHECKING:
    from jaxtyping import Float
    from torch import Tensor

    from mechdx.engine.worker.types import Actions, Envoy, Layer, Outlet, Reads, ResolvedSite


def outlet_of(layer: Layer) -> Outlet:
    """Return the projection of a layer's heads. Callers have made sure that it was found."""
    outlet = layer["outlet"]
    assert outlet is not None
    return outlet


def head_reads(layer: Layer, index: int) -> Actions:
    """Return the reads that `head_writes` needs."""
    reads: Actions = {(index, "heads"): [{"op": "read"}]}
    if outlet_of(layer)["norm"]:
        reads[index, "attn_out"] = [{"op": "read", "early": True}]
    return reads


def head_writes(
    root: Envoy, layer: Layer, index: int, reads: Reads, baseline: Reads, matrix: Tensor | None
) -> Float[Tensor, "head row position d_model"]:
    """Return what each head adds to the residual in the run of `reads`, minus what it adds in that of `baseline`.

    Under a norm, a head is scaled as the sum of all was in that run. With no `matrix`, call it inside a trace.
    """
    outlet = outlet_of(layer)
    if not outlet["norm"]:
        scale = float(layer["sites"]["attn_out"].get("scale", 1))
        return scale * projected(root, outlet, reads[index, "heads"] - baseline[index, "heads"], matrix)
    return _normed_writes(root, outlet, index, reads, matrix) - _normed_writes(root, outlet, index, baseline, matrix)


def _normed_writes(
    root: Envoy, outlet: Outlet, index: int, reads: Reads, matrix: Tensor | None
) -> Float[Tensor, "head row position d_model"]:
    """Return each head's part of `attn_out`, where a norm follows the projection."""
    total = reads[index, "attn_out"]
    parts = projected(root, outlet, reads[index, "heads"], matrix)
    parts = parts * first(module_at(root, outlet["norm"])(torch.ones_like(total[:1, :1])))  # the norm's gain
    summed = parts.sum(0)
    scaled: Tensor = parts * (summed * total).sum(-1, True) / summed.square().sum(-1, True).clamp_min(1e-30)
    return scaled


def matrix_of(
    root: Envoy, projection: ResolvedSite | Outlet, like: Float[Tensor, "... n_in"]
) -> Float[Tensor, "n_in n_out"]:
    """Return a linear map's matrix. One that is packed, adapted, hooked or offloaded is found by calling its module."""
    site = cast("ResolvedSite", projection)  # an outlet has no `holder` and no `role`
    envoy = module_at(root, site.get("holder", site["path"]))
    module = torch_module(envoy)
    if "weight" in site:  # [head, d_model, d_head] for an inlet, and [head, d_head, d_model] for an outlet
        by_head: Tensor = attrgetter(site["weight"])(module).detach()
        return by_head.transpose(0, 1).flatten(1) if "role" in site else by_head.flatten(0, 1)
    weight = getattr(module, "weight", None)
    hooked = module._forward_hooks or module._forward_pre_hooks
    if type(weight) is torch.nn.Parameter and weight.dtype == like.dtype and not weight.is_meta and not hooked:
        if type(module) is torch.nn.Linear:
            return weight.detach().T
        if type(module).__name__ == "Conv1D":
            return weight.detach()
    size = like.shape[-1]
    units = torch.eye(size + 1, size, dtype=like.dtype, device=like.device)  # the last row is zero, and gives the bias
    images = first(envoy(units[None]))[0].flatten(1)
    return (images[:-1] - images[-1]).detach()


def projected(
    root: Envoy, outlet: Outlet, heads: Float[Tensor, "row position head d_head"], matrix: Tensor | None
) -> Float[Tensor, "head row position d_model"]:
    """Return each head's output through the projection, without its bias."""
    n_heads = heads.shape[2]
    if matrix is None and "weight" in outlet:
        matrix = matrix_of(root, outlet, heads.flatten(2))
    if matrix is not None:
        return torch.einsum("rphk,hkd->hrpd", heads, matrix.unflatten(0, (n_heads, -1))).float()
    alone = heads * torch.eye(n_heads + 1, n_heads).to(heads)[:, None, None, :, None]  # the last is the bias
    images = first(module_at(root, outlet["path"])(alone.flatten(3).flatten(0, 1))).float()
    by_head: Tensor = images.unflatten(0, (n_heads + 1, -1))
    return by_head[:-1] - by_head[-1]
