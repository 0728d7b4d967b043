"""The trial of users' functions before they become edits; `worker.user_edits` says what is asked of them."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from mechdx.engine.worker.executor import forward
from mechdx.engine.worker.user_edits import objection

if TYPE_CHECKING:
    from torch import Tensor

    from mechdx.engine.worker.types import Actions, Envoy, Layout, ModelInputs, SiteKey

_TOKENS = 16
"""How many of the input's last tokens a function is tried on."""


def objections(
    root: Envoy,
    layout: Layout,
    inputs: ModelInputs,
    functions: list[tuple[SiteKey, int | None, Callable[[Tensor], Any]]],
) -> list[str | None]:
    """Return for each (site, head or neuron, function) why the function cannot edit it, or None."""
    actions: Actions = {site: [{"op": "read"}] for site, _, _ in functions}
    reads = forward(root, layout, {"entry": "model", "inputs": inputs, "actions": actions, "scored": 0})["reads"]
    with torch.no_grad():
        return [
            objection(function, reads[site][:, -_TOKENS:] if index is None else reads[site][:, -_TOKENS:, index])
            for site, index, function in functions
        ]
