"""`load_dictionary` on every kind of dictionary and file, against SAELens's own arithmetic or the format's by hand."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import mechdx
from mechdx import Ablate, MechdxError, Splice
from mechdx.core.sites import Site
from mechdx.engine.dictionaries.hook_names import hook_site
from tests.support import site_hooks, tiny

slow = pytest.mark.slow  # SAELens takes long to import
IDS = list(range(300, 312))
N = 40

KINDS = {
    "standard": {},
    "standard unbiased": {"apply_b_dec_to_input": False},
    "standard fixed_norm": {"normalize_activations": "constant_norm_rescale"},
    "gated": {},
    "topk": {"k": 5},
    "topk layer_norm": {"k": 5, "normalize_activations": "layer_norm"},
    "topk rescaled": {"k": 5, "rescale_acts_by_decoder_norm": True},
    "abstopk": {"k": 5},
    "jumprelu": {},
    "matching_pursuit": {"max_iterations": 4},
    "topk_bsf": {"k": 3, "block_size": 4},
    "jumprelu_bsf": {"block_size": 4},
    "befond": {},
    "transcoder": {},
    "transcoder fixed_norm": {"normalize_activations": "constant_norm_rescale"},
    "skip_transcoder": {},
    "jumprelu_transcoder": {},
    "jumprelu_skip_transcoder": {},
    "topk_transcoder": {"k": 5},
    "topk_skip_transcoder": {"k": 5, "rescale_acts_by_decoder_norm": True},
}


def make(kind="standard", hook="blocks.1.hook_resid_post", d_in=32, metadata=None, **options):
    """One of SAELens's dictionaries, with every weight and bias drawn."""
    import sae_lens

    architecture = kind.split()[0]
    metadata = {"hook_name": hook, **(metadata or {})}
    if "transcoder" in architecture:
        options |= {"d_out": 32, "apply_b_dec_to_input": False}
        metadata["hook_name_out"] = "blocks.1.hook_mlp_out"
    config = {"architecture": architecture, "d_in": d_in, "d_sae": N, "metadata": metadata}
    torch.manual_seed(0)
    sae = sae_lens.SAE.from_dict(config | KINDS.get(kind, {}) | options)
    for name, weight in sae.named_parameters():
        if architecture != "befond":
            weight.data += 0.1 * (torch.rand_like if name == "threshold" else torch.randn_like)(weight)
    return sae.eval().requires_grad_(False)


def weights(seed=0):
    torch.manual_seed(seed)
    shapes = {"W_enc": (32, N), "b_enc": (N,), "W_dec": (N, 32), "b_dec": (32,)}
    return {name: 0.3 * torch.randn(shape) for name, shape in shapes.items()}


def top_k(x, k):
    return x.relu() * (x >= x.topk(k).values[..., -1:])


def features_of(model, dictionary):
    name = f"features.{dictionary.layer}"
    return mechdx.patch(model.edited(Splice(dictionary, check=False))).cache(IDS, name)[name][0]


@pytest.fixture(scope="module")
def at():
    """name -> layer 1's value in the tiny Llama, by plain hooks."""
    twin = tiny.llama()
    return lambda name: site_hooks.value_at(twin, IDS, (1, name))


@pytest.mark.parametrize(
    ("hook", "site"),
    [
        ("blocks.8.hook_resid_pre", "resid_pre.8"),
        ("blocks.8.attn.hook_z", "heads.8"),
        ("blocks.8.mlp.hook_post", "neurons.8"),
        ("blocks.8.attn.hook_out", "attn_out.8"),
        ("transformer.h.8", "resid_post.8"),
        ("model.language_model.layers.8.output", "resid_post.8"),
        ("gpt_neox.layers.8.mlp", "layers.8.mlp.output"),
        ("model.layers.8.self_attn.o_proj.input", "layers.8.self_attn.o_proj.input"),
        ("hook_embed", "resid_pre.0"),
        ("mlp_out.8", "mlp_out.8"),
    ],
)
def test_hook_names(hook, site):
    assert hook_site(hook) == hook_site(site) == Site.parse(site)


