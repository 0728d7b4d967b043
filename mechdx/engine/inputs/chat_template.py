"""A prompt as the model's chat template writes it, and the start of the assistant's turn that follows it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from mechdx.core.case import MEDIA, TextPrompt, texts_of
from mechdx.core.errors import CaseError, first_line
from mechdx.core.thoughts import ends_in_thought, starts_with_thought
from mechdx.engine.inputs.encoded import Form
from mechdx.engine.inputs.reply_format import Message, ReplyFormat
from mechdx.engine.inputs.spacing import after_prompt
from mechdx.media.items import Media


@dataclass(frozen=True)
class ChatTemplate:
    """The chat template of a tokenizer or a processor."""

    holder: Any
    """The tokenizer or processor that has the template."""
    takes_parts: bool
    """Whether a message's content has to be a list of parts, as it has for a processor."""

    def apply(
        self,
        messages: list[Message],
        add_generation_prompt: bool,
        thinking: bool | None,
        tools: Sequence[Mapping[str, Any]] = (),
        prefilled: bool = False,
    ) -> str:
        """Return the messages as text. With `prefilled`, the last message is left open for the model to continue."""
        if self.takes_parts:
            messages = with_parts([dict(message) for message in messages], {}, {})
        switches: dict[str, Any] = {}
        if thinking is not None:
            switches["enable_thinking"] = thinking
        if tools:
            switches["tools"] = list(tools)
        try:
            rendered = self.holder.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=prefilled,
                **switches,
            )
        except Exception as error:
            raise CaseError(f"The chat template refuses the prompt ({first_line(error)}).") from error
        return str(rendered)


class Turn(NamedTuple):
    """A prompt, with the assistant's turn begun."""

    before: str
    """The text up to the forced response."""
    response: str
    """The forced response as the model would write it."""
    in_thought: bool
    """Whether a thought is open at the end."""


def plain_turn(text: str, response: str) -> Turn:
    """Return the turn that continues `text` as it stands: a completion, or a message that the user has begun."""
    return Turn(text, after_prompt(text, response), ends_in_thought(response))


def chat_turn(
    text: str,
    response: str,
    form: Form,
    markers: ReplyFormat,
    *,
    thinking: bool | None,
    has_tools: bool,
    model_thinks: Callable[[], bool],
) -> Turn:
    """Return the assistant's turn, begun so that the next token is what `form.next` asks for.

    Args:
        text: The prompt as the chat template writes it.
        response: The forced start of the reply; may be empty.
        form: How the prompt is put to the model.
        markers: The model's markers of thoughts and answers.
        thinking: The value of `enable_thinking` that the prompt was rendered with.
        has_tools: Whether the prompt offers tools.
        model_thinks: Tells whether the model begins with a thought. It may run the model, so it is called only
            where the answer matters.
    """
    if starts_with_thought(response):
        opened = markers.before_thought(text)
        start = len(text) if opened.startswith(text) else len(opened) - len(markers.opening)
        return Turn(opened[:start], opened[start:] + markers.as_written(response, opened), ends_in_thought(response))
    if not response and form.next == "thought":
        return Turn(markers.before_thought(text), "", True)
    if not response and form.next == "reply" and thinking is not False:
        if thinking and markers.is_closed(text):  # the template ignores the switch
            text = markers.before_thought(text)
        return Turn(text, "", markers.is_open(text))
    if model_thinks() or markers.is_open(text):
        text = markers.before_tool_call(text) if has_tools and not response else markers.before_answer(text)
    return Turn(text, after_prompt(text, response), False)


def is_prefilled(prompt: TextPrompt) -> bool:
    """Return whether a prompt ends with a message of the assistant's, which the model is to continue."""
    return not isinstance(prompt, str) and prompt[-1]["role"] == "assistant"


def to_messages(prompt: TextPrompt) -> list[Message]:
    """Return a prompt as a list of messages that the caller may change."""
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else [dict(message) for message in prompt]


def with_parts(messages: list[Message], media: Media, markers: dict[str, str]) -> list[Message]:
    """Return messages in the form that processors take. Media without a place of their own open the last user's."""
    for message in messages:
        content = message["content"]
        message["content"] = [{"type": "text", "text": content}] if isinstance(content, str) else list(content)
    last = next((message for message in reversed(messages) if message["role"] == "user"), messages[-1])
    for medium in reversed(MEDIA):
        if medium not in media:
            continue
        n_placed = sum(part.get("type") == medium for message in messages for part in message["content"])
        n_placed += sum(text.count(markers[medium] or "\0\0") for message in messages for text in texts_of(message))
        last["content"][:0] = [{"type": medium, medium: ""}] * (len(media[medium]) - n_placed)
    return messages
