"""`compare`: what changed between two models, or two stored logs."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from mechdx.analyzers.base.judges import GraderOption
from mechdx.core.case import Case, Label
from mechdx.core.errors import MechdxError
from mechdx.core.formatting import count
from mechdx.core.journal import Check
from mechdx.core.validation import Count, check_option
from mechdx.core.versions import versions
from mechdx.diagnosis import case_table, relatedness
from mechdx.diagnosis.case_pictures import pictures_of
from mechdx.diagnosis.case_texts import cell_text, earlier_messages, media_names, prompt_of, reply_of, steps_of
from mechdx.diagnosis.comparison import differences, pairing
from mechdx.diagnosis.evaluator import Evaluator, Graded
from mechdx.diagnosis.examples import read_examples
from mechdx.diagnosis.pipeline import diagnose_graded
from mechdx.diagnosis.records import Finding
from mechdx.diagnosis.scores import Scoring
from mechdx.diagnosis.triage import triage
from mechdx.models.budget import CallBudget
from mechdx.models.loading import load
from mechdx.readers import read_cases
from mechdx.readers.naming import name_of
from mechdx.results.accounting import as_run
from mechdx.results.comparison_page import KEY
from mechdx.results.result import Result

_UNSURE = "The grader could not decide."


class Comparison(Result):
    """A result whose table has each case's `change`: fixed, broken or none."""

    @property
    def fixed(self) -> list[str]:
        """The ids of the cases that fail with the first and pass with the second."""
        return list(self.table["id"][self.table["change"] == "fixed"])

    @property
    def broken(self) -> list[str]:
        """The ids of the cases that pass with the first and fail with the second."""
        return list(self.table["id"][self.table["change"] == "broken"])

    @property
    def p(self) -> float:
        """The two-sided p of the change: McNemar's exact one, unless related cases widen it."""
        return float(self.summary["p"])

    @property
    def is_loss(self) -> bool:
        """Whether the second is worse than chance could explain, at the 5% level."""
        return bool(self.summary["is_loss"])

    @property
    def findings(self) -> list[Finding]:
        """What `diagnose` confirms of the broken cases, beside those that pass on both sides."""
        return [Finding(**entry) for entry in self.summary["findings"]]

    @property
    def slices(self) -> list[dict[str, Any]]:
        """The slices in which the change is real, and unlike that in the other cases."""
        return [entry for entry in self.summary["slices"] if entry["differs"]]


