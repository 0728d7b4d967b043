"""Do repeated samples agree?"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from mechdx.analyzers._asking import Asking
from mechdx.analyzers._report import Report
from mechdx.asking.driver import Asks
from mechdx.asking.inquiry import Inquiry
from mechdx.asking.said import grouped
from mechdx.core import registry
from mechdx.core.analyzer import Conclusion, Signal
from mechdx.core.case import Case
from mechdx.core.errors import CaseError
from mechdx.core.options import check_minimum
from mechdx.core.words import over, percent


@registry.analyzers.register
@dataclass(frozen=True, kw_only=True)
class SelfConsistency(Asking):
    """Sample several replies, and count their answers."""

    key: ClassVar[str] = "self_consistency"
    family: ClassVar[str] = "uncertainty"
    question: ClassVar[str] = "Do repeated samples agree?"
    paper: ClassVar[str] = "Wang et al. 2023; Farquhar et al. 2024"
    signals: ClassVar[tuple[Signal, ...]] = (
        Signal("consistency", "The commonest answer's share of the samples that give one.", bad="low"),
    )

    n: int = 10
    temperature: float = 0.7

    def __post_init__(self) -> None:
        super().__post_init__()
        check_minimum("n", self.n, 2)

    def cost(self, model: Any, prepared: Case) -> int:
        return self.n + 1

    def inquire(self, inquiry: Inquiry) -> Asks[None]:
        _, *samples = yield from inquiry.with_baseline(inquiry.draws(self.n, self.temperature), fresh=True)
        if not (sizes := np.array([len(group) for group in grouped(samples)])).size:
            raise CaseError("No sample gives an answer.")
        inquiry.signals["consistency"] = sizes[0] / sizes.sum()
        inquiry.data.arrays["votes"] = np.pad(sizes, (0, self.n - len(sizes))) / sizes.sum()

    def sum_up(self, report: Report) -> Conclusion:
        report.add("votes", "place")
        report.means("votes", "bars", "How the samples' votes divide", "share of the votes", ["place"])
        share = report.mean("consistency")
        return report.conclusion(f"{over(len(report.measured))}, {percent(share)} agree.", consistency=share)
