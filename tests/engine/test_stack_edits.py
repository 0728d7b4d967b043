"""Edits, hand-written traces, replies and diagnoses on models with other stacks than one decoder."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import mechdx
from mechdx import Case
from mechdx.core.errors import MechdxError
from mechdx.views.inspection import inspection_text
from tests.support import tiny, tiny_stacks
from tests.support.helpers import analyze, trace
from tests.support.tiny_stacks import EXAMPLES, MASKED, SOUNDS, TEXTS, loaded

slow = pytest.mark.slow
GREEDY = {"max_new_tokens": 6, "do_sample": False, "num_beams": 1}
PROMPTS = [TEXTS[0], "Tom and Mary went to the park", "Yes"]


def scaled(twin, place, layer, factor, positions=slice(None)):
    """Multiply a module's output with a plain hook, while the block lasts."""

    def hook(_, args, out):
        out = out.clone()
        out.view(-1, out.shape[-1])[positions] *= factor
        return out

    return twin.get_submodule(place[0].format(layer)).register_forward_hook(hook)


def written(twin, arguments, start):
    ids = twin.generate(**{**arguments, "decoder_input_ids": torch.tensor([[start]])}, **GREEDY)[0].tolist()
    return [token for token in ids[-6:] if token != 1]


@pytest.mark.parametrize(("build", "start"), [(tiny_stacks.t5, 0), pytest.param(tiny_stacks.bart, 1, marks=slow)])
def test_replies_in_one_padded_batch_are_those_of_transformers(build, start):
    model, twin, words = loaded(build)
    replies = [reply for (reply,) in model.replies(PROMPTS, max_new_tokens=6)]
    assert [reply.ids for reply in replies] == [
        written(twin, words(text, return_tensors="pt"), start) for text in PROMPTS
    ]
    assert all(check.passed for check in model.checks.known() if "steps" in check.name)


@slow
def test_a_sampled_reply_does_not_depend_on_its_batch():
    model, *_ = loaded(tiny_stacks.whisper)
    cases = [Case(audio=(sound, 16_000), id=str(index)) for index, sound in enumerate(SOUNDS)]
    together = model.replies(cases, n=2, temperature=1.0, max_new_tokens=5)
    alone = model.replies(cases[1:], n=2, temperature=1.0, max_new_tokens=5)
    assert [reply.ids for reply in together[1]] == [reply.ids for reply in alone[0]]
    assert together[1][0].ids != together[1][1].ids
    assert all(check.passed for check in model.checks.known())


@pytest.mark.parametrize(
    "name", ["t5 encoder", *(pytest.param(name, marks=slow) for name in ("whisper encoder", "tower", "tiled tower"))]
)
def test_an_edit_of_an_inner_stack_is_made_wherever_the_model_runs(name, tmp_path):
    example = EXAMPLES[name]
    model, twin, preprocessor = loaded(example.build)
    inner = model.stack(example.stack).edited(mechdx.Scale("mlp_out.1", -3, at=[1, 2]))
    edited = model.edited(mechdx.read_edits(mechdx.save_edits(inner.edits, tmp_path / "edits.json")))
    arguments = example.arguments(preprocessor, 0)
    with torch.no_grad():
        plain = twin(**arguments).logits
        with scaled(twin, example.modules["mlp_out"], 1, -3, slice(1, 3)):
            logits = twin(**arguments).logits
            first_token = int(logits[0, -1].argmax())
    assert (logits - plain).abs().max() > 1e-2

    expected = float(example.margin(preprocessor, logits))
    for stack in ("decoder", example.stack):
        for shortcuts in (True, False):
            result = trace(edited, [example.case], stack=stack, sites=["mlp_out.2"], shortcuts=shortcuts)
            assert result.summary["clean"] == pytest.approx(expected, abs=1e-4)
    m = mechdx.patch(edited)
    with m.trace(example.case):
        traced = m.logits.save()
    torch.testing.assert_close(traced, logits, atol=1e-4, rtol=0)
    for writer in (edited, inner):
        ((reply,),) = writer.replies([example.case], max_new_tokens=3)
        assert reply.ids[0] == first_token


@slow
def test_an_edit_of_the_decoder_is_made_while_the_encoder_is_studied():
    example = EXAMPLES["t5 decoder"]
    model, twin, words = loaded(example.build)
    edited = model.edited(mechdx.Scale("cross_attn_out.1", 0), mechdx.Scale("encoder.attn_out.0", 2))
    with (
        scaled(twin, example.modules["cross_attn_out"], 1, 0),
        scaled(twin, EXAMPLES["t5 encoder"].modules["attn_out"], 0, 2),
    ):
        expected = example.margin(words, twin(**example.arguments(words, 0)).logits).item()
        replies = [written(twin, words(text, return_tensors="pt"), 0) for text in PROMPTS]
    assert trace(edited, [example.case], stack="encoder").summary["clean"] == pytest.approx(expected, abs=1e-4)
    assert [reply.ids for (reply,) in edited.replies(PROMPTS, max_new_tokens=6)] == replies
    assert mechdx.patch(edited).generate(PROMPTS[0], **GREEDY)[0, 1:].tolist() == replies[0]
    with pytest.raises(MechdxError, match="follows the span 'subject'"):
        model.edited(mechdx.Ablate("encoder.mlp_out.0", at="subject"))
    with pytest.raises(MechdxError, match="Pass stack='encoder'"):
        trace(model, [example.case], sites=["encoder.1.0"])


