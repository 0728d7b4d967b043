"""Which heads carry the source's effect directly to the answer, or to other heads?"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import ceil
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import numpy as np
import pandas as pd
import xarray as xr

from mechdx.analyzers.base import registry
from mechdx.analyzers.base.types import Conclusion, Measurement, Signal
from mechdx.analyzers.patching._arrays import effect_arrays, layer_coords, own_effects
from mechdx.analyzers.patching._base import EFFECT_SIGNALS, Effect, PairedScores, PatchingAnalyzer
from mechdx.analyzers.patching._sites import describe_strongest, ranked_sites
from mechdx.core.case import Case
from mechdx.core.errors import MechdxError
from mechdx.core.formatting import abridged_list, percent
from mechdx.core.journal import Journal
from mechdx.core.sites import Site
from mechdx.core.validation import Count
from mechdx.engine.applied_functions import function_on_sums
from mechdx.engine.inputs.pairs import Pair
from mechdx.engine.interventions import Copy, Variant
from mechdx.engine.model_sites import site_shape
from mechdx.stats.bootstrap import Floats, mean, ratio_of_means, with_interval
from mechdx.views.spec import View

if TYPE_CHECKING:
    from mechdx.engine.model import WhiteBoxModel

Head = tuple[int, int]
_JOINT = ("joint_direct_share", "joint_total_share", "all_heads_share")


@dataclass(frozen=True)
class PathDrops:
    """One case's drops in score: [layer, head], exact and estimated, and those of `_JOINT`."""

    paired: PairedScores
    exact: Floats
    estimate: Floats
    joint: Floats


