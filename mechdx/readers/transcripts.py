"""Reads a list of messages, in any provider's dialect, as a trajectory."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from mechdx.core.errors import CaseError
from mechdx.core.json_text import parsed as parsed
from mechdx.core.thoughts import after_thoughts, as_thought
from mechdx.core.trajectory import ANSWERING, Action, Step, Trajectory
from mechdx.readers.values import JsonObject, JsonValue

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "ai", "model", "agent", "gpt", "bot", "reasoning"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "environment", "env", "ipython", "tool_response"), "tool"),
}
_CUT_OFF = ("length", "max_tokens", "max_output_tokens", "model_length", "model_context_window_exceeded")
_CONTENT = ("content", "parts", "text", "value", "thought", "message", "summary", "refusal")
_CALLS = ("tool_calls", "tool_call", "function_call", "actions")
_TOOL = ("tool", "tool_name", "tool.name")
_ARGUMENTS = ("arguments", "args", "input", "tool_input", "tool_args", "tool.args", "action_input", "parameters")
_RESULT = ("observation", "result", "output", "tool_output", "tool_result", "tool_response")
_RESULT_ID = ("tool_call_id", "tool_use_id", "call_id", "toolUseId")
_WRAPPED = {
    **dict.fromkeys(("functionCall", "function_call", "toolUse"), "tool_call"),
    **dict.fromkeys(("functionResponse", "function_response", "toolResult"), "tool_result"),
}


@dataclass
class ToolResult:
    """A tool's result, before it is paired with its call."""

    text: str | None
    id: str | None = None
    tool: str | None = None
    error: bool | None = None
    arguments: JsonValue = None
    """Of its call, where the log repeats them."""


@dataclass
class Message:
    """One message of a log, in the same form whichever provider wrote it."""

    role: str
    agent: str | None = None
    content: str = ""
    calls: list[Action] = field(default_factory=list)
    results: list[ToolResult] = field(default_factory=list)
    finish_reason: str | None = None


