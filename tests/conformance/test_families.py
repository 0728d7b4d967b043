"""Every family, with every medium that it takes: patches against plain hooks, and each analyzer's contract."""

import dataclasses

import numpy as np
import pytest

import mechdx
from mechdx import Case
from mechdx.engine.levels import levels
from tests.support import oracle, tiny
from tests.support.contract import PICTURED, WHITE_BOX, assert_contract, enough, quick
from tests.support.families import FAMILIES
from tests.support.family_inputs import PAIRS, QUESTION, native_inputs
from tests.support.helpers import analyze, token, trace
from tests.support.patching import COMPONENTS

INPUTS = [(name, medium) for name, family in FAMILIES.items() for medium in ("text", *family.media)]
INPUTS.remove(("instructblip", "text"))  # its own forward needs an image
ONE_OF_EACH_KIND = {"llama-text", "qwen3_moe-text", "qwen3_5-text", "qwen3_5_vl-image", "qwen2_audio-audio"}
REFUSED = {
    **{name: {"attention edits"} for name in ("deepseek_v3", "nemotron_h", "nemotron_h_omni")},  # latent; Mamba
}


def marked(name, medium):
    """A family's decoder is tested with its media every day, and on text alone by `make test-slow`."""
    is_slow = medium == "text" and FAMILIES[name].media
    return pytest.param((name, medium), marks=[pytest.mark.slow] if is_slow else [])


@pytest.fixture(scope="module", params=[marked(name, medium) for name, medium in INPUTS], ids="-".join)
def setting(request):
    """The loaded model, a case, and for the hooks: a twin, and the two inputs as its own processor makes them."""
    name, medium = request.param
    family = FAMILIES[name]
    (module, preprocessor), (twin, _) = family.build(), family.build()
    marks = {medium: token_of(twin) for medium, token_of in family.media.items()}
    model = mechdx.load(module, tokenizer=preprocessor)
    twin = getattr(twin, "thinker", twin)
    twin.family, twin.marks = family, marks
    if medium == "text":
        case = dataclasses.replace(tiny.WIDE[0], response=" gave a drink to")
        runs = [native_inputs(preprocessor, text, case.response) for text in (case.prompt, case.corrupted)]
    else:
        clean, corrupted = PAIRS[medium]
        case = Case(QUESTION, "Mary", "John", response=" So", **{medium: clean, f"corrupted_{medium}": corrupted})
        runs = [native_inputs(preprocessor, QUESTION, case.response, medium, item) for item in PAIRS[medium]]
    words = getattr(preprocessor, "tokenizer", preprocessor)
    return model, case, twin, runs, oracle.margin(token(words, " Mary"), token(words, " John")), name, medium


# `test_levels` checks every family's attention and MLP outputs every day, and `make test-slow` patches them too.
SOME_SLOW = [pytest.param(name, marks=pytest.mark.slow) if name.endswith("_out") else name for name in COMPONENTS]


@pytest.mark.parametrize("component", SOME_SLOW)
def test_patches_agree_with_hooks(setting, component):
    model, case, twin, runs, score, _, medium = setting
    if component == "head":
        by = "all"
    elif component == "resid_pre" or medium == "text":
        by = "position"
    else:
        by = "span"
    result = trace(model, [case], component=component, by=by)
    assert result.summary["n_ok"] == 1, result.finding
    assert result.arrays["clean"].item() == pytest.approx(score(oracle.logits(twin, runs[0])), abs=1e-3)
    patched = result.arrays["patched"][0]
    spans = None
    if by == "span":
        spans = {"source": runs[0]["input_ids"][0] == twin.marks[medium], "last": -1}
        patched = patched.sel(span=list(spans))
    oracle.assert_agrees(patched, oracle.Patcher(twin, *runs, component, score), spans, sites=4)


def test_levels(setting):
    model, case, *_, name, medium = setting
    failed = {check.name for check in levels(model, model.encoder.encode_case(case)) if not check.passed}
    absent = {
        n
        for n in ("router", "experts", "neurons", "resid_mid")
        if not any(n in layer["sites"] for layer in model.layout["layers"])
    }
    assert {level for level in failed if not level.startswith("shortcut")} == absent | REFUSED.get(name, set())
    assert ("router" in absent) == (not any("experts" in path for path, _ in model.module.named_modules()))
    assert not failed & {"shortcut decoder_entry", "shortcut skip_unchanged", "shortcut answer_rows"}
    assert model.modalities >= {medium} and {"hidden_states", "attention", "gradients"} <= model.capabilities


