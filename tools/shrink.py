"""Tiny random models of transformers' architectures, built from their real classes with no download."""

import copy
import dataclasses
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from transformers import CONFIG_MAPPING, PreTrainedConfig, PreTrainedModel
from transformers.models.auto import modeling_auto as auto

from tools import stack_sizes

TABLES = {
    "causal": auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "masked": auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "seq2seq": auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "image": auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
}
LAYERS, WIDTH, HEAD, VOCAB, CONTEXT, WINDOW = 4, 64, 16, 512, 128, 5
STD = 0.2
MAX_PARAMETERS = 30_000_000

DEPTH = "num_hidden_layers num_layers n_layer n_layers depth conf_num_hidden_layers"
# A size, and the config fields that are cut down to it when their default is a larger integer.
_SIZES = {
    1: """n_group topk_group n_groups first_k_dense_replace num_dense_layers num_kv_shared_layers""",
    2: """num_key_value_heads swa_num_key_value_heads num_experts_per_tok moe_k moe_topk o_groups zero_expert_num
        index_n_heads linear_num_key_heads max_window_layers index_topk_blocks index_block_size heads_per_ngram""",
    4: f"""{DEPTH} num_attention_heads n_head n_heads num_heads attention_heads swa_num_attention_heads
        linear_num_heads linear_num_value_heads num_experts num_local_experts n_routed_experts moe_num_experts""",
    WINDOW: """sliding_window sliding_window_size window_size attention_window_size attention_chunk_size
        local_attention_window_len keep_window_size index_topk""",
    8: """qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_n_heads mamba_num_heads state_size ssm_state_size
        mamba_d_state chunk_size mamba_chunk_size laurel_rank adapter_rank hc_lowrank local_attention""",
    HEAD: """head_dim v_head_dim swa_head_dim dim_head kv_channels index_head_dim linear_head_dim mamba_head_dim
        linear_key_head_dim linear_value_head_dim query_pre_attn_scalar hidden_size_per_layer_input""",
    32: """q_lora_rank kv_lora_rank o_lora_rank router_hidden_size moe_intermediate_size expert_ffn_hidden_size
        shared_expert_intermediate_size shared_experts_intermediate_size shared_intermediate_size
        moe_shared_expert_intermediate_size block_multiple_of""",
    WIDTH: """hidden_size d_model n_embd hidden_size_global out_hidden_size text_hidden_size output_proj_dims
        mm_embed_dim adapter_in_dim adapter_out_dim adapter_input_size output_channels dim_model_base
        downsample_hidden_size ext_pw_out_channel depthwise_separable_out_channel nemo_conv_channels""",
    96: """intermediate_size intermediate_size_mlp dense_intermediate_size ffn_dim ffn_hidden_size dff dim_ff mlp_dim
        feed_forward_size""",
    CONTEXT: """max_position_embeddings original_max_position_embeddings n_positions n_ctx max_seq_len context_length
        mamba_d_ssm""",
    VOCAB: """vocab_size vocab_size_per_layer_input unpadded_vocab_size encoder_hash_byte_group_vocab
        ngram_vocab_size_base""",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}
# Lists with one entry a layer. The tiny model keeps the entries of a few layers that show every combination.
PER_LAYER = """layer_types mlp_layer_types layers_block_type indexer_types no_rope_layers layer_rope_theta
    activation_sparsity_pattern""".split()  # noqa: SIM905

