"""What a server drops while it answers as if all were well: a medium, or the part of a prompt past its context."""

import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from mechdx.core.case import Case, texts_of
from mechdx.core.errors import CaseError
from mechdx.core.reply import Reply
from mechdx.models.protocol import Call

_FEWEST_TOKENS = 100
"""No context is this short."""
_CHARACTERS_A_TOKEN = 6
"""More than ordinary text has."""


class Losses:
    """Finds what a server drops, by short probes that `ask` sends."""

    def __init__(self, name: str, ask: Callable[[Call], Reply]) -> None:
        self._name = name
        self._ask = ask
        self._lock = threading.Lock()
        self.expected = False
        """Whether the server is one that is known to drop both, as Ollama does."""
        self._ignored: dict[str, bool] = {}
        self._cut_at: dict[int, bool] = {}
        """For a count of tokens, whether it is the one to which prompts are cut."""
        self._longest = _FEWEST_TOKENS
        """The most tokens that the server has been seen to read."""

    def check_media(self, case: Case) -> None:
        """Raise `CaseError` if the server ignores one of a case's media."""
        for medium in sorted(case.modalities - {"text"}):
            with self._lock:
                if medium not in self._ignored:
                    self._ignored[medium] = self._ignores(medium, getattr(case, medium))
            if self._ignored[medium]:
                raise CaseError(
                    f"{self._name} ignores {medium}: its reply does not depend on it. Serve a model that takes it."
                )

    def check_prompt(self, call: Call, reply: Reply) -> None:
        """Raise `CaseError` if the server read only a part of the prompt."""
        tokens = reply.usage.get("prompt_tokens")
        if tokens and self._is_cut(call, tokens):
            raise CaseError(
                f"{self._name} cannot fit the prompt: its `usage` shows that it read only {tokens:,} tokens, and "
                "dropped the rest. Give the server a longer context; for Ollama, set OLLAMA_CONTEXT_LENGTH."
            )

    def _ignores(self, medium: str, given: Any) -> bool:
        """Return whether the server's reply is the same with a medium as without it."""

        def described(top: int | None = None, **media: Any) -> Reply:
            return self._ask(Call(Case("Describe this.", **media), max_new_tokens=16, top=top))

        shown, blind = described(None, **{medium: given}), described()
        if shown == blind and (shown.text or shown.reasoning):
            return True
        if not (self.expected and medium == "image"):
            return False
        # Ollama leaves a mark in the prompt for an image that it drops.
        black, white = (described(0, image=np.full((64, 64, 3), level, np.uint8)) for level in (0, 255))
        alike = bool(black.logprobs) and black.tokens == white.tokens
        return alike and np.allclose(black.logprobs, white.logprobs, rtol=0, atol=0.02)

    def _is_cut(self, call: Call, tokens: int) -> bool:
        """Return whether a prompt that was counted as `tokens` was cut. Only a suspicious count is probed."""
        prompt = call.case.text_prompt
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
        turns = [index for index, message in enumerate(messages) if message["role"] not in ("system", "developer")]
        text = "".join(part for message in messages for part in texts_of(message))
        too_few = tokens >= _FEWEST_TOKENS and len(text) > _CHARACTERS_A_TOKEN * tokens
        # Ollama drops a conversation's first turns whole, which leaves any count.
        turns_at_risk = len(turns) > 1 and (len(text.encode()) > self._longest if self.expected else too_few)
        at_limit = (tokens > 1000 and (tokens + 2) % 1024 <= 4) or (self.expected and tokens >= self._longest)
        if not (turns and (too_few or turns_at_risk or at_limit or self._cut_at.get(tokens))):
            return False
        with self._lock:
            if turns_at_risk:
                return self._count_is_stuck(call, messages, turns[0], tokens)
            if tokens not in self._cut_at:
                self._cut_at[tokens] = self._count_is_stuck(call, messages, turns[0], tokens)
            return self._cut_at[tokens]

    def _count_is_stuck(self, call: Call, messages: list[Any], first: int, tokens: int) -> bool:
        """Return whether more words in the first turn leave the count of tokens as it was."""
        content = messages[first]["content"] or ""
        filler = " and" * (tokens // 2 + 1)
        longer = content + filler if isinstance(content, str) else [*content, {"type": "text", "text": filler}]
        padded = [*messages[:first], {**messages[first], "content": longer}, *messages[first + 1 :]]
        try:
            counted = self._count(replace(call, case=replace(call.case, prompt=padded, spans={})))
        except CaseError:  # it refuses what does not fit
            return False
        self._longest = max(self._longest, tokens, counted)
        return counted == tokens and self._count(Call(Case("Hi"))) != tokens  # some proxies give one count for all

    def _count(self, call: Call) -> int:
        """Return how many tokens the server counts in a call's prompt."""
        return self._ask(replace(call, max_new_tokens=1, top=None)).usage.get("prompt_tokens", 0)
