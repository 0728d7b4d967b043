"""The transformers backend's entry point. It imports nothing heavy until a model is loaded."""

import os
from typing import Any

from mechdx.core.errors import MechdxError, require_extra
from mechdx.core.loading import LoadOptions
from mechdx.core.model import Model
from mechdx.core.specs import find_spec


def accepts(model: Any) -> bool:
    ancestors = {f"{cls.__module__.partition('.')[0]}.{cls.__name__}" for cls in type(model).__mro__}
    return isinstance(model, str | os.PathLike) or bool(ancestors & {"torch.Module", "nnsight.Envoy"})


def load(model: Any, options: LoadOptions) -> Model:
    if isinstance(model, str) and model.startswith(("openai:", "gemini:")):
        raise MechdxError(f"This version of mechdx has no backend for API models such as {model!r}.")
    spec = find_spec(model)
    if spec is not None and spec.runs == "api":
        raise MechdxError(
            f"{spec.key} is served only through an API, and this version of mechdx has no backend for that."
        )
    if spec is not None and spec.runs == "endpoint":
        raise MechdxError(
            f"{spec.key} is meant to be served behind an endpoint, which gives black-box analyzers only. "
            f"For its internals, load {spec.key.removesuffix('-fp8')!r}."
        )
    if spec is not None and spec.runs == "remote code" and not options.trust_remote_code:
        raise MechdxError(f"{spec.key} runs code from {spec.repo}. If you trust it, pass trust_remote_code=True.")
    require_extra("local", "Running a model locally", "torch", "transformers", "nnsight", "einops", "jaxtyping")
    from .transformers_model import load_transformers

    return load_transformers(model, options, spec)
