"""`read_cases`: a file, a DataFrame or a list, as cases."""

import ast
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mechdx.core.case import MEDIA, Case, Label
from mechdx.core.errors import MechdxError
from mechdx.readers.columns import Columns, remedy
from mechdx.readers.tables import Record, read_records
from mechdx.readers.text import read_text

_MEDIA_FIELDS = {*MEDIA, *(f"corrupted_{slot}" for slot in MEDIA)}
_LIST_FIELDS = {"expected", "foil", "options", "objects", "subquestions", "bbox", *_MEDIA_FIELDS}


def read_cases(path_or_frame: Any, columns: Mapping[str, str] | None = None) -> list[Case]:
    """Read cases from a CSV or JSON Lines file, a DataFrame, or a list of `Case`s, dicts or prompts.

    Columns named after a field of `Case` fill it, as do usual names such as `clean` and `answer`; `columns` maps
    any others, as in `{"sentence": "prompt"}`. The rest are kept in `meta`. Text stays as typed, and media paths
    are relative to the file.
    """
    source, given = path_or_frame, Columns(columns)
    if isinstance(source, str | os.PathLike):
        path = Path(os.path.expanduser(source))
        name = str(path)
        cases = _build(read_records(read_text(path), name, given), name, given, path.absolute().parent)
    elif isinstance(source, pd.DataFrame):
        name = "the DataFrame"
        if not source.columns.is_unique:
            raise MechdxError("The DataFrame has two columns of one name. Rename one.")
        rows = zip(source.index, _whole_numbers(source).to_dict("records"), strict=True)
        cases = _build(
            [(f"row {index}", {str(k): v for k, v in row.items()}) for index, row in rows], name, given, None
        )
    elif isinstance(source, Iterable | Case):
        name = "the list"
        items = [source] if isinstance(source, Case | Mapping) else source
        cases = _from_items(list(items), given)
    else:
        raise MechdxError(f"Cases are a path, a DataFrame, or a list of Cases or dicts; got {source!r:.80}.")
    if not cases:
        raise MechdxError(f"There are no cases in {name}. Give at least one, with a `prompt`.")
    return cases


def _whole_numbers(frame: pd.DataFrame) -> pd.DataFrame:
    """pandas turns a column of whole numbers into floats once it has a gap, but the answer 3 is not "3.0"."""
    gappy = [name for name, column in frame.select_dtypes("float").items() if column.isna().any()]
    whole = [name for name in gappy if ((frame[name].dropna() % 1 == 0) & (frame[name].dropna().abs() < 2**53)).all()]
    return frame.astype(dict.fromkeys(whole, "Int64"))


def _from_items(items: list[Any], columns: Columns) -> list[Case]:
    records = []
    for index, item in enumerate(items):
        if not isinstance(item, Case | Mapping | str):
            raise MechdxError(f"Item {index} of the list is not a Case, a dict or a prompt: {item!r:.80}.")
        if not isinstance(item, Case):
            records.append((f"item {index}", {"prompt": item} if isinstance(item, str) else dict(item)))
    built = iter(_build(records, "the list", columns, None))
    return [item if isinstance(item, Case) else next(built) for item in items]


def _build(records: list[Record], source: str, columns: Columns, folder: Path | None) -> list[Case]:
    records = [(where, row) for where, row in records if not all(map(_missing, row.values()))]
    if not records:
        return []
    assigned = columns.assign(dict.fromkeys(name for _, row in records for name in row), source)
    cases = []
    for where, row in records:
        try:
            cases.append(_case(row, assigned, folder))
        except MechdxError as error:
            raise MechdxError(f"{source}, {where}: {error}") from error
    return cases


def _case(row: Mapping[str, Any], assigned: Mapping[str, str], folder: Path | None) -> Case:
    values: dict[str, Any] = {}
    meta: dict[str, Any] = {}
    for column, value in row.items():
        field = assigned.get(column, "meta")
        if _missing(value):
            continue
        if field == "meta":
            meta.update(value if column in assigned and isinstance(value, Mapping) else {column: value})
        elif field == "label":
            values[field] = _label(column, value)
        else:
            values[field] = _value(field, value, folder)
    if "prompt" not in values:
        raise MechdxError("the prompt is empty. Fill it in, or remove the row.")
    return Case(**values, meta=meta)


def _missing(value: Any) -> bool:
    if isinstance(value, str):
        return not value
    return value is None or value is pd.NA or (isinstance(value, float) and value != value)


def _label(column: str, value: Any) -> Label:
    try:
        return Label.parse(value)
    except MechdxError as error:
        raise MechdxError(
            f"{error} If the column holds the right answer, say so: {remedy(column, 'expected')}. "
            "To set it aside, map it to 'meta'."
        ) from error


def _value(field: str, value: Any, folder: Path | None) -> Any:
    if isinstance(value, np.ndarray) and field not in _MEDIA_FIELDS:
        value = value.tolist()
    if isinstance(value, str):
        value = _structured(field, value)
    if field in _MEDIA_FIELDS and folder is not None:
        return [_beside(folder, item) for item in value] if isinstance(value, list) else _beside(folder, value)
    return value


def _beside(folder: Path, value: Any) -> Any:
    if not isinstance(value, str) or "://" in value:
        return value
    return str(folder / os.path.expanduser(value.strip().replace("\\", "/")))


def _structured(field: str, cell: str) -> Any:
    """A cell's list or mapping, written as JSON or as pandas writes it, where the field can hold one."""
    if field in ("prompt", "corrupted"):
        parsed = _literal(cell) if cell.startswith("[{") else None
        return parsed if isinstance(parsed, list) and all(isinstance(m, dict) and "role" in m for m in parsed) else cell
    if field == "spans":
        parsed = _literal(cell.strip())
        return cell if parsed is None else parsed
    parsed = _literal(cell) if field in _LIST_FIELDS and cell.startswith("[") else None
    if not isinstance(parsed, list):
        return cell
    # "[1, 2]" may well be the answer itself; only quoted items make a list of answers.
    if field in ("expected", "foil") and not (parsed and all(isinstance(item, str) for item in parsed)):
        return cell
    return parsed


def _literal(cell: str) -> Any:
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(cell)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return None
