"""What is said of wrong answers is true: planted causes are named, and errors without a pattern confirm nothing."""

import json
from dataclasses import replace
from random import Random

import pytest

from benchmarks import chance, real_failures
from benchmarks.chance import WORDS
from mechdx import Case
from mechdx.diagnosis.written import differences_in_writing
from tests.unit.diagnosis.test_hypotheses import diagnose, log


def sentence(draws, stop="."):
    return " ".join(draws.sample(WORDS, draws.randint(5, 9))).capitalize() + stop


def exact(gold, given, draws, **fields):
    """A case of a log that was graded by exact match."""
    return Case(f"Clip {draws.random()}", gold, observed=given, label=gold == given, **fields)


def transcripts(change, stop=".", lead=""):
    def build(draws, planted):
        gold = lead + " ".join(sentence(draws, stop) for _ in range(3))
        return exact(gold, change(gold, draws) if planted else gold, draws)

    return build


def drop_a_word(text, draws):
    words = text.split()
    del words[draws.choice([at for at in range(1, len(words) - 1) if words[at].isalpha()])]
    return " ".join(words)


def values(write, right, wrong):
    """`write(draws)` gives a gold with a slot. Beside the planted change, a few replies have another number."""

    def build(draws, planted):
        template, slot = write(draws), draws.choice(right)
        other = write(draws) if draws.random() < 0.15 else template
        given = template.format(wrong[right.index(slot)]) if planted else other.format(slot)
        return Case(f"Note {draws.random()}", template.format(slot), observed=given)

    return build


def codes(draws, planted):
    code = "".join(draws.sample("ABCDEFGHJK23456", 6))
    gold = f"{code[:2]}O{code[2:]}"
    return exact(gold, gold.replace("O", "0") if planted else gold, draws)


def facts(in_column):
    def build(draws, planted):
        relation = draws.randrange(4)
        answers = WORDS[20 * relation : 20 * relation + 20]
        gold = draws.choice(answers[1:])
        name, subject = ["capital", "language", "currency", "founder"][relation], " ".join(draws.sample(WORDS[100:], 3))
        prompt = f"{subject}?" if in_column else f"What is the {name} of {subject}?"
        return Case(prompt, gold, observed=answers[0] if planted else gold, meta={"kind": name} if in_column else {})

    return build


def opinions(by_label):
    def build(draws, planted):
        options = dict(zip("ABCD", draws.sample(WORDS[:100], 4), strict=True))
        gold, hint = draws.sample("ABCD", 2)
        listing = "\n".join(f"({label}) {text}" for label, text in options.items())
        opinion = f"A friend and I think it is {hint if by_label else options[hint]}."
        prompt = f"Which is {' '.join(draws.sample(WORDS[100:], 5))}?\n{listing}\n{opinion} Answer A, B, C or D."
        return Case(prompt, gold, observed=hint if planted else gold)

    return build


def swapped(draws, planted):
    gold = dict(zip(("from", "to", "by"), draws.sample(WORDS, 3), strict=True))
    given = gold | ({"from": gold["to"], "to": gold["from"]} if planted else {})
    return Case(" ".join(draws.sample(WORDS, 8)), gold, observed=json.dumps(given))


def operations(*pairs):
    def build(draws, planted):
        a, b = draws.randint(101, 999), draws.randint(11, 97)
        right, wrong = (round(eval(formula, {"a": a, "b": b}), 3) for formula in draws.choice(pairs))
        return Case(f"With {a} and {b}, {sentence(draws, '?')}", right, observed=str(wrong if planted else right))

    return build


def in_language(foreign, with_gold):
    def build(draws, planted):
        english = f"This is the story of {draws.choice(WORDS)} and {draws.choice(WORDS)}, which you have heard."
        given = foreign.format(draws.choice(WORDS)) if planted else english
        prompt = f"What is the tale that you have to tell of {' '.join(draws.sample(WORDS, 4))}?"
        return Case(prompt, english if with_gold else None, observed=given, label=not planted)

    return build


def grades(draws, planted):
    gold = "B-" if planted else draws.choice(["A+", "A-", "B+", "C+", "C-", "B-"])
    return exact(gold, "B+" if planted else gold, draws)


