"""Decides which field each column fills, from its name and, where that is not enough, its values."""

import re
from collections.abc import Mapping
from difflib import get_close_matches
from itertools import islice

from mechdx.core.case import MEDIA
from mechdx.core.errors import MechdxError
from mechdx.readers import prompt_parts, reply_columns
from mechdx.readers.cells import as_grade, is_messages, is_missing, parse_cell, partial_score
from mechdx.readers.column_names import (
    FIELDS,
    PROMPT_NAMES,
    USUAL_NAMES,
    is_usual,
    last_key,
    mapping_hint,
    normal_name,
    words_in,
)
from mechdx.readers.column_table import Table, is_prose
from mechdx.readers.reading import NoCasesError
from mechdx.readers.values import Cell

_PATCHING_FIELDS = {"corrupted", "corrupted_response", "foil", "spans", *(f"corrupted_{medium}" for medium in MEDIA)}
_SCORES = ("score", "reward", "exact_match", "em", "acc", "accuracy", "result", "outcome", "status")
_PASS_WORDS = {
    "correct",
    "right",
    "pass",
    "passed",
    "success",
    "successful",
    "solved",
    "richtig",
    "korrekt",
    "correcto",
}
_FILLER_WORDS = {
    *("is", "was", "the", "it", "or", "model", "answer", "answered", "response", "prediction", "output", "result"),
    *("fail", "failed", "incorrect", "wrong", "y", "n", "yes", "no", "true", "false", "t", "f", "0", "1"),
}
_OPEN_ENDED = re.compile(
    r"(?:[:=,(\[{$]|\\boxed|<think>|<answer>|####|(?<=\w )a|\b(?:[Tt]he|is|are|was|were|be|of|in|to|an|equals|that"
    r"|by|at|as|for|from|with|and|called|named|because|shows|says|It's|it's|Therefore|So))\s*\Z"
)
"""The end of a text that stops just before its answer: an opening mark, or a word such as "is" or "the"."""


def assign(table: Table, *, as_fields: bool) -> None:
    """Give each column its field. With `as_fields`, a name that `Case` has keeps its meaning there when in doubt."""
    _assign_agent_runs(table)
    prompt_parts.instruction_and_input(table)
    for field in FIELDS:
        if field not in ("observed", "response", "label", "expected", "id"):
            _assign_by_name(table, field)
    if table.column("prompt") is None and table.column("trajectory") is None and not has_media_alone(table):
        blank = [name for name in table.names if normal_name(name) in PROMPT_NAMES and not table.values(name)]
        blank = [name for name in blank if normal_name(name) != "instruction"]  # logs often leave this one empty
        if not blank:
            raise no_prompt_error(table)
        table.fields[blank[0]] = "prompt"
    ids = [name for name in table.candidates("id") if normal_name(name) == "id" or _is_unique(table, name)]
    table.fields.update(dict.fromkeys(ids[:1], "id"))
    reply_columns.set_extracted_aside(table)
    _assign_by_name(table, "expected")
    _assign_labels(table)
    _assign_replies(table, as_fields)
    reply_columns.join_steps(table)
    reply_columns.warn_of_missed_reply(table)
    _warn_of_unused_columns(table)
    answer = table.column("expected")
    others = table.free("reference", "references")
    if normal_name(answer) == "answer" and others and table.column("observed") is None:
        table.reading.doubts.append(
            f"In {table.source}, {answer!r} was read as the right answer. If that is {others[0]!r}, and {answer!r} is "
            f"the model's reply: {mapping_hint(str(answer), 'observed')}."
        )


def has_media_alone(table: Table) -> bool:
    """Return whether the rows are pictures or sounds, with no column of words that could be an overlooked prompt."""
    media = [name for medium in MEDIA for name in table.columns(medium) or table.candidates(medium)]
    others = (name for name in table.names if name not in table.fields and not is_usual(name))
    cells = (cell for name in others for (cell,) in table.sample(name))
    return bool(media) and not any(is_prose(cell) or " " in str(cell).strip() or "?" in str(cell) for cell in cells)


