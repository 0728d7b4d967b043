"""Decoders with several residual streams, against plain hooks at modules that are named by hand."""

import numpy as np
import pytest
import torch

import mechdx
from tests.support import tiny
from tests.support.helpers import analyze, token, trace
from tools.shrink import build

pytestmark = pytest.mark.slow

MODULES = {
    "gemma3n_text": {
        "attn_out": "post_attention_layernorm",
        "mlp_out": "post_feedforward_layernorm",
        "heads": "self_attn.o_proj",
    },
    "deepseek_v4": {"attn_out": "self_attn.o_b_proj", "mlp_out": "mlp", "heads": "self_attn.o_a_proj"},
}
CASE = tiny.WIDE[0]


@pytest.fixture(scope="module", params=MODULES)
def streams(request, words):
    return mechdx.load(tiny.uneven(build(request.param)), tokenizer=words), tiny.uneven(build(request.param))


def hooked(twin, words, component, layer, column, n_heads):
    """The corrupted run's margin, with one position or one head restored."""
    module, kept = twin.model.layers[layer], []
    if component != "resid_pre":
        module = module.get_submodule(MODULES[twin.config.model_type][component])

    def swap(value):
        value = value.clone(memory_format=torch.contiguous_format)
        if component == "heads":
            part = value.view(value.shape[1], n_heads, -1)[:, column]
        else:
            part = value[:, 0, column] if len(value) > 1 else value[0, column]
        kept.append(part.clone())
        part.copy_(kept[0])
        return value

    if component.endswith("_out"):
        hook = module.register_forward_hook(lambda _, args, out: swap(out))
    else:
        hook = module.register_forward_pre_hook(lambda _, args: (swap(args[0]), *args[1:]))
    with torch.no_grad(), hook:
        for text in (CASE.prompt, CASE.corrupted):
            logits = twin(torch.tensor([words.encode(text)]), use_cache=False).logits[0, -1]
    return float(logits[token(words, " Mary")] - logits[token(words, " John")])


@pytest.mark.parametrize("component", ["resid_pre", "attn_out", "mlp_out", "heads"])
def test_patches_agree_with_hooks(streams, words, component):
    model, twin = streams
    arrays = trace(model, [CASE], component=component).arrays
    (patched,) = arrays["patched"].values
    moved = np.abs(patched - arrays["corrupted"].item())
    assert moved.max() > 1e-3
    for pick in [*np.argsort(-moved, None)[:3], *np.random.default_rng(0).choice(moved.size, 4)]:
        layer, column = map(int, np.unravel_index(pick, patched.shape))
        expected = hooked(twin, words, component, layer, column, patched.shape[1])
        assert patched[layer, column] == pytest.approx(expected, abs=1e-4)


def test_the_residual_is_the_streams_side_by_side_and_no_sum(streams, words):
    model, twin = streams
    m = mechdx.patch(model)
    cache = m.cache(CASE.prompt, "resid_pre.1", "mlp_out.1")
    assert cache["resid_pre.1"].shape[-1] == m.d_model == 4 * cache["mlp_out.1"].shape[-1]
    for key in ("circuit", "head_attribution"):
        with pytest.raises(mechdx.MechdxError):
            analyze(key, model, [CASE])
    ((reply,),) = model.replies([CASE.prompt], max_new_tokens=4)
    written = twin.generate(torch.tensor([words.encode(CASE.prompt)]), max_new_tokens=4, do_sample=False)
    assert reply.ids == written[0, -4:].tolist()
