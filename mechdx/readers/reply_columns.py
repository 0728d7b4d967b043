"""Which column holds the whole reply, where a log also has the answer that was extracted from it."""

import re

from mechdx.core.errors import MechdxError
from mechdx.readers import nested
from mechdx.readers.cells import is_missing, parse_cell
from mechdx.readers.column_names import PASSAGE_NAMES, USUAL_NAMES, last_key, mapping_hint, normal_name, words_in
from mechdx.readers.column_table import Table, is_prose
from mechdx.readers.values import Cell

_REPLY_WORDS = {"output", "response", "completion", "generation", "generated", "reply", "prediction", "pred", "resp"}
_PLURAL_REPLY_WORDS = {
    "outputs",
    "responses",
    "completions",
    "generations",
    "replies",
    "predictions",
    "preds",
    "resps",
    "samples",
}
_STEP_WORDS = {"steps", "lines", "sentences", "chunks", "parts", "paragraphs", "thoughts", "reasoning", "cot", "chain"}
_NOT_THE_MODELS = {
    *("expected", "reference", "gold", "target", "ground", "truth", "ideal", "correct", "judge", "grader", "grading"),
    *("id", "tokens", "time", "length", "format", "type", "file", "path", "error"),
}
_EXTRACTED = {"answer", "extracted", "parsed", "pred", "predicted", "prediction", "predictions", "choice", "letter"}
_ENDING_LENGTH = 200


def _is_named_as_reply(name: str) -> bool:
    return bool(words_in(name) & (_REPLY_WORDS | _PLURAL_REPLY_WORDS)) and not words_in(name) & _NOT_THE_MODELS


def _text(value: Cell) -> str:
    return "\n".join(map(str, value)) if isinstance(value, list) else str(value)


def _is_drawn_from(table: Table, short: str, long: str) -> bool:
    """Return whether one column is brief, and is in most rows found near an end of the other's running text."""
    pairs = [(_text(answer).strip(), _text(reply)) for answer, reply in table.sample(short, long)]
    if not table.has_prose(long) or 2 * sum(len(answer) for answer, _ in pairs) >= sum(len(text) for _, text in pairs):
        return False
    matches = (
        re.search(rf"(?<![0-9A-Za-z]){re.escape(answer)}(?![0-9A-Za-z])", f"{text[:40]}\n{text[-_ENDING_LENGTH:]}")
        for answer, text in pairs
        if len(answer) < _ENDING_LENGTH
    )
    return 2 * sum(map(bool, matches)) > len(pairs)


def source_of(table: Table, short: str) -> str | None:
    """Return the free column whose text a brief answer may have been extracted from."""
    others = [name for name in table.unassigned() if name != short and not words_in(name) & _NOT_THE_MODELS]
    others = [name for name in others if normal_name(name) not in PASSAGE_NAMES]  # a reply may quote them
    others.sort(key=lambda name: not _is_named_as_reply(name))
    return next((name for name in others if _is_drawn_from(table, short, name)), None)


def set_extracted_aside(table: Table) -> None:
    """Where one column is the end of the reply in another, keep it in `meta` as `extracted`."""
    if table.free("observed"):
        return
    names = [name for name in table.unassigned() if words_in(name) & _EXTRACTED or _is_named_as_reply(name)]
    names = [name for name in names if not words_in(name) & _NOT_THE_MODELS]
    golds = table.columns("expected") + table.free("expected", *USUAL_NAMES["expected"][0])
    for short in names:
        if normal_name(short) == "answer" and all(name == short or table.has_prose(name) for name in golds):
            continue
        if normal_name(short) != "answer" and (short in golds or normal_name(short) in USUAL_NAMES["expected"][1]):
            continue
        replies = table.columns("observed") or [name for name in names if _is_named_as_reply(name) and name != short]
        replies = [name for name in replies if _is_drawn_from(table, short, name)]
        if len(replies) == 1:
            table.fields |= {replies[0]: "observed", short: "meta"}
            table.reading.notes.append(f"{replies[0]!r} is the reply, and {short!r} the answer extracted from it.")
            if "extracted" not in table.names:
                table.add("extracted", "meta", (row.get(short) for _, row in table.records))
            return


