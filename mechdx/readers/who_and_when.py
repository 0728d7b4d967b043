"""The logs of Who&When (Zhang et al. 2025): teams of agents, whose tool use is written into their messages."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from mechdx.core.trajectory import Action, Step, Trajectory
from mechdx.readers.transcripts import first, plain, text_of

_SPEAKER = re.compile(r"(.*?)(?: ?\((?:-> *(.+)|.*)\))?", re.S)
_CODE = re.compile(r"```[ \t]*(\w*)[ \t]*\r?\n(.*?)\r?\n[ \t]*```", re.S)
_RUNNABLE = ("python", "py", "sh", "bash", "shell")
_FINAL = re.compile(r"^FINAL ANSWER: *(.*?)(?=^SCENARIO\.PY COMPLETE|\Z)", re.M | re.S)


def is_log(record: Any) -> bool:
    marks = {"mistake_agent", "mistake_step", "question_ID"}
    return isinstance(record, Mapping) and "history" in record and bool(marks & record.keys())


def team_trajectory(record: Mapping[str, Any]) -> Trajectory:
    """Code that was executed is an action, and so is an orchestrator's instruction to an agent."""
    steps: list[Step] = []
    for message in plain(record["history"]):
        content = text_of(message.get("content"))
        named = _SPEAKER.fullmatch(str(message.get("name") or message.get("role") or ""))
        agent, addressed = named.groups() if named else ("", None)
        terminal = agent.lower().replace("_", "") == "computerterminal"
        role = "user" if agent in ("human", "user") else "tool" if terminal else "assistant"
        if not _answer_instruction(steps, agent, content) and terminal and content.startswith("exitcode"):
            _answer_code(steps, content)
        actions = (Action(tool=addressed.strip(), arguments={"instruction": content}),) if addressed else ()
        steps.append(Step(role=role, agent=None if role == "user" else agent, content=content, actions=actions))
    return Trajectory(steps=tuple(steps), goal=first(record, "question"), final_answer=_final_answer(steps))


def _answer_instruction(steps: list[Step], agent: str, content: str) -> bool:
    for at in reversed(range(len(steps))):
        if steps[at].actions:
            (asked,) = steps[at].actions
            if waits := asked.tool == agent and asked.observation is None:
                steps[at] = replace(steps[at], actions=(replace(asked, observation=content, answered_at=len(steps)),))
            return waits
    return False


def _answer_code(steps: list[Step], content: str) -> None:
    for at in reversed(range(len(steps))):
        if steps[at].role == "tool":
            return
        if blocks := _CODE.findall(steps[at].content):
            code = {"code": "\n".join(code for _, code in blocks)}
            ran = Action(tool="execute_code", arguments=code, observation=content, answered_at=len(steps))
            steps[at] = replace(steps[at], actions=(ran,))
            return


def _final_answer(steps: list[Step]) -> str | None:
    if steps and (stated := _FINAL.findall(steps[-1].content)):
        return str(stated[-1]).strip()
    if any(action.answered_at == len(steps) - 1 for step in steps for action in step.actions):
        return None
    for step in reversed(steps[1:]):
        if step.actions or any(language in _RUNNABLE for language, _ in _CODE.findall(step.content)):
            return None  # the run was stopped in mid-work
        if step.role == "assistant" and (said := step.content.replace("TERMINATE", "").strip()):
            return said
    return None
