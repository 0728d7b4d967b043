"""Finds how a layer's mixer and MLP read the residual, and how its heads write to it. Edge patching needs both."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from .layer_recording import outermost

if TYPE_CHECKING:
    from mechdx.engine.worker.types import Branch, Outlet

    from .layer_recording import LayerRecording
    from .probe import Event


def find_branches(layer: LayerRecording, mixers: list[str], projection: Event | None) -> dict[str, Branch]:
    """Return the layer's "mixer", "mlp" and "late" branches, as far as they can be found. Their inlets become sites."""
    branches = {}
    if _has_heads(layer, projection) and (mixer := _mixer_branch(layer, mixers)):
        branches["mixer"] = mixer
    mlp_reads = "resid_mid" if "resid_mid" in layer.events else "resid_pre"
    if "mlp_out" in layer.events and (mlp := _mlp_branch(layer, mixers, mlp_reads, "mlp_out", "_feed")):
        branches["mlp"] = mlp
    if "_late_out" in layer.events and (late := _mlp_branch(layer, mixers, "_summed", "_late_out", "_late_feed")):
        branches["late"] = late
    return branches


def find_outlet(layer: LayerRecording, projection: Event | None) -> Outlet | None:
    """Return the projection of the heads and the norm after it; None if more lies between that and `attn_out`."""
    if projection is None or not _has_heads(layer, projection):
        return None
    connected, norm = _norm_between(layer, projection, layer.events["attn_out"])
    return {"path": projection.path, "norm": norm} if connected else None


def _has_heads(layer: LayerRecording, projection: Event | None) -> bool:
    return projection is not None and "heads" in layer.events and "attn_out" in layer.events


def _mixer_branch(layer: LayerRecording, mixers: list[str]) -> Branch | None:
    """Return the branch whose inlets are the outputs of the projections that share the mixer's input."""
    outputs = [
        event
        for event in layer.inside
        if event.at == "output" and not event.op and any(map(event.within, mixers))
        if event.order < layer.events["heads"].order
    ]
    projections = layer.projections(outputs)
    if not projections:
        return None
    mixer_input, _ = projections[0]
    inlets = [output for entry, output in projections if _equal(entry, mixer_input)]
    connected, norm = _norm_between(layer, layer.entry, mixer_input)
    if not (inlets and connected):
        return None
    names = [f"_inlet{number}" for number in range(len(inlets))]
    for name, event in zip(names, inlets, strict=True):
        layer.add(name, event)["width"] = layer.width_of(event)
    return {"reads": "resid_pre", "norm": norm, "inlets": names}


def _mlp_branch(layer: LayerRecording, mixers: list[str], reads: str, writes: str, prefix: str) -> Branch | None:
    """Return the branch between two names. Its inlets are the inputs of the modules that share its input."""
    entries = outermost(
        [
            event
            for event in layer.residual_shaped("input", layer.events[reads].order - 1)
            if event.order < layer.events[writes].order and _has_matrix(layer, event.path)
            if not any(event.within(mixer) or mixer.startswith(f"{event.path}.") for mixer in mixers)
        ]
    )
    inlets = [event for event in entries if _equal(event, entries[0])]
    if not inlets:
        return None
    connected, norm = _norm_between(layer, layer.events[reads], inlets[0])
    if not connected:
        return None
    names = [f"{prefix}{number}" for number in range(len(inlets))]
    for name, event in zip(names, inlets, strict=True):
        layer.add(name, event)
    return {"reads": reads, "norm": norm, "inlets": names}


def _norm_between(layer: LayerRecording, before: Event, after: Event) -> tuple[bool, str | None]:
    """Return whether at most one module turns `before` into `after`, and that module's path if there is one."""
    if _equal(before, after):
        return True, None
    for entry in layer.inside:
        if entry.at != "input" or entry.op or entry.others:
            continue
        output = layer.probes.plain.get((entry.path, None, "output"))
        if output and _equal(entry, before) and _equal(output, after):
            return True, entry.path
    return False, None


def _equal(a: Event, b: Event) -> bool:
    return a.value is not None and b.value is not None and torch.equal(a.value.flatten(), b.value.flatten())


def _has_matrix(layer: LayerRecording, path: str) -> bool:
    module = layer.module(path)
    return any(weight.ndim > 1 for weight in (*module.parameters(), *module.buffers()))
