"""Runs a model on, a token at a time. Sampling, contrastive decoding and beam search all step through here."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from mechdx.engine.worker.edits import FRAME
from mechdx.engine.worker.executor import forward, with_encoder_output
from mechdx.engine.worker.kv_cache import with_rows
from mechdx.engine.worker.stacks import ARGUMENT, REPLY_IDS, REPLY_MASK, is_per_row

if TYPE_CHECKING:
    from typing import Required, TypedDict

    from jaxtyping import Float, Int
    from torch import Tensor

    from mechdx.engine.worker.types import Actions, Envoy, Frame, KVCache, Layout, ModelInputs, Pass, Reads

    class StepState(TypedDict, total=False):
        """Where a generation stands.

        With a `cache`, its rows may continue any of a padded batch of prompts. Without one there is a single `prompt`,
        and each row is run whole at every step.
        """

        logits: Required[Float[Tensor, "row vocab"]]
        """Of each row's next token."""
        reads: Reads
        """What the last step read."""
        attention: Float[Tensor, "row key"]
        """In a beam search that reads it: the newest token's attention."""
        cache: dict[str, KVCache]
        mask: Tensor
        positions: Tensor | None
        frame: Frame | None
        source: ModelInputs
        """Of an encoder-decoder, the arguments that stand for the encoder's input and output."""
        prompt: ModelInputs
        written: Int[Tensor, "row position"]
        """The tokens after the `prompt`."""


def begin(root: Envoy, layout: Layout, inputs: ModelInputs, cached: bool) -> StepState:
    """Run the prompts, and return the state before the first token."""
    has_source = "stack" in layout and layout["stack"]["kind"] == "cross_decoder"
    if cached and has_source:
        inputs = with_encoder_output(root, layout, inputs, {})
    plan: Pass = {"entry": "model", "inputs": inputs, "scored": 1, "reuse_towers": True}
    if cached:
        plan["stepping"] = True
    out = forward(root, layout, plan)
    logits = out["logits"][:, 0].float()
    if not cached:
        return {"logits": logits, "prompt": inputs, "written": torch.zeros(1, 0, dtype=torch.long)}
    if not out["cache"]:
        raise ValueError("the model returns no cache")
    mask = inputs[REPLY_MASK if has_source else "attention_mask"]
    positions = out["positions"]
    if positions is None and layout["towers"] and layout["takes_positions"]:
        # Left to count for itself, Qwen-VL would add the offset that it kept from the last image that it saw.
        positions = torch.arange(mask.shape[1], device=mask.device)[None]
    if positions is not None:  # whatever the decoder was given, in however many dimensions, goes on from there
        positions = positions[..., -1:].expand(*positions.shape[:-2], len(mask), 1)
    source = {name: value for name, value in inputs.items() if name.startswith(ARGUMENT)}
    frame = inputs.get(FRAME)
    return {
        "logits": logits,
        "cache": out["cache"],
        "mask": mask,
        "positions": positions,
        "frame": frame,
        "source": source,
    }


def step(
    root: Envoy,
    layout: Layout,
    state: StepState,
    tokens: Int[Tensor, "row"],
    rows: Int[Tensor, "row"] | None = None,
    actions: Actions | None = None,
) -> StepState:
    """Return the state after `tokens`, each continuing its one of the `rows`. Without `rows`, `state` is used up."""
    if "prompt" in state:
        return _step_whole(root, layout, state, tokens.cpu()[:, None], rows, actions or {})
    return extend(root, layout, state if rows is None else _copied(state, rows), tokens.cpu()[:, None], actions or {})


def _step_whole(
    root: Envoy, layout: Layout, state: StepState, tokens: Int[Tensor, "row 1"], rows: Tensor | None, actions: Actions
) -> StepState:
    written = torch.cat([state["written"] if rows is None else state["written"][rows], tokens], 1)
    plan: Pass = {"entry": "model", "inputs": state["prompt"], "scored": 1, "actions": actions, "reuse_towers": True}
    outs = [forward(root, layout, {**plan, "inputs": followed(state["prompt"], row)}) for row in written]
    reads = {site: torch.cat([out["reads"][site] for out in outs]) for site in outs[0]["reads"]}
    logits = torch.cat([out["logits"][:, 0].float() for out in outs])
    return {"logits": logits, "reads": reads, "prompt": state["prompt"], "written": written}


def _copied(state: StepState, rows: Int[Tensor, "row"]) -> StepState:
    """Return a copy of these rows of a state that has a cache."""
    positions, frame, source = state["positions"], state["frame"], state["source"]
    return {
        "logits": state["logits"],
        "cache": {name: with_rows(held, rows) for name, held in state["cache"].items()},
        "mask": state["mask"][rows],
        "positions": None if positions is None else positions[..., rows.to(positions.device), :],
        "frame": frame and {name: [by_row[row] for row in rows.tolist()] for name, by_row in frame.items()},
        "source": {name: value[rows] if is_per_row(name, source) else value for name, value in source.items()},
    }


def extend(
    root: Envoy, layout: Layout, state: StepState, tokens: Int[Tensor, "row position"], actions: Actions
) -> StepState:
    """Return the state after some more tokens of text in each row. The given one, which has a cache, is used up."""
    cache, positions, frame, source = state["cache"], state["positions"], state["frame"], state["source"]
    offset = state["mask"].shape[1]
    mask = torch.nn.functional.pad(state["mask"], (0, tokens.shape[1]), value=1)
    if positions is not None:
        positions = positions + torch.arange(1, tokens.shape[1] + 1, device=positions.device)
    # The mask goes along even if it hides nothing: nnsight would make up one that leaves out the cached positions.
    inputs = {"input_ids": tokens, "attention_mask": mask, **cache}
    if source:
        own = {ARGUMENT + name: held for name, held in cache.items()}
        inputs = {**source, **own, "input_ids": tokens, REPLY_IDS: tokens, REPLY_MASK: mask}
    if frame:
        inputs[FRAME] = frame
    plan: Pass = {"entry": "model", "inputs": inputs, "scored": 1, "stepping": True, "offset": offset}
    out = forward(root, layout, {**plan, "actions": actions, "positions": positions})
    return {
        "logits": out["logits"][:, 0].float(),
        "reads": out["reads"],
        "cache": out["cache"],
        "mask": mask,
        "positions": None if positions is None else positions[..., -1:],
        "frame": frame,
        "source": source,
    }


def shortened(inputs: ModelInputs, stop: int) -> ModelInputs:
    """Return the inputs of one unpadded prompt without the text from `stop` on."""
    by_token = [name for name in inputs if name in ("input_ids", "attention_mask") or name.endswith("token_type_ids")]
    return inputs | {name: inputs[name][:, :stop] for name in by_token}


def followed(inputs: ModelInputs, tokens: Int[Tensor, "position"]) -> ModelInputs:
    """Return the inputs of one unpadded prompt with text `tokens` after it."""
    longer = {**inputs, "input_ids": torch.cat([inputs["input_ids"], tokens[None]], 1)}
    if REPLY_IDS in inputs:
        return {**longer, REPLY_IDS: longer["input_ids"], REPLY_MASK: torch.ones_like(longer["input_ids"])}
    for name in inputs:
        if name == "attention_mask" or name.endswith("token_type_ids"):
            longer[name] = torch.nn.functional.pad(inputs[name], (0, len(tokens)), value=int(name == "attention_mask"))
    return longer
