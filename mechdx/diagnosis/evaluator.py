"""Answering and grading cases, the same way for a model as it is and under any remedy."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from mechdx.agents.rendering import trajectory_of
from mechdx.analyzers.base.judges import GraderOption, Judge, load_grader
from mechdx.core.case import Case, Label, aliases
from mechdx.core.errors import CaseError, MechdxError, isolated, message_of
from mechdx.core.formatting import abridged_list, count, shortened
from mechdx.core.groups import columns_of
from mechdx.core.journal import Journal
from mechdx.core.progress import progress_bar
from mechdx.core.reply import stored
from mechdx.diagnosis.case_texts import cell_text
from mechdx.diagnosis.classes import Classes
from mechdx.diagnosis.remedies.treatment import Treatment
from mechdx.grading import termination
from mechdx.grading.extraction import is_unreadable
from mechdx.grading.gold_answers import is_blank
from mechdx.grading.graded_reply import GradedReply, GradingRules
from mechdx.grading.graders import TWO_ARGUMENTS, inputs_of, reply_after_thinking
from mechdx.models.base import Capability, Model
from mechdx.models.budget import CallBudget
from mechdx.models.protocol import Call
from mechdx.models.scheduler import CallGenerator, run_generators
from mechdx.models.wrappers import MemoizedModel
from mechdx.prompts import multiple_choice
from mechdx.prompts.messages import posed
from mechdx.stats.bootstrap import Floats

if TYPE_CHECKING:
    from mechdx.diagnosis.margins import Margin

MOST_UNGRADED = 0.9
"""The largest share of stored replies that may be ungradable before a diagnosis is refused."""
BASE_MODEL_TOKENS = 32
"""A base model never stops by itself, and only its first line is graded."""


class Graded(NamedTuple):
    """A case with its grade, or with the reason why it has none."""

    case: Case
    """With its `label`, and its reply if one was written."""
    margin: float = np.nan
    graded_here: bool = False
    """False for a label that came with the case."""
    problem: str = ""
    """Why it could not be graded."""
    unread: str = ""
    """Why a finished, stored reply gave no verdict, if it gave none."""
    prediction: str = ""
    """For a case that is graded by its margin, what the model answers."""


class Prices(NamedTuple):
    """What a model's work takes, in seconds."""

    reply: float
    """Answering one case."""
    token: float
    """One token of a row through an open model; 0 for any other."""


def is_open(model: Model | None) -> bool:
    """Return whether the model's logits can be read."""
    return model is not None and not model.lacks(Capability.LOGITS, prove=False)


