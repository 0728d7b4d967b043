"""A case's media, opened so that an analyzer can change them, and put back."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from hashlib import blake2b
from typing import Any

from mechdx.core.case import Case
from mechdx.media.items import Altered, MediaItem, blanked, items_of, values_of

__all__ = ["blanked", "digest", "with_items", "without"]


def with_items(case: Case, medium: str, items: Sequence[MediaItem]) -> Case:
    """Return the case with other opened items for a medium."""
    slot = getattr(case, medium)
    originals = [original.given if isinstance(original, Altered) else original for original in items_of(medium, slot)]
    altered = [Altered(item, originals[min(index, len(originals) - 1)]) for index, item in enumerate(items)]
    single = len(altered) == 1 and (originals[0] is slot or isinstance(slot, Altered))
    changes: dict[str, Any] = {medium: altered[0] if single else altered}
    return replace(case, **changes)


def without(case: Case, medium: str) -> Case:
    """Return the case without a medium, and without any place that its messages keep for it."""
    changes: dict[str, Any] = {medium: None}
    if not isinstance(case.text_prompt, str):
        changes["prompt"] = [
            {**message, "content": [part for part in message["content"] if part.get("type") != medium]}
            if isinstance(message["content"], list | tuple)
            else message
            for message in case.text_prompt
        ]
    return replace(case, **changes)


def digest(items: Sequence[MediaItem]) -> str:
    """Return a hash of opened items' content, whatever files they came from."""
    hashed = blake2b(digest_size=16)
    for item in items:
        values = values_of(item)
        hashed.update(repr((values.shape, getattr(item, "seconds", None))).encode() + values.tobytes())
    return hashed.hexdigest()
