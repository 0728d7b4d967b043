"""How one layer's mixer and MLP read the residual, and how its heads write to it: what edges between them need."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from .probe import Event

if TYPE_CHECKING:
    from .layer_parts import LayerParts

Spec = dict[str, Any]


def find_branches(parts: LayerParts, mixers: list[str], projection: Event | None) -> Spec:
    """The layer's `branches` and `outlet`, as far as they can be found. Inlets are added to its names."""
    branches, outlet = {}, None
    if projection is not None and {"heads", "attn_out"} <= parts.events.keys():
        outputs = [e for e in parts.inside if e.at == "output" and not e.op and any(map(e.within, mixers))]
        linear = parts.projections([event for event in outputs if event.order < parts.events["heads"].order])
        inlets = [output for entry, output in linear if _equal(entry, linear[0][0])]
        if inlets and (norm := _norm(parts, parts.entry, linear[0][0])) is not False:
            names = [f"_inlet{number}" for number in range(len(inlets))]
            for name, event in zip(names, inlets, strict=True):
                parts.add(name, event, width=0 if event.value is None else event.value.numel() // parts.probes.length)
            branches["mixer"] = {"reads": "resid_pre", "norm": norm, "inlets": names}
        if (norm := _norm(parts, projection, parts.events["attn_out"])) is not False:
            outlet = {"path": projection.path, "norm": norm}
    if "mlp_out" in parts.events:
        reads = "resid_mid" if "resid_mid" in parts.events else "resid_pre"
        entries = [
            event
            for event in parts.wide("input", parts.events[reads].order - 1)
            if event.order < parts.events["mlp_out"].order and _has_matrix(parts, event.path)
            if not any(event.within(mixer) or mixer.startswith(f"{event.path}.") for mixer in mixers)
        ]
        outermost = [e for e in entries if not any(e is not other and e.within(other.path) for other in entries)]
        inlets = [event for event in outermost if _equal(event, outermost[0])]
        if inlets and (norm := _norm(parts, parts.events[reads], inlets[0])) is not False:
            names = [f"_feed{number}" for number in range(len(inlets))]
            for name, event in zip(names, inlets, strict=True):
                parts.add(name, event)
            branches["mlp"] = {"reads": reads, "norm": norm, "inlets": names}
    return {"branches": branches, "outlet": outlet}


def _norm(parts: LayerParts, before: Event, after: Event) -> Any:
    """The module that turns one value into the other; None if they are the same, and False if there is none."""
    if _equal(before, after):
        return None
    for entry in (event for event in parts.inside if event.at == "input" and not event.op):
        output = parts.probes.plain.get((entry.path, None, "output"))
        if output and not entry.others and _equal(entry, before) and _equal(output, after):
            return entry.path
    return False


def _equal(a: Event, b: Event) -> bool:
    return a.value is not None and b.value is not None and torch.equal(a.value.flatten(), b.value.flatten())


def _has_matrix(parts: LayerParts, path: str) -> bool:
    module = parts.probes.model.get_submodule(path)
    return any(weight.ndim > 1 for weight in (*module.parameters(), *module.buffers()))
