"""Interventions: a site, some tokens, and what is done there. Edited models and sweeps both compile them from here."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Literal, cast

import numpy as np

from mechdx.core.edits import Ablate, Add, Apply, Edit, LowRank, Project, Scale
from mechdx.core.errors import MechdxError
from mechdx.core.sites import Site
from mechdx.engine.inputs.attended_spans import edited_tokens
from mechdx.engine.inputs.spans import ranges
from mechdx.engine.model_sites import site_shape, sites_in

if TYPE_CHECKING:
    from torch import Tensor

    from mechdx.engine.checked_model import CheckedModel
    from mechdx.engine.worker.types import AttentionEdit, Layout, Ranges, SitePatch
    from mechdx.engine.worker.types import Edit as WorkerEdit

_DEPENDENT = 1e-5
"""Among unit vectors, a singular value below this share of the largest is float32's rounding, and no direction."""


@dataclass(frozen=True)
class Copy:
    """Give a site of one layer the values that it has in the pair's other run."""

    site: Site
    at: tuple[int, ...] | None = None
    """Positions of the clean run; by default all."""
    pinned: bool = False
    """Whether the values are those of the changed run itself, before any change. That holds the site as it was."""


@dataclass(frozen=True)
class AttentionChange:
    """Change how `queries` read the `source` in these layers; see `worker.attention_edits`."""

    layers: tuple[int, ...]
    source: tuple[int, ...]
    queries: tuple[int, ...]
    weight: float = 1.0
    temperature: float = 1.0
    scope: Literal["within", "all"] = "within"
    boost: float = 0.0


Intervention = Copy | Edit | AttentionChange
Variant = tuple[Intervention, ...]
"""Interventions that are made together, in one run, whose score a sweep measures."""
Placer = Callable[["Copy"], "Ranges"]
"""From a copy to the stretches that it covers in the run that is changed."""


class Compiler:
    """Turns variants into the patches of `worker.sweep.rows`. An edit is compiled once, for all cases."""

    def __init__(self, model: CheckedModel) -> None:
        self._model = model
        self._edit_patches = cache(self._compile_edit)

    def patches(self, variant: Variant, place: Placer) -> list[SitePatch]:
        """Return a variant's patches; none if it changes nothing, as when no position has a counterpart."""
        patches: list[SitePatch] = []
        for one in variant:
            if isinstance(one, AttentionChange):
                patches += _attention_patches(self._model.layout, one)
            elif isinstance(one, Edit):
                patches += self._edit_patches(one)
            elif placed := place(one):
                patches.append({**_location(one.site), "ranges": placed, "index": one.site.index, "pinned": one.pinned})
        return [] if all(patch.get("pinned") for patch in patches) else patches

    def _compile_edit(self, edit: Edit) -> list[SitePatch]:
        # A sweep's runs have no frame, so they know neither their spans nor where their prompts end.
        tokens = edited_tokens(edit)
        stretches = tokens.get("stretches", [(0, 0)])
        if isinstance(edit, Apply) or edit.on != "both" or "span" in tokens or min(map(min, stretches)) < 0:
            raise MechdxError(
                f"A sweep cannot try {edit!r}: it takes no `Apply`, no `on`, and in `at` only positions from the "
                "start. Make the edit with `model.edited`."
            )
        first = min(start for start, _ in stretches)
        return [
            {**_location(site), "action": {"op": "edit", "edit": worker_edit(self._model, edit, site)}, "first": first}
            for site in sites_in(self._model, edit.site)
        ]


def worker_edit(model: CheckedModel, edit: Edit, site: Site) -> WorkerEdit:
    """Return an edit as `worker.edits` takes it. `site` is the edit's own, in one layer."""
    import torch

    def shaped(array: np.ndarray) -> Tensor:
        shape = site_shape(model, site)
        if not _is_one_value(array, shape):
            raise MechdxError(
                f"At each token, {edit.site} has shape {shape}; the edit's values have shape {array.shape}."
            )
        return torch.tensor(array).reshape(shape)

    where = {"index": site.index, **edited_tokens(edit)}
    if isinstance(edit, Apply):
        return cast("WorkerEdit", {"op": "apply", "function": edit.function, **where})
    value: Tensor | float
    if isinstance(edit, Scale):
        op, value = "scale", float(edit.factor)
    elif isinstance(edit, Add):
        op, value = "add", shaped(edit.vector) * float(edit.strength)
    elif isinstance(edit, Project):
        op, value = "project", torch.tensor(_orthonormal_rows(edit, site_shape(model, site)))
    elif isinstance(edit, LowRank):
        maps = [torch.stack([shaped(row).flatten() for row in rows]) for rows in (edit.read, edit.write)]
        op, value = "low_rank", torch.stack(maps)
    elif isinstance(edit, Ablate) and (edit.to == "resample" or edit.template):
        op, value = edit.to, torch.stack([shaped(row) for row in np.atleast_1d(edit.value)])
    elif isinstance(edit, Ablate):
        op, value = "replace", 0.0 if edit.value is None else shaped(edit.value)
    else:
        raise MechdxError(
            f"An edit is a mechdx.Ablate, Scale, Add, Project, LowRank, Apply or Attend; got {edit!r:.80}."
        )
    return cast("WorkerEdit", {"op": op, "value": value, **where})


def _is_one_value(array: np.ndarray, shape: tuple[int, ...]) -> bool:
    """Return whether an array is one token's value of this shape, as it is or flattened."""
    return array.squeeze().shape in (np.empty(shape).squeeze().shape, (int(np.prod(shape)),))


def _orthonormal_rows(edit: Project, shape: tuple[int, ...]) -> np.ndarray:
    """Return an orthonormal basis, as [rank, size], of what the edit's vectors span at a site of this shape."""
    basis = edit.basis
    if not (_is_one_value(basis, shape) or (basis.ndim and _is_one_value(basis[0], shape))):
        raise MechdxError(
            f"At each token, {edit.site} has shape {shape}; the edit's values have shape {basis.shape}. "
            "A basis has one vector in each row."
        )
    vectors = basis.reshape(-1, int(np.prod(shape))).astype(float)
    vectors = vectors[vectors.any(1)]
    _, sizes, rows = np.linalg.svd(vectors / np.linalg.norm(vectors, axis=1, keepdims=True), full_matrices=False)
    spanned: np.ndarray = rows[sizes > _DEPENDENT * sizes[0]].astype(np.float32)
    return spanned


def _location(site: Site) -> SitePatch:
    layer, name = site.key
    return {"layer": layer, "site": name}


def _attention_patches(layout: Layout, change: AttentionChange) -> list[SitePatch]:
    edit: AttentionEdit = {
        "weight": change.weight,
        "temperature": change.temperature,
        "scope": change.scope,
        "boost": change.boost,
        "source": ranges(change.source),
        "queries": ranges(change.queries),
    }
    first = min((position for position in change.queries if position > min(change.source)), default=0)
    return [
        {
            "layer": layer,
            "site": "attention",
            "action": edit,
            "first": first,
            "whole": layout["layers"][layer]["kind"] == "linear",
        }
        for layer in change.layers
    ]
