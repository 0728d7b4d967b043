"""A case as a clean run and its corruption: what every patching analyzer starts from."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from functools import partial
from os.path import commonprefix
from typing import TYPE_CHECKING, Literal, Protocol

from mechdx.core.case import MEDIA, Case, Region, Span, region
from mechdx.core.errors import CaseError, suggest
from mechdx.engine.inputs.answer_tokens import Metric, Scoring, Target, scoring
from mechdx.engine.inputs.attended_spans import carried_over
from mechdx.engine.inputs.encoded import Encoded
from mechdx.engine.inputs.encoding import Encoder
from mechdx.engine.inputs.prompt_form import form_caveats, pose
from mechdx.engine.inputs.scored_positions import Scored, scoring_over
from mechdx.engine.inputs.spans import common_ends, differing, find_spans, medium_of
from mechdx.media.items import Media, blanked, fitted, same

if TYPE_CHECKING:
    from torch import Tensor

    from mechdx.engine.worker.types import ModelInputs, Score, SiteKey, Spelling

Corruption = Literal["pair", "noise", "gray"]
PairKind = Corruption | Literal["given"]
"""With "given" there is no second input: the values to patch in are another model's, or an ablation's."""

UNEQUAL_LENGTHS = (
    "The clean and corrupted prompts have unequal lengths, so they were aligned on their common prefix and "
    "suffix (the table's `alignment` column has the counts). The tokens between have no counterpart and were not "
    "patched, and the suffix is shifted, so its patches also carry a change of position."
)
_NO_SOURCE = (
    "The case has no source to trace. Give it a `corrupted` prompt, an `image`, `audio` or `video`, "
    'or `spans` such as {"subject": "Paris"} to be corrupted with noise.'
)


class PairModel(Protocol):
    """The part of a white-box model that making a pair needs."""

    encoder: Encoder

    def choose_spelling(self, clean: Encoded, spellings: list[Spelling]) -> int: ...


@dataclass(frozen=True)
class Given:
    """What stands in for a pair's other run. `engine.donors` makes it."""

    values: dict[SiteKey, Tensor]
    """By token. A single number stands for a whole site."""
    score: float = math.nan
    aim_at: Tensor | None = None
    """The clean run's logits, if that run is another model's."""


@dataclass(frozen=True)
class Pair:
    """A clean input and its corruption. All positions are the clean run's."""

    clean: Encoded
    corrupted: Encoded | None
    """None when the corruption is noise on the clean run's source, or when values are `given`."""
    corruption: PairKind
    source_name: str | None
    """The span or medium that is the source; None for the tokens in which two prompts differ."""
    spans: dict[str, list[int]]
    """`source`, each named span and medium, and `last`: the answer position, or all that `scored` asks for."""
    alignment: list[tuple[int, int, int]]
    """Stretches that correspond, as (clean start, corrupted start, length)."""
    scoring: Scoring
    noise_seeds: list[int] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)
    entered: list[ModelInputs] = field(default_factory=list)
    """The two inputs as the decoder receives them, once a job here has run their towers."""
    given: Given | None = None
    in_source: list[int] = field(default_factory=list)
    """The positions of the source in the encoder's input, if the stack is an encoder-decoder's decoder."""

    @property
    def n_positions(self) -> int:
        """How many positions can bear on the answer: all, or in a decoder those up to the last that is scored."""
        return self.spans["last"][-1] + 1 if self.clean.answer_at is None else len(self.clean)

    @property
    def score(self) -> Score:
        """How the worker scores the pair's runs."""
        return {**self.scoring.score, "length": len(self.clean)}

    @property
    def inputs(self) -> list[Encoded]:
        """The clean input, and the corrupted one if there is one."""
        return [self.clean] if self.corrupted is None else [self.clean, self.corrupted]

    @property
    def shifted(self) -> bool:
        """Whether the two inputs have unequal lengths."""
        return self.corrupted is not None and len(self.corrupted) != len(self.clean)

    @property
    def first_difference(self) -> int:
        """The first position at which the two runs can differ."""
        if self.corruption == "given" or self.clean.answer_at is not None or self.clean.source is not None:
            return 0
        if self.corrupted is None:
            return min(self.spans["source"], default=0)
        shared = len(commonprefix([self.clean.ids, self.corrupted.ids]))
        return min([shared, *(positions[0] for positions in self.clean.media.values())])

    @property
    def counterparts(self) -> dict[int, int]:
        """For each clean position that has one, the corrupted run's."""
        return {ours + step: theirs + step for ours, theirs, length in self.alignment for step in range(length)}


