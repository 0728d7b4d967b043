"""What the names of a hand-written trace share. With a remote model it travels to the server, so its class is plain."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from mechdx.core.errors import CheckFailed, MechdxError
from mechdx.engine.worker.nnsight_compat import is_tracing

if TYPE_CHECKING:
    from torch import Tensor

    from mechdx.engine.worker.types import Envoy, Layout, ResolvedSite


class TraceState:
    """An nnsight model, its layout, the verdicts on its names, and what is known of the present trace."""

    def __init__(self, root: Envoy, layout: Layout) -> None:
        self.nnsight = root
        self.layout = layout
        self.media_sites: dict[str, ResolvedSite] = {}
        self.refusals: dict[str, str | None] = {}
        """For each name that has been checked, why it may not be used, or None."""
        self.shapes: dict[str, dict[int, list[int]]] = {}
        """For each name that a size is read from, the shape of one token's value in each layer that has it."""
        self.shape: tuple[int, int] | None = None
        """The rows and the width of this trace's prompts; None if they are given to invokes."""
        self.cached_steps = False
        """Whether this trace generates with a cache."""
        self.packed: list[tuple[str, Tensor, int]] = []
        """What has gone back into the model in this trace, to tell if it is edited too late."""

    def follow_model(self) -> None:
        """Take the names from the model as it is now. On a server they have come with the trace."""

    def check_names(self) -> None:
        """Bring `refusals` and `shapes` up to date. On a server they have come with the trace."""

    def read_weight(self, layer: int | None, name: str) -> Any:
        """Return a layer's weight, or with no `layer` one of the model's own. A server cannot."""
        raise MechdxError(f"`{name}` is refused: weights are not read on a server. Load the model without `remote`.")

    def note_value(self, label: str, value: Tensor) -> None:
        """Note the name of a tensor that the trace's body was given, for errors about it. A server does not."""

    def require(self, name: str) -> None:
        """Raise if `name` failed its check, or has had none."""
        if name not in self.refusals:
            raise MechdxError(f"`{name}` has not been checked yet. Open the trace with this object's own `trace`.")
        if self.refusals[name]:
            raise CheckFailed(self.refusals[name])

    def require_trace(self, name: str) -> None:
        """Raise if `name` is used outside a trace."""
        if not is_tracing(self.nnsight):
            raise MechdxError(f"`{name}` exists only inside a trace: use it in the body of `with m.trace(...):`.")
