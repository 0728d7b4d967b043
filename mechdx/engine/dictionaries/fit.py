"""How well a dictionary fits a model: explained variance, spliced loss and the count of active features."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.resources import files
from typing import TYPE_CHECKING, Any

import torch
from einops import rearrange
from jaxtyping import Bool, Float
from torch import Tensor

from mechdx.core.errors import MechdxError
from mechdx.engine.checked_model import CheckedModel
from mechdx.engine.corpus import in_chunks, paragraphs
from mechdx.engine.dictionaries.coder import Coder, Convention
from mechdx.engine.dictionaries.placement import Placement, place
from mechdx.engine.inputs.encoded import Encoded
from mechdx.engine.worker.executor import forward

if TYPE_CHECKING:
    from mechdx.engine.worker.types import Actions, Pass, Reads, SiteKey

_LENGTH = 48
_DEFAULT_ROWS = 12
_MOST_ROWS = 128
_BATCH = 4
_FEWEST_TOKENS = 16
_LONGEST_TOKEN = 32
"""Characters."""
_SINK = 5
"""A token whose residual is this many times as long as the median token's is an attention sink."""


@dataclass(frozen=True)
class Fit:
    """A dictionary's figures on some text. The first position and attention sinks are left out of all of them."""

    explained_variance: float
    """1 less the squared error, as a share of the site's variance about its mean."""
    spliced_loss: float
    """The model's loss in nats per token, with the site replaced by its reconstruction, without the error term."""
    loss: float
    """The model's own loss."""
    ablated_loss: float
    """The loss with the site replaced by its mean."""
    active_features: float
    """The mean number of features that are not zero at a token."""
    n_tokens: int

    def __str__(self) -> str:
        return (
            f"explained variance {self.explained_variance:.1%}; spliced loss {self.spliced_loss:.2f} (the model's "
            f"own is {self.loss:.2f}, and {self.ablated_loss:.2f} with the site at its mean); "
            f"{self.active_features:.1f} active features a token"
        )


@dataclass(frozen=True)
class Reconstruction:
    """What a dictionary makes of the ordinary tokens of a sample."""

    target: Float[Tensor, "token d"]
    output: Float[Tensor, "token d"]
    active_features: float

    @property
    def unexplained(self) -> float:
        """The squared error, as a share of the target's variance."""
        return float((self.output - self.target).square().sum(1).mean() / self._variance)

    @property
    def offset(self) -> float:
        """The part of `unexplained` that all tokens have in common."""
        return float((self.output - self.target).mean(0).square().sum() / self._variance)

    @property
    def _variance(self) -> Tensor:
        return self.target.var(0, correction=0).sum().clamp_min(1e-30)


