"""Finds a transformers model's parts from three short probing runs. It proves nothing: the checks do.

This runs where the model is, so it and its helpers travel as source, and their classes are plain ones.
"""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING

import torch
from torch import nn

from mechdx.core.errors import MechdxError
from mechdx.engine.worker.nnsight_compat import torch_module

from .layer_parts import describe_layer
from .layer_recording import stream_axis
from .probe import NUDGED, Event, Probes, Recording, is_attention_call, record
from .residual_sums import coefficients

if TYPE_CHECKING:
    from mechdx.engine.worker.types import Envoy, Layout, ModelInputs, OutputHead, ResolvedSite

    from .overrides import LayoutOverride


def find_layout(root: Envoy, inputs: ModelInputs, override: LayoutOverride) -> Layout:
    """Return the layout of the nnsight model `root`, found by running it on a few tokens of `inputs`."""
    model = torch_module(root)
    length = inputs["input_ids"].shape[1]
    inputs = {**inputs, "use_cache": False}
    plain = record(root, inputs)
    stack, paths = _find_stack(model, plain, length, override.get("layers"))
    nudged = record(root, inputs, {path: _nudged_residual(plain[path, None, "input"], length) for path in paths})
    retokenized = record(root, {**inputs, "input_ids": _retokenized(inputs["input_ids"])})

    path_of = {module: path for path, module in model.named_modules()}
    embed = model.get_input_embeddings()
    first_input = plain[paths[0], None, "input"]
    embedded = plain.get((path_of[embed], None, "output")) or first_input
    probes = Probes(model, plain, nudged, retokenized, length, eps=max(torch.finfo(embedded.dtype).eps, 1e-6))

    decoder = stack.rpartition(".")[0]
    model_args = inspect.signature(type(model).forward).parameters
    decoder_args = list(inspect.signature(type(model.get_submodule(decoder)).forward).parameters)[1:]
    return {
        "decoder": decoder,
        "decoder_args": decoder_args,
        "embed": path_of[embed],
        "vocabulary": getattr(embed, "num_embeddings", None) or _logits(plain).shape[-1],
        "width": _value(first_input).numel() // length,
        "stream_width": first_input.shape[-1],
        # A decoder that is told which logits are wanted may drop the other positions from its last layers.
        "keeps_logits": "logits_to_keep" in model_args and "logits_to_keep" not in decoder_args,
        "takes_positions": "position_ids" in model_args,
        "sandbox": False,
        "gradients": True,
        "probed": (embedded.dtype, embedded.device),
        "towers": _towers(model, decoder, plain),
        "connector": _connector(plain, decoder),
        "attention_layer": override.get("attention_layer"),
        **find_output_head(probes, override, decoder, paths[-1]),  # type: ignore[typeddict-item]
        "layers": [describe_layer(probes, path, override) for path in paths],
    }


def find_output_head(probes: Probes, override: LayoutOverride, decoder: str, last_layer: str) -> OutputHead:
    """Return the way from the last layer to the logits. Without a head, only the plain path passes its checks."""
    path_of = {module: path for path, module in probes.model.named_modules()}
    declared = probes.model.get_output_embeddings()  # type: ignore[operator]
    if isinstance(declared, nn.Embedding) and not probes.is_decoder_only:  # FSMT names its table, and not its head
        declared = None
    head = _find_head(probes.plain, override.get("head") or path_of.get(declared))
    if head is None:
        return no_output_head()
    final, input_scale = _final_modules(probes, last_layer, head)
    output_scale, softcap = _logit_transform(probes, head)
    return {
        "head": head,
        "final": final,
        "after_decoder": [path for path in final if not path.startswith(f"{decoder}.")],
        "scale": output_scale * input_scale,
        "softcap": softcap,
    }


def no_output_head() -> OutputHead:
    return {"head": None, "final": [], "after_decoder": [], "scale": 1.0, "softcap": None}


def nudged_input(entry: Event, n_padding: int = 0) -> torch.Tensor:
    """Return a layer's input, with another vector of the same size at the position `NUDGED`, before any padding."""
    value = _value(entry).clone(memory_format=torch.contiguous_format)
    rows = value.view(-1, value.shape[-1])
    rows[NUDGED - n_padding] = -rows[NUDGED - n_padding].roll(1, -1)
    return value


def _nudged_residual(entry: Event, length: int) -> torch.Tensor:
    """Return a decoder layer's `nudged_input`. Of several streams, each is nudged."""
    axis = stream_axis(entry, length)
    if axis is None:
        return nudged_input(entry)
    value = _value(entry).clone()
    at_position = value.movedim(axis, 2)[:, NUDGED]
    at_position.copy_(-at_position.roll(1, -1))
    return value


def _retokenized(ids: torch.Tensor) -> torch.Tensor:
    """Return the ids, with another token at the position `NUDGED`."""
    changed = ids.clone()
    last = ids[0, -1]
    changed[0, NUDGED] = last if last != ids[0, NUDGED] else last ^ 1
    return changed


def _logits(plain: Recording) -> torch.Tensor:
    return _value(plain["", None, "output"])


def _value(event: Event) -> torch.Tensor:
    if event.value is None:
        raise MechdxError(f"The module {event.path!r} gave no tensor where one was expected.")
    return event.value


