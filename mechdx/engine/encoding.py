"""Text and media to tokens. This is the one place where it happens, for analyzers and hand-written traces alike."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from difflib import SequenceMatcher
from functools import cached_property, lru_cache
from os.path import commonprefix
from typing import Any

from mechdx.core.case import MEDIA, Case, Prompt, texts_of
from mechdx.core.edits import Attend
from mechdx.core.errors import CaseError, MechdxError, first_line
from mechdx.engine.grids import Grid, MediaRules
from mechdx.readers.media import Media, read_media

_LONGEST_TOKEN = 128
"""Characters. A text that is over the context even in tokens this long is refused without tokenizing it."""
_THINKING = ("<think>", "</think>")


@dataclass(frozen=True)
class Encoded:
    """One input as the model receives it."""

    ids: list[int]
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
    reply: int = 0
    """How many of the final tokens stand for the model's own reply."""
    sources: dict[str, list[int]] = field(default_factory=dict)
    """For an edited model, the positions that its `Attend` edits need beside `media`; see `engine.sources`."""

    def __len__(self) -> int:
        return len(self.ids)

    def followed_by(self, ids: Sequence[int]) -> Encoded:
        offsets = self.offsets + [(0, 0)] * len(ids)
        return replace(self, ids=[*self.ids, *ids], offsets=offsets, reply=self.reply + len(ids))


