"""The call cache: replies by key, in one SQLite file that threads and processes share.

The replies of a run that has not finished have keys that begin with its `run_prefix`. The others are kept for good.
"""

from __future__ import annotations

import json
import math
import os
import sqlite3
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import cache
from hashlib import blake2b
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from mechdx.core.errors import MechdxError, first_line
from mechdx.core.files import cache_folder
from mechdx.core.formatting import count
from mechdx.core.reply import Reply, ToolCall

FORMAT = 1
"""Of the table, the keys and the replies. A later release must still find every reply that this one stored."""
BUSY_SECONDS = 5.0
CLAIM_SECONDS = 300.0
"""The longest wait for another process's identical call. That process may have been suspended."""
RESUME_SECONDS = 7 * 86400
"""How long an unfinished run's reply may be reused."""

_SWEEP_SECONDS = 3600
"""How often a process looks for expired replies."""
_RUN = "run:"
_HAS_PREFIX = "key >= :prefix AND key < :prefix || '~'"
_EXPIRED = f"{_HAS_PREFIX} AND json_valid(reply) AND json_extract(reply, '$.expires') < :now"


def key_of(request: Any) -> str:
    """Return a hash of JSON data. Stored replies are found by it, so it must never change."""
    return blake2b(json.dumps(request, default=_plain).encode(), digest_size=20).hexdigest()


def run_prefix(identity: Any) -> str:
    """Return how the keys of an unfinished run's replies begin."""
    return f"{_RUN}{key_of(identity)}:"


@dataclass(frozen=True)
class CacheInfo:
    """Where the call cache is, and how much it holds."""

    path: str
    replies: int | None
    """None if the file cannot be read."""
    bytes: int

    def __str__(self) -> str:
        held = "unreadable" if self.replies is None else count(self.replies, "reply")
        return f"{self.path}: {held}, {self.bytes / 1e6:,.1f} MB"


def cache_info() -> CacheInfo:
    """Return where the replies of endpoints are kept, and how many there are."""
    return call_cache().info()


def clear_cache() -> CacheInfo:
    """Forget every stored reply. Returns what the cache held."""
    return call_cache().clear()


def call_cache() -> CallCache:
    """Return this process's handle on the cache. A forked process gets its own."""
    return _shared(cache_folder().absolute() / "calls.sqlite", os.getpid())


@cache
def _shared(path: Path, process: int) -> CallCache:
    return CallCache(path)


