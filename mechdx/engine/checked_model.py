"""A model together with its native-logit checks: what sweeps, captures and generation run on."""

from __future__ import annotations

from mechdx.engine.base import EngineModel
from mechdx.engine.checks import Checks
from mechdx.engine.inputs.encoded import Encoded
from mechdx.engine.inputs.encoding import Encoder
from mechdx.engine.live import Live
from mechdx.engine.worker.types import Spelling
from mechdx.models.base import Capability

_REQUIRED_CHECKS = {
    Capability.HIDDEN_STATES: "resid_pre",
    Capability.ATTENTION: "pattern",
    Capability.GRADIENTS: "gradients",
}


class CheckedModel(EngineModel):
    """An `EngineModel` that has a capability only once the check behind it has passed."""

    def __init__(
        self, *, name: str, backend: str, live: Live, encoder: Encoder, revision: str | None, example: Encoded
    ) -> None:
        super().__init__(name=name, backend=backend, live=live, encoder=encoder, revision=revision, example=example)
        self.checks = Checks(self)

    def choose_spelling(self, clean: Encoded, spellings: list[Spelling]) -> int:
        if clean.media and not self.remote and self.live.opened.tower_outputs:
            self.checks.of(clean, ["resid_pre"])  # the towers' outputs are kept only from the first check on
        return super().choose_spelling(clean, spellings)

    def lacks(self, capability: Capability, prove: bool = True) -> str | None:
        """Return why the model lacks a capability, or None. Proving one takes a few short passes."""
        if capability == Capability.TOOL_CALLS and not self.encoder.prompt_leads_on:
            return "it is no chat model"
        if capability == Capability.TOOL_CALLS:
            return self.tool_use if isinstance(self.tool_use, str) else None
        if capability == Capability.GRADIENTS and not self.layout["gradients"]:
            return "its server runs jobs in a sandbox, which allows no gradients"
        if capability in _REQUIRED_CHECKS:
            return self.check_failure(_REQUIRED_CHECKS[capability], prove)
        return None

    def check_failure(self, name: str, prove: bool = True) -> str | None:
        """Return why the check of this name fails, or None. Without `prove`, nothing is run and nothing fails."""
        if not prove:
            return None
        check = self.checks.of(self.example, [name])[name]
        return None if check.passed else f"the native-logit check of {check}"
