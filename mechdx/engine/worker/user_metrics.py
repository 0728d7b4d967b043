"""A user's function as a score. It is given the logits of the answer position alone, or of the `scored` positions.

A function that was written for every position's logits often runs on one position's too, by broadcasting or by taking
a position for a token, and gives a number that means nothing. So a function of the answer position is first tried
on made-up logits of several positions, and refused if it treats them otherwise than one.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial
from math import isnan
from typing import TYPE_CHECKING, Any

import torch

from mechdx.engine.worker.verdicts import out_of_memory

if TYPE_CHECKING:
    from jaxtyping import Float
    from torch import Tensor

    from mechdx.engine.worker.types import Score

    Outcome = float | Exception
    """The one number that a function gives for some logits, or what it raises."""

_RIGHT_CALL = (
    "It gets the answer position alone: write logits[..., token], dim=-1 and stored[0, -1]; or use metric='kl', or "
    "scored='all' for every position."
)
_RIGHT_CALL_OVER_POSITIONS = (
    "With `scored` it gets logits as [position, vocab], and `tokens` or `next_tokens` as [position]."
)
_MISMATCH = re.compile("must match the|broadcast")
"""How torch and NumPy say that two shapes do not go together."""
_SOME_POSITIONS = (13, 17)
_MOST_POSITIONS = 128


def user_score(function: Callable[..., Any], n_axes: list[int], logits: Float[Tensor, "1 vocab"]) -> Float[Tensor, ""]:
    """Return a user's function's score of one position's logits.

    People index logits as [vocab], [batch, vocab] or [batch, position, vocab]. Those of `n_axes` that work must agree.
    """
    values = []
    failure = "does not give one number"
    for count in n_axes:
        try:
            value = torch.as_tensor(function(_with_axes(logits, count).clone()))
        except (IndexError, RuntimeError, ValueError) as error:
            if out_of_memory(error):
                raise
            failure = f"raises {error!r:.110}"
            continue
        if value.numel() == 1:
            values.append(value.reshape(()).to(logits))
    if not values:
        raise ValueError(f"The metric {failure}. {_RIGHT_CALL}")
    if not all(torch.isclose(value, values[0], atol=1e-6, equal_nan=True) for value in values):
        raise ValueError(f"The metric depends on how many axes the logits have. {_RIGHT_CALL}")
    return values[0]


def positions_score(score: Score, logits: Float[Tensor, "position vocab"]) -> Float[Tensor, ""]:
    """Return a user's function's score of the logits at the score's `positions`."""
    try:
        value = torch.as_tensor(_call_with_tokens(score, logits.clone()))
    except (IndexError, RuntimeError, ValueError) as error:
        if out_of_memory(error):
            raise
        raise ValueError(f"The metric raises {error!r:.110}. {_RIGHT_CALL_OVER_POSITIONS}") from error
    if value.numel() != 1:
        raise ValueError(f"The metric gives {value.numel()} numbers, and not one. {_RIGHT_CALL_OVER_POSITIONS}")
    return value.reshape(()).to(logits)


def axes_taken(function: Callable[..., Any], logits: Float[Tensor, "1 vocab"], n_positions: int) -> list[int]:
    """Return how many axes a function's logits may have. Refuse one that is meant for more of `n_positions`."""
    evaluate = partial(_evaluate, function, logits.device)
    outcomes = {count: evaluate(_with_axes(logits.detach().float().cpu(), count)) for count in (1, 2, 3)}
    failures = [outcome for outcome in outcomes.values() if _out_of_bounds(outcome)]
    n_axes = [count for count, outcome in outcomes.items() if not _out_of_bounds(outcome)]
    if not n_axes:
        raise ValueError(f"The metric raises {failures[-1]!r:.110}. {_RIGHT_CALL}")
    rows = _random_logits(logits.shape[-1])
    working = [count for count, outcome in outcomes.items() if isinstance(outcome, float)]
    if 3 in working and _broadcasts(evaluate, rows):
        raise ValueError(f"The metric sets the logits against stored values of several positions. {_RIGHT_CALL}")
    if 3 in working and 2 not in working and _pools_positions(evaluate, rows):
        raise ValueError(f"The metric reads several positions. {_RIGHT_CALL}")
    if working and _degenerates(evaluate, _with_axes(rows[:1], working[-1]), min(n_positions, _MOST_POSITIONS)):
        raise ValueError(f"The metric reads a position other than the answer's. {_RIGHT_CALL}")
    return n_axes


