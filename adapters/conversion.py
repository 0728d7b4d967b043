"""Holds a converted model to its original: both are run on the same tokens, and their last logits are compared."""

from __future__ import annotations

from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechdx.engine.base import evaluating
from mechdx.engine.probe_inputs import TEXT

REFERENCE_TOKENS = 96
COMPARED_POSITIONS = 4


def reference_ids(config: Any, tokenizer: Any) -> Int[Tensor, "1 position"]:
    """Return the tokens that a model of this transformers configuration is compared on."""
    context = getattr(config.get_text_config(decoder=True), "max_position_embeddings", None)
    length = min(REFERENCE_TOKENS, context or REFERENCE_TOKENS)
    return torch.tensor([(tokenizer.encode(TEXT, add_special_tokens=False) * length)[:length]])


def last_logits(module: Any, ids: Int[Tensor, "1 position"]) -> Float[Tensor, "1 compared vocab"]:
    """Return the logits that are compared, from a module that is called like a transformers model."""
    with torch.no_grad(), evaluating(module):
        return compared_part(module(input_ids=ids.to(module.device), use_cache=False).logits)


def compared_part(logits: Float[Tensor, "1 position vocab"]) -> Float[Tensor, "1 compared vocab"]:
    """Return the last positions' logits, in float32 on the CPU."""
    return logits[:, -COMPARED_POSITIONS:].to("cpu", torch.float32, copy=True)
