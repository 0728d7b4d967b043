"""Hand-written traces, against transformers and plain hooks."""

import copy
import subprocess
import sys

import nnsight
import pytest
import torch
from torch.testing import assert_close

import mechdx
from mechdx import Case, MechdxError
from tests.support import oracle, tiny
from tests.support.helpers import trace

CLEAN, CORRUPTED, SHORT = tiny.CASES[0].prompt, tiny.CASES[0].corrupted, "The capital of France is"
HOOKED = {
    "resid_pre": "resid_pre",
    "heads": "head",
    "attn_out": "attn_out",
    "mlp_out": "mlp_out",
    "resid_post": "resid_post",
}
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


@pytest.mark.parametrize("name", HOOKED)
@pytest.mark.parametrize("layer", [0, 3])
def test_read_edit_in_place_and_assign(family, words, name, layer):
    m, twin = mechdx.patch(family[0]), family[1]
    hooks = oracle.Patcher(twin, words.encode(CLEAN), words.encode(CORRUPTED), HOOKED[name], lambda final: final[-1])
    with m.trace(CLEAN):
        clean = getattr(m.layers[layer], name).save()
    assert type(clean) is torch.Tensor
    assert_close(clean, hooks.stored[layer] if name == "heads" else hooks.stored[layer][:, :, 0], **CLOSE)

    with m.trace(CORRUPTED):
        getattr(m.layers[layer], name)[:, -1] = clean[:, -1]
        in_place = m.logits.save()
    assert_close(in_place[0, -1], hooks(layer, -1), **CLOSE)
    with m.trace(CORRUPTED):
        before = getattr(m.layers[layer], name).save()
        setattr(m.layers[layer], name, clean)
        assigned = m.logits.save()
    assert_close(assigned[0, -1], hooks(layer), **CLOSE)
    assert not torch.equal(before, clean)


def test_two_reads_are_one_tensor_and_saved_names_do_not_alias(model, words):
    m = mechdx.patch(model)
    with m.trace(CLEAN):
        m.layers[0].heads[:, :, 1] -= m.layers[0].heads[:, :, 1]
        post = m.layers[0].resid_post.save()
        m.layers[1].resid_pre[:] = 0
    heads = [(0, "head", lambda x: x * torch.tensor([1, 0, 1, 1])[:, None])]
    kept = []
    oracle.logits(tiny.llama(), words.encode(CLEAN), [*heads, (0, "resid_post", lambda x: (kept.append(x), x)[1])])
    assert_close(post, kept[0][:, :, 0], **CLOSE)


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("build", tiny.TEXT_MODELS.values(), ids=tiny.TEXT_MODELS)
def test_pattern_is_real_and_writable(words, build, implementation):
    module, twin = build(), build()
    module.set_attn_implementation(implementation)
    twin.set_attn_implementation("eager")
    m, ids = mechdx.patch(module, tokenizer=words), words.encode(CLEAN)
    with m.trace([SHORT, CLEAN]):
        pattern = m.layers[3].pattern.save()
    assert_close(pattern[1:], twin(torch.tensor([ids]), output_attentions=True).attentions[-1], **CLOSE)
    assert_close(pattern.sum(-1), torch.ones(2, 4, 14))
    assert (pattern[0, :, -5:, :-5] == 0).all()

    with m.trace(CLEAN):
        m.layers[1].pattern[:, 2] = 0
        logits = m.logits.save()
    silenced = oracle.logits(twin, ids, [(1, "head", lambda x: x * torch.tensor([1, 1, 0, 1])[:, None])])
    assert_close(logits[0, -8:], silenced, **CLOSE)


@pytest.mark.parametrize("name", HOOKED)
def test_gradients(family, words, name):
    m, twin, kept = mechdx.patch(family[0]), family[1], []
    with oracle.hook(twin, 2, HOOKED[name], lambda x: (kept.append(x), x)[1]):
        (expected,) = torch.autograd.grad(twin(torch.tensor([words.encode(CLEAN)])).logits[0, -1, 5], kept)
    with m.trace(CLEAN):
        value = getattr(m.layers[2], name)
        with m.logits[0, -1, 5].backward():
            gradient = value.grad.save()
    assert expected.abs().max() > 1e-3
    assert_close(gradient.flatten(2), expected.flatten(2), **CLOSE)


def test_pattern_gradient_on_frozen_weights_matches_finite_differences(words):
    m = mechdx.patch(tiny.llama().double().requires_grad_(False), tokenizer=words)
    with m.trace(CLEAN):
        pattern = m.layers[1].pattern.requires_grad_(True)
        score = m.logits[0, -1, 5].save()
        with score.backward():
            gradient = pattern.grad.save()
    with m.trace(CLEAN):
        m.layers[1].pattern[0, 2, -1, 4] += 1e-3
        moved = m.logits[0, -1, 5].save()
    assert gradient[0, 2, -1, 4].item() == pytest.approx((moved - score).item() / 1e-3, rel=1e-2)


