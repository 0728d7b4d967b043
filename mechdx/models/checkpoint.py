"""A run's checkpoint folder, and the replies of functions and endpoints that are saved in it.

The replies are a log of the run: when it is started again, the nth time that it makes a call it gets what it got the
nth time before. They are deleted when the run finishes, since nothing shows that the model behind an address has
changed. The jobs of an open model, which `engine.checkpoints` saves in the same folder, stay.
"""

from __future__ import annotations

import os
import threading
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from mechdx.core.digest import Unnamable
from mechdx.core.errors import MechdxError
from mechdx.core.files import check_writable
from mechdx.core.progress import notify
from mechdx.core.reply import Reply
from mechdx.models.cache import CallCache, key_of
from mechdx.models.metering import record

_NAME_IT = 'name its version, as in mechdx.load(function, cache="my-model-v1")'


class RunCheckpoint:
    """The folder in which one run saves its work. `run` is a hash that tells the run from others."""

    def __init__(self, folder: Any, run: str) -> None:
        if not isinstance(folder, str | os.PathLike) or not str(folder):
            raise MechdxError(f"`checkpoint` is a folder's path; got {folder!r}.")
        self.folder = Path(folder).expanduser()
        check_writable(self.folder)
        self.used = False
        """Whether any model has been asked under it."""
        self.weights: dict[Hashable, str] = {}
        """The digests of the weights that have been read, so that a model and its edited twins are read once."""
        self._path = self.folder.absolute() / f"{run}.replies"
        self._lock = threading.RLock()
        self._prefixes: dict[Hashable, str | None] = {}
        self._asked: Counter[str] = Counter()
        self._warnings: list[str] = []
        self._finished = False

    def key(self, model: Hashable, name: str, version: Callable[[], Any], request: str) -> str | None:
        """Return the key of a call that is about to be made; None, with a warning, if its model cannot be saved.

        Args:
            model: The model. Its version is read once, before its first call, which may change what it holds.
            name: What to call it.
            version: Returns JSON data that tells the model from others, or raises `Unnamable`.
            request: A hash of all else that the reply depends on.
        """
        with self._lock:
            self.used = True
            if model not in self._prefixes:
                self._prefixes[model] = self._prefix(name, version)
            if (prefix := self._prefixes[model]) is None:
                return None
            self._asked[prefix + request] += 1
            return f"{prefix}{request}:{self._asked[prefix + request]}"

    def get(self, key: str) -> Reply | None:
        """Return a saved reply, and count it as it was counted when it arrived."""
        if (reply := self._replies.get(key)) is not None:
            record("reused")
            record("cache_hits" if reply.cached else "made")
        return reply

    def put(self, key: str, reply: Reply) -> Reply:
        """Save a reply, and give it back as it will be read."""
        with self._lock:
            if self._finished:  # an error can end a run with calls in flight
                return reply
            reply = self._replies.put(key, reply)
            if trouble := self._replies.trouble:
                self._warn(f"Not all of the run could be saved in {self.folder} ({trouble}); it went on without.")
        return reply

    def with_warnings(self, reply: Reply) -> Reply:
        """Return a reply whose notes say what could not be saved or resumed, so that they reach the result."""
        return replace(reply, notes=reply.notes + self._warnings)

    def number(self, name: Any, measured: int) -> int:
        """Return the number that the interrupted run measured under a name; or save this one, and return it."""
        key = key_of(name)
        return int((self._replies.get(key) or self.put(key, Reply(str(measured)))).text)

    def close(self, finished: bool) -> None:
        """Close the file of replies, and delete it if the run has finished."""
        with self._lock:
            self._finished = finished
            if "_replies" in vars(self):
                self._replies.close(delete=finished)

    @cached_property
    def _replies(self) -> CallCache:
        replies = CallCache(self._path, checksums=True)
        if replies.is_damaged():
            replies.close(delete=True)
            self._warn("A file of the checkpoint was damaged, so its part was computed again.")
        return replies

    def _prefix(self, name: str, version: Callable[[], Any]) -> str | None:
        """Return how the keys of a model's replies begin; None if a change in it could not be noticed."""
        try:
            prefix = f"{key_of(name)}:{key_of(version())}:"
        except Unnamable as error:
            self._warn(
                f"The replies of {name} are not saved in the checkpoint, since a change in it could not be noticed "
                f"({str(error)[:200]}). To have them saved, {_NAME_IT}."
            )
            return None
        namesakes = f"{key_of(name)}:"
        is_first = not any(known and known.startswith(namesakes) for known in self._prefixes.values())
        if is_first and self._replies.holds(namesakes) and not self._replies.holds(prefix):
            self._warn(
                f"The checkpoint's replies are not used: {name} has changed since, in its code, its settings or a "
                f"value that it reads. If a function only keeps a count or a log, {_NAME_IT}."
            )
        return prefix

    def _warn(self, text: str) -> None:
        if text not in self._warnings:
            self._warnings.append(text)
            notify(text)
