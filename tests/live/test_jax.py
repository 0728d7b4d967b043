"""Tiny random Flax models of DeepMind's `gemma` library, held to their own JAX forward: make test-jax"""

import dataclasses
import gc
import weakref
from functools import cache

import dialog
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import sentencepiece
import torch
from flax import linen
from flax.traverse_util import flatten_dict, unflatten_dict
from gemma import gm

import mechdx
from mechdx import Case, MechdxError
from mechdx.core.errors import CheckFailed
from tests.support.paths import ROOT

VOCABULARY = 640
WINDOW = 5
TINY = {"num_embed": VOCABULARY, "embed_dim": 32, "hidden_dim": 48, "head_dim": 8, "sliding_window_size": WINDOW}
LOCAL_GLOBAL = ("LOCAL_SLIDING", "GLOBAL")
WIDE_GLOBAL = {"num_heads": 4, "global_key_size": 16}
K_EQ_V = WIDE_GLOBAL | {"num_kv_heads": 2, "num_global_kv_heads": 1}
# Each is a published model, shrunk. Naming them also imports TensorFlow, which has to come before nnsight.
MODELS = {
    "e2b": (
        gm.nn.Gemma4_E2B,
        ("LOCAL_SLIDING", *LOCAL_GLOBAL) * 2,
        WIDE_GLOBAL | {"per_layer_input_dim": 6, "override_kv_shared_ffw_hidden": 96},
    ),
    "e4b": (gm.nn.Gemma4_E4B, LOCAL_GLOBAL * 2, WIDE_GLOBAL | {"per_layer_input_dim": 6, "global_scale_factor": 2}),
    "k_eq_v": (gm.nn.Gemma4_31B, LOCAL_GLOBAL, K_EQ_V),
    "experts": (
        gm.nn.Gemma4_26B_A4B,
        LOCAL_GLOBAL,
        K_EQ_V | {"num_experts": 4, "top_k_experts": 2, "expert_dim": 12, "moe_dense_hidden_dim": 20},
    ),
    "gemma3": (gm.nn.Gemma3_27B, LOCAL_GLOBAL, {"num_heads": 2, "num_kv_heads": 1}),
    "gemma2": (gm.nn.Gemma2_2B, LOCAL_GLOBAL, {"num_heads": 4, "num_kv_heads": 4, "attn_logits_soft_cap": 1.0}),
}
PUBLISHED = [name for name in dir(gm.nn) if name.startswith(("Gemma2_", "Gemma3_", "Gemma4_"))]
CASE = Case(
    "In the end, the model of the first case is",
    " the",
    corrupted="In the end, the model of the other case is",
    foil=" a",
)


def shrunk(kind, **changes):
    cls, layers, sizes = MODELS[kind]
    config = cls().config
    attention = type(config.attention_types[0])
    sizes = TINY | sizes | {"attention_types": tuple(attention[name] for name in layers), "vision_encoder": None}
    if sharing := getattr(config, "kv_cache_sharing_config", None):
        sizes["kv_cache_sharing_config"] = dataclasses.replace(sharing, frac_shared_layers=0.5)
    return cls(config=dataclasses.replace(config, **sizes | changes))


def shapes(model):
    variables = jax.eval_shape(model.init, jax.random.key(0), jnp.ones((1, 2), jnp.int32))
    return flatten_dict(variables["params"], sep="/")


@cache
def random_params(model):
    """Return parameters by path. Scales are random too, since their initial 0 or 1 would hide a mix-up."""
    rng = np.random.default_rng(0)
    return {
        path: jnp.asarray(
            rng.uniform(0.5, 1.5, leaf.shape) if path.endswith("scale") else rng.normal(0, 0.2, leaf.shape),
            jnp.float32,
        )
        for path, leaf in shapes(model).items()
    }


def nested(params):
    return unflatten_dict(params, sep="/")


def jax_logits(model, params, ids):
    return np.asarray(model.apply({"params": nested(params)}, tokens=jnp.asarray(ids)).logits)


def torch_logits(loaded, ids):
    with torch.no_grad():
        return loaded.module(torch.tensor(ids)).logits.float().numpy()


def gap(ours, theirs):
    return np.abs(ours - theirs).max() / np.abs(theirs).max()


