"""Places in a model, as users write them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

from mechdx.core.errors import MechdxError, suggest
from mechdx.core.stacks import STACK_NAMES, is_called

NAMES = (
    "resid_pre",
    "q",
    "k",
    "v",
    "pattern",
    "heads",
    "attn_out",
    "resid_mid",
    "cross_pattern",
    "cross_heads",
    "cross_attn_out",
    "resid_cross",
    "router",
    "experts",
    "neurons",
    "mlp_out",
    "resid_post",
    "features",
)
"""The standard names, in the order in which a layer computes them. A spliced dictionary's `features` come right after
the site that it writes."""

AXES = {
    **dict.fromkeys(("q", "k", "v", "heads", "cross_heads"), ("head", "d_head")),
    **dict.fromkeys(("router", "experts"), ("expert",)),
    **dict.fromkeys(("pattern", "cross_pattern"), ("head", "key")),
    "neurons": ("neuron",),
    "features": ("feature",),
}
"""A name's axes after the position, where they are not (d_model,). A `pattern`'s position is its query's."""

RESIDUALS = ("resid_pre", "resid_mid", "resid_cross", "resid_post")
SIDES = ("input", "output")

_FORMS = (
    'Write a site as "resid_post", "resid_post.8", "9.6" (a head), "9.6.q" or "neurons.3.1520"; '
    'or a module by its path, as "transformer.h.3.mlp.c_fc" or, in every layer, "mlp.c_fc.input".'
)
NO_FEATURES = (
    "Features come from a dictionary, and none is spliced in there. "
    "Use `model.edited(mechdx.Splice(mechdx.load_dictionary(...)))`."
)
_IN_STACK = re.compile(rf"\s*({'|'.join(STACK_NAMES)})([.:])(.+)")
_NUMBER = re.compile(r"-?[0-9]+")


@dataclass(frozen=True)
class Site:
    """A standard name; in one `layer`, or all; and at one `index` (a head, neuron, feature or expert), or all.

    The name may also be a module's path followed by "input" or "output". Without a `stack`, the site lies in the one
    that is being studied.
    """

    name: str
    layer: int | None = None
    index: int | None = None
    stack: str | None = None

    @classmethod
    def parse(cls, given: Any, patterns: bool = False) -> Site:
        """Return the site that a user has written.

        Args:
            given: Text such as "resid_post.8", "9.6.q" or "layers[9].heads[6]"; the same parts in a tuple; or a site.
                A stack's name may come first, as in "encoder.9.6"; before a module's path, with a colon.
            patterns: Whether `pattern` is accepted.
        """
        if isinstance(given, Site):
            return given
        if isinstance(given, str) and (match := _IN_STACK.fullmatch(given)):
            stack, mark, rest = match.groups()
            named = set(re.findall(r"[A-Za-z_]\w*", rest)) - {"layers", "head", "cross_head"}
            if mark == ":" or named <= set(NAMES):
                return replace(cls.parse(rest, patterns), stack=stack)
        parts = given if isinstance(given, list | tuple) else [given]
        if not all(isinstance(part, str | Integral) for part in parts):
            raise MechdxError(f"{given!r:.80} is not a site. {_FORMS}")
        words = [word for word in re.split(r"[\s.:,\[\]]+", " ".join(map(str, parts))) if word]
        numbers = [int(word) for word in words if _NUMBER.fullmatch(word)]
        names = [word for word in words if word != "layers" and not _NUMBER.fullmatch(word)]
        names = [f"{name}s" if name in ("head", "cross_head") else name for name in names]
        is_path = len(names) > 1 or (names and words[0] == names[0] and "layers" in words)
        if is_path and not set(names) <= set(NAMES) and all(name.isidentifier() for name in names):
            return cls._of_module(words)
        if not names and len(numbers) == 2:
            names = ["heads"]
        if len(names) != 1 or len(numbers) > 2:
            raise MechdxError(f"{given!r:.80} is not a site. {_FORMS}")
        usable = [name for name in NAMES if patterns or not name.endswith("pattern")]
        if names[0] in NAMES and names[0] not in usable:
            raise MechdxError(
                f"`{names[0]}` has two axes of positions, so it is read and edited in a trace only, or with `Attend`. "
                "`causal_trace` patches it."
            )
        if names[0] not in usable:
            raise MechdxError(
                f"There is no site {names[0]!r}.{suggest(names[0], usable)} For a module of that name, write "
                f"'{names[0]}.output'."
            )
        if len(numbers) == 2 and names[0] not in AXES:
            raise MechdxError(f"`{names[0]}` has no heads or neurons, so it takes a layer alone; got {given!r:.80}.")
        layer, index, *_ = *numbers, None, None
        return cls(names[0], layer, index)

    @classmethod
    def _of_module(cls, words: list[str]) -> Site:
        """Return the site of a module's path. Which layer a whole path lies in is found once there is a model."""
        words = words if words[-1] in SIDES else [*words, "output"]
        if words[0] in ("layers", "blocks") and _NUMBER.fullmatch(words[1]) and len(words) > 3:
            return cls(".".join(words[2:]), int(words[1]))
        return cls(".".join(words))

    @property
    def is_module(self) -> bool:
        """Whether it names a module's input or output, and not a standard name."""
        return "." in self.name

    def __str__(self) -> str:
        if self.stack is not None:
            return f"{self.stack}{':' if self.is_module else '.'}{replace(self, stack=None)}"
        if self.is_module and self.layer is not None:
            return f"layers.{self.layer}.{self.name}"
        return ".".join(str(part) for part in (self.name, self.layer, self.index) if part is not None)

    @property
    def key(self) -> tuple[int, str]:
        """The layer and the name, by which the engine knows a site of one layer."""
        assert self.layer is not None, "the site has no layer yet"
        return self.layer, self.name

    def layers_in(self, layout: Mapping[str, Any]) -> list[int]:
        """Return the indices of the layers that the site means in a model's layout."""
        studied = layout.get("stack", {}).get("name", "decoder")
        if self.stack is not None and not is_called(studied, self.stack):
            raise MechdxError(f"The site {self} is not in the {studied}. Pass stack={self.stack!r}.")
        depth = len(layout["layers"])
        if self.layer is not None and not -depth <= self.layer < depth:
            raise MechdxError(f"There is no layer {self.layer} for the site {self}. Give 0 to {depth - 1}.")
        candidates = range(depth) if self.layer is None else [self.layer % depth]
        layers = [index for index in candidates if self.name in layout["layers"][index]["sites"]]
        if layers:
            return layers
        if self.name == "features":
            spliced = list(layout.get("dictionaries", ()))
            others = f" The layers that have one are {spliced}." if spliced else ""
            raise MechdxError(f"There is no `{self}`. {NO_FEATURES}{others}")
        if self.layer is None:
            raise MechdxError(f"No layer has `{self.name}`. Choose another site.")
        kind = layout["layers"][self.layer]["kind"]
        raise MechdxError(f"Layer {self.layer} ({kind}) has no `{self.name}`. Choose another site.")
