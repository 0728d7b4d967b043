"""Replies that share a prefix, or that join a running batch, against the same replies written one at a time."""

import dataclasses

import pytest
import torch
from numpy.testing import assert_allclose

import mechdx
from mechdx import Ablate, Add, Attend, Case
from mechdx.core.journal import Journal
from mechdx.engine import generation
from mechdx.engine.generation import Decoding, Request, generate
from mechdx.engine.worker.decoding import joining
from tests.support import oracle, tiny
from tests.support.families import FAMILIES
from tests.support.family_inputs import PAIRS
from tests.support.watching import WeightUses

HEADERS = ["The capital of France is Paris. One, two, three: go on", "Is there a cat or dog in this picture? Yes"]
ENDS = [" and count to ten", " and count to ten. So", " and count", " Tom", " Mary gave a drink to"]
CASES = [Case(header + end, spans={"it": end.split()[-1]}) for end in ENDS for header in HEADERS]
CASES += [Case(HEADERS[0], spans={"it": "France"}), Case("When Mary and John went to the store", spans={"it": "John"})]
SAMPLING = Decoding(max_new_tokens=4, temperature=1.0)


@pytest.fixture(autouse=True)
def cheap_passes(monkeypatch):
    """Make a pass cost as much as 4 tokens, so that these short prefixes are worth sharing."""
    monkeypatch.setattr("mechdx.engine.base.CPU_BATCH_TOKENS", 48)


def assert_as_alone(model, cases, decoding=SAMPLING):
    """Return the replies, the journal and the number of prompts that went on from a prefix."""
    requests = [Request(model.encoder.encode_case(case), [seed]) for seed, case in enumerate(cases)]
    alone = [generate(model, [request], decoding, Journal())[0][0] for request in requests]
    continued, job, journal = [], generation._job, Journal()

    def watched(*args):
        batch, order = job(*args)
        continued.extend(prefix for group in batch["groups"] if group["rows"] for prefix in group["continues"])
        return batch, order

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(generation, "_job", watched)
        together = [reply for (reply,) in generate(model, requests, decoding, journal)]
    for ours, expected in zip(together, alone, strict=True):
        assert ours.ids == expected.ids
        assert_allclose(ours.logprobs, expected.logprobs, atol=2e-4)
    return together, journal, len(continued)


def test_each_prefix_is_computed_once(family, words):
    model, twin = family
    replies, journal, n_continued = assert_as_alone(model, CASES)
    assert n_continued >= 10 and not journal.caveats and journal.checks["shared_prefix"].passed
    for case, reply in zip(CASES, replies, strict=True):
        logits = oracle.logits(twin, words.encode(case.prompt) + reply.ids[:-1], keep=len(reply.ids))
        assert_allclose(reply.logprobs, logits.log_softmax(-1)[range(len(reply.ids)), reply.ids], atol=2e-4)


VECTOR = 3 * torch.linspace(-1, 1, 32)
EDITS = {
    "at the prompt's end": [Add("resid_pre.1", VECTOR, at=[-3, -1]), Ablate("1.1", on="generated")],
    "at a span": [Add("resid_pre.1", VECTOR, at="it")],
    "attention to a span": [Attend("it", 5)],
    "a template's means": [Ablate("mlp_out.1", "mean", over=[" So So" + CASES[4].prompt])],
}


@pytest.mark.parametrize("edits", EDITS.values(), ids=EDITS)
def test_a_prefix_ends_where_the_edits_differ(model, edits, monkeypatch):
    monkeypatch.setattr(generation, "_MAX_ROWS", 8)
    assert assert_as_alone(model.edited(*edits), CASES)[2] >= 4


