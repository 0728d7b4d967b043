"""Devices that have given wrong results in this field, and are therefore compared with the CPU."""

from typing import Any

import torch

from mechdx.engine.graph import Spec
from mechdx.engine.graph.sweep import difference
from mechdx.engine.graph.verdicts import compare

DOUBTED_DEVICES = {"mps"}


@torch.no_grad()
def against_cpu(module: Any, inputs: Spec, tolerance: float) -> Spec:
    """Whether the plain forward on the module's device is the one that a copy of its weights gives on the CPU."""

    def logits(device: Any, weights: dict[str, torch.Tensor]) -> Any:
        moved = {name: value.to(device) if isinstance(value, torch.Tensor) else value for name, value in inputs.items()}
        return torch.func.functional_call(module, weights, (), {**moved, "use_cache": False})["logits"][:, -4:].cpu()

    on_cpu = {name: value.cpu() for name, value in (*module.named_parameters(), *module.named_buffers())}
    gap = difference(logits(module.device, {}), logits("cpu", on_cpu))
    return {"tolerance": tolerance, **compare(gap, tolerance, f"the forward on {module.device}", "the CPU's logits")}
