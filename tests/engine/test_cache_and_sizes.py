"""`m.cache`, a model's sizes, the names that an editor offers, and errors about the order of a trace."""

import jedi
import pytest
import torch
from torch.testing import assert_close

import mechdx
from mechdx import Case, CheckFailed, MechdxError
from mechdx.core.sites import NAMES
from mechdx.engine.worker.nnsight_compat import OutOfOrderError
from tests.support import oracle, tiny
from tests.support.paths import ROOT

PROMPT, SHORT = tiny.CASES[0].prompt, "The capital of France is"
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


def test_a_cache_agrees_with_hooks_on_a_ragged_batch(family, words):
    cache, ids = mechdx.patch(family[0]).cache([SHORT, PROMPT]), words.encode(SHORT)
    for name, component in (("heads", "head"), ("mlp_out", "mlp_out"), ("resid_post", "resid_post")):
        stored = oracle.Patcher(family[1], ids, ids, component, lambda final: final[-1]).stored
        for layer in (0, 3):
            assert_close(cache[f"{name}.{layer}"][:1, -5:].flatten(2), stored[layer].flatten(2), **CLOSE)
    assert_close(cache["logits"][0, -5:], oracle.logits(family[1], ids), **CLOSE)
    assert not any(value.requires_grad for value in cache.values())


def test_a_cache_takes_every_spelling_of_a_site(model):
    m = mechdx.patch(model)
    cache = m.cache(PROMPT)
    with m.trace(PROMPT):
        pattern, heads, neurons = m.layers[1].pattern.save(), m.layers[1].heads.save(), m.layers[3].neurons.save()
    assert list(cache) == [f"{name}.{layer.index}" for layer in m.layers for name in layer.names] + ["logits"]
    for key, expected in {
        "heads.1": heads,
        ("heads", 1): heads,
        "1.2": heads[:, :, 2],
        "pattern.1": pattern,
        ("pattern", 1, 2): pattern[:, 2],
        "layers[1].pattern": pattern,
        "neurons.-1.5": neurons[:, :, 5],
    }.items():
        assert_close(cache[key], expected, **CLOSE)
    assert cache["heads"].shape == (4, 1, 14, 4, 8) and torch.equal(cache["heads"][1], cache["heads.1"])
    some = m.cache(PROMPT, "resid_post.2", "q")
    assert list(some) == ["q.0", "q.1", "q.2", "resid_post.2", "q.3"] and "heads.1" not in some
    for key, message in (
        ("heads.1", "was not cached"),
        ("q.4", "no layer 4"),
        ("q.0.4", "no head 4"),
        ("z", "no site"),
    ):
        with pytest.raises(MechdxError, match=message):
            some[key]
    with pytest.raises(MechdxError, match="Call it outside the trace"), m.trace(PROMPT):
        m.cache(PROMPT)


def test_a_cache_holds_the_modules_that_are_named(words):
    module = tiny.llama(num_hidden_layers=2)
    m, mlp = mechdx.patch(module, tokenizer=words), module.model.layers[1].mlp
    cache = m.cache(PROMPT, "model.layers.1.mlp.up_proj", "mlp.gate_proj.input", "neurons.1")
    assert list(cache)[1:] == ["layers.1.mlp.gate_proj.input", "layers.1.mlp.up_proj.output", "neurons.1"]
    x = cache["mlp.gate_proj.input"][1]
    assert_close(cache["model.layers.1.mlp.up_proj"], mlp.up_proj(x))
    assert_close(cache["neurons.1"], mlp.act_fn(mlp.gate_proj(x)) * cache["layers.1.mlp.up_proj"])
    with pytest.raises(KeyError, match="kept only if it is named"):
        m.cache(PROMPT)["mlp.up_proj"]


def test_a_cache_holds_an_edited_models_values(model, words):
    cache = mechdx.patch(model.edited(mechdx.Ablate("1.2"))).cache(PROMPT)
    zeroed = [(1, "head", lambda x: x * torch.tensor([1, 1, 0, 1])[:, None])]
    assert not cache["1.2"].any()
    assert_close(cache["logits"][0, -8:], oracle.logits(tiny.llama(), words.encode(PROMPT), zeroed), **CLOSE)


