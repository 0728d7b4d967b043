"""The data of the case browser, which a report's page and a comparison's share. `case_browser.js` draws it."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

import pandas as pd

from mechdx.core.evidence import CellSpan
from mechdx.core.files import LONGEST_CELL, plain
from mechdx.views.local_paths import LocalPaths
from mechdx.views.packing import packed_json

_TEXT_LIMITS = (None, 4000, 1000, 300)
_LONGEST_READ = 400
"""When an example is chosen, a text counts as at most this long, since only an excerpt of it is shown."""


class Side(NamedTuple):
    """One run over the cases. Its own columns end in `suffix`, as "reply_a" does."""

    name: str = ""
    suffix: str = ""


@dataclass(frozen=True, kw_only=True)
class Selection:
    """Some of the cases, which a link can open."""

    title: str
    rows: list[int]
    spans: dict[int, list[CellSpan]] = field(default_factory=dict)
    """The evidence to mark, by row."""
    is_finding: bool = False
    """Whether it is a confirmed finding's, and so is named beside each of its cases."""
    replies: dict[int, list[str]] = field(default_factory=dict)
    """By row, the answers without and with a remedy."""
    outcomes: Sequence[str] = ()
    """The labels of those two answers."""


class CaseBrowser:
    """A table of cases as text, with the selections that the page links to."""

    def __init__(
        self,
        table: pd.DataFrame,
        filters: Mapping[str, str],
        pictures: Mapping[str, str],
        sides: Sequence[Side] = (Side(),),
    ) -> None:
        """`filters` has the titles of the columns that always have a filter, and `pictures` base64 JPEGs by id."""
        self.columns = {str(name): [_cell(value) for value in column.tolist()] for name, column in table.items()}
        self.numeric = [str(name) for name in table.select_dtypes("number")]
        self.filters = {name: title for name, title in filters.items() if any(self.columns.get(name, ()))}
        self.sides = sides
        self.selections: dict[str, Selection] = {}
        self.row_of = {case_id: row for row, case_id in enumerate(self.columns.get("id", ()))}
        self.pictures = {self.row_of[name]: str(jpeg) for name, jpeg in pictures.items() if name in self.row_of}

    def cell(self, column: str, row: int) -> str:
        """Return a cell, which is empty if there is no such column."""
        return self.columns[column][row] if column in self.columns else ""

    def texts(self) -> Iterable[str]:
        """Yield the prompts, answers and replies: the texts that the user and the model wrote."""
        own = ("prompt", "earlier_messages", "expected", "reply", "explanation")
        return (text for name, cells in self.columns.items() if name.startswith(own) for text in cells)

    def select(
        self,
        key: str,
        title: str,
        ids: Iterable[str],
        spans: Mapping[str, list[CellSpan]] | None = None,
        replies: Mapping[str, Mapping[str, str]] | None = None,
        **fields: Any,
    ) -> None:
        """Add the selection that `#cases?show=KEY` opens. `spans` and `replies` are by id."""
        row_of = {case_id: self.row_of[case_id] for case_id in map(str, ids) if case_id in self.row_of}
        self.selections[key] = Selection(
            title=title,
            rows=list(row_of.values()),
            spans={
                row_of[case_id]: [span for span in own if span["column"] in self.columns]
                for case_id, own in (spans or {}).items()
                if case_id in row_of
            },
            replies={
                row_of[case_id]: [pair["before"], pair["after"]]
                for case_id, pair in (replies or {}).items()
                if case_id in row_of
            },
            **fields,
        )

    def example(self, key: str) -> int | None:
        """Return the row of a selection that shows it best: a failure with marked evidence, and quick to read."""
        selection, last = self.selections[key], self.sides[-1].suffix

        def drawbacks(row: int) -> tuple[bool, ...]:
            is_marked = any(span["start"] < span["stop"] for span in selection.spans.get(row, ()))
            is_clear = self.cell(f"prediction{last}", row) in ("", self.cell("foil", row))
            return self.cell(f"label{last}", row) != "fail", row not in self.pictures, not is_marked, not is_clear

        def length(row: int) -> int:
            names = ("prompt", "expected", f"reply{last}", "explanation")
            return sum(min(len(self.cell(name, row)), _LONGEST_READ) for name in names)

        if not selection.rows:
            return None
        fewest = min(map(drawbacks, selection.rows))
        rows = sorted((row for row in selection.rows if drawbacks(row) == fewest), key=length)
        return rows[len(rows) // 10]  # the very shortest is often a freak

    def packed(self, paths: LocalPaths, max_bytes: int | None) -> str:
        """Return all that the script needs. Long texts are cut until it fits in `max_bytes`."""
        columns = {name: [paths.hidden(cell) for cell in cells] for name, cells in self.columns.items()}
        pictures = self._rows_by_picture(None if max_bytes is None else max_bytes // 2)
        for limit in _TEXT_LIMITS:
            selections = [
                {
                    **vars(selection),
                    "key": key,
                    "title": paths.hidden(selection.title),
                    "spans": {row: self._placed(row, spans, paths, limit) for row, spans in selection.spans.items()},
                    "replies": {row: [_cut(text, limit) for text in pair] for row, pair in selection.replies.items()},
                }
                for key, selection in self.selections.items()
            ]
            pack = packed_json(
                {
                    "columns": [(name, [_cut(cell, limit) for cell in cells]) for name, cells in columns.items()],
                    "numeric": self.numeric,
                    "filters": list(self.filters.items()),
                    "sides": [{"name": paths.hidden(side.name), "suffix": side.suffix} for side in self.sides],
                    "selections": selections,
                    "pictures": list(pictures.items()),
                    "limit": limit,
                    "longestCell": LONGEST_CELL,
                }
            )
            if max_bytes is None or len(pack) <= max_bytes:
                break
        return pack

    def _rows_by_picture(self, max_bytes: int | None) -> dict[str, list[int]]:
        """Return the rows that have each picture, for as many of the first pictures as fit in `max_bytes`."""
        rows: dict[str, list[int]] = {}
        for row, jpeg in self.pictures.items():
            rows.setdefault(jpeg, []).append(row)
        sizes = zip(rows, accumulate(map(len, rows)), strict=True)
        return {jpeg: rows[jpeg] for jpeg, size in sizes if max_bytes is None or size <= max_bytes}

    def _placed(self, row: int, spans: Sequence[CellSpan], paths: LocalPaths, limit: int | None) -> list[CellSpan]:
        """Return spans as places in the cells that the script gets, in the UTF-16 units that JavaScript counts."""
        placed = []
        for span in spans:
            whole = self.columns[span["column"]][row]
            text = paths.hidden(whole)
            shown = _cut(text, limit)
            start, stop = (len(paths.hidden(whole[:place])) for place in (span["start"], span["stop"]))
            if limit is not None and shown != text and stop > limit // 2:
                is_kept = start >= len(text) - limit // 2
                start, stop = (place + len(shown) - len(text) if is_kept else 0 for place in (start, stop))
            start, stop = (len(shown[:place].encode("utf-16-le", "surrogatepass")) // 2 for place in (start, stop))
            placed.append(CellSpan(column=span["column"], start=start, stop=stop, note=span["note"]))
        return placed


def _cell(value: object) -> str:
    """Return a value as text, since JavaScript would round a long number. A missing value is empty."""
    if isinstance(value, str):
        return value
    if value is None or value is pd.NA or value is pd.NaT or (isinstance(value, float) and value != value):
        return ""
    if isinstance(value, float):
        return f"{value:.15g}"
    value = plain(value)
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else str(value)


def _cut(text: str, limit: int | None) -> str:
    """Return the text without its middle, if it is well over `limit` characters."""
    if limit is None or len(text) <= limit + 100:
        return text
    return f"{text[: limit // 2]}\n[… {len(text) - limit:,} characters left out …]\n{text[-(limit // 2) :]}"
