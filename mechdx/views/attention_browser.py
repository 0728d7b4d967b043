"""The data of the attention browser, whose script is `templates/attention.js`."""

from __future__ import annotations

from typing import Any

import numpy as np
import xarray as xr

from mechdx.views.axes import names_of, read, texts_of
from mechdx.views.spec import View


def attention_browser(view: View, arrays: xr.Dataset) -> dict[str, Any]:
    """Return each example's tokens, and each head's weights in thousandths, query by query. A missing head is None.

    Where tokens are left out, `elsewhere` has the weight that each head's each query puts on none that is shown.
    In cross-attention, the keys have labels of their own, which come as `keys`.
    """
    example, layer, head, query, key = view.axes
    tokens = texts_of(arrays, view.labels[query], [example, query])
    positions = read(arrays, f"{query}_position", [example, query])
    examples = []
    for index, weights in enumerate(read(arrays, view.value, view.axes)):
        n_tokens = int((positions[index] >= 0).sum())
        keys = []
        if key in view.labels:
            is_key = read(arrays, f"{key}_position", [example, key])[index] >= 0
            keys = texts_of(arrays, view.labels[key], [example, key])[index, is_key].tolist()
        n_keys = len(keys) or n_tokens
        matrices = weights[..., :n_tokens, :n_keys].reshape(-1, n_tokens, n_keys).astype(np.float32)
        entry = {
            "name": names_of(view, arrays, example)[index],
            "tokens": tokens[index, :n_tokens].tolist(),
            "positions": positions[index, :n_tokens].tolist(),
            "weights": [_thousandths(matrix.ravel()) if np.isfinite(matrix).all() else None for matrix in matrices],
        }
        if keys:
            entry["keys"] = keys
        if positions[index].max() >= n_tokens:
            entry["elsewhere"] = _thousandths(np.nan_to_num(1 - matrices.sum(-1)))
        examples.append(entry)
    return {"examples": examples, "layers": arrays[layer].values.tolist(), "heads": arrays[head].values.tolist()}


def _thousandths(weights: np.ndarray) -> Any:
    return np.rint(1000 * weights).astype(int).tolist()
