"""Edits as values, for `model.edited(...)`, and their stored form."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, asdict, dataclass, field, fields
from numbers import Integral, Real
from os import PathLike
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np

from mechdx.core.errors import MechdxError, first_line
from mechdx.core.files import read_versioned, write_atomically
from mechdx.core.positions import parse_at, restored_at, stored_at, stretches
from mechdx.core.sites import Site
from mechdx.core.validation import check_option

On = Literal["prompt", "generated", "both"]
To = Literal["zero", "mean", "resample"]
ExportKind = Literal["adapter", "weights"]

FORMAT = "mechdx.edits"
VERSION = 4
MOST_BYTES = 1 << 30


@dataclass(frozen=True, eq=False, repr=False)
class Edit:
    """A change to a site, made in every pass of an edited model. Its subclasses are the kinds of change."""

    site: Any
    """As `Site.parse` takes it. With no layer, the edit is made in every layer that has the name."""
    _: KW_ONLY
    on: On = "both"
    """The tokens that it touches. A forced `response`, and an answer fed in to be scored, count as generated."""
    at: Any = None
    """Of those tokens, only some: a position, a list or a slice of them, a span of the case, or a medium. Positions
    run on into the reply, but negative ones count back from the end of the prompt."""

    def __post_init__(self) -> None:
        check_option("on", self.on, On)
        object.__setattr__(self, "site", Site.parse(self.site))
        if self.at is None:
            return
        at = parse_at(self.at)
        object.__setattr__(self, "at", at)
        if self.on == "generated" and not isinstance(at, str) and any(last < 0 for _, last in stretches(at)):
            raise MechdxError(
                f"at={at!r} counts back from the end of the prompt, where on='generated' touches nothing. "
                "For every generated token, leave `at` out."
            )

    def save(self, path: str | PathLike[str]) -> Path:
        """Write a JSON file for `mechdx.read_edits`, and return its path.

        Args:
            path: The file to write.
        """
        return save_edits([self], path)

    def to_dict(self) -> dict[str, Any]:
        """Return the edit as JSON data, with its `kind`."""
        values = {option.name: getattr(self, option.name) for option in fields(self)}
        plain = {name: value.tolist() if hasattr(value, "tolist") else value for name, value in values.items()}
        at = {} if plain.pop("at") is None else {"at": stored_at(self.at)}
        return {"kind": type(self).__name__, **plain, "site": str(self.site), **at}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and self._content() == other._content()

    def __hash__(self) -> int:
        return hash(repr(self))

    def __repr__(self) -> str:
        shown = [repr(str(self.site))]
        for name in sorted((option.name for option in fields(self)[1:]), key=lambda name: name in ("on", "at")):
            value = getattr(self, name)
            if isinstance(value, np.ndarray):
                shown.append(f"{name}=<{'×'.join(map(str, value.shape))}, length {np.linalg.norm(value):.3g}>")
            elif callable(value):  # by its address, as two functions may have one name
                shown.append(
                    f"{name}=<{getattr(value, '__name__', type(value).__name__)} at {id(value):#x}, not stored>"
                )
            elif value is not None and name not in ("over", "template"):
                shown.append(f"{name}={value!r}")
        return f"{type(self).__name__}({', '.join(shown)})"

    def _content(self) -> Any:
        """Return what equal edits have in common."""
        return self.to_dict()

    def _store_number(self, name: str) -> None:
        """Make a field a float, or raise if it is no finite number."""
        given = getattr(self, name)
        number = given.item() if getattr(given, "ndim", None) == 0 else given
        if not (isinstance(number, Real) and math.isfinite(number)):
            raise MechdxError(f"`{name}` is a finite number; got {given!r:.80}.")
        object.__setattr__(self, name, float(number))

    def _store_array(self, name: str) -> None:
        """Make a field a float32 array that belongs to the edit."""
        given = getattr(self, name)
        try:
            array = np.array(given.detach().float().cpu().numpy() if hasattr(given, "detach") else given, np.float32)
        except (TypeError, ValueError) as error:
            raise MechdxError(f"`{name}` is an array of numbers; got {given!r:.80}.") from error
        if not array.size or not np.isfinite(array).all():
            raise MechdxError(f"`{name}` must hold finite numbers; it is empty, or has a NaN or an infinity.")
        array.flags.writeable = False
        object.__setattr__(self, name, array)


@dataclass(frozen=True, eq=False, repr=False)
class Ablate(Edit):
    """Replace a site: by zeros, by its mean over the cases `over`, or by its values in one of them, drawn by `seed`.

    Values are taken position by position. Prompts of other lengths are matched by the tokens that all those cases
    share, and the first token always to the first. A token with no counterpart takes the mean of their ordinary tokens.
    """

    to: To = "zero"
    over: Any = None
    """Cases. `model.edited` runs them, and its `.edits` hold the outcome as `value` instead."""
    seed: int = 0
    value: Any = None
    template: tuple[int | None, ...] | None = None
    """The prompt that the first rows of `value` belong to: a token id where the cases agree, and otherwise None. Later
    rows are a reply's, and the last serves from there on. Without a template, a mean is one value for all tokens, and
    resampled values are counted from the start."""

    def __post_init__(self) -> None:
        super().__post_init__()

        check_option("to", self.to, To)
        check_option("seed", self.seed, int)
        if self.value is not None:
            self._store_array("value")
        n_sources = sum(source is not None for source in (self.over, self.value))
        n_needed = 0 if self.to == "zero" else 1
        if n_sources != n_needed:
            ways = " or ".join(map(repr, get_args(To)[1:]))
            raise MechdxError(
                f"`over` gives the cases to take values from. It is needed with to={ways}, and only then."
            )
        if self.template is not None:
            object.__setattr__(self, "template", tuple(self.template))
            n_rows = len(self.value) if np.ndim(self.value) else 0
            if not (0 < len(self.template) <= n_rows and all(isinstance(token, int | None) for token in self.template)):
                raise MechdxError(f"`template` is token ids or None, one for each of at most {n_rows} rows of `value`.")


@dataclass(frozen=True, eq=False, repr=False)
class Scale(Edit):
    """Multiply a site by `factor`, which may be negative."""

    factor: float

    def __post_init__(self) -> None:
        super().__post_init__()
        self._store_number("factor")


@dataclass(frozen=True, eq=False, repr=False)
class Add(Edit):
    """Add `strength` × `vector` to a site."""

    vector: Any
    strength: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._store_array("vector")
        self._store_number("strength")


@dataclass(frozen=True, eq=False, repr=False, init=False)
class Project(Edit):
    """Remove a site's component in the subspace that `basis` spans. `direction` is another name for `basis`."""

    basis: Any
    """One vector, or several as [k, d]. They may have any lengths and angles, and need not be independent."""

    def __init__(self, site: Any, basis: Any = None, *, direction: Any = None, on: On = "both", at: Any = None) -> None:
        if (basis is None) == (direction is None):
            raise MechdxError(
                "`Project` takes its vectors once: as `basis`, or under that one's other name, `direction`."
            )
        object.__setattr__(self, "basis", direction if basis is None else basis)
        super().__init__(site, on=on, at=at)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._store_array("basis")
        if not self.basis.any():
            raise MechdxError("`basis` is all zeros, so there is nothing to project out.")


