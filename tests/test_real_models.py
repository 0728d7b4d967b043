"""Real weights: agreement with plain hooks, and published or independently measured figures."""

import dataclasses
import json
import os

import numpy as np
import pytest
import torch
import transformers as tf
from PIL import Image

import mechdx
from benchmarks.patching import drawn_photo, ioi
from mechdx import Case
from mechdx.core.specs import TESTED_MODELS
from tests import oracle
from tests.conftest import token
from tests.test_exactness import COMPONENTS, patcher
from tests.test_media import write_video

pytestmark = pytest.mark.weights

GPT2, SMOLLM, SMOLVLM, SMOLVLM2 = TESTED_MODELS
IOI = ioi("<|endoftext|>When", "<|endoftext|>When")
RAW = ioi("When", "When")


def run(model, cases, **options):
    result = mechdx.run("causal_trace", model, cases, progress=False, **options)
    assert all(check.passed for check in result.checks)
    return result


def pair_of(name):
    twin = tf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return mechdx.load(name, device="cpu"), twin, tf.AutoTokenizer.from_pretrained(name)


@pytest.fixture(scope="module")
def gpt2():
    return pair_of(GPT2)


@pytest.fixture(scope="module")
def smollm():
    return pair_of(SMOLLM)


@pytest.fixture(scope="module")
def smolvlm():
    processor = tf.AutoProcessor.from_pretrained(SMOLVLM, do_image_splitting=False)
    twin = tf.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    return mechdx.load(SMOLVLM, tokenizer=processor, device="cpu"), twin, processor


def test_ioi_figures(gpt2):
    result = run(gpt2[0], IOI)
    recovery = result.arrays["recovery"].sel(layer=[7, 8, 9])
    np.testing.assert_allclose(recovery.sel(position=10), [0.92, 0.66, 0.00], atol=0.05)
    np.testing.assert_allclose(recovery.sel(position=14), [0.02, 0.31, 0.96], atol=0.05)
    assert (result.summary["handoff_depth"], result.summary["readout_depth"]) == (9 / 12, 9 / 12)
    assert "up to layer 8" in result.finding and "from layer 9" in result.finding
    assert result.caveats == []
    spans = run(gpt2[0], IOI, by="span", layers=[7, 8, 9]).arrays["recovery"].sel(span=["source", "last"])
    np.testing.assert_allclose(spans, recovery.sel(position=[10, 14]), atol=1e-4)


@pytest.mark.parametrize("component", COMPONENTS)
def test_gpt2_agrees_with_hooks(gpt2, component):
    model, twin, words = gpt2
    patched = run(model, IOI[:2], component=component).arrays["patched"]
    oracle.assert_agrees(patched[1], patcher(twin, words, IOI[1], component), sites=20)
    alone = run(model, IOI[1:2], component=component).arrays["patched"]
    np.testing.assert_allclose(alone[0], patched[1], atol=1e-3)


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize("component", COMPONENTS)
def test_smollm_agrees_with_hooks(smollm, component, chat):
    model, twin, words = smollm
    model = model if chat else mechdx.load(model.module, chat=False)
    case, gap = RAW[0], "" if chat else " "
    patched = run(model, [case], component=component, layers=[0, 1, 8, 15, 20, 23, 28, 29]).arrays["patched"][0]
    if chat:
        texts = [
            words.apply_chat_template([{"role": "user", "content": text}], tokenize=False, add_generation_prompt=True)
            for text in (case.prompt, case.corrupted)
        ]
        case = dataclasses.replace(case, prompt=texts[0], corrupted=texts[1])
    score = oracle.margin(token(words, gap + "Mary"), token(words, gap + "John"))
    oracle.assert_agrees(patched, patcher(twin, words, case, component, score=score), sites=6)


def test_template_that_reverses_the_task_is_reported_first(smollm):
    templated = run(smollm[0], RAW[:4], layers=[-1])
    raw = run(mechdx.load(smollm[0].module, chat=False), RAW[:4], layers=[-1])
    assert (raw.summary["effect"], templated.summary["effect"]) == pytest.approx((9.5, -3.1), abs=0.05)
    assert templated.finding.startswith("The clean run prefers the foil") and "chat=False" in templated.finding
    assert "foil" not in raw.finding


