"""Shared passages, times, symbols, languages and phrases, and the words in which a slice is told."""

import json
from dataclasses import replace
from datetime import datetime, timedelta
from random import Random

import numpy as np
import pytest
from PIL import Image

import mechdx
from benchmarks import chance
from benchmarks.chance import WORDS
from mechdx import Case, MechdxError
from mechdx.diagnosis.examples import read_examples
from mechdx.diagnosis.hypotheses.where import bounds
from mechdx.diagnosis.latin_languages import language_of
from mechdx.diagnosis.page.advice import what_to_do
from mechdx.diagnosis.relatedness import relations
from mechdx.grading import phrases
from tests.unit.diagnosis.test_hypotheses import checklist, diagnose, either, labelled, log


def text(draws, size=8):
    return " ".join(draws.sample(WORDS, size))


def chat(**turns):
    return [{"role": role, "content": content} for role, content in turns.items()]


def groups(cases):
    return relations(read_examples(cases, {}, []), np.zeros(len(cases)), None, []).clusters.tolist()


def confirmed(report):
    return [finding.headline.partition("in the cases ")[2] for finding in report.findings if finding.confirmed]


def test_questions_on_one_passage_count_as_one():
    report = diagnose(chance.passages(1)["cases"])
    assert report.counts["groups"] == 30 and report.status == "nothing_confirmed"


def test_a_cause_that_varies_within_passages_is_still_found():
    cases = chance.passages(0, 14)["cases"]
    cases = [
        replace(case, label=case.label == "pass" and n % 2 == 0, meta={"odd": n % 2}) for n, case in enumerate(cases)
    ]
    assert confirmed(diagnose(cases)) == ["whose `odd` is “1”."]


def test_a_column_of_subjects_with_many_rare_ones_stays_a_cause():
    subjects = either(*"abcdefgh" * 12, *WORDS[:30])
    report = diagnose(labelled(lambda meta: meta["subject"] == "a", 300, subject=subjects))
    assert confirmed(report) == ["whose `subject` is “a”."]


SHOTS = "Q: How many legs have two cats and a hen, if none of them has lost any in the war?\nA: 10\n\n"
SHARING = {
    "last": (True, lambda shared, own, _: Case(f"{SHOTS}Q: {own}?\n{shared}.\nA:")),
    "context": (True, lambda shared, own, _: Case(f"{own}?", context=shared)),
    "system": (True, lambda shared, own, _: Case(chat(system=shared, user=own))),
    "dialogue": (
        True,
        lambda shared, own, turn: Case(f"{shared}.\n" + "Q: And then?\nA: More.\n" * turn + f"Q: {own}?\nA:"),
    ),
    "examples": (False, lambda shared, own, _: Case(f"Q: {shared}?\nA: 4\n\nQ: {own}?\nA:")),
    "turns": (False, lambda shared, own, _: Case(chat(user=shared, assistant="4") + chat(user=own))),
    "instruction": (False, lambda shared, own, _: Case(f"In this task you are given {shared}.\n{own}?")),
    "prefix": (False, lambda _, own, __: Case(f"{' '.join(WORDS[:40])}.\n{own}?")),
}


