"""An edit's `at`: the tokens that it is made at, as a user writes them and as they are stored."""

from __future__ import annotations

from typing import Any

from mechdx.core.errors import MechdxError

At = int | tuple[int, ...] | slice | str
"""Positions, or the name of a span or a medium.

A position counts from the input's first token, padding aside, and on into the reply. A negative one counts back from
the end of the prompt, so it stays where it is as a reply grows.
"""

ENDLESS = 2**30
"""A position past the end of any input."""

_FORMS = "`at` is a position, a list or a slice of them, or the name of a span or a medium"


def parse_at(given: Any) -> At:
    """Return what a user gave as `at`, in plain Python values."""
    plain = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(plain, str) and plain:
        if plain in ("last", "between"):
            raise MechdxError(f"{_FORMS}, and no span is called {plain!r}. The prompt's last token is at=-1.")
        return plain
    if isinstance(plain, slice):
        return _parse_slice(plain)
    if isinstance(plain, list | tuple | range):
        if not plain:
            raise MechdxError("`at` is empty, so the edit would touch no token. For all tokens, leave it out.")
        return tuple(_position(position, given) for position in plain)
    return _position(plain, given)


def stretches(at: int | tuple[int, ...] | slice) -> list[tuple[int, int]]:
    """Return positions as stretches, each by its first and its last. Either may be negative."""
    if isinstance(at, slice):
        return [(at.start or 0, ENDLESS if at.stop is None else at.stop - 1)]
    return [(position, position) for position in (at if isinstance(at, tuple) else (at,))]


def stored_at(at: At) -> Any:
    """Return `at` as JSON data."""
    if isinstance(at, slice):
        return {"start": at.start, "stop": at.stop}
    return list(at) if isinstance(at, tuple) else at


def restored_at(stored: Any) -> Any:
    """Return the `at` that `stored_at` gave this data for."""
    return slice(stored["start"], stored["stop"]) if isinstance(stored, dict) else stored


def _parse_slice(given: slice) -> slice:
    if given.step not in (None, 1):
        raise MechdxError(f"A slice in `at` takes no step; got {given}. Give the positions as a list or a range.")
    start, stop = (None if end is None else _position(end, given) for end in (given.start, given.stop))
    first = start or 0
    if stop is not None and (stop == 0 or (first >= stop and (first < 0) == (stop < 0))):
        raise MechdxError(f"at={given} is empty, so the edit would touch no token.")
    return slice(start, stop)


def _position(position: Any, given: Any) -> int:
    number = position.tolist() if hasattr(position, "tolist") else position
    if not isinstance(number, int) or isinstance(number, bool) or abs(number) >= ENDLESS:
        raise MechdxError(f"{_FORMS}; got {given!r:.80}.")
    return number
