"""The analyzers' side of the jobs that set a clean run beside a corrupted one: estimates, edges and circuits."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from mechdx.core.journal import Journal
from mechdx.core.sites import AXES
from mechdx.engine.applied_functions import require_sums
from mechdx.engine.donors import zeroed
from mechdx.engine.inputs.attended_spans import note_absent
from mechdx.engine.inputs.pairs import Pair
from mechdx.engine.job_types import JobOptions
from mechdx.engine.jobs import in_jobs
from mechdx.engine.sweeps import Direction, Scores, pair_job, scores_of, with_given_score

if TYPE_CHECKING:
    from mechdx.engine.checked_model import CheckedModel
    from mechdx.engine.worker.types import JobCase, Wiring

Floats = NDArray[np.float64]


def has_path(pair: Pair) -> bool:
    """Return whether moving what enters the stack in a straight line leads from the clean run to the corrupted one.

    That needs as many positions in both, the answer in one place, and the same tokens in any later stack.
    """
    outlines = {
        (len(run), len(run.source or ()), run.answer_at, run.final and tuple(run.final.ids)) for run in pair.inputs
    }
    return len(outlines) == 1


@dataclass(frozen=True, kw_only=True)
class Contrast:
    """Runs pairs through `worker.attribution`. Each method yields pair by pair, most with the pair's scores."""

    model: CheckedModel
    journal: Journal
    noise_scale: float
    shortcuts: bool
    memory: float | None
    weight: float = 1.0
    """How much of the progress bar a pair stands for."""

    def attribution(
        self, pairs: Sequence[Pair], sites: list[tuple[int, str]], by_position: bool, steps: int, direction: Direction
    ) -> Iterator[tuple[Scores, Floats]]:
        """Yield each patch's estimated change of score: [site, position, unit]; one position unless `by_position`."""
        from mechdx.engine.worker.attribution.gradients import attribute

        names = list(dict.fromkeys(name for _, name in sites))
        settings = {"sites": sites, "by_position": by_position, "steps": steps, "direction": direction}
        settings["by_unit"] = [name for name in names if name in AXES]
        estimated = self._run(attribute, pairs, settings, [*names, "gradients"])
        for pair, (scores, case, _) in zip(pairs, estimated, strict=True):
            yield with_given_score(scores, pair, direction), case["estimate"].double().numpy()

    def slopes(self, pairs: Sequence[Pair], sites: list[tuple[int, str]]) -> Iterator[Floats]:
        """Yield the clean score's derivative by a factor on each head's output: [site, head].

        It is also the estimate of what zeroing the head takes from the score.
        """
        for _, estimate in self.attribution(zeroed(pairs, sites), sites, False, 1, "noising"):
            yield estimate[:, 0]

    def direct_effects(self, pairs: Sequence[Pair], layers: list[int]) -> Iterator[tuple[Scores, Floats]]:
        """Yield the estimated drop in score when a head's corrupted output reaches the logits: [layer, head]."""
        from mechdx.engine.worker.attribution.gradients import direct_effects

        require_sums(self.model)
        for scores, case, _ in self._run(direct_effects, pairs, {"layers": layers}, ["heads", "unembed"]):
            yield scores, case["estimate"].double().numpy()

    def edge_scores(
        self, pairs: Sequence[Pair], wiring: Wiring, steps: int, direction: Direction
    ) -> Iterator[tuple[Scores, Floats | None]]:
        """Yield each edge's score: [receiver, sender], summed over a job's pairs and given with the first of them."""
        from mechdx.engine.worker.attribution.edges import score_edges

        settings = {"wiring": wiring, "steps": steps, "direction": direction}
        for scores, _, out in self._run(score_edges, pairs, settings, ["edges"]):
            yield scores, out.pop("scores").numpy() if "scores" in out else None

    def circuits(
        self, pairs: Sequence[Pair], wiring: Wiring, rank: NDArray[np.int64], sizes: list[int]
    ) -> Iterator[Floats]:
        """Yield the clean score, the corrupted one, and that with only the edges whose `rank` is below each size."""
        import torch

        from mechdx.engine.worker.attribution.edges import run_circuits

        settings = {"wiring": wiring, "rank": torch.tensor(rank, dtype=torch.int32), "sizes": sizes}
        for _, case, _ in self._run(run_circuits, pairs, settings, ["edges"]):
            yield np.mean(case["circuits"], axis=0)

    def _run(
        self, function: Callable[..., Any], pairs: Sequence[Pair], options: JobOptions, names: list[str]
    ) -> Iterator[tuple[Scores, Any, Any]]:
        """Yield each pair's scores, its own output, and its whole job's. `names` are the checks that this rests on."""
        model = self.model
        if "edges" in names:
            require_sums(model)
        note_absent(model.encoder.attended, (run for pair in pairs for run in pair.inputs), self.journal)
        for _, group in groupby(pairs, key=lambda pair: pair.clean.media.keys()):
            same_media = list(group)
            example = same_media[0].clean
            shortcuts = model.checks.before_sweep(example, ["resid_pre"], self.shortcuts, self.journal, names)
            sizes = model.settings(self.memory)
            if "wiring" in options:
                sizes["bytes"]["ledger"] = 8 * len(options["wiring"]["senders"]) * model.layout["width"]
            reinjected = model.checks.reinjected(example)
            settings = {**sizes, **options, "shortcuts": shortcuts, "reinjected": reinjected}
            jobs = [self._job(pair) for pair in same_media]
            for finished, out in in_jobs(model, function, jobs, settings, self.journal, self.weight):
                model.embedding_std = out["embedding_std"]
                for job, case in zip(finished, out["cases"], strict=True):
                    yield scores_of(case, job["draws"], reinjected), case, out

    def _job(self, pair: Pair) -> JobCase:
        job = pair_job(self.model, pair, self.noise_scale)
        job["align"] = pair.alignment if pair.shifted else None
        job["has_path"] = has_path(pair)
        job["cut"] = pair.first_difference
        if pair.given:  # the one input stands on both sides
            job |= {"runs": [{"input": 0}, *job["runs"]], "draws": 1, "cut": 0}
        return job
