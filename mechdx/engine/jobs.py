"""Many cases as few jobs. One job does them all, unless a server's time limit cuts it off."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from math import ceil
from typing import TYPE_CHECKING, Any

from mechdx.core.analyzer import Journal
from mechdx.core.errors import JobTimeout

if TYPE_CHECKING:
    from mechdx.engine.model import WhiteBoxModel

Spec = dict[str, Any]


def in_jobs(
    model: WhiteBoxModel,
    graph: Callable[..., Spec],
    cases: Sequence[Spec],
    settings: Spec,
    journal: Journal,
    weight: float = 1.0,
) -> Iterator[tuple[Sequence[Spec], Spec]]:
    """Run `graph(cases, settings)`, and yield each job's cases and output as it finishes.

    A job that times out is sent again in pieces, sized by how far it got. A single case is divided by its trials'
    variants. `weight` is how much of the progress bar a case stands for.
    """
    done = 0.0

    def advance(share: float) -> None:
        nonlocal done
        done += share
        journal.advance(share * weight * len(cases))

    try:
        out = model.execute(graph, list(cases), settings, advance=advance, announce=journal.announce)
    except JobTimeout:
        size = len(cases) if cases[1:] else max((len(t["variants"]) for t in cases[0].get("trials", ())), default=1)
        if size <= 1:
            raise
        journal.advance(-done * weight * len(cases))
        n = min(size, max(2, ceil(1.5 / done)) if done else 4)
        parts = [slice(index * size // n, (index + 1) * size // n) for index in range(n)]
    else:
        journal.count({"passes": out["passes"], **({"jobs": 1} if model.remote else {})})
        yield cases, out
        return
    journal.caveat("The work outlasted the server's time limit, so it was divided among several jobs.")
    if cases[1:]:
        for part in parts:
            yield from in_jobs(model, graph, cases[part], settings, journal, weight)
        return
    pieces = [{**cases[0], "trials": [{**t, "variants": t["variants"][p]} for t in cases[0]["trials"]]} for p in parts]
    outs = [out for piece in pieces for _, out in in_jobs(model, graph, [piece], settings, journal, weight / n)]
    yield cases, _joined(outs)


def _joined(outs: list[Spec]) -> Spec:
    """The output for one case, from those for its pieces."""
    first = outs[0]["cases"][0]
    trials = [
        [score for out in outs for score in out["cases"][0]["trials"][index]] for index in range(len(first["trials"]))
    ]
    worst = {
        name: max((out[name] for out in outs if out[name] is not None), default=None) for name in ("drift", "noise")
    }
    totals = {name: sum(out[name] for out in outs) for name in ("passes", "rows")}
    return {**outs[0], **worst, **totals, "cases": [{**first, "trials": trials}]}
