"""Converts the value of one cell to what a field of `Case` takes."""

import ast
import base64
import binascii
import io
import json
import os
import re
import warnings
from collections.abc import Mapping
from decimal import Decimal
from functools import cache
from numbers import Real
from pathlib import Path

import numpy as np
import pandas as pd

from mechdx.core.case import MEDIA, RUBRIC, Label
from mechdx.core.errors import MechdxError, first_line
from mechdx.media.images import MAX_PIXELS
from mechdx.readers.json_files import is_too_deep
from mechdx.readers.transcripts import ROLES, finish_reason
from mechdx.readers.values import Cell

MEDIA_FIELDS = {*MEDIA, *(f"corrupted_{slot}" for slot in MEDIA)}
_LIST_FIELDS = {"expected", "foil", "options", "objects", "subquestions", "bbox", *MEDIA_FIELDS}
_GRADES = {
    **dict.fromkeys(("pass", "true", "1", "1.0", "passed", "correct", "right", "success", "yes", "y"), Label.PASS),
    **dict.fromkeys(("fail", "false", "0", "0.0", "failed", "incorrect", "wrong", "failure", "no", "n"), Label.FAIL),
    **dict.fromkeys(("wahr", "vrai", "verdadero", "1,0", "✓", "✔"), Label.PASS),
    **dict.fromkeys(("falsch", "faux", "falso", "0,0", "✗", "✘"), Label.FAIL),
    **dict.fromkeys(("unknown", "partial", "n/a", "na"), Label.UNKNOWN),
}
_TEXT_KEYS = ("content", "prompt", "value", "text")
_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_PRINTED_ARRAY = re.compile(rf"\[(?:(?:{_QUOTED})\s*+)++\]")
"""An array of strings as NumPy prints it: ['a' 'b']."""
_COCO_NAME = re.compile(r"(?:COCO_[a-z]+\d{4}_)?(\d{12}\.jpg)")
_IMAGE_FOLDERS = ("", "images", "val2014", "val2017", "train2014", "train2017")


def is_missing(value: Cell) -> bool:
    """Return whether a cell is empty: "", None, NaN, or one of pandas' markers for a gap."""
    if isinstance(value, str):
        return not value
    return value is None or value is pd.NA or value is pd.NaT or (isinstance(value, float) and value != value)


def as_grade(value: Cell) -> Label | None:
    """Return the label that a word such as "correct", "0" or "✓" stands for, or None."""
    return _GRADES.get(str(value).strip().lower())


def partial_score(value: Cell) -> float | None:
    """Return a score that lies strictly between 0 and 1, and None for any other value."""
    text = str(value).strip()[:30]
    return float(text) if re.fullmatch(r"0\.[0-9]*[1-9][0-9]*", text) else None


def label_of_score(score: float) -> Label:
    """Return the label of a score: 1 passes, 0 fails, and any other is unknown."""
    if score == 1:
        return Label.PASS
    return Label.FAIL if score == 0 else Label.UNKNOWN


def field_value(field: str, value: Cell, places: "MediaFinder") -> Cell:
    """Return a cell's value in the form that a field of `Case` takes."""
    if field in MEDIA_FIELDS:
        value = parse_cell(field, value)
        return (
            [places.resolve(field, item) for item in value] if isinstance(value, list) else places.resolve(field, value)
        )
    value = prompt_of(value) if field in ("prompt", "corrupted") else parse_cell(field, value)
    if field == "finish_reason":
        return finish_reason(value)
    if field in ("prompt", "corrupted", "observed", "response", "corrupted_response") and isinstance(
        value, Real | Decimal
    ):
        return str(value)
    if field == "id" and isinstance(value, str):
        return value.strip()
    if field in ("expected", "foil") and isinstance(value, Mapping):
        if "text" in value:  # as in SQuAD
            return list(dict.fromkeys(value["text"])) if not isinstance(value["text"], str) else value["text"]
        if "value" in value and "aliases" in value:  # as in TriviaQA
            return list(dict.fromkeys([value["value"], *value["aliases"]]))
    return _reply_text(value) if field == "observed" else value


def prompt_of(cell: Cell) -> Cell:
    """Return a cell as text or as messages with `role` and `content`, whichever names its log has for those."""
    value = parse_cell("prompt", cell)
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], str):
        return value[0]
    if not isinstance(value, list) or not all(isinstance(item, Mapping) for item in value):
        return value
    messages = []
    for item in value:
        role_key = next((key for key in ("role", "from") if key in item), None)
        text_key = next((key for key in _TEXT_KEYS if key in item), None)
        if role_key is None or text_key is None:
            return value
        if (role_key, text_key) == ("role", "content") and str(item["role"]).islower() and item["role"] != "human":
            messages.append(item)
        else:
            role = ROLES.get(str(item[role_key]).lower(), item[role_key])
            rest = {key: item[key] for key in item if key not in (role_key, text_key)}
            messages.append({"role": role, "content": item[text_key], **rest})
    return messages


