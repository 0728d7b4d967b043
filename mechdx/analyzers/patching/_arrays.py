"""Arrays and axes that the patching analyzers' results share."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from mechdx.analyzers.base.types import Measurement
from mechdx.analyzers.patching._base import PairedScores
from mechdx.core.journal import Journal
from mechdx.stats.bootstrap import Floats

if TYPE_CHECKING:
    from mechdx.engine.model import WhiteBoxModel

Variables = dict[str, Any]
"""Variables or coordinates by name, in the forms that `xarray.Dataset` takes."""


def effect_arrays(measured: Sequence[Measurement], cases: Sequence[PairedScores]) -> tuple[Variables, Variables]:
    """Return the variables `clean`, `corrupted` and `effect`, and the coordinate `case`."""
    clean = np.array([case.scores.clean for case in cases])
    corrupted = np.array([case.scores.corrupted for case in cases])
    variables = {"clean": ("case", clean), "corrupted": ("case", corrupted), "effect": ("case", clean - corrupted)}
    return variables, {"case": [measurement.id for measurement in measured]}


def own_effects(cases: Sequence[PairedScores]) -> Floats:
    """Return what each case's own shares are divided by: its effect, or NaN if that is weak."""
    return np.array([np.nan if case.weak else case.effect for case in cases])


def layer_coords(model: WhiteBoxModel, layers: Sequence[int]) -> Variables:
    """Return the coordinate `layer`, with each layer's `kind`."""
    return {"layer": list(layers), "kind": ("layer", [model.layout["layers"][layer]["kind"] for layer in layers])}


def token_axis(
    cases: Sequence[PairedScores], model: WhiteBoxModel, width: int, journal: Journal
) -> tuple[tuple[tuple[str, str], list[list[str]]], tuple[str, list[str]]]:
    """Return all cases' tokens, and each position's label: the first case's token, starred where others differ."""
    pairs = [case.pair for case in cases]
    rows = [model.encoder.position_labels(pair.clean)[: pair.n_positions] for pair in pairs]
    if len({len(row) for row in rows}) > 1:
        journal.caveat(
            "The prompts differ in length, and positions count from the start of each, so a column mixes unlike "
            "tokens. `causal_trace` with by='span' lines them up."
        )
    elif len({tuple(pair.spans["source"]) for pair in pairs}) > 1:
        journal.caveat(
            "The source lies at different positions in different cases. `causal_trace` with by='span' lines it up."
        )
    table = [row + [""] * (width - len(row)) for row in rows]
    labels = []
    for column in zip(*table, strict=True):
        distinct = Counter(token for token in column if token)
        labels.append(next(iter(distinct)) + ("*" if len(distinct) > 1 else ""))
    return (("case", "position"), table), ("position", labels)
