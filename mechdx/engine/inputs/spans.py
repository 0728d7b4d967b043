"""Named parts of a prompt, as token positions after templating and media expansion."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from os.path import commonprefix
from typing import Protocol

from mechdx.core.case import Case, Prompt, Region, Span
from mechdx.core.errors import CaseError
from mechdx.engine.inputs.encoded import Encoded, Form
from mechdx.media.grids import Grid
from mechdx.media.items import Media


class SpanEncoder(Protocol):
    """The part of `encoding.Encoder` that finding a span needs."""

    def locate(self, prompt: Prompt, encoded: Encoded) -> list[tuple[int, str]]: ...

    def grids(self, encoded: Encoded, medium: str) -> list[Grid]: ...

    def encode(self, prompt: Prompt, media: Media | None, response: str | None, *, form: Form) -> Encoded: ...


def case_spans(encoder: SpanEncoder, case: Case, encoded: Encoded, caveats: list[str]) -> dict[str, list[int]]:
    """Return the positions of each medium, each named span and the `last` token; and of a text pair's `source`."""
    positions = {**encoded.media, **find_spans(encoder, case, encoded, case.spans, caveats), "last": encoded.last}
    if case.corrupted is None and case.corrupted_response is None:
        return positions
    prompt, response = case.corrupted_side
    corrupted = encoder.encode(prompt, encoded.items, response, form=encoded.form)
    return {"source": differing(encoded.ids, corrupted.ids), **positions}


def own_text(encoder: SpanEncoder, case: Case, encoded: Encoded) -> list[int]:
    """Return the positions of the user's own words and of a forced response: neither template nor media."""
    texts = [(start, start + len(text)) for start, text in encoder.locate(case.prompt, encoded)]
    media = {position for positions in encoded.media.values() for position in positions}
    reply_start = len(encoded) - encoded.reply
    return [
        position
        for position, offsets in enumerate(encoded.offsets)
        if position not in media
        and (position >= reply_start or not encoded.form.chat or any(_overlaps(offsets, text) for text in texts))
    ]


def find_spans(
    encoder: SpanEncoder, case: Case, encoded: Encoded, spans: Mapping[str, Span], caveats: list[str]
) -> dict[str, list[int]]:
    """Return the tokens that overlap each span. Only the user's own text is searched, never the template's."""
    spans = {name: span for name, span in spans.items() if _lies_in(encoded, span, case)}
    if not spans:
        return {}
    if reserved := spans.keys() & {"last", "between", *encoded.media}:
        raise CaseError(f"The span name {min(reserved)!r} has a meaning of its own. Rename it.")
    texts = [] if encoded.source else encoder.locate(case.prompt, encoded)
    if case.response and encoded.answer_at is None:
        texts.append((encoded.response_start, encoded.text[encoded.response_start :]))
    positions = {}
    for name, span in spans.items():
        if isinstance(span, Region):
            positions[name] = _region_tokens(encoder, name, span, encoded)
            continue
        if encoded.from_ids and not isinstance(span, str):
            positions[name] = list(range(*span))
            continue
        characters = _characters(name, span, case, texts, caveats)
        positions[name] = [
            position for position, offsets in enumerate(encoded.offsets) if _overlaps(offsets, characters)
        ]
        if not positions[name]:
            raise CaseError(f"The span {name!r} covers no token. (Spans need a tokenizer that reports offsets.)")
    return positions


def differing(clean: list[int], corrupted: list[int]) -> list[int]:
    """Return the positions of the clean prompt at which the corrupted one has other tokens."""
    if len(clean) == len(corrupted):
        return [position for position, token in enumerate(clean) if token != corrupted[position]]
    prefix, suffix = common_ends(clean, corrupted)
    return list(range(prefix, len(clean) - (suffix if clean[-1] == corrupted[-1] else 0)))


