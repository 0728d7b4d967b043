"""The mechanism step on tiny models: against plain hooks, and with causes that were planted."""

from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
import torch

import mechdx
from mechdx import Case
from mechdx.core.errors import CaseError
from mechdx.core.journal import Journal
from mechdx.diagnosis.evaluator import Evaluator
from mechdx.diagnosis.margins import margins, scored_pair
from mechdx.diagnosis.mechanism import counterfactuals, unit_search
from mechdx.diagnosis.mechanism import step as mechanism
from mechdx.diagnosis.mechanism.context import MechanismContext
from mechdx.diagnosis.mechanism.foils import contested
from mechdx.diagnosis.study import StepOutput, Study
from mechdx.engine.attribution import Contrast
from mechdx.engine.sweeps import Sweep
from mechdx.models.budget import CallBudget
from mechdx.stats import one_sided
from tests.support import oracle, tiny
from tests.support.helpers import token

WORDS = ["Mary", "John", "Tom", "James", "Anna", "park", "book", "store", "drink", "cat", "dog", "Paris", "Rome"]
CASE = replace(tiny.CASES[0], corrupted=None)


def known_to(module, words, n=80, **more):
    """Cases that the model gets right: its favourite word against its least favourite."""
    rng = np.random.default_rng(0)
    prompts = ["So " + " ".join(rng.choice(WORDS, 4)) + " and" for _ in range(n)]
    with torch.no_grad():
        logits = module(torch.tensor(words(prompts)["input_ids"])).logits[:, -1, [token(words, f" {w}") for w in WORDS]]
    return [Case(p, WORDS[row.argmax()], WORDS[row.argmin()], **more) for p, row in zip(prompts, logits, strict=True)]


def study_of(model, cases):
    cases = [replace(case, id=str(at)) for at, case in enumerate(cases)]
    evaluator = Evaluator(model, cases, CallBudget(), max_new_tokens=1, progress=False)
    graded = evaluator.graded(cases)
    return Study(
        evaluator=evaluator,
        cases=[outcome.case for outcome in graded],
        failed=np.array([outcome.case.label == "fail" for outcome in graded], float),
        margins=np.array([outcome.margin for outcome in graded]),
        groups=np.arange(len(cases)),
        clusters=np.arange(len(cases)),
        confirming=np.arange(len(cases)) % 2 == 1,
        progress=False,
    )


def investigated(study, calls=1000):
    """The step's output, without what it only observed."""
    step, made = mechanism.planned(study.model, study.cases, calls), study.evaluator.call_budget.made
    output = mechanism.investigate(study, step, StepOutput())
    for candidate in output.candidates:
        for treatment in (None, candidate.treatment, *candidate.controls):
            study.right(study.rows(confirming=True, most=candidate.most), treatment)
    assert study.evaluator.call_budget.made - made <= step.calls <= calls
    output.leads = [(key, lead) for key, lead in output.leads if lead.intervention]
    return output


@pytest.fixture(scope="module")
def cases(words):
    return known_to(tiny.llama(), words)


@pytest.fixture(scope="module")
def sabotaged(model):
    return model.edited(mechdx.Scale("1.2", -12))


def hooked(twin, words, changes):
    final = oracle.logits(twin, words.encode(CASE.prompt), changes)
    return oracle.margin(token(words, " Mary"), token(words, " John"))(final)


def scale(layer, head, factor):
    def change(value):
        value[:, :, head] *= factor
        return value

    return layer, "head", change


def test_margins_scalings_and_slopes_agree_with_hooks(family, words):
    model, twin = family
    pair, journal = scored_pair(model, CASE), Journal()
    bad, good = margins(model, [replace(CASE, foil="Mary"), CASE], journal)
    assert isinstance(bad, CaseError) and good.value == pytest.approx(hooked(twin, words, []), abs=1e-3)

    trials = [(mechdx.Scale("0.1", 0),), (mechdx.Scale("1.0", -1), mechdx.Scale("3.2", -1))]
    (scores,) = Sweep(direction="clean").run(model, [(pair, trials)], journal)
    wanted = [hooked(twin, words, changes) for changes in ([scale(0, 1, 0)], [scale(1, 0, -1), scale(3, 2, -1)])]
    np.testing.assert_allclose(scores.patched, wanted, atol=1e-3)

    contrast = Contrast(model=model, journal=journal, noise_scale=0, shortcuts=True, memory=None)
    (slopes,) = contrast.slopes([pair], [(1, "heads"), (3, "heads")])
    for row, head in ((0, (1, 0)), (1, (3, 2))):
        up, down = (hooked(twin, words, [scale(*head, 1 + step)]) for step in (0.01, -0.01))
        assert slopes[row, head[1]] == pytest.approx((up - down) / 0.02, rel=0.02, abs=2e-3)


