"""`Project` with a basis, and `Apply` with a user's function: what they compute, refuse and cannot store."""

import threading

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import mechdx
from mechdx import Apply, MechdxError, Project, Scale
from tests.support import oracle, tiny
from tests.support.contract import assert_same_result
from tests.support.helpers import analyze, trace
from tests.support.patching import logits_of

PROMPT = tiny.CASES[0].prompt
BASIS = torch.randn(3, 32, generator=torch.Generator().manual_seed(0))
CLOSE = {"atol": 1e-4, "rtol": 0}


def test_any_spanning_set_gives_the_same_projection(model, words):
    changes = [(1, "resid_post", lambda x: x - x @ torch.linalg.pinv(BASIS) @ BASIS)]
    expected = oracle.logits(tiny.llama(), words.encode(PROMPT), changes)
    a, b, c = BASIS
    for basis in (BASIS, torch.stack([1e4 * a, a + b, 0 * a, 1e-6 * c, 0.3 * a - 0.7 * b]).tolist()):
        assert_close(logits_of(model.edited(Project("resid_post.1", basis)), PROMPT)[0], expected, **CLOSE)
    assert Project("mlp_out", direction=a) == Project("mlp_out", basis=a) == Project("mlp_out", a)


def test_an_array_in_the_shape_of_one_tokens_heads_is_one_vector(model):
    shaped, flat, several = (
        logits_of(model.edited(Project("heads.1", basis)), PROMPT)
        for basis in (BASIS[0].view(4, 8), BASIS[0], BASIS.view(3, 4, 8))
    )
    assert torch.equal(shaped, flat) and not torch.allclose(shaped, several, atol=1e-2)


def test_a_projection_stored_in_version_2_still_opens(tmp_path):
    entry = '{"kind": "Project", "site": "mlp_out", "on": "both", "direction": [1.0, 2.0]}'
    (tmp_path / "e.json").write_text(f'{{"format": "mechdx.edits", "version": 2, "edits": [{entry}]}}')
    assert mechdx.read_edits(tmp_path / "e.json") == [Project("mlp_out", [1, 2])]


def silence_last(x):
    x[:, -1] = 0
    return x


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Project("mlp_out", BASIS.T), "one vector in each row"),
        (lambda: Project("mlp_out", BASIS, direction=BASIS), "takes its vectors once"),
        (lambda: Apply("mlp_out", "tanh"), "`function` takes a tensor"),
        (lambda: Apply("mlp_out.1", lambda x: x[..., :3]), r"given \(1, 7, 32\) and returned \(1, 7, 3\)"),
        (lambda: Apply("mlp_out.1", lambda x: x.sum(-1, keepdim=True)), "must return the shape"),
        (lambda: Apply("mlp_out.1", lambda x: None), "must return a tensor"),
        (lambda: Apply("1.1", lambda x: x + BASIS[0]), r"At heads.1.1, .* raises RuntimeError.*\(8,\)"),
        (lambda: Apply("mlp_out.1", lambda x: x + torch.randn_like(x)), "two results"),
        (lambda: Apply("mlp_out.1", silence_last), "choose the tokens with `at`"),
        (lambda: Apply("mlp_out.1", lambda x: x - x.mean(0)), "choose the tokens with `at`"),
        (lambda: Apply("mlp_out.1", lambda x: torch.cat([x[:, :40], 0 * x[:, 40:]], 1)), "choose the tokens"),
    ],
)
def test_mistakes(model, make, message):
    with pytest.raises(MechdxError, match=message):
        model.edited(make())


def test_a_function_is_never_stored_or_taken_for_another(model, tmp_path):
    first, second = (Apply("mlp_out.1", torch.nn.LeakyReLU(slope)) for slope in (0.1, 0.9))
    assert first == Apply("mlp_out.1", first.function) != second != Scale("mlp_out.1", 1) != first
    assert repr(first) != repr(second)
    with pytest.raises(MechdxError, match="cannot be stored"):
        mechdx.save_edits([Scale("1.1", 2), first], tmp_path / "edits.json")
    assert not list(tmp_path.iterdir())

    result = trace(model.edited(first), tiny.CASES[:1], layers=[3], checkpoint=tmp_path / "jobs")
    assert any("cannot be stored" in caveat for caveat in result.caveats) and not list(tmp_path.glob("jobs/*.job"))
    assert "not stored" in mechdx.read_result(result.save(tmp_path / "result")).about["model"]["edits"][0]
    options = {"train_steps": 1, "n_tokens": 32, "text": tiny.CORPUS, "translators": tmp_path / "lenses"}
    result = analyze("tuned_lens", model.edited(first), [tiny.SHORT], **options)
    assert any("cannot be stored" in caveat for caveat in result.caveats) and not list(tmp_path.glob("lenses/*"))


@pytest.mark.slow
def test_a_function_that_cannot_travel_is_named(words):
    lock = threading.Lock()
    remote = mechdx.load(tiny.llama(), tokenizer=words, remote="local")
    with pytest.raises(MechdxError, match="could not be sent to NDIF"):
        remote.edited(Apply("mlp_out.1", lambda x: x * lock.locked()))


def test_analyses_of_sums_are_right_or_refuse(model):
    """A function that doubles is a `Scale`, which they can follow."""
    cases = tiny.WIDE[:1]

    def both(key, site, **options):
        edits = (Apply(site, lambda x: 2 * x), Scale(site, 2))
        return [analyze(key, model.edited(edit), cases, **options) for edit in edits]

    assert_same_result(*both("head_attribution", "resid_mid.1"))
    assert_same_result(*both("circuit", "mlp_out.1", ig_steps=1, sizes=1))
    ours, reference = both("path_patching", "resid_post.2", confirm="all")
    np.testing.assert_allclose(ours.arrays["patched"], reference.arrays["patched"], atol=1e-4)
    for key, site in [("circuit", "resid_pre.2"), ("head_attribution", "attn_out.1")]:
        with pytest.raises(MechdxError, match="cannot be divided"):
            analyze(key, model.edited(Apply(site, torch.tanh)), cases)
