"""What an agent did, step by step."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

ANSWERING = ("final_answer", "final answer", "final_output", "submit", "finish")
"""Tools through which an agent hands in its answer."""
SCRATCHPADS = ("think", "scratchpad", "sequentialthinking")
"""Tools in which an agent only thinks."""


@dataclass(frozen=True, kw_only=True)
class Action:
    """One tool call, with what came back."""

    tool: str
    arguments: Any = None
    """Parsed from JSON; the text itself where it is none."""
    id: str | None = None
    observation: str | None = None
    """None if no result was recorded."""
    error: bool | None = None
    """The log's own flag; None if it has none."""
    answered_at: int | None = None
    """The step that holds the result."""


@dataclass(frozen=True, kw_only=True)
class Step:
    """One message of the log, so that a step's index is its place there."""

    role: str
    """"system", "user", "assistant" or "tool"."""
    agent: str | None = None
    content: str = ""
    actions: Sequence[Action] = ()
    """Several are calls made in parallel."""


@dataclass(frozen=True, kw_only=True)
class Trajectory:
    """One run of an agent: its steps, its goal and how it ended."""

    steps: Sequence[Step]
    goal: str | None = None
    final_answer: str | None = None
    success: bool | None = None
    """The outcome, where it is known."""
    tools: Sequence[Mapping[str, Any]] = ()
    """The tools that were on offer, as `Call.tools` has them."""
    meta: Mapping[str, Any] = field(default_factory=dict)

    @property
    def actions(self) -> list[tuple[int, Action]]:
        """Every tool call in order, with its step."""
        return [(index, action) for index, step in enumerate(self.steps) for action in step.actions]
