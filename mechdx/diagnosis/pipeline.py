"""`diagnose`, and the order of its steps.

1. Plan the steps within the budget (`plan`). A time is first turned into calls (`timetable`).
2. Answer and grade the cases (`evaluator`), set apart failures that are no wrong answers (`triage`), and split the
   rest into a discovery half and a confirmation half (`split`).
3. Propose hypotheses from the discovery half (`proposing`, and with a judge `judging`), and collect those of the
   analyzers (`analyzer_runs`) and, in an open model, of its heads (`mechanism`). Measured on the cases, each is a lead.
4. Choose remedies on the discovery half, or fit them to it (`repair`). Test them on the other (`remedy_trials`), and
   measure their harm (`side_effects`).
5. Do the same for the leads (`selection`), put those in words (`findings`), and explain each failure (`explanations`).
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from mechdx.analyzers.base import registry
from mechdx.analyzers.base.judges import GraderOption
from mechdx.core.case import Case, Label
from mechdx.core.errors import MechdxError, RemoteFailure, message_of, require_extra
from mechdx.core.formatting import abridged_list, count, listed
from mechdx.core.groups import columns_of
from mechdx.core.progress import notify
from mechdx.core.stacks import StackKind
from mechdx.core.validation import Count, Natural, check_option
from mechdx.core.versions import versions
from mechdx.diagnosis import analyzer_runs, case_table, failure_groups, proposing, relatedness, remedy_trials, split
from mechdx.diagnosis.budget import Budget
from mechdx.diagnosis.case_pictures import pictures_of
from mechdx.diagnosis.evaluator import Evaluator
from mechdx.diagnosis.examples import Features, read_examples
from mechdx.diagnosis.explanations import explanations
from mechdx.diagnosis.findings import ranked_findings, verdict
from mechdx.diagnosis.judging import JUDGE, QUESTIONS, Judging
from mechdx.diagnosis.marking import check_features
from mechdx.diagnosis.plan import WHITE_BOX_STEPS, PlannedAnalyzer, make_plan
from mechdx.diagnosis.records import DiagnosisPlan, Finding, PlanStep, Status
from mechdx.diagnosis.remedies.treatment import Remedy
from mechdx.diagnosis.report import Report
from mechdx.diagnosis.scores import Scoring
from mechdx.diagnosis.selection import LeadSet
from mechdx.diagnosis.side_effects import OtherCases, SideEffects
from mechdx.diagnosis.study import StepOutput, Study
from mechdx.diagnosis.timetable import Timetable
from mechdx.diagnosis.triage import ENDINGS, GRADING, triage
from mechdx.models.base import Model
from mechdx.models.budget import CallBudget
from mechdx.models.loading import load
from mechdx.models.metering import Meter, record_loss
from mechdx.models.resuming import incomplete, resumable
from mechdx.readers import read_cases
from mechdx.readers.naming import name_of

_REMEDY_NAMES = {
    "prompt": "additions to the prompt",
    "drop_sentence": "leaving a sentence out",
    "debias": "voting over the options' orders",
    "longer": "longer replies",
    "edits": "edits",
}


def diagnose(
    model: Any,
    cases: Any = None,
    budget: Any = None,
    grader: GraderOption = None,
    *,
    name: str | None = None,
    columns: Mapping[str, str] | None = None,
    group: str | None = None,
    score: str | None = None,
    features: Features | None = None,
    topics: bool = False,
    judge: Any = None,
    questions: str | Sequence[str] = (),
    keep: Any = None,
    reworded: Any = None,
    options: Mapping[str, Mapping[str, Any]] | None = None,
    max_new_tokens: int | None = None,
    seed: int = 0,
    progress: bool = True,
    checkpoint: str | Path | None = None,
) -> Report:
    """Find out why a model fails these cases, confirm it on held-out ones, and test what helps.

    Args:
        model: Anything that `load` takes, or None for stored replies.
        cases: Anything that `read_cases` takes.
        budget: The most model calls, or a time such as "5 minutes". By default it follows from the number of cases.
        grader: A function or a judge model, as `grade` takes it.
        name: What the report calls the evaluation. By default its task, or the name of its file.
        columns: Which field of a case each column fills, as `read_cases` takes it.
        group: A column whose cases are related, and must stay in one half. By default that is found from the data.
        score: A column of graded scores, such as 1 to 5, to take for the outcome; "-name" if lower is better.
        features: Your own functions of a `Case`, by name. Each gives a number, a flag, a category or a list of them.
        topics: Whether to look for topics by meaning. It needs the `local` extra, and downloads all-MiniLM-L6-v2.
        judge: A model, as `load` takes it, that proposes hypotheses in words and answers `questions`.
        questions: Your own yes-or-no questions, which the judge answers for every case.
        keep: Other cases, as `read_cases` takes them, that a remedy must not hurt.
        reworded: The same task in other words, to see how far a remedy carries over. By default held-out cases get an
            opening sentence and other first names.
        options: Analyzers' own options, by the analyzer's key.
        max_new_tokens: The longest reply that is written.
        seed: Fixes the halves and every sample.
        progress: Whether to show the plan first, and progress bars.
        checkpoint: A folder in which the models' work is saved as it goes. The same call resumes from it.
    """
    if cases is None or callable(cases) or isinstance(cases, Model):
        raise MechdxError("The model comes first and the cases second. For a stored log: diagnose(None, cases).")
    check_option("name", name, str | None)
    cases = read_cases(cases, columns)
    diagnosis = _Diagnosis(
        model,
        cases,
        budget,
        grader,
        options or {},
        max_new_tokens,
        group=group,
        score=score,
        features={} if features is None else features,
        topics=topics,
        judging=Judging.of(judge, questions),
        keep=keep,
        reworded=reworded,
        seed=seed,
        progress=progress,
    )
    with resumable("diagnose", diagnosis.cases, checkpoint) as meter:
        report = diagnosis.run(meter)
    report.about["evaluation"] = name or name_of(cases)
    report.pictures = pictures_of(diagnosis.cases, (report.cases["label"] == "fail").tolist())
    return report


def diagnose_graded(cases: Sequence[Case], grader: GraderOption, group: str | None, scoring: Scoring | None) -> Report:
    """Diagnose stored cases that a comparison has graded. A `grader` only keeps their labels from being disputed."""
    diagnosis = _Diagnosis(None, cases, None, grader, {}, None, features={}, judging=None, group=group, scoring=scoring)
    with resumable("diagnose", diagnosis.cases, None) as meter:
        return diagnosis.run(meter)


def plan_diagnosis(
    model: Any,
    cases: Any,
    budget: Any = None,
    grader: GraderOption = None,
    *,
    judge: Any = None,
    questions: str | Sequence[str] = (),
    keep: Any = None,
    reworded: Any = None,
    options: Mapping[str, Mapping[str, Any]] | None = None,
    max_new_tokens: int | None = None,
) -> DiagnosisPlan:
    """Return what `diagnose` would run, and the most calls that it would make. No call is made.

    Args:
        model: Anything that `load` takes, or None for stored replies.
        cases: Anything that `read_cases` takes.
        budget: The most model calls. A time is accepted but not applied, since it takes calls to measure the speed.
        grader: A function or a judge model, as `grade` takes it.
        judge: A model that proposes hypotheses in words and answers `questions`. Its calls are counted too.
        questions: Your own yes-or-no questions about every case.
        keep: Other cases that a remedy must not hurt.
        reworded: The same task in other words.
        options: Analyzers' own options, by the analyzer's key.
        max_new_tokens: The longest reply that is written.
    """
    diagnosis = _Diagnosis(
        model,
        cases,
        budget,
        grader,
        options or {},
        max_new_tokens,
        features={},
        judging=Judging.of(judge, questions),
        keep=keep,
        reworded=reworded,
    )
    return diagnosis.planned()[0]


class _Diagnosis:
    """One run of `diagnose`. Building it checks the arguments and loads the model, and makes no call."""

    def __init__(
        self,
        model: Any,
        cases: Any,
        budget: Any,
        grader: GraderOption,
        options: Mapping[str, Mapping[str, Any]],
        max_new_tokens: int | None,
        *,
        features: Features,
        judging: Judging | None,
        keep: Any = None,
        reworded: Any = None,
        group: str | None = None,
        score: str | None = None,
        scoring: Scoring | None = None,
        topics: bool = False,
        seed: int = 0,
        progress: bool = False,
    ) -> None:
        for name, value, hint in (
            ("grader", grader, GraderOption),
            ("options", options, Mapping),
            ("max_new_tokens", max_new_tokens, Count | None),
            ("score", score, str | None),
            ("topics", topics, bool),
            ("seed", seed, Natural),
        ):
            check_option(name, value, hint)
        check_features(features)
        self.budget = Budget.parse(budget)
        self.output = StepOutput()
        """What all the steps have added so far."""
        self.cases = case_table.identified(cases, self.output.caveats)
        relatedness.check_group(self.cases, group)
        self.scoring = scoring or Scoring.of(
            self.cases, score, self.output.caveats, is_graded_otherwise=grader is not None
        )
        if self.scoring is not None:
            self.cases = self.scoring.labelled(self.cases)
        if topics:
            require_extra("local", "Finding topics", "torch", "transformers", "einops", "jaxtyping")
            from mechdx.engine.sentence_vectors import encoder

            encoder()  # a download that fails should do so before any call is paid for
        for key, user_options in options.items():
            analyzer_class = registry.analyzers.get(key)
            check_option(f"options[{key!r}]", user_options, Mapping)
            defaults = analyzer_class.for_diagnosis(self.cases)
            if isinstance(defaults, str):  # the reason why it is not run by default
                defaults = {}
            analyzer_class(**{**defaults, **user_options})  # raises if an option is wrong
        self.group = group
        self.features = features
        self.topics = topics
        self.judging = judging
        self.options = options
        self.seed = seed
        self.progress = progress
        self.call_budget = CallBudget(self.budget.calls, meter=Meter(self.budget.calls))
        loaded = None if model is None else load(model)
        if loaded is not None and loaded.stack_kind == StackKind.INNER:
            raise MechdxError("`diagnose` takes the whole model, and not one of its encoders or towers.")
        self.evaluator = Evaluator(
            loaded, self.cases, self.call_budget, grader=grader, max_new_tokens=max_new_tokens, progress=progress
        )
        self.others = OtherCases.read(self.evaluator, keep, reworded, seed, self.output.caveats)
        self.timetable: Timetable | None = None

    def planned(self) -> tuple[DiagnosisPlan, dict[str, PlannedAnalyzer]]:
        return make_plan(self.evaluator, self.cases, self.budget, self.options, self.judging, self.others)

    def run(self, meter: Meter) -> Report:
        if self.budget.seconds is not None and self.evaluator.model is not None:
            self.timetable = Timetable(self.evaluator, self.budget.seconds)
            self.budget = self.timetable.budget(self.cases, self.seed)
            self.call_budget.limit = self.budget.calls
        self.plan, analyzers = self.planned()
        if self.progress:
            notify(repr(self.plan))
        study = self._grade_and_split()
        lead_set = LeadSet(study)
        remedies: list[Remedy] = []
        left_out = proposing.propose(
            study,
            lead_set,
            counted=self.triage.reasons,
            outcomes=[self.scoring.column] if self.scoring else [],
            trusted=self.features,
            topics=self.topics,
        )
        if text := proposing.left_out_text(left_out):
            self.output.not_run["some slices"] = text
            self.output.caveats.append(text)
        for step in [step for step in self.plan.steps if step.key != "answers"]:
            if step.calls and not (
                np.nansum(study.failed) or (study.set_apart and step.key == "remedies") or step.key == QUESTIONS
            ):
                self.output.not_run[step.key] = "No failure is left to explain."
            elif np.isnan(study.failed).all() and step.key in analyzers and step.key not in self.output.results:
                self.output.not_run[step.key] = "Every case was set apart."
            elif step.calls and self.call_budget.meter.outages:
                self.output.not_run[step.key] = "The model had stopped answering."
            if step.key in self.output.not_run:
                self.plan.steps.remove(step)
                continue
            with self._running(step):
                if step.key == "remedies":
                    remedies = self._test_remedies(study, lead_set, step)
                elif self.judging is not None and step.key in (QUESTIONS, JUDGE):
                    self.judging.run(study, lead_set, step, self.output)
                elif step.key in WHITE_BOX_STEPS:
                    self._run_white_box_step(study, lead_set, step)
                else:
                    self._run_analyzer(study, lead_set, analyzers[step.key], step)
        return self._report(study, lead_set, remedies, meter)

    @contextmanager
    def _running(self, step: PlanStep) -> Iterator[None]:
        """Limit a step's calls and time, so that it takes nothing from later steps. If it breaks, the rest go on."""
        paid = self.call_budget.paid
        later = self.plan.steps[self.plan.steps.index(step) + 1 :]
        promised = sum(later_step.calls for later_step in later)
        self.call_budget.limit = (self.plan.calls if self.budget.calls is None else self.budget.calls) - promised
        if self.timetable is not None:
            self.call_budget.deadline = self.timetable.deadline(step, later)
        refused = self.call_budget.refused
        try:
            yield
        except Exception as error:
            if step.key == "answers":
                raise
            if isinstance(error, RemoteFailure):
                record_loss(str(error))
            step.broke, step.outcome = True, message_of(error)
        step.made = self.call_budget.paid - paid
        if self.call_budget.refused > refused:
            self.output.caveats.append(f"`{step.key}` ran out of budget, and saw fewer cases than planned.")

    def _grade_and_split(self) -> Study:
        answers = next((step for step in self.plan.steps if step.key == "answers"), None)
        if answers is None:
            graded = case_table.graded_within(self.evaluator, self.cases, 0, self.seed)
        else:
            with self._running(answers):
                graded = case_table.graded_within(self.evaluator, self.cases, answers.cases, self.seed)
            answers.made = self.call_budget.paid
            passed = sum(outcome.case.label == Label.PASS for outcome in graded)
            answers.outcome = f"It gets {passed:,} of {count(len(graded), 'case')} right."
        if self.scoring is not None:
            graded = self.scoring.with_reasons(graded)
        caveats = self.output.caveats
        cases = [outcome.case for outcome in graded]
        examples = read_examples(cases, self.features, caveats)
        has_grader = self.evaluator.grader is not None or self.scoring is not None
        self.triage = triaged = triage(graded, examples, has_grader, self.progress)
        apart = triaged.set_apart
        failed = np.array(
            [np.nan if case.id in apart or case.label == Label.UNKNOWN else case.label == Label.FAIL for case in cases],
            float,
        )
        if np.isnan(failed).all() and not apart:
            message = f"No case could be graded. {' '.join(case_table.ungraded_caveats(graded)[:2])}"
            if spare := [repr(name) for name in columns_of(cases)[1:]]:
                message += f" If one of {abridged_list(spare, 8)} holds it, say so with `columns=` or --column."
                message += " For graded scores, such as 1 to 5, use `score=` or --score."
            raise MechdxError(message.strip())
        caveats += case_table.ungraded_caveats(graded, apart) + triaged.caveats
        self.output.results |= triaged.results
        self.output.not_run |= triaged.not_run
        groups, clusters = relatedness.relations(examples, failed, self.group, caveats)
        scores = self.scoring.values(cases) if self.scoring else None
        return Study(
            evaluator=self.evaluator,
            cases=cases,
            failed=failed,
            margins=np.array([outcome.margin for outcome in graded]),
            groups=groups,
            clusters=clusters,
            confirming=split.halves(cases, clusters, failed, self.seed),
            set_apart=apart,
            examples=examples,
            scores=scores,
            severity=self.scoring.severity(scores) if self.scoring and scores is not None else None,
            seed=self.seed,
            progress=self.progress,
        )

    def _run_analyzer(self, study: Study, lead_set: LeadSet, planned: PlannedAnalyzer, step: PlanStep) -> None:
        result = self.output.results.get(step.key) if step.key in (GRADING, ENDINGS) else None
        if step.key != GRADING and np.isfinite(study.failed).any():
            result = analyzer_runs.run_analyzer(study, lead_set, planned, result)
        assert result is not None
        step.outcome, step.cases = result.finding, result.summary["n_cases"]
        step.broke = result.summary["n_error"] > result.summary["n_ok"]
        if step.broke:
            errors = result.table["reason"][result.table["status"] == "error"]
            step.outcome = f"It failed on {count(len(errors), 'case')}: {errors.mode().iloc[0]}"
        self.output.results[step.key] = result
        self.output.caveats += analyzer_runs.stored_label_caveats(study, result)

    def _run_white_box_step(self, study: Study, lead_set: LeadSet, step: PlanStep) -> None:
        output: StepOutput = WHITE_BOX_STEPS[step.key].investigate(study, step, self.output)
        for key, lead in output.leads:
            seen = {study.row_of[name] for name in lead.ids}
            lead_set.add(key, lead, scale=max(np.isfinite(study.failed).sum() / max(len(seen), 1), 1.0))
        self.output.candidates += output.candidates
        self.output.results |= output.results
        self.output.not_run |= output.not_run
        self.output.caveats += output.caveats
        step.outcome = output.outcome

    def _test_remedies(self, study: Study, lead_set: LeadSet, step: PlanStep) -> list[Remedy]:
        chosen = list(self.output.candidates)
        if step.calls:
            if result := analyzer_runs.run_without_phrase(study, lead_set):
                self.output.results[analyzer_runs.WITHOUT_PHRASE] = result
            chosen += remedy_trials.candidates(lead_set)
        tested = remedy_trials.confirm(study, chosen, SideEffects(study, self.others))
        step.outcome = (
            f"{count(len(tested), 'remedy')} tested on the confirmation half."
            if chosen
            else f"{_no_remedy_text(lead_set, self.output)} on the discovery half."
        )
        return tested

    def _report(self, study: Study, lead_set: LeadSet, remedies: list[Remedy], meter: Meter) -> Report:
        results = self.output.results
        tested = lead_set.confirm()
        explained = explanations(study, self.triage, results, tested)
        findings = ranked_findings(study, self.triage, tested, explained)
        for finding in findings:
            plotted = results.get(str(finding.plot[0])) if finding.plot else None
            if plotted is None or not plotted.views:
                finding.plot = None
        graded = np.isfinite(study.failed)
        apart = len(study.set_apart)
        counts = {
            "cases": len(study.cases),
            "passed": int((study.failed == 0).sum()),
            "failed": int((study.failed == 1).sum()) + apart,
            "set_apart": apart,
            "ungraded": int((~graded).sum()) - apart,
            "discovery": int((graded & ~study.confirming).sum()),
            "confirmation": int((graded & study.confirming).sum()),
            "groups": len(set(study.clusters[graded])),
            "leads": lead_set.tried,
        }
        status = _status(counts, findings)
        model = study.model
        was_asked = any(step.key == "answers" for step in self.plan.steps)
        not_run = self.plan.not_run | self.output.not_run
        self.plan.not_run = {key: why for key, why in not_run.items() if key not in results}
        return Report(
            status=status,
            incomplete=incomplete(meter),
            verdict=verdict(status, counts, findings, model.name if model and was_asked else None, incomplete(meter)),
            counts=counts,
            findings=findings,
            remedies=remedies,
            groups=failure_groups.groups(
                study, self.triage, findings, results, by_column=status in ("all_failed", "too_few")
            ),
            plan=self.plan,
            cases=case_table.case_table(study, explained),
            results=results,
            caveats=list(dict.fromkeys(self.output.caveats + self.evaluator.journal.caveats)),
            about={
                "model": model and model.describe(),
                "seed": self.seed,
                **({"judge": self.judging.judge.describe()} if self.judging else {}),
                **({"score": asdict(self.scoring)} if self.scoring else {}),
                "calls": {**meter.counts, "made": self.call_budget.paid, "shared": self.call_budget.shared},
                "checks": [str(check) for check in self.evaluator.journal.checks.values()],
                "versions": versions(),
            },
        )


