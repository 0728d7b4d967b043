"""A result as HTML: a page that opens offline, and the same parts in a notebook."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Protocol

from markupsafe import Markup

from mechdx.core.files import plain
from mechdx.core.journal import Check
from mechdx.views.local_paths import LocalPaths
from mechdx.views.pages import Page, template
from mechdx.views.spec import View

if TYPE_CHECKING:
    import pandas as pd
    from plotly.graph_objects import Figure

MOST_ROWS = 200
_CASE_TEXT_COLUMNS = ("text", "prompt", "reply", "reply_a", "reply_b", "expected", "answer")


class ResultContent(Protocol):
    """What a page and its templates read of a `Result`."""

    analyzer: str
    finding: str
    table: pd.DataFrame
    checks: list[Check]
    caveats: list[str]
    views: list[View]
    about: dict[str, Any]
    incomplete: str | None

    @property
    def spent(self) -> str: ...

    def plot(self, name: str | None = None) -> Figure | Page: ...


def page(*results: ResultContent) -> str:
    """Return a whole HTML page with a section for each result."""
    first_with_plotly = next(filter(_needs_plotly, results), None)
    parts = [Markup(fragment(result, script=result is first_with_plotly)) for result in results]
    return template("page.html").render(title=results[0].analyzer, parts=parts)


def fragment(result: ResultContent, script: bool = True) -> str:
    """Return the finding, plots and evidence. `script` puts Plotly's own code inline, which a page needs once."""
    from plotly.offline import get_plotlyjs

    plots = "".join(
        result.plot(view.name).to_html(full_html=False, include_plotlyjs=False, config={"displaylogo": False})
        for view in result.views
    )
    texts = (text for name in _CASE_TEXT_COLUMNS if name in result.table for text in result.table[name])
    paths = LocalPaths(notes_of(result), texts)
    library = f'<script charset="utf-8">{get_plotlyjs()}</script>' if script and _needs_plotly(result) else ""
    return (
        paths.hidden(_render_part("finding", result)) + library + paths.hidden(plots + _render_part("evidence", result))
    )


def notes_of(result: ResultContent) -> list[object]:
    """Return what mechdx itself wrote about a run, as opposed to its prompts and replies."""
    reasons = result.table["reason"].dropna().unique().tolist() if "reason" in result.table else []
    return [result.about, result.caveats, result.incomplete, reasons]


def show_in_notebook(result: ResultContent) -> None:
    """Display a result. The plots go through Plotly's own renderer, which knows each notebook front end."""
    from IPython.display import display

    display({"text/html": _render_part("finding", result), "text/plain": repr(result)}, raw=True)
    for view in result.views:
        display(result.plot(view.name))
    display({"text/html": _render_part("evidence", result)}, raw=True)


def _needs_plotly(result: ResultContent) -> bool:
    return not all(view.is_page for view in result.views)


def _render_part(name: str, result: ResultContent) -> str:
    table = result.table.head(MOST_ROWS).dropna(axis="columns", how="all")
    rows = [[_cell(value) for value in row] for row in plain(table.to_dict("split")["data"])]
    return template(f"{name}.html").render(result=result, columns=list(table.columns), rows=rows)


def _cell(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:.3f}"
    return str(value)[:2000]
