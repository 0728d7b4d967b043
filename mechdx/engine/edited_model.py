"""`model.edited`: the same weights, with edits that every pass makes."""

from __future__ import annotations

from copy import copy
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

from mechdx.core.case import MEDIA
from mechdx.core.edits import Ablate, Apply, Attend, Edit, Splice
from mechdx.core.errors import MechdxError
from mechdx.engine.applied_functions import try_functions
from mechdx.engine.dictionaries.splicing import with_dictionaries
from mechdx.engine.inputs.attended_spans import Source, edited_tokens
from mechdx.engine.interventions import worker_edit
from mechdx.engine.model_sites import site_shape, sites_in
from mechdx.engine.references import Reference, drawn_values, encode_references, mean_values
from mechdx.engine.worker.types import AttentionWeight
from mechdx.readers import read_cases

if TYPE_CHECKING:
    from mechdx.engine.checked_model import CheckedModel

M = TypeVar("M", bound="CheckedModel")


def with_edits(model: M, edits: list[Edit]) -> M:
    """Return a twin of the model that shares its weights, and makes `edits` after any that the model makes already.

    Dictionaries are spliced in first, so that the other edits can name their features.
    """
    model = with_dictionaries(model, [edit for edit in edits if isinstance(edit, Splice)])
    edits = [edit for edit in edits if not isinstance(edit, Splice)]
    standing = {site: list(site_edits) for site, site_edits in model.layout.get("edits", {}).items()}
    template_keys = {(op, template): key for key, (op, template) in model.layout.get("templates", {}).items()}
    resolved = _with_reference_values(model, edits)
    for edit in resolved:
        if edit.at in MEDIA and edit.at not in model.modalities:
            raise MechdxError(f"{model.name} takes no {edit.at}. As `at`, give positions or one of a case's `spans`.")
        if isinstance(edit, Attend):
            for layer in _attending_layers(model, edit):
                source = Source(edit.source, edit.elsewhere).key
                weight: AttentionWeight = {"source": source, "weight": edit.weight, **edited_tokens(edit)}
                standing.setdefault((layer, "pattern"), []).append(weight)
            continue
        for site in sites_in(model, edit.site):
            site_shape(model, site)  # refuses a site that fails its check, and a head or neuron that the layer lacks
            compiled = worker_edit(model, edit, site)
            if isinstance(edit, Ablate) and edit.template:
                compiled["template"] = template_keys.setdefault(
                    (edit.to, edit.template), f"template {len(template_keys)}"
                )
            standing.setdefault(site.key, []).append(compiled)
            layer, name = site.key
            if name == "features":  # the site that they are written to counts as edited too
                standing.setdefault((layer, model.layout["dictionaries"][layer]["writes"]), [])

    try_functions(model, [edit for edit in resolved if isinstance(edit, Apply)])

    twin = copy(model)
    templates = {key: template for template, key in template_keys.items()}
    twin.layout = {**model.layout, "edits": standing, "templates": templates}
    twin.edits = (*model.edits, *resolved)
    if edits and not model.edits:
        twin.name = f"{model.name} (edited)"
    if attended := tuple(edit for edit in twin.edits if isinstance(edit, Attend) or edit.at is not None):
        _set_attended(twin, attended)
    twin.checks = model.checks.needing(["attend" if name == "pattern" else name for _, name in standing], twin.caveats)
    return twin


def _set_attended(twin: CheckedModel, attended: tuple[Edit, ...]) -> None:
    """Give an edited model an encoder of its own that finds these edits' tokens, and any caveat about them."""
    twin.encoder = copy(twin.encoder)
    twin.encoder.attended = attended
    vars(twin).pop("tool_use", None)  # it holds the encoder
    others = {layer["kind"] for layer in twin.layout["layers"]} - {"softmax", "mlp"}
    if others and any(isinstance(edit, Attend) and edit.layers is None for edit in attended):
        caveat = f"`Attend` acts in the softmax layers alone. The {' and '.join(sorted(others))} ones have no scores."
        twin.caveats = tuple(dict.fromkeys([*twin.caveats, caveat]))


def _attending_layers(model: CheckedModel, edit: Attend) -> list[int]:
    """Return the layers in which an `Attend` edit acts, or raise if the model cannot make it."""
    if edit.source in MEDIA and edit.source not in model.modalities:
        raise MechdxError(
            f"{model.name} takes no {edit.source}. As `source`, give the name of one of a case's `spans`."
        )
    layers = model.layout["layers"]
    softmax = [index for index, layer in enumerate(layers) if layer["kind"] == "softmax"]
    if not softmax:
        raise MechdxError(f"{model.name} has no softmax attention, so `Attend` has nothing to weigh.")
    for index in edit.layers or softmax:
        if not -len(layers) <= index < len(layers):
            raise MechdxError(f"There is no layer {index} for `Attend`. Give 0 to {len(layers) - 1}.")
        if "pattern" not in layers[index]["sites"]:
            usable = [number for number, layer in enumerate(layers) if "pattern" in layer["sites"]]
            raise MechdxError(
                f"Layer {index} ({layers[index]['kind']}) has no attention scores that `Attend` can reach. "
                + (f"Choose `layers` among {usable}." if usable else "Nor has any other.")
            )
    return sorted({index % len(layers) for index in edit.layers or softmax})


def _with_reference_values(model: CheckedModel, edits: list[Edit]) -> list[Edit]:
    """Return the edits, with each ablation over cases replaced by one per layer that holds its values.

    The values are taken before these edits. Ablations that draw on the same cases in the same way share one run.
    """
    groups: dict[tuple[int, str, int], list[Ablate]] = {}
    for edit in edits:
        if isinstance(edit, Ablate) and edit.over is not None:
            groups.setdefault((id(edit.over), edit.to, edit.seed), []).append(edit)
    references: dict[int, list[Reference]] = {}
    by_layer: dict[int, list[Edit]] = {}
    for (over, to, seed), group in groups.items():
        own_sites = {id(edit): sites_in(model, edit.site) for edit in group}
        sites = list(dict.fromkeys(site.key for edit in group for site in own_sites[id(edit)]))
        references[over] = references.get(over) or encode_references(model, read_cases(group[0].over))
        values, template = (
            mean_values(model, references[over], sites)
            if to == "mean"
            else drawn_values(model, references[over], sites, seed)
        )
        for edit in group:
            by_layer[id(edit)] = []
            for site in own_sites[id(edit)]:
                value = values[site.key]
                site_shape(model, site)  # refuses a head or a neuron that the layer lacks
                value = value if site.index is None else value[:, site.index]
                by_layer[id(edit)].append(replace(edit, site=site, over=None, value=value, template=template))
    return [resolved for edit in edits for resolved in by_layer.get(id(edit), [edit])]
