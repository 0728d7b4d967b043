"""Checking options against their type hints, bounds included. pydantic decides, and the messages are written here."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from functools import cache
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from annotated_types import Ge, Interval

from mechdx.core.errors import MechdxError, suggest

Count = Annotated[int, Ge(1)]
"""A whole number from 1."""
Natural = Annotated[int, Ge(0)]
"""A whole number from 0."""
NonNegative = Annotated[float, Ge(0)]
Proportion = Annotated[float, Interval(ge=0, le=1)]
PositiveProportion = Annotated[float, Interval(gt=0, le=1)]

_TYPE_NAMES = {int: "a whole number", float: "a number", str: "text", bool: "true or false", NoneType: "None"}
_BOUND_ERRORS = ("greater_than", "greater_than_equal", "less_than", "less_than_equal")


def check_option(name: str, value: object, hint: Any) -> None:
    """Raise a `MechdxError` unless a value has the type, and keeps the bounds, that a hint describes.

    Args:
        name: The option's name, for the message.
        value: Its value, which is not converted. NumPy's numbers count as numbers, and ranges and arrays as lists.
        hint: A type hint. Bounds are written as `Annotated[int, Ge(2)]`, or with this module's aliases.
    """
    from pydantic import ValidationError

    try:
        _adapter(hint).validate_python(_builtin(value), strict=True)
    except ValidationError as refusal:
        if any(error["type"] in _BOUND_ERRORS for error in refusal.errors()):
            raise MechdxError(f"`{name}` {_bounds_of(hint)}; got {value}.") from None
        members = _members(hint)
        words = [word for member in members if get_origin(member) is Literal for word in get_args(member)]
        allowed = " or ".join(map(_describe, members))
        advice = suggest(value, words, list_all=False)
        raise MechdxError(f"`{name}` cannot be {value!r:.80}.{advice} It takes {allowed}.") from None


def check_fields(options: Any) -> None:
    """Check every field of a dataclass against its type hint."""
    hints = _hints_of(options.__class__)
    for option in fields(options):
        check_option(option.name, getattr(options, option.name), hints[option.name])


def pick_layers(layers: Any, depth: int, name: str = "layers") -> list[int]:
    """Return the sorted layer numbers that an option means.

    Args:
        layers: None for all; or one or more numbers, counted from the end if negative, or fractions of the depth.
        depth: The model's number of layers.
        name: The option's name, for the message.
    """
    if layers is None:
        return list(range(depth))
    picked = set()
    given: list[Any] = [layers] if isinstance(layers, Real) else list(layers)
    for layer in given:
        whole = isinstance(layer, Integral)
        if whole and -depth <= layer < depth:
            picked.add(int(layer) % depth)
        elif not whole and 0 <= layer <= 1:
            picked.add(round(layer * (depth - 1)))
        else:
            raise MechdxError(f"There is no layer {layer}. Give 0 to {depth - 1}, or a fraction of the depth.")
    if not picked:
        raise MechdxError(f"`{name}` is empty. Leave it out to use them all.")
    return sorted(picked)


@cache
def _hints_of(kind: type) -> dict[str, Any]:
    return get_type_hints(kind, include_extras=True)


@cache
def _adapter(hint: Any) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(_by_instance(hint))


def _by_instance(hint: Any) -> Any:
    """Return the hint with each class, such as `Model` or `Case`, tested by `isinstance` and not field by field."""
    from pydantic import InstanceOf

    origin = get_origin(hint)
    if origin in (Union, UnionType):
        return Union[tuple(map(_by_instance, get_args(hint)))]  # noqa: UP007
    if origin is Sequence:
        return list[_by_instance(get_args(hint)[0])]  # type: ignore[misc]
    if origin in (Annotated, Literal, Callable) or hint in (Any, *_TYPE_NAMES):
        return hint
    return list if tuple in (origin, hint) else InstanceOf[origin or hint]  # type: ignore[misc]


def _builtin(value: Any) -> Any:
    """Return a value with Python's own numbers and lists in place of their equivalents."""
    if isinstance(value, list | tuple | range) or (
        getattr(value, "ndim", None) == 1 and not isinstance(value, Mapping)
    ):
        return [_builtin(item) for item in value]
    if isinstance(value, str):
        return str(value)
    if isinstance(value, Real) and not isinstance(value, bool):
        return int(value) if isinstance(value, Integral) else float(value)
    return value


def _members(hint: Any) -> tuple[Any, ...]:
    members = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
    return tuple(get_args(member)[0] if get_origin(member) is Annotated else member for member in members)


def _bounds_of(hint: Any) -> str:
    """Return the first bound that a hint holds, in words; empty if it has none."""
    if isinstance(hint, Ge):
        return f"must be at least {hint.ge}"
    if isinstance(hint, Interval):
        lowest = f"from {hint.ge} to" if hint.gt is None else f"above {hint.gt} and up to"
        return f"is {'a share, ' if hint.le == 1 else ''}{lowest} {hint.le}"
    return next(filter(None, map(_bounds_of, get_args(hint))), "")


def _describe(hint: Any) -> str:
    origin = get_origin(hint)
    if origin is Literal:
        return ", ".join(map(repr, get_args(hint)))
    if origin is Callable:
        return "a function"
    if origin is Sequence:
        return "a list"
    if Mapping in (origin, hint):
        return "a dict"
    return _TYPE_NAMES.get(hint, getattr(hint, "__name__", str(hint)))
