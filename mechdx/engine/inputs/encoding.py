"""Text and media to tokens. This is the one place where it happens, for analyzers and hand-written traces alike."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from difflib import SequenceMatcher
from functools import cached_property, lru_cache
from itertools import accumulate
from os.path import commonprefix
from typing import Any

from mechdx.core.case import Answer, Case, Prompt, TextPrompt, answer_ids, is_token_ids, texts_of
from mechdx.core.edits import Edit
from mechdx.core.errors import CaseError, MechdxError, first_line
from mechdx.engine.inputs.attended_spans import with_sources
from mechdx.engine.inputs.chat_template import (
    ChatTemplate,
    Turn,
    chat_turn,
    is_prefilled,
    plain_turn,
    to_messages,
    with_parts,
)
from mechdx.engine.inputs.encoded import Encoded, Form, Prediction, Question, is_per_token, with_other_media
from mechdx.engine.inputs.reply_format import ReplyFormat, learn_format
from mechdx.engine.inputs.token_text import TokenText
from mechdx.media.grids import Grid, MediaRules
from mechdx.media.items import Media, read_media
from mechdx.media.places import Extent, Places

PROBE_LENGTHS = (9, 96)
"""A decoder's text probe is the user's own prompt, repeated or cut to between these many tokens."""
_DEFAULT_FORM = Form()
_LONGEST_TOKEN = 128
"""Characters. A text that is over the context even in tokens this long is refused without tokenizing it."""
_ENDING_TOKEN = re.compile(r"[.?!Ċ\n]|<0x0A>")
"""How a vocabulary's entries begin if they end a sentence or a line."""


