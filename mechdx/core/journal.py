"""What a run notes beside its measurements: checks, caveats, counts of calls and progress."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from mechdx.core.formatting import printable


@dataclass(frozen=True, kw_only=True)
class Check:
    """One comparison with the model's own forward pass."""

    name: str
    passed: bool
    difference: float | None
    """The largest difference found, relative to the size of the native values; None if the path could not run."""
    tolerance: float
    detail: str

    def __str__(self) -> str:
        measured = "" if self.difference is None else f" (difference {self.difference:.1e}, limit {self.tolerance:.1e})"
        return f"{self.name} {'passed' if self.passed else 'FAILED'}: {self.detail}{measured}"


@dataclass
class Journal:
    """Where a run notes what is not about any one case."""

    checks: dict[str, Check] = field(default_factory=dict)
    caveats: list[str] = field(default_factory=list)
    calls: dict[str, int] = field(default_factory=dict)
    advance: Callable[[float], object] = lambda cases: None
    """Move the progress bar on by this many cases, or a fraction of one."""
    announce: Callable[[str], object] = lambda activity: None
    """Say on the progress bar what is being done."""
    task: Callable[[str], AbstractContextManager[Callable[[float], object]]] = lambda title: nullcontext(float)
    """Open a bar for long work that is not counted in cases. It gives a function that moves it on by a share."""
    kept: dict[str, Any] = field(default_factory=dict)
    """What `Analyzer.start` worked out for the whole run."""
    notify: Callable[[str], object] = lambda text: None
    """Tell the user something at once."""

    def warn(self, text: str) -> None:
        """Add a caveat, and tell the user of it now: it should not wait for the end of a long run."""
        if text not in self.caveats:
            self.notify(printable(text))
        self.caveat(text)

    def caveat(self, text: str) -> None:
        """Add a caveat to the result, unless it is there already."""
        if text not in self.caveats:
            self.caveats.append(text)

    def count(self, calls: Mapping[str, int]) -> None:
        """Add to the counts of calls and tokens, by name."""
        for name, number in calls.items():
            self.calls[name] = self.calls.get(name, 0) + number
