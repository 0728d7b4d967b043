"""Wrong JSON answers: fields that hold each other's values."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from itertools import combinations

from mechdx.core.formatting import shortened
from mechdx.core.json_text import parsed
from mechdx.diagnosis.columns import flattened, level_of
from mechdx.diagnosis.hypotheses.how.relation import DEALT, Meaning, Relation, Trait
from mechdx.diagnosis.hypotheses.sample import Sample

_MOST_WRONG = 12
"""An answer with more wrong fields is not searched for swaps."""


@lru_cache(maxsize=4096)
def fields_of(answer: str) -> dict[str, str]:
    """Return what each field of a JSON answer is compared by, under its dotted name."""
    return {name[1:]: level_of(value) for name, value in flattened({"": parsed(answer)}).items() if name}


def _swaps(sample: Sample, row: int, answer: str) -> Iterator[Trait]:
    gold, given = fields_of(sample.examples[row].gold), fields_of(answer)
    wrong = sorted(name for name, value in gold.items() if given.get(name, value) != value)
    for first, second in combinations(wrong, 2) if len(wrong) <= _MOST_WRONG else ():
        if (given[first], given[second]) == (gold[second], gold[first]):
            yield ("swapped", first, second)
            yield ("swapped",)


def _values(sample: Sample) -> dict[str, list[str]]:
    """Return the values that each field has, in the gold answers and in the wrong ones."""
    values: defaultdict[str, list[str]] = defaultdict(list)
    for example in sample.examples:
        for answer in (example.gold, example.answer) if example.kind == "json" else ():
            for name, value in fields_of(answer).items():
                values[name].append(value)
    return values


def _dealt_values(sample: Sample, row: int) -> list[str]:
    """Return answers that are wrong in the same fields, with other values that those fields have."""
    example, values = sample.examples[row], sample.kept(_values)
    given = fields_of(example.answer)
    others = {}
    for place, (name, right) in enumerate(fields_of(example.gold).items()):
        if given.get(name, right) != right:
            pool = values[name]
            # Each field starts at another case, so that one case's swap is not dealt out whole.
            run = (pool[(2 * row + 7 * place + step) % len(pool)] for step in range(2 * DEALT))
            others[name] = [value for value in run if value != right] or [given[name]]
    return [json.dumps({name: pool[step % len(pool)] for name, pool in others.items()}) for step in range(DEALT)]


def _meaning(_: Sample, trait: Trait) -> Meaning:
    if len(trait) == 1:
        return Meaning("the answer has the values of two fields swapped", 1.5)
    first, second = (shortened(name, 60) for name in trait[1:])
    return Meaning(f"the answer has the values of the fields “{first}” and “{second}” swapped", 1.6)


SWAP = Relation(("json",), _swaps, (_dealt_values,), _meaning)