def common_ends(clean: list[int], corrupted: list[int]) -> tuple[int, int]:
    """Return the lengths of the common prefix and suffix, which do not overlap. The final tokens always correspond."""
    prefix = len(commonprefix([clean[:-1], corrupted[:-1]]))
    return prefix, max(1, len(commonprefix([clean[prefix:][::-1], corrupted[prefix:][::-1]])))


def ranges(positions: Iterable[int]) -> list[tuple[int, int]]:
    """Return positions as rising (start, stop) ranges."""
    stretches: list[tuple[int, int]] = []
    for position in sorted(positions):
        if stretches and stretches[-1][1] == position:
            stretches[-1] = (stretches[-1][0], position + 1)
        else:
            stretches.append((position, position + 1))
    return stretches


def medium_of(name: str, region: Region, encoded: Encoded) -> str:
    """Return the medium that the region called `name` lies in."""
    if region.box and region.seconds:
        possible = ["video"]
    elif region.box:
        possible = ["image", "video"]
    else:
        possible = ["audio", "video"]
    candidates = [medium for medium in possible if medium in encoded.media and region.medium in (None, medium)]
    if not candidates:
        raise CaseError(f"The span {name!r} needs {' or '.join(possible)}.")
    if len(candidates) > 1:
        raise CaseError(f"The span {name!r} could be in the {' or the '.join(candidates)}; give its `medium`.")
    (medium,) = candidates
    if region.index >= len(encoded.items[medium]):
        raise CaseError(f"The span {name!r} is in {medium} {region.index}, and the case has fewer.")
    return medium


def _lies_in(encoded: Encoded, span: Span, case: Case) -> bool:
    """Return whether a span is to be sought in this stack, and not in the one before it or after it."""
    if encoded.source is None and encoded.final is None:
        return True
    in_response = isinstance(span, str) and span.strip() in (case.response or "") and span not in str(case.prompt)
    if encoded.source is not None:
        return in_response
    return isinstance(span, Region) if encoded.media else not in_response


def _overlaps(token: tuple[int, int], characters: tuple[int, int]) -> bool:
    """Return whether a token's range of characters meets another range. An empty one meets none."""
    start, stop = token
    return start < stop and start < characters[1] and stop > characters[0]


def _region_tokens(encoder: SpanEncoder, name: str, region: Region, encoded: Encoded) -> list[int]:
    medium = medium_of(name, region, encoded)
    grids = [grid for grid in encoder.grids(encoded, medium) if grid.item == region.index]
    if not grids:
        raise CaseError(f"The span {name!r} cannot be placed: this model's {medium} tokens have no known grid.")
    positions = [position for grid in grids for position in grid.within(region, encoded.items[medium][region.index])]
    if not positions:
        raise CaseError(f"The span {name!r} lies outside what the model sees of the {medium}.")
    return sorted(positions)


def _characters(
    name: str, span: str | tuple[int, int], case: Case, texts: list[tuple[int, str]], caveats: list[str]
) -> tuple[int, int]:
    """Return a span's range in the templated text. `texts` are the user's own, each after its start there."""
    if not isinstance(span, str):
        if not isinstance(case.prompt, str) or not texts or texts[0][1] != case.prompt:
            raise CaseError(f"The span {name!r} is a range, which needs a prompt of plain text. Give a substring.")
        if not 0 <= span[0] < span[1] <= len(case.prompt):
            raise CaseError(f"The span {name!r}, {span}, is not within the prompt's {len(case.prompt)} characters.")
        return texts[0][0] + span[0], texts[0][0] + span[1]
    # Whole words first, so that "Ann" is not found in "Anna".
    for pattern in (rf"(?<!\w){re.escape(span.strip())}(?!\w)", re.escape(span.strip())):
        hits = [(start + hit.start(), start + hit.end()) for start, text in texts for hit in re.finditer(pattern, text)]
        if hits and span.strip():
            if len(hits) > 1:
                caveats.append(
                    f"The span {name!r} occurs more than once, and the first was used. "
                    "To choose another, give a (start, stop) range of characters."
                )
            return hits[0]
    raise CaseError(f"The span {name!r}, {span!r:.60}, is not in the prompt.")
