"""Learned subspaces, against plain hooks and against a model whose subspace is planted."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import mechdx
from mechdx import Case, MechdxError
from mechdx.engine.worker import fitting
from mechdx.testing import check_analyzer
from tests.support import site_hooks, tiny
from tests.support.helpers import analyze, token
from tests.support.patching import NOISED, UNEQUAL

slow = pytest.mark.slow
PAIRS = [*tiny.WIDE, tiny.SHORT, UNEQUAL]
YES, NO = 10, 11
HIGH, LOW = range(100, 200), range(200, 300)


def margin_by_hooks(twin, words, case, site, basis, at, head=None):
    """The margin with `basis`, or without one the whole site, interchanged at some positions."""
    donor = site_hooks.value_at(twin, words.encode(case.corrupted), site)[None]
    part = (0, at) if head is None else (0, at, head)

    def interchange(x):
        move = (donor[part] - x[part]).flatten(1)
        moved = x.clone()
        moved[part] += (move if basis is None else move @ basis.T @ basis).reshape(x[part].shape)
        return moved

    logits = site_hooks.final_logits(twin, words.encode(case.prompt), {site: interchange})
    return logits[token(words, f" {case.expected}")] - logits[token(words, f" {case.foil}")]


@pytest.mark.parametrize(
    ("site", "key", "head", "at"),
    [
        ("resid_post.1", (1, "resid_post"), None, [-1]),
        pytest.param("resid_pre.0", (0, "resid_pre"), None, [-5, -1], marks=slow),
        pytest.param("mlp_out.2", (2, "mlp_out"), None, [-1], marks=slow),
        pytest.param("neurons.0", (0, "neurons"), None, [-3, -2], marks=slow),
        pytest.param("heads.2", (2, "heads"), None, [-1], marks=slow),
        pytest.param("2.3", (2, "heads"), 3, [-2, -1], marks=slow),
        pytest.param("k.1", (1, "k"), None, [-3, -2], marks=slow),
        pytest.param("layers.1.mlp.input", (1, "mlp.input"), None, [-1], marks=slow),
    ],
)
@torch.no_grad()
def test_interchanges_agree_with_hooks(family, words, site, key, head, at):
    model, twin = family
    result = analyze("subspace", model, PAIRS[1:], site=site, at=at, rank=2, train_steps=2, n_random=1)
    arrays = result.arrays
    basis, random = torch.tensor(arrays["basis"].values), torch.tensor(arrays["random"].values[0])
    expected = [
        [margin_by_hooks(twin, words, case, key, one, at, head) for one in (basis, None, random)] for case in PAIRS[1:]
    ]
    np.testing.assert_allclose(arrays["patched"], expected, atol=1e-3)
    np.testing.assert_allclose(basis @ basis.T, np.eye(2), atol=1e-5)
    assert abs(arrays["patched"][:, 0] - arrays["clean"]).max() > 1e-2
    assert all(check.passed for check in result.checks if check.name == "unedited rows")


@slow
@pytest.mark.parametrize("options", [{}, {"shortcuts": False}, {"memory": 0.001}])
def test_the_fit_is_adam_on_plain_hooks_and_leaves_the_weights_alone(family, words, options):
    model, twin = family
    cases = [replace(case, meta={"all": 1}) for case in PAIRS]
    result = analyze("subspace", model, cases, site="mlp_out.1", rank=2, train_steps=4, group="all", **options)
    weights = torch.randn(2, 32, generator=torch.Generator().manual_seed(0)).requires_grad_()
    optimizer, losses = torch.optim.Adam([weights]), []
    for step in range(4):
        basis = torch.linalg.qr(weights.T)[0].T
        margins = torch.stack([margin_by_hooks(twin, words, case, (1, "mlp_out"), basis, [-1]) for case in PAIRS])
        losses.append(torch.nn.functional.softplus(margins).mean())
        (weights.grad,) = torch.autograd.grad(losses[-1], weights)
        optimizer.param_groups[0]["lr"] = 0.5 * (1 - step / 4)
        optimizer.step()
    np.testing.assert_allclose(result.arrays["loss"], torch.stack(losses).detach(), atol=1e-3)
    np.testing.assert_allclose(result.arrays["basis"], torch.linalg.qr(weights.detach().T)[0].T, atol=1e-2)
    for ours, theirs in zip(model.module.parameters(), twin.parameters(), strict=True):
        assert ours.grad is None and ours.requires_grad and torch.equal(ours, theirs)
    assert result.summary["verdict"] == "untested" and result.summary["flipped"] is None


@pytest.fixture(scope="module")
def planted(words):
    """A GPT-2 that answers by the sign of its last token along `truth`, and that direction.

    Neuron 0 of the first MLP reads the sign and writes nothing. Neuron 1 would write it, and is never active.
    """
    module = tiny.gpt2(n_layer=2).requires_grad_(False)
    truth = torch.tensor([1.0, -1.0]).repeat(16) / 32**0.5
    for name, weight in module.named_parameters():
        if "mlp" in name or "wpe" in name:
            weight.zero_()
        elif "c_proj" in name:
            weight *= 0.01  # the checks need some attention
    embeddings = module.transformer.wte.weight
    embeddings -= (embeddings @ truth)[:, None] * truth
    embeddings[HIGH] += truth
    embeddings[LOW] -= truth
    embeddings[YES], embeddings[NO] = truth, -truth
    mlp = module.transformer.h[0].mlp
    mlp.c_fc.weight[:, 0] = truth
    mlp.c_proj.weight[1] = truth
    return mechdx.load(module, tokenizer=words), truth.numpy()


def planted_pairs(corrupted=LOW, n=24):
    yes, no = {"token_ids": YES}, {"token_ids": NO}
    return [Case([5, clean], yes, no, [5, other]) for clean, other in zip(HIGH[:n], corrupted, strict=False)]


def learned(planted, cases, site="resid_post.0", **options):
    return analyze("subspace", planted[0], cases, site=site, **{"train_steps": 30, "n_random": 2} | options)


def test_a_planted_direction_is_found_and_works_as_an_edit_once_stored(planted, tmp_path):
    model, truth = planted
    cases = planted_pairs()
    result = mechdx.read_result(learned(planted, cases).save(tmp_path / "found"))
    summary, basis = result.summary, result.arrays["basis"]
    assert (summary["verdict"], summary["flipped"], summary["random_flipped"]) == ("found", 1, 0)
    assert abs(basis.values[0] @ truth) > 0.9 and summary["n_test"] == 12

    def margins(edited):
        m = mechdx.patch(edited)
        with m.trace(cases):
            logits = m.logits[:, -1].save()
        return (logits[:, YES] - logits[:, NO]).detach().numpy()

    assert abs(margins(model.edited(mechdx.Project(summary["site"], basis, at=-1))).mean()) < 0.2 * summary["clean"]
    clean, corrupted = result.arrays["coordinates"][0]
    moved = model.edited(mechdx.Add(summary["site"], (corrupted - clean) @ basis, at=-1))
    assert margins(moved)[0] == pytest.approx(result.table["patched"][0], abs=1e-3)


def test_a_planted_illusion_is_flagged(planted):
    result = learned(planted, planted_pairs(), "neurons.0")
    assert (result.summary["verdict"], result.summary["flipped"]) == ("possible illusion", 1)
    assert result.summary["whole_drop"] == pytest.approx(0, abs=1e-4) and "illusion" in result.finding


@slow
@pytest.mark.parametrize("rank", [1, 16])
@pytest.mark.parametrize("seed", range(3))
def test_random_labels_and_idle_corruptions_are_no_success(planted, rank, seed):
    swapped = np.random.default_rng(seed).random(48) < 0.5
    cases = planted_pairs(n=48)
    cases = [
        replace(c, expected=c.foil, foil=c.expected) if swap else c for c, swap in zip(cases, swapped, strict=True)
    ]
    assert learned(planted, cases, rank=rank, seed=seed).summary["verdict"] == "nothing found"
    idle = planted_pairs(corrupted=HIGH[50:], n=48)
    assert learned(planted, idle, rank=rank, seed=seed).summary["verdict"] == "nothing found"


@slow
def test_held_out_pairs_choose_nothing(planted):
    cases = planted_pairs()
    first = learned(planted, cases, "resid_post", train_steps=3)
    spoiled = [
        replace(case, expected=case.foil, foil=case.expected) if side == "test" else case
        for case, side in zip(cases, first.table["split"], strict=True)
    ]
    second = learned(planted, spoiled, "resid_post", train_steps=3)
    np.testing.assert_array_equal(first.arrays["basis"], second.arrays["basis"])
    assert (
        first.summary["drop"] == pytest.approx(-second.summary["drop"])
        and first.summary["site"] == second.summary["site"]
    )


@slow
def test_an_open_layer_is_the_first_whose_whole_site_has_half_the_effect(model, words):
    cases = [replace(case, meta={"all": 1}) for case in PAIRS]
    runs = [analyze("subspace", model, cases, site=f"resid_post.{n}", train_steps=1, group="all") for n in range(4)]
    drops = np.array([(run.table["clean"] - run.table["whole"]).mean() for run in runs])
    first = np.flatnonzero(drops >= min(drops.max(), drops.max() / 2))[0]
    assert analyze("subspace", model, cases, train_steps=1, group="all").summary["site"] == f"resid_post.{first}"


def test_related_pairs_stay_on_one_side(planted):
    yes, no = {"token_ids": YES}, {"token_ids": NO}
    cases = []
    for high, low in zip(HIGH[:12], LOW, strict=False):
        case = Case([5, 6, high], yes, no, [5, 6, low])
        mirrored = Case(case.corrupted, no, yes, case.prompt)
        reordered = Case([6, 5, high], yes, no, [6, 5, low])
        cases += [case, replace(case, id=f"copy {high}"), mirrored, reordered]
    result = learned(planted, cases, train_steps=1, n_random=1)
    sides = result.table["split"].to_numpy().reshape(12, 4)
    assert (sides == sides[:, :1]).all() and (result.summary["n_test"], result.summary["n_test_groups"]) == (24, 6)


@slow
def test_copies_of_few_pairs_prove_nothing(planted):
    result = learned(planted, planted_pairs(n=4) * 10)
    assert result.summary["verdict"] == "untested" and "is untested" in result.finding


@slow
def test_the_contract_and_the_time_limit(planted):
    check_analyzer(
        "subspace", planted[0], planted_pairs(), site="resid_post.0", train_steps=3, batch_size=4, at=slice(1, None)
    )
    result = learned(planted, planted_pairs(), max_seconds=0)
    assert len(result.arrays["loss"]) == 1 and any("after 1 of its 30 steps" in caveat for caveat in result.caveats)


@slow
def test_stored_values_that_stray_are_not_used(model, monkeypatch):
    options = {"site": "resid_post.1", "train_steps": 2}
    reference = analyze("subspace", model, PAIRS, **options)
    prefixes = fitting.prefixes

    def spoiled(*args):
        for cut, cache in prefixes(*args):
            cache.layers[2].values = -cache.layers[2].values
            yield cut, cache

    monkeypatch.setattr(fitting, "prefixes", spoiled)
    result = analyze("subspace", model, PAIRS, **options)
    assert [check.name for check in result.checks if not check.passed] == ["unedited rows"]
    np.testing.assert_allclose(result.arrays["patched"], reference.arrays["patched"], atol=1e-3)


@slow
@torch.no_grad()
def test_spans_and_an_edited_model(model, words):
    case = replace(UNEQUAL, spans={"verb": "gave a"})
    edited = model.edited(mechdx.Scale("resid_pre.1", 0.5, at=slice(1, None)), mechdx.Ablate("2.1", at=-1))
    options = {"site": "resid_pre.1", "train_steps": 2}
    by_span = analyze("subspace", edited, [case], at="verb", **options).arrays["patched"]
    by_position = analyze("subspace", edited, [case], at=[-4, -3], shortcuts=False, **options).arrays["patched"]
    np.testing.assert_allclose(by_span, by_position, atol=1e-3)
    everywhere = analyze("subspace", edited, tiny.WIDE, at=slice(None), **options).table
    np.testing.assert_allclose(everywhere["whole"], everywhere["corrupted"], atol=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"site": "resid_post.9"}, "no layer 9"),
        ({"site": "neurons.1.5"}, "has 1 dimension"),
        ({"rank": 32}, "no part of it"),
        ({"site": "pattern.1"}, "two axes of positions"),
        ({"at": 0.5}, "`at` is a position"),
        ({"group": "topic"}, "no column 'topic'"),
    ],
)
def test_mistakes(model, options, message):
    with pytest.raises(MechdxError, match=message):
        analyze("subspace", model, PAIRS, **options)


@pytest.mark.parametrize(
    ("case", "at", "reason"),
    [
        (NOISED, "last", "no `corrupted` prompt"),
        (replace(UNEQUAL, foil=None), "last", "a `foil`"),
        (UNEQUAL, "source", "no counterpart"),
        (UNEQUAL, 99, "has none at 99"),
        (UNEQUAL, "verb", "no span or medium 'verb'"),
    ],
)
def test_cases_that_are_no_interchange_are_skipped(model, case, at, reason):
    assert reason in analyze("subspace", model, [case], at=at).finding
