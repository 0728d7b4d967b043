"""The affine map behind a module, whatever form its weights are kept in."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from mechdx.core.errors import MechdxError
from mechdx.engine.weights.recording import Call, Recording, is_within
from mechdx.engine.worker.attribution.head_outputs import matrix_of


@dataclass(frozen=True)
class Affine:
    """The map `x @ weight + bias`. Its tensors may be the model's own, so they are never written to."""

    weight: Float[Tensor, "n_in n_out"]
    bias: Float[Tensor, " n_out"]

    def __call__(self, x: Float[Tensor, "... n_in"]) -> Float[Tensor, "... n_out"]:
        """Return the image of `x`, in float32 on the CPU."""
        return (x.to(self.weight) @ self.weight + self.bias).float().cpu()

    def columns(self, chosen: slice | Int[Tensor, " column"]) -> Affine:
        return Affine(self.weight[:, chosen], self.bias[chosen])

    def widened(self) -> Affine:
        """Return the same map in float32."""
        return Affine(self.weight.float(), self.bias.float())

    def times(self, factor: float) -> Affine:
        return self if factor == 1 else Affine(self.weight * factor, self.bias * factor)


def projection_of(recording: Recording, call: Call) -> Affine:
    """Return the map of a linear module, with any adapter merged in, once it has reproduced the module's call."""
    assert call.input is not None and call.output is not None
    module = recording.module(call.path)
    refuse_quantized(module, call.path)
    zero = torch.zeros(1, 1, call.input.shape[-1], dtype=call.input.dtype, device=call.device)
    bias = recording.run(call, zero).flatten()
    holders = [path for path, part in module.named_modules(prefix=call.path) if list(part.parameters(recurse=False))]
    # A wrapper around one plain module is looked through, so that no rounding comes from calling it.
    for path in dict.fromkeys([*(holders if len(holders) == 1 else ()), call.path]):
        affine = Affine(matrix_of(recording.root, {"path": path}, zero.to(bias.dtype)).to(bias), bias)
        if recording.agree(affine(call.input), call.output):
            return affine
    recording.require(affine(call.input), call.output, f"{call.path} is no linear map")
    return affine


def named_projections(recording: Recording, path: str) -> dict[str, Affine]:
    """Return the maps that a `HookedTransformer` module holds as parameters `W_x` and `b_x`, by their `W_x`."""
    module = recording.module(path)
    found = {}
    for name, parameter in module.named_parameters(recurse=False):
        if not name.lstrip("_").startswith("W_"):
            continue
        refuse_quantized(module, path)
        weight = parameter.detach()
        if weight.ndim == 3:
            weight = weight.flatten(0, 1) if name == "W_O" else weight.transpose(0, 1).flatten(1)
        bias = getattr(module, name.replace("W_", "b_"), None)
        found[name] = Affine(weight, weight.new_zeros(weight.shape[1]) if bias is None else bias.detach().flatten())
    return found


def linear_calls(recording: Recording, path: str) -> list[Call]:
    """Return the calls of the outermost linear modules inside the module at `path`."""
    calls = [call for call in recording.calls_within(path) if _is_linear(recording.module(call.path))]
    paths = {call.path for call in calls}
    return [call for call in calls if not any(is_within(call.path, outer) for outer in paths - {call.path})]


def refuse_quantized(module: nn.Module, path: str) -> None:
    """Raise if a module keeps a matrix in anything but plain floating-point numbers of 16 bits or more."""
    stored = [*module.parameters(), *(buffer for name, buffer in module.named_buffers() if "weight" in name)]
    packed = [
        tensor
        for tensor in stored
        if not tensor.is_floating_point() or tensor.itemsize < 2 or type(tensor) not in (nn.Parameter, Tensor)
    ]
    if packed or not stored:
        raise MechdxError(f"{path} is quantized, so it holds no plain matrix. Load the model without quantization")


def _is_linear(module: nn.Module) -> bool:
    return hasattr(module, "in_features") or getattr(getattr(module, "weight", None), "ndim", 0) == 2
