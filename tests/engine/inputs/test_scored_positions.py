"""A metric over several positions, and an answer's probability, against plain hooks."""

import re
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

import mechdx
from mechdx import Case, MechdxError
from tests.engine.analyzers.test_circuit import ends, split_forward
from tests.support import oracle, tiny
from tests.support.contract import PICTURED, assert_same_result
from tests.support.families import FAMILIES
from tests.support.helpers import analyze, token, trace
from tests.support.patching import COMPONENTS, NOISED, UNEQUAL

WORDS = tiny.tokenizer()
CLEAN = [7, 300, 41, 280, 99, 310, 12, 64, 333]
CORRUPTED = [7, 300, 42, 280, 99, 310, 12, 64, 333]
IDS = Case(CLEAN, {"token_ids": [50, 60]}, corrupted=CORRUPTED, spans={"middle": (5, 8)})
OTHER = Case(CLEAN[::-1], {"token_ids": [70, 80]}, corrupted=CORRUPTED[::-1], spans={"middle": (5, 7)})
"""It shares batches with `IDS`, and is scored on other tokens and positions."""
KEYS = {"causal_trace": {}, "attribution_patching": {"ig_steps": 2}, "path_patching": {}, "circuit": {"sizes": 9}}
BUILDERS = {"dense": tiny.llama, "mixture": lambda: FAMILIES["qwen3_moe"].build()[0], "hybrid": tiny.qwen3_5}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@cache
def loaded(kind):
    return mechdx.load(BUILDERS[kind](), tokenizer=WORDS), BUILDERS[kind]()


def entropy_of_next(logits, next_tokens):
    return logits.logsumexp(-1).sum() - logits.gather(-1, next_tokens[:, None])[-1, 0]


def next_logprobs(logits, positions):
    return logits.log_softmax(-1)[positions, [CLEAN[position + 1] for position in positions]]


def divergence(logits, clean):
    return torch.nn.functional.kl_div(logits.log_softmax(-1), clean.softmax(-1), reduction="batchmean")


METRICS = {
    "span": ({"metric": "logprob", "scored": "middle"}, lambda x, _: next_logprobs(x, [4, 5, 6]).mean()),
    "all": ({"metric": "logprob", "scored": "all"}, lambda x, _: next_logprobs(x, list(range(8))).mean()),
    "apart": ({"metric": "prob", "scored": [3, -3]}, lambda x, _: next_logprobs(x, [3, 6]).exp().mean()),
    "kl": ({"metric": "kl", "scored": "all"}, divergence),
    "function": (
        {"metric": entropy_of_next, "scored": range(4, 7)},
        lambda x, _: x[4:7].logsumexp(-1).sum() - x[6, CLEAN[7]],
    ),
    "prob": ({"metric": "prob"}, lambda x, _: x[8].softmax(-1)[50] * x[9].softmax(-1)[60]),
}
"""The options, and the same score from a run's logits at every position and the clean run's."""


class ByHooks:
    def __init__(self, kind, metric):
        self.model, self.twin = loaded(kind)
        self.options, self._score = METRICS[metric]
        forced = [50] if metric == "prob" else []
        self.clean, self.corrupted = CLEAN + forced, CORRUPTED + forced
        self.reference = oracle.logits(self.twin, self.clean, keep=99)
        self.effect = abs(self.run(self.clean) - self.run(self.corrupted))

    def score(self, logits):
        return self._score(logits, self.reference)

    def run(self, ids, changes=()):
        return float(self.score(oracle.logits(self.twin, ids, changes, keep=99)))

    def gradients(self, ids, component):
        kept = {}
        hooks = [oracle.hook(self.twin, i, component, lambda x, i=i: kept.setdefault(i, x)) for i in range(4)]
        logits = self.twin(torch.tensor([ids]), use_cache=False).logits[0]
        for hook in hooks:
            hook.remove()
        return torch.autograd.grad(self.score(logits), list(kept.values()))

    def ours(self, key, **options):
        return analyze(key, self.model, [IDS, OTHER], **self.options, **options)

    def assert_close(self, ours, expected):
        """Probabilities are tiny in a random model, so the tolerance is a share of the effect."""
        np.testing.assert_allclose(ours, expected, atol=1e-3 * self.effect, rtol=1e-4)


