"""Through which neurons or features do the tokens lead to the answer?"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import numpy as np
import xarray as xr

from mechdx.analyzers.base import registry
from mechdx.analyzers.base.types import Conclusion, Measurement, Signal
from mechdx.analyzers.patching._ablating import AblatingAnalyzer
from mechdx.analyzers.patching._arrays import effect_arrays
from mechdx.analyzers.patching._base import EFFECT_SIGNALS, CaseWithPair, Effect, PairedScores, PatchingAnalyzer
from mechdx.analyzers.patching._equal_length import with_equal_lengths
from mechdx.analyzers.patching._node_examples import describe_units
from mechdx.analyzers.patching._node_graph import NodeScores
from mechdx.analyzers.patching._node_graph_report import Ablations, GraphReport
from mechdx.core.case import Case
from mechdx.core.errors import MechdxError
from mechdx.core.formatting import shortened
from mechdx.core.journal import Journal
from mechdx.core.stacks import StackKind
from mechdx.core.validation import Count, NonNegative, pick_layers
from mechdx.engine.attribution_graph import Method, NodeContrast, NodeEffects, node_sites, ruled_modules
from mechdx.engine.inputs.pairs import Pair
from mechdx.models.base import Capability
from mechdx.models.batching import batched
from mechdx.readers.corpus import documents

if TYPE_CHECKING:
    from mechdx.engine.model import WhiteBoxModel
    from mechdx.engine.worker.attribution.types import Node, Subgraph
    from mechdx.engine.worker.types import SiteKey

_FEWEST_TO_SPLIT = 8
"""With this many distinct prompts, half of them choose the graph and the others test it."""
_POOLS = (8, 2)
"""The sizes of the pools that are ranked again, as multiples of the largest graph's."""
_EXAMPLE_CASES = 32
_ABLATING = {None: "corrupting", "zero": "zeroing", "mean": "mean-ablating"}


@dataclass(frozen=True)
class ScoredCase:
    """A case with its unpatched scores, and its measurement, whose signals the later rounds add to."""

    case: Case
    paired: PairedScores
    measurement: Measurement


