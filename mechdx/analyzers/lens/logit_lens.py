"""At which layer does the prediction form?"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from mechdx.analyzers.base import registry
from mechdx.analyzers.base.types import Conclusion, Measurement, Signal
from mechdx.analyzers.base.white_box import MarginObserver
from mechdx.analyzers.lens._depths import LENS_CHECKS, LENS_SIGNALS, depth_report, describe_depths, read_depths
from mechdx.core.case import Case
from mechdx.core.errors import CaseError
from mechdx.core.journal import Journal
from mechdx.core.stacks import StackKind
from mechdx.core.validation import Count
from mechdx.engine.capture import EncodedCase
from mechdx.models.base import Capability, Model

if TYPE_CHECKING:
    from mechdx.engine.model import WhiteBoxModel


@registry.analyzers.register
@dataclass(frozen=True, kw_only=True)
class LogitLens(MarginObserver):
    """Pass the residual after each layer through the model's own final norm and output head.

    A masked model is read at its mask. A classifier's own pooler and head get each layer's whole residual.
    """

    key: ClassVar[str] = "logit_lens"
    family: ClassVar[str] = "lens"
    question: ClassVar[str] = "At which layer does the prediction form?"
    paper: ClassVar[str] = "nostalgebraist 2020"
    applies_to_stacks: ClassVar[frozenset[StackKind]] = frozenset(StackKind) - {StackKind.INNER}
    stack_limit: ClassVar[str] = "No output head reads its positions. `linear_probe` can show what they hold."
    requires: ClassVar[frozenset[Capability]] = frozenset({Capability.HIDDEN_STATES})
    requires_checks: ClassVar[tuple[str, ...]] = LENS_CHECKS
    signals: ClassVar[tuple[Signal, ...]] = LENS_SIGNALS

    positions: Count | str = 16
    """The columns of an example's word grid: this many final tokens, a span or medium, or "all"."""

    @classmethod
    def checks_on(cls, model: Model) -> tuple[str, ...]:
        return ("resid_post", "readout") if model.stack_kind == StackKind.CLASSIFIER else cls.requires_checks

    def prepare(self, model: WhiteBoxModel, case: Case) -> EncodedCase:
        if model.encoder.has_one_output:
            raise CaseError("The model gives one number, so there is no choice among labels to follow.")
        prepared = super().prepare(model, case)
        model.encoder.check_scorable(prepared.encoded, "prob")
        return prepared

    def measure(self, model: WhiteBoxModel, batch: Sequence[EncodedCase], journal: Journal) -> Iterator[Measurement]:
        return read_depths(self, self.positions, model, batch, journal)

    def conclude(self, model: WhiteBoxModel, measured: Sequence[Measurement], journal: Journal) -> Conclusion:
        report = depth_report(self, model, measured, journal, "Logit lens")
        advice = {
            StackKind.DECODER: " `tuned_lens` and `patchscope` read them better.",
            StackKind.CLASSIFIER: " Among few labels, they may also favour the final one whatever the input.",
        }
        journal.caveat(
            "Early layers are often unreadable to the output head, so an answer may be there sooner than it shows."
            + advice.get(model.stack_kind, "")
        )
        return report.conclusion(describe_depths(report))