def grid(*quick):
    return pytest.mark.parametrize(
        ("kind", "metric"),
        [pair if pair in quick else slow(*pair) for pair in ((kind, name) for kind in BUILDERS for name in METRICS)],
    )


@grid(("dense", "span"), ("dense", "prob"))
@pytest.mark.parametrize("component", ["resid_pre", *map(slow, COMPONENTS[1:])])
def test_traces_agree_with_hooks(kind, metric, component):
    hooks = ByHooks(kind, metric)
    result = hooks.ours("causal_trace", component=component, by=None if component == "head" else "position")
    patcher = oracle.Patcher(
        hooks.twin, hooks.clean, hooks.corrupted, component, lambda x: float(hooks.score(x)), keep=99
    )
    patched = result.arrays["patched"][0]
    patched = patched if component == "head" else patched.dropna("position")
    oracle.assert_agrees(patched, patcher, tolerance=1e-3 * hooks.effect)
    assert all(check.passed for check in result.checks) and not any("plain path" in said for said in result.caveats)


@grid(("dense", "kl"))
def test_estimates_are_the_plain_gradient(kind, metric):
    hooks = ByHooks(kind, metric)
    arrays = hooks.ours("attribution_patching", component="attn_out", ig_steps=1).arrays.isel(case=0)
    clean, corrupted = (oracle.activations(hooks.twin, ids, "attn_out") for ids in (hooks.clean, hooks.corrupted))
    gradients = hooks.gradients(hooks.corrupted, "attn_out")
    expected = torch.stack([((clean[i] - corrupted[i]) * gradients[i]).sum((0, 2, 3)) for i in range(4)])
    ours = arrays["estimate"].dropna("position")
    hooks.assert_close(ours, expected[:, : ours.shape[1]])
    assert metric == "prob" or not expected[:, ours.shape[1] :].any(), "the positions left out cannot matter"
    exact = hooks.ours("causal_trace", component="attn_out", by="position").arrays["case_recovery"][0]
    assert arrays["exact_share"].count() >= 3
    np.testing.assert_allclose(arrays["exact_share"], exact.where(arrays["exact_share"].notnull()), atol=1e-3)


@grid(("dense", "apart"))
def test_paths_agree_with_hooks(kind, metric):
    hooks = ByHooks(kind, metric)
    patched = hooks.ours("path_patching", confirm="all").arrays["patched"][0].values
    clean, corrupted = (oracle.activations(hooks.twin, ids, "head") for ids in (hooks.clean, hooks.corrupted))
    expected = np.full(patched.shape, np.nan)
    for layer in clean:
        for head in range(clean[layer].shape[2]):
            held = {index: value.clone() for index, value in clean.items()}
            held[layer][:, :, head] = corrupted[layer][:, :, head]
            expected[layer, head] = hooks.run(hooks.clean, [(i, "head", lambda _, x=x: x) for i, x in held.items()])
    hooks.assert_close(patched, expected)
    assert np.nanmax(expected) - np.nanmin(expected) > 0.01 * hooks.effect


@pytest.mark.parametrize("metric", ["span", slow("kl"), slow("function")])
def test_with_no_mlps_the_screen_of_paths_is_exact(metric):
    module = tiny.llama()
    for layer in module.model.layers:
        layer.mlp.down_proj.weight.data.zero_()
    model = mechdx.load(module, tokenizer=WORDS)
    arrays = analyze("path_patching", model, [IDS], confirm=None, **METRICS[metric][0]).arrays
    np.testing.assert_allclose(arrays["estimate"], arrays["share"], atol=1e-3)
    assert abs(arrays["share"]).max() > 0.01