def warn_of_missed_reply(table: Table) -> None:
    """Warn where the reply may stand in a column that was not taken for it."""
    reply = table.column("observed")
    if reply is None and not table.column("trajectory"):
        texts = [name for name in table.unassigned() if any(_is_text(value) for (value,) in table.sample(name))]
        texts += [name for name, example in table.nested_examples.items() if _is_text(example)]
        endings = _REPLY_WORDS | _PLURAL_REPLY_WORDS | {"content", "text", "raw"}
        candidates = [
            name for name in texts if _is_named_as_reply(name) and (name in table.names or last_key(name) in endings)
        ]
        if candidates:
            table.doubt(
                f"no column was read as the model's reply. If it is one of {', '.join(map(repr, candidates[:5]))}, say "
                f"which: {mapping_hint(candidates[0], 'observed')}."
            )
    elif reply is not None and not any(len(_text(value)) > _ENDING_LENGTH for (value,) in table.sample(reply)):
        longer = [name for name in table.unassigned() if _is_named_as_reply(name) and table.has_prose(name)]
        full_reply = source_of(table, reply) or (None if table.has_prose(reply) else next(iter(longer), None))
        if full_reply and (
            _is_named_as_reply(full_reply)
            or words_in(full_reply) & _STEP_WORDS
            or _follows_errors(table, reply, full_reply)
        ):
            table.doubt(
                f"{reply!r} was read as the model's reply, but may be only the answer extracted from {full_reply!r}. "
                f"If that is the reply: {mapping_hint(full_reply, 'observed')}."
            )


def _is_text(value: Cell) -> bool:
    text = value[0] if isinstance(value, list) and value else value
    return isinstance(text, str) and any(map(str.isalnum, text))


def _follows_errors(table: Table, short: str, long: str) -> bool:
    """Return whether a text column ends with the wrong answers too, as no reference solution would."""
    rows = table.sample(short, long, table.column("expected") or "")
    wrong = [(str(answer), _text(text)) for answer, text, gold in rows if str(answer) != str(gold)]
    followed = sum(bool(re.search(rf"\b{re.escape(answer)}\W*\Z", text[-_ENDING_LENGTH:])) for answer, text in wrong)
    return 2 * followed > len(wrong)


def join_steps(table: Table) -> None:
    """Join a reply that is stored as a list of its steps. A list of samples is no reply, and is left to be refused."""
    names = table.columns("observed")
    if len(names) > 1:
        texts = ([_text(row[name]) for name in names if not is_missing(row.get(name))] for _, row in table.records)
        table.fields |= dict.fromkeys(names, "meta")
        table.add(" + ".join(names), "observed", ["\n\n".join(parts) or None for parts in texts])
        table.remove(names)
        return
    for name in names:
        stepwise = bool(words_in(last_key(name)) & _STEP_WORDS) or nested.EVERY in nested.parts_of(name)
        cells = [parse_cell("options", row.get(name)) if stepwise else row.get(name) for _, row in table.records]
        lists = [cell for cell in cells if isinstance(cell, list) and all(isinstance(item, str) for item in cell)]
        if not any(len(items) > 1 for items in lists):
            continue
        uneven = len({len(items) for items in lists}) > 1 and any(map(is_prose, lists))
        if not stepwise and (not uneven or words_in(last_key(name)) & (_PLURAL_REPLY_WORDS | _REPLY_WORDS | {"text"})):
            raise MechdxError(
                f"In {table.source}, {name!r} holds several texts in a row. If each is a whole reply, take one: "
                f"{mapping_hint(f'{name}.0', 'observed')}. If they are the steps of one reply: "
                f"{mapping_hint(f'{name}.{nested.EVERY}', 'observed')}."
            )
        for (_, row), cell in zip(table.records, cells, strict=True):
            if isinstance(cell, list) and all(isinstance(item, str) for item in cell):
                row[name] = "\n".join(cell)
        table.reading.notes.append(f"The texts in {name!r} were joined, a line each, as the steps of one reply.")
