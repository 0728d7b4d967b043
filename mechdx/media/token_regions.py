"""A medium's tokens, gathered into a few regions: cells of a picture, or stretches of a sound or a video."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from mechdx.media.grids import Grid

_ROWS = {2: ("top", "bottom"), 3: ("top", "", "bottom")}
_COLUMNS = {2: ("left", "right"), 3: ("left", "", "right")}


@dataclass(frozen=True)
class TokenRegions:
    """Regions by name. Each token that has a place is in one."""

    positions: dict[str, tuple[int, ...]] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)
    """For a stretch, its seconds."""
    grids: list[Grid] = field(default_factory=list)
    """Where the regions lie. In place of positions, these hold the regions' indices."""


class _Region(NamedTuple):
    name: str
    positions: np.ndarray
    box: np.ndarray
    seconds: np.ndarray | None


def token_regions(medium: str, grids: list[Grid], side: int) -> TokenRegions:
    """Divide what the model sees of each picture into `side` × `side` cells, and each clip into as many stretches.

    A token belongs to the region that holds its middle. A region that gets none is left out.
    """
    regions = TokenRegions()
    items = sorted({grid.item for grid in grids})
    for item in items:
        own = [grid for grid in grids if grid.item == item]
        in_time = own[0].boxes is None or len(own[0].positions) > 1
        parts = list(_stretches(own[0], side**2) if in_time else _cells(own, side))
        suffix = f" of {medium} {item + 1}" if len(items) > 1 else ""
        indices = len(regions.positions) + np.arange(len(parts))
        for part in parts:
            regions.positions[part.name + suffix] = tuple(sorted(part.positions.tolist()))
            if in_time and part.seconds is not None:
                regions.labels[part.name + suffix] = f"stretch {part.seconds[0]:.2f}–{part.seconds[1]:.2f} s{suffix}"
        boxes = np.array([[part.box] for part in parts])
        if in_time:
            seconds = np.array([part.seconds for part in parts])
            regions.grids.append(Grid(item, indices[:, None, None], None if medium == "audio" else boxes[:1], seconds))
        else:
            regions.grids.append(Grid(item, indices[None, :, None], boxes, own[0].seconds))
    return regions


def _cells(grids: list[Grid], side: int) -> Iterator[_Region]:
    """Yield the cells of one picture, row by row. Each has the tokens of its tiles and of any thumbnail."""
    boxes = np.concatenate([grid.boxes.reshape(-1, 4) for grid in grids if grid.boxes is not None])
    is_shown = np.isfinite(boxes).all(1)
    positions = np.concatenate([grid.positions.ravel() for grid in grids])[is_shown]
    boxes = boxes[is_shown]
    columns, rows = _part_of(boxes[:, ::2], side), _part_of(boxes[:, 1::2], side)
    for row, column in np.unique([rows, columns], axis=1).T:
        inside = (rows == row) & (columns == column)
        name = f"region ({row + 1}, {column + 1})"
        if side in _ROWS:
            name = f"{f'{_ROWS[side][row]} {_COLUMNS[side][column]}'.strip() or 'centre'} region"
        yield _Region(name, positions[inside], _around(boxes[inside]), None)


def _stretches(grid: Grid, n_parts: int) -> Iterator[_Region]:
    assert grid.seconds is not None
    n_parts = min(n_parts, len(grid.seconds))
    parts = _part_of(grid.seconds, n_parts)
    box = _around(np.array([[0, 0, 1, 1]]) if grid.boxes is None else grid.boxes.reshape(-1, 4))
    for part in np.unique(parts):
        seconds = grid.seconds[parts == part]
        name = f"stretch {part + 1} of {n_parts}"
        yield _Region(name, grid.positions[parts == part].ravel(), box, np.array([seconds.min(), seconds.max()]))


def _part_of(stretches: np.ndarray, n_parts: int) -> np.ndarray:
    """Return which of equal parts holds each stretch's middle. One on a border goes to the later part."""
    middles = stretches @ [0.45, 0.55]
    shares = (middles - stretches.min()) / np.ptp(stretches)
    return np.asarray((shares * n_parts).astype(int).clip(0, n_parts - 1))


def _around(boxes: np.ndarray) -> np.ndarray:
    return np.concatenate([np.nanmin(boxes[:, :2], 0), np.nanmax(boxes[:, 2:], 0)])
