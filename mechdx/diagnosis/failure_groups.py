"""Failures in counted groups. They describe, and explain nothing, so signals that use the gold answer may serve."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from mechdx.analyzers.base import registry
from mechdx.analyzers.base.leads import sentence
from mechdx.analyzers.base.types import Signal
from mechdx.core.formatting import shortened
from mechdx.diagnosis.columns import columns_of, words_in
from mechdx.diagnosis.records import Finding, Group
from mechdx.diagnosis.study import Study
from mechdx.diagnosis.triage import REASONS, Triage
from mechdx.results.result import Result

_MOST_LEVELS = 6


def groups(
    study: Study, triage: Triage, findings: Sequence[Finding], results: Mapping[str, Result], by_column: bool
) -> list[Group]:
    """Put each failure in the first group that fits it.

    In order, these are: a confirmed way of being wrong, why it was set apart, an audit's flag, a common wrong answer
    and, with `by_column`, a value in its metadata.
    """
    ungrouped = {name: row for name, row in study.row_of.items() if study.failed[row] == 1 or name in study.set_apart}
    members: dict[str, list[str]] = {}

    def assign(group: str, ids: Iterable[str]) -> None:
        for case_id in ids:
            if case_id in ungrouped:
                del ungrouped[case_id]
                members.setdefault(group, []).append(case_id)

    for finding in findings:
        if finding.confirmed and (clause := finding.details.get("clause")):
            overlaps = not ungrouped.keys() >= set(finding.cases[: finding.failures])
            assign(
                sentence(f"{clause} (not counting the failures under an earlier finding)" if overlaps else clause),
                finding.cases,
            )
    for case_id, reason in triage.reasons.items():
        assign(sentence(REASONS[reason].clause), [case_id])
    found = {finding.cause for finding in findings if finding.confirmed and "clause" in finding.details}
    for signal, ids in audit_flags(results):
        if signal.cause not in found:
            ids = [name for name in ids if study.examples[study.row_of[name]].kind or not signal.from_correctness]
            assign(sentence(f"{str(signal.cause).rstrip('.')}: {signal.when}"), ids)

    # An option's letter means nothing from one question to the next, unless a finding says so.
    given = {name: study.examples[row].answer for name, row in ungrouped.items() if not study.examples[row].options}
    for answer, size in Counter(filter(None, given.values())).most_common(_MOST_LEVELS):
        if size >= max(3, len(given) / 10):
            ids = [case_id for case_id in given if given[case_id] == answer]
            example = study.examples[study.row_of[ids[0]]]
            shown = example.written_answer if example.kind == "text" else answer
            assign(f"The model answers “{shortened(shown, 60)}”.", ids)
    if by_column:  # elsewhere a column is tested as a slice, and one that fails that test says nothing
        for group, ids in _column_groups(study, ungrouped).items():
            assign(group, ids)
    assign("Other failures." if members else "Failures in which no pattern was found.", list(ungrouped))
    ranked = sorted(members, key=lambda group: (group == "Other failures.", -len(members[group])))
    return [Group(name=group, cases=members[group]) for group in ranked]


def audit_flags(results: Mapping[str, Result]) -> list[tuple[Signal, list[str]]]:
    """Return the yes-or-no signals of the analyzers that need no model, each with the ids that it flags.

    Signals that do not use the gold answer come first, and then the rarest.
    """
    triaged_causes = {reason.cause for reason in REASONS.values()}
    flags = []
    for audit in registry.analyzers:
        if audit.key not in results or audit.requires:
            continue
        table = results[audit.key].table
        for signal in audit.signals:
            if signal.when and signal.bad == "high" and signal.cause and signal.cause not in triaged_causes:
                flags.append((signal, list(table["id"][table[signal.name] == 1])))
    return sorted(flags, key=lambda flag: (flag[0].from_correctness, len(flag[1])))


def _column_groups(study: Study, rows: Mapping[str, int]) -> dict[str, list[str]]:
    """Group cases, given as rows by id, by the column that most of them have and that has nearest to four values."""
    columns = columns_of([study.examples[row].fields for row in rows.values()])
    categories = [
        column
        for name, column in columns.items()
        if 1 < len(column.rows_of) <= max(len(rows) / 3, 2)
        and not (column.is_list or column.is_prose or words_in(name)[-1:] in (["id"], ["epoch"]))
    ]
    if not categories:
        return {}
    column = max(categories, key=lambda column: (column.present.sum(), -abs(len(column.rows_of) - 4)))
    ids = list(rows)
    return {
        f"`{column.name}` is “{column.spelling(level)}”.": [ids[place] for place in places]
        for level, places in list(column.rows_of.items())[:_MOST_LEVELS]
        if len(places) > 1
    }
