"""A Python function from prompt to reply, as a model."""

import inspect
from collections.abc import Callable
from typing import Any

from mechdx.core.case import MEDIA, Case
from mechdx.core.errors import CaseError
from mechdx.core.loading import LoadOptions
from mechdx.core.model import Capability, Model


class FunctionModel(Model):
    """`f(prompt) -> str`. It is given `image`, `audio`, `video`, `temperature` and `seed` only if it names them."""

    backend = "function"

    def __init__(self, function: Callable[..., str]) -> None:
        self._function = function
        self._named = set(inspect.signature(function).parameters)
        self.name = getattr(function, "__name__", type(function).__name__)
        self.modalities = frozenset({"text", *self._named.intersection(MEDIA)})

    def lacks(self, capability: Capability, prove: bool = True) -> str | None:
        return None if capability == Capability.GENERATE else "a function gives only its reply"

    def reply(self, case: Case, temperature: float = 0.0, seed: int = 0) -> str:
        if unseen := case.modalities - self.modalities:
            raise CaseError(f"{self.name} has no parameter named {' or '.join(sorted(unseen))}.")
        offered = {"temperature": temperature, "seed": seed, **{slot: getattr(case, slot) for slot in MEDIA}}
        reply = self._function(case.prompt, **{name: offered[name] for name in offered.keys() & self._named})
        if not isinstance(reply, str):
            raise CaseError(f"{self.name} must return text, and returned {reply!r:.60}.")
        return reply


def accepts(model: Any) -> bool:
    # Modules and their nnsight wrappers are callable too, but they are not black boxes.
    return callable(model) and not isinstance(model, type) and not hasattr(model, "named_modules")


def load(model: Any, options: LoadOptions) -> Model:
    options.refuse_others("a function")
    return FunctionModel(model)