def _reply_text(value: Cell) -> str:
    """Return the text of a stored reply, which may be wrapped in a list, a message or content parts."""
    if isinstance(value, list) and len(value) == 1 and not _is_text_parts(value):
        value = value[0]
    if isinstance(value, Mapping) and "content" in value:
        value = value["content"] or ""
    if _is_text_parts(value):
        return "\n".join(part["text"] for part in value if part["type"].endswith("text"))
    if not isinstance(value, str | Real):
        raise MechdxError(
            f"a stored reply is one text; got {value!r:.80}. Give each reply a row of its own, or map the column "
            "to 'meta'."
        )
    return str(value)


def _is_text_parts(value: Cell) -> bool:
    """Return whether a value is a message's content as a list of typed parts, such as thinking and text."""
    return isinstance(value, list) and all(
        isinstance(part, Mapping) and str(part.get("type")).endswith(("text", "thinking")) for part in value
    )


def parse_cell(field: str, cell: Cell) -> Cell:
    """Parse a cell that holds a list or mapping as JSON or Python text, if the field can take one."""
    if not isinstance(cell, str):
        return cell.tolist() if isinstance(cell, np.ndarray | np.generic) and field not in MEDIA_FIELDS else cell
    text = cell.strip()
    if not text.startswith(("[", "{")):
        return cell
    if field in ("prompt", "corrupted"):
        parsed = _parse_literal(text) if re.match(r"\[\s*\{", text) else None
        return parsed if is_messages(parsed) else cell
    if field in ("spans", "trajectory", "meta", "options"):
        parsed = _parse_literal(text)
        return parsed if isinstance(parsed, list | dict) else cell
    parsed = _parse_literal(text) if field in _LIST_FIELDS else None
    if field in ("expected", "foil"):
        if isinstance(parsed, dict) and parsed and parsed.keys() <= set(RUBRIC):
            return parsed
        # "[1, 2]" may well be the answer itself; only quoted items make a list of answers.
        return parsed if isinstance(parsed, list) and parsed and all(isinstance(item, str) for item in parsed) else cell
    return parsed if isinstance(parsed, list) else cell


def is_messages(value: Cell) -> bool:
    """Return whether a value is a list of messages, each with a role."""
    return (
        isinstance(value, list) and bool(value) and all(isinstance(item, Mapping) and "role" in item for item in value)
    )


def _parse_literal(cell: str) -> Cell:
    """Return the value that JSON or Python text spells, or None."""
    if _PRINTED_ARRAY.fullmatch(cell):  # NumPy prints no commas, and Python would join the items into one
        cell = f"[{', '.join(re.findall(_QUOTED, cell))}]"
    for parse in (json.loads, ast.literal_eval):
        try:
            parsed = parse(cell)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        return None if is_too_deep(parsed) else parsed
    return None


class MediaFinder:
    """Finds the media that a file of cases names. Without a folder, paths are left as they are."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        self._cached_find = cache(self._find)
        near = []
        if folder is not None:
            near = [folder, folder / "coco", folder.parent, folder.parent / "coco"]
            near += [folder / "images", folder.parent / "images"]
        self._folders = [root / name for root in near for name in _IMAGE_FOLDERS if os.path.isdir(root / name)]

    def resolve(self, field: str, value: Cell) -> Cell:
        """Return the path or the decoded content of one image or clip."""
        if isinstance(value, Mapping) and value.keys() == {"bytes", "path"}:
            value = value["bytes"] or value["path"]
        if isinstance(value, str) and value.startswith("data:") and ";base64," in value[:100]:
            try:
                value = base64.b64decode(value.partition(",")[2])
            except (binascii.Error, ValueError) as error:
                raise MechdxError(f"the embedded {field} is not valid base64.") from error
        if isinstance(value, bytes):
            return _embedded_image(value) if field.endswith("image") else value
        if self.folder is None or not isinstance(value, str) or "://" in value:
            return value
        return self._cached_find(
            self.folder, os.path.expanduser(value.strip().replace("\\", "/")), field.endswith("image")
        )

    def _find(self, folder: Path, name: str, is_image: bool) -> str:
        """Look beside the file, then in `images`. Only COCO's names are unique enough to be sought further off."""
        if not is_image or os.path.exists(folder / name):
            return str(folder / name)
        candidates = [folder / "images" / name]
        if coco := _COCO_NAME.fullmatch(os.path.basename(name)):
            names = (coco[0], coco[1], f"COCO_val2014_{coco[1]}", f"COCO_train2014_{coco[1]}")
            candidates += [place / spelling for spelling in names for place in self._folders]
        return str(next((path for path in candidates if os.path.isfile(path)), folder / name))


def _embedded_image(content: bytes) -> Cell:
    """Open an image that is stored in a cell. Its pixels are decoded when they are first used."""
    from PIL import Image

    too_large = f"the embedded image has more than the limit of {MAX_PIXELS:,} pixels. Scale it down."
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(io.BytesIO(content))
    except Image.DecompressionBombError as error:
        raise MechdxError(too_large) from error
    except (OSError, ValueError) as error:
        raise MechdxError(f"the embedded image cannot be read ({first_line(error)}).") from error
    if image.width * image.height > MAX_PIXELS:
        raise MechdxError(too_large)
    return image
