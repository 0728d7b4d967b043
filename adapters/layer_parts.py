"""Reads one decoder layer's standard names off the probing runs.

A mixer is a module that carries a change at one position to later ones: attention, a state-space block, a convolution.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Mapping
from itertools import product
from typing import TYPE_CHECKING

import torch
from torch import nn

from .addends import find_addends, output_factor
from .branches import find_branches, find_outlet
from .layer_recording import LayerRecording, is_linear
from .overrides import OVERRIDABLE
from .probe import Event, Probes, is_attention_call, is_router
from .streams import add_branch_outputs

if TYPE_CHECKING:
    from mechdx.engine.worker.types import DeltaRule, Layer, ResidualSum

    from .overrides import LayoutOverride

_HEAD_COUNTS = ("num_v_heads", "num_heads", "num_attention_heads", "n_heads", "n_head")
_HEAD_SIZES = ("head_dim", "attention_head_size")


def describe_layer(probes: Probes, path: str, override: LayoutOverride) -> Layer:
    """Return the layout of the layer at `path`. Each step builds on the sites that earlier ones have added."""
    layer = LayerRecording(probes, path)
    placed_by_hand = override.get("names", {})
    for name, event in (("resid_pre", layer.entry), ("resid_post", layer.exit)):
        site = layer.add(name, event)
        if layer.streams is not None:
            site["streams"] = layer.streams
    _add_side_inputs(layer)

    cross = _find_cross_attention(layer)
    mixers = [path for path in _find_mixers(layer) if path != cross]
    call = _attention_call([event for event in layer.inside if cross is None or not event.within(cross)])
    mixer = _main_mixer(mixers, call)
    kind = "mlp"
    projection = None
    if mixer is not None:
        kind = "softmax" if call else mixer_kind(layer.module(mixer))
        projection = _add_heads(layer, "heads", mixer, call, override.get("n_heads"))
    if call:
        _add_attention_sites(layer, call, latent=mixer is not None and hasattr(layer.module(call.path), "kv_lora_rank"))

    sublayers = {"attn_out": projection or probes.plain[mixer, None, "output"]} if mixer else {}
    if cross is not None:
        sublayers["cross_attn_out"] = _add_cross_attention(layer, cross, override.get("n_heads"))
    sums = {}
    if layer.streams is not None:
        add_branch_outputs(layer, mixer)
    elif mixer or probes.is_decoder_only:  # elsewhere its attention was missed, and would pass for its MLP
        sums = find_addends(layer, mixer, sublayers)
    mlp = _add_feed_forward(layer, mixers)
    _add_overrides(layer, placed_by_hand, sums)
    carry = output_factor(layer)
    branches = find_branches(layer, mixers, projection) if cross is None and layer.streams is None else {}
    return {
        "path": path,
        "kind": kind,
        "arity": layer.exit.arity,
        "mixers": mixers,
        "mixer": mixer if projection is None or "heads" in placed_by_hand else _module_returning(layer, projection),
        "mlp": mlp,
        "gelu": _stepwise_gelu(layer, mlp),
        "sites": layer.ordered_sites(),
        "sums": sums,
        "hands_on": layer.exit.hands_on,
        "carry": carry,
        "delta_rule": _delta_rule(layer, mixer),
        "branches": branches,
        "outlet": find_outlet(layer, projection) if layer.streams is None else None,
    }


def _add_side_inputs(layer: LayerRecording) -> None:
    """Add the arguments that bring the tokens' identity in by a second route, which noise has to cover too."""
    retokenized = layer.probes.retokenized.get((layer.path, None, "input"))
    if retokenized is None:
        return
    for name, value in layer.entry.others.items():
        other = retokenized.others.get(name)
        if value.shape[:-1] == (1, layer.probes.length) and other is not None and not torch.equal(value, other):
            layer.add(f"_side_{name}", layer.entry)["arg"] = name


def _find_mixers(layer: LayerRecording) -> list[str]:
    """Return the paths of the outermost modules within which the nudge reaches later positions."""
    probes = layer.probes
    mixers: list[str] = []
    for entry in layer.inside:
        if entry.at != "input" or probes.rows(entry) is None:
            continue
        if any(map(entry.within, mixers)) or probes.nudge_has_spread(entry):
            continue
        events = [event for event in layer.inside if event.within(entry.path)]
        attends = any(is_attention_call(event.op) for event in events)
        # Experts round differently once one token is routed elsewhere, which is no mixing.
        routed = any(is_router(event.path, probes.model) for event in events)
        if attends or (not routed and any(map(probes.nudge_has_spread, events))):
            mixers.append(entry.path)
    return mixers


