"""A case as a clean run and its corruption: what every patching analyzer starts from."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from os.path import commonprefix
from typing import TYPE_CHECKING, Literal

from mechdx.core.case import Case, Span
from mechdx.core.errors import CaseError, suggest
from mechdx.engine.answers import Metric, Scoring, Target, scoring
from mechdx.engine.encoding import Encoded, Encoder
from mechdx.engine.spans import find_spans
from mechdx.readers.images import flattened, read_images

if TYPE_CHECKING:
    from PIL.Image import Image

Corruption = Literal["pair", "noise", "gray"]

_NO_SOURCE = (
    "The case has no source to trace. Give it a `corrupted` prompt, an `image`, "
    'or `spans` such as {"subject": "Paris"} to be corrupted with noise.'
)


@dataclass(frozen=True)
class Pair:
    """Positions are the clean run's."""

    clean: Encoded
    corrupted: Encoded | None
    """None when the corruption is noise on the clean run's source."""
    corruption: Corruption
    source_name: str | None
    """The span or medium that is the source; None for the tokens in which two prompts differ."""
    spans: dict[str, list[int]]
    """`source`, each named span and medium, and `last`: the answer position."""
    alignment: list[tuple[int, int, int]]
    """Stretches that correspond, as (clean start, corrupted start, length)."""
    scoring: Scoring
    noise_seeds: list[int] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)

    @property
    def shifted(self) -> bool:
        return self.corrupted is not None and len(self.corrupted) != len(self.clean)

    @property
    def counterparts(self) -> dict[int, int]:
        """For each clean position that has one, the corrupted run's."""
        return {ours + step: theirs + step for ours, theirs, length in self.alignment for step in range(length)}


def make_pair(
    encoder: Encoder,
    case: Case,
    *,
    source: str | None,
    corruption: Corruption | None,
    metric: Metric,
    target: Target | None,
    noise_seeds: list[int],
) -> Pair:
    caveats: list[str] = []
    images = read_images(case.image)
    clean = encoder.encode(case.prompt, images, case.response)
    named = {**clean.media, **find_spans(encoder, case, clean, _named_spans(case, source), caveats)}
    if source is not None and source not in named:
        hint = suggest(source, named) if named else " Name it in the case's `spans`."
        raise CaseError(f"The case has no span or medium {source!r}.{hint}")
    corruption, source = _choose(case, source, corruption, named)

    corrupted = None
    if corruption != "noise":
        prompt = case.corrupted if corruption == "pair" and case.corrupted is not None else case.prompt
        others = (
            [flattened(image) for image in images] if corruption == "gray" else _other_images(case, images, caveats)
        )
        corrupted = encoder.encode(prompt, others, case.response)
        same_images = others == images
        if corrupted.ids == clean.ids and same_images:
            what = "prompts" if not images else "prompts and images"
            raise CaseError(f"The clean and corrupted {what} are identical, so there is no difference to trace.")
        source = source or ("image" if corrupted.ids == clean.ids else None)

    scored = scoring(encoder, case, clean.text, metric, target)
    length = len(clean)
    alignment = [(0, 0, length)] if corrupted is None else _align(clean.ids, corrupted.ids, caveats)
    if source is not None:
        positions = named[source]
    else:
        assert corrupted is not None
        positions = sorted({*differing(clean.ids, corrupted.ids), *(() if same_images else clean.media["image"])})

    forced = scored.lead + scored.tail
    alignment[-1] = (*alignment[-1][:2], alignment[-1][2] + len(forced))
    return Pair(
        clean=encoder.fitting(clean.followed_by(forced)),
        corrupted=corrupted and encoder.fitting(corrupted.followed_by(forced)),
        corruption=corruption,
        source_name=source,
        spans={
            "source": positions,
            **{n: p for n, p in named.items() if n != "source"},
            "last": [length + len(scored.lead) - 1],
        },
        alignment=alignment,
        scoring=scored,
        noise_seeds=noise_seeds if corruption == "noise" else [],
        caveats=caveats + scored.caveats,
    )


def without_media(pair: Pair) -> Pair:
    """The pair, light enough to keep once it has been measured."""
    light = [encoded and replace(encoded, tensors={}) for encoded in (pair.clean, pair.corrupted)]
    return replace(pair, clean=light[0] or pair.clean, corrupted=light[1])


def _named_spans(case: Case, source: str | None) -> dict[str, Span]:
    """The case's spans. A source may also name a column of its own, as `subject` is in files of facts."""
    column = case.meta.get(source) if source is not None else None
    return {**({str(source): column} if isinstance(column, str) else {}), **case.spans}


def _choose(
    case: Case, source: str | None, corruption: Corruption | None, named: dict[str, list[int]]
) -> tuple[Corruption, str | None]:
    paired = case.corrupted is not None or case.corrupted_image is not None
    source = source or ("source" if "source" in named else None)
    if corruption == "pair" and not paired:
        raise CaseError("`corruption='pair'` needs a `corrupted` prompt or a `corrupted_image`.")
    if corruption == "pair" or (corruption is None and paired):
        return "pair", source
    if source is None:
        likely: list[str] = [str(name) for name in ("image", "subject") if name in named][:1] or list(named)
        if len(likely) > 1:
            raise CaseError(f"Say which span to corrupt with `source`; the case has {', '.join(likely)}.")
        if not likely:
            raise CaseError(_NO_SOURCE if not paired else f"`corruption={corruption!r}` needs a span or an image.")
        source = likely[0]
    if corruption == "gray" and source != "image":
        raise CaseError(f"`corruption='gray'` works on images, and the source is the span {source!r}.")
    return corruption or ("gray" if source == "image" else "noise"), source


def _other_images(case: Case, images: list[Image], caveats: list[str]) -> list[Image]:
    if case.corrupted_image is None:
        return images
    others = read_images(case.corrupted_image)
    if len(others) != len(images):
        raise CaseError(f"The case has {len(images)} in `image` and {len(others)} in `corrupted_image`. Pair them up.")
    if any(other.size != image.size for other, image in zip(others, images, strict=True)):
        caveats.append("The corrupted image was resized to the clean one's size, so that their tokens correspond.")
    return [other.resize(image.size) for other, image in zip(others, images, strict=True)]


def _common_ends(clean: list[int], corrupted: list[int]) -> tuple[int, int]:
    """The lengths of the common prefix and suffix, which do not overlap. The final tokens always correspond."""
    prefix = len(commonprefix([clean[:-1], corrupted[:-1]]))
    return prefix, max(1, len(commonprefix([clean[prefix:][::-1], corrupted[prefix:][::-1]])))


def _align(clean: list[int], corrupted: list[int], caveats: list[str]) -> list[tuple[int, int, int]]:
    if len(clean) == len(corrupted):
        return [(0, 0, len(clean))]
    prefix, suffix = _common_ends(clean, corrupted)
    caveats.append(
        "The clean and corrupted prompts have unequal lengths, so they were aligned on their common prefix and "
        "suffix (the table's `alignment` column has the counts). The tokens between have no counterpart and were not "
        "patched, and the suffix is shifted, so its patches also carry a change of position."
    )
    return [(0, 0, prefix), (len(clean) - suffix, len(corrupted) - suffix, suffix)]


def differing(clean: list[int], corrupted: list[int]) -> list[int]:
    if len(clean) == len(corrupted):
        return [position for position, token in enumerate(clean) if token != corrupted[position]]
    prefix, suffix = _common_ends(clean, corrupted)
    return list(range(prefix, len(clean) - (suffix if clean[-1] == corrupted[-1] else 0)))