class Sample:
    """Passages of equal length, and a model's values at them. Each passage follows an opening that is not measured.

    Args:
        model: A model without edits.
        convention: Says whether the opening is the start token. Otherwise it is the passage's first.
        text: The user's, as `corpus.paragraphs` takes it.
    """

    def __init__(self, model: CheckedModel, convention: Convention, text: Any = None) -> None:
        self.model = model
        self._rows, self._length = _passages(model, convention, text)
        self._values: dict[SiteKey, Tensor] = {}

    def read(self, placements: Iterable[Placement]) -> None:
        """Keep the values that these placements need, in one run."""
        wanted = {
            key for one in placements for key in (one.reads.key, one.writes.key, (one.reads.key[0], "resid_post"))
        }
        if missing := wanted - self._values.keys():
            actions: Actions = {key: [{"op": "read"}] for key in missing}
            reads: list[Reads] = [self._run(rows, actions, 0)["reads"] for rows in in_chunks(self._rows, _BATCH)]
            self._values |= {key: torch.cat([one[key][:, -self._length :] for one in reads]) for key in missing}

    def ordinary(self, placement: Placement) -> Bool[Tensor, "token"]:
        """Return which tokens are no attention sinks."""
        lengths: Tensor = self._values[placement.reads.key[0], "resid_post"].float().norm(dim=-1).flatten()
        return (lengths <= _SINK * lengths.median()).cpu()

    def reconstruct(self, placement: Placement) -> Reconstruction:
        self.read([placement])
        kept = self.ordinary(placement)
        outputs, n_active = [], 0
        with torch.no_grad(), torch.autocast(self.model.setup[1].type, enabled=False):
            for x in placement.input_of(self._values[placement.reads.key])[kept].split(_BATCH * _LENGTH):
                features = placement.coder.encode(x)
                outputs.append(placement.coder.reconstruct(x, features).cpu())
                n_active += int(features.count_nonzero())
        target = placement.target_of(self._values[placement.writes.key]).cpu()[kept]
        return Reconstruction(target, torch.cat(outputs), n_active / len(target))

    def loss(self, placement: Placement, change: Float[Tensor, "token d"]) -> float:
        """Return the mean loss with `change` added to the ordinary tokens of the placement's output site."""
        kept = self.ordinary(placement)
        everywhere = change.new_zeros(len(kept), change.shape[1]).index_put((kept,), change)
        losses = []
        for rows, vectors in zip(in_chunks(self._rows, _BATCH), everywhere.split(_BATCH * self._length), strict=True):
            add = partial(_add_at_end, placement, vectors, self._length)
            logits = self._run(rows, {placement.writes.key: [{"op": "call", "function": add}]}, self._length)["logits"]
            following = torch.tensor([row.ids[1 - self._length :] for row in rows], device=logits.device)
            by_token = rearrange(logits[:, :-1].float(), "row at token -> (row at) token")
            losses.append(torch.nn.functional.cross_entropy(by_token, following.flatten(), reduction="none"))
        return float(torch.cat(losses).mean())

    def fit(self, placement: Placement, reconstruction: Reconstruction) -> Fit:
        target = reconstruction.target
        return Fit(
            explained_variance=1 - reconstruction.unexplained,
            spliced_loss=self.loss(placement, reconstruction.output - target),
            loss=self.loss(placement, torch.zeros_like(target)),
            ablated_loss=self.loss(placement, target.mean(0) - target),
            active_features=reconstruction.active_features,
            n_tokens=len(target),
        )

    def _run(self, rows: Sequence[Encoded], actions: Actions, scored: int) -> Any:
        plan: Pass = {"entry": "model", "inputs": self.model.inputs(rows), "actions": actions, "scored": scored}
        return self.model.execute(forward, plan)


def measure_fit(model: CheckedModel, coder: Coder, convention: Convention, text: Any = None) -> Fit:
    """Return a dictionary's figures on a model without edits."""
    with model.in_use():
        placement = place(model, coder, convention)
        sample = Sample(model, convention, text)
        return sample.fit(placement, sample.reconstruct(placement))


def _add_at_end(placement: Placement, vectors: Float[Tensor, "token d"], length: int, value: Tensor) -> None:
    value[:, -length:] = placement.added(value[:, -length:], vectors)


def _passages(model: CheckedModel, convention: Convention, text: Any) -> tuple[list[Encoded], int]:
    """Return the text as rows of one length, and how many tokens at the end of each are measured."""
    n_rows = _DEFAULT_ROWS if text is None else _MOST_ROWS
    if text is None:
        text = files("mechdx").joinpath("data/neutral.txt").read_text("utf-8")
    joined = "\n\n".join(paragraph.strip() for paragraph in paragraphs(text))
    ids = model.encoder.continuation("", joined[: n_rows * _LENGTH * _LONGEST_TOKEN]) if joined else []
    if len(ids) < _FEWEST_TOKENS:
        raise MechdxError(f"A fit is measured on at least {_FEWEST_TOKENS} tokens, and `text` has {len(ids)}.")
    tokenizer = model.encoder.tokenizer
    opening = [token for token in tokenizer("").input_ids if token == tokenizer.bos_token_id][:1]
    if convention.start_token is not None:
        start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        opening = [start] if convention.start_token and start is not None else []
    size = min(_LENGTH, len(ids), (model.encoder.context or _LENGTH + 1) - 1)
    stretches = [ids[start : start + size] for start in range(0, len(ids) - size + 1, size)][:n_rows]
    if model.example.media:  # a model that needs a medium with every prompt
        return [model.example.followed_by(stretch) for stretch in stretches], size
    return [Encoded([*opening, *stretch]) for stretch in stretches], size if opening else size - 1