@pytest.mark.parametrize("name", SHARING)
def test_a_passage_relates_cases_and_a_subjects_examples_or_instruction_do_not(name):
    relates, build = SHARING[name]
    draws = Random(0)
    cases = [build(shared, text(draws), n) for shared in [text(draws, 25) for _ in range(15)] for n in range(6)]
    assert groups(cases) == [row // 6 if relates else row for row in range(90)]


def test_one_long_sentence_that_a_few_prompts_have_stays_a_cause():
    draws = Random(0)
    cases = [Case(f"{' '.join(WORDS[:20])}. " * (n < 8) + text(draws), n) for n in range(100)]
    assert groups(cases) == list(range(100))


def test_of_a_few_passages_the_hard_one_is_named_and_not_its_words():
    draws = Random(0)
    passages = [text(draws, 25) for _ in range(4)]
    cases = [Case(f"{passages[n % 4]}. {text(draws)}?", label=n % 4 > 0) for n in range(80)]
    report = diagnose(cases)
    (headline,) = confirmed(report)
    assert headline.startswith(f"whose prompt has the shared text “{passages[0][:30]}")
    assert report.mark(cases[:8])[1].tolist() == [True, False, False, False] * 2


@pytest.mark.parametrize("written", [lambda time: f"{time.isoformat()}Z", lambda time: time])
def test_a_period_of_time(written):
    times = [datetime(2025, 3, 1) + timedelta(hours=2 * n, seconds=7) for n in range(240)]
    draws = Random(0)
    cases = [Case(text(draws), label=not 9 <= time.day < 13, meta={"at": written(time)}) for time in times]
    report = diagnose(cases)
    (headline,) = confirmed(report)
    assert headline.startswith("whose `at` is 2025-03-09") and " or later but before 2025-03-1" in headline
    new = [Case("?", meta={"at": at}) for at in ("2025-03-08", "2025-03-10 08:00+02:00", "2025-03-14")]
    assert report.mark(new)[1].tolist() == [False, True, False]


@pytest.mark.parametrize(("written", "symbol"), [("${}", "$"), ("{}°", "°")])
def test_a_symbol_is_wording(written, symbol):
    draws = Random(0)
    cases = [Case(f"{text(draws)} {n if n % 3 else written.format(n)}", label=n % 3 > 0) for n in range(60)]
    assert confirmed(diagnose(cases)) == [f"whose prompt says “{symbol}”."]


def test_a_phrase_does_not_run_on_from_the_template_into_the_question():
    draws, cases = Random(0), []
    for n in range(120):
        task, opening = (
            ("Summarise", "the" if n < 9 else "a") if n % 3 == 0 else ("Explain", draws.choice(["a", "the"]))
        )
        cases.append(Case(f"{task} {opening} {text(draws)}", label=n % 3 > 0 or n < 9))
    assert confirmed(diagnose(cases)) == ["whose prompt says “summarise”."]


def test_wording_that_matters_within_one_gold_answer():
    draws, cases = Random(0), []
    for _ in range(400):
        gold, thing = draws.choice(["yes", "no"]), draws.choice(["fork", "chair", *WORDS[:6]])
        fails = gold == "no" and draws.random() < (0.9 if thing in ("fork", "chair") else 0.25)
        cases.append(Case(f"Is there a {thing} in {text(draws, 4)}?", gold, label=not fails))
    (pair,) = [headline for headline in confirmed(diagnose(cases)) if "says" in headline]
    assert pair.startswith("whose right answer is not “yes” and whose prompt says ")
    assert set(pair.replace("”", "“").split("“")[3::2]) == {"fork", "chair"}


SENTENCES = {
    "English": "How many of the apples are left in the basket?",
    "German": "Wie viele von den Äpfeln sind noch in dem Korb?",
    "French": "Combien de pommes est-ce qu'il reste dans le panier ?",
    "Spanish": "¿Cuántas de las manzanas quedan en la cesta del niño?",
    "Italian": "Quante mele sono rimaste nel cesto della nonna?",
    None: "Sort: pear lime fig date plum kiwi",
}


def test_the_language_of_a_prompt():
    assert [language_of(phrases.key(sentence)) for sentence in SENTENCES.values()] == list(SENTENCES)
    draws, names = Random(0), list(SENTENCES)[:5]
    cases = [Case(f"{SENTENCES[names[n % 5]]} {text(draws, 3)}", label=n % 5 != 1) for n in range(100)]
    assert confirmed(diagnose(cases)) == ["whose prompt reads as German."]


@pytest.mark.parametrize(
    ("at_least", "under", "is_whole", "words"),
    [
        (5, 6, True, "exactly 5 numbers"),
        (1, 2, True, "exactly 1 number"),
        (5, 9, True, "5 to 8 numbers"),
        (5, 6, False, "at least 5 but under 6 numbers"),
        (None, 1200, True, "under 1,200 numbers"),
    ],
)
def test_a_range_in_words(at_least, under, is_whole, words):
    assert bounds.range_text("has {} numbers", at_least, under, is_whole=is_whole) == f"has {words}"


def test_a_bound_is_the_roundest_that_parts_the_same_cases():
    assert bounds.roundest(0.1873, 0.2041, is_time=False) == 0.2
    assert bounds.roundest(-1312.0, -1287.0, is_time=False) == -1300
    assert bounds.period_text(bounds.roundest(86000, 90000, is_time=True), None) == "1970-01-02 or later"


def test_a_slice_of_nearly_all_cases_is_not_called_a_concentration_and_comes_last():
    def fails(meta):
        return meta["kind"] != "easy" and meta["hard"] < 3

    cases = labelled(fails, 600, kind=either("easy", *["usual"] * 19), hard=either(*range(10)))
    cases = [
        replace(case, label=case.meta["kind"] == "easy" or (case.label == "pass" and n % 3 > 0))
        for n, case in enumerate(cases)
    ]
    headlines = [finding.headline for finding in diagnose(cases).findings if finding.confirmed]
    assert headlines[0].startswith("Failures are concentrated") and "`hard` is under 3" in headlines[0]
    assert headlines[-1] == "Failures are rarer in the few cases whose `kind` is not “usual”."


def test_a_level_that_fails_a_little_more_does_not_join_one_that_always_fails():
    cases = labelled(bool, 400, kind=either(*"abcde"))
    every = {"a": 1, "b": 4}
    cases = [replace(case, label=n % every.get(case.meta["kind"], 401) > 0) for n, case in enumerate(cases)]
    assert confirmed(diagnose(cases))[0] == "whose `kind` is “a”."


def test_a_finding_says_what_it_counts():
    report = diagnose(cases := log(checklist))
    top = report.findings[0]
    held = [case for case in cases if any(check["name"] == "commas" for check in case.meta["checks"])]
    passes = sum(case.label == "pass" for case in held)
    assert f"{len(held)} cases that could be checked, {passes} of which pass, it happens in 48 (" in top.evidence
    marked = report.cases[report.cases["id"].isin(top.cases) & (report.cases["half"] == "confirmation")]
    assert top.sureness.startswith(f"Confirmed on the held-out half: it happens in {len(marked)} of ")


def test_a_full_column_does_not_restate_a_grade_that_nearly_all_share():
    cases = [replace(case, label=n < 2) for n, case in enumerate(labelled(bool, genre=either("poem", "essay")))]
    assert "genre" not in " ".join(diagnose(cases).caveats)


def test_mark_leaves_a_case_open_if_a_feature_raises_on_it():
    cases = [replace(case, label=n % 2 == 0) for n, case in enumerate(labelled(bool, 60))]
    features = {"odd": lambda case: 1 / (int(case.id) % 5) > 0 and int(case.id) % 2 == 1}
    report = diagnose(cases, features=features)
    with pytest.warns(UserWarning, match="`odd` raised an error on 1 case"):
        marks = report.mark(cases[:3], features=features)[1]
    assert marks.isna().tolist() == [True, False, False] and marks.dropna().tolist() == [True, False]
    with pytest.raises(MechdxError, match="`features` is a dict of names and functions"):
        report.mark(cases, features=[len])


def test_half_an_emoji_is_read_printed_and_saved(tmp_path):
    half = "\ud83d"
    rows = [
        {"id": f"{n}{half}", "prompt": f"{n}? {half}", "expected": "cat", "observed": f"dog{half}", half: [half * n]}
        for n in range(3)
    ]
    (path := tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    report = diagnose(path, features={"own": lambda case: case.id + half})
    assert "dog\ufffd" in repr(report) and report._repr_html_().encode()
    assert mechdx.read_report(report.save(tmp_path / "report")).cases["prompt"][0] == "0? \ufffd"
    changes = mechdx.compare(path, lambda prompt: f"cat {half}", progress=False)
    assert changes.table["reply_b"][0] == "cat \ufffd"
    (case,) = mechdx.read_cases([Case(half, image="caf\udce9.png")])
    assert (case.prompt, case.image) == ("\ufffd", "caf\udce9.png")


@pytest.mark.parametrize("held", ["a list", "records", "a cell of JSON", "context"])
def test_a_retrieval_miss_is_found_in_passages_that_are_no_part_of_the_prompt(held):
    def build(draws, planted):
        gold, *others = draws.sample(WORDS, 4)
        texts = [f"See:\n{word.title()}." for word in (others if planted else [gold, *others[1:]])]
        given = {
            "a list": {"meta": {"retrieved_contexts": texts, "reference_contexts": [gold]}},
            "records": {"meta": {"documents": [{"text": one, "rank": 1} for one in texts]}},
            "a cell of JSON": {"meta": {"Contexts": json.dumps(texts)}},
            "context": {"context": texts},
        }[held]
        observed = others[1] if planted or draws.random() < 0.05 else gold
        return Case(f"Where is item {draws.randrange(10**6)}?", [f"old {gold}", gold], observed=observed, **given)

    cases = log(build)
    top = diagnose(cases).findings[0]
    assert top.confirmed and top.headline.endswith("whose passages do not mention the right answer.")
    assert set(top.cases) == {case.id for case in cases if case.id[0] == "p"}
    assert what_to_do(top).startswith("Improve the retrieval")


@pytest.mark.parametrize("trait", ["brightness", "contrast", "colour saturation", "shorter side"])
def test_failures_on_one_kind_of_image(trait, tmp_path):
    def build(draws, planted):
        shown = {"brightness": 120, "contrast": 60, "colour saturation": 0.5, "shorter side": 600}
        if planted:
            shown[trait] = {"brightness": 90, "contrast": 5, "colour saturation": 0, "shorter side": 300}[trait]
        level, spread, colour, side = shown.values()
        gray = np.repeat([level - spread, level + spread], side // 2)[:, None, None] * np.ones((side, 600, 1))
        pixels = gray * [1 + 0.5 * colour, 1 - 0.1 * colour, 1 - 0.8 * colour]  # as bright as the gray
        path = tmp_path / f"{draws.randrange(10**9)}.jpg"
        Image.fromarray(pixels.astype(np.uint8)).save(path)
        return Case("Is it so?", label=not planted, image=path)

    cases = log(build, n=60)
    (tmp_path / "broken.jpg").write_bytes(cases[0].image.read_bytes()[:700])
    report = diagnose([*cases, Case("Is it so?", label=True, image=tmp_path / "broken.jpg", id="broken")])
    top = report.findings[0]
    assert top.confirmed and f"whose image has a {trait} of under" in " ".join([top.headline, *top.also])
    assert set(top.cases) == {case.id for case in cases if case.id[0] == "p"}
    assert trait != "shorter side" or "under 600 pixels" in top.text
