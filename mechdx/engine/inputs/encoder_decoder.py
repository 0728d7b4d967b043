"""The inputs of an encoder-decoder: the prompt or the medium for its encoder, and the reply's start for its decoder."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from mechdx.core.case import Prompt
from mechdx.engine.inputs.encoded import Encoded, Form
from mechdx.engine.inputs.encoding import PROBE_LENGTHS
from mechdx.engine.inputs.whole_inputs import WholeEncoder, another
from mechdx.media.grids import MediaRules
from mechdx.media.items import Media


class EncoderDecoderEncoder(WholeEncoder):
    """Encodes a case for the decoder, with the encoder's input as its `source`.

    Args:
        tokenizer: The model's tokenizer.
        context: The most tokens that the model takes, if that is known.
        rules: How the encoder takes its medium, if it takes that in place of text.
        start_tokens: Gives the tokens that transformers' `generate` would begin the reply to an input with.
        opens_with_space: Whether the model's replies begin with a space, as Whisper's do.
    """

    def __init__(
        self,
        tokenizer: Any,
        context: int | None,
        rules: MediaRules | None,
        start_tokens: Callable[[Encoded], Sequence[int]],
        opens_with_space: bool,
    ) -> None:
        super().__init__(tokenizer, context, rules)
        self._start_tokens = start_tokens
        self.opens_with_space = opens_with_space
        # A translation model may have another vocabulary for its replies.
        self._cached_ids = lru_cache(4096)(
            lambda text: tokenizer(text_target=text, add_special_tokens=False, verbose=False)["input_ids"]
        )

    def _encode(
        self, prompt: Prompt, media: Media, response: str, form: Form, tools: Sequence[Mapping[str, Any]]
    ) -> Encoded:
        source = self.whole(prompt, media)
        start = form.start or tuple(self._start_tokens(source))
        text = response.removesuffix(" ") if form.trimmed else response
        if self.opens_with_space and text[:1].isalnum():
            text = f" {text}"
        self.refuse_long_text(text)
        forced = self._plain_ids(text) if text else []
        offsets = [(0, 0)] * len(forced)
        if text and getattr(self.tokenizer, "is_fast", False):
            out = self.tokenizer(text_target=text, add_special_tokens=False, return_offsets_mapping=True)
            offsets = [(first, stop) for first, stop in out["offset_mapping"]]
        encoded = Encoded(
            [*start, *forced],
            text,
            [(0, 0)] * len(start) + offsets,
            items=source.items,
            reply=len(forced),
            form=replace(form, chat=False, start=start),
            argument="decoder_input_ids",
            source=source,
            caveats=source.caveats,
        )
        return self.fitting(encoded)

    def reply_pieces(self, prompt: Encoded, ids: Sequence[int], specials: bool = False) -> list[str]:
        pieces = super().reply_pieces(prompt, ids, specials)
        if (
            not prompt.reply
            and (first := next((index for index, piece in enumerate(pieces) if piece), None)) is not None
        ):
            pieces[first] = pieces[first].removeprefix(" ")  # no text comes before it
        return pieces

    def unequal_probes(self, probe: Encoded, filler: list[int]) -> tuple[Encoded, Encoded]:
        source = probe.source
        assert source is not None
        if source.media:  # these share a batch only at one size
            return probe, replace(probe, source=another(source, filler))
        shorter = replace(source, ids=source.ids[: max(len(source) - 3, 1)], tensors={})
        return replace(probe, source=shorter), replace(probe, source=replace(source, tensors={}))

    def _probes(self, example: Encoded, filler: list[int]) -> tuple[Encoded, Encoded]:
        assert example.source is not None
        shortest, longest = PROBE_LENGTHS
        ids = (example.ids + filler * shortest)[: max(shortest, len(example))][:longest]
        probe = replace(example, ids=ids, offsets=[], reply=0)
        return probe, replace(probe, source=another(example.source, filler))