@pytest.mark.parametrize("layer, head, factor", [(0, 1, 12), pytest.param(3, 0, -12, marks=pytest.mark.slow)])
def test_a_head_sabotaged_in_the_weights_is_named_first(words, cases, layer, head, factor):
    module = tiny.llama()
    with torch.no_grad():
        module.model.layers[layer].self_attn.o_proj.weight[:, 8 * head : 8 * head + 8] *= factor
    output = investigated(study_of(mechdx.load(module, tokenizer=words), cases))
    ((_, lead),) = output.leads
    assert lead.role == "cause" and lead.details["heads"] == [f"{layer}.{head}"]
    assert lead.after.mean() > max(lead.before.mean(), lead.own.mean()) + 0.1
    assert output.results["head_scaling"].plot() and output.results["head_scaling"].plot("trials")


@pytest.mark.parametrize(
    "layer, neuron, factor",
    [(1, 7, -400), *(pytest.param(*one, marks=pytest.mark.slow) for one in [(0, 20, 400), (2, 33, 400), (3, 5, -400)])],
)
def test_a_neuron_sabotaged_in_the_weights_is_named_first(words, cases, layer, neuron, factor):
    module = tiny.llama()
    with torch.no_grad():
        module.model.layers[layer].mlp.down_proj.weight[:, neuron] *= factor
    output = investigated(study_of(mechdx.load(module, tokenizer=words), cases))
    ((_, lead),) = output.leads
    assert lead.details["neurons"] == [f"{layer}.{neuron}"] and not lead.details["heads"]
    assert lead.after.mean() > max(lead.before.mean(), lead.own.mean()) + 0.1
    (candidate,) = output.candidates
    for control in candidate.controls:
        (edit,) = control.settings["edits"]
        assert edit["site"].startswith(f"neurons.{layer}.") and edit["site"] != f"neurons.{layer}.{neuron}"


def test_the_confirmation_half_chooses_nothing(sabotaged, cases):
    turned = [replace(c, expected=c.foil, foil=c.expected) if at % 2 else c for at, c in enumerate(cases)]
    first, second = (investigated(study_of(sabotaged, variant)) for variant in (cases, turned))
    assert first.candidates == second.candidates and first.leads[0][1].details["heads"] == ["1.2"]
    assert all("heads.1.2" not in str(control) for control in first.candidates[0].controls)


def test_with_random_labels_nothing_holds_on_the_confirmation_half(model, cases):
    turned = np.random.default_rng(1).random(len(cases)) < 0.35
    noisy = [replace(c, expected=c.foil, foil=c.expected) if t else c for c, t in zip(cases, turned, strict=True)]
    output = investigated(study_of(model, noisy))
    assert output.results["head_scaling"].summary["change_when_silenced"]
    for _, lead in output.leads:
        held = np.array(lead.ids, int) % 2 == 1
        assert one_sided.gains(lead.before[held], lead.after[held], np.arange(held.sum())) > 0.05


def test_generated_answers_are_fixed_by_generation(words):
    module = tiny.llama()
    with torch.no_grad():
        module.lm_head.weight[np.setdiff1d(range(512), [token(words, f" {word}") for word in WORDS])] = 0
    asked = [replace(case, foil=None) for case in known_to(module, words)]
    study = study_of(mechdx.load(module, tokenizer=words).edited(mechdx.Scale("3.1", -12)), asked)
    output = investigated(study)
    ((_, lead),) = output.leads
    assert lead.details["heads"] == ["3.1"] and lead.after.mean() > max(lead.before.mean(), lead.own.mean()) + 0.2


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("family, backend", [("qwen3_5", "auto"), ("llama", "transformer_lens")])
def test_a_hybrid_and_transformer_lens(words, family, backend):
    module = tiny.TEXT_MODELS[family]()
    asked = known_to(module, words)
    edited = mechdx.load(module, tokenizer=words, backend=backend).edited(mechdx.Scale("2.1", -20))
    assert investigated(study_of(edited, asked)).leads[0][1].details["heads"] == ["2.1"]


def test_a_small_budget_and_no_gradients(sabotaged, cases, monkeypatch):
    monkeypatch.setitem(sabotaged.layout, "gradients", False)
    assert "at least" in mechanism.planned(sabotaged, cases, 30)
    assert investigated(study_of(sabotaged, cases), 500).leads[0][1].details["heads"][0] == "1.2"


def test_a_spent_budget_ends_the_search(sabotaged, cases):
    study = study_of(sabotaged, cases)
    study.evaluator.call_budget.limit = study.evaluator.call_budget.made + 30
    output = investigated(study)
    assert not output.leads and "budget was spent" in output.caveats[0]


def test_layers_stand_in_for_heads_that_fail_their_check(model, cases, monkeypatch):
    edited = model.edited(mechdx.Scale("attn_out.2", -12))
    monkeypatch.setattr(edited, "check_failure", lambda name, prove=True: "it failed" if name == "heads" else None)
    output = investigated(study_of(edited, cases))
    assert output.leads[0][1].details["layers"] == [2] and "attention layer 2" in output.candidates[0].name
    assert "Whole layers" in output.caveats[0] and output.results["head_scaling"].plot()


