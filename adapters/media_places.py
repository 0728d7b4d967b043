"""Measures where each position of a stack of patches or frames lies in its pictures or sounds.

Nothing is taken from a configuration, so crops, padding, tiles, special tokens and any order of patches come out as
the model has them. What does not fit a grid gets none. The model is run up to the stack's first layer only.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from einops import reduce
from jaxtyping import Float, Int
from torch import Tensor

from mechdx.engine.worker.places import first_residual, pixel_owners
from mechdx.media.grids import Grid
from mechdx.media.items import Media, MediaItem
from mechdx.media.places import Extent, Places

if TYPE_CHECKING:
    from mechdx.engine.base import EngineModel
    from mechdx.engine.worker.types import ModelInputs

InputsOf = Callable[[list[MediaItem], torch.dtype], "ModelInputs"]

_MOST_FRAMES = 128
"""Each picture or frame is told from the others by its shade of gray."""
_DIPS = np.array([0.04, 0.15, 0.31, 0.43, 0.58, 0.69, 0.86, 0.96])
"""When the noise dips, as shares of a clip's length."""
_DIP_SECONDS = 0.04
_PAUSE = (0.75, 0.8)
_WIDEST_RESPONSE = 8
"""The positions over which the strong part of the response to one dip may be spread."""


class _Patches(NamedTuple):
    """The positions that show a part of a picture, with what each shows."""

    positions: Int[np.ndarray, " patch"]
    boxes: Float[np.ndarray, "patch 4"]
    frames: Int[np.ndarray, "patch 2"]
    """The first and the last picture or frame, counted through all items."""

    def where(self, chosen: np.ndarray) -> _Patches:
        return _Patches(*(values[chosen] for values in self))


def find_places(
    model: EngineModel, inputs_of: Callable[[Media, torch.dtype], ModelInputs], medium: str, extents: Sequence[Extent]
) -> Places:
    """Return what each position of the model's stack shows of items of these extents.

    Args:
        model: The model at that stack; or an encoder-decoder, whose encoder is meant.
        inputs_of: Gives the inputs of a pass over some media, in a dtype.
        medium: The items' medium.
        extents: The items' sizes.
    """
    measure = _in_sounds if medium == "audio" else _in_pictures
    return measure(model, lambda items, dtype: inputs_of({medium: items}, dtype), extents)


def _in_pictures(model: EngineModel, inputs_of: InputsOf, extents: Sequence[Extent]) -> Places:
    """Return the places in images or videos.

    The processor is sent pictures of their own coordinates, which shows where each processed pixel comes from. The
    model's gradient shows which position that pixel feeds. Where patches overlap, each shows the pixels that it has
    to itself.
    """
    starts = np.cumsum([0, *(extent.shape[0] if extent.indices else 1 for extent in extents)])
    n_frames = int(starts[-1])

    def shaded(shades: Sequence[np.ndarray | float]) -> ModelInputs:
        return inputs_of([extent.filled(shade) for extent, shade in zip(extents, shades, strict=True)], torch.float32)

    black, white = shaded([0] * len(extents)), shaded([1] * len(extents))
    names = [name for name, value in black.items() if torch.is_tensor(value) and not value.equal(white[name])]
    if len(names) != 1 or not black[names[0]].is_floating_point() or n_frames > _MOST_FRAMES:
        return Places()
    (name,) = names
    across = shaded([_middles(extent.shape[-1]) for extent in extents])
    owners, n_positions, n_tiles = model.execute(pixel_owners, _in_dtype(across, model.dtype), name)
    special = np.setdiff1d(range(n_positions), owners.unique()).tolist()
    dark, bright = (model.execute(first_residual, _in_dtype(inputs, model.dtype)) for inputs in (black, white))
    if len(special) == n_positions or not dark[special].equal(bright[special]):  # some have no pixels of their own
        return Places()

    contrast = (white[name] - black[name]).flatten()
    is_shown = (owners >= 0) & (contrast.abs() > contrast.abs().max() / 2)  # padding is the same in both
    positions, patch_of = owners[is_shown].unique(return_inverse=True)

    def shade_of(inputs: ModelInputs) -> Tensor:
        shades: Tensor = (inputs[name] - black[name]).flatten()[is_shown] / contrast[is_shown]
        return shades.double()

    down = shaded([_middles(extent.shape[-2])[:, None] for extent in extents])
    (left, right), (top, bottom) = (_ends(shade_of(inputs), patch_of) for inputs in (across, down))
    frames = torch.zeros(len(positions), 2)
    if n_frames > 1:
        numbers = np.split(np.arange(n_frames) / (n_frames - 1), starts[1:-1])
        shades = [own[:, None, None] if extent.indices else own for own, extent in zip(numbers, extents, strict=True)]
        frame_of = shade_of(shaded(shades)) * (n_frames - 1)
        frames = torch.stack([_by_patch(frame_of, patch_of, end) for end in ("amin", "amax")], 1)
    boxes = torch.stack([left, top, right, bottom], 1).clip(0, 1).numpy()
    grids = _grids(
        _Patches(positions.numpy(), boxes, frames.round().long().numpy()), extents, starts, n_positions // n_tiles
    )
    return Places(grids, _unplaced(grids, n_positions, special, n_tiles)) if grids else Places()


