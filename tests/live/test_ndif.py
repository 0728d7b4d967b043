"""A real NDIF server, trusted and sandboxed. `make test-live` starts one and runs these."""

import json
import os
from pathlib import Path

import nnsight
import pandas as pd
import pytest
import torch
from nnsight.schema.request import RequestModel

import mechdx
from mechdx import Case, CheckFailed, MechdxError
from tests.live.models import HYBRID, REAL, TOO_LARGE, VISION
from tests.support import tiny
from tests.support.contract import (
    MEDIA_ANALYZERS,
    PICTURED,
    SITE_MAPS,
    TEXT_ANALYZERS,
    assert_same_edits,
    assert_same_on,
    assert_same_result,
    assert_same_site_maps,
    assert_same_traces,
)
from tests.support.helpers import analyze, trace
from tests.support.patching import COMPONENTS
from tests.support.real_models import IOI

STATE = Path(os.environ["MECHDX_LIVE"])
CASES = {REAL: IOI[:2], HYBRID: tiny.CASES, VISION: [PICTURED]}


@pytest.fixture(scope="module", params=["trusted", "sandbox"])
def mode(request):
    """A server without keys trusts every job that does not ask otherwise."""
    with pytest.MonkeyPatch.context() as patch:
        flag = {"trusted": request.param == "trusted"}
        patch.setattr(RequestModel, "metadata", lambda self: json.dumps(self.model_dump() | flag))
        yield request.param


@pytest.fixture(scope="module")
def models(mode):
    """name -> the model on the server, and the same here."""
    loaded = {}
    return lambda name: loaded.get(name) or loaded.setdefault(name, (mechdx.load(name, remote=True), here(name)))


def here(name):
    return mechdx.load(STATE / "hub" / name, device="cpu")


@pytest.fixture
def jobs():
    """The jobs that the server has been given since the test began, by its own log."""
    log = STATE / "jobs"
    log.write_text("")
    yield lambda: log.read_text().split()
    for switch in ("time-limit", "keys"):
        (STATE / switch).unlink(missing_ok=True)


def test_head_sweep_is_three_jobs_and_needs_no_weights_here(mode, jobs, capfd):
    model = mechdx.load(REAL, remote=True)
    ours = mechdx.run("causal_trace", model, IOI, component="head", min_effect=0)
    assert jobs() == [mode] * 3
    assert_same_result(ours, trace(here(REAL), IOI, component="head"))
    assert all(check.passed for check in ours.checks) and ours.about["model"]["sandbox"] == (mode == "sandbox")
    assert all(weight.is_meta for weight in model.module.parameters())
    assert not list((STATE / "client-cache").rglob("*.safetensors"))
    assert "NDIF: " in capfd.readouterr().err  # on the progress bar


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("component", COMPONENTS)
def test_same_numbers(models, name, component):
    cases = [*CASES[name], Case("After Tom gave a drink to", "Mary", "John", spans={"it": "Tom"})]
    ours, reference = (trace(model, cases, component=component) for model in models(name))
    assert ours.summary["n_ok"] == len(cases), ours.caveats
    assert_same_result(ours, reference)
    assert [str(check) for check in ours.checks if not check.passed] == []


@TEXT_ANALYZERS
def test_contract(models, analyzer, tmp_path):
    remote, local = models(HYBRID)
    assert_same_on(remote, local, analyzer, tiny.WIDE, tmp_path)


@pytest.mark.parametrize("key", ["rise", "logprob_entropy"])
def test_black_box_analyzers(models, key):
    options = {"max_new_tokens": 3, **({"n_masks": 8, "curve_steps": 0, "target": "gold"} if key == "rise" else {})}
    ours, reference = (analyze(key, model, tiny.WIDE, **options).table for model in models(HYBRID))
    assert set(ours["status"]) == {"ok"}
    pd.testing.assert_frame_equal(ours, reference, atol=1e-3)


@MEDIA_ANALYZERS
def test_contract_with_an_image(models, analyzer, tmp_path):
    assert_same_on(*models(VISION), analyzer, [PICTURED], tmp_path)


def test_same_traces(models, mode):
    unreachable = ["resid_mid"] * (mode == "sandbox")  # the skip connection holds a tensor of which we get a copy
    assert_same_traces(*models(HYBRID), [tiny.CASES[0].prompt, "One, two"], layer=1, leave_out=unreachable)


