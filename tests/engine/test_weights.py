"""Weights by their standard names, against the modules' own matrices and a forward pass written from them."""

import numpy as np
import peft
import pytest
import torch
import transformers as tf
from einops import einsum, rearrange
from torch.nn import functional
from torch.testing import assert_close

import mechdx
from mechdx import CheckFailed, MechdxError
from mechdx.engine.weights.factored import Factored
from tests.support import tiny
from tests.support.families import FAMILIES
from tests.support.families.text import seeded
from tests.support.packed import Packed

PROMPT = tiny.SHORT.prompt
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


def patched(module, words):
    return mechdx.patch(module, tokenizer=words)


def of_type(model_type, **changes):
    sizes = {name: size for name, size in (tiny.SIZES | {"num_hidden_layers": 2} | changes).items() if size is not None}
    return seeded(tf.AutoModelForCausalLM.from_config, tf.AutoConfig.for_model(model_type, **sizes, pad_token_id=1))


@pytest.fixture(scope="module")
def gpt2(words):
    return patched(tiny.uneven(tiny.gpt2()), words)


@pytest.fixture(scope="module")
def llama(words):
    return patched(tiny.uneven(tiny.llama(attention_bias=True, mlp_bias=True)), words)


@pytest.fixture(scope="module")
def hybrid_mixture():
    return patched(*FAMILIES["qwen3_next"].build())


def normed(x, centre=False):
    x = x - x.mean(-1, keepdim=True) if centre else x
    return x / (x.square().mean(-1, keepdim=True) + (1e-5 if centre else 1e-6)).sqrt()


def by_head(x, weight, bias):
    return einsum(x, weight, "b p d, h d k -> b p h k") + bias


def test_fused_projections_are_parted(gpt2):
    block, layer = gpt2.loaded.module.transformer.h[1], gpt2.layers[1]
    matrices = rearrange(block.attn.c_attn.weight, "d (part head k) -> part head d k", part=3, head=4)
    assert torch.equal(torch.stack([layer.W_Q, layer.W_K, layer.W_V]), matrices)
    assert torch.equal(torch.stack([layer.b_Q, layer.b_K, layer.b_V]).flatten(), block.attn.c_attn.bias)
    assert torch.equal(layer.W_O, block.attn.c_proj.weight.view(4, 8, 32))
    assert torch.equal(layer.W_in, block.mlp.c_fc.weight) and torch.equal(layer.W_out, block.mlp.c_proj.weight)
    assert torch.equal(gpt2.W_E, gpt2.loaded.module.transformer.wte.weight) and torch.equal(gpt2.W_U, gpt2.W_E.T)
    assert not hasattr(layer, "W_gate")


def test_grouped_keys_are_repeated_and_the_gate_is_told_from_the_input(llama):
    block, layer = llama.loaded.module.model.layers[2], llama.layers[2]
    assert torch.equal(layer.W_K, block.self_attn.k_proj.weight.view(2, 8, 32).mT[[0, 0, 1, 1]])
    assert torch.equal(layer.b_V, block.self_attn.v_proj.bias.view(2, 8)[[0, 0, 1, 1]])
    assert torch.equal(layer.W_gate, block.mlp.gate_proj.weight.T) and torch.equal(layer.b_in, block.mlp.up_proj.bias)
    assert_close(layer.QK.full(), layer.W_Q @ layer.W_K.mT)
    assert_close(layer.OV.full(), layer.W_V @ layer.W_O)
    assert not hasattr(llama, "W_pos")


def test_interleaved_heads_and_a_fused_gate(words):
    neox = patched(of_type("gpt_neox", num_key_value_heads=None, head_dim=None), words)
    fused = neox.loaded.module.gpt_neox.layers[1].attention.query_key_value.weight
    assert torch.equal(neox.layers[1].W_K, fused.view(4, 3, 8, 32)[:, 1].mT)
    phi = patched(of_type("phi3"), words)
    fused = phi.loaded.module.model.layers[1].mlp.gate_up_proj.weight
    assert torch.equal(torch.cat([phi.layers[1].W_gate, phi.layers[1].W_in], 1), fused.T)


