"""A model on replicas, with stand-ins for Ray's actors. `tests/live/test_ray.py` has the real ones."""

import math
import sys
import threading
from dataclasses import replace
from functools import cache

import pytest
import torch

import mechdx
from mechdx import Case, MechdxError
from mechdx.adapters.replicas.replica import Replica
from mechdx.adapters.replicas.resources import gpus_each
from mechdx.core.sites import Site
from mechdx.engine.job_division import shares
from tests.support import tiny, tiny_stacks
from tests.support.contract import PICTURED, assert_same_result
from tests.support.helpers import analyze, trace
from tests.support.replicas import in_process, saved


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("llama"), tiny.llama(), tiny.tokenizer())


@pytest.fixture(scope="module")
def replicated(folder):
    with pytest.MonkeyPatch.context() as patch:
        return in_process(patch, folder, 2)


@pytest.fixture
def two(replicated):
    replicated[1].rounds.clear()
    return replicated


def swept(work):
    return {"work": (1.0, work), "trials": [{"variants": list(range(len(work)))}]}


def test_shares_are_of_equal_work_and_keep_the_order():
    assert [len(share.cases) for share in shares([{}] * 8, 2)] == [4, 4]
    assert [len(share.cases) for share in shares([{}] * 4096, 64)] == [16] * 256
    assert len(shares([{"work": (math.inf, [])}] * 5, 2)) == 5
    assert [len(share.cases) for share in shares([swept([5.0]), *[swept([1.0])] * 3], 2)] == [1, 3]
    by_layer = [float(12 - layer) for layer in range(12) for _ in range(12)]
    (share,) = shares([swept(by_layer)], 4)
    variants = [case["trials"][0]["variants"] for (case,) in share.jobs]
    assert [index for own in variants for index in own] == list(range(144))
    works = [sum(by_layer[index] for index in own) for own in variants]
    assert len(works) >= 4 and max(works) - min(works) <= 2 * max(by_layer)


@pytest.mark.parametrize(
    ("by_node", "replicas", "device", "each"),
    [
        ([8, 8], 4, None, 1),
        ([8, 8], 4, "auto", 4),
        ([8, 8, 0], 3, "auto", 4),
        ([2], 5, "cuda", 0.3333),
        ([8], 4, "cpu", 0),
        ([0, 0], 4, None, 0),
    ],
)
def test_a_replicas_gpus(by_node, replicas, device, each):
    assert gpus_each(by_node, replicas, device) == each


def test_a_sweep_is_divided_by_case_or_by_patch(two, model):
    ours, pool = two
    for cases in ([*tiny.WIDE, tiny.SHORT], [tiny.SHORT]):
        assert_same_result(*(trace(one, cases, component="head") for one in (ours, model)))
    assert all(len(jobs) >= 2 for jobs in pool.sizes("sweep")) and len(pool.sizes("sweep")) == 2
    assert all(weight.is_meta for weight in ours.module.parameters())


def test_an_edited_models_replies(two, model):
    ours, pool = two
    edited = (one.edited(mechdx.Scale("1.2", -3)) for one in (ours, model))
    replies = [one.replies(tiny.CASES, n=2, temperature=1.0, max_new_tokens=3) for one in edited]
    assert len({repr([[reply.ids for reply in own] for own in written]) for written in replies}) == 1
    assert pool.sizes("write") == [[1, 1]]


def test_what_cannot_run_on_replicas_says_so(two, folder, tmp_path):
    ours, _ = two
    for model, options, message in [
        (tiny.llama(), {"replicas": 2}, "no live model"),
        (folder, {"replicas": 2, "remote": True}, "`remote` cannot be used with `replicas`"),
        (folder, {"replicas": 2, "device": "cuda:1"}, "Ray gives each replica its GPU"),
        (folder, {"replicas": 2, "backend": "transformer_lens"}, "Replicas run transformers models"),
        (folder, {"replicas": 0}, "replicas"),
        (folder, {"cluster": "auto"}, "Say how many"),
        (lambda prompt: "", {"replicas": 2}, "`replicas` cannot be used"),
    ]:
        with pytest.raises(MechdxError, match=message):
            mechdx.load(model, **options)
    with pytest.raises(MechdxError, match="without `replicas`"):
        mechdx.patch(ours)
    with pytest.raises(MechdxError, match="without `replicas`"):
        ours.edited(mechdx.Scale("1.2", 0)).export(tmp_path / "out", "weights")
    lock = threading.Lock()
    with pytest.raises(MechdxError, match=r"cannot be sent to the replicas .*lock"):
        ours.edited(mechdx.Apply("1.2", lambda x: x * bool(lock)))
    with ours.module.lm_head.register_forward_hook(lambda *_: None), pytest.raises(MechdxError, match="not follow"):
        ours.replies(tiny.CASES)


