"""`mechdx check`: the layout that was found, each level with its evidence, and the analyzers that will run."""

from __future__ import annotations

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from mechdx.core.errors import first_line
from mechdx.engine.added_sites import without_added_sites
from mechdx.engine.levels import levels
from mechdx.engine.probe_inputs import stock_case
from mechdx.models.base import INSPECTORS

if TYPE_CHECKING:
    from mechdx.engine.checked_model import CheckedModel
    from mechdx.engine.worker.types import ResolvedSite


def inspection(model: CheckedModel) -> dict[str, Any]:
    """Return what `mechdx check` prints, after checking every level on each kind of input."""
    layout = without_added_sites(model.layout)
    groups: dict[str, dict[str, Any]] = {}
    for index, layer in enumerate(layout["layers"]):
        names = {name: _where(layer["path"], site) for name, site in layer["sites"].items() if not name.startswith("_")}
        group = {"kind": layer["kind"], "names": names}
        groups.setdefault(repr(group), {**group, "layers": []})["layers"].append(index)
    by_input: dict[str, Any] = {}
    for medium in sorted(model.modalities, key=lambda name: name != "text"):
        try:
            by_input[medium] = [asdict(check) for check in levels(model, model.encoder.encode_case(stock_case(medium)))]
        except Exception as error:  # one kind of input that fails must not hide the others
            by_input[medium] = f"The model's own forward fails on it ({first_line(error)})."
    return {
        "model": model.describe(),
        "layout": {
            "layers": layout["layers"][0]["path"].rpartition(".")[0],
            **{name: layout.get(name) for name in ("embed", "final", "head", "scale", "softcap", "towers")},
            "media_tokens": model.encoder.rules.tokens if model.encoder.rules else {},
        },
        "layer_groups": list(groups.values()),
        "levels": by_input,
        "capabilities": sorted(model.capabilities),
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
