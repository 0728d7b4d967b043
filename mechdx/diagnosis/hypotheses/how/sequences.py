"""Wrong lists, texts and dates: the edit that leads from the gold to the answer."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import date
from difflib import SequenceMatcher
from random import Random
from typing import NamedTuple

from mechdx.core.formatting import abridged_list, listed, shortened
from mechdx.diagnosis import written
from mechdx.diagnosis.examples import Example
from mechdx.diagnosis.hypotheses.how.relation import DEALT, Meaning, Relation, Trait, dealt, dealt_as_written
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
    "article": "the answer differs from the right one only in an article",
    "misspelt": "the reply misspells {a} {item}, and is otherwise right",
}
_PLACED = {
    "stops early": "missing",
    "starts late": "missing",
    "goes on": "extra",
    "neighbours": "reordered",
    "misspelt": "replaced",
    "article": "missing",
}
"""The edits that say where a broader one falls. They have to beat the same change at other places."""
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
        last = len(given) - 1  # it may stop inside a word
        is_start = gold[:last] == given[:last] and gold[last].startswith(given[last])
        holds = {"missing": True, "stops early": is_start if parts.item == "word" else gold[: last + 1] == given}
        holds["starts late"] = gold[-len(given) :] == given
    elif len(given) > len(gold):
        holds = {"extra": True, "repeated": not extra.keys().isdisjoint(gold)}
        holds["goes on"] = "\0".join(["", *gold, ""]) in "\0".join(["", *given, ""])
        if len(given) > 3 * len(gold) + 3 and not holds["goes on"]:
            return []
    else:
        changed = [at for at, (a, b) in enumerate(zip(gold, given, strict=True)) if a != b]
        if missing:
            alike = all(SequenceMatcher(None, gold[at], given[at]).ratio() >= 0.7 for at in changed)
            holds = {"replaced": True, "misspelt": alike and parts.item == "word"}
        else:
            holds = {"reordered": True, "neighbours": changed == [changed[0], changed[0] + 1]}
            holds["reversed"] = len(gold) > 2 and given == gold[::-1]
            holds["as given"] = _is_in_prompt(example, " ".join(given))
    bare_gold, bare_given = ([part for part in side if part not in ("a", "an", "the")] for side in (gold, given))
    holds["article"] = parts.item == "word" and bare_gold == bare_given
    return [name for name, is_true in holds.items() if is_true]


def _is_in_prompt(example: Example, text: str) -> bool:
    return f" {' '.join(phrases.tokens(text).words)} " in f" {' '.join(example.words)} "


def _all_traits(sample: Sample, row: int, answer: str) -> list[Trait]:
    example = sample.examples[row]
    differences = written.differences_in_writing(example.written_gold, answer) if example.kind == "text" else []
    if differences and differences != [written.ARTICLE]:  # any dropped word may happen to be an article
        return [("writing", listed(differences))]
    parts = parts_of(example, answer)
    return [(name, parts.item) for name in edits(example, parts)]


def _traits(sample: Sample, row: int, answer: str) -> list[Trait]:
    return [trait for trait in sample.kept(_all_traits, row, answer) if trait[0] not in _PLACED]


def _placed_traits(sample: Sample, row: int, answer: str) -> list[Trait]:
    example = sample.examples[row]
    if answer == example.written_answer:
        return [trait for trait in sample.kept(_all_traits, row, answer) if trait[0] in _PLACED]
    parts = parts_of(example, answer)  # a moved edit has lost the gold's capitals and punctuation
    return [(name, parts.item) for name in edits(example, parts) if name in _PLACED]


def _moved_edit(sample: Sample, row: int) -> list[str]:
    """Return the answers that the same change would give at other places."""
    example = sample.examples[row]
    if all(name == "writing" for name, _ in sample.kept(_all_traits, row, example.written_answer)):
        return []
    parts, draws = parts_of(example, example.written_answer), Random(row)
    gold, given = list(parts.gold), list(parts.given)
    lost, gained = max(len(gold) - len(given), 0), list((Counter(given) - Counter(gold)).elements())
    answers = []
    for _ in range(DEALT):
        moved = list(gold)
        if len(gold) != len(given):
            at = draws.randint(0, len(gold) - lost)
            moved[at : at + lost] = gained[: max(len(given) - len(gold), 0)]
        elif gained:
            for at, part in zip(draws.sample(range(len(gold)), len(gained)), gained, strict=True):
                moved[at] = part
        else:
            first, second = draws.sample(range(len(gold)), 2)
            moved[first], moved[second] = gold[second], gold[first]
        answers.append({"word": " ", "letter": "", "symbol": ""}.get(parts.item, ", ").join(moved))
    return answers


def _meaning(sample: Sample, trait: Trait) -> Meaning:
    name, item = trait
    if name == "writing":
        return Meaning(f"the answer differs from the right one only in {item}", 1.3)
    # Words that all come from the prompt, in another order, were given as a list.
    golds = [(example, example.gold.split()) for example in sample.examples[:50]]
    n_lists = sum(len(words) > 2 and set(words) <= set(e.words) and not _is_in_prompt(e, e.gold) for e, words in golds)
    whole = "the list" if item == "item" or 2 * n_lists > len(golds) else "the right answer"
    clause = _CLAUSES[name].format(item=item, whole=whole, a="an" if item[0] in "io" else "a")
    if name in _PLACED:
        edited = (sample.kept(_all_traits, row, sample.examples[row].written_answer) for row in sample.wrong)
        counts = Counter(found for traits in edited for found in traits)
        if counts[trait] >= 0.85 * counts[_PLACED[name], item]:  # it then speaks for the broader edit
            return Meaning(clause, 1.8)
    return Meaning(clause, 1.0 if name in _PLACED.values() else 1.1)


def explanation(example: Example) -> str:
    """Return a sentence that names what is missing, extra or moved; empty if the answer is unlike the gold."""
    parts = parts_of(example, example.written_answer)
    if parts.item == "letter" or not (names := edits(example, parts)):
        return ""
    words = written.words_of(example.written_answer) + written.words_of(example.written_gold)
    spellings = {word.casefold(): word for word in words} if parts.item == "word" else {}

    def quoted(part: str) -> str:
        return f"“{shortened(spellings.get(part, part), 60)}”"

    if "stops early" in names and parts.item == "word" and len(parts.gold) - len(parts.given) > 4:
        end = shortened(" ".join(example.written_answer.split()[-4:]), 60)
        return f"It ends on “{end}”, after {len(parts.given):,} of the right answer's {len(parts.gold):,} words."
    if "reordered" in names:
        right, given = next((a, b) for a, b in zip(parts.gold, parts.given, strict=True) if a != b)
        return (
            f"It has the right {parts.item}s in the wrong order: {quoted(given)} stands where {quoted(right)} should."
        )
    changes = {
        "leaves out": Counter(parts.gold) - Counter(parts.given),
        "adds": Counter(parts.given) - Counter(parts.gold),
    }
    if len(parts.gold) == len(parts.given) and len(changes["adds"]) == len(changes["leaves out"]) == 1:
        return f"It has {quoted(*changes['adds'])} in place of {quoted(*changes['leaves out'])}."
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
PLACED_EDIT = Relation(KINDS, _placed_traits, (dealt_as_written, _moved_edit), _meaning, as_written=True)
DATE = Relation(("date",), _date_traits, (dealt,), lambda _, trait: Meaning(_DATES[trait[0]], 0.8))
