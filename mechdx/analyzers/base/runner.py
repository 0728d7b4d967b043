"""What all analyzers share: selection, batching, isolation of failing cases, progress and the result's table."""

from __future__ import annotations

import math
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import Field, fields
from itertools import repeat
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol, Self, cast

import numpy as np
import pandas as pd
import xarray as xr

from mechdx.analyzers.base.types import Conclusion, Measurement, RunEstimate, Signal
from mechdx.core.case import Case, Label
from mechdx.core.errors import CaseError, MechdxError, RemoteFailure, isolated, message_of
from mechdx.core.formatting import about, abridged_list, count
from mechdx.core.journal import Journal
from mechdx.core.progress import progress_bar
from mechdx.core.sampling import sample
from mechdx.core.versions import versions
from mechdx.models.base import Model
from mechdx.models.batching import batched, case_ids
from mechdx.models.loading import load
from mechdx.models.metering import record_loss
from mechdx.models.resuming import current_checkpoint, resumable
from mechdx.models.retrying import run_with_retries
from mechdx.readers import read_cases
from mechdx.results.accounting import with_account
from mechdx.results.result import Result

Outcome = Measurement | Exception

LONG_RUN = 60
"""Seconds from which a run says beforehand how long it will take."""


class Runnable(Protocol):
    """The part of `Analyzer` that the runner uses. `Analyzer` documents each member."""

    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]
    key: ClassVar[str]
    question: ClassVar[str]
    signals: ClassVar[tuple[Signal, ...]]
    streams: ClassVar[bool]

    @property
    def evidence(self) -> str: ...
    @property
    def requires(self) -> frozenset[str]: ...
    @property
    def max_cases(self) -> int | None: ...
    @property
    def seed(self) -> int: ...

    def why_not(self, model: Model | None, *, prove: bool) -> str | None: ...
    def why_not_case(self, case: Case) -> str | None: ...
    def studied(self, model: Model) -> Model: ...
    def resolve_options(self, model: Model | None, cases: Sequence[Case]) -> Self: ...
    def start(self, model: Model | None, cases: Mapping[str, Case], journal: Journal) -> None: ...
    def prepare(self, model: Model | None, case: Case) -> Any: ...
    def cost(self, model: Model | None, prepared: Any) -> int: ...
    def estimate_calls(
        self, model: Model | None, cases: Mapping[str, Case], batch: Sequence[Any]
    ) -> tuple[int, int]: ...
    def expected_seconds(self, model: Model | None, batch: Sequence[Any]) -> float | None: ...
    def faster_way(self, model: Model | None) -> str | None: ...
    def measure(self, model: Model | None, batch: Sequence[Any], journal: Journal) -> Iterable[Outcome]: ...
    def conclude(self, model: Model | None, measured: Sequence[Measurement], journal: Journal) -> Conclusion: ...


def load_for(analyzer: Runnable, model: Any) -> Model | None:
    """Return the loaded model, or raise if the analyzer cannot run on it."""
    if model is None and analyzer.requires:
        raise MechdxError(f"{analyzer.key} needs a model. Pass a hub id, a folder or a loaded model.")
    loaded: Model | None = None if model is None else analyzer.studied(load(model))
    if reason := analyzer.why_not(loaded, prove=False):  # the run has its own checks, on the user's input
        raise MechdxError(f"{analyzer.key} cannot run: {reason}")
    return loaded


def _select(
    analyzer: Runnable, model: Any, cases: Any, journal: Journal
) -> tuple[Model | None, dict[str, Case], list[float] | None]:
    """Return the loaded model, the cases to analyze by id, and their weights if they are a sample."""
    everything = read_cases(cases)  # first: a mistyped path should not wait for a model to load
    loaded = load_for(analyzer, model)
    weights = sample(everything, analyzer.max_cases, analyzer.seed)
    if sampled := len(weights) < len(everything):
        journal.caveat(f"A seeded sample of {len(weights)} of the {len(everything)} cases was analyzed.")
    ids = case_ids(everything, journal)
    return loaded, {ids[index]: everything[index] for index in weights}, list(weights.values()) if sampled else None


def estimate(analyzer: Runnable, model: Any, cases: Any) -> RunEstimate:
    """Return what a run would take. The cases are prepared, and none is measured."""
    loaded, chosen, _ = _select(analyzer, model, cases, Journal())
    outcomes: dict[str, Outcome] = {}
    calls = cached = 0
    seconds = 0.0
    with resumable(analyzer.key, chosen.values()), nullcontext() if loaded is None else loaded.in_use():
        analyzer = analyzer.resolve_options(loaded, list(chosen.values()))
        for batch in _batches(analyzer, _prepare_cases(analyzer, loaded, chosen, outcomes), loaded):
            prepared = [item.prepared for item in batch]
            batch_calls, batch_cached = analyzer.estimate_calls(loaded, chosen, prepared)
            calls += batch_calls
            cached += batch_cached
            seconds += analyzer.expected_seconds(loaded, prepared) or 0
    skipped = Counter(str(_status_of(outcome)[1]) for outcome in outcomes.values())
    return RunEstimate(
        analyzer.key, len(chosen) - len(outcomes), int(calls), int(cached), dict(skipped), seconds or None
    )