@registry.analyzers.register
@dataclass(frozen=True, kw_only=True)
class PathPatching(PatchingAnalyzer[Pair]):
    """In the clean run give one head its corrupted output, hold all other heads as they were, and recompute the MLPs.

    share = (clean - patched) / (clean - corrupted).
    """

    key: ClassVar[str] = "path_patching"
    question: ClassVar[str] = "Which heads carry the source's effect directly to the answer, or to named heads?"
    paper: ClassVar[str] = "Wang et al. 2023"
    requires_checks: ClassVar[tuple[str, ...]] = ("heads",)
    signals: ClassVar[tuple[Signal, ...]] = (
        *EFFECT_SIGNALS,
        Signal("peak_share", "The largest share of the effect that one head's path carries.", from_correctness=True),
        Signal("joint_direct_share", "The share along the paths of the patched heads together.", from_correctness=True),
        Signal("joint_total_share", "The same heads' share when all others are free to react.", from_correctness=True),
        Signal("all_heads_share", "The share when every head is patched: 1 if the runs end in the same token."),
        Signal("screen_spearman", "The rank correlation of the patched heads' estimates with their exact shares."),
        Signal("linear_share", "The sum of the shares of the patched heads that are in linear layers."),
    )

    confirm: Count | Literal["all"] | None = 8
    """How many heads to patch exactly in each case: those with the largest estimates. None also means all."""
    receivers: str | Sequence[Any] | None = None
    """Such as ["9.6.q", "9.9.q"]: follow paths into these queries, keys or values. Every earlier head is patched."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for site in self._receivers:
            if site.name not in ("q", "k", "v") or site.layer is None:
                raise MechdxError(f"A receiver is a head's queries, keys or values, such as '9.6.q'; got {site}.")
        if self.receivers is not None and not self._receivers:
            raise MechdxError("`receivers` is empty. Leave it out for the paths to the answer.")

    def resolve_options(self, model: WhiteBoxModel, cases: Sequence[Case]) -> Self:
        resolved = super().resolve_options(model, cases)
        if not self._senders(model):
            raise MechdxError(f"{model.name} has no heads{' before the receivers' if self.receivers else ''} to patch.")
        return replace(resolved, confirm="all" if self.receivers else self.confirm)

    @property
    def checked_names(self) -> list[str]:
        names = ["resid_pre", "heads", "unembed", *(site.name for site in self._receivers)]
        return names + self.shortcut_checks("resid_pre", "heads")

    def prepare(self, model: WhiteBoxModel, case: Case) -> Pair:
        return self.pair(model, case)

    def cost(self, model: WhiteBoxModel, prepared: Pair) -> int:
        heads = len(self._senders(model))
        patched = min(self.confirm, heads) if isinstance(self.confirm, int) else heads
        return 2 + (len(prepared.noise_seeds) or 1) * (2 + (patched + len(_JOINT)) * (2 if self.receivers else 1))

    def expected_seconds(self, model: WhiteBoxModel, batch: Sequence[Pair]) -> float | None:
        heads = self._senders(model)
        if isinstance(self.confirm, int):  # an even sample, as the heads that will be patched are not known yet
            heads = heads[:: ceil(len(heads) / self.confirm)]
        sweep = self.sweep(direction="noising", relay=self._relay(model, Journal()))
        return sweep.seconds(model, [(pair, self._variants(model, pair, heads)) for pair in batch])

    def measure(self, model: WhiteBoxModel, batch: Sequence[Pair], journal: Journal) -> Iterator[Measurement]:
        senders = self._senders(model)
        relay = self._relay(model, journal)
        shape = (model.n_layers, 1 + max(head for _, head in senders))
        estimates = np.full((len(batch), *shape), np.nan)
        layers = sorted({layer for layer, _ in senders})
        if not relay and function_on_sums(model):
            journal.caveat("No head's output can be followed through an `Apply`, so all were patched.")
        elif not relay and all(model.layout["layers"][layer]["outlet"] for layer in layers):
            screen = self.contrast(model, journal, weight=0).direct_effects(batch, layers)
            estimates[:, layers] = [estimate for _, estimate in screen]
        elif not relay:
            journal.caveat("It was not found how this model's heads write to the residual, so all were patched.")
        chosen = [self._chosen(senders, estimate) for estimate in estimates]
        work = [(pair, self._variants(model, pair, heads)) for pair, heads in zip(batch, chosen, strict=True)]
        swept = self.sweep(direction="noising", relay=relay).run(model, work, journal)
        for pair, heads, estimate, scores in zip(batch, chosen, estimates, swept, strict=True):
            measurement = self.measurement(model, pair, scores)
            drops = scores.clean - scores.patched
            exact = np.full(shape, np.nan)
            joint = np.append(drops[len(heads) :], [np.nan] * 2)[: len(_JOINT)]
            exact[tuple(np.transpose(heads))] = drops[: len(heads)]
            measurement.data = PathDrops(measurement.data, exact, estimate, joint)
            measurement.signals |= _signals(model, measurement.data)
            yield measurement

    def conclude(self, model: WhiteBoxModel, measured: Sequence[Measurement], journal: Journal) -> Conclusion:
        cases: list[PairedScores] = [measurement.data.paired for measurement in measured]
        effect = self.effect(model, cases, journal)
        variables, coords = effect_arrays(measured, cases)
        paths: list[PathDrops] = [measurement.data for measurement in measured]
        exact = np.array([case.exact for case in paths])
        estimate = np.array([case.estimate for case in paths])
        joint = np.array([case.joint for case in paths])
        divisors = own_effects(cases)[:, None, None]
        site = ("layer", "head")
        effects = np.full(len(cases), np.nan) if effect.weak else variables["effect"][1]
        best = np.where(np.isnan(exact), estimate, exact)
        n_patched = np.isfinite(exact).sum(0)
        variables |= {
            "patched": (("case", *site), variables["clean"][1][:, None, None] - exact),
            "share": (("case", *site), exact / divisors),
            "estimate": (("case", *site), estimate / divisors),
            "n_patched": (site, n_patched),
            "exact": (site, n_patched == len(cases)),
            **with_interval("mean_share", site, ratio_of_means(best, effects, self.seed)),
            **(with_interval("mean_drop", site, mean(best, self.seed)) if effect.weak else {}),
        }
        arrays = xr.Dataset(
            variables, coords | layer_coords(model, range(model.n_layers)) | {"head": range(best.shape[2])}
        )
        together = dict(zip(_JOINT, ratio_of_means(joint, effects, self.seed).value, strict=True))
        ranked = ranked_sites(arrays.where(arrays["n_patched"] > 0), "mean_share", "share", effect)
        for entry in ranked:
            entry["n_patched"] = int(n_patched[entry["layer"], entry["head"]])
        screened = bool((np.isfinite(best) & np.isnan(exact)).any())
        summary = {
            **effect.summary,
            **together,
            "top_sites": sorted(ranked, key=lambda entry: -abs(entry["share"]))[:10],
        }
        recurring = np.argwhere(n_patched > 1).tolist() if screened else []
        recurring.sort(key=lambda head: -n_patched[tuple(head)])
        summary["recurring_heads"] = [
            {"layer": layer, "head": head, "n_cases": n_patched[layer, head]} for layer, head in recurring
        ]
        if screened:
            journal.caveat(
                "Heads that were only screened are NaN in `share`. Means and the map use their estimates, which leave "
                "out later MLPs; confirm='all' patches every head."
            )
        goal = (
            f"to {abridged_list([_receiver_name(receiver) for receiver in self._receivers])}"
            if self.receivers
            else "directly to the answer"
        )
        finding = effect.sentence
        if not effect.weak:
            finding += " " + describe_strongest("head", ranked, "share", f" {goal}")
            if screened:
                direct, total = (percent(together[name]) for name in _JOINT[:2])
                finding += f" Each case's top {self.confirm} together carry {direct} directly, and {total} in total."
        view = self._view(model, cases, effect, goal, screened)
        return Conclusion(finding, summary, arrays, [view], by_label=["share"])

    def _view(self, model: WhiteBoxModel, cases: list[PairedScores], effect: Effect, goal: str, screened: bool) -> View:
        """Return the heatmap of the heads' shares; of their raw drops, if the effect is weak."""
        value = "mean_drop" if effect.weak else "mean_share"
        return View(
            name="heads",
            kind="heatmap",
            title=f"Each head's path {goal}",
            subtitle=self.subtitle(model, cases, effect) + (" · dot: exact in every case" if screened else ""),
            value=value,
            value_label=f"drop in {self.score_name} (effect too weak for shares)" if effect.weak else "share of effect",
            interval=[f"{value}_low", f"{value}_high"],
            axes=["layer", "head"],
            marks="exact" if screened else None,
        )

    @property
    def _receivers(self) -> list[Site]:
        """The option `receivers`, parsed."""
        if self.receivers is None:
            return []
        given = self.receivers.replace(",", " ").split() if isinstance(self.receivers, str) else self.receivers
        return [Site.parse(receiver) for receiver in given]

    def _depth(self, model: WhiteBoxModel) -> int:
        """Return the layer that the paths end in."""
        return max((site.layers_in(model.layout)[0] for site in self._receivers), default=model.n_layers)

    def _senders(self, model: WhiteBoxModel) -> list[Head]:
        """Return every head below the layer that the paths end in."""
        senders: list[Head] = []
        for index, layer in enumerate(model.layout["layers"][: self._depth(model)]):
            if "heads" in layer["sites"]:
                senders += [(index, head) for head in range(layer["sites"]["heads"].get("heads", 0))]
        return senders

    def _relay(self, model: WhiteBoxModel, journal: Journal) -> dict[tuple[int, str], list[int]]:
        """Return the receiving heads, by layer and site. Keys and values are counted in key-value heads."""
        relay: dict[tuple[int, str], list[int]] = {}
        for site in self._receivers:
            (layer,) = site.layers_in(model.layout)
            site_shape(model, replace(site, name="heads"))
            n_heads, n_own = (site_shape(model, Site(name, layer))[0] for name in ("heads", site.name))
            named = range(n_heads) if site.index is None else [site.index % n_heads]
            relay[layer, site.name] = sorted(
                {*relay.get((layer, site.name), ()), *(head * n_own // n_heads for head in named)}
            )
            if n_own < n_heads and site.index is not None:
                journal.caveat(f"Keys and values are shared by {n_heads // n_own} heads, which all receive the patch.")
        return relay

    def _chosen(self, senders: list[Head], estimate: Floats) -> list[Head]:
        """Return the heads to patch exactly: the `confirm` largest estimates, or all."""
        if not isinstance(self.confirm, int) or np.isnan(estimate).all():
            return senders
        return sorted(senders, key=lambda head: -abs(estimate[head]))[: self.confirm]

    def _variants(self, model: WhiteBoxModel, pair: Pair, heads: list[Head]) -> list[Variant]:
        """Return a case's runs: each head's path, then those of `_JOINT` (only the first, with receivers).

        With every head held, no position reads another, so only the scored ones matter for the answer.
        """
        depth = self._depth(model)
        where = None if self.receivers else tuple(range(pair.spans["last"][0], len(pair.clean)))
        paths = [_sent(model, [head], where, depth) for head in heads]
        paths.append(_sent(model, heads, where, depth))
        if not self.receivers:
            paths.append(_sent(model, heads, None))
            paths.append(_sent(model, self._senders(model), where))
        return paths


def _sent(model: WhiteBoxModel, heads: list[Head], at: tuple[int, ...] | None, pinned_to: int = 0) -> Variant:
    """Return the variant that copies these heads, and holds every other head of the layers before `pinned_to`."""
    layers = [layer["sites"] for layer in model.layout["layers"]]
    pins = [
        Copy(Site(name, index), pinned=True)
        for index in range(min(layer for layer, _ in heads), pinned_to)
        if (name := "heads" if "heads" in layers[index] else "attn_out") in layers[index]
    ]
    # A layer whose every head is sent takes one copy for them all.
    counts = Counter(layer for layer, _ in set(heads))
    whole = {layer for layer, n in counts.items() if n == layers[layer]["heads"].get("heads")}
    sites = dict.fromkeys(Site("heads", layer, None if layer in whole else head) for layer, head in heads)
    return (*pins, *(Copy(site, at) for site in sites))


def _signals(model: WhiteBoxModel, paths: PathDrops) -> dict[str, float | None]:
    """Return one case's signals; none if its effect is weak."""
    if paths.paired.weak:
        return {}
    shares = paths.exact / paths.paired.effect
    linear = [layer["kind"] == "linear" for layer in model.layout["layers"]]
    ranks = pd.DataFrame({"exact": paths.exact.ravel(), "estimate": paths.estimate.ravel()})
    return {
        "peak_share": float(np.nanmax(shares)),
        **dict(zip(_JOINT, paths.joint / paths.paired.effect, strict=True)),
        "screen_spearman": float(ranks.corr("spearman", min_periods=3).to_numpy()[0, 1]),
        "linear_share": float(np.nansum(shares[linear])) if any(linear) else None,
    }


def _receiver_name(site: Site) -> str:
    """Return a receiver's name, such as "9.6.q"."""
    return ".".join(str(part) for part in (site.layer, site.index, site.name) if part is not None)
