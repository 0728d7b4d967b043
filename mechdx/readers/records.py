"""Records with named columns, as cases."""

import re
from collections.abc import Mapping
from pathlib import Path

from mechdx.core.case import MEDIA, Case, Label, texts_of
from mechdx.core.errors import MechdxError
from mechdx.readers import column_roles, datasets, multiple_choice, prompt_parts
from mechdx.readers.cells import (
    MediaFinder,
    as_grade,
    field_value,
    is_messages,
    is_missing,
    parse_cell,
    partial_score,
    prompt_of,
)
from mechdx.readers.column_names import ColumnMapping, last_key, mapping_hint, normal_name, words_in
from mechdx.readers.column_table import Table
from mechdx.readers.eval_logs import locate_errors
from mechdx.readers.reading import Reading
from mechdx.readers.trajectories import read_trajectory
from mechdx.readers.values import Cell, Record

_ID_LIST = re.compile(r"\[\s*[0-9]+(?:[\s,]+[0-9]+)*\s*\]")
"""A list of whole numbers, as JSON or NumPy writes it."""


def from_records(
    records: list[Record],
    source: str,
    columns: ColumnMapping,
    reading: Reading,
    path: Path | None = None,
    *,
    hints: Mapping[str, str] | None = None,
    as_fields: bool = False,
) -> Reading:
    """Fill `reading`. `hints` are fields that the source itself gives its columns, and yield to the user's."""
    records = [(where, row) for where, row in records if not all(map(is_missing, row.values()))]
    if not records:
        return reading
    if solutions := datasets.split_gsm8k_solutions(records, source):
        records = solutions
        reading.format = "GSM8K model solutions"
    table = Table(records, source, reading)
    if path is not None and not (
        columns.recognises(table.names) or columns.prompts or column_roles.has_media_alone(table)
    ):
        raise column_roles.no_prompt_error(table)
    table.map(columns)
    for name, field in (hints or {}).items():
        table.fields.setdefault(name, "meta" if table.column(field) else field)
    datasets.recognise(table, path)
    multiple_choice.gather_options(table)
    column_roles.assign(table, as_fields=as_fields)
    multiple_choice.numbers_to_letters(table)
    datasets.use_final_answers(table)
    _split_off_replies(table)
    _parse_token_ids(table)
    prompt_parts.assemble(table, as_fields=as_fields)
    parents = {name for name in table.fields if name not in table.mapped and normal_name(name) != "meta"}
    places = MediaFinder(None if path is None else path.absolute().parent)
    for where, row in records:
        with locate_errors(source, where, "case"):
            reading.cases.append(_case(row, table.fields, parents, places))
    reading.columns = {name: table.fields.get(name, "meta") for name in (*table.names, *table.fields)}
    return reading


def _parse_token_ids(table: Table) -> None:
    """Read text such as "[464, 3290]" as token ids, if the prompt's column is named for ids."""
    prompt = table.column("prompt")
    if prompt is None:
        return
    cells = [
        (row, name)
        for _, row in table.records
        for name in (prompt, table.column("corrupted"))
        if name is not None and isinstance(row.get(name), str) and _ID_LIST.fullmatch(row[name].strip())
    ]
    if "ids" in words_in(prompt):
        for row, name in cells:
            row[name] = [int(token) for token in re.findall("[0-9]+", row[name])]
    elif len(cells) >= len(table.records):
        table.reading.doubts.append(
            f"In {table.source}, the lists of numbers in {prompt!r} were read as text. If they are token ids, name "
            "the column `input_ids`."
        )


def _split_off_replies(table: Table) -> None:
    """Split the reply off each stored conversation that ends with the assistant's turn."""
    name = (table.columns("prompt") or [""])[-1]
    if last_key(name) not in ("messages", "conversation", "conversations") or table.column("response"):
        return
    stored = table.column("observed")
    replies = []
    for where, row in table.records:
        log = prompt_of(row.get(name))
        ends = is_messages(log) and len(log) > 1 and log[-1]["role"] == "assistant" and "content" in log[-1]
        with locate_errors(table.source, where, "conversation"):
            replies.append("".join(texts_of(log[-1])) if ends else None)
        if ends and (stored is None or row.get(stored) == replies[-1]):
            row[name] = log[:-1]
    if stored is None and any(reply is not None for reply in replies):
        table.add(f"last of {name}", "observed", replies)
        table.reading.notes.append(f"Where {name!r} ends with the assistant's turn, that is the stored reply.")


def _case(row: Mapping[str, Cell], fields: Mapping[str, str], parents: set[str], places: MediaFinder) -> Case:
    """Return the case of one row.

    `parents` are the columns that a dotted name reached into. What is left of them keeps its name in `meta`.
    """
    values: dict[str, Cell] = {}
    meta: dict[str, Cell] = {}
    blank_reply = False
    for column, value in row.items():
        field = fields.get(column, "meta")
        if is_missing(value) or (field in ("label", "id") and not str(value).strip()):
            blank_reply |= field == "observed" and isinstance(value, str)
        elif field == "meta":
            nested = parse_cell(field, value) if normal_name(column) == "meta" else value
            spread = column in fields and isinstance(nested, Mapping) and column not in parents
            meta.update(nested if spread else {column: value})
        elif field == "label" and (score := partial_score(value)) is not None:
            values[field] = Label.UNKNOWN
            meta["score"] = score
        elif field == "label":
            values[field] = _label(column, value)
        else:
            values[field] = field_value(field, value, places)
    if blank_reply and values.keys() & {"label", "finish_reason"}:
        values["observed"] = ""  # it was graded, so there was a reply, and it was empty
    if "trajectory" in values:
        values["trajectory"] = run = read_trajectory(values["trajectory"])
        from_run = {"prompt": run.goal, "observed": run.final_answer, "label": run.success}
        from_run["finish_reason"] = run.meta.get("finish_reason")
        values = {name: value for name, value in from_run.items() if value is not None} | values
    if "prompt" not in values and ("prompt" in fields.values() or not values.keys() & set(MEDIA)):
        raise MechdxError("the prompt is empty. Fill it in, or remove the row.")
    return Case(**values, meta=meta)


def _label(column: str, value: Cell) -> Label:
    try:
        return as_grade(value) or Label.parse(value)
    except MechdxError as error:
        raise MechdxError(
            f"{error} If the column holds the right answer, say so: {mapping_hint(column, 'expected')}. "
            "To set it aside, map it to 'meta'."
        ) from error
