"""The analyzers' side of the sweep engine: pairs and patches in, scores out, with the checks that stand behind them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from mechdx.core.analyzer import Journal
from mechdx.core.result import Check
from mechdx.engine.jobs import in_jobs
from mechdx.engine.pairs import Pair
from mechdx.engine.spans import ranges

if TYPE_CHECKING:
    from mechdx.engine.model import WhiteBoxModel

Direction = Literal["denoising", "noising"]


@dataclass(frozen=True)
class Patch:
    """Copy one site from the other run, at these of the clean run's positions, in each of these layers."""

    layers: tuple[int, ...]
    positions: tuple[int, ...]
    head: int | None = None


@dataclass(frozen=True)
class Scores:
    """One pair's scores; those of noised runs are means over the draws."""

    clean: float
    corrupted: float
    patched: NDArray[np.float64]
    """One for each patch; NaN where none of its positions has a counterpart."""
    tokens: dict[str, Any]
    """The clean run's `top` token, and the tokens scored `for` and `against`."""
    reinjected: list[int]
    """The layers before which media features are added again."""
    noise: float
    """How far rounding alone moved a score: in an unpatched row, or after a change in the embeddings' last place."""


@dataclass(frozen=True, kw_only=True)
class Sweep:
    """Exact patching of one standard name."""

    site: str
    direction: Direction = "denoising"
    noise_scale: float = 3.0
    shortcuts: bool = True
    memory: float | None = None
    """Gigabytes to plan for, beside the weights."""

    def run(
        self, model: WhiteBoxModel, work: Sequence[tuple[Pair, Sequence[Patch]]], journal: Journal
    ) -> Iterator[Scores]:
        """Each pair's scores, as they come in."""
        from mechdx.engine.graph.sweep import sweep

        for _, alike in groupby(work, key=lambda item: item[0].clean.media.keys()):
            pairs, patches = zip(*alike, strict=True)
            example = pairs[0].clean
            settings = {
                **model.settings(self.memory),
                "shortcuts": model.checks.before_sweep(example, self.site, self.shortcuts, journal),
                "tolerance": model.checks.tolerance(example),
            }
            jobs, slots = zip(*map(partial(self._job, model), pairs, patches), strict=True)
            places = iter(slots)
            for some, out in in_jobs(model, sweep, jobs, settings, journal):
                model.embedding_std = out["embedding_std"]
                held, plain = self._held(out, settings, journal), {**settings, "shortcuts": ["decoder_entry"]}
                for _, final in [(some, out)] if held else in_jobs(model, sweep, some, plain, journal, weight=0):
                    for case in final["cases"]:
                        patched = np.append(np.mean(case["trials"], axis=0), np.nan)[next(places)]
                        clean, *others = case["runs"]
                        corrupted, nudged = others[: len(case["trials"])], others[len(case["trials"]) :]
                        noise = max([final["noise"] or 0.0, *(abs(score - clean) for score in nudged)])
                        reinjected = model.checks.reinjected(example)
                        yield Scores(clean, float(np.mean(corrupted)), patched, case["tokens"], reinjected, noise)

    @staticmethod
    def _held(out: dict[str, Any], settings: dict[str, Any], journal: Journal) -> bool:
        """Whether the rows that were sent down the shortened path unpatched came out as their whole runs."""
        journal.count({"passes": out["passes"], "patched_rows": out["rows"]})
        if out["drift"] is None:
            return True
        held, name = out["drift"] <= settings["tolerance"], "unpatched rows"
        earlier = journal.checks.get(name)
        if earlier is None or (earlier.passed and not out["drift"] <= (earlier.difference or 0)):
            verb = "reproduce" if held else "do not reproduce"
            journal.checks[name] = Check(
                name=name,
                passed=held,
                difference=out["drift"] if np.isfinite(out["drift"]) else None,
                tolerance=settings["tolerance"],
                detail=f"sent down the shortened path with this sweep's own batches, they {verb} their whole runs",
            )
        if not held:
            journal.caveat(
                "On some of these cases the shortcuts did not reproduce the whole run, so the sweep fell back to one "
                "whole decoder pass a site there. The numbers are exact; it was only slower."
            )
        return bool(held)

    def _job(self, model: WhiteBoxModel, pair: Pair, patches: Sequence[Patch]) -> tuple[dict[str, Any], list[int]]:
        """The pair as `graph.sweep` takes it, and for each patch the index of its variant, or -1."""
        denoising, counterparts = self.direction == "denoising", pair.counterparts
        stretches = {
            positions: tuple(ranges(counterparts[p] if denoising else p for p in positions if p in counterparts))
            for positions in {patch.positions for patch in patches}
        }
        distinct: dict[tuple[Any, ...], int] = {}
        slots = [
            distinct.setdefault((patch.layers, stretches[patch.positions], patch.head), len(distinct))
            if stretches[patch.positions]
            else -1
            for patch in patches
        ]
        variants = [
            [{"layer": layer, "site": self.site, "ranges": where, "head": head} for layer in layers]
            for layers, where, head in distinct
        ]

        runs: list[dict[str, Any]] = [{"input": 0}]
        if pair.corrupted is not None:
            runs.append({"input": 1})
        for seed in pair.noise_seeds:
            noise = {"positions": pair.spans["source"], "seed": seed, "scale": self.noise_scale, "std": None}
            if any(pair.spans["source"][0] in positions for positions in pair.clean.media.values()):
                noise["reinjected"] = model.checks.reinjected(pair.clean)
            else:
                noise["std"] = "vocabulary"
            runs.append({"input": 0, "noise": noise})
        align = [(theirs, ours, n) if denoising else (ours, theirs, n) for ours, theirs, n in pair.alignment]
        trials = [
            {
                "base": other if denoising else 0,
                "donor": 0 if denoising else other,
                "align": align if pair.shifted else None,
                "variants": variants,
            }
            for other in range(1, len(runs))
        ]
        runs += [{"input": 0, "noise": {"seed": seed}} for seed in range(2 * model.half)]
        inputs = [model.inputs([encoded]) for encoded in (pair.clean, pair.corrupted) if encoded is not None]
        return {"inputs": inputs, "runs": runs, "score": pair.scoring.score, "trials": trials}, slots
