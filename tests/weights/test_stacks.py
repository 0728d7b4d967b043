"""Real masked models and encoder-decoders: agreement with plain hooks, and replies as transformers writes them."""

import shutil
import subprocess

import numpy as np
import pytest
import torch
import transformers as tf
from PIL import Image
from sklearn.datasets import load_sample_image

import mechdx
from mechdx import Case
from mechdx.media.clips import read_audio
from tests.support.real_models import run
from tests.support.stack_oracle import bart_modules, bert_modules, logits_with_cell_restored, patched_logits, t5_modules

pytestmark = [pytest.mark.weights, pytest.mark.slow]

BERT, FLAN, WHISPER = "google-bert/bert-base-uncased", "google/flan-t5-small", "openai/whisper-tiny"


def assert_agrees(result, twin, place, sides, position, tokens, n_picks=3):
    """The strongest sites and some at random, to 1e-4 of the largest logit."""
    (patched,) = result.arrays["patched"].values
    layers = result.arrays["layer"].values
    moved = np.abs(patched - result.arrays["corrupted"].item())
    assert moved.max() > 0.05
    gaps = []
    for pick in [*np.argsort(-moved, None)[:n_picks], *np.random.default_rng(0).choice(moved.size, n_picks)]:
        row, column = map(int, np.unravel_index(pick, patched.shape))
        by_head = "head" in result.arrays.dims
        part = {"unit": column, "n_units": patched.shape[1]} if by_head else {"positions": column}
        logits = patched_logits(twin, place, layers[row], *sides, **part)[0, position]
        gaps.append(abs(patched[row, column] - float(logits[tokens[0]] - logits[tokens[1]])) / logits.abs().max())
    print(f"{place[0]}: {max(gaps):.1e} of the logits' size. {result.finding}")
    assert max(gaps) <= 1e-4


def test_bert_agrees_with_hooks():
    model, twin, words = (
        mechdx.load(BERT),
        tf.BertForMaskedLM.from_pretrained(BERT),
        tf.AutoTokenizer.from_pretrained(BERT),
    )
    texts = [f"The capital of {country} is [MASK]." for country in ("France", "Italy")]
    sides = [words(text, return_tensors="pt") for text in texts]
    for component in ("resid_pre", "heads", "mlp_out"):
        result = run(model, [Case(texts[0], "Paris", "Rome", texts[1])], component=component)
        place = bert_modules("bert.encoder.layer")[component]
        assert_agrees(result, twin, place, sides, 6, words.convert_tokens_to_ids(["paris", "rome"]))


def test_flan_t5_agrees_with_hooks_and_replies_as_transformers_does():
    model, words = mechdx.load(FLAN), tf.AutoTokenizer.from_pretrained(FLAN)
    twin = tf.T5ForConditionalGeneration.from_pretrained(FLAN)
    texts = [f"Review: The film was {word}. Is the review positive or negative?" for word in ("wonderful", "terrible")]
    sides = [{**words(text, return_tensors="pt"), "decoder_input_ids": torch.tensor([[0]])} for text in texts]
    tokens = words.encode("positive negative", add_special_tokens=False)
    for stack, component in (
        ("encoder", "resid_pre"),
        ("encoder", "heads"),
        ("decoder", "cross_heads"),
        ("decoder", "mlp_out"),
    ):
        result = run(model, [Case(texts[0], "positive", "negative", texts[1])], stack=stack, component=component)
        assert_agrees(result, twin, t5_modules(stack)[component], sides, -1, tokens)

    prompts = [*texts, "Translate to German: The house is wonderful."]
    written = twin.generate(**words(prompts, return_tensors="pt", padding=True), max_new_tokens=12)
    replies = model.replies(prompts, max_new_tokens=12)
    assert [reply.text for (reply,) in replies] == words.batch_decode(written, skip_special_tokens=True)


