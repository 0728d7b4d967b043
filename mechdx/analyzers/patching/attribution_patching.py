"""Which single tokens or heads relay the source's effect, cheaply?"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar, Literal, Self

import numpy as np

from mechdx.analyzers.base import registry
from mechdx.analyzers.base.types import Conclusion, Measurement, Signal
from mechdx.analyzers.patching._attribution_report import Cell, EstimatedCase, ReportOptions, conclude_attribution
from mechdx.analyzers.patching._base import EFFECT_SIGNALS, CaseWithPair, PatchingAnalyzer, tolerate_server_failure
from mechdx.analyzers.patching._grid import SiteGrid
from mechdx.analyzers.patching._map_views import is_crowded
from mechdx.analyzers.patching._media_trace import by_position, with_pictures
from mechdx.analyzers.patching._screened_ablation import ablation_arrays, conclude_screened_ablation
from mechdx.analyzers.patching._site_maps import PEAK_DROP, SiteMapAnalyzer
from mechdx.core.case import Case
from mechdx.core.errors import CaseError, MechdxError
from mechdx.core.journal import Journal
from mechdx.core.sites import RESIDUALS
from mechdx.core.stacks import StackKind
from mechdx.core.validation import Count, Natural, NonNegative
from mechdx.engine.attribution import has_path
from mechdx.engine.interventions import Copy, Variant
from mechdx.engine.sweeps import Scores
from mechdx.models.base import Capability

if TYPE_CHECKING:
    from mechdx.engine.model import WhiteBoxModel

_VERIFIED = 3
"""How many exact patches verify each case."""


@registry.analyzers.register
@dataclass(frozen=True, kw_only=True)
class AttributionPatching(SiteMapAnalyzer[CaseWithPair]):
    """Estimate every patch at once: share = (clean value - corrupted value) · gradient / effect.

    Each case is then verified by three exact patches, and only those that pass enter the means.
    """

    key: ClassVar[str] = "attribution_patching"
    question: ClassVar[str] = "Which single tokens or heads relay the source's effect, cheaply?"
    paper: ClassVar[str] = "Syed et al. 2023; Kramár et al. 2024; Hanna et al. 2024"
    applies_to_stacks: ClassVar[frozenset[StackKind]] = frozenset(StackKind)
    requires: ClassVar[frozenset[Capability]] = PatchingAnalyzer.requires | {Capability.GRADIENTS}
    signals: ClassVar[tuple[Signal, ...]] = (
        *EFFECT_SIGNALS,
        Signal("verification_error", "The mean absolute difference of three estimated shares from exact ones."),
        Signal("verified", "1 if that is at most `max_error`, so that the case enters the means."),
        Signal("peak_error", "How far the case's largest estimated share is from that site's exact one."),
        Signal("readout_depth", "Layer / depth at which the answer position's residual first carries half the effect."),
        Signal("relay_share", "The largest share at a token that is neither source nor answer.", from_correctness=True),
        Signal("relay_depth", "Layer / depth at which that is."),
        PEAK_DROP,
    )

    by: Literal["position", "all"] | None = None
    """Each token, or all at once. By default all for heads, neurons, experts and `sites`, else position."""
    ig_steps: Count = 5
    """Gradients are averaged over this many midpoints of the path from the corrupted input to the clean one.
    With 1, it is the gradient of the run that is patched. An ablation and a second model always take that."""
    confirm: Natural | None = None
    """Patch exactly, in every case, this many sites with the largest mean estimates. By default 16 with by="all",
    an `ablation`, very many neurons, or a stack that has no answer position."""
    max_error: NonNegative = 0.25
    """A case passes if its verification error is at most this."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.by == "all" and set(self.names) & set(RESIDUALS):
            raise MechdxError("Summed estimates do not track a joint patch of the residual. Use by='position'.")

    def resolve_options(self, model: WhiteBoxModel, cases: Sequence[Case]) -> Self:
        resolved = super().resolve_options(model, cases)
        by = self.by or ("all" if resolved.is_patched_at_once else "position")
        layers = None if self.sites is not None else [layer for layer, _ in resolved.site_grid(model).keys]
        is_screen = by == "all" or self.ablation or is_crowded(resolved.site_grid(model)) or not model.example.last
        default_confirm = 16 if is_screen else 0
        confirm = default_confirm if self.confirm is None else self.confirm
        steps = 1 if self.corruption_kind == "given" else self.ig_steps
        return replace(resolved, by=by, layers=layers, confirm=confirm, ig_steps=steps)

    @property
    def checked_names(self) -> list[str]:
        return ["resid_pre", *self.names, "gradients", *self.shortcut_checks("resid_pre", *self.names)]

    def prepare(self, model: WhiteBoxModel, case: Case) -> CaseWithPair:
        pair = self.pair(model, case)
        if (self.metric, self.direction) == ("kl", "noising") and (self.ig_steps == 1 or not has_path(pair)):
            remedy = "Use `causal_trace`" if self.ablation else "Use denoising"
            raise CaseError(f"KL has no gradient at the clean run, where one noising step is taken. {remedy}.")
        return CaseWithPair(case, pair)

    def cost(self, model: WhiteBoxModel, prepared: CaseWithPair) -> int:
        return 2 + (len(prepared.pair.noise_seeds) or 1) * (2 + self.ig_steps + _VERIFIED + 1 + (self.confirm or 0))

    def measure(self, model: WhiteBoxModel, batch: Sequence[CaseWithPair], journal: Journal) -> Iterator[Measurement]:
        for prepared, (scores, gain) in zip(batch, self._estimates(model, batch, journal), strict=True):
            measurement = self.measurement(model, prepared.pair, scores)
            gain = gain[:, : prepared.pair.n_positions].astype(np.float32)
            measurement.data = EstimatedCase(prepared.case, measurement.data, gain)
            if self.by == "position" and not self.ablation:
                medium = by_position(model.encoder, prepared.case, prepared.pair)
                measurement.data.medium = with_pictures(medium, measurement.data.paired.weak, journal)
            if prepared.pair.shifted and self.ig_steps > 1:
                measurement.caveats.append("Prompts of unequal length have no path between them, so one step was used.")
            elif self.ig_steps > 1 and not has_path(prepared.pair):
                measurement.caveats.append(
                    "The two inputs differ in more than what enters this stack, so no path leads from one to the "
                    "other, and one step was used."
                )
            elif self.ig_steps > 1 and self.by == "position" and len(prepared.pair.spans["source"]) > 1:
                measurement.caveats.append(
                    "The source's own tokens change together along the path, so their shares divide the effect among "
                    "them. Patching one of them alone can give another number, and verification does not cover that."
                )
            yield measurement

    def _estimates(
        self, model: WhiteBoxModel, batch: Sequence[CaseWithPair], journal: Journal
    ) -> Iterator[tuple[Scores, np.ndarray]]:
        """Yield each case's scores, and its estimates as [row, position, unit] of the grid."""
        grid = self.site_grid(model)
        contrast = self.contrast(self.patched_model(model), journal)
        is_by_position = self.by == "position"
        for pairs in self.with_donors(model, [prepared.pair for prepared in batch], 0, journal):
            for scores, gain in contrast.attribution(pairs, grid.keys, is_by_position, self.ig_steps, self.direction):
                yield scores, grid.from_keys(gain)

    def conclude(self, model: WhiteBoxModel, measured: Sequence[Measurement], journal: Journal) -> Conclusion:
        cases: list[EstimatedCase] = [measurement.data for measurement in measured]
        confirmed = self._strongest(cases)
        for case in cases:
            case.verified_at = [] if self.ablation else self._verification(case)
        with tolerate_server_failure(journal, "the estimates were verified"):
            self._patch_exactly(model, cases, confirmed, journal)
        assert self.by is not None, "`resolve_options` comes first"
        paired = [case.paired for case in cases]
        effect = self.effect(model, paired, journal)
        options = ReportOptions(
            grid=self.site_grid(model),
            by=self.by,
            max_error=self.max_error,
            seed=self.seed,
            follows_answer=self.by == "position" and self.scored is None and bool(model.example.last),
        )
        subtitle = self.subtitle(model, paired, effect)
        if self.ablation:
            arrays = ablation_arrays(options, model, measured, confirmed, journal)
            return conclude_screened_ablation(arrays, options.grid, effect, self.ablation, self.score_name, subtitle)
        return conclude_attribution(options, model, measured, confirmed, effect, subtitle, journal)

    def _patch_exactly(
        self, model: WhiteBoxModel, cases: list[EstimatedCase], confirmed: list[Cell], journal: Journal
    ) -> None:
        """Fill in each case's `exact`: at its verification sites, its largest estimate, and the confirmed sites."""
        sweep = self.sweep(direction=self.direction)
        grid = self.site_grid(model)
        for batch, own_pairs in self.revisit(model, cases, journal, "exact patches"):
            wanted = [dict.fromkeys(case.verified_at + _largest(case.gain, 1) + confirmed) for case in batch]
            cells = [list(filter(case.has, case_cells)) for case, case_cells in zip(batch, wanted, strict=True)]
            variants = ([self._patch(grid, cell) for cell in case_cells] for case_cells in cells)
            swept = (
                scores
                for pairs in self.with_donors(model, own_pairs, max(map(len, cells)), journal)
                for scores in sweep.run(self.patched_model(model), list(zip(pairs, variants, strict=False)), journal)
            )
            for case, case_cells, scores in zip(batch, cells, swept, strict=True):
                denoising = self.direction == "denoising"
                gains = scores.patched - scores.corrupted if denoising else scores.clean - scores.patched
                case.exact = dict(zip(case_cells, gains, strict=True))

    def _patch(self, grid: SiteGrid, cell: Cell) -> Variant:
        """Return the exact patch that a cell of the estimates stands for."""
        row, column, unit = cell
        return (Copy(grid.site(row, unit), None if self.by == "all" else (column,)),)

    def _strongest(self, cases: list[EstimatedCase]) -> list[Cell]:
        """Return the `confirm` sites whose estimates, summed over the cases, are largest in size."""
        total = np.zeros(np.max([case.gain.shape for case in cases], axis=0))
        for case in cases:
            total[:, : case.gain.shape[1]] += np.nan_to_num(case.gain)
        return _largest(np.where(total == 0, np.nan, total), self.confirm or 0)

    def _verification(self, case: EstimatedCase) -> list[Cell]:
        """Return the sites that verify a case.

        By position, they are the answer position in two interior layers, and the strongest relay.
        Otherwise they are its three strongest sites; by position with `scored` or with no answer position, those
        outside a source of several tokens, if there are any.
        """
        if self.by == "all":
            return _largest(case.gain, _VERIFIED)
        last = case.paired.pair.spans["last"]
        if self.scored is not None or not last:
            source = case.paired.pair.spans["source"]
            shared = np.isin(np.arange(case.gain.shape[1]), source if len(source) > 1 else [])
            return _largest(np.where(shared[:, None] & ~shared.all(), np.nan, case.gain), _VERIFIED)
        cells = []
        n_rows = len(case.gain)
        for third in (1, 2):
            row = min(round(third * n_rows / 3), n_rows - 1)
            at_answer = np.full(case.gain.shape, np.nan)
            at_answer[row, last] = case.gain[row, last]
            cells += _largest(at_answer, 1)
        return cells + _largest(case.relays, 1)


def _largest(values: np.ndarray, n: int) -> list[Cell]:
    """Return the `n` finite cells that are largest in size, largest first."""
    sizes = np.abs(values).ravel()
    n = min(n, np.isfinite(sizes).sum())
    candidates = np.flatnonzero(sizes >= -np.partition(-sizes, n - 1)[n - 1]) if n else np.empty(0, int)
    order = candidates[np.argsort(-sizes[candidates], kind="stable")][:n]
    return [
        (int(row), int(position), int(head))
        for row, position, head in zip(*np.unravel_index(order, values.shape), strict=True)
    ]
