"""Which field of a case each column fills."""

import re
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import fields
from difflib import get_close_matches

from mechdx.core.case import Case
from mechdx.core.errors import MechdxError, suggest

FIELDS = tuple(field.name for field in fields(Case))

_USUAL_NAMES = {
    "prompt": ("clean", "clean_prompt", "question", "input", "text", "messages"),
    "corrupted": ("corrupt", "corrupted_prompt", "corrupt_prompt", "counterfactual"),
    "expected": ("answer", "gold", "target", "correct_answer"),
    "foil": ("wrong_answer", "incorrect_answer"),
    "image": ("image_path",),
}


def _normal(name: object) -> str:
    return re.sub(r"[\s_-]+", "_", str(name).strip().lower())


class Columns:
    """The user's `columns=`: `{column: field}`, as in pandas' `rename`. `{field: column}` is understood too."""

    def __init__(self, given: Mapping[str, str] | None) -> None:
        if given is not None and not isinstance(given, Mapping):
            raise MechdxError(f'`columns` maps columns to fields, as in {{"sentence": "prompt"}}; got {given!r}.')
        self._given = dict(given or {})

    def recognises(self, names: Iterable[object]) -> bool:
        """Whether these could be the header: one of them would be the prompt."""
        prompts = {"prompt", *_USUAL_NAMES["prompt"]}
        prompts.update(_normal(name) for pair in self._given.items() if "prompt" in pair for name in pair)
        return any(_normal(name) in prompts for name in names)

    def assign(self, names: Iterable[str], source: str) -> dict[str, str]:
        """The field for each column that has one."""
        names = list(names)
        chosen = self._chosen(names, source)
        for field in FIELDS:
            if field in chosen.values():
                continue
            free = [name for name in names if name not in chosen]
            matches = [name for name in free if _normal(name) == field]
            matches = matches or [name for name in free if _normal(name) in _USUAL_NAMES.get(field, ())]
            if len(matches) > 1:
                raise MechdxError(
                    f"In {source}, both {matches[0]!r} and {matches[1]!r} could be `{field}`. "
                    f"Say which: {remedy(matches[0], field)}."
                )
            chosen.update(dict.fromkeys(matches, field))
        if "prompt" not in chosen.values():
            raise MechdxError(
                f"No column of {source} is the prompt; it has {', '.join(map(repr, names[:20])):.400}. "
                f"Name one 'prompt', or say which it is: {remedy('NAME', 'prompt')}."
            )
        for name in (name for name in names if name not in chosen):
            for field in get_close_matches(
                _normal(name), {"expected", "foil", "corrupted"} - {*chosen.values()}, 1, 0.85
            ):
                warnings.warn(
                    f"The column {name!r} of {source} is kept in `meta`. Did you mean {field!r}?", stacklevel=2
                )
        return chosen

    def _chosen(self, names: list[str], source: str) -> dict[str, str]:
        by_normal = {_normal(name): name for name in names}
        chosen: dict[str, str] = {}
        for column, field in self._given.items():
            if column in FIELDS and (field not in FIELDS or _normal(column) not in by_normal):
                column, field = field, column
            if field not in FIELDS:
                raise MechdxError(f"A case has no field {field!r}.{suggest(field, FIELDS)}")
            if _normal(column) not in by_normal:
                raise MechdxError(f"There is no column {column!r} in {source}.{suggest(column, names)}")
            if field != "meta" and field in chosen.values():
                raise MechdxError(f"Two columns were given for `{field}`; give one.")
            chosen[column if column in names else by_normal[_normal(column)]] = field
        return chosen


def remedy(column: str, field: str) -> str:
    return f"columns={{{column!r}: {field!r}}}, or --column {column}={field}"