@as_run
def compare(
    a: Any,
    b: Any,
    cases: Any = None,
    grader: GraderOption = None,
    *,
    columns: Mapping[str, str] | None = None,
    name: str | None = None,
    names: Sequence[str] | None = None,
    group: str | None = None,
    score: str | None = None,
    max_new_tokens: int | None = None,
    progress: bool = True,
) -> Comparison:
    """Return what `b` fixes and breaks beside `a`, whether chance could explain it, in which slices, and why.

    Args:
        a: The earlier side: a model, as `load` takes it, or a stored log, as `read_cases` does.
        b: The later side, likewise.
        cases: What two models are compared on. A model beside a log answers the log's cases. Beside logs, `cases`
            selects from them and adds its metadata.
        grader: A function or a judge model, as `grade` takes it.
        columns: Which field of a case each column fills, as `read_cases` takes it.
        name: What the page calls the evaluation. By default the task or the file of its cases.
        names: What to call the two sides.
        group: A column whose cases are related, and so are not independent.
        score: A column of graded scores that two logs have, as `diagnose` takes it.
        max_new_tokens: The longest reply that is written.
        progress: Whether to show progress bars.
    """
    check_option("grader", grader, GraderOption)
    check_option("max_new_tokens", max_new_tokens, Count | None)
    check_option("score", score, str | None)
    check_option("name", name, str | None)
    check_option("names", names, Sequence[str] | None)
    if names is not None and len(names) != 2:
        raise MechdxError(f"`names` has one for each side; got {names!r:.80}.")
    caveats: list[str] = []
    logs = [read_cases(side, columns) if pairing.is_log(side) else None for side in (a, b)]
    given = None if cases is None else read_cases(cases, columns)
    log_names = {name_of(log) for log in logs if log is not None}
    evaluation = name or name_of(given) or (log_names.pop() if len(log_names) == 1 else "")
    shared, logs = _aligned(given, logs, caveats)
    relatedness.check_group(shared, group)
    if scoring := _scoring(logs, score, grader, caveats):
        logs = [scoring.labelled(log or ()) for log in logs]

    default_names: list[str] = []
    sides: list[list[Graded]] = []
    checks: list[Check] = []
    set_apart: list[dict[str, str]] = []
    for source, log in zip((a, b), logs, strict=True):
        if log is None and source is None:
            raise MechdxError("`compare` takes two models or stored logs, and one of them is None.")
        model = load(source) if log is None else None
        side_cases = log or [
            replace(case, observed=None, label=None, finish_reason=None, trajectory=None) for case in shared
        ]
        evaluator = Evaluator(
            model, side_cases, CallBudget(), grader=grader, max_new_tokens=max_new_tokens, progress=progress
        )
        graded = evaluator.graded(side_cases)
        sides.append(scoring.with_reasons(graded) if scoring else graded)
        examples = read_examples([outcome.case for outcome in graded], {}, caveats)
        set_apart.append(triage(graded, examples, grader is not None or scoring is not None, progress).reasons)
        if model:
            default_names.append(model.name)
        else:
            default_names.append(os.fspath(source) if isinstance(source, str | os.PathLike) else "")
        caveats += evaluator.journal.caveats
        checks += evaluator.journal.checks.values()
    names = names or default_names
    if not all(names) or names[0] == names[1]:
        names = [f"{letter} ({name})" if name else letter for letter, name in zip("AB", names, strict=True)]

    examples = read_examples(shared, {}, caveats)
    table = _table(shared, sides, set_apart)
    if scoring:
        table["score_a"], table["score_b"] = (scoring.values(log or ()) for log in logs)
        for example in examples:  # the outcome is no slice
            example.fields.pop(scoring.column, None)
    table = table.assign(**case_table.metadata(examples))
    if not (ok := (table["status"] == "ok").to_numpy()).any():
        raise MechdxError(f"No case is graded on both sides. {table['reason'].mode().iloc[0]}")
    caveats += [f"{count(n, 'case')} left out: {why}" for why, n in table["reason"].value_counts().head(5).items()]
    kept = [example for example, graded_on_both in zip(examples, ok, strict=True) if graded_on_both]
    groups = relatedness.relations(kept, np.asarray(table["label_a"][ok] == "fail", float), group, caveats).clusters
    if (n_groups := len(set(groups))) < len(kept):
        caveats.append(
            f"In the tests, related cases count as one: {len(kept):,} cases form {count(n_groups, 'group')}."
        )
    findings = _why_broken(table, shared, sides[1], grader, group, scoring)
    conclusion = differences.conclude(names, kept, table[ok], groups, findings)
    if pictures := pictures_of(shared, table["change"].isin(["broken", "fixed"]).tolist()):
        conclusion.arrays.coords["pictured_case"] = list(pictures)
        conclusion.arrays["picture_jpeg"] = ("pictured_case", np.array(list(pictures.values()), dtype=bytes))
    return Comparison(
        analyzer=KEY,
        finding=conclusion.finding,
        summary={"n_cases": len(table), "n_ok": len(kept), "n_skipped": len(table) - len(kept), **conclusion.summary},
        table=table.sort_values("change", key=_change_order, kind="stable", ignore_index=True),
        arrays=conclusion.arrays,
        views=conclusion.views,
        checks=checks,
        caveats=list(dict.fromkeys(caveats)),
        about={
            "question": "What changed?",
            "evidence": "paired",
            "evaluation": evaluation,
            "a": names[0],
            "b": names[1],
            "versions": versions(),
        },
    )


def _scoring(
    logs: Sequence[list[Case] | None], score: str | None, grader: GraderOption, caveats: list[str]
) -> Scoring | None:
    """Return the one scale on which the scores of both logs are read; None if the outcome is no score."""
    first, second = logs
    if first is None or second is None:
        if score is not None:
            raise MechdxError("`score` takes two stored logs, since a model's new replies have none. Pass a `grader`.")
        return None
    scoring = Scoring.of([*first, *second], score, caveats, is_graded_otherwise=grader is not None)
    for name, log in (("first", first), ("second", second)):
        if scoring and np.isnan(scoring.values(log)).all():
            raise MechdxError(f"The {name} log has no score in {scoring.column!r}, and the other has.")
    return scoring


