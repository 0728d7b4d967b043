"""The TransformerLens backend's entry point. It imports nothing heavy until a model is loaded."""

from typing import Any

from mechdx.core.errors import MechdxError, require_extra
from mechdx.core.loading import LoadOptions
from mechdx.core.model import Model

from . import backend


def accepts(model: Any) -> bool:
    return backend.is_lens(model) or backend.accepts(model)


def load(model: Any, options: LoadOptions) -> Model:
    spec = backend.runnable_spec(model, options)
    require_extra("tl", "The TransformerLens backend", "transformer_lens")
    if options.remote:
        raise MechdxError("NDIF runs transformers models. Leave out `remote`, or pass a hub id without `backend`.")
    from .lens import load_lens

    return load_lens(model, options, spec)