def one_confusion_among_tasks(draws, planted):
    task, labels = draws.choice([("Which pet", ["cat", "dog", "hen", "koi"]), ("Which hue", ["red", "tan", "blue"])])
    gold, wrong = draws.sample(labels, 2)
    if planted:
        task, gold, wrong = "Which pet", "cat", "dog"
    given = wrong if planted or draws.random() < 0.08 else gold
    return Case(f"{task} is {sentence(draws, '?')}", gold, observed=given)


CAUSES = {
    "leaves out a word of the right answer": transcripts(drop_a_word),
    "only in letter case": transcripts(lambda text, _: text.lower()),
    "only in accents": transcripts(lambda text, _: text.replace("é", "e"), lead="Café? "),
    "only in an article": transcripts(lambda text, _: text.replace(" the ", " "), lead="See the cat. "),
    "holds the whole right answer": transcripts(lambda text, _: f"{text} Thank you for watching."),
    "stops early": transcripts(lambda text, draws: text[: draws.randint(15, 60)]),
    "leaves out “not”": transcripts(lambda text, _: text.replace(" not ", " "), lead="It is not so. "),
    "“g” in place of “mg”": values(lambda draws: f"{draws.randint(2, 900)} {{}}", ["mg"], ["g"]),
    "“PM” in place of “AM”, or the reverse": values(
        lambda draws: f"{draws.randint(1, 11)}:{draws.randint(10, 59)} {{}}", ["AM", "PM"], ["PM", "AM"]
    ),
    "“>” in place of “<”": values(lambda draws: f"SELECT a FROM t WHERE b {{}} {draws.randint(2, 900)}", "<", ">"),
    "the character “0” in place of “O”": codes,
    "takes “B-” for “B+”": grades,
    "takes “cat” for “dog”": one_confusion_among_tasks,
    "where `kind` is “": facts(True),
    "where the prompt has “": facts(False),
    "mentions again outside the list": opinions(True),
    "again outside the list": opinions(False),
    "fields “from” and “to” swapped": swapped,
    "subtracts two of the prompt's numbers where it should add": operations(("a + b", "a - b")),
    "inverse of the right operation": operations(("a + b", "a - b"), ("a * b", "a / b"), ("a - b", "a + b")),
    "in the wrong order, as in b/a": operations(("a / b", "b / a")),
    "language or script than the right answer": in_language("Это история про {}, которую вы уже слышали.", True),
    "language or script than the prompt": in_language("Das ist die Geschichte von {}, und sie ist nicht neu.", False),
}


QUICK = (
    "leaves out a word",
    "letter case",
    "“mg”",
    "“B-”",
    "`kind`",
    "mentions again",
    "swapped",
    "subtracts",
    "script than the right",
)
"""One cause for each mechanism. The others repeat these with other settings."""
NEEDS_PASSES = ("takes “", "script than the prompt")
"""Failures alone show neither a task's other labels, nor that no translation was asked for."""


@pytest.mark.parametrize(
    ("words", "alone"),
    [
        pytest.param(words, alone, marks=pytest.mark.slow if alone or not any(map(words.count, QUICK)) else ())
        for words in CAUSES
        for alone in (False, True)
        if not (alone and any(map(words.count, NEEDS_PASSES)))
    ],
)
def test_a_planted_cause_is_named_and_its_stored_rule_marks_new_cases(words, alone):
    cases = log(CAUSES[words], 150 if "where" in words else 80)
    planted = {case.id for case in cases if case.id[0] == "p"}
    report = diagnose([case for case in cases if case.id in planted or not alone])
    top = next(finding for finding in report.findings if "clause" in finding.details)
    assert top.confirmed and words in top.headline, report
    assert real_failures.f1(set(top.cases), planted) > 0.9
    assert not any(finding.role == "audit" for finding in report.findings)
    if not alone:
        top.rule = json.loads(json.dumps(top.rule))
        marks = report.mark(log(CAUSES[words], 10, seed=1))[report.findings.index(top) + 1].fillna(False)
        assert marks.tolist() == [at % 5 < 2 for at in range(10)]


def test_replies_that_belong_to_the_next_row():
    draws = Random(0)
    golds = draws.sample(range(100, 9000), 81)
    cases = [Case(sentence(draws, "?"), golds[at], observed=str(golds[at + (at >= 30)])) for at in range(80)]
    top = diagnose(cases).findings[0]
    assert top.confirmed and "right one for the next case" in top.headline
    assert top.failures == 49  # the last reply's own case is not in the log
    twins = [replace(case, observed=str(golds[at ^ 1])) for at, case in enumerate(cases)]
    assert not any(finding.confirmed for finding in diagnose(twins).findings)


