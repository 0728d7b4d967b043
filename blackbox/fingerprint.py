"""What a function's replies depend on, as far as its code shows, for the key of a cached call."""

import dis
import logging
import os
import re
import site
import sys
from contextlib import suppress
from functools import partial
from hashlib import sha256
from pathlib import Path, PurePath
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

from mechdx.core.digest import Unnamable, digest
from mechdx.core.errors import MechdxError

_PLAIN = str | bytes | int | float | complex | slice | PurePath | logging.Logger
_INSTALLED = (*site.getsitepackages(), site.getusersitepackages())


def fingerprint(function: Any, objects: bool = False) -> Any:
    """Return JSON data for a function's code and defaults, and the plain data, functions and modules that it names.

    Any other object is refused; or, with `objects`, known by its content, which raises `Unnamable` if it cannot be
    read. The user's own modules are followed. An installed library stands for the time at which it was installed.
    """
    inner = function.func if isinstance(function, partial) else function
    return _describe(function, "itself", getattr(inner, "__module__", ""), (), frozenset(), objects)


def _describe(
    value: Any, name: str, home: str, within: tuple[int, ...], attributes: frozenset[str], objects: bool
) -> Any:
    """Return the part of a fingerprint that stands for one value.

    Args:
        value: Something that the function depends on.
        name: What to call it in an error.
        home: The module of the function that is being fingerprinted.
        within: The ids of the values that enclose this one, to end cycles.
        attributes: The names in the code that uses the value: those that it can read from a module.
        objects: Whether to read the content of any other object, rather than refuse it.
    """
    if value is None or value is ... or isinstance(value, _PLAIN):
        return repr(value)
    if isinstance(value, re.Pattern):
        return [repr(value.pattern), value.flags]
    if id(value) in within:
        return within.index(id(value))
    inner = partial(_describe, home=home, within=(*within, id(value)), attributes=attributes, objects=objects)
    if isinstance(value, dict | list | tuple | set | frozenset):
        items = [inner(item, name) for item in list(value.items() if isinstance(value, dict) else value)]
        return [type(value).__name__, sorted(items, key=repr) if isinstance(value, set | frozenset) else items]
    if isinstance(value, partial):
        return inner((value.func, value.args, value.keywords), name)
    if isinstance(value, CodeType):
        return [value.co_code.hex(), value.co_names, value.co_varnames, inner(value.co_consts, name)]
    if isinstance(value, ModuleType):
        named = sorted(attributes & vars(value).keys()) if _is_users(value.__name__) else []
        parts = [[member, inner(vars(value)[member], f"`{value.__name__}.{member}`")] for member in named]
        parts += _version(value.__name__)
        return [value.__name__, parts] if parts else value.__name__
    if isinstance(value, FunctionType):
        module = value.__globals__.get("__name__", "")
        followed = module == home or _is_users(module)
        read = frozenset(word for code in _codes(value.__code__) for word in code.co_names)
        used = [[label, inner(item, label, attributes=read)] for label, item in _used(value, followed).items()]
        return [inner(value.__code__, name), used, *([] if followed else _version(module))]
    if isinstance(value, BuiltinFunctionType) and isinstance(value.__self__, ModuleType):
        return [value.__module__, value.__qualname__]
    if isinstance(value, type) and value.__module__ != home:
        members = [*value.__bases__, *_members(value)] if _is_users(value.__module__) else []
        parts = [inner(member, name) for member in members] + _version(value.__module__)
        return [value.__module__, value.__qualname__, *parts]
    if hasattr(value, "cache_info") and hasattr(value, "__wrapped__"):  # functools.cache
        return inner(value.__wrapped__, name)
    if objects:
        try:
            return digest(value)
        except Unnamable as error:
            raise Unnamable(f"it depends on {name}, a {type(value).__name__}: {error}") from error
    raise MechdxError(
        f"cache=True cannot tell when this function changes, because it depends on {name}, a {type(value).__name__}. "
        'Name its version instead, as in cache="my-model-v1", and change that name whenever its replies would change.'
    )


def _used(function: FunctionType, with_globals: bool) -> dict[str, Any]:
    """Return what a function takes from outside its arguments, under the names that an error gives them."""
    used: dict[str, Any] = {"a default": (function.__defaults__, function.__kwdefaults__)}
    for free, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            used[f"`{free}`"] = cell.cell_contents
    if not with_globals:
        return used
    steps = [
        step
        for code in _codes(function.__code__)
        for step in dis.get_instructions(code)
        if step.opname != "EXTENDED_ARG"
    ]
    names = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    used |= {f"`{name}`": function.__globals__[name] for name in sorted(names & function.__globals__.keys())}
    for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":
            with suppress(ImportError):
                module = __import__(step.argval, function.__globals__, None, members.argval, level.argval)
                used[f"the module `{module.__name__}`"] = module
    return used


def _codes(code: CodeType) -> list[CodeType]:
    """Return a code object, and those that are nested in it."""
    return [code, *(nested for const in code.co_consts if isinstance(const, CodeType) for nested in _codes(const))]


def _members(kind: type) -> list[Any]:
    """Return a class's plain data, and the methods that are written in its module."""
    file = _file_of(kind.__module__)
    members = [
        getattr(member, "__func__", None) or getattr(member, "fget", member)
        for name, member in vars(kind).items()
        if callable(member) or not name.startswith(("__", "_abc_"))
    ]
    return [
        member
        for member in members
        if isinstance(member, _PLAIN | dict | list | tuple | set)
        or (isinstance(member, FunctionType) and member.__code__.co_filename == file)
    ]


def _file_of(module: str) -> str | None:
    return getattr(sys.modules.get(module), "__file__", None)


def _is_fixed(module: str) -> bool:
    """Return whether a module is part of mechdx or of the standard library."""
    return module.partition(".")[0] in ("mechdx", *sys.stdlib_module_names)


def _is_users(module: str) -> bool:
    """Return whether a module is the user's own, and not installed."""
    return not _is_fixed(module) and not (_file_of(module) or "").startswith(_INSTALLED)


def _version(module: str) -> list[Any]:
    """Return a module's version in a list: a hash of the user's file, or when a library was installed; else nothing."""
    file = _file_of(module)
    if _is_fixed(module) or not file or not os.path.isfile(file):
        return []
    return [sha256(Path(file).read_bytes()).hexdigest() if _is_users(module) else os.stat(file).st_mtime_ns]
