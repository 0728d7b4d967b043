"""A graded case as hypotheses read it: its gold answer, its reply's answer and its metadata, each parsed once."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from os.path import commonprefix
from typing import Any

from mechdx.agents.rendering import trajectory_of
from mechdx.core.case import Case, Label
from mechdx.core.errors import CaseError, first_line
from mechdx.core.formatting import count
from mechdx.core.trajectory import Trajectory
from mechdx.diagnosis import written
from mechdx.diagnosis.columns import Value, atoms, flattened, level_of
from mechdx.diagnosis.implied_options import implied_options
from mechdx.grading import Extracted, extract, gold_answers, numbers, phrases
from mechdx.grading.graders import reply_after_thinking
from mechdx.grading.normalization import plain
from mechdx.media.images import Appearance, appearance
from mechdx.media.items import items_of
from mechdx.prompts.multiple_choice import Block, find_block, with_options
from mechdx.readers.column_names import PASSAGE_NAMES, normal_name

TAIL = 3000
"""Only this many characters at the end of a prompt are searched for numbers and phrases."""
Features = Mapping[str, Callable[[Case], Any]]
"""The user's own functions of a case, by name."""
_LARGEST = 1e30
_LONGEST_VALUE = 40
"""A longer gold answer that is no text is a worked solution, of which only the value counts."""


@dataclass(eq=False)
class Example:
    """A case, with what is read from it on first use."""

    case: Case
    question: str
    """What the case asks, without the opening lines that all cases share, such as worked examples."""
    fields: dict[str, Value]
    """Its flattened metadata, and the values of the user's features."""
    neighbours: tuple[str, str] = ("", "")
    """The gold answers of the cases before and after it, in the order in which they were given."""

    @cached_property
    def _offered(self) -> Case:
        with suppress(CaseError):
            return with_options(self.case)
        return self.case

    @cached_property
    def _listed(self) -> dict[str, str]:
        with suppress(CaseError):
            return dict(gold_answers.read_options(self._offered.options) or {})
        return {}

    @cached_property
    def options(self) -> dict[str, str]:
        """The options' texts by label; empty unless the case is a choice between texts."""
        return self._listed or implied_options(self.gold, self.case.asked, self.fields)

    @cached_property
    def _block(self) -> Block | None:
        return find_block(self.question, self._listed) if self._listed else None

    @cached_property
    def stem(self) -> str:
        """The question without its list of options."""
        return self.question[: self._block.start] if self._block else self.question

    @cached_property
    def around_options(self) -> str:
        """The question without its list of options, but with what follows that."""
        return f"{self.stem}\n{self.question[self._block.ranges[-1][1] :]}" if self._block else self.question

    @cached_property
    def accepted(self) -> list[gold_answers.Gold] | gold_answers.Rubric:
        """The gold answer's aliases, or its rubric."""
        with suppress(CaseError):
            return gold_answers.read_gold(self.case.expected, self._listed or None)
        return []

    @cached_property
    def _gold(self) -> gold_answers.Gold:
        return self.accepted[0] if isinstance(self.accepted, list) and self.accepted else gold_answers.Gold("text", "")

    @cached_property
    def kind(self) -> str:
        """The type of the gold answer, as the grader names it; empty if there is none."""
        if not self._gold.text:
            return ""
        return "choice" if self.options and not self._listed else self._gold.kind

    @cached_property
    def gold(self) -> str:
        """The gold answer, spelled as `answer` is; empty if there is none."""
        return _key(self._gold.text) if self._gold.kind == "text" else self._gold.text

    @cached_property
    def written_gold(self) -> str:
        """The gold answer as it is written. Of several texts, it is the one that the reply gives, if any."""
        if self.kind == "text" and self.extracted and isinstance(self.accepted, list):
            given = (alias.text for alias in self.accepted if _key(alias.text) == _key(self.extracted.text))
            return next(given, self._gold.text)
        expected = self.case.expected
        if self.kind in ("number", "date") and isinstance(expected, str) and len(expected) <= _LONGEST_VALUE:
            return self._gold.text if re.search(r"[\n#\\\[]", expected) else plain(expected).strip()
        return self._gold.text

    @cached_property
    def is_passage(self) -> bool:
        """Whether the gold answer is running text, such as a transcript, and not a name or a label."""
        return self.kind == "text" and written.is_passage(self.written_gold)

    @cached_property
    def gold_key(self) -> str:
        """The gold answer in a form that does not change with the order of the options."""
        return level_of(self.options.get(self.gold) or self.gold or self.case.expected or "")

    @cached_property
    def reply(self) -> str:
        """The reply, without the model's thinking."""
        return reply_after_thinking(str(self.case.observed or ""))

    @cached_property
    def extracted(self) -> Extracted | None:
        """The reply's answer, if it has one of the gold answer's type."""
        if not self.kind or self.case.observed is None:
            return None
        with suppress(CaseError):
            return extract(str(self.case.observed), self.case.expected, self._offered.options)
        return None

    @cached_property
    def answer(self) -> str:
        """The reply's answer, normalised; empty if it has none."""
        if self._gold.kind == "text":
            return _key(self.written_answer)
        return self.extracted.text if self.extracted else ""

    @cached_property
    def written_answer(self) -> str:
        """The reply's answer, spelled as `written_gold` is and with its extent; empty if it has none."""
        if not self.kind or self.case.observed is None:
            return ""
        gold, observed = self.written_gold, str(self.case.observed)
        if self._gold.kind == "text":
            fails = self.case.label == Label.FAIL
            return written.answer_in_words(gold, observed, self.extracted, is_list=bool(self._gold.items), fails=fails)
        if self.extracted and self.kind in ("number", "date"):
            return written.answer_with_unit(gold, observed, self.extracted)
        if self.extracted and self.kind == "math":
            return plain(observed)[self.extracted.start : self.extracted.stop]
        return self.answer

    @cached_property
    def words(self) -> list[str]:
        """The words of the question's stem, folded for comparison."""
        return phrases.tokens(self.stem[-10 * TAIL :]).words

    @cached_property
    def subject_place(self) -> int | None:
        """Where in `words` the name that the question ends on is first mentioned; None unless it is twice."""
        names = re.findall(r"(?<=[\w,] )[A-Z][a-z]+(?: \d+)?", self.stem[-120:])
        places = places_of(list(phrases.key(names[-1])), self.words) if names else []
        return places[0] if len(places) > 1 else None

    @cached_property
    def numbers(self) -> list[float]:
        """The numbers that the question's stem writes in digits, in order; or if it has none, those that it spells."""
        return numbers_in(self.stem[-TAIL:]) or numbers_in(self.stem[-TAIL:], in_words=True)

    @cached_property
    def passages(self) -> str:
        """The texts that the answer is to be found in: the case's `context`, and columns named as retrieved ones."""
        fields = flattened({"context": self.case.context}) | self.fields
        named = (value for name, value in fields.items() if normal_name(name.partition(".")[0]) in PASSAGE_NAMES)
        return "\n".join(atom for value in named for atom in atoms(value) if isinstance(atom, str))

    @cached_property
    def appearance(self) -> Appearance | None:
        """How the case's first image looks; None if it has none that can be read."""
        with suppress(Exception):  # a decoder may raise anything
            return next(map(appearance, items_of("image", self.case.image)), None)
        return None

    @cached_property
    def trajectory(self) -> Trajectory | None:
        with suppress(CaseError):
            return None if self.case.trajectory is None else trajectory_of(self.case)
        return None


