"""The sites of a map: its rows, which are layers or listed sites, and the heads, neurons or experts in each."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from mechdx.core.errors import MechdxError
from mechdx.core.sites import AXES, RESIDUALS, Site
from mechdx.engine.model_sites import site_shape, sites_in
from mechdx.stats.bootstrap import Floats

if TYPE_CHECKING:
    from mechdx.engine.model import WhiteBoxModel

_NOUNS = {
    "resid_pre": "residual stream",
    "resid_mid": "residual stream after attention",
    "resid_post": "residual stream after the layer",
    "attn_out": "attention output",
    "mlp_out": "MLP output",
    "heads": "head",
    "q": "query head",
    "k": "key head",
    "v": "value head",
    "pattern": "attention pattern",
    "cross_pattern": "cross-attention pattern",
    "cross_heads": "cross-attention head",
    "cross_attn_out": "cross-attention output",
    "resid_cross": "residual stream after cross-attention",
    "neurons": "neuron",
    "features": "feature",
    "router": "router logit",
    "experts": "expert weight",
}


@dataclass(frozen=True)
class SiteGrid:
    """Sites as (row, unit). A unit is a head, a neuron or an expert; a row without such an axis has one."""

    rows: tuple[Site, ...]
    n_units: tuple[int, ...]
    """For each row; 0 in a layer that lacks the site."""
    row_axis: Literal["layer", "site"]
    unit_axis: str | None = None

    @classmethod
    def of_component(cls, model: WhiteBoxModel, name: str, layers: Sequence[int]) -> Self:
        """Return one name in these layers, each unit apart."""
        rows = tuple(Site(name, layer) for layer in layers)
        n_units = tuple(_count_units(model, site) for site in rows)
        if not any(n_units):
            raise MechdxError(f"{model.name} has no `{name}` in the chosen layers. Choose another component.")
        return cls(rows, n_units, "layer", AXES[name][0] if name in AXES else None)

    @classmethod
    def of_sites(cls, model: WhiteBoxModel, sites: Sequence[Site]) -> Self:
        """Return listed sites, each as a whole. One without a layer stands for itself in each layer."""
        rows = []
        for site in (in_layer for listed in sites for in_layer in sites_in(model, listed)):
            n_units = _count_units(model, site)
            if site.index is not None:
                site_shape(model, site)  # refuses a head or a neuron that the layer lacks
            rows.append(site if site.index is None else replace(site, index=site.index % n_units))
        distinct = tuple(dict.fromkeys(rows))
        return cls(distinct, (1,) * len(distinct), "site")

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), max(self.n_units)

    @property
    def layers(self) -> list[int]:
        """Each row's layer."""
        return [site.key[0] for site in self.rows]

    @property
    def keys(self) -> list[tuple[int, str]]:
        """The tensors that the sites are parts of."""
        return list(dict.fromkeys(site.key for site, n_units in zip(self.rows, self.n_units, strict=True) if n_units))

    @property
    def is_residual(self) -> bool:
        """Whether the rows follow the residual stream through the layers."""
        return self.row_axis == "layer" and self.rows[0].name in RESIDUALS

    @property
    def is_features(self) -> bool:
        """Whether the units are dictionaries' features, of which few are active in a case."""
        return self.unit_axis == "feature"

    @property
    def noun(self) -> str:
        """What findings call one of the sites."""
        name = self.rows[0].name
        return "site" if self.row_axis == "site" else _NOUNS.get(name) or " ".join(name.rsplit(".", 1))

    @property
    def each(self) -> str:
        """What a title calls the sites, as in "each head" or "the MLP output"."""
        return f"{'each' if self.unit_axis or self.row_axis == 'site' else 'the'} {self.noun}"

    def site(self, row: int, unit: int) -> Site:
        site = self.rows[row]
        return Site(site.name, site.layer, unit) if self.unit_axis else site

    def cells(self) -> Iterator[tuple[int, int]]:
        """Yield the (row, unit) of each site that the model has."""
        return ((row, unit) for row, n_units in enumerate(self.n_units) for unit in range(n_units))

    def stand_ins(self, active: Sequence[Sequence[int]]) -> NDArray[np.int64]:
        """Return, for each of the `cells`, the index of the one whose patch it shares.

        A unit that is `active` in its row stands for itself. The others are all zero, and share the first's patch.
        """
        indices = np.arange(sum(self.n_units))
        for row, units in zip(np.split(indices, np.cumsum(self.n_units)[:-1]), active, strict=True):
            idle = np.setdiff1d(np.arange(len(row)), units)
            row[idle] = row[idle[:1]]
        return indices

    def dims(self, column: str) -> tuple[str, str, str]:
        """Return the axes of a map with this axis of tokens. Without units, the last is "unit", to be dropped."""
        return self.row_axis, column, self.unit_axis or "unit"

    def coords(self, model: WhiteBoxModel) -> dict[str, Any]:
        """Return the coordinates of the rows and of the units."""
        kinds = [model.layout["layers"][layer]["kind"] for layer in self.layers]
        rows = self.layers if self.row_axis == "layer" else [str(site) for site in self.rows]
        return {self.row_axis: rows, "kind": (self.row_axis, kinds), self.unit_axis or "unit": range(self.shape[1])}

    def from_keys(self, by_key: Floats) -> Floats:
        """Return additive values as [row, position, unit], from those of the `keys` as [key, position, unit]."""
        if self.row_axis == "layer":
            return by_key
        of_key = dict(zip(self.keys, by_key, strict=True))
        rows = []
        for site in self.rows:
            units = of_key[site.key] if site.index is None else of_key[site.key][:, [site.index]]
            rows.append(np.where(np.isnan(units).all(1), np.nan, np.nansum(units, 1)))
        return np.array(rows)[..., None]


def _count_units(model: WhiteBoxModel, site: Site) -> int:
    """Return how many heads, neurons or experts a site has: 1 if it has no such axis, and 0 if its layer lacks it."""
    layer, name = site.key
    found = model.layout["layers"][layer]["sites"].get(name)
    if found is None or name not in AXES:
        return int(found is not None)
    if reason := found.get("read_only"):
        raise MechdxError(f"`{name}` cannot be patched in layer {layer}: {reason}.")
    return found.get("heads") or site_shape(model, Site(name, layer))[0]