@pytest.mark.parametrize("component", COMPONENTS)
def test_smolvlm_agrees_with_hooks(smolvlm, component):
    model, twin, processor = smolvlm
    photo, question = drawn_photo(), "Is there a stop sign in this picture?"
    gray = Image.new("RGB", photo.size, tuple(np.asarray(photo).mean((0, 1)).round().astype(int)))
    case = Case(question, "Yes", "No", image=photo, spans={"question": question})
    result = run(model, [case], component=component, by="span", layers=[0, 15, 22])
    assert result.summary["effect"] > 1

    text = f"<|im_start|>User:<image>{question}<end_of_utterance>\nAssistant:"
    runs = [processor(text=text, images=[image], return_tensors="pt") for image in (photo, gray)]
    image = runs[0]["input_ids"][0] == processor.image_token_id
    start = int(image.nonzero().max()) + 2
    spans = {"source": image, "question": slice(start, start + 9), "last": -1}
    assert processor.decode(runs[0]["input_ids"][0, spans["question"]]) == question
    score = oracle.margin(token(processor.tokenizer, " Yes"), token(processor.tokenizer, " No"))
    patched = result.arrays["patched"][0].sel(span=list(spans))
    oracle.assert_agrees(patched, oracle.Patcher(twin, *runs, component, score), spans, sites=2)


def assert_hands_over(result):
    recovery = result.arrays["recovery"]
    assert result.summary["effect"] > 3
    assert recovery.sel(span="source")[0] == pytest.approx(1, abs=1e-2) and recovery.sel(span="source")[-1] < 0.2
    assert abs(recovery.sel(span="last")[0]) < 1e-2 and recovery.sel(span="last")[-1] > 0.8
    assert 0 < result.summary["handoff_depth"] < 1 and 0 < result.summary["readout_depth"] < 1


def animals(shared):
    cat, cow = (shared / "coco" / "images" / f"000000{number}.jpg" for number in (555705, 500663))
    return Case("What animal is this?", "cat", "cow", image=cat, corrupted_image=cow, response=" It is a")


@pytest.mark.parametrize("splitting", [False, True])
def test_smolvlm_hands_the_image_over_to_the_text(smolvlm, shared, splitting):
    model = smolvlm[0]
    if splitting:  # into four tiles and a thumbnail
        model = mechdx.load(
            model.module, tokenizer=tf.AutoProcessor.from_pretrained(SMOLVLM, size={"longest_edge": 1024})
        )
    case = animals(shared)
    assert len(mechdx.patch(model).grids(case)["image"]) == (5 if splitting else 1)
    assert_hands_over(run(model, [case], layers=[0, 10, 20, 25, 29]))


def test_smolvlm2_hands_a_clip_over_to_the_text(tmp_path):
    frames = [drawn_photo().rotate(angle, fillcolor="skyblue") for angle in range(-5, 5)]
    case = Case(
        "Is there a stop sign in this video?", "Yes", "No", video=write_video(tmp_path / "clip.mp4", frames, 10)
    )
    assert_hands_over(run(mechdx.load(SMOLVLM2, device="cpu"), [case], layers=[0, 10, 20, 25, 29]))


@pytest.mark.skipif(not os.environ.get("MECHDX_TEST_QWEN"), reason="set MECHDX_TEST_QWEN=1 to download Qwen3.5-0.8B")
def test_qwen3_5_hands_the_image_over_to_the_text(shared):
    case = dataclasses.replace(animals(shared), response="It is a")
    assert_hands_over(run(mechdx.load("qwen3.5-0.8b-vl"), [case], layers=[0, 0.25, 0.5, 0.75, -1]))


def test_left_padding_and_answer_tokens(gpt2):
    model, twin, words = gpt2
    m = mechdx.patch(model)
    with m.trace(["Two plus two is", IOI[0].prompt]):
        logits = m.logits.save()
    torch.testing.assert_close(logits[0, -4:], oracle.logits(twin, words.encode("Two plus two is")), atol=1e-3, rtol=0)

    italy = Case("The capital of Italy is", "Rome", " Paris", "The capital of France is")
    year = Case(
        "The war lasted from the year 1732 to the year 17",
        "45",
        "12",
        "The war lasted from the year 1701 to the year 17",
    )
    table = run(model, [italy, year], layers=[-1]).table
    assert table[["scored_for", "scored_against"]].values.tolist() == [[" Rome", " Paris"], ["45", "12"]]


def test_facts_are_recalled_through_the_subject(gpt2, shared):
    facts = json.loads((shared / "known_facts" / "known_1000.json").read_text())[:12]
    cases = mechdx.read_cases(facts, columns={"attribute": "expected"})
    result = run(gpt2[0], cases, source="subject", metric="logprob")
    recovery = result.arrays["recovery"]
    assert result.summary["n_ok"] == 12
    assert recovery.sel(span="source")[0] == pytest.approx(1, abs=1e-3)
    assert recovery.sel(span="source")[-1] < 0.5 < recovery.sel(span="last")[-1]
