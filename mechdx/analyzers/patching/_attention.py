"""The base of the analyzers that edit attention to the source."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar, Literal

import numpy as np

from mechdx.analyzers.base.types import Measurement
from mechdx.analyzers.patching._base import PatchingAnalyzer
from mechdx.core.case import Case
from mechdx.core.errors import CaseError, MechdxError, suggest
from mechdx.core.formatting import count
from mechdx.core.journal import Journal
from mechdx.core.stacks import StackKind
from mechdx.engine.inputs.pairs import Pair
from mechdx.engine.interventions import AttentionChange, Variant
from mechdx.models.base import Capability

if TYPE_CHECKING:
    from mechdx.engine.model import WhiteBoxModel

Band = Literal["all", "early", "mid", "late"]


def bands(depth: int) -> dict[str, list[int]]:
    """Return the layers of each band: all of them, and each third."""
    early, mid, late = (third.tolist() for third in np.array_split(np.arange(depth), 3))
    return {"all": list(range(depth)), "early": early, "mid": mid, "late": late}


def editable_layers(model: WhiteBoxModel, layers: Sequence[int], linear: bool) -> tuple[int, ...]:
    """Return those of the layers that mix tokens; without `linear`, only those that have attention scores."""
    left_out = ("mlp",) if linear else ("mlp", "linear")
    return tuple(layer for layer in layers if model.layout["layers"][layer]["kind"] not in left_out)


@dataclass(frozen=True)
class AttentionEditPlan:
    """One case's inputs, and the attention edits to try on them."""

    pair: Pair
    edits: list[AttentionChange]
    """An edit with no layers is not run, and its scores are NaN."""


@dataclass(frozen=True, kw_only=True)
class AttentionEditAnalyzer(PatchingAnalyzer[AttentionEditPlan]):
    """The base of analyzers that change how other tokens attend to the source."""

    applies_to_stacks: ClassVar[frozenset[StackKind]] = frozenset(
        {StackKind.DECODER, StackKind.MASKED, StackKind.CLASSIFIER}
    )
    stack_limit: ClassVar[str] = (
        "Its answer reads the source by another route than self-attention. Patch with `causal_trace`."
    )
    requires: ClassVar[frozenset[Capability]] = frozenset({Capability.ATTENTION, Capability.LOGITS})
    requires_checks: ClassVar[tuple[str, ...]] = ("attention",)
    runs_edited: ClassVar[Literal["clean", "both"]] = "clean"
    """Whether the edits are made in the clean run alone, or in the corrupted one too."""

    queries: str | None = None
    """Whose attention is changed: "last", the answer position, or a named span. By default all that can read
    the source."""

    def __post_init__(self) -> None:
        if self.scored is not None:
            raise MechdxError(
                f"{self.key} follows one answer's probability and top token, so it takes no `scored`. Leave it out."
            )
        super().__post_init__()

    @property
    def checked_names(self) -> list[str]:
        return ["resid_pre", "attention", *self.shortcut_checks("attention")]

    def pair(self, model: WhiteBoxModel, case: Case) -> Pair:
        pair = super().pair(model, case)
        if not pair.clean.extents:
            return pair
        source = [position for position in pair.spans["source"] if position not in pair.spans["last"]]
        return replace(pair, spans=pair.spans | {"source": source})  # a class token is no part of the picture

    def query_positions(self, pair: Pair, source: Sequence[int]) -> tuple[int, ...]:
        """Return the positions whose attention to `source` is changed."""
        if not source:
            raise CaseError("The clean prompt has no tokens of its own to be the source. Name a span as `source`.")
        if self.queries is not None and self.queries not in pair.spans:
            raise CaseError(f"The case has no span {self.queries!r} for `queries`.{suggest(self.queries, pair.spans)}")
        if pair.clean.answer_at is not None:
            chosen = range(len(pair.clean)) if self.queries is None else pair.spans[self.queries]
            if readers := tuple(sorted(set(chosen) - set(source))):
                return readers
            raise CaseError(
                "No position outside the source could read it. Choose other `queries`, or a smaller source."
            )
        start = pair.spans["last"][0] if self.queries == "last" else 0
        named = range(start, len(pair.clean)) if self.queries in (None, "last") else pair.spans[str(self.queries)]
        readers = tuple(sorted(set(named) - set(source)))
        if not any(min(source) < position <= pair.spans["last"][0] for position in readers):
            raise CaseError(
                "No token that could read the source comes after it. Choose other `queries`, or add a `response`."
            )
        return readers

    def cost(self, model: WhiteBoxModel, prepared: AttentionEditPlan) -> int:
        runs = 1 + (len(prepared.pair.noise_seeds) or 1)
        return runs + len(prepared.edits) * (runs if self.runs_edited == "both" else 1)

    def expected_seconds(self, model: WhiteBoxModel, batch: Sequence[AttentionEditPlan]) -> float | None:
        return self.sweep(direction=self.runs_edited).seconds(model, _work(batch))

    def measure_edits(
        self, model: WhiteBoxModel, batch: Sequence[AttentionEditPlan], journal: Journal
    ) -> Iterator[Measurement]:
        """Yield each case's measurement of the effect. Its `scores.patched` has the score under each edit."""
        sweep = self.sweep(direction=self.runs_edited, watch=True)
        for plan, scores in zip(batch, sweep.run(model, _work(batch), journal), strict=True):
            measurement = self.measurement(model, plan.pair, scores)
            measurement.caveats += _source_caveats(plan.pair)
            yield measurement


def _work(batch: Sequence[AttentionEditPlan]) -> list[tuple[Pair, list[Variant]]]:
    """Return the plans as a sweep takes them: each edit in a run of its own."""
    return [(plan.pair, [(edit,) for edit in plan.edits]) for plan in batch]


def _source_caveats(pair: Pair) -> list[str]:
    """Return a caveat for each way in which the source's place blurs an attention edit."""
    source = set(pair.spans["source"])
    caveats = []
    if 0 in source and not pair.clean.extents:
        caveats.append("The source includes the first token, which heads use as a sink: editing it harms by itself.")
    if source & set(pair.spans["last"][:1]):
        caveats.append("The answer position is itself part of the source, and no attention edit changes that.")
    if pair.clean.answer_at is None and any(source < set(positions) for positions in pair.clean.media.values()):
        caveats.append("The source is part of a medium, whose tower has already spread it to the other tokens.")
    return caveats


def how_often(flipped: np.ndarray) -> str:
    """Return a phrase such as "in 3 of 8 cases", from a 0 or 1 for each case."""
    return f"in {int(np.nansum(flipped))} of {count(len(flipped), 'case')}"