@slow
@pytest.mark.parametrize("name", ["t5 encoder", "whisper encoder", "tiled tower"])
def test_one_trace_reaches_both_stacks(name):
    example = EXAMPLES[name]
    model, twin, preprocessor = loaded(example.build)
    m = mechdx.patch(model)
    if name == "tiled tower":
        with m.trace(example.case):
            m.vision.layers[1].mlp_out[:, 1:3] *= -3
            late = m.layers[-1].resid_post.save()
            logits = m.logits.save()
    else:
        with m.trace(example.case):
            m.encoder.layers[1].mlp_out[:, 1:3] *= -3
            late = m.layers[-1].resid_post.save()
            logits = m.logits.save()
    with scaled(twin, example.modules["mlp_out"], 1, -3, slice(1, 3)):
        expected = twin(**example.arguments(preprocessor, 0)).logits
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(m.unembed(late), expected, atol=1e-4, rtol=0)
    assert getattr(m, example.stack).n_heads == (2 if name == "tiled tower" else 4)


@slow
def test_a_masked_model_is_padded_on_the_right():
    model, twin, words = loaded(tiny_stacks.bert)
    m = mechdx.patch(model)
    cases = [Case(MASKED[0]), Case("Tom and [MASK]", spans={"name": "Tom"})]
    cache = m.cache(cases, "logits", "pattern.0")
    alone = twin(**words("Tom and [MASK]", return_tensors="pt")).logits
    torch.testing.assert_close(cache["logits"][1:, m.mask(cases)[1]], alone, atol=1e-4, rtol=0)
    assert m.spans(cases)[1] == {"name": [1], "last": [3]}
    assert m.tokens(MASKED[0])[6] == "[MASK]"
    assert cache["pattern.0"][1, :, :, 5:].max() == 0
    with pytest.raises(MechdxError, match="writes no replies"):
        m.generate(MASKED[0])


@slow
def test_a_classifier_replies_with_its_label_as_the_case_writes_it():
    model, twin, processor = loaded(tiny_stacks.vit)
    pictures = [tiny.picture(seed, (32, 32)) for seed in range(4)]
    logprobs = twin(**processor(pictures, return_tensors="pt")).logits.log_softmax(-1)
    replies = model.replies([Case(expected="hound", image=picture) for picture in pictures])
    assert [reply.text for (reply,) in replies] == [["cat", "hound", "Fox"][top] for top in logprobs.argmax(-1)]
    assert [reply.logprobs[0] for (reply,) in replies] == pytest.approx(logprobs.amax(-1).tolist(), abs=1e-4)


@slow
@pytest.mark.parametrize("name", ["bert", "bert classifier", "vit", "t5 decoder", "whisper decoder"])
def test_each_black_box_analyzer_runs_or_says_why_not(name):
    model, *_ = loaded(EXAMPLES[name].build)
    cases = [replace(EXAMPLES[name].case, response=None, id=str(index)) for index in range(2)]
    ran = set()
    for analyzer in mechdx.list_analyzers(model, cases):
        if (
            analyzer.requires
            and analyzer.requires <= {"generate", "logprobs"}
            and analyzer.key != "contamination_score"
        ):
            options = {"max_new_tokens": 4, "n_samples": 2, "n_masks": 8, "grid": 2}
            known = {option: value for option, value in options.items() if hasattr(analyzer, option)}
            if analyze(analyzer.key, model, cases, **known).summary["n_ok"]:
                ran.add(analyzer.key)
    assert ran >= {"self_consistency", "logprob_entropy", "calibration"}
    assert ("prompt_contrast" in ran) == (name == "t5 decoder")
    assert ("modality_ablation" in ran) == (name in ("vit", "whisper decoder"))


@slow
def test_diagnose_finds_the_head_that_was_planted_in_a_classifier():
    module, words = tiny_stacks.bert_classifier()
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(["Tom", "Mary", "park", "book", "cat", "dog", "Rome", "ten"], 6)) for _ in range(160)]
    with torch.no_grad():
        logits = torch.cat([module(**words(text, return_tensors="pt")).logits for text in texts])
        module.classifier.bias -= logits.mean(0)
        labels = (logits - logits.mean(0)).argmax(-1).tolist()
    cases = [Case(text, str(label)) for text, label in zip(texts, labels, strict=True)]
    model = mechdx.load(module, tokenizer=words).edited(mechdx.Scale("1.2", -4))
    report = mechdx.diagnose(model, cases, budget=3000, progress=False)
    assert 0 < report.counts["failed"] < 160
    assert not any(step.broke for step in report.plan.steps), report.plan
    assert any("1.2" in finding.headline for finding in report.findings if finding.confirmed), report


@slow
def test_check_lists_each_stack():
    model, *_ = loaded(tiny_stacks.whisper)
    inspection = model.inspect()
    assert list(inspection["stacks"]) == ["audio"]
    for stack in (inspection, inspection["stacks"]["audio"]):
        passed = {level["name"] for level in stack["levels"]["audio"] if level["passed"]}
        assert passed >= {"residual", "heads", "attention patterns", "shortcut skip_layers"}
    text = inspection_text(inspection)
    assert "cross-attention heads" in text and "with stack='audio': " in text


def test_a_table_of_pictures_needs_no_prompt(read):
    (case,) = read("id,image,label\n7,cat.png,tabby\n")
    assert (case.prompt, case.expected) == ("", "tabby")
    with pytest.raises(MechdxError, match="is the prompt"):
        read("q1,image,answer\nIs it red?,cat.png,no\n")
