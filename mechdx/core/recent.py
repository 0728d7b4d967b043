"""A store of bounded size, which forgets what was used longest ago."""

from collections.abc import Hashable
from typing import Generic, TypeVar

Value = TypeVar("Value")


class Recent(Generic[Value]):
    """Keeps values of at most `max_bytes` in all."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self._entries: dict[Hashable, tuple[Value, int]] = {}

    @property
    def n_bytes(self) -> int:
        return sum(size for _, size in self._entries.values())

    def get(self, key: Hashable) -> Value | None:
        """Return the value under a key, which then counts as the newest; None if there is none."""
        if key not in self._entries:
            return None
        self._entries[key] = self._entries.pop(key)
        return self._entries[key][0]

    def put(self, key: Hashable, value: Value, n_bytes: int) -> None:
        """Keep a value, unless it is larger than the whole store."""
        self._entries.pop(key, None)
        if n_bytes > self.max_bytes:
            return
        excess = self.n_bytes + n_bytes - self.max_bytes
        while excess > 0:
            excess -= self._entries.pop(next(iter(self._entries)))[1]
        self._entries[key] = (value, n_bytes)

    def clear(self) -> None:
        self._entries.clear()
