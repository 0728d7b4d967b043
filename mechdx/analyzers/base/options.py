"""Options that white-box and black-box analyzers share."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from mechdx.analyzers.base.analyzer import Analyzer
from mechdx.analyzers.base.judges import GraderOption, load_grader
from mechdx.analyzers.base.types import Measurement
from mechdx.core.case import Case
from mechdx.core.errors import MechdxError, suggest
from mechdx.core.sampling import sample
from mechdx.core.validation import Natural
from mechdx.grading.gold_answers import is_blank
from mechdx.grading.graded_reply import GradingRules
from mechdx.models.base import Model


@dataclass(frozen=True, kw_only=True)
class OfAStack(Analyzer[Any]):
    """The option of the analyzers that look inside one of a model's stacks."""

    stack: Literal["decoder", "encoder", "vision", "audio"] | None = None
    """The layers to study. By default, those that feed the output head."""

    def studied(self, model: Model) -> Model:
        return model.stack(self.stack)


@dataclass(frozen=True, kw_only=True)
class Illustrated(Analyzer[Any]):
    """The option of the analyzers that draw pictures of single cases."""

    examples: Natural | str | Sequence[str | int] = 6
    """How many cases get pictures of their own, half of them failures; or their ids. All cases get numbers."""

    def named_examples(self) -> list[str]:
        """Return the ids that `examples` lists; none if it is a number."""
        if isinstance(self.examples, int):
            return []
        if isinstance(self.examples, str):
            return [self.examples]
        return [str(case_id) for case_id in self.examples]

    def check_examples(self, cases: Mapping[str, Case]) -> None:
        """Raise an error if `examples` lists an id that is not among the cases."""
        for case_id in self.named_examples():
            if case_id not in cases:
                hint = suggest(case_id, cases, list_all=len(cases) <= 20)
                raise MechdxError(f"`examples` names {case_id!r}, which is not the id of a case in this run.{hint}")

    def choose_examples(self, cases: Mapping[str, Case]) -> list[str]:
        """Return the ids of the cases that get pictures, before the run."""
        if isinstance(self.examples, int):
            ids = list(cases)
            return [ids[index] for index in sample(list(cases.values()), self.examples, self.seed)]
        self.check_examples(cases)
        return self.named_examples()

    def examples_among(self, measured: Sequence[Measurement]) -> list[str]:
        """Return the ids of the cases that get pictures, after the run, when their grades are known."""
        if not isinstance(self.examples, int):
            return self.named_examples()
        graded = {measurement.id: Case("", id=measurement.id, label=measurement.label) for measurement in measured}
        return self.choose_examples(graded)


@dataclass(frozen=True, kw_only=True)
class Grading(Analyzer[Any]):
    """The options of the analyzers that grade replies."""

    grader: GraderOption = None
    """Your own function, or a judge model, as `mechdx.grade` takes it."""
    extractor: Callable[..., Any] | None = None
    """Your own `extractor(reply)`, likewise."""

    def can_grade(self, case: Case) -> bool:
        """Return whether the case has a gold answer, or there is a grader, which needs none."""
        return self.grader is not None or not is_blank(case.expected)

    def grading_rules(self, is_base_model: bool = False) -> GradingRules:
        """Return the rules by which replies are read and graded under these options."""
        return GradingRules(extractor=self.extractor, grader=load_grader(self.grader), is_base_model=is_base_model)
