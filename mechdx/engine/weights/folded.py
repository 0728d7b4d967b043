"""`m.folded()`: the standard weights, with each norm folded into the matrices beside it."""

from __future__ import annotations

from typing import Any

from mechdx.core.errors import MissingName, suggest
from mechdx.engine.checked_model import CheckedModel
from mechdx.engine.weights.access import read_weight
from mechdx.engine.weights.names import LAYER_WEIGHTS, MODEL_WEIGHTS, LayerWeights, ModelWeights, refuse_assignment


class FoldedLayer(LayerWeights):
    """The folded weights of one layer."""

    def __init__(self, model: CheckedModel, index: int, center: bool) -> None:
        self._model = model
        self._index = index
        self._center = center

    def __getattr__(self, name: str) -> Any:
        if name not in LAYER_WEIGHTS:
            raise MissingName(f"A folded layer has no `{name}`.{suggest(name, LAYER_WEIGHTS)}")
        return read_weight(self._model, self._index, name, fold=True, center=self._center)

    def __setattr__(self, name: str, value: Any) -> None:
        refuse_assignment(name)
        object.__setattr__(self, name, value)

    def __dir__(self) -> list[str]:
        return list(LAYER_WEIGHTS)


class Folded(ModelWeights):
    """A model's weights with its norms folded in, in float32. Each is worked out when it is read."""

    def __init__(self, model: CheckedModel, center: bool) -> None:
        self._model = model
        self._center = center
        self.layers: list[FoldedLayer] = [FoldedLayer(model, index, center) for index in range(model.n_layers)]

    def __getattr__(self, name: str) -> Any:
        if name not in MODEL_WEIGHTS:
            raise MissingName(f"Folded weights have no `{name}`.{suggest(name, dir(self))}")
        return read_weight(self._model, None, name, fold=True, center=self._center)

    def __dir__(self) -> list[str]:
        return [*MODEL_WEIGHTS, "layers"]

    def __repr__(self) -> str:
        return f"Folded({self._model.name!r}, center={self._center})"
