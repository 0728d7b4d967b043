"""Edits in several stacks of one model. Each is made whichever stack is being studied."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from typing import TypeVar

from mechdx.core.case import MEDIA
from mechdx.core.edits import Attend, Edit, Splice
from mechdx.core.errors import MechdxError
from mechdx.core.stacks import DESCRIPTIONS, StackKind
from mechdx.engine.checked_model import CheckedModel
from mechdx.engine.edited_model import with_edits
from mechdx.engine.inputs.attended_spans import sources_of

M = TypeVar("M", bound=CheckedModel)


def with_edits_anywhere(model: M, edits: Sequence[Edit], unedited: Callable[[str], M], unnamed: str | None = None) -> M:
    """Return a twin of the model that makes these edits too, each in the stack that its site names.

    Args:
        model: The model, at the stack that is studied.
        edits: The further edits.
        unedited: Gives the model at a stack, without any edits.
        unnamed: The stack of the edits that name none. By default, the one that is studied.
    """
    by_stack: dict[str, list[Edit]] = {}
    for edit in edits:
        named = edit.site.stack or unnamed
        by_stack.setdefault(unedited(named).stack_name if named else model.stack_name, []).append(edit)
    twin = _with_own_edits(model, by_stack.pop(model.stack_name, []))
    others = {other.stack_name: other for other in model.edited_stacks}
    for name, theirs in by_stack.items():
        _refuse_spans(name, theirs)
        before = others.get(name) or unedited(name)
        others[name] = _with_own_edits(before, theirs)
        twin.edits += others[name].edits[len(before.edits) :]
        twin.caveats = tuple(dict.fromkeys([*twin.caveats, *others[name].caveats]))
        twin.name = others[name].name
    if others:
        twin.edited_stacks = tuple(others.values())
        twin.layout = {**twin.layout, "other_stacks": {name: other.layout for name, other in others.items()}}
    return twin


def _with_own_edits(model: M, edits: list[Edit]) -> M:
    """Return a twin with edits in its own stack. In an encoder or a tower they record that, to be stored with it."""
    if not edits:
        return copy(model)
    if model.stack_kind != StackKind.DECODER:
        for edit in edits:
            if isinstance(edit, Attend | Splice):
                raise MechdxError(
                    f"`{type(edit).__name__}` is for {DESCRIPTIONS[StackKind.DECODER]}, and this is "
                    f"{DESCRIPTIONS[model.stack_kind]}."
                )
    twin = with_edits(model, edits)
    if model.stack_kind == StackKind.INNER:
        new = twin.edits[len(model.edits) :]
        twin.edits = (*model.edits, *(replace(edit, site=replace(edit.site, stack=model.stack_name)) for edit in new))
    return twin


def _refuse_spans(stack: str, edits: Sequence[Edit]) -> None:
    for source in sources_of(edits):
        if source.name not in MEDIA or source.elsewhere is not None:
            raise MechdxError(
                f"An edit of the {stack} stack follows the span {source.name!r}, which it can only while that stack "
                f"is studied. Give `at` as positions, or edit and study `model.stack({stack!r})`."
            )
