"""The progress bar of a run. It goes to stderr, and appears only once the work has taken a second."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from mechdx.core.analyzer import Journal

_FORMAT = "{desc}: {percentage:3.0f}%|{bar}| {n:.1f}/{total:.0f} cases [{elapsed}<{remaining}{postfix}]"


@contextmanager
def progress_bar(title: str, cases: int, journal: Journal, enabled: bool) -> Iterator[Callable[[int], None]]:
    """Wire a bar to `journal`, and give a function that sets it to a number of finished cases."""
    with _tqdm(
        total=cases, desc=title, disable=not enabled, delay=1.0, leave=False, miniters=0, bar_format=_FORMAT
    ) as bar:

        def announce(activity: str) -> None:
            bar.set_postfix_str(activity, refresh=False)
            bar.update(0)

        def reach(done: float) -> None:
            bar.update(min(done, cases - 1e-9) - bar.n)  # tqdm drops its total if rounding carries it past

        journal.announce, journal.task = announce, partial(_task, enabled)
        journal.advance = lambda step: reach(bar.n + step)
        yield reach


@contextmanager
def _task(enabled: bool, title: str) -> Iterator[Callable[[float], object]]:
    shape = "{desc}: {percentage:3.0f}%|{bar}| [{elapsed}<{remaining}]"
    with _tqdm(total=1, desc=title, disable=not enabled, delay=1.0, leave=False, miniters=0, bar_format=shape) as bar:
        yield lambda share: bar.update(min(share, 1 - 1e-9 - bar.n))


@contextmanager
def status_line() -> Iterator[Callable[[str], None]]:
    """A line that says what is being waited for, outside a run."""
    with _tqdm(delay=1.0, leave=False, miniters=0, bar_format="{desc} [{elapsed}]") as line:

        def say(status: str) -> None:
            line.set_description_str(status, refresh=False)
            line.update(0)

        yield say


def _tqdm(**options: Any) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # a notebook without ipywidgets gets the text bar; that needs no warning
        from tqdm.auto import tqdm

    return tqdm(**options)
