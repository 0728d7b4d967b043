"""A small agent: a model that calls Python functions until it answers. It is a runner for the re-running analyzers."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from mechdx.agents.tools import Tool, as_text
from mechdx.core.case import Case, texts_of
from mechdx.core.errors import CaseError, MechdxError, suggest
from mechdx.core.journal import Journal
from mechdx.core.trajectory import Action, Step, Trajectory
from mechdx.core.validation import Count, NonNegative, check_option
from mechdx.models.base import Capability
from mechdx.models.loading import load
from mechdx.models.protocol import Call
from mechdx.models.resuming import resumable
from mechdx.models.scheduler import get_replies
from mechdx.prompts.messages import posed
from mechdx.readers.trajectories import read_trajectory

_NO_RESET = "The agent has no `reset`, so its tools are taken to keep no state from one run to the next."
_DIVERGED = "A replayed tool call returned something other than the log holds, so the state may not be the logged one."


@dataclass
class _Conversation:
    """One run so far: the `messages` that the model is sent, and the `steps` that are recorded."""

    case: Case
    tools: Mapping[str, Tool]
    messages: list[Mapping[str, Any]] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    journal: Journal = field(default_factory=Journal)

    def add_message(self, message: Mapping[str, Any]) -> None:
        self.messages.append(message)
        self.steps.append(Step(role=message["role"], content=" ".join(texts_of(message))))

    def execute(self, action: Action) -> Action:
        """Call an action's tool, and return the action with its observation."""
        if action.tool not in self.tools:
            text = f"Error: there is no tool {action.tool!r}. The tools: {', '.join(self.tools)}."
            return replace(action, observation=text, error=True)
        text, error = self.tools[action.tool]({} if action.arguments is None else action.arguments)
        return replace(action, observation=text, error=error)

    def add_tool_turn(self, content: str, actions: Sequence[Action]) -> None:
        """Add a turn of calls that have been made, and a message with each one's result."""
        actions = [
            replace(action, id=action.id or f"call{index:05}", answered_at=index)
            for index, action in enumerate(actions, len(self.steps) + 1)
        ]
        calls = [{"id": action.id, "type": "function", "function": _as_sent(action)} for action in actions]
        self.messages.append({"role": "assistant", "content": content or None, "tool_calls": calls})
        self.steps.append(Step(role="assistant", content=content, actions=tuple(actions)))
        for action in actions:
            self.add_message({"role": "tool", "tool_call_id": action.id, "content": action.observation})


