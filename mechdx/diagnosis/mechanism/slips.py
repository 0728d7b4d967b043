"""Places in a chain of reasoning at which one token can be traced: the result of an equation, true or false."""

from __future__ import annotations

import re
from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction
from os.path import commonprefix
from typing import NamedTuple

from mechdx.core.thoughts import OPEN, find_thoughts
from mechdx.grading.arithmetic import CALCULATOR, Equation, equations, written
from mechdx.grading.normalization import plain
from mechdx.prompts.chain_of_thought import NUMERAL

_RESULT = re.compile(
    rf"(?:[=≈]|>>|equals?(?: to)?|\\approx)(?:[\s$€£*{{(]|\\\$|\\[a-z]+\{{)*(?P<value>-?{NUMERAL.pattern})"
)
"""A number that follows an equals sign or a calculator's note, past any currency sign and markup."""
_NEXT_WORDS = re.compile(r"\S*\s*\S*")


class Slip(NamedTuple):
    """A place in a reply, with what stands there and what should. In a true equation the two are the same."""

    start: int
    written: str
    right: str

    def answers(self, reply: str) -> tuple[str, str]:
        """Return the right and the written text. If one begins the other, as 42 does 420, both go on as the reply."""
        if not (self.right.startswith(self.written) or self.written.startswith(self.right)):
            return self.right, self.written
        following = _NEXT_WORDS.match(reply, self.start + len(self.written))
        ending = (following[0] if following else "").rstrip(" ") or "\n"
        return self.right + ending, self.written + ending


def with_thought_opened(reply: str) -> str:
    """Return a reply with the opening of its thought, which logs lack where the chat template wrote it."""
    is_unopened = any(thought.words[0] == 0 for thought in find_thoughts(reply))
    return f"{OPEN}\n{reply.lstrip()}" if is_unopened else reply


def equations_between(reply: str, start: int, stop: int) -> list[Equation]:
    """Return the equations of a reply, thoughts included, that end after `start` and begin before `stop`."""
    return [equation for equation in equations(reply) if start < equation.stop and equation.start < stop]


def first_false(reply: str, steps: Sequence[Equation]) -> Slip | None:
    """Return the result of the first false equation that no later one puts right, if that is a single number."""
    for index, equation in enumerate(steps):
        redone = any(later.holds and later.program == equation.program for later in steps[index + 1 :])
        if not (equation.holds or redone):
            return _result_of(reply, equation)
    return None


def middle_true(reply: str, steps: Sequence[Equation]) -> Slip | None:
    """Return the result of the true equation in the middle of a chain."""
    results = [result for equation in steps if equation.holds and (result := _result_of(reply, equation))]
    return results[len(results) // 2] if results else None


def _result_of(reply: str, equation: Equation) -> Slip | None:
    """Return the first place at which an equation's result is written, which may be in a calculator's note.

    There is none if the note calculates something else, since the slip is then in its formula.
    """
    notes = CALCULATOR.findall(reply, equation.start, equation.stop)
    if not equation.holds and any(inner.exact != equation.exact for note in notes for inner in equations(note)):
        return None
    for match in _RESULT.finditer(plain(reply[: equation.stop]), equation.start):
        if Fraction(Decimal(match["value"].replace(",", ""))) == equation.stated:
            value = reply[slice(*match.span("value"))]
            return Slip(match.start("value"), value, value if equation.holds else _like(equation.exact, match["value"]))
    return None


def _like(value: Fraction, numeral: str) -> str:
    """Return a value with at least a numeral's decimal places, spelt so as to follow that numeral furthest.

    The two then part where the numeral can no longer be the value, and not at a comma that may be left out.
    """
    exact = Decimal(written(value))
    places = len(numeral.partition(".")[2])
    needed = -int(exact.as_tuple().exponent) if Fraction(exact) == value else 2
    separators = (",", "") if "," in numeral else ("", ",")
    spellings = [format(exact, f"{separator}.{max(places, needed)}f") for separator in separators]
    return max(spellings, key=lambda spelling: len(commonprefix([spelling, numeral])))
