"""`Page`: a view that is explored and not only looked at. It is one HTML document with its own script, not Plotly's."""

from __future__ import annotations

import re
import sys
import webbrowser
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from os import PathLike
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import jinja2
from markupsafe import Markup

from mechdx.core.files import write_atomically
from mechdx.views.colours import DIVERGING, SEQUENTIAL
from mechdx.views.local_paths import LocalPaths
from mechdx.views.packing import packed_json, script_hash
from mechdx.views.spec import View

_UNWRITABLE = re.compile("[\x00\ud800-\udfff]")


@dataclass(frozen=True, repr=False)
class Page:
    """An interactive view. It shows itself in a notebook, and is saved as a Plotly figure is. It fetches nothing."""

    view: View
    data: Mapping[str, Any]
    """What its script draws."""

    def to_html(self, *, full_html: bool = True, **plotly_options: Any) -> str:
        """Return the view as HTML.

        Args:
            full_html: Whether to return a whole document, or a frame to put into another.
            **plotly_options: Those of Plotly's `to_html`, so that one loop saves all plots. None has an effect here.
        """
        script = "".join(asset(f"{name}.js") for name in ("page", "view", self.view.kind))
        colours = {"diverging": DIVERGING, "sequential": SEQUENTIAL}
        document = _render(
            "view.html",
            view=self.view,
            subtitle=LocalPaths(self.view.subtitle).hidden(self.view.subtitle),
            style=Markup(asset("view.css")),
            script=Markup(script),
            script_hash=Markup(script_hash(script)),
            pack=packed_json({**self.data, "value_label": self.view.value_label, "colours": colours}),
        )
        return document if full_html else framed(document, self.view.title, self.view.title)

    def write_html(self, file: str | PathLike[str], **options: Any) -> Path:
        """Write what `to_html` returns for the `options` to a file, and return its path."""
        return write_atomically(Path(file).expanduser(), self.to_html(**options).encode())

    def show(self) -> None:
        """Display the view in the notebook, or else in a web browser."""
        ipython = sys.modules.get("IPython")
        if ipython and hasattr(ipython.get_ipython(), "kernel"):
            ipython.display.display(self)
        else:
            webbrowser.open(self.write_html(Path(mkdtemp()) / "view.html").as_uri())

    def __repr__(self) -> str:
        return f"<Page {self.view.name!r}: display it in a notebook, or call write_html(path)>"

    def _repr_html_(self) -> str:
        return self.to_html(full_html=False)


def framed(document: str, title: str, fallback: str) -> str:
    """Return the document in a sandboxed frame, so that neither it nor the page around it can touch the other.

    A notebook that is not trusted shows the `fallback` text instead.
    """
    source = document.replace("&", "&amp;").replace("'", "&#39;").replace("<", "&lt;")
    return _render("frame.html", title=title, fallback=fallback, source=Markup(source))


def writable(text: str) -> str:
    """Return the text without the characters that no HTML file can hold."""
    return _UNWRITABLE.sub("\ufffd", text)


@cache
def asset(name: str) -> str:
    """Return a script or a style sheet from among the templates."""
    return (files("mechdx.views") / "templates" / name).read_text(encoding="utf-8")


@cache
def template(name: str) -> jinja2.Template:
    loader = jinja2.PackageLoader("mechdx.views")
    return jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True).get_template(name)


def _render(name: str, **values: Any) -> str:
    return writable(template(name).render(**values))