_SLIDING = ["sliding_attention", "full_attention"] * 2
_HYBRID = ["linear_attention", "full_attention"] * 2
_SHARED_BLOCK = ["linear_attention", "hybrid"] * 2
_SLIDING_LATENT = {"num_attention_heads": 2, "num_key_value_heads": 2, "q_lora_rank": 32, "kv_lora_rank": 32}
_SLIDING_LATENT |= {"head_dim": HEAD, "qk_nope_head_dim": 8, "v_head_dim": HEAD}
_WINDOWED = {"use_sliding_window": True, "sliding_window": WINDOW, "layer_types": _SLIDING}
_DENSE_FIRST = ["dense", "sparse", "sparse", "sparse"]
_EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2}
_GEMMA4 = {"global_head_dim": 2 * HEAD, "layer_types": _SLIDING, "num_kv_shared_layers": 2}
# What field names cannot tell, by the model type (failing that, the class name) of a config or sub-config: fields that
# must agree with each other, that have no usable default, or whose default leaves out a kind of layer.
OVERRIDES: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "bloom": {"n_layer": LAYERS},
    "blt": {"use_cache": False},  # its cache cannot be built from its composite config
    "cohere2_moe": {"mlp_layer_types": _DENSE_FIRST},
    "cohere_compass_text": {
        "layer_types": _SLIDING,
        "rope_parameters": {
            kind: {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]} for kind in _SLIDING[:2]
        },
    },
    "DbrxAttentionConfig": {"rope_theta": 1e4, "clip_qkv": 8.0},
    "DbrxFFNConfig": {"moe_top_k": 2},
    "deepseek_v2": {**_EXPERTS, "first_k_dense_replace": 1},
    "deepseek_v4": {
        "compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 4},
        "partial_rotary_factor": 0.5,
    },
    "dots1": {**_EXPERTS, "n_shared_experts": 1, "first_k_dense_replace": 1, "layer_types": _SLIDING},
    "dots3_note_text": {"sliding_window": WINDOW} | {f"swa_{name}": size for name, size in _SLIDING_LATENT.items()},
    "flint": {"mlp_only_layers": [0]},
    "gemma3n_text": {"layer_types": _SLIDING, "num_kv_shared_layers": 2},
    "gemma4_text": {
        **_GEMMA4,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 32,
    },
    "gemma4_unified_text": _GEMMA4,
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": _HYBRID},
    "hrm_text": {"num_hidden_layers": 2, "L_cycles": 1},
    "hunyuan_v1_dense": {"head_dim": HEAD},
    "hunyuan_v1_moe": {"head_dim": HEAD, "num_experts": 4, "moe_topk": 2},
    "inkling_text": {"mlp_layer_types": _DENSE_FIRST},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "expert_layer_period": 3},
    "laguna": {"layer_types": _SLIDING},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "llama4_text": {"interleave_moe_layer_step": 2},
    "longcat_flash": {"head_dim": 8, "num_layers": 2},
    "mamba2": {"num_heads": 8},
    "mellum": {"layer_types": _SLIDING, "mlp_layer_types": _DENSE_FIRST},
    "minimax_m3_vl_text": {
        "layer_types": ["full_attention", "minimax_m3_sparse"] * 2,
        "mlp_layer_types": _DENSE_FIRST,
    },
    "ministral": {"head_dim": HEAD, "layer_types": _SLIDING},
    "nemotron": {"num_key_value_heads": 2},
    "phi3": {"sliding_window": WINDOW},
    "phimoe": {"sliding_window": WINDOW},
    "qwen2": _WINDOWED,
    "qwen2_moe": {**_WINDOWED, "mlp_only_layers": [0]},
    "qwen3": _WINDOWED,
    "qwen3_moe": {"mlp_only_layers": [0]},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": HEAD,
        "indexer_budget": 4,
        "indexer_compress_ratio": 2,
        "ple_layer_ids": [1],
        "eos_token_id": 2,
    },
    "reformer": {"is_decoder": True, "axial_pos_embds_dim": (32, 32)},
    "smollm3": _WINDOWED,
    "starcoder2": {"sliding_window": WINDOW},
    "xlstm": {"hidden_size": 128},
    "zamba": {"layers_block_type": _SHARED_BLOCK},
    "zamba2": {"layers_block_type": _SHARED_BLOCK},
    "zaya": {"layer_types": ["hybrid_sliding", "hybrid"] * 2, "sliding_window": WINDOW},
}
# Types that transformers' tables and configs do not tell apart from decoder-only models.
_NOT_DECODER_ONLY = {
    "xlnet": "permutation language model",
    "bert-generation": "encoder with an optional causal head",
    "cpmant": "prefix language model that attends both ways over its input",
}


def architectures(table: str = "causal") -> list[str]:
    """Every model type in one of the `TABLES`."""
    return list(TABLES[table])


def class_names(model_type: str, table: str) -> list[str]:
    """The classes that a table has for a model type. A few types have several."""
    entry = TABLES[table][model_type]
    return [entry] if isinstance(entry, str) else list(entry)


