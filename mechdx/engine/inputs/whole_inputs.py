"""Inputs that a stack reads whole, with no next token to predict: a text, a picture or a sound."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from mechdx.core.case import Prompt, answer_ids, is_token_ids
from mechdx.core.errors import CaseError
from mechdx.engine.inputs.encoded import Encoded, Form, is_per_token, with_other_media
from mechdx.engine.inputs.encoding import Encoder
from mechdx.media.grids import MediaRules
from mechdx.media.items import Media
from mechdx.media.places import Extent

_MASKS = ("[MASK]", "<mask>")
_SEPARATOR = "[SEP]"
"""These stand for the model's own tokens, so that one case serves any model."""
_UNREAD = "The model takes no text, so the prompt was not read."


class WholeEncoder(Encoder):
    """Encodes a text with all its special tokens; or, with `rules`, the one medium that the model takes.

    Args:
        tokenizer: The model's tokenizer.
        context: The most tokens that the model takes, if that is known.
        rules: How the model takes its medium, if it takes that in place of text.
    """

    prompt_leads_on = False
    count_positions: Callable[[Encoded], int] | None = None
    """Gives the number of patches or frames that the stack makes of an input, once there is a model."""

    def __init__(self, tokenizer: Any, context: int | None, rules: MediaRules | None) -> None:
        super().__init__(tokenizer, chat=False, thinking=None, context=context, rules=rules)

    def _encode(
        self, prompt: Prompt, media: Media, response: str, form: Form, tools: Sequence[Mapping[str, Any]]
    ) -> Encoded:
        if response:
            raise CaseError("This model writes no reply, so a `response` cannot be forced. Leave it out.")
        return self.whole(prompt, media)

    def whole(self, prompt: Prompt, media: Media) -> Encoded:
        """Return the prompt, or the medium, as the stack receives it."""
        if self.rules is not None:
            return self._medium(self.rules, prompt, media)
        if is_token_ids(prompt):
            return replace(self._from_ids(prompt), answer_at=())
        if not isinstance(prompt, str):
            raise CaseError("The prompt is a list of messages, and this model has no chat template. Give it as text.")
        if not prompt.strip():
            raise CaseError("The prompt is empty.")
        return self.fitting(self._text(prompt))

    def locate(self, prompt: Prompt, encoded: Encoded) -> list[tuple[int, str]]:
        return [(0, encoded.text)]

    def _text(self, text: str) -> Encoded:
        """Return a text's tokens. One with a separator in it is a pair of texts, which get their own token types."""
        tokenizer = self.tokenizer
        self.refuse_long_text(text)
        separator = next((mark for mark in (_SEPARATOR, tokenizer.sep_token) if mark and text.count(mark) == 1), None)
        parts = [part.strip() for part in text.split(separator)] if separator else [text]
        if not all(parts):
            parts = [text]
        starts = [text.find(parts[0]), text.rfind(parts[-1])]
        written = [self._with_own_mask(part) for part in parts]
        fast = getattr(tokenizer, "is_fast", False)
        out = tokenizer(*written, return_offsets_mapping=fast, return_tensors="pt", verbose=False)
        ids = out["input_ids"][0].tolist()
        offsets = [(0, 0)] * len(ids)
        if fast:
            spans = zip(out.sequence_ids(), out["offset_mapping"][0].tolist(), strict=True)
            offsets = [
                (0, 0) if part is None else (starts[part] + start, starts[part] + stop) for part, (start, stop) in spans
            ]
        tensors = {name: value for name, value in out.items() if is_per_token(name)}
        return Encoded(ids, text, offsets, tensors=tensors, form=Form(chat=False), answer_at=())

    def _with_own_mask(self, text: str) -> str:
        own = self.tokenizer.mask_token
        for mask in _MASKS:
            if own and len(own) == len(mask):  # so that the characters keep their places
                text = text.replace(mask, own)
        return text

    def _medium(self, rules: MediaRules, prompt: Prompt, media: Media) -> Encoded:
        (medium,) = rules.tokens
        if len(media.get(medium, ())) != 1:
            raise CaseError(f"The model takes one {medium} at a time, and the case has {len(media.get(medium, ()))}.")
        encoded = Encoded(
            [-1],
            tensors=rules.process("", media),
            items=media,
            form=Form(chat=False),
            argument=None,
            caveats=(_UNREAD,) if prompt else (),
        )
        return as_patches(encoded, medium, self.count_positions(encoded) if self.count_positions else 1)

    def _probes(self, example: Encoded, filler: list[int]) -> tuple[Encoded, Encoded]:
        return example, another(example, filler)


class MaskedEncoder(WholeEncoder):
    """Encodes a text for a masked language model, whose answer is the token at the mask."""

    def whole(self, prompt: Prompt, media: Media) -> Encoded:
        encoded = super().whole(prompt, media)
        masks = (place for place, token in enumerate(encoded.ids) if token == self.tokenizer.mask_token_id)
        return replace(encoded, answer_at=tuple(masks))

    def check_scorable(self, encoded: Encoded, metric: object) -> None:
        if len(encoded.last) != 1:
            raise CaseError(
                f"A masked model is scored at one mask, and the prompt has {len(encoded.last)}. "
                f"Write {self.tokenizer.mask_token} where the answer belongs."
            )

    def reply_pieces(self, prompt: Encoded, ids: Sequence[int], specials: bool = False) -> list[str]:
        return [word.strip() for word in self.words(ids)]

    def one_answer(self, encoded: Encoded, answer: str) -> int:
        ids = answer_ids(answer)
        if ids is None:
            mask_start = max(encoded.text.find(mask) for mask in (*_MASKS, self.tokenizer.mask_token))
            before = encoded.text[: max(mask_start, 0)]
            gap = " " if before[-1:].isspace() else ""
            ids = self.continuation(before.rstrip(), gap + answer.strip())
        self.check_ids(ids or [0])
        if self.tokenizer.unk_token_id in ids and answer != self.tokenizer.unk_token and not answer_ids(answer):
            raise CaseError(f"The tokenizer cannot write the answer {answer!r}.")
        if len(ids) != 1:
            raise CaseError(f"The answer {answer!r} is {len(ids)} tokens, {self.words(ids)}, and a mask holds one.")
        return ids[0]


def as_patches(encoded: Encoded, medium: str, n_positions: int) -> Encoded:
    """Return an input as a stack of patches or frames receives it."""
    positions = list(range(n_positions))
    ids = [-1 - position for position in positions]
    extents = tuple(map(Extent.of, encoded.items[medium]))
    offsets = [(0, 0)] * n_positions
    return replace(encoded, ids=ids, offsets=offsets, media={medium: positions}, extents=extents, answer_at=())


def another(example: Encoded, filler: list[int]) -> Encoded:
    """Return a whole input with other media, or with another token in its middle."""
    if example.media:
        return with_other_media(example)
    middle = len(example) // 2 - (len(example) // 2 in example.last)
    token = next((token for token in filler if token != example.ids[middle]), example.ids[middle] ^ 1)
    return replace(example, ids=[*example.ids[:middle], token, *example.ids[middle + 1 :]])
