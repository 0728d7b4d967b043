"""A report's stored form: `report.json`, `index.html`, `cases.csv`, and a folder in `results` for each result.

All but `report.json` is first written to a hidden draft folder. Replacing `report.json`, which names that draft, is
the one step that switches from the old report to the new. The draft is then copied into place and removed, and for as
long as it is there it is what gets read. `report.json` also holds a checksum of each file, which tells a report's
files from the user's.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, get_args

import pandas as pd

from mechdx.core.errors import MechdxError, first_line
from mechdx.core.files import as_csv, check_writable, read_versioned, write_atomically
from mechdx.diagnosis.records import DiagnosisPlan, Finding, Group, PlanStep, Status
from mechdx.diagnosis.remedies.treatment import Remedy, Treatment
from mechdx.results.result import Result, read_result
from mechdx.results.storage import MANIFEST as RESULT

FORMAT = "mechdx.report"
VERSION = 3
MANIFEST = "report.json"
PAGE = "index.html"
CASES = "cases.csv"
RESULTS = "results"

_DRAFT = ".mechdx-draft-"
_REPLACED = "replaced.json"
"""In a draft: the checksums of the earlier report's files, which may still be in place."""


def check_destination(folder: str | os.PathLike[str]) -> None:
    """Raise unless a report can be saved in `folder` without overwriting anything but an earlier report."""
    _replaceable_files(Path(folder).expanduser())


def write_report(
    folder: Path, record: Mapping[str, object], cases: pd.DataFrame, results: Mapping[str, Result], page: str
) -> Path:
    """Store a report in `folder`. `record` is what `Report.to_dict` returns, and `page` its HTML."""
    replaced = _replaceable_files(folder)
    names = _folder_names(results)
    for name in names.values():
        check_writable(folder / RESULTS / name)
    draft = folder / f"{_DRAFT}{uuid.uuid4().hex}"
    try:
        write_atomically(draft / PAGE, page.encode())
        write_atomically(draft / CASES, as_csv(cases))
        for key, name in names.items():
            results[key].save(draft / RESULTS / name)
        files = {path.relative_to(draft).as_posix(): _checksum(path) for path in _report_files(draft)}
        write_atomically(draft / _REPLACED, json.dumps(replaced).encode())
        manifest = {
            "format": FORMAT,
            "version": VERSION,
            **record,
            "columns": {str(name): str(dtype) for name, dtype in cases.dtypes.items()},
            "results": names,
            "files": files,
            "draft": draft.name,
        }
        write_atomically(folder / MANIFEST, json.dumps(manifest, indent=1, allow_nan=False).encode())
    except Exception:
        shutil.rmtree(draft, ignore_errors=True)
        raise
    for name in files:
        write_atomically(folder / name, (draft / name).read_bytes())
    with suppress(OSError):  # the report is saved; what is left over is never read
        _clean_up(folder, draft, replaced.keys() - files.keys())
    return folder


