"""What the attention browser shows: as many tokens of a few examples as a bounded number of weights allows."""

from __future__ import annotations

from math import isqrt

import numpy as np

from mechdx.analyzers.base.layer_report import LayerReport
from mechdx.core.arrays import padded

MOST_EXAMPLES = 8
MOST_WEIGHTS = 4_000_000
MOST_TOKENS = 256


def browsed_positions(length: int, n_heads: int, n_examples: int) -> list[int]:
    """Return the first position, on which many heads rest, and as many of the last as there is room for."""
    room = min(max(isqrt(MOST_WEIGHTS // (n_heads * n_examples)), 2), MOST_TOKENS)
    return [0, *range(max(length - room + 1, 1), length)]


def draw_browser(report: LayerReport) -> None:
    """Add the browser, from the `weights`, `tokens` and `positions` in each example's `drawn["browser"]`."""
    shown = [example for example in report.examples if "browser" in example.data.drawn]
    if not shown:
        return
    parts = {
        name: [example.data.drawn["browser"][name] for example in shown] for name in ("weights", "tokens", "positions")
    }
    axes = ["browser_example", "layer", "head", "browser_query", "browser_key"]
    report.arrays["browser_weight"] = (axes, padded(parts["weights"], dtype=np.float16))
    along_tokens = ("browser_example", "browser_query")
    report.axis("browser_example", "browser_example", [example.id for example in shown])
    report.axis("browser_heading", "browser_example", [report.name_of(example, 60) for example in shown])
    report.axis("browser_token", along_tokens, padded(parts["tokens"], "", str))
    report.axis("browser_query_position", along_tokens, padded(parts["positions"], -1, int))
    note = ""
    if any(positions[-1] >= len(positions) for positions in parts["positions"]):
        note = "the first token and the last ones; fewer `examples`, `layers` or `heads` leave room for more"
    report.view(
        "browser",
        "attention",
        "Attention by head and token",
        "browser_weight",
        "attention",
        axes,
        labels={"browser_example": "browser_heading", "browser_query": "browser_token"},
        note=note,
    )


def draw_cross_browser(report: LayerReport) -> None:
    """Add the browser of cross-attention, from each example's `cross_weights`, `written_token` and `source_place`."""
    if not report.examples:
        return
    largest = max(example.data.drawn["cross_weights"].size for example in report.examples)
    shown = report.examples[: min(max(MOST_WEIGHTS // largest, 1), MOST_EXAMPLES)]
    drawn = [example.data.drawn for example in shown]
    example, query, key = "cross_example", "cross_query", "cross_key"
    axes = [example, "layer", "head", query, key]
    report.arrays["cross_browser_weight"] = (axes, padded([one["cross_weights"] for one in drawn], dtype=np.float16))
    report.axis(example, example, [one.id for one in shown])
    report.axis("cross_heading", example, [report.name_of(one, 60) for one in shown])
    for axis, name in ((query, "written_token"), (key, "source_place")):
        report.axis(f"{axis}_token", (example, axis), padded([one[name] for one in drawn], "", str))
        report.axis(f"{axis}_position", (example, axis), padded([np.arange(len(one[name])) for one in drawn], -1, int))
    report.view(
        "cross_browser",
        "attention",
        "Cross-attention by head and token",
        "cross_browser_weight",
        "attention",
        axes,
        labels={example: "cross_heading", query: f"{query}_token", key: f"{key}_token"},
        note="a token of the reply stands for the position that writes it",
    )
