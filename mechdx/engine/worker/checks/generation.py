"""The check of generation's shortcuts: steps through a cache, alone and in a padded batch."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from mechdx.engine.worker.decoding.steps import begin, followed, step
from mechdx.engine.worker.executor import forward
from mechdx.engine.worker.sweep.run import difference
from mechdx.engine.worker.verdicts import attempt, compare

if TYPE_CHECKING:
    from torch import Tensor

    from mechdx.engine.worker.types import Envoy, Layout, ModelInputs, Pass, Verdict


def verify_steps(
    root: Envoy, layout: Layout, alone: ModelInputs, padded: ModelInputs, tokens: list[int], tolerance: float
) -> dict[str, Verdict]:
    """Return the verdicts on stepping through a cache from the prompt `alone`, and from it in a `padded` batch.

    `padded` has a longer prompt and then that one. Two rows go on from it with `tokens`, in opposite orders.
    """
    written = torch.tensor([tokens, tokens[::-1]])
    plans: list[Pass] = [
        {"entry": "model", "inputs": followed(alone, row), "scored": len(tokens), "reuse_towers": True}
        for row in written
    ]
    whole = torch.cat([forward(root, layout, plan)["logits"] for plan in plans])
    trials = {
        "cached_steps": (alone, "stepping through a cache"),
        "padded_steps": (padded, "stepping on from a padded prompt"),
    }
    return {
        name: {
            "tolerance": tolerance,
            **attempt(_check_steps, root, layout, inputs, written, whole, tolerance, subject),
        }
        for name, (inputs, subject) in trials.items()
    }


def _check_steps(
    root: Envoy, layout: Layout, inputs: ModelInputs, written: Tensor, whole: Tensor, tolerance: float, subject: str
) -> Verdict:
    """Check steps in which rows are copied, carried on in place, and swapped. The state they copy must survive."""
    prompted = begin(root, layout, inputs, True)
    last_row_twice = torch.tensor([len(inputs["input_ids"]) - 1] * 2)
    step(root, layout, prompted, written[:, 1], last_row_twice)  # this must leave `prompted` as it is
    copied = step(root, layout, prompted, written[:, 0], last_row_twice)
    continued = step(root, layout, copied, written[:, 1])
    swapped = step(root, layout, continued, written[:, 2].flip(0), torch.tensor([1, 0]))
    stepped = torch.stack([copied["logits"], continued["logits"], swapped["logits"].flip(0)], 1)
    return compare(difference(stepped, whole), tolerance, subject, "the logits of whole passes")
