"""Replies from a local model: batched, seeded one by one, and with the reason why each stopped."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, Literal

from mechdx.core.journal import Journal
from mechdx.core.reply import Reply
from mechdx.engine.inputs.attended_spans import note_absent
from mechdx.engine.inputs.encoded import Encoded
from mechdx.engine.job_types import JobOptions
from mechdx.engine.jobs import HALVED, OutOfMemory, in_jobs

if TYPE_CHECKING:
    from mechdx.engine.checked_model import CheckedModel
    from mechdx.engine.worker.decoding.types import StepSettings, WritingBatch, WrittenReply


Batch = list[tuple[int, int]]
"""For each row, the index of its request and its seed."""

_MAX_ROWS = 128
_MAX_PADDING = 2.0
"""A batch's longest prompt is at most this many times its shortest, beyond a few tokens."""


@dataclass(frozen=True, kw_only=True)
class Decoding:
    """How tokens are chosen. The raw logits are used: a checkpoint's own top-k or repetition penalty is not applied."""

    max_new_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    top: int = 0
    """How many of the likeliest tokens to keep at each step."""
    endless: bool = False
    """Whether to write on through end tokens."""
    alpha: float = 0.0
    beta: float = 0.0
    """With `alpha`, how a contrast is weighed; see `worker.decoding.sampling.contrasted`."""


@dataclass(frozen=True)
class Request:
    """A prompt to write replies to."""

    prompt: Encoded
    seeds: Sequence[int] = (0,)
    """One for each reply wanted. They share one pass over the prompt."""
    contrast: Encoded | None = None
    """The same tokens with other media, to decode against."""


def generate(
    model: CheckedModel, requests: Sequence[Request], decoding: Decoding, journal: Journal, weight: float = 1.0
) -> list[list[Reply]]:
    """Return each request's replies, one for each seed. `weight` is how much of the progress bar a request is."""
    replies: list[list[Reply]] = [[] for _ in requests]
    by_kind: dict[Any, list[int]] = {}
    note_absent(model.encoder.attended, (request.prompt for request in requests), journal, decoding.max_new_tokens)
    for index, request in enumerate(requests):
        if room(model, request.prompt, decoding.max_new_tokens):
            by_kind.setdefault((*_batch_kind(request.prompt), request.contrast is None), []).append(index)
        else:
            replies[index] = [Reply("", "context") for _ in request.seeds]
    for indices in by_kind.values():
        if model.encoder.attended:
            for caveat in model.caveats:
                journal.caveat(caveat)
        shortcuts = model.checks.before_generation(requests[indices[0]].prompt, journal)
        settings = {**asdict(decoding), **stepping(model, shortcuts)}
        if decoding.endless:
            settings["ends"] = []
        batches = list(_batches(model, requests, indices, decoding.max_new_tokens, "padded_steps" in shortcuts))
        for index, written in _written(
            model, requests, batches, settings, journal, weight * len(indices) / len(batches)
        ):
            replies[index].append(as_reply(model, requests[index].prompt, written, decoding.max_new_tokens))
    if replies:
        journal.count({"replies": sum(map(len, replies))})
    return replies


def _batch_kind(prompt: Encoded) -> tuple[Any, ...]:
    """Return what prompts need to have in common to share a batch. Only the prompt's own text is padded."""
    if prompt.source is None and prompt.answer_at is None:
        return tuple(prompt.tensors)
    shapes = [(name, tensor.shape) for name, tensor in (prompt.source or prompt).tensors.items()]
    return (len(prompt), *shapes)


def _n_tokens(prompt: Encoded) -> int:
    return sum(map(len, prompt.all_ids))


def _written(
    model: CheckedModel,
    requests: Sequence[Request],
    batches: list[Batch],
    settings: JobOptions,
    journal: Journal,
    weight: float,
) -> Iterator[tuple[int, WrittenReply]]:
    """Yield the index of each row's request, and what the model wrote there.

    To `in_jobs` a batch is one case, which it cannot divide. So if a single batch does not fit in memory, it and the
    later ones are halved here, where their prompts can be padded anew.
    """
    from mechdx.engine.worker.decoding.sampling import write

    while batches:
        jobs = [_job(model, requests, batch, settings["max_new_tokens"]) for batch in batches]
        try:
            for _, out in in_jobs(model, write, jobs, settings, journal, weight):
                for written in out["cases"]:
                    yield from zip((index for index, _ in batches.pop(0)), written, strict=True)
        except OutOfMemory:
            size = len(batches[0]) // 2
            if not size:
                raise
            batches = [batch[start : start + size] for batch in batches for start in range(0, len(batch), size)]
            weight *= len(jobs) / len(batches)
            journal.caveat(HALVED)