class Evaluator:
    """Answers and grades cases with one model, within a budget. It pays for no reply and no margin twice."""

    def __init__(
        self,
        model: Model | None,
        cases: Sequence[Case],
        call_budget: CallBudget,
        *,
        grader: GraderOption = None,
        max_new_tokens: int | None = None,
        progress: bool = True,
    ) -> None:
        self.model = model
        self.call_budget = call_budget
        self.grader = load_grader(grader)
        self.progress = progress
        self.asked = None if model is None else MemoizedModel(model, call_budget, cases)
        """The model to ask for replies: it counts them, and shares them between analyzers."""
        self.max_new_tokens = max_new_tokens or (BASE_MODEL_TOKENS if model and model.is_base_model else None)
        self._cases = cases
        self._classes = Classes(cases)
        # Beside cases that have a gold answer, `grader(answer, expected)` would fail those that lack one.
        self._needs_no_gold = self.grader is not None and (
            inputs_of(self.grader) != TWO_ARGUMENTS or all(is_blank(case.expected) for case in cases)
        )
        self.journal = Journal()
        """Holds the checks and caveats of all that was asked."""
        self._margins: dict[Hashable, Margin | Exception] = {}
        self._treated: dict[str, Model] = {}
        self._answers: dict[tuple[str, str | None], str] = {}
        self._asked_ids: set[str | None] = set()
        self.prices: Prices | None = None
        """Under a budget in time, what calls were measured to take."""

    def for_cases(self, cases: Sequence[Case]) -> Evaluator:
        """Return an evaluator of other cases, with the same model, budget, grader and journal."""
        other = Evaluator(
            self.model,
            cases,
            self.call_budget,
            grader=self.grader,
            max_new_tokens=self.max_new_tokens,
            progress=self.progress,
        )
        other.journal = self.journal
        return other

    def by_margin(self, case: Case) -> bool:
        """Return whether the case is graded by its margin, with no reply written."""
        return is_open(self.model) and self.grader is None and case.foil is not None and case.expected is not None

    def needs_asking(self, case: Case) -> bool:
        """Return whether the case has no stored outcome, and the model can be asked for one."""
        answered = case.label is not None or case.observed is not None or case.trajectory is not None
        return self.model is not None and not answered and self.gradable(case)

    def was_asked(self, case: Case) -> bool:
        """Return whether the model as it is has answered the case here, so that asking again costs nothing."""
        return case.id in self._asked_ids

    def gradable(self, case: Case) -> bool:
        return self._needs_no_gold or not is_blank(case.expected)

    def graded(self, cases: Sequence[Case]) -> list[Graded]:
        """Grade the cases: stored labels stay, stored replies are graded, and the others are put to the model."""
        asked = [case for case in cases if self.needs_asking(case)]
        fresh = iter(self.afresh(asked))
        if isinstance(self.grader, Judge):
            self._judge_together(self.grader, cases)
        graded = [next(fresh) if self.needs_asking(case) else self._grade_stored(case) for case in cases]
        _check_gradable([outcome for case, outcome in zip(cases, graded, strict=True) if _is_stored_reply(case)])
        return graded

    def _judge_together(self, judge: Judge, cases: Sequence[Case]) -> None:
        """Ask for the verdicts on all stored replies at once, so that a service can give them side by side."""
        replies = (self._stored_reply(case) for case in cases if case.label is None and _is_stored_reply(case))
        with suppress(CaseError):  # it is about one case, and is reported when that one is graded
            judge.verdicts(
                (reply_after_thinking(reply.text), reply.grading_rules.expected, reply.grading_rules.case)
                for reply in replies
                if reply.outcome == "complete" and reply.grading_rules.case
            )

    def _stored_reply(self, case: Case) -> GradedReply:
        grading_rules = GradingRules(grader=self.grader).of(replace(multiple_choice.with_options(case), response=None))
        return GradedReply(stored(str(case.observed), case.finish_reason), grading_rules)

    def right(self, cases: Sequence[Case], treatment: Treatment | None = None, as_written: bool = False) -> Floats:
        """Answer the cases afresh, and return 1 for a right answer, 0 for any other and NaN for an error.

        A reply that gives no answer is not right, or a remedy could win by evading. `as_written` holds margins to that
        too: where the model as it is would write one of the two answers, the treated one has to write the right one.
        """
        outcomes = self.afresh(cases, treatment)
        right = np.array(
            [np.nan if outcome.problem else outcome.case.label == Label.PASS for outcome in outcomes], float
        )
        for row, (case, outcome) in enumerate(zip(cases, outcomes, strict=True)):
            if as_written and outcome.margin > 0:
                own, treated = (self._margins.get((name, case.id)) for name in ("", _cache_key(treatment)))
                right[row] = getattr(treated, "is_written", True) or not getattr(own, "is_written", False)
        return right

    def margins(self, cases: Sequence[Case], treatment: Treatment | None = None) -> list[Margin | Exception]:
        """Return each case's margin under a treatment, or the error that kept it from being scored."""
        from mechdx.diagnosis.margins import margins

        name = _cache_key(treatment)
        new = [case for case in cases if (name, case.id) not in self._margins]
        if new := new[: self.call_budget.take(len(new), len(cases) - len(new))]:
            model = self._edited_model(treatment)
            assert model is not None
            with model.in_use(), progress_bar("margins", len(new), self.journal, self.progress):
                measured = margins(model, new, self.journal)
            self._margins |= {(name, case.id): margin for case, margin in zip(new, measured, strict=True)}
        return [self._margins.get((name, case.id), CaseError("The budget was spent before it.")) for case in cases]

    def _edited_model(self, treatment: Treatment | None) -> Model | None:
        if treatment is None or treatment.kind != "edits":
            return self.model
        return treatment.apply(self.model)

    def afresh(self, cases: Sequence[Case], treatment: Treatment | None = None) -> list[Graded]:
        """Put the cases to the model, whatever is stored with them, and grade each by its margin or its reply."""
        if treatment is None:
            self._asked_ids.update(case.id for case in cases)
        keeps_margins = treatment is None or treatment.kind == "edits"
        by_margin = [keeps_margins and self.by_margin(case) for case in cases]
        to_score = [case for case, scored in zip(cases, by_margin, strict=True) if scored]
        to_answer = [case for case, scored in zip(cases, by_margin, strict=True) if not scored]
        margins = iter(self.margins(to_score, treatment) if to_score else ())
        replies = iter(self._replies(to_answer, treatment) if to_answer else ())
        graded: list[Graded] = []
        name = _cache_key(treatment)
        for case, scored in zip(cases, by_margin, strict=True):
            outcome = next(margins) if scored else next(replies)
            if isinstance(outcome, Exception):
                graded.append(_ungraded(case, outcome))
            elif isinstance(outcome, Graded):
                graded.append(outcome)
            else:
                labelled = replace(case, label=outcome.value > 0)
                graded.append(Graded(labelled, outcome.value, graded_here=True, prediction=_prediction(case, outcome)))
            last = graded[-1]
            self._answers[name, case.id] = "" if last.problem else last.prediction or last.case.observed or ""
        return graded

    def answer_to(self, case_id: str, treatment: Treatment | None = None) -> str:
        """Return what the model answered when it was asked here: its reply, or the answer that its margin favours."""
        return self._answers.get((_cache_key(treatment), case_id), "")

    def _replies(self, cases: Sequence[Case], treatment: Treatment | None) -> list[Graded | Exception]:
        assert self.asked is not None
        model: Model = self.asked
        if treatment is not None and treatment.kind == "edits":
            edited = MemoizedModel(treatment.apply(self.model), self.call_budget, self._cases)
            model = self._treated.setdefault(_cache_key(treatment), edited)
        elif treatment is not None:
            model = treatment.apply(model)
        with model.in_use(), progress_bar("answers", len(cases), self.journal, self.progress):
            return list(run_generators(model, ((self._ask_and_grade(model, case), 1) for case in cases), self.journal))

    def _ask_and_grade(self, model: Model, case: Case) -> CallGenerator[Graded]:
        if unseen := case.modalities - model.modalities:
            raise CaseError(f"The case has {' and '.join(sorted(unseen))}, which {model.name} does not take.")
        shown = multiple_choice.with_options(posed(case))
        # With as many alternatives as the analyzers will want, so that this reply serves them too.
        top = None
        if self.asked and self.asked.gives_logprobs:
            top = multiple_choice.TOP if shown.options else 5
        (reply,) = yield [Call(shown, max_new_tokens=self.max_new_tokens, top=top)]
        graded_reply = GradedReply(reply, GradingRules(grader=self.grader, is_base_model=model.is_base_model).of(shown))
        reason: str | None = "stop" if model.is_base_model and reply.finish_reason == "length" else reply.finish_reason
        if model.backend == "function" and reason == "stop":  # its text does not say why it ended
            reason = None
        label = self._label(case, graded_reply)
        if model.stack_kind.gives_one_answer and self.grader is None:  # a right one is written as the case has it
            label = Label.parse(reply.text in aliases(case.expected))
        return Graded(
            replace(case, observed=graded_reply.answering, finish_reason=reason, label=label), graded_here=True
        )

    def _grade_stored(self, case: Case) -> Graded:
        try:
            if case.label is None and case.trajectory is not None:
                trajectory = trajectory_of(case)
                observed = trajectory.final_answer if case.observed is None else case.observed
                case = replace(case, label=trajectory.success, observed=observed)
            if case.label is not None:
                return Graded(case, problem="Its stored label is unknown." if case.label == Label.UNKNOWN else "")
            if not self.gradable(case):
                raise CaseError("It has neither a `label` nor an `expected` answer to grade by.")
            if case.observed is None:
                raise CaseError("It has no stored reply, `observed`, and no model was given to write one.")
            reply = self._stored_reply(case)
            label = self._label(case, reply)
            return Graded(replace(case, label=label), graded_here=True, unread=_why_unread(reply))
        except Exception as error:
            return _ungraded(case, isolated(error))

    def _label(self, case: Case, reply: GradedReply) -> Label:
        """Return a reply's label. A finished one that commits to no answer fails, unless the grader cannot tell."""
        if reply.outcome != "complete" or self.grader or reply.label == Label.FAIL:
            return reply.label
        if self._classes.names_another(case, reply_after_thinking(reply.answering)):
            return Label.FAIL
        if reply.label == Label.PASS or reply.answer:
            return reply.label
        rules = reply.grading_rules
        return Label.UNKNOWN if is_unreadable(reply.answering, rules.expected, rules.options) else Label.FAIL


