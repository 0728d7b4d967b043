"""What a model wrote."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Reply:
    text: str
    finish_reason: Literal["stop", "length", "context"]
    """The model ended it; it reached the limit of new tokens; or the model's context is full."""
    ids: list[int] = field(default_factory=list)
    """Its tokens, without the one that ended it."""
    logprobs: list[float] = field(default_factory=list)
    """Each token's log-probability under the model's raw logits, before any temperature."""