class Encoder:
    """A tokenizer or processor, with the choices of `chat` and `thinking` made.

    Args:
        preprocessor: The model's tokenizer, or its processor if it takes media.
        chat: Whether to apply the chat template. None applies it, if there is one, to all but unfinished texts.
        thinking: The template's `enable_thinking`; None leaves it to the template.
        context: The most tokens that the model takes, if that is known.
        rules: How the model takes media, if it does.
    """

    attended: tuple[Edit, ...] = ()
    """The edits of its model that name tokens: by `at`, or as the source of an `Attend`."""
    predict_next: Callable[[list[Question]], list[tuple[float, float]]] | None = None
    """Runs the unedited model, once there is one, so that an edit never changes what a model is shown."""
    vocabulary: Callable[[], int] | None = None
    """Gives the number of tokens that the model has embeddings for, once there is a model."""
    prompt_leads_on = True
    """Whether the answer continues the prompt's own sequence of tokens, as in a decoder-only model."""
    opens_with_space = False
    """Whether a reply begins with a space although no text comes before it, as Whisper's do."""
    has_one_output = False
    """Whether the model gives a single number, as a reward model does."""
    inner: Callable[[Encoded], Encoded] | None = None
    """For an encoder or a tower: gives that stack's input, from the input of the decoder that it feeds."""
    find_places: Callable[[str, tuple[Extent, ...]], Places] | None = None
    """For a stack of patches or frames: measures their places in items of a medium, once there is a model."""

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
        self._template: ChatTemplate | None = None
        if holders and chat is not False:
            self._template = ChatTemplate(holders[0], takes_parts=holders[0] is self.processor)
        self.always_chat = bool(chat)
        self.thinking = thinking
        self.text = TokenText(self.tokenizer)
        source = str(holders[0].chat_template) if holders else ""
        self._format = learn_format(self.tokenizer, source, self._template.apply if self._template else None, thinking)
        self._predictions: dict[int, Prediction] = {}
        self.context = context
        self.rules = rules
        self._cached_ids = lru_cache(4096)(
            lambda text, tokenizer=self.tokenizer: tokenizer.encode(text, add_special_tokens=False, verbose=False)
        )

    @property
    def chat(self) -> bool:
        """Whether a chat template is in use."""
        return self._template is not None

    @cached_property
    def variants(self) -> dict[int, list[int]]:
        """For each token, the others that differ from it only by a leading space or by case."""
        by_core: dict[str, list[int]] = {}
        for piece, token in self.tokenizer.get_vocab().items():
            by_core.setdefault(piece.lstrip("Ġ▁ ").lower(), []).append(token)
        return {token: tokens for core, tokens in by_core.items() if core and len(tokens) > 1 for token in tokens}

    @cached_property
    def endings(self) -> list[int]:
        """The tokens that end a sentence, a line or a text."""
        vocabulary = self.tokenizer.get_vocab()
        marks = (self.continuation("a", mark) for mark in "。？！؟।")
        return sorted(
            {token for piece, token in vocabulary.items() if _ENDING_TOKEN.match(piece)}
            | {ids[0] for ids in marks if len(ids) == 1}
            | set(self.tokenizer.all_special_ids)
        )

    @property
    def format(self) -> ReplyFormat:
        """The markers of the model's replies. Where the template does not tell whether it thinks, the model does."""
        if self._format.thinks is None and self.predict_next is not None:
            self._format = replace(self._format, thinks=self._opens_a_thought())
        return self._format

    def _opens_a_thought(self) -> bool:
        """Return whether the model, given a question, is likely to write the marker that opens a thought."""
        text = self.render("What is 17 times 23?", {})
        prompt = Encoded(self._tokenize(text)[0])
        opening = self.continuation(text, self._format.opening.rstrip())
        if self._format.is_closed(text) or len(prompt) + len(opening) > (self.context or 2**31):
            return False
        first_and_last = dict.fromkeys((0, len(opening) - 1))
        steps = self.predict([(prompt.followed_by(opening[:index]), [opening[index]]) for index in first_and_last])
        return all(step.probability > 0.5 for step in steps)

    def predict(self, questions: Sequence[Question]) -> list[Prediction]:
        """Return what the model expects after each input. All that it has not been asked before are one job."""
        keys = [hash((*map(tuple, encoded.all_ids), tuple(tokens))) for encoded, tokens in questions]
        new = {key: question for key, question in zip(keys, questions, strict=True) if key not in self._predictions}
        if new:
            assert self.predict_next is not None
            answers = self.predict_next(list(new.values()))
            self._predictions.update({key: Prediction(*answer) for key, answer in zip(new, answers, strict=True)})
        return [self._predictions[key] for key in keys]

    def read(self, case: Case, prefix: str = "") -> Media:
        """Return the case's media, or with `prefix="corrupted_"` their counterfactuals, as this model needs them."""
        media = read_media(case, self.rules.audio_rate if self.rules else 16_000, prefix)
        if unsupported := media.keys() - (self.rules.tokens if self.rules else {}):
            takes = f"only text and {', '.join(self.rules.tokens)}" if self.rules and self.rules.tokens else "text only"
            raise CaseError(
                f"The case has {' and '.join(sorted(unsupported))}, but the model takes {takes}. "
                "If a live model should take it, pass its processor as `tokenizer`."
            )
        return media

    def encode_case(
        self, case: Case, *, chat: bool | None = None, writing: bool = False, trimmed: bool = False
    ) -> Encoded:
        """Encode a case to have its answer read; or with `writing`, to have the model write its whole reply."""
        form = Form(chat=chat is not False, next="reply" if writing else "answer", trimmed=trimmed)
        return self.in_form(case, form)

    def in_form(self, case: Case, form: Form) -> Encoded:
        """Encode a case, with its media and any forced response, in the given form."""
        return self.with_sources(case, self.encode(case.prompt, self.read(case), case.response, form=form))

    def with_sources(self, case: Case, encoded: Encoded) -> Encoded:
        """Return the input with the positions of the spans that the model's edits name."""
        return with_sources(self, self.attended, case, encoded) if self.attended else encoded

    def encode(
        self,
        prompt: Prompt,
        media: Media | None = None,
        response: str | None = None,
        *,
        form: Form = _DEFAULT_FORM,
        tools: Sequence[Mapping[str, Any]] = (),
    ) -> Encoded:
        """Return a prompt as the stack receives it.

        Args:
            prompt: A text; a list of messages; or token ids, which are taken as they are, whatever the `form`.
            media: The images and clips that go with it.
            response: The forced start of the reply.
            form: How the prompt is put to the model.
            tools: The tools to offer, as chat templates take them.

        Raises:
            CaseError: If the prompt is empty or too long, or the template or the processor refuses it.
        """
        encoded = self._encode(prompt, media or {}, response or "", form, tools)
        return encoded if self.inner is None else replace(self.inner(encoded), final=encoded, form=encoded.form)

    def _encode(
        self, prompt: Prompt, media: Media, response: str, form: Form, tools: Sequence[Mapping[str, Any]]
    ) -> Encoded:
        """Return the input of the stack that feeds the output head."""
        if is_token_ids(prompt):
            return self._from_ids(prompt)
        form = replace(form, chat=form.chat and self.chat)
        before, forced, in_thought = self._turn(prompt, media, response, form, tools)
        text = (before + forced).removesuffix(" ") if form.trimmed else before + forced
        self.refuse_long_text(text)
        ids, offsets = self._tokenize(text)
        prompt_ids = commonprefix([ids, self._tokenize(before)[0]]) if response else ids
        encoded = Encoded(
            ids,
            text,
            offsets,
            reply=len(ids) - len(prompt_ids),
            form=form,
            response_start=len(before),
            in_thought=in_thought,
        )
        if media:
            encoded = self._with_media(encoded, media)
        if not encoded.ids or not (prompt or response or media):
            raise CaseError("The prompt is empty.")
        return self.fitting(encoded)

    def one_answer(self, encoded: Encoded, answer: str) -> int:
        """Return the one output that stands for an answer, on a model that predicts no next token."""
        raise CaseError("This model spells its answers out.")

    def check_scorable(self, encoded: Encoded, metric: object) -> None:
        """Raise a `CaseError` if the metric cannot be taken on this input."""

    def probes(self, example: Encoded, filler: list[int]) -> tuple[Encoded, Encoded]:
        """Return two inputs for the checks: the user's, at a length that suits them, and one that differs from it."""
        if example.final is not None and self.inner is not None:
            final, other = self._probes(example.final, filler)
            if final.source is None:  # a tower has to see another picture
                other = with_other_media(final)
            return replace(example, final=final), replace(self.inner(other), final=other)
        return self._probes(example, filler)

    def unequal_probes(self, probe: Encoded, filler: list[int]) -> tuple[Encoded, Encoded]:
        """Return a probe with room for a few more tokens, and a longer input that generation may batch it with."""
        if not probe.media:
            probe = Encoded(probe.ids[: (self.context or 2**31) - 6])
        return probe, probe.followed_by(filler)

    def _probes(self, example: Encoded, filler: list[int]) -> tuple[Encoded, Encoded]:
        if not example.media:
            shortest, longest = PROBE_LENGTHS
            ids = (example.ids + filler * shortest)[: max(shortest, len(example))][-longest:]
            example = Encoded(ids[: self.context])
        media = {example.ids[positions[0]] for positions in example.media.values()}
        last = example.ids[-1]
        other = next((token for token in reversed(example.ids) if token != last and token not in media), last ^ 1)
        return example, replace(example, ids=[*example.ids[:-1], other])

    def check_ids(self, ids: Sequence[int]) -> None:
        """Raise a `CaseError` if a user's token ids are not all in the model's vocabulary."""
        size = self.vocabulary() if self.vocabulary else len(self.tokenizer)
        if max(ids) >= size:
            raise CaseError(
                f"The token id {max(ids)} is outside the model's vocabulary, which runs from 0 to {size - 1}."
            )

    def as_text(self, case: Case) -> Case:
        """Return a case as a grader or a reader needs it: with any token ids decoded. It is not for running."""
        if not is_token_ids(case.prompt):
            return case

        def decoded(answer: str) -> str:
            if ids := answer_ids(answer):
                self.check_ids(ids)
                return self.text.joined(ids).strip(" ")
            return answer

        def all_decoded(answers: Answer | None) -> Answer | None:
            return decoded(answers) if isinstance(answers, str) else answers and list(map(decoded, answers))

        self.check_ids(case.prompt)
        expected, foil = all_decoded(case.expected), all_decoded(case.foil)
        return replace(
            case, prompt=self.text.joined(case.prompt), expected=expected, foil=foil, corrupted=None, spans={}
        )

    def grids(self, encoded: Encoded, medium: str) -> list[Grid]:
        """Return where the medium's tokens lie in space and time; empty if they have no known place."""
        if encoded.extents:
            return self.places(encoded).grids
        assert self.rules is not None
        return self.rules.grids(medium, encoded.items[medium], encoded.media[medium], encoded.tensors)

    def places(self, encoded: Encoded) -> Places:
        """Return what each position of a stack of patches or frames shows. It is measured once for each size."""
        (medium,) = encoded.media
        return self.find_places(medium, encoded.extents) if self.find_places else Places()

    def position_labels(self, encoded: Encoded) -> list[str]:
        """Return a label for each position of an input: its token, or the place that it shows."""
        return self.places(encoded).labels(len(encoded)) if encoded.extents else self.labels(encoded.ids)

    def refuse_long_text(self, text: str) -> None:
        """Raise a `CaseError` for a text that cannot fit the context, without tokenizing it."""
        if self.context and len(text) > self.context * _LONGEST_TOKEN:
            raise CaseError(self._too_long(f"{len(text):,} characters"))

    def fitting(self, encoded: Encoded) -> Encoded:
        """Return `encoded`, or raise a `CaseError` if the context cannot hold it. Nothing is ever cut off."""
        final = encoded.final or encoded
        if self.context and final.argument and len(final) > self.context:
            raise CaseError(self._too_long(f"{len(final):,} tokens"))
        return encoded

    def continuation(self, text: str, more: str) -> list[int]:
        """Return the tokens of `more` when it is written after `text`."""
        for lead in (text[-200:], "\n"):  # if it fuses with the text's last token, that token has been read already
            before, after = self._plain_ids(lead), self._plain_ids(lead + more)
            if after[: len(before)] == before and len(after) > len(before):
                return after[len(before) :]
        return self._plain_ids(more)

    def joins_space(self, text: str, answer: str) -> bool:
        """Return whether the space that `text` ends with makes one token with the start of `answer`."""
        before = self._plain_ids(text[-200:])
        return self._plain_ids(text[-200:] + answer)[: len(before)] != before

    def text_after(self, prompt: Encoded, ids: Sequence[int]) -> str:
        """Return the text of a reply, with its leading space, and with any thought as `<think>…</think>`."""
        return "".join(self.reply_pieces(prompt, ids))

    def reply_pieces(self, prompt: Encoded, ids: Sequence[int], specials: bool = False) -> list[str]:
        """Return what each token adds to `text_after`. Special tokens add nothing, unless `specials` is set."""
        pieces = self.text.pieces(ids)
        if not pieces:
            return pieces
        if self.text.verbatim(prompt.ids[-1:])[-1:].isspace() and not self.text.verbatim(ids[:1]).startswith(" "):
            pieces[0] = pieces[0].removeprefix(" ")  # SentencePiece's mark of a word's start
        written = "".join(pieces)
        ends = list(accumulate(map(len, pieces)))
        hidden = set() if specials else set(self.tokenizer.all_special_ids)
        letters = [
            "" if token in hidden else letter for token, piece in zip(ids, pieces, strict=True) for letter in piece
        ]
        for start, stop, marker in self._format.replacements(written, prompt.in_thought):
            letters[start:stop] = [""] * (stop - start - 1) + [marker]
        pieces = ["".join(letters[start:stop]) for start, stop in zip([0, *ends], ends, strict=False)]
        if prompt.in_thought and not prompt.reply:
            pieces[0] = self._format.carried_opening(prompt.text) + pieces[0]
        return pieces

    def words(self, ids: Sequence[int]) -> list[str]:
        """Return each of some unrelated tokens as text, with its leading space."""
        return self.text.words(ids)

    def labels(self, ids: Sequence[int]) -> list[str]:
        """Return each token of a sequence as text. Tokens that share a character each show it."""
        if ids and ids[0] < 0:
            return [f"#{-1 - token}" for token in ids]
        return self.text.labels(ids)

    def locate(self, prompt: Prompt, encoded: Encoded) -> list[tuple[int, str]]:
        """Return each of the user's own texts that is in `encoded.text` verbatim, after the index where it starts."""
        if is_token_ids(prompt):
            return [(0, encoded.text)]
        messages = to_messages(prompt)
        blank: TextPrompt = [{**message, "content": "\0"} for message in messages] if encoded.form.chat else "\0"
        cursor = len(commonprefix([encoded.text, self.render(blank, encoded.items, chat=encoded.form.chat)]))
        located = []
        for text in (text for message in messages for text in texts_of(message)):
            # Templates may strip a message, so look for its core.
            start = encoded.text.find(text.strip(), cursor)
            if start >= 0:
                located.append((start - (len(text) - len(text.lstrip())), text))
                cursor = start + len(text.strip())
        return located

    def render(
        self, prompt: TextPrompt, media: Media, tools: Sequence[Mapping[str, Any]] = (), chat: bool = True
    ) -> str:
        """Return the prompt as the chat template writes it, or with `chat=False` as plain text."""
        markers = {medium: self.rules.marker(medium) for medium in media if self.rules}
        if self._template is None or not chat:
            if not isinstance(prompt, str):
                raise CaseError("The prompt is a list of messages, but no chat template is in use. Give it as text.")
            unplaced = [marker * len(media[medium]) for medium, marker in markers.items() if marker not in prompt]
            return "".join(unplaced) + prompt
        messages = to_messages(prompt)
        if media:
            messages = with_parts(messages, media, markers)
        prefilled = is_prefilled(prompt)
        return self._template.apply(messages, not prefilled, self.thinking, tools, prefilled)

    def _from_ids(self, ids: Sequence[int]) -> Encoded:
        """Return token ids as an input, with the text that they decode to."""
        self.check_ids(ids)
        encoded = self.fitting(Encoded(list(ids), form=Form(chat=False), from_ids=True))
        pieces = self.text.pieces(ids)
        text = "".join(pieces)
        # A token that only begins a character adds no text, and stands for that character.
        offsets = [
            (stop - len(piece), stop if piece else min(stop + 1, len(text)))
            for piece, stop in zip(pieces, accumulate(map(len, pieces)), strict=True)
        ]
        return replace(encoded, text=text, offsets=offsets, response_start=len(text))

    def _turn(
        self, prompt: TextPrompt, media: Media, response: str, form: Form, tools: Sequence[Mapping[str, Any]]
    ) -> Turn:
        text = self.render(prompt, media, tools, form.chat)
        if not form.chat or is_prefilled(prompt):
            return plain_turn(text, response)
        return chat_turn(
            text,
            response,
            form,
            self._format,
            thinking=self.thinking,
            has_tools=bool(tools),
            model_thinks=lambda: bool(self.format.thinks),
        )

    def _tokenize(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """Return a text's tokens and the characters of each, with at most one start token and no appended end token."""
        fast = getattr(self.tokenizer, "is_fast", False)
        out = self.tokenizer(text, return_offsets_mapping=fast, return_special_tokens_mask=True, verbose=False)
        ids = list(out["input_ids"])
        added = out["special_tokens_mask"]
        start = self._extra_start_tokens(ids)
        stop = len(ids)
        while stop > 1 and added[stop - 1]:
            stop -= 1  # an end token that the tokenizer appends would stand between the prompt and its answer
        offsets = [(a, b) for a, b in out["offset_mapping"]] if fast else [(0, 0)] * len(ids)
        return ids[start:stop], offsets[start:stop]

    def _extra_start_tokens(self, ids: list[int]) -> int:
        """Return 1 if the tokenizer put a start token before a text that begins with one, else 0."""
        start = self.tokenizer.bos_token_id
        return int(ids[:2] == [start, start] and self.tokenizer("a")["input_ids"][0] == start)

    def _with_media(self, encoded: Encoded, media: Media) -> Encoded:
        """Return the input after the processor has expanded its placeholders and made its tensors."""
        assert self.rules is not None
        try:
            tensors = self.rules.process(encoded.text, media)
        except (ValueError, TypeError) as error:
            raise CaseError(f"The model's processor refuses the case ({first_line(error)}).") from error
        tensors.pop("attention_mask", None)
        ids = tensors.pop("input_ids")[0].tolist()
        if self._extra_start_tokens(ids):
            ids = ids[1:]
            tensors = {name: tensor[:, 1:] if is_per_token(name) else tensor for name, tensor in tensors.items()}
        offsets = [(0, 0)] * len(ids)
        for old, new, size in SequenceMatcher(None, encoded.ids, ids, autojunk=False).get_matching_blocks():
            offsets[new : new + size] = encoded.offsets[old : old + size]
        positions = self.rules.positions(ids, tensors, media)
        if missing := [medium for medium in positions if not positions[medium]]:
            raise CaseError(f"No tokens could be found for the {missing[0]}. Does the chat template show it?")
        return replace(encoded, ids=ids, offsets=offsets, media=positions, tensors=tensors, items=media)

    def _plain_ids(self, text: str) -> list[int]:
        return list(self._cached_ids(text))

    def _too_long(self, size: str) -> str:
        return f"The prompt is too long: {size}, and the model's context holds {self.context:,} tokens. Shorten it."
