"""From a command's arguments to cases, models and values."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from mechdx.cli.options import ENDPOINT_OPTIONS, LoadingOptions
from mechdx.core.errors import MechdxError
from mechdx.core.formatting import printable

if TYPE_CHECKING:
    from mechdx.models.base import Model
    from mechdx.readers.reading import Reading


def read_file(path: Path, column: list[str] | None, encoding: str | None) -> Reading:
    """Read a file of cases, and print a warning for each doubt about it."""
    from mechdx.readers.cases import understand

    reading = understand(path, parse_pairs("--column", column), encoding)
    for doubt in reading.doubts:
        typer.echo(f"Warning: {printable(doubt)}", err=True)
    return reading


def load_model(name: str | None, loading: LoadingOptions) -> Model | None:
    from mechdx.models.loading import load

    return None if name is None else load(name, **loading)


def load_judge(grader: str | None, studied: Iterable[str | None], loading: LoadingOptions) -> Model | None:
    """Load a judge. The loading options are for the models under study, and are the judge's if there are none.

    A judge at the same kind of endpoint as such a model is sought at the same address.
    """
    if grader is None:
        return None
    models = [name for name in studied if name]
    if not models:
        return load_model(grader, loading)
    service = "".join(grader.partition(":")[:2])
    same_service = ":" in grader and any(name.startswith(service) for name in models)
    shared = ENDPOINT_OPTIONS if same_service else ()
    return load_model(grader, {name: loading[name] for name in shared})


def side_names(a: str, b: str) -> tuple[str, str] | None:
    """Name two sides as they were typed, but without the folders that absolute paths share."""
    paths = [Path(side) for side in (a, b) if Path(side).is_absolute()]
    if len(paths) == 2 and paths[0].name == paths[1].name:
        shared = os.path.commonpath([path.parent for path in paths])
        first, second = (os.path.relpath(path, shared) for path in paths)
    else:
        first, second = (Path(side).name if Path(side).is_absolute() else side for side in (a, b))
    return (first, second) if first != second else None


def parse_pairs(flag: str, items: Iterable[str] | None) -> dict[str, str]:
    """Return the NAME=VALUE arguments of a repeated option, as a dict."""
    pairs = {}
    for item in items or ():
        name, equals, value = item.partition("=")
        if not equals or not name:
            raise MechdxError(f"{flag} takes NAME=VALUE; got {item!r}.")
        pairs[name.strip()] = value
    return pairs


def parse_value(value: str) -> Any:
    """Parse a number, a boolean, none, or a list such as 7,8,9. Anything else is text."""
    word = {"none": "null"}.get(value.lower(), value.lower())
    for candidate in (value, word, f"[{value}]"):
        try:
            return json.loads(candidate)
        except ValueError:
            continue
    return value
