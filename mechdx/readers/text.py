"""A file's bytes as text, however it was saved."""

import codecs
from pathlib import Path

from mechdx.core.errors import MechdxError, suggest

MAX_BYTES = 2**30

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def check_file(path: Path, what: str) -> str | None:
    """Why `path` is not a file, with the nearest name beside it; None if it is one."""
    try:
        if path.is_file():
            return None
        if path.is_dir():
            return f"{path} is a folder, not {what}."
        nearby = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
    except (OSError, ValueError):
        nearby = []
    return f"There is no file {str(path)[:300]}.{suggest(path.name, nearby[:2000], list_all=False)}"


def read_text(path: Path) -> str:
    return as_text(read_bytes(path), str(path))


def read_bytes(path: Path) -> bytes:
    if problem := check_file(path, "a file of cases"):
        raise MechdxError(problem)
    if path.stat().st_size > MAX_BYTES:
        raise MechdxError(f"{path} is larger than the limit of {MAX_BYTES // 2**30} GiB. Split it.")
    try:
        return path.read_bytes()
    except OSError as error:
        raise MechdxError(f"Cannot read {path}: {error.strerror}.") from error


def as_text(content: bytes, source: str) -> str:
    text = _decode(content)
    if text is None or "\0" in text:
        raise MechdxError(
            f"{source} is not a text file: it has NUL or undecodable bytes. Save it as CSV, JSON Lines or xlsx."
        )
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")


def _decode(content: bytes) -> str | None:
    declared = next((name for mark, name in _MARKS if content.startswith(mark)), None)
    if declared is None and b"\0" in content[:2]:
        declared = "utf-16-be" if content[0] == 0 else "utf-16-le"
    try:
        return content.decode(declared or "utf-8").lstrip("\ufeff")
    except UnicodeDecodeError:
        return None if declared or b"\0" in content else _decode_legacy(content)


def _decode_legacy(content: bytes) -> str | None:
    """Detectors guess wildly from a few accents, so mostly-ASCII text is read as Windows' Western code page."""
    from charset_normalizer import from_bytes

    high = [byte >= 0x80 for byte in content[:100_000]]
    runs = sum(a and b and c for a, b, c in zip(high, high[1:], high[2:], strict=False))
    if runs <= sum(high) / 10:
        try:
            return content.decode("cp1252")
        except UnicodeDecodeError:
            pass
    best = from_bytes(content).best()
    return None if best is None else str(best)
