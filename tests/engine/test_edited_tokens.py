"""An edit's `at` on every path of an edited model, against plain hooks."""

import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import mechdx
from mechdx import Ablate, Add, Apply, Attend, Case, MechdxError, Project, Scale
from mechdx.core.journal import Journal
from mechdx.engine.inputs.answer_tokens import Scoring
from mechdx.engine.inputs.pairs import alone
from mechdx.engine.sweeps import Sweep
from tests.engine.test_attend import masked, plain_logits
from tests.support import oracle, tiny
from tests.support.contract import PICTURED
from tests.support.families import FAMILIES
from tests.support.helpers import analyze, token, trace
from tests.support.patching import UNEQUAL, logits_of
from tests.support.paths import STORED

LONG = replace(tiny.CASES[0], spans={"it": "and John went"})
SHORT = replace(tiny.SHORT, spans={"it": "Tom and"})
"""Ten tokens, of which "it" is 3 and 4."""
VECTOR = torch.linspace(-1, 2, 32)
BASIS = torch.stack([VECTOR, VECTOR.square(), VECTOR.cos()])
CLOSE = {"atol": 1e-4, "rtol": 0}
pytestmark = pytest.mark.filterwarnings("error:Some inputs have no")


def only_at(positions, change):
    """A hook's change, made at those of some positions that a pass has."""

    def write(x):
        chosen = [position for position in positions if position < x.shape[1]]
        x[:, chosen] = change(x[:, chosen])
        return x

    return write


def pushed(x):
    return x + 3 * VECTOR


def without_basis(x):
    return x - x @ torch.linalg.pinv(BASIS) @ BASIS


@pytest.fixture(scope="module", params=["llama", "qwen3_moe", "qwen3_5"])
def kind(request, words):
    """A dense, a mixture and a hybrid model, each beside a twin for hooks."""
    build = tiny.TEXT_MODELS.get(request.param) or (lambda: FAMILIES[request.param].build()[0])
    return mechdx.load(build(), tokenizer=words), build()


def test_every_edit_takes_it_in_a_padded_batch_and_in_cached_steps(kind, words):
    model, twin = kind
    edited = model.edited(
        Add("resid_pre.1", VECTOR, 3, at=-1),
        Scale("attn_out.1", -2, at="it"),
        Ablate("heads.2", at=[1, -3]),
        Project("resid_post.2", BASIS, at=slice(-3, 13)),
        Apply("resid_post.0", torch.tanh, at=slice(11, None)),
    )
    changes = [
        (1, "resid_pre", only_at([9], pushed)),
        (1, "attn_out", only_at([3, 4], lambda x: -2 * x)),
        (2, "head", only_at([1, 7], torch.zeros_like)),
        (2, "resid_post", only_at(range(7, 13), without_basis)),
        (0, "resid_post", only_at(range(11, 99), torch.tanh)),
    ]
    reply = edited.replies([LONG, SHORT], max_new_tokens=5)[1][0]
    ids = words.encode(SHORT.prompt) + reply.ids[:-1]
    forced = oracle.logits(twin, ids, changes, keep=5).log_softmax(-1)
    assert forced.argmax(-1).tolist() == reply.ids
    assert_close(torch.tensor(reply.logprobs), forced.amax(-1), **CLOSE)
    for left_out in range(len(changes)):
        fewer = oracle.logits(twin, ids, changes[:left_out] + changes[left_out + 1 :], keep=5).log_softmax(-1)
        assert (fewer.amax(-1) - forced.amax(-1)).abs().max() > 1e-3, "this edit does not show"
    written = mechdx.patch(edited).generate([LONG, SHORT], max_new_tokens=5, do_sample=False, eos_token_id=None)
    assert written[1, -5:].tolist() == reply.ids

    case = replace(SHORT, response=" the park the")
    expected = oracle.logits(twin, words.encode(case.prompt + case.response), changes)
    assert_close(logits_of(edited, [LONG, case])[1], expected, **CLOSE)


