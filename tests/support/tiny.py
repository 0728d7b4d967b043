"""Tiny seeded models built from their real transformers classes, and a tokenizer for them. Nothing is downloaded."""

from dataclasses import replace

import numpy as np
import torch
import transformers as tf
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from mechdx import Case

CORPUS = """When Mary and John went to the store, John gave a drink to Mary. After Tom and James Anna Ann park book
Mary
John
Yes
No
The capital of France is Paris, Rome, Italy. Is there a cat or dog in this picture? Yes No yes no
 So answer: user assistant
user
assistant
One, two, three: go on and count to ten. four five"""

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content | trim }}{% else %}{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant\n{% if enable_thinking is false %}No\n{% endif %}{% endif %}"
)

CASES = [
    Case(
        f"When {x} and {y} went to the store, {y} gave a drink to",
        x,
        y,
        f"When {x} and {y} went to the store, {x} gave a drink to",
    )
    for x, y in (("Mary", "John"), ("Tom", "James"))
]
WIDE = [replace(case, corrupted=case.corrupted.replace("store,", "park,")) for case in CASES]
"""Their sources are two tokens."""
SHORT = Case("After Tom and Mary, Tom gave to", "Mary", "Tom", "After Tom and Mary, Mary gave to")

SIZES = {
    "vocab_size": 512,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 128,
    "initializer_range": 0.2,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": None,
}


def tokenizer(chat=False, adds="$A"):
    """Byte-level BPE in which the words of CORPUS are one token each. `adds` is its template of special tokens."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=460, special_tokens=["<s>", "</s>"], initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator([CORPUS], trainer)
    core.post_processor = processors.TemplateProcessing(single=adds, special_tokens=[("<s>", 0), ("</s>", 1)])
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE if chat else None
    )


def _seeded(cls, config):
    torch.manual_seed(0)
    return cls(config).eval()


def gpt2(**changes):
    sizes = {"vocab_size": 512, "n_embd": 32, "n_layer": 4, "n_head": 4, "n_positions": 128, "initializer_range": 0.2}
    return _seeded(tf.GPT2LMHeadModel, tf.GPT2Config(**sizes | changes, bos_token_id=0, eos_token_id=1))


def llama(**changes):
    return _seeded(tf.LlamaForCausalLM, tf.LlamaConfig(**SIZES | changes))


def mistral(**changes):
    """With a sliding window that is shorter than the test prompts."""
    return _seeded(tf.MistralForCausalLM, tf.MistralConfig(**SIZES | {"sliding_window": 5} | changes))


def mixtral(**changes):
    return _seeded(tf.MixtralForCausalLM, tf.MixtralConfig(**SIZES | {"num_local_experts": 4} | changes))


def qwen3_5(**changes):
    linear = {
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 6,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
    }
    kinds = ["linear_attention", "full_attention"] * 2
    config = tf.Qwen3_5TextConfig(**SIZES | linear | {"head_dim": 16, "layer_types": kinds} | changes)
    return _seeded(tf.Qwen3_5ForCausalLM, config)


def gemma2(**changes):
    """With soft caps that bite, (1 + gain) norms, and a norm after the attention."""
    caps = {"final_logit_softcapping": 2.0, "attn_logit_softcapping": None, "query_pre_attn_scalar": 8}
    return _seeded(tf.Gemma2ForCausalLM, tf.Gemma2Config(**SIZES | caps | changes))


def uneven(module):
    """Norms and biases start as ones and zeros, which would hide a mistake in handling them."""
    torch.manual_seed(1)
    for weight in (weight for weight in module.parameters() if weight.ndim == 1):
        weight.data += 0.3 * torch.randn_like(weight)
    return module


TEXT_MODELS = {"gpt2": gpt2, "llama": llama, "mistral": mistral, "qwen3_5": qwen3_5}


def vlm(tiles=1):
    """SmolVLM's architecture and processor. An image is four tokens, or `tiles` times as many along its longer side."""
    images = tf.Idefics3ImageProcessor(
        size={"longest_edge": 32 * tiles}, max_image_size={"longest_edge": 32}, do_image_splitting=tiles > 1
    )
    words = tokenizer()
    words.pad_token = "</s>"
    processor = tf.Idefics3Processor(images, words, image_seq_len=4, chat_template=TEMPLATE)
    vision = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2}
    config = tf.Idefics3Config(
        text_config={**SIZES, "model_type": "llama", "max_position_embeddings": 128 * tiles},
        vision_config={**vision, "image_size": 32, "patch_size": 8, "initializer_range": 0.2},
        image_token_id=processor.image_token_id,
        pad_token_id=1,
        initializer_range=0.2,
    )
    return _seeded(tf.Idefics3ForConditionalGeneration, config), processor


def picture(seed=0, size=(40, 30)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), dtype=np.uint8))
