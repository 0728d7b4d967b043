"""`Attend` and the remedy that rests on it, against an additive mask in plain torch."""

import math
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import mechdx
from mechdx import Attend, Case, CheckFailed, MechdxError
from mechdx.core.journal import Journal
from mechdx.diagnosis.evaluator import Evaluator
from mechdx.diagnosis.mechanism import attention_remedy
from mechdx.diagnosis.study import StepOutput, Study
from mechdx.models.budget import CallBudget
from mechdx.models.protocol import Call
from tests.support import tiny
from tests.support.contract import PICTURED, assert_same_result, quick
from tests.support.helpers import analyze, token, trace
from tests.support.patching import logits_of

LONG = replace(tiny.WIDE[0], spans={"it": "and John went"})
SHORT = replace(tiny.SHORT, spans={"it": "Tom and"})
CLOSE = {"atol": 1e-4, "rtol": 0}


def masked(module, source, weight, layers=None, readers=slice(None)):
    """The module, in eager attention, with log(weight) added to its masks. It follows no cache of a sliding window."""

    def add(_, args, kwargs):
        mask = kwargs["attention_mask"]
        added = torch.zeros(mask.shape[-1], mask.shape[-1])
        added[readers, source] = math.log(weight) if weight else -1e30
        added[source] = 0
        return args, {**kwargs, "attention_mask": mask + added[-mask.shape[-2] :]}

    module.set_attn_implementation("eager")
    for name, submodule in module.named_modules():
        if (
            name.endswith((".attn", ".self_attn"))
            and "vision" not in name
            and (not layers or submodule.layer_idx in layers)
        ):
            submodule.register_forward_pre_hook(add, with_kwargs=True)
    return module


@torch.no_grad()
def plain_logits(module, ids):
    return module(torch.tensor([ids]), use_cache=False).logits[0, -8:]


def test_every_pass_agrees_with_a_mask(family, words):
    (model, plain), ids = family, words.encode(SHORT.prompt)
    twin = masked(deepcopy(plain), [3, 4], 5)
    edited, expected, native = model.edited(Attend("it", 5)), plain_logits(twin, ids), plain_logits(plain, ids)
    assert (expected - native).abs().max() > 0.05
    with pytest.warns(UserWarning, match="no span 'it'"):
        both = logits_of(edited, [LONG, SHORT, SHORT.prompt])
    assert_close(both[1:], torch.stack([expected, native]), **CLOSE)
    assert_close(logits_of(model.edited(Attend("it", 1)), SHORT)[0], native, **CLOSE)

    replies = edited.answer([Call(case, max_new_tokens=5) for case in (LONG, SHORT)], journal := Journal())
    assert all(journal.checks[check].passed for check in ("attend", "cached_steps", "padded_steps"))
    assert any("softmax layers alone" in caveat for caveat in journal.caveats) == ("qwen" in plain.config.model_type)
    written = replies[1].ids
    forced = plain_logits(twin, ids + written[:-1])[-len(written) :].log_softmax(-1)
    assert forced.argmax(-1).tolist() == written and len(written) == 5
    assert_close(torch.tensor(replies[1].logprobs), forced.amax(-1), **CLOSE)
    assert edited.answer([Call(LONG, max_new_tokens=5)], journal)[0].ids == replies[0].ids
    traced = mechdx.patch(edited).generate([LONG, SHORT], max_new_tokens=5, do_sample=False)
    assert traced[:, -5:].tolist() == [reply.ids for reply in replies]


@pytest.mark.parametrize(
    ("edit", "readers"),
    [
        (Attend("it", 0), slice(None)),
        (Attend("it", 0.2, [1, -1], on="prompt"), slice(10)),
        (Attend("it", 9, 2, on="generated"), slice(10, None)),
    ],
    ids=repr,
)
def test_layers_and_readers(model, words, edit, readers):
    twin = masked(tiny.llama(), [3, 4], edit.weight, [layer % 4 for layer in edit.layers or ()], readers)
    expected = plain_logits(twin, words.encode(SHORT.prompt + " the park"))
    case, edited = replace(SHORT, response=" the park"), model.edited(edit)
    assert_close(logits_of(edited, [LONG, case])[1], expected, **CLOSE)
    margin = expected[-1, token(words, " Mary")] - expected[-1, token(words, " Tom")]
    assert trace(edited, [case], layers=[3]).arrays["clean"][0] == pytest.approx(float(margin), abs=1e-4)