def sample_values(score: Score, vocabulary: int, device: torch.device) -> list[float]:
    """Return a function's values on fixed logits. They show a change that its code does not, as in a file it reads."""
    rows = _random_logits(vocabulary)
    if "positions" in score:
        samples = [rows[torch.arange(len(score["positions"])) % len(rows)]]
    else:
        samples = [_with_axes(row, count) for row in rows.split(1) for count in (1, 2, 3)]
    outcomes = (_evaluate(partial(_call_with_tokens, score), device, logits) for logits in samples)
    return [outcome for outcome in outcomes if isinstance(outcome, float)]


def _call_with_tokens(score: Score, logits: Tensor) -> Any:
    """Call the score's function, with the tokens that it names."""
    named = {"tokens": score.get("tokens"), "next_tokens": score.get("next_tokens")}
    tokens = {name: torch.tensor(ids, device=logits.device) for name, ids in named.items() if ids}
    return score["function"](logits, **tokens)


def _random_logits(vocabulary: int) -> Float[Tensor, "3 vocab"]:
    return torch.randn(3, vocabulary, generator=torch.Generator().manual_seed(0))


def _broadcasts(evaluate: Callable[[Tensor], Outcome], rows: Float[Tensor, "3 vocab"]) -> bool:
    """Return whether the function holds values for several positions, against which one would be broadcast.

    A function that flattens the logits meets a mismatch too, but of other sizes than the number of positions.
    """
    for count in _SOME_POSITIONS:
        if str(count) in re.findall(r"\d+", _mismatch(evaluate(rows[:1].expand(1, count, -1)))):
            return True
    if not _mismatch(evaluate(rows[None, :0])):
        return False
    # It cuts the logits to a few last positions. Are those more than one?
    plain, changed = (evaluate(rows[None, [0] * _SOME_POSITIONS[0] + [before, 0]]) for before in (0, 1))
    return isinstance(plain, float) and plain != changed


def _pools_positions(evaluate: Callable[[Tensor], Outcome], rows: Float[Tensor, "3 vocab"]) -> bool:
    """Return whether the function makes one number of several positions."""
    plain, *changed = (evaluate(rows[None, order]) for order in ([0, 0, 0], [1, 0, 0], [0, 2, 0], [0, 0, 1]))
    return isinstance(plain, float) and sum(value != plain for value in changed) > 1


def _degenerates(evaluate: Callable[[Tensor], Outcome], row: Float[Tensor, "... vocab"], n_positions: int) -> bool:
    """Return whether the function's arithmetic has nothing to act on unless there are more positions.

    So it is with a slice that leaves out the last position, and with the softmax or the maximum of `logits[0, 5]`.
    """
    inputs = (row, -row, torch.zeros_like(row))
    on_one = _degree([evaluate(logits) for logits in inputs])
    if on_one is None or on_one == 2:
        return False
    on_many = _degree([evaluate(logits.expand(1, n_positions, -1)) for logits in inputs])
    return on_many is not None and on_one < on_many


def _degree(outcomes: list[Outcome]) -> int | None:
    """Judge a function by its outcomes at x, −x and 0: 0 is constant, 1 linear and 2 neither; None if it fails."""
    values = [outcome for outcome in outcomes if isinstance(outcome, float)]
    if len(values) < len(outcomes):
        return None
    positive, negative, zero = values
    if positive == negative == zero or all(map(isnan, values)):
        return 0
    return 1 if abs(positive + negative - 2 * zero) <= 1e-3 * abs(positive - negative) else 2


def _evaluate(function: Callable[..., Any], device: torch.device, logits: Tensor) -> Outcome:
    """Return the function's one number, or what it raises. The CPU comes first: a bad index is fatal on CUDA."""
    try:
        with torch.no_grad():
            return float(torch.as_tensor(function(logits.clone())).item())
    except Exception as error:  # whatever a user's code makes of a shape that it was not written for
        if "device" in str(error) and logits.device != device:
            return _evaluate(function, device, logits.to(device))
        return error.with_traceback(None)


def _with_axes(row: Float[Tensor, "1 vocab"], count: int) -> Tensor:
    return row.reshape(*[1] * (count - 1), -1)


def _out_of_bounds(outcome: Outcome) -> bool:
    return isinstance(outcome, IndexError) or "out of bounds" in str(outcome)


def _mismatch(outcome: Outcome) -> str:
    """Return the error's message if it is about shapes that do not go together, and otherwise an empty string."""
    return str(outcome) if _MISMATCH.search(str(outcome)) else ""
