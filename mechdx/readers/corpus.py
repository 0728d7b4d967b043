"""A corpus as a stream of documents. Text files, JSON Lines with a `text` and iterables are never held whole."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pandas as pd

from mechdx.core.case import Case
from mechdx.core.errors import MechdxError
from mechdx.core.surrogates import without_surrogates
from mechdx.readers.cases import read_cases
from mechdx.readers.text import lines_of

_PLAIN_TEXT = re.compile(r"\.(?:txt|text|md)(?:\.gz)?\Z", re.I)
_JSON_LINES = re.compile(r"\.(?:jsonl|ndjson)(?:\.gz)?\Z", re.I)
_LONGEST_PARAGRAPH = 50_000
"""Characters. Text without blank lines is parted here, so that no file is one document."""
_RECORDS_AT_ONCE = 256


def documents(source: Any) -> Iterator[Case]:
    """Return a corpus's documents, which are read as they are asked for. The first is read now, to refuse a bad source.

    Args:
        source: A text file, whose paragraphs are the documents; JSON Lines with a `text`; a folder of those; an
            iterable of strings, cases or dicts; or anything else that `read_cases` takes, which is read whole.
    """
    stream = _documents(source)
    first = next(stream, None)
    if first is None:
        hint = " A generator can be read only once; is it used up?" if isinstance(source, Iterator) else ""
        raise MechdxError(f"The corpus has no documents.{hint}")
    return chain([first], stream)


def _documents(source: Any) -> Iterator[Case]:
    if isinstance(source, str | os.PathLike):
        yield from _from_path(Path(os.path.expanduser(source))) if source else read_cases(source)
    elif isinstance(source, Iterable) and not isinstance(source, pd.DataFrame | Mapping):
        items = iter(source)
        while some := list(islice(items, _RECORDS_AT_ONCE)):
            yield from _from_items(some)
    else:
        yield from read_cases(source)


def _from_path(path: Path) -> Iterator[Case]:
    if os.path.isdir(path):
        files = sorted(file for file in path.iterdir() if not file.name.startswith("."))
        if files and all(_PLAIN_TEXT.search(file.name) or _JSON_LINES.search(file.name) for file in files):
            return chain.from_iterable(map(_from_path, files))
    elif _PLAIN_TEXT.search(path.name):
        return _paragraphs(path)
    elif _JSON_LINES.search(path.name) and _begins_with_text_record(path):
        return _json_lines(path)
    return iter(read_cases(path))


def _from_items(items: list[Any]) -> list[Case]:
    records = [{"text": item} if isinstance(item, str) else item for item in items]
    if any(map(_has_text, records)):
        return [_from_record(record) if _has_text(record) else read_cases([record])[0] for record in records]
    return read_cases(records)


def _has_text(record: Any) -> bool:
    return isinstance(record, Mapping) and "text" in record and isinstance(record["text"], str | None)


def _from_record(record: Mapping[str, Any], name: str | None = None, file: str | None = None) -> Case:
    """Return a record's `text` as a case. Its other fields, and those of a nested `meta`, are the case's `meta`."""
    meta: dict[str, Any] = {"file": file} if file else {}
    meta |= {key: value for key, value in record.items() if key not in ("text", "id")}
    if isinstance(meta.get("meta"), Mapping):
        meta = {**meta.pop("meta"), **meta}
    own_id = record.get("id")
    case = Case(record["text"] or "", id=name if own_id is None else str(own_id), meta=meta)
    cleaned: Case = without_surrogates(case)
    return cleaned


def _paragraphs(path: Path) -> Iterator[Case]:
    """Yield a text file's paragraphs, each named by its first line."""
    parts: list[str] = []
    size = 0
    first = number = 1
    for line in chain(lines_of(path, _LONGEST_PARAGRAPH), [""]):
        if parts and (not line.strip() or size + len(line) > _LONGEST_PARAGRAPH):
            yield _from_record({"text": "".join(parts).rstrip()}, f"{path.name}:{first}", path.name)
            parts = []
            size = 0
        if line.strip():
            first = first if parts else number
            parts.append(line)
            size += len(line)
        number += line.endswith("\n")


def _begins_with_text_record(path: Path) -> bool:
    try:
        return _has_text(json.loads(next((line for line in lines_of(path) if line.strip()), "")))
    except ValueError:
        return False


def _json_lines(path: Path) -> Iterator[Case]:
    for number, line in enumerate(lines_of(path), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except ValueError as error:
            raise MechdxError(f"{path}, line {number}: this is not JSON ({error}).") from error
        if not _has_text(record):
            raise MechdxError(f"{path}, line {number}: the record has no `text`, as those before it have.")
        yield _from_record(record, f"{path.name}:{number}", path.name)
