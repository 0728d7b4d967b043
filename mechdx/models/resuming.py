"""A run that can be resumed: its replies stay in the call cache until it finishes, and it may have a checkpoint."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from mechdx.core.case import Case, is_token_ids
from mechdx.core.errors import CallFailed, MechdxError, RemoteFailure
from mechdx.models.cache import call_cache, key_of, run_prefix
from mechdx.models.checkpoint import RunCheckpoint
from mechdx.models.metering import Meter, metered


@dataclass(eq=False)
class Run:
    """A run whose replies are stored. Two runs are the same if they have one name and the same cases."""

    name: str
    cases: Iterable[Case] = ()
    prefixes: set[str] = field(default_factory=set)
    """How its keys in the cache begin, for each model that it has asked."""
    keys: set[str] = field(default_factory=set)
    """The keys of the calls that it has asked so far."""
    finished: bool = False

    @cached_property
    def identity(self) -> str:
        """A hash of its name and its cases."""
        return key_of(
            [self.name, [(case.id, case.prompt if is_token_ids(case.prompt) else case.asked) for case in self.cases]]
        )

    def prefix(self, model: Any) -> str:
        """Return how the keys of a model's replies begin. `model` is JSON data that tells it from others."""
        return run_prefix([self.identity, model])

    def finish(self) -> None:
        """Mark the run as finished, and delete the replies that were stored to resume it."""
        self.finished = True
        for prefix in list(self.prefixes):
            call_cache().forget(prefix)


_current: ContextVar[Run | None] = ContextVar("run", default=None)
_checkpoint: ContextVar[RunCheckpoint | None] = ContextVar("checkpoint", default=None)


def current_run() -> Run | None:
    """Return the outermost run that is in progress, if any."""
    return _current.get()


def current_checkpoint() -> RunCheckpoint | None:
    """Return the checkpoint in which the work that is in progress is saved, if any."""
    return _checkpoint.get()


@contextmanager
def saving_in(checkpoint: RunCheckpoint | None) -> Iterator[None]:
    """Save work in a checkpoint, or in none, while the context lasts."""
    token = _checkpoint.set(checkpoint)
    try:
        yield
    finally:
        _checkpoint.reset(token)


def as_first_measured(name: Any, measured: int) -> int:
    """Return a number that depends on the clock as it was before the run was interrupted. `name` is JSON data."""
    checkpoint = current_checkpoint()
    return measured if checkpoint is None else checkpoint.number(name, measured)


@contextmanager
def resumable(name: str, cases: Iterable[Case] = (), checkpoint: str | Path | None = None) -> Iterator[Meter]:
    """Hold a run open, and yield its meter. With `checkpoint`, what any model does in it is saved in that folder.

    A run that begins inside another is part of it, with a meter of its own, unless it has its own checkpoint.
    """
    with metered(Meter()) as meter:
        if current_run() is not None and checkpoint is None:
            yield meter
            return
        run = Run(name, cases)
        saved = None if checkpoint is None else RunCheckpoint(checkpoint, run.identity)
        token = _current.set(run)
        try:
            with saving_in(saved):
                yield meter
        except MechdxError as error:
            # An error such as "no case could be graded" is a verdict on these replies, which would only repeat it.
            if not isinstance(error, RemoteFailure | CallFailed) and meter.loss is None:
                run.finish()
            raise
        else:
            # A call that a working service turns away twice would otherwise keep the run open for good.
            stuck = meter.counts["reused"] and not meter.counts["made"] and not meter.interrupted
            if meter.loss is None or stuck:
                run.finish()
        finally:
            _current.reset(token)
            if saved:
                saved.close(run.finished)


def incomplete(meter: Meter, extent: str = "what follows rests on a part of it") -> str | None:
    """Return the words with which a run that was cut short begins; None for any other run."""
    return None if meter.loss is None else f"This run is incomplete: {extent}. {meter.loss}"
