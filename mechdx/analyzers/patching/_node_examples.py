"""What an attribution graph shows of each unit beside its effects: its examples, and the tokens that it promotes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from mechdx.analyzers.patching._arrays import Variables
from mechdx.core.case import Case
from mechdx.core.errors import MechdxError
from mechdx.core.journal import Journal
from mechdx.engine.top_examples import search_corpus
from mechdx.engine.units import Unit

if TYPE_CHECKING:
    from mechdx.engine.model import WhiteBoxModel

_N_EXAMPLES = 3
_N_PROMOTED = 6


def describe_units(
    model: WhiteBoxModel, units: dict[int, Unit], n_nodes: int, corpus: Iterable[Case], journal: Journal
) -> tuple[Variables, Variables]:
    """Return the variables of the nodes' examples, and the coordinate `node_promotes`, as far as they can be had.

    Args:
        model: The model.
        units: The nodes that are units, by their numbers.
        n_nodes: The number of all nodes.
        corpus: The documents to look for examples in.
        journal: The run's journal.
    """
    variables: Variables = {}
    coords: Variables = {}
    try:
        variables = _examples(model, units, n_nodes, corpus, journal) if corpus else {}
    except MechdxError as error:
        journal.caveat(f"No examples are shown. {error}")
    try:
        coords = {"node_promotes": ("node", _promoted(model, units, n_nodes))}
    except MechdxError as error:
        journal.caveat(f"No promoted tokens are shown. {error}")
    return variables, coords


def _examples(
    model: WhiteBoxModel, units: dict[int, Unit], n_nodes: int, corpus: Iterable[Case], journal: Journal
) -> Variables:
    journal.announce("looking for examples")
    tokens, activations = search_corpus(model, list(units.values()), corpus, _N_EXAMPLES, journal).shaded_tokens()
    variables: Variables = {}
    for name, found, fill in (("example_token", tokens, ""), ("example_activation", activations, np.nan)):
        by_node = np.full((n_nodes, *found.shape[1:]), fill, found.dtype)
        by_node[list(units)] = found
        variables[name] = (("node", "example", "token"), by_node)
    return variables


def _promoted(model: WhiteBoxModel, units: dict[int, Unit], n_nodes: int) -> list[str]:
    from mechdx.engine.weights.promotion import promoted_by

    promoted = dict(zip(units, promoted_by(model, list(units.values()), _N_PROMOTED), strict=True))
    return [", ".join(map(repr, promoted[node].tokens)) if node in promoted else "" for node in range(n_nodes)]
