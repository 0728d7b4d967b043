"""Small copies of the cases' images, for the page of a report or of a comparison."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress

from mechdx.core.case import Case
from mechdx.media.items import items_of
from mechdx.media.thumbnails import side_by_side

MOST_CASES = 500
_MOST_IMAGES = 4
"""Of one case."""


def pictures_of(cases: Sequence[Case], is_wanted_most: Sequence[bool]) -> dict[str, str]:
    """Return a JPEG in base64 by id, for up to `MOST_CASES` cases. One whose images cannot be read has none."""
    ranked = sorted(zip(cases, is_wanted_most, strict=True), key=lambda pair: not pair[1])
    drawn: dict[tuple[object, ...], str] = {}
    pictures = {}
    for case in [case for case, _ in ranked if case.image is not None][:MOST_CASES]:
        with suppress(Exception):  # a decoder may raise anything, and the results are ready by now
            images = items_of("image", case.image)[:_MOST_IMAGES]
            key = tuple(image if isinstance(image, str | os.PathLike) else id(image) for image in images)
            if key not in drawn:
                drawn[key] = side_by_side(images)
            pictures[str(case.id)] = drawn[key]
    return pictures
