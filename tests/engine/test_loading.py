"""Discovery, the remaining names, levels, the registry, and the ways in which weights can be held."""

import json
import subprocess
import sys

import numpy as np
import peft
import pytest
import torch
import transformers as tf
from torch.testing import assert_close

import mechdx
from mechdx import Case, CheckFailed, MechdxError
from mechdx.engine import devices
from mechdx.views.inspection import inspection_text
from tests.support import oracle, tiny
from tests.support.families import FAMILIES
from tests.support.helpers import trace
from tests.support.packed import Packed
from tests.support.patching import CASE, patcher
from tests.support.paths import ROOT
from tools import census

CLOSE = {"atol": 1e-4, "rtol": 1e-4}


def logits_with(module, ids, hook):
    with hook, torch.no_grad():
        return module(torch.tensor([ids])).logits


def test_queries_keys_values_and_neurons(words):
    m, twin, ids = mechdx.patch(tiny.llama(), tokenizer=words), tiny.llama(), words.encode(CASE.prompt)
    with m.trace(CASE.prompt):
        q, k, v, pattern, heads = (getattr(m.layers[1], n) for n in ("q", "k", "v", "pattern", "heads"))
        kept = [q, k, v, pattern, heads].save()
    q, k, v, pattern, heads = kept
    assert (q.shape, k.shape, v.shape) == ((1, 14, 4, 8), (1, 14, 2, 8), (1, 14, 2, 8))
    assert_close((k[0, :, 1] @ q[0, -1, 3] / 8**0.5).softmax(-1), pattern[0, 3, -1])
    assert_close(pattern[0, 3] @ v[0, :, 1], heads[0, :, 3])

    layer = twin.model.layers[1]
    for name, module in {
        "q": layer.self_attn.q_proj,
        "k": layer.self_attn.k_proj,
        "v": layer.self_attn.v_proj,
        "neurons": layer.mlp.up_proj,
    }.items():
        with m.trace(CASE.prompt):
            getattr(m.layers[1], name).flatten(2)[..., :8] = 0
            logits = m.logits.save()
        zeroed = module.register_forward_hook(lambda _, args, out: out * (torch.arange(out.shape[-1]) >= 8))
        assert_close(logits, logits_with(twin, ids, zeroed), **CLOSE)


def test_resid_mid_reaches_the_skip_connection_too(family, words):
    m, ids = mechdx.patch(family[0]), words.encode(CASE.prompt)
    with m.trace(CASE.prompt):
        m.layers[1].resid_mid[:, 3] += 1.5
        mid = m.layers[1].resid_mid
        logits = m.logits.save()
        with logits[0, -1, 5].backward():
            gradient = mid.grad.save()
    shift = torch.zeros(1, 14, 1, 32)
    shift[:, 3] = 1.5
    assert_close(logits[0, -8:], oracle.logits(family[1], ids, [(1, "attn_out", shift.add)]), **CLOSE)
    kept = []
    with oracle.hook(family[1], 1, "attn_out", lambda x: (kept.append(x), x + shift)[1]):
        (expected,) = torch.autograd.grad(family[1](torch.tensor([ids])).logits[0, -1, 5], kept)
    assert_close(gradient, expected[:, :, 0], **CLOSE)


def test_router_is_the_models_own_and_steers_the_experts():
    (module, words), (twin, _) = FAMILIES["qwen3_moe"].build(), FAMILIES["qwen3_moe"].build()
    m, prompts = mechdx.patch(module, tokenizer=words), [CASE.prompt, CASE.corrupted]
    ids = torch.tensor([words.encode(text) for text in prompts])
    with m.trace(prompts):
        router = m.layers[1].router.clone().save()
        m.layers[1].router = -router
        logits = m.logits.save()
    assert_close(router.flatten(0, 1), twin(ids, output_router_logits=True).router_logits[1])
    twin.model.layers[1].mlp.gate.weight.data.neg_()
    assert_close(logits, twin(ids).logits, **CLOSE)


def test_latent_attention_can_be_read_but_not_edited():
    module, words = FAMILIES["deepseek_v3"].build()
    m = mechdx.patch(module, tokenizer=words)
    with m.trace(CASE.prompt):
        pattern = m.layers[1].pattern.save()
    assert_close(pattern.sum(-1), torch.ones(pattern.shape[:-1]))
    with pytest.raises(MechdxError, match="latent"), m.trace(CASE.prompt):
        m.layers[1].pattern = pattern
    with pytest.raises(MechdxError, match="latent"), m.trace(CASE.prompt):
        m.layers[1].pattern[:, 0] = 0


@pytest.mark.parametrize(
    "name", ["gemma2", "granite", "cohere", "opt", "gpt_neox", "bloom", "falcon", "mamba2", "olmo2"]
)
@pytest.mark.thorough
@pytest.mark.slow
def test_a_slice_of_the_census(words, name):
    """Soft caps, multipliers, parallel blocks, flat MLPs, residuals inside attention, no attention at all."""
    row = census.examine(name, words)
    assert {"residual", "heads", "unembed"} <= row["passed"] and row["gap"] < 1e-3


