"""A model's other stacks in a hand-written trace: `m.encoder`, `m.vision` and `m.audio`."""

from __future__ import annotations

from collections.abc import Sequence
from types import CodeType
from typing import Any

from torch import Tensor

from mechdx.core.sites import NAMES
from mechdx.engine.inputs.encoded import Encoded
from mechdx.engine.model import WhiteBoxModel
from mechdx.engine.tracing.sites import Names
from mechdx.engine.tracing.sizes import SIZES
from mechdx.engine.weights.access import read_weight


class OtherStack(Names):
    """The standard names of one stack, for the traces that another stack's `Patched` opens."""

    def __init__(self, model: WhiteBoxModel) -> None:
        Names.__init__(self, model.root, model.layout)
        self.loaded = model
        self.wanted: set[str] = set()
        """The names that are checked ahead of a trace. A pass of a tower is dear, so these are only those in use."""

    def start_trace(self, batch: Sequence[Encoded], packed: list[tuple[str, Tensor, int]]) -> None:
        """Get ready for a trace of inputs that were encoded for another stack; none if the user has tokenized them."""
        self.follow_model()
        own = self.loaded.as_received(batch) if batch else []
        self.packed = packed
        self.shape = (len(own), max(map(len, own))) if own else None
        is_tower = bool(self.loaded.example.media) and self.layout["layers"][0]["sites"]["resid_pre"].get("flat")
        if is_tower and (not own or len(set(map(len, own))) > 1):
            reason = f"`m.{self.loaded.stack_name}` needs a trace of Cases that each have its medium, at one size."
            self.refusals = dict.fromkeys(NAMES, reason)
        else:
            self._check(self.wanted)

    def follow_model(self) -> None:
        if self.layout["layers"] is not self.loaded.layout["layers"]:
            Names.__init__(self, self.loaded.root, self.loaded.layout)

    def check_names(self) -> None:
        self.follow_model()
        if not self.shapes:
            measured = {name for name, _ in SIZES.values()}
            passed = [name for name in self._check(self.wanted | measured) if name in measured]
            self.shapes = {name: self.loaded.checks.found(self.loaded.example, name) for name in passed}

    def read_weight(self, layer: int | None, name: str) -> Any:
        return read_weight(self.loaded, layer, name)

    def _check(self, names: set[str]) -> list[str]:
        """Note why any of these names may not be used, and return those that may."""
        present = [name for name in NAMES if name in names and any(name in layer.names for layer in self.layers)]
        verdicts = self.loaded.checks.of(self.loaded.example, [*present, "unembed"])
        self.refusals = {name: self.loaded.checks.refusal(verdicts[name]) for name in (*present, "unembed")}
        return [name for name in present if not self.refusals[name]]

    def __repr__(self) -> str:
        return f"Stack({self.loaded.stack_name!r}, {len(self.layers)} layers)"


def names_in(code: CodeType) -> set[str]:
    """Return the attributes and texts that some code names, with those of its inner functions and comprehensions."""
    names = {*code.co_names, *(constant for constant in code.co_consts if isinstance(constant, str))}
    return names.union(*(names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))
