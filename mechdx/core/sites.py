"""Places in a model, as users write them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from mechdx.core.errors import MechdxError, suggest

NAMES = (
    "resid_pre",
    "q",
    "k",
    "v",
    "pattern",
    "heads",
    "attn_out",
    "resid_mid",
    "router",
    "neurons",
    "mlp_out",
    "resid_post",
)
"""The standard names, in the order in which a layer computes them."""

AXES = {"router": ("expert",), "neurons": ("neuron",)} | dict.fromkeys(("q", "k", "v", "heads"), ("head", "d_head"))
"""A name's axes after the position, where they are not (d_model,)."""

_FORMS = 'Write a site as "resid_post", "resid_post.8", "9.6" (a head), "9.6.q" or "neurons.3.1520".'


@dataclass(frozen=True)
class Site:
    """A standard name; in one `layer`, or all; and at one `index` (a head, neuron or expert), or all."""

    name: str
    layer: int | None = None
    index: int | None = None

    @classmethod
    def parse(cls, given: Any) -> Site:
        """Return the site that a user has written.

        Args:
            given: Text such as "resid_post.8", "9.6.q" or "layers[9].heads[6]"; the same parts in a tuple; or a site.
        """
        if isinstance(given, Site):
            return given
        parts = given if isinstance(given, list | tuple) else [given]
        if not all(isinstance(part, str | Integral) for part in parts):
            raise MechdxError(f"{given!r:.80} is not a site. {_FORMS}")
        words = [word for word in re.split(r"[\s.:,\[\]]+", " ".join(map(str, parts))) if word not in ("", "layers")]
        numbers = [int(word) for word in words if re.fullmatch(r"-?[0-9]+", word)]
        names = ["heads" if word == "head" else word for word in words if not re.fullmatch(r"-?[0-9]+", word)]
        if not names and len(numbers) == 2:
            names = ["heads"]
        if len(names) != 1 or len(numbers) > 2:
            raise MechdxError(f"{given!r:.80} is not a site. {_FORMS}")
        usable = [name for name in NAMES if name != "pattern"]
        if names[0] == "pattern":
            raise MechdxError("`pattern` has two axes of positions, so it is read and edited in a trace only.")
        if names[0] not in usable:
            raise MechdxError(f"There is no site {names[0]!r}.{suggest(names[0], usable)}")
        if len(numbers) == 2 and names[0] not in AXES:
            raise MechdxError(f"`{names[0]}` has no heads or neurons, so it takes a layer alone; got {given!r:.80}.")
        return cls(names[0], *numbers)

    def __str__(self) -> str:
        return ".".join(str(part) for part in (self.name, self.layer, self.index) if part is not None)

    @property
    def key(self) -> tuple[int, str]:
        """The layer and the name, by which the engine knows a site of one layer."""
        assert self.layer is not None, "the site has no layer yet"
        return self.layer, self.name

    def layers_in(self, layout: Mapping[str, Any]) -> list[int]:
        """Return the indices of the layers that the site means in a model's layout."""
        depth = len(layout["layers"])
        if self.layer is not None and not -depth <= self.layer < depth:
            raise MechdxError(f"There is no layer {self.layer} for the site {self}. Give 0 to {depth - 1}.")
        candidates = range(depth) if self.layer is None else [self.layer % depth]
        layers = [index for index in candidates if self.name in layout["layers"][index]["sites"]]
        if layers:
            return layers
        if self.layer is None:
            raise MechdxError(f"No layer has `{self.name}`. Choose another site.")
        kind = layout["layers"][self.layer]["kind"]
        raise MechdxError(f"Layer {self.layer} ({kind}) has no `{self.name}`. Choose another site.")
