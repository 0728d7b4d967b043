"""Layers that carry several residual streams, as Gemma 3n's and DeepSeek-V4's do.

Their residual is the streams side by side. Attention and the MLP read a mixture of the streams, and what they write is
spread over them by weights that depend on the token. So `attn_out` and `mlp_out` are part of no sum.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from .layer_recording import is_linear

if TYPE_CHECKING:
    from .layer_recording import LayerRecording
    from .probe import Event


def add_branch_outputs(layer: LayerRecording, mixer: str | None) -> None:
    """Add `attn_out` and `mlp_out`: what the mixer and the largest module after it give, past any norm."""
    if mixer is None:
        return
    attended = _past_norms(layer, layer.probes.plain[mixer, None, "output"])
    layer.add("attn_out", attended)
    later = [
        event for event in layer.residual_shaped("output", attended.order) if not is_linear(layer.module(event.path))
    ]
    if later:
        mlp = max(later, key=lambda event: sum(weight.numel() for weight in layer.module(event.path).parameters()))
        layer.add("mlp_out", _past_norms(layer, mlp))


def _past_norms(layer: LayerRecording, output: Event) -> Event:
    """Return the output of the norm that an output goes into unchanged, if there is one; and otherwise that output."""
    for entry in layer.residual_shaped("input", output.order):
        has_matrix = any(weight.ndim > 1 for weight in layer.module(entry.path).parameters())
        if not has_matrix and torch.equal(layer.rows(entry), layer.rows(output)):
            return layer.probes.plain[entry.path, None, "output"]
    return output
