"""The JAX backend's entry point. It imports nothing heavy until a model is loaded."""

from dataclasses import replace
from typing import Any

from mechdx.core.errors import MechdxError, require_extra
from mechdx.models.base import Model
from mechdx.models.loading import LoadOptions

from . import backend


def accepts(model: Any) -> bool:
    """Return whether `model` is a Flax module, or something to which `backend="jax"` deserves an answer."""
    return _is_flax(model) or backend.accepts(model)


def prefers(model: Any, options: LoadOptions) -> bool:
    """Return whether `model` is a Flax module. One is callable, so it would otherwise be taken for a function."""
    return _is_flax(model)


def load(model: Any, options: LoadOptions) -> Model:
    """Load a Flax model of DeepMind's `gemma` library, by copying its parameters into a transformers model."""
    require_extra("jax", "The JAX backend, on Python 3.12 or later,", "gemma", "flax", "torch", "nnsight", "accelerate")
    if not _is_flax(model):
        raise MechdxError(
            "The JAX backend takes a Flax model of the `gemma` library, as in `load(gm.nn.Gemma4_E2B(), params=params, "
            "tokenizer=tokenizer)`. For a name, a folder or a torch model, leave `backend` out."
        )
    if isinstance(model, tuple):
        if options.params is not None:
            raise MechdxError("The parameters were given twice: beside the model, and as `params`.")
        model, options = model[0], replace(options, params=model[1])
    from .flax_gemma.model import load_flax

    return load_flax(model, options)


def _is_flax(model: Any) -> bool:
    """Return whether `model` is a Flax module, alone or paired with its parameters."""
    module = model[0] if isinstance(model, tuple) and len(model) == 2 else model
    return "flax.Module" in backend.base_classes(module)
