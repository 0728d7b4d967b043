"""The data of attribution jobs. Like `worker.types`, it is imported for type checking only."""

from __future__ import annotations

from typing import Literal, NotRequired, TypeAlias, TypedDict

from torch import Tensor

from mechdx.engine.worker.types import (
    Envoy,
    Frame,
    JobCase,
    Layout,
    Pass,
    Reads,
    Run,
    Score,
    ScoredTokens,
    Settings,
    SiteKey,
    Wiring,
)

Gradients: TypeAlias = dict[SiteKey, Tensor]
"""The gradient of a batch's summed score, by site."""
Node: TypeAlias = tuple[int, int, int]
"""A node of an attribution graph: the index of its `NodeSite`, its position (-1 for all), and its unit (or 0)."""


class NodeSite(TypedDict):
    """A site that holds nodes of an attribution graph."""

    site: SiteKey
    kind: str
    """With "token" or "error", the whole vector is a node. With "neuron", "feature" or "expert", each unit is."""
    units: NotRequired[SiteKey]
    """Of an error term: the site of the units whose part is taken off it."""


class Subgraph(TypedDict):
    """A run in which some units have their baseline values."""

    nodes: list[Node]
    alone: bool
    """Whether all other units have. Otherwise these do."""


class RuledModules(TypedDict):
    """The modules that relevance rules apply to, by their paths within a layer."""

    norms: list[str]
    activations: list[str]


class AttributionSettings(Settings, total=False):
    """The settings of an attribution job. Each kind of job has the options that it needs."""

    reinjected: list[int]
    """The layers before which the model adds media features again. It is always there."""
    sites: list[SiteKey]
    """Where gradients are taken."""
    steps: int
    """The number of points between the two runs at which gradients are taken."""
    direction: Literal["denoising", "noising"]
    """Whether one step takes its gradient in the corrupted run, or in the clean one."""
    by_position: bool
    """Whether estimates keep their position axis."""
    by_unit: list[str]
    """The names whose estimates keep their axis of heads, neurons or experts."""
    layers: list[int]
    """For direct effects: the layers whose heads are estimated."""
    wiring: Wiring
    rank: Tensor
    """For circuits: each edge's rank, as [receiver, sender]."""
    sizes: list[int]
    """For circuits: how many edges each one keeps."""
    node_sites: list[NodeSite]
    """For attribution graphs, in the order of execution."""
    midpoints: int
    """For attribution graphs: the steps of integrated gradients; 0 for one gradient, in the clean run."""
    rules: list[RuledModules] | None
    """By layer, if that gradient follows relevance rules."""
    pool: list[Node]
    """If given, integrated gradients are taken with all other units ablated."""
    subgraphs: list[Subgraph]
    nodes: list[Node]
    """The nodes to patch one by one, sorted by their site."""


class CaseResult(TypedDict):
    """What an attribution job finds for one case."""

    runs: list[float | None]
    """The score of each run; None until it is known."""
    tokens: NotRequired[ScoredTokens]
    estimate: NotRequired[Tensor]
    """The mean over the case's corruptions."""
    circuits: NotRequired[list[list[float]]]
    """For each corruption: the clean score, the corrupted one, and then each circuit's."""
    exact: NotRequired[Tensor]
    """The drop in score when each node is patched. This and `direct` are means over the corruptions."""
    activation: NotRequired[Tensor]
    """Each unit's clean value; for a node at all positions, the largest in size that the pass has."""
    direct: NotRequired[Tensor]
    """Each node's direct effect, as [source, target]. The last target is the score."""


class AttributionOutput(TypedDict):
    """What an attribution job returns."""

    cases: list[CaseResult]
    passes: int
    embedding_std: float | None
    scores: NotRequired[Tensor]
    """Of edges, as [receiver, sender], summed over the cases."""
    node_scores: NotRequired[list[Tensor]]
    """For each `NodeSite`, as [position, unit], summed over the cases."""


class PairRow(TypedDict):
    """One corruption of one case, beside its clean run."""

    case: JobCase
    result: CaseResult
    run: int
    """Which of the case's runs is the corrupted one."""
    clean: Run
    corrupted: Run
    aim: NotRequired[Score]
    """The case's score, settled on the clean run. This and the two scores are set when the batch is run."""
    clean_score: NotRequired[float]
    corrupted_score: NotRequired[float]


class PairSide(TypedDict):
    """The clean or the corrupted pass of a batch."""

    plan: Pass
    reads: Reads


class PairBatch(TypedDict):
    """A batch of rows, whose two sides have been run."""

    rows: list[PairRow]
    cut: int
    """The positions before it were computed once for both sides, and are in no read."""
    routes: list[SiteKey]
    """The sites at which the input enters the model."""
    steps: int
    sides: dict[str, PairSide]
    """Under "clean" and "corrupted"."""
    first_step: NotRequired[tuple[Gradients, Reads]]
    """With one step: the gradients that were taken in one of the two passes, and that pass's reads."""


class Ledger(TypedDict):
    """The difference between two runs' residuals, divided among the senders so far."""

    root: Envoy
    layout: Layout
    other: Reads
    """The values of the run that is subtracted."""
    matrices: dict[str, Tensor]
    """The matrices that have been needed, by path."""
    senders: Tensor
    """[sender, row, position, d_model]. The first `n_senders` are filled in."""
    n_senders: int
    total: Tensor | float
    """Their sum."""
    attention: Reads
    """The present layer's `heads` and `attn_out`, as far as they have been entered."""
    frame: Frame | None
    end: int
    """The position after the pass's last."""
    stray: Tensor
    """The most that a layer added to the residual beside its heads and its MLP, relative to the residual's size."""
