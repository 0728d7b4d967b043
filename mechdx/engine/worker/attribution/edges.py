"""Edges from senders to receivers: scored by gradients, and cut for real.

A receiver is something that reads the residual: the logits, an MLP, or some columns of the projections by which a
mixer takes its input, such as one head's queries. So the model is not converted: a receiver that is to see another
residual has its own columns computed again, and all that follows is the model's own. A `Wiring` lists the senders and
the receivers, with the input first and the logits last.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

import torch

from mechdx.engine.worker.attention import to_device
from mechdx.engine.worker.attribution.paired_runs import count_passes, gradients, joined, paired_batches, row_scores
from mechdx.engine.worker.attribution.residual_terms import (
    clear_ledger,
    enter,
    factor_before,
    late_inputs,
    ledger_reads,
    matrix_for,
    open_ledger,
)
from mechdx.engine.worker.executor import forward
from mechdx.engine.worker.sites import first, module_at
from mechdx.engine.worker.sweep.batches import with_embedding_std

if TYPE_CHECKING:
    from typing import TypeAlias

    from jaxtyping import Bool, Float
    from torch import Tensor

    from mechdx.engine.worker.attribution.types import (
        AttributionOutput,
        AttributionSettings,
        CaseResult,
        Gradients,
        Ledger,
        PairBatch,
    )
    from mechdx.engine.worker.types import (
        Actions,
        Advance,
        Branch,
        Envoy,
        JobCase,
        Layout,
        Pass,
        PassOutput,
        Reads,
        Receiver,
        SiteKey,
        Wiring,
    )

    class Reader(Branch):
        """A branch that reads a residual, with its receivers."""

        kind: str
        """One of "mixer", "mlp", "late" or "logits"."""
        numbers: list[int]
        """The places of its receivers in the wiring."""
        receivers: list[Receiver]
        upstream: int
        """How many of the first senders have an edge to it."""

    Readers: TypeAlias = dict[SiteKey, list[Reader]]
    """The branches that read each residual."""
    InletChanges: TypeAlias = dict[SiteKey, list[tuple[slice | None, Tensor]]]
    """For each inlet, what to add to some of its columns; with no columns, what replaces it whole."""

    class CircuitOutput(PassOutput):
        stray: Tensor
        """As a `Ledger` has it."""


def score_edges(
    root: Envoy, layout: Layout, cases: list[JobCase], settings: AttributionSettings, advance: Advance | None = None
) -> AttributionOutput:
    """Score every edge: its sender's clean-minus-corrupted output, times the gradient at its receiver's input."""
    cases, embedding_std = with_embedding_std(root, layout, cases, settings)
    wiring = settings["wiring"]
    readers = _readers(layout, wiring)
    inlets = [(index, inlet) for (index, _), group in readers.items() for reader in group for inlet in reader["inlets"]]
    sides = [(index, name) for index, layer in enumerate(layout["layers"]) for name in late_inputs(layer)]
    settings = {**settings, "sites": inlets + sides}
    scores = torch.zeros(len(wiring["receivers"]), len(wiring["senders"]), dtype=torch.float64)
    results: list[CaseResult] = []
    matrices: dict[str, Tensor] = {}
    passes = 0
    with torch.no_grad():
        for batch in paired_batches(root, layout, cases, settings, ledger_reads(layout), results, advance):
            for numbers, part in _edge_scores(root, layout, batch, settings, readers, matrices):
                scores[numbers, : part.shape[1]] += part.cpu()
            passes += count_passes({**batch, "steps": settings["steps"]})
    return {"cases": results, "scores": scores, "passes": passes, "embedding_std": embedding_std}


def _edge_scores(
    root: Envoy,
    layout: Layout,
    batch: PairBatch,
    settings: AttributionSettings,
    readers: Readers,
    matrices: dict[str, Tensor],
) -> list[tuple[list[int], Float[Tensor, "receiver sender"]]]:
    """Return one batch's part of the scores, for each step and reader, with the numbers of that reader's receivers."""
    clean = batch["sides"]["clean"]
    n_senders = len(settings["wiring"]["senders"])
    ledger = open_ledger(root, layout, clean["plan"], batch["sides"]["corrupted"]["reads"], n_senders, matrices)
    senders = ledger["senders"]
    weights = torch.tensor([1 / row["case"]["draws"] / settings["steps"] for row in batch["rows"]])[:, None, None]
    weights = to_device(weights, senders)
    sites = list(ledger_reads(layout))
    residuals = [site for site in readers if site not in settings["sites"]]
    # A sender is the same all the way up, unless features are added or the residual is edited or scaled.
    is_scaled = any(factor_before(layout["layers"][index], name) != 1 for index, name in sites)
    senders_change = bool(settings["reinjected"] or layout.get("edits") or is_scaled)
    parts = []
    for step, (slopes, values) in enumerate(gradients(root, layout, batch, settings, residuals)):
        refill = step == 0 or senders_change
        if refill:
            clear_ledger(ledger)
        for site in sites:
            index, name = site
            if refill:
                enter(ledger, index, name, clean["reads"][site])
            for reader in readers.get(site, ()):
                slope = _gradient_at_residual(ledger, index, reader, values, slopes)
                slope = (slope.to(senders) * weights).flatten(1)
                part = slope @ senders[: reader["upstream"]].flatten(1).T
                for side in late_inputs(layout["layers"][index]) if reader["kind"] == "late" else ():
                    moved = clean["reads"][index, side].float() - ledger["other"][index, side]
                    part[0, 0] += ((moved * slopes[index, side]).to(senders) * weights).sum()
                parts.append((reader["numbers"], part))
    return parts


def run_circuits(
    root: Envoy, layout: Layout, cases: list[JobCase], settings: AttributionSettings, advance: Advance | None = None
) -> AttributionOutput:
    """Score each case's circuits: its runs with only the edges whose `rank` is below each of the `sizes`."""
    cases, embedding_std = with_embedding_std(root, layout, cases, settings)
    results: list[CaseResult] = []
    matrices: dict[str, Tensor] = {}
    passes = 0
    with torch.no_grad():
        for batch in paired_batches(root, layout, cases, settings, ledger_reads(layout), results, advance):
            plan = batch["sides"]["clean"]["plan"]
            corrupted = batch["sides"]["corrupted"]["reads"]
            outs = (
                run_circuit(root, layout, plan, corrupted, settings["wiring"], settings["rank"] < size, matrices)
                for size in settings["sizes"]
            )
            scores = torch.stack([row_scores(root, layout, batch, out) for out in outs], 1).cpu()
            for row, by_size in zip(batch["rows"], scores, strict=True):
                row["result"].setdefault("circuits", []).append(
                    [row["clean_score"], row["corrupted_score"], *by_size.tolist()]
                )
            passes += count_passes(batch) + len(settings["sizes"])
    return {"cases": results, "passes": passes, "embedding_std": embedding_std}


