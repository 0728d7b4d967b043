"""The passes that take a batch's prompts up to their first token, with each prefix that they share computed once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from os.path import commonprefix
from typing import Any

import torch

from mechdx.core.digest import digest
from mechdx.engine.base import EngineModel
from mechdx.engine.inputs.encoded import Encoded, is_per_token
from mechdx.engine.worker.edited_tokens import in_span, touched


@dataclass(eq=False)
class PromptPass:
    """A pass over the last `width` tokens of some prompts; or, if it has a `stop`, of a prefix of its one prompt."""

    prompts: list[int]
    width: int
    continues: list[PromptPass] = field(default_factory=list)
    """For each prompt, the pass over the prefix that it goes on from. Without these, the prompts are padded."""
    stop: int = 0


@dataclass(frozen=True, kw_only=True)
class Limits:
    """What passes cost, and how large they may be."""

    pass_tokens: int
    """Starting a pass costs as much as this many tokens."""
    batch_tokens: int
    batch_rows: int
    """The replies that one pass may begin."""
    wave_rows: int
    """Prompts are taken in waves of this many replies, so that few prefixes are held at once."""
    croppable: float | None
    """The longest prefix whose cache can forget its last tokens; None if no prefix may be shared."""


def prompt_passes(
    model: EngineModel, prompts: Sequence[Encoded], n_replies: Sequence[int], limits: Limits
) -> list[PromptPass]:
    """Return the cheaper of the passes with and without shared prefixes. A prefix comes before those that need it."""
    plans = [_in_passes(prompts, n_replies, dict.fromkeys(range(len(prompts))), limits)]
    if limits.croppable is not None and len(prompts) > 1:
        tokens = [_as_computed(model, prompt) for prompt in prompts]
        plans.append(_in_passes(prompts, n_replies, _shared_prefixes(prompts, tokens, limits.pass_tokens), limits))
    return min(plans, key=lambda plan: sum(limits.pass_tokens + one.width * len(one.prompts) for one in plan))


def first_cut(prompt: Encoded) -> int:
    """Return the length of the shortest prefix after which a prompt can go on as text.

    It has all the media, whose tokens may attend both ways, and one more token, from whose position the rest count on.
    """
    return max((positions[-1] + 2 for positions in prompt.media.values()), default=1)


def _as_computed(model: EngineModel, prompt: Encoded) -> list[Any]:
    """Return what each position is computed from, beside the earlier ones: its token, and how the edits treat it."""
    columns: list[list[Any]] = [prompt.ids]
    whole: list[Any] = [{name: value for name, value in prompt.tensors.items() if not is_per_token(name)}]
    if frame := model.frame([prompt]):
        layout = model.layout
        positions = torch.arange(len(prompt))
        edits: list[Any] = [edit for at_site in layout.get("edits", {}).values() for edit in at_site]
        by_tokens = {repr((edit["on"], edit.get("stretches"), edit.get("span"))): edit for edit in edits}
        columns += [touched(edit, frame, positions)[0].tolist() for edit in by_tokens.values()]
        sources = dict.fromkeys(edit["source"] for edit in edits if "source" in edit)
        columns += [in_span(frame, source, positions)[0].tolist() for source in sources]
        for key in layout.get("templates", ()):
            rows = frame[key][0]
            columns.append([*rows, *range(rows[-1] + 1, rows[-1] + len(prompt))][: len(prompt)])
        whole += [rows for key, rows in frame.items() if key.partition("/")[0] in layout.get("other_stacks", ())]
    tokens: list[Any] = list(zip(*columns, strict=True))
    return [(digest(whole), *tokens[0]), *tokens[1:]]


def _shared_prefixes(
    prompts: Sequence[Encoded], tokens: list[list[Any]], pass_tokens: int
) -> dict[int, PromptPass | None]:
    """Return the pass over each prompt's longest prefix that is worth one, with prompts that begin alike together."""
    order = sorted(range(len(prompts)), key=tokens.__getitem__)
    prefixes: dict[int, PromptPass | None] = dict.fromkeys(order)
    branches: list[tuple[list[int], PromptPass | None]] = [(order, None)]
    while branches:
        members, parent = branches.pop()
        common = len(commonprefix([tokens[members[0]], tokens[members[-1]]]))
        stop = min(common, *(len(prompts[member]) - 1 for member in members))  # the last token gives the logits
        width = stop - (parent.stop if parent else 0)
        if width * (len(members) - 1) > pass_tokens and stop >= first_cut(prompts[members[0]]):
            parent = PromptPass(members[:1], width, [parent] if parent else [], stop)
            prefixes.update(dict.fromkeys(members, parent))
        following = {member: tokens[member][common] for member in members if len(tokens[member]) > common}
        for _, group in groupby(following, following.__getitem__):
            if len(alike := list(group)) > 1:
                branches.append((alike, parent))
    return prefixes


def _in_passes(
    prompts: Sequence[Encoded], n_replies: Sequence[int], prefixes: dict[int, PromptPass | None], limits: Limits
) -> list[PromptPass]:
    """Return passes over the prefixes, and over the rest of the prompts with those of like length together."""
    rest = {index: len(prompts[index]) - (prefix.stop if prefix else 0) for index, prefix in prefixes.items()}
    waves = {}
    n_before = 0
    for index in prefixes:
        waves[index] = n_before // limits.wave_rows
        n_before += n_replies[index]

    def fits(last: PromptPass, index: int) -> bool:
        """Return whether a prompt, with no more tokens left than those in the pass, should be in it too."""
        prefix = prefixes[index]
        extra = last.width - rest[index]
        if prefix is None:
            allowed = not last.continues and not prompts[index].tensors  # alone, its picture is found in the store
        else:
            may_crop = prefix.stop <= (limits.croppable or 0) and prefix.stop - extra >= first_cut(prompts[index])
            allowed = bool(last.continues) and (not extra or may_crop)
        members = [*last.prompts, index]
        wasted = sum(last.width - rest[member] for member in members)
        return (
            allowed
            and extra >= 0
            and wasted <= limits.pass_tokens
            and last.width * len(members) <= limits.batch_tokens
            and sum(n_replies[member] for member in members) <= limits.batch_rows
        )

    ends: list[PromptPass] = []
    for index in sorted(prefixes, key=lambda index: (waves[index], prefixes[index] is None, -rest[index])):
        if not (ends and fits(ends[-1], index)):
            ends.append(PromptPass([], rest[index]))
        ends[-1].prompts.append(index)
        if prefix := prefixes[index]:
            ends[-1].continues.append(prefix)
    return list(dict.fromkeys(one for end in ends for one in _with_prefixes(end)))


def _with_prefixes(last: PromptPass) -> list[PromptPass]:
    """Return a pass after all that it goes on from."""
    passes: list[PromptPass] = []
    for prefix in dict.fromkeys(last.continues):
        chain = [prefix]
        while chain[-1].continues:
            chain += chain[-1].continues
        passes += reversed(chain)
    return [*passes, last]