def train_vocabulary(path, symbols, **changes):
    """Write a SentencePiece model of Gemma's kind: byte pairs with bytes to fall back on, and spaces kept."""
    settings = {
        "model_type": "bpe",
        "vocab_size": VOCABULARY,
        "byte_fallback": True,
        "split_digits": True,
        "add_dummy_prefix": False,
        "remove_extra_whitespaces": False,
        "normalization_rule_name": "identity",
        "user_defined_symbols": [*symbols, "\n", "\n\n", "▁▁", "▁▁▁", "▁▁▁▁", "<b>"],
        "minloglevel": 2,
    }
    for index, name in enumerate(("pad", "eos", "bos", "unk")):
        settings |= {f"{name}_id": index, f"{name}_piece": f"<{name}>"}
    lines = [CASE.prompt, CASE.corrupted] * 50 + (ROOT / "LICENSE").read_text().splitlines()
    with path.open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(lines), model_writer=file, **settings | changes)
    return path


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    """The library's tokenizers by version, each on a local file."""
    folder = tmp_path_factory.mktemp("vocabularies")
    old = train_vocabulary(folder / "old.model", ["<start_of_turn>", "<end_of_turn>"])
    new = train_vocabulary(folder / "new.model", ["<|turn>", "<turn|>", "<|think|>", "<|channel>", "<channel|>"])
    return {2: gm.text.Gemma2Tokenizer(old), 3: gm.text.Gemma3Tokenizer(old), 4: gm.text.Gemma4Tokenizer(new)}


@pytest.fixture(scope="module")
def load(tokenizers):
    def load(model, params, **options):
        options.setdefault("tokenizer", tokenizers[model.INFO.tokenizer_version])
        return mechdx.load(model, params=nested(params), **options)

    return load


@pytest.fixture(scope="module")
def e2b(load):
    model = shrunk("e2b")
    return model, random_params(model), load(model, random_params(model), chat=False)


@pytest.fixture(scope="module")
def small():
    model = shrunk("k_eq_v")
    return model, random_params(model)


@pytest.fixture(scope="module")
def ids():
    """Two prompts of eight windows each. Flax takes the token 0 for padding."""
    return np.random.default_rng(1).integers(1, VOCABULARY, (2, 8 * WINDOW))


@pytest.mark.parametrize("kind", MODELS)
def test_logits_are_jaxs_and_a_sweep_runs(kind, load, ids):
    model = shrunk(kind)
    params = random_params(model)
    loaded = load(model, params)
    difference = gap(torch_logits(loaded, ids), jax_logits(model, params, ids))
    print(f"{kind}: the logits differ by {difference:.1e} of the largest")
    assert difference < 1e-4
    result = mechdx.run("causal_trace", loaded, [CASE], component="head")
    assert np.isfinite(result.arrays["patched"]).all()
    assert result.about["model"]["backend"] == "jax"
    assert next(check for check in result.checks if check.name == "JAX").passed


def test_a_trace_reads_and_patches_what_jax_does(e2b, tokenizers):
    model, params, loaded = e2b
    clean, corrupted = ([tokenizers[4].encode(text, add_bos=True)] for text in (CASE.prompt, CASE.corrupted))
    seen = {}

    def patch_layer_1(call, args, kwargs, context):
        """Keep the first run's output of layer 1, and give it to the second."""
        output = call(*args, **kwargs)
        if context.module.name == "layer_1" and context.method_name == "__call__":
            return output[0], seen.setdefault("residual", output[1])
        return output

    with jax.disable_jit(), linen.intercept_methods(patch_layer_1):  # a compiled forward would skip the interceptor
        unpatched = jax_logits(model, params, clean)
        patched = jax_logits(model, params, corrupted)

    m = mechdx.patch(loaded)
    with m.trace(CASE.prompt):
        residual = m.layers[1].resid_post.save()
    with m.trace(CASE.corrupted):
        m.layers[1].resid_post = residual
        logits = m.logits.save()
    assert gap(residual.detach().numpy(), np.asarray(seen["residual"])) < 1e-4
    assert gap(logits.detach().numpy(), patched) < 1e-4
    assert min(gap(patched, unpatched), gap(patched, torch_logits(loaded, corrupted))) > 1e-2


