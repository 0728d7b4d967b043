"""Where a wrong answer of any type comes from: a favourite value, a place in the prompt, or a column."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from mechdx.analyzers.base.leads import FOLLOWS_ORDER
from mechdx.core.formatting import shortened
from mechdx.diagnosis.columns import LONGEST_LEVEL, atoms
from mechdx.diagnosis.examples import TAIL, Example, numbers_in, value_of
from mechdx.diagnosis.hypotheses.how import numbers
from mechdx.diagnosis.hypotheses.how.relation import DEALT, Meaning, Relation, Trait, dealt
from mechdx.diagnosis.hypotheses.sample import Sample
from mechdx.grading import phrases

_OPEN = ("number", "text", "list", "symbols", "choices", "date", "math")
_LONGEST_ANSWER = 4
"""In words, of an answer that is looked for in the prompt."""
_PLACES = {
    "first": Meaning("the answer is the first candidate that the prompt mentions"),
    "last": Meaning("the answer is the last candidate that the prompt mentions"),
    "first two": Meaning("the answer is one of the first two candidates that the prompt mentions"),
    "last two": Meaning("the answer is one of the last two candidates that the prompt mentions"),
    "beside": Meaning("the answer is the candidate that goes with the subject of the question at its first mention"),
    "before": Meaning("the answer is the candidate that the prompt mentions just before the right one", 0.9),
    "after": Meaning("the answer is the candidate that the prompt mentions just after the right one", 0.9),
}


# Values that wrong answers crowd on


def _values(sample: Sample, row: int, answer: str) -> Iterator[Trait]:
    example = sample.examples[row]
    if not example.options:
        yield ("value", answer, example.kind)
        if example.kind != "number" and len(sample.kept(_distinct, example.kind)) <= DEALT:
            yield ("confusion", answer, example.gold)


def _golds(sample: Sample, kind: str) -> list[str]:
    return [example.gold for example in sample.examples if example.kind == kind]


def _distinct(sample: Sample, kind: str) -> list[str]:
    """Return the different wrong answers; and where those are few, the gold answers too."""
    given = {sample.examples[row].answer for row in sample.wrong if sample.examples[row].kind == kind}
    return sorted(given if len(given) > 4 else given | set(sample.kept(_golds, kind)))


def _spread(values: list[str], row: int, gold: str) -> list[str]:
    """Return the values other than `gold`: all, or of many a run that moves with the row."""
    if len(values) > 4 * DEALT:
        values = [values[(row * DEALT + step) % len(values)] for step in range(DEALT)]
    return [value for value in values if value != gold]


def _other_golds(sample: Sample, row: int) -> list[str]:
    example = sample.examples[row]
    return _spread(sample.kept(_golds, example.kind), row, example.gold)


def _any_value(sample: Sample, row: int) -> list[str]:
    example = sample.examples[row]
    return _spread(sample.kept(_distinct, example.kind), row, example.gold)


def _value_meaning(_: Sample, trait: Trait) -> Meaning:
    name, answer, other = trait
    shown = f"“{shortened(answer, 60)}”"
    if name == "confusion":
        return Meaning(f"the model takes “{shortened(other, 60)}” for {shown}", 1.05)
    cause = FOLLOWS_ORDER if other == "choice" else f"a leaning to {answer}"
    return Meaning(f"the model falls back on one answer, {shown}", cause=cause)


def _one_of_two(sample: Sample, row: int, answer: str) -> Iterator[Trait]:
    """With two possible answers, a wrong one is no choice. Without passing cases, its direction is all that shows."""
    example = sample.examples[row]
    n_answers = len(example.options) or len(sample.kept(_distinct, example.kind))
    if n_answers == 2:
        yield (answer, example.gold if answer == example.answer else example.answer)


def _both_ways(sample: Sample, row: int) -> list[str]:
    return [sample.examples[row].answer, sample.examples[row].gold]


def _one_of_two_meaning(_: Sample, trait: Trait) -> Meaning:
    answer, gold = (shortened(text, 60) for text in trait)
    return Meaning(f"the model answers “{answer}” where the right answer is “{gold}”", cause=f"a leaning to {answer}")


# Places in the prompt


def _vocabulary(sample: Sample) -> set[tuple[str, ...]]:
    """Return the short texts that are some case's gold answer or wrong answer."""
    texts = [example.gold for example in sample.examples if example.kind == "text"]
    texts += [sample.examples[row].answer for row in sample.wrong if sample.examples[row].kind == "text"]
    return {words for text in texts if len(words := tuple(text.split())) <= _LONGEST_ANSWER}


