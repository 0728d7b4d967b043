"""Telling the sites that `module_sites` has added to a layout from those that the adapter found."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mechdx.engine.worker.types import Layer, Layout, ResolvedSite


def without_module_sites(layout: Layout) -> Layout:
    """Return the layout as the adapter found it."""
    return {**layout, "layers": [{**layer, "sites": _standard(layer)} for layer in layout["layers"]]}


def keep_module_sites(before: Layout, layout: Layout) -> None:
    """Give the new layout of the same modules those that were named `before`."""
    for earlier, layer in zip(before["layers"], layout["layers"], strict=False):
        if list(_standard(earlier)) == list(layer["sites"]):
            layer["sites"] = {name: layer["sites"].get(name, site) for name, site in earlier["sites"].items()}


def _standard(layer: Layer) -> dict[str, ResolvedSite]:
    return {name: site for name, site in layer["sites"].items() if "." not in name}
