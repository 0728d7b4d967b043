"""nnsight's tracer, as a hand-written trace gets it: here, or on a server."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from types import CodeType
from typing import Any

from torch import Tensor

from mechdx.core.errors import CheckFailed, MechdxError
from mechdx.engine.base import evaluating
from mechdx.engine.model import WhiteBoxModel
from mechdx.engine.tracing.inputs import (
    encode,
    is_tokenized,
    refuse_raw_media,
    tokenized_inputs,
    unpadded,
    warn_of_absences,
)
from mechdx.engine.tracing.keywords import forward_keywords, generate_keywords, refuse_unknown
from mechdx.engine.tracing.local_state import LocalState
from mechdx.engine.tracing.order import name_gradient
from mechdx.engine.worker.edits import FRAME
from mechdx.engine.worker.nnsight_compat import (
    InterleavingTracer,
    Invoker,
    OutOfOrderError,
    torch_module,
)

SPAN_IN_INVOKE = "An edit cannot follow a span or a medium among invokes. Trace a list of the cases instead."


class Tracer(InterleavingTracer):  # type: ignore[misc]
    """nnsight's tracer, with our encoding for `invoke` and dropout off while it runs."""

    loaded: WhiteBoxModel
    local: LocalState
    begin: Callable[[CodeType], list[tuple[str, Tensor, int]]]
    """Prepares the names for a body. It returns the list in which they note the values that go back into the model."""
    padding_refusal: str | None
    chat: bool
    generating: bool
    n_new: int
    """The most tokens that the trace may generate."""
    attends_media: bool

    def invoke(self, x: Any = None, *, chat: bool | None = None, **kwargs: Any) -> Any:
        """Add prompts to the trace's batch. They are given as `Patched.trace` takes them."""
        known = generate_keywords if self.generating else forward_keywords
        refuse_unknown("invoke", kwargs, known(self.loaded.module))
        refuse_raw_media(self.attends_media, x, kwargs)
        if x is None or is_tokenized(x):
            tokenized = {**(x or {}), **kwargs}
            warn_of_absences(self.loaded, unpadded(tokenized), self.n_new)
            return Invoker(self, **tokenized_inputs(self.loaded, tokenized))
        batch = encode(self.loaded, x, self.chat if chat is None else chat, self.generating)
        if batch[0].media:
            raise MechdxError("nnsight cannot batch invokes that have media. Trace a list of the cases instead.")
        if any(encoded.sources for encoded in batch):
            raise MechdxError(SPAN_IN_INVOKE)
        warn_of_absences(self.loaded, batch, self.n_new)
        prompts = self.local.prompts
        prompts.update(tuple(encoded.ids) for encoded in batch)
        if self.padding_refusal and len(set(map(len, prompts))) > 1:
            raise CheckFailed(self.padding_refusal)
        inputs = self.loaded.inputs(batch)
        inputs.pop(FRAME, None)
        if self.loaded.edits and any(encoded.reply for encoded in batch):
            raise MechdxError("An edited model takes a forced `response` in `trace`, and not in an invoke.")
        inputs.pop("position_ids", None)  # nnsight counts them once it has padded all the invokes together
        return Invoker(self, **inputs, **kwargs)

    def execute(self, code: CodeType) -> None:
        """Run the trace, and warn of any name that was edited after it had gone back into the model."""
        packed = self.begin(code)
        with self.loaded.live.running_passes(), evaluating(torch_module(self.loaded.root)):
            try:
                InterleavingTracer.execute(self, code)
            except OutOfOrderError as error:
                name_gradient(error, dict(self.local.handed_out.keys()))
                raise
            except PermissionError as error:  # code that travels cannot name our own errors
                if error.errno is not None:
                    raise
                raise MechdxError(f"{error.args[0]}.") from None
        for name in {name for name, alias, version in packed if alias._version != version}:
            warnings.warn(
                f"`{name}` was changed in place after the trace had moved on, which has no effect on the model. "
                "Edit each name before you touch the next.",
                stacklevel=4,
            )


class RemoteTracer(InterleavingTracer):  # type: ignore[misc]
    """On a server, `invoke` has only nnsight's own encoding, which knows no chat template."""

    padding_refusal: str | None
    chat: bool
    keywords: set[str]
    attends_media: bool

    def invoke(self, x: Any = None, *, chat: bool | None = None, **kwargs: Any) -> Any:
        if unknown := kwargs.keys() - self.keywords:
            raise MechdxError(f"`invoke` has no keyword `{min(unknown)}` on this model.")
        refuse_raw_media(self.attends_media, x, kwargs)
        prompts = x if isinstance(x, list) else [x]
        if (self.chat if chat is None else chat) and any(isinstance(prompt, str) for prompt in prompts):
            raise MechdxError("A remote `invoke` cannot apply the chat template. Give it ids, or trace a list instead.")
        if self.padding_refusal:
            raise CheckFailed(self.padding_refusal)
        return Invoker(self, **kwargs) if x is None else Invoker(self, x, **kwargs)
