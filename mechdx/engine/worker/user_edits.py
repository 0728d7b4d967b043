"""A user's function as an edit. It must change each token's value by itself.

A pass may hold one step of a generation, the end of a prompt whose start is cached, padding, or other cases' rows. A
function that looked across those axes would mean something else on each path, so it is tried first, and refused.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from mechdx.engine.worker.verdicts import out_of_memory

if TYPE_CHECKING:
    from jaxtyping import Float
    from torch import Tensor

_TRIED_POSITIONS = 512
_TOLERANCE = 1e-3
"""Relative to the largest value. A product of matrices rounds differently in batches of other shapes."""


def applied(function: Callable[[Tensor], Any], value: Float[Tensor, "row position ..."]) -> Tensor:
    """Return what the function makes of a value, or raise if that cannot take the value's place."""
    changed = function(value)
    if not isinstance(changed, torch.Tensor):
        raise ValueError(f"the function of `Apply` must return a tensor, and returned {changed!r:.40}")
    if changed.shape != value.shape:
        raise ValueError(
            f"the function of `Apply` must return the shape that it is given, [batch, position, ...]: it was given "
            f"{tuple(value.shape)} and returned {tuple(changed.shape)}"
        )
    return changed.to(value)


def objection(function: Callable[[Tensor], Any], value: Float[Tensor, "1 position ..."]) -> str | None:
    """Return why a function cannot edit the site that has this value; None if it can."""
    tokens = value[0].float()
    change = partial(_on_copy, function)
    order = torch.randint(len(tokens), (2, _TRIED_POSITIONS), generator=torch.Generator().manual_seed(0))
    try:
        first, again = change(tokens[None]), change(tokens[None])
        if not _agree(first, again):
            return "the function of `Apply` gave two results for the same values, so no two runs could be compared"
        alone = torch.cat([change(token[None, None])[0] for token in tokens])
        if _agree(first, alone[None]) and _agree(change(tokens[order]), alone[order]):
            return None
    except Exception as error:  # whatever a user's code makes of these shapes
        if out_of_memory(error):
            raise
        if "`Apply`" in str(error):
            return str(error)
        return (
            f"the function of `Apply` raises {error!r:.160}. It gets a float32 tensor of [batch, position] and then "
            f"{tuple(tokens.shape[1:])}, on {tokens.device}, with any number of rows and positions"
        )
    return (
        "the function of `Apply` treats a token differently among others than alone, and a pass may hold any part of "
        "a batch, down to one token. Let it act on the last axes only, and choose the tokens with `at`"
    )


def _on_copy(function: Callable[[Tensor], Any], value: Tensor) -> Tensor:
    return applied(function, value.clone())


def _agree(ours: Tensor, theirs: Float[Tensor, "row position ..."]) -> bool:
    """Return whether two results are equal but for rounding, token by token: a sink's values dwarf the others'."""
    sizes = theirs.nan_to_num(0, 0, 0).abs().reshape(*theirs.shape[:2], -1).amax(-1)
    allowed = _TOLERANCE * sizes[(..., *[None] * (theirs.ndim - 2))] + 1e-6
    return bool((((ours - theirs).abs() <= allowed) | (ours == theirs) | (ours.isnan() & theirs.isnan())).all())
