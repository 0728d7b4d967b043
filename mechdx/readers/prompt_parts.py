"""Prompts that are spread over several columns. A part is joined to its question, or is pointed out."""

from collections import defaultdict
from collections.abc import Mapping

from mechdx.core.case import MEDIA
from mechdx.core.errors import MechdxError
from mechdx.readers.cells import is_messages, is_missing, parse_cell, prompt_of
from mechdx.readers.column_names import PASSAGE_NAMES, PROMPT_NAMES, last_key, mapping_hint, normal_name
from mechdx.readers.column_table import Table, is_prose
from mechdx.readers.eval_logs import locate_errors
from mechdx.readers.values import Cell

_SYSTEM = ("system", "system_prompt", "system_message", "system_instruction", "sys_prompt")
_LEADING_PARTS = ("instruction", "instructions", "context", "passage", "paragraph", "article", "story", "premise")
"""What a data set puts ahead of its question."""
_POSSIBLE_PARTS = (
    *PASSAGE_NAMES,
    *("paragraphs", "background", "scenario"),
    *("hint", "table", "code", "schema", "hypothesis", "dialogue", "history", "body", "content"),
    *("sentence", "sentence1", "sentence2", "few_shot", "fewshot", "question_stem"),
)
"""What may belong to the prompt, or may only describe the case."""


def instruction_and_input(table: Table) -> None:
    """Take an `instruction` and its `input` as one prompt, as in Alpaca."""
    parts = [*table.free("instruction"), *table.free("input")]
    if len(parts) == 2 and table.candidates("prompt") == parts[1:]:
        table.fields |= dict.fromkeys(parts, "prompt")


def assemble(table: Table, *, as_fields: bool) -> None:
    """Make one column of the prompt's parts, and warn of any text that may be a part and was left out."""
    parts = table.columns("prompt")
    if not parts or table.column("trajectory"):
        return
    question = parts[-1]
    if not table.mapped & set(parts):
        extra = [name for usual in _SYSTEM for name in table.free(usual)]
        if normal_name(question) not in ("prompt", "messages", "conversation"):  # these are whole, as they were sent
            extra += [name for usual in _LEADING_PARTS for name in table.names if _is_open(table, name, usual)]
        parts = [*(name for name in extra if _is_left_out(table, name, question) and name not in parts), *parts]
    if len(parts) > 1:
        _join_columns(table, parts)
    prompt = table.column("prompt") or ""
    usual = (*_SYSTEM, *_LEADING_PARTS, *_POSSIBLE_PARTS, *PROMPT_NAMES)
    left_out = [
        name
        for name in table.names
        if _is_open(table, name, normal_name(name))
        and normal_name(name) in usual
        and not (as_fields and name == "context")
        if name not in parts and _is_left_out(table, name, prompt)
    ]
    if normal_name(question) in ("prompt", "messages"):
        left_out = [name for name in left_out if normal_name(name) not in PROMPT_NAMES]
    left_out += _nested_parts_left_out(table, parts, prompt)
    for name in dict.fromkeys(left_out or _distinguishing_columns(table, prompt)):
        aside = "context" if table.fields.get(name) == "context" else "meta"
        table.doubt(
            f"{name!r} is not part of the prompt. If the model is to see it: {mapping_hint([name, *parts], 'prompt')}. "
            f"If not: {mapping_hint(name, aside)}."
        )


def _is_open(table: Table, name: str, usual: str) -> bool:
    """Return whether a column goes by this usual name, and may still become a part of the prompt."""
    return normal_name(name) == usual and name not in table.mapped and table.fields.get(name) in (None, "context")


def _is_left_out(table: Table, name: str, prompt: str) -> bool:
    """Return whether a column has text that the prompt does not already contain."""
    texts = [text for (value,) in table.sample(name) for text in _texts(value)]
    sentences = any(is_prose(text) or text.rstrip().endswith((".", "!", "?", "。")) for text in texts)
    has_text = sentences or normal_name(name) in (
        *_SYSTEM[1:],
        "passage",
        "story",
    )  # the other names may hold a mere tag
    return has_text and any(not _contains(whole, part) for part, whole in table.sample(name, prompt))


