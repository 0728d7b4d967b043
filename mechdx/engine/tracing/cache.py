"""`m.cache`: the values of the standard names in one pass."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import nnsight
import torch
from torch import Tensor

from mechdx.core.case import MEDIA
from mechdx.core.errors import CheckFailed, MechdxError
from mechdx.core.sites import AXES, NAMES, Site
from mechdx.engine.module_sites import within_layer

if TYPE_CHECKING:
    from mechdx.engine.tracing.sites import Names
    from mechdx.engine.worker.types import Layout, Tracer

Key = tuple[int | None, str]
"""A layer and a standard name, or None and a name of the whole model."""

_MEDIA_NAMES = tuple(f"{medium}_tokens" for medium in MEDIA)


class NotCached(MechdxError, KeyError):
    """A cache does not hold a site. Being a KeyError too, it lets `in` and `get` answer."""

    __str__ = Exception.__str__


class Cache(Mapping[Any, Tensor]):
    """The values of one pass, by site. They have the shapes that they have in a trace.

    cache["heads.1"]    [batch, position, head, d_head]
    cache["1.3"]        [batch, position, d_head], of one head
    cache["heads"]      [layer, batch, position, head, d_head]
    """

    def __init__(self, values: dict[Key, Tensor], layout: Layout, refusals: Mapping[str, str | None]) -> None:
        self._values = values
        self._layout = layout
        self._refusals = dict(refusals)

    def __getitem__(self, given: Any) -> Tensor:
        try:
            site = parse_site(given, self._layout)
            if site.is_module and all(name != site.name for _, name in self._values):
                raise MechdxError(f"`{site}` was not cached. A module is kept only if it is named in `m.cache`.")
            keys = _keys(site, self._layout)
        except MechdxError as error:
            raise NotCached(str(error)) from None
        if missing := [key for key in keys if key not in self._values]:
            advice = "Name it in `m.cache`" + (
                ", with a Case that has the medium." if site.name in _MEDIA_NAMES else "."
            )
            raise NotCached(self._refusals.get(site.name) or f"`{_label(missing[0])}` was not cached. {advice}")
        values = [self._values[key] for key in keys]
        if site.layer is None and keys[0][0] is not None:
            if len(values) < len(self._layout["layers"]) or len({value.shape for value in values}) > 1:
                raise NotCached(
                    f"`{site.name}` cannot be stacked, as not every layer has it in one shape. "
                    f"Ask for one of the layers {[layer for layer, _ in keys]}, as in {_label(keys[0])!r}."
                )
            return torch.stack([value.to(values[0].device) for value in values])
        return values[0] if site.index is None else _part(values[0], site, site.index)

    def __iter__(self) -> Iterator[str]:
        return map(_label, self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"Cache({len(self)} tensors: {', '.join(dict.fromkeys(name for _, name in self._values))})"

    def _ipython_key_completions_(self) -> list[str]:
        return list(self)


def run_with_cache(names: Names, tracer: Tracer, sites: Sequence[Site]) -> Cache:
    """Run a trace that `names` has just opened, and keep the `sites`, or else each standard name that may be used."""
    every: list[Key] = [(None, name) for name in names.media_sites]
    every += [(index, name) for index, layer in enumerate(names.layout["layers"]) for name in layer["sites"]]
    every.append((None, "logits"))
    wanted = {key for site in sites for key in _keys(site, names.layout)}
    for _, name in wanted:
        if refusal := names.refusals.get(name):
            raise CheckFailed(refusal)
    if absent := wanted.difference(every):
        _, name = absent.pop()
        raise MechdxError(f"`{name}` needs a Case that has {name.partition('_')[0]}.")
    if not sites:
        wanted = {
            (layer, name) for layer, name in every if (layer is None or name in NAMES) and not names.refusals.get(name)
        }
    keys = [key for key in every if key in wanted]
    with torch.no_grad():  # noqa: SIM117 - a trace needs its `with` to itself
        with tracer:
            values = nnsight.save(_read(names, keys))
    return Cache(dict(zip(keys, values, strict=True)), names.layout, names.refusals)


def _read(names: Names, keys: list[Key]) -> list[Tensor]:
    """Return the values in a running trace. It travels to a remote model."""
    return [getattr(names if layer is None else names.layers[layer], name).detach() for layer, name in keys]


def parse_site(given: Any, layout: Layout) -> Site:
    """Return a site that a user has written. A cache also holds the logits and the tokens of media."""
    if isinstance(given, str) and given in ("logits", *_MEDIA_NAMES):
        return Site(given)
    site = Site.parse(given, patterns=True)
    return within_layer(layout, site) if site.is_module else site


def _keys(site: Site, layout: Layout) -> list[Key]:
    if site.name in ("logits", *_MEDIA_NAMES):
        return [(None, site.name)]
    return [(layer, site.name) for layer in site.layers_in(layout)]


def _label(key: Key) -> str:
    layer, name = key
    return str(Site(name, layer))


def _part(value: Tensor, site: Site, index: int) -> Tensor:
    """Return one head, neuron or expert of a layer's value."""
    axis, noun = (1, "head") if site.name.endswith("pattern") else (2, AXES[site.name][0])
    size = value.shape[axis]
    if not -size <= index < size:
        raise NotCached(f"There is no {noun} {index} in layer {site.layer}'s `{site.name}`. Give 0 to {size - 1}.")
    return value.select(axis, index)
