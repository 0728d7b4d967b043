"""The engine on a CUDA device, and in half precision on any device."""

import numpy as np
import pytest
import torch

import mechdx
from benchmarks import workloads
from mechdx import Case
from tests.support import oracle, tiny
from tests.support.contract import (
    MEDIA_ANALYZERS,
    PICTURED,
    TEXT_ANALYZERS,
    assert_contract,
    assert_same_edits,
    assert_same_on,
)
from tests.support.helpers import trace
from tests.support.patching import COMPONENTS, patcher

GPU = [pytest.param("--device", marks=pytest.mark.gpu)]


@pytest.fixture
def device(request):
    """The CPU, or what --device names."""
    chosen = request.config.getoption(request.param) if request.param == "--device" else request.param
    if chosen.startswith("cuda") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    return chosen


@pytest.mark.parametrize("device", GPU, indirect=True)
@pytest.mark.parametrize("component", COMPONENTS)
@pytest.mark.parametrize("build", tiny.TEXT_MODELS.values(), ids=tiny.TEXT_MODELS)
def test_agrees_with_hooks_and_with_the_cpu(words, build, component, device):
    cases = [*tiny.CASES, Case("The capital of France is", "Paris", spans={"subject": "France"})]
    there, here = (
        trace(mechdx.load(build().to(place), tokenizer=words), cases, component=component, by="position")
        for place in (device, "cpu")
    )
    assert all(check.passed for check in there.checks)
    assert there.about["model"]["device"].startswith(device) and here.about["model"]["device"] == "cpu"
    np.testing.assert_allclose(there.arrays["patched"], here.arrays["patched"], atol=1e-3)
    oracle.assert_agrees(there.arrays["patched"][0], patcher(build().to(device), words, cases[0], component), sites=10)


@pytest.mark.parametrize("device", GPU, indirect=True)
def test_images_metrics_and_traces(vlm, folder, device):
    module, processor = tiny.vlm()
    model, case = mechdx.load(module.to(device), tokenizer=processor), Case("a cat?", "Yes", "No", image=tiny.picture())
    for metric in ("margin", "logprob", "prob_diff", "kl", lambda logits: logits[0, 3].item()):
        there, here = (trace(one, [case], metric=metric).arrays["patched"] for one in (model, vlm[0]))
        np.testing.assert_allclose(there, here, atol=2e-2)  # cuDNN's convolutions round to TF32 by default

    m = mechdx.patch(folder, device=device)
    with m.trace(["Mary", "Mary and John"]):
        m.layers[0].pattern[:, 0] = 0
        m.layers[1].mlp_out = torch.ones(32)
        logits = m.logits.save()
    assert device.startswith(logits.device.type) and all(check.passed for check in m.checks)


@pytest.mark.parametrize("device", ["cpu", *GPU], indirect=True)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("build", [tiny.llama, tiny.qwen3_5])
def test_half_precision_runs_and_stays_near_float32(words, build, dtype, device):
    half = trace(mechdx.load(build().to(device, dtype), tokenizer=words), tiny.CASES, component="head")
    full = trace(mechdx.load(build().to(dtype).float(), tokenizer=words), tiny.CASES, component="head")
    assert half.summary["n_ok"] == 2 and all(check.passed for check in half.checks)
    assert half.summary["rounding_noise"] > 10 * full.summary["rounding_noise"]
    # A margin is two logits of size about 3, each a sum over four layers of rounded terms.
    np.testing.assert_allclose(half.arrays["patched"], full.arrays["patched"], atol=32 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("device", GPU, indirect=True)
@pytest.mark.parametrize("build", [tiny.llama, tiny.qwen3_5])
@TEXT_ANALYZERS
def test_every_analyzer_agrees_with_the_cpu(words, build, analyzer, device, tmp_path):
    smooth = {"rms_norm_eps": 0.01}  # as in the fixture of that name
    there, here = (mechdx.load(build(**smooth).to(place), tokenizer=words) for place in (device, "cpu"))
    assert_same_on(there, here, analyzer, tiny.WIDE, tmp_path)


@pytest.mark.parametrize("device", GPU, indirect=True)
def test_edits_agree_with_the_cpu(words, model, device):
    assert_same_edits(mechdx.load(tiny.llama().to(device), tokenizer=words), model)


@pytest.mark.parametrize("device", ["cpu", *GPU], indirect=True)
@pytest.mark.parametrize("build", [tiny.llama, tiny.qwen3_5])
@TEXT_ANALYZERS
@pytest.mark.slow
def test_every_analyzer_runs_in_half_precision(words, build, analyzer, device, tmp_path):
    model = mechdx.load(build().to(device, torch.bfloat16), tokenizer=words)
    assert analyzer.why_not(model) is None
    assert_contract(analyzer, model, tiny.WIDE, tmp_path)


@pytest.mark.parametrize("device", ["cpu", *GPU], indirect=True)
@MEDIA_ANALYZERS
def test_every_image_analyzer_runs_in_half_precision(analyzer, device, tmp_path):
    module, processor = tiny.vlm()
    model = mechdx.load(module.to(device, torch.bfloat16), tokenizer=processor)
    assert analyzer.why_not(model) is None
    assert_contract(analyzer, model, [PICTURED], tmp_path)


@pytest.mark.parametrize("device", GPU, indirect=True)
@pytest.mark.parametrize("name", workloads.RANDOM)
def test_random_models_of_full_size_agree_with_whole_passes(name, device, pytestconfig):
    module = workloads.module(name, device, pytestconfig.getoption("--dtype"))
    model, cases = mechdx.load(module, tokenizer=workloads.tokenizer(name)), workloads.ragged(2)
    for options in ({"component": "head", "layers": [0, -2]}, {"by": "span"}):
        fast, plain = (trace(model, cases, shortcuts=on, **options) for on in (True, False))
        assert fast.summary["n_ok"] == 2 and all(check.passed for check in fast.checks)
        noise = max(one.summary["rounding_noise"] for one in (fast, plain))
        np.testing.assert_allclose(fast.arrays["patched"], plain.arrays["patched"], atol=max(1e-3, 4 * noise))
