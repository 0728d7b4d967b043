"""A model that is asked one call at a time, from several threads, and whose replies are stored."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from mechdx.core.errors import CallFailed, CaseError, MechdxError
from mechdx.core.journal import Journal
from mechdx.core.reply import Reply
from mechdx.core.validation import Count, check_option
from mechdx.models.base import Model
from mechdx.models.cache import call_cache, key_of
from mechdx.models.metering import record
from mechdx.models.protocol import Call
from mechdx.models.resuming import current_checkpoint, current_run, saving_in

SEEDS = 2**31
"""Services and random number generators take seeds below this."""
FAILURES_IN_A_ROW = 3
"""After this many, a probe tells whether the model or the cases are at fault."""


class CachedModel(Model, ABC):
    """A model whose replies go through the call cache.

    A subclass writes `request` and `fetch`, and holds `room` while a call is under way. With `cache=None` a reply is
    stored until its run finishes; with True or a name, for good; with False, not at all. A run's checkpoint stands
    in front of the cache, whichever it is.
    """

    def __init__(self, concurrency: int | None, cache: bool | str | None) -> None:
        check_option("cache", cache, bool | str | None)
        check_option("concurrency", concurrency, Count | None)
        self.concurrency = concurrency or 0
        self.cache = cache
        self.remembers = cache is None or bool(cache)
        self.room: AbstractContextManager[Any] = threading.Semaphore(concurrency) if concurrency else nullcontext()

    def identity(self) -> list[Any]:
        """Return what tells this model from others, as JSON data."""
        return [self.name]

    def version(self) -> Any:
        """Return what tells this model from an earlier one of its name, as JSON data, or raise `Unnamable`."""
        return self.identity()

    def count_resumed_call(self) -> None:
        """Count against the run's limits what a reply from its checkpoint took when it was fetched."""

    @abstractmethod
    def request(self, call: Call) -> Any:
        """Return all that a call's reply depends on, as JSON data, and nothing that has been learnt since loading."""

    @abstractmethod
    def fetch(self, call: Call) -> Reply:
        """Return a new reply from the model itself."""

    def answer(self, calls: Sequence[Call], journal: Journal) -> list[Reply | Exception]:
        replies: list[Reply | Exception] = []
        for call in calls:
            try:
                replies.append(self.ask(call))
            except (CallFailed, CaseError) as error:
                replies.append(error)
        return replies

    def ask(self, call: Call) -> Reply:
        """Return a call's reply from the run's checkpoint or the cache, or else fetch and store it."""
        if call.score is not None:
            raise MechdxError(
                f"{self.name} cannot score given text: it gives log-probabilities only for what it writes itself. "
                "Use a model with open weights, or compare the replies that it writes."
            )
        if (checkpoint := current_checkpoint()) is None:
            return self._ask_cache(call)
        key = checkpoint.key(self, self.name, self.version, self._key(call))
        if key is None:
            reply = self._ask_cache(call)
        elif (saved := checkpoint.get(key)) is not None:
            reply = saved
            if not saved.cached:
                self.count_resumed_call()
        else:
            with saving_in(None):  # what a function asks of other models is saved as part of its own reply
                reply = checkpoint.put(key, self._ask_cache(call))
        return checkpoint.with_warnings(reply)

    def _ask_cache(self, call: Call) -> Reply:
        """Return a call's reply from the cache, or else fetch and store it."""
        run = None if self.cache else current_run()
        prefix = self._prefix()
        if prefix is None:
            reply = self.fetch(call)
            record("made")
            return reply
        cache = call_cache()
        key = prefix + self._key(call)
        with cache.claimed(key):
            stored = cache.get(key)
            if run:
                run.prefixes.add(prefix)
                if stored is not None and key not in run.keys:
                    record("reused")
                run.keys.add(key)
            reply = self.fetch(call) if stored is None else replace(stored, cached=True)
            if stored is None and not (run and run.finished):  # an error can end a run with calls in flight
                reply = cache.put(key, reply)
        record("made" if stored is None else "cache_hits")
        return replace(reply, notes=reply.notes + cache.caveats)

    def recall(self, call: Call) -> Reply | None:
        if (prefix := self._prefix()) is None or call.score is not None:
            return None
        try:
            reply = call_cache().get(prefix + self._key(call))
        except CaseError:  # `answer` will say so
            return None
        return None if reply is None else replace(reply, cached=True)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        try:
            yield
        finally:
            if self.remembers:
                call_cache().flush()

    def _prefix(self) -> str | None:
        """Return how the keys of its replies begin; None if they are not to be stored."""
        if self.cache is None and (run := current_run()):
            return run.prefix([self.backend, self.identity()])
        return "" if self.cache else None

    def _key(self, call: Call) -> str:
        sample = [call.draw, call.seed if call.temperature else 0]
        return key_of([self.backend, self.request(call), sample])
