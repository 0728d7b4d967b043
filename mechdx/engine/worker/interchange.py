"""Interchange interventions on a subspace: within it, a clean run takes the values of its corrupted run.

With orthonormal rows U, a value h becomes h + (donor − h) Uᵀ U. `learn_subspace` fits U so that the foil wins, which is
distributed alignment search (Geiger et al. 2024). A *margin* is the log-odds of the expected answers over the foils.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

import torch

from mechdx.engine.worker.attention import to_device
from mechdx.engine.worker.executor import forward
from mechdx.engine.worker.fitting import advance_share, edited_pass, example_batches, store_examples, train, whole_pass
from mechdx.engine.worker.scores import aim, score_of
from mechdx.engine.worker.sites import by_token
from mechdx.engine.worker.sweep.batches import start_runs

if TYPE_CHECKING:
    from typing import NotRequired, TypedDict

    from jaxtyping import Float
    from torch import Tensor

    from mechdx.engine.worker.fitting import Schedule, StoredBatch
    from mechdx.engine.worker.types import (
        Actions,
        Advance,
        Envoy,
        JobCase,
        Layout,
        PassOutput,
        Run,
        Score,
        Settings,
        SiteKey,
    )

    class InterchangeCase(JobCase):
        positions: tuple[list[int], list[int]]
        """Those of the clean run that are changed, and those of the corrupted run that they take their values from."""

    class InterchangeSettings(Settings):
        site: SiteKey
        index: int | None
        """One head; by default the whole site."""
        random: Float[Tensor, "draw rank size"]
        """The bases to compare with."""
        basis: Float[Tensor, "rank size"]
        """The basis to score, or to start learning from."""

    class StoredPair(TypedDict, total=False):
        positions: tuple[list[int], list[int]]
        aim: Score
        values: list[Float[Tensor, "position size"]]
        """At the site, in the clean run and then in the corrupted one."""
        outcomes: list[tuple[float, bool]]
        """Of each run so far: its margin, and whether a foil is its top token."""

    class PairOutput(TypedDict):
        outcomes: list[tuple[float, bool]]
        """Of the clean and the corrupted run; then under the basis, the whole site and each random basis."""
        coordinates: list[list[float]]
        """[clean or corrupted, rank], as the mean over the positions."""
        tokens: dict[str, list[int]]

    class InterchangeOutput(TypedDict):
        cases: list[PairOutput]
        passes: int
        drifts: list[float]
        halved: list[int]
        basis: NotRequired[Float[Tensor, "rank size"]]
        losses: NotRequired[list[float]]


_STORING_SHARE = 0.3
"""The share of the progress of `learn_subspace` that running the pairs stands for."""


def learn_subspace(
    root: Envoy,
    layout: Layout,
    cases: list[InterchangeCase],
    settings: InterchangeSettings,
    schedule: Schedule,
    advance: Advance | None = None,
) -> InterchangeOutput:
    """Fit a basis on these pairs. Return it, each step's loss, and what `score_subspace` gives for the pairs."""
    settings = {**settings, "halved": []}
    with torch.no_grad():
        pairs, stored = _store_pairs(root, layout, cases, settings, partial(advance_share, advance, _STORING_SHARE))
        weights = settings["basis"].clone()
        losses = partial(_losses, root, layout, pairs, weights, settings)
        history = train(
            [weights], stored, losses, schedule, settings, partial(advance_share, advance, 1 - _STORING_SHARE)
        )
        basis = orthonormal(weights.detach())
        return {**_scored(root, layout, pairs, stored, {**settings, "basis": basis}), "basis": basis, "losses": history}


def score_subspace(
    root: Envoy,
    layout: Layout,
    cases: list[InterchangeCase],
    settings: InterchangeSettings,
    advance: Advance | None = None,
) -> InterchangeOutput:
    """Run each pair with the basis interchanged, with the whole site, and with each random basis."""
    with torch.no_grad():
        pairs, stored = _store_pairs(root, layout, cases, settings, partial(advance_share, advance, 1))
        return _scored(root, layout, pairs, stored, settings)


def orthonormal(rows: Float[Tensor, "... rank size"]) -> Float[Tensor, "... rank size"]:
    """Return orthonormal rows with the same span."""
    columns: Tensor = torch.linalg.qr(rows.mT)[0]
    return columns.mT.contiguous()


def _store_pairs(
    root: Envoy, layout: Layout, cases: list[InterchangeCase], settings: InterchangeSettings, advance: Advance
) -> tuple[list[StoredPair], list[StoredBatch]]:
    """Make each pair's two runs, and keep what its interchanges need."""
    site = settings["site"]
    reads: Actions = {site: [{"op": "read"}]}
    clean, corrupted = zip(*(start_runs(root, layout, case, settings["shortcuts"]) for case in cases), strict=True)
    pairs: list[StoredPair] = [{"positions": case["positions"], "values": [], "outcomes": []} for case in cases]
    stored = []
    firsts = [min(pair["positions"][0]) for pair in pairs]
    for batch, out in store_examples(root, layout, clean, site[0], firsts, reads, settings):
        stored.append(batch)
        by_rows = "answer_rows" in settings["shortcuts"] and "hidden" in out
        for number, logits in zip(batch["numbers"], out["logits"], strict=True):
            pairs[number]["aim"] = aim(cases[number]["score"], logits, by_rows)
        _note_run(root, layout, [pairs[number] for number in batch["numbers"]], 0, batch["runs"][0], out, settings)
        advance(len(batch["numbers"]) / len(cases) / 2)
    for numbers in example_batches(layout, corrupted, settings):
        runs = [corrupted[number] for number in numbers]
        out = forward(root, layout, whole_pass(runs, reads))
        _note_run(root, layout, [pairs[number] for number in numbers], 1, runs[0], out, settings)
        advance(len(numbers) / len(cases) / 2)
    return pairs, stored


