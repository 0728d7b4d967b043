"""`Report`, which `diagnose` returns, and `read_report`."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mechdx.core.errors import MechdxError
from mechdx.core.files import plain
from mechdx.core.formatting import printable, spent
from mechdx.diagnosis.records import DiagnosisPlan, Finding, Group, Status
from mechdx.diagnosis.remedies.treatment import Remedy
from mechdx.results.result import Result

if TYPE_CHECKING:
    import pandas as pd

    from mechdx.analyzers.base.judges import GraderOption
    from mechdx.core.edits import ExportKind
    from mechdx.diagnosis.examples import Features
    from mechdx.models.base import Model

_MOST_EXPLAINED = 5
"""Where nothing is confirmed, so many failures are printed with their explanations."""


@dataclass(kw_only=True, eq=False, repr=False)
class Report:
    """Why a model fails some cases."""

    status: Status
    verdict: str
    """How many cases fail, and whether anything was confirmed, in two or three sentences."""
    counts: dict[str, int]
    """Of the `cases`: `passed`, `failed` (those set apart included), `set_apart` and `ungraded`. How many of the
    others are in the `discovery` and the `confirmation` half, and how many `groups` of related cases they form.
    And how many hypotheses, `leads`, were tried."""
    findings: list[Finding]
    """Confirmed ones first; then causes before symptoms and weaknesses; then by the failures they account for."""
    remedies: list[Remedy]
    """The remedies that were tested on the confirmation half: confirmed and harmless ones first, by their gain."""
    groups: list[Group]
    plan: DiagnosisPlan
    cases: pd.DataFrame
    """A row a case: `id`, `label` (pass, fail or unknown), `half`, `set_apart` (the reason), `explanation` (what
    is known of a failure), `prompt`, `expected`, `reply`, and where there are any `earlier_messages`, `foil`,
    `margin`, `prediction` (the answer of a case that is graded by its margin), `media` and the cases' metadata, as
    `meta.NAME`. For an agent's run, `reply` has every step, and `steps` their number."""
    results: dict[str, Result]
    caveats: list[str] = field(default_factory=list)
    about: dict[str, Any] = field(default_factory=dict)
    """The `evaluation`'s name, the `model` (a dict with its `name`, or None), `seed`, library `versions`, and
    `calls`: those `made` and `shared`, and any `requests`, `cache_hits` and replies `reused` to resume a run."""
    incomplete: str | None = None
    """If an outage cut the run short, a sentence that says so. The `verdict` then begins with it."""
    pictures: dict[str, str] = field(default_factory=dict)
    """By id, a small JPEG of a case's images, in base64, for the page. Up to 500 cases have one, failures first."""

    @property
    def not_run(self) -> dict[str, str]:
        """The reason why each analyzer or other part was left out, by its key."""
        return self.plan.not_run

    @property
    def spent(self) -> str:
        """The calls in words, if a service or the cache answered any; otherwise empty."""
        calls = self.about.get("calls", {})
        return spent(calls) if calls.keys() & {"requests", "cache_hits"} else ""

    @property
    def remedy(self) -> Remedy | None:
        """The harmless confirmed remedy that gains most, if there is one."""
        return next((remedy for remedy in self.remedies if remedy.confirmed and remedy.harmless), None)

    def apply(self, model: Any) -> Model:
        """Return a model with the harmless confirmed remedy that gains most.

        Args:
            model: Anything that `load` takes. It is not changed.
        """
        return self._required_remedy().apply(model)

    def export(self, model: Any, folder: str | PathLike[str], kind: ExportKind = "adapter") -> Path:
        """Write the model that `apply` gives in a form that plain transformers loads, and return the folder.

        Args:
            model: Anything that `load` takes. It is not changed.
            folder: A new or an empty folder.
            kind: "adapter" for a LoRA, which needs the `peft` extra; or "weights" for a whole checkpoint.
        """
        return self._required_remedy().export(model, folder, kind)

    def _required_remedy(self) -> Remedy:
        if self.remedy is None:
            message = "No remedy was confirmed."
            if self.remedies and self.remedies[0].confirmed:
                message = f"No harmless remedy was confirmed. The best one {self.remedies[0].objection}."
            if self.remedies:
                message += " To try one all the same, use `report.remedies[0].apply`."
            raise MechdxError(message)
        return self.remedy

    def mark(
        self, cases: Any, *, features: Features | None = None, judge: Any = None, grader: GraderOption = None
    ) -> pd.DataFrame:
        """Return which of these stored cases each finding marks: a row an id, and a column a finding, by its number.

        A value is missing where the rule does not apply, or where a feature raises an error, of which there is a
        warning. Findings that take a model to measure are left out.

        Args:
            cases: Anything that `read_cases` takes. A finding about replies needs them stored.
            features: The functions that `diagnose` was given, if a finding uses one.
            judge: The model that answers a finding's question, if one has a question.
            grader: A function or a judge model, as `grade` takes it.
        """
        from mechdx.diagnosis.marking import mark

        return mark(self.findings, cases, features or {}, judge, grader, self.about.get("score"))

    def save(self, folder: str | PathLike[str]) -> Path:
        """Write `index.html`, which opens offline, and the data for `mechdx.read_report`. Return the folder.

        Args:
            folder: Where to store it. An earlier report there is replaced, and no other file.
        """
        from mechdx.diagnosis.page.html import page
        from mechdx.diagnosis.storage import write_report

        return write_report(Path(folder).expanduser(), self.to_dict(), self.cases, self.results, page(self))

    def to_dict(self) -> dict[str, Any]:
        """Return everything but `results`, as data that JSON can hold."""
        record: dict[str, Any] = plain(
            {
                "status": self.status,
                "incomplete": self.incomplete,
                "verdict": self.verdict,
                "counts": self.counts,
                "findings": [{"text": finding.text, **asdict(finding)} for finding in self.findings],
                "remedies": [asdict(remedy) for remedy in self.remedies],
                "groups": [asdict(group) for group in self.groups],
                "plan": asdict(self.plan),
                "caveats": self.caveats,
                "about": self.about,
                "cases": self.cases.to_dict("records"),
                "pictures": self.pictures,
            }
        )
        return record

    def __repr__(self) -> str:
        lines = [self.verdict]
        for number, finding in enumerate(self.findings, 1):
            state = "confirmed" if finding.confirmed else "not confirmed"
            lines += ["", f"{number}. [{state}, {finding.kind}] {finding.text}"]
        # Beside a confirmed finding, a single group adds nothing.
        any_confirmed = any(finding.confirmed for finding in self.findings)
        fewest_groups = 2 if any_confirmed else 1
        if len(self.groups) >= fewest_groups:
            lines += ["", "Groups of failures:", *(f"- {group.count:,}: {group.name}" for group in self.groups)]
        if not any_confirmed and "explanation" in self.cases:
            explained = self.cases[self.cases["explanation"] != ""]
            if len(shown := explained.drop_duplicates("explanation").head(_MOST_EXPLAINED)):
                title = "The failures:" if len(shown) == len(explained) else "Some of the failures:"
                lines += ["", title, *(f"- {row.id}: {row.explanation}" for row in shown.itertuples())]
        if self.remedies:
            lines += ["", "Remedies:", *(f"- {remedy.text}" for remedy in self.remedies)]
        elif outcome := next((step.outcome for step in self.plan.steps if step.key == "remedies"), ""):
            lines += ["", f"Remedies: {outcome}"]
        broken = [f"{step.key} broke: {step.outcome}" for step in self.plan.steps if step.broke]
        if notes := broken + self.caveats:
            lines += ["", "Caveats:", *(f"- {note}" for note in notes)]
        if self.spent:
            lines += ["", self.spent]
        return printable("\n".join(lines))

    def _repr_html_(self) -> str:
        from mechdx.diagnosis.page.html import inline

        return inline(self)


def read_report(folder: str | PathLike[str]) -> Report:
    """Read back what `Report.save` stored, with its results and remedies. It does not need torch.

    Args:
        folder: The folder that was given to `save`, or the `report.json` or `index.html` in it.
    """
    from mechdx.diagnosis.storage import read_fields

    return Report(**read_fields(Path(folder).expanduser()))
