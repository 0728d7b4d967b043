"""What a model expects next, for the choices that are made while a case is encoded."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch

from mechdx.engine.worker.executor import forward

if TYPE_CHECKING:
    from mechdx.engine.worker.types import Envoy, Layout, ModelInputs


def next_tokens(
    root: Envoy, layout: Layout, questions: list[tuple[ModelInputs, list[int]]]
) -> list[tuple[float, float]]:
    """Return for each input the probability that one of its tokens comes next, and the entropy out of 1."""
    answers = []
    for inputs, tokens in questions:
        out = forward(root, layout, {"entry": "model", "inputs": inputs, "scored": 1, "reuse_towers": True})
        logits = out["logits"][0, 0]
        probabilities = logits.float().cpu().softmax(-1)
        chosen = probabilities[[token for token in tokens if token < len(logits)]].sum()
        answers.append((float(chosen), float(torch.special.entr(probabilities).sum()) / math.log(len(logits))))
    return answers