class Transcript:
    """Steps as they are added. A result goes to the latest turn that waits for it, since ids recur in real runs."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._waiting: list[tuple[int, int, Action]] = []
        self._unpaired = 0
        self._finish_reason: str | None = None
        self._filled: set[int | None] = set()
        """Steps whose results came with their calls, as in a `Trajectory` that was written out."""

    def add(self, message: Message) -> None:
        """Add a message as a step, and pair its results with the calls that wait for them."""
        step_index = len(self.steps)
        if message.role == "assistant":
            self._finish_reason = message.finish_reason
        if message.role == "tool" and message.calls:
            message = self._from_tool(message)
        elif message.role == "assistant" and not message.calls and message.results:
            message = self._from_words(message)
        calls = [call if call.observation is None else _answered_in(call, step_index) for call in message.calls]
        self.steps.append(Step(role=message.role, agent=message.agent, content=message.content, actions=tuple(calls)))
        self._waiting += [(step_index, place, call) for place, call in enumerate(calls) if call.observation is None]
        self._filled |= {call.answered_at for call in calls if call.answered_at != step_index}
        if step_index in self._filled:
            return
        for result in message.results:
            if (waiting_index := self._awaiting(result)) is None:
                self._unpaired += 1
                continue
            at, place, call = self._waiting.pop(waiting_index)
            actions = list(self.steps[at].actions)
            actions[place] = replace(call, observation=result.text, error=result.error, answered_at=step_index)
            self.steps[at] = replace(self.steps[at], actions=tuple(actions))

    def _from_tool(self, message: Message) -> Message:
        """Read a tool's step that names its call: as the result of one that waits, or as a call with its result."""
        call = message.calls[0]
        result = ToolResult(call.observation, call.id, call.tool, call.error, call.arguments)
        if (waiting := self.call_of(result)) and waiting.tool == call.tool:
            return Message("tool", message.agent, call.observation or "", results=[result])
        return replace(message, role="assistant")

    def _from_words(self, message: Message) -> Message:
        """Read a step with an observation and no call to own it. Its text is the action, as in ReAct."""
        if self.call_of(result := message.results[0]):
            return message
        action = Action(tool="act", arguments=message.content, observation=result.text, error=result.error)
        return replace(message, calls=[action], results=[])

    def call_of(self, result: ToolResult) -> Action | None:
        """Return the waiting call that a result would go to."""
        return None if (index := self._awaiting(result)) is None else self._waiting[index][2]

    def _awaiting(self, result: ToolResult) -> int | None:
        """Return the index in `_waiting` of a result's call: the earliest that fits, in the latest run of calls."""
        calls = {index: call for index, (_, _, call) in enumerate(self._waiting)}
        fitting = [index for index, call in calls.items() if result.id and call.id == result.id]
        fitting = fitting or [index for index, call in calls.items() if not (result.id and call.id)]
        named = [index for index in fitting if calls[index].tool == result.tool]
        same = [index for index in named if result.arguments and calls[index].arguments == result.arguments]
        if not (fitting := same or named or fitting):
            return None
        earliest = len(fitting) - 1
        while earliest and self._together(self._waiting[fitting[earliest - 1]][0], self._waiting[fitting[earliest]][0]):
            earliest -= 1
        return fitting[earliest]

    def _together(self, earlier: int, later: int) -> bool:
        """Return whether every step from `earlier` up to `later` made a call."""
        return all(step.actions for step in self.steps[earlier:later])

    def trajectory(self) -> Trajectory:
        goal = next((step.content for step in self.steps if step.role == "user" and step.content.strip()), None)
        meta: dict[str, JsonValue] = {"unpaired_results": self._unpaired} if self._unpaired else {}
        if self._finish_reason:
            meta["finish_reason"] = finish_reason(self._finish_reason)
        return Trajectory(steps=tuple(self.steps), goal=goal, final_answer=_final_answer(self.steps), meta=meta)


def from_messages(messages: Sequence[JsonValue]) -> Trajectory:
    """Return the trajectory of a list of messages or steps."""
    transcript = Transcript()
    for index, logged in enumerate(messages):
        if (message := message_of(logged)) is None:
            raise CaseError(
                f"Step {index} of the trajectory is no message: it needs a `role`, `content` or `tool`; "
                f"got {logged!r:.80}."
            )
        transcript.add(message)
    return transcript.trajectory()


def message_of(logged: JsonValue) -> Message | None:
    """Read one message, item or plain step. Return None if it is nothing of the kind."""
    logged = plain(logged)
    if isinstance(logged, Step):
        return Message(logged.role, logged.agent, logged.content, list(logged.actions))
    if not isinstance(logged, Mapping):
        return None
    if isinstance(inner := first_value(logged, "message", "data"), Mapping) and {"role", "content"} & inner.keys():
        logged = {**logged, "message": None, **inner}
    kind = str(logged.get("type") or "")
    speaker = first_value(logged, "role", "from", "speaker")
    agent = _name(first_value(logged, "agent", "agent_name"))
    if _is_result(kind):
        result = _result(logged)
        return Message("tool", agent, result.text or "", results=[result])
    if _is_call(kind) and first_value(logged, *_CALLS) is None:
        return Message("assistant", agent, calls=[read_call(logged)])
    if speaker is None and kind not in ROLES and not logged.keys() & {*_CONTENT, *_CALLS, *_TOOL, "action", *_RESULT}:
        return None

    role = ROLES.get(str(speaker or kind).lower())
    calls = _calls(logged)
    outcome = first_value(logged, *_RESULT)
    bare = role is None and speaker is None and outcome is not None and not first_value(logged, *_CONTENT)
    if not calls and (role == "tool" or bare):
        parts = _read_parts(logged, Message("tool"))
        results = parts.results or [_result(logged)]
        return Message("tool", agent, "\n".join(result.text or "" for result in results), results=results)

    agent = agent or _name(logged.get("name")) or (None if role else _name(speaker))
    message = _read_parts(logged, Message(role or "assistant", agent, calls=calls))
    message.finish_reason = _name(first_value(logged, "finish_reason", "stop_reason"))
    if len(message.calls) == 1 and message.calls[0].observation is None:
        if outcome is not None or role == "tool" or logged.get("error"):
            result = _result(logged if role == "tool" else {**logged, "content": None})
            message.calls = [replace(message.calls[0], observation=result.text, error=result.error)]
    elif not message.calls and outcome is not None:
        if message.content or "observation" in logged:
            message.results.append(_result(logged))
        else:
            message.content = text_of(outcome)
    if role == "tool" and outcome is None:
        message.content = ""
    if message.results and not message.content.strip() and not message.calls:
        message.role = "tool"
        message.content = "\n".join(result.text or "" for result in message.results)
    return message


