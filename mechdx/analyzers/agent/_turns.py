"""Tool calls, grouped into turns and put in a form in which they can be compared."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Collection, Mapping
from typing import NamedTuple

from mechdx.core.json_text import parsed
from mechdx.core.trajectory import SCRATCHPADS, Action, Trajectory

VOLATILE = ("timestamp", "request_id", "trace_id", "call_id", "nonce", "idempotency_key", "elapsed_ms", "latency_ms")


class ToolCall(NamedTuple):
    """A tool call, with the step and the agent that made it."""

    step: int
    agent: str | None
    action: Action
    request: tuple[str, str]
    """The tool and its canonical arguments."""

    @property
    def result_step(self) -> int:
        """The step that holds the call's result."""
        return self.step if self.action.answered_at is None else self.action.answered_at


def turns_of(trajectory: Trajectory, volatile: Collection[str]) -> list[list[ToolCall]]:
    """Return a trajectory's turns. A turn is the calls that an agent made before it saw the result of any.

    A new thought on a scratchpad tool is left out: it changes nothing, and would hide a repeat around it.
    """
    calls = [
        ToolCall(index, trajectory.steps[index].agent, action, (action.tool, canonical(action.arguments, volatile)))
        for index, action in trajectory.actions
    ]
    counts = Counter(call.request for call in calls)
    turns: list[list[ToolCall]] = []
    for call in calls:
        if call.action.tool.lower() in SCRATCHPADS and counts[call.request] == 1:
            continue
        last = turns[-1][-1] if turns else None
        if last and last.agent == call.agent and (last.step == call.step or last.result_step > call.step):
            turns[-1].append(call)
        else:
            turns.append([call])
    return turns


def canonical(value: object, volatile: Collection[str]) -> str:
    """Return a text that is equal for JSON that differs only in spacing, the order of keys or volatile fields."""
    if isinstance(value, str):
        value = parsed(value)
        if not isinstance(value, Mapping | list):
            return str(value).strip()
    ignored = set(map(_field_key, [volatile] if isinstance(volatile, str) else volatile))
    return json.dumps(_without_volatile({} if value is None else value, ignored), sort_keys=True, default=str)


def _without_volatile(value: object, volatile: Collection[str]) -> object:
    """Return JSON without its volatile fields, and with whole floats as integers."""
    if isinstance(value, Mapping):
        kept = [
            key for key in value if _field_key(key) not in volatile
        ] or value  # a clock returns nothing but the time
        return {str(key): _without_volatile(value[key], volatile) for key in kept}
    if isinstance(value, list | tuple):
        return [_without_volatile(item, volatile) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _field_key(key: object) -> str:
    return str(key).lower().replace("_", "").replace("-", "")
