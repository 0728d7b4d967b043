"""Large runs and faults: long prompts, the memory budget, memory running out, interrupts and leaks."""

import dataclasses
import gc
from collections import Counter
from functools import partial

import numpy as np
import psutil
import pytest
import torch

import mechdx
from mechdx import Case, MechdxError
from mechdx.engine.weights import promotion
from tests.support import oracle, tiny
from tests.support.contract import TEXT_ANALYZERS, assert_same_result, enough, quick
from tests.support.helpers import analyze, token, trace
from tests.support.patching import patcher
from tests.support.watching import Watch

FILLER = "Tom went to the park. Anna gave a book to James. "


def long_case(repeats, late=False):
    fact, filler = "So {} went to the store. ", FILLER * repeats
    text = (filler + fact if late else fact + filler) + "John gave a drink to"
    return Case(text.format("Mary"), "Mary", "John", text.format("Tom"))


@pytest.fixture(scope="module")
def roomy(words):
    return mechdx.load(tiny.llama(max_position_embeddings=4096), tokenizer=words)


@pytest.mark.parametrize(
    ("name", "late"),  # a sliding window does not reach back to an early difference
    [("llama", False), ("llama", True), ("mistral", True), ("qwen3_5", False), ("qwen3_5", True)],
)
def test_long_prompts_are_traced_by_sentence_and_exactly(words, name, late):
    build, case = partial(tiny.TEXT_MODELS[name], max_position_embeddings=4096), long_case(22, late)
    model = mechdx.load(build(), tokenizer=words)
    result = trace(model, [case])
    assert all(check.passed for check in result.checks)
    assert {name: result.about["options"][name] for name in ("by", "sentences_per_span")} == {
        "by": "sentence",
        "sentences_per_span": 2,
    }
    ids = words.encode(case.prompt)
    ends = [0, *(place + 1 for place, token_id in enumerate(ids) if token_id == token(words, "."))][::2]
    ends.append(len(ids) - 1)
    spans = {f"sentences {2 * i + 1}-{2 * i + 2}": list(range(*ends[i : i + 2])) for i in range(len(ends) - 1)}
    assert result.arrays["span"].values.tolist() == ["source", *spans, "last"]
    assert result.arrays["label"].values[2] == ("3-4: Tom went to the park.…" if late else "3-4: Anna gave a book to…")
    sampled_spans = [next(iter(spans)), *list(spans)[-2:]]
    patched = result.arrays["patched"][0].sel(span=sampled_spans)
    oracle.assert_agrees(patched, patcher(build(), words, case, "resid_pre"), spans)
    heads = trace(model, [case], component="head").arrays["patched"][0]
    oracle.assert_agrees(heads, patcher(build(), words, case, "head"), sites=6)


def test_what_long_and_short_prompts_default_to(roomy):
    def by(case, **options):
        return trace(roomy, [case], layers=-1, **options).about["options"]["by"]

    assert by(long_case(3)) == "position"
    assert by(dataclasses.replace(long_case(22), spans={"place": "the store"})) == "span"
    assert trace(roomy, [long_case(1)], by="sentence").arrays["label"].values.tolist() == [
        "source",
        "1: So Mary went to the…",
        "2: Tom went to the park.",
        "3: Anna gave a book to…",
        "4: John gave a drink",
        "last token",
    ]
    with pytest.raises(MechdxError, match="by='sentence'"):
        by(long_case(1), by="span", sentences_per_span=2)


@pytest.mark.parametrize(
    ("key", "options"),
    [
        ("causal_trace", {"by": "span"}),
        ("attention", {}),
        ("attention_knockout", {}),
        ("attention_temperature", {"queries": "last"}),
        ("logit_lens", {}),
    ],
)
def test_long_input_forms_no_whole_pattern_and_few_logits(words, key, options):
    """On a model that has yet to be checked, so that the checks count too."""
    module = tiny.llama(max_position_embeddings=4096, vocab_size=8192, num_hidden_layers=2)
    model, case = mechdx.load(module, tokenizer=words), long_case(160)
    case = dataclasses.replace(case, corrupted=case.corrupted.replace("store", "park"))
    length = len(words.encode(case.prompt))
    with Watch() as watch:
        assert analyze(key, model, [case], **options).summary["n_ok"] == 1
    pattern, logits = 4 * 4 * length**2, 4 * 8192 * length
    assert length > 2000 and watch.largest < min(pattern, logits) / 8


