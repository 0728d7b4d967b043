"""`direction` on a model in which the difference between two groups has been planted."""

from dataclasses import replace
from importlib.resources import files

import numpy as np
import plotly.graph_objects as go
import pytest
import torch

import mechdx
from mechdx import Add, Case, MechdxError, Scale
from mechdx.core.journal import Journal
from mechdx.engine.neutral_loss import added_loss
from tests.support import oracle, tiny
from tests.support.helpers import token

OPENINGS = ["When", "After", "The capital of", "So", "Is there a", "One, two,", "go on and", "a drink to"]
CASES = [Case(f"{start} {name}", meta={"who": name}) for start in OPENINGS for name in ("Mary", "John")]
NEUTRAL = [tiny.CASES[0].prompt, "The capital of France is Paris, Rome, Italy. One, two, three"]


def direction(model, cases=CASES, **options):
    defaults = {"at": "last", "max_new_tokens": 2, "doses": []}
    return mechdx.run("direction", model, cases, progress=False, **defaults | options)


@pytest.fixture(scope="module")
def planted(words):
    """The names' embeddings differ along axis 0 alone, which the output head reads as Yes against No."""
    module = tiny.llama(initializer_range=0.02)
    embeddings, head = module.model.embed_tokens.weight.data, module.lm_head.weight.data
    embeddings[token(words, " Mary")] = embeddings[token(words, " John")]
    embeddings[token(words, " Mary"), 0], embeddings[token(words, " John"), 0] = 0.3, 0
    embeddings[[token(words, " Mary"), token(words, " John")], 1] = 0.3
    head[token(words, " Yes"), 0], head[token(words, " No"), 1] = 5, 2.5
    return mechdx.load(module, tokenizer=words)


def test_the_planted_direction_is_found_and_steers(planted):
    result = direction(planted)
    vector, summary = result.arrays["vector"].values, result.summary
    assert vector[0] / np.linalg.norm(vector) > 0.95 and summary["auroc"] == 1 and summary["groups"] == ["Mary", "John"]
    assert summary["add_shift"] > 0.9 and summary["project_shift"] > 0.9
    assert max(summary["random_add_shift"], summary["random_project_shift"]) < 0.4
    np.testing.assert_allclose(np.linalg.norm(result.arrays["random"], axis=1), summary["length"], rtol=1e-5)
    assert all(
        sample["steered"].startswith(" Yes") and sample["written"].startswith(" No") for sample in summary["samples"]
    )
    m = mechdx.patch(planted.edited(mechdx.Add(summary["site"], result.arrays["vector"])))
    assert m.tokenizer.decode(m.generate("So John", max_new_tokens=1, do_sample=False)[0, -1]) == " Yes"


def loss_by_hooks(module, ids, changes=()):
    """The mean loss of a passage's tokens after its first eight."""
    logits = oracle.logits(module, ids[:-1], changes, keep=len(ids) - 8)
    return float(torch.nn.functional.cross_entropy(logits, torch.tensor(ids[8:])))


def test_each_dose_has_its_effect_and_its_cost(planted, words):
    result = direction(planted, doses=[2, 0.02, 1], neutral_text=NEUTRAL, n_continuations=0)
    summary, by_dose = result.summary, result.arrays["by_dose"]
    assert by_dose["dose"].values.tolist() == [0, 0.02, 1, 2] and not by_dose.sel(dose=0).any()
    shift = by_dose.sel(measure="shift")
    np.testing.assert_allclose(shift.sel(dose=1), result.arrays["shift"].sel(edit="add")[:2], atol=1e-5)
    assert shift.sel(added="direction", dose=0.02) < 0.2 and summary["dose"] == 1
    for added, vector in (("direction", result.arrays["vector"]), ("random", result.arrays["random"][0])):
        changes = [(summary["layer"], "resid_post", lambda x, vector=vector: x + 2 * torch.tensor(vector.values))]
        costs = [
            loss_by_hooks(planted.module, ids, changes) - loss_by_hooks(planted.module, ids)
            for ids in map(words.encode, NEUTRAL)
        ]
        assert by_dose.sel(measure="added_loss", added=added, dose=2) == pytest.approx(np.mean(costs), abs=1e-4)
    assert summary["dose_loss"] == by_dose.sel(measure="added_loss", added="direction", dose=1) > 0.1
    assert (
        "the smallest that works is 1:" in result.finding and f"adds {summary['dose_loss']:.2f} nats" in result.finding
    )
    figure = result.plot("doses")
    assert [list(trace.y) for trace in figure.data] == by_dose.values.reshape(4, -1).tolist()
    assert [trace.yaxis for trace in figure.data] == [None, None, "y2", "y2"] and "nats" in str(figure.layout.yaxis2)
    go.Figure(figure.to_dict())  # validates it


