"""Where a media stack's positions lie: against known layouts, and against what a plain hook sees change."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers as tf

import mechdx
from mechdx import Case
from mechdx.engine.inputs.spans import case_spans
from mechdx.media.grids import even_boxes
from tests.engine.test_stacks import loaded
from tests.support import tiny, tiny_stacks


def places_of(model, **media):
    encoded = model.encoder.encode_case(Case("Look", **media))
    return model.encoder.places(encoded), model.encoder.position_labels(encoded)


def changed_positions(twin, layer, first, second):
    """Return the positions of a layer's input that differ between two calls."""
    seen = []
    with torch.no_grad(), twin.get_submodule(layer).register_forward_pre_hook(lambda _, args: seen.append(args[0])):
        twin(**first)
        twin(**second)
    return (seen[0] - seen[1]).flatten(0, -2).norm(dim=-1)


def test_a_crop_and_a_class_token_are_found():
    module, _ = tiny_stacks.vit()
    cropping = tf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
    places, labels = places_of(mechdx.load(module, tokenizer=cropping), image=tiny.picture(0, (256, 128)))
    (grid,) = places.grids
    assert grid.positions.tolist() == np.arange(1, 17).reshape(1, 4, 4).tolist()
    np.testing.assert_allclose(grid.boxes, even_boxes(4, 4) * [0.5, 1, 0.5, 1] + [0.25, 0, 0.25, 0], atol=0.005)
    assert labels[:3] == ["class token", "row 1, column 1", "row 1, column 2"]


def test_a_box_names_the_patches_that_it_changes_in_tiles_and_thumbnail():
    example = tiny_stacks.EXAMPLES["tiled tower"]
    model, twin, processor = loaded(example.build)
    picture = tiny.picture(0, (64, 64))
    painted = picture.copy()
    painted.paste((255, 0, 255), (32, 16, 64, 32))
    calls = [processor(text="<image>", images=[one], return_tensors="pt") for one in (picture, painted)]
    moved = changed_positions(twin, "model.vision_model.encoder.layers.0", *calls)
    tower = model.stack("vision")
    case = Case("Look", image=picture, spans={"painted": {"box": [32, 16, 32, 16]}})
    named = case_spans(tower.encoder, case, tower.encoder.encode_case(case), [])["painted"]
    assert len(named) == 8 + 2 and sorted(moved.topk(10).indices.tolist()) == named
    assert places_of(tower, image=picture)[1][named[0]] == "tile 2, row 3, column 1"


def test_a_short_sound_is_followed_by_padding():
    model, *_ = loaded(tiny_stacks.whisper)
    places, labels = places_of(model.stack("encoder"), audio=(tiny_stacks.SOUNDS[0][:9600], 16_000))
    (grid,) = places.grids
    assert grid.positions.ravel().tolist() == list(range(31)) and places.unplaced == {"padding": tuple(range(31, 50))}
    np.testing.assert_allclose(grid.seconds[1:-1].mean(1), 0.02 * np.arange(1, 30), atol=0.004)
    assert (labels[10], labels[-1]) == ("0.20 s", "padding")


@pytest.mark.slow
def test_a_stretch_of_sound_is_a_source_for_both_of_whispers_stacks():
    model, *_ = loaded(tiny_stacks.whisper)
    case = tiny_stacks.EXAMPLES["whisper encoder"].case
    case = replace(case, corrupted_audio=None, spans={"late": {"seconds": [0.6, 0.8]}})
    options = {"source": "late", "by": "span", "layers": [0], "min_effect": 0, "progress": False}
    encoder, decoder = (mechdx.run("causal_trace", model, [case], stack=s, **options) for s in ("encoder", "decoder"))
    assert encoder.summary["effect"] == pytest.approx(decoder.summary["effect"], abs=1e-5)
    assert encoder.arrays["source_recovery"].item() == pytest.approx(1, abs=0.35)


@pytest.mark.slow
def test_frames_of_raw_sound_are_placed_and_patches_of_a_spectrogram_are_not():
    sound = (tiny_stacks.SOUNDS[0], 16_000)
    convolutions = {"conv_dim": (16,) * 7, "num_conv_pos_embedding_groups": 2, "id2label": tiny_stacks.LABELS}
    raw = tf.Wav2Vec2ForSequenceClassification(tf.Wav2Vec2Config(**tiny_stacks.ENCODER, **convolutions)).eval()
    (grid,) = places_of(mechdx.load(raw, tokenizer=tf.Wav2Vec2FeatureExtractor()), audio=sound)[0].grids
    # A frame is 400 samples, and the next begins 320 later.
    np.testing.assert_allclose(grid.seconds.mean(1), (200 + 320 * np.arange(49)) / 16_000, atol=0.01)
    sizes = {"max_length": 100, "num_mel_bins": 64}
    patched = tf.ASTForAudioClassification(tf.ASTConfig(**tiny_stacks.ENCODER, **sizes)).eval()
    places, labels = places_of(mechdx.load(patched, tokenizer=tf.ASTFeatureExtractor(**sizes)), audio=sound)
    assert not places.grids and labels[3] == "#3"