def test_replies_are_jaxs_greedy_ones(e2b, tokenizers):
    model, params, loaded = e2b
    tokens = tokenizers[4].encode(CASE.prompt, add_bos=True)
    prompt = loaded.encoder.encode(CASE.prompt)
    assert prompt.ids == tokens
    for _ in range(8):
        logits = jax_logits(model, params, [tokens + [0] * (40 - len(tokens))])
        tokens.append(int(logits[0, len(tokens) - 1].argmax()))
    assert loaded.continuation(prompt, 8) == tokenizers[4].decode(tokens[-8:])


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_configurations_fit_by_shape(name):
    from mechdx.adapters.flax_gemma.architecture import empty_model
    from mechdx.adapters.flax_gemma.weights import fill, is_tower

    model = getattr(gm.nn, name)()
    text = {path: leaf for path, leaf in shapes(model).items() if not is_tower(path)}
    module = empty_model(model)
    fill(module, model.config, {path: torch.empty(leaf.shape, device="meta") for path, leaf in text.items()})
    assert module.lm_head.weight is module.model.embed_tokens.weight
    if name.startswith("Gemma4"):
        attention = [layer.self_attn for layer in module.model.layers]
        stores = {part.layer_type: part.layer_idx for part in attention if part.store_full_length_kv}
        sources = [stores[part.layer_type] if part.is_kv_shared_layer else part.layer_idx for part in attention]
        assert sources == list(model.bind({}).kv_cache_sharing_patterns)


def test_a_wrong_weight_refuses_the_load(small, load, monkeypatch):
    from mechdx.adapters.flax_gemma import model as flax_copy

    fill = flax_copy.fill

    def fill_wrongly(module, *args):
        fill(module, *args)
        module.model.layers[0].self_attn.k_norm.weight.data[0] *= 1.01

    monkeypatch.setattr(flax_copy, "fill", fill_wrongly)
    with pytest.raises(CheckFailed, match=r"does not reproduce the JAX logits.*code or a setting"):
        load(*small)


def test_a_model_that_amplifies_rounding_is_refused_for_that(e2b, load):
    model, params, _ = e2b
    sharp = {path: value * 8 if "key_norm" in path else value for path, value in params.items()}
    with pytest.raises(CheckFailed, match="amplifies rounding"):
        load(model, sharp)


def test_a_subclass_with_its_own_forward_is_refused(small, load):
    class Sharpened(gm.nn.Gemma4_31B):
        def __call__(self, tokens):
            output = super().__call__(tokens)
            return output.replace(logits=output.logits * 1.001)

    model, params = small
    with pytest.raises(CheckFailed, match=r"Refused Sharpened.*differ by 1\.0e-03"):
        load(Sharpened(config=model.config), params)


def test_the_copy_keeps_the_parameters_as_they_were_and_notices_its_own_change(small, tokenizers, ids):
    model, params = small
    arrays = nested({path: np.array(value) for path, value in params.items()})
    loaded = mechdx.load(model, params=arrays, tokenizer=tokenizers[4])
    arrays["final_norm"]["scale"] *= 2
    scale = weakref.ref(arrays["final_norm"]["scale"])
    del arrays
    gc.collect()
    assert scale() is None
    assert gap(torch_logits(loaded, ids), jax_logits(model, params, ids)) < 1e-4
    with torch.no_grad():
        loaded.module.model.norm.weight *= 2
    with pytest.raises(CheckFailed, match=r"JAX model's logits.*pass that to `load`"):
        mechdx.run("causal_trace", loaded, [CASE])


def test_bfloat16_parameters_are_checked_in_float32(small, load, ids):
    model, params = small
    rounded = {path: value.astype(jnp.bfloat16) for path, value in params.items()}
    widened = {path: value.astype(jnp.float32) for path, value in rounded.items()}
    assert gap(torch_logits(load(model, rounded), ids), jax_logits(model, widened, ids)) < 1e-4
    half = load(model, rounded, dtype="auto")
    assert half.dtype == torch.bfloat16
    assert {buffer.dtype for buffer in half.module.model.rotary_emb.buffers()} == {torch.float32}
    assert np.isfinite(mechdx.run("causal_trace", half, [CASE]).arrays["patched"]).all()


def test_each_way_to_pass_parameters_and_a_tokenizer(small, load, ids, tmp_path):
    model, params = small
    words = load(model, params).encoder.tokenizer
    words.save_pretrained(tmp_path)
    variables = {"params": nested(params)}
    for loaded in (
        mechdx.load((model, nested(params)), tokenizer=words),
        mechdx.load(model.bind(variables), tokenizer=tmp_path),
        mechdx.load(model.clone(return_last_only=True), params=variables, tokenizer=str(tmp_path), backend="jax"),
    ):
        assert gap(torch_logits(loaded, ids), jax_logits(model, params, ids)) < 1e-4
        assert loaded.encoder.tokenizer.encode(CASE.prompt) == words.encode(CASE.prompt)
        assert loaded.caveats == ()


def test_towers_are_left_out_and_results_say_so(load):
    model = shrunk("gemma3", vision_encoder=gm.nn.SigLiPFromPatches())
    towers = {path: jnp.zeros(1) for path in shapes(model) if path not in random_params(shrunk("gemma3"))}
    loaded = load(model, random_params(shrunk("gemma3")) | towers)
    assert loaded.modalities == {"text"}
    caveats = " ".join(mechdx.run("causal_trace", loaded, [CASE]).caveats)
    assert "towers were left out" in caveats and "load with `chat=False`" in caveats


