"""Turns the arguments of `Layer.edit_attention` into the edits of `worker.attention_edits`. It travels with a trace."""

from __future__ import annotations

from math import isfinite
from numbers import Real
from typing import TYPE_CHECKING, Any, TypedDict

import torch

from mechdx.core.errors import MechdxError
from mechdx.engine.inputs.spans import ranges
from mechdx.engine.worker.attention_edits import attend
from mechdx.engine.worker.nnsight_compat import occurrence_of
from mechdx.engine.worker.sites import location_of

if TYPE_CHECKING:
    from mechdx.engine.tracing.state import TraceState
    from mechdx.engine.worker.types import AttentionEdit, Ranges

    class AttentionOptions(TypedDict):
        """The arguments of `Layer.edit_attention` that say how attention changes."""

        weight: float
        temperature: float
        scope: str
        boost: float


def edit_attention(state: TraceState, index: int, source: Any, queries: Any, options: AttentionOptions) -> None:
    """Check a user's arguments, and edit the attention of layer `index` in the running trace."""
    state.require("attention")
    _check_options(options)
    if state.shape is None:
        raise MechdxError("`edit_attention` cannot be split among invokes. Trace a list of the prompts instead.")
    n_rows, width = state.shape
    layer = state.layout["layers"][index]
    if layer["kind"] == "mlp":
        return
    if layer["kind"] == "linear":
        _check_linear(state, index, options)
    else:
        state.require("pattern")  # the edit goes in through it
    sources = _ranges_by_row("source", source, n_rows, width)
    readers = [None] * n_rows if queries is None else _ranges_by_row("queries", queries, n_rows, width)
    edits: list[AttentionEdit] = [
        {"row": row, "source": sources[row], "queries": readers[row], **options} for row in range(n_rows)
    ]
    end = None
    if state.cached_steps:
        if state.layout["sandbox"]:
            raise MechdxError("NDIF's sandbox does not say which step it is at. Generate with use_cache=False.")
        end = width + occurrence_of(location_of(state.nnsight, layer["sites"]["pattern"]))
    attend(state.nnsight, layer, edits, end)


def _check_options(options: AttentionOptions) -> None:
    numbers: list[Any] = [options["weight"], options["temperature"], options["boost"]]
    finite = all(isinstance(number, Real) and isfinite(number) for number in numbers)
    if not (finite and options["weight"] >= 0 and options["temperature"] > 0 and options["scope"] in ("within", "all")):
        raise MechdxError(
            f"`weight` is 0 or more, `temperature` above 0, and `scope` 'within' or 'all'; got {options}."
        )


def _check_linear(state: TraceState, index: int, options: AttentionOptions) -> None:
    """Raise for an edit that a linear-attention layer cannot take."""
    if options["temperature"] != 1 or options["boost"]:
        raise MechdxError(
            f"Layer {index} is linear and has no scores, so it takes a `weight` alone. Check its `.kind`."
        )
    if state.cached_steps:
        raise MechdxError(
            f"Layer {index} is linear, and is re-run on the whole sequence. Generate with use_cache=False."
        )
    if (index, "heads") in state.layout.get("edits", ()):
        raise MechdxError(
            f"The model edits the heads of linear layer {index}. Make that edit in the trace, after this."
        )


def _ranges_by_row(name: str, given: Any, n_rows: int, width: int) -> list[Ranges]:
    """Return the positions that the argument `name` selects, as ranges for each row."""
    chosen = torch.zeros(n_rows, width, dtype=torch.bool)
    try:
        if getattr(given, "ndim", 0) == 2 and torch.as_tensor(given).dtype == torch.bool:
            chosen[:] = torch.as_tensor(given)
        else:
            positions = torch.arange(width)[given.cpu() if isinstance(given, torch.Tensor) else given]
            if positions.ndim > 1:
                raise IndexError("it has two axes")
            chosen[:, positions] = True
    except (IndexError, RuntimeError, TypeError, ValueError) as error:
        raise MechdxError(
            f"`{name}` is positions among the {width} tokens, a slice, or a mask of shape ({n_rows}, {width}); "
            f"got {given!r:.80}."
        ) from error
    return [ranges(row.nonzero()[:, 0].tolist()) for row in chosen]
