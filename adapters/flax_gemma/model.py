"""A Flax Gemma as a white-box model: a copy in the transformers class, which has to reproduce the JAX logits."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Float, Int
from torch import Tensor

from mechdx.core.errors import CheckFailed, MechdxError, first_line
from mechdx.engine.devices import full_float32
from mechdx.engine.live import Live, Opened
from mechdx.engine.model import WhiteBoxModel
from mechdx.engine.worker.sweep.run import difference
from mechdx.engine.worker.types import ModelInputs, Verdict
from mechdx.engine.worker.verdicts import compare, out_of_memory
from mechdx.models.loading import LoadOptions

from .. import hub
from ..conversion import COMPARED_POSITIONS, last_logits, reference_ids
from ..transformers_model import describe_module, open_module
from .architecture import empty_model, gemma_version
from .tokenizer import end_tokens, is_library_tokenizer, tokenizer_for
from .weights import fill, is_tower

TOLERANCE = 1e-4
"""How far the copy's logits may be from JAX's in float32, relative to the largest."""

_TOWERS_CAVEAT = "Only the text model was copied from JAX. The parameters of its image or audio towers were left out."
_CHAT_CAVEAT = (
    "Flax parameters do not say whether they are instruction-tuned. They were taken to be, so questions are put in "
    "Gemma's chat format. For a pretrained checkpoint, load with `chat=False`."
)


class FlaxCopy(WhiteBoxModel):
    """A white-box model that runs a copy of a Flax model's parameters, as they were at `load`.

    Args:
        rounding: How far the copy's logits were from JAX's, on its device and in its dtype, when it was made.
        caveats: What every result says of the copy.
        **parts: The arguments of `WhiteBoxModel`.
    """

    def __init__(self, *, rounding: float, caveats: tuple[str, ...], **parts: Any) -> None:
        WhiteBoxModel.__init__(self, backend="jax", **parts)
        self._rounding = rounding
        self.caveats = caveats

    def check_forward(self, probe: ModelInputs, tolerance: float) -> dict[str, Verdict]:
        """Also compare the copy, as it is now, with the JAX logits."""
        assert self.live.opened.reference is not None
        ids, expected = self.live.opened.reference
        allowed = max(tolerance, 2 * self._rounding) if self.half else tolerance  # JAX's logits are in float32
        with self.in_use():
            gap = difference(last_logits(self.module, ids), expected)
        verdict = compare(gap, allowed, "the copy in PyTorch", "the JAX model's logits")
        verdict["tolerance"] = allowed
        if not verdict["passed"]:
            verdict["advice"] = "If you changed `model.module`, pass that to `load`"
        return {"JAX": verdict, **WhiteBoxModel.check_forward(self, probe, tolerance)}


def load_flax(model: Any, options: LoadOptions) -> FlaxCopy:
    """Return a white-box model of a Flax Gemma. Its parameters are `options.params`, or those that it is bound to."""
    options.refuse_others("a Flax model", "params", "device", "dtype", "tokenizer", "chat", "thinking")
    gemma_version(model)
    name = type(model).__name__
    model, all_params = _unbind(model, options.params)
    params = {path: value for path, value in all_params.items() if not is_tower(path)}
    device, dtype = _placement(options, params)
    with hub.quiet():
        module = empty_model(model)
        tokenizer = tokenizer_for(model, module.config, options)
        fill(module, model.config, {path: _as_tensor(path, value) for path, value in params.items()})
    module.eval()
    module.generation_config.eos_token_id = end_tokens(tokenizer) or tokenizer.eos_token_id

    ids = reference_ids(module.config, tokenizer)
    if ids.max() >= module.config.vocab_size:
        raise MechdxError(
            f"The tokenizer gives the id {int(ids.max())}, and {name} has only {module.config.vocab_size} embeddings. "
            "Pass the model's own tokenizer."
        )
    expected = _jax_logits(model, params, ids)
    with full_float32():
        gap = float(difference(last_logits(module, ids), expected))
        if not gap <= TOLERANCE:
            raise CheckFailed(
                f"Refused {name}: its copy in {type(module).__name__} does not reproduce the JAX logits. They differ "
                f"by {gap:.1e} of the largest, and {TOLERANCE:.0e} is allowed. {_likely_cause(module, ids, gap)}"
            )
        _move(module, device, dtype)
        rounding = float(difference(last_logits(module, ids), expected))

    parts = describe_module(module, name, tokenizer, options, None)
    options = replace(options, params=None)  # `open_copy` would keep them alive

    def open_copy(root: Any) -> Opened:
        return replace(open_module(module, None, root, parts, options), reference=(ids, expected))

    caveats = []
    if len(params) < len(all_params):
        caveats.append(_TOWERS_CAVEAT)
    if is_library_tokenizer(options.tokenizer) and tokenizer.chat_template and options.chat is None:
        caveats.append(_CHAT_CAVEAT)
    return FlaxCopy(live=Live(open_copy, [module]), rounding=rounding, caveats=tuple(caveats), **parts)


def _unbind(model: Any, params: Any) -> tuple[Any, dict[str, Any]]:
    """Return the model without parameters, and the parameters by path, such as "layer_0/mlp/linear"."""
    if model.scope is not None:
        if params is not None:
            raise MechdxError("The parameters were given twice: the model is bound to some, and `params` has others.")
        model, params = model.unbind()
    if params is None:
        raise MechdxError(f"{type(model).__name__} holds no parameters. Pass them: `load(model, params=params, ...)`.")
    if not isinstance(params, Mapping):
        raise MechdxError(
            f"`params` takes the nested dict that `gm.ckpts.load_params` returns; got a {type(params).__name__}."
        )
    return model, flatten_dict(params.get("params", params), sep="/")


def _as_tensor(path: str, value: Any) -> Tensor:
    """Return a parameter in float32, in memory of its own."""
    if not isinstance(value, jax.Array | np.ndarray):
        raise MechdxError(f"{path} in `params` is a {type(value).__name__}, and has to be an array.")
    if not jnp.issubdtype(value.dtype, jnp.floating):
        raise MechdxError(f"{path} in `params` is {value.dtype}. Quantized parameters cannot be copied.")
    return torch.from_numpy(np.array(value, dtype=np.float32))


def _jax_logits(
    model: Any, params: Mapping[str, Any], ids: Int[Tensor, "1 position"]
) -> Float[Tensor, "1 compared vocab"]:
    """Return the Flax model's own last logits, in full float32: rounding to 16 bits would hide a wrong copy."""
    every_position = model.clone(return_last_only=False)

    def forward(params: Mapping[str, Any], tokens: Any) -> Any:
        widened = unflatten_dict({path: value.astype(jnp.float32) for path, value in params.items()}, sep="/")
        return every_position.apply({"params": widened}, tokens=tokens).logits[:, -COMPARED_POSITIONS:]

    try:
        with jax.default_matmul_precision("highest"):
            return torch.from_numpy(np.array(jax.jit(forward)(params, ids.int().numpy()), dtype=np.float32))
    except Exception as error:
        if out_of_memory(error):
            raise
        raise MechdxError(
            f"{type(model).__name__} fails in JAX with these parameters, so a copy cannot be checked "
            f"({first_line(error)})."
        ) from error


