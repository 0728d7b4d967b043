"""Finds the layout of a stack other than a decoder-only model's decoder. It proves nothing: the checks do.

A first run shows which lists of layers carry a residual stream. Two more read the chosen stack's layers, as
`layout.find_layout` does, at its last few positions. Layers that change the shape of a picture's grid are `stages`.
"""

from __future__ import annotations

import inspect
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import torch

from mechdx.core.errors import MechdxError
from mechdx.core.stacks import StackKind
from mechdx.engine.worker.executor import forward
from mechdx.engine.worker.sweep.run import difference

from .layer_parts import describe_layer
from .layout import find_output_head, no_output_head, nudged_input
from .probe import WINDOW, Probes, record
from .stages import PICTURE, staged_layers, widest
from .survey import Part, Survey, Untraceable, inside

if TYPE_CHECKING:
    from mechdx.engine.worker.types import Layer, Layout, OutputHead, Pass, Stack

    from .overrides import LayoutOverride


def stack_layout(
    survey: Survey,
    part: Part,
    name: str,
    kind: StackKind,
    override: LayoutOverride,
    source: Layout | None = None,
    n_tokens: int | None = None,
) -> Layout:
    """Return the layout of the stack in a part of a model, or raise and say why it has none.

    Args:
        survey: The first run.
        part: Where to look.
        name: The stack's name.
        kind: How it leads to the answer.
        override: What is given by hand.
        source: For an encoder-decoder's decoder, its encoder's layout.
        n_tokens: For a stack that takes text, the tokens that it got in the survey.
    """
    stack: Stack = {"name": name, "kind": kind.value, "options": survey.options}
    try:
        paths = survey.layers_of(inside(override["layers"]) if "layers" in override else part)
        holder = paths[0].rsplit(".", 2)[0] if paths[0].count(".") > 1 else ""
        head = no_output_head()
        if survey.is_one_sequence(paths):
            survey.require_one_stream(paths)
            has_own_head = kind in (StackKind.MASKED, StackKind.CROSS_DECODER)
            n_padding = _count_padding(survey, paths[0], name, n_tokens)
            probes = _probe(survey, paths, part if has_own_head else None, n_padding)
            probes.has_source = source is not None
            layers = [describe_layer(probes, path, override) for path in paths]
            _describe_batch(survey, layers, in_tiles=kind == StackKind.INNER and name != "encoder")
            width = probes.plain[paths[0], None, "input"].shape[-1]
            if has_own_head:
                head = find_output_head(probes, override, holder, paths[-1])
                if kind == StackKind.MASKED and (whole := _enclosing_head(probes, head, paths[-1])):
                    head = find_output_head(probes, {"head": whole, **override}, holder, paths[-1])
        else:
            layers = staged_layers(survey, paths)
            width = widest(survey, layers)
            if any(site["cells"]["axes"] == "tokens" for layer in layers for site in layer["sites"].values()):
                stack["picture"] = tuple(survey.arguments[PICTURE].shape[2:])
    except Untraceable as reason:
        raise MechdxError(f"The {name} stack of {type(survey.model).__name__} cannot be traced: {reason}.") from None

    entry = survey.events[layers[0]["path"], None, "input"]
    embed, vocabulary = _token_embedding(survey.model) if name in ("encoder", "decoder") else ("", 0)
    layout: Layout = {
        "stack": stack,
        "decoder": holder,
        "decoder_args": [],
        "embed": embed,
        "vocabulary": vocabulary or _n_outputs(survey.model),
        "width": width,
        "keeps_logits": "logits_to_keep" in inspect.signature(type(survey.model).forward).parameters and not source,
        "takes_positions": False,
        "sandbox": False,
        "gradients": True,
        "probed": (entry.dtype, entry.device),
        "towers": [],
        **head,  # type: ignore[typeddict-item]
        "layers": layers,
    }
    if kind == StackKind.CLASSIFIER:
        stack["pooled"] = _pooled_position(survey, layout)
    return layout


