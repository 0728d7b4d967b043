"""A case's texts as the tables of a report and of a comparison hold them. Nothing is cut."""

from __future__ import annotations

from contextlib import suppress
from os import PathLike
from pathlib import Path

from mechdx.agents.rendering import step_texts, trajectory_of
from mechdx.core.case import MEDIA, Case, last_turn, texts_of
from mechdx.core.errors import CaseError
from mechdx.media.items import items_of
from mechdx.prompts.messages import posed


def cell_text(value: object) -> str:
    """Return a reply or an answer as text. Several answers stand between bars."""
    if value is None:
        return ""
    return " | ".join(value) if isinstance(value, list) else str(value)


def prompt_of(case: Case) -> str:
    """Return the question as the model was given it. It begins with `case.asked`."""
    try:
        return posed(case).asked
    except CaseError:
        return case.asked


def earlier_messages(case: Case) -> str:
    """Return the messages that precede a chat's question, each after its role. A run has them among its steps."""
    messages = case.text_prompt
    if isinstance(messages, str) or case.trajectory is not None:
        return ""
    return "\n".join(f"{turn['role']}: {' '.join(texts_of(turn))}" for turn in messages[: last_turn(messages)])


def media_names(case: Case) -> str:
    """Return the names of a case's media files, and the kind of each item that is no file."""
    names = []
    for medium in MEDIA:
        with suppress(CaseError):
            items = items_of(medium, getattr(case, medium))
            names += [Path(item).name if isinstance(item, str | PathLike) else f"({medium})" for item in items]
    return ", ".join(names)


def steps_of(case: Case) -> list[str]:
    """Return each step of an agent's run as text; nothing for a case that is no run."""
    with suppress(CaseError):
        return [] if case.trajectory is None else step_texts(trajectory_of(case), None)[0]
    return []


def reply_of(case: Case) -> str:
    """Return the reply; or a run's steps, and then its final answer if they do not show it."""
    reply = case.observed or ""
    if not (steps := steps_of(case)):
        return reply
    indented = "\n    ".join(reply.strip().splitlines())
    return "\n".join(steps if any(indented in step for step in steps) else [*steps, f"Final answer: {indented}"])
