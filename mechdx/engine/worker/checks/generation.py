"""The checks of generation's shortcuts: steps through a cache, padding, joined rows and a shared prefix."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from mechdx.engine.worker.decoding.joined_cache import croppable_length
from mechdx.engine.worker.decoding.joining import begin_after, joined
from mechdx.engine.worker.decoding.steps import begin, followed, shortened, step
from mechdx.engine.worker.executor import forward
from mechdx.engine.worker.sweep.run import difference
from mechdx.engine.worker.verdicts import attempt, compare

if TYPE_CHECKING:
    from typing import TypedDict

    from torch import Tensor

    from mechdx.engine.worker.types import Envoy, Layout, ModelInputs, Pass, Verdict

    class StepProbe(TypedDict):
        alone: ModelInputs
        """One prompt."""
        padded: ModelInputs
        """A batch whose last row is that prompt."""
        tokens: list[int]
        """Three tokens, with which two rows go on from it in opposite orders."""
        cut: int
        """The length of its prefix, which may be cut one token shorter too."""


_WHOLE = "the logits of whole passes"


def verify_steps(
    root: Envoy, layout: Layout, probe: StepProbe, wanted: list[str], tolerance: float
) -> dict[str, Verdict]:
    """Return the verdicts on the `wanted` ones of "cached_steps", "padded_steps", "joined_rows" and "shared_prefix"."""
    alone, padded = probe["alone"], probe["padded"]
    written = torch.tensor([probe["tokens"], probe["tokens"][::-1]])
    plan: Pass = {"entry": "model", "inputs": alone, "scored": written.shape[1], "reuse_towers": True}
    whole = torch.cat([forward(root, layout, {**plan, "inputs": followed(alone, row)})["logits"] for row in written])
    known = (written, whole, tolerance)
    trials = {
        "cached_steps": lambda: _check_steps(root, layout, alone, *known, "stepping through a cache"),
        "padded_steps": lambda: _check_steps(root, layout, padded, *known, "stepping on from a padded prompt"),
        "joined_rows": lambda: _check_joined_rows(root, layout, probe, *known),
        "shared_prefix": lambda: _check_shared_prefix(root, layout, probe, *known),
    }
    return {name: {"tolerance": tolerance, **attempt(trials[name])} for name in wanted}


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
    return compare(difference(stepped, whole), tolerance, subject, _WHOLE)


def _check_joined_rows(
    root: Envoy, layout: Layout, probe: StepProbe, written: Tensor, whole: Tensor, tolerance: float
) -> Verdict:
    """Check that two rows join one that is a token ahead, outgrow their room, and go on when that one has left."""
    ahead = step(root, layout, begin(root, layout, probe["alone"], True), written[:1, 0])
    last_row = len(probe["padded"]["input_ids"]) - 1
    state = joined(layout, [(ahead, [0], 0), (begin(root, layout, probe["padded"], True), [last_row] * 2, 0)], 1)
    gaps = []
    for rows, places in (([0, 1, 0], [1, 0, 0]), ([0, 1, 0], [2, 1, 1]), ([0, 1], [2, 2])):
        if len(rows) < len(state["mask"]):
            state = joined(layout, [(state, [2, 1], 0)], 1)
        state = step(root, layout, state, written[rows, places])
        gaps.append(difference(state["logits"], whole[rows, places]))
    return compare(torch.stack(gaps).max(), tolerance, "writing on from joined caches", _WHOLE)


def _check_shared_prefix(
    root: Envoy, layout: Layout, probe: StepProbe, written: Tensor, whole: Tensor, tolerance: float
) -> Verdict:
    """Check two prompts that go on from one prefix. What is `found` is the longest prefix that can be cropped."""
    alone, cut = probe["alone"], probe["cut"]
    prefix = begin(root, layout, shortened(alone, cut), True)
    croppable = min(map(croppable_length, prefix["cache"].values()))
    lasts = torch.tensor([1, 0 if cut <= croppable else 1])  # the second prompt is shorter, if it can be
    prompts = [torch.cat([alone["input_ids"][0], row[: last + 1]]) for row, last in zip(written, lasts, strict=True)]
    mask = torch.ones(2, len(prompts[0]), dtype=torch.long)
    mask[1, : len(prompts[0]) - len(prompts[1])] = 0
    ends = torch.stack([prompt[cut - len(prompts[0]) :] for prompt in prompts])
    state = begin_after(root, layout, {"input_ids": ends, "attention_mask": mask}, [prefix, prefix], 0)
    gaps = [difference(state["logits"], whole[[0, 1], lasts])]
    state = step(root, layout, state, written[[0, 1], lasts + 1])
    gaps.append(difference(state["logits"], whole[[0, 1], lasts + 1]))
    return {**compare(torch.stack(gaps).max(), tolerance, "going on from a cached prefix", _WHOLE), "found": croppable}