@pytest.mark.parametrize("center", [False, True])
def test_a_forward_pass_from_folded_weights_gives_the_models_logits(gpt2, words, center):
    weights, ids = gpt2.folded(center), torch.tensor([words.encode(PROMPT)])
    x = weights.W_E[ids] + weights.W_pos[: ids.shape[1]]
    for layer in weights.layers:
        q, k, v = (
            by_head(normed(x, True), getattr(layer, f"W_{name}"), getattr(layer, f"b_{name}")).transpose(1, 2)
            for name in "QKV"
        )
        heads = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + einsum(heads, layer.W_O, "b h p k, h k d -> b p d") + layer.b_O
        neurons = functional.gelu(normed(x, True) @ layer.W_in + layer.b_in, approximate="tanh")
        x = x + neurons @ layer.W_out + layer.b_out
    native = gpt2.loaded.module(ids).logits
    assert_close(normed(x, True) @ weights.W_U + weights.b_U, native - center * native.mean(-1, True), **CLOSE)
    assert bool(x.mean(-1).abs().max() < 1e-4) == center


def test_folding_takes_in_norms_on_heads_and_after_a_branch():
    """Gemma 3 has both, and stores each gain as 1 + w. What is left of such a norm is a number for each token."""
    m = patched(*FAMILIES["gemma3_text"].build())
    layer, cache = m.folded().layers[1], m.cache(PROMPT)

    def assert_parallel(ours, real):
        assert_close(functional.normalize(ours, dim=-1), functional.normalize(real, dim=-1), **CLOSE)

    assert_parallel(by_head(normed(cache["resid_pre.1"]), layer.W_Q, layer.b_Q)[:, 0], cache["q.1"][:, 0])
    assert_parallel(einsum(cache["heads.1"], layer.W_O, "b p h k, h k d -> b p d"), cache["attn_out.1"])
    assert_parallel(cache["neurons.1"] @ layer.W_out, cache["mlp_out.1"])
    assert_close(m.W_E[m.tokenizer.encode(PROMPT)], cache["resid_pre.0"][0])  # Gemma scales its embeddings


@pytest.mark.parametrize("kind", "QKV")
def test_composition_is_the_ratio_of_norms_of_the_full_matrices(llama, kind):
    scores, layers = llama.composition(kind), llama.folded().layers
    assert scores.dims == ("layer", "head", "to_layer", "to_head") and scores.shape == (4, 4, 4, 4)
    writes, qk = layers[1].W_V[2] @ layers[1].W_O[2], layers[3].W_Q[1] @ layers[3].W_K[1].T
    reads = {"Q": qk, "K": qk.T, "V": layers[3].W_V[1] @ layers[3].W_O[1]}[kind]
    expected = (writes @ reads).norm() / writes.norm() / reads.norm()
    assert scores.sel(layer=1, head=2, to_layer=3, to_head=1).item() == pytest.approx(expected.item(), rel=1e-5)
    assert ((scores > 0) == (scores["layer"] < scores["to_layer"])).all()


def test_a_hybrid_mixture_gives_what_it_has_and_says_what_it_lacks(hybrid_mixture):
    m = hybrid_mixture
    cache, attention = m.cache(PROMPT), m.loaded.module.model.layers[1].self_attn
    assert torch.equal(m.layers[1].W_Q, attention.q_proj.weight.view(4, 2, 16, 32)[:, 0].mT)  # the rest is the gate
    assert_close(einsum(cache["heads.0"], m.layers[0].W_O, "b p h k, h k d -> b p d"), cache["attn_out.0"], **CLOSE)
    with pytest.raises(MechdxError, match=r"no `layers\[0\].W_Q`: the layer's kind is 'linear'"):
        _ = m.layers[0].W_Q
    with pytest.raises(MechdxError, match="its MLP is a mixture"):
        _ = m.layers[1].W_in
    scores = m.composition("K")
    assert scores["layer"].values.tolist() == scores["to_layer"].values.tolist() == [1, 3]
    assert "linear layers" in scores.caveats[0] and "gate" in scores.caveats[1]
    assert "gate" in m.promoted_tokens("1.0", " Mary").attrs["caveats"][0]


