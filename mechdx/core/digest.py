"""A name that changes whenever a value's content does: data, tensors, and a user's functions with all they use."""

from __future__ import annotations

import sys
import sysconfig
from collections.abc import Iterator, Mapping
from functools import partial
from hashlib import blake2b
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


class Unnamable(Exception):
    """The value holds something whose content cannot be read."""


def digest(value: Any) -> str:
    """Return a hash of a value's content, or raise `Unnamable`."""
    hashed = blake2b(digest_size=20)
    try:
        for part in _parts(value, set()):
            hashed.update(len(part).to_bytes(8, "little"))
            hashed.update(part)
    except Exception as error:  # an object refuses to be copied with any error that it likes
        raise Unnamable(str(error)) from error
    return hashed.hexdigest()


def _parts(value: Any, enclosing: set[int]) -> Iterator[Any]:
    """Yield the bytes that stand for a value. `enclosing` has the ids of the values around it, to end a cycle."""
    yield type(value).__name__.encode()
    torch = sys.modules.get("torch")  # no value is one of its own unless it has been imported
    if (
        value is None
        or isinstance(value, str | int | float | range)
        or (torch and isinstance(value, torch.dtype | torch.device))
    ):
        yield repr(value).encode()
    elif isinstance(value, bytes):
        yield value
    elif torch and isinstance(value, torch.Tensor):
        yield f"{value.dtype}{tuple(value.shape)}".encode()
        if not value.is_meta:
            yield value.detach().reshape(-1).contiguous().view(torch.uint8).cpu().numpy().data
    elif id(value) not in enclosing:
        members = _members(value)
        yield str(len(members)).encode()
        for member in members:
            yield from _parts(member, enclosing | {id(value)})


def _members(value: Any) -> list[Any]:
    """Return the values that a value is made of."""
    if isinstance(value, Mapping):
        return [part for key in sorted(value, key=repr) for part in (key, value[key])]
    if isinstance(value, list | tuple | set | frozenset):
        return list(value) if isinstance(value, list | tuple) else sorted(value, key=repr)
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, BuiltinFunctionType) and isinstance(value.__self__, ModuleType | None):
        return [value.__module__, value.__qualname__]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.nn.Module):
        return [type(value), value.state_dict()]
    if isinstance(value, FunctionType):
        held = [value.__module__, value.__qualname__, [cell.cell_contents for cell in value.__closure__ or ()]]
        if is_library(value.__module__):
            return held
        used = {name: value.__globals__[name] for name in _names_used(value.__code__) if name in value.__globals__}
        return [*held, value.__code__, value.__defaults__, value.__kwdefaults__, used]
    if isinstance(value, ModuleType | type):
        library = is_library(value.__name__ if isinstance(value, ModuleType) else value.__module__)
        own = {} if library else {name: member for name, member in vars(value).items() if _is_content(name, member)}
        return [value.__name__, own, getattr(value, "__bases__", ())]
    if isinstance(value, staticmethod | classmethod | property):
        return [value.fget if isinstance(value, property) else value.__func__]
    recipe = value.__reduce_ex__(4)  # what `copy` would rebuild it from
    if isinstance(recipe, str):
        return [recipe]
    return [list(member) if isinstance(member, Iterator) else member for member in recipe]


def _is_content(name: str, member: Any) -> bool:
    """Return whether a member of a class or module is the user's own, and not Python's bookkeeping."""
    return isinstance(member, FunctionType) or not (name.startswith("__") or name == "_abc_impl")


def _names_used(code: CodeType) -> set[str]:
    return {
        *code.co_names,
        *(name for constant in code.co_consts if isinstance(constant, CodeType) for name in _names_used(constant)),
    }


def is_library(name: str | None) -> bool:
    """Return whether a module is installed code, which is known by its name alone."""
    package = (name or "").partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    installed = package != "__main__" and file.startswith(_LIBRARIES)
    return installed or package == "mechdx" or package in sys.stdlib_module_names