def run(analyzer: Runnable, model: Any, cases: Any, progress: bool, checkpoint: str | Path | None = None) -> Result:
    """Run an analyzer: select and prepare the cases, measure them in batches, conclude, and build the result."""
    journal = Journal()
    loaded, chosen, weights = _select(analyzer, model, cases, journal)
    outcomes: dict[str, Outcome] = {}
    with (
        resumable(analyzer.key, chosen.values(), checkpoint) as meter,
        nullcontext() if loaded is None else loaded.in_use(),
    ):
        analyzer = analyzer.resolve_options(loaded, list(chosen.values()))
        with progress_bar(analyzer.key, len(chosen), journal, progress) as set_done:
            analyzer.start(loaded, chosen, journal)
            try:
                batches = _batches(analyzer, _prepare_cases(analyzer, loaded, chosen, outcomes), loaded)
                for index, batch in enumerate(batches):
                    prepared = [item.prepared for item in batch]
                    if progress and index == 0:
                        _announce_duration(analyzer, loaded, prepared, len(chosen) - len(outcomes), journal)
                    journal.count({"estimated": sum(analyzer.cost(loaded, item) for item in prepared)})
                    _measure(analyzer, loaded, batch, journal, outcomes)
                    set_done(len(outcomes))
            except RemoteFailure as failure:
                record_loss(str(failure))
                if not any(isinstance(outcome, Measurement) for outcome in outcomes.values()):
                    raise
                outcomes = dict.fromkeys(chosen, failure) | outcomes
            outcomes = {case_id: outcomes[case_id] for case_id in chosen}
            for (case_id, outcome), weight in zip(outcomes.items(), weights or repeat(1.0), strict=False):
                if isinstance(outcome, Measurement):
                    outcome.id = case_id
                    outcome.weight = weight
                    outcome.label = outcome.label or cast("Label | None", chosen[case_id].label)
            conclusion = _conclude(analyzer, loaded, outcomes, journal)
        if checkpoint and (saved := current_checkpoint()) and not saved.used:
            journal.caveat("Nothing was saved in the checkpoint: only a model's work is, and none was asked.")

    table = _table(analyzer, chosen, outcomes)
    if weights:
        table["weight"] = weights
    statuses = {f"n_{status}": int((table["status"] == status).sum()) for status in ("ok", "skipped", "error")}
    result = Result(
        analyzer=analyzer.key,
        finding=conclusion.finding,
        summary={"n_cases": len(chosen), **statuses, **conclusion.summary},
        table=table,
        arrays=_with_labels(conclusion, chosen),
        checks=list(journal.checks.values()),
        caveats=journal.caveats + _case_caveats(outcomes),
        views=conclusion.views,
        about=about_run(analyzer, loaded, journal),
    )
    return with_account(result, meter)


def _announce_duration(
    analyzer: Runnable, model: Model | None, first_batch: list[Any], n_cases: int, journal: Journal
) -> None:
    """Tell the user how long a long run will take, judging by up to eight cases of its first batch."""
    timed = first_batch[:: math.ceil(len(first_batch) / 8)]
    seconds = (analyzer.expected_seconds(model, timed) or 0) * n_cases / len(timed)
    if seconds >= LONG_RUN:
        advice = (
            ", less what its checkpoint holds." if current_checkpoint() else ". With `checkpoint`, it can be resumed."
        )
        journal.notify(
            f"{analyzer.key} expects to take {about(seconds)}{advice} {analyzer.faster_way(model) or ''}".strip()
        )


class _PreparedCase(NamedTuple):
    """A case, with its id and what the analyzer's `prepare` returned for it."""

    id: str
    case: Case
    prepared: Any


def _batches(analyzer: Runnable, items: Iterable[_PreparedCase], model: Model | None) -> Iterable[list[_PreparedCase]]:
    """Return the prepared cases in batches. An analyzer that `streams` gets them all in one."""
    if not analyzer.streams:
        return batched(items, model)
    everything = list(items)
    return [everything] if everything else []


def _prepare_cases(
    analyzer: Runnable, model: Model | None, cases: dict[str, Case], outcomes: dict[str, Outcome]
) -> Iterator[_PreparedCase]:
    """Yield the cases, prepared as they are asked for. The errors of those that cannot be go to `outcomes`."""
    for case_id, case in cases.items():
        try:
            if reason := analyzer.why_not_case(case):
                raise CaseError(reason)
            prepared = analyzer.prepare(model, case)
        except Exception as error:
            outcomes[case_id] = isolated(error)
            continue
        yield _PreparedCase(case_id, case, prepared)


def _measure(
    analyzer: Runnable, model: Model | None, batch: list[_PreparedCase], journal: Journal, outcomes: dict[str, Outcome]
) -> None:
    """Measure a batch, and add each case's measurement or error to `outcomes`."""

    def measure(items: list[_PreparedCase]) -> Iterable[Outcome]:
        return analyzer.measure(model, [item.prepared for item in items], journal)

    for item, outcome in run_with_retries(batch, measure):
        outcomes[item.id] = outcome


