"""The sizes to which `shrink` cuts masked models, encoder-decoders and image classifiers, beyond a causal model's."""

from typing import Any

PICTURE = 64
"""The side of a picture, in pixels. A model that halves it five times is left with four cells."""
LABELS = ("cat", "dog", "fox")

_SIZES = {
    2: """num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_encoder_layers
        num_decoder_layers num_self_attends_per_block ngram""",
    4: """encoder_attention_heads decoder_attention_heads num_encoder_attention_heads num_decoder_attention_heads
        num_self_attention_heads num_cross_attention_heads local_radius num_global_tokens num_patches
        mm_tokens_per_image""",
    8: """attention_window block_size embed_dim num_latents""",
    16: """d_kv d_head attention_head_size embedding_rank entity_emb_size entity_vocab_size intra_bottleneck_size
        pronunciation_embed_dim shape_embed_dim shape_vocab_size""",
    64: """dim emb_dim d_latents embedding_size input_embedding_size output_embedding_size prediction_head_size
        projection_dim image_size""",
    96: """encoder_ffn_dim decoder_ffn_dim d_ff d_inner hidden_dim""",
    128: """max_encoder_position_embeddings max_decoder_position_embeddings""",
    512: """src_vocab_size tgt_vocab_size""",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}

_DEPTHS = {"depths": [1, 2, 1, 2]}
_STAGES = {**_DEPTHS, "hidden_sizes": [8, 16, 24, 32]}
_ATTENDING_STAGES = {**_STAGES, "num_attention_heads": [1, 2, 2, 4]}
_SWIN = {**_DEPTHS, "num_heads": [1, 2, 2, 4], "window_size": 2}
_T5 = {"decoder_start_token_id": 0}
_PATCHED = """beit clip_vision_model data2vec-vision deit dinov2 dinov2_with_registers ijepa metaclip_2_vision_model
    siglip_vision_model siglip2_vision_model vit vit_msn"""
OVERRIDES: dict[str, dict[str, Any]] = {
    **{name: {"patch_size": PICTURE // 2} for name in _PATCHED.split()},
    "bit": {**_DEPTHS, "hidden_sizes": [32, 32, 64, 64], "embedding_size": 8, "num_groups": 2},
    "convnext": _STAGES,
    "convnextv2": _STAGES,
    "cvt": {"embed_dim": [8, 16, 24], "num_heads": [1, 2, 2], "depth": [1, 2, 3], "patch_stride": [4, 4, 2]},
    "dinat": {**_DEPTHS, "num_heads": [1, 2, 2, 4], "kernel_size": 3},
    "donut-swin": _SWIN,
    "efficientnet": {"width_coefficient": 0.1, "depth_coefficient": 0.3, "hidden_dim": 128},
    "esm": {"vocab_size": 512, "pad_token_id": 2, "mask_token_id": 3},
    "focalnet": _DEPTHS,
    "funnel": {"block_sizes": [1, 1, 1]},
    "hgnet_v2": {
        **_STAGES,
        "stem_channels": [3, 8, 8],
        "stage_in_channels": [8, 8, 16, 24],
        "stage_mid_channels": [8] * 4,
        "stage_out_channels": _STAGES["hidden_sizes"],
        "stage_num_blocks": [1, 1, 2, 1],
        "stage_numb_of_layers": [2] * 4,
    },
    "hiera": {**_DEPTHS, "image_size": [PICTURE] * 2},
    "levit": {"hidden_sizes": [16, 24, 32], "num_attention_heads": [2] * 3, "depths": [1] * 3, "key_dim": [8] * 3}
    | {"image_size": 2 * PICTURE},
    "longt5": _T5,
    "mobilebert": {"embedding_size": 32},
    "mobilenet_v1": {"depth_multiplier": 1 / 32},
    "mobilenet_v2": {"depth_multiplier": 0.1, "expand_ratio": 2.0},
    "mobilevit": {"hidden_sizes": [8] * 3, "neck_hidden_sizes": [8, 8, 8, 16, 16, 16, 32]},
    "mobilevitv2": {"width_multiplier": 0.125, "n_attn_blocks": [1] * 3},
    "mt5": _T5,
    "nllb-moe": {"encoder_sparse_step": 2, "decoder_sparse_step": 2},
    # With two blocks its layers run twice, as they do in its published image classifiers.
    "perceiver": {"image_size": PICTURE, "num_cross_attention_heads": 1, "num_blocks": 2},
    "poolformer": _STAGES,
    "pp_lcnet": {"scale": 0.125, "class_expand": 32},
    "pvt": _ATTENDING_STAGES,
    "pvt_v2": _ATTENDING_STAGES,
    "reformer": {"attn_layers": ["local", "lsh"], "axial_pos_shape": (8, 16), "axial_pos_embds_dim": (32, 32)}
    | {"hash_seed": 0},
    "regnet": {**_STAGES, "groups_width": 8},
    "resnet": {**_DEPTHS, "hidden_sizes": [16, 32, 32, 64], "embedding_size": 8},
    "segformer": _ATTENDING_STAGES,
    "swiftformer": {**_DEPTHS, "embed_dims": _STAGES["hidden_sizes"]},
    "swin": _SWIN,
    "swinv2": _SWIN,
    "switch_transformers": {**_T5, "num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
    "t5": _T5,
    "textnet": {"stem_out_channels": 8, "hidden_sizes": [8, 8, 16, 24, 32]},
    "umt5": _T5,
    "xmod": {"default_language": "en_XX"},
}
"""As `shrink.OVERRIDES`."""
