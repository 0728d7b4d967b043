"""Whether two worded answers name the same thing, judged by the question and never by the gold answer."""

import re

from mechdx.grading import phrases, spans, texts
from mechdx.grading.spans import Extracted, Span

_HEDGE = re.compile(
    r"(?:(?:i (?:think|believe|guess|would say)|i'd say|definitely|probably|clearly|surely|maybe|perhaps|obviously"
    r"|of course|well|hmm+|it's|it is|that's|that)\b[ ,:]*+)*+"
)
_SUBJECT = re.compile(r"((?:\S++ ){0,3}?\S++) (?:is|are|was|were) (.+)")
_EMPTY = frozenset(("the", "a", "an", "of", "its", "it", "answer", "my", "right", "correct", "one"))
_NO_NAME = frozenset(("it", "this", "that", "he", "she", "they", "there", "answer"))
_WORD = re.compile(r"\d+(?:[.,]\d+)*|[^\W\d_]+")
_WORKING = re.compile(r"[=+×÷*]|\d ?[-/x] ?\d")
_OPENERS = {
    "so",
    "thus",
    "hence",
    "then",
    "now",
    "therefore",
    "finally",
    "overall",
    "altogether",
    "i",
    "in",
    "we",
    "you",
}
_OPENERS |= {"yes", "no", "true", "false", "final", "total", "result", "about", "around", "just", "only", "maybe"}
LONGEST_NAME = 3
"""Words."""


def same_thing(first: str, second: str, asked: str) -> bool:
    """Also if one is a name that the question lacks, and the other a sentence that gives it."""
    short, long = sorted((core_of(first, asked), core_of(second, asked)), key=len)
    if (phrases.key(short) or short) == (phrases.key(long) or long):
        return True
    return is_name(short) and not is_name(long) and not phrases.tokens(asked).find(short) and points_to(long, short)


def differ_beside(a: str, first: Extracted, b: str, second: Extracted, asked: str) -> bool:
    """Whether the sentences around two answers each give a name or a number that the other and the question lack.

    With no gold answer to tell the kind, "3 May 2020" and "9 June 2020" are both read as the number 2020.
    """
    sides = [_around(a, first), _around(b, second)]
    known = {word.lower() for word in _WORD.findall(asked)} | _EMPTY | _NO_NAME | _OPENERS
    same_frame = [word.lower() for word in sides[0][1:]] == [word.lower() for word in sides[1][1:]]
    return all(
        any(
            (word[0].isdigit() or (word[0].isupper() and (place or same_frame)))
            and word.lower() not in known | {one.lower() for one in other}
            for place, word in enumerate(words)
        )
        for words, other in (sides, sides[::-1])
    )


def _around(text: str, found: Extracted) -> list[str]:
    """The other words of an answer's sentence; none if it shows working, or closes a longer argument."""
    if found.source == "boxed" or (found.source != "tag" and len(text) > 200):
        return []
    line = text.rfind("\n", 0, found.start) + 1
    start, stop = next(((a, b) for a, b in spans.sentences(text, line, len(text)) if b >= found.stop), (0, 0))
    rest = f"{text[start : found.start]} {text[found.stop : stop]}"
    return [] if _WORKING.search(rest) else _WORD.findall(rest)


def points_to(sentence: str, name: str) -> bool:
    return bool(texts.names(sentence, [Span(0, len(sentence), "tag")], name))


def is_name(answer: str) -> bool:
    return 0 < len(phrases.key(answer)) <= LONGEST_NAME and not re.search(r"\b(?:is|was|are|not|no)\b|n't", answer)


def core_of(answer: str, asked: str) -> str:
    """An answer without an opening hedge, or a predicate that only repeats the question: "Paris is the capital"."""
    hedge = _HEDGE.match(answer)
    answer = answer[hedge.end() if hedge else 0 :] or answer
    said, known = _SUBJECT.fullmatch(answer), {*phrases.tokens(asked).words, *_EMPTY}
    if said and said[1] not in _NO_NAME and not re.search(r"\b(?:not|no|never)\b", said[2]):
        subject, rest = (set(phrases.tokens(part).words) for part in said.groups())
        if rest <= known and not subject <= known:
            return said[1]
    return answer