def beam_replies(
    model: CheckedModel, prompt: Encoded, max_new_tokens: int, search: JobOptions, journal: Journal, weight: float
) -> tuple[list[Reply], list[int]]:
    """Return the replies by plain beam search and by OPERA, whose options `search` holds; and OPERA's rollbacks."""
    from mechdx.engine.worker.decoding.opera import decode

    settings = {**search, **stepping(model, model.checks.before_generation(prompt, journal))}
    job = {
        "inputs": model.inputs([prompt]),
        "image": prompt.media["image"],
        "room": room(model, prompt, max_new_tokens),
    }
    ((_, out),) = in_jobs(model, decode, [job], settings, journal, weight)
    journal.count({"replies": 2})
    return [as_reply(model, prompt, written, max_new_tokens) for written in out["cases"][0]], out["cases"][0][1][
        "rollbacks"
    ]


def stepping(model: CheckedModel, shortcuts: Sequence[str]) -> StepSettings:
    """Return the settings that any decoder needs. Media placeholders are banned: no later pass could take one."""
    banned = sorted(set(model.encoder.rules.tokens.values())) if model.encoder.rules else []
    banned = [token for token in banned if 0 <= token < model.layout["vocabulary"]]
    ends = [] if model.stack_kind.gives_one_answer else model.end_tokens
    return {"cached": "cached_steps" in shortcuts, "ends": ends, "banned": banned}


def room(model: CheckedModel, prompt: Encoded, max_new_tokens: int) -> int:
    """Return how many tokens may be written after a prompt, within the limit and the model's context."""
    if model.stack_kind.gives_one_answer:
        return 1
    return max(0, min(max_new_tokens, (model.encoder.context or 2**31) - len(prompt)))


def as_reply(model: CheckedModel, prompt: Encoded, written: WrittenReply, max_new_tokens: int) -> Reply:
    """Return what the worker wrote as a reply, with its text and the reason why it stopped."""
    cut: Literal["length", "context"] = "length" if len(written["ids"]) >= max_new_tokens else "context"
    text = model.encoder.text_after(prompt, written["ids"])
    top = [list(zip(model.encoder.words(tokens), values, strict=True)) for tokens, values in written.get("top", ())]
    ended = written["ended"] or model.stack_kind.gives_one_answer
    return Reply(text, "stop" if ended else cut, written["ids"], written.get("logprobs", []), top=top)


def _batches(
    model: CheckedModel, requests: Sequence[Request], indices: list[int], max_new_tokens: int, padding: bool
) -> Iterator[Batch]:
    """Yield batches with prompts of like length together, each as large as the memory budget holds."""
    settings = model.settings()
    context = model.encoder.context or 2**31
    sizes = settings["bytes"]
    batch: Batch = []
    for index in sorted(indices, key=lambda index: _n_tokens(requests[index].prompt)):
        length = _n_tokens(requests[index].prompt)
        row_bytes = (length + max_new_tokens) * sizes["stored"] // 2 + length * sizes["token"] + sizes["logits"]
        max_rows = min(_MAX_ROWS, max(1, (settings["store_bytes"] + settings["batch_bytes"]) // row_bytes))
        if batch:
            shortest = _n_tokens(requests[batch[0][0]].prompt)
            # Padding counts towards the context in some models, so a prompt near its end keeps to its own length.
            fits = shortest == length or (length <= _MAX_PADDING * shortest + 16 and length + max_new_tokens <= context)
            if not (padding and fits):
                yield batch
                batch = []
        for seed in requests[index].seeds:
            if len(batch) >= max_rows:
                yield batch
                batch = []
            batch.append((index, seed))
    if batch:
        yield batch


def _job(model: CheckedModel, requests: Sequence[Request], batch: Batch, max_new_tokens: int) -> WritingBatch:
    """Return a batch as `worker.decoding.sampling.write` takes it."""
    order = list(dict.fromkeys(index for index, _ in batch))
    prompts = [requests[index].prompt for index in order]
    contrasts = [contrast for index in order if (contrast := requests[index].contrast)]
    return {
        "inputs": [model.inputs(side) for side in (prompts, contrasts) if side],
        "rows": [order.index(index) for index, _ in batch],
        "seeds": [seed for _, seed in batch],
        "room": [room(model, requests[index].prompt, max_new_tokens) for index, _ in batch],
        "work": (math.inf, []),  # each batch is saved on its own
    }
