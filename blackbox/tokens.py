"""A service's log-probabilities, as tokens that spell the reply's text."""

import codecs
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

from mechdx.core.reply import Reply

PLACEHOLDER = -9999.0
"""OpenAI's value for a token that is not among the 20 likeliest."""

_END = re.compile(r"<[|｜].*[|｜]>|</s>|<eos>|<end_of_turn>")
_BYTE = re.compile(r"<0x([0-9A-F]{2})>")


class Step(NamedTuple):
    token: str
    raw: Sequence[int] | None
    logprob: float | None
    top: list[tuple[str, float | None]]


def with_steps(reply: Reply, steps: list[Step], top: int) -> Reply:
    """The reply with those steps that wrote its text: not its thoughts, nor the token that ended it."""
    if not steps or not reply.text.strip():
        return reply
    if _END.fullmatch(steps[-1].token) and not reply.text.endswith(steps[-1].token):
        steps = steps[:-1]
    if not (spelled := _spelled(reply, _pieces(steps, "▁")) or _spelled(reply, _pieces(steps, " "))):
        note = "Some log-probabilities were left out, because their tokens do not spell the reply."
        return replace(reply, notes=[*reply.notes, note])

    notes, logprobs, tops = [], [], []
    for step in (steps[at] for at in spelled):
        known = sorted(((token, p) for token, p in step.top if p is not None and p > PLACEHOLDER), key=lambda t: -t[1])
        tops.append(known[:top])
        if step.logprob is not None and step.logprob > PLACEHOLDER:
            logprobs.append(step.logprob)
            continue
        logprobs.append(min([-math.log(21), *(p for _, p in known)]))
        notes = ["Some tokens were too unlikely to be given a log-probability. An upper bound stands for each."]
    # llama.cpp joins the tokens of one character, and reports only the last of them.
    fewer = reply.usage.get("reply_tokens", 0) > len(steps) + 1 and not reply.reasoning
    if not reply.text.isascii() and any(
        not step.token.isascii() and "\ufffd" not in step.token and (fewer or ("\ufffd", step.logprob) in step.top)
        for step in steps
    ):
        notes.append(
            "For a character that takes several tokens, the server gives the log-probability of the last token "
            "alone, so text outside ASCII looks more certain than it is."
        )
    return replace(reply, tokens=list(spelled.values()), logprobs=logprobs, top=tops, notes=reply.notes + notes)


def _pieces(steps: list[Step], space: str) -> list[str]:
    """Each token as text, with SentencePiece's mark read as `space`."""
    decoder, pieces = codecs.getincrementaldecoder("utf-8")("replace"), []
    for at, step in enumerate(steps, 1):
        byte = _BYTE.fullmatch(step.token)
        raw = bytes(step.raw) if step.raw else bytes.fromhex(byte[1]) if byte else step.token.encode(errors="replace")
        pieces.append(decoder.decode(raw, final=at == len(steps)).replace("▁", space))
    return pieces


def _spelled(reply: Reply, pieces: list[str]) -> dict[int, str]:
    """By their places, the pieces that hold the text. Those at its ends are made to fit."""
    text, joined = reply.text, "".join(pieces)
    core = text if text in joined else text.strip()
    start = 0 if joined.startswith(core) and not reply.reasoning else joined.rfind(core)
    if start < 0:
        return {}
    stop, kept = start + len(core), {}
    for at, (piece, end) in enumerate(zip(pieces, accumulate(map(len, pieces)), strict=True)):
        first = end - len(piece)
        if first < stop and max(end, first + 1) > start:
            kept[at] = joined[max(first, start) : min(end, stop)]
    before, _, after = text.partition(core)
    kept[min(kept)] = before + kept[min(kept)]
    kept[max(kept)] += after
    return kept