def _prediction(case: Case, outcome: Margin) -> str:
    """Return the answer that a margin favours, after the likeliest token if that begins neither answer."""
    preferred = cell_text(case.expected if outcome.value > 0 else case.foil)
    if outcome.is_written or not outcome.next_token:
        return preferred
    return f"“{outcome.next_token.strip() or repr(outcome.next_token)}” (of the two answers, it prefers “{preferred}”)"


def _is_stored_reply(case: Case) -> bool:
    return case.observed is not None and case.trajectory is None


def _why_unread(reply: GradedReply) -> str:
    """Return why a finished, stored reply could not be given a verdict, or "" if it could."""
    if reply.outcome != "complete" or reply.label == Label.PASS:
        return ""
    if reply.grading_rules.grader is None:
        # A wrong answer, a refusal and a reply that breaks off are the model's own failures.
        has_answer = reply.label == Label.FAIL and reply.answer is not None
        if has_answer or termination.declining(reply.text) or termination.breaks_off(reply.text):
            return ""
        return "No single answer of the gold answer's type can be read in the reply."
    if reply.label == Label.FAIL:
        return ""
    if is_blank(reply.grading_rules.expected):
        return "The grader gave no verdict, and the case has no `expected` answer."
    return "The grader gave no verdict that can be read."