class Encoder:
    """A tokenizer or processor, with the choices of `chat` and `thinking` made."""

    attended: tuple[Attend, ...] = ()
    """The edits of its model whose sources it has to find."""

    def __init__(
        self,
        preprocessor: Any,
        *,
        chat: bool | None,
        thinking: bool | None,
        context: int | None,
        rules: MediaRules | None,
    ) -> None:
        self.tokenizer = getattr(preprocessor, "tokenizer", preprocessor)
        self.processor = None if preprocessor is self.tokenizer else preprocessor
        holders = [holder for holder in (preprocessor, self.tokenizer) if getattr(holder, "chat_template", None)]
        if chat and not holders:
            raise MechdxError("`chat=True` was given, but the tokenizer has no chat template. Leave `chat` out.")
        self._template = holders[0] if holders and chat is not False else None
        self.thinking = thinking
        self.context = context
        self.rules = rules
        self._remembered = lru_cache(4096)(
            lambda text, words=self.tokenizer: words.encode(text, add_special_tokens=False, verbose=False)
        )

    @property
    def chat(self) -> bool:
        return self._template is not None

    @cached_property
    def variants(self) -> dict[int, list[int]]:
        """For each token, the others that differ from it only by a leading space or by case."""
        alike: dict[str, list[int]] = {}
        for piece, token in self.tokenizer.get_vocab().items():
            alike.setdefault(piece.lstrip("Ġ▁ ").lower(), []).append(token)
        return {token: tokens for core, tokens in alike.items() if core and len(tokens) > 1 for token in tokens}

    def read(self, case: Case, prefix: str = "") -> Media:
        """The case's media, or with `prefix="corrupted_"` their counterfactuals, as this model needs them."""
        media = read_media(case, self.rules.audio_rate if self.rules else 16_000, prefix)
        if unseen := media.keys() - (self.rules.tokens if self.rules else {}):
            takes = f"only text and {', '.join(self.rules.tokens)}" if self.rules and self.rules.tokens else "text only"
            raise CaseError(
                f"The case has {' and '.join(sorted(unseen))}, but the model takes {takes}. "
                "If a live model should take it, pass its processor as `tokenizer`."
            )
        return media

    def encode_case(self, case: Case) -> Encoded:
        return self.with_sources(case, self.encode(case.prompt, self.read(case), case.response))

    def with_sources(self, case: Case, encoded: Encoded) -> Encoded:
        from mechdx.engine.sources import with_sources

        return with_sources(self, case, encoded) if self.attended else encoded

    def encode(
        self,
        prompt: Prompt,
        media: Media | None = None,
        response: str | None = None,
        *,
        templated: bool = True,
        tools: Sequence[Any] = (),
    ) -> Encoded:
        text = (self.render(prompt, media or {}, tools) if templated else str(prompt)) + (response or "")
        if self.context and len(text) > self.context * _LONGEST_TOKEN:
            raise CaseError(self._too_long(f"{len(text):,} characters"))
        ids, offsets = self._tokenize(text)
        asked = commonprefix([ids, self._tokenize(text.removesuffix(response))[0]]) if response else ids
        encoded = Encoded(ids, text, offsets, reply=len(ids) - len(asked))
        if media:
            encoded = self._with_media(encoded, media)
        if not encoded.ids or not (prompt or response or media):
            raise CaseError("The prompt is empty.")
        return self.fitting(encoded)

    def grids(self, encoded: Encoded, medium: str) -> list[Grid]:
        """Where the medium's tokens lie in space and time; empty if they have no known place."""
        assert self.rules is not None
        return self.rules.grids(medium, encoded.items[medium], encoded.media[medium], encoded.tensors)

    def fitting(self, encoded: Encoded) -> Encoded:
        """`encoded`, if the context can hold it. Nothing is ever cut off."""
        if self.context and len(encoded) > self.context:
            raise CaseError(self._too_long(f"{len(encoded):,} tokens"))
        return encoded

    def continuation(self, text: str, more: str) -> list[int]:
        """The tokens of `more` when it is written after `text`."""
        for lead in (text[-200:], "\n"):  # if it fuses with the text's last token, that token has been read already
            before, after = self._plain(lead), self._plain(lead + more)
            if after[: len(before)] == before and after[len(before) :]:
                return after[len(before) :]
        return self._plain(more)

    def text_after(self, before: Sequence[int], ids: Sequence[int]) -> str:
        """The text that `ids` add, with its leading space. Thinking tags stay, so that a grader can find them."""
        hidden = set(self.tokenizer.all_special_ids) - {self.tokenizer.convert_tokens_to_ids(t) for t in _THINKING}
        lead = [] if not before or self.verbatim([before[-1]])[-1:].isspace() else self._plain("a")[-1:]
        return self.verbatim([*lead, *(token for token in ids if token not in hidden)])[len(self.verbatim(lead)) :]

    def verbatim(self, ids: list[int]) -> str:
        """With the special tokens."""
        return str(self.tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def words(self, ids: Sequence[int]) -> list[str]:
        """Each token as text, with its leading space. One that is part of a character shows its raw name."""
        lead = self._plain("a")[-1:]  # decoded first in a text, a token may lose its space
        skipped, distinct = len(self.verbatim(lead)), list(dict.fromkeys(ids))
        shown = {token: self.verbatim([*lead, token])[skipped:] for token in distinct}
        for token, word in shown.items():
            if not word or "\ufffd" in word:
                shown[token] = self.tokenizer.convert_ids_to_tokens(token) or f"<{token}>"
        return [shown[token] for token in ids]

    def locate(self, prompt: Prompt, encoded: Encoded) -> list[tuple[int, str]]:
        """Where in `encoded.text` each of the user's own texts would start, for those that are there verbatim."""
        messages = _messages(prompt)
        blank: Prompt = [{**message, "content": "\0"} for message in messages] if self.chat else "\0"
        cursor = len(commonprefix([encoded.text, self.render(blank, encoded.items)]))
        found = []
        for text in (text for message in messages for text in texts_of(message)):
            # Templates may strip a message, so look for its core.
            start = encoded.text.find(text.strip(), cursor)
            if start >= 0:
                found.append((start - (len(text) - len(text.lstrip())), text))
                cursor = start + len(text.strip())
        return found

    def render(self, prompt: Prompt, media: Media, tools: Sequence[Any] = ()) -> str:
        markers = {medium: self.rules.marker(medium) for medium in media if self.rules}
        if self._template is None:
            if not isinstance(prompt, str):
                raise CaseError("The prompt is a list of messages, but no chat template is in use. Give it as text.")
            return "".join(marker * len(media[m]) for m, marker in markers.items() if marker not in prompt) + prompt
        messages = _messages(prompt)
        if media or self._template is self.processor:
            messages = _with_parts(messages, media, markers)
        switch: dict[str, Any] = {} if self.thinking is None else {"enable_thinking": self.thinking}
        switch |= {"tools": list(tools)} if tools else {}
        prefilled = messages[-1]["role"] == "assistant"
        try:
            rendered = self._template.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=not prefilled,
                continue_final_message=prefilled,
                **switch,
            )
        except Exception as error:
            raise CaseError(f"The chat template refuses the prompt ({first_line(error)}).") from error
        return str(rendered)

    def _tokenize(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        fast = getattr(self.tokenizer, "is_fast", False)
        out = self.tokenizer(text, return_offsets_mapping=fast, return_special_tokens_mask=True, verbose=False)
        ids, added = list(out["input_ids"]), out["special_tokens_mask"]
        start, stop = self._doubled(ids), len(ids)
        while stop > 1 and added[stop - 1]:
            stop -= 1  # an end token that the tokenizer appends would stand between the prompt and its answer
        offsets = [(a, b) for a, b in out["offset_mapping"]] if fast else [(0, 0)] * len(ids)
        return ids[start:stop], offsets[start:stop]

    def _doubled(self, ids: list[int]) -> int:
        """1 if the tokenizer put a start token before a text that begins with one, else 0."""
        start = self.tokenizer.bos_token_id
        return int(ids[:2] == [start, start] and self.tokenizer("a")["input_ids"][0] == start)

    def _with_media(self, encoded: Encoded, media: Media) -> Encoded:
        assert self.rules is not None
        try:
            tensors = self.rules.process(encoded.text, media)
        except (ValueError, TypeError) as error:
            raise CaseError(f"The model's processor refuses the case ({first_line(error)}).") from error
        tensors.pop("attention_mask", None)
        ids = tensors.pop("input_ids")[0].tolist()
        if self._doubled(ids):
            ids, tensors = ids[1:], {name: v[:, 1:] if is_per_token(name) else v for name, v in tensors.items()}
        offsets = [(0, 0)] * len(ids)
        for old, new, size in SequenceMatcher(None, encoded.ids, ids, autojunk=False).get_matching_blocks():
            offsets[new : new + size] = encoded.offsets[old : old + size]
        positions = self.rules.positions(ids, tensors, media)
        for medium in (medium for medium, found in positions.items() if not found):
            raise CaseError(f"No tokens could be found for the {medium}. Does the chat template show it?")
        return replace(encoded, ids=ids, offsets=offsets, media=positions, tensors=tensors, items=media)

    def _plain(self, text: str) -> list[int]:
        return list(self._remembered(text))

    def _too_long(self, size: str) -> str:
        return f"The prompt is too long: {size}, and the model's context holds {self.context:,} tokens. Shorten it."


def is_per_token(name: str) -> bool:
    """Whether a processor's tensor of this name has an entry for each token."""
    return name.endswith("token_type_ids")


def _messages(prompt: Prompt) -> list[dict[str, Any]]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else [dict(message) for message in prompt]


def _with_parts(messages: list[dict[str, Any]], media: Media, markers: dict[str, str]) -> list[dict[str, Any]]:
    """Messages as processors want them. Media that they give no place open the last user message."""
    for message in messages:
        content = message["content"]
        message["content"] = [{"type": "text", "text": content}] if isinstance(content, str) else list(content)
    last = next((message for message in reversed(messages) if message["role"] == "user"), messages[-1])
    for medium in (medium for medium in reversed(MEDIA) if medium in media):
        placed = sum(part.get("type") == medium for message in messages for part in message["content"])
        placed += sum(text.count(markers[medium] or "\0\0") for message in messages for text in texts_of(message))
        last["content"][:0] = [{"type": medium, medium: ""}] * (len(media[medium]) - placed)
    return messages