def _count_padding(survey: Survey, first_layer: str, name: str, n_tokens: int | None) -> int:
    """Return how many positions an encoder adds after a text's tokens. Raise if any but tokens affect the logits."""
    n_positions = survey.n_positions(first_layer)
    if n_tokens is None or n_positions == n_tokens:
        return 0
    entering = survey.value(first_layer, "input")
    if entering is not None and entering.shape[-1] == n_tokens:
        raise Untraceable("its layers have the positions on their last axis")
    if name == "encoder" and entering is not None and entering.ndim == 3 and entering.shape[1] > n_tokens:
        changed = entering.clone()
        changed[:, n_tokens:] = entering[:, :1]
        if difference(survey.logits({first_layer: changed}), survey.logits()) < 1e-6:
            return n_positions - n_tokens
    raise Untraceable(f"its positions are not its tokens: it has {n_positions} for {n_tokens}")


def _probe(survey: Survey, layers: list[str], with_head: Part | None, n_padding: int) -> Probes:
    """Return the plain run and the nudged one. The plain one goes on to the logits if the part `with_head` is given."""
    lists = [inside(path) for path in {layer.rpartition(".")[0] for layer in layers}]

    def within(path: str) -> bool:
        return any(part(path) for part in lists)

    length = (survey.n_positions(layers[0]), n_padding)
    last = layers[-1]
    plain = record(survey.root, survey.arguments, None, with_head or within, length, None if with_head else last)
    replaced = {layer: nudged_input(survey.events[layer, None, "input"], n_padding) for layer in layers}
    nudged = record(survey.root, survey.arguments, replaced, within, length, last)
    eps = max(torch.finfo(plain[last, None, "input"].dtype).eps, 1e-6)
    probes = Probes(survey.model, plain, nudged, {}, min(length[0] - n_padding, WINDOW), eps)
    probes.is_decoder_only = False
    return probes


def _describe_batch(survey: Survey, layers: list[Layer], in_tiles: bool) -> None:
    """Mark the sites of a stack that may hold a picture's tiles as rows. In any other, a row must be one input."""
    entry = survey.events[layers[0]["path"], None, "input"]
    if in_tiles:
        for site in (site for layer in layers for site in layer["sites"].values()):
            site["flat"] = True
    elif entry.shape[0] != 1 and not layers[0]["sites"]["resid_pre"].get("position_first"):
        raise Untraceable("it does not have the batch as an axis of its own")


def _token_embedding(model: Any) -> tuple[str, int]:
    """Return the path and the size of the token embedding; "" and 0 if there is none."""
    try:
        embed = model.get_input_embeddings()
    except NotImplementedError:
        return "", 0
    path = next((path for path, module in model.named_modules() if module is embed), "")
    return path, int(embed.weight.shape[0]) if hasattr(embed, "weight") else 0


def _n_outputs(model: Any) -> int:
    config = model.config.get_text_config(decoder=True)
    return int(getattr(config, "vocab_size", None) or model.config.num_labels)


def _pooled_position(survey: Survey, layout: Layout) -> int | None:
    """Return the one position of the last residual that a classifier's logits depend on, 0 or -1; None if none."""
    plan: Pass = {"entry": "model", "inputs": survey.inputs, "scored": 1}
    native = forward(survey.root, layout, plan)["logits"]
    last = (len(layout["layers"]) - 1, "resid_post")
    for position, others in ((0, slice(1, None)), (-1, slice(-1))):
        plan["actions"] = {last: [{"op": "call", "function": partial(_negate, others)}]}
        if float(difference(forward(survey.root, layout, plan)["logits"], native)) < 1e-6:
            return position
    return None


def _enclosing_head(probes: Probes, head: OutputHead, last_layer: str) -> str | None:
    """Return the module around a head, if it computes between its parts: RoBERTa's GELU is no module of its own."""
    if head["head"] is None:
        return None
    plain = probes.plain
    steps = pairwise([last_layer, *head["final"], head["head"]])
    handed = [(plain[before, None, "output"].value, plain[after, None, "input"].value) for before, after in steps]
    if all(given is None or taken is None or torch.equal(given, taken) for given, taken in handed):
        return None
    parent = head["head"].rpartition(".")[0]
    entry = plain.get((parent, None, "input"))
    is_after_layers = entry and entry.order > plain[last_layer, None, "output"].order
    return parent if entry and is_after_layers and entry.n_arguments == 1 else None


def _negate(positions: slice, value: torch.Tensor) -> None:
    value[:, positions].neg_()
