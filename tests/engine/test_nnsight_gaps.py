"""What bare nnsight does where mechdx works around it. When one of these fails, delete the workaround that it names."""

import copy
import warnings

import nnsight
import pytest
import torch
from torch.testing import assert_close

from tests.support import tiny

IDS = torch.tensor([[5, 6, 7]])


@pytest.fixture
def module():
    return tiny.llama()


@pytest.fixture
def root(module, words):
    return nnsight.TransformersModel(module, tokenizer=copy.deepcopy(words), device="cpu")


def mlp_output(root):
    with root.trace(input_ids=IDS):
        output = nnsight.save(root.model.layers[0].mlp.output.clone())
    return output


def traced_logits(root, **keywords):
    with root.trace(input_ids=IDS, **keywords):
        logits = nnsight.save(root.output.logits)
    return logits


def test_an_output_is_read_before_the_modules_hooks(module, root):
    """Needs `user_code.seen_by_traces` and `user_code.add_stand_ins`."""
    plain_output, plain_logits = mlp_output(root), traced_logits(root)
    module.model.layers[0].mlp.register_forward_hook(lambda _, args, output: output + 1)
    assert not torch.allclose(traced_logits(root), plain_logits)
    assert_close(mlp_output(root), plain_output)


def test_a_replaced_forward_is_not_traced(module, root):
    """Needs `user_code._InputController` and `user_code._lost_controller`."""
    mlp_output(root)
    module.model.layers[0].mlp.forward = lambda hidden: hidden * 0
    with warnings.catch_warnings(action="ignore"), pytest.raises(Exception, match=r"mlp\.output"):
        mlp_output(root)


def test_a_forward_around_the_traced_one_is_left_out(module, root):
    """Needs `user_code._SilencedState`."""
    plain = mlp_output(root)
    mlp = module.model.layers[0].mlp
    inner = mlp.forward
    mlp.forward = lambda hidden: inner(hidden) + 1
    with warnings.catch_warnings(action="ignore"):
        assert_close(mlp_output(root), plain)


def test_a_class_that_is_patched_later_is_not_followed(module, root, monkeypatch):
    """Needs `user_code.follow_classes`."""
    plain = mlp_output(root)
    monkeypatch.setattr(type(module.model.layers[0].mlp), "forward", lambda self, hidden: hidden * 0)
    assert plain.any()
    assert_close(mlp_output(root), plain)


def test_an_unknown_keyword_is_dropped_in_silence(root):
    """Needs `tracing.keywords`."""
    assert_close(traced_logits(root, prepend_bos=True), traced_logits(root))


def test_a_trace_leaves_dropout_on(words):
    """Needs the `evaluating` in `tracing.tracers.Tracer.execute`."""
    module = tiny.gpt2()
    root = nnsight.TransformersModel(module, tokenizer=copy.deepcopy(words), device="cpu")
    module.train()
    with root.trace(input_ids=IDS):
        modes = nnsight.save([module.training])
    assert modes == [True]


def test_inputs_would_follow_an_offloaded_weight_to_the_meta_device(module, root):
    """Needs `adapters.transformers_model._Offloaded`."""
    module.model.embed_tokens.to("meta")
    assert root.device == torch.device("meta")