def out_of_scope(model_type: str, table: str = "causal") -> str | None:
    """Why this type is not the kind of model that its table stands for, or None if it is."""
    config = CONFIG_MAPPING[model_type]
    defaults = _defaults(config)
    if table != "causal":
        is_decoder_only = table == "seq2seq" and "text_config" in config.sub_configs
        return "decoder-only model with an audio tower" if is_decoder_only else None
    if model_type in _NOT_DECODER_ONLY:
        return _NOT_DECODER_ONLY[model_type]
    if model_type.endswith("_assistant"):
        return "speculative-decoding assistant head"
    if defaults.get("is_encoder_decoder") or "decoder_layers" in defaults or "text_encoder" in config.sub_configs:
        return "decoder half of an encoder-decoder"
    # Reformer has a masked head too, but was published as a causal model.
    if model_type in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and model_type != "reformer":
        return "encoder with an optional causal head"
    return None


def build(model_type: str, table: str = "causal", class_name: str | None = None) -> PreTrainedModel:
    """A tiny seeded float32 model in eval mode. Raises a one-line RuntimeError unless it builds and runs."""
    class_name = class_name or class_names(model_type, table)[0]
    stage = "config"
    try:
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            if table == "causal":
                config = _shrink(CONFIG_MAPPING[model_type], SIZES, OVERRIDES)
                make = transformers.AutoModelForCausalLM.from_config
            else:
                config = _stack_config(model_type, table)
                make = getattr(transformers, class_name)._from_config
            stage = "construction"
            model = _construct(make, config)
            stage = "forward pass"
            _check(model, table)
    except Exception as error:
        cause = " ".join(str(error).split())[:200]
        raise RuntimeError(f"{model_type}: {stage} failed: {type(error).__name__}: {cause}") from error
    return model


def picture(seed: int) -> Image.Image:
    """Squares of random colours. Finer noise would look alike to every model that averages over it."""
    colours = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), dtype=np.uint8)
    return Image.fromarray(colours).resize((stack_sizes.PICTURE,) * 2, Image.Resampling.NEAREST)


def image_processor(config: PreTrainedConfig) -> Any:
    """A processor that gives a tiny image classifier what it takes."""
    side = config.image_size if config.model_type == "levit" else stack_sizes.PICTURE
    if config.model_type == "siglip2":
        return transformers.Siglip2ImageProcessor(patch_size=config.vision_config.patch_size, max_num_patches=4)
    if config.model_type == "imagegpt":
        colours = torch.rand(VOCAB - 1, 3, generator=torch.Generator().manual_seed(0)) * 2 - 1
        return transformers.ImageGPTImageProcessor(clusters=colours.tolist(), size={"height": 3, "width": 3})
    return transformers.ViTImageProcessor(size={"height": side, "width": side})


def _stack_config(model_type: str, table: str) -> PreTrainedConfig:
    sizes = SIZES | stack_sizes.SIZES
    if model_type == "encoder-decoder":  # any two models; these are the pair that it was published with
        halves = [_shrink(transformers.BertConfig, sizes, {}) for _ in range(2)]
        return transformers.EncoderDecoderConfig.from_encoder_decoder_configs(*halves, decoder_start_token_id=0)
    config = _shrink(CONFIG_MAPPING[model_type], sizes, stack_sizes.OVERRIDES)
    if table == "image":
        config.num_labels = len(stack_sizes.LABELS)
        config.id2label = dict(enumerate(stack_sizes.LABELS))
    return config


def _defaults(config_class: type[PreTrainedConfig]) -> dict[str, Any]:
    return {field.name: field.default for field in dataclasses.fields(config_class)}


def _shrink(
    config_class: type[PreTrainedConfig],
    sizes: dict[str, int],
    overrides: dict[str, dict[str, Any]],
    full: PreTrainedConfig | None = None,
) -> PreTrainedConfig:
    """A small config of this class. `full` is the full-size one, whose sub-configs and layer pattern it follows."""
    full = config_class() if full is None else full
    defaults = _defaults(config_class)
    fields: dict[str, Any] = {}
    for name, default in defaults.items():
        value = vars(full).get(name, default)
        if isinstance(value, PreTrainedConfig):
            fields[name] = _shrink(type(value), sizes, overrides, value)
        elif name in sizes and type(default) is int:
            fields[name] = VOCAB if name == "vocab_size" else min(default, sizes[name])
        elif re.search(r"_token_(id|index)$", name) and value is not None:
            ids = [i if i < VOCAB else VOCAB - 1 - i % 64 for i in (value if isinstance(value, list) else [value])]
            fields[name] = ids if isinstance(value, list) else ids[0]
    heads = defaults.get("num_attention_heads")
    if heads and defaults.get("num_key_value_heads") == heads:
        fields["num_key_value_heads"] = fields["num_attention_heads"]
    fields |= _layer_pattern(full, defaults)
    return config_class(**fields | copy.deepcopy(overrides.get(config_class.model_type or config_class.__name__, {})))


