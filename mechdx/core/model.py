"""What every model offers, whatever runs it."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from enum import StrEnum
from typing import TYPE_CHECKING, Any

from mechdx.core.errors import MechdxError

if TYPE_CHECKING:
    from mechdx.engine.patched import Patched


class Capability(StrEnum):
    """Something that a model can give and an analyzer can require."""

    GENERATE = "generate"
    LOGPROBS = "logprobs"
    LOGITS = "logits"
    HIDDEN_STATES = "hidden_states"
    ATTENTION = "attention"
    GRADIENTS = "gradients"
    TOOL_CALLS = "tool_calls"


class Model:
    """A loaded model. Backends subclass it; `mechdx.load` returns it."""

    name: str
    backend: str
    modalities: frozenset[str]
    batch_cases = 64
    """How many text cases an analyzer is given at once."""

    @property
    def capabilities(self) -> frozenset[Capability]:
        return frozenset(capability for capability in Capability if self.lacks(capability) is None)

    def lacks(self, capability: Capability, prove: bool = True) -> str | None:
        """Why the model does not have a capability; None if it does. Without `prove`, nothing is run to find out."""
        return "its backend does not give it"

    def unproved(self, name: str, prove: bool = True) -> str | None:
        """Why an intervention, such as "attention" or "edges", cannot be vouched for; None if it can."""
        return "it is a black box"

    def edited(self, *edits: Any) -> Model:
        """This model with edits made in every trace, generation and analysis. No weight is copied or changed."""
        raise MechdxError(f"{self.name} is a black box, so it cannot be edited. Pass a model with open weights.")

    def inspect(self) -> dict[str, Any]:
        """What `mechdx check` prints."""
        raise MechdxError(f"{self.name} is a black box, so it has no layout to check.")

    def describe(self) -> dict[str, Any]:
        """What a result records about the model that produced it."""
        return {"name": self.name, "backend": self.backend}

    def in_use(self) -> AbstractContextManager[None]:
        """Held around every run. Whatever a backend changes on the way in, it restores on the way out."""
        return nullcontext()

    def patched(self) -> Patched:
        """The model, opened for hand-written traces."""
        raise MechdxError(f"{self.name} is a black box, so it cannot be traced. Pass a model with open weights.")

    def __repr__(self) -> str:
        details = ", ".join(f"{key}={value!r}" for key, value in self.describe().items() if value is not None)
        return f"{type(self).__name__}({details})"
