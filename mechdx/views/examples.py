"""The data of the page of top examples, whose script is `templates/examples.js`."""

from __future__ import annotations

from typing import Any

import numpy as np
import xarray as xr

from mechdx.views.axes import read, texts_of
from mechdx.views.packing import rounded
from mechdx.views.spec import View


def examples(view: View, arrays: xr.Dataset) -> dict[str, Any]:
    """Return each unit with its figures, histograms, promoted tokens and passages."""
    site = view.axes[0]
    units = []
    for index, passages in enumerate(shaded_passages(arrays, view.axes)):
        unit = arrays.isel({site: index})
        for passage, document, group, peak in zip(
            passages, *(unit[f"example_{name}"].values.tolist() for name in ("document", "group", "peak")), strict=False
        ):
            passage |= {"document": document, "group": group, "peak": peak}
        scalars = [name for name in ("peak", "mean", "std", "above_zero", "auroc", "p") if name in unit]
        entry: dict[str, Any] = dict(zip(scalars, rounded([unit[name].item() for name in scalars]), strict=True))
        entry |= {"name": unit[site].item(), "passages": passages, "separates": unit.get("separates", np.str_()).item()}
        entry |= {"histogram": unit["histogram"].values.tolist(), "bin_start": unit["bin_start"].values.tolist()}
        if "promoted" in unit.variables:
            pairs = zip(unit["promoted"].values.tolist(), rounded(unit["promoted_logit"].values), strict=True)
            entry["promoted"] = [{"token": token, "logit": logit} for token, logit in pairs if token]
        units.append(entry)
    return {"units": units, "groups": arrays["group"].values.tolist(), "n_tokens": int(arrays.attrs["n_tokens"])}


def shaded_passages(arrays: xr.Dataset, axes: list[str]) -> list[list[dict[str, Any]]]:
    """Return the passages in `example_token` and `example_activation` for each unit, without padding."""
    tokens = texts_of(arrays, "example_token", axes)
    activations = read(arrays, "example_activation", axes)
    return [
        [
            {"tokens": texts[texts != ""].tolist(), "values": rounded(values[texts != ""])}
            for texts, values in zip(unit_tokens, unit_activations, strict=True)
            if (texts != "").any()
        ]
        for unit_tokens, unit_activations in zip(tokens, activations, strict=True)
    ]
