"""Builds the transformers model that computes what a Flax Gemma does, from the Flax model's own configuration."""

from __future__ import annotations

from typing import Any, Literal

import torch
import transformers
from accelerate import init_empty_weights

from mechdx.core.errors import MechdxError, first_line

Version = Literal[2, 3, 4]

_SLIDING, _GLOBAL = "sliding_attention", "full_attention"
_LAYER_TYPES = {"LOCAL_SLIDING": _SLIDING, "GLOBAL": _GLOBAL}


def gemma_version(model: Any) -> Version:
    """Return which Gemma's architecture a Flax module has, or raise if it has none of those that can be copied."""
    library_bases = (cls.__module__ for cls in type(model).__mro__ if cls.__module__.startswith("gemma."))
    nearest = next((base for base in library_bases if base.endswith("._transformer")), None)
    if nearest == "gemma.gm.nn.gemma4._transformer":
        return 4
    if nearest == "gemma.gm.nn._transformer":
        return 3 if model.config.use_qk_norm else 2
    raise MechdxError(
        f"Of Flax modules, mechdx takes the `gemma` library's Gemma 2, 3 and 4, and {type(model).__name__} is none of "
        "them. Gemma 3n and the LoRA and quantization wrappers cannot be copied. Merge a LoRA into the parameters, "
        "and pass the plain model."
    )


def empty_model(model: Any) -> Any:
    """Return the transformers counterpart of a Flax Gemma, with its parameters on the meta device."""
    version = gemma_version(model)
    _refuse_unmatched_settings(model, version)
    settings = _common_settings(model.config)
    settings |= _gemma4_settings(model) if version == 4 else _gemma2_and_3_settings(model.config, version)
    cls = getattr(transformers, f"Gemma{version}ForCausalLM")
    try:
        with init_empty_weights(include_buffers=False):
            module = cls(cls.config_class(**settings))
            if version == 4 and model.config.enable_moe:
                _norm_router_inputs(module)
    except Exception as error:
        raise MechdxError(
            f"{cls.__name__} cannot be built with the configuration of {type(model).__name__} ({first_line(error)})."
        ) from error
    return module


def _layer_types(config: Any) -> list[str]:
    return [_LAYER_TYPES[kind.name] for kind in config.attention_types]


def _common_settings(config: Any) -> dict[str, Any]:
    settings = {
        "vocab_size": config.num_embed,
        "hidden_size": config.embed_dim,
        "intermediate_size": config.hidden_dim,
        "num_hidden_layers": config.num_layers,
        "num_attention_heads": config.num_heads,
        "num_key_value_heads": config.num_kv_heads,
        "head_dim": config.head_dim,
        "layer_types": _layer_types(config),
        "final_logit_softcapping": _as_float(config.final_logit_softcap),
        "dtype": torch.float32,
    }
    if config.sliding_window_size is not None:
        settings["sliding_window"] = config.sliding_window_size
    return settings


def _gemma2_and_3_settings(config: Any, version: Version) -> dict[str, Any]:
    sliding = _rotation(config.local_base_frequency, config.local_scale_factor)
    full = _rotation(config.global_base_frequency, config.global_scale_factor)
    return {
        # Flax multiplies the queries by its scalar, and transformers divides them by the root of its own.
        "query_pre_attn_scalar": round(config.query_pre_attn_scalar() ** -2),
        "attn_logit_softcapping": _as_float(config.attn_logits_soft_cap),
        "rope_parameters": full if version == 2 else {_SLIDING: sliding, _GLOBAL: full},
    }


def _gemma4_settings(model: Any) -> dict[str, Any]:
    config = model.config
    sources = model.bind({}).kv_cache_sharing_patterns
    n_shared = sum(source != layer for layer, source in enumerate(sources))
    settings = {
        "global_head_dim": config.global_key_size or config.head_dim,
        "num_global_key_value_heads": config.num_global_kv_heads,
        "attention_k_eq_v": config.k_eq_v_global,
        "num_kv_shared_layers": n_shared,
        "vocab_size_per_layer_input": config.num_embed,
        "hidden_size_per_layer_input": config.per_layer_input_dim,
        "rope_parameters": {
            _SLIDING: _rotation(config.local_base_frequency, config.local_scale_factor, config.local_rope_proportion),
            _GLOBAL: _rotation(config.global_base_frequency, config.global_scale_factor, config.global_rope_proportion),
        },
    }
    if not config.enable_moe:
        return settings | {"use_double_wide_mlp": config.override_kv_shared_ffw_hidden == 2 * config.hidden_dim}
    return settings | {
        "enable_moe_block": True,
        "intermediate_size": config.moe_dense_hidden_dim,
        "moe_intermediate_size": config.expert_dim,
        "num_experts": config.num_experts,
        "top_k_experts": config.top_k_experts,
    }


def _rotation(base: float, scale: float, proportion: float | None = None) -> dict[str, Any]:
    """Return the `rope_parameters` for positions that are divided by `scale`, in a `proportion` of each head."""
    rotation = {"rope_type": "default", "rope_theta": float(base)}
    if scale != 1:
        rotation |= {"rope_type": "linear", "factor": float(scale)}
    if proportion not in (None, 1):
        rotation |= {"rope_type": "proportional", "partial_rotary_factor": proportion}
    return rotation


def _as_float(cap: float | None) -> float | None:
    return None if cap is None else float(cap)


def _norm_router_inputs(module: Any) -> None:
    """Put the experts' input norm before each router's own.

    The Flax router reads what the experts read, and transformers' reads the residual. Both norm it again, so the first
    norm's scale cannot be folded into the router's weights.
    """
    for layer in module.model.layers:
        experts_norm = type(layer.router.norm)(module.config.hidden_size, eps=module.config.rms_norm_eps)
        layer.router.norm = torch.nn.Sequential(experts_norm, layer.router.norm)


def _refuse_unmatched_settings(model: Any, version: Version) -> None:
    """Raise for a setting that the transformers class lacks. No published Gemma has one.

    The comparison of logits is no substitute: a soft cap or a rotation may differ only on other inputs than its own.
    """
    config = model.config
    unmatched = {
        "`use_post_attn_norm=False`": not config.use_post_attn_norm,
        "`use_post_ffw_norm=False`": not config.use_post_ffw_norm,
        "`attn_logits_soft_cap`": version > 2 and config.attn_logits_soft_cap is not None,
    }
    if version == 2:
        sliding = (config.local_base_frequency, config.local_scale_factor)
        full = (config.global_base_frequency, config.global_scale_factor)
        unmatched["another rotation in its sliding layers than in its global ones"] = sliding != full
    if version == 4:
        unmatched["`qk_norm_with_scale=False`"] = not config.qk_norm_with_scale
        unmatched["a sliding last layer"] = _layer_types(config)[-1] == _SLIDING
    if found := [setting for setting, present in unmatched.items() if present]:
        raise MechdxError(
            f"{type(model).__name__} has {' and '.join(found)}, which transformers' Gemma {version} cannot have."
        )
