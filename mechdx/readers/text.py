"""A file's bytes as text, however it was saved."""

import gzip
import io
import re
import warnings
import zlib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from mechdx.core.errors import MechdxError
from mechdx.core.files import check_file

MAX_BYTES = 2**30
_HEAD = 2**20

_DETECTION: dict[str, Any] = {"prefer_superset": True, "exclude_encodings": ("utf-7", "hz")}
"""The two that are left out are written in plain ASCII, which a formula or a key can spell by chance."""
_OPTION = 'encoding="cp1250", or --encoding cp1250, with the right name'
_ADVICE = f"Save it as UTF-8, or name its encoding: {_OPTION}."


def read_text(path: Path) -> str:
    """Return a file's text, in the encoding that is detected."""
    return as_text(read_bytes(path), str(path))


def lines_of(path: Path, longest: int = MAX_BYTES) -> Iterator[str]:
    """Yield the lines of a file of any size, which may be gzipped. A line of over `longest` characters comes in parts.

    The encoding is detected from the file's beginning.
    """
    import chardet

    if problem := check_file(path, "a corpus"):
        raise MechdxError(problem)
    advice = "Save it as UTF-8, or open it yourself and pass its texts."
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            detected = chardet.detect(file.read(_HEAD + 4), max_bytes=_HEAD, **_DETECTION)["encoding"] or "utf-8"
            file.seek(0)
            is_plain = file.read(_HEAD).isascii() and not detected.lower().startswith(("utf", "iso-2022"))
            encoding = "utf-8" if is_plain else detected
            if not encoding.lower().startswith("utf"):
                doubt = f"The encoding of {path} was guessed to be {encoding}. Is that wrong? {advice}"
                warnings.warn(doubt, stacklevel=2)
            file.seek(0)
            text = io.TextIOWrapper(file, encoding)
            while line := text.readline(longest):
                if "\0" in line:
                    raise MechdxError(f"{path} is not a text file: it has NUL bytes.")
                yield line.lstrip("\ufeff").rstrip("\x1a")
    except UnicodeDecodeError as error:
        raise MechdxError(f"{path} is not {error.encoding} text throughout. {advice}") from error
    except (OSError, EOFError, zlib.error) as error:
        raise MechdxError(f"Cannot read {path}: {error}.") from error


def read_bytes(path: Path) -> bytes:
    """Return a file's content, unless it is missing, unreadable or too large."""
    if problem := check_file(path, "a file of cases"):
        raise MechdxError(problem)
    if path.stat().st_size > MAX_BYTES:
        raise MechdxError(f"{path} is larger than the limit of {MAX_BYTES // 2**30} GiB. Split it.")
    try:
        return path.read_bytes()
    except OSError as error:
        raise MechdxError(f"Cannot read {path}: {error.strerror}.") from error


def as_text(content: bytes, source: str, encoding: str | None = None, doubts: list[str] | None = None) -> str:
    """Decode a file. Where its encoding is a guess, `doubts` gets a message that shows the outcome."""
    import chardet

    detected = encoding or chardet.detect(content, max_bytes=len(content) + 1, **_DETECTION)["encoding"]
    try:
        text = content.decode(detected or "utf-8").lstrip("\ufeff")
    except LookupError as error:
        raise MechdxError(
            f"There is no text encoding {encoding!r}. Usual ones are utf-8, cp1252 and utf-16."
        ) from error
    except UnicodeDecodeError as error:
        if detected is None:
            raise _not_text(source) from error
        line = content.count(b"\n", 0, error.start) + 1
        raise MechdxError(f"{source}, line {line}: this is not {detected} text. {_ADVICE}") from error
    if "\0" in text:
        raise _not_text(source)
    was_guessed = not encoding and detected and not detected.lower().startswith("utf")
    if doubts is not None and was_guessed and not text.isascii():
        doubts.append(
            f"The encoding of {source} was guessed to be {detected}, which gives {_excerpts(text)}. "
            f"If that is wrong, name it: {_OPTION}."
        )
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")


def _not_text(source: str) -> MechdxError:
    return MechdxError(
        f"{source} is not a text file: it has NUL or undecodable bytes. Save it as CSV, JSON Lines or xlsx."
    )


def _excerpts(text: str) -> str:
    """Quote the first few places where the encoding matters."""
    places = islice(re.finditer(r"[^\x00-\x7f].{0,30}", text), 3)
    return ", ".join(
        repr(text[max(place.start() - 20, 0) : place.end()].rpartition("\n")[2].strip()) for place in places
    )
