"""Data for a page's script: gzipped and in base64, which is small and cannot end the element that holds it."""

from __future__ import annotations

import base64
import gzip
import hashlib
import json
import math
from collections.abc import Iterable
from functools import cache


def packed(text: str) -> str:
    """Return the text gzipped, in base64."""
    return base64.b64encode(gzip.compress(text.encode(errors="replace"), compresslevel=6, mtime=0)).decode()


def packed_json(data: object) -> str:
    return packed(json.dumps(data, separators=(",", ":"), allow_nan=False))


def rounded(values: Iterable[float]) -> list[float | None]:
    """Return the values to five digits, with None for those that JSON cannot hold."""
    return [float(f"{value:.5g}") if math.isfinite(value) else None for value in values]


def script_hash(source: str) -> str:
    """Return the hash that lets one inline script through a Content Security Policy."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


@cache
def packed_plotly() -> tuple[str, str]:
    """Return Plotly's own code, packed, and its `script_hash`."""
    from plotly.offline import get_plotlyjs

    source = get_plotlyjs()
    return packed(source), script_hash(source)
