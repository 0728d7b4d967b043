"""The standard shape of a site in a stack of stages, whose grid gets coarser from one stage to the next.

A position is a cell of the coarsest grid, row by row, after any class tokens. Its value is every vector in that cell,
joined. Zeros stand where there is none: at a class token that only a later stage has, and in the smaller cells of a
grid that does not divide evenly. What is written there is dropped.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from jaxtyping import Float, Int
    from torch import Tensor

    from mechdx.engine.worker.types import Cells


def to_cells(cells: Cells, own: Tensor) -> Float[Tensor, "row position d_cell"]:
    """Return the model's own tensor by cell."""
    vectors = own.flatten(2).transpose(1, 2) if cells["axes"] == "channels_first" else own.flatten(1, -2)
    slots, n_slots = _slots(cells, own)
    n_positions = cells["n_class_tokens"] + cells["grid"][0] * cells["grid"][1]
    by_slot = vectors.new_zeros(len(own), n_positions * n_slots, vectors.shape[-1]).index_copy(1, slots, vectors)
    return by_slot.reshape(len(own), n_positions, -1)


def from_cells(cells: Cells, value: Float[Tensor, "row position d_cell"], own: Tensor) -> Tensor:
    """Return a value in the shape of the model's `own` tensor. This undoes `to_cells`."""
    slots, n_slots = _slots(cells, own)
    vectors = value.reshape(len(own), -1, value.shape[-1] // n_slots)[:, slots]
    return (vectors.transpose(1, 2) if cells["axes"] == "channels_first" else vectors).reshape(own.shape)


def _slots(cells: Cells, own: Tensor) -> tuple[Int[Tensor, " vector"], int]:
    """Return the place of each of a tensor's vectors among those of all cells, and how many places a cell has."""
    n_own_tokens = 0
    if cells["axes"] == "tokens":
        height, width = cells["size"]
        n_own_tokens = own.shape[1] - height * width
        if not 0 <= n_own_tokens <= cells["n_class_tokens"]:
            raise ValueError(f"a stage has {own.shape[1]} tokens, where it had a grid of {height} × {width}")
    else:
        height, width = own.shape[2:] if cells["axes"] == "channels_first" else own.shape[1:3]
    n_rows, n_columns = cells["grid"]
    row, in_row, cell_height = _divided(height, n_rows)
    column, in_column, cell_width = _divided(width, n_columns)
    n_slots = cell_height * cell_width
    cell = cells["n_class_tokens"] + row[:, None] * n_columns + column
    slots = cell * n_slots + in_row[:, None] * cell_width + in_column
    return torch.cat([torch.arange(n_own_tokens) * n_slots, slots.flatten()]).to(own.device), n_slots


def _divided(length: int, n_parts: int) -> tuple[Int[Tensor, " place"], Int[Tensor, " place"], int]:
    """Divide an axis as evenly as can be. Return each place's part, its index in that, and the longest part's size."""
    if length < n_parts:
        raise ValueError(f"the picture is too small: a stage has {length} places along a side of {n_parts} cells")
    places = torch.arange(length)
    part = places * n_parts // length
    return part, places - torch.searchsorted(part, part), -(-length // n_parts)
