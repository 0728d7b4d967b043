"""Where is the difference between a clean run and a corrupted one carried?"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from math import ceil
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import numpy as np
import xarray as xr

from mechdx.analyzers.base import registry
from mechdx.analyzers.base.types import Conclusion, Measurement, Signal
from mechdx.analyzers.patching._base import EFFECT_SIGNALS, PairedScores, PatchingAnalyzer
from mechdx.analyzers.patching._recovery import ENDS, TracedCase, crossings, recovery_arrays
from mechdx.analyzers.patching._sentences import LONG_PROMPT, MOST_SPANS, sentence_spans, sentence_tokens, span_label
from mechdx.analyzers.patching._trace_report import locate, trace_view
from mechdx.core.case import Case
from mechdx.core.errors import MechdxError
from mechdx.core.journal import Journal
from mechdx.core.sites import Site
from mechdx.core.validation import Count, pick_layers
from mechdx.engine.inputs.encoded import Encoded
from mechdx.engine.inputs.pairs import Pair
from mechdx.engine.inputs.prompt_form import pose
from mechdx.engine.interventions import Copy, Variant
from mechdx.engine.sweeps import Direction

if TYPE_CHECKING:
    from mechdx.engine.model import WhiteBoxModel


@dataclass(frozen=True)
class TracePlan:
    """One case's patches, and the cell that each fills: (layer index, column, head)."""

    pair: Pair
    columns: list[Any]
    cells: list[tuple[int, int, int]]
    patches: list[Variant]
    labels: dict[str, str] = field(default_factory=dict)


