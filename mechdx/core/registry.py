"""The analyzers, by key. The docs, the command line and the conformance tests all list them from here."""

from __future__ import annotations

import pkgutil
from collections.abc import Iterator
from functools import cached_property
from importlib import import_module
from typing import TYPE_CHECKING, Any, TypeVar

from mechdx.core.errors import MechdxError, suggest

if TYPE_CHECKING:
    from mechdx.core.analyzer import Analyzer

AnalyzerClass = TypeVar("AnalyzerClass", bound="type[Analyzer[Any]]")


class Registry:
    """Analyzer classes by key. Every module under `package` is imported on first use and registers its own."""

    def __init__(self, package: str) -> None:
        self._package = package
        self._classes: dict[str, type[Analyzer[Any]]] = {}

    def register(self, analyzer: AnalyzerClass) -> AnalyzerClass:
        """A class decorator. Defining a class again, as a notebook cell does, replaces it."""
        holder = self._classes.get(analyzer.key, analyzer)
        if (holder.__module__, holder.__qualname__) != (analyzer.__module__, analyzer.__qualname__):
            raise MechdxError(f"The key {analyzer.key!r} belongs to {holder.__module__}.{holder.__qualname__}.")
        self._classes[analyzer.key] = analyzer
        return analyzer

    @cached_property
    def _all(self) -> dict[str, type[Analyzer[Any]]]:
        for module in pkgutil.walk_packages(import_module(self._package).__path__, f"{self._package}."):
            import_module(module.name)
        return self._classes

    def get(self, key: str) -> type[Analyzer[Any]]:
        if key not in self._all:
            raise MechdxError(f"There is no analyzer {key!r}.{suggest(key, sorted(self._all))}")
        return self._all[key]

    def __iter__(self) -> Iterator[type[Analyzer[Any]]]:
        return (self._all[key] for key in sorted(self._all))


analyzers = Registry("mechdx.analyzers")
