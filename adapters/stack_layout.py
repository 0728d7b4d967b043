"""Finds the layout of a stack other than a decoder-only model's decoder. It proves nothing: the checks do.

A first run shows which lists of layers carry a residual stream. Two more read the chosen stack's layers, as
`layout.find_layout` does, at its last few positions.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from mechdx.core.errors import MechdxError
from mechdx.core.stacks import StackKind
from mechdx.engine.worker.executor import forward
from mechdx.engine.worker.nnsight_compat import torch_module
from mechdx.engine.worker.stacks import ARGUMENT
from mechdx.engine.worker.sweep.run import difference

from .layer_parts import describe_layer
from .layout import find_output_head, no_output_head, nudged_input
from .probe import WINDOW, Probes, Recording, record

if TYPE_CHECKING:
    from mechdx.engine.worker.types import Envoy, Layout, ModelInputs, Pass

    from .overrides import LayoutOverride

Part = Callable[[str], bool]
"""Says by a module's path whether it belongs to some part of a model."""


class Survey:
    """One run of a model, with the input and the output of every module that is in a list.

    Args:
        root: The nnsight model.
        inputs: An input of one row, as `worker.stacks` takes it.
    """

    def __init__(self, root: Envoy, inputs: ModelInputs) -> None:
        self.root = root
        self.model = torch_module(root)
        self.inputs = inputs
        takes_cache = "use_cache" in inspect.signature(type(self.model).forward).parameters
        self.options = {"use_cache": False} if takes_cache or self.model.can_generate() else {}
        own = {name.removeprefix(ARGUMENT): value for name, value in inputs.items() if name.startswith(ARGUMENT)}
        self.arguments = own | self.options
        self._lists = {
            path: [f"{path}.{name}" for name, _ in module.named_children()]
            for path, module in self.model.named_modules()
            if isinstance(module, nn.ModuleList | nn.Sequential)
        }
        listed = {child for children in self._lists.values() for child in children}
        self.events = record(root, self.arguments, only=listed.__contains__)

    def layers_of(self, part: Part, name: str) -> list[str]:
        """Return the layers, in the order of execution, of the largest list in a part of the model."""
        ran = {
            path: sorted(layers, key=lambda layer: self.events[layer, None, "input"].order)
            for path, children in self._lists.items()
            if part(path) and (layers := [child for child in children if (child, None, "input") in self.events])
        }
        largest = max(ran, key=lambda path: self._size(ran[path]), default=None)
        if largest is None:
            raise self._untraceable(name, "no list of layers")
        shapes = {self._residual_shape(layer) for layer in ran[largest]}
        if None in shapes or len(shapes) > 1:
            raise self._untraceable(name, f"the layers in {largest!r}, which do not")
        return ran[largest]

    def n_positions(self, layer: str) -> int:
        """Return the number of positions that a layer works on."""
        shape = self._residual_shape(layer)
        assert shape is not None
        return shape[:-1].numel()

    def _residual_shape(self, layer: str) -> torch.Size | None:
        """Return the shape of the stream that a layer takes and gives, if it runs once on one."""
        events = [self.events.get((layer, None, "input")), self.events.get((layer, None, "output"))]
        values = [event.value for event in events if event and event.value is not None and event.times == 1]
        is_stream = len(values) == 2 and values[0].shape == values[1].shape and values[0].ndim in (2, 3)
        return values[0].shape if is_stream else None

    def _size(self, layers: list[str]) -> int:
        return sum(weight.numel() for layer in layers for weight in self.model.get_submodule(layer).parameters())

    def _untraceable(self, name: str, found: str) -> MechdxError:
        return MechdxError(
            f"The {name} stack of {type(self.model).__name__} cannot be traced: mechdx needs layers that each run "
            f"once on one residual stream of [batch, position, d_model], and found {found}."
        )


def inside(path: str) -> Part:
    """Return the part of a model that is the module at `path`."""
    return lambda other: not path or other == path or other.startswith(f"{path}.")


def stack_layout(
    survey: Survey, part: Part, name: str, kind: StackKind, override: LayoutOverride, source: Layout | None = None
) -> Layout:
    """Return the layout of the stack in a part of a model.

    Args:
        survey: The first run.
        part: Where to look.
        name: The stack's name.
        kind: How it leads to the answer.
        override: What is given by hand.
        source: For an encoder-decoder's decoder, its encoder's layout.
    """
    paths = survey.layers_of(inside(override["layers"]) if "layers" in override else part, name)
    holder = paths[0].rsplit(".", 2)[0] if paths[0].count(".") > 1 else ""
    entry = survey.events[paths[0], None, "input"]
    assert entry.value is not None
    has_own_head = kind in (StackKind.MASKED, StackKind.CROSS_DECODER)
    plain, nudged = _probe(survey, paths, part if has_own_head else None)
    length = min(survey.n_positions(paths[0]), WINDOW)
    probes = Probes(survey.model, plain, nudged, {}, length, eps=max(torch.finfo(entry.dtype).eps, 1e-6))
    probes.has_source = source is not None
    layers = [describe_layer(probes, path, override) for path in paths]
    if kind == StackKind.INNER and name != "encoder":  # a tower may hold a picture's tiles as rows of its own
        for site in (site for layer in layers for site in layer["sites"].values()):
            site["flat"] = True
    elif len(entry.value) != 1:
        raise MechdxError(
            f"The {name} stack of {type(survey.model).__name__} does not have the batch as its first axis."
        )

    embed, vocabulary = _token_embedding(survey.model) if name in ("encoder", "decoder") else ("", 0)
    layout: Layout = {
        "stack": {"name": name, "kind": kind.value, "options": survey.options},
        "decoder": holder,
        "decoder_args": [],
        "embed": embed,
        "vocabulary": vocabulary or _n_outputs(survey.model),
        "width": entry.value.shape[-1],
        "keeps_logits": "logits_to_keep" in inspect.signature(type(survey.model).forward).parameters and not source,
        "takes_positions": False,
        "sandbox": False,
        "gradients": True,
        "probed": (entry.dtype, entry.device),
        "towers": [],
        **(find_output_head(probes, override, holder, paths[-1]) if has_own_head else no_output_head()),
        "layers": layers,
    }
    if kind == StackKind.CLASSIFIER:
        layout["stack"]["pooled"] = _pooled_position(survey, layout)
    return layout


def _probe(survey: Survey, layers: list[str], with_head: Part | None) -> tuple[Recording, Recording]:
    """Return the plain run and the nudged one. The plain one goes on to the logits if the part `with_head` is given."""
    within = inside(layers[0].rpartition(".")[0])
    n_positions = survey.n_positions(layers[0])
    last = layers[-1]
    plain = record(survey.root, survey.arguments, None, with_head or within, n_positions, None if with_head else last)
    replaced = {layer: nudged_input(survey.events[layer, None, "input"]) for layer in layers}
    return plain, record(survey.root, survey.arguments, replaced, within, n_positions, last)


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
        plan["actions"] = {last: [{"op": "call", "function": lambda value, at=others: value[:, at].neg_()}]}
        if float(difference(forward(survey.root, layout, plan)["logits"], native)) < 1e-6:
            return position
    return None
