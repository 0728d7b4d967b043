"""Words nnsight's out-of-order errors in the standard names. It travels with a trace."""

from __future__ import annotations

from math import inf
from typing import TYPE_CHECKING, Any

from mechdx.core.sites import NAMES
from mechdx.engine.worker.nnsight_compat import OutOfOrderError, worker_notes

if TYPE_CHECKING:
    from collections.abc import Callable, Mapping

    from mechdx.engine.worker.types import Layout


def in_order(layout: Layout, layer: int | None, name: str, touch: Callable[[], Any]) -> Any:
    """Return `touch()`, which reaches a name of a layer, or with no `layer` the logits or a medium's tokens."""
    label = name if layer is None else f"layers[{layer}].{name}"
    place = _place(layout, layer, name)
    notes = worker_notes()
    try:
        value = touch()
    except OutOfOrderError as error:
        latest_place, latest = notes.get("latest", (place, None))
        cause = f"the trace had gone on to {latest}" if latest_place > place else "the model had run past it"
        error.args = (f"{label} was asked for too late: {cause}. {_rule(layout, layer, name)}",)
        raise  # the same object, by which nnsight knows a loop that has outrun a generation
    notes["latest"] = (place, label)
    return value


def name_gradient(error: Exception, labels: Mapping[int, str]) -> None:
    """Reword an error about a gradient, if `labels` has its tensor's `id`, by which nnsight calls it."""
    for identity, label in labels.items():
        if f"'{identity}.grad" in str(error):
            error.args = (
                f"The gradient of {label} was asked for too late, or the loss does not depend on it. "
                "Gradients come in the reverse of a trace's order: the last layer's first.",
            )


def _place(layout: Layout, layer: int | None, name: str) -> tuple[float, float]:
    """Return a key that sorts names as a pass computes them."""
    if layer is None:
        return (inf if name == "logits" else -1, 0)
    names = list(layout["layers"][layer]["sites"])
    if name == "edit_attention":
        return layer, names.index("heads") - 0.5 if "heads" in names else 0
    return layer, names.index(name)


def _rule(layout: Layout, layer: int | None, name: str) -> str:
    if layer is None:
        return "A trace follows the model: a medium's tokens, the layers, the logits, and then `tracer.result`."
    names = [other for other in layout["layers"][layer]["sites"] if other in NAMES]
    rule = f"A trace follows the model: layer by layer, within a layer {', '.join(names)}, and the logits last."
    if name == "edit_attention":
        return f"{rule} Call `edit_attention` where `pattern` would come, before `heads`."
    if name == "pattern":
        rule += " To write `pattern` after a barrier, read it before the barrier and edit that tensor in place."
    return f"{rule} To read values in any order, use `m.cache`."
