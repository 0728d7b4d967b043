"""Rewriting what a case asks. Its media, its earlier messages and its answers stay."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from mechdx.core.case import MEDIA, Case, last_turn, texts_of
from mechdx.grading.gold_answers import decoded, is_missing, read_options
from mechdx.grading.normalization import plain
from mechdx.media.items import items_of

SEAM = "\ufdd0"
"""A code point that Unicode keeps out of texts."""


def reworded(case: Case, text: str, **changes: Any) -> Case:
    """Return the case with `text` in place of `case.asked`, and without what was stored about the old wording."""
    prompt = case.prompt if text == case.asked else case.asking(text).prompt
    stale: dict[str, Any] = dict.fromkeys(("observed", "label", "finish_reason", "corrupted", "corrupted_response"))
    return replace(case, **{"prompt": prompt, "spans": {}, **stale, **changes})


def all_text(case: Case) -> str:
    """Return every text of the prompt, system message included, joined by `SEAM`."""
    if isinstance(prompt := case.text_prompt, str):
        return prompt
    return SEAM.join(text for message in prompt for text in texts_of(message))


def with_all_text(case: Case, text: str) -> Case:
    """Return the case with an edited `all_text`, in which the seams have stayed."""
    if isinstance(prompt := case.text_prompt, str):
        return reworded(case, text)
    texts = iter(text.split(SEAM))
    messages = []
    for message in prompt:
        content = message["content"] or ""
        if isinstance(content, str):
            content = next(texts)
        else:
            content = [{**part, "text": next(texts)} if "text" in part else part for part in content]
        messages.append({**message, "content": content})
    return reworded(case, case.asked, prompt=messages)


def passages_of(case: Case) -> list[str]:
    """Return the texts of a case's `context`, which is a text, or a list of texts or of records with a `text`."""
    passages = decoded(case.context)
    if is_missing(passages):
        return []
    if not isinstance(passages, list | tuple):
        passages = [case.context]
    texts = (
        passage.get("text", passage.get("content", "")) if isinstance(passage, Mapping) else passage
        for passage in passages
    )
    return [str(text).strip() for text in texts if str(text).strip()]


def posed(case: Case) -> Case:
    """Return the case with its `options` listed after the question, unless the question already shows them."""
    options = read_options(case.options) or {}
    text = case.asked
    shown = all(option in plain(text) for option in options.values()) and (
        all(label in text or re.search(rf"\b{label.lower()}[.):\]]", text) for label in options) or " or " in text
    )
    if shown:
        return case
    listing = "\n".join(f"{label}. {option}" for label, option in options.items())
    return replace(case, prompt=case.asking(f"{text}\n{listing}\nAnswer with the letter of the right option.").prompt)


def with_follow_up(case: Case, reply: str, question: str, *, chat: bool, **changes: Any) -> Case:
    """Return the case with a reply and a further question added. Without `chat`, they are written out as text."""
    changes = {"response": None, **changes}
    if isinstance(case.prompt, str) and not chat:
        return reworded(case, f"{case.prompt}\n\n{reply.strip()}\n\n{question}", **changes)
    turns = [{"role": "assistant", "content": reply}, {"role": "user", "content": question}]
    return reworded(case, case.asked, prompt=[*with_placeholders(case), *turns], **changes)


def continued(case: Case) -> Case:
    """Return the case with its forced `response` in the question, for a model whose reply cannot be begun for it."""
    request = "Continue this reply from exactly where it stops, without repeating it:"
    return reworded(case, f"{case.asked}\n\n{request}\n\n{case.response}", response=None)


def with_placeholders(case: Case) -> list[dict[str, Any]]:
    """Return the prompt as messages, with a part such as {"type": "image"} for each item of its media.

    Items for which the prompt has no place open its last user message.
    """
    prompt: Any = [{"role": "user", "content": case.prompt}] if isinstance(case.prompt, str) else case.text_prompt
    messages = [dict(message) for message in prompt]
    parts = [
        part for message in messages if isinstance(message["content"], list | tuple) for part in message["content"]
    ]
    placed = [part.get("type") for part in parts if isinstance(part, Mapping)]
    missing = [
        {"type": medium}
        for medium in MEDIA
        for _ in range(len(items_of(medium, getattr(case, medium))) - placed.count(medium))
    ]
    if missing:
        last = messages[last_turn(messages)]
        content = last["content"] or ""
        last["content"] = [*missing, *([{"type": "text", "text": content}] if isinstance(content, str) else content)]
    return messages
