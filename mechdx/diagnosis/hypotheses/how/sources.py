"""Where a wrong answer of any type comes from: a favourite value, a place in the prompt, a column or another row."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from mechdx.analyzers.base.leads import FOLLOWS_ORDER
from mechdx.core.formatting import shortened
from mechdx.diagnosis.columns import LONGEST_LEVEL, atoms
from mechdx.diagnosis.examples import TAIL, numbers_in, value_of
from mechdx.diagnosis.hypotheses.how import numbers
from mechdx.diagnosis.hypotheses.how.like_cases import LikeCases, like_cases
from mechdx.diagnosis.hypotheses.how.relation import DEALT, Meaning, Relation, Trait, dealt, wrong_options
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
        if example.kind != "number":
            yield ("confusion", answer, example.gold)


def _golds(sample: Sample, like: LikeCases) -> list[str]:
    return [sample.examples[row].gold for row in like.rows]


def _given(sample: Sample, like: LikeCases) -> dict[str, set[str]]:
    """Return the wrong answers that each gold answer gets."""
    given: defaultdict[str, set[str]] = defaultdict(set)
    for row in set(like.rows).intersection(sample.wrong):
        given[sample.examples[row].gold].add(sample.examples[row].answer)
    return given


def _distinct(sample: Sample, like: LikeCases) -> list[str]:
    """Return the different wrong answers; and where those are few, the gold answers too."""
    given: set[str] = set().union(*sample.kept(_given, like).values())
    return sorted(given if len(given) > 4 else given | set(sample.kept(_golds, like)))


def _spread(values: list[str], row: int, gold: str) -> list[str]:
    """Return the values other than `gold`: all, or of many a run that moves with the row."""
    if len(values) > 4 * DEALT:
        values = [values[(row * DEALT + step) % len(values)] for step in range(DEALT)]
    return [value for value in values if value != gold]


def _other_golds(sample: Sample, row: int) -> list[str]:
    return _spread(sample.kept(_golds, sample.kept(like_cases)[row]), row, sample.examples[row].gold)


def _any_value(sample: Sample, row: int) -> list[str]:
    return _spread(sample.kept(_distinct, sample.kept(like_cases)[row]), row, sample.examples[row].gold)


def _given_for_gold(sample: Sample, row: int) -> list[str]:
    """Return the wrong answers that a case's gold gets, if several. They show the labels of its task."""
    example = sample.examples[row]
    given = sample.kept(_given, sample.kept(like_cases)[row])[example.gold]
    return sorted(given) if example.kind != "number" and 1 < len(given) <= DEALT else []


def _spellings(sample: Sample) -> dict[str, str]:
    """Return how each normalised text is written: as a gold answer, or else as a reply's."""
    texts = [example for example in sample.examples if example.kind in ("text", "date")]
    answers = {example.answer: example.written_answer for example in texts}
    return answers | {e.gold: e.written_gold for e in texts if len(e.accepted) == 1}


def quoted(sample: Sample, answer: str) -> str:
    """Return a normalised answer in quotes, as the sample writes it."""
    return f"“{shortened(sample.kept(_spellings).get(answer, answer), 60)}”"


def _value_meaning(sample: Sample, trait: Trait) -> Meaning:
    name, answer, other = trait
    if name == "confusion":
        return Meaning(f"the model takes {quoted(sample, other)} for {quoted(sample, answer)}", 1.05)
    cause = FOLLOWS_ORDER if other == "choice" else f"a leaning to {answer}"
    return Meaning(f"the model falls back on one answer, {quoted(sample, answer)}", cause=cause)


def _one_of_two(sample: Sample, row: int, answer: str) -> Iterator[Trait]:
    """With two possible answers, a wrong one is no choice. Without passing cases, its direction is all that shows."""
    example = sample.examples[row]
    n_answers = len(example.options) or len(sample.kept(_distinct, sample.kept(like_cases)[row]))
    if n_answers == 2:
        yield (answer, example.gold if answer == example.answer else example.answer)


def _both_ways(sample: Sample, row: int) -> list[str]:
    return [sample.examples[row].answer, sample.examples[row].gold]


def _one_of_two_meaning(sample: Sample, trait: Trait) -> Meaning:
    answer, gold = (quoted(sample, text) for text in trait)
    return Meaning(f"the model answers {answer} where the right answer is {gold}", cause=f"a leaning to {trait[0]}")


# Neighbouring rows


def _neighbours(sample: Sample, row: int, answer: str) -> Iterator[Trait]:
    golds = sample.examples[row].neighbours
    yield from ((side,) for side, gold in zip(("previous", "next"), golds, strict=True) if gold == answer)


def _either_neighbour(sample: Sample, row: int) -> list[str]:
    """Return both neighbours' golds, if the answer is one. Like questions stand together, but a shift goes one way."""
    example = sample.examples[row]
    return list(example.neighbours) if example.answer in example.neighbours else []


def _neighbour_meaning(_: Sample, trait: Trait) -> Meaning:
    clause = f"the answer is the right one for the {trait[0]} case: the log's replies may be shifted by a row"
    return Meaning(clause, 2.0)  # its chance is at least one half, which would halve its rank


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
        return Meaning(f"the answer is an intermediate result of `{column}`, as if the model stopped early")
    if name == "named":
        return Meaning(f"the model gives the answer that `{column}` names", 1.1)
    if column:
        return Meaning(f"the wrong answer is copied from `{column}`", 0.8)
    return Meaning("the wrong answer is copied from elsewhere in the prompt", 0.4)


_NUMERIC_DRAWS = (numbers.same_size, numbers.dealt_errors)
VALUE = Relation(
    (*_OPEN, "choice"), _values, (_other_golds, _any_value, _given_for_gold, numbers.same_size), _value_meaning
)
PLACE = Relation(("number", "text"), _places, (_other_candidates,), lambda _, trait: _PLACES[trait[0]])
COPY = Relation(("number", "text"), _copies, (dealt, *_NUMERIC_DRAWS), _copy_meaning)
NEIGHBOUR = Relation(
    (*_OPEN, "choice", "json"),
    _neighbours,
    (_either_neighbour, dealt, wrong_options, *_NUMERIC_DRAWS),
    _neighbour_meaning,
)
EITHER = Relation(("yes_no", "text", "choice"), _one_of_two, (_both_ways,), _one_of_two_meaning)
