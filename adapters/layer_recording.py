"""What the probing runs recorded inside one decoder layer, and the sites that have been found there so far."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from mechdx.engine.worker.types import ResolvedSite

    from .probe import Event, Probes, Side


class LayerRecording:
    """The events of the layer at `path`. Each step of discovery searches them, and adds the sites that it finds."""

    def __init__(self, probes: Probes, path: str) -> None:
        self.probes = probes
        self.path = path
        self.entry = probes.plain[path, None, "input"]
        self.exit = probes.plain[path, None, "output"]
        self.width = self.entry.shape[-1]
        self.streams = stream_axis(self.entry, probes.length)
        """The axis that counts the residual streams, if there are several."""
        once = [
            event
            for event in probes.plain.values()
            if self.entry.order < event.order < self.exit.order and event.within(path) and event.times == 1
        ]
        wrappers = {event.path for event in once if self._is_whole_layer(event)}
        self.inside = [event for event in once if event.path not in wrappers or event.op]
        """The events between the layer's entry and its exit that happen once, in order."""
        self.sites: dict[str, ResolvedSite] = {}
        self.events: dict[str, Event] = {}
        """The event behind each of the `sites`."""

    def add(self, name: str, event: Event) -> ResolvedSite:
        """Name an event, and return its new site for the caller to complete."""
        site = event.site(name)
        if event.value is not None and event.value.ndim == 2:
            site["flat"] = True
        self.sites[name] = site
        self.events[name] = event
        return site

    def ordered_sites(self) -> dict[str, ResolvedSite]:
        """Return the sites in the order of execution."""
        names = sorted(self.sites, key=lambda name: self.events[name].order)
        return {name: self.sites[name] for name in names}

    def module(self, path: str) -> Any:
        return self.probes.model.get_submodule(path)

    def width_of(self, event: Event) -> int:
        """Return how many numbers an event's value has for each position."""
        return 0 if event.value is None else event.value.numel() // self.probes.length

    def rows(self, event: Event) -> Tensor:
        """Return the value, as [position, feature], of an event that is known to have that shape."""
        rows = self.probes.rows(event)
        assert rows is not None
        return rows

    def same_rows(self, a: Event, b: Event) -> bool:
        return torch.equal(self.rows(a), self.rows(b))

    def residual_shaped(self, at: Side, after: int) -> list[Event]:
        """Return the inputs or the outputs of modules that have the residual's shape, later in order than `after`."""
        return [
            event
            for event in self.inside
            if event.at == at and event.order > after and not event.op
            if (rows := self.probes.rows(event)) is not None and rows.shape[1] == self.width
        ]

    def projections(self, outputs: list[Event]) -> list[tuple[Event, Event]]:
        """Return the (input, output) of each outermost linear map among these outputs."""
        linear = [event for event in outputs if is_linear(self.module(event.path))]
        pairs = [(self.probes.plain[event.path, None, "input"], event) for event in outermost(linear)]
        return [(entry, output) for entry, output in pairs if self.probes.rows(entry) is not None]

    def _is_whole_layer(self, event: Event) -> bool:
        """Return whether this is the output of a module that does all the layer's work, with the real parts inside."""
        entry = self.probes.plain.get((event.path, None, "input"))
        if event.at != "output" or event.op or entry is None:
            return False
        pairs = [(entry.value, self.entry.value), (event.value, self.exit.value)]
        return all(a is not None and b is not None and torch.equal(a, b) for a, b in pairs)


def stream_axis(residual: Event, length: int) -> int | None:
    """Return the axis that counts a residual's streams, ahead of the batch or after the `length` positions; or None."""
    shape = residual.shape
    if len(shape) != 4:
        return None
    if shape[:2] == (1, length):
        return 2
    return 0 if shape[1:3] == (1, length) else None


def outermost(events: list[Event]) -> list[Event]:
    """Return the events that did not happen inside the module of another of them."""
    return [event for event in events if not any(event is not other and event.within(other.path) for other in events)]


def is_linear(module: nn.Module) -> bool:
    return hasattr(module, "in_features") or getattr(getattr(module, "weight", None), "ndim", 0) == 2