def _layer_pattern(full: PreTrainedConfig, defaults: dict[str, Any]) -> dict[str, Any]:
    """The per-layer lists and depth for the first layer of each kind, topped up to `LAYERS` with early layers."""
    lists = {name: list(value) for name in PER_LAYER if name in defaults and (value := getattr(full, name, None))}
    if not lists:
        return {}
    kinds = list(zip(*lists.values(), strict=False))
    firsts = sorted({kinds.index(kind) for kind in kinds})
    others = [layer for layer in range(len(kinds)) if layer not in firsts]
    kept = sorted(firsts + others[: max(0, LAYERS - len(firsts))])
    depth = {name: len(kept) for name in DEPTH.split() if name in defaults}
    return {name: [values[layer] for layer in kept] for name, values in lists.items()} | depth


def _construct(make: Callable[..., PreTrainedModel], config: PreTrainedConfig) -> PreTrainedModel:
    with torch.device("meta"):
        outline = make(copy.deepcopy(config), dtype=torch.float32)
    size = sum(tensor.numel() for tensor in (*outline.parameters(), *outline.buffers()))
    if size > MAX_PARAMETERS:
        raise ValueError(f"{size:,} parameters and buffer entries after shrinking, over {MAX_PARAMETERS:,}")
    torch.default_generator.manual_seed(0)
    # In deterministic mode torch.empty fills with NaN, which exposes the parameters that no initializer reaches.
    mode = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        model = make(config, dtype=torch.float32)
    finally:
        torch.use_deterministic_algorithms(mode[0], warn_only=mode[1])
    for parameter in model.parameters():
        if not parameter.is_floating_point():
            continue
        constant = bool(parameter.min() == parameter.max())
        if not parameter.isfinite().all() or (parameter.ndim > 1 and not constant and parameter.std() < STD):
            parameter.normal_(0, STD)
        elif constant:  # norm scales, biases and gates, which would otherwise be the identity or switch a branch off
            parameter.add_(torch.randn_like(parameter), alpha=STD)
    for name, buffer in model.named_buffers():
        if name.endswith(".tid2eid"):  # DeepSeek V4's token-to-experts table is all zeros without a checkpoint
            buffer.copy_(torch.rand(len(buffer), config.n_routed_experts).topk(buffer.shape[1]).indices)
    return model.eval()


def _check(model: PreTrainedModel, table: str) -> None:
    ids = torch.arange(12).unsqueeze(0) * 17 + 10
    inputs = {"input_ids": ids}
    if table == "image":
        inputs = image_processor(model.config)([picture(seed) for seed in range(2, 18)], return_tensors="pt")
        _fit_batch_norms(model, inputs)
    elif model.config.is_encoder_decoder:
        inputs |= {"decoder_input_ids": ids, "use_cache": False}
    # On a copy, since BigBird rebuilds itself when it is given a short text.
    runner = model if table == "causal" else copy.deepcopy(model)
    first, second = (output.get("logits", output[0]) for output in (runner(**inputs), runner(**inputs)))
    if table == "causal" and first.shape[:-1] != ids.shape:
        raise ValueError(f"logits have shape {tuple(first.shape)} for input of shape {tuple(ids.shape)}")
    if not first.isfinite().all():
        raise ValueError("logits are not finite")
    if not torch.equal(first, second):
        raise ValueError("logits differ between two identical calls")


def _fit_batch_norms(model: PreTrainedModel, inputs: Any) -> None:
    """Give batch norms the statistics of these inputs, without which a deep random network forgets its picture."""
    norms = [part for part in model.modules() if isinstance(part, torch.nn.BatchNorm1d | torch.nn.BatchNorm2d)]
    for norm in norms:
        norm.train().momentum = 1.0
        norm.weight.normal_(1, STD)
    if norms:
        model(**inputs)
    model.eval()
