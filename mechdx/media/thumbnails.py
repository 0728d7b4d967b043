"""Small copies of a case's media, for a case's card on a page, and with their patches for an overlay."""

from __future__ import annotations

import base64
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from mechdx.media.grids import Grid
from mechdx.media.images import read_image
from mechdx.media.items import MediaItem
from mechdx.media.token_maps import Map

if TYPE_CHECKING:
    from PIL.Image import Image as PilImage

_LONGEST_SIDE = {"image": 512, "video": 256}
_WAVEFORM = (1024, 128)
_CARD_SIDE, _GAP = 256, 8


@dataclass(frozen=True, eq=False)
class Picture:
    """A small JPEG of one view of a medium, with the tokens that lie on it."""

    item: int
    """Which of the case's images or clips."""
    jpeg: bytes
    """In base64."""
    aspect: float
    part: str
    """What part of the medium it is, if not all."""
    seconds: float
    """A sound's length; NaN for anything else."""
    positions: np.ndarray
    boxes: np.ndarray
    """(patch, 4): left, top, right and bottom, as fractions."""


def pictures(token_map: Map) -> list[Picture]:
    """Return a picture for each image, sound and step of a video, and one more where tiles overlap a whole view."""
    thumbnails = []
    for index, item in enumerate(token_map.items):
        name = f"{token_map.medium} {index + 1}" if len(token_map.items) > 1 else ""
        grids = [grid for grid in token_map.grids if grid.item == index]
        for image, part, positions, boxes in _parts(token_map.medium, item, grids):
            shown = np.isfinite(boxes).all(-1)
            aspect = image.width / image.height
            caption = ", ".join(filter(None, (name, part)))
            seconds = item.seconds if token_map.medium == "audio" else np.nan
            jpeg = _jpeg(image, _LONGEST_SIDE.get(token_map.medium, _WAVEFORM[0]))
            thumbnails.append(Picture(index, jpeg, aspect, caption, seconds, positions[shown], boxes[shown]))
    return thumbnails


def side_by_side(images: Sequence[Any]) -> str:
    """Return small copies of a case's images in a row, as one JPEG in base64. It has none of their files' metadata."""
    from PIL import Image

    copies = [read_image(image, _CARD_SIDE) for image in images]
    for copy in copies:
        copy.thumbnail((_CARD_SIDE, _CARD_SIDE))
    lefts = np.cumsum([0, *(copy.width + _GAP for copy in copies)]).tolist()
    row = Image.new("RGB", (lefts[-1] - _GAP, max(copy.height for copy in copies)), "white")
    for copy, left in zip(copies, lefts, strict=False):
        row.paste(copy, (left, 0))
    return _jpeg(row, max(row.size)).decode()


def _parts(medium: str, item: MediaItem, grids: list[Grid]) -> Iterator[tuple[PilImage, str, np.ndarray, np.ndarray]]:
    """Yield each view of an item: its image, its caption, and the positions and boxes of its tokens."""
    from PIL import Image

    if medium == "image":
        sheets = _sheets(grids)
        for sheet in sheets:
            part = "whole" if len(sheets) > 1 else ""
            if len(sheet) > 1:
                part = f"{len(sheet)} tiles"
            positions = np.concatenate([grid.positions.ravel() for grid in sheet])
            yield item, part, positions, np.concatenate([_boxes(grid) for grid in sheet])
        return
    for grid in grids:
        assert grid.seconds is not None
        if medium == "audio":
            left, right = grid.seconds.T / item.seconds
            boxes = np.stack([left, np.zeros_like(left), right, np.ones_like(left)], 1)
            yield _waveform(item.samples), "", grid.positions.ravel(), boxes
            continue
        starts = np.array(item.stretches)[:, 0]
        for positions, (start, stop) in zip(grid.positions, grid.seconds, strict=True):
            frame = Image.fromarray(item.frames[np.abs(starts - start).argmin()])
            yield frame, f"{start:.1f} to {stop:.1f} s", positions.ravel(), _boxes(grid)


def _boxes(grid: Grid) -> np.ndarray:
    assert grid.boxes is not None
    return grid.boxes.reshape(-1, 4)


def _sheets(grids: list[Grid]) -> list[list[Grid]]:
    """Group the grids so that those of one sheet do not overlap."""

    def overlap(*pair: Grid) -> bool:
        low = np.array([np.nanmin(_boxes(grid), 0)[:2] for grid in pair])
        high = np.array([np.nanmax(_boxes(grid), 0)[2:] for grid in pair])
        return bool((high.min(0) - low.max(0)).clip(0).prod() > 0.25 * (high - low).prod(1).min())

    sheets: list[list[Grid]] = []
    for grid in grids:
        if not np.isfinite(_boxes(grid)).any():
            continue
        free = next((sheet for sheet in sheets if not any(overlap(grid, other) for other in sheet)), None)
        if free is None:
            sheets.append([grid])
        else:
            free.append(grid)
    return sheets


def _waveform(samples: np.ndarray) -> PilImage:
    from PIL import Image

    width, height = _WAVEFORM
    peaks = np.maximum.reduceat(np.abs(samples), np.arange(width) * len(samples) // width)
    inside = np.abs(np.linspace(-1, 1, height))[:, None] <= np.maximum(0.95 * peaks / (peaks.max() or 1), 0.01)
    return Image.fromarray(np.where(inside, 110, 255).astype(np.uint8))


def _jpeg(image: PilImage, longest: int) -> bytes:
    small = image.copy()
    buffer = io.BytesIO()
    small.thumbnail((longest, longest))
    small.save(buffer, "JPEG", quality=85)
    return base64.b64encode(buffer.getvalue())
