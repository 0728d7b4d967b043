"""Each picture is encoded once, and a stored encoding never stands in for another."""

import dataclasses

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import mechdx
from mechdx import Case
from mechdx.core.recent import Recent
from tests.support import tiny
from tests.support.families import FAMILIES
from tests.support.family_inputs import PAIRS
from tests.support.watching import WeightUses

CASES = [
    Case(f"Is there a {animal}?", "Yes", "No", image=tiny.picture(seed)) for seed in (0, 1) for animal in ("cat", "dog")
]


@pytest.fixture
def seeing():
    module, processor = tiny.vlm()
    return mechdx.load(module, tokenizer=processor), module, processor


def logprobs(model, cases=CASES[:1]):
    return np.array([samples[0].logprobs for samples in model.replies(cases, max_new_tokens=2)])


def encodings(module):
    return WeightUses([module.model.vision_model.embeddings.patch_embedding.weight])


def fresh(change=lambda module: None, cases=CASES[:1]):
    module, processor = tiny.vlm()
    change(module)
    return logprobs(mechdx.load(module, tokenizer=processor), cases)


def test_analyzers_checks_and_twins_share_each_picture(seeing):
    model, module, _ = seeing
    with encodings(module) as uses:
        for key in ("causal_trace", "logit_lens", "attention"):
            result = mechdx.run(key, model, CASES, progress=False)
            assert result.summary["n_ok"] == 4
        mechdx.run("logit_lens", model.edited(mechdx.Ablate("1.1")), CASES, progress=False)
    assert uses.rows == 5, "two photos, their two gray twins, and the plain forward that the check compares with"
    assert any(check.name == "tower_outputs with image" and check.passed for check in result.checks)


def _swap_rows(module):
    weight = module.model.vision_model.encoder.layers[1].mlp.fc1.weight
    weight.data[:2] = weight.data[:2].flip(0)


CHANGES = {
    "a write to .data": lambda module: module.model.connector.modality_projection.proj.weight.data.neg_(),
    "two rows swapped": _swap_rows,
    "a hook": lambda module: module.model.vision_model.encoder.layers[0].mlp.register_forward_hook(
        lambda *call: -call[2]
    ),
    "another dtype": lambda module: module.to(torch.bfloat16),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_changed_tower_encodes_again(seeing, change):
    model, module, _ = seeing
    before = logprobs(model)
    change(module)
    after = logprobs(model)
    assert_allclose(after, fresh(change), atol=1e-5)
    assert np.abs(after - before).max() > 1e-4


def test_a_hook_with_a_switch_of_its_own_always_runs(seeing):
    model, module, _ = seeing
    scale = [1.0]
    module.model.vision_model.post_layernorm.register_forward_hook(lambda *call: call[2] * scale[0])
    logprobs(model)
    scale[0] = -1.0
    assert_allclose(logprobs(model), fresh(CHANGES["a write to .data"]), atol=1e-5)


def test_changed_pixels_and_settings_are_processed_again(seeing):
    model, *_ = seeing
    case = dataclasses.replace(CASES[0], image=tiny.picture())
    before = logprobs(model, [case])
    case.image.paste(tiny.picture(1))
    assert_allclose(logprobs(model, [case]), fresh(cases=CASES[2:3]), atol=1e-5)
    model.encoder.encode_case(CASES[0]).tensors["pixel_values"].zero_()
    assert_allclose(logprobs(model), before, atol=1e-5)
    model.encoder.processor.image_processor.do_normalize = False
    assert np.abs(logprobs(model) - before).max() > 1e-3


def test_a_tower_edit_neither_takes_nor_leaves_an_encoding(seeing):
    model, *_ = seeing
    edit = mechdx.Ablate("vision.mlp_out.1")
    before, edited = logprobs(model), logprobs(model.edited(edit), CASES)

    def zero(module):
        module.model.vision_model.encoder.layers[1].mlp.register_forward_hook(lambda *call: 0 * call[2])

    assert_allclose(edited, fresh(zero, CASES), atol=1e-4)
    assert_allclose(logprobs(model, CASES), fresh(cases=CASES), atol=1e-4)
    assert np.abs(edited[0] - before).max() > 1e-3


def test_a_wrong_output_is_caught_and_gone_round(seeing, monkeypatch):
    from mechdx.engine.tower_outputs import TowerCall

    output = TowerCall.output
    monkeypatch.setattr(TowerCall, "output", lambda call: -output(call) if "connector" in call.path else output(call))
    result = mechdx.run("logit_lens", seeing[0], CASES[:1], progress=False)
    assert "encoded again" in " ".join(result.caveats)
    ours = logprobs(seeing[0])
    monkeypatch.undo()
    assert_allclose(ours, fresh(), atol=1e-5)


def test_the_store_forgets_what_was_used_longest_ago():
    store = Recent(10)
    for key in "abc":
        store.put(key, key, 4)
        store.get("a")
    store.put("d", "d", 11)
    assert [store.get(key) for key in "abcd"] == ["a", None, "c", None] and store.n_bytes == 8


@pytest.mark.slow
@pytest.mark.parametrize(("name", "medium"), [(name, medium) for name in FAMILIES for medium in FAMILIES[name].media])
def test_every_family_encodes_once(name, medium):
    module, processor = FAMILIES[name].build()
    model = mechdx.load(module, tokenizer=processor)
    cases = [
        Case(question, "Mary", "John", **{medium: item})
        for question in ("a cat?", "So, a dog?")
        for item in PAIRS[medium]
    ]
    for _ in range(2):  # Gemma 4's audio tower sets an attribute in its first call, which counts as a change
        mechdx.run("logit_lens", model, cases[:2], progress=False)
    towers = [model.module.get_submodule(path) for path in model.layout["towers"]]
    sees_text = ("qformer", "language_projection")
    weights = [
        weight
        for tower, path in zip(towers, model.layout["towers"], strict=True)
        if path.split(".")[-1] not in sees_text
        for weight in tower.parameters()
    ]
    with WeightUses(weights) as served:
        ours = mechdx.run("logit_lens", model, cases[2:], progress=False)
    with WeightUses(weights) as made:
        plain = mechdx.run("logit_lens", model, cases[2:], progress=False, shortcuts=False)
    assert served.rows == 0 < made.rows
    assert all(check.passed for check in model.checks.known() if "tower_outputs" in check.name)
    assert_allclose(ours.arrays["margin"], plain.arrays["margin"], atol=1e-3)
