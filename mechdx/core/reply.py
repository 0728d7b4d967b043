"""What a model wrote in answer to one call."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from itertools import accumulate
from typing import Any, Literal

from mechdx.core.surrogates import without_surrogates
from mechdx.core.thoughts import ends_in_thought

FinishReason = Literal["stop", "length", "context", "tool_calls", "refused", "filtered"]
Outcome = Literal["complete", "truncated", "refused", "filtered", "empty"]

_CUT = {"length", "context", "max_tokens", "max_output_tokens", "model_length", "max_length"}
_FILTERED = {"filtered", "content_filter", "safety", "recitation", "prohibited_content", "blocklist"}


@dataclass(frozen=True)
class ToolCall:
    """A call to a tool that a reply asks for."""

    name: str
    arguments: Any
    """Parsed from JSON; the text itself if it is malformed."""
    id: str | None = None


@dataclass(frozen=True)
class Reply:
    """A model's reply: its text, why it ended, and whatever else the model gave."""

    text: str
    finish_reason: FinishReason = "stop"
    """"length" is the limit of new tokens, and "context" the end of the model's context."""
    ids: list[int] = field(default_factory=list)
    """A local model's tokens, without the one that ended it."""
    logprobs: list[float] = field(default_factory=list)
    """Each token's log-probability under the model's raw logits, before any temperature."""
    _: KW_ONLY
    tokens: list[str] = field(default_factory=list)
    """Each token as text, if log-probabilities were asked for. A character in several tokens is in the last."""
    top: list[list[tuple[str, float]]] = field(default_factory=list)
    """At each token, the likeliest ones with their log-probabilities. Two of them may read alike."""
    tool_calls: list[ToolCall] = field(default_factory=list)
    reasoning: str = ""
    """Thoughts that a service sent apart from the text."""
    usage: dict[str, int] = field(default_factory=dict)
    """`prompt_tokens` and `reply_tokens`, where they are known."""
    cached: bool = False
    notes: list[str] = field(default_factory=list)
    """What a result has to say of how it was obtained, such as a parameter that the service refused."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "text", without_surrogates(self.text))
        if any(isinstance(step, Mapping) for step in self.top):  # as many services give them
            object.__setattr__(self, "top", [list(dict(step).items()) for step in self.top])

    @property
    def outcome(self) -> Outcome:
        """Whether the reply is complete, or why it holds no answer."""
        if self.finish_reason in ("refused", "filtered"):
            return self.finish_reason
        if self.finish_reason in ("length", "context") or ends_in_thought(self.text):
            return "truncated"
        return "complete" if self.text.strip() or self.tool_calls else "empty"

    def places(self, start: int, stop: int) -> list[int]:
        """Return the indices of the `tokens` that hold `text[start:stop]`; none if the tokens do not spell the text."""
        text_start = "".join(self.tokens).rfind(self.text.strip())
        if text_start < 0:
            return []
        shift = text_start - (len(self.text) - len(self.text.lstrip()))
        start += shift
        stop += shift
        ends = accumulate(map(len, self.tokens))
        spans = ((end - len(token), end) for token, end in zip(self.tokens, ends, strict=True))
        return [index for index, (first, end) in enumerate(spans) if first < stop and max(end, first + 1) > start]


def stored(text: str, finish_reason: str | None) -> Reply:
    """Return a reply from a log, whose `finish_reason` may be in any service's words."""
    word = str(finish_reason).lower().rpartition(".")[2]
    if word in ("refused", "refusal"):
        return Reply(text, "refused")
    if word in _CUT:
        return Reply(text, "length")
    if word in _FILTERED:
        return Reply(text, "filtered")
    return Reply(text, "stop")