def run_circuit(
    root: Envoy,
    layout: Layout,
    plan: Pass,
    corrupted: Reads,
    wiring: Wiring,
    kept: Bool[Tensor, "receiver sender"],
    matrices: dict[str, Tensor],
) -> CircuitOutput:
    """Run a pass in which every edge but those `kept` carries its sender's output in the corrupted run."""
    ledger = open_ledger(root, layout, plan, corrupted, len(wiring["senders"]), matrices)
    readers = _readers(layout, wiring)
    changes: InletChanges = {}
    entering: Actions = {}
    for site, (read,) in ledger_reads(layout).items():
        on_value = partial(_on_value, ledger, site, readers.get(site, []), kept, changes)
        entering[site] = [{"op": "read", "early": bool(read.get("early")), "keep": on_value}]
    changing: Actions = {
        (index, inlet): [{"op": "call", "function": partial(_apply_changes, changes, (index, inlet))}]
        for (index, _), group in readers.items()
        for reader in group
        for inlet in reader["inlets"]
        if not kept[reader["numbers"], : reader["upstream"]].all()
    }
    for (index, _), group in readers.items():
        if any(reader["kind"] == "late" and not kept[reader["numbers"][0], 0] for reader in group):
            for side in late_inputs(layout["layers"][index]):
                changes[index, side] = [(None, corrupted[index, side])]
                changing[index, side] = [{"op": "call", "function": partial(_apply_changes, changes, (index, side))}]
    out = forward(root, layout, {**plan, "actions": joined(entering, changing)})
    return {**out, "stray": ledger["stray"]}


