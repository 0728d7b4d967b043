"""The usual names of columns, and the user's own mapping of columns to fields."""

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from functools import lru_cache

from mechdx.core.case import Case
from mechdx.core.errors import MechdxError, suggest
from mechdx.readers import nested
from mechdx.readers.values import Cell

FIELDS = tuple(field.name for field in fields(Case))

USUAL_NAMES = {
    field: [tier.split() for tier in tiers]
    for field, tiers in {
        "prompt": (
            "clean clean_prompt question input text messages",
            "problem query instruction inputs question_text prompt_text input_text user_prompt user_input conversation "
            "conversations origin_prompt full_prompt",
            "input_ids prompt_token_ids",
        ),
        "corrupted": ("corrupt corrupted_prompt corrupt_prompt counterfactual",),
        "corrupted_response": ("corrupt_response",),
        "expected": (
            "answer gold target correct_answer ground_truth gt gt_answer gold_answer gold_label true_answer "
            "expected_answer expected_output reference_answer answer_key ideal",
            "answers targets reference references answer_index answer_idx correct_index correct_option",
        ),
        "foil": ("wrong_answer incorrect_answer",),
        "image": ("image_path", "image_file img images img_path"),
        "audio": ("audio_path audio_file",),
        "video": ("video_path video_file",),
        "observed": (
            "prediction output completion reply generation generated_text model_output model_response model_answer "
            "model_prediction actual_output raw_output raw_response llm_output llm_response",
            "pred predicted predicted_answer model_outputs predictions",
        ),
        "label": ("correct is_correct passed pass success is_success grade verdict pass_fail correctness",),
        "id": ("case_id sample_id question_id example_id uid qid",),
        "finish_reason": ("stop_reason",),
        "options": ("choices", "endings answer_choices"),
        "trajectory": ("traj",),
    }.items()
}
"""For each field, the names that stand for it. A later group counts only where no earlier one is present."""

_USUAL = {*FIELDS, *(name for tiers in USUAL_NAMES.values() for tier in tiers for name in tier)}
PROMPT_NAMES = ("prompt", *(name for tier in USUAL_NAMES["prompt"] for name in tier))
PASSAGE_NAMES = (
    *("context", "contexts", "passage", "passages", "document", "documents", "evidence"),
    *("retrieved_context", "retrieved_contexts", "retrieved_passages", "retrieved_documents", "retrieved_docs"),
    *("retrieved_chunks", "retrieval_context"),
)
"""Columns of the texts that an answer is to be found in."""
_MULTI_COLUMN_FIELDS = ("prompt", "observed", "options", "meta")
"""Fields that several columns can fill together."""
_RUN_TOGETHER = {name.replace("_", ""): name for name in _USUAL}


@lru_cache(maxsize=4096)
def normal_name(name: object) -> str:
    """Return one spelling for "Ground Truth", "ground-truth" and "groundTruth", or for "Correct" and "Correct?"."""
    spaced = re.sub(r"[\s_/-]+", "_", str(name).strip().rstrip("?:* ").lower())
    return _RUN_TOGETHER.get(spaced.replace("_", ""), spaced) if spaced[:1] != "_" else spaced


def words_in(name: str) -> set[str]:
    """Return the words of a column's name, in lower case."""
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[0-9]+", name)}


def last_key(name: str) -> str:
    """Return the last key of a dotted name, in its one spelling."""
    keys = [part for part in nested.parts_of(name) if not re.fullmatch(r"-?\d+|\*", part)]
    return normal_name(keys[-1] if keys else name)


def is_usual(name: object) -> bool:
    """Return whether a column is named after a field of `Case`, or by one of that field's usual names."""
    return normal_name(name) in _USUAL


class ColumnMapping:
    """The user's `columns=`: `{column: field}`, as in pandas' `rename`. `{field: column}` is understood too."""

    def __init__(self, given: Mapping[str, str] | None) -> None:
        if given is not None and not isinstance(given, Mapping):
            raise MechdxError(f'`columns` maps columns to fields, as in {{"sentence": "prompt"}}; got {given!r}.')
        self.given = dict(given or {})
        if not all(isinstance(name, str) for pair in self.given.items() for name in pair):
            raise MechdxError(f"`columns` maps names of columns to names of fields, all as text; got {given!r:.120}.")
        self.prompts = [column for column, field in self.given.items() if field == "prompt"]
        """The columns that the user gave for the prompt."""
        self.prompts = self.prompts or [
            field for column, field in self.given.items() if column == "prompt" and field not in FIELDS
        ]
        named = [name for pair in self.given.items() if {"prompt", "trajectory"} & set(pair) for name in pair]
        named += [nested.parts_of(name)[0] for name in named]
        self._prompts = {*PROMPT_NAMES, "trajectory", "traj", *map(normal_name, named)}

    def recognises(self, names: Iterable[object]) -> bool:
        """Return whether these names could be the header, since one of them would be the prompt."""
        return any(normal_name(name) in self._prompts for name in names)

    def has_prompt(self, row: Mapping[str, Cell]) -> bool:
        """Return whether an object has the column that the user gave for the prompt, or else a usual one."""
        if not self.prompts:
            return self.recognises(row)
        names = set(map(normal_name, row))
        return any(
            normal_name(name) in names or nested.value_at(row, name) is not nested.ABSENT for name in self.prompts
        )

    def split_off(self, field: str) -> tuple[str | None, "ColumnMapping"]:
        """Return the name that the user gave for a field, and the rest of their mapping."""
        for column, filled in self.given.items():
            if field in (column, filled):
                rest = {key: value for key, value in self.given.items() if key != column}
                return (column if filled == field else filled), ColumnMapping(rest)
        return None, self

    def chosen(self, names: list[str], rows: Sequence[Mapping[str, Cell]], source: str) -> dict[str, str]:
        """Return the field of each column that the user gave, under the name that the source has for it."""
        by_normal = {normal_name(name): name for name in names}
        chosen: dict[str, str] = {}
        for column, field in self.given.items():
            if column in FIELDS and (field not in FIELDS or normal_name(column) not in by_normal):
                column, field = field, column
            if field not in FIELDS:
                raise MechdxError(f"A case has no field {field!r}.{suggest(field, FIELDS)}")
            if column not in names and normal_name(column) in by_normal:
                column = by_normal[normal_name(column)]
            elif all(nested.value_at(row, column) is nested.ABSENT for row in rows):
                known = list(nested.leaves(rows))
                if "." not in column:
                    known = list(dict.fromkeys([*names, *known]))
                raise MechdxError(f"There is no column {column!r} in {source}.{suggest(column, known or names)}")
            if field not in _MULTI_COLUMN_FIELDS and field in chosen.values():
                raise MechdxError(f"Two columns were given for `{field}`; give one.")
            chosen[column] = field
        return chosen


def mapping_hint(columns: str | Sequence[str], field: str) -> str:
    """Spell out the argument and the flags that give columns a field."""
    mapping = dict.fromkeys([columns] if isinstance(columns, str) else columns, field)
    flags = " ".join(f"--column {shlex.quote(f'{column}={field}')}" for column in mapping)
    return f"columns={mapping!r}, or {flags}"
