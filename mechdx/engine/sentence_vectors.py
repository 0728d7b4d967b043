"""Sentence embeddings from all-MiniLM-L6-v2 (Reimers and Gurevych 2019): the mean of its last layer, normalised."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
import transformers
from einops import einsum
from jaxtyping import Float

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_MOST_TOKENS = 256
_BATCH = 32


@cache
def encoder() -> tuple[Any, Any]:
    """Return the tokenizer and the model, which are downloaded on first use. A long text keeps its end."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, truncation_side="left")
    return tokenizer, transformers.AutoModel.from_pretrained(MODEL).eval()


@torch.no_grad()
def sentence_vectors(texts: Sequence[str]) -> Float[np.ndarray, "text d_model"]:
    """Return a unit vector for each text."""
    tokenizer, model = encoder()
    distinct = sorted(set(texts), key=lambda text: (len(text), text))  # so that a batch needs little padding
    vectors: dict[str, np.ndarray] = {}
    for first in range(0, len(distinct), _BATCH):
        batch = distinct[first : first + _BATCH]
        inputs = tokenizer(batch, padding=True, truncation=True, max_length=_MOST_TOKENS, return_tensors="pt")
        hidden = model(**inputs).last_hidden_state
        sums = einsum(hidden, inputs["attention_mask"].to(hidden.dtype), "text token d, text token -> text d")
        vectors.update(zip(batch, torch.nn.functional.normalize(sums.float()).numpy(), strict=True))
    return np.array([vectors[text] for text in texts], float)
