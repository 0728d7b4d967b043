"""`export`: what plain transformers and PEFT load must give the edited model's logits, on a text that it never saw."""

import json

import peft
import pytest
import torch
import transformers as tf
from torch.testing import assert_close

import mechdx
from mechdx import Ablate, Add, Apply, Attend, Case, LowRank, MechdxError, Project, Scale
from mechdx.core.errors import CheckFailed
from mechdx.diagnosis.remedies.treatment import Remedy, Treatment
from mechdx.engine import exporting
from mechdx.engine.live import fingerprint
from tests.support import tiny
from tests.support.patching import logits_of
from tests.support.paths import STORED

PROMPT = tiny.CASES[0].prompt
READ, WRITE = torch.randn(2, 3, 32, generator=torch.Generator().manual_seed(0)) / 4
OF_INPUTS = [
    Scale("0.1", -2),
    Ablate("1.2"),
    Scale("neurons.2.5", 9),
    LowRank("neurons.3", READ.repeat(1, 2), WRITE.repeat(1, 2)),
    Scale("neurons.3.7", -3),  # it does not commute with the one before
]
OF_OUTPUTS = [LowRank("attn_out.1", READ, WRITE), Project("attn_out.1", READ[0]), Scale("mlp_out.2", 0.5)]
VECTORS = [Add("resid_pre.3", WRITE[0], 4), Add("resid_mid.1", WRITE[1], 4), Add("neurons.2.1", 3.0)]
slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore:`lora_bias=True` was passed")


def gpt2():
    return tiny.gpt2(n_inner=64)


def granite():
    """Its branches have a multiplier."""
    return tiny._seeded(tf.GraniteForCausalLM, tf.GraniteConfig(**tiny.SIZES, residual_multiplier=0.3))


def loaded_from(folder, kind, base, auto=tf.AutoModelForCausalLM):
    return auto.from_pretrained(folder) if kind == "weights" else peft.PeftModel.from_pretrained(base, folder)


@pytest.mark.parametrize(
    ("build", "kind", "edits"),
    [
        (gpt2, "weights", OF_INPUTS + OF_OUTPUTS + VECTORS),
        (tiny.llama, "adapter", OF_INPUTS + OF_OUTPUTS + VECTORS),
        pytest.param(gpt2, "adapter", OF_INPUTS + OF_OUTPUTS + VECTORS, marks=slow),
        pytest.param(tiny.llama, "weights", OF_INPUTS + OF_OUTPUTS, marks=slow),
        pytest.param(tiny.llama, "adapter", VECTORS[:1], marks=slow),
        pytest.param(tiny.qwen3_5, "weights", OF_INPUTS + OF_OUTPUTS, marks=slow),
        pytest.param(tiny.qwen3_5, "adapter", OF_INPUTS + OF_OUTPUTS + VECTORS, marks=slow),
        pytest.param(tiny.gemma2, "weights", OF_INPUTS, marks=slow),
        pytest.param(tiny.mixtral, "adapter", OF_INPUTS[:2] + OF_OUTPUTS[:2], marks=slow),
        pytest.param(granite, "adapter", OF_INPUTS + OF_OUTPUTS + VECTORS, marks=slow),
    ],
)
def test_plain_transformers_gives_the_edited_logits(words, tmp_path, build, kind, edits):
    module = tiny.uneven(build())
    model = mechdx.load(module, tokenizer=words)
    edited = model.edited(edits)
    before, wanted = logits_of(model, PROMPT), logits_of(edited, PROMPT)
    state, random = fingerprint([module]), torch.get_rng_state()
    folder = edited.export(tmp_path / "new" / "out", kind)
    assert fingerprint([module]) == state and torch.equal(torch.get_rng_state(), random)
    assert torch.equal(logits_of(model, PROMPT), before) and (wanted - before).abs().max() > 0.05

    tokenizer = tf.AutoTokenizer.from_pretrained(folder) if kind == "weights" else words
    loaded = loaded_from(folder, kind, tiny.uneven(build()))
    assert_close(loaded(torch.tensor([tokenizer.encode(PROMPT)])).logits[:, -8:], wanted, atol=1e-4, rtol=0)
    assert tokenizer.padding_side == "right" and [path.name for path in tmp_path.iterdir()] == ["new"]
    assert {path.suffix for path in folder.iterdir()} == {".json", ".safetensors"}


