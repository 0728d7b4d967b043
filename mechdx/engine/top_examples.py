"""The passages of a corpus on which some units are most active, found in one pass and in bounded memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from mechdx.core.arrays import padded
from mechdx.core.errors import CaseError
from mechdx.core.journal import Journal
from mechdx.engine.corpus import Window, measure_windows, windows_of
from mechdx.engine.units import Unit
from mechdx.readers.corpus import documents
from mechdx.stats.streaming import Histograms, Lowest, Moments

if TYPE_CHECKING:
    from mechdx.engine.checked_model import CheckedModel
    from mechdx.engine.job_types import JobOptions

BEFORE_PEAK = 24
AFTER_PEAK = 8
"""The tokens of a window that an example keeps."""
SAMPLED = 1000
"""The windows of each group whose mean activations are kept."""


@dataclass(frozen=True)
class Example:
    """The tokens around a unit's strongest activation in one window."""

    document: str
    group: str
    ids: list[int]
    activations: np.ndarray
    """NaN at a token that was not measured."""
    peak: int
    """The index of the strongest."""
    position: int
    """The strongest token's index in its document."""

    @property
    def activation(self) -> float:
        return float(self.activations[self.peak])


class ExampleSearch:
    """Is given windows, and keeps each unit's strongest examples and the spread of its activations.

    Args:
        model: The model.
        units: The units to follow.
        n_examples: How many examples to keep of each. A window gives at most one, and a repeated window none.
        options: `shortcuts` and `memory`, as `measure_runs` takes them.
    """

    def __init__(
        self, model: CheckedModel, units: Sequence[Unit], n_examples: int, options: JobOptions | None = None
    ) -> None:
        self.units = list(units)
        self.histograms = Histograms(len(units))
        self.moments: dict[str, Moments] = defaultdict(Moments)
        """Over each group's tokens."""
        self.window_means: dict[str, Lowest[tuple[str, np.ndarray]]] = defaultdict(lambda: Lowest(SAMPLED))
        """For a sample of each group's windows, the document and each unit's mean."""
        self._model = model
        self._best: list[Lowest[Example]] = [Lowest(n_examples) for _ in units]
        self._signs = np.array([unit.sign for unit in units])
        by_site = defaultdict(list)
        for column, unit in enumerate(units):
            by_site[unit.site.key].append(column)
        self._order = np.argsort([column for columns in by_site.values() for column in columns])
        readings = [[_reading(units[column]) for column in columns] for columns in by_site.values()]
        self._options = {**(options or {}), "sites": list(by_site), "units": readings}

    def add(self, windows: Iterable[Window], journal: Journal, weight: float = 0.0, counted: bool = True) -> None:
        """Run the windows. Unless they are `counted`, they may give examples, but enter no statistic."""
        from mechdx.engine.worker.measures.units import unit_values

        for window, out in measure_windows(self._model, unit_values, windows, self._options, journal, weight):
            values = out["values"][:, self._order]
            if counted:
                self.histograms.add(window.group, values)
                self.moments[window.group] += Moments.of(values)
                self.window_means[window.group].add(window.key, (window.document, values.mean(0)))
            strengths = values * self._signs
            for column, (best, strength) in enumerate(zip(self._best, strengths.max(0).tolist(), strict=True)):
                key = (-strength, window.key)
                if strength != 0 and best.takes(key):  # a feature that is off has no example here
                    best.add(key, _example(window, values[:, column], int(strengths[:, column].argmax())))

    def examples(self) -> list[list[Example]]:
        """Return each unit's examples, the strongest first."""
        return [best.items() for best in self._best]

    def shaded_tokens(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the examples' tokens as text and their activations, as (unit, example, token), padded with "" and NaN.

        The tokens of one character are shown as one, with the strongest of their activations.
        """
        rows = [
            [_as_text(self._model, example, unit.sign) for example in examples] or [([""], [np.nan])]
            for unit, examples in zip(self.units, self.examples(), strict=True)
        ]
        tokens = padded([padded([texts for texts, _ in row], "", str) for row in rows], "", str)
        return tokens, padded([padded([values for _, values in row]) for row in rows])


def search_corpus(
    model: CheckedModel, units: Sequence[Unit], corpus: Any, n_examples: int, journal: Journal
) -> ExampleSearch:
    """Return a search that has been through a corpus, which is anything that `readers.corpus.documents` takes."""

    def windows() -> Iterable[Window]:
        for index, case in enumerate(documents(corpus)):
            with suppress(CaseError):  # a document with nothing to measure
                yield from windows_of(model, case, str(index) if case.id is None else case.id)

    search = ExampleSearch(model, units, n_examples)
    search.add(windows(), journal)
    return search


def _reading(unit: Unit) -> dict[str, Any]:
    return {"index": unit.site.index, "direction": None if unit.direction is None else unit.direction.tolist()}


def _example(window: Window, values: np.ndarray, strongest: int) -> Example:
    activations = np.full(len(window.ids), np.nan, np.float32)
    activations[window.start : window.stop] = values
    peak = window.start + strongest
    first = max(peak - BEFORE_PEAK, window.text_start)
    shown = slice(first, min(peak + AFTER_PEAK + 1, window.stop))
    ids = window.ids[shown].tolist()
    return Example(window.document, window.group, ids, activations[shown], peak - first, window.offset + peak)


def _as_text(model: CheckedModel, example: Example, sign: int) -> tuple[list[str], list[float]]:
    texts: list[str] = []
    values = []
    pending = np.nan
    pieces = model.encoder.text.pieces(example.ids)
    for index, (piece, value) in enumerate(zip(pieces, example.activations.tolist(), strict=True)):
        pending = np.fmax(pending, sign * value)
        if piece or index == len(pieces) - 1:
            texts.append(piece or model.encoder.text.words(example.ids[-1:])[0])
            values.append(sign * pending)
            pending = np.nan
    return texts, values
