"""A case's `trajectory`, in any form that a user may give it, and the cases of an agent's log."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import PurePath

from mechdx.core.case import Case, Label
from mechdx.core.errors import CaseError, MechdxError
from mechdx.core.trajectory import Step, Trajectory
from mechdx.readers.opentelemetry import trajectories_by_trace
from mechdx.readers.transcripts import first_value, from_messages, message_of, parsed, plain, text_of
from mechdx.readers.values import JsonObject, JsonValue
from mechdx.readers.who_and_when import is_log, team_trajectory

_STEPS = ("messages", "steps", "traj", "trajectory", "history", "conversation", "conversations", "contents", "items")
_GOAL = ("goal", "task", "question", "instruction", "problem_statement")
_ANSWER = ("final_answer", "final_output")
_OUTCOME = ("success", "outcome", "label", "is_correct", "is_corrected", "correct", "passed", "resolved", "reward")
_EXPECTED = ("expected", "ground_truth", "groundtruth", "gold", "target")
_KEYS_OF_A_CASE = {"prompt", "question", "trajectory", "observed", "answer", *_EXPECTED}
_SUCCESS_WORDS = ("pass", "passed", "success", "succeeded", "successful", "correct", "true", "yes", "resolved")
_FAILURE_WORDS = ("fail", "failed", "failure", "incorrect", "wrong", "false", "no", "unresolved")


def read_trajectory(given: JsonValue) -> Trajectory:
    """Read a list of messages or steps, a dict that holds one, a trace, or the JSON text of any of these."""
    if isinstance(given, Trajectory):
        return given
    given = parsed(plain(given))
    if isinstance(given, Mapping) and is_log(given):
        return replace(team_trajectory(given), success=_success(given), meta=_annotations(given))
    if len(traces := trajectories_by_trace([given])) == 1:
        return next(iter(traces.values()))
    if traces:
        raise CaseError(f"`trajectory` holds {len(traces)} traces. Give each a case, as `read_cases` does.")
    if isinstance(given, list | tuple):
        return from_messages(given)
    if isinstance(given, Mapping) and (steps := _steps(given)) is not None:
        return _with_run_details(from_messages(steps), given)
    raise CaseError(
        "`trajectory` is a list of messages or steps, a dict with `messages` or `steps`, or JSON text of one; "
        f"got {given!r:.80}."
    )


def agent_cases(documents: list[JsonValue], source: str) -> list[Case] | None:
    """Return the cases of an agent's log, from a file's top-level JSON values; None if it is no such log."""
    name = PurePath(source).stem
    records = documents[0] if len(documents) == 1 and isinstance(documents[0], list) else documents
    if len(records) == 1 and isinstance(records[0], Mapping) and isinstance(records[0].get("simulations"), list):
        records = [
            run | {"traj": run.get("messages"), **(run.get("reward_info") or {})} for run in records[0]["simulations"]
        ]
    if not records:
        return None
    if traces := trajectories_by_trace(records):
        return [_case(run, name if len(traces) == 1 else key, meta={"trace_id": key}) for key, run in traces.items()]
    if _is_transcript(records):
        records = [records]
    kinds = ((_is_tau_bench_trial, _tau_bench_case), (is_log, _who_and_when_case), (_is_run, _run_case))
    read = next((reader for recognises, reader in kinds if any(map(recognises, records[:100]))), None)
    if read is None:
        return None
    cases = []
    for index, record in enumerate(records):
        try:
            cases.append(read(record, name if len(records) == 1 else f"{name}/{index}"))
        except (CaseError, AttributeError, KeyError, TypeError, ValueError) as error:
            reason = error if isinstance(error, CaseError) else f"It is not shaped like the others: {record!r:.80}."
            raise MechdxError(f"{source}, run {index + 1}: {reason}") from error
    return cases


def _steps(record: JsonObject) -> Sequence[JsonValue] | None:
    """Return a record's list of steps, under whichever name it has one."""
    lists = (parsed(plain(record.get(name))) for name in _STEPS)
    return next((steps for steps in lists if isinstance(steps, list | tuple)), None)


def _with_run_details(trajectory: Trajectory, record: JsonObject) -> Trajectory:
    """Add what the dict around the steps says. A separate system prompt is no step, so indices stay the log's."""
    info = record["info"] if isinstance(record.get("info"), Mapping) else {}
    goal = first_value(record, *_GOAL)
    answer = first_value(record, *_ANSWER)
    answer = info.get("submission") if answer is None else answer  # SWE-agent's patch
    tools = [tool.get("function", tool) for tool in plain(record.get("tools")) or () if isinstance(tool, Mapping)]
    system = {"system": text_of(record["system"])} if record.get("system") else {}
    logged_meta = record["meta"] if isinstance(record.get("meta"), Mapping) else {}
    return replace(
        trajectory,
        goal=goal if isinstance(goal, str) else _goal_in_chat(record, trajectory),
        final_answer=trajectory.final_answer if answer is None else text_of(answer),
        success=_success(record),
        tools=tuple(_tool(tool) for tool in tools if isinstance(tool, Mapping) and "name" in tool),
        meta={**logged_meta, **trajectory.meta, **system, **_annotations(record)},
    )


def _goal_in_chat(record: JsonObject, trajectory: Trajectory) -> str | None:
    """Return the task, from whichever of a log's lists has the chat. A worked demonstration is not the task."""
    for name in _STEPS:
        listed = parsed(plain(record.get(name)))
        turns = [turn for turn in listed if isinstance(turn, Mapping)] if isinstance(listed, list) else []
        if trajectory.goal is None or any(turn.get("is_demo") for turn in turns):
            requests = (turn.get("content") for turn in turns if turn.get("role") == "user" and not turn.get("is_demo"))
            if goal := text_of(next(requests, None)):
                return goal
    return trajectory.goal


