"""What a hand-written trace takes: text, messages, token ids, cases, lists of these, or a tokenizer's output."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from mechdx.core.case import MEDIA, Case
from mechdx.core.errors import MechdxError
from mechdx.core.journal import Journal
from mechdx.engine.inputs.attended_spans import note_absent
from mechdx.engine.inputs.encoded import Encoded
from mechdx.engine.model import WhiteBoxModel
from mechdx.engine.worker.types import ModelInputs


def encode(model: WhiteBoxModel, x: Any, chat: bool | None, writing: bool = False) -> list[Encoded]:
    """Return one encoded prompt for each row. `writing` is for generation, which leaves a thought open."""
    if chat is not None and not isinstance(chat, bool):
        raise MechdxError(f"`chat` is True or False; got {chat!r:.80}.")
    if chat and not model.encoder.chat:
        raise MechdxError("`chat=True` was given, but the model has no chat template, or was loaded without it.")
    x = as_lists(x)
    if isinstance(x, list | tuple) and not x:
        raise MechdxError("There is nothing to trace: the input is empty.")
    return [_encode_one(model, as_lists(item), chat, writing) for item in (x if is_batch(x) else [x])]


def _encode_one(model: WhiteBoxModel, item: Any, chat: bool | None, writing: bool) -> Encoded:
    encoder = model.encoder
    if isinstance(item, list | tuple) and item and all(isinstance(token, Integral) for token in item):
        size = model.layout["vocabulary"]
        if not all(0 <= token < size for token in item):
            raise MechdxError(f"Token ids run from 0 to {size - 1}; got {min(item)} to {max(item)}.")
        return encoder.encode([int(token) for token in item])
    is_messages = isinstance(item, list | tuple) and not is_batch(item)
    if not isinstance(item, Case | str) and not is_messages:
        raise MechdxError(f"A trace takes text, messages, token ids, a Case or a list of them; got {item!r:.80}.")
    return encoder.encode_case(item if isinstance(item, Case) else Case(item), chat=chat, writing=writing)


def warn_of_absences(model: WhiteBoxModel, batch: Sequence[Encoded], n_new: int) -> None:
    """Warn if an edit names tokens that an input lacks."""
    note_absent(model.encoder.attended, batch, Journal(), n_new)


def tokenized_inputs(model: WhiteBoxModel, tokenized: Mapping[str, Any]) -> ModelInputs:
    """Return a tokenizer's own output as inputs. Its pad token may be one that the model has no embedding for."""
    inputs = dict(tokenized)
    ids, mask = inputs.get("input_ids"), inputs.get("attention_mask")
    if isinstance(ids, Tensor) and isinstance(mask, Tensor) and ids.shape == mask.shape:
        unknown_padding = (mask == 0) & (ids >= model.layout["vocabulary"])
        inputs["input_ids"] = ids.masked_fill(unknown_padding, model.encoder.tokenizer.pad_token_id or 0)
    return inputs


def refuse_raw_media(attends_media: bool, x: Any, kwargs: dict[str, Any]) -> None:
    """Raise if an edit needs a medium's positions, and the medium is given as bare tensors."""
    given = [*(x if hasattr(x, "keys") else ()), *kwargs]
    media = [name for name in given if any(word in name for word in ("pixel", "features", *MEDIA))]
    if media and attends_media:
        raise MechdxError(f"An edit cannot find a medium that is given as `{media[0]}`. Trace a Case that has it.")


def unpadded(tokenized: Mapping[str, Any]) -> list[Encoded]:
    """Return each row of a tokenizer's own output, without its padding."""
    if tokenized.get("input_ids") is None:
        return []
    ids = torch.atleast_2d(torch.as_tensor(tokenized["input_ids"]))
    mask = tokenized.get("attention_mask")
    is_token = mask != 0 if isinstance(mask, Tensor) and mask.shape == ids.shape else torch.ones_like(ids).bool()
    return [Encoded(row[kept].tolist()) for row, kept in zip(ids, is_token, strict=True)]


def is_tokenized(x: Any) -> bool:
    """Return whether `x` is the output of a tokenizer or a processor."""
    return isinstance(x, Mapping) and bool(x.keys() & {"input_ids", "pixel_values", "input_features", "input_values"})


def is_ragged(batch: Sequence[Encoded]) -> bool:
    """Return whether the rows differ in length, in any stack."""
    return len({tuple(map(len, encoded.all_ids)) for encoded in batch}) > 1


def as_lists(x: Any) -> Any:
    """Return a tensor or an array of ids as lists, and anything else as it is."""
    return x.tolist() if hasattr(x, "tolist") else x


def is_batch(x: Any) -> bool:
    """Return whether `x` is a list of inputs, as opposed to one input that is a list of token ids or of messages."""
    return isinstance(x, Sequence) and not isinstance(x, str) and bool(x) and not isinstance(x[0], Integral | Mapping)
