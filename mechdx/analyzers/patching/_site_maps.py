"""The base of the analyzers that map many sites: which sites, and where the values that are patched in come from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

from mechdx.analyzers.base.analyzer import Prepared
from mechdx.analyzers.base.types import Signal
from mechdx.analyzers.patching._ablating import AblatingAnalyzer
from mechdx.analyzers.patching._base import Effect, PairedScores
from mechdx.analyzers.patching._grid import SiteGrid
from mechdx.core.case import Case
from mechdx.core.errors import CaseError, MechdxError
from mechdx.core.formatting import count
from mechdx.core.journal import Journal
from mechdx.core.sites import AXES, RESIDUALS, Site
from mechdx.core.validation import pick_layers
from mechdx.engine.donors import across_models, require_match
from mechdx.engine.inputs.attended_spans import with_sources
from mechdx.engine.inputs.pairs import Pair, PairKind
from mechdx.engine.model_sites import site_shape
from mechdx.engine.module_sites import module_site
from mechdx.engine.sweeps import Direction
from mechdx.models.base import Capability
from mechdx.models.loading import load

if TYPE_CHECKING:
    from mechdx.engine.model import WhiteBoxModel
    from mechdx.engine.worker.types import SiteKey

PEAK_DROP = Signal("peak_drop", "With `ablation`, the largest drop in score at one site.", from_correctness=True)


@dataclass(frozen=True, kw_only=True)
class SiteMapAnalyzer(AblatingAnalyzer[Prepared]):
    """The base of analyzers that patch each site of a grid, from a corrupted run, an ablation or a second model."""

    component: str = "resid_pre"
    """Any standard name, such as "mlp_out", "head", "neurons" or "features"; or a module's path, as "mlp.c_fc"."""
    sites: str | Sequence[Any] | None = None
    """In place of `component`, these sites, each as a whole: ["9.6", "mlp_out.0", "neurons.10.2326"]."""
    layers: int | float | Sequence[int | float] | None = None
    """Only these layers. Negative numbers count from the end, and a fraction f means round(f * (L - 1))."""
    direction: Direction = "denoising"
    """With "noising", corrupts one site of the clean run instead; its share is then (clean - patched) / effect."""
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
        return "given" if self.source_model is not None else super().corruption_kind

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
        if self.source_model is not None:
            options["source_model"] = source = load(self.source_model).stack(self.stack)
            if reason := source.lacks(Capability.HIDDEN_STATES, prove=False):
                raise MechdxError(f"`source_model` needs open weights. {source.name} has none to read: {reason}.")
        resolved = super(SiteMapAnalyzer, replace(self, **options)).resolve_options(model, cases)
        grid = resolved.site_grid(model)
        if resolved.source_model is not None:
            require_match(model, resolved.source_model, grid.keys)
        return resolved

    def site_grid(self, model: WhiteBoxModel) -> SiteGrid:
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
        grid = self.site_grid(model)
        for layer, name in grid.keys:
            sites = model.layout["layers"][layer]["sites"]
            heads = sites["heads"].get("heads", 0) if "heads" in sites else 0
            if name in ("k", "v") and (n_own := site_shape(model, Site(name, layer))[0]) < heads:
                journal.caveat(f"Keys and values have heads of their own, each shared by {heads // n_own} heads.")
        super().start(model, cases, journal)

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

    def patched_sites(self, model: WhiteBoxModel) -> list[SiteKey]:
        return self.site_grid(model).keys

    def given_values(self, model: WhiteBoxModel, pairs: list[Pair], journal: Journal) -> list[Pair]:
        if self.source_model is None:
            return super().given_values(model, pairs, journal)
        options = {"shortcuts": self.shortcuts, "memory": self.memory}
        return across_models(
            self.source_model, model, pairs, self.site_grid(model).keys, self.direction, options, journal
        )

    def contrast_phrase(self, model: WhiteBoxModel, clean: float, corrupted: float) -> str:
        if self.source_model is None:
            return super().contrast_phrase(model, clean, corrupted)
        return f"the {self.score_name} is {clean:+.2f} in {self.source_model.name} and {corrupted:+.2f} in {model.name}"

    def subtitle(self, model: WhiteBoxModel, cases: Sequence[PairedScores], effect: Effect) -> str:
        if self.source_model is None:
            return super().subtitle(model, cases, effect)
        models = [f"{self.source_model.name} ({effect.summary['clean']:+.2f})"]
        models.append(f"{model.name} ({effect.summary['corrupted']:+.2f})")
        donor, patched = models if self.direction == "denoising" else models[::-1]
        return f"{donor} into {patched} · {count(len(cases), 'case')} · {self.score_name}"
