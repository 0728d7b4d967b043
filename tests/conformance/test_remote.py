"""nnsight's simulation of NDIF, and faults of a server. It passes things that a real one refuses: see tests/live."""

import socket

import nnsight
import pytest
import torch

import mechdx
from mechdx import Case, MechdxError
from mechdx.adapters.ndif_jobs import Simulation, run_job
from mechdx.adapters.remote_layout import probe_remote_model
from mechdx.core.errors import JobTimeout, RemoteFailure
from mechdx.engine.inputs.collation import collate
from tests.support import tiny
from tests.support.contract import (
    MEDIA_ANALYZERS,
    PICTURED,
    WHITE_BOX,
    assert_same_edits,
    assert_same_on,
    assert_same_paths,
    assert_same_result,
    assert_same_site_maps,
    assert_same_traces,
)
from tests.support.helpers import analyze, trace
from tests.support.patching import CASE


@pytest.fixture
def simulated(words, monkeypatch):
    """The model, with a list of the jobs that it is sent."""
    model = mechdx.load(tiny.llama(), tokenizer=words, remote="local")
    model.jobs = []
    execute = type(model)._execute

    def recorded(self, calls, **local):
        self.jobs.append(calls)
        return execute(self, calls, **local)

    monkeypatch.setattr(type(model), "_execute", recorded)
    return model


EVERY_DAY = {"attention", "attention_knockout", "attribution_patching", "causal_trace", "circuit", "logit_lens"}


@pytest.mark.parametrize(
    "analyzer",
    [
        pytest.param(one, id=one.key, marks=[] if one.key in EVERY_DAY else [pytest.mark.slow])
        for one in WHITE_BOX
        if not one.requires_modalities
    ],
)
def test_contract(simulated, model, analyzer, tmp_path):
    assert_same_on(simulated, model, analyzer, tiny.WIDE, tmp_path)


@MEDIA_ANALYZERS
def test_contract_with_an_image(vlm, analyzer, tmp_path):
    module, processor = tiny.vlm()
    assert_same_on(mechdx.load(module, tokenizer=processor, remote="local"), vlm[0], analyzer, [PICTURED], tmp_path)


def test_same_traces(simulated, model):
    assert_same_traces(simulated, model, [CASE.prompt, "One, two"], layer=1)


def test_a_cache_and_sizes_come_back_and_weights_do_not(simulated, model):
    m, prompts = mechdx.patch(simulated), [CASE.prompt, "One, two"]
    torch.testing.assert_close(dict(m.cache(prompts)), dict(mechdx.patch(model).cache(prompts)))
    with m.trace(CASE.prompt):
        sizes = nnsight.save([m.n_layers, m.n_heads, m.layers[0].d_mlp])
    assert sizes == [4, 4, 64]
    with pytest.raises(MechdxError, match="its weights are not sent here"):
        m.composition("K")
    with pytest.raises(MechdxError, match="on a server"), m.trace(CASE.prompt):
        m.layers[0].W_O.save()


def test_layout_discovery_travels(model):
    """`remote="local"` finds the layout here, so the job that a real server gets is sent by hand."""
    inputs = collate([model.example], 0, torch.float32, False)
    (layout,) = run_job(Simulation(), model.root, inputs, [(probe_remote_model, ({},))])
    assert layout == model.layout


@pytest.mark.slow
def test_same_paths(simulated, model):
    assert_same_paths(simulated, model)


def test_same_edits(simulated, model):
    assert_same_edits(simulated, model)


@pytest.mark.slow
def test_same_site_maps(simulated, model, words):
    assert_same_site_maps(simulated, model)
    source = mechdx.load(tiny.uneven(tiny.llama()), tokenizer=words)
    options = {"component": "mlp.up_proj", "source_model": source, "by": "all"}
    assert_same_result(*(trace(one, tiny.CASES, **options) for one in (simulated, model)))


def test_a_check_and_a_sweep_are_two_jobs_whatever_the_cases(simulated, model):
    noised = Case("After Tom gave a drink to", "Mary Ann", spans={"it": "Tom"})
    cases = [*tiny.CASES * 40, noised]
    ours, reference = (
        trace(loaded, cases, component="head", metric="logprob", memory=0.001) for loaded in (simulated, model)
    )
    assert_same_result(ours, reference)
    assert [{function.__name__ for function, _ in calls} for calls in simulated.jobs] == [
        {"choose_spelling", "verify"},
        {"sweep"},
    ]


def with_failures(model, monkeypatch, fails, job="sweep"):
    """Make the model raise whatever `fails(cases)` returns, if anything, in each call of the function named `job`."""
    execute = model.execute

    def within_limit(function, cases, *args, **local):
        if function.__name__ == job and (failure := fails(cases)):
            raise failure
        return execute(function, cases, *args, **local)

    monkeypatch.setattr(model, "execute", within_limit)
    return model


def test_work_that_outlasts_the_limit_is_divided(simulated, model, monkeypatch):
    with_failures(
        simulated, monkeypatch, lambda cases: len(cases) * len(cases[0]["trials"][0]["variants"]) > 9 and JobTimeout()
    )
    ours = trace(simulated, tiny.CASES, component="head")
    assert_same_result(ours, trace(model, tiny.CASES, component="head"))
    assert any("time limit" in caveat for caveat in ours.caveats) and ours.about["calls"]["jobs"] > 2


def test_finished_jobs_survive_a_failed_one(simulated, model, monkeypatch):
    faults = iter([JobTimeout(), None, RemoteFailure("Cannot reach NDIF.")])
    ours = trace(with_failures(simulated, monkeypatch, lambda cases: next(faults)), tiny.CASES)
    assert ours.table[["status", "reason"]].values.tolist() == [["ok", None], ["error", "Cannot reach NDIF."]]
    assert_same_result(ours, trace(model, tiny.CASES[:1]))


@pytest.mark.parametrize(
    ("key", "function", "kept"), [("circuit", "run_circuits", "edge_score"), ("attribution_patching", "sweep", "share")]
)
def test_a_first_round_survives_a_failed_second(simulated, monkeypatch, key, function, kept):
    with_failures(simulated, monkeypatch, lambda cases: RemoteFailure("Cannot reach NDIF."), function)
    result = analyze(key, simulated, tiny.CASES)
    assert result.arrays[kept].notnull().any() and any("Cannot reach NDIF" in caveat for caveat in result.caveats)


def test_nothing_is_sent_unless_asked(folder, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *args: pytest.fail("a connection was opened"))
    monkeypatch.setattr(nnsight.CONFIG.API, "APIKEY", None)
    monkeypatch.setattr(nnsight.CONFIG.API, "HOST", "https://api.ndif.us")
    assert trace(mechdx.load(folder), [CASE]).summary["n_ok"] == 1
    for model, options, message in [
        ("some/model", {"remote": True}, "needs an API key.*NDIF_API_KEY"),
        ("some/model", {"remote": "yes"}, "True, 'local' or a server's"),
        ("some/model", {"remote": True, "dtype": "float32"}, "server chooses"),
        (str(folder), {"remote": True}, "takes a hub id"),
    ]:
        with pytest.raises(MechdxError, match=message):
            mechdx.load(model, **options)
    with pytest.raises(MechdxError, match="loaded to run here"):
        mechdx.patch(folder).trace("Mary", remote=True)
