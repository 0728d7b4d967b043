"""Finds the layers of a vision model in stages, such as a Swin or a ResNet, and the grid that each works on.

The blocks of all stages are the layers of one stack. `worker.cells` says what its positions are.
"""

from __future__ import annotations

from math import sqrt
from typing import TYPE_CHECKING, Any

from torch import Tensor

from mechdx.engine.worker.cells import from_cells, to_cells
from mechdx.engine.worker.sweep.run import difference

from .layer_parts import mixer_kind
from .probe import Side, record
from .survey import Survey, Untraceable

if TYPE_CHECKING:
    from mechdx.engine.worker.types import Cells, Layer

PICTURE = "pixel_values"
_SIDES: dict[str, Side] = {"resid_pre": "input", "resid_post": "output"}
_MOST_CLASS_TOKENS = 2
_Size = tuple[int, int]


def staged_layers(survey: Survey, stages: list[str]) -> list[Layer]:
    """Return the layers in these stages, with their residual sites. A stage that holds no blocks is one itself."""
    picture = survey.arguments.get(PICTURE)
    if picture is None or picture.ndim != 4 or len(picture) != 1:
        raise Untraceable(
            f"the layers in {stages[0].rpartition('.')[0]!r} do not keep one shape of [batch, position, d_model]"
        )
    native = survey.logits()
    paths = [block for stage in stages for block in _blocks_of(survey, stage, native)]
    values = {}
    for path in paths:
        for side in _SIDES.values():
            value = survey.value(path, side)
            if value is None or value.ndim not in (3, 4) or len(value) != 1:
                raise Untraceable(f"the {side} of the layer {path!r} is not one grid of vectors")
            values[path, side] = value
    cells = dict(zip(values, _find_cells(list(values.values()), picture.shape[2:]), strict=True))
    _require_row_order(survey, paths[0], values[paths[0], "input"], cells[paths[0], "input"])
    layers: list[Layer] = []
    for path in paths:
        layers.append(
            {
                "path": path,
                "kind": mixer_kind(survey.model.get_submodule(path)),
                "arity": survey.events[path, None, "output"].arity,
                "mixers": [],
                "mixer": None,
                "mlp": None,
                "sites": {
                    name: {"name": name, "path": path, "at": side, "cells": cells[path, side]}
                    for name, side in _SIDES.items()
                },
                "sums": {},
                "branches": {},
                "outlet": None,
                "reshapes": values[path, "input"].shape != values[path, "output"].shape,
            }
        )
    return layers


def widest(survey: Survey, layers: list[Layer]) -> int:
    """Return the largest size of a position's value in any of these layers."""
    sites = [(layer["path"], side, layer["sites"][name]) for layer in layers for name, side in _SIDES.items()]
    values = [(site["cells"], survey.value(path, side)) for path, side, site in sites]
    return max(to_cells(cells, value).shape[-1] for cells, value in values if value is not None)


def _blocks_of(survey: Survey, stage: str, native: Tensor) -> list[str]:
    """Return the modules of a stage's own largest list, if nothing of the picture passes them by; else the stage."""
    blocks = survey.largest_list(lambda path: path.rpartition(".")[0] == stage)
    entering = survey.value(blocks[-1], "input") if blocks else None
    if entering is None:
        return [stage]
    restored = survey.logits({blocks[-1]: entering}, **{PICTURE: -survey.arguments[PICTURE]})
    return blocks if difference(restored, native) < 1e-5 else [stage]


def _find_cells(values: list[Tensor], picture: _Size) -> list[Cells]:
    """Return how each of these tensors lies on the grid of the coarsest."""
    grids = [value for value in values if value.ndim == 4]
    is_channels_first = all(_has_proportions(value.shape[2:], picture) for value in grids)
    if not is_channels_first and not all(_has_proportions(value.shape[1:3], picture) for value in grids):
        raise Untraceable("its layers' grids do not have the picture's proportions")
    forms: list[tuple[Any, _Size]] = []
    n_class_tokens = 0
    for value in values:
        if value.ndim == 3:
            height, width = _grid_of_tokens(value.shape[1], picture)
            n_class_tokens = max(n_class_tokens, value.shape[1] - height * width)
            forms.append(("tokens", (height, width)))
        elif is_channels_first:
            forms.append(("channels_first", (value.shape[2], value.shape[3])))
        else:
            forms.append(("channels_last", (value.shape[1], value.shape[2])))
    grid = (min(height for _, (height, _) in forms), min(width for _, (_, width) in forms))
    return [{"axes": axes, "size": size, "grid": grid, "n_class_tokens": n_class_tokens} for axes, size in forms]


def _has_proportions(size: tuple[int, ...], picture: _Size) -> bool:
    """Return whether a grid is the picture made smaller, give or take a place along either side."""
    height, width = size
    return abs(height * picture[1] - width * picture[0]) < max(picture)


def _grid_of_tokens(n_tokens: int, picture: _Size) -> _Size:
    """Return the grid of the picture's proportions that these tokens fill, but for a few class tokens."""
    for n_patches in range(n_tokens, max(n_tokens - _MOST_CLASS_TOKENS - 1, 0), -1):
        height = max(round(sqrt(n_patches * picture[0] / picture[1])), 1)
        size = (height, n_patches // height)
        if n_patches % height == 0 and abs(size[1] - height * picture[1] / picture[0]) < 1:
            return size
    raise Untraceable(f"a stage's {n_tokens} tokens fill no grid of the picture's proportions")


def _require_row_order(survey: Survey, layer: str, entering: Tensor, first: Cells) -> None:
    """Raise unless a change in one corner of the picture enters the first layer in that corner's cell.

    A list of tokens does not show its order, and some models keep theirs by window.
    """
    n_rows, n_columns = first["grid"]
    if n_rows * n_columns == 1:
        return
    corner, opposite = first["n_class_tokens"] + (n_rows - 1) * n_columns, first["n_class_tokens"] + n_columns - 1
    picture = survey.arguments[PICTURE]
    of_pixels: Cells = {**first, "axes": "channels_first"}
    by_cell = to_cells(of_pixels, picture)
    by_cell[:, corner] = 1 - by_cell[:, corner]
    arguments = survey.arguments | {PICTURE: from_cells(of_pixels, by_cell, picture)}
    changed = record(survey.root, arguments, only=layer.__eq__, until=layer)[layer, None, "input"].value
    assert changed is not None
    moved = to_cells(first, changed - entering)[0].norm(dim=-1)
    if not moved[opposite] < moved[corner] / 2:
        raise Untraceable("its stages do not hold their tokens row by row, so these cannot be placed in the picture")
