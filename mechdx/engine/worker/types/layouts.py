"""Where things are in a model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, NotRequired, Required, TypedDict

import torch
from torch import Tensor

from mechdx.engine.worker.types.basics import (
    SiteKey,
)
from mechdx.engine.worker.types.edits import StandingEdit


class ResolvedSite(TypedDict, total=False):
    """Where the value of a standard name is in one layer, and how to give it its standard shape."""

    name: str
    """The standard name. Those that start with "_" are not for users, and those with a "." are modules that a user has
    named. Every site of a finished layout has one."""
    path: Required[str]
    """The path of the module."""
    at: str
    """One of "input" or "output"; or, of transformers' attention call, "qkv" or "attention"."""
    op: str
    """An operation in the module's source, which stands in place of the module."""
    arg: int | str
    """Which argument an input is, by index or keyword, if not the first."""
    heads: int
    """The number of heads into which the last axis is split."""
    n_experts: int
    """Of `experts`, how many there are. The site is their module's call, with the chosen ones and their weights."""
    width: int
    """The number of columns of an inlet."""
    scale: float
    """The factor that the model applies to the value before it adds it to the residual."""
    flat: bool
    """Whether the first axis is not the batch, but all its positions or tiles. Reading such a site needs `rows`."""
    rows: int | None
    """The size of the batch."""
    streams: int
    """Of a residual that is several streams, the axis that counts them: 0 or 2. They are put side by side."""
    transposed: bool
    """Whether the heads' axis comes before the positions'."""
    position_first: bool
    """Whether the positions' axis comes before the batch's."""
    padded: bool
    """Whether the model has added positions after the tokens, which are left out. Reading the site needs `length`."""
    length: int
    """The number of tokens."""
    cells: Cells
    """In a stack of stages, how the tensor lies on the grid of positions."""
    in_place: bool
    """Whether a skip connection holds the same tensor, so that only a write in place reaches it."""
    mask: Tensor
    """The [batch, position] entries that belong to the site, such as an image's tokens."""
    aside: str
    """The path of a module that ran earlier, and whose output is the value."""
    before: str
    """The path of a module that runs earlier, and whose output has to be noted on the way."""
    read_only: str | None
    """Why the value cannot be edited."""
    positional: Sequence[str]
    """The names of an operation's positional arguments."""
    role: str
    """Of an inlet that is known to give the queries, keys or values: "q", "k" or "v"."""
    holder: str
    """Of an inlet that is no module: the path of the module that holds its `weight`."""
    weight: str
    """The attribute of `holder` that is the inlet's matrix."""
    packed: list[tuple[str, Tensor, int]]
    """In a user's trace, gets each value that went back into the model: its name, an alias and its count of edits."""
    reads: str
    """Of `features`: the name of the site that the dictionary reads."""
    writes: str
    """Of `features`: the name of the site that it writes. For a transcoder that is a later one."""
    written: ResolvedSite
    """Of `features`: the site that it writes, whose place in the model it shares."""
    dictionary: SplicedDictionary
    """Of `features`."""
    passes: ResolvedSite
    """The site that a transcoder reads, if this one lies after that and no later than its `features`. A trace cannot
    go back, so it notes that site's value on the way here."""


class Cells(TypedDict):
    """How a tensor of one stage lies on the coarsest stage's grid. See `worker.cells`."""

    axes: Literal["channels_first", "channels_last", "tokens"]
    size: tuple[int, int]
    """Its own rows and columns when the layout was found. A list of tokens does not show them."""
    grid: tuple[int, int]
    """The rows and columns of cells."""
    n_class_tokens: int
    """The positions that come before the cells."""


class SplicedDictionary(TypedDict):
    """A dictionary in one layer of a model. Its functions hold the weights, and cannot be sent to a server."""

    reads: str
    writes: str
    encode: Callable[[Tensor], Tensor]
    """From the value of `reads` to the features, as [row, position, feature] in float32."""
    write: Callable[[Tensor, Tensor, Tensor], Tensor]
    """From the values of `reads` and `writes`, and a change of the features, to the new value of `writes`."""
    n_features: int
    n_active: float
    """How many are active at a token, on average; all, if that has not been measured."""


