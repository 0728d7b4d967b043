"""What a norm does, measured by calling it. So a gain that is stored as (1 + w) needs no special case."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from mechdx.engine.weights.projections import Affine
from mechdx.engine.weights.recording import Call, Mismatch, Recording

_LARGE = 2.0**7
"""A size of input beside which a norm's epsilon is lost."""
_SMALL = 2.0**-8
"""A size of input at which the epsilon shows."""


@dataclass(frozen=True)
class Norm:
    """The map `gain * x / rms(x) + bias`, where `x` first loses its mean if the norm `centres`."""

    gain: Float[Tensor, "... d"]
    bias: Float[Tensor, "... d"]
    centres: bool

    def folded_into_reader(self, reader: Affine) -> Affine:
        """Return the map that gives for `x / rms(x)` what `reader` gives for the norm's output. It is in float32."""
        weight = reader.weight.float()
        scaled = self.gain.to(weight)[:, None] * weight
        if self.centres:
            scaled -= scaled.mean(0)
        return Affine(scaled, reader.bias.float() + self.bias.to(weight) @ weight)

    def folded_into_writer(self, writer: Affine) -> Affine:
        """Return the map whose image is the norm of `writer`'s, times a number for each token. It is in float32."""
        if self.bias.any():
            raise Mismatch("the norm after it has a bias, which cannot be folded into the weights before it")
        writer = centred(writer) if self.centres else writer
        gain = self.gain.to(writer.weight.device)
        return Affine(writer.weight * gain, writer.bias * gain)


def centred(affine: Affine) -> Affine:
    """Return the map whose images are those of `affine` less their mean. It is in float32."""
    weight, bias = affine.weight.float(), affine.bias.float()
    return Affine(weight - weight.mean(1, keepdim=True), bias - bias.mean())


def norm_at(recording: Recording, path: str) -> Norm:
    """Return the norm of the residual's width at `path`."""
    norm = measure_norm(recording, recording.call_of(path))
    width = norm.gain.shape[-1]
    return Norm(norm.gain.reshape(-1, width)[0], norm.bias.reshape(-1, width)[0], norm.centres)


def measure_norm(recording: Recording, call: Call) -> Norm:
    """Return a module as a norm whose gain and bias have its input's shape, once that has reproduced its call."""
    claim = f"{call.path} is neither a layer norm nor an RMS norm"
    if call.input is None or call.output is None or call.input.shape != call.output.shape:
        raise Mismatch(claim)
    recording.refuse_user_code([call.path])
    x = call.input.float()
    signs = torch.ones_like(x)
    signs[..., 1::2] = -1
    bias, large, small, constant = (
        recording.run(call, probe).float().cpu() for probe in (0 * signs, _LARGE * signs, _SMALL * signs, signs.abs())
    )
    gain = (large - bias) * signs
    centres = bool((constant - bias).norm() < gain.norm() / 2)
    epsilon = (_SMALL**2 * ((gain.norm() / (small - bias).norm()) ** 2 - 1)).clamp_min(0)
    if centres:
        x = x - x.mean(-1, keepdim=True)
    recording.require(gain * x / (x.square().mean(-1, keepdim=True) + epsilon).sqrt() + bias, call.output, claim)
    return Norm(gain, bias, centres)


def step_between(recording: Recording, calls: list[Call], before: Tensor, after: Tensor) -> Call | None:
    """Return the one of `calls` that turned `before` into `after`, if any did."""
    matching = (call for call in calls if recording.agree(call.input, before) and recording.agree(call.output, after))
    return next(matching, None)