def candidates(sample: Sample, row: int) -> list[str]:
    """Return the possible answers that a prompt mentions, in the order of their first mention."""
    example = sample.examples[row]
    if example.kind == "number":
        return list(dict.fromkeys(map(numbers.written, example.numbers)))
    return _mentioned(sample, example.words)


def _after_subject(sample: Sample, row: int) -> list[str]:
    example = sample.examples[row]
    if example.kind == "number" or example.subject_place is None:
        return []
    return _mentioned(sample, example.words[example.subject_place + 1 :][:30])


def _mentioned(sample: Sample, words: list[str]) -> list[str]:
    known = sample.kept(_vocabulary)
    runs = (tuple(words[at : at + n]) for at in range(len(words)) for n in range(1, _LONGEST_ANSWER + 1))
    return list(dict.fromkeys(" ".join(run) for run in runs if run in known))


def _places(sample: Sample, row: int, answer: str) -> Iterator[Trait]:
    mentioned, gold = sample.kept(candidates, row), sample.examples[row].gold
    if answer not in mentioned:
        return
    at, n = mentioned.index(answer), len(mentioned)
    holds = {"first": at == 0, "last": at == n - 1, "first two": n > 3 and at < 2, "last two": n > 3 and at >= n - 2}
    holds |= {"before": mentioned[at + 1 : at + 2] == [gold], "after": at > 0 and mentioned[at - 1] == gold}
    holds["beside"] = sample.kept(_after_subject, row)[:1] == [answer]
    yield from ((name,) for name, is_true in holds.items() if is_true)


def _other_candidates(sample: Sample, row: int) -> list[str]:
    example, mentioned = sample.examples[row], sample.kept(candidates, row)
    return [text for text in mentioned if text != example.gold] if example.answer in mentioned else [example.answer]


# The prompt and the metadata


def _holdings(sample: Sample, row: int) -> tuple[dict[str, set[str]], dict[str, str]]:
    """Return the answers that each of a case's columns holds as values, and each longer text with spaces around it."""
    example = sample.examples[row]
    foil = example.case.foil
    fields = example.fields | ({"foil": foil if isinstance(foil, str) else tuple(foil)} if foil else {})
    values: dict[str, set[str]] = defaultdict(set)
    texts = {"": f" {' '.join(example.words)} "} if example.kind == "text" else {}
    for name, value in fields.items():
        for atom in map(str, atoms(value)):
            if example.kind != "number":
                words = " ".join(phrases.key(atom[-TAIL:]))
                if len(atom) <= LONGEST_LEVEL:
                    values[name].add(words)
                else:
                    texts[name] = f"{texts.get(name, ' ')}{words} "
            elif (number := value_of(atom.strip())) is not None:
                values[name].add(numbers.written(number))
            elif "=" in atom:
                values[f"={name}"] |= set(map(numbers.written, set(numbers_in(atom[-TAIL:])) - set(example.numbers)))
    return values, texts


def _copies(sample: Sample, row: int, answer: str) -> Iterator[Trait]:
    values, texts = sample.kept(_holdings, row)
    for name, held in values.items():
        if answer in held:
            yield ("step", name[1:]) if name.startswith("=") else ("named", name)
    yield from (("within", name) for name, text in texts.items() if f" {answer} " in text)


def _copy_meaning(_: Sample, trait: Trait) -> Meaning:
    name, column = trait
    if name == "step":
        return Meaning(f"the answer is an intermediate result of `{column}`: the model stops before the last step")
    if name == "named":
        return Meaning(f"the model gives the answer that `{column}` names", 1.1)
    if column:
        return Meaning(f"the wrong answer is copied from `{column}`", 0.8)
    return Meaning("the wrong answer is copied from elsewhere in the prompt", 0.4)


def shown(example: Example, answer: str) -> str:
    """Return an answer in quotes, and an option with its label."""
    option = example.options.get(answer)
    return f"{answer} (“{shortened(option, 60)}”)" if option else f"“{shortened(answer, 80)}”"


_NUMERIC_DRAWS = (numbers.same_size, numbers.dealt_errors)
VALUE = Relation((*_OPEN, "choice"), _values, (_other_golds, _any_value, numbers.same_size), _value_meaning)
PLACE = Relation(("number", "text"), _places, (_other_candidates,), lambda _, trait: _PLACES[trait[0]])
COPY = Relation(("number", "text"), _copies, (dealt, *_NUMERIC_DRAWS), _copy_meaning)
EITHER = Relation(("yes_no", "text", "choice"), _one_of_two, (_both_ways,), _one_of_two_meaning)