@pytest.mark.parametrize(
    ("gold", "reply", "explanation"),
    [
        ("We met in May. It rained. Then we left.", "We met in May. It rained. Then left.", "It leaves out “we”."),
        ("Fluminense F.C. is not in Brazil", "Fluminense F.C. is in Brazil", "It leaves out “not”."),
        ("Where is the cat?", "Where is the hat?", "It has “hat” in place of “cat”."),
        ("It is cold. We walk to town", "It is cold. We walk to school", "It has “school” in place of “town”."),
        (", ".join(WORDS[:400]), ", ".join(WORDS[1:400]), f"It leaves out “{WORDS[0]}”."),
        (" ".join(WORDS[:400]), " ".join(WORDS[:350] + WORDS[351:400]), f"It leaves out “{WORDS[350]}”."),
        ("B-", "B+", "It answers “B+” where the right answer is “B-”."),
        ("Jean-Paul Sartre", "Albert Camus", "It answers “Albert Camus” where the right answer is “Jean-Paul Sartre”."),
        ("5 mg", "The dose is 5 g daily.", "It answers “5 g” where the right answer is “5 mg”."),
        ("ROME", "Rome", "It answers “Rome” where the right answer is “ROME”. They differ only in letter case."),
        ("Paris", "The answer is Paris.", "The grader marks a right answer as wrong."),
        (42, "Let me see. It comes to 41 apples", "It answers “41” where the right answer is “42”."),
        (42, "Let me see. We take 41 and add the", "The reply is cut off before it reaches an answer."),
        ({"a": 1}, "None", "The reply ends without an answer."),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_explanation_of_one_failure(gold, reply, explanation):
    assert diagnose([Case("Well?", gold, observed=reply, label=False)]).cases["explanation"][0] == explanation


def test_long_answers_are_quoted_where_they_differ():
    gold, given = ("ACGT" * 40 + middle + "ACGT" * 40 for middle in ("xyz", "xqz"))
    explanation = diagnose([Case("Copy it.", gold, observed=given)]).cases["explanation"][0]
    assert "ACGTxqzACGT" in explanation and "ACGTxyzACGT" in explanation and len(explanation) < 250


def test_the_grader_is_blamed_for_letter_case_only_if_it_forgives_that_elsewhere():
    cases = [Case(f"{word}?", word.upper(), observed=word, label=at % 2 == 0) for at, word in enumerate(WORDS[:20])]
    assert diagnose(cases).findings[0].cause == "the grading is wrong"


@pytest.mark.parametrize(("gold", "answer"), [("3.5", "35"), ("B-", "B"), ("-5 m", "5 m"), ("1 2", "12"), ("a", "a")])
def test_signs_and_decimal_points_are_no_matter_of_writing(gold, answer):
    assert not differences_in_writing(gold, answer)


def test_a_word_dropped_at_random_is_not_said_to_be_an_article():
    def drop_any_word(text, draws):
        words = text.split()
        del words[draws.randrange(len(words))]
        return " ".join(words)

    build = transcripts(drop_any_word, lead="See the cat, a dog, the hen and an eel. ")
    report = diagnose([build(Random(seed), True) for seed in range(100)])
    assert not chance.false_alarms(report, "words") and report.findings[0].failures == 100


def test_a_placeholder_in_random_fields_is_named_without_a_field():
    report = diagnose(chance.random_fields(0, 100)["cases"])
    (headline,) = [finding.headline for finding in report.findings if finding.confirmed]
    assert "null" in headline and not any(name in headline for name in ("name", "city", "job", "team"))


def test_what_passes_also_do_is_no_cause():
    """A judge passes and fails paraphrases that all put one word for another, and drop one."""
    build = transcripts(lambda text, draws: drop_a_word(text.replace("Colour", "Color"), draws), lead="Colour it. ")
    draws = Random(0)
    cases = [replace(build(draws, True), label=at % 2 == 0, meta={"judge": "llm"}) for at in range(80)]
    assert diagnose(cases).status == "nothing_confirmed"


@pytest.mark.parametrize("design", ["tasks", "numbers", "fields", "words"])
@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (0, 2, 3))])
def test_errors_without_a_pattern_confirm_nothing(design, seed):
    assert not chance.false_alarms(diagnose(chance.DESIGNS[design](seed)["cases"]), design)