class Visit(TypedDict):
    """How a pass came by a module's input or output."""

    order: int
    times: int
    shape: list[int] | None
    """Of its main value, if that is a tensor of floats."""


class ResidualSum(TypedDict):
    """An identity that the check holds a name to: `gain` × the first of the `parts` + the others = `total`."""

    parts: list[str]
    gain: float
    total: str


class Branch(TypedDict):
    """How a layer's mixer or MLP reads the residual."""

    reads: str
    """The name of the residual that it reads."""
    norm: str | None
    """The path of the norm on the way."""
    inlets: list[str]
    """The names of the sites at which its input arrives."""


class Outlet(TypedDict):
    """How a layer's heads write to the residual."""

    path: str
    """The path of the projection."""
    norm: str | None
    """The path of a norm after it."""
    weight: NotRequired[str]
    """The attribute that is its matrix, if the projection is no module of its own."""


class DeltaRule(TypedDict):
    """The operation that runs a gated delta rule over a whole sequence."""

    path: str
    op: str


class Layer(TypedDict):
    """One layer of the decoder."""

    path: str
    kind: str
    """What mixes positions in it: "softmax", "linear", "mamba", "recurrent", "conv" or "other"; "mlp" if nothing."""
    arity: int | None
    """The length of the tuple that it returns; None if it returns a tensor."""
    mixers: list[str]
    """The paths of the modules that carry a change at one position to the next."""
    mixer: str | None
    """The path of the module that returns the projected heads."""
    mlp: str | None
    """The path of the MLP, if it can be run on fewer positions."""
    sites: dict[str, ResolvedSite]
    """By standard name, in the order of execution."""
    sums: dict[str, ResidualSum]
    """By the standard name that each one checks."""
    branches: dict[str, Branch]
    """Of "mixer" and "mlp", as far as they were found; and of "late", which follows the MLP and takes in the layer's
    side inputs, as Gemma 4's per-layer input does."""
    outlet: Outlet | None
    hands_on: NotRequired[bool]
    """Whether it returns further tensors that the next layer takes, as T5's do with their position bias."""
    reshapes: NotRequired[bool]
    """In a stack of stages, whether it gives another shape than it takes."""
    carry: NotRequired[float | None]
    """The factor on the layer's output; None if it is unknown."""
    delta_rule: NotRequired[DeltaRule | None]
    wraps: NotRequired[str]
    """The model's own layer, where `path` is a wrapper of ours. Users' module paths start there."""
    takes_runs: NotRequired[bool]
    """Whether, given the `runs` that its rows continue, it attends to one copy of each run's cache by itself."""
    gelu: NotRequired[str | None]
    """The path of a GELU that is spelled out in many steps."""


class HeadWeights(TypedDict):
    """The attributes that hold the parameters of an output head that is no `nn.Linear`."""

    weight: str
    bias: str
    transposed: bool


class Stack(TypedDict):
    """What sets a list of layers apart from the decoder of a decoder-only model. See `worker.stacks`."""

    name: str
    """One of "decoder", "encoder", "vision" or "audio"."""
    kind: str
    """A `core.stacks.StackKind`."""
    options: dict[str, Any]
    """The arguments that every call of the model gets."""
    pooled: NotRequired[int | None]
    """Of a classifier, the one position that its head reads, 0 or -1; None if it reads several."""
    picture: NotRequired[tuple[int, ...]]
    """Of a stack whose stages hold lists of tokens, the height and width in pixels that its `Cells` are true for."""
    source: NotRequired[Layout]
    """Of an encoder-decoder's decoder, the layout of its encoder."""
    encoder: NotRequired[str]
    """With `source`, the path of the module whose output the model can be given as `encoder_outputs`."""
    feeds: NotRequired[Layout]
    """Of a tower, the layout of its decoder."""
    encoder_output: NotRequired[Callable[[Tensor], Any]]
    """With `source`, makes `encoder_outputs` of the encoder's last hidden state."""


