"""Chains of equal expressions: how they are replayed, and what `arith_audit` makes of them."""

import json
import re
from contextlib import suppress
from fractions import Fraction

import pytest

import mechdx
from mechdx import Case
from mechdx.grading.arithmetic import equations, replayed


@pytest.mark.parametrize(
    ("text", "stated", "true"),
    [
        ("(7 - -7 * 4) = (7 - 28) = -21\n60 * (-21) = -1260", -1260, 2100),
        ("2 - 9 = -6\n10 - 6 = 4", 4, 3),
        ("A = 2 * 3 = 2 + 3 = 5\nB = 9 - 4 = 5\nA - B = 5 - 5 = 0", 0, 1),
        ("A = 1 + 2 = 4\nB = 4 * 4 = 16\nC = A + B = 4 + 16 = 20\nC * 2 = 20 * 2 = 40", 40, 38),
        ("A = 9 + 11 = 20\nB = 3 - 35 = -32\nA - B = 20 - 32 = -12", -12, 52),
    ],
    ids=["first side", "sign", "names with one value", "copied from the question", "substitution"],
)
def test_a_chain_is_worth_its_first_side(text, stated, true):
    assert replayed(equations(text), Fraction(stated), question="((1 + 2) + 4 * 4) * 2") == true


def test_a_name_that_was_given_another_value_makes_no_false_equation():
    assert all(link.holds for link in equations("x = 3 + 4 = 7\nNow let x be 9.\nx + 1 = 9 + 1 = 10"))


def audit(*replies):
    cases = [Case("(2 - -3 * 4) * 2 =", "28", observed=reply) for reply in replies]
    return mechdx.run("arith_audit", None, cases, progress=False).table


def test_the_false_link_is_quoted_with_the_worth_of_its_left_side():
    row = audit("A = (2 - -3 * 4) = (2 - 12) = -10.\nA * 2 = -10 * 2 = -20. So the answer is -20.").iloc[0]
    assert (row["class"], row["first_error"], row["correction"]) == (
        "computation_slip",
        "(2 - -3 * 4) = (2 - 12)",
        "14",
    )


def test_a_reply_that_reaches_no_answer_has_no_wrong_plan():
    table = audit("2 + 12 = 14. The answer is 14.", "A" + " = (2 + 12)" * 30, "2 + 12 = 14. Then we take 14 *")
    assert table["class"].fillna("").tolist() == ["chain_break", "", ""]


def worth_of_plan(reply):
    """What Python makes of a reply's own definitions and final formula; None if they are malformed."""
    names = {"__builtins__": {}}
    with suppress(SyntaxError, NameError, IndexError):
        for name, side in re.findall(r"calculate ([A-Z]) = ([-+*()\dA-Z ]+)=", reply):
            names[name] = eval(side, names)
        return eval(re.findall(r"final equation is ([-+*()\dA-Z ]+)=", reply)[-1], names)


@pytest.mark.parametrize("name", ["bbm_arithmetic", "bbh_cot_arithmetic"])
def test_the_slips_are_the_wrong_replies_with_a_sound_plan(shared, name):
    rows = [json.loads(line) for line in (shared / "failures" / f"{name}.jsonl").read_text().splitlines()]
    classes = mechdx.run("arith_audit", None, rows, progress=False).table["class"]
    verdicts = [
        (kind == "computation_slip", worth == int(row["expected"]))
        for row, kind in zip(rows, classes, strict=True)
        if kind not in ("clean", "errors_but_correct") and (worth := worth_of_plan(row["observed"])) is not None
    ]
    assert len(verdicts) > 100 and all(slip == sound for slip, sound in verdicts)
