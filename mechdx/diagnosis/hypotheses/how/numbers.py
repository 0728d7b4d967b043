"""Wrong numbers: how they differ from the gold, and which numbers of the prompt they are made of."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import combinations, permutations

import numpy as np
from scipy.optimize import isotonic_regression
from scipy.stats import spearmanr

from mechdx.diagnosis.examples import TAIL, value_of
from mechdx.diagnosis.hypotheses.how.relation import DESCRIPTIVE, Meaning, Relation, Trait, dealt, donors
from mechdx.diagnosis.hypotheses.sample import Sample

_BLOCK = 10
_MOST_COMBINED = 6
"""With more numbers in a prompt, some pair of them gives any answer."""
_DRAWN_SIZES = 60
_STEEPEST = 0.75
"""The largest share of errors that a heavy tail puts at one: that of a power law whose variance is just infinite."""
_PLACES = ("last", "tens", "hundreds", "thousands")
_DIFFERENCES = {
    "higher": Meaning("the answer is too high", 0.5),
    "lower": Meaning("the answer is too low", 0.5),
    "one": Meaning("the answer is off by exactly one", DESCRIPTIVE),
    "tens": Meaning("the answer is off by a multiple of ten, so its last digit is right", 0.7),
    "middle": Meaning("the answer's first and last digits are right, and those between them are wrong", 0.65),
    "transposed": Meaning("the answer has the right digits in another order"),
    "dropped digit": Meaning("the answer is the right one with a digit left out"),
    "negated": Meaning("the answer has the right size and the wrong sign"),
    "sign": Meaning("the answer has the wrong sign", 0.7),
    "power of ten": Meaning("the answer has the right digits, but is off by a power of ten"),
    "reciprocal": Meaning("the answer is the reciprocal of the right one", 0.9),
    "rounded": Meaning("the answer is the right one, rounded or cut short"),
}
_SOURCES = {
    "copy": "the answer is a number copied from the prompt",
    "total": "the answer is the sum of all the prompt's numbers",
    "product": "the answer is the product of all the prompt's numbers",
    "count": "the answer is how many numbers the prompt has",
    "items": "the answer is how many entries the prompt lists, whatever they are",
    "plus": "the answer is the sum of two of the prompt's numbers",
    "minus": "the answer is the difference of two of the prompt's numbers",
    "times": "the answer is the product of two of the prompt's numbers",
    "over": "the answer is the quotient of two of the prompt's numbers",
    "term": "the answer is off by exactly one of the prompt's numbers, as if that were left out or counted in",
    "twice": "the answer is off by twice one of the prompt's numbers, as if that had the other sign",
    "inverse": "the model applies the inverse of the right operation to two of the prompt's numbers",
    "operands": "the model takes two of the prompt's numbers in the wrong order, as in b/a for a/b or b − a for a − b",
    "factor": "the answer is off by a factor that is one of the prompt's numbers",
}
_OPERATIONS = {
    "plus": ("adds", "add"),
    "minus": ("subtracts", "subtract"),
    "times": ("multiplies", "multiply"),
    "over": ("divides", "divide"),
}
_INVERSES = ({"plus", "minus"}, {"times", "over"})


def written(value: float) -> str:
    return str(int(value)) if value.is_integer() else f"{value:.12g}"


def _pair(sample: Sample, row: int, answer: str) -> tuple[float, float] | None:
    """Return the gold and an answer as numbers; None unless both are."""
    gold, given = value_of(sample.examples[row].gold), value_of(answer)
    return None if gold is None or given is None or gold == given else (gold, given)


def _unit(*values: float) -> float:
    """Return the worth of the last digit that any of the numbers has."""
    return next((10.0**-n for n in range(6) if all(math.isclose(value, round(value, n)) for value in values)), 1e-6)


def _error_size(gold: float, given: float) -> tuple[int, float]:
    """Return the size of an error in steps, and the step: the last digit, or five or ten between round numbers."""
    step = next((step for step in (10, 5) if gold % step == given % step == 0), _unit(gold, given))
    return max(round(abs(given - gold) / step), 1), step


def _small_sizes(sample: Sample) -> tuple[list[int], bool]:
    """Return sizes up to `_BLOCK`, each as often as chance gives it; and whether any number is negative.

    Small errors are commoner than large ones for no special reason, so chance is the best fit to the sizes that
    never rises. A size of one has no smaller neighbour. It gets what a power law would give it: the same share of all
    errors that the sizes two and three have of those from two up, with a standard error to spare.
    """
    pairs = [pair for row in sample.wrong if (pair := _pair(sample, row, sample.examples[row].answer))]
    sizes = np.array([min(_error_size(*pair)[0], _BLOCK + 1) for pair in pairs])
    largest = max(sizes[sizes <= _BLOCK].max(initial=0), 3)
    counts = np.bincount(sizes, minlength=largest + 1)[1 : largest + 1] + 1.0
    larger = int((sizes > 1).sum()) + 2
    share = (np.isin(sizes, (2, 3)).sum() + 1) / larger
    share = min(share + np.sqrt(share * (1 - share) / larger), _STEEPEST)
    counts[0] = min(counts[0], max(larger * share / (1 - share), counts[1:].mean()))
    fitted = isotonic_regression(counts, increasing=False).x
    times = np.ceil(fitted / fitted.sum() * _DRAWN_SIZES).astype(int)
    return np.repeat(np.arange(1, largest + 1), times).tolist(), any(min(pair) < 0 for pair in pairs)


def _near(sample: Sample, row: int, *, evenly: bool) -> list[str]:
    example = sample.examples[row]
    if example.kind != "number" or (pair := _pair(sample, row, example.answer)) is None:
        return []
    size, step = _error_size(*pair)
    small, signed = sample.kept(_small_sizes)
    start = (size - 1) // _BLOCK * _BLOCK
    sizes = Counter(range(start + 1, start + 1 + _BLOCK) if start else sorted(set(small)) if evenly else small)
    values = ((round(pair[0] + side * size * step, 6), n) for size, n in sizes.items() for side in (1, -1))
    return [text for value, n in values if signed or value >= 0 for text in [written(value)] * n]


def same_size(sample: Sample, row: int) -> list[str]:
    """Return the answers whose error is about as large, in either direction: 1 to 10 steps, 11 to 20, and so on.

    Wrong numbers lie near their golds, so against other cases' answers every kind of nearness would be a finding.
    """
    return _near(sample, row, evenly=False)


def same_size_evenly(sample: Sample, row: int) -> list[str]:
    """Return each of `same_size` once. Sums of round numbers are off by ten about as often as by one."""
    return _near(sample, row, evenly=True)


def same_ratio(sample: Sample, row: int) -> list[str]:
    """Return the answer, and the one that is off by the same factor the other way. Estimates err by factors."""
    answer = sample.examples[row].answer
    if (pair := _pair(sample, row, answer)) is None or pair[0] * pair[1] < 0 or not pair[0]:
        return []
    return [answer, written(pair[0] ** 2 / pair[1] if pair[1] else 2 * pair[0])]


def dealt_if_unrelated(sample: Sample, row: int) -> list[str]:
    """Return other cases' wrong answers, unless wrong answers follow their golds.

    Answers that come from a range of their own are all too high or too low, for no reason to do with the case. Answers
    that follow their golds and still lie to one side are biased, and dealing them out would hide that.
    """
    return [] if sample.kept(_follow_their_golds) else dealt(sample, row)


def _follow_their_golds(sample: Sample) -> bool:
    pairs = np.array([pair for row in sample.wrong if (pair := _pair(sample, row, sample.examples[row].answer))])
    if len(pairs) < 8 or not np.ptp(pairs, axis=0).all():
        return False
    related = spearmanr(pairs[:, 0], pairs[:, 1], alternative="greater")
    return bool(related.statistic > 0.3 and related.pvalue < 0.001)


def dealt_errors(sample: Sample, row: int) -> list[str]:
    """Return the gold plus each of some other cases' errors."""
    gold = value_of(sample.examples[row].gold) if sample.examples[row].kind == "number" else None
    if gold is None:
        return []
    pairs = (_pair(sample, donor, sample.examples[donor].answer) for donor in donors(sample, row))
    return [written(round(gold + pair[1] - pair[0], 6)) for pair in pairs if pair]


