"""A weight on each input token: by part of the prompt, as coloured text, and as a map over the media."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from mechdx.analyzers._report import Report
from mechdx.core.analyzer import Measurement, Signal
from mechdx.core.case import MEDIA
from mechdx.core.words import listed, percent
from mechdx.engine.maps import SIDE, STATISTICS, Map, bbox_of, on_tokens
from mechdx.engine.observing import Subject
from mechdx.engine.pictures import pictures
from mechdx.engine.spans import own_text, ranges

if TYPE_CHECKING:
    from mechdx.engine.model import WhiteBoxModel

FIRST, TEXT, TEMPLATE, LAST = "first token", "other text", "template", "last token"
MAP_SIGNALS = tuple(Signal(name, meaning) for name, meaning in STATISTICS.items())
SHARE_SIGNALS = (
    Signal("first_share", "The share on the first token."),
    Signal("media_share", "The share on images, audio and video."),
    Signal("source_share", "The share on the tokens in which the `corrupted` prompt differs."),
)


def parts_of(model: WhiteBoxModel, subject: Subject) -> dict[str, list[int]]:
    """The first token, each medium and span, the user's other words, the template, and the last token.

    The first token is a sink whatever it says, so a span that starts the prompt is not credited with it.
    """
    spans = {name: [p for p in at if p or name in MEDIA] for name, at in subject.spans.items() if name != "last"}
    named = {name: positions for name, positions in spans.items() if positions}
    parts, last = {FIRST: [0], **named}, subject.spans["last"]
    free = set(range(len(subject.encoded))).difference(last, *parts.values())
    own = free.intersection(own_text(model.encoder, subject.case, subject.encoded))
    parts |= {TEXT: sorted(own), TEMPLATE: sorted(free - own), LAST: last}
    return {name: positions for name, positions in parts.items() if positions}


def note_shares(subject: Subject, measurement: Measurement, shares: Mapping[str, float]) -> None:
    for name in (name for name, at in subject.spans.items() if 0 in at and name not in ("last", *MEDIA)):
        measurement.caveats.append(
            f"The first token is counted by itself and not with {part_called(name)}, as it draws attention whatever it "
            "says. A start token before the prompt avoids this."
        )
    media = [shares[medium] for medium in MEDIA if medium in shares]
    measurement.data.arrays["share"] = dict(shares)
    measurement.signals |= {"first_share": shares[FIRST], "source_share": shares.get("source")}
    measurement.signals["media_share"] = sum(media) if media else None


def note_tokens(
    model: WhiteBoxModel, subject: Subject, measurement: Measurement, values: np.ndarray, shown: bool
) -> None:
    """NaN leaves a token out. In the coloured text, each run of a medium's tokens is one piece, with their mean."""
    tokens, media = model.encoder.words(subject.encoded.ids), subject.encoded.media
    text = np.isfinite(values)
    text[[position for positions in media.values() for position in positions]] = False
    ranked = [int(position) for position in np.argsort(-np.nan_to_num(values), kind="stable") if text[position]]
    measurement.data.arrays["top_tokens"] = [tokens[position] for position in ranked[:10]]
    measurement.texts["top_token"] = tokens[ranked[0]] if ranked else ""
    measurement.data.arrays["token"] = tokens
    if not shown:
        return
    pieces: list[Any] = list(zip(tokens, values, strict=True))
    for start, stop, medium in sorted(((*run, m) for m, some in media.items() for run in ranges(some)), reverse=True):
        finite = values[start:stop][np.isfinite(values[start:stop])]
        pieces[start:stop] = [(f"[{medium} × {stop - start}]", finite.mean() if finite.size else np.nan)]
    measurement.data.drawn["text"] = dict(zip(("tokens", "values"), zip(*pieces, strict=True), strict=True))


def maps_of(model: WhiteBoxModel, subject: Subject, values: np.ndarray, media: Sequence[str] = MEDIA) -> list[Map]:
    """`values` has an entry for each position."""
    encoded = subject.encoded
    return [
        Map(medium, on_tokens(values[at], at), model.encoder.grids(encoded, medium), encoded.items[medium])
        for medium in media
        if (at := encoded.media.get(medium))
    ]


def note_maps(subject: Subject, measurement: Measurement, maps: Sequence[Map], shown: bool) -> None:
    """The statistics are the first medium's."""
    for found in reversed(maps):
        measurement.signals |= found.statistics(bbox_of(subject.case, found.items[0]) if found is maps[0] else None)
        resampled = {"map": found.in_space(), "timeline": found.in_time()}
        measurement.data.arrays |= {name: SIDE**one.ndim * one for name, one in resampled.items() if one is not None}
        if found.items[1:]:
            measurement.caveats.append(
                f"Of several, only the first {found.medium} counts in the mean map and for `bbox`."
            )
    note_pictures(measurement, maps, shown)