def _why_broken(
    table: pd.DataFrame,
    cases: Sequence[Case],
    later: Sequence[Graded],
    grader: GraderOption,
    group: str | None,
    scoring: Scoring | None,
) -> list[Finding]:
    """Diagnose the later side's replies to the cases that passed before, and return what is confirmed.

    Each broken case's explanation is added to `table`.
    """
    if not (table["change"] == "broken").any():
        return []
    rows = table.index[(table["status"] == "ok") & (table["label_a"] == "pass")]
    # The first side's metadata is kept only where the second has none of that name.
    passed_before = [
        replace(later[row].case, label=table["label_b"][row], meta={**cases[row].meta, **later[row].case.meta})
        for row in rows
    ]
    has_group = any(group in case.meta for case in passed_before)
    report = diagnose_graded(passed_before, grader, group if has_group else None, scoring)
    explained = report.cases.set_index("id")["explanation"]
    table.insert(
        list(table.columns).index("prompt"), "explanation", [explained.get(name) or None for name in table["id"]]
    )
    return [finding for finding in report.findings if finding.confirmed]


def _change_order(changes: pd.Series[Any]) -> pd.Series[Any]:
    return changes.map({"broken": 0, "fixed": 1}).fillna(2)


def _aligned(
    cases: Sequence[Case] | None, logs: list[list[Case] | None], caveats: list[str]
) -> tuple[list[Case], list[list[Case] | None]]:
    """Return the cases that all sources have, each with an id of its own, and each log's cases in that order."""
    lists = [list(source) for source in (cases, *logs) if source is not None]
    if not lists:
        raise MechdxError("Two models are compared on `cases`. Pass a file, a DataFrame or a list of them.")
    for index in range(1, len(lists)):
        pairs = pairing.paired(lists[0], lists[index], caveats)
        for earlier in range(index):  # these are aligned with the first already
            lists[earlier] = [lists[earlier][in_first] for in_first, _ in pairs]
        lists[index] = [lists[index][in_other] for _, in_other in pairs]
    shared = case_table.identified(lists[0], caveats)
    aligned_logs = iter(lists if cases is None else lists[1:])

    def completed(log: list[Case]) -> list[Case]:
        return [
            replace(logged, id=case.id, expected=case.expected if logged.expected is None else logged.expected)
            for logged, case in zip(log, shared, strict=True)
        ]

    return shared, [None if log is None else completed(next(aligned_logs)) for log in logs]


def _table(
    cases: Sequence[Case], sides: Sequence[Sequence[Graded]], set_apart: Sequence[Mapping[str, str]]
) -> pd.DataFrame:
    """Return a row for each case, with both sides' labels and replies.

    A reply that never got to an answer has failed, or a model that falls silent would seem not to have changed.
    """
    rows = []
    for index, case in enumerate(cases):
        pair = [side[index] for side in sides]
        notes = [reasons.get(str(case.id)) for reasons in set_apart]
        labels = [Label.FAIL if note else outcome.case.label for outcome, note in zip(pair, notes, strict=True)]
        problems = [
            outcome.problem or _UNSURE for outcome, label in zip(pair, labels, strict=True) if label == Label.UNKNOWN
        ]
        change = "none"
        if labels[0] != labels[1]:
            change = "fixed" if labels[1] == Label.PASS else "broken"
        row: dict[str, Any] = {"id": case.id, "status": "skipped" if problems else "ok"}
        row |= {"reason": problems[0] if problems else None, "change": None if problems else change}
        row |= {"label_a": str(labels[0]), "label_b": str(labels[1])}
        row |= {"prompt": prompt_of(case), "expected": cell_text(case.expected) or None}
        row |= {"earlier_messages": earlier_messages(case) or None, "media": media_names(case) or None}
        for name, outcome, note in zip("ab", pair, notes, strict=True):
            row |= {f"reply_{name}": reply_of(outcome.case) or None, f"note_{name}": note}
            row[f"steps_{name}"] = len(steps_of(outcome.case)) or None
            row[f"prompt_{name}"] = own if (own := prompt_of(outcome.case)) != row["prompt"] else None
            row[f"margin_{name}"] = outcome.margin
            row[f"prediction_{name}"] = outcome.prediction or None
        rows.append(row)
    table = pd.DataFrame(rows, dtype=object).astype({"margin_a": float, "margin_b": float})
    empty = [name for name in table.columns[6:] if table[name].isna().all()]
    return table.drop(columns=empty)