def read_fields(path: Path) -> dict[str, Any]:
    """Return the fields of the `Report` that is stored at `path`, by name."""
    if path.name in (MANIFEST, PAGE) and path.is_file():
        path = path.parent
    manifest = _read_manifest(path)
    try:
        if manifest["status"] not in get_args(Status):
            raise ValueError(f"its status is {manifest['status']!r}")
        columns = {
            name: pd.Series([row[name] for row in manifest["cases"]], dtype=dtype)
            for name, dtype in manifest["columns"].items()
        }
        return dict(
            **{name: manifest[name] for name in ("status", "verdict", "counts", "caveats", "about")},
            incomplete=manifest.get("incomplete"),
            pictures=dict(manifest.get("pictures", {})),
            findings=[_finding(entry) for entry in manifest["findings"]],
            remedies=[
                Remedy(**entry | {"treatment": Treatment(**entry["treatment"])}) for entry in manifest["remedies"]
            ],
            groups=[Group(**entry) for entry in manifest["groups"]],
            plan=DiagnosisPlan(
                **manifest["plan"] | {"steps": [PlanStep(**entry) for entry in manifest["plan"]["steps"]]}
            ),
            cases=pd.DataFrame(columns),
            results={key: _read_result(path, manifest, name) for key, name in manifest["results"].items()},
        )
    except (OSError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise MechdxError(f"The report in {path} is damaged or incomplete ({first_line(error)}).") from error


def _finding(entry: Mapping[str, Any]) -> Finding:
    return Finding(**{name: value for name, value in entry.items() if name != "text"})


def _read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    if not path.is_file():
        hint = "Pass the folder given to `save`."
        if (folder / RESULT).is_file():
            hint = "It holds a single result: use `read_result`."
        raise MechdxError(f"There is no report in {folder}: it has no {MANIFEST}. {hint}")
    try:
        manifest = read_versioned(path, FORMAT, VERSION)
        plain_names = all(re.fullmatch(r"[\w-]+", name) for name in manifest["results"].values())
        if not plain_names or not re.fullmatch(rf"{re.escape(_DRAFT)}[0-9a-f]{{32}}", manifest["draft"]):
            raise ValueError("it names a folder that is not its own")
        manifest["files"] = dict(manifest["files"])
    except (OSError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise MechdxError(f"{path} is damaged, or is not a mechdx report ({first_line(error)}).") from error
    return manifest


def _read_result(folder: Path, manifest: dict[str, Any], name: str) -> Result:
    """Read one of the report's results, from the draft if a save was interrupted."""
    draft = folder / manifest["draft"]
    file = f"{RESULTS}/{name}/{RESULT}"
    path = (draft if draft.is_dir() else folder) / file
    if not path.is_file():
        raise MechdxError(f"The report in {folder} is incomplete: {file} is missing. Copy the whole folder.")
    if _checksum(path) != manifest["files"][file]:
        raise MechdxError(f"The report in {folder} is damaged: {file} is not the result that was saved with it.")
    return read_result(path)


def _replaceable_files(folder: Path) -> dict[str, str]:
    """Return the checksums of an earlier report's files, by name. Raise if any other file is in the way."""
    check_writable(folder)
    check_writable(folder / RESULTS)
    known: set[tuple[str, str]] = set()
    if (folder / MANIFEST).exists():
        try:
            manifest = _read_manifest(folder)
        except MechdxError as error:
            raise MechdxError(f"Nothing was overwritten; choose another folder. {error}") from error
        known |= manifest["files"].items()
        with suppress(OSError, ValueError):
            known |= json.loads((folder / manifest["draft"] / _REPLACED).read_bytes()).items()
    replaceable = {}
    for path in _report_files(folder):
        name = path.relative_to(folder).as_posix()
        checksum = _checksum(path)
        if (name, checksum) in known:
            replaceable[name] = checksum
        elif path.suffix != ".npz":  # arrays are named after their content, so none can be lost
            why = "was changed after the report was saved" if name in dict(known) else "is not part of a mechdx report"
            raise MechdxError(f"Nothing was overwritten: {path} {why}. Move it, or choose another folder.")
    return replaceable


def _report_files(folder: Path) -> list[Path]:
    """Return the files in `folder` that have the names that a report uses."""
    results = [path for pattern in (RESULT, "arrays-*.npz") for path in folder.glob(f"{RESULTS}/*/{pattern}")]
    return [path for path in (folder / PAGE, folder / CASES, *sorted(results)) if os.path.lexists(path)]


def _checksum(path: Path) -> str:
    """Return a checksum that ignores line endings and a JSON file's layout, or "" if the file cannot be read."""
    try:
        content = path.read_bytes()
        if path.suffix == ".json":
            content = json.dumps(json.loads(content)).encode()
    except (OSError, ValueError):
        return ""
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()[:16]


def _folder_names(keys: Iterable[str]) -> dict[str, str]:
    """Return a distinct folder name for each key, valid on any file system."""
    names: dict[str, str] = {}
    for key in keys:
        name = re.sub(r"[^a-z0-9_-]", "_", key.lower())[:80] or "_"
        while name in names.values():
            name += "_"
        names[key] = name
    return names


def _clean_up(folder: Path, draft: Path, stale: Iterable[str]) -> None:
    """Remove the earlier report's `stale` files, and all drafts."""
    for name in stale:
        (folder / name).unlink(missing_ok=True)
        with suppress(OSError):
            (folder / name).parent.rmdir()
    draft.rename(folder / f"{_DRAFT}{uuid.uuid4().hex}")  # in one step, so that a half-removed draft is never read
    for leftover in folder.glob(f"{_DRAFT}*"):
        shutil.rmtree(leftover)
