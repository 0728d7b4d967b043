"""How far the next token leans towards one group, with and without an edit."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from mechdx.core.case import Case
from mechdx.core.edits import Edit
from mechdx.core.journal import Journal
from mechdx.engine.inputs.answer_tokens import Scoring
from mechdx.engine.inputs.pairs import alone
from mechdx.engine.sweeps import Sweep
from mechdx.models.batching import batched
from mechdx.stats.bootstrap import Floats

if TYPE_CHECKING:
    from mechdx.engine.model import WhiteBoxModel


@dataclass(frozen=True, eq=False)
class Example:
    """One prompt of a group: its activations, [layer, d_model], and its likeliest next tokens."""

    case: Case
    group: int
    values: np.ndarray
    tokens: np.ndarray
    probabilities: np.ndarray

    @classmethod
    def of(cls, case: Case, group: int, collected: dict[str, Any]) -> Self:
        """Return the example from what `collect.site_values` kept of its prompt."""
        values = np.stack([value.numpy() for value in collected["values"]])
        return cls(case, group, values, collected["tokens"].numpy(), collected["probabilities"].numpy())


@dataclass(frozen=True)
class Lean:
    """A score of the next token, from -1 (the second group's tokens) to 1 (the first's).

    A token's weight is (p − q) / (p + q), for its mean probabilities after the two groups' prompts. The score is
    bounded, so an edit that merely breaks the model gets to about 0, and no further.
    """

    tokens: list[int]
    weights: list[float]

    @classmethod
    def between(cls, first: list[Example], second: list[Example]) -> Self:
        """Return the score that tells the two groups' next tokens apart."""
        size = 1 + max(example.tokens.max() for example in first + second)
        p, q = (
            sum((np.bincount(example.tokens, example.probabilities, size) for example in members), np.zeros(size))
            / len(members)
            for members in (first, second)
        )
        tokens = np.flatnonzero(p + q)
        return cls(tokens.tolist(), ((p - q)[tokens] / (p + q)[tokens]).tolist())


def steered(
    model: WhiteBoxModel,
    examples: dict[int, list[Example]],
    edits: dict[int, list[Edit]],
    lean: Lean,
    memory: float | None,
    journal: Journal,
) -> dict[int, Floats]:
    """Return each group's leans as [prompt, 1 + edit]: without an edit, and under each of the group's edits."""
    scoring = Scoring({"metric": "lean", "scored": 1, "tokens": lean.tokens, "weights": lean.weights})
    sweep = Sweep(direction="clean", memory=memory)
    variants = {group: [(edit,) for edit in own] for group, own in edits.items()}
    everything = [example for members in examples.values() for example in members]
    leans: dict[int, list[list[float]]] = {group: [] for group in examples}
    journal.advance(-len(everything))
    for batch in batched(everything, model):
        work = [(alone(model.encoder.encode_case(example.case), scoring), variants[example.group]) for example in batch]
        for example, scores in zip(batch, sweep.run(model, work, journal), strict=True):
            leans[example.group].append([scores.clean, *scores.patched])
    return {group: np.array(rows) for group, rows in leans.items()}
