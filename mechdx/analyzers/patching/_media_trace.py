"""A causal trace over a picture or a sound: its columns, and its overlay."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

from mechdx.analyzers.base.media_maps import overlay_arrays
from mechdx.analyzers.base.types import Measurement
from mechdx.analyzers.patching._grid import SiteGrid
from mechdx.analyzers.patching._recovery import TracedCase, TracedMedium
from mechdx.core.case import Case
from mechdx.core.errors import CaseError
from mechdx.core.formatting import percent, shortened
from mechdx.core.journal import Journal
from mechdx.engine.inputs.encoding import Encoder
from mechdx.engine.inputs.pairs import Pair
from mechdx.media.thumbnails import pictures
from mechdx.media.token_maps import Map, bbox_of
from mechdx.media.token_regions import token_regions
from mechdx.views.spec import View

if TYPE_CHECKING:
    from mechdx.stats.bootstrap import Floats

Columns = dict[str, tuple[int, ...]]

_MOST_CASES = 3
_MOST_PANELS = 12
"""An overlay shows this many cases, in about this many pictures."""


def region_columns(encoder: Encoder, case: Case, pair: Pair, side: int) -> tuple[Columns, dict[str, str], TracedMedium]:
    """Return the columns of a trace by region, their labels, and how they lie on the medium.

    The regions come first, then the positions that show nothing, and then the case's spans.
    """
    clean = pair.clean
    if not clean.media:
        hint = " Its encoder has: give stack='encoder'." if clean.source and clean.source.media else ""
        raise CaseError(f"by='region' needs an image, a sound or a video, and this stack's input has none.{hint}")
    medium = str(pair.source_name) if pair.source_name in clean.media else next(iter(clean.media))
    grids = encoder.grids(clean, medium)
    if not grids:
        raise CaseError(f"This model's {medium} positions have no known place. Use by='position' or 'all'.")
    regions = token_regions(medium, grids, side)
    unplaced = encoder.places(clean).unplaced if clean.extents else {}
    spans = {name: tuple(positions) for name, positions in pair.spans.items() if positions}
    if clean.extents:  # there `last` is the class token, and the medium is every position
        spans = {name: at for name, at in spans.items() if name != "last" and len(at) < len(clean)}
    token_map = Map(medium, np.empty(0), regions.grids, clean.items[medium])
    traced = TracedMedium(token_map, bbox_of(case, token_map.items[0]), tuple(regions.positions), tuple(unplaced))
    return regions.positions | unplaced | spans, regions.labels, traced


def by_position(encoder: Encoder, case: Case, pair: Pair) -> TracedMedium | None:
    """Return how the positions of a stack of patches or frames lie on its medium, if that is known."""
    clean = pair.clean
    if not clean.extents or not (grids := encoder.places(clean).grids):
        return None
    (medium,) = clean.media
    return TracedMedium(Map(medium, np.empty(0), grids, clean.items[medium]), bbox_of(case, clean.items[medium][0]))


def with_pictures(medium: TracedMedium | None, is_weak: bool, journal: Journal) -> TracedMedium | None:
    """Return a measured case's medium without its items; and with small pictures, if it may be drawn.

    Whether the weak cases or the others are drawn is known only at the end, so the first few of each get pictures.
    """
    if medium is None or medium.token_map is None:
        return medium
    key = f"drawn, weak: {is_weak}"
    journal.kept[key] = journal.kept.get(key, 0) + 1
    drawn = pictures(medium.token_map) if journal.kept[key] <= _MOST_CASES else []
    return replace(medium, token_map=None, pictures=drawn)


def with_overlay(
    arrays: xr.Dataset, views: list[View], measured: Sequence[Measurement], grid: SiteGrid, as_shares: bool
) -> tuple[xr.Dataset, list[View]]:
    """Return the arrays and views with the first few cases' own values laid over their media, a picture a site."""
    drawn = [
        (measurement.id, case, case.medium)
        for measurement in measured
        if (case := measurement.data).medium and case.medium.pictures and not (as_shares and case.paired.weak)
    ][:_MOST_CASES]
    entries = []
    for group, (case_id, case, medium) in enumerate(drawn):
        values = case.gain / case.paired.effect if as_shares else case.gain
        n_sites = max(_MOST_PANELS // (len(drawn) * len(medium.pictures)), 1)
        for row, unit in _sites_to_draw(grid, values, n_sites):
            heading = [f"case {shortened(case_id, 24)}"] if len(measured) > 1 else []
            heading.append(_site_caption(grid, row, unit))
            unplaced = _unplaced_captions(case, medium, values[row, :, unit], as_shares)
            for picture in medium.pictures:
                caption = " · ".join(filter(None, [*heading, picture.part, *unplaced]))
                box = None if picture.item else medium.box
                entries.append((picture, values[row, picture.positions, unit], caption, group, case_id, box))
    if not entries:
        return arrays, views
    sites = "" if grid.row_axis == "layer" and not grid.unit_axis else " · the strongest sites"
    scope = "" if len(drawn) == len(measured) else f" · {len(drawn)} of the cases"
    frame = " · the dashed frame is the `bbox`" if any(medium.box is not None for _, _, medium in drawn) else ""
    overlay = View(
        name="overlay",
        kind="overlay",
        title=views[0].title,
        subtitle=views[0].subtitle.removesuffix(" · grey: not measured") + scope + sites + frame,
        value="patch_value",
        value_label=views[0].value_label,
        axes=["patch"],
        words="patch_word" if all(medium.regions for _, _, medium in drawn) else None,
    )
    arrays = arrays.merge(overlay_arrays(*zip(*entries, strict=True)))
    if overlay.words:
        arrays["patch_word"] = ("patch", [_written(value, as_shares) for value in arrays["patch_value"].values])
    return arrays, [overlay, *views] if len(measured) == 1 else [*views, overlay]


def _sites_to_draw(grid: SiteGrid, values: Floats, most: int) -> list[tuple[int, int]]:
    """Return up to `most` of the grid's cells: layers at even steps, or the heads or sites with the largest values."""
    cells = list(grid.cells())
    if grid.row_axis == "layer" and not grid.unit_axis:
        return [cells[index] for index in np.unique(np.linspace(0, len(cells) - 1, most).round().astype(int))]
    peaks = np.nan_to_num(np.abs(values)).max(1)
    return sorted(cells, key=lambda cell: -peaks[cell])[:most]


def _site_caption(grid: SiteGrid, row: int, unit: int) -> str:
    if grid.unit_axis:
        return f"{grid.unit_axis} {grid.layers[row]}.{unit}"
    return f"layer {grid.layers[row]}" if grid.row_axis == "layer" else str(grid.rows[row])


def _unplaced_captions(case: TracedCase, medium: TracedMedium, values: Floats, as_shares: bool) -> list[str]:
    """Return the values of the columns that cannot be drawn, such as "class token 40%"."""
    return [f"{name} {_written(values[case.columns.index(name)], as_shares)}" for name in medium.unplaced]


def _written(value: float, is_share: bool) -> str:
    if np.isnan(value):
        return ""
    return percent(value) if is_share else f"{value:+.2f}"
