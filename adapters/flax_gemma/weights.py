"""Carries a Flax Gemma's parameters into the transformers model. Each is carried, known to be idle, or refused."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from einops import EinopsError, rearrange
from torch import Tensor

from mechdx.core.errors import MechdxError
from mechdx.core.formatting import abridged_list

Weights = Iterator[tuple[str, Tensor]]
"""Tensors, under their names in the transformers model."""

_TOWERS = ("vision_encoder/", "audio_encoder/", "embedder/mm_", "embedder/audio_")
_LAYER_NORMS = {
    "input_layernorm": "pre_attention_norm",
    "post_attention_layernorm": "post_attention_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
_MIXTURE_NORMS = {
    "pre_feedforward_layernorm": "pre_ffw2_norm",
    "post_feedforward_layernorm_1": "post_ffw2_norm",
    "post_feedforward_layernorm_2": "post_ffw1_norm",
}


def is_tower(path: str) -> bool:
    """Return whether a parameter, such as "embedder/mm_input_projection/w", serves images or audio alone."""
    return path.startswith(_TOWERS)


def fill(module: Any, config: Any, params: dict[str, Tensor]) -> None:
    """Give an empty transformers model its weights.

    Args:
        module: What `empty_model` returned.
        config: The Flax model's configuration.
        params: The text model's parameters by path. They are taken out one by one, so that none is held twice.
    """
    weights = {
        name: weight.clone(memory_format=torch.contiguous_format)
        for name, weight in _model_weights(module, config, _Scope(params))
    }
    if params:
        raise MechdxError(
            f"`params` has entries that the model does not use: {abridged_list(sorted(params))}. They may be another "
            "model's, or a LoRA's that has not been merged."
        )
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"]
    for name, empty in module.state_dict().items():
        if name not in weights or weights[name].shape != empty.shape:
            given = list(weights[name].shape) if name in weights else "nothing"
            raise MechdxError(
                f"`params` gives {given} for {name}, where {type(module).__name__} has {list(empty.shape)} for this "
                "configuration. They may be another model's."
            )
    module.load_state_dict(weights, assign=True)
    module.tie_weights()


class _Scope:
    """The parameters under one path."""

    def __init__(self, params: dict[str, Tensor], prefix: str = "") -> None:
        self._params = params
        self._prefix = prefix

    def __truediv__(self, name: str) -> _Scope:
        return _Scope(self._params, f"{self._prefix}{name}/")

    def __contains__(self, name: str) -> bool:
        return self._find(name) is not None

    def take(self, name: str, pattern: str = "... -> ...", **sizes: int) -> Tensor:
        """Remove a parameter, and return it with its axes rearranged."""
        path = self._find(name)
        if path is None:
            raise MechdxError(f"`params` lacks {self._prefix}{name}. They may be another model's.")
        weight = self._params.pop(path)
        try:
            return rearrange(weight, pattern, **sizes)
        except EinopsError as error:
            raise MechdxError(
                f"{path} has the shape {list(weight.shape)}, which does not fit the axes "
                f"{pattern.partition(' ->')[0]!r}."
            ) from error

    def discard(self, *names: str) -> None:
        """Remove parameters that have no effect on the Flax model, if they are there."""
        for path in filter(None, map(self._find, names)):
            del self._params[path]

    def _find(self, name: str) -> str | None:
        """Return a parameter's path. A matrix is stored under its name, or under "w" below it."""
        path = self._prefix + name
        return next((found for found in (path, f"{path}/w") if found in self._params), None)


def _model_weights(module: Any, config: Any, params: _Scope) -> Weights:
    embedder = params / "embedder"
    yield "model.embed_tokens.weight", embedder.take("input_embedding")
    if getattr(config, "per_layer_input_dim", 0):
        yield (
            "model.embed_tokens_per_layer.weight",
            embedder.take("per_layer_embeddings", "vocab layer d -> vocab (layer d)"),
        )
        yield (
            "model.per_layer_model_projection.weight",
            embedder.take("per_layer_model_projection", "model layer d -> (layer d) model"),
        )
        yield from _norms(embedder, {"model.per_layer_projection_norm": "per_layer_projection_norm"})
    for index, layer in enumerate(module.model.layers):
        for name, weight in _layer_weights(layer, config, params / f"layer_{index}"):
            yield f"model.layers.{index}.{name}", weight
    yield from _norms(params, {"model.norm": "final_norm"})


