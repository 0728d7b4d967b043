"""A site as a user writes it, found in one model: its layers and its shape."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from mechdx.core.errors import MechdxError
from mechdx.core.sites import AXES, Site
from mechdx.engine.module_sites import module_site

if TYPE_CHECKING:
    from mechdx.engine.checked_model import CheckedModel


def sites_in(model: CheckedModel, site: Site) -> list[Site]:
    """Return the site in each of the layers that it means."""
    site = module_site(model, site)
    return [replace(site, layer=layer) for layer in site.layers_in(model.layout)]


def site_shape(model: CheckedModel, site: Site) -> tuple[int, ...]:
    """Return the shape of one token's value at a site in one layer, or raise if the layer lacks its head or neuron."""
    (layer,) = site.layers_in(model.layout)
    shape: tuple[int, ...] = tuple(model.checks.found(model.example, site.name)[layer])
    if site.index is not None and not -shape[0] <= site.index < shape[0]:
        noun = AXES[site.name][0]
        raise MechdxError(
            f"There is no {noun} {site.index} in layer {layer}'s `{site.name}`. Give 0 to {shape[0] - 1}."
        )
    return shape if site.index is None else shape[1:]
