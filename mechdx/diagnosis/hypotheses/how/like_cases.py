"""The templates and column values that part a log into tasks, and the cases that share a task's labels."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from dataclasses import dataclass

from pydantic import BaseModel

from mechdx.core.case import texts_of
from mechdx.diagnosis.examples import Example
from mechdx.diagnosis.hypotheses.sample import Sample
from mechdx.grading import phrases

_FEWEST_CASES = 5
_RAREST = 0.03
_END = 30
"""A template's phrases are looked for in this many words at each end of a prompt."""
_MOST_SCOPES = 200
_MOST_LABELS = 20
_CASES_A_LABEL = 3
"""With fewer cases for each gold answer, the answers are open and no set of labels."""


class Scope(BaseModel, frozen=True, extra="forbid"):
    """The cases with one value of a column; or, without a column, those whose prompt has a phrase of a template."""

    column: str | None = None
    level: str

    def rows(self, sample: Sample) -> list[int]:
        by_level = sample.kept(_rows_by_phrase) if self.column is None else sample.column(self.column).rows_of
        return by_level.get(self.level, [])


@dataclass(frozen=True, eq=False)
class LikeCases:
    """Cases with one type of gold answer and, in a log that mixes tasks, one set of labels."""

    rows: list[int]


def _template_phrases(example: Example) -> list[str]:
    """Return the runs of three words near the ends of a prompt and its system message, and its first and last word."""
    ends = [example.words[:_END], example.words[-_END:]]
    if not isinstance(prompt := example.case.text_prompt, str) and prompt[0].get("role") == "system":
        ends.append(phrases.tokens(" ".join(texts_of(prompt[0]))[:300]).words)
    ends = [["#" if re.match(r"-?\d", word) else word for word in words] for words in ends]
    runs = [" ".join(words[at : at + 3]) for words in ends for at in range(len(words) - 2)]
    return list(dict.fromkeys([*runs, *(f"{word} …" for word in ends[0][:1]), *(f"… {word}" for word in ends[1][-1:])]))


def _rows_by_phrase(sample: Sample) -> dict[str, list[int]]:
    rows: defaultdict[str, list[int]] = defaultdict(list)
    for row, example in enumerate(sample.examples):
        for phrase in _template_phrases(example):
            rows[phrase].append(row)
    return dict(rows)


def scopes(sample: Sample) -> dict[Scope, list[int]]:
    """Return the rows of the commoner column values and template phrases, the largest first."""
    fewest = max(_FEWEST_CASES, _RAREST * len(sample))
    levels: dict[str | None, dict[str, list[int]]] = {
        name: column.rows_of for name, column in sample.columns.items() if not (column.is_list or column.is_prose)
    }
    # Of phrases that mark the same cases, the longest tells a reader most.
    by_length = sorted(sample.kept(_rows_by_phrase).items(), key=lambda entry: len(entry[0]))
    distinct = {tuple(rows): phrase for phrase, rows in by_length if len(rows) >= fewest}
    levels[None] = {phrase: list(rows) for rows, phrase in distinct.items()}
    found = [
        (Scope(column=name, level=level), rows)
        for name, by_level in levels.items()
        for level, rows in by_level.items()
        if fewest <= len(rows) <= len(sample) - fewest
    ]
    return dict(sorted(found, key=lambda entry: -len(entry[1]))[:_MOST_SCOPES])


def _tasks(sample: Sample, rows: list[int]) -> list[list[int]]:
    """Return the scopes among `rows` that have labels of their own, from the fewest labels to the most.

    Such a scope lacks many of the log's gold answers, and its wrong answers keep to those that it has.
    """
    golds, wrong, among = Counter(sample.examples[row].gold for row in rows), set(sample.wrong), set(rows)
    tasks = []
    for scope_rows in sample.kept(scopes).values():
        inside = [row for row in scope_rows if row in among]
        labels = {sample.examples[row].gold for row in inside}
        if len(labels) < 2 or len(inside) < _CASES_A_LABEL * len(labels):
            continue
        answers = [sample.examples[row].answer for row in inside if row in wrong]
        is_narrower = (sum(golds[label] for label in labels) / len(rows)) ** len(inside) < 1e-3
        is_closed = len(set(answers)) > 1 and sum(answer in labels for answer in answers) >= 0.8 * len(answers)
        # A column that records the answer, or the kind of error, has values that only failures have.
        if is_narrower and is_closed and (len(answers) < len(inside) or not sample.has_passes):
            tasks.append((len(labels), inside))
    return [inside for _, inside in sorted(tasks, key=lambda task: task[0])]


def like_cases(sample: Sample) -> dict[int, LikeCases]:
    """Return the cases that are like each, by row. Chance deals out answers within these."""
    by_kind: defaultdict[str, list[int]] = defaultdict(list)
    for row, example in enumerate(sample.examples):
        by_kind[example.kind].append(row)
    found: dict[int, LikeCases] = {}
    for kind, rows in by_kind.items():
        for inside in _tasks(sample, rows) if kind else ():
            found = dict.fromkeys(inside, LikeCases(inside)) | found
        rest = [row for row in rows if row not in found]
        found |= dict.fromkeys(rest, LikeCases(rest if len(rest) >= _FEWEST_CASES else rows))
    return found


def labels_of(sample: Sample, like: LikeCases) -> set[str]:
    """Return the gold answers of like cases, if they are a small set of labels."""
    golds = {sample.examples[row].gold for row in like.rows}
    return golds if len(golds) <= min(_MOST_LABELS, len(like.rows) / _CASES_A_LABEL) else set()
