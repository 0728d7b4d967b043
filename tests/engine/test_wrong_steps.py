"""Chains of reasoning in the mechanism step: where they go wrong, the contest there, and a planted cause."""

from dataclasses import replace

import pytest
import torch

import mechdx
from mechdx import Case
from mechdx.core.errors import CaseError
from mechdx.diagnosis.margins import scored_pair
from mechdx.diagnosis.mechanism import wrong_steps
from mechdx.diagnosis.mechanism.foils import contested
from mechdx.diagnosis.study import StepOutput
from tests.engine.test_mechanism import investigated, study_of
from tests.support import adding, tiny

WORDY = "First we count them all, one by one. " * 3


@pytest.mark.parametrize(
    ("reply", "wanted"),
    [
        ("2+4=6. 6×7=41. 41+8=50. Answer: 50", ("2+4=6. 6×7=", "42", "41")),
        ("It is 6 * 7 = $<<6*7=41>>41 in all.\n#### 41", ("It is 6 * 7 = $<<6*7=", "42", "41")),
        ("It is 6 * 7 = <<6*7=42>>41 in all.\n#### 41", ("It is 6 * 7 = <<6*7=42>>", "42", "41")),
        (r"\(300 \times 7 = \mathbf{2,400}\). Answer: 5", (r"\(300 \times 7 = \mathbf{", "2,100", "2,400")),
        ("So 50*900 = 450,000. Answer: 5", ("So 50*900 =", "45000", "450,000")),
        ("So 3 - 8 = 5. Answer: 5", ("So 3 - 8 =", "-5", "5")),
        ("So 5 / 4 = 1.50. Answer: 5", ("So 5 / 4 =", "1.25", "1.50")),
        ("So 10 / 3 = 5. Answer: 5", ("So 10 / 3 =", "3.33", "5")),
        ("So 6*7 = 420 cats. Answer: 5", ("So 6*7 =", "42 cats.", "420 cats.")),
        ("6*7=41. No, 6*7=42. 42+1=44. Answer: 44", ("6*7=41. No, 6*7=42. 42+1=", "43", "44")),
        ("<think>\n6*7=41\n</think>\n\nSo 41+1=42. Answer: 42", ("<think>\n6*7=", "42", "41")),
        ("6*7=41\n</think>\n\nAnswer: 41", ("<think>\n6*7=", "42", "41")),
    ],
)
def test_a_failure_is_contested_at_its_first_false_equation(model, reply, wanted):
    made = contested(model, Case("How many?", "1000", observed=reply, label=False))
    assert (made.response, made.expected, made.foil) == wanted


def test_other_chains(model):
    passing = Case("How many?", "50", observed="2+4=6. 6×7=42. 42+8=50. Answer: 50", label=True)
    made = contested(model, passing)
    assert (made.response, made.expected, made.foil) == ("2+4=6. 6×7=", "42", None)
    made = contested(model, Case("Is it?", "yes", observed=f"There is no doubt. {WORDY}Answer: Yes", label=True))
    assert (made.response, made.expected, made.foil) == (f"There is no doubt. {WORDY}Answer:", "Yes", ["No"])
    for reply in (passing.observed, f"{WORDY}Answer: 50", "So 75 + 25 = <<2*25=50>>50.\n#### 50"):
        with pytest.raises(CaseError, match="no miscalculated result"):
            contested(model, replace(passing, expected="51", observed=reply, label=False))


def test_a_slip_is_traced_only_if_this_model_prefers_it(model, words):
    """The margin is held to the plain model's logits, with a space before the value or without."""
    starts = [f"<think>\nSo 1+1=2.\n2+{n}=" for n in range(8)]
    wrong = [str((n + 5) % 10) for n in range(8)]
    replies = [f"{start}{value}.\n</think>\nAnswer: 77" for start, value in zip(starts, wrong, strict=True)]
    study, output = study_of(model, [Case("Add:", "70", observed=reply) for reply in replies]), StepOutput()
    chains = wrong_steps.locate(study, model, 200, output)
    table = output.results["wrong_step"].table
    assert set(table["step"]) == {2} and set(table["n_steps"]) == {3} and study.evaluator.call_budget.made == 8
    for row, start in enumerate(starts):
        ids = model.encoder.encode("Add:", response=start).ids
        sides = [[words.encode(gap + value) for value in (str(2 + row), wrong[row])] for gap in ("", " ")]
        logits = [tiny.llama()(torch.tensor([ids + right[:-1]])).logits[0, -1].detach() for right, _ in sides]
        spelled = [float(last[right[-1]] - last[bad[-1]]) for last, (right, bad) in zip(logits, sides, strict=True)]
        (margin,) = (one for one in spelled if one == pytest.approx(table["margin"][row], abs=1e-3))
        assert (chains[row] == wrong_steps.NOT_ITS_OWN) == (margin > 0)
    assert 0 < sum(isinstance(chain, Case) for chain in chains.values()) < 8


def test_a_chat_models_thought_stays_open():
    thinker = mechdx.load(tiny.llama(), tokenizer=tiny.tokenizer(chat=True), thinking=True)
    made = contested(thinker, Case("Add.", "42", observed="<think>\n6*7=41\n</think>\n\nAnswer: 41", label=False))
    assert scored_pair(thinker, made).clean.text.endswith("assistant\n<think>\n6*7=")


def test_rollouts_stay_within_the_budget(model, tmp_path):
    study = study_of(model, [Case(f"Add {n}.", "400", observed=f"{WORDY}Answer: 5") for n in range(8)])
    output = investigated(study, 250)
    reasons = mechdx.read_result(output.results["wrong_step"].save(tmp_path)).table["reason"]
    assert 0 < study.evaluator.call_budget.made <= 100 and not study.evaluator.call_budget.refused
    assert 0 < reasons.str.contains("budget").sum() < 8 and "Too few failures" in output.not_run["mechanism"]


@pytest.mark.slow
@pytest.mark.parametrize("style", adding.STYLES)
def test_a_head_that_spoils_the_middle_step_is_named(style, tmp_path):
    module, words = adding.trained(style)
    model = mechdx.load(module, tokenizer=words)
    questions = dict(zip(map(str, range(1000)), adding.QUESTIONS, strict=False))
    cases = adding.cases()
    if style == "rollouts":  # stored replies, where the others are fresh
        cases = [replace(c, observed=adding.reply_to(q := questions[c.id], style, adding.slips(q))) for c in cases]
    report = mechdx.diagnose(model, cases, 4000, max_new_tokens=48, progress=False)
    report = mechdx.read_report(report.save(tmp_path))

    table = report.results["wrong_step"].table
    found = table[table["status"] == "ok"]
    assert len(found) >= (len(table) if style == "equation" else 6) and set(found["found_by"]) == {style}
    explanations = report.cases.set_index("id")["explanation"]
    for row in found.itertuples():
        total = sum(questions[row.id][:3])
        assert (row.step, row.written, row.right) == (2, str(total - 1), str(total))
        assert "step 2 of 4" in explanations[row.id]
    assert any(finding.confirmed and finding.details.get("heads") == [adding.HEAD] for finding in report.findings)