def _contains(whole: Cell, part: Cell) -> bool:
    text = " ".join(_texts(parse_cell("prompt", whole)))
    return all("".join(piece.split()) in "".join(text.split()) for piece in _texts(parse_cell("context", part)))


def _texts(value: Cell) -> list[str]:
    """Return the texts of a part, which may be a list of passages or of messages."""
    if isinstance(value, Mapping):
        named = [value[key] for key in ("text", "content") if key in value]
        return _texts(named[:1] or list(value.values()))
    if isinstance(value, list | tuple):
        return [text for item in value for text in _texts(item)]
    return [] if is_missing(value) else [str(value)]


def _join_columns(table: Table, parts: list[str]) -> None:
    """Add a column of prompts that are joined from their parts, and set the parts aside."""
    prompts = []
    for where, row in table.records:
        with locate_errors(table.source, where, "prompt"):
            prompts.append(_join_row({name: row[name] for name in parts if not is_missing(row.get(name))}, parts[-1]))
    for name in parts:
        if table.fields.get(name) != "context":
            table.fields[name] = "context" if normal_name(name) == "context" and not table.column("context") else "meta"
    table.add(" + ".join(parts), "prompt", prompts)


def _join_row(parts: Mapping[str, Cell], question: str) -> Cell:
    """Return one row's prompt. Texts share one user turn; a system prompt or messages make it a conversation."""
    messages: list[Cell] = []
    last = " ".join(_texts(parse_cell("prompt", parts.get(question))))
    for name, value in parts.items():
        value = prompt_of(value)
        if is_messages(value):
            messages += value
            continue
        if isinstance(value, Mapping) and name == question:
            raise MechdxError(f"{name!r} is an object. Name the text inside it, as in '{name}.{next(iter(value))}'.")
        text = "\n\n".join(_texts(value))
        if name != question and is_prose(text) and text in last:
            continue
        if last_key(name) in _SYSTEM:
            messages.insert(0, {"role": "system", "content": text})
        elif messages and messages[-1]["role"] == "user" and isinstance(messages[-1]["content"], str):
            messages[-1] = {**messages[-1], "content": f"{messages[-1]['content']}\n\n{text}"}
        else:
            messages.append({"role": "user", "content": text})
    if [message["role"] for message in messages] == ["user"] and isinstance(messages[0]["content"], str):
        return messages[0]["content"]
    return messages or None


def _nested_parts_left_out(table: Table, parts: list[str], prompt: str) -> list[str]:
    """Return the nested values beside a nested prompt that are named like parts of one."""
    parents = {name.rpartition(".")[0] for name in parts} - {""}
    if not parents:
        return []
    prompts = [cells[0] for cells in table.sample(prompt)[:20]]
    return [
        name
        for name, example in table.nested_examples.items()
        if name.rpartition(".")[0] in parents and last_key(name) in (*_SYSTEM, *_LEADING_PARTS, *_POSSIBLE_PARTS)
        if (is_prose(example) or last_key(name) in _SYSTEM) and not any(_contains(text, example) for text in prompts)
    ]


def _distinguishing_columns(table: Table, prompt: str) -> list[str]:
    """Where one prompt has several right answers, something is missing from it: return the texts that differ too."""
    expected = table.column("expected")
    if expected is None or any(map(table.column, MEDIA)):
        return []
    by_prompt = defaultdict(list)
    for _, row in table.records[:2000]:
        by_prompt[str(row.get(prompt)), str(row.get(table.column("options") or ""))].append(row)
    conflicting = [rows for rows in by_prompt.values() if len({str(row.get(expected)) for row in rows}) > 1]
    if 5 * sum(map(len, conflicting)) < min(len(table.records), 2000):
        return []
    return [
        name
        for name in table.unassigned()
        if table.has_prose(name) and all(len({str(row.get(name)) for row in rows}) > 1 for rows in conflicting)
    ][:1]
