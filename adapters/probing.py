"""The setting in which a layout is found on a model that runs here."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from mechdx.core.errors import MechdxError, first_line
from mechdx.engine.base import evaluating
from mechdx.engine.user_code import add_stand_ins, follow_classes, seen_by_traces, user_code
from mechdx.engine.worker.nnsight_compat import torch_module
from mechdx.engine.worker.types import Envoy, Layout
from mechdx.engine.worker.verdicts import out_of_memory

from . import hub


def probed(root: Envoy, wrapper: Any, find: Callable[[], Layout]) -> Layout:
    """Return the layout that `find` reads off the model with the user's code in view, or explain why that fails."""
    module = torch_module(root)
    follow_classes(module)
    add_stand_ins(root)
    try:
        with hub.quiet(), evaluating(module), seen_by_traces(root, wrapper):
            return find()
    except MechdxError:
        raise
    except Exception as error:
        if out_of_memory(error):
            raise
        hooked = any(map(user_code, module.modules()))
        advice = " Your hooks have to take inputs of any length and batch size." if hooked else ""
        raise MechdxError(
            f"{type(module).__name__} fails on a short test input, so it cannot be traced ({first_line(error)})."
            + advice
        ) from error
