"""What a function's replies depend on, as far as its code shows, for the key of a cached call."""

import dis
from contextlib import suppress
from functools import partial
from pathlib import PurePath
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

from mechdx.core.errors import MechdxError


def fingerprint(function: Any) -> Any:
    """Its code, defaults, and the plain data and functions that it names. Any other object is refused."""
    inner = function.func if isinstance(function, partial) else function
    return _of(function, "itself", getattr(inner, "__module__", ""), ())


def _of(value: Any, name: str, home: str, within: tuple[int, ...]) -> Any:
    if value is None or value is ... or isinstance(value, str | bytes | int | float | complex | slice | PurePath):
        return repr(value)
    if id(value) in within:
        return within.index(id(value))
    inner = partial(_of, home=home, within=(*within, id(value)))
    if isinstance(value, dict | list | tuple | set | frozenset):
        items = [inner(item, name) for item in list(value.items() if isinstance(value, dict) else value)]
        return [type(value).__name__, sorted(items, key=repr) if isinstance(value, set | frozenset) else items]
    if isinstance(value, partial):
        return inner((value.func, value.args, value.keywords), name)
    if isinstance(value, CodeType):
        return [value.co_code.hex(), value.co_names, value.co_varnames, inner(value.co_consts, name)]
    if isinstance(value, ModuleType):
        return value.__name__
    if isinstance(value, FunctionType):
        used = {"a default": (value.__defaults__, value.__kwdefaults__)}
        for free, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # not assigned yet
                used[f"`{free}`"] = cell.cell_contents
        if value.__globals__.get("__name__") == home:
            names = sorted(_globals(value.__code__) & value.__globals__.keys())
            used |= {f"`{one}`": value.__globals__[one] for one in names}
        return [inner(value.__code__, name), [[one, inner(item, one)] for one, item in used.items()]]
    unbound = isinstance(value, BuiltinFunctionType) and isinstance(value.__self__, ModuleType)
    if unbound or (isinstance(value, type) and value.__module__ != home):
        return [value.__module__, value.__qualname__]
    raise MechdxError(
        f"cache=True cannot tell when this function changes, because it depends on {name}, a {type(value).__name__}. "
        'Name its version instead, as in cache="my-model-v1", and change that name whenever its replies would change.'
    )


def _globals(code: CodeType) -> set[str]:
    own = {step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    return own.union(*(_globals(inner) for inner in code.co_consts if isinstance(inner, CodeType)))