def _in_dtype(inputs: ModelInputs, dtype: torch.dtype) -> ModelInputs:
    floating = {name: value for name, value in inputs.items() if torch.is_tensor(value) and value.is_floating_point()}
    return inputs | {name: value.to(dtype) for name, value in floating.items()}


def _middles(n_pixels: int) -> np.ndarray:
    return (np.arange(n_pixels) + 0.5) / n_pixels


def _by_patch(values: Float[Tensor, " pixel"], patch_of: Int[Tensor, " pixel"], how: str) -> Float[Tensor, " patch"]:
    return values.new_zeros(int(patch_of.max()) + 1).scatter_reduce(0, patch_of, values, how, include_self=False)


def _ends(coordinates: Float[Tensor, " pixel"], patch_of: Int[Tensor, " pixel"]) -> tuple[Tensor, Tensor]:
    """Return where each patch starts and stops. Moments are used, as single pixels have only 256 shades."""
    middle = _by_patch(coordinates, patch_of, "mean")
    reach = (3 * _by_patch((coordinates - middle[patch_of]).square(), patch_of, "mean")).sqrt()
    return middle - reach, middle + reach


def _grids(patches: _Patches, extents: Sequence[Extent], starts: np.ndarray, tile_length: int) -> list[Grid]:
    """Return a grid for each tile of each image, or for each video; none at all unless every patch is in one."""
    items, last_items = np.searchsorted(starts, patches.frames.T, "right") - 1
    if (items != last_items).any() or set(items) != set(range(len(extents))):
        return []
    grids = []
    for item, extent in enumerate(extents):
        tiles = np.zeros_like(items) if extent.indices else patches.positions // tile_length
        for tile in np.unique(tiles[items == item]):
            own = patches.where((items == item) & (tiles == tile))
            steps, step_of = np.unique(own.frames - starts[item], axis=0, return_inverse=True)
            cells = (step_of.ravel(), _ranks(own.boxes[:, 1::2]), _ranks(own.boxes[:, ::2]))
            positions = np.full([axis.max() + 1 for axis in cells], -1)
            positions[cells] = own.positions
            if positions.size != len(own.positions) or (positions < 0).any():
                return []
            boxes = np.empty((*positions.shape, 4))
            boxes[cells] = own.boxes
            seconds = np.array(extent.filled(0).stretches)[steps, [0, 1]] if extent.indices else None
            grids.append(
                Grid(item, positions, reduce(boxes, "time row column edge -> row column edge", "mean"), seconds)
            )
    return grids


