"""Pairing two logs whose prompts hold the same questions after other examples, or inside other instructions."""

import random
from dataclasses import replace

import pytest

import mechdx
from mechdx import Case, MechdxError
from mechdx.diagnosis.comparison.pairing import paired

QUESTIONS = [Case(f"Is the number {7 * n} even?", ["yes", "no"][n % 2]) for n in range(1, 41)]
FRAMES = {
    "bare": lambda text, shots: text,
    "instruction": lambda text, shots: f"You are careful. Please solve {text} and be brief.",
    "fixed examples": lambda text, shots: f"Q: Is 1 even?\nA: no\n\nQ: Is 2 even?\nA: yes\n\nQ: {text}\nA:",
    "own examples": lambda text, shots: (
        "".join(f"Frage: {q}\nAntwort: {a}\n\n" for q, a in shots) + f"Frage: {text}\nAntwort:"
    ),
    "reasoned examples": lambda text, shots: (
        "Answer these.\n\n"
        + "".join(f"Q: {q}\nA: Let's see.\nSo it is {a}.\n\n" for q, a in shots)
        + f"Q: {text}\nA: Let's see."
    ),
    "bare question": lambda text, shots: "".join(f"Q: {q}\nA: {a}\n\n" for q, a in shots) + text,
    "no labels": lambda text, shots: "".join(f"{q}\n{a}\n\n" for q, a in shots) + text,
}


def log(cases, frame, seed, numbered=False):
    """The cases, shuffled and framed. Their examples are other cases of the same log."""
    draws = random.Random(seed)
    shots = [(case.asked, case.expected) for case in cases]
    return [
        replace(
            case,
            prompt=FRAMES[frame](case.asked, draws.sample(shots, draws.randint(1, 3))),
            id=str(row) if numbered else None,
            meta={"question": case.asked},
        )
        for row, case in enumerate(draws.sample(cases, len(cases)))
    ]


def questions_paired(first, second):
    pairs = paired(first, second, caveats := [])
    assert all(first[a].meta["question"] == second[b].meta["question"] for a, b in pairs)
    return len(pairs), caveats


@pytest.mark.parametrize("frame", list(FRAMES)[1:])
@pytest.mark.parametrize("other", ["bare", "own examples"])
def test_the_same_questions_are_paired_and_no_others(frame, other):
    for numbered in (False, True):
        n, caveats = questions_paired(log(QUESTIONS[:30], frame, 0, numbered), log(QUESTIONS[10:], other, 1, numbered))
        assert n == 20 and "their questions" in caveats[0]


def test_words_that_one_log_shares_by_chance_stay_in_its_questions():
    more = [*QUESTIONS, Case("Who wrote Emma?", "Austen")]
    assert questions_paired(log(QUESTIONS, "fixed examples", 0), log(more, "own examples", 1))[0] == 40


def passages(numbers):
    return [Case(f"Passage: Tom has {n} pens.\n\nQuestion: Is box {n % 20} his?", "yes") for n in numbers]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (QUESTIONS[:20], QUESTIONS[20:]),
        (QUESTIONS, [Case(f"Is the number {7 * n} over 99?", ["no", "yes"][7 * n > 99]) for n in range(1, 41)]),
        (passages(range(20)), passages(range(20, 40))),
    ],
    ids=["other numbers", "another question about them", "other passages"],
)
def test_different_questions_are_not_paired(first, second):
    with pytest.raises(MechdxError, match="no case in common"):
        paired(log(first, "own examples", 0), log(second, "own examples", 0), [])


def test_word_sorting_with_and_without_reasoning(shared):
    direct, reasoned = (
        mechdx.read_cases(shared / "failures" / f"bbh_{name}_word_sorting.jsonl") for name in ("direct", "cot")
    )
    assert questions_paired(log(direct, "own examples", 0), log(reasoned, "reasoned examples", 1, True))[0] == 250
