"""`mechdx.activations`: one site over many cases."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from mechdx.core.arrays import padded
from mechdx.core.case import Case
from mechdx.core.errors import CaseError, MechdxError, suggest
from mechdx.core.journal import Journal
from mechdx.core.progress import progress_bar
from mechdx.core.sites import AXES, Site
from mechdx.core.validation import check_option
from mechdx.engine.capture import measure_runs
from mechdx.engine.inputs.encoded import Encoded
from mechdx.engine.inputs.pairs import Pair
from mechdx.engine.inputs.prompt_form import chat_for_all
from mechdx.engine.inputs.spans import case_spans
from mechdx.engine.job_types import JobOptions, Measured, MeasureRequest
from mechdx.engine.model_sites import site_shape
from mechdx.engine.module_sites import module_site
from mechdx.models.batching import batched, case_ids

if TYPE_CHECKING:
    from mechdx.engine.checked_model import CheckedModel


def activations(
    model: CheckedModel,
    cases: Sequence[Case],
    site: Site,
    at: str | int,
    progress: bool,
    by_layer: bool = False,
    chat: bool | None = None,
) -> xr.DataArray:
    """Return one site's values over cases; see `mechdx.activations`. `by_layer` keeps the axis of a single layer."""
    check_option("at", at, str | int)
    check_option("chat", chat, bool | None)
    chat = chat_for_all(model.encoder, cases, chat)
    journal = Journal()
    site = module_site(model, site)
    layers = site.layers_in(model.layout)
    with progress_bar("activations", len(cases), journal, progress):
        tokens, values = zip(*_values_by_case(model, cases, site, at, journal, chat), strict=True)
    flat = padded([value for case_values in values for value in case_values])
    dims = ["case", "layer", "position"] if at == "all" else ["case", "layer"]
    dims += _value_axes(site, flat.ndim - len(dims) + 1)
    coords: dict[str, Any] = {"case": case_ids(cases, journal), "layer": layers}
    if any(case.label is not None for case in cases):
        coords["label"] = ("case", [str(case.label or "unknown") for case in cases])
    if at == "all":
        rows = [labels + [""] * (flat.shape[1] - len(labels)) for labels in tokens]
        coords |= {"position": range(flat.shape[1]), "token": (("case", "position"), rows)}
    array = xr.DataArray(flat.reshape(len(cases), len(layers), *flat.shape[1:]), coords, dims, name=str(site))
    form = "chat template" if chat else "completion"
    array = array.assign_attrs(model=model.name, at=at, form=form, caveats=journal.caveats)
    if site.name in AXES:
        axis = AXES[site.name][0]
        array = array.assign_coords({axis: range(array.sizes[axis])})
        array = array if site.index is None else array.isel({axis: site.index}).copy()
    return array if site.layer is None or by_layer else array.isel(layer=0)


def _value_axes(site: Site, n_axes: int) -> Sequence[str]:
    """Return the names of the axes of one token's value."""
    if site.is_module:
        return [*(f"axis_{number}" for number in range(n_axes - 1)), "feature"]
    return AXES.get(site.name, ("d_model",))


def positions_of(model: CheckedModel, case: Case, encoded: Encoded, at: str | int, caveats: list[str]) -> list[int]:
    """Return the positions that `at` names: an index, "last", "all", "mean", or a span or medium of the case."""
    if not isinstance(at, str):
        if not -len(encoded) <= at < len(encoded):
            raise CaseError(f"There is no position {at} among its {len(encoded)} tokens.")
        return [int(at) % len(encoded)]
    if at in ("all", "mean"):
        return list(range(len(encoded)))
    if at == "last":
        if not encoded.last:
            raise CaseError(
                "It has no answer position ('last'), since no mask or pooled token stands in this stack. "
                "Ask for 'mean', 'all', a position or a span."
            )
        return encoded.last
    spans = case_spans(model.encoder, case, encoded, caveats)
    if not spans.get(at):
        raise CaseError(f"It has no span or medium {at!r}.{suggest(at, [*spans, 'mean', 'all'])}")
    return spans[at]


def collected(
    model: CheckedModel,
    work: Sequence[tuple[Encoded, MeasureRequest]],
    options: JobOptions,
    journal: Journal,
    weight: float = 1.0,
) -> Iterator[Measured]:
    """Yield each input's values at `options["sites"]`, as `worker.measures.collect.site_values` keeps them."""
    from mechdx.engine.worker.measures import collect
    from mechdx.engine.worker.measures.collect import at_positions

    names = list(dict.fromkeys(name for _, name in options["sites"]))
    return measure_runs(model, collect.site_values, names, work, {"keep": at_positions, **options}, journal, weight)


def attention_to_source(
    model: CheckedModel, pairs: Sequence[Pair], layers: Sequence[int], options: JobOptions, journal: Journal
) -> Iterator[list[float]]:
    """Yield the answer position's weight on the source in each clean run, and its entropy there; means over heads."""
    from mechdx.engine.worker.measures import attention

    work = [
        (
            pair.clean,
            {
                "source": pair.spans["source"],
                "last": pair.spans["last"][0],
                "entered": [] if model.remote else pair.entered,
            },
        )
        for pair in pairs
    ]
    options = {**options, "layers": list(layers)}
    for out in measure_runs(model, attention.source_attention, ["pattern"], work, options, journal, weight=0):
        yield pd.DataFrame([value.tolist() for value in out["values"]]).mean().tolist()


def _values_by_case(
    model: CheckedModel, cases: Sequence[Case], site: Site, at: str | int, journal: Journal, chat: bool | None = None
) -> Iterator[tuple[list[str], list[np.ndarray]]]:
    """Yield each case's tokens, if all are read, and its value in each layer. One batch is encoded at a time."""
    layers = site.layers_in(model.layout)
    if site.index is not None:
        site_shape(model, Site(site.name, layers[0], site.index))
    chat = chat_for_all(model.encoder, cases, chat)
    names = iter(case_ids(cases, journal))
    for batch in batched(cases, model):
        work = []
        for case, name in zip(batch, names, strict=False):
            try:
                encoded = model.encoder.encode_case(case, chat=chat)
                positions = positions_of(model, case, encoded, at, journal.caveats)
            except CaseError as error:
                raise MechdxError(f"Case {name} cannot be used. {error}") from None
            work.append((encoded, {"positions": positions, "pooled": at != "all"}))
        outs = collected(model, work, {"sites": [(layer, site.name) for layer in layers]}, journal)
        for (encoded, _), out in zip(work, outs, strict=True):
            labels = model.encoder.position_labels(encoded) if at == "all" else []
            yield labels, [value.numpy() for value in out["values"]]
