"""Progress bars. One appears once its work has taken a second: on stderr, or in the notebook's cell.

Where stderr is no terminal, a few plain lines are written instead. `TQDM_DISABLE=1` turns both off.
"""

from __future__ import annotations

import math
import os
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import copy_context
from functools import partial
from importlib import import_module
from typing import Any

from tqdm import tqdm

from mechdx.core.journal import Journal
from mechdx.core.notices import get_logger, in_notebook

logger = get_logger(__name__)

_CASES_FORMAT = "{desc}: {percentage:3.0f}%|{bar}| {whole}/{total:.0f} cases [{elapsed}<{remaining}{postfix}]"
_COUNT_FORMAT = "{desc}: {whole} cases [{elapsed}{postfix}]"
_TASK_FORMAT = "{desc}: {percentage:3.0f}%|{bar}| [{elapsed}<{remaining}]"
_FIRST_PAUSE = 10.0
_LONGEST_PAUSE = 600.0
"""Seconds between plain lines. Each pause is twice the last, within these two."""
_UPDATING = threading.RLock()

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # the hub's client would import it, and it warns in a notebook without ipywidgets
    import_module("tqdm.auto")


@contextmanager
def progress_bar(title: str, cases: int | None, journal: Journal, enabled: bool) -> Iterator[Callable[[int], None]]:
    """Connect a bar to `journal`, and yield a function that sets it to a number of finished cases.

    Where the number of `cases` is not known, it only counts.
    """
    bar_format = _COUNT_FORMAT if cases is None else _CASES_FORMAT
    with _tqdm(enabled=enabled, total=cases, desc=title, bar_format=bar_format) as bar:

        def announce(activity: str) -> None:
            bar.set_postfix_str(activity, refresh=False)
            bar.update(0)

        def set_done(done: float) -> None:
            end = math.inf if cases is None else cases - 1e-9
            bar.update(min(max(done, 0), end) - bar.n)  # tqdm warns if rounding carries it past an end

        journal.announce = announce
        journal.task = partial(_task_bar, enabled)
        journal.advance = lambda step: set_done(bar.n + step)
        if enabled:
            journal.notify = partial(_notify_above, bar)
        yield set_done


def _notify_above(bar: _Bar, text: str) -> None:
    """Give a notice on a line of its own. The bar is drawn again below it."""
    with _UPDATING:
        if not in_notebook():
            bar.clear()
        notify(text)


@contextmanager
def _task_bar(enabled: bool, title: str) -> Iterator[Callable[[float], object]]:
    """Open a bar for work that is not counted in cases, and yield a function that moves it on by a share."""
    with _tqdm(enabled=enabled, total=1, desc=title, bar_format=_TASK_FORMAT) as bar:
        yield lambda share: bar.update(min(share, 1 - 1e-9 - bar.n))


@contextmanager
def status_line() -> Iterator[Callable[[str], None]]:
    """Open a line that says what is being waited for outside a run, and yield a function that sets its text."""
    with _tqdm(bar_format="{desc} [{elapsed}]") as line:

        def set_status(status: str) -> None:
            line.set_description_str(status, refresh=False)
            line.update(0)

        yield set_status


@contextmanager
def _tqdm(enabled: bool = True, delay: float = 1.0, **options: Any) -> Iterator[_Bar]:
    """Open a bar whose clock runs through a long step, such as a check or one large batch."""
    if in_notebook():
        options |= {"file": _CellLine(), "position": 0, "ascii": False}
    elif not _stderr_is_terminal():
        options |= {"file": _PlainLines(), "position": 0, "ascii": " #"}
    disable = not enabled or os.environ.get("TQDM_DISABLE", "").lower() not in ("", "0", "false")
    with _Bar(disable=disable, delay=delay, leave=False, miniters=0, smoothing=0, **options) as bar:
        if bar.disable:
            yield bar
            return
        ended = threading.Event()

        def tick() -> None:
            while not ended.wait(0.5):
                bar.update(0)

        clock = threading.Thread(target=copy_context().run, args=[tick], daemon=True)  # the context names the cell
        clock.start()
        try:
            yield bar
        finally:
            ended.set()
            clock.join()


class _Bar(tqdm):  # type: ignore[type-arg]
    """A tqdm bar that moves by fractions of a case, shows whole ones, and can be updated from several threads."""

    @property
    def format_dict(self) -> Any:
        return {**super().format_dict, "whole": int(self.n + 1e-6)}

    def update(self, n: float | None = 1) -> bool | None:
        with _UPDATING:  # the clock's thread updates it too, and tqdm's own update could then lose a step
            return super().update(n)


class _PlainLines:
    """A file for tqdm that copies a line to stderr now and then, where a log would keep every redrawing."""

    def __init__(self) -> None:
        self.due = 0.0
        self.pause = _FIRST_PAUSE

    def write(self, text: str) -> None:
        now = time.monotonic()
        if text.strip() and now >= self.due and sys.stderr is not None:
            print(text.strip(), file=sys.stderr, flush=True)
            self.due = now + self.pause
            self.pause = min(2 * self.pause, _LONGEST_PAUSE)

    def flush(self) -> None:
        pass


class _CellLine:
    """A file for tqdm, whose last line is an output of the running cell.

    Stderr is red in a notebook, and tqdm's widget needs ipywidgets and shows as an error once its kernel is gone.
    """

    def __init__(self) -> None:
        self.output: Any = None

    def write(self, text: str) -> None:
        from IPython.display import display

        if not text.strip("\r"):
            return
        line = {"text/plain": text.strip()}
        if self.output is not None:
            self.output.update(line, raw=True)
        elif text.strip():
            self.output = display(line, raw=True, display_id=True)

    def flush(self) -> None:
        pass


def notify(text: str) -> None:
    """Log a notice, which the user sees by default."""
    logger.info(text)


def _stderr_is_terminal() -> bool:
    return hasattr(sys.stderr, "isatty") and sys.stderr.isatty()
