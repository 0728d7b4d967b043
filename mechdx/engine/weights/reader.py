"""Weights by their standard names, in TransformerLens's shapes, as they are stored or with the norms folded in."""

from __future__ import annotations

from functools import cached_property

import torch
from einops import rearrange, repeat
from jaxtyping import Float
from torch import Tensor

from mechdx.core.errors import MissingName
from mechdx.engine.weights.attention import Attention
from mechdx.engine.weights.branches import find_writer, input_norm
from mechdx.engine.weights.embeddings import final_norm, find_embeddings, find_unembedding
from mechdx.engine.weights.factored import Factored
from mechdx.engine.weights.mlp import find_readers, mlp_paths
from mechdx.engine.weights.norms import centred
from mechdx.engine.weights.projections import Affine
from mechdx.engine.weights.recording import Mismatch, Recording

_ENDS = {"mixer": ("heads", "attn_out"), "mlp": ("neurons", "mlp_out")}
"""For each branch of a layer, the names before and after its output projection."""


class WeightReader:
    """Reads weights from the model as it is now, and proves each on a recording. One object serves one request.

    Args:
        recording: A run of the model.
        fold: Whether norms are folded into the weights beside them.
        center: Whether to take out the means that the model's output does not depend on.
    """

    def __init__(self, recording: Recording, fold: bool, center: bool) -> None:
        self.recording = recording
        self._fold = fold
        self._center = center
        self._attention: tuple[int, Attention] | None = None

    def copy_of(self, index: int | None, name: str) -> Tensor | Factored:
        """Return a weight of the model or of a layer that shares no memory with the model."""
        found = self.of_model(name) if index is None else self.of_layer(index, name)
        return Factored(found.A.clone(), found.B.clone()) if isinstance(found, Factored) else found.clone()

    def of_model(self, name: str) -> Tensor:
        """Return `W_E`, `W_pos`, `W_U` or `b_U`."""
        if name in ("W_U", "b_U"):
            affine = find_unembedding(self.recording)
            if self._fold:
                norm = final_norm(self.recording)
                affine = affine.widened() if norm is None else norm.folded_into_reader(affine)
            if self._center and not self.recording.layout["softcap"]:  # a cap makes a constant shift matter
                affine = centred(affine)
            return affine.weight if name == "W_U" else affine.bias
        embeddings = find_embeddings(self.recording)
        table = embeddings.tokens if name == "W_E" else embeddings.positions
        if table is None:
            raise MissingName("the model adds no position embeddings to the residual")
        if not self._fold:
            return table
        if embeddings.normed:
            raise Mismatch("a norm follows the embeddings, and scales each token's by a number of its own")
        table = table.float()
        return table - table.mean(-1, keepdim=True) if self._centres_writers else table

    def of_layer(self, index: int, name: str) -> Tensor | Factored:
        """Return one of a layer's matrices, biases or circuits."""
        if name in ("OV", "QK"):
            return self.ov(index) if name == "OV" else self.qk(index)
        kind, _, part = name.partition("_")
        if part in ("Q", "K", "V"):
            weight, bias = self._head_map(index, part.lower())
            return weight if kind == "W" else bias
        affine = self.writer(index, "mixer") if part == "O" else self._mlp_map(index, part)
        if name == "W_O":
            n_heads = self.recording.site(index, "heads").shape[2]
            return rearrange(affine.weight, "(head d) d_model -> head d d_model", head=n_heads)
        return affine.weight if kind == "W" else affine.bias

    def ov(self, index: int) -> Factored:
        """Return each head's `W_V @ W_O`."""
        values, _ = self._head_map(index, "v")
        self.attention(index).is_gated()  # it raises if the product is not what the heads compute
        return Factored(values, self.writer(index, "mixer").weight.unflatten(0, (len(values), -1)))

    def qk(self, index: int) -> Factored:
        """Return each head's `W_Q @ W_K.T`."""
        return Factored(self._head_map(index, "q")[0], self._head_map(index, "k")[0].mT)

    def attention(self, index: int) -> Attention:
        """Return a layer's input projections. The last layer's that were asked for are kept."""
        if self._attention is None or self._attention[0] != index:
            self._refuse_user_code(index, "mixer")
            self._attention = (index, Attention(self.recording, index))
        return self._attention[1]

    def writer(self, index: int, branch: str) -> Affine:
        """Return the output projection of a layer's "mixer" or "mlp"."""
        self._refuse_user_code(index, branch)
        source, target = _ENDS[branch]
        if source not in self.recording.layout["layers"][index]["sites"]:
            raise MissingName(f"it has no `{source}`")
        writer = find_writer(self.recording, index, source, target)
        affine = writer.folded(self.recording) if self._fold else writer.affine
        return centred(affine) if self._centres_writers else affine

    def stream_factors(self) -> list[dict[str, float]]:
        """Return each layer's `resid_post` as a weighted sum of its `resid_pre`, `attn_out` and `mlp_out`, or raise."""
        by_layer = []
        for index, layer in enumerate(self.recording.layout["layers"]):
            names = [name for name in ("resid_pre", "attn_out", "mlp_out") if name in layer["sites"]]
            parts = torch.stack([self.recording.site(index, name).flatten() for name in names], 1).double()
            total = self.recording.site(index, "resid_post")
            factors = parts.new_ones(len(names), 1)
            if not self.recording.agree(parts @ factors, total):
                factors = torch.linalg.lstsq(parts, total.double().reshape(-1, 1), driver="gelsd").solution
            self.recording.require(parts @ factors, total, f"layer {index} does more than add to the residual")
            by_layer.append(dict(zip(names, factors.flatten().tolist(), strict=True)))
        return by_layer

    @cached_property
    def _centres_writers(self) -> bool:
        """Whether centring is asked for, and every reader of the residual takes its mean out anyway."""
        if not self._center:
            return False
        last = final_norm(self.recording)
        if last is None or not last.centres:
            return False
        for index, layer in enumerate(self.recording.layout["layers"]):
            for branch, (_, written) in _ENDS.items():
                if written in layer["sites"]:
                    norm = input_norm(self.recording, index, branch)
                    if norm is None or not norm.centres:
                        return False
        self.stream_factors()  # it raises if a mean does not stay a mean on its way down the stream
        return True

    def _mlp_map(self, index: int, part: str) -> Affine:
        if part == "out":
            return self.writer(index, "mlp")
        self._refuse_user_code(index, "mlp")
        readers = find_readers(self.recording, index)
        if part not in readers:
            raise MissingName("its MLP has no gate")
        return self._reader(index, "mlp", readers[part])

    def _reader(self, index: int, branch: str, affine: Affine) -> Affine:
        """Return a map that reads the residual, with the norm before it folded in if that is asked for."""
        if not self._fold:
            return affine
        norm = input_norm(self.recording, index, branch)
        return affine.widened() if norm is None else norm.folded_into_reader(affine)

    def _head_map(
        self, index: int, name: str
    ) -> tuple[Float[Tensor, "head d_model d_head"], Float[Tensor, "head d_head"]]:
        """Return the matrix and bias behind `q`, `k` or `v`. Those that a group of heads shares are repeated."""
        attention = self.attention(index)
        found = attention.head_map(name)
        affine = self._reader(index, "mixer", found.affine)
        if self._fold:
            affine = attention.with_head_norm(found, affine)
        group = self.recording.site(index, "q").shape[2] * found.d_head // len(affine.bias)
        weight, bias = (
            repeat(columns, "... (head d) -> (head group) ... d", d=found.d_head, group=group)
            for columns in (affine.weight, affine.bias)
        )
        return weight, bias

    def _refuse_user_code(self, index: int, branch: str) -> None:
        """Raise if the user's code acts within a layer's "mixer" or "mlp"."""
        layer = self.recording.layout["layers"][index]
        self.recording.refuse_user_code(layer["mixers"] if branch == "mixer" else mlp_paths(self.recording, index))
