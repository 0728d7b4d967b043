"""The bounds of a range, rounded and put in words."""

from __future__ import annotations

import math
import re
from datetime import timedelta

from mechdx.diagnosis.columns import EPOCH

_TIME_STEPS = (86400, 3600, 60, 1)


def roundest(above: float, up_to: float, *, is_time: bool) -> float:
    """Return the roundest number over `above` and up to `up_to`. A time is rounded to a day, an hour or a minute."""
    if is_time:
        tidy = [float(up_to // step * step) for step in _TIME_STEPS]
    else:
        first = -math.floor(math.log10(max(abs(above), abs(up_to))))
        tidy = [round(math.floor(up_to * 10.0**places) / 10.0**places, places) for places in range(first, first + 12)]
    return next((value for value in tidy if above < value <= up_to), up_to)


def range_text(template: str, at_least: float | None, under: float | None, *, is_whole: bool, unit: str = "") -> str:
    """Return the template with "5 or more", "under 5", "exactly 5" or "5 to 8" in place of {}."""

    def written(value: float) -> str:
        return f"{value:.12g}{unit}" if 1800 < value < 2100 else f"{value:,.12g}{unit}"  # a year has no comma

    if at_least is None or under is None:
        text = f"under {written(under or 0)}" if at_least is None else f"{written(at_least)} or more"
    elif not is_whole:
        text = f"at least {written(at_least)} but under {written(under)}"
    elif under - at_least == 1:
        text = f"exactly {written(at_least)}"
    else:
        text = f"{written(at_least)} to {written(under - 1)}"
    before, _, after = template.rpartition("{}")
    if text in ("exactly 1", "under 1"):
        nouns, place, rest = after.partition(" in ")
        after = re.sub(r"s\b", "", nouns) + place + rest
    return before + text + after


def period_text(at_least: float | None, under: float | None) -> str:
    """Return "2025-03-20 or later", "before 2025-03-20 14:00" or both, of seconds since 1970."""
    parts = [f"{_moment(at_least)} or later"] if at_least is not None else []
    return " but ".join([*parts, f"before {_moment(under)}"] if under is not None else parts)


def _moment(seconds: float) -> str:
    moment = EPOCH + timedelta(seconds=seconds)
    clock = f" {moment:%H:%M:%S}" if seconds % 60 else f" {moment:%H:%M}" if seconds % 86400 else ""
    return moment.date().isoformat() + clock
