"""Tasks whose answers are a closed set, in which one class may read like another."""

from dataclasses import replace

import pytest

import mechdx
from mechdx import Case
from mechdx.diagnosis.page.html import page

CONFUSED = {"Billing": "Billing dispute", "Shipping": "Shipping, Europe"}
CLASSES = [*CONFUSED, *CONFUSED.values()]
CASES = [Case(f"Ticket {1000 + at}", CLASSES[at % 4], id=str(at)) for at in range(80)]


def routed(prompt):
    at = int(prompt.split()[1]) - 1000
    return CONFUSED.get(CLASSES[at % 4], CLASSES[at % 4]) if at < 40 else CLASSES[at % 4]


@pytest.mark.parametrize("given", ["replies", "labels", "a model"])
def test_a_reply_that_names_another_class_fails(given):
    assert [mechdx.grade(said, gold) for gold, said in CONFUSED.items()] == ["unknown", "pass"], "taken alone"
    cases = CASES if given == "a model" else [replace(case, observed=routed(case.prompt)) for case in CASES]
    if given == "labels":
        cases = [replace(case, label=case.observed == case.expected) for case in cases]
    report = mechdx.diagnose(routed if given == "a model" else None, cases, budget=120, progress=False)
    wrong = [case.id for case in CASES if routed(case.prompt) != case.expected]
    assert list(report.cases["id"][report.cases["label"] == "fail"]) == wrong and len(wrong) == 20
    assert (report.counts["ungraded"], report.counts["set_apart"]) == (0, 0)


def test_open_answers_and_values_are_not_classes():
    cities = [Case(f"Where is {at}?", f"Town{at}", observed=f"Town{at}") for at in range(20)]
    cities += [Case("Where is A?", "Paris", observed="Paris, France"), Case("And B?", "Paris, France", observed="Rome")]
    halves = [Case(f"Half of 1, again {at}", gold, observed="0.5") for at, gold in enumerate(["1/2", "0.5"] * 10)]
    assert mechdx.diagnose(None, cities * 3, progress=False).counts["failed"] == 3
    assert mechdx.diagnose(None, halves, progress=False).counts["failed"] == 0


def test_what_the_grader_cannot_decide_is_said_on_the_first_screen():
    cases = [Case(f"What is {at}?", f"thing{at}", observed=f"thing{at % 15}") for at in range(20)]
    report = mechdx.diagnose(None, [*cases, Case("And this?", "dog", observed="It is a hot dog.", id="x")])
    assert any("(x): The grader cannot tell" in note and "hot dog.” for “dog”" in note for note in report.caveats)
    assert '"verdict">5 of 20 cases fail (25%). Another 1 could not be graded.</p>' in page(report)
