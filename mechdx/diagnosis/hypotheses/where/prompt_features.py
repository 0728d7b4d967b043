"""Numbers that are computed from a case's prompt, image, passages and gold answer. None looks at the reply."""

from __future__ import annotations

import re
from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

from mechdx.core.case import aliases
from mechdx.core.evidence import Evidence
from mechdx.diagnosis.examples import TAIL, Example, places_of, value_of
from mechdx.diagnosis.latin_languages import LANGUAGES, language_of
from mechdx.grading import phrases, termination
from mechdx.prompts.segments import sentences

RETRIEVAL = "the retrieval of the answer"
_LONGEST_GOLD = 8
"""In words. A longer answer is not something that a prompt mentions."""
_NEGATION = re.compile(r"\b(?:not|no|never|none|neither|nor|without|except|cannot|false|incorrect)\b|n['’]t\b", re.I)
_OPERATOR = re.compile(r"(?<=[\d)] )[-+*/×÷^](?= )|(?<=[\d)])[+*×÷^](?=[\d(])")
_OTHER_SCRIPT = re.compile(r"[^\W\d_\x00-\u024f]")
_ACCENTED = re.compile(r"[\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u024f]")


class PromptFeature(NamedTuple):
    """A number for each case, or None where it has no meaning."""

    measure: Callable[[Example], float | None]
    where: str
    """Completes "cases ...", with a bound such as "8 or more" in place of {}."""
    weight: float = 0.5
    is_magnitude: bool = False
    """Whether it is cut at powers of ten."""
    some: str = ""
    none: str = ""
    """These take the place of `where` for "1 or more" and for "under 1"."""
    unit: str = ""
    topic: str = ""
    """What it measures, if other features measure that too. Only the best of them is proposed."""
    pattern: re.Pattern[str] | str | None = None
    """What it counts, if it counts a pattern."""

    def spans(self, example: Example) -> list[Evidence]:
        """Return what is counted in a case, or else a note that gives its value."""
        text, end = example.stem[-TAIL:], len(example.case.asked) - len(example.question) + len(example.stem)
        if self.pattern is not None and (matches := list(re.finditer(self.pattern, text))):
            shift = end - len(text)
            return [Evidence("prompt", shift + match.start(), shift + match.end()) for match in matches]
        value = self.measure(example) or 0
        counted = self.where.format(f"{value:,g}{self.unit}")
        where = (counted or self.some) if value else (self.none or counted)
        return [Evidence("prompt", stop=0, note=re.sub("^whose", "its", where).removeprefix("where "))]


def _counted(pattern: re.Pattern[str] | str, singular: str, plural: str) -> PromptFeature:
    """Return the feature that counts a pattern in the question."""
    return PromptFeature(
        lambda example: len(re.findall(pattern, example.stem[-TAIL:])),
        f"whose prompt has {{}} {plural}",
        some=f"whose prompt has {singular}",
        none=f"whose prompt has no {plural}",
        pattern=pattern,
    )


def _depth(example: Example) -> float:
    steps = (1 if bracket in "([{" else -1 for bracket in re.findall(r"[()\[\]{}]", example.stem[-TAIL:]))
    return max(accumulate(steps), default=0)


def _gold_words(example: Example) -> list[str]:
    """Return the words of a gold answer that a text could mention; none for any other."""
    gold = list(phrases.key(example.options.get(example.gold, example.gold)))
    return gold if len(gold) <= _LONGEST_GOLD and example.kind != "yes_no" else []


def _gold_place(example: Example) -> float | None:
    """Return how far into the question the gold answer first stands, in percent; None if it is not there."""
    places = places_of(_gold_words(example), example.words)
    return 100 * places[0] // len(example.words) if places else None


def _gold_in_passages(example: Example) -> bool | None:
    """Return whether the passages mention the gold answer, by any of its aliases; None if there is nothing to seek."""
    if not (example.passages and (gold := _gold_words(example))):
        return None
    words = phrases.tokens(example.passages).words
    others = [] if example.options else [list(phrases.key(alias)) for alias in aliases(example.case.expected)]
    return any(places_of(spelling, words) for spelling in (gold, *others))


def _of_image(name: str, where: str, unit: str = "%") -> PromptFeature:
    """Return the feature that is one field of an image's `Appearance`."""
    return PromptFeature(lambda example: getattr(example.appearance, name, None), where, 0.7, unit=unit)


def _overlap(example: Example) -> float | None:
    """Return the percentage of the last sentence's words that stand earlier in the question too."""
    parts = sentences(text := example.stem[-TAIL:])
    if len(parts) < 2:
        return None
    earlier, last = (set(phrases.tokens(text, *part).words) for part in ((0, parts[-1][0]), parts[-1]))
    return 100 * len(last & earlier) // len(last) if last else None


