"""Masked models, classifiers, encoder-decoders and towers, against plain hooks."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers as tf

import mechdx
from mechdx import Case
from mechdx.core.errors import MechdxError
from mechdx.engine.worker.executor import forward
from tests.support import tiny, tiny_stacks
from tests.support.stack_oracle import eager, patched_logits
from tests.support.tiny_stacks import EXAMPLES, MASKED, TEXTS, loaded

EVERYDAY = ("bert", "t5 decoder", "tiled tower")
NAMES = [pytest.param(name, marks=[pytest.mark.slow] * (name not in EVERYDAY)) for name in EXAMPLES]


def trace(model, case, **options):
    result = mechdx.run("causal_trace", model, [case], min_effect=0, progress=False, **options)
    assert result.summary["n_ok"], result.finding
    assert all(check.passed for check in result.checks), result.caveats
    return result


def refusal(model, case, **options):
    return mechdx.run("causal_trace", model, [case], progress=False, **options).table["reason"][0]


def assert_agrees_with_hooks(name, component):
    example = EXAMPLES[name]
    model, twin, preprocessor = loaded(example.build)
    has_units = component.endswith(("heads", "neurons")) or component in "qkv"
    options = {"by": "all", "layers": [0, 2]} if has_units else {"by": "position", "layers": [0, 1, 2]}
    arrays = trace(model, example.case, stack=example.stack, component=component, **options).arrays
    patched = arrays["patched"].values[0]
    sides = [example.arguments(preprocessor, side) for side in (0, 1)]
    with torch.no_grad():
        native = [float(example.margin(preprocessor, twin(**side).logits)) for side in sides]
    assert [arrays["clean"].item(), arrays["corrupted"].item()] == pytest.approx(native, abs=1e-4)
    moved = np.abs(patched - native[1])
    assert moved.max() > 1e-3
    for pick in [*np.argsort(-moved, None)[:3], *np.random.default_rng(0).choice(moved.size, 5)]:
        row, column = map(int, np.unravel_index(pick, patched.shape))
        part = {"unit": column, "n_units": patched.shape[1]} if has_units else {"positions": column}
        logits = patched_logits(twin, example.modules[component], options["layers"][row], *sides, **part)
        assert patched[row, column] == pytest.approx(float(example.margin(preprocessor, logits)), abs=1e-4)


@pytest.mark.parametrize("name", NAMES)
def test_heads_agree_with_hooks(name):
    assert_agrees_with_hooks(name, "cross_heads" if "cross_heads" in EXAMPLES[name].modules else "heads")


@pytest.mark.slow
@pytest.mark.parametrize("name", EXAMPLES)
def test_every_site_agrees_with_hooks(name):
    for component in EXAMPLES[name].modules:
        assert_agrees_with_hooks(name, component)


def test_attention_both_ways_has_the_weights_of_eager_attention():
    for name, site, output in (
        ("bert", "pattern", "attentions"),
        ("t5 encoder", "pattern", "encoder_attentions"),
        ("t5 decoder", "pattern", "decoder_attentions"),
        ("t5 decoder", "cross_pattern", "cross_attentions"),
    ):
        example = EXAMPLES[name]
        model, _, preprocessor = loaded(example.build)
        model = model.stack(example.stack)
        inputs = model.inputs([model.encoder.encode_case(example.case)])
        plan = {"entry": "model", "inputs": inputs, "scored": 0, "actions": {(1, site): [{"op": "read"}]}}
        expected = eager(example.build()[0])(**example.arguments(preprocessor, 0), output_attentions=True)[output][1]
        torch.testing.assert_close(model.execute(forward, plan)["reads"][1, site], expected, atol=1e-5, rtol=0)


@pytest.mark.slow
def test_noise_on_the_prompt_reaches_a_decoder_through_its_encoder():
    model, *_ = loaded(tiny_stacks.t5)
    case = Case(TEXTS[0], "Mary", "John", response="Tom and", spans={"subject": "France"})
    of_encoder, of_decoder = (trace(model, case, stack=stack).arrays for stack in ("encoder", "decoder"))
    assert abs(of_encoder["effect"].item()) > 1e-3
    assert of_decoder["effect"].item() == pytest.approx(of_encoder["effect"].item(), abs=1e-5)
    assert of_encoder["source_recovery"].values[0] == pytest.approx(1, abs=1e-3)


@pytest.mark.slow
def test_a_whole_answer_is_scored_in_the_decoder_when_the_encoder_is_patched():
    model, twin, words = loaded(tiny_stacks.t5)
    case = Case(TEXTS[0], "Mary and John", corrupted=TEXTS[1], response="Tom and")
    reply = torch.tensor([[0, *words.encode("Tom and Mary and John", add_special_tokens=False)]])
    logits = twin(**words(TEXTS[0], return_tensors="pt"), decoder_input_ids=reply[:, :-1]).logits
    expected = logits[0].log_softmax(-1)[range(-3, 0), reply[0, -3:]].sum().item()
    for stack in ("encoder", "decoder"):
        assert trace(model, case, stack=stack, metric="logprob").summary["clean"] == pytest.approx(expected, abs=1e-4)


def test_masks_at_different_places_share_a_batch():
    model, *_ = loaded(tiny_stacks.bert)
    moved = [text.replace("[MASK], Yes.", "Paris, [MASK].") for text in MASKED]
    cases = [EXAMPLES["bert"].case, Case(moved[0], "Mary", "John", moved[1].replace("[MASK]", "<mask>"))]
    together, plain = (
        mechdx.run("causal_trace", model, cases, layers=[2], shortcuts=shortcuts, progress=False)
        for shortcuts in (True, False)
    )
    assert together.about["calls"]["passes"] == 2
    np.testing.assert_allclose(together.arrays["patched"], plain.arrays["patched"], atol=1e-5)


def test_labels_are_found_by_name_synonym_or_number():
    model, twin, processor = loaded(tiny_stacks.vit)
    case = EXAMPLES["vit"].case
    logits = twin(**processor(case.image, return_tensors="pt")).logits[0]
    for expected, foil in (("fox", "hound"), ("2", "dog, hound")):
        result = trace(model, replace(case, expected=expected, foil=foil), component="heads", layers=[2])
        assert result.summary["clean"] == pytest.approx((logits[2] - logits[1]).item(), abs=1e-5)
        assert list(result.table.loc[0, ["scored_for", "scored_against"]]) == ["Fox", "dog, hound"]
    assert "no label 'caat'" in refusal(model, replace(case, expected="caat"))
    assert "one image at a time" in refusal(model, Case("a cat", "cat", corrupted="a dog"))


@pytest.mark.slow
def test_a_single_output_is_its_own_score_and_a_pair_of_texts_has_token_types():
    module, _ = tiny_stacks.bert_classifier(id2label={0: "reward"})
    words = tf.BertTokenizer(vocab={word: i for i, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", *"abcd"])})
    result = trace(mechdx.load(module, tokenizer=words), Case("a b [SEP] c d", corrupted="a a [SEP] c d"))
    expected = module(**words("a b", "c d", return_tensors="pt")).logits.item()
    assert result.summary["clean"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
def test_a_decoder_with_a_classifiers_head_is_read_at_its_last_token(words):
    torch.manual_seed(0)
    module = tf.LlamaForSequenceClassification(tf.LlamaConfig(**tiny.SIZES, id2label=tiny_stacks.LABELS)).eval()
    result = mechdx.run("causal_trace", mechdx.load(module, tokenizer=words), [EXAMPLES["bert classifier"].case] * 2)
    logits = module(**words(TEXTS[0], return_tensors="pt")).logits[0]
    assert result.summary["clean"] == pytest.approx((logits[0] - logits[1]).item(), abs=1e-5)
    assert result.about["model"]["stack"] == "decoder"


def test_what_cannot_be_asked_says_why(model):
    bert, *_ = loaded(tiny_stacks.bert)
    assert "scored at one mask, and the prompt has 0" in refusal(bert, Case(TEXTS[0], "Mary", corrupted=TEXTS[1]))
    assert "a mask holds one" in refusal(bert, Case(MASKED[0], "Mary and John", corrupted=MASKED[1]))
    assert "`scored` is for" in refusal(bert, EXAMPLES["bert"].case, metric="kl", scored="all")
    tower, *_ = loaded(EXAMPLES["tiled tower"].build)
    of_text = replace(EXAMPLES["tower"].case, corrupted="Is there a dog?", corrupted_image=None)
    assert "only outside this stack" in refusal(tower, of_text, stack="vision")
    assert "the case has none" in refusal(tower, tiny.CASES[0], stack="vision")
    with pytest.raises(MechdxError, match="has no stack 'encoder'"):
        mechdx.run("causal_trace", model, tiny.CASES, stack="encoder")
    with pytest.raises(MechdxError, match="is for the decoder of a decoder-only model, and this is a masked model"):
        mechdx.run("patchscope", bert, MASKED)
