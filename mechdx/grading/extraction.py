"""From a reply to its answer."""

from collections.abc import Callable
from functools import lru_cache, partial
from numbers import Real

from mechdx.core.errors import CaseError
from mechdx.grading import choices, concluding, golds, maths, polarity, spans, texts
from mechdx.grading.cleaning import clean
from mechdx.grading.spans import Extracted, Kind, Miss, Reading, Span


def extract(observed: str | None, expected: object = None, options: object = None) -> Extracted | None:
    """The answer that a reply gives, and where; None if it commits to none.

    `expected` only tells which kind of answer to look for. Without it and `options`, the reply's own form decides.
    """
    listed = golds.read_options(options)
    kinds: list[Kind] = ["choice"] if listed else kinds_of(expected)
    text = cleaned(observed)
    if text is None:
        return None
    readings = (read(text, kind, listed) for kind in kinds or [_own_kind(text)])
    return next((found for found in readings if isinstance(found, Extracted)), None)


def yes_no(observed: str | None) -> bool | None:
    """True for yes or true, False for no or false, and None for a reply that commits to neither."""
    found = extract(observed, "yes")
    return None if found is None else found.text == "yes"


def kinds_of(expected: object) -> list[Kind]:
    gold = golds.read_gold(expected, None)
    if isinstance(gold, golds.Rubric):
        return ["text"]
    return sorted(dict.fromkeys(alias.kind for alias in gold), key=lambda kind: kind == "text")


def reply_text(observed: object, name: str = "observed") -> str | None:
    if golds.is_missing(observed):
        return None
    if not isinstance(observed, str | Real):
        raise CaseError(f"`{name}` is the text of one reply, or None; got {observed!r:.80}.")
    return str(observed)


def cleaned(observed: object) -> str | None:
    text = reply_text(observed)
    return None if text is None else clean(text)


def read(text: str, kind: Kind, options: choices.Options | None = None) -> Reading:
    """The answer of one kind in a cleaned reply."""
    return _read(text, kind, options) if options else _read_again(text, kind)


@lru_cache(maxsize=8)  # a reply is extracted from and then graded
def _read_again(text: str, kind: Kind) -> Reading:
    return _read(text, kind, None)


def _read(text: str, kind: Kind, options: choices.Options | None) -> Reading:
    if kind == "text":
        return texts.read(text, texts.places(text))
    in_span: Callable[[str, Span], Reading]
    unmarked: Callable[[str], Reading]
    if kind == "choice":
        options = options or choices.LETTERS
        text = choices.without_listing(text, options)
        in_span, unmarked = partial(choices.in_span, options=options), partial(choices.unmarked, options=options)
    else:
        reader = {"number": concluding, "yes_no": polarity, "math": maths}[kind]
        in_span, unmarked = reader.in_span, reader.unmarked
    for span in spans.marked(text, letters=kind == "choice"):
        found = Miss.HEDGED if spans.is_alternative(text, span) else in_span(text, span)
        if found is not Miss.ABSENT:
            return found
        if spans.heads_reply(text, span):
            return unmarked(" " * span.start + text[span.start :])
        if span.firm or spans.UNSURE.search(text, span.start, span.stop):
            follows = span.source == "tag" and span.stop < len(text) and not spans.UNSURE.search(text, *span[:2])
            return unmarked(" " * span.start + text[span.start :]) if follows else found
    return unmarked(text)


def _ends(text: str, found: Extracted) -> bool:
    return not text[found.stop :].strip(" .!)")


def _own_kind(text: str) -> Kind:
    """The kind of answer that a reply seems to give."""
    places = texts.places(text)
    phrase = texts.read(text, places)
    if not isinstance(phrase, Extracted):
        return "text"
    if phrase.source == "boxed":
        return golds.classify(text[places[0].start : places[0].stop].strip()).kind
    written = text[phrase.start : phrase.stop]
    kind = golds.classify(written).kind
    for closed in ("yes_no", "choice"):
        found = read(text, closed)
        if isinstance(found, Extracted) and (found.source in ("opening", "tag") or _ends(text, found)):
            return found.kind
    number = read(text, "number")
    if isinstance(number, Extracted) and number.kind == "number":
        named = written[0].isupper() and len(written.split()) <= 3 and phrase.source != "last line"
        if (text[number.start : number.stop].lower() != "one" and not named) or kind == "number":
            return "number"
    return kind
