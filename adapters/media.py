"""How a model takes media: through which tokens, within what limits, and which part of an item each token shows."""

from __future__ import annotations

from copy import copy, deepcopy
from math import ceil, isqrt
from types import SimpleNamespace
from typing import Any

import numpy as np
from PIL import Image
from torch.utils._pytree import tree_leaves
from transformers.video_utils import VideoMetadata

from mechdx.core.digest import Unnamable, digest
from mechdx.core.errors import CaseError
from mechdx.core.recent import Recent
from mechdx.engine.inputs.spans import ranges
from mechdx.media.grids import Grid, even_boxes
from mechdx.media.items import Media

from .overrides import LayoutOverride

_COMPONENTS = {
    "image": ("image_processor",),
    "audio": ("feature_extractor", "audio_processor"),
    "video": ("video_processor",),
}
_TOKEN_FIELDS = {
    "image": ("image_token_id", "image_token_index", "img_context_token_id", "media_placeholder_token_id"),
    "audio": ("audio_token_id", "audio_token_index", "sound_context_token_id"),
    "video": ("video_token_id", "video_token_index", "video_context_token_id", "image_token_id"),
}
_VIDEO_TOKEN_TYPE = 2
"""What a processor's `mm_token_type_ids` hold at a video's tokens."""


_PROCESSED_BYTES = 2**28