@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng makes the speech")
def test_whisper_agrees_with_hooks_and_transcribes_as_transformers_does(tmp_path):
    files = [tmp_path / f"{word}.wav" for word in ("morning", "evening")]
    for file in files:
        subprocess.run(["espeak-ng", "-s", "130", "-w", file, f"We will meet again in the {file.stem}."], check=True)
    clips = [read_audio(file, 16_000).samples for file in files]
    clips = [np.pad(clip, (0, max(map(len, clips)) - len(clip))) for clip in clips]
    model, processor = mechdx.load(WHISPER), tf.AutoProcessor.from_pretrained(WHISPER)
    twin = tf.WhisperForConditionalGeneration.from_pretrained(WHISPER)
    features = [processor(clip, sampling_rate=16_000, return_tensors="pt") for clip in clips]
    (transcript,) = processor.batch_decode(twin.generate(**features[0]), skip_special_tokens=True)
    ((reply,),) = model.replies([Case(audio=files[0])])
    assert reply.text == transcript.strip() and "morning" in reply.text

    start = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|> We will meet again in the"
    ids = processor.tokenizer(start, add_special_tokens=False, return_tensors="pt")["input_ids"]
    sides = [{**side, "decoder_input_ids": ids} for side in features]
    tokens = processor.tokenizer.encode(" morning evening", add_special_tokens=False)
    heard = {"audio": (clips[0], 16_000), "corrupted_audio": (clips[1], 16_000)}
    case = Case("", "morning", "evening", response="We will meet again in the", **heard)
    for stack, component in (("encoder", "heads"), ("decoder", "cross_heads"), ("decoder", "resid_pre")):
        result = run(model, [case], stack=stack, component=component)
        assert_agrees(result, twin, bart_modules(f"model.{stack}.layers")[component], sides, -1, tokens, n_picks=2)


@pytest.mark.parametrize(
    ("name", "auto", "layers", "texts", "answers"),
    [
        (
            "FacebookAI/roberta-base",
            tf.AutoModelForMaskedLM,
            bert_modules("roberta.encoder.layer"),
            ("The capital of France is <mask>.", "The capital of Italy is <mask>."),
            ("Paris", "Rome"),
        ),
        (
            "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
            tf.AutoModelForSequenceClassification,
            {"heads": ("distilbert.transformer.layer.{}.attention.out_lin", "input")},
            ("The film was wonderful.", "The film was terrible."),
            ("positive", "negative"),
        ),
    ],
)
def test_the_heads_of_other_encoders_agree_with_hooks(name, auto, layers, texts, answers):
    twin, words = auto.from_pretrained(name), tf.AutoTokenizer.from_pretrained(name)
    result = run(mechdx.load(name), [Case(texts[0], *answers, texts[1])], component="heads", layers=[-3, -2])
    sides = [words(text, return_tensors="pt") for text in texts]
    if auto is tf.AutoModelForMaskedLM:
        assert_agrees(result, twin, layers["heads"], sides, 6, words.encode(" Paris Rome", add_special_tokens=False))
    else:
        assert_agrees(result, twin, layers["heads"], sides, slice(None), [1, 0])


def test_resnet_agrees_with_hooks_cell_by_cell():
    name = "microsoft/resnet-50"
    model, twin = mechdx.load(name), tf.AutoModelForImageClassification.from_pretrained(name)
    pictures = [Image.fromarray(load_sample_image(file)) for file in ("flower.jpg", "china.jpg")]
    sides = [tf.AutoImageProcessor.from_pretrained(name)(picture, return_tensors="pt") for picture in pictures]
    case = Case("", "daisy", "palace", image=pictures[0], corrupted_image=pictures[1])
    result = run(model, [case], layers=[13], by="position")
    (patched,) = result.arrays["patched"].values[0]
    assert model.n_layers == 16 and len(patched) == 49
    daisy, palace = (twin.config.label2id[label] for label in ("daisy", "palace"))
    gaps = []
    for position in (int(patched.argmax()), 5):  # the last stage's first block takes a grid of 14 by 14
        place = "resnet.encoder.stages.3.layers.0"
        logits = logits_with_cell_restored(twin, place, "resid_pre", sides, None, (7, 7), divmod(position, 7))
        gaps.append(abs(patched[position] - float(logits[daisy] - logits[palace])) / logits.abs().max())
    print(f"{name}: {max(gaps):.1e} of the logits' size. {result.finding}")
    assert np.ptp(patched) > 0.05 and max(gaps) <= 1e-4
