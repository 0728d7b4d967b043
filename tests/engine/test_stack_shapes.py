"""Stacks whose tensors are not [batch, token, d_model]: in stages, padded, or with the positions first."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers as tf

import mechdx
from mechdx import Case
from mechdx.core.errors import MechdxError
from mechdx.engine.worker.cells import from_cells, to_cells
from tests.engine.test_stacks import refusal, trace
from tests.support import tiny, tiny_stacks
from tests.support.stack_oracle import (
    bart_modules,
    bert_modules,
    logits_with_cell_restored,
    patched_logits,
    vit_modules,
)
from tests.support.tiny_stacks import EXAMPLES, SOUNDS
from tools import shrink, stack_census

SEEN = Case("", "cat", "dog", image=shrink.picture(0), corrupted_image=shrink.picture(1))
STAGED = {
    # The layers, each layer's class tokens if it holds a list of tokens, and the rows and columns of cells.
    "resnet": ("resnet.encoder.stages.{}.layers.{}", None, (2, 3)),
    "convnext": ("convnext.encoder.stages.{}.layers.{}", None, (2, 3)),
    "swin": ("swin.encoder.layers.{}.blocks.{}", [0] * 6, (2, 3)),
    "pvt": ("pvt.encoder.block.{}.{}", [0, 0, 0, 0, 1, 1], (2, 2)),
}
BLOCKS = [(0, 0), (1, 0), (1, 1), (2, 0), (3, 0), (3, 1)]


def test_a_cell_holds_its_own_vectors_and_zeros_where_it_has_none():
    tokens = torch.arange(1.0, 10).view(1, 9, 1)
    cells = {"axes": "tokens", "size": (3, 3), "grid": (2, 2), "n_class_tokens": 1}
    by_cell = [[[0, 0, 0, 0], [1, 2, 4, 5], [3, 0, 6, 0], [7, 8, 0, 0], [9, 0, 0, 0]]]
    for axes, own in (
        ("tokens", tokens),
        ("channels_first", tokens.view(1, 1, 3, 3)),
        ("channels_last", tokens.view(1, 3, 3, 1)),
    ):
        value = to_cells({**cells, "axes": axes}, own)
        assert value.tolist() == by_cell
        assert torch.equal(from_cells({**cells, "axes": axes}, value, own), own)


@pytest.mark.slow
@pytest.mark.parametrize("name", STAGED)
def test_the_blocks_of_all_stages_agree_with_hooks_cell_by_cell(name):
    path, class_tokens, grid = STAGED[name]
    processor = tf.ViTImageProcessor(size={"height": 32 * grid[0], "width": 32 * grid[1]})
    model, twin = mechdx.load(shrink.build(name, "image"), tokenizer=processor), shrink.build(name, "image")
    assert [layer["path"] for layer in model.layout["layers"]] == [path.format(*block) for block in BLOCKS]
    sides = [processor(picture, return_tensors="pt") for picture in (SEEN.image, SEEN.corrupted_image)]
    cells = [None] * max(class_tokens or [0]) + list(np.ndindex(grid))
    for side in ("resid_pre", "resid_post"):
        patched = trace(model, SEEN, component=side, by="position").arrays["patched"].values[0]
        assert patched.shape == (len(BLOCKS), len(cells)) and np.ptp(patched, axis=1).min() > 1e-3
        for layer, position in np.ndindex(patched.shape):
            own_tokens = class_tokens and class_tokens[layer]
            place = path.format(*BLOCKS[layer])
            logits = logits_with_cell_restored(twin, place, side, sides, own_tokens, grid, cells[position])
            assert patched[layer, position] == pytest.approx(float(logits[0] - logits[1]), abs=1e-4)


@pytest.mark.slow
def test_integrated_gradients_pass_through_all_stages():
    module = shrink.build("pvt", "image")
    model = mechdx.load(module, tokenizer=shrink.image_processor(module.config))
    result = mechdx.run(
        "attribution_patching",
        model,
        [SEEN],
        component="resid_pre",
        by="position",
        ig_steps=64,
        min_effect=0,
        progress=False,
    )
    # The path is straight at the first layer, so only there do the shares have to add up.
    assert result.arrays["share"].values[0, 0].sum() == pytest.approx(1, abs=0.05)
    assert not any("adds media features again" in caveat for caveat in result.caveats)


@pytest.mark.slow
def test_a_list_of_tokens_is_refused_on_a_picture_of_other_proportions():
    model = mechdx.load(shrink.build("swin", "image"), tokenizer=tf.ViTImageProcessor(do_resize=False))
    upright = [tiny.picture(seed, (64, 96)) for seed in (0, 1)]  # as many tokens as the stock picture, which lies flat
    assert "one size" in refusal(model, replace(SEEN, image=upright[0], corrupted_image=upright[1]))


def assert_agrees_with_hooks(model, twin, case, sides, modules, margin):
    for component, place in modules.items():
        units = {"unit": 1, "n_units": 4} if component.endswith("heads") else {}
        sites = [f"{component}.1.1" if units else f"{component}.1"]
        result = mechdx.run("causal_trace", model, [case], by="position", min_effect=0, progress=False, sites=sites)
        patched = result.arrays["patched"].values[0, 0]
        moved = np.abs(patched - result.arrays["corrupted"].item())
        assert moved.max() > 1e-3
        positions = [0, moved.argmax(), len(patched) - 1]
        expected = [float(margin(patched_logits(twin, place, 1, *sides, int(at), **units))) for at in positions]
        np.testing.assert_allclose(patched[positions], expected, atol=1e-4)
    return len(patched)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "table", "example", "modules"),
    [
        ("longformer", "masked", "bert", bert_modules("longformer.encoder.layer")),
        ("deberta-v2", "masked", "bert", bert_modules("deberta.encoder.layer")),
        ("fsmt", "seq2seq", "t5 encoder", bart_modules("model.encoder.layers")),
        ("fsmt", "seq2seq", "t5 decoder", bart_modules("model.decoder.layers")),
    ],
)
def test_padded_and_position_first_stacks_agree_with_hooks(name, table, example, modules):
    words, example = tiny_stacks.tokenizer(), EXAMPLES[example]
    model, twin = mechdx.load(shrink.build(name, table), tokenizer=words), shrink.build(name, table)
    sides = [dict(example.arguments(words, side)) for side in (0, 1)]
    for side in sides if table == "seq2seq" else ():
        side["decoder_input_ids"][0, 0] = twin.config.decoder_start_token_id
        side["use_cache"] = False
    modules = {name: place for name, place in modules.items() if name not in ("q", "k", "v", "resid_post")}
    n_positions = assert_agrees_with_hooks(
        model.stack(example.stack), twin, example.case, sides, modules, lambda logits: example.margin(words, logits)
    )
    assert n_positions == sides[0]["decoder_input_ids" if example.stack == "decoder" else "input_ids"].shape[1]


@pytest.mark.slow
def test_an_edit_of_a_padded_encoders_last_position_is_of_its_last_token():
    words, example = tiny_stacks.tokenizer(), EXAMPLES["t5 decoder"]
    model, twin = mechdx.load(shrink.build("led", "seq2seq"), tokenizer=words), shrink.build("led", "seq2seq")
    vector = torch.linspace(-9, 9, twin.config.d_model)
    edited = model.stack("encoder").edited(mechdx.Add("resid_pre.1", vector, at=-1))
    inputs = example.arguments(words, 0)
    inputs["decoder_input_ids"][0, 0] = twin.config.decoder_start_token_id
    native = example.margin(words, twin(**inputs).logits).item()

    def add(_, args):
        args[0][:, inputs["input_ids"].shape[1] - 1] += vector

    with torch.no_grad(), twin.led.encoder.layers[1].register_forward_pre_hook(add):
        expected = example.margin(words, twin(**inputs).logits).item()
    assert abs(expected - native) > 1e-2
    for stack in ("encoder", "decoder"):
        assert trace(edited, example.case, stack=stack).summary["clean"] == pytest.approx(expected, abs=1e-4)


def distilbert_classifier():
    sizes = {"dim": 32, "hidden_dim": 64, "n_layers": 2, "n_heads": 4, "vocab_size": 512, "initializer_range": 0.2}
    return tiny_stacks.seeded(tf.DistilBertForSequenceClassification, **sizes, id2label=tiny_stacks.LABELS)


def wav2vec2_classifier():
    convolutions = {"conv_dim": (8, 8), "conv_stride": (40, 40), "conv_kernel": (40, 40), "num_conv_pos_embeddings": 4}
    sizes = tiny_stacks.ENCODER | convolutions | {"initializer_range": 0.2}
    return tiny_stacks.seeded(tf.Wav2Vec2ForSequenceClassification, **sizes, id2label=tiny_stacks.LABELS)


def trocr():
    torch.manual_seed(0)
    eyes = tf.ViTConfig(**tiny_stacks.ENCODER, image_size=32, patch_size=16, initializer_range=0.2)
    sizes = {"decoder_layers": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 64, "init_std": 0.2}
    hand = tf.TrOCRConfig(**sizes, d_model=48, vocab_size=512, cross_attention_hidden_size=32)
    config = tf.VisionEncoderDecoderConfig.from_encoder_decoder_configs(eyes, hand, decoder_start_token_id=2)
    return tf.VisionEncoderDecoderModel(config).eval()


@pytest.mark.slow
def test_classifiers_of_text_and_sound_agree_with_hooks():
    words, example = tiny_stacks.tokenizer(), EXAMPLES["bert classifier"]
    layers = "distilbert.transformer.layer.{}."
    modules = {"heads": (layers + "attention.out_lin", "input"), "mlp_out": (layers + "ffn.lin2", "output")}
    sides = [example.arguments(words, side) for side in (0, 1)]
    model = mechdx.load(distilbert_classifier(), tokenizer=words)
    assert_agrees_with_hooks(model, distilbert_classifier(), example.case, sides, modules, lambda x: x[0, 0] - x[0, 1])

    ears = tf.Wav2Vec2FeatureExtractor()
    layers = "wav2vec2.encoder.layers.{}"
    modules = {"resid_pre": (layers, "input"), "heads": (layers + ".attention.out_proj", "input")}
    modules["mlp_out"] = (layers + ".feed_forward.output_dense", "output")
    case = Case("", "cat", "dog", audio=(SOUNDS[0], 16_000), corrupted_audio=(SOUNDS[1], 16_000))
    sides = [ears(sound, sampling_rate=16_000, return_tensors="pt") for sound in SOUNDS]
    model = mechdx.load(wav2vec2_classifier(), tokenizer=ears)
    assert_agrees_with_hooks(model, wav2vec2_classifier(), case, sides, modules, lambda x: x[0, 0] - x[0, 1])


@pytest.mark.slow
def test_both_stacks_of_a_reader_of_pictures_agree_with_hooks():
    words = tiny_stacks.tokenizer()
    processor = tf.TrOCRProcessor(tf.ViTImageProcessor(size={"height": 32, "width": 32}), words)
    model, twin = mechdx.load(trocr(), tokenizer=processor), trocr()
    case = replace(SEEN, expected="Mary", foil="John", response="Tom and")
    reply = torch.tensor([[2, *words.encode("Tom and", add_special_tokens=False)]])
    pictures = (SEEN.image, SEEN.corrupted_image)
    sides = [{**processor(picture, return_tensors="pt"), "decoder_input_ids": reply} for picture in pictures]
    encoder = vit_modules("encoder.layers", "attention.o_proj")
    decoder = bart_modules("decoder.model.decoder.layers")
    for stack, modules, names in (
        ("vision", encoder, ("resid_pre", "heads", "mlp_out")),
        ("decoder", decoder, ("cross_heads", "cross_attn_out", "mlp_out")),
    ):
        chosen = {name: modules[name] for name in names}
        assert_agrees_with_hooks(
            model.stack(stack), twin, case, sides, chosen, lambda logits: EXAMPLES["t5 decoder"].margin(words, logits)
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "table", "reason"),
    [
        ("xlm", "masked", "no module is a whole layer"),
        ("albert", "masked", "runs 2 times with the same weights"),
        ("reformer", "masked", "two residual streams"),
        ("funnel", "masked", "do not keep one shape"),
        ("prophetnet", "seq2seq", "its positions are not its tokens"),
        ("hiera", "image", "do not hold their tokens row by row"),
    ],
)
def test_what_would_be_misread_is_refused(name, table, reason):
    assert reason in stack_census.examine(name, table).refused


@pytest.mark.slow
def test_a_model_that_rebuilds_itself_on_a_short_text_is_left_as_it_was():
    module, words = shrink.build("big_bird", "masked"), tiny_stacks.tokenizer()
    parts = list(module.modules())
    with pytest.raises(MechdxError, match="attention_type='original_full'"):
        mechdx.load(module, tokenizer=words)
    assert list(module.modules()) == parts and module.bert.attention_type == "block_sparse"
    module.bert.set_attention_type("original_full")
    assert trace(mechdx.load(module, tokenizer=words), EXAMPLES["bert"].case).summary["n_ok"] == 1


@pytest.mark.slow
def test_a_bottleneck_is_not_taken_for_the_attentions_output():
    model = mechdx.load(shrink.build("mobilebert", "masked"), tokenizer=tiny_stacks.tokenizer())
    assert not any("attn_out" in layer["sites"] for layer in model.layout["layers"])


@pytest.mark.slow
def test_the_census_finds_a_name_in_the_wrong_sublayer_and_a_stage_that_is_left_out(monkeypatch):
    assert stack_census.examine("distilbert", "masked").has_residual
    monkeypatch.setattr("mechdx.adapters.layer_parts._find_cross_attention", lambda _: None)
    assert "`mlp_out` of layer 0 is in the cross-attention" in stack_census.examine("mvp", "seq2seq").stacks[1].faults
    monkeypatch.setattr(
        "mechdx.adapters.survey.Survey.layers_of", lambda *_: ["swin.encoder.layers.1", "swin.encoder.layers.2"]
    )
    assert "is a layer, and is in no stack" in stack_census.examine("swin", "image").stacks[0].faults[-1]
