"""CSV and JSON Lines, as records. The format is recognised from the content."""

import csv
import io
import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from mechdx.core.errors import MechdxError
from mechdx.readers.columns import Columns

Record = tuple[str, dict[str, Any]]
"""Where it stands ("line 3"), and its values by column."""

_SEPARATORS = ",\t;|"
_HEADER_WITHIN = 30
_BETWEEN = r"(?:[\s\ufeff]|(?:#|//).*)*+"
"""What may stand between JSON values: blanks and comments."""


def read_records(text: str, source: str, columns: Columns) -> list[Record]:
    if fenced := re.fullmatch(r"\s*```\w*(\n.*\n)```\s*", text, flags=re.DOTALL):  # pasted from Markdown
        text = fenced.group(1)
    if re.match(_BETWEEN + r'(\{|\[\s*[\[{\]"])', text):
        return list(_json_records(text, source))
    return list(_csv_records(text, source, columns))


def _json_records(text: str, source: str) -> Iterator[Record]:
    """One object after another, on a line each or not; an array of objects counts as its items."""
    decoder, blank = json.JSONDecoder(), re.compile(_BETWEEN)
    start, line = 0, 1
    while (opening := blank.match(text, start)) and opening.end() < len(text):
        line += opening.group().count("\n")
        try:
            value, start = decoder.raw_decode(text, opening.end())
        except json.JSONDecodeError as error:
            # In JSON Lines, the parser notices a cut-off line only on the next one.
            at = line if text.startswith("{", opening.end()) and error.colno == 1 else error.lineno
            raise MechdxError(f"{source}, line {at}: this is not valid JSON ({error.msg}).") from error
        except (RecursionError, ValueError) as error:
            raise MechdxError(f"{source}, line {line}: the JSON is nested too deeply, or too large.") from error
        for index, item in enumerate(value if isinstance(value, list) else [value]):
            where = f"line {line}" + (f", item {index + 1}" if isinstance(value, list) else "")
            if not isinstance(item, dict):
                raise MechdxError(f'{source}, {where}: a case is an object, like {{"prompt": ...}}; got {item!r:.60}.')
            yield where, item
        line += text.count("\n", opening.end(), start)


def _csv_records(text: str, source: str, columns: Columns) -> Iterator[Record]:
    if not text.strip():
        return
    separator, header_line, spaced = _find_header(text, columns)
    body = io.StringIO(text.split("\n", header_line)[-1])
    # Tab-separated files are often written with no quoting at all, so a stray quote is no fault there.
    reader = csv.reader(body, delimiter=separator, skipinitialspace=spaced, strict=separator != "\t" and not spaced)
    limit = csv.field_size_limit(max(len(text), 1024))
    try:
        header = _names(next(reader), source)
        while True:
            where = f"line {header_line + reader.line_num + 1}"
            try:
                row = next(reader, None)
            except csv.Error as error:
                raise MechdxError(
                    f"{source}, {where}: its quotes do not pair up ({error}). Quote the whole cell and double "
                    "the quotes inside it."
                ) from error
            if row is None:
                return
            if not any(cell.strip() for cell in row) or [cell.strip() for cell in row] == header:
                continue
            if any(cell.strip() for cell in row[len(header) :]):
                raise MechdxError(
                    f"{source}, {where}: {len(row)} cells under a header of {len(header)}. "
                    f"Put quotes around text that contains {separator!r}."
                )
            cells = enumerate(zip(header, row, strict=False), 1)
            yield where, {name or f"column {n}": cell for n, (name, cell) in cells if name or cell}
    except csv.Error as error:
        raise MechdxError(f"{source}, line {header_line + 1}: cannot read the header ({error}).") from error
    finally:
        csv.field_size_limit(limit)


def _find_header(text: str, columns: Columns) -> tuple[str, int, bool]:
    """The separator, the number of lines above the header, and whether spaces follow its separators."""
    lines = [line.rstrip("\n")[:100_000] for line in islice(io.StringIO(text), _HEADER_WITHIN)]
    splits = [
        (separator, number, next(csv.reader([line], delimiter=separator, skipinitialspace=True), []))
        for number, line in enumerate(lines)
        for separator in sorted(_SEPARATORS, key=line.count, reverse=True)
    ]
    known = [split for split in splits if columns.recognises(split[2])]
    separator, number, cells = known[0] if known else max(splits, key=lambda split: len(split[2]))
    spaced = len(cells) > 1 and lines[number].count(separator + " ") >= len(cells) - 1
    return separator, number, spaced


def _names(header: list[str], source: str) -> list[str]:
    names = [name.strip() for name in header]
    for name in names:
        if name and names.count(name) > 1:
            raise MechdxError(f"{source} has two columns named {name!r}. Rename one.")
    return names