def _ranks(stretches: Float[np.ndarray, "patch 2"]) -> Int[np.ndarray, " patch"]:
    """Return each patch's row, or column. Patches whose middles nearly coincide share one."""
    middles = stretches.mean(1)
    order = np.argsort(middles)
    opens_another = np.diff(middles[order]) > np.median(np.diff(stretches)) / 4
    ranks = np.zeros(len(middles), int)
    ranks[order[1:]] = opens_another.cumsum()
    return ranks


def _in_sounds(model: EngineModel, inputs_of: InputsOf, extents: Sequence[Extent]) -> Places:
    """Return the places in sounds.

    Noise is made to dip briefly, at one time after another. The positions that respond have to lie on a line.
    """
    generator = np.random.default_rng(0)

    def noise() -> list[np.ndarray]:
        return [generator.uniform(-0.2, 0.2, extent.shape) for extent in extents]

    def residual(clips: list[np.ndarray]) -> Tensor:
        items = [extent.filled(samples) for extent, samples in zip(extents, clips, strict=True)]
        entering: Tensor = model.execute(first_residual, inputs_of(items, model.dtype))
        return entering

    background = noise()
    for samples in background:  # a spectrogram that is scaled by its own spread is then hardly rescaled by a dip
        samples[int(_PAUSE[0] * len(samples)) : int(_PAUSE[1] * len(samples))] /= 1000
    plain = residual(background)
    edges = np.arange(len(plain))[:, None] + [-0.5, 0.5]
    seconds, overlaps = [], []
    for item, extent in enumerate(extents):
        length = extent.shape[0] / extent.rate
        centres = []
        for time in _DIPS * length:
            clips = list(background)
            clips[item] = _with_dip(clips[item], extent.rate, time)
            centres.append(_centre((residual(clips) - plain).norm(dim=-1).numpy()))
        if np.isnan(centres).any() or centres[-1] - centres[0] < 1:
            return Places()
        per_second, offset = np.polyfit(_DIPS * length, centres, 1)
        if np.abs(offset + per_second * _DIPS * length - centres).max() > 1:
            return Places()
        seconds.append(((edges - offset) / per_second).clip(0, length))
        overlaps.append(np.diff(seconds[-1])[:, 0] * per_second)

    item_of = np.where(np.max(overlaps, 0) > 0.1, np.argmax(overlaps, 0), -1)
    grids = [
        Grid(item, np.flatnonzero(item_of == item)[:, None, None], None, times[item_of == item])
        for item, times in enumerate(seconds)
    ]
    is_deaf = (residual(noise()) == plain).all(-1).tolist()
    special = [position for position in range(grids[0].positions.min()) if is_deaf[position]]
    return Places(grids, _unplaced(grids, len(plain), special, 1))


def _with_dip(samples: np.ndarray, rate: float, time: float) -> np.ndarray:
    """Return noise that is quieter around `time`. Anything louder would move the floor of a whole spectrogram."""
    is_near = np.abs(np.arange(len(samples)) / rate - time) < _DIP_SECONDS / 2
    return np.where(is_near, samples / 4, samples)


def _centre(response: Float[np.ndarray, " position"]) -> float:
    """Return the position around which a response peaks; NaN if it has no one peak."""
    excess = response - np.median(response)
    strong = np.flatnonzero(excess > excess.max() / 2)
    if not len(strong) or np.ptp(strong) >= _WIDEST_RESPONSE:
        return np.nan
    near = np.arange(max(strong[0] - 1, 0), min(strong[-1] + 2, len(response)))
    return float(np.average(near, weights=excess[near].clip(0)))


def _unplaced(grids: list[Grid], n_positions: int, special: list[int], n_tiles: int) -> dict[str, tuple[int, ...]]:
    """Return `Places.unplaced`. The `special` positions are those that no part of the input feeds."""
    shown = np.concatenate([grid.positions.ravel() for grid in grids])
    padding = np.setdiff1d(range(n_positions), [*shown, *special]).tolist()
    named = {"class token" if len(special) == n_tiles else "special tokens": special, "padding": padding}
    return {name: tuple(positions) for name, positions in named.items() if positions}
