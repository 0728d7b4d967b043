"""Passes through a stack other than the decoder of a decoder-only model: one whose layout has a `stack`.

Such a stack cannot be called by itself, so every pass calls the whole model. Its inputs hold the model's own arguments,
each under the prefix `ARGUMENT` and with a row for each row of the batch. Beside them, `input_ids` has an entry for
each of the stack's positions, as it does for a decoder, though the model may never get it.

A pass with the entry "stack" saves what it can around the stack. An encoder that ran before hands over its output, and
the output head runs at the scored positions alone.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from mechdx.engine.worker.attention import to_device
from mechdx.engine.worker.sites import module_at

if TYPE_CHECKING:
    from jaxtyping import Float
    from torch import Tensor

    from mechdx.engine.worker.types import Envoy, Layout, ModelInputs

ARGUMENT = "model:"
ENCODER_OUTPUT = ARGUMENT + "encoder_outputs"
REPLY_IDS = ARGUMENT + "decoder_input_ids"
REPLY_MASK = ARGUMENT + "decoder_attention_mask"
MASK_AT = "mechdx_mask_at"
"""The key of each row's masked position."""
MEDIA_AT = "mechdx_media_at"
"""The key of the first position at which a decoder gets a medium's token."""


def own_arguments(layout: Layout, inputs: ModelInputs) -> ModelInputs:
    """Return the model's own arguments among a stack's inputs."""
    arguments = {name.removeprefix(ARGUMENT): value for name, value in inputs.items() if name.startswith(ARGUMENT)}
    if ENCODER_OUTPUT in inputs:
        arguments["encoder_outputs"] = layout["stack"]["encoder_output"](inputs[ENCODER_OUTPUT])
    return arguments | layout["stack"]["options"]


def is_per_row(name: str, inputs: ModelInputs) -> bool:
    """Return whether rows that share a batch may differ in this input."""
    if name in ("input_ids", "inputs_embeds", MASK_AT):
        return True
    return name.startswith(ARGUMENT) and isinstance(inputs[name], torch.Tensor)


def at_answer(
    value: Float[Tensor, "row position d"], inputs: ModelInputs, scored: int
) -> Float[Tensor, "row scored d"]:
    """Return a value at the scored positions: the mask, if the inputs have one, and otherwise the last few."""
    if MASK_AT in inputs and value.shape[1] > 1:
        return value[torch.arange(len(value), device=value.device), to_device(inputs[MASK_AT], value)][:, None]
    return value[:, -scored:]


def scored_logits(logits: Tensor, inputs: ModelInputs, scored: int) -> Float[Tensor, "row scored vocab"]:
    """Return the model's logits at the scored positions. A classifier's stand at one position.

    A classifier with a single output gets a second of 0, so that a margin is that output and a softmax its sigmoid.
    """
    if logits.ndim > 2:
        return at_answer(logits, inputs, scored)
    return torch.nn.functional.pad(logits, (0, int(logits.shape[1] == 1)))[:, None]


def narrow_head(root: Envoy, layout: Layout, inputs: ModelInputs, scored: int) -> None:
    """Give a head that works position by position only the scored ones. Call it inside a trace, after the stack."""
    if layout["head"] is not None and layout["stack"]["kind"] in ("masked", "cross_decoder"):
        head = module_at(root, layout["head"])
        head.input = at_answer(head.input, inputs, scored)
