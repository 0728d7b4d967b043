"""Lone surrogates, such as half an emoji in a JSON string. UTF-8 cannot hold them, so no table or file can."""

import re
from dataclasses import fields, is_dataclass, replace
from typing import Any

from mechdx.core.case import MEDIA

_SURROGATE = re.compile(r"[\ud800-\udfff]")
_DEEPEST = 12


def without_surrogates(value: Any, depth: int = 0) -> Any:
    """Return a text, list, dict or dataclass with U+FFFD for each surrogate in it; the same object if it has none.

    Media stay as they are, since the name of a file may need its surrogates.
    """
    if isinstance(value, str):
        return value if value.isascii() or not _SURROGATE.search(value) else _SURROGATE.sub("\ufffd", value)
    if depth < _DEEPEST and type(value) in (list, tuple, dict):
        items = [*value, *value.values()] if isinstance(value, dict) else value
        mended = [without_surrogates(item, depth + 1) for item in items]
        if all(new is old for new, old in zip(mended, items, strict=True)):
            return value
        if isinstance(value, dict):
            return dict(zip(mended[: len(value)], mended[len(value) :], strict=True))
        return type(value)(mended)
    if depth < _DEEPEST and is_dataclass(value) and not isinstance(value, type):
        held = {field.name: getattr(value, field.name) for field in fields(value) if field.init}
        held = {name: item for name, item in held.items() if item is not None and not name.endswith(MEDIA)}
        changes = without_surrogates(held, depth)
        return value if changes is held else replace(value, **changes)
    return value
