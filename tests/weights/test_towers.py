"""A real ViT and a real tower: agreement with plain hooks, and a planted picture that has to be found."""

import numpy as np
import pytest
import torch
import transformers as tf
from PIL import Image
from sklearn.datasets import load_sample_images

import mechdx
from mechdx import Case
from tests.support.real_models import run
from tests.support.stack_oracle import patched_logits, vit_modules
from tests.weights.test_stacks import assert_agrees

pytestmark = [pytest.mark.weights, pytest.mark.slow]

VIT, SMOLVLM = "google/vit-base-patch16-224", "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.fixture(scope="module")
def photos():
    """A pagoda with a flower pasted over its top right, and the pagoda alone."""
    pagoda, dahlia = map(Image.fromarray, load_sample_images().images)
    pasted = pagoda.copy()
    pasted.paste(dahlia.crop((160, 75, 450, 365)).resize((190, 135)), (445, 2))
    return pasted, pagoda


def top_right(side, n_cells, first=0):
    """Return the positions of the top right `n_cells` × `n_cells` of a square of patches that starts at `first`."""
    return (first + np.arange(side**2).reshape(side, side)[:n_cells, -n_cells:]).ravel().tolist()


def assert_close(patched, logits, tokens):
    gap = abs(patched - float(logits[tokens[0]] - logits[tokens[1]])) / logits.abs().max()
    print(f"{gap:.1e} of the logits' size")
    assert gap <= 1e-4


def test_vit_agrees_with_hooks_and_finds_a_pasted_flower(photos):
    model, twin = mechdx.load(VIT), tf.ViTForImageClassification.from_pretrained(VIT)
    sides = [tf.AutoImageProcessor.from_pretrained(VIT)(photo, return_tensors="pt") for photo in photos]
    case = Case("", "daisy", "palace", image=photos[0], corrupted_image=photos[1])
    labels = [twin.config.label2id[name] for name in ("daisy", "palace")]
    modules = vit_modules("vit.layers", "attention.o_proj")

    result = run(model, [case], layers=[0, 4, 8, 11])
    print(result.finding)
    assert result.arrays["recovery"].sel(layer=0, span="top right region") == pytest.approx(1, abs=1e-3)
    for layer, span, positions in ((4, "top right region", top_right(14, 5, first=1)), (11, "class token", [0])):
        (logits,) = patched_logits(twin, modules["resid_pre"], layer, *sides, positions)
        assert_close(result.arrays["patched"].sel(layer=layer, span=span).item(), logits, labels)

    by_head = run(model, [case], component="heads", layers=[9, 11])
    assert_agrees(by_head, twin, modules["heads"], sides, slice(None), labels, n_picks=2)


def test_smolvlms_tower_agrees_with_hooks_and_finds_a_pasted_flower(photos):
    processor = tf.AutoProcessor.from_pretrained(SMOLVLM, do_image_splitting=False)
    model = mechdx.load(SMOLVLM, tokenizer=processor)
    twin = tf.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    question = "Is there a flower in this picture?"
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    sides = [processor(text=text, images=[photo], return_tensors="pt") for photo in photos]
    tokens = processor.tokenizer.encode(" Yes No", add_special_tokens=False)
    case = Case(question, "Yes", "No", image=photos[0], corrupted_image=photos[1])
    modules = vit_modules("model.vision_model.encoder.layers")

    result = run(model, [case], stack="vision", layers=[3], grid=2)
    print(result.finding)
    assert all(check.passed for check in result.checks) and "the top right region carries the most" in result.finding
    logits = patched_logits(twin, modules["resid_pre"], 3, *sides, top_right(32, 16))[0, -1]
    assert_close(result.arrays["patched"].sel(span="top right region").item(), logits, tokens)

    by_head = run(model, [case], stack="vision", component="heads", layers=[10])
    assert_agrees(by_head, twin, modules["heads"], sides, -1, tokens, n_picks=1)
