"""The way to a model's weights: it keeps their recording up to date, and words every refusal."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import TypeVar

import torch

from mechdx.core.errors import CheckFailed, MechdxError, MissingName, first_line
from mechdx.engine.base import EngineModel
from mechdx.engine.weights.named import NamedWeights
from mechdx.engine.weights.recording import Mismatch, Recording, record
from mechdx.engine.worker.nnsight_compat import is_tracing

R = TypeVar("R")
Refusals = Mapping[str, str | None]


def prepare(model: EngineModel, refusals: Refusals, again: bool = False) -> Recording | str:
    """Return the recording of the model as it is now, or why there is none.

    It is made before a trace opens, since no run can start inside one.
    """
    if model.remote:
        return "the model is on a server, and its weights are not sent here. Load it without `remote`"
    if reason := model.layout.get("whole_inputs"):
        return f"{reason}, so no one matrix holds for every input"
    recordings = model.live.opened.proofs.setdefault("weights", {})
    if again or model.setup not in recordings:
        if is_tracing(model.root):
            return "the model has changed since this trace was opened. Read the weights outside it"
        try:
            with model.in_use():
                recordings[model.setup] = record(model, refusals)
        except Exception as error:  # a trace that asks for no weights must not fail here
            return f"the run that proves weights has failed ({first_line(error)})"
    recording: Recording = recordings[model.setup]
    return recording


def read(
    model: EngineModel, refusals: Refusals, subject: str, get: Callable[[NamedWeights], R], fold: bool, center: bool
) -> R:
    """Return what `get` makes of the model's weights. `subject` is what a refusal calls it."""
    tracing = is_tracing(model.root)

    def attempt(again: bool) -> R:
        recording = prepare(model, refusals, again)
        if isinstance(recording, str):
            raise MechdxError(recording)
        with torch.no_grad(), torch.autocast(model.setup[1].type, enabled=False), torch.autocast("cpu", enabled=False):
            return get(NamedWeights(recording, model.layout.get("edits", {}), fold, center))

    try:
        with nullcontext() if tracing else model.in_use():
            try:
                return attempt(again=not tracing and bool(model.live.user_code()))  # a hook may have a state
            except Mismatch:
                if tracing:
                    raise
                return attempt(again=True)  # a write to a weight's `.data` leaves no mark
    except MissingName as error:
        raise MissingName(f"There is no {subject}: {error}.") from None
    except Mismatch as error:
        advice = " If you have written to a weight's `.data`, read this once outside a trace." if tracing else ""
        raise CheckFailed(f"{subject} is refused on {model.name}: {error}.{advice}") from None
    except MechdxError as error:
        raise type(error)(f"{subject} is refused on {model.name}: {str(error).rstrip('.')}.") from None
