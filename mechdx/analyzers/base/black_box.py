"""The base of the black-box analyzers. Each case is a generator of calls, and the scheduler runs them together."""

from __future__ import annotations

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Self

from mechdx.analyzers.base.analyzer import Analyzer
from mechdx.analyzers.base.judges import load_grader
from mechdx.analyzers.base.options import Grading, Illustrated
from mechdx.analyzers.base.report_builder import Report
from mechdx.analyzers.base.session import UNFINISHED, Inquiry
from mechdx.analyzers.base.types import Conclusion, Measurement
from mechdx.core.case import MEDIA, Case
from mechdx.core.errors import CaseError, MechdxError
from mechdx.core.formatting import count, listed
from mechdx.core.journal import Journal
from mechdx.core.validation import Count, Natural
from mechdx.grading.gold_answers import names_two_options
from mechdx.models.base import Capability, Model
from mechdx.models.loading import load
from mechdx.models.scheduler import CallGenerator, count_remaining_calls, run_generators
from mechdx.prompts.messages import posed


@dataclass(frozen=True, kw_only=True)
class Asking(Grading, Illustrated, Analyzer[Case]):
    """The base of the analyzers that learn about a model from its replies.

    A subclass writes three methods. `cost` returns the most calls that a case can take, and may raise `CaseError` to
    skip the case for free. `inquire` makes those calls and records the case's signals. `sum_up` turns all cases into
    the finding. The calls of many cases are batched, cached and counted for it.
    """

    requires: ClassVar[frozenset[Capability]] = frozenset({Capability.GENERATE})
    applies_to_modalities: ClassVar[frozenset[str]] = frozenset({"text", *MEDIA})
    streams: ClassVar[bool] = True
    helpers: ClassVar[tuple[str, ...]] = ()
    """The options that hold another model, such as a judge. They are loaded before the run."""
    needs_grades: ClassVar[bool] = False
    """Whether it skips a case whose replies cannot be graded, by a gold answer or by a `grader`."""

    max_new_tokens: Count | None = None
    """The longest reply that is written. By default 256 tokens on a local model, and a service's own limit."""
    max_calls: Natural | None = None
    """Refuse a run that could make more calls than this. Those in the cache do not count."""

    @abstractmethod
    def inquire(self, inquiry: Inquiry) -> CallGenerator[None]:
        """Ask what one case needs, and record its numbers in `inquiry.signals`.

        This is a generator: write `reply = yield from inquiry.ask()`. Raise `CaseError` to skip the case.

        Args:
            inquiry: The case, the methods that ask the model, and the measurement to fill in.
        """

    @abstractmethod
    def sum_up(self, report: Report) -> Conclusion:
        """Return the finding over all cases, usually as `report.conclusion(text)`.

        Args:
            report: The cases' measurements, with methods that store arrays and add views.
        """

    def resolve_options(self, model: Model | None, cases: Sequence[Case]) -> Self:
        helpers = {name: getattr(self, name) for name in self.helpers}
        loaded: dict[str, Any] = {name: load(helper) for name, helper in helpers.items() if helper is not None}
        load_grader(self.grader)  # a judge that cannot be loaded ends the run, not each case
        return replace(self, **loaded)

    def need_judge(self, model: Model | None, judge: object) -> None:
        """Raise an error if there is neither a judge nor a model to stand in for one."""
        if model is None and judge is None:
            raise MechdxError(f"{self.key} needs a judge. Pass `judge=`, anything that `mechdx.load` takes.")

    def start(self, model: Model | None, cases: Mapping[str, Case], journal: Journal) -> None:
        self.check_examples(cases)

    def prepare(self, model: Model | None, case: Case) -> Case:
        if model is not None and (unseen := case.modalities - model.modalities):
            raise CaseError(f"The case has {' and '.join(sorted(unseen))}, which {model.name} does not take.")
        if self.needs_grades and not self.can_grade(case):
            raise CaseError("The case has no `expected` answer.")
        case = self.posed(case)
        self.cost(model, case)
        return case

    def posed(self, case: Case) -> Case:
        """Return the case as it is put to the model. Override this to list its options, or to check its form.

        Args:
            case: A case as the user gave it.
        """
        return posed(case)

    def preferred_examples(self, measured: Sequence[Measurement]) -> list[Measurement]:
        """Return the cases most worth a picture. If there are none, the examples are drawn from all cases.

        Args:
            measured: The measurements of all cases.
        """
        return []

    def estimate_calls(self, model: Model | None, cases: Mapping[str, Case], batch: Sequence[Case]) -> tuple[int, int]:
        journal = Journal()
        self.start(model, cases, journal)
        return self._count_calls(model, batch, journal)

    def measure(
        self, model: Model | None, batch: Sequence[Case], journal: Journal
    ) -> Iterator[Measurement | Exception]:
        if self.max_calls is not None:
            uncached, _ = self._count_calls(model, batch, journal)
            check_max_calls(self.key, uncached, self.max_calls, "call")
        generators = ((self._measure_case(model, case, journal), self.cost(model, case)) for case in batch)
        return run_generators(model, generators, journal, self.max_calls)

    def conclude(self, model: Model | None, measured: Sequence[Measurement], journal: Journal) -> Conclusion:
        candidates = self.preferred_examples(measured) or measured
        drawable = [measurement for measurement in candidates if measurement.data.drawn or measurement.data.later]
        examples = set(self.examples_among(drawable))
        journal.kept["examples"] = examples
        for measurement in measured:
            if measurement.id in examples and measurement.data.later:
                measurement.data.later()
        conclusion = self.sum_up(Report(self, model, measured, journal))

        outcomes: Counter[str] = Counter()
        for measurement in measured:
            outcomes.update(measurement.data.outcomes)
        if outcomes:
            conclusion.summary["replies"] = {name: outcomes[name] for name in ("complete", *UNFINISHED)}
        _warn_of_unfinished_replies(outcomes, journal, has_model=model is not None)
        _warn_of_identical_samples(measured, journal)
        return conclusion

    def _measure_case(self, model: Model | None, case: Case, journal: Journal) -> CallGenerator[Measurement]:
        inquiry = Inquiry(model, case, self.grading_rules(), self.seed, self.max_new_tokens, journal.kept)
        inquiry.texts["text"] = case.asked
        if case.options is not None and names_two_options(case.expected, case.options):
            inquiry.caveat("`expected` was read as an option's letter, though it is also another option's text.")
        yield from self.inquire(inquiry)
        return inquiry.measurement

    def _count_calls(self, model: Model | None, batch: Sequence[Case], journal: Journal) -> tuple[int, int]:
        """Return the most calls that the batch has yet to make, and how many more the caches hold."""
        values = [model, *(getattr(self, option.name) for option in fields(self))]
        has_cache = any(isinstance(value, Model) and value.remembers for value in values)
        # Following a case through the caches grades its replies, which would call a grader that is a model.
        if not has_cache or isinstance(self.grader, Model | str):
            return sum(self.cost(model, case) for case in batch), 0
        counts = [
            count_remaining_calls(model, self._measure_case(model, case, journal), self.cost(model, case))
            for case in batch
        ]
        return sum(uncached for uncached, _ in counts), sum(cached for _, cached in counts)


