"""Weights by their standard names, in TransformerLens's shapes, as they are stored or with the norms folded in."""

from __future__ import annotations

from collections.abc import Collection
from functools import cached_property

import torch
from einops import rearrange, repeat
from jaxtyping import Float
from torch import Tensor

from mechdx.core.errors import MechdxError, MissingName
from mechdx.engine.weights.attention import Attention
from mechdx.engine.weights.branches import find_writer, input_norm
from mechdx.engine.weights.embeddings import final_norm, find_embeddings, find_unembedding
from mechdx.engine.weights.factored import Factored
from mechdx.engine.weights.mlp import find_readers, mlp_paths
from mechdx.engine.weights.norms import centred
from mechdx.engine.weights.projections import Affine
from mechdx.engine.weights.recording import Mismatch, Recording
from mechdx.engine.worker.types import SiteKey

_SITES = {"mixer": ("q", "k", "v", "pattern", "heads", "attn_out"), "mlp": ("neurons", "mlp_out")}


class NamedWeights:
    """Reads weights from the model as it is now, and proves each on a recording. One object serves one request.

    Args:
        recording: A run of the model.
        edited: The sites at which the model has standing edits.
        fold: Whether norms are folded into the weights beside them.
        center: Whether to take out the means that the model's output does not depend on.
    """

    def __init__(self, recording: Recording, edited: Collection[SiteKey], fold: bool, center: bool) -> None:
        self.recording = recording
        self.edited = edited
        self._fold = fold
        self._center = center
        self._attention: tuple[int, Attention] | None = None

    def of_model(self, name: str) -> Tensor:
        """Return `W_E`, `W_pos`, `W_U` or `b_U`."""
        if name in ("W_U", "b_U"):
            affine = find_unembedding(self.recording)
            if self._fold and (norm := final_norm(self.recording)):
                affine = norm.folded_into_reader(affine)
            if self._center and not self.recording.layout["softcap"]:  # a cap tells logits apart that differ by a constant
                affine = centred(affine)
            return affine.weight if name == "W_U" else affine.bias
        embeddings = find_embeddings(self.recording)
        table = embeddings.tokens if name == "W_E" else embeddings.positions
        if table is None:
            raise MissingName("the model adds no position embeddings to the residual")
        if self._fold and embeddings.normed:
            raise Mismatch("a norm follows the embeddings, and scales each token's by a number of its own")
        return table.float() - table.float().mean(-1, keepdim=True) if self._centres_writers else table

    def of_layer(self, index: int, name: str) -> Tensor | Factored:
        """Return one of a layer's matrices, biases or circuits."""
        if name in ("OV", "QK"):
            return self.ov(index) if name == "OV" else self.qk(index)
        kind, _, part = name.partition("_")
        if part in ("Q", "K", "V"):
            attention = self.attention(index)
            found = attention.head_map(part.lower())
            affine = self._reader(index, "mixer", found.affine)
            return self._by_head(index, affine.weight if kind == "W" else affine.bias, found.d_head)
        affine = self.writer(index, "mixer") if part == "O" else self._mlp_map(index, part)
        if name == "W_O":
            return rearrange(affine.weight, "(head d) d_model -> head d d_model", head=self._n_heads(index))
        return affine.weight if kind == "W" else affine.bias

    def ov(self, index: int) -> Factored:
        """Return each head's `W_V @ W_O`."""
        values = self._with_head_norm(index, "v")
        self.attention(index).is_gated()  # it raises if the product is not what the heads compute
        return Factored(values, self.writer(index, "mixer").weight.unflatten(0, (len(values), -1)))

    def qk(self, index: int) -> Factored:
        """Return each head's `W_Q @ W_K.T`, with the gains of any norms on queries and keys."""
        return Factored(self._with_head_norm(index, "q"), self._with_head_norm(index, "k").mT)

    def attention(self, index: int) -> Attention:
        """Return a layer's input projections. The last layer's that were asked for are kept."""
        if self._attention is None or self._attention[0] != index:
            self._refuse_changes(index, "mixer")
            self._attention = (index, Attention(self.recording, index))
        return self._attention[1]

    def writer(self, index: int, branch: str) -> Affine:
        """Return the output projection of a layer's "mixer" or "mlp"."""
        self._refuse_changes(index, branch)
        source, target = _SITES[branch][-2:]
        if source not in self.recording.layout["layers"][index]["sites"]:
            raise MissingName(f"it has no `{source}`")
        writer = find_writer(self.recording, index, source, target)
        affine = writer.folded(self.recording) if self._fold else writer.affine
        return centred(affine) if self._centres_writers else affine

    def require_additive_stream(self) -> None:
        """Raise unless each layer only adds to the residual, so that what one writes reaches the others unchanged."""
        for index, layer in enumerate(self.recording.layout["layers"]):
            names = [name for name in ("resid_pre", "attn_out", "mlp_out") if name in layer["sites"]]
            parts = torch.stack([self.recording.site(index, name).flatten() for name in names], 1).double()
            total = self.recording.site(index, "resid_post")
            factors = torch.linalg.lstsq(parts, total.double().reshape(-1, 1), driver="gelsd").solution
            self.recording.require(parts @ factors, total, f"layer {index} does more than add to the residual")

    @cached_property
    def _centres_writers(self) -> bool:
        """Whether centring is asked for, and every reader of the residual takes its mean out anyway."""
        if not self._center:
            return False
        last = final_norm(self.recording)
        if last is None or not last.centres:
            return False
        for index, layer in enumerate(self.recording.layout["layers"]):
            for branch, sites in _SITES.items():
                if sites[-1] in layer["sites"]:
                    norm = input_norm(self.recording, index, branch)
                    if norm is None or not norm.centres:
                        return False
        self.require_additive_stream()
        return True

    def _mlp_map(self, index: int, part: str) -> Affine:
        if part == "out":
            return self.writer(index, "mlp")
        self._refuse_changes(index, "mlp")
        readers = find_readers(self.recording, index)
        if part not in readers:
            raise MissingName("its MLP has no gate")
        return self._reader(index, "mlp", readers[part])

    def _reader(self, index: int, branch: str, affine: Affine) -> Affine:
        norm = input_norm(self.recording, index, branch) if self._fold else None
        return affine if norm is None else norm.folded_into_reader(affine)

    def _with_head_norm(self, index: int, name: str) -> Float[Tensor, "head d_model d_head"]:
        attention = self.attention(index)
        found = attention.head_map(name)
        weight = attention.with_head_norm(found, self._reader(index, "mixer", found.affine).weight)
        return self._by_head(index, weight, found.d_head)

    def _by_head(self, index: int, columns: Float[Tensor, "... column"], d_head: int) -> Tensor:
        """Return a matrix or a bias with the heads first. One that a group of heads shares is repeated for each."""
        group = self.recording.site(index, "q").shape[2] * d_head // columns.shape[-1]
        return repeat(columns, "... (head d) -> (head group) ... d", d=d_head, group=group)

    def _n_heads(self, index: int) -> int:
        return self.recording.layout["layers"][index]["sites"]["heads"]["heads"]

    def _refuse_changes(self, index: int, branch: str) -> None:
        """Raise if an edit or the user's code acts within a layer's "mixer" or "mlp"."""
        for name in _SITES[branch]:
            if (index, name) in self.edited:
                raise MechdxError(
                    f"the model edits `{name}` there, and an edit is in no matrix. Read the unedited model's weights"
                )
        layer = self.recording.layout["layers"][index]
        self.recording.refuse_user_code(layer["mixers"] if branch == "mixer" else mlp_paths(self.recording, index))
