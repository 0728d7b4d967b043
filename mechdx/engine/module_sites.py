"""Modules that a user names by their path. Each is added to the layout as a site, and checked like a standard name."""

from __future__ import annotations

from itertools import cycle, islice
from math import prod
from typing import TYPE_CHECKING

from mechdx.core.errors import MechdxError, suggest
from mechdx.core.sites import Site
from mechdx.engine.inputs.encoded import Encoded

if TYPE_CHECKING:
    from mechdx.engine.base import EngineModel
    from mechdx.engine.worker.types import Layer, Layout, ResolvedSite, Visit

_PROBE_LENGTH = 17
"""A number of tokens that no other axis is likely to have, by which the axis of positions is told."""


def module_site(model: EngineModel, site: Site) -> Site:
    """Return a module's site under its path within a layer, once the layout has it; any other site as it is."""
    if not site.is_module:
        return site
    site = within_layer(model.layout, site)
    if site.is_module and not any(site.name in layer["sites"] for layer in model.layout["layers"]):
        _add(model, site.name)
    return site


def within_layer(layout: Layout, site: Site) -> Site:
    """Return the site with a layer's own path, or the end of that, taken off its name and made its `layer`."""
    words = site.name.removeprefix("base_model.model.").split(".")
    for end in range(len(words) - 1, 1, -1) if site.layer is None else ():
        for index, layer in enumerate(layout["layers"]):
            if layer["path"].split(".")[-end:] == words[:end]:
                name = ".".join(words[end:])
                return Site({"input": "resid_pre", "output": "resid_post"}.get(name, name), index)
    return site


def _add(model: EngineModel, name: str) -> None:
    """Add a module's input or output to each layer that runs it, at its place in the order of execution."""
    from mechdx.engine.worker.module_order import visits

    path, _, side = name.rpartition(".")
    modules = dict(model.module.named_modules(remove_duplicate=False))
    layers = [layer for layer in model.live.opened.layout["layers"] if f"{_own_path(layer)}.{path}" in modules]
    if not layers:
        raise _not_in_a_layer(model, path, list(modules))
    candidates: list[dict[str, ResolvedSite]] = [
        {**layer["sites"], name: {"name": name, "path": f"{_own_path(layer)}.{path}", "at": side}} for layer in layers
    ]
    probe = _probe(model)
    all_sites = [site for sites in candidates for site in sites.values()]
    seen = iter(model.execute(visits, model.inputs([probe]), all_sites))
    placed = []
    for layer, sites in zip(layers, candidates, strict=True):
        visited: dict[str, Visit | None] = dict(zip(sites, seen, strict=False))
        if own := visited.pop(name):
            sites[name] = _shaped(sites[name], own, len(probe), bool(sites["resid_pre"].get("flat")))
            place = sum(visit is None or visit["order"] <= own["order"] for visit in visited.values())
            names = list(layer["sites"])
            placed.append((layer, {other: sites[other] for other in [*names[:place], name, *names[place:]]}))
    if not placed:
        raise MechdxError(f"{model.name} does not call `{path}` in a plain pass, so it has no {side}.")
    for layer, sites in placed:
        layer["sites"] = sites


def _own_path(layer: Layer) -> str:
    return layer.get("wraps", layer["path"])


def _probe(model: EngineModel) -> Encoded:
    """Return an input of the stack, by whose length the axis of positions can be told from any other."""
    ids = list(islice(cycle(model.encoder.continuation("", "a b c") or [0]), _PROBE_LENGTH))
    if "stack" not in model.layout:
        return Encoded(ids)
    example = model.example
    if example.media:
        return example
    if example.source is not None:  # a module that works on the encoder's positions must not pass for a site
        return example.followed_by(ids[:1]) if len(example) == len(example.source) and example.argument else example
    return model.encoder.encode([*example.ids[:-1], *ids][: _PROBE_LENGTH - 1] + example.ids[-1:])


def _shaped(site: ResolvedSite, visit: Visit, length: int, in_tiles: bool) -> ResolvedSite:
    """Return the site with the way to its standard shape, or raise if it has no single value for each token.

    The probe had `length` positions. A tower may hold them `in_tiles`, as rows of their own.
    """
    shape = visit["shape"]
    if visit["times"] > 1:
        reason = f"it is called {visit['times']} times in a pass"
    elif shape is None:
        reason = f"its {site['at']} is no tensor of floats"
    elif (len(shape) == 2 or (in_tiles and len(shape) == 3)) and prod(shape[:-1]) == length:
        return {**site, "flat": True}
    elif len(shape) > 2 and shape[0] == 1 and shape.count(length) == 1 and length in shape[1:3]:
        return {**site, "transposed": shape[2] == length}
    else:
        reason = f"its {site['at']} for {length} tokens is {tuple(shape)}, with no single axis of positions"
    raise MechdxError(f"`{site['path']}` cannot be a site: {reason}.")


def _not_in_a_layer(model: EngineModel, path: str, modules: list[str]) -> MechdxError:
    if path in modules:
        return MechdxError(
            f"`{path}` lies outside the {model.stack_name}'s layers, so it cannot be a site. The embeddings arrive at "
            "'resid_pre.0', and the final norm reads 'resid_post.-1'."
        )
    prefixes = [f"{_own_path(layer)}." for layer in model.layout["layers"]]
    inside = {module.removeprefix(prefix) for module in modules for prefix in prefixes if module.startswith(prefix)}
    near = sorted(name for name in inside if name.count(".") < 2 and "._" not in f".{name}")
    return MechdxError(f"No layer of {model.name} has a module `{path}`.{suggest(path, near)}")