def _check_gradable(replies: Sequence[Graded]) -> None:
    """Stop if more than 9 in 10 stored replies cannot be graded: the rest would say nothing of the model."""
    ungraded = [outcome for outcome in replies if outcome.problem or outcome.unread]
    if len(ungraded) <= MOST_UNGRADED * len(replies) or (
        len(replies) < 10 and any(outcome.unread for outcome in ungraded)
    ):
        return
    reason, size = Counter(outcome.problem or outcome.unread for outcome in ungraded).most_common(1)[0]
    example = next(outcome.case for outcome in ungraded if reason in (outcome.problem, outcome.unread))
    which = "No case" if len(ungraded) == len(replies) else f"Only {len(replies) - len(ungraded):,} of them"
    spare = [repr(name) for name in columns_of([outcome.case for outcome in replies])[1:]]
    others = f" The other columns are {abridged_list(spare, 8)}." if spare else ""
    raise MechdxError(
        f"There are {len(replies):,} stored replies. {which} could be graded. In {count(size, 'case')}: {reason} "
        f"For example, case {example.id} has the gold answer {example.expected!r:.80} and the reply "
        f"{shortened(str(example.observed), 120)!r}. If these are the wrong columns, name the right ones with "
        f"`columns=` or --column.{others} For free text, pass a function or a judge model as `grader`."
    )


def _ungraded(case: Case, error: Exception) -> Graded:
    problem = message_of(error)
    return Graded(replace(case, label=Label.UNKNOWN), problem=problem)


def _cache_key(treatment: Treatment | None) -> str:
    return "" if treatment is None else json.dumps([treatment.kind, treatment.settings])