def finish_reason(value: JsonValue) -> str:
    """Return a reason as it was logged, except that every service's word for a cut-off reply becomes "length"."""
    return "length" if str(value).strip().lower() in _CUT_OFF else str(value)


def first_value(record: JsonObject, *names: str) -> JsonValue:
    """Return the value of the first of these keys that has one."""
    return next((record[name] for name in names if record.get(name) is not None), None)


def plain(logged: JsonValue) -> JsonValue:
    """Return an SDK's object as a dict, and an array as a list."""
    if hasattr(logged, "model_dump"):
        return logged.model_dump()
    return logged.tolist() if hasattr(logged, "tolist") else logged


def text_of(value: JsonValue) -> str:
    """Return text as it is, content parts joined, and any other data as JSON."""
    value = plain(value)
    if isinstance(value, list | tuple) and value and all(_is_part(part) for part in value):
        return "\n".join(filter(None, map(_part_text, value)))
    return "" if value is None else _json(value)


def _json(value: JsonValue) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _is_part(part: JsonValue) -> bool:
    if not isinstance(part, Mapping):
        return False
    return part.keys() == {"text"} or str(part.get("type")).endswith(("text", "image", "image_url"))


def _part_text(part: JsonObject) -> str:
    text = first_value(part, "text", "thinking", "reasoning", "refusal", "content")
    if part.get("type") == "redacted_thinking" or part.get("redacted"):
        return ""
    if not isinstance(text, str):
        return f"[{part.get('type') or next(iter(part), 'empty')}]"
    return as_thought(text) if part.get("type") in ("thinking", "reasoning", "summary_text") else text


def _read_parts(logged: JsonObject, message: Message) -> Message:
    """Fill a message's text, calls and results from the logged content."""
    content = plain(first_value(logged, *_CONTENT))
    texts = []
    if not isinstance(content, list | tuple):
        message.content = text_of(content)
        return message
    for part in map(plain, content):
        if not isinstance(part, Mapping):
            texts.append(text_of(part))
            continue
        if key := next((key for key in _WRAPPED if isinstance(part.get(key), Mapping)), None):
            part = {**part[key], "type": _WRAPPED[key]}
        if _is_result(kind := str(part.get("type"))):
            message.results.append(_result(part))
        elif _is_call(kind):
            message.calls.append(read_call(part))
        else:
            texts.append(_part_text(part))
    message.content = "\n".join(filter(None, texts))
    return message


def _is_call(kind: str) -> bool:
    return kind.endswith(("_call", "-call", "tool_use"))


def _is_result(kind: str) -> bool:
    return kind.endswith(("_call_output", "tool_result", "tool-result", "tool_call_response"))


