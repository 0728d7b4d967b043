"""The tokens with which an encoder-decoder's reply begins, as transformers' `generate` would choose them."""

from __future__ import annotations

from hashlib import blake2b
from typing import Any

import torch

from mechdx.core.errors import MechdxError
from mechdx.engine.base import evaluating
from mechdx.engine.inputs.encoded import Encoded

_MOST_REMEMBERED = 4096


class ReplyStart:
    """Gives the start of a reply from a model's generation settings. Whisper's names the language that it hears."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self._languages: dict[bytes, int] = {}

    def __call__(self, source: Encoded) -> list[int]:
        settings = self._module.generation_config
        candidates = (settings.decoder_start_token_id, getattr(self._module.config, "decoder_start_token_id", None))
        start = next((token for token in (*candidates, settings.bos_token_id) if token is not None), None)
        if start is None:
            raise MechdxError("The model's configuration has no `decoder_start_token_id`, so a reply cannot begin.")
        tokens = [start, settings.forced_bos_token_id]
        if getattr(settings, "is_multilingual", False):
            task = getattr(settings, "task", None) or "transcribe"
            tokens += [self._language(source), settings.task_to_id[task]]
        tokens.append(getattr(settings, "no_timestamps_token_id", None))
        return [token for token in tokens if token is not None]

    def _language(self, source: Encoded) -> int:
        """Return the token of the language that the settings name, or else of the one that the model detects."""
        module = self._module
        settings = module.generation_config
        if named := getattr(settings, "language", None):
            from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

            code = TO_LANGUAGE_CODE.get(named.lower(), named.lower().strip("<|>"))
            return int(settings.lang_to_id[f"<|{code}|>"])
        features = source.tensors["input_features"]
        key = blake2b(features.numpy().tobytes()).digest()
        if key not in self._languages:
            if len(self._languages) >= _MOST_REMEMBERED:
                self._languages.clear()
            with torch.no_grad(), evaluating(module):
                self._languages[key] = int(module.detect_language(features.to(module.device, module.dtype))[0])
        return self._languages[key]