def _note_run(
    root: Envoy,
    layout: Layout,
    pairs: list[StoredPair],
    side: int,
    run: Run,
    out: PassOutput,
    settings: InterchangeSettings,
) -> None:
    """Give the pairs their values and outcomes in an unedited pass: the clean one for `side` 0, or the corrupted."""
    for pair, values in zip(pairs, _by_token(settings, out["reads"][settings["site"]], run["length"]), strict=True):
        pair["values"].append(values[to_device(pair["positions"][side], values)].flatten(1).float())
    _note_outcomes(root, layout, pairs, out)


def _losses(
    root: Envoy,
    layout: Layout,
    pairs: list[StoredPair],
    weights: Float[Tensor, "rank size"],
    settings: InterchangeSettings,
    batch: StoredBatch,
    rows: list[int],
) -> Float[Tensor, "row"]:
    """Return each row's cross-entropy of the foil, in the choice between it and the expected answer."""
    chosen = [pairs[batch["numbers"][row]] for row in rows]
    edit = partial(_interchange, chosen, batch, orthonormal(weights), settings)
    unembed = not all(pair["aim"]["by_rows"] for pair in chosen)
    out = edited_pass(root, layout, batch, rows, {settings["site"]: edit}, unembed)
    return torch.nn.functional.softplus(_margins(root, layout, chosen, out))


def _scored(
    root: Envoy, layout: Layout, pairs: list[StoredPair], stored: list[StoredBatch], settings: InterchangeSettings
) -> InterchangeOutput:
    """Run the stored pairs under the basis, the whole site and the random bases."""
    bases = [settings["basis"], None, *settings["random"]]
    for batch in stored:
        chosen = [pairs[number] for number in batch["numbers"]]
        for basis in bases:
            edits = {settings["site"]: partial(_interchange, chosen, batch, basis, settings)}
            _note_outcomes(
                root, layout, chosen, edited_pass(root, layout, batch, list(range(len(chosen))), edits, True)
            )
    cases: list[PairOutput] = [
        {
            "outcomes": pair["outcomes"],
            "coordinates": [(values.mean(0).cpu() * settings["basis"]).sum(1).tolist() for values in pair["values"]],
            "tokens": {"for": pair["aim"]["for"], "against": pair["aim"]["against"]},
        }
        for pair in pairs
    ]
    return {
        "cases": cases,
        "passes": len(stored) * (2 + len(bases)),
        "drifts": [batch["drift"] for batch in stored if "drift" in batch],
        "halved": settings.get("halved", []),
    }


def _interchange(
    pairs: list[StoredPair],
    batch: StoredBatch,
    basis: Float[Tensor, "rank size"] | None,
    settings: InterchangeSettings,
    target: Tensor,
) -> None:
    """Give each row of `target` its pair's corrupted values: within the `basis`, or without one all of them."""
    cut = batch["cut"]
    values = _by_token(settings, target, batch["runs"][0]["length"] - cut)
    rows = to_device([row for row, pair in enumerate(pairs) for _ in pair["positions"][0]], target)
    positions = to_device([position - cut for pair in pairs for position in pair["positions"][0]], target)
    own = values[rows, positions]
    changed = torch.cat([pair["values"][1] for pair in pairs])
    if basis is not None:
        basis = basis.to(changed.device)
        flat = own.flatten(1).float()
        changed = flat + (changed - flat) @ basis.T @ basis
    values[rows, positions] = changed.reshape(own.shape).to(own.dtype)


def _by_token(settings: InterchangeSettings, value: Tensor, length: int) -> Float[Tensor, "row position ..."]:
    """Return a view of the site, or of its one head, in a pass of this many tokens."""
    value = by_token(settings["site"][1], value, length)
    return value if settings["index"] is None else value[:, :, settings["index"]]


def _margins(root: Envoy, layout: Layout, pairs: list[StoredPair], out: PassOutput) -> Float[Tensor, "row"]:
    margins = []
    for row, pair in enumerate(pairs):
        logits = score_of(root, layout, pair["aim"], out, slice(row, row + 1))[0]
        n_expected = len(pair["aim"]["for"])
        margins.append(logits[:n_expected].logsumexp(0) - logits[n_expected:].logsumexp(0))
    return torch.stack(margins)


def _note_outcomes(root: Envoy, layout: Layout, pairs: list[StoredPair], out: PassOutput) -> None:
    tops = out["logits"][:, 0].argmax(-1).tolist()
    for pair, margin, top in zip(pairs, _margins(root, layout, pairs, out).tolist(), tops, strict=True):
        pair["outcomes"].append((margin, top in pair["aim"]["against"]))