@pytest.mark.parametrize("key", ["causal_trace", "attention_knockout"])
def test_the_memory_budget_bounds_what_is_alive(roomy, key):
    def peak(**options):
        with torch.profiler.profile(profile_memory=True) as seen:
            result = analyze(key, roomy, cases, **options)
        changes = sorted((e.start_ns(), e.nbytes()) for e in seen.profiler.kineto_results.events() if e.nbytes())
        return np.cumsum([size for _, size in changes]).max(), result

    noised = dataclasses.replace(long_case(8), corrupted=None, spans={"source": "Mary"})
    cases = [noised, *[long_case(8)] * 5]
    options = {"by": "span"} if key == "causal_trace" else {}
    analyze(key, roomy, cases[:1], **options)
    (free, whole), (bound, small) = peak(**options), peak(memory=0.0015, **options)
    assert bound < 1.5e6 < free
    assert_same_result(small, whole)


def short_of_memory(module, most, error=None):
    """Any pass with more rows than `most` fails half way up. Returns the sizes of those that did."""
    failed = []

    def hook(_, args):
        if len(args[0]) > most:
            failed.append(len(args[0]))
            raise error or torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    module.model.layers[2].mlp.down_proj.register_forward_pre_hook(hook)
    return failed


@pytest.mark.parametrize("error", [None, RuntimeError("DefaultCPUAllocator: can't allocate memory"), MemoryError()])
def test_a_sweep_that_runs_out_of_memory_halves_its_batch(words, model, error):
    tight = mechdx.load(tiny.llama(), tokenizer=words)
    trace(tight, tiny.CASES, component="head")
    failed = short_of_memory(tight.module, 7, error)
    result = trace(tight, tiny.CASES, component="head")
    assert failed == [25, 16, 8] and any("batches were halved" in caveat for caveat in result.caveats)
    assert_same_result(result, trace(model, tiny.CASES, component="head"))


@pytest.mark.parametrize("key", ["attribution_patching", "circuit", "logit_lens", "attention", "self_consistency"])
def test_so_does_every_other_kind_of_job(words, model, key):
    analyzer, tight = mechdx.registry.analyzers.get(key), mechdx.load(tiny.llama(), tokenizer=words)
    run = partial(analyzer(**quick(analyzer)).run, cases=tiny.WIDE * 4, progress=False)
    expected = run(tight)
    failed = short_of_memory(tight.module, 3)
    result = run(tight)
    assert failed and result.summary["n_ok"] == 8 and any("batches were halved" in caveat for caveat in result.caveats)
    assert_same_result(result, expected)
    np.testing.assert_allclose(*(outcome.table.select_dtypes("number") for outcome in (result, expected)), atol=1e-3)


def test_a_case_that_cannot_fit_fails_alone(words):
    model = mechdx.load(tiny.llama(), tokenizer=words)
    trace(model, [tiny.SHORT])
    model.module.model.embed_tokens.register_forward_pre_hook(
        lambda _, args: torch.empty(2**50) if args[0].shape[1] > 12 else None
    )
    table = trace(model, [tiny.CASES[0], tiny.SHORT]).table
    assert table["status"].tolist() == ["error", "ok"] and "Memory ran out even for one case" in table["reason"][0]


def by_hand(model):
    m = mechdx.patch(model)
    with m.trace(tiny.CASES[0].prompt):
        m.layers[0].pattern[:, 0] = 0
        m.layers[1].heads[:, :, 1] = 0
        m.layers[3].mlp_out[:] = 0
        logits = m.logits.save()
    return logits