def test_promoted_tokens_are_the_direct_effect_on_the_logits(gpt2, words):
    module, mary = gpt2.loaded.module, words.encode(" Mary")[0]

    def assert_promotes(table, written):
        logits = module.lm_head(module.transformer.ln_f.weight * (written - written.mean())).detach()
        assert_close(torch.tensor(table["logit"], dtype=torch.float32), (logits - logits.mean())[table["id"]], **CLOSE)
        assert table["id"][0] == logits[: len(words)].argmax() and table["logit"].is_monotonic_decreasing

    table = gpt2.promoted_tokens("neurons.2.7", top=None)
    assert len(table) == len(words)
    assert_promotes(table, module.transformer.h[2].mlp.c_proj.weight[7])

    block, table = module.transformer.h[2], gpt2.promoted_tokens("2.1", " Mary", top=3)
    residual = module(torch.tensor([[words.bos_token_id, mary]]), output_hidden_states=True).hidden_states[2][0, 1]
    values = (block.ln_1(residual) - block.ln_1.bias) @ block.attn.c_attn.weight[:, 72:80]
    assert_promotes(table, values @ block.attn.c_proj.weight[8:16])
    assert table.equals(gpt2.promoted_tokens("2.1", mary, top=3)) and len(table) == 3


def test_weights_can_be_read_inside_a_first_trace(words):
    m = patched(tiny.llama(), words)
    with m.trace(PROMPT):
        by_hand = einsum(m.layers[1].heads, m.layers[1].W_O, "b p h k, h k d -> b p d").save()
        real = m.layers[1].attn_out.save()
        by_hand_logits = (normed(m.layers[-1].resid_post) @ m.folded(center=False).W_U).save()
        logits = m.logits.save()
    assert_close((by_hand, by_hand_logits), (real, logits), **CLOSE)


@pytest.mark.slow
@pytest.mark.parametrize("autocast", [False, True])
def test_weights_are_exact_in_16_bits_and_under_autocast(words, autocast):
    module = tiny.uneven(tiny.gpt2()).to(torch.float32 if autocast else torch.bfloat16)
    m = patched(module, words)
    with torch.autocast("cpu", enabled=autocast), m.trace(PROMPT):
        W_V, folded = m.layers[1].W_V.save(), m.folded().layers[1].W_out.save()
    assert torch.equal(W_V, module.transformer.h[1].attn.c_attn.weight.view(32, 3, 4, 8)[:, 2].transpose(0, 1))
    assert (W_V.dtype, folded.dtype) == (module.dtype, torch.float32)


def test_a_weight_is_a_copy_of_the_model_as_it_is_now(words):
    module = tiny.llama(num_hidden_layers=2)
    m, down = patched(module, words), module.model.layers[1].mlp.down_proj.weight
    before = down.detach().clone()
    m.layers[1].W_out.zero_(), m.W_U.zero_(), m.layers[1].OV.B.zero_()
    assert all(weight.any() for weight in module.parameters())
    down.data *= 2
    assert torch.equal(m.layers[1].W_out, 2 * before.T)
    for owner, name in ((m, "W_U"), (m.layers[1], "W_out"), (m.folded().layers[1], "W_out")):
        with pytest.raises(MechdxError, match="is a copy, and cannot be assigned"):
            setattr(owner, name, 0)


def test_an_adapter_is_merged_in_while_it_is_on(words):
    def adapted():
        names = ["embed_tokens", "v_proj", "down_proj", "lm_head"]
        config = peft.LoraConfig(target_modules=names, init_lora_weights=False, lora_dropout=0.5)
        return peft.get_peft_model(tiny.llama(num_hidden_layers=2), config)

    def weights_of(module):
        layer = module.model.layers[1]
        values = layer.self_attn.v_proj.weight.view(2, 8, 32).mT[[0, 0, 1, 1]]
        return module.model.embed_tokens.weight, values, layer.mlp.down_proj.weight.T, module.lm_head.weight.T

    wrapper = adapted().train()
    m = patched(wrapper, words)
    assert_close((m.W_E, m.layers[1].W_V, m.layers[1].W_out, m.W_U), weights_of(adapted().merge_and_unload()), **CLOSE)
    with wrapper.disable_adapter():
        plain = weights_of(tiny.llama(num_hidden_layers=2))
        assert_close((m.W_E, m.layers[1].W_V, m.layers[1].W_out, m.W_U), plain, **CLOSE)