def _likely_cause(module: Any, ids: Int[Tensor, "1 position"], gap: float) -> str:
    """Return why a copy's logits are `gap` from JAX's. This spoils the copy, whose weights it changes."""
    if not math.isfinite(gap):
        return "Some logits are not finite."
    before = last_logits(module, ids)
    for values in (*module.parameters(), *module.buffers()):
        values.data.nextafter_(torch.tensor(math.inf))
    noise = float(difference(last_logits(module, ids), before))
    if 10 * noise < gap:
        return "The model may have code or a setting that the transformers class lacks."
    return (
        f"The model amplifies rounding: changing the last bit of its weights moves the logits by {noise:.1e}. "
        "Deep models with random parameters do that."
    )


def _placement(options: LoadOptions, params: Mapping[str, Any]) -> tuple[torch.device, torch.dtype]:
    """Return the copy's device and dtype. The defaults are a checkpoint's: float32 on a CPU, else the parameters'."""
    device = hub.parse_device(options.device)
    if device == "auto":
        raise MechdxError("The copy of a Flax model lies on one device. Name it, or leave `device` out.")
    dtype: Any = hub.parse_dtype(options.dtype) or (torch.float32 if device.type == "cpu" else "auto")
    if dtype == "auto":
        dtype = hub.parse_dtype(getattr(params.get("embedder/input_embedding"), "dtype", "float32"))
    return device, dtype


def _move(module: Any, device: torch.device, dtype: torch.dtype) -> None:
    """Move the model, and cast its parameters alone: `module.to(dtype)` would round the rotary frequencies too."""
    for parameter in module.parameters():
        parameter.data = parameter.data.to(dtype)
    module.config.dtype = dtype
    module.to(device)