def _key(text: str) -> str:
    """Return what a text is compared by."""
    return " ".join(phrases.key(text))


def places_of(phrase: list[str], words: list[str]) -> list[int]:
    """Return each place in `words` at which a phrase starts; none for an empty one."""
    return [
        at for at, word in enumerate(words) if phrase and word == phrase[0] and words[at : at + len(phrase)] == phrase
    ]


def numbers_in(text: str, *, in_words: bool = False) -> list[float]:
    """Return the numbers that a text writes in digits, and with `in_words` those that it spells out too."""
    found = list(numbers.in_digits(text, 0, len(text)))
    if in_words:
        found += numbers.in_words(text, 0, len(text))
    return [float(number.value) for number in found if number.value is not None and abs(number.value) < _LARGEST]


@lru_cache(maxsize=2**16)
def value_of(text: str) -> float | None:
    """Return the number that a whole text spells, or None."""
    if re.fullmatch(r"-?[0-9]{1,29}", text):
        return float(text)
    number = numbers.parse(text) if len(text) <= 60 else None
    return float(number.value) if number and number.value is not None and abs(number.value) < _LARGEST else None


def read_examples(cases: Sequence[Case], features: Features, caveats: list[str]) -> list[Example]:
    """Return an example for each case. A feature that raises has no value for that case, and gets a caveat."""
    asked = [case.asked for case in cases]
    shared = commonprefix(asked).rfind("\n") + 1 if len(set(asked)) > 1 else 0
    examples = [Example(case, case.asked[shared:], flattened(case.meta)) for case in cases]
    golds = ["", *(example.gold for example in examples), ""]
    for example, before, after in zip(examples, golds, golds[2:], strict=False):
        example.neighbours = (before, after)
    for name, feature in features.items():
        errors = []
        for example in examples:
            example.fields.pop(name, None)
            try:
                example.fields |= flattened({name: feature(replace(example.case, label=None))})
            except Exception as error:
                errors.append(f"{example.case.id}: {first_line(error)}")
        if errors:
            caveats.append(
                f"The feature `{name}` raised an error on {count(len(errors), 'case')}, first on {errors[0]}"
            )
    return examples
