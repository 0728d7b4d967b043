"""The page of a comparison: what changed, an example, and the case browser with the two runs side by side."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pandas as pd

from mechdx.views.axes import texts_of
from mechdx.views.case_browser import CaseBrowser, Side
from mechdx.views.documents import document

if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    from mechdx.views.documents import Plotted

KEY = "compare"
"""A comparison's `analyzer`."""


def comparison_page(result: Any, notes: Sequence[object], *, in_notebook: bool = False) -> str:
    """Return the page of a comparison's `Result`. `notes` are what mechdx itself wrote about the run."""
    table: pd.DataFrame = result.table
    first, second = (str(result.about.get(side, side.upper())) for side in "ab")
    filters = {"change": "Change", "label_a": "Before", "label_b": "After"}
    pictures = {}
    if "picture_jpeg" in result.arrays:
        ids, jpegs = (texts_of(result.arrays, name, ["pictured_case"]) for name in ("pictured_case", "picture_jpeg"))
        pictures = dict(zip(ids, jpegs, strict=True))
    browser = CaseBrowser(table.drop(columns="status"), filters, pictures, [Side(first, "_a"), Side(second, "_b")])
    findings = result.summary.get("findings", [])
    for number, finding in enumerate(findings, 1):
        spans = {
            name: [_of_second(span, browser, name) for span in own] for name, own in finding.get("spans", {}).items()
        }
        title = f"Finding {number}: {finding['headline']}"
        browser.select(f"finding-{number}", title, finding["cases"], spans, is_finding=True)
    for change, title in (
        ("broken", "Broken: right before, wrong after"),
        ("fixed", "Fixed: wrong before, right after"),
    ):
        browser.select(change, title, table["id"][table["change"] == change])
    graded = table[table["status"] == "ok"]
    evaluation = result.about.get("evaluation")
    results: dict[str, Plotted] = {KEY: result}
    return document(
        "comparison_body.html",
        f"{evaluation}: {first} against {second}" if evaluation else f"{first} against {second}",
        browser,
        results,
        notes,
        in_notebook,
        result=result,
        findings=findings,
        graded=len(graded),
        right=[int((graded[f"label_{side}"] == "pass").sum()) for side in "ab"],
    )


def _of_second(span: Mapping[str, Any], browser: CaseBrowser, case_id: str) -> Any:
    """Return a finding's span, which is about the second run, under that run's own column if it has one."""
    own = f"{span['column']}_b"
    return {**span, "column": own} if browser.cell(own, browser.row_of[case_id]) or own == "reply_b" else span
