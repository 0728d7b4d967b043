"""Finds the query, key and value maps among the columns of a layer's input projections.

Each head is looked for on its own, by its values. So fused, interleaved, grouped and gated projections are one case.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from einops import einsum, rearrange, repeat
from jaxtyping import Float, Int
from torch import Tensor

from mechdx.core.errors import MissingName
from mechdx.engine.weights.branches import branch_of
from mechdx.engine.weights.norms import measure_norm
from mechdx.engine.weights.projections import Affine, named_projections, projection_of
from mechdx.engine.weights.recording import Call, Mismatch, Recording, best_factor, relative_error

Heads = Float[Tensor, "row position head d_head"]
_NOUNS = {"q": "queries", "k": "keys", "v": "values"}


@dataclass(frozen=True)
class HeadMap:
    """The map that gives one of `q`, `k` and `v`, with its heads side by side."""

    affine: Affine
    d_head: int
    norm: Call | None
    """The call of a norm that follows the map."""
    rotated_first: bool
    """Whether the rotation comes before that norm."""


class Attention:
    """The input projections of one softmax layer, and what they gave in a recording."""

    def __init__(self, recording: Recording, index: int) -> None:
        layer = recording.layout["layers"][index]
        if layer["kind"] != "softmax":
            raise MissingName(f"the layer's kind is {layer['kind']!r}, and only softmax attention has it")
        if "q" not in layer["sites"]:
            raise Mismatch("its attention is computed in the model's own code, where `q`, `k` and `v` cannot be read")
        if layer["sites"]["pattern"].get("read_only"):
            raise MissingName("its attention is latent (MLA): keys and values come through two maps and a norm")
        self._recording = recording
        self._index = index
        self._calls = recording.calls_within(layer["mixers"][0] if layer["mixer"] is None else layer["mixer"])
        inlets = [self._inlet(name) for name in branch_of(recording, index, "mixer")["inlets"]]
        self._affines = [affine for affine, _ in inlets]
        self._images = [image for _, image in inlets]

    def head_map(self, name: str) -> HeadMap:
        """Return the map behind the site `name`. For `q` and `k` a norm, a rotation and a factor may follow it."""
        real = self._recording.site(self._index, name)
        distance = relative_error if name == "v" else _error_but_for_rotation
        errors = []
        for norm, target in self._targets(real, distance):
            for affine, image in zip(self._affines, self._images, strict=True):
                if image.shape[-1] % real.shape[-1] or image.shape[-1] < real.shape[2:].numel():
                    continue
                blocks = rearrange(image, "row position (block d) -> row position block d", d=real.shape[-1])
                chosen = _closest_blocks(blocks, target)
                errors.append(distance(blocks[:, :, chosen], target))
                if errors[-1] <= self._recording.tolerance:
                    columns = rearrange(torch.arange(image.shape[-1]), "(block d) -> block d", d=real.shape[-1])
                    rotated_first = not self._recording.agree(blocks[:, :, chosen], target)
                    return HeadMap(affine.columns(columns[chosen].flatten()), real.shape[-1], norm, rotated_first)
        closest = f" (relative error {min(errors):.2g} at best)" if errors else ""
        raise Mismatch(f"no columns of the layer's own projections reproduce its {_NOUNS[name]}{closest}")

    def with_head_norm(self, found: HeadMap, affine: Affine) -> Affine:
        """Return `affine`, which stands for a head map, with the norm after that map folded in."""
        if found.norm is None:
            return affine
        norm = measure_norm(self._recording, found.norm)
        gain = norm.gain[0, :, 0] if _has_heads_first(norm.gain, self._recording) else norm.gain[0, 0]
        if found.rotated_first and not self._recording.agree(gain, gain.mean().expand_as(gain)):
            raise Mismatch("a norm with a gain follows the rotation, so the circuit differs at every position")
        if norm.bias.any():
            raise Mismatch(f"{found.norm.path} has a bias, which cannot be folded into the weights before it")
        rows = torch.cat([affine.weight, affine.bias[None]])
        if norm.centres:
            groups = rearrange(rows, "d (group width) -> d group width", width=gain.shape[-1])
            rows = rearrange(groups - groups.mean(-1, keepdim=True), "d group width -> d (group width)")
        rows = rows * gain.flatten().to(rows)
        return Affine(rows[:-1], rows[-1])

    def is_gated(self) -> bool:
        """Return whether a sigmoid gate scales the mixed values before `heads`. Raise if anything else does."""
        heads, values, pattern = (self._recording.site(self._index, name) for name in ("heads", "v", "pattern"))
        heads = heads[:, :1]  # at the first position, the rounding of attention scores plays no part
        values = repeat(values[:, :1], "r p kv d -> r p (kv group) d", group=heads.shape[2] // values.shape[2])
        mixed = einsum(pattern[:, :, 0, 0], values, "r head, r p head d -> r p head d")
        if self._recording.agree(mixed, heads):
            return False
        if mixed.shape == heads.shape:
            for image in self._images:
                if image.shape[-1] % heads.shape[-1] == 0:
                    gates = rearrange(image[:, :1].sigmoid(), "r p (block d) -> r p block d", d=heads.shape[-1])
                    gaps = (mixed[:, :, :, None] * gates[:, :, None] - heads[:, :, :, None]).square().sum((0, 1, -1))
                    if self._recording.agree(mixed * gates[:, :, gaps.argmin(-1)], heads):
                        return True
        raise Mismatch("more than attention and a gate lies between `v` and `heads`")

    def _inlet(self, name: str) -> tuple[Affine, Float[Tensor, "row position column"]]:
        """Return an input projection and its image of the real input, once that has reproduced the real output."""
        recording = self._recording
        site = recording.layout["layers"][self._index]["sites"][name]
        call = recording.call_of(site.get("holder", site["path"]))
        assert call.input is not None
        if "weight" in site:
            affine = named_projections(recording, call.path)[site["weight"]]
        else:
            affine = projection_of(recording, call)
        image = affine(call.input).reshape(*recording.ids.shape, -1)
        real = recording.call_of(site["path"]).output
        assert real is not None
        recording.require(real, image, f"{site['path']} is no linear map")
        return affine, image

    def _targets(self, real: Heads, distance: Callable[[Heads, Heads], float]) -> Iterator[tuple[Call | None, Heads]]:
        """Yield what the projection may have given: the site's value, or the input of a norm that led to it."""
        yield None, real
        for call in self._calls:
            assert call.input is not None and call.output is not None
            if call.input.shape != call.output.shape or call.input.numel() != real.numel():
                continue
            heads_first = _has_heads_first(call.input, self._recording)
            before, after = (
                (value.transpose(1, 2) if heads_first else value).float().reshape(real.shape)
                for value in (call.input, call.output)
            )
            if distance(after, real) <= self._recording.tolerance:
                try:
                    measure_norm(self._recording, call)
                except (Mismatch, TypeError):  # a module that takes further arguments is no norm either
                    continue
                yield call, before


def _has_heads_first(value: Tensor, recording: Recording) -> bool:
    """Return whether a tensor is [row, head, position, d_head]."""
    return value.ndim == 4 and value.shape[:2] != recording.ids.shape


def _closest_blocks(blocks: Heads, target: Heads) -> Int[Tensor, " head"]:
    """Return the block nearest in direction to each head at the first position, where nothing is rotated."""
    ours, theirs = (
        torch.nn.functional.normalize(rearrange(value[:, 0].double(), "row head d -> head (row d)"), dim=-1)
        for value in (blocks, target)
    )
    return torch.cdist(theirs, ours).argmin(-1)


def _error_but_for_rotation(found: Heads, real: Heads) -> float:
    """Return the error that a rotation by position and one factor cannot explain.

    A rotation leaves the first position as it is, and every other vector's length.
    """
    factor = best_factor(found[:, 0], real[:, 0])
    if factor <= 0:
        return relative_error(found, real)
    lengths = (value.norm(dim=-1, keepdim=True) for value in (factor * found, real))
    return max(relative_error(factor * found[:, 0], real[:, 0]), relative_error(*lengths))