def test_discovery_needs_no_familiar_names(words):
    class Odd(torch.nn.Module):
        def __init__(self, layer):
            super().__init__()
            self.d, self.c, self.b, self.a = (
                layer.mlp,
                layer.post_attention_layernorm,
                layer.self_attn,
                layer.input_layernorm,
            )

        def forward(self, x, **kwargs):
            x = x + self.b(self.a(x), **kwargs)[0]
            return x + 0.5 * self.d(self.c(x))

    module = tiny.llama()
    module.model.layers = torch.nn.ModuleList(map(Odd, module.model.layers))
    inspection = mechdx.load(module, tokenizer=words).inspect()
    assert inspection["layer_groups"][0]["names"]["mlp_out"] == "output of d, times 0.5"
    assert [check["name"] for check in inspection["levels"]["text"] if not check["passed"]] == ["router", "experts"]
    assert "input of b.o_proj, 4 heads" in inspection_text(inspection) and "will run" in inspection_text(inspection)


def test_users_layout_is_used_and_checked(words, tmp_path):
    (tmp_path / "layout.json").write_text(json.dumps({"layers": "model.layers", "names": {"mlp_out": "mlp.down_proj"}}))
    model = mechdx.load(tiny.llama(), tokenizer=words, layout=tmp_path / "layout.json")
    assert model.layout["layers"][0]["sites"]["mlp_out"]["path"].endswith("down_proj")
    oracle.assert_agrees(
        trace(model, [CASE], component="mlp_out").arrays["patched"][0], patcher(tiny.llama(), words, CASE, "mlp_out")
    )
    with pytest.raises(CheckFailed, match="is not the residual"):
        trace(
            mechdx.load(tiny.llama(), tokenizer=words, layout={"names": {"mlp_out": "post_attention_layernorm"}}),
            [CASE],
            component="mlp_out",
        )
    for layout, message in (({"layer": "x"}, "mean 'layers'"), ({"layers": "model.layer"}, "mean 'model.layers'")):
        with pytest.raises(MechdxError, match=message):
            mechdx.load(tiny.llama(), tokenizer=words, layout=layout)


def test_capabilities_are_what_was_proved(words):
    model = mechdx.load(tiny.llama(), tokenizer=words)
    model.layout["layers"][1]["sites"]["resid_pre"]["path"] = "model.layers.1.input_layernorm"
    model.layout["layers"][1]["sites"]["pattern"]["op"] = "attention_interface_0"
    assert "attention" not in model.capabilities and "logits" in model.capabilities
    assert "hidden_states" not in model.capabilities
    assert not [
        analyzer for analyzer in mechdx.list_analyzers(model) if analyzer.requires & {"hidden_states", "attention"}
    ]
    with pytest.raises(CheckFailed, match="resid_pre FAILED"):
        trace(model, [CASE])


@pytest.mark.thorough
def test_trained_hybrid_is_traced_to_the_token_that_holds_the_answer(words):
    """It learns to repeat the name after the colon. All the names change, and only that one may matter."""
    names = [" Mary", " John", " Tom", " James", " Paris", " Rome"]
    ids, (colon, mark) = torch.tensor([words.encode(name)[0] for name in names]), words.encode(":?")
    module = tiny.qwen3_5(
        initializer_range=0.05, num_hidden_layers=2, layer_types=["linear_attention", "full_attention"]
    )
    optimizer, rows = torch.optim.Adam(module.parameters(), 1e-2), torch.arange(32)
    for _ in range(120):
        batch, at = ids[torch.randint(6, (32, 8))], torch.randint(6, (32,))
        batch[rows, at], batch[:, -1] = colon, mark
        loss = torch.nn.functional.cross_entropy(module(batch, use_cache=False).logits[:, -1], batch[rows, at + 1])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    model = mechdx.load(module, tokenizer=words)
    for at in (0, 2):
        clean, corrupted = ("".join([*order[:at], ":", *order[at:], "?"]) for order in (names, names[3:] + names[:3]))
        result = mechdx.run("causal_trace", model, [Case(clean, names[at], names[at + 3], corrupted)])
        recovery = result.arrays["recovery"].sel(layer=0)
        assert result.summary["effect"] > 4 and recovery[at + 1] > 0.8
        assert abs(recovery.drop_sel(position=at + 1)).max() < 0.2


def test_peft_adapters(folder, words, tmp_path):
    config = peft.LoraConfig(target_modules=["q_proj", "o_proj", "down_proj", "lm_head"], init_lora_weights=False)
    live = peft.get_peft_model(tf.AutoModelForCausalLM.from_pretrained(folder), config).eval()
    live.save_pretrained(tmp_path, save_embedding_layers=False)
    merged = peft.PeftModel.from_pretrained(tiny.llama(), tmp_path, torch_device="cpu").merge_and_unload()
    for model in (mechdx.load(live), mechdx.load(folder, adapter=tmp_path), mechdx.load(tmp_path)):
        result = trace(model, [CASE], component="head")
        assert [check.name.split()[0] for check in result.checks if not check.passed] == ["answer_rows"]
        oracle.assert_agrees(result.arrays["patched"][0], patcher(merged, words, CASE, "head"))