def test_without_ray_the_extra_is_named(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(MechdxError, match=r"mechdx\[ray\]"):
        mechdx.load(folder, replicas=2)


def test_a_restarted_replica_refuses_other_weights(two, tmp_path, monkeypatch):
    ours, pool = two
    other = tiny.llama()
    other.lm_head.weight.data *= 2
    source = pool.source._replace(name=str(saved(tmp_path, other, tiny.tokenizer())))
    monkeypatch.setattr(pool, "replicas", [Replica(source, float)])
    with pytest.raises(MechdxError, match="no longer has the weights"):
        ours.replies(tiny.CASES)


@pytest.mark.slow
def test_a_job_that_does_not_fit_is_halved(two, model, monkeypatch):
    from mechdx.engine.worker.sweep import run

    ours, pool = two
    whole = run.stored_sites

    def short_of_memory(layout, trials, settings):
        if len(trials) > 1:
            raise torch.OutOfMemoryError("out of memory")
        assert trials[0]["variants"], "no piece is empty"
        return whole(layout, trials, settings)

    cases = [*tiny.WIDE, tiny.SHORT] * 8
    reference = trace(model, cases, component="head")
    trace(ours, cases[:1], component="head")  # the checks sweep too
    pool.rounds.clear()
    monkeypatch.setattr(run, "stored_sites", short_of_memory)
    halved = trace(ours, cases, component="head")
    assert_same_result(halved, reference)
    assert any("Memory ran out" in caveat for caveat in halved.caveats) and max(pool.sizes("sweep")[0]) > 1


@pytest.mark.slow
def test_64_replicas_all_get_work(folder, monkeypatch, tmp_path):
    monkeypatch.setattr("tests.support.replicas.Replica", cache(Replica))  # one stands in for them all
    ours, pool = in_process(monkeypatch, folder, 64)
    cases = [Case(f"So {number} and", "Mary", "John", f"So {number} Tom") for number in range(512)]
    ours.replies(cases, max_new_tokens=1)
    analyze("logit_lens", ours, cases, checkpoint=tmp_path)
    trace(ours, cases[:128], component="head", layers=[3])
    for function in ("write", "collect", "sweep"):
        (jobs,) = pool.sizes(function)
        assert len(jobs) >= 56, function


@pytest.mark.slow
def test_every_replica_keeps_what_its_towers_made(monkeypatch, tmp_path):
    ours, pool = in_process(monkeypatch, saved(tmp_path, *tiny.vlm()), 2)
    analyze("logit_lens", ours, [PICTURED, replace(PICTURED, prompt="a dog?")])
    assert all(replica.model.live.opened.tower_outputs.calls.n_bytes for replica in pool.replicas)


@pytest.mark.slow
@pytest.mark.parametrize("name", tiny_stacks.EXAMPLES)
def test_every_kind_of_stack(name, monkeypatch, tmp_path):
    example = tiny_stacks.EXAMPLES[name]
    folder = saved(tmp_path, *example.build())
    models = in_process(monkeypatch, folder, 2)[0], mechdx.load(folder)
    edit = mechdx.Scale(Site("mlp_out", 0, stack=example.stack), 0.5)
    ours, reference = (trace(one.edited(edit), [example.case] * 2, stack=example.stack) for one in models)
    assert ours.summary["n_ok"] == 2, ours.caveats
    assert_same_result(ours, reference)


@pytest.mark.slow
def test_a_hybrid_with_an_adapter(monkeypatch, tmp_path):
    from peft import LoraConfig, get_peft_model

    base = saved(tmp_path / "base", tiny.qwen3_5(), tiny.tokenizer())
    get_peft_model(tiny.qwen3_5(), LoraConfig(target_modules=["up_proj"], init_lora_weights=False)).save_pretrained(
        adapter := tmp_path / "adapter"
    )
    models = in_process(monkeypatch, base, 2, adapter=str(adapter))[0], mechdx.load(base, adapter=str(adapter))
    assert models[0].name == models[1].name
    assert_same_result(*(trace(one, tiny.WIDE) for one in models))