class _RememberingImages:
    """Stands in for an image processor, and copies what it made before of the same pictures and settings."""

    def __init__(self, images: Any, made: Recent[Any]) -> None:
        self._images = images
        self._made = made

    def __getattr__(self, name: str) -> Any:
        return getattr(self._images, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            key = digest([type(self._images), vars(self._images), args, kwargs])
        except Unnamable:
            return self._images(*args, **kwargs)
        if (features := self._made.get(key)) is None:
            features = self._images(*args, **kwargs)
            sizes = (getattr(leaf, "nbytes", 0) for leaf in tree_leaves(dict(features)))
            self._made.put(key, features, sum(sizes))
        return deepcopy(features)


class ProcessorMedia:
    """The `MediaRules` of a transformers processor. Token ids come from the model's config: processors' differ."""

    def __init__(self, processor: Any, config: Any, override: LayoutOverride) -> None:
        self._processor = processor
        self._override = override
        self._processed: Recent[Any] = Recent(_PROCESSED_BYTES)
        parts = {medium: _first_attribute(processor, names) for medium, names in _COMPONENTS.items()}
        tokens = {
            medium: _first_attribute(config, _TOKEN_FIELDS[medium]) for medium in parts if parts[medium] is not None
        }
        self.tokens = {medium: token for medium, token in tokens.items() if token is not None}
        self._audio = parts["audio"]
        self.audio_rate = getattr(self._audio, "sampling_rate", None) or 16_000
        # A Q-Former's queries have no place in the picture, and its processor puts them in by itself.
        self._has_qformer = hasattr(config, "qformer_config")

    def marker(self, medium: str) -> str:
        """Return the text that stands for one item of `medium` in a prompt."""
        return "" if self._has_qformer else str(getattr(self._processor, f"{medium}_token", ""))

    def process(self, text: str, media: Media) -> dict[str, Any]:
        """Return the model's input tensors for a text and its media."""
        arguments: dict[str, Any] = {"images": media.get("image")}
        if clips := media.get("audio"):
            self._refuse_long_audio(max(clip.seconds for clip in clips))
            arguments |= {"audio": [clip.samples for clip in clips], "sampling_rate": self.audio_rate}
        if videos := media.get("video"):
            arguments |= {
                "videos": [[video.frames for video in videos]],
                "video_metadata": [[_video_metadata(video) for video in videos]],
                "do_sample_frames": False,
            }
            if getattr(getattr(self._processor, "video_processor", None), "cap_pixels_per_frame", False) is None:
                arguments["cap_pixels_per_frame"] = False  # what it does anyway, after a warning
            if self._override.get("video_fps"):
                arguments["fps"] = len(videos[0].frames) / videos[0].seconds
            if self._override.get("single_video"):
                if len(videos) > 1:
                    raise CaseError("This model takes one video at a time.")
                arguments |= {"videos": [videos[0].frames], "video_metadata": _video_metadata(videos[0])}
        arguments = {name: value for name, value in arguments.items() if value is not None}
        processor = copy(self._processor)
        if "image" in media:
            processor.image_processor = _RememberingImages(processor.image_processor, self._processed)
        tensors = dict(processor(text=[text], return_tensors="pt", **arguments))
        tensors.pop("video_metadata", None)
        return tensors

    def positions(self, ids: list[int], tensors: dict[str, Any], media: Media) -> dict[str, list[int]]:
        """Return the positions of each medium's tokens."""
        positions = {medium: _positions_of(self.tokens[medium], ids) for medium in media}
        if "video" in media and (not positions["video"] or positions["video"] == positions.get("image")):
            # The frames are written with the image token, so only the token type tells them from images.
            shared = _positions_of(self.tokens.get("image"), ids)
            types = tensors["mm_token_type_ids"][0].tolist() if "mm_token_type_ids" in tensors else [0] * len(ids)
            if "image" in media:
                positions["video"] = [position for position in shared if types[position] == _VIDEO_TOKEN_TYPE]
                positions["image"] = [position for position in shared if types[position] != _VIDEO_TOKEN_TYPE]
            else:
                positions["video"] = shared
        return positions

    def grids(self, medium: str, items: list[Any], positions: list[int], tensors: dict[str, Any]) -> list[Grid]:
        """Return which part of an item each token shows; no grids where that is not known for certain."""
        if medium == "audio":
            runs = [np.arange(start, stop) for start, stop in ranges(positions)]
            if len(runs) != len(items):
                return []
            return [
                Grid(index, run.reshape(-1, 1, 1), None, _even_seconds(clip.seconds, len(run)))
                for index, (clip, run) in enumerate(zip(items, runs, strict=True))
            ]
        patches = _patch_counts(medium, tensors)
        if patches is not None:
            merge = isqrt(int(patches.prod(1).sum()) // len(positions))
            shapes = (patches // [1, max(merge, 1), max(merge, 1)]).tolist()
        elif self._has_qformer or "pixel_values" not in tensors or getattr(tensors["pixel_values"], "ndim", 0) < 4:
            return []
        elif medium == "image":
            return self._tile_grids(items, positions)
        else:
            side = isqrt(len(positions) // sum(len(video.frames) for video in items))
            shapes = [[len(video.frames), side, side] for video in items]
        sizes = np.prod(shapes, axis=1)
        if len(shapes) != len(items) or sizes.sum() != len(positions):
            return []
        parts = np.split(np.array(positions), np.cumsum(sizes)[:-1])
        return [
            Grid(
                index,
                part.reshape(shape),
                even_boxes(*shape[1:]),
                _step_seconds(item, shape[0]) if medium == "video" else None,
            )
            for index, (item, part, shape) in enumerate(zip(items, parts, shapes, strict=True))
        ]

    def _tile_grids(self, images: list[Any], positions: list[int]) -> list[Grid]:
        """Return a grid for each tile of each image.

        Crops, padding and tiles are found by sending the processor a picture of its own coordinates.
        """
        tiles = [(index, tile) for index, image in enumerate(images) for tile in self._coordinates(image.size)]
        side = isqrt(len(positions) // len(tiles))
        if side * side * len(tiles) != len(positions) or any(tile.shape[1] != tile.shape[2] for _, tile in tiles):
            return []
        parts = np.array(positions).reshape(len(tiles), 1, side, side)
        return [
            Grid(index, part, _cell_boxes(tile, side), None) for (index, tile), part in zip(tiles, parts, strict=True)
        ]

    def _coordinates(self, size: tuple[int, int]) -> np.ndarray:
        """Return where each processed pixel comes from, as (tile, channel, row, column).

        The channels are x and y as fractions, and 1 where the pixel is of the picture and not padding.
        """
        x, y = np.meshgrid(*((np.arange(n) + 0.5) / n for n in size))
        picture = Image.fromarray((np.stack([x, y, np.ones_like(x)], -1) * 255).round().astype(np.uint8))
        images = self._processor.image_processor
        pixels = images(images=[picture], return_tensors="pt")["pixel_values"].float().numpy()
        pixels = pixels.reshape(-1, *pixels.shape[-3:])
        if getattr(images, "do_normalize", True):
            pixels = pixels * np.reshape(images.image_std, (-1, 1, 1)) + np.reshape(images.image_mean, (-1, 1, 1))
        return np.asarray(pixels)

    def _refuse_long_audio(self, seconds: float) -> None:
        """Raise for a clip that the processor would cut short."""
        limit = getattr(self._audio, "n_samples", 0) / self.audio_rate
        if not limit:
            n_tokens = getattr(self._processor, "audio_seq_length", 0)
            limit = n_tokens * getattr(self._processor, "audio_ms_per_token", 0) / 1000
        if limit and seconds > limit:
            raise CaseError(f"The audio lasts {seconds:.1f} s, and the model hears at most {limit:g} s. Cut it.")


class SoleMedium(ProcessorMedia):
    """The `MediaRules` of a model that takes one picture or one sound in place of text."""

    def __init__(self, preprocessor: Any, medium: str) -> None:
        part = _first_attribute(preprocessor, _COMPONENTS[medium]) or preprocessor
        super().__init__(SimpleNamespace(**{_COMPONENTS[medium][0]: part}), None, {})
        self._part = part
        self.tokens = {medium: -1}

    def process(self, text: str, media: Media) -> dict[str, Any]:
        if "image" in media:
            return dict(self._part(images=media["image"], return_tensors="pt"))
        (clip,) = media["audio"]
        self._refuse_long_audio(clip.seconds)
        return dict(self._part([clip.samples], sampling_rate=self.audio_rate, return_tensors="pt"))


def _positions_of(token: int | None, ids: list[int]) -> list[int]:
    return [position for position, token_id in enumerate(ids) if token_id == token]


def _first_attribute(holder: Any, names: tuple[str, ...]) -> Any:
    """Return the first of these attributes that is not None, or None."""
    return next((value for name in names if (value := getattr(holder, name, None)) is not None), None)


def _video_metadata(video: Any) -> Any:
    height, width = video.frames.shape[1:3]
    return VideoMetadata(video.total, video.fps, width, height, video.seconds, frames_indices=list(video.indices))


def _patch_counts(medium: str, tensors: dict[str, Any]) -> np.ndarray | None:
    """Return each item's (time, rows, columns) of patches before merging, where the processor gives them."""
    if medium == "image" and "image_grid_hw" in tensors:
        return np.pad(np.asarray(tensors["image_grid_hw"]), ((0, 0), (1, 0)), constant_values=1)
    if f"{medium}_grid_thw" in tensors:
        return np.asarray(tensors[f"{medium}_grid_thw"])
    if medium == "image" and "image_position_ids" in tensors:
        columns, rows = np.asarray(tensors["image_position_ids"]).max(1).T + 1
        return np.stack([np.ones_like(rows), rows, columns], 1)
    return None


def _even_seconds(seconds: float, steps: int) -> np.ndarray:
    """Return the (start, end) of equal time steps that cover `seconds`."""
    edges = np.linspace(0, seconds, steps + 1)
    return np.stack([edges[:-1], edges[1:]], 1)


def _step_seconds(video: Any, steps: int) -> np.ndarray:
    """Return the (start, end) of each of a video's time steps, where a step may join several frames."""
    stretches = video.stretches
    per_step = ceil(len(video.frames) / steps)
    groups = [stretches[start : start + per_step] or stretches[-1:] for start in range(0, per_step * steps, per_step)]
    return np.array([(group[0][0], group[-1][1]) for group in groups])


def _cell_boxes(tile: np.ndarray, side: int) -> np.ndarray:
    """Return the box of the picture that each cell of a tile shows; NaN for a cell that is all padding."""
    boxes = np.full((side, side, 4), np.nan)
    for row, band in enumerate(np.array_split(tile, side, axis=1)):
        for column, (x, y, real) in enumerate(np.array_split(band, side, axis=2)):
            if (shown := real > 0.9).any():
                boxes[row, column] = x[shown].min(), y[shown].min(), x[shown].max(), y[shown].max()
    return boxes.clip(0, 1)
