"""What the page needs of a report."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Protocol

from mechdx.diagnosis.records import DiagnosisPlan, Finding, Group, Status
from mechdx.diagnosis.remedies.treatment import Remedy
from mechdx.results.result import Result

if TYPE_CHECKING:
    import pandas as pd


class ReportContent(Protocol):
    """The fields of a `Report`, which describes them. The templates also read its properties."""

    status: Status
    verdict: str
    counts: dict[str, int]
    findings: list[Finding]
    remedies: list[Remedy]
    groups: list[Group]
    plan: DiagnosisPlan
    cases: pd.DataFrame
    results: dict[str, Result]
    caveats: list[str]
    about: dict[str, Any]
    incomplete: str | None
    pictures: dict[str, str]
