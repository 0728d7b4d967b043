"""The base of the analyzers that map many sites: which sites, and where the values that are patched in come from."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np

from mechdx.analyzers.base.analyzer import Prepared
from mechdx.analyzers.base.types import Measurement, Signal
from mechdx.analyzers.patching._base import Effect, PairedScores, PatchingAnalyzer
from mechdx.analyzers.patching._grid import SiteGrid
from mechdx.core.case import Case
from mechdx.core.errors import CaseError, MechdxError
from mechdx.core.formatting import count, over
from mechdx.core.journal import Journal
from mechdx.core.sites import AXES, RESIDUALS, Site
from mechdx.core.validation import pick_layers
from mechdx.engine.donors import Means, across_models, require_match, zeroed
from mechdx.engine.inputs.attended_spans import with_sources
from mechdx.engine.inputs.pairs import Pair, PairKind, without_media
from mechdx.engine.model_sites import site_shape
from mechdx.engine.module_sites import module_site
from mechdx.engine.sweeps import Direction, Scores
from mechdx.models.base import Capability
from mechdx.models.loading import load
from mechdx.readers import read_cases

if TYPE_CHECKING:
    from mechdx.engine.model import WhiteBoxModel

PEAK_DROP = Signal("peak_drop", "With `ablation`, the largest drop in score at one site.", from_correctness=True)

_MOST_PATCHES = 100_000
_MOST_GIVEN = 1 << 27
"""A job takes cases until it has this many patches, or this many numbers that are given to it."""


@dataclass(frozen=True, kw_only=True)
class SiteMapAnalyzer(PatchingAnalyzer[Prepared]):
    """The base of analyzers that patch each site of a `grid`, from a corrupted run, an ablation or a second model."""

    component: str = "resid_pre"
    """Any standard name, such as "mlp_out", "head", "neurons" or "features"; or a module's path, as "mlp.c_fc"."""
    sites: str | Sequence[Any] | None = None
    """In place of `component`, these sites, each as a whole: ["9.6", "mlp_out.0", "neurons.10.2326"]."""
    layers: int | float | Sequence[int | float] | None = None
    """Only these layers. Negative numbers count from the end, and a fraction f means round(f * (L - 1))."""
    direction: Direction = "denoising"
    """With "noising", corrupts one site of the clean run instead; its share is then (clean - patched) / effect."""
    ablation: Literal["zero", "mean"] | None = None
    """In place of a corrupted run, set each site to zero or to its mean, and report the drop in score."""
    over: Any = None
    """The cases over which a mean ablation's means are taken. By default, those that are analyzed."""
    source_model: Any = None
    """A second model, whose run on the same tokens is the clean one. The model's own run is the corrupted one."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.sites is not None and (self.component != "resid_pre" or self.layers is not None):
            raise MechdxError("`sites` names its own components and layers. Leave out `component` and `layers`.")
        if not self.named:
            raise MechdxError("`sites` is empty. List some, such as ['9.6', 'mlp_out.0'], or give a `component`.")
        if self.sites is None and (self.named[0].layer is not None):
            raise MechdxError(f"`component` takes a name alone. Give {self.component!r} in `sites`, or use `layers`.")
        donors = [name for name in ("corruption", "ablation", "source_model") if getattr(self, name) is not None]
        if len(donors) > 1:
            raise MechdxError(f"`{donors[0]}` and `{donors[1]}` both say what is patched in. Give one of them.")
        if self.over is not None and self.ablation != "mean":
            raise MechdxError("`over` gives the cases of a mean ablation, so it needs ablation='mean'.")
        if self.ablation == "mean" and {"pattern", "cross_pattern"} & set(self.names):
            raise MechdxError("A `pattern` has no mean over prompts, whose keys differ. Use a `corrupted` prompt.")

    @property
    def named(self) -> list[Site]:
        """The sites as the options give them."""
        if self.sites is None:
            return [Site.parse(self.component, patterns=True)]
        listed = self.sites.replace(",", " ").split() if isinstance(self.sites, str) else self.sites
        return [Site.parse(site, patterns=True) for site in listed]

    @property
    def names(self) -> list[str]:
        """The standard names, or modules, that are patched."""
        return list(dict.fromkeys(site.name for site in self.named))

    @property
    def is_patched_at_once(self) -> bool:
        """Whether all positions are patched together by default: for heads, neurons, experts and listed sites."""
        if self.sites is None:
            return self.names[0] in AXES
        return not set(self.names) & set(RESIDUALS)

    @property
    def corruption_kind(self) -> PairKind | None:
        return "given" if self.ablation or self.source_model is not None else self.corruption

    def resolve_options(self, model: WhiteBoxModel, cases: Sequence[Case]) -> Self:
        named = [module_site(model, site) for site in self.named]
        options: dict[str, Any] = {"direction": "noising" if self.ablation else self.direction}
        if self.sites is not None:
            options["sites"] = [str(site) for site in named]
        elif self.named[0].is_module:  # a whole path names its layer too
            options |= {"component": named[0].name, "layers": self.layers if named[0].layer is None else named[0].layer}
        if self.sites is None:
            options["layers"] = pick_layers(options.get("layers", self.layers), model.n_layers)
        if self.sites is None and self.names == ["features"]:  # a layer without a dictionary gets no row
            wanted = [None] if self.layers is None else options["layers"]
            options["layers"] = [own for layer in wanted for own in Site("features", layer).layers_in(model.layout)]
        if self.over is not None:
            options["over"] = list(read_cases(self.over))
        if self.source_model is not None:
            options["source_model"] = source = load(self.source_model).stack(self.stack)
            if reason := source.lacks(Capability.HIDDEN_STATES, prove=False):
                raise MechdxError(f"`source_model` needs open weights. {source.name} has none to read: {reason}.")
        resolved = super(SiteMapAnalyzer, replace(self, **options)).resolve_options(model, cases)
        grid = resolved.grid(model)
        if resolved.source_model is not None:
            require_match(model, resolved.source_model, grid.keys)
        return resolved

    def grid(self, model: WhiteBoxModel) -> SiteGrid:
        """Return the sites of the map, once `resolve_options` has filled in the layers."""
        key = ("grid", repr((self.component, self.sites, self.layers)))
        if key not in model.live.remembered:
            if isinstance(self.layers, list):
                model.live.remembered[key] = SiteGrid.of_component(model, self.names[0], self.layers)
            else:
                model.live.remembered[key] = SiteGrid.of_sites(model, self.named)
        grid: SiteGrid = model.live.remembered[key]
        return grid

    def start(self, model: WhiteBoxModel, cases: Mapping[str, Case], journal: Journal) -> None:
        grid = self.grid(model)
        for layer, name in grid.keys:
            sites = model.layout["layers"][layer]["sites"]
            heads = sites["heads"].get("heads", 0) if "heads" in sites else 0
            if name in ("k", "v") and (n_own := site_shape(model, Site(name, layer))[0]) < heads:
                journal.caveat(f"Keys and values have heads of their own, each shared by {heads // n_own} heads.")
        if self.ablation == "mean":
            references = self.over or [case for case in cases.values() if not self.why_not_case(case)]
            if self.over is None and len({repr((case.prompt, case.response)) for case in references}) < 2:
                raise MechdxError("A prompt's mean over itself changes nothing. Give more cases, or others as `over`.")
            journal.kept["means"] = Means.over(model, references, grid.keys)

    def pair(self, model: WhiteBoxModel, case: Case) -> Pair:
        pair = super().pair(model, case)
        if pair.shifted and "pattern" in self.names:
            raise CaseError("A `pattern` is patched between prompts of equal length only, as its keys must correspond.")
        sources = {len(encoded.source or ()) for encoded in pair.inputs}
        if len(sources) > 1 and "cross_pattern" in self.names:
            raise CaseError(
                "A `cross_pattern` is patched between prompts of equal length only, as its keys are theirs."
            )
        if self.source_model is not None and (edits := self.source_model.encoder.attended):  # it gets the same tokens
            return replace(pair, clean=with_sources(model.encoder, edits, case, pair.clean))
        return pair

    def patched_model(self, model: WhiteBoxModel) -> WhiteBoxModel:
        """Return the model whose runs are changed: in noising the clean run is, and that may be the source model's."""
        return self.source_model if self.source_model is not None and self.direction == "noising" else model

    def with_donors(
        self, model: WhiteBoxModel, pairs: Sequence[Pair], n_patches: int, journal: Journal
    ) -> Iterator[list[Pair]]:
        """Yield the pairs, a job's worth at a time, with any values that stand in for their other run.

        Args:
            model: The model under study.
            pairs: The cases' inputs.
            n_patches: The most patches that one of them will get.
            journal: The run's journal.
        """
        keys = self.grid(model).keys
        size = _MOST_PATCHES // max(n_patches, 1)
        if self.source_model is not None or self.ablation == "mean":
            length = max(len(pair.clean) for pair in pairs)
            shapes = [(name, site_shape(model, Site(name, layer))) for layer, name in keys]
            per_token = sum(shape[0] * length if name == "pattern" else math.prod(shape) for name, shape in shapes)
            size = min(size, _MOST_GIVEN // (length * per_token))
        for start in range(0, len(pairs), max(size, 1)):
            part = list(pairs[start : start + max(size, 1)])
            if self.ablation == "zero":
                part = zeroed(part, keys)
            elif self.ablation == "mean":
                part = [journal.kept["means"].given_to(pair) for pair in part]
            elif self.source_model is not None:
                options = {"shortcuts": self.shortcuts, "memory": self.memory}
                part = across_models(self.source_model, model, part, keys, self.direction, options, journal)
            yield part

    def measurement(self, model: WhiteBoxModel, pair: Pair, scores: Scores) -> Measurement:
        if not self.ablation:
            return super().measurement(model, pair, scores)
        if not math.isfinite(scores.clean):
            raise CaseError(f"The score is not finite ({scores.clean}).")
        paired = PairedScores(without_media(pair), scores, weak=True)  # there is no effect to divide by
        texts = self.scored_texts(model, pair, scores)
        return Measurement({"clean": scores.clean}, paired, list(pair.caveats), texts)

    def effect(self, model: WhiteBoxModel, cases: Sequence[PairedScores], journal: Journal) -> Effect:
        if not self.ablation:
            return super().effect(model, cases, journal)
        clean = float(np.mean([case.scores.clean for case in cases]))
        noise = max(case.scores.noise for case in cases)
        if self.ablation == "zero":
            journal.caveat("Zeros take a model off its usual activations; ablation='mean' disturbs it less.")
        sentence = f"{over(len(cases))}, the {self.score_name} is {clean:+.2f}."
        return Effect({"clean": clean, "rounding_noise": noise}, sentence, weak=False, noise=noise)

    def contrast_phrase(self, model: WhiteBoxModel, clean: float, corrupted: float) -> str:
        if self.source_model is None:
            return super().contrast_phrase(model, clean, corrupted)
        return f"the {self.score_name} is {clean:+.2f} in {self.source_model.name} and {corrupted:+.2f} in {model.name}"

    def subtitle(self, model: WhiteBoxModel, cases: Sequence[PairedScores], effect: Effect) -> str:
        if self.ablation:
            return f"{model.name} · {count(len(cases), 'case')} · {self.score_name} {effect.summary['clean']:+.2f}"
        if self.source_model is None:
            return super().subtitle(model, cases, effect)
        models = [f"{self.source_model.name} ({effect.summary['clean']:+.2f})"]
        models.append(f"{model.name} ({effect.summary['corrupted']:+.2f})")
        donor, patched = models if self.direction == "denoising" else models[::-1]
        return f"{donor} into {patched} · {count(len(cases), 'case')} · {self.score_name}"
