"""A circuit that the user gives by name, as nodes or as edges, found in a model's graph."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from mechdx.analyzers.patching._graph import ComputationGraph, Edges
from mechdx.core.errors import MechdxError, suggest
from mechdx.core.formatting import abridged_list
from mechdx.core.sites import Site


def node_names(given: str | Iterable[Any]) -> list[str]:
    """Return the nodes of a list, or of a text with commas, under the names that results use."""
    return list(dict.fromkeys(map(_name, _items(given))))


def edge_names(given: str | Iterable[Any]) -> list[str]:
    """Return edges as "sender → receiver". Each may be such a text, a pair, or an entry of a summary's `top_edges`."""
    names = []
    for edge in _items(given):
        ends = edge
        if isinstance(edge, str):
            ends = re.split("→|->", edge)
        elif isinstance(edge, Mapping):
            ends = [edge[end] for end in ("sender", "receiver") if end in edge]
        if not isinstance(ends, list | tuple) or len(ends) != 2:
            raise MechdxError(f"{edge!r:.80} is not an edge. Write one as '9.9 -> logits', or ('mlp 0', '3.0.q').")
        names.append(" → ".join(map(_name, ends)))
    return list(dict.fromkeys(names))


def edges_of_nodes(graph: ComputationGraph, nodes: Sequence[str], keep_mlps: bool) -> Edges:
    """Return the edges among some `node_names`, and with `keep_mlps` every MLP; or raise if one is unknown."""
    known = [*graph.sender_names, "logits"]
    for node in nodes:
        if node not in known:
            raise MechdxError(f"The model has no node {node!r}. {_node_range(graph)}")
    return graph.among([*nodes, *(name for name in known if keep_mlps and is_mlp(name))])


def named_edges(graph: ComputationGraph, edges: Sequence[str]) -> Edges:
    """Return the edges that have these `edge_names`, or raise if one is unknown."""
    senders = {name: number for number, name in enumerate(graph.sender_names)}
    receivers = {name: number for number, name in enumerate(graph.receiver_names)}
    found = []
    for edge in edges:
        sender, _, receiver = edge.partition(" → ")
        if sender not in senders:
            raise MechdxError(f"The model has no sender {sender!r}, for the edge {edge}. {_node_range(graph)}")
        if receiver not in receivers:
            in_layer = [name for name in receivers if name.split(".")[0] == receiver.split(".")[0]]
            hint = f" That layer's are {abridged_list(in_layer, 12)}." if in_layer else ""
            hint = hint or suggest(receiver, receivers, list_all=False)
            raise MechdxError(f"The model has no receiver {receiver!r}, for the edge {edge}.{hint}")
        if senders[sender] >= graph.receivers[receivers[receiver]]["upstream"]:
            raise MechdxError(f"There is no edge {edge}: the sender does not write before the receiver reads.")
        found.append((receivers[receiver], senders[sender]))
    return np.array(found, np.int64)


def is_mlp(node: str) -> bool:
    return node.startswith("mlp")


def _items(given: str | Iterable[Any]) -> list[Any]:
    """Return the items of a list, of a result's array, or of a text with commas."""
    if isinstance(given, str):
        return [item for item in given.split(",") if item.strip()]
    items: list[Any] = np.asarray(given).tolist() if hasattr(given, "ndim") else list(given)
    return items


def _name(given: Any) -> str:
    """Return a node's or receiver's name in results. It may be written as a site, such as (9, 6) or "mlp_out.3"."""
    if not isinstance(given, str | list | tuple | Site):
        raise MechdxError(f"{given!r:.80} is not a name. Write a head as '9.10' or (9, 10), and an MLP as 'mlp 3'.")
    with suppress(MechdxError):
        site = Site.parse(given)
        if site.name == "mlp_out" and site.layer is not None:
            return f"mlp {site.layer}"
        if site.name == "heads" and site.index is not None:
            return f"{site.layer}.{site.index}"
        if site.name in ("q", "k", "v") and site.index is not None:
            return f"{site.layer}.{site.index}.{site.name}"
    return str(given).strip()


def _node_range(graph: ComputationGraph) -> str:
    """Return a sentence that says which nodes a model has."""
    names = graph.sender_names[1:]
    kinds = [[name for name in names if is_mlp(name) == wanted] for wanted in (False, True)]
    return f"It has 'input', {' and '.join(f'{kind[0]!r} to {kind[-1]!r}' for kind in kinds if kind)}."
