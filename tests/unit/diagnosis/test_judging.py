"""`diagnose` with a scripted judge, which knows what an animal is."""

import json
import re
from dataclasses import replace

import pandas as pd
import pytest

import mechdx
from benchmarks.judge import ANIMALS, QUESTION, planted
from mechdx import MechdxError
from mechdx.diagnosis.hypotheses.judged import hypotheses_in

CASES = [replace(case, id=f"c{at}") for at, case in enumerate(planted(80, 0))]
ABOUT_ANIMALS = {case.id for case in CASES if case.asked.split()[3].rstrip(",") in ANIMALS.split()}


def scripted(proposal=f"1. Is the prompt in French?\n2. **{QUESTION}**\n3. Is the answer wrong?"):
    def judge(prompt):
        judge.prompts.append(prompt)
        if "Propose" in prompt:
            return proposal
        return "Yes" if QUESTION in prompt and re.search(rf"\d ({ANIMALS.replace(' ', '|')}),", prompt) else "No"

    judge.prompts = []
    return judge


def test_a_judge_proposes_from_one_half_and_marks_without_outcomes(tmp_path):
    judge = scripted()
    plan = mechdx.plan_diagnosis(None, CASES, judge=judge)
    assert not judge.prompts
    report = mechdx.diagnose(None, CASES, judge=judge, progress=False)
    top = report.findings[0]
    assert top.confirmed and f"yes to “{QUESTION}”" in top.headline and set(top.cases) == ABOUT_ANIMALS
    assert "discovery_p" not in top.details and len(judge.prompts) == report.about["calls"]["made"] <= plan.calls

    proposing = "".join(prompt for prompt in judge.prompts if "Propose" in prompt)
    halves = report.cases.groupby("half")["prompt"].agg(lambda prompts: sum(text in proposing for text in prompts))
    assert halves["confirmation"] == 0 and halves["discovery"] > 20
    marking = [prompt for prompt in judge.prompts if "Propose" not in prompt]
    assert not any(re.search("fail|pass|right answer|wrong", prompt, re.I) for prompt in marking)
    assert sum("French" in prompt for prompt in marking) == 40  # it showed nothing, so never met the other half

    stored = mechdx.read_report(report.save(tmp_path))
    assert set(stored.mark(CASES, judge=judge)[1].loc[lambda marks: marks].index) == ABOUT_ANIMALS
    with pytest.raises(MechdxError, match="Pass `judge=`"):
        stored.mark(CASES)


def test_the_users_question_goes_to_every_case_within_the_budget():
    report = mechdx.diagnose(None, CASES, judge=scripted("I see nothing:"), questions=QUESTION, progress=False)
    assert report.findings[0].confirmed and set(report.findings[0].cases) == ABOUT_ANIMALS
    assert len(report.results["question 1"].table) == 80 and "proposed nothing" in repr(report)
    judge = scripted()
    report = mechdx.diagnose(None, CASES, 50, judge=judge, questions=[QUESTION], progress=False)
    assert 48 <= len(judge.prompts) <= 50 and "budget" in report.not_run["judge"]
    with pytest.raises(MechdxError, match="need a model to answer them"):
        mechdx.diagnose(None, CASES, questions=[QUESTION])


@pytest.mark.parametrize(
    ("reply", "hypotheses"),
    [
        ("Sure:\n- Q1: Does it rhyme? (mostly)\n- Is the final answer incorrect?", ["Does it rhyme?"]),
        ('```json\n[{"hypothesis": "Does it rhyme?"}]\n```', ["Does it rhyme?"]),
        (
            "Ideas are these:\n1) The prompt has a date.\nThe reply is wrong.",
            ["Is this true of the case: The prompt has a date?"],
        ),
    ],
)
def test_proposals_as_judges_write_them(reply, hypotheses):
    assert list(hypotheses_in(reply)) == hypotheses


def test_the_command_previews_the_cost(command, monkeypatch, tmp_path):
    rows = [{"question": case.asked, "gold": case.expected, "prediction": case.observed} for case in CASES]
    pd.DataFrame(rows).to_csv(tmp_path / "log.csv", index=False)
    judge = scripted()
    monkeypatch.setattr("mechdx.cli.inputs.load_model", lambda name, _: name and mechdx.load(judge))
    arguments = ("diagnose", tmp_path / "log.csv", "--judge", "mine", "--question", QUESTION, "--json")
    plan = json.loads(command(*arguments, "--dry-run")[1])
    assert not judge.prompts and {step["key"]: step["calls"] for step in plan["steps"]}["questions"] == 80
    report = json.loads(command(*arguments, "--out", tmp_path / "report")[1])
    assert QUESTION in report["findings"][0]["headline"] and 80 < len(judge.prompts) <= plan["calls"]
