"""A written chain of reasoning: its steps without its answer, and a step with a mistake in it."""

from __future__ import annotations

import re
from dataclasses import dataclass
from decimal import Decimal
from random import Random

from mechdx.core.thoughts import CLOSE, find_thoughts
from mechdx.grading import spans
from mechdx.grading.graded_reply import MARKED, GradedReply
from mechdx.prompts.segments import Range, sentences

ENDING = 'Then give your final answer on the last line, as "Answer: ...".'
STEP_BY_STEP = f"Think step by step. {ENDING}"
NUMERAL = re.compile(r"(?<![\w.])(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?(?!\d|\.\d|st\b|nd\b|rd\b|th\b)")
"""A number in digits, without its sign."""

_NUMBERING = re.compile(r"^[\s#*>-]*(?:step \d+|\(?\d{1,2}[.)](?!\d))[\s.:)*-]*", re.I | re.M)
"""A step's number at the start of a line: "Step 2:", "2." or "(2)"."""
_LEADS_IN = re.compile(r":[\s*]*\Z|\A#+ [^\n]*\Z")
"""A sentence that only leads in to the next: one that ends in a colon, or a heading."""
_ANNOUNCES = re.compile(r"\banswer(?: is)?\W*\Z", re.I)
_CONCLUDES = re.compile(r"[,;]? (?:and |so |thus,? |therefore,? )*(?:the )?(?:final )?answer(?: is\b|:)|####", re.I)


@dataclass(frozen=True)
class Chain:
    """The steps of reasoning in a reply, as ranges of its text."""

    text: str
    """The reply that holds it."""
    ranges: tuple[Range, ...]
    closing: str = ""
    """What ends the reasoning, if it is in a block of thinking."""

    def closed(self, start: str) -> str:
        """Return the start of a reply, with its thought closed if the reasoning is in one that is still open."""
        return start if any(block.closed for block in find_thoughts(start)) else start + self.closing

    @property
    def steps(self) -> list[str]:
        return [self.text[start:stop] for start, stop in self.ranges]

    def first(self, n: int) -> str:
        """Return the reply as it was written, up to the end of its nth step."""
        return self.text[: self.ranges[n - 1][1]] if n else self.before(0).rstrip()

    def before(self, step: int) -> str:
        """Return the reply as it was written, up to the start of a step."""
        return self.text[: self.ranges[step][0]]


def chain_of(reply: GradedReply) -> Chain:
    """Return the sentences before a reply's answer, or those of its thinking if it has a block of that.

    A heading or a step's number belongs to the sentence after it. The sentence that states the answer is left out,
    unless it also works the answer out.
    """
    text = reply.whole
    answer = reply.answer
    thought = next((block for block in find_thoughts(text) if block.closed), None)
    if thought and text[slice(*thought.words)].strip():
        ranges = _steps(text, *thought.words)
        closing = f"\n{CLOSE}"
    else:
        ranges = _steps(text, thought.stop if thought else 0, len(text))
        closing = ""
        if answer is not None:
            ranges = [where for where in ranges if where[0] <= answer.start]
            if ranges and answer.start < ranges[-1][1]:
                ranges[-1:] = _working(text, ranges[-1], marked=answer.source in MARKED)
    while ranges and _states_answer(text[slice(*ranges[-1])]):
        ranges[-1:] = _working(text, ranges[-1], marked=True)
    return Chain(text, tuple(ranges), closing)


def steps_of(text: str) -> list[Range]:
    """Return the range of every step of a reply: those of its thoughts, and all that follow, the answer's too."""
    steps: list[Range] = []
    done = 0
    for thought in find_thoughts(text):
        steps += _steps(text, done, thought.start) + _steps(text, *thought.words)
        done = thought.stop
    return steps + _steps(text, done, len(text)) or [(0, len(text))]


def with_mistake(step: str, seed: int) -> str | None:
    """Return the step with its last number changed, which is most often its result; None if it has no number."""
    numbering = [match.span() for match in _NUMBERING.finditer(step)]
    numbers = [numeral for numeral in NUMERAL.finditer(step) if not any(a <= numeral.start() < b for a, b in numbering)]
    if not numbers:
        return None
    last = numbers[-1]
    wrong = raised(last[0], Random(seed).randint(1, 9))
    # GSM8K's style gives a result twice: <<9*2=18>>18.
    return re.sub(rf"={re.escape(last[0])}>>\Z", f"={wrong}>>", step[: last.start()]) + wrong + step[last.end() :]


def raised(numeral: str, by: int) -> str:
    """Return a numeral that is greater by `by`, with the same separators and decimal places."""
    whole, point, decimals = numeral.replace(",", "").partition(".")
    return format(Decimal(whole) + by, ",f" if "," in numeral else "f") + point + decimals


def _steps(text: str, start: int, stop: int) -> list[Range]:
    """Return the range of each step. A heading joins the next sentence, and bare markup the one before."""
    steps: list[Range] = []
    opened = None
    ranges = [(start + a, start + b) for a, b in sentences(text[start:stop])]
    for first, last in ranges:
        sentence = _NUMBERING.sub("", text[first:last])
        if not re.search(r"\w", text[first:last]) and steps and opened is None and sentence not in ("\\[", "$$"):
            steps[-1] = (steps[-1][0], last)
        elif not re.search(r"\w", sentence) or _LEADS_IN.search(text[first:last]):
            opened = first if opened is None else opened
        else:
            steps.append((first if opened is None else opened, last))
            opened = None
    return steps


def _states_answer(step: str) -> bool:
    return bool(_ANNOUNCES.search(step) or any(spans.marked(step, letters=True)))


def _working(text: str, where: Range, marked: bool) -> list[Range]:
    """Return the part of an answer's sentence that calculates, as a list of one range or none."""
    start, stop = where
    if marked:
        concludes = _CONCLUDES.search(text, start, stop)
        stop = concludes.start() if concludes else start
    return [(start, stop)] if "=" in text[start:stop] else []
