"""`mechdx check`: the layout that was found, each level with its evidence, and the analyzers that will run."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import asdict
from os.path import commonprefix
from typing import TYPE_CHECKING, Any

from mechdx.core.errors import MechdxError, first_line
from mechdx.core.stacks import StackKind
from mechdx.engine.added_sites import without_added_sites
from mechdx.engine.levels import levels
from mechdx.engine.probe_inputs import stock_case
from mechdx.models.base import INSPECTORS

if TYPE_CHECKING:
    from mechdx.engine.checked_model import CheckedModel
    from mechdx.engine.worker.types import ResolvedSite


def inspection(model: CheckedModel, others: Mapping[str, Callable[[], CheckedModel]]) -> dict[str, Any]:
    """Return what `mechdx check` prints, after checking every level on each kind of input.

    `others` opens each further stack by name. What is found of it, or why it cannot be traced, goes under "stacks".
    """
    stacks: dict[str, Any] = {}
    for name, open_stack in others.items():
        try:
            other = open_stack()
        except MechdxError as error:
            stacks[name] = str(error)
            continue
        if other.stack_name not in (model.stack_name, *stacks):
            with other.in_use():
                stacks[other.stack_name] = _of_stack(other)
    return {"model": model.describe(), "capabilities": sorted(model.capabilities), **_of_stack(model), "stacks": stacks}


def _of_stack(model: CheckedModel) -> dict[str, Any]:
    """Return one stack's layout, its levels and the analyzers that will run on it."""
    layout = without_added_sites(model.layout)
    groups: dict[str, dict[str, Any]] = {}
    for index, layer in enumerate(layout["layers"]):
        names = {name: _where(layer["path"], site) for name, site in layer["sites"].items() if not name.startswith("_")}
        group = {"kind": layer["kind"], "names": names}
        groups.setdefault(repr(group), {**group, "layers": []})["layers"].append(index)
    by_input: dict[str, Any] = {}
    is_decoder = model.stack_kind == StackKind.DECODER
    taken = model.modalities if is_decoder else (model.example.items or ["text"])
    for medium in sorted(taken, key=lambda name: name != "text"):
        try:
            example = model.encoder.encode_case(stock_case(medium)) if is_decoder else model.example
            by_input[medium] = [asdict(check) for check in levels(model, example)]
        except Exception as error:  # one kind of input that fails must not hide the others
            by_input[medium] = f"The model's own forward fails on it ({first_line(error)})."
    return {
        "layout": {
            "layers": ".".join(commonprefix([layer["path"].split(".")[:-1] for layer in layout["layers"]])),
            **{name: layout.get(name) for name in ("embed", "final", "head", "scale", "softcap", "towers")},
            "media_tokens": model.encoder.rules.tokens if model.encoder.rules and is_decoder else {},
        },
        "layer_groups": list(groups.values()),
        "levels": by_input,
        **{key: inspector(model) for key, inspector in INSPECTORS.items()},
    }


def _where(layer_path: str, site: ResolvedSite) -> str:
    """Return where a site is within its layer, in words."""
    module = site["path"].removeprefix(layer_path).lstrip(".") or "the layer"
    place = f"{site['op']} in {module}" if "op" in site else f"{site['at']} of {module}"
    if "heads" in site:
        place += f", {site['heads']} heads"
    if "scale" in site:
        place += f", times {site['scale']:.3g}"
    return place