def test_what_is_in_no_matrix_is_refused(model, words):
    edited = mechdx.patch(model.edited(mechdx.Ablate("1.1")))
    for read in (lambda: edited.layers[1].W_O, lambda: edited.composition("K"), lambda: edited.folded().W_U):
        with pytest.raises(MechdxError, match="an edit is in no matrix"):
            read()

    class Clipped(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x).clamp(max=0.5)

    module = tiny.llama(num_hidden_layers=3)
    layers = module.model.layers
    layers[0].mlp.up_proj = Packed(layers[0].mlp.up_proj)
    layers[1].self_attn.v_proj.register_forward_hook(lambda _, args, out: out * (2 if out.shape[1] > 99 else 1))
    layers[2].mlp.down_proj.__class__ = Clipped
    m = patched(module, words)
    with pytest.raises(MechdxError, match=r"layers\.0\.mlp\.up_proj is quantized"):
        _ = m.layers[0].W_in
    with pytest.raises(MechdxError, match=r"in layer 1, a hook or `forward` of your own is on \S+v_proj"):
        m.composition("V")
    with pytest.raises(CheckFailed, match="down_proj is no linear map"):
        _ = m.layers[2].W_out


def test_mistakes_are_named(gpt2):
    for call, message in [
        (lambda: gpt2.composition("k"), "Did you mean 'K'"),
        (lambda: gpt2.W_Q, r"use `m.layers\[i\].W_Q`"),
        (lambda: gpt2.layers[0].W_o, "Did you mean 'W_O'"),
        (lambda: gpt2.folded().layers[0].heads, "A folded layer has no `heads`"),
        (lambda: gpt2.promoted_tokens("neurons.1"), "takes one head or neuron"),
        (lambda: gpt2.promoted_tokens("neurons.1.128"), "run from 0 to 127"),
        (lambda: gpt2.promoted_tokens("neurons.1.0", " Mary"), "Leave `source` out"),
        (lambda: gpt2.promoted_tokens("1.0"), "Give the token that it attends to"),
        (lambda: gpt2.promoted_tokens("1.0", " Mary John"), "`source` is one token"),
        (lambda: gpt2.promoted_tokens("1.0", 512), "0 to 511"),
    ]:
        with pytest.raises(MechdxError, match=message):
            call()


def test_a_factored_matrix_acts_as_its_product():
    torch.manual_seed(0)
    factored, other, vector = Factored(torch.randn(3, 9, 2), torch.randn(3, 2, 9)), torch.randn(9, 9), torch.randn(9)
    full = factored.full()
    assert_close((other @ factored.T @ factored @ other)[1].full(), (other @ full.mT @ full @ other)[1], **CLOSE)
    assert_close((factored @ vector, vector @ factored), (full @ vector, vector @ full))
    assert_close(factored.norm(), torch.linalg.matrix_norm(full))
    U, S, Vh = factored.svd()
    assert_close(U @ torch.diag_embed(S) @ Vh, full, **CLOSE)
    assert_close((S, factored.singular_values()), (torch.linalg.svdvals(full)[:, :2],) * 2, **CLOSE)
    largest = np.sort(np.abs(np.linalg.eigvals(full)))[:, -2:]
    assert np.allclose(np.sort(factored.eigenvalues().abs().numpy()), largest, atol=1e-4)
    with pytest.raises(IndexError, match="Only the leading axes"):
        factored[0, 1]


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "instructblip"])  # which needs an image
def test_every_family_gives_weights_that_hold_on_another_input(name):
    m = patched(*FAMILIES[name].build())
    cache, weights = m.cache(PROMPT, chat=False), m.folded(center=False)

    def assert_parallel(ours, real):
        assert_close(functional.normalize(ours, dim=-1), functional.normalize(real, dim=-1), atol=1e-3, rtol=0)

    for layer, folded in zip(m.layers, weights.layers, strict=True):
        at = layer.index
        if "heads" in layer.names:
            written = einsum(cache["heads", at], folded.W_O, "b p h k, h k d -> b p d") + folded.b_O
            assert_parallel(written, cache["attn_out", at])
        if "neurons" in layer.names:
            assert_parallel(cache["neurons", at] @ folded.W_out + folded.b_out, cache["mlp_out", at])
        if "q" in layer.names and name != "deepseek_v3":  # whose attention is latent
            assert_parallel(by_head(normed(cache["resid_pre", at]), folded.W_Q, folded.b_Q)[:, 0], cache["q", at][:, 0])