def no_prompt_error(table: Table) -> NoCasesError:
    """Return an error that lists every name there is, and maps the likeliest."""
    examples = {name: next((cells[0] for cells in table.sample(name)), None) for name in table.names}
    examples = {
        name: value for name, value in examples.items() if not isinstance(value, Mapping)
    } | table.nested_examples
    texts = [name for name, value in examples.items() if isinstance(value, str | list)]

    def rank(name: str) -> tuple[bool, bool]:
        return (last_key(name) not in PROMPT_NAMES, not is_prose(examples[name]))

    named = [name for name in texts if last_key(name) in PROMPT_NAMES or words_in(name) & {"prompt", "question"}]
    named = [name for name in named if not words_in(name) & {"response", "output", "result", "id", "system"}]
    named.sort(key=lambda name: (not words_in(name) & {"prompt", "messages"}, *rank(name)))
    unnamed = " If the file has no header, its columns are 'column 1', 'column 2' and so on."
    return NoCasesError(
        f"No column of {table.source} is the prompt; it has {', '.join(map(repr, list(examples)[:40])):.900}. "
        f"Name one 'prompt', or say which it is: {mapping_hint(named[0] if named else 'NAME', 'prompt')}."
        f"{unnamed if table.reading.format in ('CSV', 'TSV') else ''}"
    )


def _is_unique(table: Table, name: str) -> bool:
    return len(table.words(name)) == len(table.records)


def _assign_by_name(table: Table, field: str) -> None:
    """Give a field to the column whose name fits it best. Columns that fit equally well must agree."""
    names = table.candidates(field)
    if field in ("prompt", "observed"):  # an object under such a name holds the text, and is not the text
        names = [name for name in names if not _holds_objects(table, name)]
    names = [name for name in names if table.values(name)] or names[:1]
    for other in names[1:]:
        if any(str(row.get(names[0])) != str(row.get(other)) for _, row in table.records):
            raise _conflict(table, names[0], other, field)
    table.fields.update(dict.fromkeys(names[:1], field))


def _conflict(table: Table, first: str, second: str, field: str) -> MechdxError:
    """Return the error for two columns that could each fill a field, with advice on how to choose."""
    if normal_name(first) == "answer" or (field == "prompt" and normal_name(first) == "question"):
        first, second = second, first
    advice = f"Say which: {mapping_hint(first, field)}."
    if field == "prompt":
        advice = f"If it is the two together: {mapping_hint([first, second], field)}. If it is one, give only that one."
    for name in (first, second):
        if field == "expected" and normal_name(name) == "answer" and table.column("observed") is None:
            if full_reply := reply_columns.source_of(table, name):
                advice = (
                    f"{name!r} seems to be extracted from {full_reply!r}. If that is the model's reply: "
                    f"{mapping_hint(full_reply, 'observed')}. If not, say which is the right answer: "
                    f"{mapping_hint(first, field)}."
                )
            else:
                advice += f" If {name!r} is the model's reply: {mapping_hint(name, 'observed')}."
        if field == "observed" and normal_name(name) in ("output", "completion") and table.column("expected") is None:
            advice += f" If {name!r} is the right answer: {mapping_hint(name, 'expected')}."
    first, second = sorted((first, second), key=table.names.index)
    return MechdxError(f"In {table.source}, both {first!r} and {second!r} could be `{field}`. {advice}")


def _uses_tools(message: Mapping[str, Cell]) -> bool:
    parts = message.get("content")
    return (
        message["role"] in ("tool", "function")
        or bool(message.get("function_call"))
        or bool(parse_cell("tool_calls", message.get("tool_calls")))
        or (
            isinstance(parts, list)
            and any(isinstance(part, Mapping) and part.get("type") in ("tool_use", "tool_result") for part in parts)
        )
    )


def _assign_agent_runs(table: Table) -> None:
    """Take a column of messages that has tool calls as an agent's trajectory."""
    if table.candidates("trajectory"):
        return
    for name in table.free("messages", "conversation"):
        logs = (parse_cell("prompt", value) for value in table.values(name))
        if table.column("trajectory") is None and any(is_messages(log) and any(map(_uses_tools, log)) for log in logs):
            table.fields[name] = "trajectory"


def _all_grades(table: Table, name: str) -> bool:
    return all(map(as_grade, table.words(name)))


def _mostly_grades(table: Table, name: str) -> bool:
    """Return whether a column has grades, and most of its values are grades or partial scores."""
    values = table.values(name)
    graded = sum(as_grade(value) is not None for value in values)
    return bool(graded) and 2 * (graded + sum(partial_score(value) is not None for value in values)) > len(values)


def _holds_scores(table: Table, name: str) -> bool:
    """Return whether a column holds scores, at most half of them partial. Confidences are the other way round."""
    values = table.values(name)
    others = [value for value in values if as_grade(value) is None]
    return bool(values) and all(map(partial_score, others)) and len(values) >= 2 * len(others)


def _take_as_answers(table: Table, name: str) -> None:
    table.fields[name] = "expected" if table.column("expected") is None else "meta"


