"""An edited model's edits, merged into the output projections that they stand beside.

An affine edit of a projection's input (`heads`, `neurons`) or output (`attn_out`, `mlp_out`) gives another affine map.
A vector that is added to the residual is a bias of the last projection that wrote there.
"""

from __future__ import annotations

from dataclasses import dataclass
from math import prod
from typing import cast

import torch
from jaxtyping import Float
from torch import Tensor

from mechdx.core.edits import Ablate, Add, Apply, Attend, Edit, Splice
from mechdx.core.errors import MechdxError
from mechdx.core.sites import NAMES, RESIDUALS
from mechdx.engine.checked_model import CheckedModel
from mechdx.engine.model_sites import sites_in
from mechdx.engine.weights.access import with_weights
from mechdx.engine.weights.branches import find_writer
from mechdx.engine.weights.projections import Affine, projection_of
from mechdx.engine.weights.reader import WeightReader
from mechdx.engine.worker.edits import apply_edits, edits_at, linear_parts
from mechdx.engine.worker.types import Edit as WorkerEdit
from mechdx.engine.worker.types import Layout, SiteKey

_OUTPUT_OF = {"heads": "attn_out", "neurons": "mlp_out"}
_INPUT_OF = {output: source for source, output in _OUTPUT_OF.items()}


@dataclass(frozen=True)
class Merged:
    """How edits change one projection. Its tensors are in float32, on the CPU."""

    path: str
    before: Affine
    after: Affine
    rank: int
    """The difference of the two matrices has at most this rank."""

    @property
    def adds_bias(self) -> bool:
        return not torch.equal(self.before.bias, self.after.bias)


def why_not_mergeable(model: CheckedModel, edit: Edit) -> str | None:
    """Return why no weights can stand for this edit of the model, or None."""
    if isinstance(edit, Splice):  # it changes nothing by itself
        return None
    if isinstance(edit, Attend):
        return "it weighs attention by what an input holds"
    if isinstance(edit, Apply):
        return "its function is code"
    if edit.at is not None or edit.on != "both":
        return "`at` or `on` confines it to some tokens, and weights act on all alike"
    if isinstance(edit, Ablate) and (edit.template or edit.to == "resample"):
        return "it has other values at each position, and weights act on all alike"
    if any(edit in other.edits for other in model.edited_stacks):
        return "it lies in another stack"
    for site in sites_in(model, edit.site):
        if site.name in RESIDUALS and not isinstance(edit, Add):
            return (
                "it changes the whole residual stream, which passes through no projection. The same kind of edit on "
                "`attn_out` or `mlp_out` can be exported"
            )
        if _projection_at(model.layout, site.key) is None:
            return f"no output projection of attention or of a dense MLP reads or writes `{site}`"
    return None


def merged_projections(model: CheckedModel) -> list[Merged]:
    """Return each projection that the model's edits change. All of them must have passed `why_not_mergeable`."""
    layout = model.layout
    sites: dict[SiteKey, list[SiteKey]] = {}
    for site in sorted(layout.get("edits", {}), key=lambda site: (site[0], NAMES.index(site[1]))):
        source = _projection_at(layout, site)
        assert source is not None
        sites.setdefault(source, []).append(site)

    def merge(weights: WeightReader) -> list[Merged]:
        return [_merged(weights, layout, source, edited) for source, edited in sites.items()]

    return with_weights(cast(CheckedModel, model.checks.model), "Merging the edits", merge, fold=False, center=False)


def _projection_at(layout: Layout, site: SiteKey) -> SiteKey | None:
    """Return the input of the projection that reads or writes a site, if there is one."""
    layer, name = site
    if name == "resid_pre":
        layer, name = layer - 1, "resid_post"
    source = {"resid_mid": "heads", "resid_post": "neurons", **_INPUT_OF}.get(name, name)
    exists = layer >= 0 and source in _OUTPUT_OF and source in layout["layers"][layer]["sites"]
    return (layer, source) if exists else None


def _merged(weights: WeightReader, layout: Layout, source: SiteKey, sites: list[SiteKey]) -> Merged:
    """Return the projection that reads `source`, with the edits of `sites`, which are in the model's order."""
    recording = weights.recording
    layer, name = source
    output = _OUTPUT_OF[name]
    writer = find_writer(recording, layer, name, output)
    path = recording.layout["layers"][layer]["sites"][name]["path"]
    own = projection_of(recording, recording.call_of(path))
    before = Affine(own.weight.float().cpu(), own.bias.float().cpu())
    inner = edits_at(layout, source)
    outer = [edit for site in sites if site != source for edit in edits_at(layout, site)]
    if outer and writer.norm is not None:
        raise MechdxError(
            f"the norm {writer.norm} follows the projection, so an edit after it is in no matrix. Edits of `{name}` are"
        )

    shape = recording.site(layer, name).shape[2:]
    # x M W: each column of W is edited by the transpose of M.
    transposed = [_transposed(edit) for edit in reversed(linear_parts(inner))]
    weight = _edited(before.weight.T, shape, transposed).T
    bias = before(_edited(torch.zeros(1, prod(shape)), shape, inner))
    multiplier = recording.layout["layers"][layer]["sites"][output].get("scale", 1.0)
    weight = _edited(weight, bias.shape[1:], linear_parts(outer))
    if outer:
        bias = _edited(bias * multiplier, bias.shape[1:], outer) / multiplier
    rank = sum(_rank(edit, shape) for edit in inner) + sum(_rank(edit, bias.shape[1:]) for edit in outer)
    return Merged(path, before, Affine(weight, bias[0]), min(rank, *weight.shape))


def _edited(rows: Float[Tensor, "row d"], shape: torch.Size, edits: list[WorkerEdit]) -> Float[Tensor, "row d"]:
    """Return each row as the edits would leave a token's value, which has this `shape` at their site."""
    values = rows.clone(memory_format=torch.contiguous_format)
    apply_edits(values.view(1, len(rows), *shape), edits, None, len(rows))
    return values


def _transposed(edit: WorkerEdit) -> WorkerEdit:
    """Return the transpose of a linear edit. All but a low-rank one are symmetric."""
    return {**edit, "value": cast(Tensor, edit["value"]).flip(0)} if edit["op"] == "low_rank" else edit


def _rank(edit: WorkerEdit, shape: torch.Size) -> int:
    """Return the most dimensions in which an edit's linear part differs from the identity."""
    if edit["op"] in ("project", "low_rank"):
        return cast(Tensor, edit["value"]).shape[-2]
    return 0 if edit["op"] == "add" else prod(shape if edit["index"] is None else shape[1:])
