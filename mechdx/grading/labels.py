"""Comparing answers: with the gold one, and with each other."""

from collections.abc import Callable
from fractions import Fraction

from mechdx.core.case import Label
from mechdx.core.errors import CaseError, MechdxError
from mechdx.grading import choices, golds, maths, names, numbers, phrases, texts
from mechdx.grading.cleaning import clean, plain, spoken
from mechdx.grading.extraction import extract, read, reply_text
from mechdx.grading.spans import Extracted, Miss

Extractor = Callable[[str], str | None]
Grader = Callable[..., bool | Label | None]

_LABELS = {True: Label.PASS, False: Label.FAIL, None: Label.UNKNOWN}


def grade(
    observed: str | None,
    expected: object,
    options: object = None,
    *,
    extractor: Extractor | None = None,
    grader: Grader | None = None,
) -> Label:
    """PASS, FAIL, or UNKNOWN where there is no gold answer, no finished reply or no commitment to one answer.

    `expected` is text, a number, a bool, a list of aliases, a rubric of `all_of`, `any_of` and `none_of`, or a worked
    solution that ends in "#### 18". `extractor(observed)` replaces the search for the answer, and
    `grader(answer, expected)` the comparison.
    """
    for name, function in (("extractor", extractor), ("grader", grader)):
        if function is not None and not callable(function):
            raise MechdxError(f"`{name}` is a function, or None for the built-in one; got {function!r:.80}.")
    reply = reply_text(observed)
    listed = golds.read_options(options)
    gold = None if grader else golds.read_gold(expected, listed)
    if gold == [] or golds.is_blank(expected) or reply is None or not reply.strip():
        return Label.UNKNOWN
    if extractor:
        reply = reply_text(extractor(reply), "extractor(observed)")
        if reply is None or not reply.strip():
            return Label.UNKNOWN
    if grader:
        answer = reply if extractor else _answer_for_grader(reply, expected, listed)
        return Label.UNKNOWN if answer is None else _label(grader(answer, expected))
    if isinstance(gold, golds.Rubric):
        said = spoken(reply)
        return _LABELS[gold.met_by(said) if said and said.strip() else None]
    text = clean(reply)
    return _LABELS[_matches(text, gold, listed) if text and gold else None]


def same_answer(a: str | None, b: str | None, expected: object = None, options: object = None, asked: str = "") -> bool:
    """Whether two replies give the same answer to the question `asked`. One that gives none agrees with nothing."""
    first, second = extract(a, expected, options), extract(b, expected, options)
    if first is None or second is None:
        return False
    unguided = golds.is_blank(expected) and golds.is_missing(options)
    if unguided and first.kind != "text" and names.differ_beside(plain(str(a)), first, plain(str(b)), second, asked):
        return False
    if first.kind == second.kind == "number":
        return numbers.equal(_number(plain(str(a)), first), _number(plain(str(b)), second))
    if {first.kind, second.kind} <= {"number", "math"}:
        if first.kind != second.kind and not maths.is_closed_form(first if first.kind == "math" else second):
            return False
        return bool(maths.equal(first.text, second.text) or maths.equal(second.text, first.text))
    return (phrases.key(first.text) or first.text) == (phrases.key(second.text) or second.text)


def _matches(text: str, aliases: list[golds.Gold], options: choices.Options | None) -> bool | None:
    readings = {kind: read(text, kind, options) for kind in {gold.kind for gold in aliases} - {"text"}}
    places = texts.places(text) if any(gold.kind == "text" for gold in aliases) else []
    verdict: bool | None = False
    for gold in aliases:
        same = texts.names(text, places, gold.text) if gold.kind == "text" else _is(text, readings[gold.kind], gold)
        if same:
            return True
        verdict = None if same is None else verdict
    return verdict


def _is(text: str, found: Extracted | Miss, gold: golds.Gold) -> bool | None:
    if isinstance(found, Miss):
        return None if found is Miss.HEDGED or gold.kind in ("choice", "yes_no") else False
    if found.kind == "math":
        return maths.equal(gold.text, found.text) if gold.kind == "math" or maths.is_closed_form(found) else False
    return numbers.equal(_number(text, found), gold.number) if gold.number else found.text == gold.text


def _number(text: str, found: Extracted) -> numbers.Number:
    """The extracted number, with the unit that follows it in the reply."""
    return numbers.followed(text, Fraction(found.text.rstrip("%")), found.start, found.stop)


def _answer_for_grader(reply: str, expected: object, options: choices.Options | None) -> str | None:
    try:
        found = extract(reply, expected, options)
    except CaseError:  # a gold answer that only the user's grader understands
        found = extract(reply, None, options)
    found = found or extract(reply, "any text")
    if found is None:
        return None
    return reply[found.start : found.stop] if found.kind == "text" else found.text


def _label(verdict: object) -> Label:
    verdict = verdict.item() if hasattr(verdict, "item") and not getattr(verdict, "ndim", 0) else verdict
    if isinstance(verdict, Label):
        return verdict
    if verdict is None or isinstance(verdict, bool):
        return _LABELS[verdict]
    raise MechdxError(f"`grader` returns True, False, None or a Label; got {verdict!r:.80}.")
