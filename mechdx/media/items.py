"""A case's media of all three kinds: reading them, comparing them and blanking them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from mechdx.core.case import MEDIA, Case, Region
from mechdx.core.errors import CaseError
from mechdx.media.clips import Audio, Video, is_audio_pair, read_audio, read_video
from mechdx.media.images import read_image

MediaItem: TypeAlias = Any
"""An opened item: a PIL image, an `Audio` or a `Video`, according to the medium that it is listed under."""

Media = dict[str, list[MediaItem]]
"""The opened items of each medium that is filled in."""


@dataclass(frozen=True, eq=False)
class Altered:
    """An item that an analyzer has changed. A user's function gets it in the form of the one that was `given`."""

    item: MediaItem
    given: Any


def read_media(case: Case, audio_rate: int | None, prefix: str = "") -> Media:
    """Open the case's media, or with `prefix="corrupted_"` their counterfactuals."""
    readers: dict[str, Callable[[Any], MediaItem]] = {
        "image": read_image,
        "audio": lambda item: read_audio(item, audio_rate),
        "video": read_video,
    }
    listed = {medium: items_of(medium, getattr(case, prefix + medium)) for medium in MEDIA}
    return {
        medium: [readers[medium](item.item if isinstance(item, Altered) else item) for item in items]
        for medium, items in listed.items()
        if items
    }


def same(a: MediaItem, b: MediaItem) -> bool:
    """Return whether two opened items have the same content."""
    return bool(np.array_equal(values_of(a), values_of(b)))


def blanked(item: MediaItem, *regions: Region | None) -> MediaItem:
    """Return the item with all of it, or only some regions, in its mean colour; audio is made silent."""
    from PIL import Image

    values = values_of(item).copy()
    blank = 0 if isinstance(item, Audio) else values.reshape(-1, 3).mean(0).round()
    for region in regions or (None,):
        start, stop = region.seconds if region and region.seconds else (0, np.inf)
        if isinstance(item, Audio):
            times = np.arange(len(values)) / item.rate
            values[(times >= start) & (times < stop)] = blank
            continue
        x, y, width, height = region.box if region and region.box else (0, 0, *size_of(item))
        area = (slice(max(round(y), 0), round(y + height)), slice(max(round(x), 0), round(x + width)))
        values[(covered(np.array(item.stretches), start, stop), *area) if isinstance(item, Video) else area] = blank
    if isinstance(item, Audio):
        return replace(item, samples=values)
    return replace(item, frames=values) if isinstance(item, Video) else Image.fromarray(values)


def fitted(other: MediaItem, item: MediaItem) -> tuple[MediaItem, str | None]:
    """Return a counterfactual in the clean item's shape, so that their tokens correspond, and what was done to it."""
    from PIL import Image

    if values_of(other).shape == values_of(item).shape:
        return (replace(item, frames=other.frames) if isinstance(item, Video) else other), None
    if isinstance(item, Audio):
        samples = np.pad(other.samples, (0, max(len(item.samples) - len(other.samples), 0)))[: len(item.samples)]
        return replace(item, samples=samples), "cut, or padded with silence, to the clean one's length"
    if isinstance(item, Video):
        picks = np.arange(len(item.frames)) * len(other.frames) // len(item.frames)
        frames = np.stack([np.asarray(Image.fromarray(other.frames[pick]).resize(size_of(item))) for pick in picks])
        return replace(item, frames=frames), "resampled to the clean one's frames and size"
    return other.resize(item.size), "resized to the clean one's size"


def size_of(item: MediaItem) -> tuple[int, int]:
    """Return the width and height of an image or a video."""
    return (item.frames.shape[2], item.frames.shape[1]) if isinstance(item, Video) else item.size


def covered(stretches: np.ndarray, start: float, stop: float) -> np.ndarray:
    """Return which (..., 2) stretches are at least half inside a range, or hold its middle."""
    low, high = stretches[..., 0], stretches[..., 1]
    inside = np.minimum(high, stop) - np.maximum(low, start) >= (high - low) / 2
    chosen: np.ndarray = inside | ((low <= (start + stop) / 2) & ((start + stop) / 2 < high))
    return chosen


def values_of(item: MediaItem) -> np.ndarray:
    """Return the samples, frames or pixels of an opened item."""
    if isinstance(item, Audio):
        return item.samples
    return item.frames if isinstance(item, Video) else np.asarray(item)


def items_of(medium: str, value: Any) -> list[Any]:
    """Return a case's value for a medium as a list of items. One video's frames or one clip's samples are one."""
    if value is None:
        return []
    if not isinstance(value, list | tuple) or (medium == "audio" and is_audio_pair(value)):
        return [value]
    if not value:
        raise CaseError(f"The case's list for `{medium}` is empty. Leave it out.")
    frames = medium == "video" and (hasattr(value[0], "getpixel") or getattr(value[0], "ndim", 0) == 3)
    return [value] if frames or isinstance(value[0], float) else list(value)