@slow
@pytest.mark.parametrize("kind", ["weights", "adapter"])
def test_the_decoder_of_a_vision_model(vlm, tmp_path, kind):
    edited = vlm[0].edited(OF_INPUTS + OF_OUTPUTS)
    folder = edited.export(tmp_path, kind)
    processor = tf.AutoProcessor.from_pretrained(folder) if kind == "weights" else vlm[2]
    content = [{"type": "image", "image": tiny.picture()}, {"type": "text", "text": PROMPT}]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = processor.apply_chat_template([{"role": "user", "content": content}], **options)
    found = loaded_from(folder, kind, tiny.vlm()[0], tf.AutoModelForImageTextToText)(**inputs).logits
    assert_close(found[:, -8:], logits_of(edited, Case(PROMPT, image=tiny.picture())), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (LowRank("resid_pre.2", READ, WRITE), "whole residual stream"),
        (Add("resid_pre.0", READ[0]), "no output projection"),
        (Add("resid_pre.2", READ[0]), "no bias to hold it.*kind='adapter'"),
        (Scale("1.1.v", 2), "no output projection"),
        (Scale("1.1", 2, at=-1), "some tokens"),
        (Scale("1.1", 2, on="prompt"), "some tokens"),
        (Ablate("1.1", "mean", tiny.CASES), "each position"),
        (Attend("subject"), "weighs attention"),
        (Apply("mlp_out.1", torch.tanh), "is code"),
    ],
)
def test_edits_that_no_weights_hold(model, tmp_path, edit, message):
    with pytest.raises(MechdxError, match=f"{message}.*save_edits"):
        model.edited(Scale("0.0", 0), edit).export(tmp_path / "out", "weights")
    assert not list(tmp_path.iterdir())


@slow
def test_models_that_weights_do_not_rebuild(words, tmp_path):
    hooked = tiny.llama()
    hooked.model.norm.register_forward_hook(lambda module, inputs, output: output * 2)
    adapted = peft.get_peft_model(tiny.llama(), peft.LoraConfig(target_modules=["q_proj"]))
    for module, message in [(tiny.gemma2(), "norm .* follows"), (hooked, "hook"), (adapted, "merge_and_unload")]:
        with pytest.raises(MechdxError, match=message):
            mechdx.load(module, tokenizer=words).edited(OF_OUTPUTS).export(tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_mismatch_leaves_nothing_and_other_files_stay(model, tmp_path, monkeypatch):
    factors = exporting._factors
    monkeypatch.setattr(exporting, "_factors", lambda *args: [0.98 * factor for factor in factors(*args)])
    with pytest.raises(CheckFailed, match="does not give the logits"):
        model.edited(OF_INPUTS).export(tmp_path / "a" / "b")
    assert not list(tmp_path.iterdir())
    (tmp_path / "config.json").write_text("mine")
    for place, message in [(tmp_path, "not empty"), (tmp_path / "config.json", "not a folder")]:
        with pytest.raises(MechdxError, match=message):
            model.edited(OF_INPUTS).export(place, "weights")
    assert (tmp_path / "config.json").read_text() == "mine"
    with pytest.raises(MechdxError, match="no edits"):
        model.export(tmp_path / "out")


def test_a_report_exports_its_remedy(model, tmp_path):
    report = mechdx.read_report(STORED / "report-v2")
    figures = dict.fromkeys(("p", "n", "before", "after", "controlled"), 0)
    prompt = Treatment("prompt", {"template": "So {prompt}"})
    report.remedies = [
        Remedy(name="", treatment=prompt, control="", text="", confirmed=True, fixed=[], broken=[], **figures)
    ]
    with pytest.raises(MechdxError, match="how the model is asked"):
        report.export(model, tmp_path)
    report.remedy.treatment = Treatment("edits", {"edits": [Scale(head, 0).to_dict() for head in ("1.1", "1.3")]})
    config = json.loads((report.export(model, tmp_path) / "adapter_config.json").read_text())
    assert (config["r"], config["target_modules"]) == (16, ["model.layers.1.self_attn.o_proj"])
