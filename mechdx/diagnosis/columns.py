"""The cases' metadata as columns: nested values under dotted names, read as numbers or as levels."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np

from mechdx.core.json_text import parsed
from mechdx.core.surrogates import without_surrogates
from mechdx.grading import numbers
from mechdx.stats.bootstrap import Floats

Value = Any
"""Text, a number, a boolean or None; or a tuple of values."""

LONGEST_LEVEL = 100
"""A longer text is prose, and no category."""
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_DEEPEST = 5
_MOST_ITEMS = 200
_MISSING = {"", "na", "n/a", "#n/a", "nan", "<na>", "null", "none", "-", "?"}
_ISO_TIME = re.compile(r"\d{4}-\d\d-\d\d(?:[t ]\d\d:\d\d[\d:.,+-]*(?:z| utc)?)?")
_BOOLEANS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}


def flattened(meta: Mapping[Any, Any]) -> dict[str, Value]:
    """Return metadata by dotted name. A list of records gives a tuple for each key, in the order of the records."""
    return {name: value for key, entry in meta.items() for name, value in _flatten(str(key), entry, 0)}


def _flatten(name: str, entry: Any, depth: int) -> Iterator[tuple[str, Value]]:
    entry = entry.tolist() if hasattr(entry, "tolist") else entry
    if isinstance(entry, date):
        entry = entry.isoformat() if entry == entry else None
    if isinstance(entry, str) and entry[:1] in ("[", "{"):  # as a spreadsheet holds it
        entry = parsed(entry)
    if (isinstance(entry, str) and entry.strip()) or (isinstance(entry, Real) and entry == entry):
        yield without_surrogates(name), without_surrogates(entry)
    elif depth < _DEEPEST and isinstance(entry, Mapping):
        for key, inner in list(entry.items())[:_MOST_ITEMS]:
            yield from _flatten(f"{name}.{key}", inner, depth + 1)
    elif depth < _DEEPEST and isinstance(entry, list | tuple | set | frozenset):
        ordered = entry if isinstance(entry, list | tuple) else sorted(entry, key=str)
        items = [dict(_flatten(name, item, depth + 1)) for item in ordered[:_MOST_ITEMS]]
        for key in dict.fromkeys(key for item in items for key in item) if items else [name]:
            yield key, tuple(item.get(key) for item in items)


def atoms(value: Value) -> list[Value]:
    """Return the single values in a value: itself, or a tuple's at any depth."""
    if isinstance(value, tuple):
        return [atom for item in value for atom in atoms(item)]
    return [] if value is None else [value]


def level_of(value: Value) -> str:
    """Return what a value is compared by, so that "Law" is " LAW" and 2.0 is "2"."""
    return " ".join(spelled(value).casefold().split())


def spelled(value: Value) -> str:
    """Return a value as text, with a tuple's items between commas."""
    if isinstance(value, tuple):
        return ", ".join(map(spelled, atoms(value)))
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value).strip()


def words_in(name: str) -> list[str]:
    """Return the lower-case words of a column's name, which may be in snake case or camel case."""
    return re.findall(r"[a-z]+\d?", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())


@dataclass(eq=False)
class Column:
    """One value for each case; None where a case has none."""

    name: str
    values: Sequence[Value]

    @cached_property
    def is_list(self) -> bool:
        return any(isinstance(value, tuple) for value in self.values)

    @cached_property
    def is_prose(self) -> bool:
        texts = [value for value in self.values if isinstance(value, str)]
        return 4 * sum(len(text) > LONGEST_LEVEL for text in texts) > len(texts)

    @cached_property
    def present(self) -> np.ndarray:
        return np.array([value is not None for value in self.values], bool)

    @cached_property
    def rows_of(self) -> dict[str, list[int]]:
        """The rows that hold each level, the commonest first. A list holds each of its items."""
        rows: dict[str, list[int]] = {}
        for row, value in enumerate(self.values):
            for level in {level_of(atom) for atom in atoms(value)}:
                rows.setdefault(level, []).append(row)
        return dict(sorted(rows.items(), key=lambda entry: (-len(entry[1]), entry[0])))

    def spelling(self, level: str) -> str:
        """Return how a level is most often written."""
        written = (atom for row in self.rows_of[level] for atom in atoms(self.values[row]) if level_of(atom) == level)
        spellings = Counter(map(spelled, written))
        return min(spellings, key=lambda text: (-spellings[text], text))

    @cached_property
    def is_time(self) -> bool:
        """Whether most of its values are ISO 8601 dates or times."""
        return 2 * sum(bool(_ISO_TIME.fullmatch(level)) for level in self.rows_of) > len(self.rows_of)

    @cached_property
    def numbers(self) -> Floats | None:
        """The values as numbers, with NaN for a missing one; None unless nine in ten of the others are numbers.

        A time is its seconds since `EPOCH`. One without a zone is taken as UTC.
        """
        if self.is_list or self.is_prose:
            return None
        number_of = _seconds if self.is_time else _number
        read = {level: number_of(level) for level in self.rows_of if level not in _MISSING}
        values = np.full(len(self.values), np.nan)
        for level, number in read.items():
            values[self.rows_of[level]] = number
        filled = sum(len(self.rows_of[level]) for level in read)
        return values if filled and np.isfinite(values).sum() >= 0.9 * filled else None


def _seconds(level: str) -> float:
    try:
        moment = datetime.fromisoformat(level.removesuffix(" utc").upper())
    except ValueError:
        return np.nan
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - EPOCH).total_seconds()


def _number(level: str) -> float:
    """Return the number that a level spells, with any decimal comma, currency, percent sign or unit; or else NaN."""
    try:
        return _BOOLEANS[level] if level in _BOOLEANS else float(level)
    except ValueError:
        number = numbers.parse(level) if len(level) <= 30 and re.search(r"\d", level) else None
        return np.nan if number is None or number.value is None else float(number.value)


def columns_of(fields: Sequence[Mapping[str, Value]]) -> dict[str, Column]:
    """Return the columns of the cases' `flattened` metadata, leaving out those that under one case in 50 has."""
    sizes = Counter(name for row in fields for name in row)
    return {
        name: Column(name, [row.get(name) for row in fields])
        for name, size in sizes.items()
        if size >= len(fields) / 50
    }
