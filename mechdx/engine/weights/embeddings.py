"""Finds the maps at the two ends of the residual stream: the embeddings and the unembedding."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from mechdx.engine.weights.norms import Norm, norm_at
from mechdx.engine.weights.projections import Affine, named_projections, projection_of, refuse_quantized
from mechdx.engine.weights.recording import Call, Mismatch, Recording, best_factor, is_within
from mechdx.engine.worker.sites import finish_logits, module_at


@dataclass(frozen=True)
class Embeddings:
    """The tables whose rows add up to the first residual, or to the input of a norm before it if `normed`."""

    tokens: Float[Tensor, "vocab d_model"]
    positions: Float[Tensor, "position d_model"] | None
    normed: bool


def find_embeddings(recording: Recording) -> Embeddings:
    """Return the token embeddings, times any factor that the model gives them, and the position embeddings."""
    layout = recording.layout
    embed = recording.call_of(layout["embed"])
    recording.refuse_user_code([embed.path])
    refuse_quantized(recording.module(embed.path), embed.path)
    assert embed.output is not None
    tokens = module_at(recording.root, embed.path)(torch.arange(layout["vocabulary"], device=embed.device)[None])[0]
    rows = tokens[recording.ids].float().cpu()
    recording.require(rows, embed.output, f"{embed.path} is no table of embeddings")

    first_layer = recording.call_of(layout["layers"][0]["path"])
    calls = recording.calls[: next(at for at, call in enumerate(recording.calls) if call is first_layer)]
    tables = (_position_table(recording, call) for call in calls if not is_within(call.path, embed.path))
    positions = next((table for table in tables if table is not None), None)
    added = 0 if positions is None else positions[: rows.shape[1]].float().cpu()

    residual = recording.site(0, "resid_pre")
    norms = [call for call in calls if call.input is not None and recording.agree(call.output, residual)]
    for norm in (None, *norms):
        real = residual if norm is None or norm.input is None else norm.input.float()
        if real.shape != rows.shape:
            continue
        for factor in (1.0, best_factor(rows, real - added)):
            if recording.agree(rows * factor + added, real):
                return Embeddings(tokens if factor == 1 else tokens * factor, positions, norm is not None)
    raise Mismatch("the embeddings of the tokens and their positions do not add up to the first `resid_pre`")


def find_unembedding(recording: Recording) -> Affine:
    """Return the map from the final norm's output to the logits before any soft cap, with the model's scaling."""
    layout = recording.layout
    recording.require_name("unembed")
    assert layout["head"] is not None
    recording.refuse_user_code([layout["head"]])
    named = named_projections(recording, layout["head"])
    affine = named.get("W_U") or projection_of(recording, recording.call_of(layout["head"]))
    steps = _final_steps(recording)
    normed = steps[-1].output if steps else recording.site(len(layout["layers"]) - 1, "resid_post")
    logits = recording.call_of("").output
    if normed is None or logits is None or not normed.shape[-1] == len(affine.weight) == layout["width"]:
        raise Mismatch("the output head does not read a vector of the residual's width")
    found = finish_logits(layout, affine(normed))
    recording.require(found, logits, "the output head does not reproduce the logits")
    return affine.times(layout["scale"])


def final_norm(recording: Recording) -> Norm | None:
    """Return the norm between the last layer and the output head, if there is one."""
    steps = _final_steps(recording)
    if not steps:
        return None
    residual = recording.site(len(recording.layout["layers"]) - 1, "resid_post")
    if len(steps) > 1 or not recording.agree(steps[0].input, residual):
        raise Mismatch("more than a norm lies between the last layer and the output head")
    return norm_at(recording, steps[0].path)


def _final_steps(recording: Recording) -> list[Call]:
    """Return the calls after the last layer that change the residual."""
    calls = map(recording.call_of, recording.layout["final"])
    return [call for call in calls if call.input is None or call.output is None or not call.input.equal(call.output)]


def _position_table(recording: Recording, call: Call) -> Float[Tensor, "position d_model"] | None:
    """Return the module's table from its row for position 0 on, if what it gave is consecutive rows of one."""
    n_positions, width = recording.ids.shape[1], recording.layout["width"]
    if call.output is None or call.output.shape[-2:] != (n_positions, width):
        return None
    module = recording.module(call.path)
    for table in (*module.parameters(), *module.buffers()):
        if table.ndim != 2 or table.shape[1] != width or table.is_meta:
            continue
        for offset in range(3):  # some tables begin with rows for padding
            rows = table[offset : offset + n_positions].detach()
            if len(rows) == n_positions and recording.agree(rows.expand(call.output.shape), call.output):
                recording.refuse_user_code([call.path])
                return table.detach()[offset:]
    return None