def _direction(sample: Sample, row: int, answer: str) -> Iterator[Trait]:
    if pair := _pair(sample, row, answer):
        yield ("higher" if pair[1] > pair[0] else "lower",)


def _differences(sample: Sample, row: int, answer: str) -> Iterator[Trait]:
    if (pair := _pair(sample, row, answer)) is None:
        return
    gold, given = pair
    ratio = given / gold if gold else 0.0
    holds = {
        "one": abs(given - gold) == 1,
        "negated": given == -gold,
        "sign": ratio < 0,
        "power of ten": ratio > 0 and math.isclose(power := math.log10(ratio), round(power), abs_tol=1e-12),
        "reciprocal": math.isclose(gold * given, 1, rel_tol=1e-3),
        "rounded": (unit := _unit(given)) > _unit(gold) and abs(given - gold) < unit,
    }
    yield from ((name,) for name, is_true in holds.items() if is_true)
    yield ("by", written(round(given - gold, 6)))
    for name, factor in (("times", ratio), ("divided", 1 / ratio if ratio else 0.0)):
        if factor >= 2 and math.isclose(factor, round(factor)) and not holds["power of ten"]:
            yield (name, str(round(factor)))
    if gold.is_integer() and given.is_integer() and ratio > 0:
        yield from _digits(str(abs(int(gold))), str(abs(int(given))))


