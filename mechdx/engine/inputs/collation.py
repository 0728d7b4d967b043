"""Encoded inputs, as the tensors of one batch."""

from collections.abc import Sequence

import torch
from einops import rearrange
from jaxtyping import Int
from torch import Tensor

from mechdx.core.errors import MechdxError
from mechdx.engine.inputs.encoded import Encoded, is_per_token, row_starts
from mechdx.engine.worker.stacks import ARGUMENT, MASK_AT, MEDIA_AT
from mechdx.engine.worker.types import ModelInputs


def collate(batch: Sequence[Encoded], pad: int, dtype: torch.dtype, takes_positions: bool) -> ModelInputs:
    """Return a batch as the model's keyword arguments."""
    starts = row_starts(batch)
    width = max(map(len, batch))
    mask = _padded([[1] * len(encoded) for encoded in batch], starts, width, 0)
    inputs = {}
    if argument := batch[0].argument:
        ids = _padded([encoded.ids for encoded in batch], starts, width, pad)
        inputs = {argument: ids, argument.replace("input_ids", "attention_mask"): mask}
    if any(encoded.tensors.keys() != batch[0].tensors.keys() for encoded in batch):
        raise MechdxError("Prompts with different kinds of media cannot share a batch. Trace them apart.")
    for name in batch[0].tensors:
        parts = [encoded.tensors[name] for encoded in batch]
        if is_per_token(name):  # tokens forced after the prompt are text, of type 0
            rows = [
                (part[0].tolist() + [0] * len(encoded))[: len(encoded)]
                for part, encoded in zip(parts, batch, strict=True)
            ]
            inputs[name] = _padded(rows, starts, width, 0)
        elif len(parts) == 1 and not isinstance(parts[0], Tensor):
            inputs[name] = parts[0]
        else:
            joined = _concatenated(parts)
            inputs[name] = joined.to(dtype) if joined.is_floating_point() else joined
    # A mask alone would leave learned positions counting the padding. Models with media place their own.
    if takes_positions and not mask.all() and not batch[0].tensors:
        inputs["position_ids"] = (mask.cumsum(-1) - 1).clamp_min(0)
    return inputs


def stack_inputs(batch: Sequence[Encoded], pad: int, dtype: torch.dtype, masked: bool = False) -> ModelInputs:
    """Return a batch as `worker.stacks` takes it. With `masked`, the logits are read at each row's first mask."""
    finals = [encoded.final or encoded for encoded in batch]
    arguments = collate(finals, pad, dtype, False)
    if sources := [final.source for final in finals if final.source is not None]:
        arguments |= collate(sources, pad, dtype, False)
    ids = _padded([encoded.ids for encoded in batch], row_starts(batch), max(map(len, batch)), pad)
    inputs: ModelInputs = {"input_ids": ids, **{ARGUMENT + name: value for name, value in arguments.items()}}
    if batch[0].final is not None:
        inputs[MEDIA_AT] = min((positions[0] for final in finals for positions in final.media.values()), default=0)
    if masked:
        inputs[MASK_AT] = torch.tensor([min(encoded.last, default=0) for encoded in batch])
    return inputs


def _padded(rows: list[list[int]], starts: list[int], width: int, fill: int) -> Int[Tensor, "batch position"]:
    padded = [([fill] * start + row + [fill] * width)[:width] for row, start in zip(rows, starts, strict=True)]
    return torch.tensor(padded)


def _concatenated(parts: list[Tensor]) -> Tensor:
    """Join tensors along the first axis. Other axes are filled up with zeros, as processors pad tiles and images."""
    if len(parts) == 1:
        return parts[0]
    sizes = torch.tensor([part.shape[1:] for part in parts], dtype=torch.long)
    lacking = sizes.amax(0) - sizes
    pads = rearrange([torch.zeros_like(lacking), lacking.flip(1)], "side part dim -> part (dim side)")
    return torch.cat([torch.nn.functional.pad(part, pad) for part, pad in zip(parts, pads.tolist(), strict=True)])