@grid(("dense", "function"))
def test_edges_into_the_logits_and_the_ends_of_a_circuit(kind, metric):
    hooks = ByHooks(kind, metric)
    arrays = analyze("circuit", hooks.model, [IDS], ig_steps=1, sizes=9, **hooks.options).arrays
    hooks.assert_close(arrays["patched"][0, ::2], [hooks.run(hooks.corrupted), hooks.run(hooks.clean)])
    gradient = hooks.gradients(hooks.corrupted if metric == "kl" else hooks.clean, "resid_post")[-1]
    clean, corrupted = (oracle.activations(hooks.twin, ids, "mlp_out") for ids in (hooks.clean, hooks.corrupted))
    ours = arrays["edge_score"].sel(receiver="logits", sender=[f"mlp {layer}" for layer in clean])
    hooks.assert_close(ours, [((clean[layer] - corrupted[layer]) * gradient).sum() for layer in clean])


@pytest.mark.slow
def test_a_circuit_is_scored_at_every_position():
    (model, twin), case = loaded("dense"), tiny.WIDE[0]
    arrays = analyze("circuit", model, [case], sizes=40, metric="logprob", scored="all").arrays
    edges = [np.argwhere(arrays["edge_score"].values == score)[0] for score in arrays["circuit"].values]
    kept = {(arrays["receiver"].values[receiver], arrays["sender"].values[sender]) for receiver, sender in edges}
    embedded, (_, corrupted), _ = ends(twin, WORDS, case)

    def mixed(receiver, outputs):
        return sum((outputs if (receiver, sender) in kept else corrupted)[sender] for sender in outputs)

    logits = twin.lm_head(twin.model.norm(mixed("logits", split_forward(twin, embedded[0], mixed)[1])))
    loss = torch.nn.functional.cross_entropy(logits[:-1], torch.tensor(WORDS.encode(case.prompt)[1:]))
    assert arrays["patched"].sel(size=40).item() == pytest.approx(-loss.item(), abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", BUILDERS)
@pytest.mark.parametrize(
    ("key", "options"),
    [
        *KEYS.items(),
        ("causal_trace", {"component": "head", "direction": "noising"}),
        ("causal_trace", {"component": "mlp_out", "by": "position", "window": 2}),
        ("path_patching", {"receivers": "3.0.k, 3.1.q"}),
    ],
)
def test_shortcuts_change_nothing_with_noise_or_unequal_lengths(kind, key, options):
    cases = [NOISED, tiny.WIDE[0], *([] if key == "circuit" else [UNEQUAL])]
    options = options | {"metric": "logprob", "scored": [-4, -2]}
    fast, plain = (analyze(key, loaded(kind)[0], cases, shortcuts=on, **options) for on in (True, False))
    assert set(fast.table["status"]) == {"ok"}
    assert_same_result(fast, plain)


@pytest.mark.slow
@pytest.mark.parametrize("runtime", [{"remote": "local"}, {"backend": "transformer_lens"}], ids=str)
def test_other_runtimes_give_the_same_numbers(runtime):
    if "backend" in runtime:
        pytest.importorskip("transformer_lens")
    model = mechdx.load(tiny.llama(), tokenizer=WORDS, **runtime)
    reasoned = Case("Tom gave", "Mary Ann", response="to John and Ann a", corrupted_response="to Mary and Ann a")
    cases = [IDS, replace(reasoned, spans={"middle": "Ann a"})]
    for key, options in KEYS.items():
        for metric in ("span", "kl", "prob", "function"):
            chosen = options | METRICS[metric][0] | ({"scored": [-3, -2]} if metric == "function" else {})
            ours, reference = (analyze(key, one, cases, **chosen) for one in (model, loaded("dense")[0]))
            assert set(ours.table["status"]) == {"ok"}
            assert_same_result(ours, reference)
            np.testing.assert_allclose(ours.arrays["effect"], reference.arrays["effect"], rtol=1e-2)


def test_a_span_is_scored_on_its_own_tokens():
    model, case = loaded("dense")[0], replace(tiny.CASES[0], expected=None, spans={"gift": "a drink"})
    result = trace(model, [case], metric="logprob", scored="gift", by="span")
    before = Case(case.prompt.removesuffix(" a drink to"), "a drink", corrupted=case.corrupted[: -len(" a drink to")])
    as_answer = trace(model, [before], metric="logprob", by="span")
    np.testing.assert_allclose(2 * result.arrays["effect"], as_answer.arrays["effect"], atol=1e-4)
    assert (result.table["scored_for"][0], result.table["scored_positions"][0]) == (" a drink", "10 to 11")
    assert "scored stretch" in result.finding and "last token" not in result.finding


def test_a_pair_of_unequal_length_is_scored_on_its_common_ending():
    model, twin = loaded("dense")
    logits = oracle.logits(twin, WORDS.encode(UNEQUAL.corrupted), keep=3).log_softmax(-1)
    expected = (logits[0, token(WORDS, " drink")] + logits[1, token(WORDS, " to")]).item() / 2
    result = trace(model, [UNEQUAL], metric="logprob", scored=[-3, -2], layers=0)
    assert result.summary["corrupted"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
def test_a_mediums_tokens_are_not_predicted(vlm):
    model, twin, _ = vlm
    pair = mechdx.analyzers.CausalTrace(metric="logprob", scored="all").pair(model, PICTURED)
    ids, image = pair.clean.ids, pair.clean.media["image"]
    logprobs = oracle.logits(twin, model.inputs([pair.clean]), keep=len(ids)).log_softmax(-1)
    expected = np.mean([logprobs[at, ids[at + 1]] for at in range(len(ids) - 1) if not {at, at + 1} & set(image)])
    assert trace(model, [PICTURED], metric="logprob", scored="all").summary["clean"] == pytest.approx(
        expected, abs=1e-4
    )


@pytest.mark.slow
def test_attention_edits_follow_the_probability_of_the_whole_answer():
    hooks = ByHooks("dense", "prob")
    ours, logged = (analyze("attention_knockout", hooks.model, [IDS], metric=name) for name in ("prob", "logprob"))
    assert ours.summary["clean"] == pytest.approx(hooks.run(hooks.clean), rel=1e-3)
    np.testing.assert_allclose(ours.arrays["edited"], np.exp(logged.arrays["edited"]), rtol=1e-3)


def test_a_checkpoint_tells_ids_and_positions_apart(tmp_path):
    def resumed(case, **options):
        result = trace(loaded("dense")[0], [case], metric=entropy_of_next, layers=1, checkpoint=tmp_path, **options)
        return result.about["calls"].get("resumed_jobs", 0)

    assert [resumed(IDS, scored=[4, 6]), resumed(IDS, scored=np.array([4, 6]))] == [0, 1]
    assert resumed(IDS, scored=[4, 5, 6]) == resumed(replace(IDS, prompt=[8, *CLEAN[1:]]), scored=[4, 6]) == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scored": "all"}, "Choose metric='logprob'"),
        ({"scored": [], "metric": "kl"}, "is empty"),
        ({"scored": True, "metric": "kl"}, "scored"),
        ({"scored": [1.5], "metric": "kl"}, "scored"),
        ({"scored": "all", "metric": "prob", "target": "gold"}, "Leave one of them out"),
        ({"metric": entropy_of_next}, "only with `scored`"),
    ],
)
def test_options_that_mean_nothing_are_refused(options, message):
    with pytest.raises(MechdxError, match=message):
        mechdx.analyzers.CausalTrace(**options)


@pytest.mark.parametrize(
    ("case", "scored", "metric", "message"),
    [
        (IDS, "midle", "kl", "no span 'midle'.*middle"),
        (IDS, [9], "kl", "no position 9"),
        (IDS, -1, "prob", "no token of text follows"),
        (IDS, "all", lambda logits: logits[0, -1, 5], r"\[position, vocab\]"),
        (IDS, "all", lambda logits: logits[:, 5], "9 numbers"),
        (UNEQUAL, "all", "kl", "only their common ending"),
    ],
)
def test_a_case_that_cannot_be_scored_says_why(case, scored, metric, message):
    assert re.search(message, trace(loaded("dense")[0], [case], scored=scored, metric=metric).table["reason"][0])