def make_pair(
    model: PairModel,
    case: Case,
    *,
    source: str | None,
    corruption: PairKind | None,
    metric: Metric,
    target: Target | None,
    noise_seeds: list[int],
    scored: Scored | None = None,
) -> Pair:
    """Return a case as a clean and a corrupted input, each followed by any tokens that scoring has to force.

    Args:
        model: The model that will be run.
        case: The case.
        source: The span or medium to corrupt. By default, what the case's own corrupted fields change, or else
            its only medium or span.
        corruption: "pair" takes the case's corrupted fields, "noise" noises the source's embeddings, and "gray"
            blanks a medium. "given" corrupts nothing. By default, whichever suits the case and the source.
        metric: What is scored.
        target: Whether the gold answer is scored, or the model's own prediction.
        noise_seeds: A seed for each draw of noise.
        scored: The positions over which the metric is taken, in place of the answer position.
    """
    encoder = model.encoder
    clean = pose(encoder, case)
    caveats = form_caveats(encoder, clean)
    spans = _named_spans(case, source)
    named = {**clean.media, **find_spans(encoder, case, clean, spans, caveats)}
    prompted = clean.source or clean
    in_source = {**prompted.media, **find_spans(encoder, case, prompted, spans, caveats)} if clean.source else {}
    sources = in_source | named
    if source is not None and source not in sources:
        if source in spans:
            raise CaseError(f"The span {source!r} lies in a later stack, so it changes nothing in this one.")
        hint = suggest(source, sources) if sources else " Name it in the case's `spans`."
        raise CaseError(f"The case has no span or medium {source!r}.{hint}")
    if corruption != "given":
        corruption, source = _corruption_and_source(case, source, corruption, sources, spans)

    corrupted = None
    changed = []
    if corruption in ("pair", "gray"):
        prompt, response = case.corrupted_side if corruption == "pair" else (case.prompt, case.response)
        media = (
            _corrupted_media(encoder, case, clean, caveats)
            if corruption == "pair"
            else _blanked_media(prompted, str(source), spans)
        )
        corrupted = carried_over(clean, encoder.encode(prompt, media, response, form=clean.form))
        changed = [medium for medium, items in media.items() if not all(map(same, items, clean.items[medium]))]
        if corrupted.all_ids == clean.all_ids and not changed:
            what = "prompts" if case.corrupted_response is None else "prompts and responses"
            what += " and media" if clean.media else ""
            raise CaseError(f"The clean and corrupted {what} are identical, so there is no difference to trace.")
        if clean.final and corrupted.ids == clean.ids and not set(changed) & set(clean.media):
            raise CaseError("The clean and corrupted inputs differ only outside this stack. Leave `stack` out.")
        if not source:
            only_one_medium = corrupted.all_ids == clean.all_ids and len(changed) == 1
            source = changed[0] if only_one_medium else None

    length = len(clean)
    alignment = [(0, 0, length)] if corrupted is None else _align(clean.ids, corrupted.ids, caveats)
    if source is not None:
        positions = named.get(source, [])
    elif corrupted is None:
        positions = []
    else:
        positions = sorted(
            {
                *differing(clean.ids, corrupted.ids),
                *(position for medium in changed for position in clean.media.get(medium, ())),
            }
        )

    placed = {"source": positions, **{name: span for name, span in named.items() if name != "source"}}
    if scored is None:
        how = scoring(encoder, case, clean, metric, target, partial(model.choose_spelling, clean))
    else:
        how = scoring_over(case, clean, corrupted, placed, metric, scored)
    forced = how.lead + how.tail
    last = clean.last
    if clean.answer_at is None:
        alignment[-1] = (*alignment[-1][:2], alignment[-1][2] + len(forced))
        last = how.positions or [length + len(how.lead) - 1]
    elif corrupted is not None and corrupted.final is None:
        encoder.check_scorable(corrupted, metric)
    return Pair(
        clean=encoder.fitting(clean.followed_by(forced)),
        corrupted=corrupted and encoder.fitting(corrupted.followed_by(forced)),
        corruption=corruption,
        source_name=source,
        spans={**placed, "last": last},
        alignment=alignment,
        scoring=how,
        noise_seeds=noise_seeds if corruption == "noise" else [],
        caveats=caveats + how.caveats,
        in_source=[] if source is None else in_source.get(source, []),
    )


