"""The analyzer base: options, declarations and a measurement. `runner` does everything that analyzers share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, Self, TypeVar

from mechdx.analyzers.base.leads import BASELINE, Lead, Role, arm_leads, signal_leads
from mechdx.analyzers.base.measured import is_measured
from mechdx.analyzers.base.types import Arm, Conclusion, Measurement, RunEstimate, Signal
from mechdx.core.case import Case
from mechdx.core.errors import MechdxError, suggest
from mechdx.core.evidence import Evidence
from mechdx.core.journal import Journal
from mechdx.core.stacks import DESCRIPTIONS, StackKind
from mechdx.core.validation import Count, Natural, check_fields
from mechdx.models.base import Capability, Model
from mechdx.models.loading import LOAD_OPTIONS

if TYPE_CHECKING:
    from mechdx.results.result import Result

Prepared = TypeVar("Prepared")

_LOOKS_INSIDE = {Capability.LOGITS, Capability.HIDDEN_STATES, Capability.ATTENTION, Capability.GRADIENTS}


@dataclass(frozen=True, kw_only=True)
class Analyzer(ABC, Generic[Prepared]):
    """One question, asked of many cases. A subclass is a frozen dataclass whose fields are its options."""

    key: ClassVar[str]
    family: ClassVar[str]
    question: ClassVar[str]
    paper: ClassVar[str] = ""
    evidence: ClassVar[Literal["observational", "interventional"]] = "observational"
    requires: ClassVar[frozenset[Capability]] = frozenset()
    """Empty for an analyzer of stored outputs, which runs with `model=None`."""
    requires_checks: ClassVar[tuple[str, ...]] = ()
    """Interventions that must pass the native-logit check, beside those that the capabilities rest on."""
    applies_to_stacks: ClassVar[frozenset[StackKind]] = frozenset({StackKind.DECODER})
    """For an analyzer that looks inside a model, the kinds of stack of which its question can be asked."""
    stack_limit: ClassVar[str] = ""
    """A sentence on why it is not asked of the other kinds."""
    instructs: ClassVar[bool] = True
    """For an analyzer that asks for replies, whether it adds words of its own to the prompt or asks further."""
    requires_trajectories: ClassVar[bool] = False
    applies_to_modalities: ClassVar[frozenset[str]] = frozenset({"text"})
    requires_modalities: ClassVar[frozenset[str]] = frozenset()
    """If not empty, one of these must be both supported by the model and filled in."""
    signals: ClassVar[tuple[Signal, ...]] = ()
    arms: ClassVar[tuple[Arm, ...]] = ()
    runner_keyword: ClassVar[str | None] = None
    """For an analyzer that runs an agent again, the keyword that gives its `runner`, such as `rerun`."""
    streams: ClassVar[bool] = False
    """Whether `measure` takes all cases as one batch, and itself keeps few of them in hand."""
    reads_corpus: ClassVar[bool] = False
    """Whether its `cases` are a corpus, which it reads by itself and never holds whole; see `CorpusAnalyzer`."""

    max_cases: Count | None = None
    """Analyze a seeded sample of this size, half of it failures where there are labels."""
    seed: Natural = 0
    """With each case's id, fixes every random draw."""

    def __new__(cls, *_: object, **options: object) -> Self:
        """Name a mistyped option, which a dataclass would answer with a bare TypeError."""
        known = [option.name for option in fields(cls)]
        unknown = [name for name in options if name not in known and name != cls.runner_keyword]
        if unknown:
            name = unknown[0]
            if name in LOAD_OPTIONS:
                raise MechdxError(f"`{name}` belongs to the model: give it to `mechdx.load(model, {name}=...)`.")
            raise MechdxError(f"{cls.key} has no option {name!r}.{suggest(name, known)}")
        return super().__new__(cls)

    def __post_init__(self) -> None:
        check_fields(self)

    def run(self, model: Any, cases: Any, *, progress: bool = True, checkpoint: str | Path | None = None) -> Result:
        """Run the analyzer, and return its result.

        Args:
            model: Anything that `mechdx.load` takes; None for an analyzer of stored outputs.
            cases: Anything that `mechdx.read_cases` takes.
            progress: Whether to show a progress bar and notices.
            checkpoint: A folder in which the models' work is saved as it goes. The same run goes on from there.
        """
        from mechdx.analyzers.base.runner import run

        return run(self, model, cases, progress, checkpoint)

    def estimate(self, model: Any, cases: Any) -> RunEstimate:
        """Return the calls that `run` would make, without making any.

        Args:
            model: As for `run`.
            cases: As for `run`.
        """
        from mechdx.analyzers.base.runner import estimate

        return estimate(self, model, cases)

    @classmethod
    def why_not(
        cls, model: Model | None = None, cases: Sequence[Case] | None = None, *, prove: bool = True
    ) -> str | None:
        """Return why this analyzer cannot run; None if it can.

        Args:
            model: The model to check, if any.
            cases: The cases to check, if any. One usable case is enough.
            prove: If False, a capability that the model has yet to be checked for counts as present.
        """
        media = " or ".join(sorted(cls.requires_modalities))
        if model is not None:
            if reason := cls._why_not_stack(model):
                return reason
            if model.stack_kind == StackKind.INNER and not cls.looks_inside():
                return "it does not look inside a model. Pass the whole model, and not one of its stacks."
            if cls.requires and not cls.looks_inside() and cls.instructs and not model.takes_instructions:
                return f"it rewords the prompt or asks further questions, and {model.name} takes no instructions."
            lacking = {need: reason for need in sorted(cls.requires) if (reason := model.lacks(need, prove))}
            if lacking:
                return f"it needs {' and '.join(lacking)}, which {model.name} lacks: {next(iter(lacking.values()))}."
            for check in cls.checks_on(model):
                if failure := model.check_failure(check, prove):
                    return f"it is refused on {model.name}: {failure}."
            if media and not cls.requires_modalities & model.modalities:
                return f"it needs a model that takes {media}."
        if cases is not None:
            reasons = [cls.why_not_case(case) for case in cases]
            if reasons and all(reasons):
                return reasons[0]
        return None

    @classmethod
    def looks_inside(cls) -> bool:
        """Return whether the analyzer needs open weights, and so studies one of a model's stacks."""
        return bool(cls.requires & _LOOKS_INSIDE)

    @classmethod
    def checks_on(cls, model: Model) -> tuple[str, ...]:
        """Return the checks that a model must pass: `requires_checks`, unless its kind of stack calls for others."""
        return cls.requires_checks

    @classmethod
    def _why_not_stack(cls, model: Model) -> str | None:
        if not cls.looks_inside():
            return None
        own_kinds = [model.stack_kind, StackKind.CROSS_DECODER] if model.has_cross_attention else [model.stack_kind]
        if refused := [kind for kind in own_kinds if kind not in cls.applies_to_stacks]:
            kinds = " or ".join(DESCRIPTIONS[kind] for kind in StackKind if kind in cls.applies_to_stacks)
            return f"it is for {kinds}, and this is {DESCRIPTIONS[refused[0]]}. {cls.stack_limit}".strip()
        return None

    @classmethod
    def why_not_case(cls, case: Case) -> str | None:
        """Return why no choice of options would let this case run; None if some would."""
        if cls.requires_trajectories and case.trajectory is None:
            return "The case has no `trajectory`."
        if cls.requires_modalities and not cls.requires_modalities & case.modalities:
            return f"The case has no {' or '.join(sorted(cls.requires_modalities))}."
        if others := case.modalities - cls.applies_to_modalities:
            return f"{cls.key} does not take {' or '.join(sorted(others))}."
        return None

    @classmethod
    def causes(cls) -> set[str]:
        """Return the causes of failure that `diagnose` can test with this analyzer.

        Beside a baseline arm, signals compare other replies with the case's own. Chance alone makes a wrong reply the
        odd one out, so there the arms are tested instead.
        """
        if any(arm.name == BASELINE for arm in cls.arms):
            return {arm.cause for arm in cls.arms if arm.cause}
        return {signal.cause for signal in cls.signals if signal.cause and signal.bad and not signal.from_correctness}

    @classmethod
    def finds(cls) -> Role:
        """Return whether the analyzer finds causes or only symptoms.

        Low confidence goes with failing, and does not say why. Nor does a remedy that helps.
        """
        are_remedies = [arm.remedy for arm in cls.arms if arm.cause]
        return "symptom" if cls.family == "uncertainty" or (are_remedies and all(are_remedies)) else "cause"

    @classmethod
    def for_diagnosis(cls, cases: Sequence[Case]) -> Mapping[str, Any] | str:
        """Return the options with which `diagnose` runs this analyzer, or the reason why it does not.

        Args:
            cases: The cases of the diagnosis.
        """
        if cls.causes() or cls.leads is not Analyzer.leads:
            return {}
        return "It measures nothing that a diagnosis could test as a cause. Run it by hand to look closer."

    def leads(self, result: Result, cases: Mapping[str, Case]) -> Iterable[Lead]:
        """Yield hypotheses about why cases fail. By default, those that the signals and arms declare.

        Args:
            result: This analyzer's result.
            cases: The cases, by id.
        """
        for arm in self.arms:
            yield from (lead for lead in arm_leads(result, arm) if is_measured(lead))
        if any(arm.name == BASELINE for arm in self.arms):
            return
        for signal in self.signals:
            if signal.cause and signal.bad and not signal.from_correctness:
                yield from signal_leads(result, signal, self.finds())

    def spans(self, result: Result, case: Case, lead: Lead) -> Iterable[Evidence]:
        """Yield the evidence for one of its leads in a case, which a report marks. By default, the wrong answer.

        Args:
            result: This analyzer's result.
            case: One of the cases that the lead marks.
            lead: The lead.
        """
        return ()

    def studied(self, model: Model) -> Model:
        """Return the model as the analyzer studies it. An analyzer with a `stack` option chooses its stack here."""
        return model

    def resolve_options(self, model: Any, cases: Sequence[Case]) -> Self:
        """Return the analyzer with the options filled in whose defaults depend on the model or on all the cases."""
        return self

    def start(self, model: Any, cases: Mapping[str, Case], journal: Journal) -> None:
        """Do, once, what all cases will need.

        Args:
            model: The loaded model, or None.
            cases: The cases to analyze, by id.
            journal: The run's journal. Leave what later steps need in `journal.kept`.
        """

    @abstractmethod
    def prepare(self, model: Any, case: Case) -> Prepared:
        """Return what `measure` needs of one case, with as few model calls as can be.

        Args:
            model: The loaded model, or None.
            case: The case. Raise `CaseError` to skip it.
        """

    @abstractmethod
    def cost(self, model: Any, prepared: Prepared) -> int:
        """Return the most model calls that a case can take.

        Args:
            model: The loaded model, or None.
            prepared: What `prepare` returned for the case.
        """

    def estimate_calls(self, model: Any, cases: Mapping[str, Case], batch: Sequence[Prepared]) -> tuple[int, int]:
        """Return the most calls that a batch of the `cases` has yet to make, and how many more the cache holds."""
        return sum(self.cost(model, prepared) for prepared in batch), 0

    def expected_seconds(self, model: Any, batch: Sequence[Prepared]) -> float | None:
        """Return about how many seconds a batch will take; None if only running it would tell."""
        return None

    def faster_way(self, model: Any) -> str | None:
        """Return a sentence on what would serve in place of this run, to be shown if it will take long."""
        return None

    @abstractmethod
    def measure(self, model: Any, batch: Sequence[Prepared], journal: Journal) -> Iterable[Measurement | Exception]:
        """Yield a measurement, or an error, for each case of a batch, in order.

        If this raises, the cases that have not been yielded are retried one by one.

        Args:
            model: The loaded model, or None.
            batch: What `prepare` returned for each case.
            journal: Takes the caveats, checks and progress of the run.
        """

    @abstractmethod
    def conclude(self, model: Any, measured: Sequence[Measurement], journal: Journal) -> Conclusion:
        """Return the finding, the summary, the arrays and their views.

        Args:
            model: The loaded model, or None.
            measured: The measurements of the cases that ran. There is at least one.
            journal: The run's journal.
        """
