"""A corrupted prompt fitted to the clean one's length, for circuits, which corrupt an edge at every position.

The tokens are aligned, and not their activations: those of a shifted run carry its positions, and cutting an edge would
then move the circuit's heads about as well as corrupt them.
"""

from __future__ import annotations

from dataclasses import replace
from difflib import SequenceMatcher
from typing import TYPE_CHECKING

from mechdx.core.errors import CaseError
from mechdx.engine.inputs.encoded import is_per_token
from mechdx.engine.inputs.pairs import UNEQUAL_LENGTHS, Pair

if TYPE_CHECKING:
    from mechdx.engine.inputs.encoding import Encoder

_FITTED = (
    "The clean and corrupted prompts have unequal lengths, so the corrupted one was aligned to the clean one, by "
    "dropping or repeating tokens where they differ. The table's `corrupted_text` is what was run."
)


def with_equal_lengths(encoder: Encoder, pair: Pair) -> Pair:
    """Return the pair with one corrupted token for each clean one, or raise a `CaseError` if that cannot be."""
    clean, corrupted = pair.clean, pair.corrupted
    if corrupted is None or not pair.shifted:
        return pair
    taken = _counterparts(clean.ids, corrupted.ids, pair.alignment)
    ids = [corrupted.ids[position] for position in taken]
    for medium, theirs in corrupted.media.items():
        in_medium = set(theirs)
        moved = [(ours, position) for ours, position in enumerate(taken) if position in in_medium]
        if [ours for ours, _ in moved] != clean.media[medium] or [position for _, position in moved] != theirs:
            raise CaseError(f"The prompts have unequal lengths, and aligning them would change the {medium}'s tokens.")
    if clean.answer_at and [taken[position] for position in clean.answer_at] != corrupted.last:
        raise CaseError("The prompts have unequal lengths, and aligning them would move the mask.")
    if ids == clean.ids and not clean.media:
        raise CaseError(
            "The corrupted prompt only adds tokens, so aligned to the clean one it does not differ. Give the clean "
            "prompt neutral tokens in their place."
        )
    fitted = replace(
        corrupted,
        ids=ids,
        text=encoder.text.verbatim(ids[: len(ids) - len(pair.scoring.lead + pair.scoring.tail)]),
        offsets=[(0, 0)] * len(ids),
        media=clean.media,
        tensors={name: clean.tensors[name] if is_per_token(name) else one for name, one in corrupted.tensors.items()},
        reply=clean.reply,
        sources=clean.sources,
        answer_at=clean.answer_at,
    )
    caveats = [_FITTED if caveat == UNEQUAL_LENGTHS else caveat for caveat in pair.caveats]
    return replace(pair, corrupted=fitted, alignment=[(0, 0, len(ids))], caveats=caveats, entered=[])


def _counterparts(clean: list[int], corrupted: list[int], alignment: list[tuple[int, int, int]]) -> list[int]:
    """Return a position of the corrupted prompt for every position of the clean one.

    The common prefix and suffix correspond, and so do runs of equal tokens between them. In each gap that is left, the
    corrupted tokens are spread evenly over the clean ones, last on last. If it has none, a neighbour stands in.
    """
    prefix, suffix = alignment
    start = prefix[2]
    matcher = SequenceMatcher(None, clean[start : suffix[0]], corrupted[start : suffix[1]], autojunk=False)
    runs = [(start + ours, start + theirs, size) for ours, theirs, size in matcher.get_matching_blocks() if size]
    taken: list[int] = []
    reached = 0  # in the corrupted prompt
    for ours, theirs, size in (prefix, *runs, suffix):
        n_ours, n_theirs = ours - len(taken), theirs - reached
        taken += [max(theirs - 1 - back * n_theirs // n_ours, 0) for back in reversed(range(n_ours))]
        taken += range(theirs, theirs + size)
        reached = theirs + size
    return taken
