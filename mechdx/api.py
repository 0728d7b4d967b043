"""The public functions that tie models, cases and analyzers together."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from mechdx.core import registry
from mechdx.core.loading import load

if TYPE_CHECKING:
    from mechdx.core.analyzer import Analyzer
    from mechdx.core.result import Result
    from mechdx.engine.patched import Patched


def run(key: str, model: Any, cases: Any, *, progress: bool = True, **options: Any) -> Result:
    """Ask one question of many cases.

    `model` is anything that `load` takes, and `cases` anything that `read_cases` takes. `options` are the
    fields of the analyzer named by `key`.
    """
    return registry.analyzers.get(key)(**options).run(model, cases, progress=progress)


def patch(model: Any, **options: Any) -> Patched:
    """Open a model for hand-written nnsight traces, with the same names on every architecture.

    Takes what `load` takes, or its result.
    """
    return load(model, **options).patched()


def list_analyzers(model: Any = None, cases: Any = None) -> list[type[Analyzer[Any]]]:
    """Every analyzer, or those that can run on this model and these cases. `why_not` explains the others."""
    from mechdx.readers import read_cases

    loaded = None if model is None else load(model)
    read = None if cases is None else read_cases(cases)
    return [analyzer for analyzer in registry.analyzers if analyzer.why_not(loaded, read) is None]
