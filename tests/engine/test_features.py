"""A spliced dictionary's features as a site, against plain hooks. SAELens is not imported here."""

from dataclasses import astuple, replace
from functools import cache

import numpy as np
import pytest
import torch

import mechdx
from mechdx import Ablate, Add, MechdxError, Scale, Splice
from mechdx.core.sites import Site
from mechdx.engine.dictionaries.dictionary import Dictionary
from tests.support import dictionaries, oracle, site_hooks, tiny
from tests.support.helpers import analyze, token, trace

CASE = tiny.WIDE[0]
slow = pytest.mark.slow

PLACES = {
    "resid_post": ("resid_post.1", None),
    "resid_pre": ("resid_pre.2", None),
    "embeddings": ("resid_pre.0", None),
    "last": ("resid_post.3", None),
    "resid_mid": ("resid_mid.1", None),
    "heads": ("heads.1", None),
    "attn_out": ("attn_out.2", None),
    "neurons": ("neurons.3", None),
    "mlp_out": ("mlp_out.1", None),
    "transcoder": ("layers.1.mlp.input", "mlp_out.1"),
    "from_residual": ("resid_mid.3", "mlp_out.3"),
}


def places(*every_day):
    return [
        pytest.param(family, place, marks=[] if (family, place) in every_day else slow)
        for family in ("llama", "qwen3_5", "gpt2")
        for place in PLACES
    ]


@pytest.fixture(scope="module")
def load(words, model):
    """(family, place) -> the spliced model, and the hooks that stand for it on a twin."""

    @cache
    def loaded(family):
        return model if family == "llama" else mechdx.load(tiny.TEXT_MODELS[family](), tokenizer=words)

    @cache
    def both(family, place):
        spliced, dictionary = dictionaries.spliced(loaded(family), *PLACES[place])
        return spliced, Hooks(tiny.TEXT_MODELS[family](), dictionary)

    return both


@pytest.fixture(scope="module")
def ids(words):
    return {"clean": words.encode(CASE.prompt), "corrupted": words.encode(CASE.corrupted)}


@pytest.fixture(scope="module")
def margin(words):
    return lambda logits: logits[token(words, " Mary")] - logits[token(words, " John")]


class Hooks:
    """A dictionary by hand: the written site becomes decode(changed features) + error."""

    def __init__(self, twin, dictionary):
        self.twin, self.coder, self.layer = twin, dictionary.coder, dictionary.layer
        self.reads, self.writes = (Site.parse(site).key for site in (dictionary.site, dictionary.output_site))
        self.name = f"features.{self.layer}"

    def changes(self, change):
        seen = []

        def read(x):
            seen.append(x.flatten(2).clone())
            return x

        def write(y):
            x = y.flatten(2) if self.reads == self.writes else seen.pop()
            features = self.coder.encode(x)
            error = y.flatten(2) - self.coder.reconstruct(x, features)
            return (self.coder.reconstruct(x, change(features.clone())) + error).reshape(y.shape)

        return {self.reads: read, self.writes: write}

    @torch.no_grad()
    def logits(self, ids, change):
        return site_hooks.final_logits(self.twin, ids, self.changes(change))

    def features(self, ids):
        return self.coder.encode(site_hooks.value_at(self.twin, ids, self.reads).flatten(1))

    def strongest(self, ids):
        return int(self.features(ids)[-1].argmax())


def setting(feature, value, at=slice(None)):
    def change(features):
        features[0, at, feature] = value
        return features

    return change


@pytest.mark.parametrize(("family", "place"), places(("qwen3_5", "resid_post"), ("llama", "transcoder")))
def test_every_feature_patch_agrees_with_hooks(load, ids, margin, family, place):
    spliced, hooks = load(family, place)
    result = trace(spliced, [CASE], component="features")
    patched = result.arrays["patched"]
    assert any("was not checked" in caveat for caveat in result.caveats)
    assert patched.dims == ("case", "layer", "feature") and all(check.passed for check in result.checks)
    assert patched["layer"].values.tolist() == [hooks.layer] and patched["feature"].values.tolist() == [*range(48)]
    clean = hooks.features(ids["clean"])
    expected = [margin(hooks.logits(ids["corrupted"], setting(one, clean[:, one]))) for one in range(48)]
    assert np.ptp(expected) > 1e-2
    np.testing.assert_allclose(patched[0, 0], expected, atol=1e-4)
    differ = (clean - hooks.features(ids["corrupted"])).abs().amax(0) > 1e-5
    assert result.about["calls"]["patched_rows"] == differ.sum() < 48


