"""Where the tokens that a model's edits name lie in an input: an edit's `at`, and the source of an `Attend`."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from mechdx.core.case import MEDIA, Case, Region
from mechdx.core.edits import Attend, Edit
from mechdx.core.errors import CaseError
from mechdx.core.journal import Journal
from mechdx.core.positions import stretches
from mechdx.engine.inputs.encoded import Encoded, row_starts
from mechdx.engine.inputs.spans import SpanEncoder, common_ends, find_spans, medium_of, own_text, ranges

if TYPE_CHECKING:
    from mechdx.engine.worker.types import EditedTokens


class Source(NamedTuple):
    """A span or a medium that an edit names; or with a seed as `elsewhere`, as many other tokens."""

    name: str
    elsewhere: int | None = None

    @property
    def key(self) -> str:
        """Its name in `Encoded.sources` and in a frame. Edits of the same tokens share it."""
        return repr(tuple(self))

    def positions(self, encoded: Encoded) -> list[int]:
        """Return its positions in an input; none if the input lacks it."""
        return encoded.sources.get(self.key, encoded.media.get(self.name, []) if self.elsewhere is None else [])


def sources_of(edits: Iterable[Edit]) -> list[Source]:
    """Return the spans and media that these edits name, each once."""
    sources = []
    for edit in edits:
        if isinstance(edit, Attend):
            sources.append(Source(edit.source, edit.elsewhere))
        if isinstance(edit.at, str):
            sources.append(Source(edit.at))
    return list(dict.fromkeys(sources))


def edited_tokens(edit: Edit) -> EditedTokens:
    """Return an edit's `on` and `at` as `worker.edited_tokens` takes them."""
    if isinstance(edit.at, str):
        return {"on": edit.on, "span": Source(edit.at).key}
    return {"on": edit.on} if edit.at is None else {"on": edit.on, "stretches": stretches(edit.at)}


def source_ranges(edits: Iterable[Edit], batch: Sequence[Encoded]) -> dict[str, list[list[tuple[int, int]]]]:
    """Return each source's ranges in each row of a padded batch."""
    rows = list(zip(batch, row_starts(batch), strict=True))
    return {
        source.key: [ranges(start + position for position in source.positions(encoded)) for encoded, start in rows]
        for source in sources_of(edits)
    }


def with_sources(encoder: SpanEncoder, edits: Sequence[Edit], case: Case, encoded: Encoded) -> Encoded:
    """Return the input with those of these edits added to its `sources`."""
    wanted = sources_of(edits)
    spans = {name: case.spans[name] for name, _ in wanted if name in case.spans}
    named = {**encoded.media, **find_spans(encoder, case, encoded, spans, [])}
    sources = dict(encoded.sources)
    for source in wanted:
        if source.name not in named:
            continue
        if source.elsewhere is not None:
            sources[source.key] = _control_positions(encoder, case, encoded, source, named[source.name])
        elif source.name in spans:
            sources[source.key] = named[source.name]
    return replace(encoded, sources=sources)


def carried_over(clean: Encoded, corrupted: Encoded) -> Encoded:
    """Return `corrupted` with, as its sources, the tokens that stand in the place of the clean input's."""
    if not clean.sources or len(clean) == len(corrupted):
        return replace(corrupted, sources=clean.sources)
    prefix, suffix = common_ends(clean.ids, corrupted.ids)
    shift = len(corrupted) - len(clean)
    middle = range(prefix, len(clean) - suffix)
    # Where the clean prompt has nothing in between, the tokens on both sides stand for the gap.
    between = set(middle) or {prefix - 1, prefix}
    sources = {}
    for key, positions in clean.sources.items():
        kept = [position if position < prefix else position + shift for position in positions if position not in middle]
        if between <= set(positions):
            kept.extend(range(prefix, len(corrupted) - suffix))
        elif any(position in middle for position in positions):
            raise CaseError(
                "An edit of the model names a span that has no clear place in the `corrupted` prompt. "
                "Give the two prompts as many tokens, or let the span cover all that differs."
            )
        sources[key] = sorted(kept)
    return replace(corrupted, sources=sources)


def note_absent(edits: Sequence[Edit], inputs: Iterable[Encoded], journal: Journal, n_new: int = 0) -> None:
    """Give each of the `absences` as a caveat; and as a warning, since a trace or a reply has no place for caveats."""
    for sentence in absences(edits, inputs, n_new):
        if sentence not in journal.caveats:
            warnings.warn(sentence, stacklevel=2)
        journal.caveat(sentence)


def absences(edits: Sequence[Edit], inputs: Iterable[Encoded], n_new: int = 0) -> list[str]:
    """Return a sentence for whatever an edit names and some input lacks, even with `n_new` tokens written after it.

    A misspelt name, a span that a rewording has lost, or a position past the end must not pass for an edit without
    effect.
    """
    sentences = {
        f"Some inputs have no {lacking}, so `{type(edit).__name__}` left them as they are{where}."
        for encoded in (inputs if edits else ())
        for edit in edits
        for lacking, where in _lacking(edit, encoded, n_new)
    }
    return sorted(sentences)


def _lacking(edit: Edit, encoded: Encoded, n_new: int) -> Iterator[tuple[str, str]]:
    """Yield what an edit names and an input lacks; each with " there" if the edit may touch other tokens."""
    for source in sources_of([edit]):
        if not source.positions(encoded):
            name = source.name
            yield name if name in MEDIA else f"span {name!r} (plain text and reworded prompts have no spans)", ""
    reply = len(encoded) - encoded.reply
    start = reply if edit.on == "generated" else 0
    stop = reply if edit.on == "prompt" else len(encoded) + n_new
    token = "token" if edit.on == "both" else f"{edit.on} token"
    if isinstance(edit.at, str):
        positions = Source(edit.at).positions(encoded)
        if positions and not any(start <= position < stop for position in positions):
            yield f"{token} in {edit.at!r}", ""
    elif edit.at is not None:
        placed = ([end + reply if end < 0 else end for end in ends] for ends in stretches(edit.at))
        if any(max(first, start) > min(last, stop - 1) for first, last in placed):
            if isinstance(edit.at, tuple):
                yield f"{token} at some of {list(edit.at)}", " there"
            else:
                yield f"{token} at {edit.at}", ""


def _control_positions(
    encoder: SpanEncoder, case: Case, encoded: Encoded, source: Source, positions: list[int]
) -> list[int]:
    """Return a run of as many other tokens, of the source's own kind if there are any. Never the first: a sink."""
    span = case.spans.get(source.name)
    free = set(range(1, len(encoded) - encoded.reply - 1)) - set(positions)
    medium = encoded.media[medium_of(source.name, span, encoded)] if isinstance(span, Region) else []
    pool = sorted(free.intersection(medium) or free.intersection(own_text(encoder, case, encoded)) or free)
    rng = np.random.default_rng([abs(source.elsewhere or 0), *encoded.ids[: len(encoded) - encoded.reply]])
    start = int(rng.integers(max(len(pool) - len(positions), 0) + 1))
    return pool[start : start + len(positions)]