@dataclass(frozen=True, eq=False, repr=False)
class LowRank(Edit):
    """Add a low-rank linear map of a site to it: h becomes h + (h `read`ᵀ) `write`, as in ReFT (Wu et al. 2024)."""

    read: Any
    write: Any
    """These two are [rank, d]: each row of `write` is added in proportion to the product with that row of `read`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._store_array("read")
        self._store_array("write")
        if self.read.ndim != 2 or self.read.shape != self.write.shape:
            raise MechdxError(
                f"`read` and `write` are both [rank, d]; their shapes are {self.read.shape} and {self.write.shape}."
            )


@dataclass(frozen=True, eq=False, repr=False)
class Apply(Edit):
    """Replace a site by `function` of it. This edit cannot be stored, since a function is code.

    The function gets a float32 tensor of [batch, position, ...] and returns one of the same shape. It must change each
    token by itself, and in the same way every time; `model.edited` tries that.
    """

    function: Callable[[Any], Any]

    def __post_init__(self) -> None:
        super().__post_init__()
        if not callable(self.function):
            raise MechdxError(
                f"`function` takes a tensor and returns one, as torch.tanh does; got {self.function!r:.80}."
            )

    def to_dict(self) -> dict[str, Any]:
        raise MechdxError(
            f"The `Apply` at {self.site} cannot be stored: its function is code, and mechdx stores only data. "
            "Save the other edits without it, and keep the function in your program."
        )

    def _content(self) -> Any:
        return self.site, self.on, self.at, id(self.function)


@dataclass(frozen=True, eq=False, repr=False)
class Attend(Edit):
    """Multiply the attention that other tokens pay to a `source` by `weight`, and renormalise.

    The source is a medium or a named span of the case. An input that lacks it is left as it is. `on` and `at` choose
    the tokens that pay the attention.
    """

    site: Any = field(default=Site("pattern"), init=False)
    source: str = "image"
    weight: float = 2.0
    layers: Any = None
    """By default, all that have softmax attention."""
    _: KW_ONLY
    elsewhere: int | None = None
    """For a control: a seed, by which as many other tokens are drawn to take the weight instead."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (isinstance(self.source, str) and self.source) or self.source in ("last", "between"):
            raise MechdxError(f"`source` is a medium, or the name of one of a case's `spans`; got {self.source!r:.80}.")
        if self.at == self.source:
            raise MechdxError(f"`at` chooses the tokens that attend to {self.source!r}, whose own are never edited.")
        self._store_number("weight")
        if self.weight < 0:
            raise MechdxError(f"`weight` is 0 or more; got {self.weight:g}. Below 1 it lessens the attention.")
        if self.elsewhere is not None:
            check_option("elsewhere", self.elsewhere, int)
            object.__setattr__(self, "elsewhere", int(self.elsewhere))
        if self.layers is not None:
            layers = list(self.layers) if np.iterable(self.layers) else [self.layers]
            if not layers or not all(isinstance(layer, Integral) and not isinstance(layer, bool) for layer in layers):
                raise MechdxError(f"`layers` is a layer's number, or a list of them; got {self.layers!r:.80}.")
            object.__setattr__(self, "layers", tuple(map(int, layers)))

    def to_dict(self) -> dict[str, Any]:
        values = {name: value for name, value in super().to_dict().items() if name != "site"}
        return {**values, "layers": self.layers and list(self.layers)}

    def __repr__(self) -> str:
        given = {name: getattr(self, name) for name in ("weight", "layers", "elsewhere", "on", "at")}
        shown = ", ".join(f"{name}={value!r}" for name, value in given.items() if value is not None)
        return f"Attend({self.source!r}, {shown})"