def _no_remedy_text(lead_set: LeadSet, output: StepOutput) -> str:
    """Return the start of the sentence that says why no remedy was tested."""
    leads = [*lead_set.chosen(), *(tested for tested in lead_set.leads if tested.lead.role == "symptom")]
    kinds = sorted({_REMEDY_NAMES[tested.lead.remedy.kind] for tested in leads if tested.lead.remedy})
    text = f"No help came from {listed(kinds)}" if kinds else "No remedy suggested itself"
    arms = []
    for result in output.results.values():
        declared = registry.analyzers.get(result.analyzer).arms if "unmeasured" in result.summary else ()
        if any(arm.remedy for arm in declared):
            called = {arm.name: arm.called for arm in declared}
            arms += [called.get(name, f"with `{name}`") for name in result.summary["unmeasured"]]
    if arms:
        silent = f"Nothing was measured {listed(arms)}: no reply reached an answer"
        return f"{silent}. Otherwise, {text[0].lower()}{text[1:]}" if kinds else silent
    return text


def _status(counts: Mapping[str, int], findings: Sequence[Finding]) -> Status:
    if not counts["failed"]:
        return "no_failures"
    if not counts["passed"]:
        return "all_failed"
    if any(finding.confirmed for finding in findings):
        return "confirmed"
    too_few = (
        min(counts["failed"], counts["passed"]) < 10
        or counts["failed"] + counts["passed"] < 40
        or counts["groups"] < relatedness.FEWEST_GROUPS
    )
    return "too_few" if too_few else "nothing_confirmed"
