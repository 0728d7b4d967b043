"""Small phrases that findings and caveats share."""

from collections.abc import Sequence


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def some_of(names: Sequence[object], most: int = 4) -> str:
    shown = ", ".join(map(str, names[:most]))
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def percent(share: float) -> str:
    return f"{round(100 * share)}%"


def span_of(layers: Sequence[int]) -> str:
    return f"layers {layers[0]} to {layers[-1]}" if layers[1:] else f"layer {layers[0]}" if layers else "no layer"