def _layer_weights(layer: Any, config: Any, params: _Scope) -> Weights:
    yield from _norms(params, _LAYER_NORMS)
    for name, weight in _attention_weights(layer.self_attn, params / "attn"):
        yield f"self_attn.{name}", weight
    if getattr(config, "enable_moe", False):
        yield from _mlp_weights(config, params / "mlp2")
        yield from _expert_weights(params)
    else:
        yield from _norms(params, {"pre_feedforward_layernorm": "pre_ffw_norm"})
        yield from _mlp_weights(config, params / "mlp")
    if getattr(config, "per_layer_input_dim", 0):
        yield "per_layer_input_gate.weight", params.take("per_layer_input_gate", "model d -> d model")
        yield "per_layer_projection.weight", params.take("per_layer_projection", "d model -> model d")
        yield from _norms(params, {"post_per_layer_input_norm": "post_per_layer_input_norm"})
    if hasattr(layer, "layer_scalar"):
        yield "layer_scalar", params.take("skip_scale")


def _attention_weights(attention: Any, params: _Scope) -> Weights:
    one, stacked = "head model d -> (head d) model", "part head model d -> part (head d) model"
    yield "o_proj.weight", params.take("attn_vec_einsum", "head d model -> model (head d)")
    if "qkv_einsum" in params:
        yield from _parts(params.take("qkv_einsum", stacked, part=3), "q_proj", "k_proj", "v_proj")
    else:
        yield "q_proj.weight", params.take("q_einsum", one)
        if getattr(attention, "is_kv_shared_layer", False):
            params.discard("kv_einsum", "k_einsum", "key_norm/scale")  # Flax computes with them, and drops the result
        elif attention.v_proj is None:
            yield "k_proj.weight", params.take("k_einsum", one)
        else:
            yield from _parts(params.take("kv_einsum", stacked, part=2), "k_proj", "v_proj")
    for name, flax_name in (("q_norm", "query_norm"), ("k_norm", "key_norm")):
        if hasattr(attention, name):
            in_gemma3 = f"_{flax_name}/scale" in params
            yield from _norms(params, {name: f"_{flax_name}" if in_gemma3 else flax_name})


def _mlp_weights(config: Any, params: _Scope) -> Weights:
    axes = "part neuron model" if getattr(config, "transpose_gating_einsum", True) else "part model neuron"
    gating = params.take("gating_einsum", f"{axes} -> part neuron model", part=2)
    yield from _parts(gating, "mlp.gate_proj", "mlp.up_proj")
    yield "mlp.down_proj.weight", params.take("linear", "neuron model -> model neuron")


def _expert_weights(params: _Scope) -> Weights:
    yield from _norms(params, _MIXTURE_NORMS)
    input_scale = params.take("pre_ffw_norm/scale")
    yield "pre_feedforward_layernorm_2.weight", input_scale
    yield "router.norm.0.weight", input_scale
    experts = params / "mlp"
    yield "router.scale", experts.take("router_scale")
    yield "router.per_expert_scale", experts.take("per_expert_scale")
    yield "router.proj.weight", experts.take("router_logits", "model expert -> expert model")
    yield (
        "experts.gate_up_proj",
        experts.take("gating_einsum", "expert part neuron model -> expert (part neuron) model"),
    )
    yield "experts.down_proj", experts.take("linear", "expert neuron model -> expert model neuron")


def _norms(params: _Scope, flax_names: Mapping[str, str]) -> Weights:
    for name, flax_name in flax_names.items():
        yield f"{name}.weight", params.take(f"{flax_name}/scale")


def _parts(stacked: Tensor, *names: str) -> Weights:
    for name, weight in zip(names, stacked, strict=True):
        yield f"{name}.weight", weight