def test_sweeps_and_gradients_place_it_in_each_run_of_an_unequal_pair(kind, words):
    """The prompts have 14 and 16 tokens and differ from position 9, so -7 is in the prefix that they share."""
    model, twin = kind
    edited = model.edited(Add("resid_pre.1", VECTOR, 3, at=-7), Apply("resid_post.1", torch.tanh, at="it"))
    case = replace(UNEQUAL, spans={"it": "a drink"})
    clean, corrupted = words.encode(case.prompt), words.encode(case.corrupted)
    clean_edits, corrupted_edits = (
        [(1, "resid_pre", only_at([n - 7], pushed)), (1, "resid_post", only_at([n - 3, n - 2], torch.tanh))]
        for n in (len(clean), len(corrupted))
    )
    margin = oracle.margin(token(words, " Mary"), token(words, " John"))
    stored = {}
    reading = [(2, "resid_pre", lambda x: stored.setdefault("clean", x).clone())]
    clean_margin = margin(oracle.logits(twin, clean, clean_edits + reading))

    def patched(position, share=1.0):
        donor = stored["clean"][:, position]
        patch = only_at([position if position < 9 else position + 2], lambda x: x + share * (donor - x))
        return margin(oracle.logits(twin, corrupted, [*corrupted_edits, (2, "resid_pre", patch)]))

    arrays = trace(edited, [case], layers=[2], by="position").arrays
    positions = [6, 7, 8, 11, 13]
    np.testing.assert_allclose([arrays["clean"][0], arrays["corrupted"][0]], [clean_margin, patched(0)], atol=1e-3)
    np.testing.assert_allclose(arrays["patched"][0, 0, positions], list(map(patched, positions)), atol=1e-3)
    assert abs(patched(7) - patched(0)) > 0.01

    options = {"component": "resid_pre", "by": "position", "layers": [2], "ig_steps": 1}
    estimate = analyze("attribution_patching", edited, [case], **options).arrays["estimate"][0, 0, positions]
    slopes = [(patched(position, 1e-3) - patched(position, -1e-3)) / 2e-3 for position in positions]
    np.testing.assert_allclose(estimate, slopes, atol=0.02, rtol=0.02)


def test_rows_that_reuse_a_prefix_meet_it(model, words):
    edited = model.edited(Add("resid_pre.1", VECTOR, 3, at=[2, -2]))
    always = [(1, "resid_pre", only_at([2, 12], pushed))]
    twin, margin = tiny.llama(), oracle.margin(token(words, " Mary"), token(words, " John"))
    patcher = oracle.Patcher(twin, words.encode(LONG.prompt), words.encode(LONG.corrupted), "mlp_out", margin, always)
    reading = [(layer, "mlp_out", lambda x, i=layer: patcher.stored[i].copy_(x)) for layer in range(4)]
    oracle.logits(twin, words.encode(LONG.prompt), always + reading)
    result = trace(edited, [LONG], component="mlp_out", by="position")
    assert all(check.passed for check in result.checks)
    oracle.assert_agrees(result.arrays["patched"][0], patcher, sites=8)


def test_a_source_models_span_is_found_too(model, words):
    source = model.edited(Add("resid_pre.1", VECTOR, 3, at="it"))
    logits = oracle.logits(tiny.llama(), words.encode(SHORT.prompt), [(1, "resid_pre", only_at([3, 4], pushed))])
    margin = oracle.margin(token(words, " Mary"), token(words, " Tom"))
    result = trace(model, [replace(SHORT, corrupted=None)], source_model=source, layers=[3], by="all")
    assert result.arrays["clean"][0] == pytest.approx(margin(logits), abs=1e-4)


def test_invokes_token_ids_and_beams(model, words):
    edited, ids = model.edited(Add("resid_pre.1", VECTOR, 3, at=[1, -2])), words.encode(SHORT.prompt)
    expected = oracle.logits(tiny.llama(), ids, [(1, "resid_pre", only_at([1, 8], pushed))])
    m = mechdx.patch(edited)
    with m.trace() as tracer:
        with tracer.invoke(LONG.prompt):
            pass
        with tracer.invoke(SHORT.prompt):
            logits = m.logits[:, -8:].save()
    assert_close(logits[0].detach(), expected, **CLOSE)
    right_padded = {"input_ids": torch.tensor([[*ids, 1, 1]]), "attention_mask": torch.tensor([[1] * 10 + [0, 0]])}
    assert_close(logits_of(edited, right_padded)[0, :-2], expected[2:], **CLOSE)
    options = {"num_beams": 2, "max_new_tokens": 3, "eos_token_id": None}
    one_by_one = [m.generate(case, **options)[0, -3:].tolist() for case in (LONG, SHORT)]
    assert m.generate([LONG, SHORT], **options)[:, -3:].tolist() == one_by_one


def test_it_chooses_who_attends(model, words):
    twin = masked(tiny.llama(), [3, 4], 9, readers=slice(6, 10, 3))
    expected = plain_logits(twin, words.encode(SHORT.prompt + " the park"))
    edited = model.edited(Attend("it", 9, at=[6, -1]))
    assert_close(logits_of(edited, [LONG, replace(SHORT, response=" the park")])[1], expected, **CLOSE)