def _attention_call(events: list[Event]) -> Event | None:
    """Return the call of transformers' attention implementation among these events, if there is exactly one."""
    calls = [
        event for event in events if is_attention_call(event.op) and event.value is not None and event.value.ndim == 4
    ]
    return calls[0] if len(calls) == 1 else None


def _find_cross_attention(layer: LayerRecording) -> str | None:
    """Return the path of the outermost module that is handed the encoder's output, after the tokens have mixed."""
    if not layer.probes.has_source:
        return None
    sequences = [value for value in layer.entry.others.values() if value.ndim == 3]
    for entry in layer.inside:
        is_handed = any(torch.equal(value, sequence) for value in entry.others.values() for sequence in sequences)
        if is_handed and layer.probes.nudge_has_spread(entry):
            return entry.path
    return None


def _add_cross_attention(layer: LayerRecording, cross: str, n_heads: int | None) -> Event:
    """Add `cross_pattern` and `cross_heads`, and return the earliest output that may join the residual."""
    call = _attention_call([event for event in layer.inside if event.within(cross)])
    if call:
        layer.add("cross_pattern", call)["at"] = "attention"
    return _add_heads(layer, "cross_heads", cross, call, n_heads) or layer.probes.plain[cross, None, "output"]


def _main_mixer(mixers: list[str], call: Event | None) -> str | None:
    """Return the mixer that makes the attention call, or else the first."""
    for path in mixers:
        if call and call.within(path):
            return path
    return mixers[0] if mixers else None


def mixer_kind(mixer: nn.Module) -> str:
    """Return a label for a mixer that does not go through transformers' attention call."""
    names = " ".join(type(module).__name__.lower() for module in mixer.modules() if not is_linear(module))
    if "mamba" in names or hasattr(mixer, "D"):
        return "mamba"
    if hasattr(mixer, "A_log") or re.search("delta|linear|lightning", names):
        return "linear"
    if re.search("rwkv|recurrent|lstm", names):
        return "recurrent"
    if re.search("attention|attn", names):
        return "softmax"
    return "conv" if "conv" in names else "other"


def _add_heads(layer: LayerRecording, name: str, mixer: str, call: Event | None, n_heads: int | None) -> Event | None:
    """Add the input of the mixer's last projection under `name`, and return that projection's output."""
    outputs = layer.residual_shaped("output", call.order if call else 0)
    projections = layer.projections([event for event in outputs if event.within(mixer) and event.path != mixer])
    if not projections:
        return None
    heads, projected = _first_of_low_rank_pair(layer, call, *projections[-1])
    count = n_heads or _count_heads(layer, heads, call)
    if not count and call is None and not layer.probes.is_decoder_only:
        count = _count_heads_by_size(layer.module(mixer), layer.width_of(heads))
    if isinstance(count, int) and count and layer.width_of(heads) % count == 0:
        layer.add(name, heads)["heads"] = count
    return projected


def _first_of_low_rank_pair(
    layer: LayerRecording, call: Event | None, entry: Event, output: Event
) -> tuple[Event, Event]:
    """Return a projection's input and output; or those of the linear map before it, if that gives its input."""
    if call is None or entry.value is None:
        return entry, output
    for event in layer.inside:
        if event.at != "output" or event.op or event.value is None or not call.order < event.order < entry.order:
            continue
        if is_linear(layer.module(event.path)) and torch.equal(event.value.flatten(), entry.value.flatten()):
            return layer.probes.plain[event.path, None, "input"], event
    return entry, output


def _count_heads(layer: LayerRecording, heads: Event, call: Event | None) -> object:
    """Return the number of heads by the attention call's output, or else by the mixer's attributes; 0 if unknown."""
    if call is not None and call.value is not None:
        return call.value.shape[2] if call.value.shape[2:].numel() == layer.width_of(heads) else 0
    mixer = layer.module(heads.path.rpartition(".")[0])
    holders = [mixer]
    if mixer_kind(mixer) == "softmax":
        holders.append(getattr(mixer, "config", None))
    counts = (getattr(holder, name, 0) for holder in holders for name in _HEAD_COUNTS)
    return next(filter(None, counts), 0)


def _count_heads_by_size(mixer: nn.Module, width: int) -> int:
    """Return the number of heads that a part of the mixer states, if heads of the size that it states fill `width`."""
    for part in mixer.modules():
        for names in product(_HEAD_COUNTS, _HEAD_SIZES):
            count, size = (getattr(part, name, None) for name in names)
            if isinstance(count, int) and isinstance(size, int) and count * size == width:
                return count
    return 0


