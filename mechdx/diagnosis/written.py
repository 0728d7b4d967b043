"""Answers as they were written: their words, how much of a reply is its answer, and differences in writing alone."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator
from functools import lru_cache

from mechdx.grading import Extracted, extraction, spans
from mechdx.grading.graded_reply import MARKED
from mechdx.grading.normalization import own_turn
from mechdx.grading.phrases import MARKS, UNSPACED

_LETTERS = rf"(?:[^\W{UNSPACED}]|[{MARKS}])++"
_WORD = re.compile(
    rf"(?:(?<![\w)-])-(?=\d))?{_LETTERS}(?:(?:[-'.&]|(?<=\d)[:/]|(?<=\d),(?=\d{{3}}(?!\d))){_LETTERS})*+"
    r"(?:[-+#]{1,2}+(?![\w-]))?"
    r"|(?<!\*)\*(?!\*)|(?<=[\w)] )-(?= )|[^\s.,;:!?'\"()\[\]*`—…。、「」«»¿¡।-]"
)
"""A word with its inner marks and any sign, as in "o'clock", "1,250" or "B-"; or else one symbol or character."""
_PUNCTUATION = re.compile(r"(?<!\d)[.,:]|[.,:](?!\d)|[;!?'\"()—…。、«»¿¡]|(?<=[^\W\d])-(?=[^\W\d])")
ARTICLE = "an article"
_ARTICLE = re.compile(r"\b(?:the|an?) (?=\w)", re.I)
_FOLDINGS: dict[str, Callable[[str], str]] = {
    "letter case": str.casefold,
    "accents": lambda text: re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFD", text)),
    ARTICLE: lambda text: _ARTICLE.sub("", text),
    "punctuation": lambda text: " ".join(_PUNCTUATION.sub("", text).split()),
    "spacing": lambda text: re.sub(r"(?<!\d) | (?!\d)", "", text),
}
"""Each way in which two texts can be the same but for their writing, with the function that removes it."""
_PASSAGE_WORDS = 6


@lru_cache(maxsize=4096)
def words_of(text: str) -> tuple[str, ...]:
    """Return a text's words and symbols as it writes them, without the punctuation between them."""
    return tuple(_WORD.findall(text))


@lru_cache(maxsize=4096)
def folded_words(text: str) -> tuple[str, ...]:
    """Return `words_of` a text in lower case."""
    return tuple(word.casefold() for word in words_of(text))


def is_passage(gold: str) -> bool:
    """Return whether a gold answer is running text, such as a transcript, and not a name or a label."""
    n_words = len(words_of(gold))
    return n_words >= _PASSAGE_WORDS or gold.endswith("?") or (n_words > 2 and gold.endswith((".", "!")))


@lru_cache(maxsize=4096)
def _without(text: str, kept: str = "") -> str:
    """Return a text after every one of the `_FOLDINGS` but `kept`."""
    text = " ".join(text.split())
    for name, fold in _FOLDINGS.items():
        text = text if name == kept else fold(text)
    return text


def differences_in_writing(gold: str, answer: str) -> list[str]:
    """Return what two texts differ in, such as "letter case"; empty if they are equal, or differ in anything else."""
    if gold == answer or _without(gold) != _without(answer):
        return []
    return [name for name in _FOLDINGS if _without(gold, name) != _without(answer, name)] or ["spacing"]


def _likeness(gold: str, text: str) -> float:
    """Return Dice's coefficient of two texts' words: 1 if they differ only in writing."""
    if _without(gold) == _without(text):
        return 1.0
    first, second = Counter(folded_words(gold)), Counter(folded_words(text))
    return 2 * (first & second).total() / max(first.total() + second.total(), 1)


def _readings(observed: str, extracted: Extracted | None, is_list: bool) -> Iterator[str]:
    """Yield what may be a reply's answer in words, from the phrase that the grader extracts up to the whole reply."""
    text, cleaned = own_turn(observed) or "", extraction.answer_text(observed, "text") or ""
    if is_list and cleaned and isinstance(listed := extraction.read_words(cleaned), Extracted):
        yield cleaned[listed.start : listed.stop]
    begin = 0
    if extracted:
        yield text[extracted.start : extracted.stop]
        if extracted.source in MARKED:
            marked = next((span for span in spans.marked(cleaned) if span.start <= extracted.start), None)
            begin = marked.start if marked else extracted.start
            if marked and cleaned[marked.stop : marked.stop + 1] not in ("", "\n"):  # a box or a tag closes it
                yield text[begin : marked.stop]
                return
        line = max(text.rfind("\n", 0, extracted.start) + 1, begin), spans.line_end(text, extracted.start)
        sentences = spans.sentences(text, *line)
        yield from (text[start : stop + 1] for start, stop in sentences if start <= extracted.start < stop)
        yield text[slice(*line)]
    if (colon := text.find(":", begin, begin + 200)) >= 0 and text[colon + 1 : colon + 2].isspace():
        yield text[colon + 1 :]
    yield cleaned[begin:]
    yield text[begin:]


def answer_in_words(gold: str, observed: str, extracted: Extracted | None, *, is_list: bool, fails: bool) -> str:
    """Return the part of a reply that has the extent of a gold answer in words; empty if the reply gives no answer.

    The grader extracts one phrase. That suits a name, but beside a transcript it would seem to lack all the rest.
    """
    readings = [reading for reading in map(str.strip, _readings(observed, extracted, is_list)) if reading]
    if not readings:
        return ""
    whole, longest = readings[-1], 4 * len(gold) + 20
    # In a long working, some line or other is rather like the gold, and is no answer for that.
    is_buried = is_passage(gold) and len(whole) > longest and not (extracted and extracted.source in MARKED)
    near = [reading for reading in readings if len(reading) <= (1.25 * len(gold) + 10 if is_buried else longest)]
    best = max(near, key=lambda reading: (_likeness(gold, reading), -abs(len(reading) - len(gold))), default="")
    if is_passage(gold) and fails and best == gold:  # so the fault lies in what stands around it
        return whole
    if _likeness(gold, best) >= (0.8 if is_buried else 0.5):
        return best
    if is_passage(gold):
        return whole if is_buried else min(readings, key=lambda reading: abs(len(reading) - len(gold)))
    return readings[0] if extracted else ""


def answer_with_unit(gold: str, observed: str, extracted: Extracted) -> str:
    """Return an extracted value with what is attached to it, and as many words after it as the gold answer has."""
    text = own_turn(observed) or ""
    value = text[extracted.start : extracted.stop]
    before = re.search(r"[^\w\s(\[{*:=\"'<>]?\Z", text[max(extracted.start - 1, 0) : extracted.start])
    more = max(len(gold.split()) - len(value.split()), 0)
    after = re.match(rf"[\w%°/]*+(?: [\w%°/]++){{0,{more}}}", text[extracted.stop :])
    return f"{before[0] if before else ''}{value}{after[0] if after else ''}"
