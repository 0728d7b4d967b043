"""The two sides of a comparison: telling a log from a model, and pairing the cases of two logs."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from mechdx.core.case import MEDIA, Case
from mechdx.core.errors import MechdxError
from mechdx.core.formatting import count
from mechdx.core.groups import medium_name
from mechdx.diagnosis import questions
from mechdx.grading import same_answer

Pairs = list[tuple[int, int]]

_FILES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet", ".xlsx", ".eval", ".gz")
_AGREEING = 0.8
"""The least share of matches with the same gold answer. With fewer, the key matches different questions."""


def is_log(side: Any) -> bool:
    """Return whether a side is a stored log: a file, a folder that holds no model, or cases in memory."""
    if not isinstance(side, str | os.PathLike):
        return not callable(side) and hasattr(side, "__len__")
    path = Path(side).expanduser()
    if os.path.isdir(path):
        return not any((path / name).exists() for name in ("config.json", "adapter_config.json"))
    return os.path.isfile(path) or path.suffix.lower() in _FILES


def _content(case: Case, question: Hashable = None) -> Hashable:
    """Return what a case asks, as a key. `question` stands for its prompt, if it is given."""
    media = (getattr(case, name) for name in MEDIA)
    return repr(
        (
            question or case.asked.strip(),
            case.options,
            [Path(medium).name if isinstance(medium, str) else medium_name(medium) for medium in media],
        )
    )


def _document(case: Case) -> Hashable:
    """Return an lm-eval case's task and document, as a key."""
    return (str(case.meta.get("task")), str(case.meta["doc_id"])) if "doc_id" in case.meta else None


def paired(first: Sequence[Case], second: Sequence[Case], caveats: list[str]) -> Pairs:
    """Return the positions of the cases that both have: by their prompts, by the questions in those, or by id."""

    def by(key: Callable[[Case], Hashable], doubtful: bool = False) -> Pairs:
        return _matched(first, second, map(key, first), map(key, second), doubtful)

    pairs = max(by(lambda case: (case.id, _content(case))), by(_content), key=len)
    numbered = all(str(case.id).isdigit() for case in (*first, *second))
    named = max(by(lambda case: case.id, doubtful=numbered), by(_document), key=len)
    caveat = None
    if 2 * len(pairs) < min(len(first), len(second)):
        keys = zip(_question_keys(first), _question_keys(second), strict=True)
        asked = max((_matched(first, second, *both, doubtful=True) for both in keys), key=len)
        if len(asked) > 2 * len(pairs) and asked != named:
            pairs = asked
            caveat = (
                "The prompts differ, so the cases were paired by their gold answers and their questions: what is left "
                "of a prompt without its worked examples, and without the text that all of its log's prompts share."
            )
    # Ids may be mere row numbers, so they serve only where the prompts were reworded, and do not contradict them.
    if 2 * len(pairs) < len(named) and 2 * len(set(pairs) & set(named)) >= len(pairs):
        pairs = named
        caveat = "The prompts differ, so the cases were paired by their ids."
    if not pairs:
        raise MechdxError("The two have no case in common: none has the same id or question, and the same answer.")
    if caveat:
        caveats.append(caveat)
    for name, cases in (("first", first), ("second", second)):
        if alone := len(cases) - len(pairs):
            caveats.append(f"Left out, with no counterpart: {count(alone, 'case')} of the {name}.")
    return pairs


def _question_keys(cases: Sequence[Case]) -> Iterator[list[Hashable]]:
    """Yield the cases' keys for each reading of their questions.

    A question that stands in two different prompts has none, since what was taken off may be what tells them apart.
    """
    prompts = [case.asked for case in cases]
    for reading in questions.readings(prompts):
        keys = [_content(case, words) if words else None for case, words in zip(cases, reading, strict=True)]
        sources = Counter(key for key, _ in set(zip(keys, prompts, strict=True)))
        yield [key if sources[key] == 1 else None for key in keys]


def _matched(
    first: Sequence[Case], second: Sequence[Case], keys: Iterable[Hashable], others: Iterable[Hashable], doubtful: bool
) -> Pairs:
    """Return the pairs with the same key and gold answer. A `doubtful` key gives none if the answers often differ."""
    in_second = _positions(others)
    pairs = [(position, in_second[name]) for name, position in _positions(keys).items() if name in in_second]
    agreeing = [(a, b) for a, b in pairs if _same_gold(first[a], second[b])]
    return [] if doubtful and len(agreeing) < _AGREEING * len(pairs) else agreeing


def _positions(keys: Iterable[Hashable]) -> dict[tuple[Hashable, int], int]:
    """Return the position of each case that has a key, by that key and how often it has occurred so far."""
    seen: Counter[Hashable] = Counter()
    positions = {}
    for position, name in enumerate(keys):
        if name is not None:
            seen[name] += 1
            positions[name, seen[name]] = position
    return positions


def _same_gold(case: Case, other: Case) -> bool:
    if case.expected is None or other.expected is None or case.expected == other.expected:
        return True
    return same_answer(str(case.expected), str(other.expected))