def _status_of(outcome: Outcome) -> tuple[str, str | None]:
    """Return an outcome's `status` and `reason`, as the table shows them."""
    if isinstance(outcome, Measurement):
        return "ok", None
    if isinstance(outcome, CaseError):
        return "skipped", str(outcome)
    return "error", message_of(outcome)


def _conclude(analyzer: Runnable, model: Model | None, outcomes: dict[str, Outcome], journal: Journal) -> Conclusion:
    """Return the analyzer's conclusion, or one that says why no case could be analyzed."""
    if measured := [outcome for outcome in outcomes.values() if isinstance(outcome, Measurement)]:
        return analyzer.conclude(model, measured, journal)
    reasons = Counter(_status_of(outcome)[1] for outcome in outcomes.values())
    prefix = "" if len(reasons) == 1 else "The commonest reason: "
    return Conclusion(f"No case could be analyzed. {prefix}{reasons.most_common(1)[0][0]}", {}, xr.Dataset())


def _with_labels(conclusion: Conclusion, cases: dict[str, Case]) -> xr.Dataset:
    """Return the conclusion's arrays, with the FAIL and PASS means that its `by_label` asks for."""
    arrays = conclusion.arrays
    labels = np.array([str(cases[name].label) for name in arrays["case"].values] if conclusion.by_label else [])
    if not {"fail", "pass"} <= set(labels):
        return arrays
    groups = ["fail", "pass", "difference"]
    with warnings.catch_warnings(action="ignore"):  # a site that no case of a group has
        for name in conclusion.by_label:
            failed, passed = (arrays[name].isel(case=labels == label).mean("case") for label in groups[:2])
            arrays[f"{name}_by_label"] = xr.concat([failed, passed, failed - passed], "outcome")
    return arrays.assign_coords(outcome=groups)


def _table(analyzer: Runnable, cases: dict[str, Case], outcomes: dict[str, Outcome]) -> pd.DataFrame:
    """Return the result's table, with a row for each case."""
    measured = [outcome if isinstance(outcome, Measurement) else Measurement({}) for outcome in outcomes.values()]
    statuses, reasons = zip(*map(_status_of, outcomes.values()), strict=True)
    columns: dict[str, Any] = {"id": list(outcomes), "status": statuses, "reason": pd.Series(reasons, dtype=object)}
    labels = [measurement.label or case.label for measurement, case in zip(measured, cases.values(), strict=True)]
    if any(labels):
        columns["label"] = pd.Series([label and str(label) for label in labels], dtype=object)
    for signal in analyzer.signals:
        columns[signal.name] = np.array([measurement.signals.get(signal.name) for measurement in measured], dtype=float)
    for name in dict.fromkeys(name for measurement in measured for name in measurement.texts):
        columns[name] = pd.Series([measurement.texts.get(name) for measurement in measured], dtype=object)
    return pd.DataFrame(columns)


def _case_caveats(outcomes: dict[str, Outcome]) -> list[str]:
    """Return each distinct caveat or error once, with the cases that it is about."""
    remarks: dict[tuple[str, str], list[str]] = {}
    for case_id, outcome in outcomes.items():
        status, reason = _status_of(outcome)
        for text in outcome.caveats if isinstance(outcome, Measurement) else [str(reason)]:
            remarks.setdefault((status, text), []).append(case_id)
    caveats = []
    for status, verb in (("error", " failed"), ("skipped", " skipped"), ("ok", "")):
        group = [(text, ids) for (kind, text), ids in remarks.items() if kind == status]
        shown = group if status == "ok" else group[:5]
        caveats += [f"{count(len(ids), 'case')}{verb} ({abridged_list(ids)}): {text}" for text, ids in shown]
        if rest := sum(len(ids) for _, ids in group[len(shown) :]):
            caveats.append(f"{count(rest, 'more case')}{verb}; the table's `reason` column says why.")
    return caveats


def about_run(analyzer: Runnable, model: Model | None, journal: Journal) -> dict[str, Any]:
    """Return what a result records about its run: the question, options, model, calls and versions."""

    def recorded(value: Any) -> Any:
        if isinstance(value, Model):
            return value.describe()
        if isinstance(value, Mapping):
            return {name: recorded(item) for name, item in value.items()}
        if isinstance(value, list) and value and isinstance(value[0], Case):
            return count(len(value), "case")
        if isinstance(value, range | tuple | list):
            return [recorded(item) for item in value]
        if callable(value):
            return f"function {getattr(value, '__name__', type(value).__name__)}"
        return value

    return {
        "question": analyzer.question,
        "evidence": analyzer.evidence,
        "signals": {signal.name: signal.meaning for signal in analyzer.signals},
        "options": {option.name: recorded(getattr(analyzer, option.name)) for option in fields(analyzer)},
        "model": None if model is None else model.describe(),
        "calls": journal.calls,
        "versions": versions(),
    }