@registry.analyzers.register
@dataclass(frozen=True, kw_only=True)
class CausalTrace(PatchingAnalyzer[TracePlan]):
    """Restore one site of the corrupted run at a time, and see how much of the clean score comes back.

    recovery = (patched - corrupted) / (clean - corrupted). Every patch is exact, and no ratio is clipped.
    """

    key: ClassVar[str] = "causal_trace"
    question: ClassVar[str] = "Where does the source's information travel?"
    paper: ClassVar[str] = "Meng et al. 2022; Basu et al. 2024"
    signals: ClassVar[tuple[Signal, ...]] = (
        *EFFECT_SIGNALS,
        Signal("peak_recovery", "The largest share of the effect that one site carries.", from_correctness=True),
        Signal("handoff_depth", "Layer / depth at which the source's residual first carries under half the effect."),
        Signal("readout_depth", "Layer / depth at which the answer position's residual first carries half of it."),
    )

    component: Literal["resid_pre", "attn_out", "mlp_out", "head"] = "resid_pre"
    """What is patched."""
    by: Literal["position", "span", "sentence", "all"] | None = None
    """Patch each token, span or sentence, or all at once. By default all for heads; position for cases that line up
    and have at most 256 tokens; sentence for longer ones that name no span; else span."""
    direction: Direction = "denoising"
    """With "noising", corrupts one site of the clean run instead; recovery is then (clean - patched) / effect."""
    layers: int | float | Sequence[int | float] | None = None
    """Only these layers. Negative numbers count from the end, and a fraction f means round(f * (L - 1))."""
    window: Count = 1
    """Patch this many neighbouring layers together, centred on each. Not for the residual."""
    sentences_per_span: Count | None = None
    """With by="sentence", patch this many together. By default as few as give at most 32 spans."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.sentences_per_span and self.by not in (None, "sentence"):
            raise MechdxError("`sentences_per_span` is for by='sentence'. Leave one of them out.")
        if self.window > 1 and self.component not in ("attn_out", "mlp_out"):
            raise MechdxError("`window` is for component='attn_out' or 'mlp_out'. Leave it out, or choose one of them.")

    def resolve_options(self, model: WhiteBoxModel, cases: Sequence[Case]) -> Self:
        resolved = super().resolve_options(model, cases)
        by = self.by or ("sentence" if self.sentences_per_span else self._default_by(model, cases))
        together = self.sentences_per_span
        if by == "sentence" and together is None:
            counts = [len(sentence_tokens(encoded, len(encoded) - 1)) for encoded in self._texts(model, cases, 0)]
            together = max(1, ceil(max(counts, default=1) / MOST_SPANS))
        return replace(resolved, by=by, sentences_per_span=together, layers=pick_layers(self.layers, model.n_layers))

    def prepare(self, model: WhiteBoxModel, case: Case) -> TracePlan:
        pair = self.pair(model, case)
        columns = self._columns(pair)
        sites = [layer["sites"].get(self._site) for layer in model.layout["layers"]]
        cells = []
        patches = []
        for row, layer in enumerate(self._layers):
            site = sites[layer]
            if site is None:
                continue
            start = layer - self.window // 2
            layers = tuple(near for near in range(max(start, 0), min(start + self.window, len(sites))) if sites[near])
            for column, positions in enumerate(columns.values()):
                for head in range(site.get("heads", 1)):
                    cells.append((row, column, head))
                    index = head if self.component == "head" else None
                    patches.append(tuple(Copy(Site(self._site, near, index), positions) for near in layers))
        if not patches:
            raise MechdxError(f"{model.name} has no `{self._site}` in the chosen layers. Choose another component.")
        labels = {}
        if self.by == "sentence":
            labels = {
                name: span_label(pair.clean, name, positions)
                for name, positions in columns.items()
                if name not in pair.spans
            }
        return TracePlan(pair, list(columns), cells, patches, labels)

    def cost(self, model: WhiteBoxModel, prepared: TracePlan) -> int:
        return 1 + (len(prepared.pair.noise_seeds) or 1) * (1 + len(set(prepared.patches)))

    def expected_seconds(self, model: WhiteBoxModel, batch: Sequence[TracePlan]) -> float | None:
        return self.sweep(direction=self.direction).seconds(model, [(plan.pair, plan.patches) for plan in batch])

    def measure(self, model: WhiteBoxModel, batch: Sequence[TracePlan], journal: Journal) -> Iterator[Measurement]:
        sweep = self.sweep(direction=self.direction)
        for plan, scores in zip(
            batch, sweep.run(model, [(plan.pair, plan.patches) for plan in batch], journal), strict=True
        ):
            measurement = self.measurement(model, plan.pair, scores)
            grid = np.full((len(self._layers), len(plan.columns), 1 + max(cell[2] for cell in plan.cells)), np.nan)
            grid[tuple(np.transpose(plan.cells))] = scores.patched
            measurement.data = traced = TracedCase(measurement.data, self.direction, plan.columns, grid, plan.labels)
            measurement.signals |= self._signals(traced, model.n_layers)
            yield measurement

    def conclude(self, model: WhiteBoxModel, measured: Sequence[Measurement], journal: Journal) -> Conclusion:
        assert self.by is not None
        cases: list[PairedScores] = [measurement.data.paired for measurement in measured]
        effect = self.effect(model, cases, journal)
        arrays: xr.Dataset = recovery_arrays(
            measured,
            model,
            layers=self._layers,
            by="span" if self.by == "sentence" else self.by,
            heads=self.component == "head",
            weak=effect.weak,
            seed=self.seed,
            journal=journal,
        )
        traced: list[TracedCase] = [measurement.data for measurement in measured]
        if last_injection := max(case.last_injection for case in traced):
            journal.caveat(
                f"The model adds media features again up to layer {last_injection}, so restoring the source below "
                "that layer restores only part of it. The hand-off is sought from there on."
            )
        finding = effect.sentence
        summary = {**effect.summary, "handoff_depth": None, "readout_depth": None}
        if not effect.weak:
            sentence, location = locate(
                arrays, effect, traced, component=self.component, by=self.by, depth=model.n_layers
            )
            finding += f" {sentence}"
            summary |= location
        view = trace_view(
            arrays,
            effect,
            component=self.component,
            direction=self.direction,
            window=self.window,
            score_name=self.score_name,
            subtitle=self.subtitle(model, cases, effect),
        )
        return Conclusion(finding, summary, arrays, [view], ["case_recovery"])

    @property
    def checked_names(self) -> list[str]:
        return list(dict.fromkeys(["resid_pre", self._site])) + self.shortcut_checks(self._site)

    @property
    def _site(self) -> str:
        """The standard name of the site that `component` means."""
        return "heads" if self.component == "head" else self.component

    @property
    def _layers(self) -> list[int]:
        """The layers' numbers, once `resolve_options` has filled them in."""
        assert isinstance(self.layers, list), "`resolve_options` comes first"
        return self.layers

    def _default_by(
        self, model: WhiteBoxModel, cases: Sequence[Case]
    ) -> Literal["position", "span", "sentence", "all"]:
        """Return how finely to patch when `by` is not given."""
        if self.component == "head":
            return "all"
        if any(len(encoded) > LONG_PROMPT for encoded in self._texts(model, cases, LONG_PROMPT // 4)):
            named = self.source or any(case.spans or case.modalities != {"text"} for case in cases)
            return "span" if named else "sentence"
        return "position" if self._line_up(model, cases) else "span"

    @staticmethod
    def _texts(model: WhiteBoxModel, cases: Sequence[Case], shortest: int) -> Iterator[Encoded]:
        """Yield the encoded cases of text alone that have at least `shortest` characters."""
        for case in cases:
            if case.modalities == {"text"} and len(f"{case.prompt}{case.response}") >= shortest:
                with suppress(Exception):  # `prepare` will meet it again, and report it
                    yield pose(model.encoder, case)

    def _line_up(self, model: WhiteBoxModel, cases: Sequence[Case]) -> bool:
        """Return whether all usable cases are text of one length, so that a position means the same in each."""
        lengths = set()
        for case in cases:
            if self.why_not_case(case):
                continue
            try:
                pair = self.pair(model, case)
            except Exception:  # `prepare` will meet it again, and report it
                continue
            lengths.add(pair.spans["last"][-1])
            if pair.clean.media or pair.shifted or len(lengths) > 1:
                return False
        return True

    def _columns(self, pair: Pair) -> dict[Any, tuple[int, ...]]:
        """Return the positions that are patched together, by position or by name."""
        if self.by == "all":
            return {"all": tuple(range(len(pair.clean)))}
        last = pair.spans["last"][-1]
        spans = {name: tuple(positions) for name, positions in pair.spans.items()}
        if self.by == "position":
            ends = {name: spans[name] for name in ENDS if self.component == "resid_pre"}
            return {position: (position,) for position in range(last + 1)} | ends
        if self.by == "sentence":
            return sentence_spans(pair.clean, last, self.sentences_per_span or 1) | spans
        if spans.keys() <= {*ENDS, pair.source_name}:  # no other span is named, so show what lies between the two
            start = min(spans["source"], default=pair.alignment[0][2])
            if rest := sorted(set(range(start, last)) - {*spans["source"], *spans["last"]}):
                spans["between"] = tuple(rest)
        return spans

    def _signals(self, traced: TracedCase, depth: int) -> dict[str, float | None]:
        """Return one case's peak recovery, hand-off and readout; none if its effect is weak."""
        if traced.paired.weak or np.isnan(traced.grid).all():
            return {}
        shares = traced.gain / traced.paired.effect
        plotted = [index for index, name in enumerate(traced.columns) if self.by != "position" or name not in ENDS]
        signals: dict[str, float | None] = {"peak_recovery": float(np.nanmax(shares[:, plotted]))}
        if self.component == "resid_pre" and self.by != "all":
            source, last = (shares[:, traced.columns.index(name), 0] for name in ENDS)
            for name, layer in crossings(source, last, self._layers, traced.last_injection).items():
                signals[f"{name}_depth"] = None if layer is None else layer / depth
        return signals