def alone(encoded: Encoded, scored: Scoring) -> Pair:
    """Return an input as a pair with no corruption, for edits that copy nothing."""
    return Pair(encoded, None, "pair", None, {"source": [], "last": encoded.last}, [], scored)


def without_media(pair: Pair) -> Pair:
    """Return the pair without its pixels and sound: light enough to keep once it has been measured."""
    corrupted = None if pair.corrupted is None else _tokens_alone(pair.corrupted)
    return replace(pair, clean=_tokens_alone(pair.clean), corrupted=corrupted, entered=[], given=None)


def _tokens_alone(encoded: Encoded) -> Encoded:
    source, final = (other and _tokens_alone(other) for other in (encoded.source, encoded.final))
    return replace(encoded, tensors={}, items={}, source=source, final=final)


def _named_spans(case: Case, source: str | None) -> dict[str, Span]:
    """Return the case's spans. A source may also name a column of its own, as `subject` is in files of facts."""
    column = case.meta.get(source) if source is not None else None
    spans: dict[str, Span] = {str(source): column} if isinstance(column, str) else {}
    if source == "bbox" and case.bbox is not None:
        spans["bbox"] = region("bbox", {"box": case.bbox})
    return {**spans, **case.spans}


def _corruption_and_source(
    case: Case, source: str | None, corruption: Corruption | None, named: dict[str, list[int]], spans: dict[str, Span]
) -> tuple[Corruption, str | None]:
    """Return the corruption and the source, with defaults for whichever the user left out."""
    paired = bool(case.counterfactual)
    if not source:
        source = "source" if "source" in named else None
    if corruption == "pair" and not paired:
        raise CaseError(
            "`corruption='pair'` needs a `corrupted` prompt, `corrupted_response`, `corrupted_image` or the like."
        )
    if corruption == "pair" or (corruption is None and paired):
        return "pair", source
    if source is None:
        candidates = [name for name in named if name in MEDIA] or (["subject"] if "subject" in named else list(named))
        if len(candidates) > 1:
            raise CaseError(f"Say which span to corrupt with `source`; the case has {', '.join(candidates)}.")
        if not candidates:
            raise CaseError(_NO_SOURCE if not paired else f"`corruption={corruption!r}` needs a span or a medium.")
        source = candidates[0]
    in_media = source not in spans or isinstance(spans[source], Region)
    if corruption == "gray" and not in_media:
        raise CaseError(f"`corruption='gray'` works on media, and the source is the text span {source!r}.")
    return corruption or ("gray" if in_media else "noise"), source


def _blanked_media(clean: Encoded, source: str, spans: dict[str, Span]) -> Media:
    """Return the clean input's media, with the source medium or region blanked."""
    part = spans.get(source)
    if not isinstance(part, Region):
        return {**clean.items, source: [blanked(item) for item in clean.items[source]]}
    medium = medium_of(source, part, clean)
    items = [blanked(item, part) if index == part.index else item for index, item in enumerate(clean.items[medium])]
    return {**clean.items, medium: items}


def _corrupted_media(encoder: Encoder, case: Case, clean: Encoded, caveats: list[str]) -> Media:
    """Return the clean input's media, with the case's counterfactuals in their place and fitted to their size."""
    media = dict(clean.items)
    for medium, others in encoder.read(case, "corrupted_").items():
        items = media.get(medium, [])
        if len(others) != len(items):
            raise CaseError(
                f"The case has {len(items)} in `{medium}` and {len(others)} in `corrupted_{medium}`. Pair them up."
            )
        fits = [fitted(other, item) for other, item in zip(others, items, strict=True)]
        media[medium] = [item for item, _ in fits]
        caveats += {
            f"The corrupted {medium} was {change}, so that their tokens correspond." for _, change in fits if change
        }
    return media


def _align(clean: list[int], corrupted: list[int], caveats: list[str]) -> list[tuple[int, int, int]]:
    """Return the stretches in which two prompts correspond, as `Pair.alignment` holds them."""
    if len(clean) == len(corrupted):
        return [(0, 0, len(clean))]
    prefix, suffix = common_ends(clean, corrupted)
    caveats.append(UNEQUAL_LENGTHS)
    return [(0, 0, prefix), (len(clean) - suffix, len(corrupted) - suffix, suffix)]
