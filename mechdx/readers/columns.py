"""The names that columns go by, and the user's own word on them."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import fields
from functools import lru_cache

from mechdx.core.case import Case
from mechdx.core.errors import MechdxError, suggest

FIELDS = tuple(field.name for field in fields(Case))

USUAL_NAMES = {
    field: [tier.split() for tier in tiers]
    for field, tiers in {
        "prompt": (
            "clean clean_prompt question input text messages",
            "problem query instruction inputs question_text prompt_text input_text user_prompt user_input conversation",
        ),
        "corrupted": ("corrupt corrupted_prompt corrupt_prompt counterfactual",),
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
            "pred predicted predicted_answer",
        ),
        "label": ("correct is_correct passed pass success is_success grade verdict",),
        "id": ("case_id sample_id question_id example_id uid qid",),
        "finish_reason": ("stop_reason",),
        "options": ("choices", "endings answer_choices"),
        "trajectory": ("traj",),
    }.items()
}
"""For each field, the names that stand for it. A later group counts only where no earlier one is present."""

_USUAL = {*FIELDS, *(name for tiers in USUAL_NAMES.values() for tier in tiers for name in tier)}
_PROMPTS = {"prompt", "trajectory", "traj", *(name for tier in USUAL_NAMES["prompt"] for name in tier)}
_RUN_TOGETHER = {name.replace("_", ""): name for name in _USUAL}


@lru_cache(maxsize=4096)
def normal(name: object) -> str:
    """One spelling for "Ground Truth", "ground-truth" and "groundTruth"."""
    spaced = re.sub(r"[\s_-]+", "_", str(name).strip().lower())
    return _RUN_TOGETHER.get(spaced.replace("_", ""), spaced) if spaced[:1] != "_" else spaced


def is_usual(name: object) -> bool:
    return normal(name) in _USUAL


class Columns:
    """The user's `columns=`: `{column: field}`, as in pandas' `rename`. `{field: column}` is understood too."""

    def __init__(self, given: Mapping[str, str] | None) -> None:
        if given is not None and not isinstance(given, Mapping):
            raise MechdxError(f'`columns` maps columns to fields, as in {{"sentence": "prompt"}}; got {given!r}.')
        self.given = dict(given or {})
        self._prompts = _PROMPTS | {normal(name) for pair in self.given.items() if "prompt" in pair for name in pair}

    def recognises(self, names: Iterable[object]) -> bool:
        """Whether these could be the header: one of them would be the prompt."""
        return any(normal(name) in self._prompts for name in names)

    def naming(self, field: str) -> tuple[str | None, "Columns"]:
        """The name that the user gave for a field, and the rest of what they gave."""
        for column, filled in self.given.items():
            if field in (column, filled):
                rest = {key: value for key, value in self.given.items() if key != column}
                return (column if filled == field else filled), Columns(rest)
        return None, self

    def chosen(self, names: list[str], source: str) -> dict[str, str]:
        by_normal = {normal(name): name for name in names}
        chosen: dict[str, str] = {}
        for column, field in self.given.items():
            if column in FIELDS and (field not in FIELDS or normal(column) not in by_normal):
                column, field = field, column
            if field not in FIELDS:
                raise MechdxError(f"A case has no field {field!r}.{suggest(field, FIELDS)}")
            if normal(column) not in by_normal:
                raise MechdxError(f"There is no column {column!r} in {source}.{suggest(column, names)}")
            if field != "meta" and field in chosen.values():
                raise MechdxError(f"Two columns were given for `{field}`; give one.")
            chosen[column if column in names else by_normal[normal(column)]] = field
        return chosen


def remedy(column: str, field: str) -> str:
    argument = f"{column}={field}"
    return f"columns={{{column!r}: {field!r}}}, or --column {repr(argument) if ' ' in column else argument}"
