"""The data that the ways of decoding share. Like `worker.types`, it is imported for type checking only."""

from __future__ import annotations

from typing import NotRequired, TypedDict

from mechdx.engine.worker.types import ModelInputs


class StepSettings(TypedDict):
    """What every way of decoding needs."""

    cached: bool
    """Whether to step through a cache. If not, each token takes a whole pass."""
    ends: list[int]
    """The tokens that end a reply."""
    banned: list[int]
    """The tokens that are never written."""


class PromptGroup(TypedDict):
    """Prompts that are run in one pass. A group with no replies is a prefix that later ones go on from."""

    inputs: list[ModelInputs]
    """The prompts; and then, if there are any, the inputs to contrast them with."""
    continues: list[int]
    """For each prompt, the index of its prefix's group, with `inputs` as `joining.begin_after` takes them; or empty."""
    rows: list[int]
    """The row of `inputs` that each reply continues."""
    seeds: list[int]
    room: list[int]
    """How many tokens each reply may have."""


class WritingBatch(TypedDict):
    """A batch of prompts, as `sampling.write` takes it."""

    groups: list[PromptGroup]
    """Just one, unless the rows of caches can be joined."""
    most_rows: int
    """How many replies are written at once. A group waits until there is room for its own."""
    work: tuple[float, list[float]]
    """As in `worker.types.JobCase`."""


class WrittenReply(TypedDict):
    """One reply, as a decoder returns it."""

    ids: list[int]
    ended: bool
    """Whether the model wrote an end token, which is not among the `ids`."""
    logprobs: NotRequired[list[float]]
    top: NotRequired[list[tuple[list[int], list[float]]]]
    """For each step, the likeliest tokens and their log-probabilities."""