def _gold_value(example: Example) -> float | None:
    return value_of(example.gold) if example.kind == "number" else None


def _gold_is(test: Callable[[float], bool], some: str, none: str) -> PromptFeature:
    """Return the feature that is 1 where a numeric gold answer passes a test."""
    return PromptFeature(
        lambda example: None if (value := _gold_value(example)) is None else test(value),
        "",
        0.7,
        some=f"whose right answer is {some}",
        none=f"whose right answer is {none}",
    )


def _written_in(name: str) -> PromptFeature:
    """Return the feature that is 1 where the question is in a language, and 0 where it is in another known one."""
    return PromptFeature(
        lambda example: None if (language := language_of(tuple(example.words[-100:]))) is None else language == name,
        "",
        0.75,
        some=f"whose prompt reads as {name}",
        none=f"whose prompt is in another language than {name}",
        topic="language",
    )


PROMPT_FEATURES = {
    "length": PromptFeature(
        lambda example: len(termination.units(example.case.asked)), "whose prompt has {} words", weight=0.3
    ),
    "sentences": PromptFeature(
        lambda example: len(sentences(example.stem[-TAIL:])), "whose prompt has {} sentences", weight=0.3
    ),
    "turns": PromptFeature(
        lambda example: 1 if isinstance(example.case.prompt, str) else len(example.case.prompt),
        "whose conversation has {} messages",
    ),
    "the count of numbers": PromptFeature(
        lambda example: len(example.numbers),
        "whose prompt has {} numbers",
        0.4,
        some="whose prompt has a number",
        none="whose prompt has no numbers",
    ),
    "the size of numbers": PromptFeature(
        lambda example: max(map(abs, example.numbers), default=None),
        "where the prompt's largest number is {}",
        0.7,
        is_magnitude=True,
    ),
    "negative numbers": _counted(r"(?<![\w)])-\d", "a negative number", "negative numbers"),
    "fractions": _counted(r"\d[./]\d|%", "a decimal, fraction or percentage", "decimals, fractions or percentages"),
    "operators": _counted(_OPERATOR, "an arithmetic operator", "arithmetic operators"),
    "nesting": PromptFeature(
        _depth,
        "whose brackets are nested {} deep",
        some="whose prompt has brackets",
        none="whose prompt has no brackets",
    ),
    "negations": _counted(_NEGATION, "a negation", "negations")._replace(weight=0.7),
    "script": _counted(_OTHER_SCRIPT, "letters of another script than Latin", "letters of other scripts than Latin"),
    "accents": _counted(_ACCENTED, "accented letters", "accented letters"),
    **{name: _written_in(name) for name in LANGUAGES},
    "capitals": _counted(r"\b[A-Z]{3,}\b", "a word in capitals", "words in capitals"),
    "code": _counted(r"```\w*\n[^`]", "a block of code", "blocks of code"),
    "overlap": PromptFeature(
        _overlap, "whose last sentence takes {} of its words from earlier in the prompt", 0.3, unit="%"
    ),
    "options": PromptFeature(lambda example: len(example.options) or None, "with {} options"),
    "the size of the answer": PromptFeature(_gold_value, "whose right answer is {}", 0.6, is_magnitude=True),
    "the sign of the answer": _gold_is(lambda value: value < 0, "negative", "not negative"),
    "whole answers": _gold_is(lambda value: not value.is_integer(), "not a whole number", "a whole number"),
    "the length of the answer": PromptFeature(
        lambda example: len(example.gold.split()) if example.kind in ("text", "list", "symbols") else None,
        "whose right answer has {} words or items",
    ),
    "the place of the answer": PromptFeature(
        _gold_place, "whose right answer first stands {} of the way through the prompt", 0.8, unit="%"
    ),
    "the presence of the answer": PromptFeature(
        lambda example: _gold_place(example) is not None if example.kind == "text" else None,
        "",
        0.8,
        some="whose right answer stands in the prompt",
        none="whose right answer is not in the prompt",
    ),
    RETRIEVAL: PromptFeature(
        _gold_in_passages,
        "",
        0.85,
        some="whose passages mention the right answer",
        none="whose passages do not mention the right answer",
    ),
    "brightness": _of_image("brightness", "whose image has a brightness of {}"),
    "contrast": _of_image("contrast", "whose image has a contrast of {}"),
    "saturation": _of_image("saturation", "whose image has a colour saturation of {}"),
    "the size of the image": _of_image("shorter_side", "whose image has a shorter side of {} pixels", unit=""),
}