class Agent:
    """A model that calls tools until it answers.

    Args:
        model: Anything that `mechdx.load` takes and that has TOOL_CALLS.
        tools: Functions, or a dict of them by name. Their type hints and docstrings are shown to the model.
        system: A system prompt, for cases that have none.
        reset: `reset()` or `reset(case)` puts the environment in its first state before every run.
        success: `success(case, trajectory)` grades a run where the answer alone does not show it.
        max_turns: The most replies in one run.
        temperature: The sampling temperature.
        max_new_tokens: The longest reply.
    """

    def __init__(
        self,
        model: Any,
        tools: Sequence[Callable[..., Any]] | Mapping[str, Callable[..., Any]],
        *,
        system: str | None = None,
        reset: Callable[..., Any] | None = None,
        success: Callable[[Case, Trajectory], Any] | None = None,
        max_turns: int = 10,
        temperature: float = 0.7,
        max_new_tokens: int | None = None,
    ) -> None:
        check_option("tools", tools, Sequence[Any] | Mapping)
        check_option("system", system, str | None)
        check_option("reset", reset, Callable[..., Any] | None)
        check_option("success", success, Callable[..., Any] | None)
        check_option("max_turns", max_turns, Count)
        check_option("temperature", temperature, NonNegative)
        check_option("max_new_tokens", max_new_tokens, Count | None)
        wrapped = [Tool(tools[name], name) for name in tools] if isinstance(tools, Mapping) else list(map(Tool, tools))
        self.tools = {tool.name: tool for tool in wrapped}
        if len(self.tools) < len(wrapped):
            raise MechdxError("Two tools have the same name. Give `tools` as a dict from names to functions.")
        self.model = load(model)
        if reason := self.model.lacks(Capability.TOOL_CALLS, prove=False):
            raise MechdxError(f"An agent needs tool_calls, which {self.model.name} lacks: {reason}.")
        self.system, self.reset, self.success = system, reset, success
        self.max_turns, self.temperature, self.max_new_tokens = max_turns, temperature, max_new_tokens

    def __repr__(self) -> str:
        settings = f"max_turns={self.max_turns}, temperature={self.temperature}"
        return f"Agent({self.model.name!r}, tools={list(self.tools)}, {settings})"

    def run(self, case: Case | str, seed: int = 0) -> Trajectory:
        """Run a case with all the tools, and return what happened.

        Args:
            case: A case, or its prompt.
            seed: Fixes the run's samples.
        """
        return self.run_with_tools(case, self.tools, seed)

    def run_with_tools(self, case: Case | str, subset: Collection[str], seed: int = 0) -> Trajectory:
        """Run a case with only some of the tools, and return what happened.

        Args:
            case: A case, or its prompt.
            subset: The tools' names. The model is not told of the others, and cannot call them.
            seed: Fixes the run's samples.
        """
        case = case if isinstance(case, Case) else Case(case)
        prompt = posed(case).text_prompt
        opening = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        conversation = self._begin(case, subset, has_system=any(message["role"] == "system" for message in opening))
        for message in opening:
            conversation.add_message(message)
        return self._continue(conversation, seed)

    def rerun(
        self, trajectory: Any, step: int, intervention: Any = None, seed: int = 0, *, case: Case | None = None
    ) -> Trajectory:
        """Fork a logged run at a step, go on from there, and return the new run.

        With a `reset`, the state is restored by making the earlier calls again.

        Args:
            trajectory: The logged run, in any form that a case's `trajectory` takes.
            step: The index of a step that calls a tool.
            intervention: None, which keeps the step; "resample"; {"action": {"tool": ..., "arguments": {...}}}; or
                {"observation": ...}. For parallel calls, either of the last two can hold a list.
            seed: Fixes the run's samples.
            case: The run's case, for its media and for `reset` and `success`.
        """
        log = read_trajectory(trajectory)
        kind, given = _parse_intervention(intervention)
        offered = [tool["name"] for tool in log.tools] or self.tools
        self._check_can_fork(log, step, offered)
        conversation = self._replay_until(log, step, case or Case(log.goal or ""), offered)

        forked = log.steps[step]
        if kind == "action":
            replacements = given if isinstance(given, list) else [given]
            conversation.add_tool_turn(
                "", [conversation.execute(_parse_action(replacement)) for replacement in replacements]
            )
        elif kind != "resample":
            actions = [self._replay(conversation, action) for action in forked.actions]
            if kind == "observation":
                is_one_for_each = isinstance(given, list) and len(given) == len(actions) > 1
                observations = given if is_one_for_each else [given] * len(actions)
                actions = [
                    replace(action, observation=as_text(observation), error=None)
                    for action, observation in zip(actions, observations, strict=True)
                ]
            conversation.add_tool_turn(forked.content, actions)
        return self._continue(conversation, seed)

    def _check_can_fork(self, log: Trajectory, step: int, offered: Collection[str]) -> None:
        if not 0 <= step < len(log.steps) or not log.steps[step].actions:
            raise CaseError(f"Step {step} of the trajectory makes no tool call, so the agent cannot fork there.")
        if any(later.role == "user" and later.content for later in log.steps[step:]):
            raise CaseError("The user speaks again after the fork, and the agent cannot play the user.")
        for name in [*offered, *(action.tool for _, action in log.actions if not action.error)]:
            if name not in self.tools:
                raise CaseError(f"The trajectory has the tool {name!r}, which the agent has not.")
        turns = sum(bool(logged.actions) for logged in log.steps)
        if turns > self.max_turns:
            raise CaseError(f"The trajectory has {turns} turns of calls, more than the agent's `max_turns`. Raise it.")

    def _replay_until(self, log: Trajectory, step: int, case: Case, offered: Collection[str]) -> _Conversation:
        """Return the conversation as it was just before a step of the log."""
        roles = {earlier.role for earlier in log.steps[:step]}
        logged_system = log.meta.get("system")
        conversation = self._begin(case, offered, has_system="system" in roles or bool(logged_system))
        if logged_system and "system" not in roles:
            conversation.add_message({"role": "system", "content": logged_system})
        if "user" not in roles:
            conversation.add_message({"role": "user", "content": log.goal or case.asked})
        for earlier in log.steps[:step]:
            if earlier.actions:
                conversation.add_tool_turn(
                    earlier.content, [self._replay(conversation, action) for action in earlier.actions]
                )
            elif earlier.role != "tool":
                conversation.add_message({"role": earlier.role, "content": earlier.content})
        return conversation

    def _begin(self, case: Case, subset: Collection[str], has_system: bool) -> _Conversation:
        """Reset the environment, and return a conversation that holds at most the system prompt."""
        for name in subset:
            if name not in self.tools:
                raise MechdxError(f"The agent has no tool {name!r}.{suggest(name, self.tools)}")
        conversation = _Conversation(case, {name: tool for name, tool in self.tools.items() if name in subset})
        if self.reset is None:
            conversation.journal.caveat(_NO_RESET)
        elif _takes_case(self.reset):
            self.reset(case)
        else:
            self.reset()
        if self.system and not has_system:
            conversation.add_message({"role": "system", "content": self.system})
        return conversation

    def _replay(self, conversation: _Conversation, action: Action) -> Action:
        """Return a logged action as the log holds it. With a `reset`, its call is made again to restore the state."""
        if action.observation is None:
            return conversation.execute(action)
        if self.reset is not None and conversation.execute(action).observation != action.observation:
            conversation.journal.caveat(_DIVERGED)
        return action

    def _continue(self, conversation: _Conversation, seed: int) -> Trajectory:
        """Let the model go on until it answers or reaches a limit, and return the graded run."""
        case = conversation.case
        schemas = [tool.schema for tool in conversation.tools.values()]
        answer = None
        ended = "max_turns"
        with resumable(f"agent {seed}", [case]), self.model.in_use():
            for turn in range(sum(bool(step.actions) for step in conversation.steps), self.max_turns):
                call = Call(
                    Case(list(conversation.messages), id=case.id, image=case.image, audio=case.audio, video=case.video),
                    temperature=self.temperature,
                    max_new_tokens=self.max_new_tokens,
                    draw=seed,  # each run has its own place in the cache, even at temperature 0
                    seed=Case("").seed(seed, turn),
                    tools=schemas,
                )
                (reply,) = get_replies(self.model, [call], conversation.journal)
                if reply.outcome != "complete" or not reply.tool_calls:
                    conversation.add_message({"role": "assistant", "content": reply.text})
                    ended = reply.outcome
                    if reply.outcome == "complete":
                        ended = "answer"
                        answer = reply.text
                    break
                actions = (
                    Action(tool=tool_call.name, arguments=tool_call.arguments, id=tool_call.id)
                    for tool_call in reply.tool_calls
                )
                conversation.add_tool_turn(reply.text, [conversation.execute(action) for action in actions])
        if ended in ("max_turns", "truncated"):
            limit = "max_turns" if ended == "max_turns" else "max_new_tokens"
            conversation.journal.caveat(f"A run was cut off before its answer. Raise the agent's `{limit}`.")
        meta = {
            "ended": ended,
            "seed": seed,
            "calls": conversation.journal.calls,
            "caveats": conversation.journal.caveats,
        }
        trajectory = Trajectory(
            steps=tuple(conversation.steps), goal=case.asked, final_answer=answer, tools=schemas, meta=meta
        )
        verdict = self.success(case, trajectory) if self.success else None
        if verdict not in (None, True, False):
            raise MechdxError(f"`success` returns True, False or None; got {verdict!r:.80}.")
        return trajectory if verdict is None else replace(trajectory, success=bool(verdict))