@dataclass(frozen=True)
class StoredDictionary:
    """What a file of edits holds of a dictionary: where to load it from, and how to know it again."""

    arguments: dict[str, Any] | None
    """Those of `load_dictionary`; None for a dictionary that came from no file."""
    layer: int
    summary: str
    """Its size and its site, in words."""
    digest: str
    """Of the weights, the configuration and the site."""


@dataclass(frozen=True, eq=False, repr=False)
class Splice(Edit):
    """Give a model a dictionary's `features`, as a site like any other.

    The error term is kept, so the logits stay as they are until a feature is changed. A dictionary that does not fit
    the model is refused, unless `check` is False.
    """

    site: Any = field(default=None, init=False)
    on: On = field(default="both", init=False)
    at: Any = field(default=None, init=False)
    dictionary: Any
    """From `mechdx.load_dictionary`. In a file's edits it is a `StoredDictionary`, which `model.edited` loads."""
    _: KW_ONLY
    check: bool = True

    def __post_init__(self) -> None:
        check_option("check", self.check, bool)
        if not isinstance(self.stored, StoredDictionary):
            raise MechdxError(f"`Splice` takes what `mechdx.load_dictionary` returns; got {self.dictionary!r:.80}.")
        object.__setattr__(self, "site", Site("features", self.stored.layer))

    @property
    def stored(self) -> StoredDictionary:
        """Where the dictionary came from, and its digest."""
        stored: StoredDictionary = getattr(self.dictionary, "stored", self.dictionary)
        return stored

    def to_dict(self) -> dict[str, Any]:
        if self.stored.arguments is None:
            raise MechdxError(
                f"The `Splice` in layer {self.stored.layer} cannot be stored: a file of edits holds only where a "
                "dictionary lies, and this one was given as an object. Write it to a folder with SAELens's "
                "`save_model`, and load it from there."
            )
        return {"kind": "Splice", "dictionary": asdict(self.stored), "check": self.check}

    def __repr__(self) -> str:
        return f"Splice(<{self.stored.summary}, digest {self.stored.digest[:16]}>)"

    def _content(self) -> Any:
        return self.stored.digest