@slow
@pytest.mark.parametrize("kind", KINDS)
def test_every_architecture_gives_saelenss_features_and_decoding(model, at, kind, tmp_path):
    is_transcoder = "transcoder" in kind
    sae = make(kind, "blocks.1.mlp.hook_in" if is_transcoder else "blocks.1.hook_resid_post")
    sae.save_model(tmp_path)
    dictionary = mechdx.load_dictionary(tmp_path)
    x, name = (at("mlp.input"), "mlp_out") if is_transcoder else (at("resid_post"), "resid_post")
    expected = sae.encode(x)
    torch.testing.assert_close(features_of(model, dictionary), expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(dictionary.coder.reconstruct(x, expected), sae(x), atol=1e-4, rtol=0)

    feature = int(expected.abs().sum(0).argmax())
    ablated = sae.decode(sae.encode(x) * (torch.arange(N) != feature))
    change = ablated - sae.decode(sae.encode(x))
    edited = model.edited(Splice(dictionary, check=False), Ablate(f"features.1.{feature}"))
    assert change.abs().max() > 1e-2
    torch.testing.assert_close(mechdx.patch(edited).cache(IDS)[name, 1][0], at(name) + change, atol=1e-4, rtol=0)
    if "norm" not in kind:
        torch.testing.assert_close(-expected[:, feature, None] * dictionary.decoder[feature], change, atol=1e-4, rtol=0)


@slow
@pytest.mark.parametrize(
    ("hook", "name", "options"),
    [
        ("blocks.1.attn.hook_z", "heads", {"reshape_activations": "hook_z"}),
        ("blocks.1.hook_mlp_out", "mlp_out", {}),
        ("blocks.1.hook_attn_out", "attn_out", {}),
        ("blocks.1.hook_resid_mid", "resid_mid", {}),
        ("blocks.1.hook_mlp_in", "resid_mid", {}),
        ("blocks.1.mlp.hook_post", "neurons", {"d_in": 64}),
        ("blocks.1.mlp.hook_pre", "mlp.gate_proj.output", {"d_in": 64}),
        ("model.layers.1", "resid_post", {}),
        ("model.layers.1.mlp", "mlp_out", {}),
        ("model.layers.1.self_attn", "attn_out", {}),
    ],
)
def test_hooks_are_read_where_they_are(model, at, hook, name, options):
    sae = make("topk", hook, **options)
    torch.testing.assert_close(features_of(model, mechdx.load_dictionary(sae)), sae.encode(at(name)), atol=1e-4, rtol=0)


@slow
def test_one_head_centring_and_a_norms_inside(model, at):
    sae = make("topk", "blocks.1.attn.hook_z", d_in=8, metadata={"hook_head_index": 2})
    torch.testing.assert_close(features_of(model, mechdx.load_dictionary(sae)), sae.encode(at("heads")[:, 2]))

    sae, x = make(metadata={"model_from_pretrained_kwargs": {"center_writing_weights": True}}), at("resid_post")
    torch.testing.assert_close(features_of(model, mechdx.load_dictionary(sae)), sae.encode(x - x.mean(-1, True)))
    torch.testing.assert_close(features_of(model, mechdx.load_dictionary(sae, centre=False)), sae.encode(x))

    sae = make("transcoder", "blocks.1.ln2.hook_normalized")
    for build, normalize in ((tiny.llama, torch.nn.functional.rms_norm), (tiny.gpt2, torch.nn.functional.layer_norm)):
        x = site_hooks.value_at(tiny.uneven(build()), IDS, (1, "resid_mid"))
        uneven = mechdx.load(tiny.uneven(build()), tokenizer=tiny.tokenizer())
        ours = features_of(uneven, mechdx.load_dictionary(sae))
        torch.testing.assert_close(ours, sae.encode(normalize(x, (32,))), atol=1e-4, rtol=0)


@slow
def test_a_users_object_is_left_alone_and_one_in_training_is_read_for_inference(model, at, tmp_path):
    import sae_lens

    held = make().to(torch.bfloat16).requires_grad_(True)
    dictionary = mechdx.load_dictionary(held)
    assert dictionary.decoder.dtype == torch.float32 and held.W_dec.dtype == torch.bfloat16 and held.W_dec.requires_grad

    config = sae_lens.BatchTopKTrainingSAEConfig(d_in=32, d_sae=N, k=4, metadata=held.cfg.metadata)
    training = sae_lens.BatchTopKTrainingSAE(config)
    training.topk_threshold.fill_(0.05)
    training.save_inference_model(tmp_path)
    expected = sae_lens.SAE.load_from_disk(tmp_path).encode(at("resid_post")).detach()
    for source in (training, tmp_path):
        torch.testing.assert_close(features_of(model, mechdx.load_dictionary(source)), expected)


@slow
@pytest.mark.parametrize(("module", "transcode"), [("layers.1", False), ("h.1", False), ("layers.1.mlp", True)])
def test_sparsify(model, at, tmp_path, module, transcode):
    w = weights()
    stored = {"encoder.weight": w["W_enc"].T, "encoder.bias": w["b_enc"], "W_dec": w["W_dec"], "b_dec": w["b_dec"]}
    stored |= {"W_skip": torch.randn(32, 32)} if transcode else {}
    (tmp_path / module).mkdir()
    save_file({name: value.contiguous() for name, value in stored.items()}, tmp_path / module / "sae.safetensors")
    config = {"d_in": 32, "num_latents": N, "k": 5, "transcode": transcode, "skip_connection": transcode}
    (tmp_path / module / "cfg.json").write_text(json.dumps(config))
    x = at("mlp.input") if transcode else at("resid_post")
    expected = top_k((x if transcode else x - w["b_dec"]) @ w["W_enc"] + w["b_enc"], 5)
    for dictionary in (mechdx.load_dictionary(tmp_path / module), mechdx.load_dictionary(tmp_path, module)):
        torch.testing.assert_close(features_of(model, dictionary), expected, atol=1e-5, rtol=0)
    output = expected @ w["W_dec"] + w["b_dec"] + (x @ stored["W_skip"].T if transcode else 0)
    torch.testing.assert_close(dictionary.coder.reconstruct(x, expected), output)


@slow
def test_gemma_scope(model, at, tmp_path):
    w = weights() | {"threshold": torch.rand(N)}

    def expected(x):
        before = x @ w["W_enc"] + w["b_enc"]
        return before * (before > w["threshold"])

    for folder, site, name in (
        ("gemma-scope-2b-pt-res/layer_1/width_16k/average_l0_71", None, "resid_post"),
        ("gemma-scope-2b-pt-att/layer_1/width_16k/canonical", None, "heads"),
        ("elsewhere", "mlp_out.1", "mlp_out"),
    ):
        (tmp_path / folder).mkdir(parents=True)
        np.savez(tmp_path / folder / "params.npz", **{key: value.numpy() for key, value in w.items()})
        dictionary = mechdx.load_dictionary(tmp_path / folder, site=site)
        torch.testing.assert_close(features_of(model, dictionary), expected(at(name).flatten(1)))
    with pytest.raises(MechdxError, match="does not say what it reads"):
        mechdx.load_dictionary(tmp_path / "elsewhere")

    second = tmp_path / "second"
    second.mkdir()
    save_file({key.lower(): value for key, value in w.items()}, second / "params.safetensors")
    hooks = dict.fromkeys(("hf_hook_point_in", "hf_hook_point_out"), "model.layers.1.output")
    (second / "config.json").write_text(json.dumps(hooks))
    torch.testing.assert_close(features_of(model, mechdx.load_dictionary(second)), expected(at("resid_post")))


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


@slow
def test_qwen_scope(model, at, tmp_path):
    w = weights()
    folder = tmp_path / "SAE-Res-Qwen3-8B-Base-W64K-L0_7"
    folder.mkdir()
    for file in (folder / "layer1.sae.pt", folder / "layer2.sae.pt", tmp_path / "layer1.sae.pt"):
        torch.save({**w, "W_enc": w["W_enc"].T, "W_dec": w["W_dec"].T}, file)
    before = at("resid_post") @ w["W_enc"] + w["b_enc"]
    torch.testing.assert_close(features_of(model, mechdx.load_dictionary(folder, "layer1.sae.pt")), top_k(before, 7))
    torch.testing.assert_close(features_of(model, mechdx.load_dictionary(file, k=3)), top_k(before, 3))
    with pytest.raises(MechdxError, match="Give that as `k`"):
        mechdx.load_dictionary(file)
    with pytest.raises(MechdxError, match="several dictionaries"):
        mechdx.load_dictionary(folder)
    torch.save({**w, "W_enc": Payload(tmp_path / "ran")}, file)
    with pytest.raises(MechdxError, match="could run code"):
        mechdx.load_dictionary(file, k=3)
    assert not (tmp_path / "ran").exists()


@slow
def test_a_release_goes_through_saelens_with_its_conventions(tmp_path, monkeypatch):
    """The hub is stood in for by a folder. SAELens's own list says that this release is centred."""
    from sae_lens.loading import pretrained_sae_loaders as loaders

    folder = tmp_path / "blocks.8.hook_resid_pre"
    folder.mkdir()
    save_file(weights(), folder / "sae_weights.safetensors")
    save_file({"sparsity": torch.zeros(N)}, folder / "sparsity.safetensors")
    config = {"hook_point": folder.name, "d_in": 32, "d_sae": N, "dtype": "torch.float32", "model_name": "gpt2-small"}
    (folder / "cfg.json").write_text(json.dumps(config))
    monkeypatch.setattr(loaders, "hf_hub_download", lambda repo_id, filename, **_: str(tmp_path / filename))
    dictionary = mechdx.load_dictionary("gpt2-small-res-jb", folder.name)
    assert dictionary.site == "resid_pre.8" and dictionary.convention.centre
    with pytest.raises(MechdxError, match="Did you mean 'gpt2-small-res-jb'"):
        mechdx.load_dictionary("gpt2-small-res-bj", folder.name)
    with pytest.raises(MechdxError, match="Valid IDs"):
        mechdx.load_dictionary("gpt2-small-res-jb", "layer 8")


@slow
def test_a_stored_splice_loads_its_dictionary_again_and_notices_a_change(model, tmp_path):
    make("topk").save_model(tmp_path / "sae")
    dictionary = mechdx.load_dictionary(tmp_path / "sae", site="mlp_out.2")
    edited = model.edited(Splice(dictionary, check=False), mechdx.Add("features.2.3", 5.0))
    stored = mechdx.read_edits(mechdx.save_edits(edited.edits, tmp_path / "edits.json"))
    assert tuple(stored) == edited.edits
    logits = [mechdx.patch(one).cache(IDS, "logits")["logits"] for one in (edited, model.edited(stored), model)]
    assert torch.equal(logits[0], logits[1]) and not torch.allclose(logits[0], logits[2])
    make("topk", k=6).save_model(tmp_path / "sae")
    with pytest.raises(MechdxError, match="not the dictionary that these edits were saved with"):
        model.edited(stored)


@slow
def test_refusals(model, tmp_path):
    for source, message in (
        (tmp_path / "absent", "no file or folder"),
        (tmp_path, "holds no dictionary"),
        (3, "an SAE of SAELens"),
        (make(hook="blocks.1.attn.hook_pattern"), "no site for the hook"),
        (make("temporal", n_heads=2, bottleneck_factor=2), "depend on that token alone"),
    ):
        with pytest.raises(MechdxError, match=message):
            mechdx.load_dictionary(source)
    for sae, message in ((make(d_in=64), "another model or site"), (make(hook="blocks.9.hook_mlp_out"), "no layer 9")):
        with pytest.raises(MechdxError, match=message):
            model.edited(Splice(mechdx.load_dictionary(sae)))
    weights_file, _ = make().save_model(tmp_path)
    weights_file.write_bytes(weights_file.read_bytes()[:200])
    with pytest.raises(MechdxError, match="Cannot read the dictionary"):
        mechdx.load_dictionary(tmp_path)