def test_packed_weights_are_called_and_never_sliced(words):
    module, twin = tiny.llama(), tiny.llama()
    for network in (module, twin):
        for path, part in list(network.named_modules()):
            if type(part) is torch.nn.Linear:
                network.set_submodule(path, Packed(part))
    result = trace(mechdx.load(module, tokenizer=words), [CASE], component="head")
    assert any("packed" in caveat for caveat in result.caveats)
    oracle.assert_agrees(result.arrays["patched"][0], patcher(twin, words, CASE, "head"))


GPU = pytest.param(
    0, marks=[pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")]
)


@pytest.mark.parametrize("other", ["disk", GPU])
@pytest.mark.parametrize("component", ["resid_pre", "head", "mlp_out"])
def test_layers_on_several_devices(folder, words, tmp_path, other, component):
    places = {"model.embed_tokens": "cpu", "model.rotary_emb": "cpu", "model.norm": other, "lm_head": other}
    places |= {f"model.layers.{index}": place for index, place in enumerate(["cpu", other, "cpu", other])}
    module = tf.AutoModelForCausalLM.from_pretrained(folder, device_map=places, offload_folder=tmp_path)
    result = trace(mechdx.load(module), [CASE], component=component)
    assert result.summary["n_ok"] == 1, result.finding
    oracle.assert_agrees(result.arrays["patched"][0], patcher(tiny.llama(), words, CASE, component), sites=8)


def test_doubted_device_is_compared_with_the_cpu(words, monkeypatch):
    """The CPU stands in for Apple's GPU, and a hook for its fault."""
    assert {"mps"} == devices.DOUBTED_DEVICES
    monkeypatch.setattr("mechdx.engine.model.DOUBTED_DEVICES", {"cpu", "cuda"})
    assert "cpu" in [check.name for check in trace(mechdx.load(tiny.llama(), tokenizer=words), [CASE]).checks]
    module = tiny.llama()
    module.lm_head.register_forward_hook(lambda head, _, out: out * (1.1 if head.weight is own else 1))
    own = module.lm_head.weight
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: tensor.clone())
    with pytest.raises(CheckFailed, match="does not reproduce the CPU's logits"):
        trace(mechdx.load(module, tokenizer=words), [CASE])


def test_the_jax_backend_names_its_extra(monkeypatch):
    from mechdx.adapters import jax_backend
    from mechdx.models.loading import LoadOptions

    monkeypatch.setitem(sys.modules, "gemma", None)
    with pytest.raises(MechdxError, match=r"Python 3.12 or later, needs the 'jax' extra.*missing: gemma"):
        jax_backend.load("gemma-4-e2b-it", LoadOptions())


def test_registry(tmp_path, monkeypatch):
    specs = {spec.key: spec for spec in mechdx.list_specs()}
    assert len(specs) == 58
    covered = {*FAMILIES, "gemini", "step", "kimi_vl"}  # the last three have no class in transformers
    assert {spec.family for spec in specs.values()} <= covered
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    for key, options, message in [
        ("gemini-2.5-pro", {"backend": "transformers"}, "never loads"),
        ("nemotron-3-nano-4b-fp8", {}, "load 'nemotron-3-nano-4b'"),
        ("kimi-vl-a3b-thinking", {}, "trust_remote_code=True"),
    ]:
        with pytest.raises(MechdxError, match=message):
            mechdx.load(key, **options)

    monkeypatch.chdir(tmp_path)  # a folder with the repository's name stands in for the hub
    for part in FAMILIES["qwen3_5_vl"].build():
        part.save_pretrained(specs["qwen3.5-2b"].repo)
    text, vision = mechdx.load("qwen3.5-2b"), mechdx.load("qwen3.5-2b-vl", thinking=True)
    assert (text.modalities, text.encoder.thinking) == ({"text"}, False)
    assert "image" in vision.modalities and vision.encoder.thinking
    np.testing.assert_allclose(*(trace(loaded, [CASE]).arrays["patched"] for loaded in (text, vision)), atol=1e-3)


@pytest.mark.parametrize("name", ["qwen2_audio", "qwen3_omni_moe", "gemma4", "llava"])
def test_multimodal_checkpoints_load_from_a_folder(tmp_path, name):
    for part in FAMILIES[name].build():
        part.save_pretrained(tmp_path)
    assert mechdx.load(tmp_path).modalities >= {"text", *FAMILIES[name].media}


def test_out_of_scope_models_are_refused_by_name(words, tmp_path):
    sizes = {"vocab_size": 512, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    with pytest.raises(MechdxError, match="BertForTokenClassification has no output head that mechdx can score"):
        mechdx.load(tf.BertForTokenClassification(tf.BertConfig(**sizes)), tokenizer=words)
    tf.BertConfig(architectures=["BertForQuestionAnswering"]).save_pretrained(tmp_path)
    with pytest.raises(MechdxError, match="has no head that mechdx can score"):
        mechdx.load(tmp_path)


def test_generated_tables_are_current():
    done = subprocess.run([sys.executable, "-m", "tools.tables", "--check"], cwd=ROOT, capture_output=True)
    assert done.returncode == 0, done.stderr