def save_edits(edits: Iterable[Edit], path: str | PathLike[str]) -> Path:
    """Write edits to one JSON file, and return its path.

    Args:
        edits: A list of edits, such as an edited model's `.edits`.
        path: The file to write. An earlier file of edits is replaced atomically.
    """
    edits = as_edits(edits)
    if any(isinstance(edit, Ablate) and edit.over is not None for edit in edits):
        raise MechdxError(
            "An ablation `over` cases has no values until a model has run. Save `model.edited(...).edits`."
        )
    stored = {"format": FORMAT, "version": VERSION, "edits": [edit.to_dict() for edit in edits]}
    return write_atomically(Path(path).expanduser(), json.dumps(stored).encode())


def read_edits(path: str | PathLike[str]) -> list[Edit]:
    """Return the edits that `save_edits` or `Edit.save` wrote. It needs no torch.

    Args:
        path: The JSON file.
    """
    file = Path(path).expanduser()
    try:
        if file.stat().st_size > MOST_BYTES:
            raise MechdxError(f"{file} is larger than {MOST_BYTES >> 30} GiB, the limit for a file of edits.")
        stored = read_versioned(file, FORMAT, VERSION)
        return edits_from(stored["edits"])
    except OSError as error:
        raise MechdxError(f"Cannot read {file}: {error.strerror or error}.") from error
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise MechdxError(f"{file} is damaged, or does not hold mechdx edits ({first_line(error)}).") from error


def edits_from(stored: Iterable[dict[str, Any]]) -> list[Edit]:
    """Return the edits whose `Edit.to_dict` forms are given."""
    return [_edit_from(dict(entry)) for entry in stored]


def _edit_from(entry: dict[str, Any]) -> Edit:
    stored_kinds = (Ablate, Scale, Add, Project, LowRank, Attend)
    kinds: dict[str, Callable[..., Edit]] = {kind.__name__: kind for kind in stored_kinds}
    kind = entry.pop("kind")
    if kind == "Splice":
        return Splice(StoredDictionary(**entry.pop("dictionary")), **entry)
    return kinds[kind](**{**entry, "at": restored_at(entry.get("at"))})


def as_edits(given: Any) -> list[Edit]:
    """Return an edit, or nested lists of them, as one list."""
    if isinstance(given, Edit):
        return [given]
    if not isinstance(given, list | tuple):
        raise MechdxError(
            f"An edit is a mechdx.Ablate, Scale, Add, Project, LowRank, Apply, Attend or Splice; got {given!r:.80}."
        )
    return [edit for item in given for edit in as_edits(item)]
