"""What a remedy does beyond the cases that it was tested on: to neutral text, to `keep` cases and to reworded ones."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from mechdx.core.case import Case
from mechdx.core.edits import edits_from
from mechdx.core.errors import MechdxError
from mechdx.core.formatting import abridged_list, count
from mechdx.core.stacks import StackKind
from mechdx.diagnosis import case_table
from mechdx.diagnosis.evaluator import Evaluator
from mechdx.diagnosis.remedies.treatment import Outcomes, Treatment
from mechdx.diagnosis.study import Study
from mechdx.prompts import perturbations
from mechdx.prompts.messages import reworded
from mechdx.stats import one_sided

if TYPE_CHECKING:
    from mechdx.engine.model import WhiteBoxModel

MOST_KEPT = 200
MOST_REWORDED = 30
"""Of the held-out cases, so many are reworded. The user's own rewordings are taken up to `MOST_KEPT`."""
_FEWEST_REWORDED = 6
_WRECKED = 100.0
"""The harm of edits under which the loss is not finite, so that it can be stored."""
_USUAL_REMEDIES = 3
"""The plan leaves room for so many remedies to be tried on the `keep` cases."""


@dataclass(frozen=True)
class OtherCases:
    """The user's cases that no remedy is chosen on or fitted to."""

    keep: Sequence[Case] = ()
    reworded: Sequence[Case] = ()

    @classmethod
    def read(cls, evaluator: Evaluator, keep: Any, reworded: Any, seed: int, caveats: list[str]) -> OtherCases:
        """Read the arguments of `diagnose`, and refuse cases that could not be answered and graded."""
        sets = {}
        for name, given in (("keep", keep), ("reworded", reworded)):
            if given is None:
                continue
            if evaluator.model is None:
                raise MechdxError(f"`{name}` is for testing remedies, which needs a model.")
            cases = case_table.identified(given, [])
            if blank := [str(case.id) for case in cases if not evaluator.for_cases(cases).gradable(case)]:
                raise MechdxError(
                    f"In `{name}`, there is no `expected` answer to grade {count(len(blank), 'case')} by: "
                    f"{abridged_list(blank)}."
                )
            if len(cases) > MOST_KEPT:
                caveats.append(f"Of the {len(cases):,} cases in `{name}`, a sample of {MOST_KEPT} was used.")
            sets[name] = sorted(cases, key=lambda case: case.seed(seed, name))[:MOST_KEPT]
        return cls(**sets)

    @property
    def calls_to_keep(self) -> int:
        return len(self.keep) * (1 + _USUAL_REMEDIES)

    @property
    def calls_to_reword(self) -> int:
        return 2 * (len(self.reworded) or MOST_REWORDED)


@dataclass(frozen=True)
class SideEffects:
    """Measures the side effects of treatments. The model as it is answers each case once."""

    study: Study
    others: OtherCases

    def harm(self, treatment: Treatment) -> float | None:
        """Return the loss that a treatment adds on neutral text, in nats a token; None if the model writes no text.

        Like a check against the native logits, this is made whatever the budget.
        """
        if treatment.kind != "edits":  # it changes what the model is asked, and not the model
            return 0.0
        from mechdx.engine.neutral_loss import added_loss

        model = cast("WhiteBoxModel", self.study.model)
        if model.stack_kind != StackKind.DECODER:
            return None
        with model.in_use():
            (added,) = added_loss(model, [edits_from(treatment.settings["edits"])], self.study.evaluator.journal)
        if np.isnan(added).all():  # the edits are of a span or a medium, and leave an input without it as it is
            return 0.0
        return float(np.nan_to_num(added, nan=np.inf).mean().clip(max=_WRECKED))

    def on_kept(self, treatment: Treatment) -> Outcomes | None:
        """Return how the `keep` cases fare, as far as the budget goes; None if the user gave none."""
        return self._outcomes(self._keeping, self.others.keep, treatment) if self.others.keep else None

    def on_reworded(self, treatment: Treatment) -> Outcomes | None:
        """Return how reworded cases fare; None if there are none, or the budget has no room for them."""
        cases = self._reworded
        outcomes = self._outcomes(self._rewording, cases, treatment) if cases else None
        return outcomes if outcomes and outcomes["n"] >= min(_FEWEST_REWORDED, len(cases)) else None

    def _outcomes(self, evaluator: Evaluator, cases: Sequence[Case], treatment: Treatment) -> Outcomes:
        cases = cases[: int(min(len(cases), evaluator.call_budget.left / 2))]
        before = evaluator.right(cases)
        after = evaluator.right(cases, treatment, as_written=True)
        known = np.isfinite(before + after)
        before, after = before[known], after[known]
        return {
            "n": len(before),
            "before": int(before.sum()),
            "after": int(after.sum()),
            "broken": [str(case.id) for case in np.array(cases, object)[known][after < before]],
            "p_worse": one_sided.gains(after, before, np.arange(len(before))) if len(before) else 1.0,
        }

    @cached_property
    def _keeping(self) -> Evaluator:
        return self.study.evaluator.for_cases(self.others.keep)

    @cached_property
    def _rewording(self) -> Evaluator:
        return self.study.evaluator.for_cases(self._reworded)

    @cached_property
    def _reworded(self) -> Sequence[Case]:
        study = self.study
        held_out = study.pick(study.rows(confirming=True, most=MOST_REWORDED))
        usable = [case for case in held_out if case.asked.strip() and study.evaluator.gradable(case)]
        return self.others.reworded or [_in_other_words(case, study.seed) for case in usable]


def _in_other_words(case: Case, seed: int) -> Case:
    """Return the case with an opening sentence, and with other first names unless an answer holds them."""
    own_seed = case.seed(seed, "reworded")
    elsewhere = f"{case.expected} {case.foil} {case.options} {case.response}"
    text = perturbations.swapped(case.asked, perturbations.renamed(case.asked, own_seed, elsewhere))
    return reworded(case, perturbations.with_preamble(text, own_seed))