@registry.analyzers.register
@dataclass(frozen=True, kw_only=True)
class AttributionGraph(AblatingAnalyzer[CaseWithPair]):
    """Rank every neuron or feature by gradients, keep the strongest, and then ablate and patch those for real.

    faithfulness = (graph alone - no units) / (clean - no units). Attention is never ablated: it lies on the edges.
    """

    key: ClassVar[str] = "attribution_graph"
    question: ClassVar[str] = "Through which neurons or features do the tokens lead to the answer?"
    paper: ClassVar[str] = "Marks et al. 2024; Jafari et al. 2025; Arora et al. 2026"
    applies_to_stacks: ClassVar[frozenset[StackKind]] = frozenset(
        {StackKind.DECODER, StackKind.MASKED, StackKind.CLASSIFIER}
    )
    stack_limit: ClassVar[str] = (
        "A graph runs from the input to the answer within one stack. Use `attribution_patching`."
    )
    requires: ClassVar[frozenset[Capability]] = PatchingAnalyzer.requires | {Capability.GRADIENTS}
    signals: ClassVar[tuple[Signal, ...]] = (
        *EFFECT_SIGNALS,
        Signal("faithfulness", "For a test case, the share of its units' effect that the graph keeps.", None, True),
        Signal("held_out", "1 if the case had no part in choosing the graph."),
    )

    method: Method | None = None
    """How units are scored: by integrated gradients, "ig"; relevance rules, "relp"; or the plain "gradient".
    By default "gradient" for a zero ablation, and otherwise "ig"."""
    ig_steps: Count = 2
    """Integrated gradients are averaged over this many midpoints between the ablated units and the clean ones."""
    refine: bool = True
    """Whether integrated gradients rank the strongest units twice more, with the rest ablated."""
    by: Literal["position", "all"] | None = None
    """Whether a node is a unit at one token, or at all. By default at one for a single case."""
    layers: int | float | Sequence[int | float] | None = None
    """Only these layers have nodes. The others are never ablated, and lie on the edges as attention does."""
    sizes: Count | Sequence[Count] = (10, 20, 50, 100, 200)
    """The numbers of units to try."""
    faithful: NonNegative = 0.8
    """The graph reported is the smallest whose faithfulness is at least this, or else the largest."""
    opposing: bool = False
    """Whether units that work against the effect enter the graph too. They are then ranked by size."""
    n_patched: Count = 6
    """On this many of the test cases, every kept node is patched exactly and its edges are measured."""
    corpus: Any = None
    """Where the nodes' examples are looked for, as `top_examples` takes it. By default in up to 32 of the cases."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.metric == "kl":
            raise MechdxError("KL has no gradient at the clean run, where edges are measured. Use another `metric`.")
        if not np.size(self.sizes):
            raise MechdxError("`sizes` is empty. Give a number of neurons, or leave it out for the usual ones.")

    def resolve_options(self, model: WhiteBoxModel, cases: Sequence[Case]) -> Self:
        has_source = any(case.counterfactual or case.spans or case.modalities - {"text"} for case in cases)
        ablation = self.ablation or (None if has_source or self.source or self.corruption else "zero")
        resolved = replace(
            self,
            ablation=ablation,
            method=self.method or ("gradient" if ablation == "zero" else "ig"),
            by=self.by or ("position" if len(cases) == 1 else "all"),
            layers=pick_layers(self.layers, model.n_layers),
            corpus=self.corpus if isinstance(self.corpus, str | PathLike | None) else list(documents(self.corpus)),
        )
        resolved.patched_sites(model)  # a model without units is refused before any case is run
        return super(AttributionGraph, resolved).resolve_options(model, cases)

    def patched_sites(self, model: WhiteBoxModel) -> list[SiteKey]:
        return [holder["site"] for holder in node_sites(model.layout, pick_layers(self.layers, model.n_layers))]

    def start(self, model: WhiteBoxModel, cases: Mapping[str, Case], journal: Journal) -> None:
        journal.kept["rules"] = ruled_modules(model) if self.method == "relp" else None
        if isinstance(reason := journal.kept["rules"], str):
            raise MechdxError(f"Relevance rules cannot be applied to {model.name}: {reason}. Use method='ig'.")
        journal.kept["corpus"] = None if self.corpus is None else documents(self.corpus)  # a bad file is refused now
        super().start(model, cases, journal)

    def pair(self, model: WhiteBoxModel, case: Case) -> Pair:
        return with_equal_lengths(model.encoder, super().pair(model, case))

    def prepare(self, model: WhiteBoxModel, case: Case) -> CaseWithPair:
        return CaseWithPair(case, self.pair(model, case))

    def cost(self, model: WhiteBoxModel, prepared: CaseWithPair) -> int:
        n_rows = 18 + 4 * self.ig_steps + 2 * np.size(self.sizes) + 4 * (int(np.max(self.sizes)) + 56)
        return (len(prepared.pair.noise_seeds) or 1) * n_rows

    def measure(self, model: WhiteBoxModel, batch: Sequence[CaseWithPair], journal: Journal) -> Iterator[Measurement]:
        jobs = self.with_donors(model, [prepared.pair for prepared in batch], 0, journal)
        sweep = self.sweep(direction="noising")
        swept = (scores for pairs in jobs for scores in sweep.run(model, [(pair, []) for pair in pairs], journal))
        for prepared, scores in zip(batch, swept, strict=True):
            measurement = self.measurement(model, prepared.pair, scores)
            measurement.data = ScoredCase(prepared.case, measurement.data, measurement)
            yield measurement

    def conclude(self, model: WhiteBoxModel, measured: Sequence[Measurement], journal: Journal) -> Conclusion:
        cases: list[ScoredCase] = [measurement.data for measurement in measured]
        paired = [case.paired for case in cases]
        if self.by == "position" and len({len(case.pair.clean) for case in paired}) > 1:
            raise MechdxError("The prompts differ in length, so their positions do not correspond. Use by='all'.")
        effect = self.effect(model, paired, journal)
        choosing, testing = self._split(cases, journal)
        contrast = self._contrast(model, journal)
        scores = self._score_nodes(model, contrast, choosing)
        sign = 0 if self.opposing else self._sign(effect)
        ranked = self._rank(model, contrast, choosing, scores, sign)
        variables, coords = effect_arrays(measured, paired)
        if not ranked:
            finding = f"None of the {scores.noun} has a part in the effect, so there is no graph. {effect.sentence}"
            return Conclusion(finding, effect.summary, xr.Dataset(variables, coords))

        ablations = self._ablate(model, contrast, testing, scores, ranked, sign, effect)
        reported = ablations.reported(self.faithful)
        for case, share in zip(testing, ablations.case_faithfulness(reported), strict=True):
            case.measurement.signals["faithfulness"] = share
        at_clean = scores  # integrated gradients give no estimate of an error term
        if contrast.midpoints and scores.has_errors:
            at_clean = self._score_nodes(model, replace(contrast, midpoints=0), choosing)
        nodes = sorted([*ranked[: ablations.sizes[reported]], *at_clean.whole_vectors()])
        patched = testing[: self.n_patched]
        jobs = self._pairs_again(model, patched, journal, "patching each node")
        effects = [case for pairs in jobs for case in contrast.node_effects(pairs, nodes)]
        report = GraphReport(
            scores=scores,
            ablations=ablations,
            reported=reported,
            nodes=nodes,
            effects=NodeEffects(*(np.mean(part, axis=0) for part in zip(*effects, strict=True))),
            n_patched=len(patched),
            error_share=at_clean.error_share(),
            held_out=choosing is not testing,
            tokens=_token_labels(model, paired),
            answer=(
                _answer_label(measured),
                model.n_layers,
                max(paired[0].pair.spans["last"], default=-1) if scores.by_position else -1,
            ),
            ablating=_ABLATING[self.ablation],
            score_name=self.score_name,
        )
        corpus = journal.kept["corpus"] or _text_cases(testing)
        described = describe_units(model, report.units(), len(nodes) + 1, corpus, journal)
        for more_variables, more_coords in (scores.by_layer(), ablations.arrays(), report.arrays(), described):
            variables |= more_variables
            coords |= more_coords
        finding = report.finding(self.faithful)
        if not self.ablation:
            finding += f" {effect.sentence}"
        elif sign < 0:
            finding = f"The model prefers another answer to the expected one, and this is the graph of that. {finding}"
        views = report.views(self.subtitle(model, paired, effect))
        return Conclusion(finding, effect.summary | report.summary(), xr.Dataset(variables, coords), views)

    def _split(self, cases: list[ScoredCase], journal: Journal) -> tuple[list[ScoredCase], list[ScoredCase]]:
        """Return the cases that choose the graph and those that test it, with equal prompts on one side."""
        draws = [_draw(case, self.seed) for case in cases]
        ordered = sorted(zip(draws, cases, strict=True), key=lambda drawn: (drawn[0], drawn[1].case.seed(self.seed)))
        distinct = sorted(set(draws))
        is_split = len(distinct) >= _FEWEST_TO_SPLIT
        first_tested = distinct[len(distinct) // 2] if is_split else math.inf
        for draw, case in ordered:
            case.measurement.signals["held_out"] = float(draw >= first_tested)
        choosing = [case for draw, case in ordered if draw < first_tested]
        if not is_split and len(cases) > 1:
            journal.caveat(
                f"With fewer than {_FEWEST_TO_SPLIT} different prompts none is held out, so the graph is tested on the "
                "cases that chose it."
            )
        return choosing, [case for draw, case in ordered if draw >= first_tested] or choosing

    def _sign(self, effect: Effect) -> int:
        """Return the sign of the effects to follow: the corruption's; or in an ablation, that of the model's choice."""
        is_negative = self._prefers_foil(effect.summary["clean"]) if self.ablation else effect.summary["effect"] < 0
        return -1 if is_negative else 1

    def _contrast(self, model: WhiteBoxModel, journal: Journal) -> NodeContrast:
        return NodeContrast(
            **vars(self.contrast(model, journal)),
            node_sites=node_sites(model.layout, pick_layers(self.layers, model.n_layers)),
            by_position=self.by == "position",
            midpoints=self.ig_steps if self.method == "ig" else 0,
            rules=journal.kept["rules"],
        )

    def _pairs_again(
        self, model: WhiteBoxModel, cases: list[ScoredCase], journal: Journal, activity: str
    ) -> Iterator[list[Pair]]:
        """Yield the cases' pairs, a job's worth at a time. Only those with media, which were let go, are made anew."""
        journal.advance(-len(cases))
        for batch in batched(cases, model):
            journal.announce(activity)
            pairs = [self.pair(model, one.case) if one.paired.pair.clean.media else one.paired.pair for one in batch]
            yield from self.with_donors(model, pairs, 0, journal)

    def _score_nodes(
        self, model: WhiteBoxModel, contrast: NodeContrast, cases: list[ScoredCase], pool: list[Node] | None = None
    ) -> NodeScores:
        totals: list[Any] = [0.0] * len(contrast.node_sites)
        for pairs in self._pairs_again(model, cases, contrast.journal, "scoring the nodes"):
            totals = [total + part for total, part in zip(totals, contrast.node_scores(pairs, pool), strict=True)]
        scores = NodeScores(contrast.node_sites, [total / len(cases) for total in totals], contrast.by_position)
        if not all(np.isfinite(totals[index]).all() for index in scores.unit_sites):
            raise MechdxError("The gradients are not finite, so no node can be ranked. Load the model in float32.")
        return scores

    def _rank(
        self, model: WhiteBoxModel, contrast: NodeContrast, cases: list[ScoredCase], scores: NodeScores, sign: int
    ) -> list[Node]:
        """Return the units of the largest graph, strongest first.

        A graph has to work with all other units ablated, so integrated gradients rank ever smaller pools that way.
        """
        largest = int(np.max(self.sizes))
        for factor in _POOLS if contrast.midpoints and self.refine else ():
            pool = scores.strongest_units(factor * largest, sign)
            if len(pool) == factor * largest:
                scores = self._score_nodes(model, contrast, cases, pool)
        return scores.strongest_units(largest, sign)

    def _ablate(
        self,
        model: WhiteBoxModel,
        contrast: NodeContrast,
        cases: list[ScoredCase],
        scores: NodeScores,
        ranked: list[Node],
        sign: int,
        effect: Effect,
    ) -> Ablations:
        """Run the cases with the strongest units of each size alone, and without them."""
        sizes = sorted({min(int(size), len(ranked)) for size in np.ravel(self.sizes)})
        subgraphs: list[Subgraph] = [
            {"nodes": [], "alone": True},
            {"nodes": scores.random_like(ranked, self.seed), "alone": False},
        ]
        for alone in (True, False):
            subgraphs += [{"nodes": ranked[:size], "alone": alone} for size in sizes]
        jobs = self._pairs_again(model, cases, contrast.journal, "ablating the graphs")
        table = np.array([case for pairs in jobs for case in contrast.subgraphs(pairs, subgraphs)])
        clean, empty, random = table[:, :3].T
        alone_scores, without = np.split(table[:, 3:], 2, axis=1)
        threshold = max(self.threshold, effect.noise)
        return Ablations(sizes, clean, empty, alone_scores, without, random, sign, threshold, self.seed)


def _draw(case: ScoredCase, seed: int) -> int:
    """Return a random number that cases with the same input share. One with media counts as an input of its own."""
    clean = case.paired.pair.clean
    return Case("" if clean.extents else clean.ids).seed(seed, "split", case.measurement.id if clean.media else None)


def _text_cases(cases: list[ScoredCase]) -> list[Case]:
    """Return the first cases that have no media, which a passage of text could not show."""
    return [case.case for case in cases if not case.paired.pair.clean.media][:_EXAMPLE_CASES]


def _token_labels(model: WhiteBoxModel, cases: list[PairedScores]) -> list[str]:
    """Return the first case's tokens, with a star where other cases have another."""
    ids = [case.pair.clean.ids for case in cases]
    differs = [len(set(column)) > 1 for column in zip(*ids, strict=False)]
    labels = model.encoder.position_labels(cases[0].pair.clean)
    return [label + "*" * starred for label, starred in zip(labels, differs, strict=False)]


def _answer_label(measured: Sequence[Measurement]) -> str:
    """Return the text that is scored, if all cases share it."""
    answers = {measurement.texts.get("scored_for") for measurement in measured}
    answer = answers.pop() if len(answers) == 1 else None
    return shortened(answer, 24) if answer and answer.strip() else "answer"