def test_replies_join_as_others_end(words, monkeypatch):
    monkeypatch.setattr(generation, "_MAX_ROWS", 3)
    monkeypatch.setattr("mechdx.engine.worker.decoding.sampling.SPARE", 2)
    module = tiny.qwen3_5()
    module.generation_config.eos_token_id = list(range(0, 512, 4))
    model = mechdx.load(module, tokenizer=words)
    joins = []

    def watched(layout, parts, spare):
        joins.append([len(rows) for _, rows, _ in parts])
        return joining.joined(layout, parts, spare)

    monkeypatch.setattr("mechdx.engine.worker.decoding.sampling.joined", watched)
    replies, journal, _ = assert_as_alone(model, CASES, dataclasses.replace(SAMPLING, max_new_tokens=10))
    lengths = [len(reply.ids) for reply in replies]
    assert max(lengths) >= min(lengths) + 4 and not journal.caveats
    assert max(map(sum, joins)) == 3 and sum(len(sizes) > 1 for sizes in joins) > 2


def test_questions_share_their_photo():
    module, processor = tiny.vlm()
    model = mechdx.load(module, tokenizer=processor)
    cases = [Case(end, image=tiny.picture(seed)) for end in ENDS[:3] for seed in (0, 1)]
    with WeightUses([module.model.vision_model.embeddings.patch_embedding.weight]) as uses:
        assert assert_as_alone(model, cases)[2] == 6
    assert uses.rows == 3, "each photo once, and the plain forward that the check compares with"


def test_a_wrong_prefix_is_caught_and_gone_round(words, monkeypatch):
    positions = joining._joined_positions
    monkeypatch.setattr(joining, "_joined_positions", lambda parts: positions([(*part[:2], 0) for part in parts]))
    _, journal, n_continued = assert_as_alone(mechdx.load(tiny.llama(), tokenizer=words), CASES[:6])
    assert not n_continued and "Each prompt was computed whole" in journal.caveats[0]


def test_wrongly_joined_rows_are_caught_and_gone_round(words, monkeypatch):
    cache = joining.joined_cache
    monkeypatch.setattr(joining, "joined_cache", lambda parts, *sizes: cache(parts[::-1], *sizes))
    _, journal, n_continued = assert_as_alone(mechdx.load(tiny.llama(), tokenizer=words), CASES[:6])
    assert not n_continued and "No reply joined a running batch" in journal.caveats[0]


def test_a_hook_sees_whole_prompts(words):
    module = tiny.llama()

    def steer_long_prompts(_, args, output):
        return output + VECTOR * (output.shape[1] > 15)

    module.model.layers[1].register_forward_hook(steer_long_prompts)
    cases = [Case(HEADERS[0] + end) for end in (" and count to ten", " Mary gave a drink")]
    assert not assert_as_alone(mechdx.load(module, tokenizer=words), cases)[2]


def test_longrope_shares_no_prefix_of_a_long_prompt(words):
    factors = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "factor": 2.0}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 64, **factors}
    model = mechdx.load(tiny.llama(rope_parameters=rope), tokenizer=words)
    long = [Case(" So" * 60 + end * 6) for end in (" Tom", " Mary")]
    assert assert_as_alone(model, [*CASES[:4:2], *long])[2] == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "medium"), [(name, medium) for name, family in FAMILIES.items() for medium in family.media or ["text"]]
)
def test_every_family(name, medium):
    module, processor = FAMILIES[name].build()
    model = mechdx.load(module, tokenizer=processor)
    media = [{}] if medium == "text" else [{medium: item} for item in PAIRS[medium]]
    cases = [Case(HEADERS[0] + end, **items) for end in ENDS[:4] for items in media]
    _, journal, n_continued = assert_as_alone(model, cases)
    if name not in ("instructblip", "llama4"):  # one returns no cache, and the other scales queries from position 8
        assert n_continued == len(cases) and not journal.caveats


def test_the_code_travels_to_a_server(words):
    remote = mechdx.load(tiny.llama(), tokenizer=words, remote="local").edited(*EDITS["at a span"])
    _, journal, n_continued = assert_as_alone(remote, CASES[:5:2])
    assert n_continued == 3 and not journal.caveats