def _readers(layout: Layout, wiring: Wiring) -> Readers:
    """Return the wiring's receivers, gathered by branch and by the residual that they read."""
    *inner, logits = wiring["receivers"]
    by_branch: dict[tuple[int, str], list[int]] = {}
    for number, receiver in enumerate(inner):
        kind = receiver["role"] if receiver["role"] in ("mlp", "late") else "mixer"
        by_branch.setdefault((receiver["layer"], kind), []).append(number)
    readers: Readers = {}
    for (index, kind), numbers in by_branch.items():
        branch = layout["layers"][index]["branches"][kind]
        receivers = [inner[number] for number in numbers]
        readers.setdefault((index, branch["reads"]), []).append(
            {**branch, "kind": kind, "numbers": numbers, "receivers": receivers, "upstream": receivers[0]["upstream"]}
        )
    readers[len(layout["layers"]) - 1, "resid_post"] = [
        {
            "reads": "resid_post",
            "norm": None,
            "inlets": ["resid_post"],
            "kind": "logits",
            "numbers": [len(inner)],
            "receivers": [logits],
            "upstream": logits["upstream"],
        }
    ]
    return readers


def _gradient_at_residual(
    ledger: Ledger, index: int, reader: Reader, values: Reads, slopes: Gradients
) -> Float[Tensor, "receiver row position d_model"]:
    """Return the gradient at the residual that each of the reader's receivers reads, through that receiver alone."""
    if reader["kind"] == "logits":
        return slopes[index, "resid_post"][None]
    residual = values[index, reader["reads"]]
    if reader["kind"] != "mixer":
        at_normed = torch.stack([slopes[index, inlet].reshape(residual.shape) for inlet in reader["inlets"]]).sum(
            0, True
        )
    else:
        sites = ledger["layout"]["layers"][index]["sites"]
        at_normed = residual.new_zeros(len(reader["receivers"]), *residual.shape)
        for total, receiver in zip(at_normed, reader["receivers"], strict=True):
            for inlet, start, stop in receiver["columns"]:
                matrix = matrix_for(ledger, sites[inlet], residual)
                total += (slopes[index, inlet].flatten(2)[..., start:stop] @ matrix[:, start:stop].T).to(total.device)
    with torch.enable_grad():
        copies = residual.expand_as(at_normed).clone().requires_grad_(True)
        normed = _normed(ledger["root"], reader, copies)
        at_residual: Tensor = torch.autograd.grad(normed, copies, at_normed.to(normed))[0]
    return at_residual


def _on_value(
    ledger: Ledger,
    site: SiteKey,
    readers: list[Reader],
    kept: Bool[Tensor, "receiver sender"],
    changes: InletChanges,
    value: Tensor,
) -> None:
    """Enter a value in the ledger; and if it is a residual, work out what its receivers are to see instead."""
    index, name = site
    enter(ledger, index, name, value)
    for reader in readers:
        edges = kept[reader["numbers"], : reader["upstream"]]
        with_cuts = [place for place, receiver_edges in enumerate(edges) if not receiver_edges.all()]
        if not with_cuts:
            continue
        # Receivers that keep the same edges see the same residual, which is computed once.
        distinct, which = edges[with_cuts].unique(dim=0, return_inverse=True)
        senders = ledger["senders"][: reader["upstream"]]
        arriving = torch.tensordot(to_device(distinct, senders).to(senders.dtype), senders, 1).to(value.device)
        residuals = (ledger["other"][site] + arriving).to(value.dtype)
        if reader["kind"] != "mixer":
            normed = _normed(ledger["root"], reader, residuals)[0]
            for inlet in reader["inlets"]:
                changes[index, inlet] = [(None, normed)]
            continue
        normed = _normed(ledger["root"], reader, torch.cat([residuals, value[None]]))
        moves = normed[:-1] - normed[-1]
        sites = ledger["layout"]["layers"][index]["sites"]
        for place, move in zip(with_cuts, which.tolist(), strict=True):
            for inlet, start, stop in reader["receivers"][place]["columns"]:
                matrix = matrix_for(ledger, sites[inlet], value)
                change = moves[move].to(matrix.device) @ matrix[:, start:stop]
                changes.setdefault((index, inlet), []).append((slice(start, stop), change))


def _apply_changes(changes: InletChanges, site: SiteKey, target: Tensor) -> None:
    for columns, change in changes.pop(site, ()):
        if columns is None:
            target.copy_(change)
        else:
            target.flatten(2)[..., columns] += change


def _normed(root: Envoy, branch: Branch, residuals: Float[Tensor, "copy row position d"]) -> Tensor:
    """Return copies of the residual as the branch receives them. It is always a new tensor, which has a gradient."""
    if branch["norm"] is None:
        return residuals * 1
    return first(module_at(root, branch["norm"])(residuals.flatten(0, 1))).reshape(residuals.shape)