def test_noise_reaches_every_route_and_the_shortcuts_keep_it(setting):
    model, case, *_, name, medium = setting
    if medium == "text":
        case = Case("After Tom gave a drink to", "Mary", "John", spans={"it": "Tom"})
    else:
        case = dataclasses.replace(case, **{f"corrupted_{medium}": None})
    options = {"corruption": "noise", "n_noise": 1, "by": "span", "layers": [0, 1, 3], "metric": "kl"}
    fast, plain = (trace(model, [case], shortcuts=on, **options).arrays for on in (True, False))
    np.testing.assert_allclose(fast["patched"], plain["patched"], atol=1e-3)
    second_route = name == "gemma4" or (medium in ("image", "video") and name.startswith(("qwen3_vl", "qwen3_omni")))
    restored = abs(fast["patched"].sel(span="source")[0, 0] - fast["clean"][0]) < 1e-5
    assert restored != second_route, "the embeddings alone undo the noise exactly when they are the only route"


@pytest.mark.slow
def test_a_full_knockout_takes_the_effect_away_and_all_heads_carry_it(setting):
    model, case, *_, name, _ = setting
    assert analyze("path_patching", model, [case], confirm=1).summary["all_heads_share"] == pytest.approx(1, abs=1e-2)
    if "attention edits" not in REFUSED.get(name, ()):
        assert analyze("attention_knockout", model, [case]).summary["effect_left"] == pytest.approx(0, abs=1e-2)


@pytest.mark.parametrize("everyday", [True, pytest.param(False, marks=pytest.mark.slow)], ids=["", "slow"])
def test_contract(setting, everyday, subtests, tmp_path):
    model, case, *_, name, medium = setting
    if everyday != (f"{name}-{medium}" in ONE_OF_EACH_KIND):
        pytest.skip("`make test` takes one input of each kind, and `make test-slow` the others")
    if medium == "text" and FAMILIES[name].media:
        pytest.skip("the same analyzers run on this family's decoder with its media")
    for analyzer in WHITE_BOX:
        if analyzer.why_not_case(case):
            continue
        with subtests.test(analyzer.key):
            if reason := analyzer.why_not(model):
                assert name in REFUSED and set(analyzer.requires_checks) & {"attention", "edges"}, reason
            else:
                assert_contract(analyzer, model, [case], tmp_path)


@pytest.mark.parametrize("analyzer", WHITE_BOX, ids=lambda analyzer: analyzer.key)
def test_runs_repeat_exactly(model, vlm, analyzer):
    model, cases = (vlm[0], [PICTURED]) if analyzer.requires_modalities else (model, enough(analyzer, tiny.WIDE))
    options = quick(analyzer) if hasattr(analyzer, "train_steps") else {}
    first, second = (mechdx.run(analyzer.key, model, cases, progress=False, **options) for _ in range(2))
    assert first.to_dict() == second.to_dict() and first.summary["n_ok"] == len(cases)


@pytest.mark.slow
def test_every_other_site_keeps_its_numbers_with_the_shortcuts(setting):
    model, case, *_, medium = setting
    if medium != "text":
        pytest.skip("the same decoder is tested on text")
    sites = []
    for name in ("q", "k", "v", "pattern", "neurons", "router", "experts"):
        found = {index: layer["sites"].get(name) for index, layer in enumerate(model.layout["layers"])}
        editable = [index for index, site in found.items() if site and not site.get("read_only")]
        if editable and not model.check_failure(name):
            sites += [f"{name}.{index}.0" for index in editable[:2]]
    fast, plain = (trace(model, [case], sites=sites, by="span", shortcuts=on) for on in (True, False))
    assert fast.summary["n_ok"] == 1, fast.finding
    np.testing.assert_allclose(fast.arrays["patched"], plain.arrays["patched"], atol=1e-3)
    assert np.ptp(plain.arrays["patched"].values) > 1e-3
