"""Tool calls on a local model. They are offered only if a known call survives the chat template and a parser."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count
from os.path import commonprefix
from typing import Any

from mechdx.core.case import Case, TextPrompt
from mechdx.core.errors import CaseError
from mechdx.core.reply import Reply, ToolCall
from mechdx.core.thoughts import after_thoughts, find_thoughts
from mechdx.engine.inputs.encoded import Encoded, Form
from mechdx.engine.inputs.encoding import Encoder
from mechdx.engine.inputs.reply_format import Message
from mechdx.engine.inputs.tool_parsers import PARSERS, Parser, Tools, as_function, shipped_parser

_KINDS = {"parcel": "string", "days": "integer", "express": "boolean"}
_TOOL = {
    "name": "track_parcel",
    "description": "Find a parcel by its code.",
    "parameters": {
        "type": "object",
        "properties": {name: {"type": kind, "description": f"The {name}."} for name, kind in _KINDS.items()},
        "required": list(_KINDS),
    },
}
_CALLS = [ToolCall("track_parcel", {"parcel": code, "days": 3, "express": True}) for code in ("4071", "5082")]
_RESULTS = ("It is in Tromso.", "It is in Cusco.")
_QUESTION = {"role": "user", "content": "Where is it?"}


@dataclass(frozen=True)
class ToolUse:
    """How one model is offered tools, and how its calls are read."""

    encoder: Encoder
    parser: Parser
    parallel: bool
    """Whether the template shows several calls in one turn. If not, each gets a turn of its own."""

    def encode(self, case: Case, tools: Tools) -> Encoded:
        """Encode a case, with the tools on offer, for the model to write its reply."""
        prompt = _for_template(case.text_prompt, self.parallel)
        offered = [as_function(tool) for tool in tools]
        encoded = self.encoder.encode(
            prompt, self.encoder.read(case), case.response, form=Form(next="reply"), tools=offered
        )
        return self.encoder.with_sources(replace(case, prompt=prompt), encoded)

    def parsed(self, case: Case, prompt: Encoded, reply: Reply, tools: Tools) -> Reply:
        """Return the reply, with its calls taken out of its text. A call inside a thought is no call."""
        text = (case.response or "") + "".join(self.encoder.reply_pieces(prompt, reply.ids, specials=True))
        content, calls = self.parser(after_thoughts(text), tools)
        if not calls:
            return reply
        for special in self.encoder.tokenizer.all_special_tokens:
            content = content.replace(special, "")
        reason = "tool_calls" if reply.finish_reason == "stop" else reply.finish_reason
        thought = "\n".join(text[slice(*block.words)].strip() for block in find_thoughts(text))
        return replace(reply, text=content.strip(), finish_reason=reason, tool_calls=calls, reasoning=thought)


def tool_use(encoder: Encoder, end_tokens: Sequence[int]) -> ToolUse | str:
    """Return how this model calls tools, or why it cannot. No weight is used."""
    if not encoder.chat:
        return "no chat template is in use, so it cannot be shown tools"
    try:
        asked = _known_conversation(encoder, 0)
        if str(_TOOL["description"]) not in asked:
            return "its chat template does not show tools"
        answered = _known_conversation(encoder, 1)
    except CaseError as error:
        return f"its chat template fails on tools ({error.__cause__})"
    if _RESULTS[0] not in answered:
        return "its chat template does not show what a tool returns"
    start = len(re.sub(r"[<\[][^>\]\s]*$", "", commonprefix([asked, answered])))  # "<think>" and "<tool_call>" differ
    ids = encoder.tokenizer.encode(answered[start : answered.index(_RESULTS[0])], add_special_tokens=False)
    end = next((index for index, token in enumerate(ids) if token in end_tokens), None)
    written = after_thoughts(encoder.text.verbatim(ids[:end]))
    parsers = list(PARSERS)
    if getattr(encoder.tokenizer, "response_template", None):
        parsers.append(shipped_parser(encoder.tokenizer))
    parser = next((parser for parser in parsers if parser(written, [_TOOL])[1] == _CALLS[:1]), None)
    if parser is None:
        return f"its chat template writes a tool call in a form that cannot be read back: {written.strip()!r:.120}"
    two_calls = ""
    with suppress(CaseError):
        two_calls = _known_conversation(encoder, 2)
    return ToolUse(encoder, parser, all(text in two_calls for text in (*_RESULTS, _CALLS[1].arguments["parcel"])))


def _known_conversation(encoder: Encoder, n_calls: int) -> str:
    """Return the prompt once this many of the known calls have been made, in one turn, and answered."""
    calls = [
        {"id": str(index), "name": call.name, "arguments": call.arguments}
        for index, call in enumerate(_CALLS[:n_calls])
    ]
    messages: list[Message] = [_QUESTION]
    if calls:
        messages.append({"role": "assistant", "content": "", "tool_calls": calls})
    for index, text in enumerate(_RESULTS[:n_calls]):
        messages.append({"role": "tool", "tool_call_id": str(index), "content": text})
    return encoder.render(_for_template(messages, True), {}, [as_function(_TOOL)])


def _for_template(prompt: TextPrompt, parallel: bool) -> TextPrompt:
    """Return a conversation in the form that every template accepts.

    Templates take arguments as objects and no null content, and Mistral's only ids of nine letters or digits.
    """
    if isinstance(prompt, str):
        return prompt
    numbers = count(1)
    messages = []
    calls: dict[Any, dict[str, Any]] = {}
    for given in prompt:
        message = {**given, "content": given["content"] or ""}
        if given_calls := message.pop("tool_calls", None):
            message["tool_calls"] = [_with_id(call, f"call{next(numbers):05}") for call in given_calls]
            calls = dict(zip((call.get("id") for call in given_calls), message["tool_calls"], strict=True))
        elif message["role"] == "tool" and (answered := calls.get(message.get("tool_call_id"))):
            message |= {"tool_call_id": answered["id"], "name": answered["function"]["name"]}
        messages.append(message)
    return messages if parallel else list(_one_call_per_turn(messages))


def _with_id(given: Mapping[str, Any], call_id: str) -> dict[str, Any]:
    """Return a call in the templates' form, under a new id and with its arguments as an object."""
    function = given.get("function", given)
    arguments: Any = function.get("arguments") or {}
    with suppress(ValueError, TypeError):
        arguments = json.loads(arguments)
    arguments = arguments if isinstance(arguments, Mapping) else {"malformed": arguments}
    return {"id": call_id, "type": "function", "function": {"name": function.get("name", ""), "arguments": arguments}}


def _one_call_per_turn(messages: list[Message]) -> Iterator[Message]:
    """Yield the messages, with each call in a turn of its own and its result right after it."""
    results = {message.get("tool_call_id"): message for message in messages if message["role"] == "tool"}
    call_ids = {call["id"] for message in messages for call in message.get("tool_calls", ())}
    for message in messages:
        for index, call in enumerate(message.get("tool_calls", ())):
            yield {**message, "content": "" if index else message["content"], "tool_calls": [call]}
            if call["id"] in results:
                yield results[call["id"]]
        if "tool_calls" not in message and message.get("tool_call_id") not in call_ids:
            yield message