def test_a_wrecked_model_earns_nothing(model, cases):
    """A margin that rises while the answer grows less likely is no gain."""
    study = study_of(model, [replace(case, expected=case.foil, foil=case.expected) for case in cases[:20]])
    context = MechanismContext(study, model, "heads")
    search = unit_search.Search()
    unit_search.search(context, search, 2000, ())
    trial = max(search.trials, key=lambda trial: len(trial.units))
    edited = model.edited(*(mechdx.Scale(head, trial.factor) for head in trial.units))
    for row in search.tried:
        case, chances = study.cases[row], []
        for variant in (model, edited):
            with (patched := mechdx.patch(variant)).trace(case.prompt):
                logits = patched.logits.save()
            chances.append(logits[0, -1].softmax(-1)[token(model.encoder.tokenizer, f" {case.expected}")])
        assert (search.earned[trial][row] > search.margins[row]) <= bool(chances[1] >= chances[0])


def test_heads_that_carry_a_pair_are_a_symptom_where_no_scaling_helps(words, cases):
    """Only head 1.2 reads the prompt. Each prompt is asked with both answers, so a scaling breaks what it fixes."""
    module = tiny.llama()
    with torch.no_grad():
        for index, layer in enumerate(module.model.layers):
            factors = torch.zeros(layer.self_attn.o_proj.in_features)
            factors[16:24] = 12 if index == 1 else 0
            layer.self_attn.o_proj.weight *= factors
        prompts = [case.prompt for case in cases[:30]]
        logits = module(torch.tensor(words(prompts)["input_ids"])).logits[:, -1]
    logit_of = {word: logits[:, token(words, f" {word}")] for word in WORDS}
    # The two words between which the prompts divide most evenly.
    first, second = min(
        combinations(WORDS, 2), key=lambda pair: (logit_of[pair[0]] - logit_of[pair[1]]).sign().sum().abs()
    )
    paired = [
        Case(prompt, expected, foil, corrupted=prompts[(logit_of[expected] - logit_of[foil]).argmax()])
        for expected, foil in ((first, second), (second, first))
        for prompt in prompts
    ]
    output = investigated(study_of(mechdx.load(module, tokenizer=words), paired))
    ((key, lead),) = output.leads
    assert (key, lead.role, lead.details["heads"]) == ("causal_trace", "symptom", ["1.2"])
    assert lead.after.all() and lead.before.mean() < 0.75 and not output.candidates


def test_media_are_paired_with_a_blank(vlm):
    shown = [Case("Is there a cat?", "Yes", "No", image=tiny.picture(seed)) for seed in range(8)]
    scores = margins(vlm[0], shown, Journal())
    wrong = [replace(c, expected="No", foil="Yes") if s.value > 0 else c for c, s in zip(shown, scores, strict=True)]
    output = investigated(study_of(vlm[0], wrong), 400)
    assert output.results["causal_trace"].summary["n_ok"] and "blanked" in output.results["causal_trace"].caveats[0]


@pytest.mark.parametrize(
    "rewrite, case, wanted",
    [
        (counterfactuals._exchanged, Case("It is Rome. It is", "Paris", "Rome"), "It is Paris. It is"),
        (counterfactuals._exchanged, Case("It is Rome. It is", "Rome", "Paris"), "It is Paris. It is"),
        (counterfactuals._exchanged, Case("Romeo is in", "Paris", "Rome"), None),
        (counterfactuals._without_sentence, Case("Well. It is Rome. It is", "Paris", "Rome"), "Well. It is"),
        (
            counterfactuals._reordered,
            Case("?\nA. x\nB. y\nC. z", "C", "A", options=["x", "y", "z"]),
            "?\nA. z\nB. y\nC. x",
        ),
    ],
)
def test_rewrites(rewrite, case, wanted):
    assert rewrite(case) == wanted


CHOICE = "Which is a city?\nA. cat\nB. Paris\nC. dog"


@pytest.mark.parametrize(
    "case, wanted",
    [
        (Case(CHOICE, "Paris", observed="The answer is (C).", label=False), ("The answer is (", ["B"], ["C"])),
        (Case(CHOICE, "B", observed="cat", label=False), (None, ["Paris"], ["cat"])),
        (Case(CHOICE, "B", observed="B", label=True), (None, ["B"], ["A", "C"])),
        (Case("Is it?", "yes", observed="No, it is not.", label=False), (None, "Yes", ["No"])),
        (Case("Add 2 and 2.", "4", observed="The answer is 5.", label=False), ("The answer is", "4", ["5"])),
    ],
)
def test_a_wrong_reply_is_the_foil(model, case, wanted):
    made = contested(model, case)
    assert (made.response, made.expected, made.foil) == wanted