@pytest.mark.parametrize(("family", "place"), places(("llama", "transcoder")))
def test_an_edit_agrees_with_hooks_and_is_seen_by_readers(load, ids, family, place):
    spliced, hooks = load(family, place)
    plain = mechdx.patch(spliced).cache(ids["clean"])
    torch.testing.assert_close(plain["logits"][0, -1], site_hooks.final_logits(hooks.twin, ids["clean"], {}))
    torch.testing.assert_close(plain[hooks.name][0], hooks.features(ids["clean"]))

    feature = hooks.strongest(ids["clean"])
    edited = spliced.edited(Scale(f"{hooks.name}.{feature}", -2))
    wanted = setting(feature, -2 * plain[hooks.name][0, :, feature])(plain[hooks.name].clone())
    cached = mechdx.patch(edited).cache(ids["clean"])
    expected = hooks.logits(ids["clean"], lambda _: wanted)
    assert (expected - plain["logits"][0, -1]).abs().max() > 1e-2
    torch.testing.assert_close(cached["logits"][0, -1], expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(cached[hooks.name], wanted)
    for site in (hooks.name, hooks.writes[::-1]):  # the executor reads what a trace does
        read = mechdx.activations(edited, [CASE], site, at="all").values
        np.testing.assert_allclose(read.reshape(cached[site].shape), cached[site], atol=1e-4)


@slow
@pytest.mark.parametrize(("family", "place"), places())
def test_a_sweep_of_a_model_whose_features_are_edited(load, ids, margin, family, place):
    spliced, hooks = load(family, place)
    feature = hooks.strongest(ids["clean"])
    edited = spliced.edited(Scale(f"{hooks.name}.{feature}", 3))
    runs = {name: hooks.features(run) for name, run in ids.items()}
    for features in runs.values():
        features[:, feature] *= 3
    result = trace(edited, [CASE], component="features")
    assert all(check.passed for check in result.checks)
    for one in range(48):
        wanted = setting(one, runs["clean"][:, one])(runs["corrupted"][None].clone())
        expected = margin(hooks.logits(ids["corrupted"], lambda _, wanted=wanted: wanted))
        assert result.arrays["patched"][0, 0, one] == pytest.approx(float(expected), abs=1e-4)
    for component in ("resid_pre", "head", "mlp_out"):
        fast, plain = (trace(edited, [CASE], component=component, shortcuts=on).arrays for on in (True, False))
        np.testing.assert_allclose(fast["patched"], plain["patched"], atol=2e-4)


@slow
@pytest.mark.parametrize(("family", "place"), places())
def test_estimates_are_the_gradients_that_hooks_give(load, ids, margin, family, place):
    spliced, hooks = load(family, place)
    options = {"component": "features", "ig_steps": 1, "max_error": 1e9}
    arrays = analyze("attribution_patching", spliced, [CASE], **options).arrays
    nudge = torch.zeros(len(ids["clean"]), 48, requires_grad=True)
    logits = site_hooks.final_logits(hooks.twin, ids["corrupted"], hooks.changes(lambda features: features + nudge))
    (gradient,) = torch.autograd.grad(margin(logits), nudge)
    expected = ((hooks.features(ids["clean"]) - hooks.features(ids["corrupted"])) * gradient).sum(0)
    assert arrays["mean_share"].dims == ("layer", "feature") and expected.any()
    allowed = min(2e-4, expected.abs().max().item() / 50)
    np.testing.assert_allclose(arrays["mean_share"][0] * arrays["effect"][0], expected, atol=allowed, rtol=1e-3)


@slow
@pytest.mark.parametrize("place", ["resid_post", "transcoder"])
def test_positions_ablations_and_noise(load, ids, margin, place):
    spliced, hooks = load("qwen3_5", place)
    clean = hooks.features(ids["clean"])
    by_position = trace(spliced, [CASE], component="features", by="position").arrays["patched"][0, 0]
    zeroed = trace(spliced, [CASE], component="features", ablation="zero").arrays["patched"][0, 0]
    for feature in clean[-1].topk(3).indices.tolist():
        expected = margin(hooks.logits(ids["corrupted"], setting(feature, clean[-1, feature], -1)))
        assert by_position.sel(feature=feature)[-1] == pytest.approx(float(expected), abs=1e-4)
        assert zeroed[feature] == pytest.approx(
            float(margin(hooks.logits(ids["clean"], setting(feature, 0)))), abs=1e-4
        )
    noised = mechdx.Case(CASE.prompt, "Mary", "John", spans={"source": "Mary"})
    fast, plain = (trace(spliced, [noised], component="features", shortcuts=on).arrays for on in (True, False))
    np.testing.assert_allclose(fast["patched"], plain["patched"], atol=2e-4)


@slow
@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
@pytest.mark.parametrize("place", ["resid_pre", "heads", "transcoder"])
def test_features_are_steered_at_every_step_of_a_generation(load, ids, family, place):
    spliced, hooks = load(family, place)
    steered = spliced.edited(Add(f"{hooks.name}.5", 8.0), Scale(hooks.name, 2))
    expected = list(ids["clean"])
    for _ in range(5):
        logits = hooks.logits(expected, lambda features: 2 * (features + 8 * torch.eye(48)[5]))
        expected.append(int(logits.argmax()))
    options = {"max_new_tokens": 5, "do_sample": False}
    assert mechdx.patch(spliced).generate(CASE.prompt, **options)[0].tolist() != expected
    m = mechdx.patch(steered)
    assert m.generate(CASE.prompt, **options)[0].tolist() == expected
    assert steered.continuation(steered.encoder.encode_case(CASE), 5) == m.tokenizer.decode(expected[-5:])
    seen = []
    with m.generate(CASE.prompt, **options) as tracer:
        for _ in tracer.iter[:5]:
            seen.append(m.layers[hooks.layer].features[0, -1])
    wanted = 2 * (hooks.features(expected[:-1])[-5:] + 8 * torch.eye(48)[5])
    torch.testing.assert_close(torch.stack(seen), wanted, atol=1e-3, rtol=0)


def test_a_trace_edits_a_transcoders_features_after_the_neurons(load, ids, margin):
    spliced, hooks = load("llama", "transcoder")
    feature = hooks.strongest(ids["clean"])
    m = mechdx.patch(spliced)
    with m.trace(CASE.prompt):
        m.layers[1].neurons.save()
        features = m.layers[1].features.save()
        features[:, :, feature] = 0
        logits = m.logits.save()
    torch.testing.assert_close(logits[0, -1], hooks.logits(ids["clean"], setting(feature, 0)), atol=1e-4, rtol=0)


@slow
@pytest.mark.parametrize("place", ["resid_post", "transcoder"])
def test_each_invoke_reads_its_own_edited_features(load, ids, place):
    spliced, hooks = load("llama", place)
    m = mechdx.patch(spliced.edited(Scale(hooks.name, 2)))
    seen = {}
    with m.trace() as tracer:
        with tracer.invoke(CASE.prompt):
            seen["clean"] = m.layers[1].features
        with tracer.invoke(CASE.corrupted):
            seen["corrupted"] = m.layers[1].features
    for name, run in ids.items():
        torch.testing.assert_close(seen[name][0], 2 * hooks.features(run), atol=1e-4, rtol=0)


@slow
def test_a_trace_cannot_change_what_an_edited_transcoder_has_read(load):
    spliced, hooks = load("llama", "from_residual")
    m = mechdx.patch(spliced.edited(Scale(hooks.name, 2)))
    with pytest.raises(MechdxError, match="can be read but not edited"), m.trace(CASE.prompt):
        m.layers[3].resid_mid.mul_(2)


@slow
def test_features_see_an_edit_of_their_site(load, ids):
    spliced, hooks = load("llama", "resid_post")
    edited = spliced.edited(Add("resid_post.1", torch.ones(32)))
    expected = hooks.coder.encode(site_hooks.value_at(hooks.twin, ids["clean"], hooks.reads) + 1)
    torch.testing.assert_close(mechdx.patch(edited).cache(CASE)["features.1"][0], expected)
    np.testing.assert_allclose(mechdx.activations(edited, [CASE], "features.1")[0], expected[-1], atol=1e-4)


@slow
def test_dictionaries_in_several_layers(load, model, ids, margin):
    (first, early), (_, late) = load("llama", "transcoder"), load("llama", "attn_out")
    wide = dictionaries.random_dictionary(model, "resid_post.3", n_features=60)
    both = first.edited(
        Splice(dictionaries.random_dictionary(model, "attn_out.2"), check=False), Splice(wide, check=False)
    )
    patched = trace(both, [CASE], component="features").arrays["patched"][0]
    assert patched["layer"].values.tolist() == [1, 2, 3] and patched.notnull().sum("feature").values.tolist() == [
        48,
        48,
        60,
    ]
    for hooks in (early, late):
        feature = hooks.strongest(ids["clean"])
        expected = margin(hooks.logits(ids["corrupted"], setting(feature, hooks.features(ids["clean"])[:, feature])))
        assert patched.sel(layer=hooks.layer, feature=feature) == pytest.approx(float(expected), abs=1e-4)
    changes = early.changes(torch.zeros_like) | late.changes(torch.zeros_like)
    ablated = mechdx.patch(both.edited(Ablate("features.1"), Ablate("features.2"))).cache(CASE, "logits")["logits"]
    torch.testing.assert_close(
        ablated[0, -1], site_hooks.final_logits(early.twin, ids["clean"], changes), atol=1e-4, rtol=0
    )


@slow
def test_analyses_of_sums_refuse_edited_features_of_the_residual(load, ids):
    spliced, hooks = load("llama", "last")
    edited = spliced.edited(Ablate(f"features.3.{hooks.strongest(ids['clean'])}"))
    with pytest.raises(MechdxError, match="the edit of the features of resid_post"):
        analyze("circuit", edited, tiny.WIDE)
    assert "Edits of the residual" in analyze("head_attribution", edited, [CASE]).finding
    analyze("circuit", spliced, tiny.WIDE)
    torch.testing.assert_close(
        mechdx.patch(spliced).layers[0].W_O, mechdx.patch(load("llama", "heads")[0]).layers[0].W_O
    )


@slow
def test_a_checkpoint_tells_dictionaries_apart(model, tmp_path):
    def sweep(seed):
        spliced, _ = dictionaries.spliced(model, "resid_post.1", seed=seed)
        arrays = trace(spliced, [CASE], component="features", checkpoint=tmp_path).arrays
        return arrays["patched"].values, len(list(tmp_path.rglob("*.job")))

    (first, n_first), (again, n_again), (other, n_other) = sweep(0), sweep(0), sweep(1)
    assert 0 < n_first == n_again < n_other
    assert np.array_equal(first, again) and not np.allclose(first, other)


def test_features_need_a_dictionary(model, load):
    for use in (
        lambda: trace(model, [CASE], component="features"),
        lambda: model.edited(Ablate("features.1.3")),
        lambda: mechdx.patch(model).layers[1].features,
        lambda: trace(load("llama", "transcoder")[0], [CASE], component="features", layers=[0]),
    ):
        with pytest.raises(MechdxError, match="Splice"):
            use()


def test_refusals(model, load, tmp_path):
    spliced, _ = load("llama", "transcoder")
    with pytest.raises(MechdxError, match="no feature 48"):
        spliced.edited(Ablate("features.1.48"))
    with pytest.raises(MechdxError, match="can name only one"):
        dictionaries.spliced(spliced, "resid_pre.1")
    with pytest.raises(MechdxError, match="given as an object"):
        mechdx.save_edits(spliced.edits, tmp_path / "edits.json")
    with pytest.raises(MechdxError, match="load_dictionary"):
        Splice("a folder")


def test_a_fit_is_reported_once_and_a_wrong_layer_is_refused(model, caplog):
    dictionary = dictionaries.fitted_dictionary(model, "resid_post.1")
    with caplog.at_level("INFO", "mechdx"):
        model.edited(Splice(dictionary))
        model.edited(Splice(dictionary))
    assert caplog.text.count("explained variance") == caplog.text.count("12.0 active features") == 1
    later = Site("resid_post", 2)
    moved = Dictionary(dictionary.coder, replace(dictionary.convention, reads=later, writes=later))
    with pytest.raises(MechdxError, match=r"wrong layer: at resid_post\.1"):
        model.edited(Splice(moved))


@slow
def test_the_figures_are_those_that_hooks_give(model, words):
    dictionary = dictionaries.fitted_dictionary(model, "resid_post.1", k=5)
    coder, twin, text = dictionary.coder, tiny.llama(), tiny.CASES[0].prompt * 2
    ids = words.encode(text)
    x = site_hooks.value_at(twin, ids, (1, "resid_post"))[1:]
    output = coder.reconstruct(x, coder.encode(x))

    def loss(values):
        change = (1, "resid_post", lambda h: torch.cat([h[:, :1], values.expand_as(x)[None, :, None]], 1))
        logits = oracle.logits(twin, ids, [change], keep=len(ids))
        return float(torch.nn.functional.cross_entropy(logits[1:-1], torch.tensor(ids[2:])))

    explained = float(1 - (output - x).square().sum() / (x - x.mean(0)).square().sum())
    expected = (explained, loss(output), loss(x), loss(x.mean(0)), 5, len(x))
    assert astuple(dictionary.fit(model.edited(Ablate("mlp_out.0")), [text])) == pytest.approx(expected, abs=1e-4)


@slow
def test_missing_centring_and_a_stranger_are_refused(words):
    for shift in (0, 3):  # LayerNorm hides it from the model. Without it, the figures hardly show the centring.
        module = tiny.gpt2()
        module.transformer.h[0].mlp.c_proj.bias.data += shift
        model = mechdx.load(module, tokenizer=words)
        with pytest.raises(MechdxError, match=r"missing centring.*centre=True"):
            model.edited(Splice(dictionaries.fitted_dictionary(model, "resid_post.1", centred=True)))
        model.edited(Splice(dictionaries.fitted_dictionary(model, "resid_post.1", centred=True, centre=True)))
        model.edited(Splice(dictionaries.fitted_dictionary(model, "resid_post.1")))
    with pytest.raises(MechdxError, match="needless centring"):
        model.edited(Splice(dictionaries.fitted_dictionary(model, "resid_post.1", centre=True)))
    with pytest.raises(MechdxError, match="belongs to another model"):
        model.edited(Splice(dictionaries.random_dictionary(model, "resid_post.1")))


@slow
def test_a_second_model_needs_the_same_dictionary(model, words):
    tuned = mechdx.load(tiny.uneven(tiny.llama()), tokenizer=words)
    (ours, _), (same, _) = (dictionaries.spliced(one, "resid_post.1") for one in (model, tuned))
    options = {"component": "features", "source_model": same}
    fast, plain = (trace(ours, [CASE], **options, shortcuts=on).arrays["patched"] for on in (True, False))
    np.testing.assert_allclose(fast, plain, atol=2e-4)
    other, _ = dictionaries.spliced(tuned, "resid_post.1", seed=1)
    with pytest.raises(MechdxError, match="does not match the model in its dictionary"):
        trace(ours, [CASE], component="features", source_model=other)


@slow
def test_a_model_in_16_bits_keeps_its_logits_and_has_features_in_32(words):
    model = mechdx.load(tiny.llama().to(torch.bfloat16), tokenizer=words)
    spliced, _ = dictionaries.spliced(model, "resid_post.1")
    cached = mechdx.patch(spliced).cache(CASE, "features.1", "logits")
    assert cached["features.1"].dtype == torch.float32
    assert torch.equal(cached["logits"], mechdx.patch(model).cache(CASE, "logits")["logits"])
    assert trace(spliced, [CASE], component="features").arrays["patched"].std() > 0


@slow
def test_a_server_is_refused(model, words):
    remote = mechdx.load(tiny.llama(), tokenizer=words, remote="local")
    with pytest.raises(MechdxError, match="cannot be used on NDIF"):
        remote.edited(Splice(dictionaries.random_dictionary(model, "resid_post.1")))


@slow
@pytest.mark.parametrize("sites", [("heads.1", None), ("blocks.1.ln2.hook_normalized", "mlp_out.1")])
def test_transformer_lens_gives_the_same_patches(model, words, sites):
    on_lens = mechdx.load(tiny.llama(), tokenizer=words, backend="transformer_lens")
    ours, theirs = (
        trace(dictionaries.spliced(one, *sites)[0], [CASE], component="features") for one in (model, on_lens)
    )
    np.testing.assert_allclose(ours.arrays["patched"], theirs.arrays["patched"], atol=2e-4)
