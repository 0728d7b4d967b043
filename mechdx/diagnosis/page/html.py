"""A diagnosis as one HTML page that opens offline, and the same page in a notebook."""

from __future__ import annotations

import pandas as pd

from mechdx.diagnosis.page import advice, wording
from mechdx.diagnosis.page.content import ReportContent
from mechdx.results.html import notes_of
from mechdx.views.case_browser import CaseBrowser
from mechdx.views.documents import document
from mechdx.views.pages import framed


def page(report: ReportContent) -> str:
    """Return the report's whole page."""
    return _page(report, in_notebook=False)


def inline(report: ReportContent) -> str:
    """Return the page in a sandboxed frame, so that neither it nor the notebook can touch the other."""
    return framed(_page(report, in_notebook=True), "mechdx report", report.verdict)


def _page(report: ReportContent, in_notebook: bool) -> str:
    browser = _browser(report)
    notes = [report.about, report.caveats, report.incomplete, report.plan.not_run, browser.columns.get("set_apart")]
    return document(
        "report_body.html",
        wording.title(report),
        browser,
        report.results,
        [*notes, *map(notes_of, report.results.values())],
        in_notebook,
        report=report,
        words=wording,
        plainly=wording.without_keys(report),
        advice=advice.what_to_do,
    )


def _browser(report: ReportContent) -> CaseBrowser:
    """Return the report's cases, with a selection for each finding and group, and two for each remedy."""
    browser = CaseBrowser(_with_predictions(report.cases), {"label": "Outcome", "half": "Half"}, report.pictures)
    for number, finding in enumerate(report.findings, 1):
        title = f"Finding {number}{'' if finding.confirmed else ' (not confirmed)'}: {finding.headline}"
        browser.select(f"finding-{number}", title, finding.cases, finding.spans, is_finding=finding.confirmed)
    for number, remedy in enumerate(report.remedies, 1):
        for change, ids, outcomes in (("fixed", remedy.fixed, "fail pass"), ("broken", remedy.broken, "pass fail")):
            title = f"{change.capitalize()} by remedy {number}: {remedy.name}"
            browser.select(f"remedy-{number}-{change}", title, ids, replies=remedy.replies, outcomes=outcomes.split())
    for number, group in enumerate(report.groups, 1):
        browser.select(f"group-{number}", f"Group {number}: {group.name}", group.cases)
    return browser


def _with_predictions(cases: pd.DataFrame) -> pd.DataFrame:
    """Return the table with a `prediction` for each margin. Before format 3, reports stored only the margin."""
    if "prediction" in cases or not {"margin", "foil", "expected"} <= set(cases):
        return cases
    preferred = cases["expected"].where(cases["margin"] > 0, cases["foil"]) + " (the likelier of the two answers)"
    return cases.assign(prediction=preferred.where(cases["margin"].notna(), ""))