def test_ragged_batches_match_solo_runs_for_every_kind_of_input(family, words):
    m = mechdx.patch(family[0])
    ids = [words.encode(text) for text in (SHORT, CLEAN)]
    solo = torch.stack([oracle.logits(family[1], row)[-5:] for row in ids])
    encoding = m.tokenizer([SHORT, CLEAN], padding=True, return_tensors="pt")
    for batch in ([SHORT, CLEAN], ids, [Case(SHORT), Case(CLEAN)], [torch.tensor(row) for row in ids], encoding):
        with m.trace(batch):
            logits = m.logits.save()
        assert_close(logits[:, -5:], solo, **CLOSE)
    for single in (SHORT, ids[0], torch.tensor(ids[0]), torch.tensor(ids[:1]), Case(SHORT)):
        with m.trace(single):
            logits = m.logits.save()
        assert_close(logits, solo[:1], **CLOSE)


def test_invokes_edit_their_own_rows(family, words):
    m = mechdx.patch(family[0])
    with m.trace() as tracer:
        with tracer.invoke(SHORT):
            m.layers[1].pattern[:, 2] = 0
            edited = m.logits.save()
        with tracer.invoke(CLEAN):
            m.layers[1].heads.save()
            untouched = m.logits.save()
    zeroed = [(1, "head", lambda x: x * torch.tensor([1, 1, 0, 1])[:, None])]
    assert_close(edited[0, -5:], oracle.logits(family[1], words.encode(SHORT), zeroed), **CLOSE)
    assert_close(untouched[0, -8:], oracle.logits(family[1], words.encode(CLEAN)), **CLOSE)


def test_generation_with_edits_on_a_ragged_batch(family, words):
    m, twin = mechdx.patch(family[0]), family[1]
    options = {"max_new_tokens": 5, "min_new_tokens": 5, "do_sample": False}

    def native():
        prompts = [torch.tensor([words.encode(text)]) for text in (SHORT, CLEAN)]
        return torch.cat([twin.generate(ids, pad_token_id=1, **options)[:, -5:] for ids in prompts])

    plain = m.generate([SHORT, CLEAN], **options)
    assert torch.equal(plain[:, -5:], native())
    with m.generate([SHORT, CLEAN], **options) as tracer:
        shapes = nnsight.save([])
        for _ in tracer.iter[:5]:
            m.layers[1].pattern[:, :2] = 0
            shapes.append(m.layers[2].resid_post.shape[1])
        ids = tracer.result.save()
    with oracle.hook(twin, 1, "head", lambda x: x * torch.tensor([0, 0, 1, 1])[:, None]):
        assert torch.equal(ids[:, -5:], native())
    assert shapes == [14, 1, 1, 1, 1]
    assert not torch.equal(ids, plain)


def test_unembed_and_logits(family):
    m = mechdx.patch(family[0])
    with m.trace(CLEAN):
        last = m.layers[-1].resid_post.save()
        inside = m.unembed(last).save()
        logits = m.logits.save()
    assert_close(inside, logits)
    assert_close(m.unembed(last), logits)
    with m.trace(CLEAN) as tracer:
        m.logits = m.logits * 0
        output = tracer.result.save()
    assert not output.logits.any()


def test_images_in_a_ragged_batch(vlm):
    model, twin, processor = vlm
    m, questions = mechdx.patch(model), ["Is there a cat in this picture?", "a dog?"]
    cases = [Case(text, image=tiny.picture(seed), spans={"a": "a"}) for seed, text in enumerate(questions)]
    with m.trace(cases):
        logits = m.logits.save()
    for row, case in zip(logits, cases, strict=True):
        inputs = processor(
            text=f"<s>user\n<image>{case.prompt}</s>assistant\n", images=[case.image], return_tensors="pt"
        )
        assert_close(row[-8:], oracle.logits(twin, inputs), **CLOSE)
    tokens, spans = m.tokens(cases[0]), m.spans(cases[0])
    assert {name: [tokens[p] for p in at] for name, at in spans.items()} == {
        "image": ["<image>"] * 4,
        "a": [" a"],
        "last": ["\n"],
    }


def test_hybrid_layers_say_what_they_are(words):
    m = mechdx.patch(tiny.qwen3_5(), tokenizer=words)
    assert [layer.kind for layer in m.layers] == ["linear", "softmax"] * 2
    assert not hasattr(m.layers[0], "pattern")
    with pytest.raises(MechdxError, match=r"Layer 0 \(linear\) has no `pattern`"), m.trace(CLEAN):
        m.layers[0].pattern.save()


