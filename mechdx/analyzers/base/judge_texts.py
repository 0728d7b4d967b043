"""The texts of a case that a judge is shown, with nothing that tells how the case was graded."""

from __future__ import annotations

from itertools import takewhile
from typing import Literal

from mechdx.agents.rendering import clipped, step_texts, trajectory_of
from mechdx.core.case import Case, last_turn
from mechdx.core.trajectory import Trajectory
from mechdx.core.validation import check_option
from mechdx.grading.gold_answers import read_options
from mechdx.grading.graded_reply import reply_after_forced_start
from mechdx.readers.trajectories import read_trajectory

Reads = Literal["all", "prompt"]
"""What a judge reads of a case: all of it, or only what the model was given."""

MAX_CHARS = 20_000
"""The default bound on each text."""
_MIN_STEP_CHARS = 200
"""A step's texts are not shortened below this to make a log fit."""


def shown_to_judge(case: Case, *, reads: Reads = "all", most: int | None = MAX_CHARS) -> dict[str, str]:
    """Return the texts of a case that a judge may read, by title and in order.

    They never hold the label, the gold answer, the foil, metadata, or a trajectory's outcome and annotations.

    Args:
        case: A prompt with or without its stored reply, or a case with a trajectory.
        reads: "prompt" leaves out the reply, or an agent's log and final answer.
        most: The characters that are kept of each text, from its two ends. None keeps everything.
    """
    check_option("reads", reads, Reads)
    texts = _reply_texts(case, reads, most) if case.trajectory is None else _run_texts(case, reads, most)
    return {title: clipped(text.strip(), most) for title, text in texts.items()}


def _reply_texts(case: Case, reads: Reads, most: int | None) -> dict[str, str]:
    """Return a case's messages, question, options and reply. An empty reply is kept, since it is a reply."""
    texts = {"Prompt": case.asked}
    if not isinstance(case.text_prompt, str) and len(case.text_prompt) > 1:
        turn = last_turn(case.text_prompt)
        earlier, later = (
            _log(read_trajectory(list(messages)), most) if messages else ""
            for messages in (case.text_prompt[:turn], case.text_prompt[turn + 1 :])
        )
        texts = {"Earlier messages": earlier, **texts, "Later messages": later}
    options = read_options(case.options) or {}
    texts["Options"] = "\n".join(f"{label}. {option}" for label, option in options.items())
    texts = {title: text for title, text in texts.items() if text.strip()}
    if reads == "all" and case.observed is not None:
        texts["Reply"] = (case.response or "") + reply_after_forced_start(case)
    return texts


def _run_texts(case: Case, reads: Reads, most: int | None) -> dict[str, str]:
    """Return an agent's task, instructions, log and final answer."""
    trajectory = trajectory_of(case)
    system = [step.content for step in takewhile(lambda step: step.role == "system", trajectory.steps)]
    instructions = dict.fromkeys([str(trajectory.meta.get("system") or ""), *system])
    texts = {"The agent's instructions": "\n".join(instructions), "Task": trajectory.goal or case.asked}
    if reads == "all":
        texts["Log"] = _log(trajectory, most, start=len(system))
        texts["Final answer"] = str(trajectory.final_answer or case.observed or "")
    return {title: text for title, text in texts.items() if text.strip()}


def _log(trajectory: Trajectory, most: int | None, start: int = 0) -> str:
    """Return the steps from `start` on. To fit in `most` characters, the longest texts are shortened first."""
    limit = most
    while True:
        log = "\n".join(step_texts(trajectory, limit)[0][start:])
        if most is None or limit is None or len(log) <= most or limit <= _MIN_STEP_CHARS:
            return log
        limit = max(limit * 3 // 4, _MIN_STEP_CHARS)