def _assign_labels(table: Table) -> None:
    """Find the column of grades. `label` and `correct` are either a reply's grade or the right answer."""
    reply = table.column("observed") or next(iter(table.candidates("observed") + table.free("response")), None)
    for name in table.free("correct"):
        indexes = table.column("options") and not reply and all(map(str.isdecimal, table.words(name)))
        if table.column("expected") is None and (indexes or not _mostly_grades(table, name)):
            _take_as_answers(table, name)
            if table.column("foil") is None:
                table.fields.update(dict.fromkeys(table.free("incorrect", "wrong")[:1], "foil"))
    verdicts = [name for name in table.free(*USUAL_NAMES["label"][0]) if _mostly_grades(table, name)]
    if not verdicts and reply:
        verdicts = [name for name in table.unassigned() if _asks_if_right(name) and _mostly_grades(table, name)]
    for name in table.free("label"):
        _interpret_label_column(table, name, reply, has_verdicts=bool(verdicts))
    if table.free("label"):
        _assign_by_name(table, "label")
    elif table.column("label") is None:
        _assign_verdicts(table, verdicts, reply)


def _interpret_label_column(table: Table, name: str, reply: str | None, *, has_verdicts: bool) -> None:
    """Take a column named `label` as the right answer if it seems to be that. If it is left free, it is a grade."""
    words = table.words(name)
    has_grade_words = words & {"pass", "fail", "passed", "failed", "correct", "incorrect", "unknown"}
    if table.column("label") is not None:
        table.fields[name] = "meta"
    elif has_verdicts and not has_grade_words:
        _take_as_answers(table, name)
    elif not reply and words and words <= {"yes", "no"} and normal_name(table.column("expected")) == "answer":
        raise MechdxError(
            f"In {table.source}, {name!r} and 'answer' could both be the right answer. If 'answer' is the model's "
            f"reply: {mapping_hint(str(table.column('expected')), 'observed')}. If {name!r} is a grade: "
            f"{mapping_hint(name, 'label')}."
        )
    elif table.column("expected") is None and words and not has_grade_words:
        indexes = table.column("options") and (not reply or not _all_grades(table, name))
        uses_case_names = normal_name(table.column("prompt")) == "prompt"
        may_be_classes = words <= {"0", "1"} or (not uses_case_names and words <= {"true", "false"})
        if indexes or words <= {"yes", "no"} or not (_mostly_grades(table, name) or uses_case_names):
            _take_as_answers(table, name)
        elif reply and _all_grades(table, name) and table.words(reply) and _all_grades(table, reply):
            raise table.ambiguous(name, {"expected": "the right answer", "label": "the reply's grade"})
        elif table.column("options") or (may_be_classes and not reply and table.column("trajectory") is None):
            _warn_read_as_grade(table, name)


def _assign_verdicts(table: Table, verdicts: list[str], reply: str | None) -> None:
    """Take the labels from columns such as `passed`, which must agree, or else from a column of scores."""
    if not verdicts and (reply or table.column("trajectory")):
        verdicts = [name for name in table.free(*_SCORES) if _holds_scores(table, name)]
        verdicts = [name for name in verdicts if normal_name(name) != "status" or table.words(name) & {"pass", "fail"}]
    if not verdicts:
        return
    chosen, *others = verdicts
    for other in others:
        if any(as_grade(row.get(chosen)) != as_grade(row.get(other)) for _, row in table.records):
            raise _conflict(table, chosen, other, "label")
    table.fields[chosen] = "label"
    nothing_to_grade = not reply and not any(map(table.column, ("expected", "trajectory")))
    if nothing_to_grade and normal_name(chosen) == "correct":
        _warn_read_as_grade(table, chosen)


def _asks_if_right(name: str) -> bool:
    """Return whether a name is a spelling such as "Answer correct (Y/N)" or "Pass / Fail (1/0)"."""
    return bool(words_in(name) & _PASS_WORDS) and words_in(name) <= _PASS_WORDS | _FILLER_WORDS


def _holds_verdicts(table: Table, name: str) -> bool:
    words = {str(value).strip().lower() for (value,) in table.sample(name)}
    return all(map(as_grade, words)) and bool(
        (words | words_in(name)) & (_PASS_WORDS | {"fail", "failed", "incorrect"})
    )


def _holds_objects(table: Table, name: str) -> bool:
    """Return whether a column holds objects other than messages."""
    values = (value[0] if isinstance(value, list) and value else value for (value,) in table.sample(name))
    return any(
        isinstance(value, Mapping) and not value.keys() & {"role", "from", "content", "type"} for value in values
    )