def _takes_case(reset: Callable[..., Any]) -> bool:
    """Return whether a `reset` has a parameter named `case`, or needs a positional argument."""
    for parameter in inspect.signature(reset).parameters.values():
        positional = parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
        if parameter.name == "case" or (positional and parameter.default is parameter.empty):
            return True
    return False


def _as_sent(action: Action) -> dict[str, Any]:
    """Return a call as it goes in the history. Services refuse one with no name, or whose arguments are no object."""
    given = {} if action.arguments is None else action.arguments
    return {
        "name": action.tool or "unknown",
        "arguments": given if isinstance(given, Mapping) else {"malformed": given},
    }


def _parse_intervention(given: Any) -> tuple[str | None, Any]:
    """Return an intervention's kind, and the action or observation that it holds."""
    if given is None or given == "resample":
        return given, None
    if isinstance(given, Mapping) and given.keys() in ({"action"}, {"observation"}):
        ((kind, value),) = given.items()
        return kind, value
    raise MechdxError(
        'The agent takes the interventions "resample", {"action": {"tool": ..., "arguments": {...}}} and '
        f'{{"observation": ...}}; got {given!r:.80}.'
    )


def _parse_action(given: Any) -> Action:
    fields = given if isinstance(given, Mapping) else getattr(given, "__dict__", {})
    if not isinstance(name := fields.get("tool", fields.get("name")), str):
        raise MechdxError(f'An action is written as {{"tool": ..., "arguments": {{...}}}}; got {given!r:.80}.')
    return Action(tool=name, arguments=fields.get("arguments", {}))