def _tool(tool: JsonObject) -> dict[str, JsonValue]:
    schema = first_value(tool, "parameters", "input_schema") or {"type": "object", "properties": {}}
    return {"name": tool["name"], "description": tool.get("description") or "", "parameters": schema}


def _success(record: JsonObject) -> bool | None:
    """Return whether a run succeeded, or None if the record does not say. A partial score is no outcome."""
    word = str(first_value(record, *_OUTCOME)).strip().lower()
    if word in (*_SUCCESS_WORDS, "1", "1.0"):
        return True
    if word in (*_FAILURE_WORDS, "0", "0.0"):
        return False
    return None


def _annotations(record: JsonObject) -> dict[str, JsonValue]:
    """Return what annotators recorded about a run's mistake."""
    names = ("mistake_step", "mistake_agent", "mistake_reason", "failure_modes")
    noted = {name: record[name] for name in names if record.get(name) is not None}
    if str(noted.get("mistake_step")).strip().isdecimal():
        noted["mistake_step"] = int(noted["mistake_step"])
    return noted


def _case(trajectory: Trajectory, key: object, *, meta: JsonObject, expected: JsonValue = None) -> Case:
    label = None
    if trajectory.success is not None:
        label = Label.PASS if trajectory.success else Label.FAIL
    return Case(
        trajectory.goal or "",
        expected=expected,
        observed=trajectory.final_answer,
        label=label,
        id=str(key),
        trajectory=trajectory,
        finish_reason=trajectory.meta.get("finish_reason"),
        meta=meta,
    )


def _is_tau_bench_trial(record: JsonValue) -> bool:
    return isinstance(record, Mapping) and {"traj", "task_id"} <= record.keys()


def _tau_bench_case(record: JsonObject, name: str) -> Case:
    """Return the case of a tau-bench trial. Only a reward of 1 is a success; the goal is the customer's instruction."""
    info = record.get("info") or {}
    reward = record.get("reward")
    trial = record.get("trial") or 0
    trajectory = from_messages(record["traj"] or ())
    goal = (info.get("task") or {}).get("instruction") or trajectory.goal
    trajectory = replace(trajectory, goal=goal, success=None if reward is None else abs(float(reward) - 1) <= 1e-6)
    meta = {"grader": "tau-bench", "score": reward, "epoch": trial, "task_id": record["task_id"]}
    if isinstance(actions := (info.get("task") or {}).get("actions"), list):
        meta["reference_actions"] = actions
    crashed = {"error": info["error"]} if info.get("error") else {}
    return _case(trajectory, f"{record['task_id']}-{trial}", meta=meta | crashed)


def _who_and_when_case(record: JsonObject, name: str) -> Case:
    """Return the case of a Who&When log."""
    trajectory = read_trajectory(record)
    if trajectory.success is None and "mistake_step" in trajectory.meta:
        trajectory = replace(trajectory, success=False)
    kind = "Algorithm-Generated" if any(message.get("name") for message in record["history"]) else "Hand-Crafted"
    meta = {"grader": "Who&When", **{key: record[key] for key in ("question_ID", "level") if key in record}}
    return _case(
        trajectory, f"{kind}/{name}", meta=meta | dict(trajectory.meta), expected=first_value(record, *_EXPECTED)
    )


def _is_transcript(records: JsonValue) -> bool:
    """Return whether the items are the messages of one conversation, in which the agent speaks."""
    if not isinstance(records, list) or not all(isinstance(record, Mapping) for record in records):
        return False
    marks = {"role", "type", "from", "tool", "tool_call", "tool_calls", "call_id", "observation"}
    if not any(marks & record.keys() for record in records):
        return False
    if any(_steps(record) or record.keys() & _KEYS_OF_A_CASE for record in records):
        return False
    try:
        messages = [message for record in records if (message := message_of(record))]
    except CaseError:
        return False
    if len(messages) < len(records):
        return False
    has_task_or_call = any(message.role == "user" or message.calls for message in messages)
    return has_task_or_call and any(message.role == "assistant" for message in messages)


def _is_run(record: JsonValue) -> bool:
    """Return whether a record is an agent's run. Without tool calls it must say so, or it is a chat prompt."""
    if not isinstance(record, Mapping):
        return _is_transcript(record)
    is_table_row = record.keys() & {"prompt", "input", "observed"} or record.keys() >= {"question", "trajectory"}
    if is_table_row or not (steps := _steps(record)):
        return False
    try:
        parsed_steps: Sequence[Step] = from_messages(steps).steps
    except CaseError:
        return False
    if record.keys() & {"goal", "outcome", *_ANSWER}:
        return True
    is_prompt = parsed_steps[-1].role != "assistant" and record.keys() & {*_EXPECTED, "answer"}
    return any(step.actions for step in parsed_steps) and not is_prompt


def _run_case(record: JsonValue, name: str) -> Case:
    """Return the case of a run in no particular benchmark's format."""
    trajectory = read_trajectory(record)
    fields = record if isinstance(record, Mapping) else {}
    used = {*_STEPS, *_GOAL, *_ANSWER, *_EXPECTED, "id", "tools", "system", "meta"}
    meta = {key: value for key, value in fields.items() if key not in used} | _annotations(fields)
    if (score := first_value(fields, "score", "reward")) is not None:
        meta["score"] = score
    if (trial := first_value(fields, "epoch", "trial")) is not None:
        meta["epoch"] = trial
    if isinstance(fields.get("info"), Mapping) and "exit_status" in fields["info"]:
        meta["exit_status"] = fields["info"]["exit_status"]
    key = first_value(fields, "id")
    return _case(trajectory, name if key is None else key, meta=meta, expected=first_value(fields, *_EXPECTED))
