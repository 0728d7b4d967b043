"""The wording of a report's page."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable

from markupsafe import Markup

from mechdx.analyzers.base import registry
from mechdx.core.formatting import capitalized, count
from mechdx.diagnosis.page.content import ReportContent
from mechdx.diagnosis.records import Finding
from mechdx.views.wording import prose, spelled_out


def title(report: ReportContent) -> str:
    """Return the page's heading, which names the model and the evaluation as far as they are known."""
    model, evaluation = report.about.get("model"), report.about.get("evaluation")
    heading = f"Diagnosis of {evaluation or count(len(report.cases), 'stored answer')}"
    if model:
        heading = f"{model['name']} on {evaluation or count(len(report.cases), 'case')}"
    return f"This run is incomplete: {heading}" if report.incomplete else heading


def verdict_parts(verdict: str) -> tuple[str, str]:
    """Return the part of a verdict that says how many cases fail or could not be graded, and the rest."""
    counted = re.match(r".*?%\)\.(?: Another [\d,]+ could not be graded\.)?", verdict, re.S)
    return (counted[0], verdict[counted.end() :].strip()) if counted else (verdict, "")


def headline_parts(finding: Finding) -> tuple[str, str]:
    """Return what a finding says that the model does, and what it goes on to say of the model's inside."""
    mistake, stop, inside = finding.headline.partition(". ")
    return (mistake + stop.strip(), inside) if finding.details.get("habit") else (finding.headline, "")


def unit_gloss(finding: Finding) -> str:
    """Return a sentence that says how to read a finding's numbers of heads or neurons; empty if it has none."""
    for kind in ("neuron", "head"):
        for name in finding.details.get(f"{kind}s") or ():
            if match := re.fullmatch(r"(\d+)\.(\d+)", str(name)):
                return f"“{name}” is {kind} {match[2]} of layer {match[1]}."
    return ""


def reach(finding: Finding, failed: int) -> str:
    """Return how many of the failures a finding accounts for, in words. Only a confirmed one may claim any."""
    if not finding.confirmed or not finding.failures or finding.role == "weakness":
        return ""
    return f"{finding.failures:,} of {count(failed, 'failure')}"


def question_of(key: str) -> str:
    """Return the question that an analyzer asks; for any other part of a diagnosis, its name in words."""
    questions = (analyzer.question for analyzer in registry.analyzers if analyzer.key == key)
    return next(questions, capitalized(spelled_out(key)))


def by_reason(not_run: dict[str, str]) -> list[tuple[str, list[str]]]:
    """Return each reason for not running, with the keys that it applies to, the commonest first."""
    groups: dict[str, list[str]] = defaultdict(list)
    for name, reason in not_run.items():
        groups[reason].append(name)
    return sorted(groups.items(), key=lambda group: -len(group[1]))


def without_keys(report: ReportContent) -> Callable[[object], Markup]:
    """Return a function like `prose` for mechdx's own notes, which writes the keys of the report's steps as words."""
    keys = {*report.results, *report.plan.not_run, *(step.key for step in report.plan.steps)}
    names = "|".join(re.escape(key) for key in sorted(keys, key=len, reverse=True)) or "(?!)"
    pattern = re.compile(rf"`({names})`|(?<![\w`])(?=\w*_)({names})(?![\w`])")
    return lambda text: prose(pattern.sub(lambda match: f"“{spelled_out(match[1] or match[2])}”", str(text)))
