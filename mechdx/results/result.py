"""`Result`, which every analyzer returns, and `read_result`."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mechdx.core import formatting
from mechdx.core.errors import MechdxError, suggest
from mechdx.core.files import as_csv, plain, write_atomically
from mechdx.core.journal import Check

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr
    from plotly.graph_objects import Figure

    from mechdx.views.pages import Page
    from mechdx.views.spec import View


@dataclass(kw_only=True, eq=False, repr=False)
class Result:
    """An analyzer's answer, with the evidence for it."""

    analyzer: str
    finding: str
    """What was found, in a sentence or two computed from the numbers."""
    summary: dict[str, Any]
    table: pd.DataFrame
    """A row a case: `id`, `status` (ok, skipped or error), `reason`, and a column for each signal."""
    arrays: xr.Dataset
    """The numbers, on named axes. The `case` axis holds the ids of the cases that are `ok`."""
    checks: list[Check] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)
    views: list[View] = field(default_factory=list)
    """Its pictures, the main one first."""
    about: dict[str, Any] = field(default_factory=dict)
    """The question, model, options, meanings of the signals, call counts and library versions."""
    incomplete: str | None = None
    """If an outage or `max_calls` cut the run short, a sentence that says so. The `finding` then begins with it."""

    def __post_init__(self) -> None:
        self.summary, self.about = plain(self.summary), plain(self.about)

    def plot(self, name: str | None = None) -> Figure | Page:
        """Return one of the result's views as a Plotly figure, or as a `Page` if it is one to explore.

        Both display in a notebook, and both have `show`, `to_html` and `write_html`.

        Args:
            name: The name of one of `views`. By default the first, which is the main one.
        """
        from mechdx.views.figures import figure

        if not self.views:
            raise MechdxError(f"There is nothing to plot. {self.finding}")
        named = {view.name: view for view in self.views}
        if name is not None and name not in named:
            raise MechdxError(f"This result has no plot {name!r}.{suggest(name, named)}")
        return figure(self.views[0] if name is None else named[name], self.arrays)

    def save(self, folder: str | PathLike[str]) -> Path:
        """Store the result for `mechdx.read_result`, and return the folder.

        Args:
            folder: Where to store it. An earlier result there is replaced atomically.
        """
        from mechdx.results.storage import write_result

        return write_result(Path(folder).expanduser(), self.to_dict(), self.table, self.arrays, self.views)

    def save_html(self, path: str | PathLike[str]) -> Path:
        """Write one HTML page that opens offline, and return its path.

        Args:
            path: The file to write.
        """
        from mechdx.results.html import page

        return write_atomically(Path(path).expanduser(), page(self).encode(errors="replace"))

    def save_csv(self, path: str | PathLike[str]) -> Path:
        """Write the table for a spreadsheet, and return its path.

        Text that could act as a formula gets a leading apostrophe.

        Args:
            path: The file to write.
        """
        return write_atomically(Path(path).expanduser(), as_csv(self.table))

    def to_dict(self) -> dict[str, Any]:
        """Return everything but the arrays and views, as data that JSON can hold."""
        return {
            "analyzer": self.analyzer,
            "incomplete": self.incomplete,
            "finding": self.finding,
            "summary": plain(self.summary),
            "caveats": self.caveats,
            "checks": plain([asdict(check) for check in self.checks]),
            "table": plain(self.table.to_dict("records")),
            "about": plain(self.about),
        }

    def __repr__(self) -> str:
        lines = [self.finding]
        if self.caveats:
            lines += ["", "Caveats:", *(f"- {caveat}" for caveat in self.caveats)]
        if self.checks:
            lines += ["", f"Checks: {sum(check.passed for check in self.checks)} of {len(self.checks)} passed."]
        if self.spent:
            lines += ["", self.spent]
        return formatting.printable("\n".join(lines))

    @property
    def spent(self) -> str:
        """The calls and tokens that a black-box analyzer took, in words; empty for any other."""
        return formatting.spent(self.about.get("calls", {}))

    def _repr_html_(self) -> str:
        from mechdx.results.html import fragment

        return fragment(self)

    def _ipython_display_(self) -> None:
        from mechdx.results.html import show_in_notebook

        show_in_notebook(self)


def read_result(folder: str | PathLike[str]) -> Result:
    """Read back what `Result.save` stored. It needs neither torch nor the analyzer that made it.

    Args:
        folder: The folder that was given to `save`, or the `result.json` in it.
    """
    from mechdx.results.storage import read_fields

    return Result(**read_fields(Path(folder).expanduser()))
