"""Do a few directions of a site carry what decides the answer?"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

import numpy as np
import xarray as xr
from annotated_types import Ge, Interval

from mechdx.analyzers.base import registry
from mechdx.analyzers.base.analyzer import Analyzer
from mechdx.analyzers.base.options import OfAStack
from mechdx.analyzers.base.types import Conclusion, Measurement, Signal
from mechdx.analyzers.steering._held_out import held_out, related_pairs
from mechdx.analyzers.steering._subspace_verdict import HeldOut, describe
from mechdx.core.case import MEDIA, Case
from mechdx.core.errors import MechdxError, suggest
from mechdx.core.formatting import count, percent
from mechdx.core.groups import columns_of
from mechdx.core.journal import Journal
from mechdx.core.positions import parse_at
from mechdx.core.sites import Site
from mechdx.core.stacks import StackKind
from mechdx.core.validation import Count, NonNegative
from mechdx.engine.fitting import Fitting
from mechdx.engine.inputs.pairs import UNEQUAL_LENGTHS
from mechdx.engine.inputs.prompt_form import form_texts
from mechdx.engine.interchange import Interchange, Learned, interchange_of, learn
from mechdx.engine.interventions import Copy
from mechdx.engine.model_sites import site_shape, sites_in
from mechdx.engine.sweeps import Sweep
from mechdx.models.base import Capability
from mechdx.models.batching import batched
from mechdx.views.spec import View

if TYPE_CHECKING:
    from mechdx.engine.model import WhiteBoxModel


@registry.analyzers.register
@dataclass(frozen=True, kw_only=True)
class Subspace(OfAStack, Analyzer[Interchange]):
    """Distributed alignment search: learn a subspace whose corrupted values make the clean run say the foil.

    Half of the pairs fit it. The others test it, beside random subspaces and the whole site. A subspace that does far
    more than its whole site is flagged, since it may wake a pathway that the model does not use (Makelov et al. 2023).
    """

    key: ClassVar[str] = "subspace"
    family: ClassVar[str] = "steering"
    question: ClassVar[str] = "Do a few directions of a site carry what decides the answer?"
    paper: ClassVar[str] = "Geiger et al. 2024; Makelov et al. 2023"
    evidence: ClassVar[Literal["observational", "interventional"]] = "interventional"
    applies_to_stacks: ClassVar[frozenset[StackKind]] = frozenset(StackKind)
    requires: ClassVar[frozenset[Capability]] = frozenset(
        {Capability.HIDDEN_STATES, Capability.LOGITS, Capability.GRADIENTS}
    )
    applies_to_modalities: ClassVar[frozenset[str]] = frozenset({"text", *MEDIA})
    signals: ClassVar[tuple[Signal, ...]] = (
        Signal("clean", "The clean run's margin of the expected answer over the foil.", from_correctness=True),
        Signal("corrupted", "The corrupted run's margin.", from_correctness=True),
        Signal("patched", "The clean run's margin with the learned subspace interchanged.", from_correctness=True),
        Signal("whole", "The clean run's margin with the whole site interchanged.", from_correctness=True),
    )

    site: Any = "resid_post"
    """As for an edit. Without a layer: the first in which the whole site has half of its largest effect."""
    at: Any = "last"
    """The tokens: "last" for the answer position, "source" for those that differ, or as for an edit."""
    rank: Count = 1
    """The number of directions."""
    group: str | None = None
    """A column whose equal values mark related cases. Those that share a prompt, a pair or a medium always are."""
    n_random: Count = 5
    """Random subspaces of the same rank to compare with."""
    train_steps: Count = 60
    """Of Adam."""
    batch_size: Count = 32
    """Pairs in a step."""
    learning_rate: Annotated[float, Interval(gt=0, le=100)] = 0.5
    """At the first step; it falls linearly to zero. The parameters start as standard normal draws."""
    max_seconds: NonNegative | None = None
    """Begin no further step after this long."""
    shortcuts: bool = True
    """False takes the plain path: one whole forward pass for each pair in each step."""
    memory: Annotated[float, Ge(0.001)] | None = None
    """Gigabytes to plan for, beside the weights."""

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "site", str(Site.parse(self.site)))
        if self.at is None:
            object.__setattr__(self, "at", slice(None))
        elif not (isinstance(self.at, str) and self.at == "last"):
            object.__setattr__(self, "at", parse_at(self.at))

    def resolve_options(self, model: WhiteBoxModel, cases: Sequence[Case]) -> Self:
        columns = [*columns_of(cases), "expected"]
        if self.group is not None and self.group not in columns:
            raise MechdxError(f"The cases have no column {self.group!r} to group by.{suggest(self.group, columns)}")
        size = min(prod(site_shape(model, site)) for site in self._candidates(model))
        if self.rank >= size:
            raise MechdxError(
                f"{self.site} has {count(size, 'dimension')}, so a subspace of rank {self.rank} is no part of it. "
                "Give a lower `rank` or a wider `site`; `causal_trace` patches a whole one."
            )
        return self

    def prepare(self, model: WhiteBoxModel, case: Case) -> Interchange:
        return interchange_of(model, case, self.at)

    def cost(self, model: WhiteBoxModel, prepared: Interchange) -> int:
        n_layers = len(self._candidates(model))
        return 5 + self.n_random + self.train_steps + (2 + n_layers if n_layers > 1 else 0)

    def measure(self, model: WhiteBoxModel, batch: Sequence[Interchange], journal: Journal) -> Iterator[Measurement]:
        """Hand the pairs on. What is measured on one depends on the fit, and so on all."""
        for one in batch:
            caveats = [caveat for caveat in one.pair.caveats if caveat != UNEQUAL_LENGTHS]
            texts = form_texts(model.encoder, one.pair.clean)
            texts["corrupted_text"] = form_texts(model.encoder, one.pair.inputs[1])["text"]
            yield Measurement({}, one, caveats, texts)

    def conclude(self, model: WhiteBoxModel, measured: Sequence[Measurement], journal: Journal) -> Conclusion:
        journal.advance(-len(measured))
        # The split and the batches follow this order, which does not depend on that of the cases.
        shuffled = sorted(measured, key=lambda one: (one.data.case.seed(self.seed), one.data.pair.inputs[1].all_ids))
        groups = related_pairs([one.data for one in shuffled], self.group)
        for one, group, is_held_out in zip(shuffled, groups, held_out(groups), strict=True):
            one.texts |= {"split": "test" if is_held_out else "fit", "group": str(group)}
        fit, test = ([one for one in shuffled if one.texts["split"] == side] for side in ("fit", "test"))
        site = self._chosen_site(model, [one.data for one in fit], journal)
        learned = learn(
            Fitting(model=model, journal=journal, shortcuts=self.shortcuts, memory=self.memory),
            site,
            [one.data for one in fit],
            [one.data for one in test],
            rank=self.rank,
            n_random=self.n_random,
            schedule={
                "steps": self.train_steps,
                "batch_size": self.batch_size,
                "learning_rate": self.learning_rate,
                "seed": self.seed,
                "max_seconds": self.max_seconds,
            },
        )
        arrays = self._case_arrays(model, [*fit, *test], learned).sel(case=[one.id for one in measured])
        if not np.isfinite(arrays["patched"]).all():
            raise MechdxError("Some margins are not finite. If the model is in 16 bits, load it in float32.")
        fitted, tested = (arrays.sel(case=[one.id for one in side]) for side in (fit, test))
        outcomes = HeldOut(
            clean=tested["clean"].values,
            corrupted=tested["corrupted"].values,
            patched=tested["patched"].values,
            groups=np.array([int(one.texts["group"]) for one in test]),
            seed=self.seed,
        )
        summary = {
            "site": str(site),
            "rank": self.rank,
            **outcomes.summary(),
            "foil_on_top": tested["foil_on_top"].values[:, 0].mean() if test else None,
            "fit_flipped": ((fitted["clean"] > 0) & (fitted["patched"][:, 0] < 0)).values.mean(),
            "n_fit": len(fit),
            "n_test": len(test),
            "n_test_groups": outcomes.n_groups,
        }
        self._note_caveats(site, outcomes, journal)
        views = self._views(model, summary)
        return Conclusion(describe(summary), summary, arrays.merge(outcomes.arrays()), views)

    def _candidates(self, model: WhiteBoxModel) -> list[Site]:
        return sites_in(model, Site.parse(self.site))

    def _chosen_site(self, model: WhiteBoxModel, fit: Sequence[Interchange], journal: Journal) -> Site:
        """Return the site in its layer. An open layer is chosen by patching whole sites in the fitting pairs."""
        sites = self._candidates(model)
        if len(sites) == 1:
            return sites[0]
        sweep = Sweep(direction="noising", shortcuts=self.shortcuts, memory=self.memory, weight=0)
        drops = []
        for batch in batched(fit, model):
            journal.announce("choosing the layer")
            work = []
            for one in batch:
                alignment = [(*both, 1) for both in zip(one.clean_positions, one.corrupted_positions, strict=True)]
                variants = [(Copy(site, tuple(one.clean_positions)),) for site in sites]
                scoring = replace(one.pair.scoring, score={**one.pair.score, "metric": "margin"})
                work.append((replace(one.pair, alignment=alignment, scoring=scoring), variants))
            drops += [scores.clean - scores.patched for scores in sweep.run(model, work, journal)]
        means = np.mean(drops, axis=0)
        return sites[int(np.argmax(means >= min(means.max(), means.max() / 2)))]

    def _case_arrays(self, model: WhiteBoxModel, measured: Sequence[Measurement], learned: Learned) -> xr.Dataset:
        """Return the bases and each case's outcomes, which also go into its row of the table."""
        margins, on_top = np.array([pair["outcomes"] for pair in learned.pairs], float).transpose(2, 0, 1)
        for measurement, own, pair in zip(measured, margins, learned.pairs, strict=True):
            measurement.signals |= {signal.name: margin for signal, margin in zip(self.signals, own, strict=False)}
            for side, tokens in pair["tokens"].items():
                measurement.texts[f"scored_{side}"] = " | ".join(model.encoder.words(tokens))
        return xr.Dataset(
            {
                "basis": (("direction", "dimension"), learned.basis),
                "random": (("draw", "direction", "dimension"), learned.random),
                "loss": ("step", learned.losses),
                "clean": ("case", margins[:, 0]),
                "corrupted": ("case", margins[:, 1]),
                "patched": (("case", "patch"), margins[:, 2:]),
                "foil_on_top": (("case", "patch"), on_top[:, 2:].astype(bool)),
                "coordinates": (("case", "run", "direction"), [pair["coordinates"] for pair in learned.pairs]),
            },
            {
                "case": [measurement.id for measurement in measured],
                "patch": ["learned", "whole site", *(f"random {draw + 1}" for draw in range(self.n_random))],
                "run": ["clean", "corrupted"],
                "step": np.arange(1, 1 + len(learned.losses)),
            },
        )

    def _note_caveats(self, site: Site, outcomes: HeldOut, journal: Journal) -> None:
        if not outcomes.n_groups:
            return
        if (wrong := float(np.mean(outcomes.clean <= 0))) > 0.1:
            journal.caveat(
                f"In {percent(wrong)} of the held-out pairs the clean run already prefers the foil. They cannot flip, "
                "and count as not flipped."
            )
        if (unmoved := float(np.mean(outcomes.corrupted >= 0))) > 0.5:
            journal.caveat(
                f"In {percent(unmoved)} of the held-out pairs the corrupted run does not prefer the foil. If it is not "
                f"meant to, patching all of {site} need not give the foil either, and says little about an illusion."
            )

    def _views(self, model: WhiteBoxModel, summary: dict[str, Any]) -> list[View]:
        """Return the bars of the held-out pairs, if they are enough for a verdict, and the curve of the fit."""
        place = f"{model.name} · {summary['site']} · rank {self.rank}"
        loss = View(
            name="loss",
            kind="curve",
            title="The loss of each step's batch",
            subtitle=f"{place} · {count(summary['n_fit'], 'fitting pair')}",
            value="loss",
            value_label="cross-entropy of the foil (nats)",
            axes=["step"],
        )
        if summary["verdict"] == "untested":
            return [loss]
        bars = [
            View(
                name=name,
                kind="bars",
                title=f"{title} (verdict: {summary['verdict']})",
                subtitle=f"{place} · {count(summary['n_test'], 'held-out pair')}",
                value=name,
                value_label=label,
                interval=[f"{name}_low", f"{name}_high"],
                axes=["patch"],
                axis_titles={"patch": "what is interchanged"},
            )
            for name, title, label in (
                ("drop", "How far an interchange moves the answer to the foil", "drop of the margin (logits)"),
                ("flipped", "How many answers an interchange flips to the foil", "share of pairs"),
            )
        ]
        return [*bars, loss]
