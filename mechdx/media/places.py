"""Where the positions of a stack of patches or frames lie in its pictures or sounds."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from mechdx.media.clips import Audio, Video
from mechdx.media.grids import Grid
from mechdx.media.items import MediaItem, size_of


@dataclass(frozen=True)
class Extent:
    """An item without its content. This alone decides which patches or frames a model makes of it."""

    shape: tuple[int, ...]
    """Of a sound, its samples; of a picture, its rows and columns; of a video, its frames and those two."""
    rate: float = 0
    """Samples or frames a second."""
    indices: tuple[int, ...] = ()
    total: int = 0
    """These two are a `Video`'s."""

    @classmethod
    def of(cls, item: MediaItem) -> Extent:
        if isinstance(item, Audio):
            return cls(item.samples.shape, item.rate)
        if isinstance(item, Video):
            return cls(item.frames.shape[:3], item.fps, tuple(item.indices), item.total)
        return cls(size_of(item)[::-1])

    def filled(self, values: np.ndarray | float) -> MediaItem:
        """Return an item of this extent with these samples, or these shades of gray from 0 to 1."""
        from PIL import Image

        if len(self.shape) == 1:
            return Audio(np.broadcast_to(values, self.shape).astype(np.float32), int(self.rate))
        shades = np.round(np.multiply(values, 255)).astype(np.uint8)
        pixels = np.broadcast_to(shades, self.shape)[..., None].repeat(3, -1)
        if len(self.shape) == 2:
            return Image.fromarray(pixels)
        return Video(pixels, list(self.indices), self.total, self.rate)


@dataclass(frozen=True)
class Places:
    """What each position of a stack shows. Without `grids`, that is not known."""

    grids: list[Grid] = field(default_factory=list)
    unplaced: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """The positions that show no part of an item: "padding", and a "class token" or several "special tokens"."""

    def labels(self, n_positions: int) -> list[str]:
        """Return a label for each position, such as "row 3, column 5" or "1.24 s". Rows count from 1."""
        labels = [f"#{position}" for position in range(n_positions)]
        for name, positions in self.unplaced.items():
            for position in positions:
                labels[position] = name.removesuffix("s")
        for grid in self.grids:
            of_item = [other for other in self.grids if other.item == grid.item]
            within = [f"item {grid.item + 1}"] if len(of_item) < len(self.grids) else []
            if len(of_item) > 1:
                within.append(f"tile {of_item.index(grid) + 1}")
            for (step, row, column), position in np.ndenumerate(grid.positions):
                when = [] if grid.seconds is None else [f"{grid.seconds[step].mean():.2f} s"]
                where = [] if grid.boxes is None else [f"row {row + 1}, column {column + 1}"]
                labels[position] = ", ".join(within + when + where)
        return labels