@pytest.mark.parametrize(
    "key",
    ["causal_trace", "attribution_patching", "attention_sensitivity", "attention", "generic_attention"],
)
def test_analyzers_see_the_mask(model, words, key):
    """Sweeps with their shortcuts, gradients, edits on top of it, and patterns that are formed again."""
    options = quick(mechdx.registry.analyzers.get(key))
    ours = analyze(key, model.edited(Attend("it", 5)), [LONG], **options)
    reference = mechdx.load(masked(tiny.llama(), [2, 3, 4], 5), tokenizer=words)
    assert_same_result(ours, analyze(key, reference, [LONG], **options))
    with pytest.raises(AssertionError):
        assert_same_result(ours, analyze(key, model, [LONG], **options))
    assert all(check.passed for check in ours.checks)


def test_an_image(vlm):
    model, _, processor = vlm
    encoded = model.encoder.encode_case(PICTURED)
    twin, edited = masked(tiny.vlm()[0], encoded.media["image"], 4), model.edited(Attend(weight=4))
    with torch.no_grad():
        expected = twin(**model.inputs([encoded])).logits[0, -8:]
    longer = replace(PICTURED, prompt="Is there a cat or dog in this picture?")
    assert_close(logits_of(edited, [longer, PICTURED])[1], expected, **CLOSE)
    assert (expected - logits_of(model, PICTURED)[0]).abs().max() > 0.05
    reply = edited.answer([Call(case, max_new_tokens=3) for case in (longer, PICTURED)], Journal())[1]
    with torch.no_grad():
        forced = twin(**model.inputs([encoded.followed_by(reply.ids[:-1])])).logits[0, -3:].log_softmax(-1)
    assert_close(torch.tensor(reply.logprobs), forced[range(3), reply.ids], **CLOSE)
    with pytest.raises(MechdxError, match="Trace a Case"):
        mechdx.patch(edited).trace(processor(text="<image>a cat?", images=[tiny.picture()], return_tensors="pt"))


def test_a_span_follows_into_a_longer_corrupted_prompt(model, words):
    edited = model.edited(Attend("it", 5))
    case = replace(SHORT, corrupted="After Tom and Ann and James, Tom gave to", spans={"it": "and Mary"})
    expected = plain_logits(masked(tiny.llama(), [4, 5, 6, 7], 5), words.encode(case.corrupted))[-1]
    margin = expected[token(words, " Mary")] - expected[token(words, " Tom")]
    result = trace(edited, [case, replace(case, corrupted="After Ann and James and Anna, Tom gave to")], layers=[3])
    assert result.arrays["corrupted"][0] == pytest.approx(float(margin), abs=1e-4)
    assert "no clear place" in result.table["reason"][1]


def test_the_control_weighs_as_many_other_tokens(model, words):
    drawn = set()
    for seed in range(8):
        control = model.edited(Attend("it", 5, elsewhere=seed))
        (positions,) = control.encoder.encode_case(LONG).sources.values()
        assert len(positions) == 3 and not {0, 2, 3, 4, 13} & set(positions)
        drawn.add(tuple(positions))
    expected = plain_logits(masked(tiny.llama(), positions, 5), words.encode(LONG.prompt))
    assert_close(logits_of(control, LONG)[0], expected, **CLOSE)
    assert len(drawn) > 2


def test_it_travels_and_is_stored(model, words, tmp_path):
    edits = [Attend("it", 3, range(1, 3), on="prompt"), mechdx.Scale("v.1", 2), Attend("it", 0.5, elsewhere=1)]
    stored = mechdx.read_edits(mechdx.save_edits(edits, tmp_path / "edits.json"))
    assert stored == edits
    remote = mechdx.load(tiny.llama(), tokenizer=words, remote="local").edited(stored)
    assert_same_result(
        *(trace(variant, [LONG], layers=[2], shortcuts=False) for variant in (remote, model.edited(edits)))
    )