class CallCache:
    """Stored replies, by key.

    It never fails a call: what cannot be written waits in memory, and is written as soon as it can be. With
    `checksums`, a reply that has changed on the disk counts as absent.
    """

    def __init__(self, path: Path, checksums: bool = False) -> None:
        self.path = path
        self._checksums = checksums
        self._lock = threading.RLock()
        self._connection: sqlite3.Connection | None = None
        self._unwritten: dict[str, str] = {}
        self._forgotten: set[str] = set()
        """Prefixes whose rows are still to be deleted."""
        self._swept = 0.0
        self._trouble: str | None = None
        self._claims: WeakValueDictionary[str, Any] = WeakValueDictionary()
        self._claim_file: int | None = None

    @property
    def trouble(self) -> str | None:
        """Why the file cannot be used at present, if it cannot."""
        return self._trouble

    @property
    def caveats(self) -> list[str]:
        """A caveat if the file cannot be used at present; otherwise none."""
        if (trouble := self._trouble) is None:
            return []
        return [
            f"The call cache {self.path} cannot be used ({trouble}), so replies are kept only in this process, and "
            "another may pay for them again. Set MECHDX_CACHE to a writable folder on a local disk, or remove a "
            "damaged cache with `mechdx cache --clear`."
        ]

    def get(self, key: str) -> Reply | None:
        """Return the reply under a key; None if it is absent, expired, empty or damaged."""
        with self._lock:
            text = self._unwritten.get(key)
            if text is None and os.path.isfile(self.path) and not key.startswith(tuple(self._forgotten)):
                with self._tolerating_errors():
                    row = self._open().execute("SELECT reply FROM replies WHERE key = ?", [key]).fetchone()
                    text = row and row[0]
        try:
            reply = _read(text) if text else None
            if reply and text and self._checksums and json.loads(text)["checksum"] != key_of([key, asdict(reply)]):
                return None
        except (ValueError, TypeError, KeyError):  # a damaged row is asked again, and replaced
            return None
        return None if reply is None or _is_empty(reply) else reply

    def put(self, key: str, reply: Reply) -> Reply:
        """Commit a reply, unless it is empty, and give it back as it will be read."""
        if _is_empty(reply):
            return reply
        expiry = {"expires": time.time() + RESUME_SECONDS} if key.startswith(_RUN) else {}
        checksum = {"checksum": key_of([key, asdict(reply)])} if self._checksums else {}
        text = json.dumps(asdict(reply) | expiry | checksum, default=_plain)
        with self._lock:
            self._unwritten[key] = text
            self.flush()
        return _read(text) or reply

    def holds(self, prefix: str) -> bool:
        """Return whether the file has a key that begins with `prefix`."""
        with self._lock, self._tolerating_errors():
            query = f"SELECT 1 FROM replies WHERE {_HAS_PREFIX} LIMIT 1"
            return os.path.isfile(self.path) and bool(self._open().execute(query, {"prefix": prefix}).fetchone())
        return False

    def is_damaged(self) -> bool:
        """Return whether the file is there, and is no sound database. One that is busy or out of reach may be."""
        with self._lock:
            try:
                return os.path.isfile(self.path) and self._open().execute("PRAGMA quick_check").fetchone() != ("ok",)
            except (sqlite3.Error, OSError) as error:
                self._close()
                return getattr(error, "sqlite_errorcode", 0) & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)

    def close(self, delete: bool = False) -> None:
        """Write what is waiting and close the file; or, with `delete`, remove it."""
        with self._lock:
            if not delete:
                self.flush()
            self._close()
            for file in self._files() if delete else ():
                with suppress(OSError):
                    file.unlink()

    def forget(self, prefix: str) -> None:
        """Delete a finished run's replies, and any others that have expired."""
        with self._lock:
            self._unwritten = {key: text for key, text in self._unwritten.items() if not key.startswith(prefix)}
            if os.path.isfile(self.path):
                self._forgotten.add(prefix)
                self.flush()

    def flush(self) -> None:
        """Write the replies and deletions that are waiting, if the file can be written."""
        with self._lock, self._tolerating_errors():
            if not (self._unwritten or self._forgotten):
                return
            with self._open() as connection:
                for prefix in self._forgotten:
                    connection.execute(f"DELETE FROM replies WHERE {_HAS_PREFIX}", {"prefix": prefix})
                if self._forgotten and time.time() > self._swept + _SWEEP_SECONDS:
                    self._swept = time.time()
                    connection.execute(f"DELETE FROM replies WHERE {_EXPIRED}", {"prefix": _RUN, "now": self._swept})
                connection.executemany("INSERT OR REPLACE INTO replies VALUES (?, ?)", self._unwritten.items())
            self._reset_pending()

    @contextmanager
    def claimed(self, key: str) -> Iterator[None]:
        """Hold a key while its call is made, so that an identical call waits for the reply."""
        with self._lock:
            claim = self._claims.setdefault(key, threading.Lock())
        with claim:
            deadline = time.monotonic() + CLAIM_SECONDS
            while not self._set_file_lock(key, True) and time.monotonic() < deadline:
                time.sleep(0.05)
            try:
                yield
            finally:
                self._set_file_lock(key, False)

    def info(self) -> CacheInfo:
        replies: int | None = 0
        if os.path.isfile(self.path):
            with self._lock, self._tolerating_errors():
                replies = None
                (replies,) = self._open().execute("SELECT count(*) FROM replies").fetchone()
        return CacheInfo(str(self.path), replies, sum(file.stat().st_size for file in self._files()))

    def clear(self) -> CacheInfo:
        """Delete every reply, and return what the cache held."""
        with self._lock:
            held = self.info()
            self._close()
            try:
                if not self._empty_in_place():
                    for file in self._files():
                        file.unlink()
            except (sqlite3.Error, OSError) as error:
                raise MechdxError(f"The call cache {self.path} cannot be cleared ({first_line(error)}).") from error
            self._reset_pending()
        return held

    def _empty_in_place(self) -> bool:
        """Empty the file, which other processes may have open. Return False if it is absent, damaged or not ours."""
        if not os.path.isfile(self.path):
            return False
        try:
            with closing(sqlite3.connect(self.path, BUSY_SECONDS, isolation_level=None)) as connection:
                if connection.execute("PRAGMA user_version").fetchone() != (FORMAT,):
                    return False
                connection.executescript("DELETE FROM replies; VACUUM; PRAGMA wal_checkpoint(TRUNCATE)")
        except sqlite3.DatabaseError as error:
            if _is_busy(error):
                raise
            return False
        return True

    def _reset_pending(self) -> None:
        self._unwritten = {}
        self._forgotten = set()
        self._trouble = None

    def _files(self) -> list[Path]:
        return [file for end in ("", "-wal", "-shm") if os.path.isfile(file := Path(f"{self.path}{end}"))]

    @contextmanager
    def _tolerating_errors(self) -> Iterator[None]:
        """Turn an error of the database or the disk into a caveat, and close the connection."""
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            self._trouble = first_line(error)
            self._close()

    def _close(self) -> None:
        if self._connection is not None:
            self._connection.close()
        self._connection = None

    def _open(self) -> sqlite3.Connection:
        if self._connection is None:
            self._make_private()
            timeout = 0.0 if self._trouble else BUSY_SECONDS  # a lock that was outwaited once holds up no other call
            read_only = os.path.isfile(self.path) and not os.access(self.path.parent, os.W_OK)
            address = self.path.as_uri()
            if read_only:
                address += "?immutable=1"
            self._connection = sqlite3.connect(address, timeout, check_same_thread=False, uri=True)
            _prepare(self._connection, time.monotonic() + timeout)
        return self._connection

    def _make_private(self) -> None:
        """Create the file for its owner alone, since replies can quote private prompts.

        SQLite gives the files that it adds the mode of the first.
        """
        self.path.parent.mkdir(parents=True, exist_ok=True)
        if not self.path.exists():
            self.path.touch(0o600)
        for file in self._files():
            with suppress(OSError):  # another user's, or on a read-only disk
                file.chmod(file.stat().st_mode & 0o700)

    def _set_file_lock(self, key: str, taken: bool) -> bool:
        """Lock or free the key's byte of a file, and return False if another process holds it.

        The system frees it if this process is killed.
        """
        if sys.platform == "win32":
            return True
        import fcntl

        with suppress(OSError):
            with self._lock:
                if self._claim_file is None:
                    self.path.parent.mkdir(parents=True, exist_ok=True)
                    self._claim_file = os.open(self.path.with_suffix(".lock"), os.O_RDWR | os.O_CREAT, 0o600)
            try:
                action = fcntl.LOCK_EX | fcntl.LOCK_NB if taken else fcntl.LOCK_UN
                fcntl.lockf(self._claim_file, action, 1, int(key.rpartition(":")[2][:15], 16))
            except (BlockingIOError, PermissionError):
                return False
        return True