def test_mistakes_are_named(model):
    m = mechdx.patch(model)
    with pytest.raises(MechdxError, match="Did you mean 'heads'"), m.trace(CLEAN):
        m.layers[0].head = 0
    with pytest.raises(MechdxError, match=r"has shape \(1, 14, 32\); got shape \(1, 3, 32\)"), m.trace(CLEAN):
        m.layers[0].mlp_out = torch.zeros(1, 3, 32)
    with pytest.raises(Exception, match=r"layers\[0\].heads was asked for too late"), m.trace(CLEAN):
        m.layers[1].heads.save()
        m.layers[0].heads.save()
    with pytest.raises(MechdxError, match="only inside a trace"):
        _ = m.layers[0].heads
    for bad, message in (
        (" a" * 200, "200 tokens"),
        ("", "empty"),
        ([], "empty"),
        ([9999], "0 to 511"),
        (3.5, "takes text"),
    ):
        with pytest.raises(MechdxError, match=message):
            m.trace(bad)


def test_late_edit_is_not_dropped_in_silence(model):
    m = mechdx.patch(model)
    with pytest.warns(UserWarning, match="`mlp_out` was changed in place after"), m.trace(CLEAN):
        outputs = [layer.mlp_out for layer in m.layers]
        outputs[1][:] = 0


def test_pattern_across_invokes(model):
    m = mechdx.patch(model)
    with m.trace() as tracer:
        barrier = tracer.barrier(2)
        with tracer.invoke(CLEAN):
            clean = m.layers[1].pattern.save()
            barrier()
        with tracer.invoke(CORRUPTED):
            pattern = m.layers[1].pattern
            barrier()
            pattern[:] = clean
            together = m.logits.save()
    with m.trace(CORRUPTED):
        m.layers[1].pattern = clean
        apart = m.logits.save()
    assert_close(together, apart, **CLOSE)


def test_nnsight_is_underneath(model):
    m = mechdx.patch(model)
    with m.trace(CLEAN):
        raw = m.model.layers[0].mlp.output.save()
        named = m.layers[0].mlp_out.save()
    assert torch.equal(raw, named)


def test_live_model_is_left_as_it_was_found():
    module, words = tiny.gpt2(), tiny.tokenizer()
    ids = torch.tensor([words.encode(CLEAN)])
    native = module(ids).logits
    module.train().transformer.h[0].eval()

    def state():
        modules = [(part.training, len(part._forward_hooks), len(part._forward_pre_hooks)) for part in module.modules()]
        weights = [(p.requires_grad, p.grad, p.device) for p in module.parameters()]
        configs = copy.deepcopy([module.config.to_dict(), module.generation_config.to_dict()])
        return modules, weights, configs, words.padding_side, words.pad_token

    before = state()
    m = mechdx.patch(module, tokenizer=words)
    assert all(check.passed for check in trace(m.loaded, tiny.CASES).checks)
    with m.trace(CLEAN):
        logits = m.logits.save()
    assert_close(logits, native)  # so dropout was off
    with pytest.raises(ZeroDivisionError), m.trace(CLEAN):
        m.layers[1].heads[:] = 0
        m.layers[2].heads[:] = 1 / 0
    assert state() == before
    assert torch.equal(module.eval()(ids).logits, native)


def test_live_nnsight_model(words):
    wrapped = nnsight.TransformersModel(tiny.llama(), tokenizer=copy.deepcopy(words), device="cpu")
    m = mechdx.patch(wrapped)
    with m.trace(CLEAN):
        logits = m.logits.save()
    assert_close(logits[0, -8:], oracle.logits(tiny.llama(), words.encode(CLEAN)), **CLOSE)


@pytest.mark.parametrize("imports", ["mechdx", "nnsight, mechdx"])
@pytest.mark.thorough
def test_save_and_async_code_both_work(folder, tmp_path, imports):
    script = tmp_path / "script.py"
    script.write_text(
        f"import {imports}\n"
        f"m = mechdx.patch({str(folder)!r})\n"
        "with m.trace('Mary'):\n"
        "    shape = m.logits.shape.save()\n"
        "import anyio, anyio.abc, anyio.streams.tls, anyio.streams.file\n"
        "anyio.run(anyio.sleep, 0)\n"
        "print(tuple(shape))\n"
    )
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("(1, 1, 512)\n", "")


def test_a_layer_past_the_end_is_refused_with_the_number_of_layers(words):
    m = mechdx.patch(tiny.llama(), tokenizer=words)
    with pytest.raises(IndexError, match="There is no layer 9: the model has layers 0 to 3"), m.trace(CLEAN):
        m.layers[9].heads.save()
    assert m.layers[-1] is m.layers[3] and m.layers[2:] == [m.layers[2], m.layers[3]]
