"""A Python function from prompt to reply, as a model."""

import inspect
import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from mechdx.core.case import MEDIA, Case
from mechdx.core.errors import CallFailed, CaseError, message_of
from mechdx.core.reply import Reply
from mechdx.models.base import Capability, Model
from mechdx.models.loading import LoadOptions
from mechdx.models.metering import record_loss
from mechdx.models.protocol import Call

from .cached_model import FAILURES_IN_A_ROW, SEEDS, CachedModel
from .fingerprint import fingerprint

_PARAMETERS = {Capability.LOGPROBS: "logprobs", Capability.TOOL_CALLS: "tools"}
_ABOUT_THE_CASE = (CaseError, ValueError, LookupError, TypeError, ArithmeticError, AttributeError, AssertionError)
"""Errors that no outage raises, and that are worth no probe."""


class FunctionModel(CachedModel):
    """A function `f(prompt)` that returns text or a `Reply`.

    It is given `image`, `audio`, `video`, `temperature`, `seed`, `max_new_tokens`, `response`, `logprobs` and `tools`
    only if it names them.
    """

    backend = "function"

    def __init__(
        self, function: Callable[..., str | Reply], concurrency: int | None = None, cache: bool | str | None = None
    ) -> None:
        super().__init__(concurrency, False if cache is None else cache)
        if cache is True:
            fingerprint(function)
        self._function = function
        self._parameters = set(list(inspect.signature(function).parameters)[1:])
        self.name = getattr(function, "__name__", type(function).__name__)
        self.modalities = frozenset({"text", *self._parameters.intersection(MEDIA)})
        self.prefills = "response" in self._parameters
        self._last_answered: Call | None = None
        self._failures = 0

    def lacks(self, capability: Capability, prove: bool = True) -> str | None:
        parameter = _PARAMETERS.get(capability)
        if capability == Capability.GENERATE or parameter in self._parameters:
            return None
        if parameter is None:
            return "a function gives only its reply"
        return f"a function gives only its reply, unless it has a parameter `{parameter}`"

    def reply(self, case: Case, temperature: float = 0.0, seed: int = 0) -> str:
        return self._run(Call(case, temperature=temperature, seed=seed)).text

    def version(self) -> Any:
        return self.cache if self.cache and isinstance(self.cache, str) else fingerprint(self._function, objects=True)

    def request(self, call: Call) -> Any:
        case = call.case
        version = fingerprint(self._function) if self.cache is True else self.cache
        media = {medium: _identity(medium, getattr(case, medium)) for medium in sorted(case.modalities - {"text"})}
        return [self.name, version, case.prompt, media, float(call.temperature), self._offered(call)]

    def fetch(self, call: Call) -> Reply:
        call = replace(call, seed=call.seed % SEEDS)
        with self.room:
            try:
                reply = self._run(call)
            except _ABOUT_THE_CASE:
                raise
            except Exception:
                self._check_for_outage()
                raise
        self._last_answered = call
        self._failures = 0
        return reply

    def _check_for_outage(self) -> None:
        """Count a failure. After several in a row, record an outage if a call that was answered now fails too."""
        self._failures += 1
        if self._failures >= FAILURES_IN_A_ROW and self._last_answered is not None:
            try:
                self._run(self._last_answered)
            except Exception as error:
                record_loss(f"{self.name} began to fail, even on a call that it had answered ({message_of(error)}).")
            self._last_answered = None

    def _offered(self, call: Call) -> dict[str, Any]:
        """Return those of a call's settings that the function has parameters for."""
        offered = {name: getattr(call, name) for name in ("temperature", "seed", "max_new_tokens")}
        offered |= {"response": call.case.response, "logprobs": call.top, "tools": list(call.tools)}
        return {name: value for name, value in offered.items() if name in self._parameters}

    def _run(self, call: Call) -> Reply:
        case = call.case
        if unseen := case.modalities - self.modalities:
            raise CaseError(f"{self.name} has no parameter named {' or '.join(sorted(unseen))}.")
        with ExitStack() as files:
            media = {slot: _as_given(getattr(case, slot), files) for slot in self._parameters.intersection(MEDIA)}
            reply = self._function(case.prompt, **self._offered(call), **media)
        if not isinstance(reply, str | Reply):
            raise CallFailed(f"{self.name} must return text or a `mechdx.Reply`, and returned {reply!r:.60}.")
        return Reply(reply) if isinstance(reply, str) else reply


def _identity(medium: str, value: Any) -> list[Any]:
    """Return what identifies media in the cache's key.

    A function sees their form as well as their content, and may read a file's name.
    """
    from mechdx.media.images import local_file
    from mechdx.media.items import Altered, items_of

    from .messages import attached, file_hash

    identities = []
    for item in items_of(medium, value):
        if isinstance(item, str | os.PathLike):
            identities.append([os.fspath(item), file_hash(local_file(item, medium))])
        else:
            given = item.given if isinstance(item, Altered) else item
            identities.append([type(given).__name__, attached(medium, item).digest])
    return identities


def _as_given(value: Any, files: ExitStack) -> Any:
    """Return media that an analyzer has changed in the form of those that the user gave: a path stays a path."""
    from PIL import Image

    from mechdx.media.file_bytes import packed
    from mechdx.media.items import Altered, values_of

    if isinstance(value, list) and value and isinstance(value[0], Altered):
        return [_as_given(item, files) for item in value]
    if not isinstance(value, Altered):
        return value
    item = value.item
    given = value.given
    values = values_of(item)
    if isinstance(given, str | os.PathLike):
        data, kind = packed(item)
        path = Path(files.enter_context(TemporaryDirectory()), kind.replace("/", "."))
        path.write_bytes(data)
        return str(path) if isinstance(given, str) else path
    if hasattr(item, "rate") and isinstance(given, tuple | dict):
        return (values, item.rate) if isinstance(given, tuple) else {"array": values, "sampling_rate": item.rate}
    if hasattr(item, "frames") and isinstance(given, list | tuple):
        return [Image.fromarray(frame) if isinstance(given[0], Image.Image) else frame for frame in values]
    if isinstance(given, Image.Image):
        return item
    fractions = values.dtype == np.uint8 and np.asarray(given).dtype.kind == "f" and np.max(given) <= 1
    return values / 255 if fractions else values


def accepts(model: Any) -> bool:
    # Modules and their nnsight wrappers are callable too, but they are not black boxes.
    return callable(model) and not isinstance(model, type) and not hasattr(model, "named_modules")


def load(model: Any, options: LoadOptions) -> Model:
    options.refuse_others("a function", "concurrency", "cache")
    return FunctionModel(model, options.concurrency, options.cache)