def _calls(logged: JsonObject) -> list[Action]:
    """Return the tool calls of a logged message."""
    listed = parsed(plain(next((logged[name] for name in _CALLS if _filled(logged.get(name))), None)))
    if listed is None and isinstance(logged.get("action") or logged.get("tool"), Mapping):
        listed = logged.get("action") or logged.get("tool")
    if isinstance(listed, Mapping | list | tuple):
        calls = [listed] if isinstance(listed, Mapping) else listed
        return [read_call(call) for call in [*calls, *(logged.get("invalid_tool_calls") or ())]]
    tool = listed or first_value(logged, *_TOOL, "action")
    arguments = first_value(logged, *_ARGUMENTS)
    if not tool and "arguments" in logged:
        tool = logged.get("name")
    if not tool:
        return []
    if arguments is None and "action" in logged and len(words := str(tool).split(None, 1)) == 2:
        tool, arguments = words
    return [Action(tool=str(tool), arguments=parsed(arguments), id=_name(first_value(logged, *_RESULT_ID)))]


def _filled(value: JsonValue) -> bool:
    return bool(plain(value))


def read_call(logged: JsonValue) -> Action:
    """Return one logged tool call, with its result if that is logged beside it."""
    logged = plain(logged)
    if isinstance(logged, Action):
        return logged
    if not isinstance(logged, Mapping):
        return Action(tool=str(logged))
    inner = first_value(logged, "function", "custom")
    call = {**logged, **inner} if isinstance(inner, Mapping) else {"name": inner, **logged}
    name = first_value(call, "name", *_TOOL, "toolName") or str(call.get("type") or "").removesuffix("_call")
    if not name:
        raise CaseError(f"A tool call of the trajectory has no `name`; got {dict(logged)!r:.80}.")
    key = _name(first_value(call, *_RESULT_ID, "toolCallId", "id"))
    action = Action(tool=str(name), arguments=parsed(first_value(call, *_ARGUMENTS, "kwargs", "action")), id=key)
    if first_value(call, *_RESULT) is None and not call.get("error"):
        return action
    result = _result(call)
    at = call.get("answered_at")
    return replace(action, observation=result.text, error=result.error, answered_at=at if isinstance(at, int) else None)


def _result(logged: JsonObject) -> ToolResult:
    """Return a tool's logged result. An error's message goes ahead of its text."""
    text = text_of(first_value(logged, *_RESULT, "content", "response", "value", "text"))
    flag = first_value(logged, "is_error", "isError", "error")
    if isinstance(flag, str) and flag.strip().lower() in ("true", "false", "", "none", "null"):
        flag = flag.strip().lower() == "true"
    if flag and isinstance(flag, str | Mapping):
        reason = flag if isinstance(flag, str) else ": ".join(str(flag[k]) for k in ("type", "message") if flag.get(k))
        text = text if reason in text else "\n".join(filter(None, (reason, text)))
    error = None if flag is None else bool(flag)
    if logged.get("status") in ("error", "failed"):
        error = True
    key = first_value(logged, *_RESULT_ID, "toolCallId")
    if key is None and _is_result(str(logged.get("type"))):
        key = logged.get("id")
    return ToolResult(text, _name(key), _name(first_value(logged, "name", "function", *_TOOL)), error)


def _name(value: JsonValue) -> str | None:
    return str(value) if isinstance(value, str | int) and value != "" else None


def _answered_in(action: Action, step: int) -> Action:
    return action if action.answered_at is not None else replace(action, answered_at=step)


def _final_answer(steps: Sequence[Step]) -> str | None:
    """Return the agent's last words, unless it went on to call a tool other than one that hands in answers."""
    for step in reversed(steps):
        if step.actions:
            last = step.actions[-1]
            if last.tool.lower() not in ANSWERING or not last.arguments:
                return None
            lone = isinstance(last.arguments, Mapping) and len(last.arguments) == 1
            return text_of(next(iter(last.arguments.values())) if lone else last.arguments)
        if step.role == "assistant" and (answer := after_thoughts(step.content).strip()):
            return answer
    return None