def test_a_cache_holds_an_images_tokens(vlm):
    m, case = mechdx.patch(vlm[0]), Case("a dog?", image=tiny.picture())
    cache = m.cache(case)
    assert torch.equal(cache["image_tokens"], cache["resid_pre.0"][0, m.spans(case)["image"]])
    with pytest.raises(OutOfOrderError, match=r"^image_tokens was asked for too late"), m.trace(case):
        m.layers[0].heads.save()
        m.image_tokens.save()


def test_a_name_that_fails_its_check_is_left_out(model, monkeypatch):
    monkeypatch.setattr(model.checks, "refusal", lambda check, *_: "It failed." if check.name == "neurons" else None)
    m = mechdx.patch(model)
    cache = m.cache(PROMPT)
    assert "heads.1" in cache and "neurons.1" not in cache
    with pytest.raises(KeyError, match="It failed"):
        cache["neurons.1"]
    for refused in (lambda: m.cache(PROMPT, "neurons"), lambda: m.d_mlp):
        with pytest.raises(CheckFailed, match="It failed"):
            refused()


def test_sizes(model):
    m = mechdx.patch(model)
    assert (m.n_layers, m.d_model, m.d_vocab) == (4, 32, 512)
    assert (m.n_heads, m.n_key_value_heads, m.d_head, m.d_mlp) == (4, 2, 8, 64)
    assert not hasattr(m, "n_experts")


def test_a_hybrid_has_no_single_size_or_stack_where_its_layers_differ(words):
    m = mechdx.patch(tiny.qwen3_5(), tokenizer=words)
    assert [(layer.n_heads, layer.d_head) for layer in m.layers] == [(6, 8), (4, 16)] * 2
    with pytest.raises(MechdxError, match=r"it is 6 in layers \[0, 2\], and 4 in layers \[1, 3\]"):
        _ = m.n_heads
    for name in ("pattern", "heads"):
        with pytest.raises(MechdxError, match="cannot be stacked"):
            m.cache(SHORT)[name]


def test_names_complete_in_a_running_session(model):
    m = mechdx.patch(model)
    assert {"W_E", "W_U", "n_heads", "d_model", "cache", "composition", "layers"} <= set(dir(m))
    assert {*m.layers[0].names, "W_Q", "OV", "d_mlp"} <= set(dir(m.layers[0])) and "router" not in dir(m.layers[0])


@pytest.mark.slow
def test_names_complete_from_the_source_alone():
    def offered(text):
        script = jedi.Script(f"import mechdx\nm = mechdx.patch('gpt2')\n{text}", project=jedi.Project(ROOT))
        return {completion.name for completion in script.complete()}

    assert {"W_U", "n_heads", "cache"} <= offered("m.")
    assert {*NAMES, "W_Q", "d_head"} <= offered("m.layers[0].")
    assert "W_out" in offered("m.folded().layers[0].") and "svd" in offered("m.layers[0].OV.")


def test_order_errors_speak_in_standard_names(model):
    m = mechdx.patch(model)

    def too_late(message):
        return pytest.raises(OutOfOrderError, match=rf"^{message}")

    with too_late(r"layers\[1\].q was asked for too late: .* on to layers\[1\].heads\."), m.trace(PROMPT):
        m.layers[1].heads.save()
        m.layers[1].q.save()
    with too_late(r"layers\[0\].mlp_out .* on to logits\."), m.trace(PROMPT):
        m.logits.save()
        m.layers[0].mlp_out = 0
    with too_late(r"layers\[0\].heads .* the model had run past it"), m.trace(PROMPT):
        m.model.layers[2].output.save()
        m.layers[0].heads.save()
    with too_late(r"layers\[1\].edit_attention .* on to layers\[1\].heads\."), m.trace(PROMPT):
        m.layers[1].heads.save()
        m.layers[1].edit_attention([2], weight=0)
    with too_late(r"The gradient of layers\[2\].heads was asked for too late"), m.trace(PROMPT):
        early, late = m.layers[0].heads, m.layers[2].heads
        with m.logits.sum().backward():
            early.grad.save()
            late.grad.save()
