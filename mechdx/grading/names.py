"""Whether two worded answers name the same thing, judged by the question and never by the gold answer."""

import re

from mechdx.grading import phrases, texts
from mechdx.grading.spans import Span

_HEDGE = re.compile(
    r"(?:(?:i (?:think|believe|guess|would say)|i'd say|definitely|probably|clearly|surely|maybe|perhaps|obviously"
    r"|of course|well|hmm+|it's|it is|that's|that)\b[ ,:]*+)*+"
)
_SUBJECT = re.compile(r"((?:\S++ ){0,3}?\S++) (?:is|are|was|were) (.+)")
_EMPTY = frozenset(("the", "a", "an", "of", "its", "it", "answer", "my", "right", "correct", "one"))
_NO_NAME = frozenset(("it", "this", "that", "he", "she", "they", "there", "answer"))
LONGEST_NAME = 3
"""Words."""


def same_thing(first: str, second: str, asked: str) -> bool:
    """Also if one is a name that the question lacks, and the other a sentence that gives it."""
    short, long = sorted((core_of(first, asked), core_of(second, asked)), key=len)
    if (phrases.key(short) or short) == (phrases.key(long) or long):
        return True
    return is_name(short) and not is_name(long) and not phrases.tokens(asked).find(short) and points_to(long, short)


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
