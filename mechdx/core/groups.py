"""Cases' own columns, and which cases are related: those must not be divided between fitting and testing."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import Any
from zlib import crc32

from mechdx.core.case import MEDIA, Case, Label


def columns_of(cases: Sequence[Case]) -> list[str]:
    """Return the names by which cases can be grouped: `label`, and every key of their `meta`."""
    return ["label", *dict.fromkeys(str(name) for case in cases for name in case.meta)]


def column_of(case: Case, column: str) -> str | None:
    """Return a case's value in a column, as text; None if it has none. An unknown label is no value."""
    value = case.meta[column] if column in case.meta else {"label": case.label, "expected": case.expected}.get(column)
    return None if value is None or value is Label.UNKNOWN else str(value)


def medium_name(medium: Any) -> Any:
    """Return what tells one picture or clip from another: its path, or a checksum of its content."""
    if isinstance(medium, list | tuple):
        return [medium_name(item) for item in medium]
    if isinstance(medium, dict):
        return medium_name(list(medium.values()))
    content = getattr(medium, "samples", getattr(medium, "frames", medium))
    content = content.numpy(force=True) if hasattr(content, "numpy") else content
    return crc32(content.tobytes()) if hasattr(content, "tobytes") else str(content)


def connected_groups(keys: Sequence[Iterable[Any]]) -> list[Any]:
    """Return, for each item, the least key of all the items that it shares a key with, directly or through others.

    Args:
        keys: For each item, one or more keys that can be hashed and ordered.
    """
    from scipy.cluster.hierarchy import DisjointSet

    keys_by_item = [list(item_keys) for item_keys in keys]
    groups = DisjointSet(key for item_keys in keys_by_item for key in item_keys)
    for first, *others in keys_by_item:
        for other in others:
            groups.merge(first, other)
    least: dict[Hashable, Any] = {}
    for group in groups.subsets():
        least |= dict.fromkeys(group, min(group))
    return [least[item_keys[0]] for item_keys in keys_by_item]


def related(cases: Sequence[Case], column: str | None = None) -> list[int]:
    """Return a group number for each case.

    Cases share a number if they share a medium or a value in `column`; or, having no media, a prompt with its
    forced response, clean or corrupted.
    """
    keys = []
    for case in cases:
        case_keys = [repr(medium_name(medium)) for name in MEDIA if (medium := getattr(case, name)) is not None]
        case_keys = case_keys or [repr((case.prompt, case.response)), repr(case.corrupted_side)]
        value = None if column is None else column_of(case, column)
        if value is not None:
            case_keys.append(f"column {value}")
        keys.append(case_keys)
    numbers: dict[str, int] = {}
    return [numbers.setdefault(leader, len(numbers)) for leader in connected_groups(keys)]