def _find_stack(model: nn.Module, plain: Recording, length: int, given: str | None) -> tuple[str, list[str]]:
    """Return the path of the decoder's list of layers, and those of its layers in the order of execution.

    It is the `given` list, or else the largest whose modules run on the text's `length` positions.
    """
    stacks = {}
    for path, module in model.named_modules():
        if not isinstance(module, nn.ModuleList) or given not in (None, path):
            continue
        children = [f"{path}.{name}" for name, _ in module.named_children()]
        layers = [layer for layer in children if (layer, None, "input") in plain]
        layers.sort(key=lambda layer: plain[layer, None, "input"].order)
        # A tower's stack runs on other positions than the text's, and is no rival.
        if layers and length in getattr(plain[layers[0], None, "input"].value, "shape", ()):
            stacks[path] = layers
    sizes = {
        path: sum(weight.numel() for layer in layers for weight in model.get_submodule(layer).parameters())
        for path, layers in stacks.items()
    }
    largest = max(stacks, key=lambda path: sizes[path], default=None)
    if largest is None or not all(_carries_residual(plain, layer, length) for layer in stacks[largest]):
        found = "no list of layers" if largest is None else f"the layers in {largest!r}, but not one"
        raise MechdxError(
            f"{type(model).__name__} cannot be traced: mechdx needs layers that each run once on residual streams "
            f"of [batch, position, d_model], and found {found} that does. If it has them, name them with "
            "layout={'layers': 'path.to.layers'}."
        )
    return largest, stacks[largest]


def _carries_residual(plain: Recording, path: str, length: int) -> bool:
    """Return whether the module ran once, and turned a [1, position, d_model] stream, or several, into another."""
    shapes = []
    for event in (plain.get((path, None, "input")), plain.get((path, None, "output"))):
        if event is None or event.value is None or event.times != 1:
            return False
        shapes.append(event.value.shape)
    has_streams = stream_axis(plain[path, None, "input"], length) is not None
    return shapes[0] == shapes[1] and (has_streams or shapes[0][:-1] == (1, length))


def _find_head(plain: Recording, expected: str | None) -> str | None:
    """Return the path of the output head: `expected` if that ran, or else the first module that gives logits."""
    shape = _logits(plain).shape
    if expected is not None and (expected, None, "output") in plain:
        return expected
    for event in plain.values():
        if event.at == "output" and event.path and event.value is not None and event.value.shape == shape:
            return event.path
    return None


def _final_modules(probes: Probes, last_layer: str, head: str) -> tuple[list[str], float]:
    """Return the paths of the modules between the last layer and the head, and the factor on the head's input."""
    plain = probes.plain
    head_input = plain[head, None, "input"]
    reached = plain[last_layer, None, "output"]
    final = []
    for event in plain.values():
        output = plain.get((event.path, None, "output"))
        if event.at == "input" and reached.order < event.order and output and output.order < head_input.order:
            final.append(event.path)
            reached = output
    if reached.value is None or head_input.value is None or reached.value.shape != head_input.value.shape:
        return final, 1.0
    factors = coefficients(head_input.value, [reached.value], probes.eps)
    return final, factors[0] if factors else 1.0


def _logit_transform(probes: Probes, head: str) -> tuple[float, float | None]:
    """Return the scale and the soft cap, of those that the config mentions, that turn the head's output into logits."""
    raw = _value(probes.plain[head, None, "output"])
    logits = _logits(probes.plain)
    if raw.shape != logits.shape:
        return 1.0, None
    config = probes.model.config.get_text_config(decoder=True).to_dict()  # type: ignore[operator, union-attr]
    caps = [
        value for name, value in config.items() if "cap" in name and "logit" in name and "attn" not in name and value
    ]
    for cap in (*caps, None):
        usable = logits.abs() < (0.5 * cap if cap else torch.inf)  # tanh cannot be undone near the cap
        uncapped = torch.atanh(logits[usable] / cap) * cap if cap else logits[usable]
        if usable.any() and (factors := coefficients(uncapped, [raw[usable]], probes.eps)):
            return factors[0], cap
    return 1.0, None


def _connector(plain: Recording, decoder: str) -> ResolvedSite | None:
    """Return the site of a Q-Former's attention from its queries to the patches: the second, if it has several."""
    calls = [
        event
        for event in plain.values()
        if is_attention_call(event.op) and "crossattention" in event.path and not event.within(decoder)
    ]
    if not calls:
        return None
    call = calls[1] if len(calls) > 1 else calls[0]
    return {**call.site("connector"), "at": "attention"}


def _towers(model: nn.Module, decoder: str, plain: Recording) -> list[str]:
    """Return the paths of the modules with weights that stand beside the decoder and before it: towers, projectors."""
    ancestors = {".".join(decoder.split(".")[:depth]) for depth in range(decoder.count(".") + 1)}
    decoder_end = plain[decoder, None, "output"].order if (decoder, None, "output") in plain else 0
    after_decoder = {event.path for event in plain.values() if event.order > decoder_end}
    children = [
        (f"{parent}.{name}".lstrip("."), child)
        for parent in sorted(ancestors)
        for name, child in model.get_submodule(parent).named_children()
    ]
    return [
        path
        for path, child in children
        if path not in {*ancestors, decoder, *after_decoder} and list(child.parameters())
    ]