class OutputHead(TypedDict):
    """The way from a stack's last layer to the logits."""

    head: str | None
    """The path of the output head; None if it was not found, or does not read this stack position by position."""
    final: list[str]
    """The paths of the modules between the last layer and the head."""
    after_decoder: list[str]
    """Those of `final` that are outside the decoder."""
    scale: float
    """The factor on the head's output."""
    softcap: float | None
    """The soft cap on the logits."""


class Layout(OutputHead):
    """An adapter's account of one stack of a model. Worker functions start from it and from `root`."""

    stack: NotRequired[Stack]
    """Absent for the decoder of a decoder-only model."""
    decoder: str
    """The path of the module that holds the layers."""
    decoder_args: list[str]
    """The names of the decoder's positional parameters."""
    embed: str
    """The path of the token embedding; "" in a stack of patches or frames."""
    head_weights: NotRequired[HeadWeights]
    vocabulary: int
    width: int
    """The width of the residual. In a stack of stages, that of the widest layer's cells."""
    stream_width: NotRequired[int]
    """The width of one stream, of which a decoder's residual may have several."""
    keeps_logits: bool
    """Whether the model takes `logits_to_keep`, and applies it after the decoder."""
    takes_positions: bool
    """Whether the model takes `position_ids`."""
    sandbox: bool
    """Whether worker code runs in a process apart from the model, and so sees copies of its values."""
    gradients: bool
    """Whether gradients flow where worker code runs."""
    towers: list[str]
    """The paths of the media towers and their projectors."""
    tower_outputs: NotRequired[Any]
    """In a job that runs in the user's process, what the towers have made so far. See `worker.tower_calls`."""
    fast_products: NotRequired[Callable[[bool], AbstractContextManager[object]]]
    """In such a job, on a machine that has faster matrix products than torch's own: makes a block that uses them.
    Its argument is that of `engine.products.OneDnnProducts`."""
    layers: list[Layer]
    probed: NotRequired[tuple[torch.dtype, torch.device]]
    """The dtype and device that the layout was found in."""
    connector: NotRequired[ResolvedSite | None]
    """A Q-Former's attention to an image's patches."""
    attention_layer: NotRequired[int | None]
    """The layer whose attention to an image is known to be the most telling."""
    whole_calls: NotRequired[str]
    """Why a pass cannot enter at the decoder."""
    whole_inputs: NotRequired[str]
    """Why the model cannot step through a cache."""
    edits: NotRequired[dict[SiteKey, list[StandingEdit]]]
    """An edited model's standing edits, in the order in which they are made."""
    dictionaries: NotRequired[dict[int, SplicedDictionary]]
    """A spliced model's, by layer. Each of those layers has the site `features`."""
    other_stacks: NotRequired[dict[str, Layout]]
    """By name, the layouts of the model's other stacks that have standing edits."""
    templates: NotRequired[dict[str, tuple[str, Sequence[int | None]]]]
    """By the key that an `Edit` names: the edit's op, and a template as `worker.templates` describes it."""


class Sender(TypedDict):
    """What writes to the residual: a head, an MLP (no head), or the input (layer -1)."""

    layer: int
    head: int | None
    role: NotRequired[str]
    """For the branch after a layer's MLP, "late"."""


class Receiver(TypedDict, total=False):
    """What reads the residual: the logits, an MLP, or some columns of a mixer's input projections."""

    layer: int
    role: Required[str]
    """One of "logits", "mlp", "late", or what the columns are to the mixer, such as "q"."""
    heads: Required[list[int]]
    """The heads that the columns reach."""
    columns: list[tuple[str, int, int]]
    """As (inlet, start, stop)."""
    upstream: int
    """How many of the first senders have an edge to it."""


class Wiring(TypedDict):
    """A model's senders and receivers, in the order of execution."""

    senders: list[Sender]
    receivers: list[Receiver]
