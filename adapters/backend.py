"""The transformers backend's entry point. It imports nothing heavy until a model is loaded."""

import os
from typing import Any

from mechdx.core.errors import MechdxError, require_extra
from mechdx.core.loading import LoadOptions
from mechdx.core.model import Model


def accepts(model: Any) -> bool:
    ancestors = {f"{cls.__module__.partition('.')[0]}.{cls.__name__}" for cls in type(model).__mro__}
    return isinstance(model, str | os.PathLike) or bool(ancestors & {"torch.Module", "nnsight.Envoy"})


def load(model: Any, options: LoadOptions) -> Model:
    if isinstance(model, str) and model.startswith(("openai:", "gemini:")):
        raise MechdxError(f"This version of mechdx has no backend for API models such as {model!r}.")
    require_extra("local", "Running a model locally", "torch", "transformers", "nnsight", "einops", "jaxtyping")
    from .transformers_model import load_transformers

    return load_transformers(model, options)
