"""Finding a phrase in a text, on word boundaries, in any script."""

import re
import unicodedata
from functools import lru_cache
from typing import NamedTuple

# Thai, Lao, Myanmar, Khmer, kana, Han and Hangul, whose particles attach to the word: each character is a token.
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\uf900-\ufaff"
MARKS = "\u0300-\u036f\u0591-\u05c7\u064b-\u065f\u0900-\u0963\u0966-\u0dff"
_UNSPACED_MARKS = (
    "\u0e31\u0e34-\u0e3a\u0e47-\u0e4e\u0eb1\u0eb4-\u0ebc\u0ec8-\u0ecd\u102b-\u103e\u17b4-\u17d3\u3099\u309a"
)
"""Vowel and tone marks, which belong to the character before them."""
_TOKEN = re.compile(
    rf"(?:(?<![\w)])-(?=\d))?(?:[^\W_{UNSPACED}]|[{MARKS}]|(?<=\d)[.,:/](?=\d)|(?<![\w.])\.(?=\d))++(?:\+\+|#(?!\w))?"
    r"|-(?:(?<=\b[A-FO]-)|(?<=\b[A-C]{2}-)|(?<=\b[A-C]{3}-))(?![\w-])"
    r"|[^\s.,;:!?'\"()\[\]{}*_`$#\\/\-—…。、「」«»¿¡।]"
    rf"[{_UNSPACED_MARKS}]*+"
)
"""A word or a number, with its inner marks; or else one symbol, or one character of a script without spaces.

The minus of a grade, a blood group or a credit rating, such as B-, is a symbol as its plus is.
"""
_LATIN_ACCENT = re.compile("(?<=[a-z])[\u0300-\u036f]++")
_GROUPED = re.compile(r"-?\d{1,3}(?:,\d{3})++(?:\.\d++)?")
_LAST_WORD = re.compile(r"([A-Za-z]{4,}+|(?<![\d,])\d{1,3}+(?![\d,]))[^A-Za-z\d]*+$")
_ARTICLES = ("the", "a", "an")


class Tokens(NamedTuple):
    """The words of a text, folded for comparison, and the range of each."""

    words: list[str]
    ranges: list[tuple[int, int]]

    def find(self, phrase: str) -> list[tuple[int, int]]:
        """Return the range of characters of each occurrence of a phrase."""
        wanted = list(key(phrase))
        size = len(wanted)
        if not wanted or wanted[0] not in self.words:
            return []
        return [
            (self.ranges[place][0], self.ranges[place + size - 1][1])
            for place, word in enumerate(self.words)
            if word == wanted[0] and self.words[place : place + size] == wanted
        ]


def tokens(text: str, start: int = 0, stop: int | None = None) -> Tokens:
    """Return the words of a range of a text."""
    matches = list(_TOKEN.finditer(text, start, len(text) if stop is None else stop))
    return Tokens([_fold(token[0]) for token in matches], [token.span() for token in matches])


@lru_cache(maxsize=4096)
def key(phrase: str) -> tuple[str, ...]:
    """Return what a phrase is compared by: its words, without case, Latin accents, punctuation or leading article."""
    words = tokens(phrase).words
    has_article = len(words) > 1 and words[0] in _ARTICLES and words[1].isalnum() and len(words[1]) > 1
    return tuple(words[1:] if has_article else words)


def may_hold(lowered: str, phrase: str) -> bool:
    """Return False if a text in lower case cannot hold the phrase. It is much quicker than `tokens`."""
    if not phrase or not (lowered.isascii() and phrase.isascii()):
        return bool(phrase)
    word = _LAST_WORD.search(phrase)
    return word is None or word[1].lower() in lowered


def _fold(word: str) -> str:
    if word.isascii():
        return word.replace(",", "") if "," in word and _GROUPED.fullmatch(word) else word.lower()
    return _LATIN_ACCENT.sub("", unicodedata.normalize("NFKD", word[:200]).casefold()) + word[200:]
