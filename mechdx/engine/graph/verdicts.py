"""A verdict is {passed, difference, detail}."""

from __future__ import annotations

from typing import Any

import torch

from mechdx.engine.graph import Spec


def attempt(check: Any, *args: Any) -> Spec:
    try:
        verdict: Spec = check(*args)
    except (MemoryError, torch.OutOfMemoryError):
        raise  # says nothing about the path, so it must not be remembered as a verdict
    except Exception as error:
        said = (str(error).strip().splitlines() or [""])[0][:200]
        return {"passed": False, "difference": None, "detail": f"it cannot run ({type(error).__name__}: {said})"}
    return verdict


def compare(gap: Any, tolerance: float, subject: str, reference: str = "the native logits") -> Spec:
    passed = float(gap) <= tolerance
    verb = "reproduces" if passed else "does not reproduce"
    return {"passed": passed, "difference": float(gap), "detail": f"{subject} {verb} {reference}"}


def refused(detail: str, gap: float | None = None) -> Spec:
    return {"passed": False, "difference": gap, "detail": detail}
