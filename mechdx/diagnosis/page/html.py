"""A diagnosis as one HTML page that opens offline, and the same page in a notebook.

All the wording is in the HTML. The cases and the figures are packed beside it, and unpacked when they are opened.
"""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import jinja2
import pandas as pd
from markupsafe import Markup

from mechdx.core import formatting
from mechdx.core.errors import MechdxError, first_line
from mechdx.core.files import plain
from mechdx.diagnosis.page import wording
from mechdx.diagnosis.page.content import ReportContent
from mechdx.results.html import notes_of
from mechdx.results.result import Result
from mechdx.views.local_paths import LocalPaths
from mechdx.views.packing import packed, packed_json, packed_plotly, script_hash
from mechdx.views.pages import Page, asset, framed, writable

MOST_INLINE = 2_000_000
"""Bytes of packed cases in a notebook, past which long texts are cut there."""
_TEXT_LIMITS = (None, 4000, 1000, 300)


def page(report: ReportContent) -> str:
    """Return the report's whole page."""
    return _page(report, max_bytes=None)


def inline(report: ReportContent) -> str:
    """Return the page in a sandboxed frame, so that neither it nor the notebook can touch the other."""
    return framed(_page(report, MOST_INLINE), "mechdx report", report.verdict)


@dataclass
class _Attachments:
    """What the template asks for as it goes, each under a number that the script finds it by."""

    results: dict[str, Result]
    row_of: dict[str, int]
    selections: list[list[int]] = field(default_factory=list)
    figures: list[str] = field(default_factory=list)
    _drawn: dict[tuple[str, str | None], int | str] = field(default_factory=dict)

    def rows(self, ids: list[str]) -> list[int]:
        """Return the rows that these cases have in the table."""
        return [self.row_of[case_id] for case_id in map(str, ids) if case_id in self.row_of]

    def select(self, ids: list[str]) -> int:
        """Attach a selection of cases, and return its number."""
        self.selections.append(self.rows(ids))
        return len(self.selections) - 1

    def figure(self, key: str, name: str | None) -> int | str:
        """Attach a result's figure, and return its number, or the reason why it cannot be drawn."""
        result = self.results[key]
        name = result.views[0].name if name is None and result.views else name
        if (key, name) not in self._drawn:
            try:
                figure = result.plot(name)
                if isinstance(figure, Page):
                    raise MechdxError(f"It is a page of its own: open `report.results[{key!r}].plot({name!r})`.")
                self.figures.append(figure.to_json(validate=False, engine="json"))
                self._drawn[key, name] = len(self.figures) - 1
            except Exception as error:
                self._drawn[key, name] = first_line(error)
        return self._drawn[key, name]


def _page(report: ReportContent, max_bytes: int | None) -> str:
    """Render the page. Long texts are cut until the packed cases fit in `max_bytes`."""
    columns = {str(name): [_cell(value) for value in column.tolist()] for name, column in report.cases.items()}
    attached = _Attachments(report.results, {str(case_id): row for row, case_id in enumerate(columns.get("id", []))})
    title = wording.title(report)
    body = _render("report_body.html", report=report, title=title, attached=attached, columns=columns)
    notes = [report.about, report.caveats, report.incomplete, report.plan.not_run, columns.get("set_apart")]
    texts = (text for name in ("prompt", "expected", "reply", "explanation") for text in columns.get(name, ()))
    paths = LocalPaths([notes, *map(notes_of, report.results.values())], texts)
    body = paths.hidden(body)
    columns = {name: [paths.hidden(cell) for cell in cells] for name, cells in columns.items()}
    figures = {f"figure-{number}": packed(paths.hidden(figure)) for number, figure in enumerate(attached.figures)}
    for limit in _TEXT_LIMITS:
        cut = {name: [_cut(text, limit) for text in texts] for name, texts in columns.items()}
        cases = packed_json({"columns": list(cut.items()), "selections": attached.selections, "limit": limit})
        if max_bytes is None or len(cases) <= max_bytes:
            break
    plotly, plotly_hash = packed_plotly() if attached.figures else ("", "")
    script = asset("page.js") + asset("report_cases.js") + asset("report.js")
    return _render(
        "report.html",
        title=title,
        body=Markup(body),
        style=Markup(asset("report.css")),
        script=Markup(script),
        hashes=Markup(f"{script_hash(script)} {plotly_hash}".strip()),
        packs={"cases": cases, **figures, "plotly": plotly},
    )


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


def _render(name: str, **values: Any) -> str:
    return writable(_environment().get_template(name).render(**values))


@cache
def _environment() -> jinja2.Environment:
    loader = jinja2.PackageLoader("mechdx.views")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.globals["words"] = wording
    environment.filters |= {"prose": wording.prose, "share": wording.share, "number": "{:,}".format}
    environment.filters |= {"counted": formatting.count, "shortened": formatting.shortened}
    return environment
