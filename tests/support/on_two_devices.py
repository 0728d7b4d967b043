"""Models on two simulated devices without float64 give the CPU's numbers. `test_devices.py` runs this file."""

import re
from dataclasses import replace
from functools import cache

import pytest
import torch

import mechdx
from mechdx.engine.worker.sweep.run import SHORTCUTS
from tests.support import tiny
from tests.support.contract import (
    PICTURED,
    WHITE_BOX,
    assert_same_edits,
    assert_same_result,
    assert_same_traces,
    enough,
    quick,
)
from tests.support.families import FAMILIES
from tests.support.helpers import analyze, trace
from tests.support.simulated_devices import FIRST, SECOND, spread

BUILDERS = {
    "llama": lambda: (tiny.llama(), tiny.tokenizer()),
    "gpt2": lambda: (tiny.gpt2(), tiny.tokenizer()),
    "qwen3_5": lambda: (tiny.qwen3_5(rms_norm_eps=0.01), tiny.tokenizer()),
    "smolvlm": tiny.vlm,
    "qwen3_vl": FAMILIES["qwen3_vl"].build,
}
SEEING = ("smolvlm", "qwen3_vl")
EVERYDAY = {"llama-circuit", "llama-path_patching", "llama-logit_lens", "smolvlm-opera"}


def models(*everyday):
    marked = [pytest.param(name, marks=() if name in everyday else pytest.mark.slow) for name in BUILDERS]
    return pytest.mark.parametrize("name", marked)


@cache
def loaded(name):
    """The model on two devices, and on the CPU."""
    (module, preprocessor), (twin, _) = BUILDERS[name](), BUILDERS[name]()
    return mechdx.load(spread(module), tokenizer=preprocessor), mechdx.load(twin, tokenizer=preprocessor)


def test_the_simulation_enforces_the_rules():
    layers = loaded("llama")[0].module.model.layers
    early, late = layers[1].mlp.up_proj.weight, layers[2].mlp.up_proj.weight
    assert (str(early.device), str(late.device)) == (FIRST, SECOND)
    for mixing in (lambda: early + late, lambda: early + late.cpu(), lambda: early[torch.arange(2, device=SECOND)]):
        with pytest.raises(RuntimeError, match="mixes the devices"):
            mixing()
    for refused in (early.double, early.detach().numpy):
        with pytest.raises(TypeError):
            refused()


@pytest.mark.parametrize(
    ("name", "analyzer"),
    [
        pytest.param(name, analyzer, id=label, marks=() if label in EVERYDAY else pytest.mark.slow)
        for name in BUILDERS
        for analyzer in WHITE_BOX
        for label in [f"{name}-{analyzer.key}"]
    ],
)
def test_every_analyzer(name, analyzer):
    there, here = loaded(name)
    cases = enough(analyzer, [PICTURED] if name in SEEING and analyzer.key != "direction" else tiny.WIDE[:1])
    if reason := analyzer.why_not(here, cases):
        pytest.skip(reason)
    ours, reference = (analyzer(**quick(analyzer)).run(model, cases, progress=False) for model in (there, here))
    assert set(ours.table["status"]) == {"ok"}, ours.finding
    assert [str(check) for check in ours.checks if not check.passed] == [
        str(check) for check in reference.checks if not check.passed
    ]
    assert_same_result(ours, reference)


@models("gpt2")
def test_sweeps_keep_their_shortcuts(name):
    cases = [PICTURED] if name in SEEING else [*tiny.CASES, mechdx.Case("Mary and John gave", spans={"it": "John"})]
    ours, reference = (trace(model, cases, component="head", n_noise=1) for model in loaded(name))
    passed = [{check.name for check in result.checks if check.passed} for result in (ours, reference)]
    lost = {*SHORTCUTS} - {check.split()[0] for check in passed[0]}
    assert passed[0] == passed[1]
    assert lost <= ({"reuse_prefix", "share_batches"} if name == "qwen3_vl" else set())  # as on the CPU
    assert_same_result(ours, reference)


@pytest.mark.parametrize("metric", ["kl", "logprob", "prob_diff", lambda logits: logits[..., 3]])
@pytest.mark.parametrize("key", ["causal_trace", "path_patching", "attribution_patching", "circuit"])
@pytest.mark.parametrize("name", ["gpt2"])
@pytest.mark.slow
def test_metrics(name, key, metric):
    options = quick(mechdx.registry.analyzers.get(key)) | {"metric": metric}
    first, second = tiny.WIDE
    if metric == "prob_diff":
        # The two effects are -2.7e-4 and +2.9e-4. Shares of their mean would magnify float32's rounding thirtyfold.
        second = replace(second, expected=second.foil, foil=second.expected)
    assert_same_result(*(analyze(key, model, [first, second], **options) for model in loaded(name)))


@models()
def test_edits(name):
    assert_same_edits(*loaded(name))
    marked = mechdx.Case(tiny.SHORT.prompt, "Mary", "Tom", tiny.SHORT.corrupted, spans={"it": "Mary"})
    edits = [mechdx.Attend("it", 4), mechdx.Ablate("mlp_out", "resample", tiny.CASES), mechdx.Scale("resid_post", 0.9)]
    for key in ("circuit", "head_attribution"):
        options = quick(mechdx.registry.analyzers.get(key))
        assert_same_result(*(analyze(key, model.edited(edits), [marked], **options) for model in loaded(name)))


@models("llama")
def test_traces(name):
    assert_same_traces(*loaded(name), [tiny.CASES[0].prompt, tiny.SHORT.prompt], layer=2)


@models("llama")
def test_replies(name):
    cases = [PICTURED, replace(PICTURED, prompt="So")] if name in SEEING else [tiny.CASES[0], tiny.SHORT]
    ours, reference = (model.replies(cases, max_new_tokens=4) for model in loaded(name))
    assert [reply.ids for (reply,) in ours] == [reply.ids for (reply,) in reference]
    steps = [check for check in loaded(name)[0].checks.known() if re.search("_steps|joined|shared|tower", check.name)]
    assert sum(("with image" in check.name) == (name in SEEING) for check in steps) == 4  # other tests add other kinds
    assert [str(check) for check in steps if not check.passed] == []


@pytest.mark.parametrize("switch", ["allow_tf32", pytest.param("fp32_precision", marks=pytest.mark.slow)])
def test_tf32_is_off_while_an_analyzer_runs(switch):
    matmul, model = torch.backends.cuda.matmul, mechdx.load(spread(tiny.llama()), tokenizer=tiny.tokenizer())
    reference, chosen = analyze("attention_knockout", loaded("llama")[1], tiny.WIDE[:1]), {"allow_tf32": True}
    setattr(matmul, switch, chosen.get(switch, "tf32"))
    try:
        ours = analyze("attention_knockout", model, tiny.WIDE[:1], shortcuts=False)
        assert getattr(matmul, switch) == chosen.get(switch, "tf32")
        third = torch.full((1, 1), 1 / 3, device=FIRST)
        assert abs((third @ third).item() - 1 / 9) > 1e-5, "the user's own products are reduced again"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert all(check.passed for check in ours.checks)
    assert_same_result(ours, reference)
