"""The arithmetic of a dictionary, and where in a model it belongs."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechdx.core.sites import Site


class Coder(torch.nn.Module):
    """The arithmetic of a dictionary, in float32. It treats each token by itself, and its decoder is linear."""

    d_in: int
    directions: Float[Tensor, "feature d_out"]
    """What one unit of each feature adds to the output, where `gain` is 1."""
    settings: Any = None
    """What its output depends on, beside its weights."""
    expects_scaling = False
    """Whether it was trained on activations times a constant that is now lost."""

    @abstractmethod
    def encode(self, x: Float[Tensor, "token d_in"]) -> Float[Tensor, "token feature"]:
        """Return the features."""

    @abstractmethod
    def reconstruct(
        self, x: Float[Tensor, "token d_in"], features: Float[Tensor, "token feature"]
    ) -> Float[Tensor, "token d_out"]:
        """Return the output, with its bias and any skip connection."""

    def gain(self, x: Float[Tensor, "token d_in"]) -> Float[Tensor, "token 1"]:
        """Return the factor by which the output undoes a normalisation of the input."""
        return x.new_ones(len(x), 1)


@dataclass(frozen=True)
class Convention:
    """What a dictionary was trained on. Its sites may use the names in `hook_names`, which no one model has."""

    reads: Site
    writes: Site
    centre: bool = False
    """Whether each token's mean over d_model was taken out."""
    start_token: bool | None = None
    """Whether the texts began with the start token; None if that is unknown."""
    model_name: str | None = None
