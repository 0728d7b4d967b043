"""The wording that a report's page and a comparison's share."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable

from markupsafe import Markup, escape

from mechdx.core.formatting import capitalized, count, fine_percent

_NAME = re.compile(r"(?<!`)`([^`\n]+)`(?!`)")
_CHECK = re.compile(
    r"(?P<name>.*?) (?P<verdict>passed|FAILED): (?P<detail>.*?)(?: \(difference (?P<gap>\S+), .*\))?", re.S
)
"""A check, as `Check` prints it and a report stores it."""


def prose(text: object) -> Markup:
    """Return the text escaped, with `names` set as code."""
    parts = _NAME.split(str(text))  # the names are at the odd places
    return Markup("").join(
        Markup("<code>%s</code>") % part if index % 2 else escape(part) for index, part in enumerate(parts)
    )


def spelled_out(key: object) -> str:
    """Return a key such as "cache_hits" as words."""
    return str(key).replace("_", " ")


def share(value: float | None) -> str:
    """Return a share in percent, or say that there is none."""
    return "not measured" if value is None or value != value else fine_percent(value)


def check_lines(checks: Iterable[object]) -> list[tuple[bool, str]]:
    """Return whether checks passed, and a sentence on them. Those that passed and show the same thing share one."""
    lines = []
    gaps: dict[str, list[float]] = defaultdict(list)
    for text in map(str, checks):
        check = _CHECK.fullmatch(text)
        if check and check["verdict"] == "passed":
            gaps[check["detail"]].append(float(check["gap"] or 0))
        else:
            lines.append((False, spelled_out(text)))
    for detail, own in gaps.items():
        largest = f"; the largest relative difference is {max(own):.1e}" if max(own) else ""
        lines.append((True, f"{capitalized(spelled_out(detail))} ({count(len(own), 'check')}{largest})."))
    return lines