def _digits(gold: str, given: str) -> Iterator[Trait]:
    if gold[-1] == given[-1]:
        yield ("tens",)
    if len(given) == len(gold) - 1 and any(gold[:at] + gold[at + 1 :] == given for at in range(len(gold))):
        yield ("dropped digit",)
    if len(gold) != len(given) or len(gold) < 2:
        return
    places = [place for place, (a, b) in enumerate(zip(gold[::-1], given[::-1], strict=True)) if a != b]
    if len(places) == 1 and places[0] < len(_PLACES):
        yield ("digit", _PLACES[places[0]])
    if gold[0] == given[0] and gold[-1] == given[-1]:
        yield ("middle",)
    if sorted(gold) == sorted(given):
        yield ("transposed",)


def _difference_meaning(_: Sample, trait: Trait) -> Meaning:
    if trait[0] == "digit":
        return Meaning(f"only the answer's {trait[1]} digit is wrong", DESCRIPTIVE)
    if trait[0] == "by":
        direction = "low" if trait[1].startswith("-") else "high"
        return Meaning(f"the answer is exactly {trait[1].lstrip('-')} too {direction}", 0.65)
    if trait[0] in ("times", "divided"):
        return Meaning(
            f"the answer is the right one {'times' if trait[0] == 'times' else 'divided by'} {trait[1]}", 0.9
        )
    return _DIFFERENCES[trait[0]]


def _made_from_prompt(sample: Sample, row: int) -> dict[float, set[Trait]]:
    """Return the values that simple functions of a prompt's numbers give, each with the functions that give it."""
    example = sample.examples[row]
    given, gold = example.numbers, value_of(example.gold) or 0.0
    values = [("copy", number) for number in given]
    if 2 < len(given) <= 50:
        values += [("total", sum(given)), ("product", math.prod(given)), ("count", len(given))]
    listing = max(re.split(r"[.?!:\n](?:\s|$)", example.stem[-TAIL:]), key=lambda part: part.count(","))
    if listing.count(",") > 1:
        values.append(("items", len(re.split(r",? and |, ", listing))))
    if len(given) <= _MOST_COMBINED:
        for a, b in combinations(given, 2):
            values += [("plus", a + b), ("minus", a - b), ("minus", b - a), ("times", a * b)]
            values += [("over", a / b), ("over", b / a)] if a and b else []
    if 2 < len(given) <= 2 * _MOST_COMBINED:
        for number in filter(None, given):
            values += [("term", gold + number), ("term", gold - number)]
            values += [("twice", gold + 2 * number), ("twice", gold - 2 * number)]
            values += [("factor", gold * number), ("factor", gold / number)]
    made: defaultdict[float, set[Trait]] = defaultdict(set)
    for name, value in values:
        made[round(value, 6)].add((name,))
    for trait, value in _other_operations(given, gold) if len(given) <= _MOST_COMBINED else ():
        for digits in (2, 3, 4, 6):
            made[round(value, digits) or round(value, 6)].add(trait)
    return dict(made)


def _other_operations(numbers: list[float], gold: float) -> Iterator[tuple[Trait, float]]:
    """Where one operation on two numbers gives the gold, yield what the others give, and the same one reversed."""
    for a, b in permutations([abs(number) for number in numbers if number], 2):
        results = {"plus": a + b, "minus": a - b, "times": a * b, "over": a / b}
        for right, result in results.items():
            is_rounded = not gold.is_integer() and gold in (round(result, digits) for digits in (2, 3, 4))
            if not (is_rounded or math.isclose(result, gold)):
                continue
            if right in ("minus", "over"):
                yield ("operands",), b - a if right == "minus" else b / a
            for wrong in results.keys() - {right}:
                yield ("operation", wrong, right), results[wrong]
                if {wrong, right} in _INVERSES:
                    yield ("inverse",), results[wrong]


def _sources(sample: Sample, row: int, answer: str) -> set[Trait]:
    value = value_of(answer)
    return set() if value is None else sample.kept(_made_from_prompt, row).get(round(value, 6), set())


def _source_meaning(_: Sample, trait: Trait) -> Meaning:
    if trait[0] == "operation":
        does, should = _OPERATIONS[trait[1]][0], _OPERATIONS[trait[2]][1]
        cause = _SOURCES["inverse"] if set(trait[1:]) in _INVERSES else ""
        return Meaning(f"the model {does} two of the prompt's numbers where it should {should} them", 1.25, cause)
    weights = {"copy": 0.7, "total": 1.0, "items": 1.0, "term": 1.0, "twice": 0.65, "inverse": 1.2, "operands": 1.1}
    return Meaning(_SOURCES[trait[0]], weights.get(trait[0], 0.9))


DIRECTION = Relation(("number",), _direction, (dealt_if_unrelated, same_size, same_ratio), _difference_meaning)
DIFFERENCE = Relation(("number",), _differences, (dealt_if_unrelated, same_size, same_size_evenly), _difference_meaning)
ARITHMETIC = Relation(("number",), _sources, (dealt, same_size, dealt_errors), _source_meaning)