def _add_attention_sites(layer: LayerRecording, call: Event, latent: bool) -> None:
    """Add `q`, `k`, `v` and `pattern`, which all come from the attention call."""
    for name in ("q", "k", "v"):
        layer.add(name, call)["at"] = "qkv"
    pattern = layer.add("pattern", call)
    pattern["at"] = "attention"
    if latent:
        pattern["read_only"] = "its attention is latent (MLA)"


def _add_feed_forward(layer: LayerRecording, mixers: list[str]) -> str | None:
    """Add `router` or `neurons`, and return the MLP's path if it can be run on fewer positions."""
    routers = [
        event.path for event in layer.inside if event.at == "input" and is_router(event.path, layer.probes.model)
    ]
    if routers:
        _add_router(layer, routers[0])
    if "mlp_out" not in layer.events:
        return None
    start = max((layer.events[name].order for name in ("resid_mid", "resid_cross") if name in layer.events), default=0)
    outputs = [
        event
        for event in layer.residual_shaped("output", start)
        if event.order <= layer.events["mlp_out"].order and not any(map(event.within, mixers))
    ]
    if not routers and (projections := layer.projections(outputs)):
        neurons, _ = projections[-1]
        layer.add("neurons", neurons)
    largest = max(outputs, key=lambda event: (_n_parameters(layer.module(event.path)), event.order), default=None)
    if largest is None or is_linear(layer.module(largest.path)):
        return None
    entry = layer.probes.plain[largest.path, None, "input"]
    has_position_axis = all(event.value is not None and event.value.ndim == 3 for event in (entry, largest))
    return largest.path if has_position_axis and not entry.others else None


def _add_router(layer: LayerRecording, router: str) -> None:
    """Add `router`: the first output within that module that has one column for each expert."""
    n_experts = {min(weight.shape) for weight in layer.module(router).parameters() if weight.ndim == 2}
    for event in layer.inside:
        if event.at != "output" or not event.within(router):
            continue
        rows = layer.probes.rows(event)
        if rows is not None and rows.shape[1] in n_experts:
            layer.add("router", event)
            _add_experts(layer, event, rows.shape[1])
            return


def _add_experts(layer: LayerRecording, router: Event, n_experts: int) -> None:
    """Add `experts`, if one module is called with the tokens, each token's chosen experts, and their weights."""
    for event in layer.inside:
        if event.at != "input" or event.order < router.order or "expert" not in event.path.rpartition(".")[2]:
            continue
        weights = event.others.get(2)
        is_routed = event.n_arguments == 3 and list(event.others) == [2]
        if is_routed and weights is not None and weights.shape[:-1] == (layer.probes.length,):
            layer.add("experts", event).update({"flat": True, "n_experts": n_experts})
            return


def _n_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _add_overrides(layer: LayerRecording, names: Mapping[str, str], sums: dict[str, ResidualSum]) -> None:
    """Add the names that were placed by hand. An addend among them gets the plainest sum to be checked against."""
    for name, relative_path in names.items():
        event = layer.probes.plain.get((f"{layer.path}.{relative_path}", None, OVERRIDABLE[name]))
        if event is None:
            continue
        discovered = layer.sites.get(name)
        site = layer.add(name, event)
        if discovered and "heads" in discovered:
            site["heads"] = discovered["heads"]
    addends = [name for name in ("attn_out", "mlp_out") if name in layer.sites and layer.streams is None]
    for name in addends:
        sums.setdefault(name, {"parts": ["resid_pre", *addends], "gain": 1.0, "total": "resid_post"})


def _module_returning(layer: LayerRecording, projection: Event) -> str:
    """Return the path of the outermost module that returns the projection's output as its own."""
    if layer.probes.rows(projection) is None:  # a grouped one
        return projection.path
    paths = [
        event.path
        for event in layer.residual_shaped("output", projection.order - 1)
        if projection.within(event.path) and layer.same_rows(event, projection)
    ]
    return paths[-1] if paths else projection.path


def _stepwise_gelu(layer: LayerRecording, mlp: str | None) -> str | None:
    """Return the path of the MLP's activation, if it is transformers' GELU that is written out in many steps."""
    if not mlp:
        return None
    paths = [event.path for event in layer.inside if event.at == "output" and event.within(mlp)]
    return next((path for path in paths if type(layer.module(path)).__name__ == "NewGELUActivation"), None)


def _delta_rule(layer: LayerRecording, mixer: str | None) -> DeltaRule | None:
    """Return the operation that runs a gated delta rule over a whole sequence, if the mixer has one."""
    if not mixer:
        return None
    for path, module in layer.module(mixer).named_modules(prefix=mixer):
        if (path, None, "input") not in layer.probes.plain:  # a wrapper may do a module's work itself
            continue
        code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
        for name in getattr(code, "co_names", ()):
            if name.endswith("chunk_gated_delta_rule"):
                return {"path": path, "op": name}
    return None
