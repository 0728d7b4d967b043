"""A metric over several positions of a pair, in place of the answer position alone.

A number is a position of the logits. A span is scored where its tokens are predicted, which is one position earlier.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from mechdx.core.case import Case
from mechdx.core.errors import CaseError, MechdxError, suggest
from mechdx.engine.inputs.answer_tokens import Metric, Scoring, Target, with_case
from mechdx.engine.inputs.encoded import Encoded
from mechdx.engine.inputs.spans import common_ends

if TYPE_CHECKING:
    from mechdx.engine.worker.types import Score

Scored = str | int | Sequence[int]
"""The word "all", the name of a span, or positions."""

_TOKEN_ARGUMENTS = ("tokens", "next_tokens")


def check_scored(scored: Scored | None, metric: Metric, target: Target | None) -> None:
    """Raise if these options mean nothing together."""
    if scored is None:
        if callable(metric) and (required := _token_arguments(metric, inspect.Parameter.empty)):
            raise MechdxError(f"The metric names `{required[0]}`, which it is given only with `scored`, such as 'all'.")
        return
    if metric in ("margin", "prob_diff"):
        raise MechdxError(
            f"metric={metric!r} weighs `expected` against `foil` at the answer position, so it cannot be taken over "
            "`scored` positions. Choose metric='logprob', 'prob' or 'kl', or give a function."
        )
    if target is not None:
        raise MechdxError("`target` chooses an answer, and with `scored` no answer is scored. Leave one of them out.")
    if not isinstance(scored, str) and not listed(scored):
        raise MechdxError("`scored` is empty. Leave it out to score the answer position.")


def listed(positions: Any) -> list[int]:
    """Return one position, or several, as a list."""
    return [int(position) for position in (positions if hasattr(positions, "__len__") else [positions])]


def scoring_over(
    case: Case, clean: Encoded, corrupted: Encoded | None, spans: dict[str, list[int]], metric: Metric, scored: Scored
) -> Scoring:
    """Return how to score a pair at the `scored` positions. Every run is scored on the clean run's tokens."""
    if clean.final is not None:  # the positions are the decoder's
        clean, corrupted, spans = clean.final, corrupted and corrupted.final, {}
    if clean.answer_at is not None:
        raise CaseError("`scored` is for a model that predicts the next token at each position. Leave it out.")
    arguments = _token_arguments(metric, inspect.Parameter.empty, None) if callable(metric) else []
    reads_next = metric in ("logprob", "prob") or "next_tokens" in arguments
    positions = _positions(scored, clean, spans, reads_next)
    first = positions[0]
    score: Score = {
        "metric": "function" if callable(metric) else metric,
        "scored": len(clean) - first,
        "positions": [position - first for position in positions],
    }
    if reads_next:
        score["next_tokens"] = [clean.ids[position + 1] for position in positions]
    if "tokens" in arguments:
        score["tokens"] = [clean.ids[position] for position in positions]
    if callable(metric):
        score["function"] = with_case(metric, case)

    caveats = []
    if corrupted is not None:
        shift = len(corrupted) - len(clean)
        if shift and first < (aligned := len(clean) - common_ends(clean.ids, corrupted.ids)[1]):
            raise CaseError(
                f"The clean and corrupted inputs have {len(clean)} and {len(corrupted)} tokens, so only their common "
                f"ending can be scored: from position {aligned}, and `scored` needs the logits at {first}. "
                "Score later positions, or give the two as many tokens."
            )
        if reads_next and any(clean.ids[place + 1] != corrupted.ids[place + 1 + shift] for place in positions):
            caveats.append(
                "The corrupted input has other tokens after some scored positions. Every run is scored on the clean "
                "input's, so the corrupted score is not that of its own text."
            )
    if not callable(metric) and case.expected is not None:
        caveats.append("With `scored`, the `expected` answer is not scored. To include it, put it in the input.")
    return Scoring(score, caveats=caveats, positions=positions)


def _positions(scored: Scored, clean: Encoded, spans: dict[str, list[int]], reads_next: bool) -> list[int]:
    """Return the positions that `scored` names, in rising order. With `reads_next`, those that a text token follows."""
    length = len(clean)
    media = {position for positions in clean.media.values() for position in positions}
    if not isinstance(scored, str):
        if outside := [position for position in listed(scored) if not -length <= position < length]:
            raise CaseError(f"There is no position {outside[0]} to score among the input's {length} tokens.")
        named = {position % length for position in listed(scored)}
    elif scored == "all":
        if "all" in spans:
            raise CaseError("scored='all' means every position, and the case has a span of that name. Rename it.")
        named = set(range(length)) - media
    elif scored == "last":
        named = {length - 1}
    elif scored in spans:
        named = {position - 1 for position in spans[scored] if position and position not in media}
    else:
        raise CaseError(f"The case has no span {scored!r} for `scored`.{suggest(scored, [*spans, 'all'])}")
    positions = sorted(place for place in named if not reads_next or (place + 1 < length and place + 1 not in media))
    if not positions:
        reason = "no token of text follows any of them" if named else "the span has no predicted token of text"
        raise CaseError(f"There are no positions to score: {reason}. To score `expected`, leave `scored` out.")
    return positions


def _token_arguments(function: Callable[..., Any], *defaults: object) -> list[str]:
    """Return which of `tokens` and `next_tokens` a function names after its logits, with one of these defaults."""
    try:
        parameters = list(inspect.signature(function).parameters.values())[1:]
    except ValueError:  # a builtin
        return []
    return [
        parameter.name
        for parameter in parameters
        if parameter.name in _TOKEN_ARGUMENTS and any(parameter.default is default for default in defaults)
    ]
