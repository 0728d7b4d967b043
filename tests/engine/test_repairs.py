"""Fitted repairs and the harm of remedies, on tiny models: against plain hooks, planted rules and random labels."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import mechdx
from mechdx import Case, MechdxError
from mechdx.core.journal import Journal
from mechdx.diagnosis import margins, remedy_trials
from mechdx.diagnosis.evaluator import Evaluator
from mechdx.diagnosis.plan import make_plan
from mechdx.diagnosis.remedies.treatment import Treatment
from mechdx.diagnosis.repair import ladder
from mechdx.diagnosis.repair.lessons import lessons_of, usual_phrasing
from mechdx.diagnosis.side_effects import OtherCases, SideEffects
from mechdx.diagnosis.study import Candidate
from mechdx.diagnosis.timetable import Timetable
from mechdx.engine.fitting import Fitting
from mechdx.engine.neutral_loss import neutral_passages, text_to_fit_on
from mechdx.engine.teaching import EditForm, Lesson, teach
from mechdx.models.budget import CallBudget
from tests.engine.test_mechanism import WORDS, known_to, study_of
from tests.support import tiny
from tests.support.helpers import token

slow = pytest.mark.slow
FORMS = [
    EditForm("scale", ("heads",), (0, 1)),
    EditForm("add", ("attn_out",), (1,)),
    EditForm("low_rank", ("attn_out", "mlp_out"), (0, 1), 2),
]


def ruled(n=80, seed=0, foil=True):
    """Cases with a rule that a random model does not know: the answer follows from the last word."""
    rng = np.random.default_rng(seed)
    cases = []
    for side in rng.integers(2, size=n):
        prompt = f"So {' '.join(rng.choice(WORDS, 4))} {('cat', 'dog')[side]}"
        right, wrong = ("Paris", "Rome")[:: 1 if side else -1]
        cases.append(Case(prompt, right, wrong if foil else None))
    return cases


def fitting(model, shortcuts=True):
    return Fitting(model=model, journal=Journal(), shortcuts=shortcuts, memory=None)


def lessons(model, words):
    """Prompts and answers of unequal lengths, so that some are padded, after an opening that they share."""
    texts = [
        ("So Mary and John and Tom", ["Paris"]),
        ("So the cat and dog and Tom", ["Rome", "book"]),
        ("So Anna", ["cat"]),
    ]
    return [
        Lesson(
            model.encoder.encode_case(Case(f"{' '.join(WORDS)} {text}")), [token(words, f" {word}") for word in answer]
        )
        for text, answer in texts
    ]


@pytest.mark.parametrize("form", FORMS, ids=lambda form: form.op)
@pytest.mark.parametrize(
    "family", ["llama", *(pytest.param(name, marks=slow) for name in ("gpt2", "qwen3_5", "gemma2", "mixtral"))]
)
def test_the_loss_of_a_fit_is_that_of_the_edits_that_it_returns(family, form, words):
    model = mechdx.load(getattr(tiny, family)(), tokenizer=words)
    given = lessons(model, words)
    layers = tuple(index for index in form.layers if form.names[0] in model.layout["layers"][index]["sites"])
    taught = teach(fitting(model), replace(form, layers=layers), given, steps=6, seed=0, held_out=given)

    def loss(one):
        m = mechdx.patch(one)
        total = 0.0
        for prompt, answer in given:
            with m.trace(prompt.ids + answer[:-1]):
                logits = m.logits.save()
            total += torch.nn.functional.cross_entropy(logits[0, -len(answer) :], torch.tensor(answer), reduction="sum")
        return float(total.detach()) / len(given)

    assert taught.losses[0] == pytest.approx(loss(model), abs=1e-4), "a fit starts from no change"
    assert taught.held_out_loss == pytest.approx(loss(model.edited(*taught.edits)), abs=1e-4)
    assert taught.held_out_loss < taught.losses[0] - 1e-3
    assert all(weight.grad is None for weight in model.module.parameters())


@slow
def test_a_fit_is_the_same_without_shortcuts_and_with_pictures(model, words, vlm):
    fast, plain = (teach(fitting(model, on), FORMS[2], lessons(model, words), steps=3, seed=0) for on in (True, False))
    np.testing.assert_allclose(fast.losses, plain.losses, atol=1e-3)
    seeing = vlm[0]
    given = [Lesson(seeing.encoder.encode_case(Case("So", image=tiny.picture(n))), [20 + n]) for n in range(2)]
    taught = teach(fitting(seeing), FORMS[2], given, steps=8, seed=0, held_out=given)
    assert taught.held_out_loss < taught.losses[0]


@slow
def test_a_fit_travels_to_a_simulated_server(model, words):
    remote = mechdx.load(tiny.llama(), tokenizer=words, remote="local")
    here, there = (teach(fitting(one), FORMS[2], lessons(one, words), steps=3, seed=0) for one in (model, remote))
    np.testing.assert_allclose(there.losses, here.losses, atol=1e-3)


@pytest.mark.parametrize("form", FORMS, ids=lambda form: form.op)
def test_the_control_has_the_size_of_the_edit(model, words, form):
    taught = teach(fitting(model), form, lessons(model, words), steps=2, seed=0)
    own, control = taught.edits, taught.random_like(0)
    assert own != control and [edit.site for edit in own] == [edit.site for edit in control]
    size = {
        "scale": lambda edits: sorted(edit.factor for edit in edits),
        "add": lambda edits: [np.linalg.norm(edit.vector) for edit in edits],
        "low_rank": lambda edits: [np.linalg.svd(edit.read.T @ edit.write)[1][:2] for edit in edits],
    }[form.op]
    np.testing.assert_allclose(size(own), size(control), rtol=1e-4)


def test_no_fit_sees_the_text_on_which_harm_is_measured(model):
    seen, measured = ({tuple(ids[:8]) for _, ids in neutral_passages(model, text)} for text in (text_to_fit_on(), None))
    assert len(seen) > 40 and len(measured) == 12 and not seen & measured


def test_a_lesson_follows_the_models_own_reply(model, words):
    evaluator = study_of(model, ruled(2)).evaluator

    def texts(case, usual=None):
        return [(one.prompt.text, words.decode(one.answer)) for one in lessons_of(evaluator, model, case, usual)]

    replies = [" John.", " Tom. So Mary", " Tom, and Anna", " cat.\nThe answer is John"]
    log = [Case("So", "Mary", observed=reply, label=False) for reply in replies]
    log += [Case("So", 3, observed=f" {n}.", label=False) for n in (4, 5, 6)]
    usual = usual_phrasing(model, log)
    assert [texts(case, usual) for case in log[:4]] == [[("So", " Mary.</s>")]] * 4

    assert texts(Case("Who?", "Mary", observed="The answer is John. Yes", label=False)) == [
        ("Who? The answer is", " Mary.")
    ]
    assert texts(Case("So Tom and", "Mary", observed="", label=False)) == [("So Tom and", " Mary\n")]
    assert texts(Case("So", "cat", observed="cat, and Tom has the dog.", label=True)) == [("So", " cat,")]
    repeated = Case("Sum?", 3, observed="The answer is 4. I am sure that the answer is 4.", label=False)
    assert texts(repeated) == [("Sum? The answer is", " 3.")]
    asked = Case("Which?\nA. cat\nB. dog\nC. Tom\n", "B", observed="A", label=False)
    assert [(text.split("\n")[1 + "ABC".index(answer[0])][3:], answer[0]) for text, answer in texts(asked)] == [
        ("dog", letter) for letter in "BAC"
    ]


@pytest.fixture(scope="module")
def repaired(model):
    return mechdx.diagnose(model, ruled(200), keep=known_to(tiny.llama(), tiny.tokenizer(), 20), progress=False)


def test_a_rule_is_learned_and_holds_on_fresh_cases(model, repaired, tmp_path):
    remedy = next(remedy for remedy in repaired.remedies if "rank" in remedy.name)
    assert remedy.confirmed and remedy.after > remedy.controlled
    assert remedy.keep["n"] == remedy.keep["before"] == 20
    assert repaired.about["calls"]["made"] <= repaired.plan.calls
    assert "did not help on the discovery half" in repaired.not_run[ladder.VECTOR], "no vector can hold that rule"
    assert not any("fitted" in finding.text for finding in repaired.findings), "a fitted repair is no finding"
    stored = mechdx.read_report(repaired.save(tmp_path))
    assert stored.remedies == repaired.remedies
    fresh = study_of(stored.remedies[repaired.remedies.index(remedy)].apply(model), ruled(100, seed=1))
    assert fresh.failed.mean() < 0.35, "three standard errors below guessing"


def test_harm_is_the_added_loss_under_plain_hooks(model):
    study = study_of(model, ruled(2))
    module = tiny.llama()

    def loss():
        losses = []
        for prompt, ids in neutral_passages(model):
            with torch.no_grad():
                logits = module(torch.tensor([prompt.ids + ids[:-1]])).logits[0, -len(ids) :]
            losses.append(float(torch.nn.functional.cross_entropy(logits, torch.tensor(ids))))
        return np.mean(losses)

    before = loss()
    module.model.layers[1].mlp.register_forward_hook(lambda _, __, out: out * 30)
    treatment = Treatment("edits", {"edits": [mechdx.Scale("mlp_out.1", 30).to_dict()]})
    harm = SideEffects(study, OtherCases()).harm(treatment)
    assert harm == pytest.approx(loss() - before, abs=1e-4) and abs(harm) > 1e-2


def test_a_harmful_remedy_is_not_the_one_that_is_applied(model, words, monkeypatch):
    cases = known_to(tiny.llama(), words)
    sabotaged = model.edited(mechdx.Scale("1.2", -12))
    study = study_of(sabotaged, cases)
    whole, part = (
        Candidate(name=name, treatment=Treatment("edits", {"edits": [mechdx.Scale("1.2", factor).to_dict()]}))
        for name, factor in (("Whole", -1 / 12), ("Part", 0.15))
    )

    def tested(keep=()):
        others = OtherCases.read(study.evaluator, keep or None, None, 0, [])
        return remedy_trials.confirm(study, [part, whole], SideEffects(study, others))

    first, second = tested()
    assert (first.name, second.name) == ("Whole", "Part") and first.confirmed and second.confirmed
    assert first.after > second.after and first.reworded["n"] == 30

    # To keep: the sabotaged model's own mistakes, which the remedy undoes.
    mistakes = [replace(case, expected=case.foil, foil=case.expected) for case in np.array(cases)[study.failed == 1]]
    hurting = tested(mistakes)[0]
    assert hurting.confirmed and not hurting.harmless and "hurts the cases to keep" in hurting.text
    assert len(hurting.keep["broken"]) == hurting.keep["before"] - hurting.keep["after"] > 5

    monkeypatch.setattr(SideEffects, "harm", lambda _, treatment: 0.11 if treatment is whole.treatment else 0.1)
    assert [(remedy.name, remedy.harmless) for remedy in tested()] == [("Part", True), ("Whole", False)]


def test_without_a_harmless_remedy_apply_says_why(model, repaired):
    harmful = [replace(remedy, objection="adds too much") for remedy in repaired.remedies]
    report = replace(repaired, remedies=harmful)
    assert report.remedy is None
    with pytest.raises(MechdxError, match=r"No harmless remedy was confirmed\. The best one adds too much"):
        report.apply(model)


@slow
def test_learning_what_answers_look_like_is_no_repair(model):
    rng = np.random.default_rng(0)
    cases = [replace(case, expected=rng.choice(["Paris", "Rome"])) for case in ruled(100, foil=False)]
    report = mechdx.diagnose(model, cases, max_new_tokens=1, progress=False)
    fitted = next(remedy for remedy in report.remedies if "rank" in remedy.name)
    assert fitted.after > fitted.before + 0.25 and not fitted.confirmed and "commonest answer" in fitted.text


def test_slow_replies_do_not_price_the_look_inside_out_of_a_budget_in_time(model, monkeypatch):
    cases = [replace(case, id=str(n)) for n, case in enumerate(ruled(foil=False))]
    monkeypatch.setattr(Timetable, "_time_replies", lambda *_: (0, 1 / 3))
    evaluator = Evaluator(model, cases, CallBudget(), progress=False)
    budget = Timetable(evaluator, 600).budget(cases, seed=0)
    plan, _ = make_plan(evaluator, cases, budget, {}, None, OtherCases())
    calls = {step.key: step.calls for step in plan.steps}
    assert calls["answers"] == 80 and calls["mechanism"] > 200 and calls["repairs"] > 4000
    assert plan.calls <= budget.calls


def test_a_case_that_cannot_be_encoded_does_not_end_the_timing_of_rows(model, monkeypatch):
    cases, scored_pair = ruled(4), margins.scored_pair
    monkeypatch.setattr(margins, "scored_pair", lambda model, case: scored_pair(model, case if case in cases else None))
    seconds, tokens = margins.time_rows(model, [replace(cases[0], prompt="odd"), *cases], Journal())
    assert seconds > 0 and tokens > 1


def test_rungs_that_cannot_run_are_listed_with_the_reason(model):
    log = [replace(case, observed="Rome") for case in ruled(foil=False)]
    for asked, budget, reason in (
        (None, None, "open weights"),
        (lambda prompt: "Rome", 99, "open weights"),
        (model, 250, "budget"),
    ):
        plan = mechdx.plan_diagnosis(asked, log, budget)
        assert all(reason in plan.not_run[rung] for rung in ladder.RUNGS)


def test_cases_to_keep_are_checked_before_any_call(model):
    with pytest.raises(MechdxError, match="`keep` is for testing remedies, which needs a model"):
        mechdx.diagnose(None, [Case("a", "b", observed="b")], keep=ruled(2))
    with pytest.raises(MechdxError, match="In `keep`, there is no `expected` answer to grade 1 case by"):
        mechdx.diagnose(model, ruled(), keep=[Case("So")])