@pytest.mark.parametrize("kind", ["gemma3", "k_eq_v"])
def test_the_librarys_tokenizer_keeps_its_tokens_and_its_chat_format(kind, load, tokenizers):
    model = shrunk(kind)
    library = tokenizers[model.INFO.tokenizer_version]
    loaded = load(model, random_params(model))
    words = loaded.encoder.tokenizer
    for page in ("Makefile", "adapters/hub.py", "docs/runtimes.md"):
        text = (ROOT / page).read_text()
        assert words.encode(text) == library.encode(text, add_bos=True)
        assert words.decode(library.encode(text)) == text

    turns = {"system": dialog.System, "user": dialog.User, "assistant": dialog.Model}
    messages = [{"role": role, "content": f"I am the {role}. "} for role in (*turns, "user")]
    conversation = dialog.Conversation(*(turns[message["role"]](message["content"]) for message in messages))
    expected = library.encode(conversation.as_text(format=library.FORMAT), add_bos=True)
    assert loaded.encoder.encode_case(Case(messages), writing=True).ids == expected
    assert [words.decode(token) for token in loaded.end_tokens] in (["<eos>", "<turn|>"], ["<eos>", "<end_of_turn>"])


def test_thinking_is_switched_on_as_the_library_does(small, load, tokenizers):
    conversation = dialog.Conversation(dialog.System(dialog.Think()), dialog.User("Why?"))
    encoded = load(*small, thinking=True).encoder.encode_case(Case("Why?"), writing=True)
    assert encoded.ids == tokenizers[4].encode(conversation.as_text(), add_bos=True)


def test_parameters_that_do_not_fit_are_refused(small, load):
    model, params = small
    linear = "layer_0/mlp/linear"
    for changed, message in [
        (params | {"layer_0/attn/q_einsum/lora/a": jnp.ones(2)}, "does not use: layer_0/attn/q_einsum/lora/a"),
        ({path: value for path, value in params.items() if path != linear}, f"lacks {linear}"),
        (params | {linear: params[linear][1:]}, r"\[32, 47\] for model.layers.0.mlp.down_proj"),
        (params | {linear: params[linear][0]}, f"{linear} has the shape"),
        (params | {linear: params[linear].astype(jnp.int8)}, "Quantized"),
        (params | {linear: params[linear] * jnp.nan}, "not finite"),
        (shapes(model), "has to be an array"),
    ]:
        with pytest.raises(MechdxError, match=message):
            load(model, changed)


def test_models_and_options_that_cannot_be_copied_are_refused(small, tokenizers, tmp_path):
    model, params = small
    given = {"params": nested(params), "tokenizer": tokenizers[4]}
    prefixed = gm.text.Gemma4Tokenizer(train_vocabulary(tmp_path / "prefixed.model", [], add_dummy_prefix=True))
    for refused, options, message in [
        (gm.nn.LoRA(rank=2, model=model), {}, "LoRA is none of them"),
        (gm.nn.IntWrapper(model=model), {}, "IntWrapper is none of them"),
        (gm.nn.Gemma3n_E2B(), {}, "Gemma3n_E2B is none of them"),
        (linen.Dense(2), {}, "Dense is none of them"),
        (shrunk("k_eq_v", attn_logits_soft_cap=50.0), {}, "has `attn_logits_soft_cap`"),
        (shrunk("gemma2", global_base_frequency=1e6), {}, "another rotation"),
        (model, {"params": None}, "holds no parameters"),
        (model, {"params": "checkpoint"}, "got a str"),
        ((model, nested(params)), {}, "given twice"),
        (model.bind({"params": nested(params)}), {}, "given twice"),
        (model, {"tokenizer": None}, "without a tokenizer"),
        (model, {"tokenizer": tokenizers[3]}, "needs the tokenizer of Gemma 4"),
        (model, {"tokenizer": gm.text.Gemma4Tokenizer(tmp_path / "absent.model")}, "does not fetch it"),
        (model, {"tokenizer": prefixed}, "would give other tokens"),
        (model, {"remote": True}, "`remote` cannot be used with a Flax model"),
        ("gemma-4-e2b-it", {"backend": "jax"}, "takes a Flax model"),
        ("gemma-4-e2b-it", {}, "`params` cannot be used"),
    ]:
        with pytest.raises(MechdxError, match=message):
            mechdx.load(refused, **given | options)