def _warn_read_as_grade(table: Table, name: str) -> None:
    table.reading.doubts.append(
        f"In {table.source}, {name!r} was read as a grade, pass or fail. If it is the right answer: "
        f"{mapping_hint(name, 'expected')}."
    )


def _assign_replies(table: Table, as_fields: bool) -> None:
    """Find the column of stored replies, and decide what a column named `response` is."""
    texts = (name for name in table.free("response") if not _holds_objects(table, name))
    name = next(texts, None) if table.column("response") is None else None
    if name is not None:
        field = _field_of_response(table, name, as_fields)
        if field == "observed":
            for other in table.free(*USUAL_NAMES["observed"][0]):
                if table.values(other) != table.values(name):
                    raise _conflict(table, name, other, "observed")
        table.fields[name] = field
    guessed = table.column("observed") is None
    _assign_by_name(table, "observed")
    name = table.column("observed")
    unjudged = not any(map(table.column, ("expected", "label", "finish_reason")))
    if name and guessed and unjudged and normal_name(name) in ("output", "completion"):
        table.reading.doubts.append(
            f"In {table.source}, {name!r} was read as the model's reply. If it is the right answer: "
            f"{mapping_hint(name, 'expected')}."
        )


def _field_of_response(table: Table, name: str, as_fields: bool) -> str:
    """Return "response" if a column is the forced start of a reply, and "observed" if it is a whole stored one."""
    texts = [str(value) for value in table.values(name)]
    if not texts or table.column("observed") or table.free("observed") or _PATCHING_FIELDS & {*table.fields.values()}:
        return "response"
    unfinished = [bool(_OPEN_ENDED.search(text.rstrip()[-40:])) for text in texts]
    if table.column("finish_reason") or (table.column("label") and not all(unfinished)):
        return "observed"
    if not all(unfinished) and table.free("model", "model_name", *_SCORES[:6]):
        return "observed"
    if all(unfinished):
        field = "response"
        if not table.column("label"):
            return field
    elif _gives_answers(table, name):
        field = "observed"
    elif as_fields or 2 * sum(unfinished) > len(texts) or (len(texts) > 1 and len(set(texts)) == 1):
        field = "response"
    elif all(
        table.column(case_field) and normal_name(table.column(case_field)) != case_field
        for case_field in ("prompt", "expected")
    ):
        field = "observed"  # the file does not speak in the names of `Case`
    else:
        field = "response"
    meanings = {"response": "the forced start of a reply", "observed": "a stored reply"}
    other = "observed" if field == "response" else "response"
    table.reading.doubts.append(
        f"In {table.source}, {name!r} was read as {meanings[field]}. If it is {meanings[other]}: "
        f"{mapping_hint(name, other)}."
    )
    return field


def _gives_answers(table: Table, name: str) -> bool:
    """Return whether some text of a column has the right answer, which a forced start would stop short of."""
    expected = table.column("expected") or ""
    for _, row in islice(table.records, 1000):
        reply = str(row.get(name))
        golds = parse_cell("expected", row.get(expected))
        if not isinstance(golds, list):
            golds = [] if is_missing(golds) else [golds]
        for answer in golds:
            word = re.escape(str(answer).rpartition("####")[2].strip())
            if word and re.search(rf"(?<!\w){word}(?!\w)", reply, re.I) and not _OPEN_ENDED.search(reply[-40:]):
                return True
    return False


def _warn_of_unused_columns(table: Table) -> None:
    """Warn of columns that stay in `meta` though their names or values suggest a field."""
    unused = {"expected", "foil", "corrupted"} - {*table.fields.values()}
    for name in table.unassigned():
        kept = f"The column {name!r} of {table.source} is kept in `meta`."
        for field in get_close_matches(normal_name(name), unused, 1, 0.85):
            table.reading.doubts.append(f"{kept} Did you mean {field!r}?")
        if normal_name(name) == "answer" and table.column("observed") is None:
            reply = reply_columns.source_of(table, name) or name
            table.reading.doubts.append(f"{kept} If {reply!r} is the model's reply: {mapping_hint(reply, 'observed')}.")
        if (
            normal_name(name) in ("correct", "is_correct", "verdict")
            and not table.column("label")
            and table.values(name)
        ):
            table.reading.doubts.append(f"{kept} To be the label, it must hold grades such as true and false.")
        if normal_name(name) == "solution" and "expected" in unused:
            table.reading.doubts.append(f"{kept} If it is the right answer: {mapping_hint(name, 'expected')}.")
        if not table.column("label") and table.column("observed") and _holds_verdicts(table, name):
            table.reading.doubts.append(f"{kept} If it is the reply's grade: {mapping_hint(name, 'label')}.")
