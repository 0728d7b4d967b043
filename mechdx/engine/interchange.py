"""The analyzers' side of `worker.interchange`: pairs in; a learned subspace, and what interchanging it does, out."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from mechdx.core.case import Case
from mechdx.core.errors import CaseError, suggest
from mechdx.core.positions import At, stretches
from mechdx.core.sites import Site
from mechdx.engine.fitting import Fitting
from mechdx.engine.inputs.encoded import Encoded
from mechdx.engine.inputs.pairs import Corruption, Pair, make_pair
from mechdx.engine.jobs import in_jobs
from mechdx.engine.model_sites import site_shape
from mechdx.engine.sweeps import pair_job
from mechdx.models.batching import batched

if TYPE_CHECKING:
    from mechdx.engine.checked_model import CheckedModel
    from mechdx.engine.worker.fitting import Schedule
    from mechdx.engine.worker.interchange import InterchangeCase, PairOutput


@dataclass(frozen=True)
class Interchange:
    """A case's two runs, and the positions at which the clean one takes the corrupted one's values."""

    case: Case
    pair: Pair
    clean_positions: list[int]
    corrupted_positions: list[int]


class Learned(NamedTuple):
    """A learned subspace, the random ones beside it, and the outcomes of the pairs."""

    basis: NDArray[np.float32]
    """[rank, size], with orthonormal rows."""
    random: NDArray[np.float32]
    """[draw, rank, size]."""
    losses: list[float]
    pairs: list[PairOutput]
    """Of the fitting pairs, and then of the held-out ones."""


def interchange_of(model: CheckedModel, case: Case, at: At) -> Interchange:
    """Return a case as an interchange at these tokens, or raise a `CaseError` if it is none."""
    if case.expected is None or case.foil is None:
        raise CaseError(
            "The case needs an `expected` answer, and a `foil`: the answer that the interchange should give."
        )
    if not case.counterfactual and case.modalities == {"text"}:
        raise CaseError("The case has no `corrupted` prompt to take values from.")
    corruption: Corruption = "pair" if case.counterfactual else "gray"
    pair = make_pair(model, case, source=None, corruption=corruption, metric="prob_diff", target="gold", noise_seeds=[])
    assert pair.corrupted is not None
    if at == "last":
        if not pair.clean.last:
            raise CaseError("This stack has no answer position. Choose the tokens with `at`, such as 'source'.")
        return Interchange(case, pair, pair.clean.last, pair.corrupted.last)
    if isinstance(at, str):
        if not pair.spans.get(at):
            raise CaseError(f"The case has no span or medium {at!r}.{suggest(at, pair.spans.keys() - {at})}")
        clean = pair.spans[at]
        counterparts = pair.counterparts
        corrupted = [counterparts[position] for position in clean if position in counterparts]
    else:
        clean, corrupted = (_positions(at, encoded) for encoded in pair.inputs)
    if len(clean) != len(corrupted):
        raise CaseError(f"The prompts have unequal lengths, so some tokens at={at!r} have no counterpart in the other.")
    return Interchange(case, pair, clean, corrupted)


def learn(
    fitting: Fitting,
    site: Site,
    fit: Sequence[Interchange],
    held_out: Sequence[Interchange],
    *,
    rank: int,
    n_random: int,
    schedule: Schedule,
) -> Learned:
    """Learn a subspace of a site from the `fit` pairs, and score it on all. The fit is sent no held-out pair."""
    import torch

    from mechdx.engine.worker.interchange import learn_subspace, orthonormal, score_subspace

    model = fitting.model
    generator = torch.Generator().manual_seed(schedule["seed"])
    start, *random = (
        torch.randn(rank, prod(site_shape(model, site)), generator=generator) for _ in range(1 + n_random)
    )
    inputs = (encoded for one in (*fit, *held_out) for encoded in one.pair.inputs)
    checked = fitting.settings(inputs, [site.name])
    controls = orthonormal(torch.stack(random))
    settings = {**checked, "site": site.key, "index": site.index, "random": controls, "basis": start}
    fitted = fitting.fit(learn_subspace, [_job(model, one) for one in fit], settings, schedule, len(fit))
    pairs = list(fitted["cases"])
    settings["basis"] = fitted["basis"]
    for batch in batched(held_out, model):
        for _, out in in_jobs(model, score_subspace, [_job(model, one) for one in batch], settings, fitting.journal):
            fitting.note_drifts(out["drifts"], checked["tolerance"])
            pairs += out["cases"]
    return Learned(fitted["basis"].numpy(), controls.numpy(), fitted["losses"], pairs)


def _positions(at: int | tuple[int, ...] | slice, encoded: Encoded) -> list[int]:
    """Return the positions that an edit with this `at` would touch in an input."""
    prompt_end = len(encoded) - encoded.reply
    positions: set[int] = set()
    for ends in stretches(at):
        first, last = (end + prompt_end if end < 0 else end for end in ends)
        inside = range(max(first, 0), min(last + 1, len(encoded)))
        if not inside:
            raise CaseError(f"An input of {len(encoded)} tokens has none at {at}.")
        positions.update(inside)
    return sorted(positions)


def _job(model: CheckedModel, interchange: Interchange) -> InterchangeCase:
    job = pair_job(model, replace(interchange.pair, entered=[]), noise_scale=0)
    job["runs"] = job["runs"][:2]
    job["score"] = {**job["score"], "metric": "logits"}
    return cast("InterchangeCase", {**job, "positions": (interchange.clean_positions, interchange.corrupted_positions)})
