"""The margin of the expected answer over the foil, from one pass a case."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from statistics import mean
from typing import TYPE_CHECKING, Any, NamedTuple

from mechdx.core.case import Case
from mechdx.core.errors import CaseError, CheckFailed, isolated
from mechdx.core.journal import Journal
from mechdx.engine.capture import EncodedCase, with_margin
from mechdx.engine.inputs.answer_tokens import Scoring
from mechdx.engine.inputs.pairs import Pair, alone
from mechdx.engine.inputs.prompt_form import AS_COMPLETION, pose
from mechdx.engine.sweeps import Scores, Sweep
from mechdx.models.batching import batched

if TYPE_CHECKING:
    from mechdx.engine.model import WhiteBoxModel


class Margin(NamedTuple):
    """What one pass shows of a case."""

    value: float
    expected_token: int
    is_written: bool
    """Whether a greedy reply would begin with one of the two answers."""
    next_token: str
    """The token or the label that the model finds likeliest."""


def scored_pair(model: WhiteBoxModel, case: Case) -> Pair:
    """Return the case as a sweep scores it: a pair with no corrupted side."""
    encoded_case = with_margin(model, EncodedCase(case, pose(model.encoder, case), {}), "gold")
    assert encoded_case.score is not None
    return alone(encoded_case.encoded, Scoring(encoded_case.score, encoded_case.lead))


def margins(model: Any, cases: Sequence[Case], journal: Journal) -> list[Margin | Exception]:
    """Return each case's margin, or the error that kept it from being scored."""
    model.prefetch_spellings(cases, lambda case: scored_pair(model, case).clean, ["resid_pre", "sweep:resid_pre"])
    results: list[Margin | Exception] = []
    for batch in batched(cases, model):
        pairs = [_pair_or_error(model, case) for case in batch]
        if model.encoder.chat and any(isinstance(pair, Pair) and not pair.clean.form.chat for pair in pairs):
            journal.caveat(AS_COMPLETION)
        scores = iter(_sweep_margins(model, [pair for pair in pairs if isinstance(pair, Pair)], journal))
        results += [next(scores) if isinstance(pair, Pair) else pair for pair in pairs]
        journal.advance(len(batch))
    return results


def time_rows(model: WhiteBoxModel, cases: Sequence[Case], journal: Journal) -> tuple[float, float] | None:
    """Return the seconds that a case's row takes, and its tokens; None if fewer than two of the cases can be run."""
    with model.in_use(), suppress(CheckFailed):
        pairs = [pair for case in cases if isinstance(pair := _pair_or_error(model, case), Pair)]
        if len(pairs) > 1:
            _sweep_margins(model, pairs[:1], journal)  # it takes the checks
            began = time.monotonic()
            _sweep_margins(model, timed := pairs[1:], journal)
            return (time.monotonic() - began) / len(timed), mean(len(pair.clean) for pair in timed)
    return None


def _pair_or_error(model: WhiteBoxModel, case: Case) -> Pair | Exception:
    try:
        return scored_pair(model, case)
    except Exception as error:
        return isolated(error)


def _sweep_margins(model: WhiteBoxModel, pairs: list[Pair], journal: Journal) -> list[Margin | Exception]:
    """Score the pairs together. If that fails, score each alone, so that one bad case costs no others."""
    try:
        swept = list(Sweep(direction="clean", weight=0).run(model, [(pair, ()) for pair in pairs], journal))
    except CheckFailed:
        raise
    except Exception as error:
        failure = isolated(error)
        return [_sweep_margins(model, [pair], journal)[0] for pair in pairs] if len(pairs) > 1 else [failure]
    return [_margin(model, scores) for scores in swept]


def _margin(model: WhiteBoxModel, scores: Scores) -> Margin | Exception:
    if not math.isfinite(scores.clean):
        return CaseError("Its margin is not finite.")
    right, wrong = scores.tokens["for"] or [], scores.tokens["against"] or []
    top = scores.tokens["top"]
    next_token = "" if top is None else model.encoder.words([top])[0]
    return Margin(scores.clean, right[0], top in right + wrong, next_token)