def note_pictures(
    measurement: Measurement, maps: Sequence[Map], shown: bool, words: np.ndarray | None = None, part: str = ""
) -> None:
    for found in maps:
        placeless = f"This model's {found.medium} tokens have no known place, so no map is drawn."
        if not found.grids and placeless not in measurement.caveats:
            measurement.caveats.append(placeless)
        for picture in pictures(found) if shown else ():
            written = None if words is None else words[picture.positions]
            entry = (
                found.medium,
                replace(picture, part=", ".join(filter(None, (picture.part, part)))),
                found.values[picture.positions],
                written,
            )
            measurement.data.drawn.setdefault("pictures", []).append(entry)


def draw_overlay(report: Report, title: str, value_label: str, **more: Any) -> None:
    entries = [(one, *entry) for one in report.examples for entry in one.data.drawn.get("pictures", ())]
    if not entries:
        return
    owners, media, sheets, values, words = zip(*entries, strict=True)
    keys = [(one.id, medium) for one, medium in zip(owners, media, strict=True)]
    captions = [
        " · ".join(filter(None, (report.name_of(one, 0 if key in keys[:index] else 48), sheet.part)))
        for index, (one, sheet, key) in enumerate(zip(owners, sheets, keys, strict=True))
    ]
    about = {name: [getattr(sheet, name) for sheet in sheets] for name in ("aspect", "seconds")}
    about |= {"caption": captions, "group": [keys.index(key) for key in keys], "case": [one.id for one in owners]}
    for name, column in about.items():
        report.axis(f"picture_{name}", "picture", column)
    report.arrays["picture_jpeg"] = ("picture", np.array([sheet.jpeg for sheet in sheets]))
    report.axis("patch_picture", "patch", np.repeat(range(len(sheets)), [len(sheet.boxes) for sheet in sheets]))
    for name, edges in zip(
        ("left", "top", "right", "bottom"), np.concatenate([s.boxes for s in sheets]).T, strict=True
    ):
        report.axis(f"patch_{name}", "patch", edges)
    report.arrays["patch_value"] = ("patch", np.concatenate(values))
    if words[0] is not None:
        report.arrays["patch_word"], more["words"] = ("patch", np.concatenate(words)), "patch_word"
    report.view("overlay", "overlay", title, "patch_value", value_label, ["patch"], **{"scale": "relative", **more})


def draw_mean_maps(report: Report, what: str) -> None:
    """With one case they would only repeat its overlay."""
    label, several = "× an even spread", len(report.measured) > 1
    if report.add("map", "row", "column") and (several or not report.examples):
        note = f"each picture is stretched to {SIDE} × {SIDE}"
        title = f"Where in the picture {what} lies, on average"
        report.means("map", "heatmap", title, label, ["row", "column"], scale="unsigned", downward=True, note=note)
    if "timeline" in set().union(*(one.data.arrays for one in report.measured)):
        report.axis("time", "time", np.round((np.arange(SIDE) + 0.5) / SIDE, 2))
        if report.add("timeline", "time") and (several or not report.examples):
            titles = {"time": "share of the clip's length"}
            report.means("timeline", "curve", f"When in the clip {what} lies", label, ["time"], axis_titles=titles)


def draw_shares(report: Report, title: str, value_label: str) -> str:
    """Adds the tokens and the bars, and returns the largest shares in words."""
    report.keep("token", "position")
    report.keep("top_tokens", "place")
    report.add("share", "span")
    report.means("share", "bars", title, value_label, ["span"], axis_titles={"span": "part of the input"})
    means = report.arrays["share_mean"].to_series().dropna().sort_values(ascending=False)
    told = [name for place, name in enumerate(means.index) if place < 3 or name in (*MEDIA, "source")]
    return listed([f"{percent(means[name])} on {part_called(name)}" for name in told])


def part_called(name: str) -> str:
    known = {"source": "the changed text", TEXT: "the prompt's other words", TEMPLATE: "the chat template"}
    return known.get(name) or (f"the {name}" if name in (FIRST, LAST, *MEDIA) else f"the span {name!r}")


def about_top_token(report: Report, lead: str) -> str:
    tops = Counter(one.texts["top_token"] for one in report.measured if one.texts.get("top_token"))
    if not tops:
        return ""
    (token, times), n = tops.most_common(1)[0], len(report.measured)
    if n == 1:
        return f" {lead} is {token!r}."
    return f" {lead} is {token!r} in {times} of {n} cases." if times > max(1, n / 4) else ""


def about_map(report: Report, ratio: str = "bbox_ratio") -> str:
    boxed = np.isfinite(report.signal("bbox_mass")).sum()
    if boxed:
        cases = f" ({boxed} cases have one)" if boxed < len(report.measured) else ""
        return (
            f" Of the map, {percent(report.mean('bbox_mass'))} is inside the `bbox`{cases}: "
            f"{report.mean(ratio):.1f} times as much as in other boxes of its size."
        )
    if np.isnan(report.mean("top5_share")):
        return ""
    return f" The five strongest media tokens hold {percent(report.mean('top5_share'))} of the map."
