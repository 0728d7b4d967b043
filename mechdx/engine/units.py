"""Units: the neurons, features and directions that have one activation at each token."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

from mechdx.core.errors import MechdxError
from mechdx.core.sites import AXES, Site
from mechdx.engine.model_sites import site_shape, sites_in

if TYPE_CHECKING:
    from mechdx.engine.checked_model import CheckedModel


@dataclass(frozen=True, eq=False)
class Unit:
    """A site in one layer that is a single number at each token, or that is projected on a `direction`."""

    site: Site
    direction: np.ndarray | None = None
    """Of length 1."""
    number: int | None = None
    """Which of several directions at the site it is."""
    sign: int = 1
    """With −1, its strongest activations are the lowest."""

    def __str__(self) -> str:
        if self.direction is not None:
            return f"direction {'' if self.number is None else f'{self.number} '}at {self.site}"
        if self.site.name in AXES:
            return str(self.site)
        return f"{replace(self.site, index=None)}[{self.site.index}]"


def resolved_sites(model: CheckedModel, given: Sequence[Any]) -> list[Site]:
    """Return the distinct sites that a user has listed, each in one layer and with its index counted from the start."""
    sites = []
    for site in (site for written in given for site in sites_in(model, Site.parse(written))):
        site_shape(model, site)  # refuses an index that the layer lacks
        if site.index is not None:
            site = replace(site, index=site.index % site_shape(model, replace(site, index=None))[0])
        sites.append(site)
    return list(dict.fromkeys(sites))


def n_units(model: CheckedModel, site: Site) -> int:
    """Return how many units a site has, or raise if its parts are vectors, as heads are."""
    shape = site_shape(model, replace(site, index=None))
    if len(shape) != 1:
        raise MechdxError(
            f"A part of `{site.name}` is a vector and has no one activation. Give a direction as `vector`, or choose "
            "neurons or features."
        )
    return shape[0]


def directions_at(model: CheckedModel, site: Site, vector: Any, sign: int = 1) -> list[Unit]:
    """Return a unit for a vector, or for each row of a matrix."""
    try:
        given = np.asarray(vector.detach().float().cpu() if hasattr(vector, "detach") else vector, float)
    except (TypeError, ValueError) as error:
        raise MechdxError(f"`vector` takes an array of numbers; got {vector!r:.80}.") from error
    width = prod(site_shape(model, site))
    if given.ndim not in (1, 2) or given.shape[-1] != width or not given.size:
        raise MechdxError(f"`vector` has the shape {given.shape}, and {site} takes ({width},) or (k, {width}).")
    rows = np.atleast_2d(given)
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    if not (np.isfinite(lengths) & (lengths > 0)).all():
        raise MechdxError("`vector` is zero or not finite, so it has no direction.")
    return [Unit(site, row, number if len(rows) > 1 else None, sign) for number, row in enumerate(rows / lengths)]
