"""A model's senders and receivers, their names, and the search for a circuit among the edges between them."""

from __future__ import annotations

import heapq
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from mechdx.stats.bootstrap import Floats

if TYPE_CHECKING:
    from mechdx.engine.worker.types import Receiver, Sender

Edges = NDArray[np.int64]
"""(receiver, sender) rows."""


@dataclass(frozen=True)
class ComputationGraph:
    """A model's senders and receivers, in the order in which they run, as the `edges` check found them."""

    senders: list[Sender]
    receivers: list[Receiver]

    @property
    def edges(self) -> NDArray[np.bool_]:
        """A [receiver, sender] mask of the edges that exist."""
        return np.arange(len(self.senders)) < np.array([receiver["upstream"] for receiver in self.receivers])[:, None]

    @property
    def n_edges(self) -> int:
        return sum(receiver["upstream"] for receiver in self.receivers)

    @property
    def sender_names(self) -> list[str]:
        return [_sender_name(sender) for sender in self.senders]

    @property
    def receiver_names(self) -> list[str]:
        return [_receiver_name(receiver) for receiver in self.receivers]

    def among(self, nodes: Collection[str]) -> Edges:
        """Return every edge between the input, the named heads and MLPs, and the logits.

        A receiver that heads share is in if any of them is.
        """
        kept = {"input", "logits", *nodes}
        sending = np.array([name in kept for name in self.sender_names])
        receiving = np.array([bool(kept & set(_nodes_of(receiver))) for receiver in self.receivers])
        return np.argwhere(self.edges & sending & receiving[:, None])

    def ranked(self, scores: Floats) -> Edges:
        """Return all edges, from the highest of these [receiver, sender] scores to the lowest."""
        return np.argwhere(self.edges)[np.argsort(-scores[self.edges], kind="stable")]

    def grow(self, scores: Floats, size: int) -> Edges:
        """Return a circuit of `size` edges, in the order in which they were chosen.

        The search of Hanna et al. is greedy: it takes the strongest edge into a node that reaches the logits.
        """
        inputs: dict[str, list[int]] = {}
        for number, receiver in enumerate(self.receivers):
            for node in _nodes_of(receiver):
                inputs.setdefault(node, []).append(number)
        frontier = [len(self.receivers) - 1]
        opened: set[int] = set()
        candidates: list[tuple[float, int, int]] = []
        chosen: list[tuple[int, int]] = []
        while len(chosen) < size:
            for number in set(frontier) - opened:
                opened.add(number)
                for sender, score in enumerate(scores[number, : self.receivers[number]["upstream"]]):
                    heapq.heappush(candidates, (-abs(score), number, sender))
            _, number, sender = heapq.heappop(candidates)
            chosen.append((number, sender))
            frontier = inputs.get(_sender_name(self.senders[sender]), [])
        return np.array(chosen, np.int64).reshape(-1, 2)

    def coords(self, edges: Edges) -> dict[str, Any]:
        """Return xarray coordinates: the names along `sender` and `receiver`, and the ends of each of these edges."""
        senders = [self.senders[index] for index in edges[:, 1]]
        receivers = [self.receivers[index] for index in edges[:, 0]]
        starts = [_sender_name(sender) for sender in senders]
        names = [f"{start} → {_receiver_name(receiver)}" for start, receiver in zip(starts, receivers, strict=True)]
        ends = []
        for receiver in receivers:
            # Keys and values that several heads share are drawn to the first of them that is in the circuit.
            nodes = _nodes_of(receiver)
            ends.append(next((node for node in nodes if node in starts), nodes[0]))
        return {
            "sender": self.sender_names,
            "receiver": self.receiver_names,
            "edge_name": ("edge", np.array(names, str)),
            "from": ("edge", np.array(starts, str)),
            "to": ("edge", np.array(ends, str)),
            "role": ("edge", np.array([receiver["role"] for receiver in receivers], str)),
            "from_depth": ("edge", _depths(senders, starts)),
            "to_depth": ("edge", _depths(receivers, ends)),
        }

    def strongest(self, scores: Floats, edges: Edges, n: int) -> list[dict[str, str | float]]:
        """Return the `n` of these edges whose scores are largest in size, as a summary lists them."""
        ranked = sorted(edges.tolist(), key=lambda edge: -abs(scores[tuple(edge)]))
        return [
            {
                "sender": _sender_name(self.senders[sender]),
                "receiver": _receiver_name(self.receivers[receiver]),
                "score": scores[receiver, sender],
            }
            for receiver, sender in ranked[:n]
        ]


def _node_name(layer: int, head: int | None, role: str = "") -> str:
    """Return a node's name: "input", "logits", or one such as "mlp 3" or "9.6". A layer's late branch is "mlp 3b"."""
    if layer < 0:
        return "input"
    if role == "logits":
        return "logits"
    if role == "late":
        return f"mlp {layer}b"
    return f"mlp {layer}" if head is None else f"{layer}.{head}"


def _sender_name(sender: Sender) -> str:
    return _node_name(sender["layer"], sender["head"], sender.get("role", ""))


def _nodes_of(receiver: Receiver) -> list[str]:
    """Return the names of the nodes that a receiver feeds."""
    heads: Sequence[int | None] = receiver["heads"] or [None]
    return [_node_name(receiver["layer"], head, receiver["role"]) for head in heads]


def _receiver_name(receiver: Receiver) -> str:
    """Return a receiver's name, such as "9.6.q", or "9.4-7.k" for keys that heads share."""
    layer = receiver["layer"]
    heads = receiver["heads"]
    role = receiver["role"]
    if not heads:
        return _node_name(layer, None, role)
    consecutive = len(heads) > 1 and heads[-1] - heads[0] < len(heads)
    joined = f"{heads[0]}-{heads[-1]}" if consecutive else "+".join(map(str, heads))
    return f"{layer}.{joined}.{role}"


def _depths(nodes: Sequence[Sender | Receiver], names: Sequence[str]) -> Floats:
    """Return the depth at which each node is drawn: its layer, and half a layer more for an MLP."""
    offsets = [0.75 if name.endswith("b") else 0.5 if name.startswith("mlp") else 0.0 for name in names]
    return np.array([node["layer"] + offset for node, offset in zip(nodes, offsets, strict=True)], float)
