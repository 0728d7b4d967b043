"""What a failing reply lacks or has beside passing ones: a number of the question, or a phrase."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from fractions import Fraction
from typing import Literal

import numpy as np

from mechdx.analyzers.base.leads import DISTRACTED
from mechdx.core.evidence import Evidence
from mechdx.core.formatting import any_of
from mechdx.diagnosis.examples import TAIL, Example, numbers_in, value_of
from mechdx.diagnosis.hypotheses import evidence
from mechdx.diagnosis.hypotheses.how.relation import DESCRIPTIVE
from mechdx.diagnosis.hypotheses.rules import Hypothesis, Proposals, Rule
from mechdx.diagnosis.hypotheses.sample import Sample
from mechdx.grading import arithmetic, numbers, termination
from mechdx.stats.bootstrap import Floats

_TOKEN = re.compile(r"[^\W\d]+(?:'[a-z]+)?|[^\w\s.,]+|(\d[\d.,]*)")
_TELLING = re.compile(r"(?=.*\w{3})(?:\w\w.*)|[^\w\s]{2,}.*")
"""A phrase that a reader would recognise: it opens with a word, or with a mark such as ``` or ####."""
_END = 600
"""Phrases are looked for in this many characters at each end of a reply."""
_MOST_PHRASES = 4
_ALL = 0.95
_NONE = 0.03
"""The shares of the passing replies from which, and up to which, all or none of them count as having a phrase."""


def _used(text: str) -> set[float]:
    """Return the numbers that a working may be said to use. 0.2, 0.8 and 1.2 all use 20%, and 5 uses 1/5."""
    values = {abs(value) for value in numbers_in(text[-4 * TAIL :], in_words=True)}
    values |= {float(part) for fraction in re.findall(r"(\d{1,15})/(\d{1,15})", text) for part in fraction}
    values |= {float(digits) for digits in re.findall(r"(?<![\d.,])\d{1,15}(?![.,]?\d)", text)}
    forms = (form for value in values for form in (value, 100 * value, abs(100 - 100 * value), abs(100 - value)))
    return {round(form, 6) for form in (*forms, *(1 / value for value in values if value))}


def _operands(text: str) -> set[float]:
    """Return the numbers that a working calculates with. If it has no equation to tell by, that is all that it uses."""
    sides = [equation.left for equation in arithmetic.equations(text[-4 * TAIL :])]
    return _used(text) & _used("; ".join(sides)) if sides else _used(text)


def _numbers_of(sample: Sample, row: int, column: str | None, read: Callable[[str], set[float]]) -> set[float] | None:
    """Return the numbers of a column's worked solution, or with no column of the reply; None if there is no working."""
    example = sample.examples[row]
    if column is not None:
        return read(text) if isinstance(text := example.fields.get(column), str) else None
    shows_working = example.kind == "number" and len(re.findall(r"\d+", example.reply)) > 2
    return read(example.reply) if shows_working and example.numbers else None


def strays(sample: Sample, row: int, reference: str | None, needless: bool) -> list[float] | None:
    """Return the question's numbers that the working leaves out and any reference needs; or, `needless`, the reverse.

    One side has to calculate with a number that the other never mentions. To restate a number is not to need it.
    """
    given = list(dict.fromkeys(round(abs(number), 6) for number in sample.examples[row].numbers))
    has, lacks = (None, reference) if needless else (reference, None)
    needed = set(given) if reference is None else sample.kept(_numbers_of, row, has, _operands)
    mentioned = sample.kept(_numbers_of, row, lacks, _used)
    if needed is None or mentioned is None:
        return None
    return [number for number in given if number in needed and number not in mentioned]


class StrayNumber(Rule, frozen=True):
    """The working never uses a number of the question; or, `needless`, it uses one that the reference does not."""

    kind: Literal["stray_number"] = "stray_number"
    reference: str | None = None
    """A column of worked solutions."""
    needless: bool = False

    def marks(self, sample: Sample) -> Floats:
        found = (strays(sample, row, self.reference, self.needless) for row in range(len(sample)))
        return np.array([np.nan if numbers is None else bool(numbers) for numbers in found], float)

    def spans(self, sample: Sample, row: int) -> Iterable[Evidence]:
        example, stray = sample.examples[row], strays(sample, row, self.reference, self.needless) or ()
        asked, note = example.case.asked, "not needed" if self.needless else "never used"
        first = len(asked) - len(example.question)
        for number in (*numbers.in_digits(asked, first, len(asked)), *numbers.in_words(asked, first, len(asked))):
            if number.value is not None and any(abs(abs(number.value) - Fraction(value)) < 1e-6 for value in stray):
                yield Evidence("prompt", number.start, number.stop, note)


def reference_column(sample: Sample) -> str | None:
    """Return the column of worked solutions: texts with several numbers, of which the gold answer is one."""
    failures = [sample.examples[row] for row in np.flatnonzero(sample.failed)[:50]]
    for name in sample.columns:
        solved = sum(_solves(example, example.fields.get(name)) for example in failures)
        if failures and solved >= 0.8 * len(failures):
            return name
    return None


def _solves(example: Example, text: object) -> bool:
    if example.kind != "number" or not isinstance(text, str) or text == example.reply:
        return False
    found = numbers_in(text[-TAIL:])
    return len(found) > 2 and value_of(example.gold) in found[-3:]


def _tokens(text: str) -> list[str]:
    """Return a text's words and runs of marks in lower case, with # for a number."""
    return ["#" if match[1] else match[0] for match in _TOKEN.finditer(text.casefold().replace("’", "'"))]


def reply_phrases(sample: Sample) -> list[set[str] | None]:
    """Return each reply's runs of one to three words or marks, with # for a number; None for a case without one."""
    held: list[set[str] | None] = []
    for example in sample.examples:
        text = example.reply
        ends = [text] if len(text) <= 2 * _END else [text[:_END], text[-_END:]]
        parts = list(map(_tokens, ends))
        runs = (words[first : first + n] for words in parts for n in (1, 2, 3) for first in range(len(words) - n + 1))
        held.append(set(map(" ".join, runs)) if text.strip() else None)
    return held


class ReplyPhrase(Rule, frozen=True):
    """The reply has one of these phrases near its start or its end; or, `negated`, it has none there."""

    kind: Literal["reply_phrase"] = "reply_phrase"
    phrases: tuple[str, ...]
    negated: bool = False

    def marks(self, sample: Sample) -> Floats:
        held = sample.kept(reply_phrases)
        return np.array(
            [np.nan if runs is None else runs.isdisjoint(self.phrases) == self.negated for runs in held], float
        )

    def spans(self, sample: Sample, row: int) -> Iterable[Evidence]:
        if self.negated:
            return [Evidence("reply", stop=0, note=f"it lacks {any_of(self.phrases)}")]
        return evidence.phrases_in("reply", str(sample.examples[row].case.observed), self.phrases, _tokens)


class Declines(Rule, frozen=True):
    """Near its start or its end, the reply says that it cannot or will not answer."""

    kind: Literal["declines"] = "declines"

    def marks(self, sample: Sample) -> Floats:
        # A transcript or a translation may say "I don't know" because its gold does.
        replies = ("" if termination.declining(e.written_gold) else e.reply.replace("’", "'") for e in sample.examples)
        return np.array([bool(termination.declining(reply)) if reply else np.nan for reply in replies], float)

    def spans(self, sample: Sample, row: int) -> Iterable[Evidence]:
        example = sample.examples[row]
        shift = len(str(example.case.observed)) - len(example.reply)
        if where := termination.declining(example.reply.replace("’", "'")):
            yield Evidence("reply", shift + where[0], shift + where[1])


def propose(sample: Sample) -> Proposals:
    """Propose a number that goes unused, declining, a phrase that all passing replies have, and one that none has."""
    hypotheses = list(_stray_numbers(sample))
    if np.nansum(Declines().marks(sample)):
        clause = "the model declines: the reply says that it cannot or will not answer"
        where = "whose reply declines"
        hypotheses.append(
            Hypothesis(rule=Declines(), cause="the model gives up", clause=clause, where=where, floor=0.1)
        )
    tried = len(hypotheses)
    if sample.has_passes and sample.failed.any():
        phrase_hypotheses, n_phrases = _phrases(sample)
        hypotheses += phrase_hypotheses
        tried += n_phrases
    return Proposals(hypotheses, tried)


def _stray_numbers(sample: Sample) -> Iterator[Hypothesis]:
    if all(sample.kept(_numbers_of, row, None, _used) is None for row in range(len(sample))):
        return
    reference = sample.kept(reference_column)
    needs = f" and `{reference}` needs" if reference else ""
    yield Hypothesis(
        rule=StrayNumber(reference=reference),
        cause="a given number is left out",
        clause=f"the working leaves out a number that the question gives{needs}",
        where="whose working leaves such a number out",
        floor=0.1 if reference else 0.35,
    )
    if reference:
        yield Hypothesis(
            rule=StrayNumber(reference=reference, needless=True),
            cause=DISTRACTED,
            clause=f"the working uses a number of the question that `{reference}` does not need",
            where="whose working uses such a number",
            floor=0.2,
        )


def _phrases(sample: Sample) -> tuple[list[Hypothesis], int]:
    """Return the best phrase that failures lack and the best that they alone have, and how many were tried."""
    held = sample.kept(reply_phrases)
    passes, failures = (
        [row for row in np.flatnonzero(side).tolist() if held[row] is not None]
        for side in (~sample.failed, sample.failed)
    )
    in_passes, in_failures = (Counter(run for row in rows for run in held[row] or ()) for rows in (passes, failures))
    # An answer's own words are a matter for the relations of wrong answers.
    # Of JSON, those relations compare fields, so a value such as null is left to this rule and a field's name is not.
    texts = (e.gold if e.kind == "json" else f"{e.gold_key} {e.answer}" for e in sample.examples)
    answers = {token for text in texts for token in _tokens(text)}
    field_words = {t for e in sample.examples if e.kind == "json" for t in _tokens(e.gold) if t[0].isalpha()}
    marks = {mark for token in answers if not token[0].isalpha() for mark in token}
    fewest = max(4, len(failures) / 10)
    lacked = {run: len(failures) - in_failures[run] for run, n in in_passes.items() if n >= _ALL * len(passes)}
    added = {run: n for run, n in in_failures.items() if n >= fewest and in_passes[run] <= _NONE * len(passes)}
    hypotheses = []
    for negated, counts in ((True, lacked), (False, added)):
        runs = [run for run, n in counts.items() if n >= fewest]
        runs = [run for run in runs if any(t not in answers and t != "#" and set(t) - marks for t in run.split())]
        runs = [run for run in runs if _TELLING.fullmatch(run) and field_words.isdisjoint(run.split())]
        if not negated:
            runs = [run for run in runs if not _echoes_prompts(sample, run, failures)]
        if not runs or len(passes) < 5:
            continue
        chosen = [_fullest({run: counts[run] for run in runs})]
        while not negated and len(chosen) < _MOST_PHRASES:  # one thing can be said in several ways
            left = [held[row] or set() for row in failures if (held[row] or set()).isdisjoint(chosen)]
            more = {run: n for run in runs if (n := sum(run in phrases for phrases in left)) >= fewest}
            if not more:
                break
            chosen.append(_fullest(more))
        shown = any_of([run.replace("#", "<number>") for run in chosen])
        verb, how_many = ("lacks", "nearly every") if negated else ("says", "hardly any")
        hypotheses.append(
            Hypothesis(
                rule=ReplyPhrase(phrases=tuple(chosen), negated=negated),
                cause=f"the reply {verb} a phrase",
                clause=f"the reply {verb} {shown}, which {how_many} passing reply has",
                where=f"whose reply {verb} {shown}",
                weight=DESCRIPTIVE,
            )
        )
    return hypotheses, len(lacked) + sum(n >= fewest for n in in_failures.values())


def _fullest(counts: Mapping[str, int]) -> str:
    """Return the longest of the phrases that have nearly the highest count."""
    most = max(counts.values())
    return max((run for run, n in counts.items() if n >= 0.9 * most), key=lambda run: (len(run), run))


def _echoes_prompts(sample: Sample, run: str, rows: list[int]) -> bool:
    """Return whether most replies that have a phrase take its longest word from their prompts."""
    held, word = sample.kept(reply_phrases), max(run.split(), key=len)
    holders = [sample.examples[row] for row in rows if run in (held[row] or ())][:50]
    return 2 * sum(word in example.words for example in holders) > len(holders)