def test_it_is_never_dropped_in_silence(model, words, monkeypatch):
    with pytest.warns(UserWarning, match="no span 'ti'"):
        result = trace(model.edited(Attend("ti")), [SHORT], layers=[3])
    assert any("no span 'ti'" in caveat for caveat in result.caveats)
    m = mechdx.patch(model.edited(Attend("it")))
    with pytest.raises(MechdxError, match="among invokes"):  # noqa: SIM117
        with m.trace() as tracer:
            with tracer.invoke(SHORT):
                pass
    with pytest.raises(MechdxError, match=r"Layer 0 \(linear\)"):
        mechdx.load(tiny.qwen3_5(), tokenizer=words).edited(Attend("it", layers=0))
    monkeypatch.setattr("mechdx.engine.worker.attention_edits.add_to_scores", lambda *args: None)
    with pytest.raises(CheckFailed, match="must change the logits"):
        mechdx.load(tiny.llama(), tokenizer=words).edited(Attend("it")).answer([Call(SHORT)], Journal())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "takes no image"),
        ({"source": [1, 2]}, "`source` is a medium"),
        ({"source": "it", "weight": -1}, "0 or more"),
        ({"source": "it", "layers": "late"}, "`layers` is"),
        ({"source": "it", "layers": [4]}, "no layer 4"),
    ],
)
def test_mistakes(model, options, message):
    with pytest.raises(MechdxError, match=message):
        model.edited(Attend(**options))


def planted(model, words, helped):
    """Twelve cases that fail, or pass, until their span has eight times the attention."""
    names, cases = ["Mary", "John", "Tom", "James", "Anna", "Ann", "park", "book", "store", "drink", "cat", "dog"], []
    twin, plain = masked(tiny.llama(), [2, 3, 4], 8), tiny.llama()
    for name in names:
        prompt, answers = f"When Mary and John went to the {name}", [token(words, f" {answer}") for answer in names]
        before, after = (plain_logits(variant, words.encode(prompt))[-1, answers] for variant in (plain, twin))
        flips = torch.minimum(before - before[:, None], after[:, None] - after)
        wins, loses = (names[index] for index in divmod(int(flips.argmax()), len(names)))
        pair = (wins, loses) if helped(len(cases)) else (loses, wins)
        cases.append(Case(prompt, *pair, spans=LONG.spans, id=name))
    evaluator = Evaluator(model, cases, CallBudget(), progress=False)
    failed = np.array([float(helped(row)) for row in range(12)])
    rows = np.arange(12)
    return Study(
        evaluator=evaluator,
        cases=cases,
        failed=failed,
        margins=failed,
        groups=rows,
        clusters=rows,
        confirming=rows >= 6,
    )


def test_the_remedy_is_found_on_the_discovery_half_within_its_calls(model, words):
    study = planted(model, words, lambda row: True)
    step = attention_remedy.planned(model, study.cases, 42)
    (candidate,) = attention_remedy.investigate(study, step, StepOutput()).candidates
    assert {name for _, name in study.evaluator._margins} == {case.id for case in study.cases[:6]}
    assert study.right(range(6), candidate.treatment).all()
    rows = study.rows(confirming=True, most=candidate.most, among=candidate.among)
    before, after, control = (
        study.right(rows, treatment) for treatment in (None, candidate.treatment, *candidate.controls)
    )
    assert before.sum() == 0 and after.sum() > control.sum()
    assert study.evaluator.call_budget.made <= step.calls <= 42


def test_no_remedy_is_offered_that_breaks_more_than_it_fixes(model, words):
    study = planted(model, words, lambda row: row == 0)
    found = attention_remedy.investigate(study, attention_remedy.planned(model, study.cases, None), StepOutput())
    assert not found.candidates and "No weight fixed more than it broke" in found.outcome
    assert "share a medium or a named span" in attention_remedy.planned(model, tiny.CASES * 10, None)
    assert "at least 42 calls" in attention_remedy.planned(model, study.cases, 41)
    assert "can be edited" in attention_remedy.planned(mechdx.load(lambda prompt: prompt), study.cases, None)
