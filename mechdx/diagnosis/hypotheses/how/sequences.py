"""Wrong lists, texts and dates: the edit that leads from the gold to the answer."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import date
from difflib import SequenceMatcher
from typing import NamedTuple

from mechdx.core.formatting import abridged_list, listed, shortened
from mechdx.diagnosis import written
from mechdx.diagnosis.examples import Example
from mechdx.diagnosis.hypotheses.how.relation import Meaning, Relation, Trait, dealt, dealt_as_written
from mechdx.diagnosis.hypotheses.sample import Sample
from mechdx.grading import lists, phrases

KINDS = ("text", "list", "symbols", "choices")
_CLAUSES = {
    "missing": "the reply leaves out {a} {item} of {whole}",
    "stops early": "the reply stops early: it is right as far as it goes, and lacks the end of {whole}",
    "starts late": "the reply lacks the start of {whole}, and is otherwise right",
    "extra": "the reply has {a} {item} too many",
    "repeated": "the reply repeats {a} {item}",
    "goes on": "the reply holds the whole right answer, with more around it",
    "reordered": "the reply has the right {item}s in the wrong order",
    "neighbours": "the reply swaps two neighbouring {item}s, and is otherwise right",
    "reversed": "the reply has the right {item}s in reverse order",
    "as given": "the reply keeps the {item}s in the order of the prompt",
    "replaced": "the reply puts another {item} in place of a right one",
    "misspelt": "the reply misspells {a} {item}, and is otherwise right",
}
_DATES = {
    "year": "the date has the right day and month, and the wrong year",
    "month": "the date has the right day and year, and the wrong month",
    "next day": "the date is off by one day",
    "swapped": "the date has its day and month swapped",
}


class Parts(NamedTuple):
    """A gold answer and another answer, each as a sequence."""

    item: str
    """What their parts are called."""
    gold: Sequence[str]
    given: Sequence[str]


def parts_of(example: Example, answer: str) -> Parts:
    """Split both answers alike: into the items of a list, words, or the characters of a single word."""
    if example.kind in ("list", "choices"):
        gold, given = (["".join(part.split()) for part in lists.split(text).parts] for text in (example.gold, answer))
        return Parts("item" if example.kind == "list" else "option", gold, given)
    if example.kind == "symbols":
        return Parts("symbol", "".join(example.gold.split()), "".join(answer.split()))
    words = written.folded_words(example.written_gold), written.folded_words(answer)
    return Parts("letter", words[0][0], words[1][0]) if len(words[0]) == len(words[1]) == 1 else Parts("word", *words)


def edits(example: Example, parts: Parts) -> list[str]:
    """Return the keys of `_CLAUSES` that hold; none if the two have under half of their parts in common."""
    gold, given = list(parts.gold), list(parts.given)
    missing, extra = Counter(gold) - Counter(given), Counter(given) - Counter(gold)
    shared = len(gold) - missing.total()
    fewest = 0.7 * max(len(gold), len(given)) if parts.item == "letter" else min(len(gold), len(given)) / 2
    if not shared or shared < fewest or gold == given:
        return []
    if len(given) < len(gold):
        holds = {"missing": True, "stops early": gold[: len(given)] == given}
        holds["starts late"] = gold[-len(given) :] == given
    elif len(given) > len(gold):
        holds = {"extra": True, "repeated": not extra.keys().isdisjoint(gold)}
        holds["goes on"] = "\0".join(["", *gold, ""]) in "\0".join(["", *given, ""])
    else:
        changed = [at for at, (a, b) in enumerate(zip(gold, given, strict=True)) if a != b]
        if missing:
            alike = all(SequenceMatcher(None, gold[at], given[at]).ratio() >= 0.7 for at in changed)
            holds = {"replaced": True, "misspelt": alike and parts.item == "word"}
        else:
            holds = {"reordered": True, "neighbours": changed == [changed[0], changed[0] + 1]}
            holds["reversed"] = len(gold) > 2 and given == gold[::-1]
            holds["as given"] = _is_in_prompt(example, " ".join(given))
    return [name for name, is_true in holds.items() if is_true]


def _is_in_prompt(example: Example, text: str) -> bool:
    return f" {' '.join(phrases.tokens(text).words)} " in f" {' '.join(example.words)} "


def _traits(sample: Sample, row: int, answer: str) -> list[Trait]:
    example = sample.examples[row]
    if example.kind == "text" and (differences := written.differences_in_writing(example.written_gold, answer)):
        return [("writing", listed(differences))]
    parts = parts_of(example, answer)
    return [(name, parts.item) for name in edits(example, parts)]


def _meaning(sample: Sample, trait: Trait) -> Meaning:
    name, item = trait
    if name == "writing":
        return Meaning(f"the answer differs from the right one only in {item}", 1.3)
    # Words that all come from the prompt, in another order, were given as a list.
    golds = [(example, example.gold.split()) for example in sample.examples[:50]]
    n_lists = sum(len(words) > 2 and set(words) <= set(e.words) and not _is_in_prompt(e, e.gold) for e, words in golds)
    whole = "the list" if item == "item" or 2 * n_lists > len(golds) else "the right answer"
    clause = _CLAUSES[name].format(item=item, whole=whole, a="an" if item[0] in "io" else "a")
    return Meaning(clause, 1.0 if name in ("missing", "extra", "reordered", "replaced") else 1.1)


def explanation(example: Example) -> str:
    """Return a sentence that names what is missing, extra or moved; empty if the answer is unlike the gold."""
    parts = parts_of(example, example.written_answer)
    if parts.item == "letter" or not (names := edits(example, parts)):
        return ""
    words = written.words_of(example.written_answer) + written.words_of(example.written_gold)
    spellings = {word.casefold(): word for word in words} if parts.item == "word" else {}

    def quoted(part: str) -> str:
        return f"“{shortened(spellings.get(part, part), 60)}”"

    if "reordered" in names:
        right, given = next((a, b) for a, b in zip(parts.gold, parts.given, strict=True) if a != b)
        return (
            f"It has the right {parts.item}s in the wrong order: {quoted(given)} stands where {quoted(right)} should."
        )
    changes = {
        "leaves out": Counter(parts.gold) - Counter(parts.given),
        "adds": Counter(parts.given) - Counter(parts.gold),
    }
    said = [f"{verb} {abridged_list(list(map(quoted, items)))}" for verb, items in changes.items() if items]
    return f"It {', and '.join(said)}."


def _date_traits(sample: Sample, row: int, answer: str) -> Iterator[Trait]:
    try:
        gold, given = (date.fromisoformat(text[:10]) for text in (sample.examples[row].gold, answer))
    except ValueError:
        return
    holds = {
        "year": (gold.day, gold.month) == (given.day, given.month),
        "month": (gold.day, gold.year) == (given.day, given.year),
        "next day": abs((gold - given).days) == 1,
        "swapped": (gold.day, gold.month, gold.year) == (given.month, given.day, given.year),
    }
    yield from ((name,) for name, is_true in holds.items() if is_true and gold != given)


EDIT = Relation(KINDS, _traits, (dealt_as_written,), _meaning, as_written=True)
DATE = Relation(("date",), _date_traits, (dealt,), lambda _, trait: Meaning(_DATES[trait[0]], 0.8))