def _prepare(connection: sqlite3.Connection, deadline: float) -> None:
    """Create the table in a new file, and refuse a file of a later format."""
    (version,) = connection.execute("PRAGMA user_version").fetchone()
    if version > FORMAT:
        raise sqlite3.DatabaseError("a later release of mechdx wrote it")
    while not version:
        try:
            connection.executescript(
                "PRAGMA journal_mode = WAL;"
                "CREATE TABLE IF NOT EXISTS replies (key TEXT PRIMARY KEY, reply TEXT NOT NULL);"
                f"PRAGMA user_version = {FORMAT}"
            )
            break
        except sqlite3.OperationalError as error:  # SQLite does not wait for a change of journal mode
            if not _is_busy(error) or time.monotonic() > deadline:
                raise
            time.sleep(0.01)
    connection.execute("PRAGMA synchronous = NORMAL")


def _is_busy(error: sqlite3.Error) -> bool:
    return error.sqlite_errorcode & 0xFF in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else dict(value)


def _is_empty(reply: Reply) -> bool:
    return not (reply.text.strip() or reply.tool_calls or reply.reasoning.strip())


def _read(text: str) -> Reply | None:
    """Return a stored reply; None if it has expired."""
    fields = dict(json.loads(text))
    if fields.pop("expires", math.inf) < time.time():
        return None
    fields.pop("checksum", None)
    fields["top"] = [[(token, logprob) for token, logprob in step] for step in fields["top"]]
    fields["tool_calls"] = [ToolCall(**call) for call in fields["tool_calls"]]
    return Reply(**fields)
