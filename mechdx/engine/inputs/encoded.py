"""The value types of encoding: how a prompt is put to a model, and the tokens that result."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from mechdx.media.items import Media
from mechdx.media.places import Extent


@dataclass(frozen=True, kw_only=True)
class Form:
    """How a prompt is put to a model. Inputs that are compared with each other share one."""

    chat: bool = True
    """Whether the chat template is applied, if the model has one in use."""
    next: Literal["answer", "reply", "thought"] = "answer"
    """What the next token begins: the answer, after an empty thought on a model that thinks; a reply, which is the
    model's to begin as it likes; or a thought. A forced `response` decides this for itself."""
    trimmed: bool = False
    """Whether a final space is left out, for the answer's first token to hold."""
    start: tuple[int, ...] = ()
    """The tokens that an encoder-decoder's reply begins with, once the first of such inputs has settled them."""


@dataclass(frozen=True)
class Encoded:
    """One input as one stack of the model receives it."""

    ids: list[int]
    """One for each position. A patch of a picture, or a frame of sound, in a stack of its own has -1 - position."""
    text: str = ""
    """The prompt after its template, with any forced response, before media placeholders are expanded."""
    offsets: list[tuple[int, int]] = field(default_factory=list)
    """Each token's characters in `text`; an empty range for one that stands for none."""
    media: dict[str, list[int]] = field(default_factory=dict)
    """The positions of each medium's tokens."""
    tensors: dict[str, Any] = field(default_factory=dict)
    """What the processor made beside the ids: pixels, grids, token types."""
    items: Media = field(default_factory=dict)
    """The images and clips themselves."""
    extents: tuple[Extent, ...] = ()
    """In a stack of patches or frames, the sizes of the items that it is given."""
    reply: int = 0
    """How many of the final tokens stand for the model's own reply."""
    sources: dict[str, list[int]] = field(default_factory=dict)
    """For an edited model, the positions that its edits need beside `media`; see `attended_spans`."""
    form: Form = Form()
    response_start: int = 0
    """Where in `text` the forced response begins."""
    in_thought: bool = False
    """Whether the next token is inside a thought."""
    from_ids: bool = False
    """Whether the prompt was given as token ids. Then `text` is what they decode to."""
    argument: str | None = "input_ids"
    """The model's argument that takes `ids`, if any does."""
    answer_at: tuple[int, ...] | None = None
    """Where the answer is read, if the stack predicts no next token: at a mask, at a pooled token, or nowhere."""
    source: Encoded | None = None
    """In an encoder-decoder's decoder, the encoder's input."""
    final: Encoded | None = None
    """In an encoder or a tower that feeds a decoder, that decoder's input."""
    caveats: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def last(self) -> list[int]:
        """The span `last`: the positions at which the answer is read."""
        return [len(self) - 1] if self.answer_at is None else list(self.answer_at)

    @property
    def all_ids(self) -> list[list[int]]:
        """The ids of every stack that has tokens."""
        final = self.final or self
        return [final.ids] if final.source is None else [final.source.ids, final.ids]

    def followed_by(self, ids: Sequence[int]) -> Encoded:
        """Return the input with these tokens forced after it, as part of the model's reply."""
        if self.final is not None:
            return replace(self, final=self.final.followed_by(ids))
        offsets = self.offsets + [(0, 0)] * len(ids)
        return replace(self, ids=[*self.ids, *ids], offsets=offsets, reply=self.reply + len(ids))


Question = tuple[Encoded, list[int]]
"""An input, and some tokens that may come next."""


class Prediction(NamedTuple):
    """A model's answer to a `Question`."""

    probability: float
    """The probability that one of the question's tokens comes next."""
    entropy: float
    """The entropy of the next token, as a share of the greatest possible."""


def row_starts(batch: Sequence[Encoded]) -> list[int]:
    """Return where each input begins in its padded row.

    A stack that predicts the next token is padded on the left, so that -1 is every prompt's last token. Any other is
    padded on the right, as it was trained.
    """
    width = max(map(len, batch))
    return [width - len(encoded) if encoded.answer_at is None else 0 for encoded in batch]


def with_other_media(encoded: Encoded) -> Encoded:
    """Return the input with its pixels or its sound mirrored."""
    floating = [name for name, value in encoded.tensors.items() if getattr(value, "is_floating_point", bool)()]
    mirrored = {name: encoded.tensors[name].flip(-1) for name in floating if "mask" not in name}
    return replace(encoded, tensors=encoded.tensors | mirrored)


def is_per_token(name: str) -> bool:
    """Return whether a processor's tensor of this name has an entry for each token."""
    return name.endswith("token_type_ids")
