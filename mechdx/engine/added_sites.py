"""The sites that a layout has beside those that the adapter found: modules named by their path, and features."""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

if TYPE_CHECKING:
    from mechdx.engine.worker.types import Layer, Layout, ResolvedSite, SplicedDictionary


def without_added_sites(layout: Layout) -> Layout:
    """Return the layout with the adapter's own sites alone."""
    layers: list[Layer] = [{**layer, "sites": _standard(layer)} for layer in layout["layers"]]
    return {**layout, "layers": layers, "dictionaries": {}}


def with_features(layout: Layout) -> Layout:
    """Return the layout with the site `features` in each layer that has one of its `dictionaries`."""
    layers = list(layout["layers"])
    for index, dictionary in layout.get("dictionaries", {}).items():
        layers[index] = {**layers[index], "sites": _with_features(layers[index]["sites"], dictionary)}
    return {**layout, "layers": layers}


def keep_module_sites(before: Layout, layout: Layout) -> None:
    """Give the new layout of the same modules those that were named `before`."""
    for earlier, layer in zip(before["layers"], layout["layers"], strict=False):
        if list(_standard(earlier)) == list(layer["sites"]):
            layer["sites"] = {name: layer["sites"].get(name, site) for name, site in earlier["sites"].items()}


def _with_features(sites: dict[str, ResolvedSite], dictionary: SplicedDictionary) -> dict[str, ResolvedSite]:
    reads, writes = dictionary["reads"], dictionary["writes"]
    names = list(sites)
    end = names.index(writes) + 1
    placed = dict(sites)
    for name in names[names.index(reads) + 1 : end]:
        placed[name] = {**sites[name], "passes": sites[reads]}
    written = placed[writes]
    place = cast(
        "ResolvedSite", {key: value for key, value in written.items() if key in ("path", "at", "op", "passes")}
    )
    placed["features"] = {
        **place,
        "name": "features",
        "flat": bool(written.get("flat") or sites[reads].get("flat")),
        "reads": reads,
        "writes": writes,
        "written": written,
        "dictionary": dictionary,
    }
    return {name: placed[name] for name in [*names[:end], "features", *names[end:]]}


def _standard(layer: Layer) -> dict[str, ResolvedSite]:
    return {name: site for name, site in layer["sites"].items() if "." not in name and name != "features"}
