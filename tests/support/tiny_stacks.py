"""Tiny masked models, classifiers and encoder-decoders, each with a pair of inputs and its modules named by hand."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
import transformers as tf

import mechdx
from mechdx import Case
from tests.support import tiny
from tests.support.stack_oracle import Modules, bart_modules, bert_modules, t5_modules, vit_modules

LABELS = {0: "cat", 1: "dog, hound", 2: "Fox"}
ENCODER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 3, "num_attention_heads": 4}
BART = {"d_model": 32, "init_std": 0.2, "vocab_size": 512, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 3), ("attention_heads", 4), ("ffn_dim", 64))
}
SOUNDS = [np.sin(np.arange(16_000) / 5).astype("float32") / 2, np.sin(np.arange(16_000) ** 1.2 / 9).astype("float32")]
PICTURES = [tiny.picture(seed, (32, 32)) for seed in (0, 1)]
TEXTS = ["The capital of France is Paris, So answer:", "The capital of Italy is Paris, So answer:"]
MASKED = ["The capital of France is [MASK], Yes.", "The capital of Italy is [MASK], Yes."]


def tokenizer():
    words = tiny.tokenizer(adds="<s> $A </s>")
    mask = tf.AddedToken("[MASK]", lstrip=True, special=True)
    words.add_special_tokens({"mask_token": mask, "pad_token": "<pad>"})
    return words


def seeded(cls, **config):
    torch.manual_seed(0)
    return tiny.uneven(cls(cls.config_class(**config)).eval())


def bert(cls=tf.BertForMaskedLM, **changes):
    return seeded(cls, **ENCODER, vocab_size=512, initializer_range=0.2, **changes), tokenizer()


def bert_classifier(**changes):
    return bert(tf.BertForSequenceClassification, **{"id2label": LABELS} | changes)


def t5():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 3, "num_heads": 4, "vocab_size": 512}
    module = seeded(tf.T5ForConditionalGeneration, **sizes, decoder_start_token_id=0, eos_token_id=1)
    return module, tokenizer()


def bart(cls=tf.BartForConditionalGeneration, **changes):
    return seeded(cls, **BART, decoder_start_token_id=1, forced_eos_token_id=None, **changes), tokenizer()


def whisper():
    """It hears one second, as 50 frames."""
    limits = {"num_mel_bins": 16, "max_source_positions": 50, "max_target_positions": 64}
    unsuppressed = {"suppress_tokens": None, "begin_suppress_tokens": None}
    module = seeded(tf.WhisperForConditionalGeneration, **BART, **limits, **unsuppressed, decoder_start_token_id=0)
    return module, tf.WhisperProcessor(tf.WhisperFeatureExtractor(feature_size=16, chunk_length=1), tokenizer())


def vit():
    sizes = {"image_size": 32, "patch_size": 8, "initializer_range": 0.2}
    module = seeded(tf.ViTForImageClassification, **ENCODER, **sizes, id2label=LABELS)
    return module, tf.ViTImageProcessor(size={"height": 32, "width": 32})


@cache
def loaded(build):
    """A model as mechdx loads it, a twin that nnsight has never touched, and their preprocessor."""
    module, preprocessor = build()
    return mechdx.load(module, tokenizer=preprocessor), *build()


@dataclass(frozen=True)
class Example:
    """One stack of a tiny model, and all that plain hooks need to patch it."""

    build: Callable[[], tuple]
    stack: str
    case: Case
    modules: Modules
    arguments: Callable[[object, int], dict]
    """(preprocessor, 0 for the clean side or 1 for the corrupted) -> the model's arguments."""
    margin: Callable[[object, torch.Tensor], torch.Tensor]
    """(preprocessor, logits) -> the score."""


def _tokens(preprocessor, text):
    return getattr(preprocessor, "tokenizer", preprocessor).encode(text, add_special_tokens=False)


def _text(texts):
    return lambda words, side: words(texts[side], return_tensors="pt")


def _replying(start, response, source):
    def arguments(preprocessor, side):
        reply = torch.tensor([[start, *_tokens(preprocessor, response)]])
        return {**source(preprocessor, side), "decoder_input_ids": reply}

    return arguments


def _sound(processor, side):
    return processor.feature_extractor(SOUNDS[side], sampling_rate=16_000, return_tensors="pt")


def _looking(processor, side):
    text = processor.apply_chat_template([{"role": "user", "content": _ASKED}], add_generation_prompt=True)
    return processor(text=text + "So", images=[PICTURES[side]], return_tensors="pt")


def _mary_over_john(position):
    def margin(preprocessor, logits):
        mary, john = _tokens(preprocessor, " Mary John")
        return logits[0, position, mary] - logits[0, position, john]

    return margin


def _cat_over_dog(_, logits):
    return logits[0, 0] - logits[0, 1]


_ASKED = [{"type": "image"}, {"type": "text", "text": "Is there a cat?"}]
_WRITTEN = Case(TEXTS[0], "Mary", "John", TEXTS[1], response="Tom and")
_HEARD = Case("", "Mary", "John", audio=(SOUNDS[0], 16_000), corrupted_audio=(SOUNDS[1], 16_000), response="Tom and")
_SEEN = Case("Is there a cat?", "Mary", "John", image=PICTURES[0], corrupted_image=PICTURES[1], response="So")
_CLASSIFIED = Case(TEXTS[0], "cat", "dog", TEXTS[1])
_LAST = _mary_over_john(-1)

EXAMPLES = {
    "bert": Example(
        bert,
        "encoder",
        Case(MASKED[0], "Mary", "John", MASKED[1]),
        bert_modules("bert.encoder.layer"),
        _text(MASKED),
        _mary_over_john(6),
    ),
    "bert classifier": Example(
        bert_classifier, "encoder", _CLASSIFIED, bert_modules("bert.encoder.layer"), _text(TEXTS), _cat_over_dog
    ),
    "vit": Example(
        vit,
        "vision",
        Case("", "cat", "dog", image=PICTURES[0], corrupted_image=PICTURES[1]),
        vit_modules("vit.layers", "attention.o_proj"),
        lambda processor, side: processor(PICTURES[side], return_tensors="pt"),
        _cat_over_dog,
    ),
    **{
        name: Example(build, "vision", _SEEN, vit_modules("model.vision_model.encoder.layers"), _looking, _LAST)
        for name, build in (("tower", tiny.vlm), ("tiled tower", lambda: tiny.vlm(tiles=2)))
    },
}
for side in ("encoder", "decoder"):
    _bart = bart_modules(f"model.{side}.layers")
    EXAMPLES |= {
        f"t5 {side}": Example(t5, side, _WRITTEN, t5_modules(side), _replying(0, "Tom and", _text(TEXTS)), _LAST),
        f"bart {side}": Example(bart, side, _WRITTEN, _bart, _replying(1, "Tom and", _text(TEXTS)), _LAST),
        f"whisper {side}": Example(whisper, side, _HEARD, _bart, _replying(0, " Tom and", _sound), _LAST),
        f"bart classifier {side}": Example(
            lambda: bart(tf.BartForSequenceClassification, id2label=LABELS),
            side,
            _CLASSIFIED,
            _bart,
            _text(TEXTS),
            _cat_over_dog,
        ),
    }
