"""Path patching from chosen senders and positions, and into MLPs, against plain hooks."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers as tf

import mechdx
from mechdx import MechdxError
from tests.support import tiny
from tests.support.families.text import FAMILIES
from tests.support.helpers import analyze
from tests.support.patching import UNEQUAL
from tests.support.path_oracle import PathsByHooks

CASE = replace(tiny.WIDE[0], spans={"verb": "gave"})
SENDERS = {
    "0.1": ("heads", 0, 1),
    "mlp_out.0": ("mlp_out", 0, None),
    "neurons.1.5": ("neurons", 1, 5),
    "1.2": ("heads", 1, 2),
    "neurons.2.9": ("neurons", 2, 9),
    "mlp_out.2": ("mlp_out", 2, None),
    "mlp_out.3": ("mlp_out", 3, None),
}
WITHOUT_NEURONS = [name for name in SENDERS if not name.startswith("neurons")]


def paths(model, cases=(CASE, tiny.WIDE[1]), **options):
    return analyze("path_patching", model, list(cases), **options)


def assert_agrees(pair, words, names, into=(), positions=slice(None), held="all", **options):
    """Compare each sender's path, and all together. `into` and `positions` are the oracle's `receivers` and `at`."""
    model, twin = pair
    hooks, result = PathsByHooks(twin, words, CASE), paths(model, senders=names, **options)
    sent = [SENDERS[name] for name in names]
    *expected, joint = (hooks.score(some, held, positions, into) for some in (*([one] for one in sent), sent))
    np.testing.assert_allclose(result.arrays["patched"][0].sel(site=names), expected, atol=2e-5)
    row = result.table.iloc[0]
    assert row.clean - row.joint_direct_share * row.effect == pytest.approx(joint, abs=2e-5)
    if not into:
        total = hooks.score(sent, None, positions)
        assert row.clean - row.joint_total_share * row.effect == pytest.approx(total, abs=2e-5)
    assert np.median(np.abs(np.array(expected) - row.clean)) > 2e-4, "the paths carry nothing"
    assert all(check.passed for check in result.checks) and result.about["options"]["hold"] == held
    return result


@pytest.mark.parametrize("hold", [None, pytest.param("heads", marks=pytest.mark.slow)])
def test_paths_to_the_answer(family, words, hold):
    result = assert_agrees(family, words, list(SENDERS), held=hold or "all", hold=hold)
    assert ("directly" in result.finding) == (hold is None)


@pytest.mark.parametrize("hold", ["all", "heads"])
def test_paths_into_mlps_at_chosen_positions(family, words, hold):
    """MLP 2 is a sender to neuron 3.7, and a receiver too."""
    names = ["0.1", "mlp_out.0", "neurons.1.5", "1.2", "mlp_out.2"]
    into = [("mlp.input", 2, None), ("neurons", 3, 7)]
    options = {"receivers": "mlp 2, neurons.3.7", "at": ["verb", 9, -1], "hold": hold}
    assert_agrees(family, words, names, into, [9, 10, 13], hold, **options)


def test_paths_of_a_mixture(mixture, words):
    assert_agrees(mixture, words, WITHOUT_NEURONS, at=-1, positions=[13])
    into = [("mlp.input", 1, None), ("mlp.input", 3, None)]
    assert_agrees(mixture, words, WITHOUT_NEURONS[:-1], into, receivers=["mlp_out.1", "mlp_out.-1"])
    with pytest.raises(MechdxError, match="has no `neurons`"):
        paths(mixture[0], senders="neurons.1")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_next", "deepseek_v3", "gemma3_text"])
def test_paths_of_other_families(words, name):
    (module, _), (twin, _) = (FAMILIES[name].build() for _ in range(2))
    twin.family = FAMILIES[name]
    pair = mechdx.load(module, tokenizer=words), twin
    assert_agrees(pair, words, WITHOUT_NEURONS)
    assert_agrees(pair, words, WITHOUT_NEURONS[:-1], [("mlp.input", 3, None)], receivers="mlp_out.3")


@pytest.mark.parametrize("shortcuts", [True, False])
def test_an_mlp_reaches_a_layers_values_at_the_source(model, words, shortcuts):
    options = {"receivers": "v.3", "at": "source", "shortcuts": shortcuts}
    assert_agrees((model, tiny.llama()), words, list(SENDERS)[:-1], [("v", 3, None)], [7, 9], **options)


def test_a_layers_neurons_are_patched_one_by_one(model, words):
    hooks, result = PathsByHooks(tiny.llama(), words, CASE), paths(model, [CASE], senders="neurons.2")
    expected = [hooks.score([("neurons", 2, neuron)], "all") for neuron in range(64)]
    np.testing.assert_allclose(result.arrays["patched"][0], expected, atol=2e-5)
    whole = hooks.score([("mlp_out", 2, None)], "all")
    summary = result.summary
    assert summary["clean"] - summary["joint_direct_share"] * summary["effect"] == pytest.approx(whole, abs=2e-5)
    strongest = f"neurons.2.{np.abs(np.array(expected) - summary['clean']).argmax()}"
    assert summary["top_sites"][0]["site"] == result.arrays["ranked"].values[0] == strongest
    assert len(result.plot().data[0].x) == 20


def test_with_everything_held_the_screen_is_exact(model):
    result = paths(model, hold="all", confirm="all")
    np.testing.assert_allclose(result.arrays["estimate"], result.arrays["share"], atol=1e-3)
    assert not np.allclose(result.arrays["share"], paths(model, confirm="all").arrays["share"], atol=1e-2)


def test_chosen_heads_have_the_shares_of_the_map(model):
    chosen, every = paths(model, senders="heads.2, 3.-1").arrays, paths(model, confirm="all").arrays
    assert chosen["site"].values.tolist() == ["2.0", "2.1", "2.2", "2.3", "3.3"]
    np.testing.assert_allclose(chosen["share"], every["share"].values.reshape(2, -1)[:, [8, 9, 10, 11, 15]], atol=1e-4)


@pytest.mark.slow
def test_all_senders_together_carry_the_whole_effect(family):
    table = paths(family[0], senders="attn_out, mlp_out").table
    np.testing.assert_allclose(table[["joint_direct_share", "joint_total_share"]], 1, atol=1e-3)


def test_a_head_reaches_its_own_layers_mlp_unless_they_run_side_by_side(model, words):
    shares = paths(model, receivers="mlp_out.1").arrays["mean_share"]
    assert (shares[:2] != 0).all() and shares[2:].isnull().all()
    torch.manual_seed(0)
    sizes = {name: size for name, size in tiny.SIZES.items() if name not in ("head_dim", "num_key_value_heads")}
    parallel = mechdx.load(tf.GPTNeoXForCausalLM(tf.GPTNeoXConfig(**sizes)).eval(), tokenizer=words)
    with pytest.raises(MechdxError, match="not before any receiver"):
        paths(parallel, senders="1.0", receivers="mlp_out.1")


def test_a_layer_that_cannot_be_held_is_refused(words):
    model = mechdx.load(tiny.llama(), tokenizer=words)
    layer = model.layout["layers"][2]
    del layer["sites"]["mlp_out"], layer["sums"]["mlp_out"], layer["sums"]["resid_mid"]
    with pytest.raises(MechdxError, match=r"Layer 2 .* cannot all be held"):
        paths(model, senders="mlp_out.1")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"senders": "resid_pre.1"}, "A sender is"),
        ({"senders": []}, "`senders` is empty"),
        ({"senders": "neurons.1.64"}, "no neuron 64"),
        ({"senders": "mlp_out.4"}, "no layer 4"),
        ({"senders": "mlp_out.2", "receivers": "2.0.q"}, "mlp_out.2 is not before any receiver"),
        ({"senders": "neurons.1.0", "receivers": "mlp 1, mlp 2"}, "neurons of the receiver mlp_out.1"),
        ({"receivers": "neurons.1.64"}, "no neuron 64"),
        ({"receivers": "mlp_out"}, "A receiver is"),
        ({"at": []}, "`at` is empty"),
        ({"hold": "mlps"}, "`hold` cannot be"),
    ],
)
def test_mistakes(model, options, message):
    with pytest.raises(MechdxError, match=message):
        paths(model, **options)


@pytest.mark.parametrize(
    ("case", "options", "reason"),
    [
        (CASE, {"at": "verbs"}, "Did you mean 'verb'"),
        (CASE, {"at": 14}, "14 tokens, so there is no position 14"),
        (CASE, {"at": "verb"}, "every share at `at` would be 0"),
        (UNEQUAL, {"at": "source", "receivers": "3.0.v"}, "no position of `at` has a corrupted counterpart"),
    ],
)
def test_positions_that_a_case_cannot_use(model, case, options, reason):
    row = paths(model, [case], **options).table.iloc[0]
    assert row.status == "skipped" and reason in row.reason


@pytest.mark.slow
def test_paths_to_a_stretch_of_scored_positions(model):
    """KL is a mean over the scored positions, and a direct path at one of them changes only that one."""
    options = {"senders": "1.2, mlp_out.2", "metric": "kl", "scored": [11, 12]}
    both, *each = (paths(model, at=at, **options).arrays["mean_drop"] for at in (None, 11, 12))
    np.testing.assert_allclose(both, sum(each), atol=1e-5)
    assert np.abs(each).min() > 1e-4