def test_same_site_maps(models, mode):
    remote, local = models(HYBRID)
    assert_same_site_maps(remote, local, SITE_MAPS if mode == "trusted" else ["keys and patterns", "means"])
    assert_same_result(*(trace(model, tiny.CASES, component="mlp.up_proj", by="all") for model in (remote, local)))


def test_same_edits(models):
    assert_same_edits(*models(HYBRID))


def test_gradient_analyzers_say_so_before_anything_is_sent(models, mode, jobs):
    model = models(VISION)[0]
    sent = jobs()
    for key in ("attribution_patching", "circuit"):
        if mode == "trusted":
            assert_same_result(*(analyze(key, one, [PICTURED]) for one in models(VISION)))
            continue
        with pytest.raises(MechdxError, match="allows no gradients"):
            analyze(key, model, [PICTURED])
        assert jobs() == sent


def test_media_tokens_invokes_and_errors_in_a_trace(models):
    seen = []
    for m in map(mechdx.patch, models(VISION)):
        with m.trace(PICTURED):
            m.image_tokens[0] = 0
            logits = m.logits.save()
        seen.append(logits)
    torch.testing.assert_close(*seen)

    seen = []
    for m in map(mechdx.patch, models(REAL)):
        with m.trace() as tracer:
            with tracer.invoke("Paris is"):
                m.layers[1].heads[:, :, 0] = 0
                first = m.logits[:, -1].save()
            with tracer.invoke("The Eiffel Tower is in"):
                second = m.logits[:, -1].save()
        seen.append((first, second))
        with pytest.raises(MechdxError, match="Did you mean 'heads'"), m.trace("Paris is"):
            m.layers[0].head.save()
    torch.testing.assert_close(*seen, atol=1e-3, rtol=0)


def test_capabilities_are_the_servers(models, mode, jobs):
    model, m = models(REAL)[0], mechdx.patch(models(REAL)[0])
    if mode == "trusted":
        assert "gradients" in model.capabilities
        with m.trace("Paris is"):
            heads = m.layers[2].heads.requires_grad_(True)
            with m.logits[0, -1].max().backward():
                gradient = heads.grad.save()
        assert gradient.abs().sum() > 0
        return
    sent = jobs()
    assert "sandbox" in model.lacks(mechdx.Capability.GRADIENTS) and jobs() == sent
    with pytest.raises(CheckFailed, match="resid_post"), m.generate("Paris is", max_new_tokens=2):
        m.layers[1].resid_pre.save()
    with pytest.raises(CheckFailed, match="resid_mid FAILED"), m.trace("Paris is"):
        m.layers[1].resid_mid.save()


@pytest.mark.parametrize("mode", ["trusted"], indirect=True)
def test_time_limit(models, jobs):
    remote, local = models(REAL)
    trace(remote, IOI[:1], layers=[0], shortcuts=False)
    (STATE / "time-limit").write_text("3")
    ours = trace(remote, IOI[:2], shortcuts=False)
    assert any("time limit" in caveat for caveat in ours.caveats)
    assert_same_result(ours, trace(local, IOI[:2]))
    (STATE / "time-limit").write_text("0.001")
    with pytest.raises(MechdxError, match=r"time limit of 0\.001 s"):
        trace(remote, IOI[:1], by="all", layers=[0], shortcuts=False)


def test_keys_hosts_and_deployments(jobs, monkeypatch):
    with pytest.raises(MechdxError, match=r"Cannot reach NDIF at http://127\.0\.0\.1:8009"):
        mechdx.load(HYBRID, remote=True, base_url="http://127.0.0.1:8009")
    with pytest.raises(MechdxError, match=f"{TOO_LARGE} is not deployed"):
        mechdx.load(TOO_LARGE, remote=True)
    (STATE / "keys").touch()
    for key, message in [
        (None, "needs an API key"),
        ("not-a-key", "refused the API key"),
        ("01234567-89ab-cdef-0123-456789abcdef", "refused the API key"),
    ]:
        monkeypatch.setattr(nnsight.CONFIG.API, "APIKEY", key)
        with pytest.raises(MechdxError, match=message) as raised:
            mechdx.load(HYBRID, remote=True)
        assert str(key) not in str(raised.value)
    assert jobs() == []
