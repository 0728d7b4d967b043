"""The wording of a report's page."""

from __future__ import annotations

import re
from collections import defaultdict

from markupsafe import Markup, escape

from mechdx.core.formatting import count
from mechdx.diagnosis.page.content import ReportContent
from mechdx.diagnosis.records import Finding

KINDS = {
    "correlation": "it was observed, not tested by a change, so it need not be the cause.",
    "intervention": "something was changed on purpose, and the effect was measured.",
}
ROLES = {
    "audit": "A count of cases that were set apart.",
    "cause": "",
    "symptom": "A symptom goes with failure without saying why.",
    "weakness": "A weakness breaks cases that pass as they are.",
}
_TITLES = {
    "nothing_confirmed": "Nothing was confirmed",
    "too_few": "Too few cases to confirm anything",
    "all_failed": "Every case failed",
    "no_failures": "No failures to explain",
}
_NAME = re.compile(r"(?<!`)`([^`\n]+)`(?!`)")


def title(report: ReportContent) -> str:
    """Return the page's heading."""
    if report.incomplete:
        return "This run is incomplete"
    confirmed = sum(finding.confirmed for finding in report.findings)
    return _TITLES.get(report.status) or f"{count(confirmed, 'finding')} confirmed"


def standing(finding: Finding) -> str:
    """Return the label on a finding's card."""
    if not finding.confirmed:
        return "not confirmed"
    return "counted" if finding.p is None else "confirmed"


def reach(finding: Finding, failed: int) -> str:
    """Return how many of the failures a finding accounts for, in words. Only a confirmed one may claim any."""
    if not finding.confirmed or not finding.failures or finding.role == "weakness":
        return ""
    return f"{finding.failures:,} of {count(failed, 'failure')}"


def by_reason(not_run: dict[str, str]) -> list[tuple[str, list[str]]]:
    """Return each reason for not running, with the names that it applies to, the commonest first."""
    groups: dict[str, list[str]] = defaultdict(list)
    for name, reason in not_run.items():
        groups[reason].append(name)
    return sorted(groups.items(), key=lambda group: -len(group[1]))


def prose(text: object) -> Markup:
    """Return the text escaped, with `names` set as code."""
    parts = _NAME.split(str(text))  # the names are at the odd places
    return Markup("").join(
        Markup("<code>%s</code>") % part if index % 2 else escape(part) for index, part in enumerate(parts)
    )


def share(value: float | None) -> str:
    """Return a share in percent, never rounded to all or none."""
    if value is None or value != value:
        return "not measured"
    if 0 < value <= 0.005:
        return "<1%"
    if 0.995 <= value < 1:
        return ">99%"
    return f"{value:.0%}"
