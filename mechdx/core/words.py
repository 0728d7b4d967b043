"""Small phrases that findings and caveats share."""

from collections.abc import Sequence


def count(number: int, noun: str) -> str:
    plural = noun[:-1] + "ies" if noun.endswith(("ply", "ery", "edy")) else noun + "s"
    return f"{number:,} {noun if number == 1 else plural}"


def some_of(names: Sequence[object], most: int = 4) -> str:
    shown = ", ".join(map(str, names[:most]))
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def percent(share: float) -> str:
    return f"{round(100 * share)}%"


def span_of(layers: Sequence[int]) -> str:
    return f"layers {layers[0]} to {layers[-1]}" if layers[1:] else f"layer {layers[0]}" if layers else "no layer"


def shortened(text: str, most: int) -> str:
    """On one line, with its middle left out if it is long."""
    line = " ".join(text.split())
    return line if len(line) <= most else f"{line[: most // 3]}…{line[most // 3 - most + 1 :]}"


def listed(items: Sequence[object]) -> str:
    *others, last = map(str, items)
    return f"{', '.join(others)} and {last}" if others else last


def over(cases: int) -> str:
    return f"Over {count(cases, 'case')}" if cases > 1 else "In this case"


def rounded(value: float) -> str:
    """Two significant digits, without an exponent for large numbers."""
    return f"{float(f'{value:.2g}'):,.0f}" if value >= 100 else f"{value:.2g}"


def about(seconds: float) -> str:
    """A rough length of time."""
    unit, size = next(
        one for one in (("day", 86400), ("hour", 3600), ("minute", 60), ("second", 0)) if seconds >= 2 * one[1]
    )
    return f"about {count(max(round(seconds / (size or 1)), 1), unit)}"