WORK = {
    "sweep": partial(analyze, "causal_trace", cases=tiny.CASES, component="head"),
    "knockout": partial(analyze, "attention_knockout", cases=tiny.CASES),
    "gradients": partial(analyze, "attribution_patching", cases=tiny.CASES),
    "edited": lambda model: model.edited(mechdx.Ablate("1.2")).replies(tiny.CASES, max_new_tokens=3),
    "by hand": lambda model: by_hand(model),
}


@pytest.mark.parametrize("fault", [KeyboardInterrupt, MechdxError])
@pytest.mark.parametrize("work", WORK.values(), ids=WORK)
@pytest.mark.slow
def test_after_a_fault_the_model_is_as_it_was(words, work, fault):
    module, calls = tiny.llama().train(), []
    model, ids = mechdx.load(module, tokenizer=words), words.encode(tiny.CASES[0].prompt)
    work(model=model)
    with module.model.layers[2].mlp.up_proj.register_forward_hook(lambda *_: calls.append(1)):
        work(model=model)

    def failing(*_):
        calls.pop()
        if not calls:
            raise fault("in the last pass")

    with module.model.layers[2].mlp.up_proj.register_forward_hook(failing), pytest.raises(fault):
        work(model=model)
    assert not any(part._forward_hooks or part._forward_pre_hooks or part._backward_hooks for part in module.modules())
    assert module.training and torch.is_grad_enabled() and all(weight.grad is None for weight in module.parameters())
    assert not model.root.interleaver.mediators and not model.root.interleaver.interleaving
    assert torch.equal(oracle.logits(module.eval(), ids), oracle.logits(tiny.llama(), ids))
    oracle.assert_agrees(
        trace(model, tiny.CASES).arrays["patched"][0], patcher(module, words, tiny.CASES[0], "resid_pre")
    )


@pytest.mark.parametrize("work", [by_hand, lambda model: trace(model, tiny.CASES[:1], layers=-1, by="span")])
@pytest.mark.slow
def test_two_hundred_traces_do_not_grow_the_process(model, work):
    def size():
        gc.collect()
        return Counter(map(type, gc.get_objects())), psutil.Process().memory_info().rss

    for _ in range(10):
        work(model)
    # Measuring has caches too: a type's first `isinstance(x, Mapping)` leaves a weak reference in every subclass.
    size()
    objects_before, memory_before = size()
    for _ in range(200):
        work(model)
    growth, memory = size()
    growth.subtract(objects_before)
    assert growth[torch.Tensor] <= 0
    assert growth.total() < 200, growth.most_common(5)
    assert memory - memory_before < 8e6


def unwatched(function, *args, **kwargs):
    with torch._C.DisableTorchFunction():
        return function(*args, **kwargs)


@TEXT_ANALYZERS
@pytest.mark.slow
def test_the_device_is_not_waited_for_layer_by_layer(words, analyzer, monkeypatch):
    # To label units, each layer's weights are proved on the CPU. That is done once a run, and in no pass.
    monkeypatch.setattr(promotion, "with_weights", partial(unwatched, promotion.with_weights))

    def waits(depth):
        model = mechdx.load(tiny.llama(num_hidden_layers=depth), tokenizer=words)
        run = partial(analyzer(**quick(analyzer)).run, model, enough(analyzer, tiny.WIDE), progress=False)
        run()
        with Watch() as watch:
            assert run().summary["n_error"] == 0
        return watch.waits

    shallow = waits(3)
    assert shallow > 0 and waits(6) - shallow < 3, "once more for each layer"


@pytest.mark.parametrize("work", ["sweep", "knockout", "gradients"])
def test_a_run_frees_its_tensors_without_the_garbage_collector(model, work):
    def tensors():
        return sum(type(item) is torch.Tensor for item in gc.get_objects())

    WORK[work](model=model)
    gc.collect()
    gc.disable()
    try:
        before = tensors()
        WORK[work](model=model)
        assert tensors() == before
    finally:
        gc.enable()