def check_max_calls(key: str, calls: int, max_calls: int | None, noun: str) -> None:
    """Refuse a run of the analyzer `key` that could exceed `max_calls`. `noun` is what the message calls a call."""
    if max_calls is not None and calls > max_calls:
        raise MechdxError(
            f"{key} could make {count(calls, noun)}, more than max_calls={max_calls}, so it made none. "
            "Raise `max_calls`, or analyze a sample with `max_cases`."
        )


def _warn_of_unfinished_replies(outcomes: Counter[str], journal: Journal, has_model: bool) -> None:
    unfinished = [f"{outcomes[name]:,} {name}" for name in UNFINISHED if outcomes[name]]
    if not unfinished:
        return
    text = (
        f"Of {count(outcomes.total(), 'reply')}, {listed(unfinished)}. One that gives no answer for such a reason "
        "is labelled unknown, not wrong."
    )
    if outcomes["truncated"] and has_model:
        text += " Raise `max_new_tokens`; a model's thinking spends it too."
    journal.caveat(text)


def _warn_of_identical_samples(measured: Sequence[Measurement], journal: Journal) -> None:
    varied = [measurement.data.varied for measurement in measured if measurement.data.varied is not None]
    if varied and not any(varied):
        journal.caveat(
            "In every case, all sampled replies are identical. Either the model is certain, or it ignores "
            "`temperature`, as some servers do; agreement between its samples then means nothing."
        )