def test_a_medium(vlm):
    model, twin, _ = vlm
    encoded = model.encoder.encode_case(PICTURED)
    changes = [(1, "resid_pre", only_at(encoded.media["image"], pushed))]
    expected = oracle.logits(twin, model.inputs([encoded]), changes)
    longer = replace(PICTURED, prompt="Is there a cat or dog in this picture?")
    edited = model.edited(Add("resid_pre.1", VECTOR, 3, at="image"))
    assert_close(logits_of(edited, [longer, PICTURED])[1], expected, **CLOSE)


def test_a_sweeps_own_edits_take_positions_from_the_start(model, words):
    ids, answer = words.encode(SHORT.prompt), token(words, " Mary")
    scoring = Scoring({"metric": "lean", "scored": 1, "tokens": [answer], "weights": [1.0]})
    pair = alone(model.encoder.encode_case(SHORT), scoring)

    def swept(edit):
        return next(Sweep(direction="clean").run(model, [(pair, [(edit,)])], Journal())).patched[0]

    expected = oracle.logits(tiny.llama(), ids, [(1, "resid_post", only_at([6, 7], pushed))])[-1].softmax(-1)[answer]
    assert swept(Add("resid_post.1", VECTOR, 3, at=slice(6, 8))) == pytest.approx(float(expected), rel=1e-3)
    for edit in (Ablate("1.1", at=-1), Ablate("1.1", at="it"), Ablate("1.1", on="prompt"), Apply("1.1", abs)):
        with pytest.raises(MechdxError, match="A sweep cannot try"):
            swept(edit)


def test_tokens_that_an_input_lacks_never_pass_in_silence(model, words):
    for at, on, lacking in [
        ("ti", "both", "no span 'ti'"),
        (10, "both", "no token at 10"),
        ([2, -11], "both", "no token at some of"),
        ("it", "generated", "no generated token in 'it'"),
    ]:
        with pytest.warns(UserWarning, match=lacking):
            logits_of(model.edited(Ablate("1.1", at=at, on=on)), [LONG, SHORT])
    edited = model.edited(Ablate("1.1", at="ti"))
    for key in ("causal_trace", "attribution_patching"):
        with pytest.warns(UserWarning, match="no span 'ti'"):
            result = analyze(key, edited, [SHORT], layers=[3])
        assert any("no span 'ti'" in caveat for caveat in result.caveats)
    with pytest.warns(UserWarning, match="no span 'ti'"):
        logits_of(edited, words(SHORT.prompt, return_tensors="pt"))
    late = model.edited(Ablate("1.1", at=11))
    with pytest.warns(UserWarning, match="no token at 11"):
        late.replies([SHORT], max_new_tokens=1)
    with warnings.catch_warnings(action="error"):
        late.replies([SHORT], max_new_tokens=3)
    with pytest.raises(MechdxError, match="among invokes"):  # noqa: SIM117
        with mechdx.patch(model.edited(Ablate("1.1", at="it"))).trace() as tracer:
            with tracer.invoke(SHORT):
                pass


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"at": "last"}, "at=-1"),
        ({"at": []}, "empty"),
        ({"at": slice(-3, 0)}, "empty"),
        ({"at": slice(0, 8, 2)}, "no step"),
        ({"at": 1.5}, "`at` is a position"),
        ({"at": np.array([True, False])}, "`at` is a position"),
        ({"at": -1, "on": "generated"}, "touches nothing"),
        ({"at": "image"}, "takes no image"),
    ],
)
def test_mistakes(model, options, message):
    with pytest.raises(MechdxError, match=message):
        model.edited(Ablate("1.1", **options))


def test_version_3_of_the_stored_form(tmp_path):
    edits = [
        Scale("heads.1.1", 2, at=np.int64(-1)),
        Ablate("mlp_out", at=range(1, 4)),
        Add("neurons.0.3", 1.5, at=slice(-1, None)),
        Project("heads.2.0", np.eye(8)[:2], at="subject", on="prompt"),
        Attend("subject", 4, at=-1),
    ]
    assert mechdx.read_edits(STORED / "edits-v3.json") == edits
    path = mechdx.save_edits(edits, tmp_path / "edits.json")
    assert mechdx.read_edits(path) == edits
    assert len({*edits, *(replace(edit, at=None) for edit in edits)}) == 10


def test_a_mean_is_written_at_its_tokens_alone(model):
    others = [Case(tiny.CASES[1].prompt), Case(LONG.corrupted)]
    everywhere, last = (model.edited(Ablate("1.1", "mean", others, at=at)) for at in (None, -1))
    values = [mechdx.activations(one, [LONG], "1.1", "all", progress=False)[0] for one in (model, everywhere, last)]
    np.testing.assert_array_equal(values[2], np.concatenate([values[0][:-1], values[1][-1:]]))
    assert abs(values[0][-1] - values[1][-1]).max() > 0.01
