"""The order in which a pass comes by sites, and their shapes. A module that a user names is placed by these."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from mechdx.engine.worker.executor import apply, model_inputs
from mechdx.engine.worker.nnsight_compat import forget_pending_read, observe_values
from mechdx.engine.worker.sites import main_input, owner_of

if TYPE_CHECKING:
    from mechdx.engine.worker.types import Envoy, Layout, ModelInputs, ResolvedSite, Visit


def visits(root: Envoy, layout: Layout, inputs: ModelInputs, sites: list[ResolvedSite]) -> list[Visit | None]:
    """Return how one pass came by each site; None where it did not."""
    owners = apply(root, _owner_paths, root, sites)
    modules = [path for path, site in zip(owners, sites, strict=True) if "op" not in site]
    seen: dict[tuple[str, bool], Visit] = {}

    def observe(source: str, at: str, served: Any) -> None:
        value = served if at == "output" else main_input(*served)
        value = value[0] if isinstance(value, tuple) and value else value
        shape = list(value.shape) if isinstance(value, torch.Tensor) and value.is_floating_point() else None
        seen.setdefault((source, at == "output"), {"order": len(seen), "times": 0, "shape": shape})["times"] += 1

    with torch.no_grad():  # noqa: SIM117 - a trace needs its `with` to itself
        with root.trace(**model_inputs(layout, inputs, 1)) as tracer:
            observe_values(tracer, observe, list(dict.fromkeys(owners)))
            forget_pending_read()
            observe_values(tracer, observe, list(dict.fromkeys(modules)), include_output=False, include_inputs=True)
    # Nothing runs between an operation's input and its output.
    return [seen.get((path, "op" in site or site["at"] == "output")) for path, site in zip(owners, sites, strict=True)]


def _owner_paths(root: Envoy, sites: list[ResolvedSite]) -> list[str]:
    return [owner_of(root, site).path for site in sites]
