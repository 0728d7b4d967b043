"""Edits as values, edited models, `activations` and `direction`, against plain hooks and changed weights."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import mechdx
from mechdx import Ablate, Add, Case, LowRank, MechdxError, Project, Scale
from tests.support import oracle, tiny
from tests.support.contract import TEXT_ANALYZERS, assert_same_result, enough, quick
from tests.support.helpers import token, trace
from tests.support.patching import logits_of
from tests.support.paths import STORED

PROMPT, SHORT = tiny.CASES[0].prompt, tiny.SHORT.prompt
VECTOR = torch.linspace(-1, 2, 32)
UNIT = VECTOR / VECTOR.norm()
READ, WRITE = torch.randn(2, 3, 32, generator=torch.Generator().manual_seed(0)) / 4
CLOSE = {"atol": 1e-4, "rtol": 0}


def head(change):
    def write(x):
        x[:, :, 1] = change(x[:, :, 1])
        return x

    return write


@pytest.mark.parametrize(
    ("edit", "changes"),
    [
        (Ablate("1.1"), [(1, "head", head(torch.zeros_like))]),
        (Scale("heads.2.1", -2), [(2, "head", head(lambda x: -2 * x))]),
        (Scale("mlp_out", 0.5), [(layer, "mlp_out", lambda x: x / 2) for layer in range(4)]),
        (Add("resid_pre.2", VECTOR, 0.5), [(2, "resid_pre", lambda x: x + VECTOR / 2)]),
        (Project(("attn_out", -3), 7 * VECTOR), [(1, "attn_out", lambda x: x - (x @ UNIT)[..., None] * UNIT)]),
        (LowRank("resid_pre.2", READ, WRITE), [(2, "resid_pre", lambda x: x + x @ READ.T @ WRITE)]),
    ],
    ids=lambda value: repr(value) if not isinstance(value, list) else "",
)
def test_traces_and_sweeps_agree_with_hooks(family, words, edit, changes):
    (model, twin), ids = family, words.encode(PROMPT)
    edited, before = model.edited(edit), oracle.logits(twin, ids)
    expected = oracle.logits(twin, ids, changes)
    assert_close(logits_of(edited, [SHORT, PROMPT])[1], expected, **CLOSE)
    assert_close(logits_of(model, PROMPT)[0], before, **CLOSE)
    assert (expected - before).abs().max() > 0.01
    fast, plain = (trace(edited, tiny.CASES, shortcuts=on) for on in (True, False))
    margin = oracle.margin(token(words, " Mary"), token(words, " John"))
    assert fast.arrays["clean"][0] == pytest.approx(margin(expected), abs=1e-4)
    assert_same_result(fast, plain)
    assert all(check.passed for check in fast.checks) and fast.about["model"]["edits"] == [repr(edit)]


@TEXT_ANALYZERS
@pytest.mark.parametrize("build", [tiny.llama, tiny.qwen3_5])
@pytest.mark.thorough
@pytest.mark.slow
def test_every_analyzer_sees_an_edit_as_changed_weights(words, build, analyzer):
    changed, first = build(), build is tiny.qwen3_5
    layers = changed.model.layers
    (layers[0].linear_attn.out_proj if first else layers[0].self_attn.o_proj).weight.data *= -0.5
    layers[1].self_attn.o_proj.weight.data -= torch.outer(UNIT, UNIT) @ layers[1].self_attn.o_proj.weight.data
    layers[3].mlp.up_proj.weight.data[5] = 0
    layers[3].mlp.down_proj.weight.data[:, 5] = 0
    edited = mechdx.load(build(), tokenizer=words).edited(Scale("heads.0", -0.5))
    edited = edited.edited([Project("attn_out.1", VECTOR), Ablate("neurons.3.5")])
    options = quick(analyzer) | ({"confirm": "all"} if analyzer.key == "path_patching" else {})
    ours, reference = (
        analyzer(**options).run(model, enough(analyzer, tiny.WIDE), progress=False)
        for model in (edited, mechdx.load(changed, tokenizer=words))
    )
    assert ours.summary["n_ok"] == ours.summary["n_cases"], ours.finding
    assert_same_result(ours, reference)


def test_edges_pass_through_edits_of_the_residual(model):
    edited = model.edited(Project("resid_post", VECTOR), Scale("resid_mid.1", 0.5), Add("resid_pre.0", VECTOR))
    result = mechdx.run("circuit", edited, tiny.WIDE[:1], ig_steps=64, sizes=1, min_effect=0, progress=False)
    scores = result.arrays["edge_score"]
    assert scores.sel(sender="input").sum() == pytest.approx(result.summary["effect"], rel=0.02)


@pytest.mark.parametrize("on", ["prompt", "generated", "both"])
@pytest.mark.parametrize("use_cache", [True, False])
def test_an_edit_touches_the_tokens_that_it_names(family, words, on, use_cache):
    (model, twin), n = family, len(words.encode(SHORT))
    chosen = {"prompt": slice(n), "generated": slice(n, None), "both": slice(None)}[on]

    def add(x):
        x[:, chosen] += 3 * VECTOR
        return x

    ids, changes = words.encode(SHORT), [(1, "resid_post", add)]
    for _ in range(5):
        ids.append(int(oracle.logits(twin, ids, changes)[-1].argmax()))
    edited = model.edited(Add("resid_post.1", VECTOR, 3, on=on))
    m, options = mechdx.patch(edited), {"max_new_tokens": 5, "do_sample": False, "eos_token_id": None}
    with m.generate([PROMPT, SHORT], use_cache=use_cache, **options) as tracer:
        traced = tracer.result.save()
    assert traced[1, -5:].tolist() == m.generate(SHORT, use_cache=use_cache, **options)[0, -5:].tolist() == ids[n:]

    forced = replace(tiny.SHORT, response=" the park")
    expected = oracle.logits(twin, words.encode(SHORT + forced.response), changes)
    assert_close(logits_of(edited, [tiny.CASES[0], forced])[1], expected, **CLOSE)
    result = trace(edited, [forced, tiny.SHORT])
    margin = oracle.margin(token(words, " Mary"), token(words, " Tom"))
    assert result.arrays["clean"][0] == pytest.approx(margin(expected), abs=1e-4)
    assert_same_result(result, trace(edited, [forced, tiny.SHORT], shortcuts=False))


def test_beams_of_a_batch_are_each_prompts_own(model):
    m = mechdx.patch(model.edited(Add("resid_post.1", VECTOR, 3, on="prompt"), Ablate("2.1", "resample", tiny.CASES)))
    options = {"num_beams": 2, "max_new_tokens": 3, "eos_token_id": None}
    alone = [m.generate(text, **options)[0, -3:].tolist() for text in (PROMPT, SHORT)]
    assert m.generate([PROMPT, SHORT], **options)[:, -3:].tolist() == alone


def test_a_trace_reads_edited_values_in_every_invoke(model):
    m = mechdx.patch(model.edited(Ablate("1.1")))
    with m.trace() as tracer:
        with tracer.invoke(PROMPT):
            heads = m.layers[1].heads.save()
        with tracer.invoke(SHORT):
            logits = m.logits[:, -8:].save()
    assert not heads[:, :, 1].any() and heads[:, :, 0].all()
    assert_close(logits.detach(), logits_of(m.loaded, SHORT), **CLOSE)


def test_resample_ablation(family, words):
    (model, twin), others = family, [SHORT, "One, two"]
    stored = [oracle.activations(twin, words.encode(text), "head")[1][0, :, 1] for text in others]
    over = [Case(text) for text in others]
    drawn = stored[0][torch.arange(14).clamp_max(len(stored[0]) - 1)]
    resampled = oracle.logits(twin, words.encode(PROMPT), [(1, "head", head(lambda x: drawn))])
    edited = model.edited(Ablate("1.1", "resample", over[:1]))
    assert_close(logits_of(edited, [PROMPT, PROMPT + " the park"])[0], resampled, **CLOSE)
    draws = {len(model.edited(Ablate("1.1", "resample", over, seed)).edits[0].value) for seed in range(6)}
    assert draws == {len(values) for values in stored}
    assert len(model.edited(Ablate("heads", "mean", over)).edits) == 4


def test_edits_are_saved_and_read_back(model, tmp_path):
    edits = [Ablate("heads.2", "mean", tiny.CASES), Scale("3.0", -1.5, on="prompt"), Add("resid_post.0", VECTOR / 3)]
    edited = model.edited(*edits, Project("mlp_out", VECTOR), Ablate("k.1.0", "resample", tiny.CASES), Ablate("q.0"))
    stored = mechdx.read_edits(mechdx.save_edits(edited.edits, tmp_path / "edits.json"))
    assert tuple(stored) == edited.edits and mechdx.read_edits(edits[1].save(tmp_path / "one.json")) == [edits[1]]
    assert torch.equal(logits_of(model.edited(stored), PROMPT), logits_of(edited, PROMPT))
    with pytest.raises(MechdxError, match="no values until"):
        edits[0].save(tmp_path / "edits.json")
    assert mechdx.read_edits(tmp_path / "edits.json") == stored


def test_a_low_rank_edit_of_one_head_and_of_all(model, words):
    def across_heads(x):
        return x + (x.flatten(2) @ READ.T @ WRITE).view_as(x)

    edited = model.edited(LowRank("1.1", READ[:, :8], WRITE[:, :8]), LowRank("heads.2", READ, WRITE))
    changes = [(1, "head", head(lambda x: x + x @ READ[:, :8].T @ WRITE[:, :8])), (2, "head", across_heads)]
    assert_close(logits_of(edited, PROMPT)[0], oracle.logits(tiny.llama(), words.encode(PROMPT), changes), **CLOSE)


def test_version_4_of_the_stored_form(tmp_path):
    edits = [LowRank("mlp_out.2", [[1, 0.5], [0, -2]], [[0.25, 0], [3, 1]], at=-1), Scale("1.1", 0.5)]
    assert mechdx.read_edits(STORED / "edits-v4.json") == edits
    path = mechdx.save_edits(edits, tmp_path / "edits.json")
    assert json.loads(path.read_text())["version"] == 4 and mechdx.read_edits(path) == edits


def test_format_version_1_of_edits_still_opens(tmp_path):
    edits = [{"kind": "Add", "site": "resid_post.8", "on": "generated", "vector": [1.0, -0.5], "strength": 2.0}]
    text = json.dumps({"format": "mechdx.edits", "version": 1, "edits": edits})
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        (tmp_path / "e.json").write_text(text, encoding)
        assert mechdx.read_edits(tmp_path / "e.json") == [Add("resid_post.8", [1, -0.5], 2.0, on="generated")]
    for damaged, message in [(text[:-9], "damaged"), ("[]", "damaged"), (text.replace(": 1,", ": 5,"), "Upgrade")]:
        (tmp_path / "e.json").write_text(damaged)
        with pytest.raises(MechdxError, match=message):
            mechdx.read_edits(tmp_path / "e.json")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Ablate("resid_psot.1"), "Did you mean 'resid_post'"),
        (lambda: Ablate(9.6), "is not a site"),
        (lambda: Ablate("mlp_out.1.2"), "no heads or neurons"),
        (lambda: Ablate("1.1", "mean"), "`over` gives the cases"),
        (lambda: Ablate("1.1", on="generation"), "Did you mean 'generated'"),
        (lambda: Ablate("9.1"), "no layer 9"),
        (lambda: Ablate("1.4"), "no head 4"),
        (lambda: Ablate("router"), "No layer has `router`"),
        (lambda: Scale("1.1", float("nan")), "finite"),
        (lambda: Add("resid_post.1", [1.0, 2.0]), r"has shape \(32,\)"),
        (lambda: Project("resid_post", torch.zeros(32)), "all zeros"),
        (lambda: LowRank("mlp_out", READ, WRITE[:2]), r"both \[rank, d\]"),
        (lambda: LowRank("mlp_out", READ.T, WRITE.T), r"has shape \(32,\)"),
        (lambda: "ablate 1.1", "An edit is"),
    ],
)
def test_mistakes(model, make, message):
    with pytest.raises(MechdxError, match=message):
        model.edited(make())


def test_activations_agree_with_hooks(family, words):
    model, twin = family
    cases = [Case(PROMPT, spans={"it": "the store"}, label=True), Case(SHORT, spans={"it": "Tom and"}, id="b")]
    stored = [oracle.activations(twin, words.encode(case.prompt), "resid_post") for case in cases]
    values = [torch.cat(list(by_layer.values()))[:, :, 0] for by_layer in stored]

    def collect(*args):
        return mechdx.activations(model, cases, *args, progress=False)

    last = collect("resid_post")
    assert last.dims == ("case", "layer", "d_model") and last["case"].values.tolist() == ["0", "b"]
    np.testing.assert_allclose(last, [value[:, -1] for value in values], atol=1e-4)
    np.testing.assert_allclose(collect("resid_post.2", 1), [value[2, 1] for value in values], atol=1e-4)
    np.testing.assert_allclose(collect("resid_post", "it")[0], values[0][:, 6:8].mean(1), atol=1e-4)
    everywhere = collect("resid_post.-1", "all")
    np.testing.assert_allclose(everywhere[1].dropna("position"), values[1][-1], atol=1e-4)
    assert "".join(everywhere["token"].values[1]) == SHORT
    heads = oracle.activations(twin, words.encode(SHORT), "head")
    np.testing.assert_allclose(collect("3.2")[1], heads[3][0, -1, 2], atol=1e-4)
    assert collect("heads").dims == ("case", "layer", "head", "d_head")
    for at, message in [("ti", "no span or medium 'ti'"), (12, "Case b cannot be used")]:
        with pytest.raises(MechdxError, match=message):
            collect("mlp_out", at)


def test_a_black_box_has_no_insides():
    with pytest.raises(MechdxError, match="cannot be edited"):
        mechdx.load(lambda prompt: prompt).edited(Ablate("1.1"))
    with pytest.raises(MechdxError, match="cannot be read"):
        mechdx.activations(lambda prompt: prompt, tiny.CASES, "resid_post")