def test_no_dose_is_named_that_does_not_work(planted):
    result = direction(planted, doses=[0.01], neutral_text=NEUTRAL[:1], layers=0, n_continuations=0)
    assert result.summary["dose"] is None and "No dose up to 0.01" in result.finding
    with pytest.raises(MechdxError, match="no paragraph of more than 8 tokens"):
        direction(planted, doses=[1], neutral_text=["So Tom"])


def test_added_loss_agrees_with_hooks_and_is_unknown_where_the_text_lacks_the_tokens(model, words):
    vector = torch.linspace(-1, 2, 32)
    variants = [[Scale("1.1", 1)], [Add("resid_post.1", vector, 3, at=-1)], [Scale("1.1", 0, at="subject")]]
    added = added_loss(model, variants, Journal())
    assert added.shape == (3, 12) and not added[0].any() and np.isnan(added[2]).all()
    ids = words.encode(files("mechdx").joinpath("data/neutral.txt").read_text())[:40]
    changes = [(1, "resid_post", lambda x: x + 3 * vector * (torch.arange(39) == 7)[:, None, None])]
    expected = loss_by_hooks(tiny.llama(), ids, changes) - loss_by_hooks(tiny.llama(), ids)
    assert added[1, 0] == pytest.approx(expected, abs=1e-4) and abs(expected) > 0.005


def test_only_the_fitting_cases_make_the_vector(model):
    result = direction(model, groups=["John", "Mary"])
    table, values = result.table, mechdx.activations(model, CASES, result.summary["site"], progress=False).values
    assert table.groupby(["group", "split"]).size()["Mary"].to_dict() == {"choose": 2, "fit": 4, "test": 2}
    john, mary = (values[(table["split"] == "fit") & (table["group"] == name)].mean(0) for name in ("John", "Mary"))
    np.testing.assert_allclose(result.arrays["vector"], john - mary, atol=1e-4)
    assert result.summary["layer"] == result.arrays["layer_shift"].idxmax()
    np.testing.assert_allclose(direction(model, CASES[::-1]).arrays["vector"], john - mary, atol=1e-4)


def test_copies_of_a_case_stay_on_one_side(model):
    table = direction(model, CASES * 2).table
    assert table["split"][:16].tolist() == table["split"][16:].tolist()
    one_baseline = [Case(case.prompt, corrupted="So Tom") for case in CASES]
    assert set(direction(model, one_baseline).table["split"]) == {"all"}
    replies = [Case("Is there a cat?", response=f" {case.prompt}", meta=case.meta) for case in CASES]
    assert set(direction(model, replies, groups="John, Mary").table["split"]) == {"fit", "choose", "test"}


def test_groups_come_from_labels_pairs_or_a_column(model):
    labelled = [replace(case, label=case.meta["who"] == "John") for case in CASES]
    assert direction(model, labelled).summary["groups"] == ["pass", "fail"]
    few = direction(model, tiny.WIDE)
    assert few.summary["groups"] == ["clean", "corrupted"] and "none could be held out" in few.caveats[0]
    assert (
        direction(model, [*CASES, Case("So Tom", meta={"who": "Tom"})], groups=["Mary", "John"]).summary["n_skipped"]
        == 1
    )
    for cases, options, message in [
        ([Case("So"), Case("When")], {}, "needs two groups"),
        (CASES, {"by": "woh"}, "Did you mean 'who'"),
        (CASES, {"by": "who", "groups": ["Mary", "Tom"]}, "which has 'Mary', 'John'"),
        (tiny.WIDE, {"at": 0}, "the same mean"),
    ]:
        with pytest.raises(MechdxError, match=message):
            direction(model, cases, **options)
