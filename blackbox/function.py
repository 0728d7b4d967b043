"""A Python function from prompt to reply, as a model."""

import inspect
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from mechdx.core.analyzer import Journal
from mechdx.core.case import MEDIA, Case
from mechdx.core.errors import CallFailed, CaseError
from mechdx.core.loading import LoadOptions
from mechdx.core.model import Capability, Model
from mechdx.core.reply import Call, Reply

_PARAMETERS = {Capability.LOGPROBS: "logprobs", Capability.TOOL_CALLS: "tools"}


class FunctionModel(Model):
    """`f(prompt)` returns text or a `Reply`. It is given `image`, `audio`, `video`, `temperature`, `seed`,
    `max_new_tokens`, `response`, `logprobs` and `tools` only if it names them.
    """

    backend = "function"

    def __init__(self, function: Callable[..., str | Reply]) -> None:
        self._function = function
        self._named = set(list(inspect.signature(function).parameters)[1:])
        self.name = getattr(function, "__name__", type(function).__name__)
        self.modalities = frozenset({"text", *self._named.intersection(MEDIA)})
        self.prefills = "response" in self._named

    def lacks(self, capability: Capability, prove: bool = True) -> str | None:
        parameter = _PARAMETERS.get(capability)
        if capability == Capability.GENERATE or parameter in self._named:
            return None
        return "a function gives only its reply" + f", unless it has a parameter `{parameter}`" * bool(parameter)

    def reply(self, case: Case, temperature: float = 0.0, seed: int = 0) -> str:
        return self._run(Call(case, temperature=temperature, seed=seed)).text

    def answer(self, calls: Sequence[Call], journal: Journal) -> list[Reply | Exception]:
        return [self._run(replace(call, seed=call.seed % 2**31)) for call in calls]

    def _run(self, call: Call) -> Reply:
        case = call.case
        if unseen := case.modalities - self.modalities:
            raise CaseError(f"{self.name} has no parameter named {' or '.join(sorted(unseen))}.")
        offered = {name: getattr(call, name) for name in ("temperature", "seed", "max_new_tokens")}
        offered |= {"response": case.response, "logprobs": call.top, "tools": list(call.tools)}
        with ExitStack() as files:
            offered |= {slot: _as_given(getattr(case, slot), files) for slot in MEDIA}
            reply = self._function(case.prompt, **{name: offered[name] for name in offered.keys() & self._named})
        if not isinstance(reply, str | Reply):
            raise CallFailed(f"{self.name} must return text or a `mechdx.Reply`, and returned {reply!r:.60}.")
        return Reply(reply) if isinstance(reply, str) else reply


def _as_given(value: Any, files: ExitStack) -> Any:
    """Media that an analyzer has changed, in the form of those that the user gave: a path stays a path."""
    from PIL import Image

    from mechdx.readers.media import Altered, values_of
    from mechdx.readers.packing import packed

    if isinstance(value, list) and value and isinstance(value[0], Altered):
        return [_as_given(item, files) for item in value]
    if not isinstance(value, Altered):
        return value
    item, given, values = value.item, value.given, values_of(value.item)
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
    options.refuse_others("a function")
    return FunctionModel(model)
