"""The margin of the expected answer over the foil, from one pass a case."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mechdx.core.analyzer import Journal
from mechdx.core.case import Case
from mechdx.core.errors import isolated
from mechdx.core.runner import batched


def margins(model: Any, cases: Sequence[Case], journal: Journal) -> list[float | Exception]:
    from mechdx.engine.answers import Scoring
    from mechdx.engine.observing import make_subject, with_margin
    from mechdx.engine.pairs import alone
    from mechdx.engine.sweeps import Sweep

    found: list[Any] = []
    for batch in batched(cases, model):
        work = {}
        for case in batch:
            found.append(None)
            try:
                subject = with_margin(model, make_subject(model, case), "gold")
                work[len(found) - 1] = (alone(subject.encoded, Scoring(subject.score or {})), ())
            except Exception as error:
                found[-1] = isolated(error)
        scores = Sweep(site="resid_pre", direction="clean").run(model, list(work.values()), journal)
        for at, one in zip(work, scores, strict=True):
            found[at] = one.clean
    return found
