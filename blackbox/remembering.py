"""A model that is asked one call at a time, from several threads, and pays for no call twice."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from mechdx.asking.cache import call_cache, key_of
from mechdx.core.analyzer import Journal
from mechdx.core.errors import CallFailed, CaseError, MechdxError
from mechdx.core.model import Model
from mechdx.core.options import check_minimum, check_option
from mechdx.core.reply import Call, Reply

SEEDS = 2**31
"""Services and random number generators take seeds below this."""


class Remembering(Model):
    """A subclass writes `request` and `fetch`, and holds `room` while a call is under way."""

    def __init__(self, concurrency: int | None, remembers: bool) -> None:
        check_option("concurrency", concurrency, int | None)
        check_minimum("concurrency", concurrency, 1)
        self.concurrency, self.remembers = concurrency or 0, remembers
        self.room: AbstractContextManager[Any] = threading.Semaphore(concurrency) if concurrency else nullcontext()

    def request(self, call: Call) -> Any:
        """All that the reply depends on, as JSON data, and nothing that has been learnt since loading."""
        raise NotImplementedError

    def fetch(self, call: Call) -> Reply:
        raise NotImplementedError

    def answer(self, calls: Sequence[Call], journal: Journal) -> list[Reply | Exception]:
        replies: list[Reply | Exception] = []
        for call in calls:
            try:
                replies.append(self.ask(call))
            except (CallFailed, CaseError) as error:
                replies.append(error)
        return replies

    def ask(self, call: Call) -> Reply:
        if call.score is not None:
            raise MechdxError(
                f"{self.name} cannot score given text: it gives log-probabilities only for what it writes itself. "
                "Use a model with open weights, or compare the replies that it writes."
            )
        if not self.remembers:
            return self.fetch(call)
        cache, key = call_cache(), self._key(call)
        with cache.claimed(key):
            held = cache.get(key)
            reply = cache.put(key, self.fetch(call)) if held is None else replace(held, cached=True)
        return replace(reply, notes=reply.notes + cache.caveats)

    def recall(self, call: Call) -> Reply | None:
        if not self.remembers or call.score is not None:
            return None
        try:
            reply = call_cache().get(self._key(call))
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

    def _key(self, call: Call) -> str:
        sample = [call.draw, call.seed if call.temperature else 0]
        return key_of([self.backend, self.request(call), sample])
