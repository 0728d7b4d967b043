"""SAELens's own arithmetic, as a `Coder`."""

from __future__ import annotations

from dataclasses import fields
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechdx.core.errors import MechdxError, first_line
from mechdx.engine.dictionaries.coder import Coder

_TOLERANCE = 1e-3
_INCIDENTAL = ("device", "metadata")


class SAELensCoder(Coder):
    """One of SAELens's autoencoders or transcoders, whose `encode` and `decode` do the work.

    Args:
        sae: In float32, on the CPU, and held by no one else.
    """

    _rescaled: Float[Tensor, "feature d_out"] | None
    """The decoder's rows at unit length, if SAELens decodes with those."""

    def __init__(self, sae: Any) -> None:
        super().__init__()
        sae.turn_off_forward_pass_hook_z_reshaping()  # heads come side by side
        self.sae = sae.eval().requires_grad_(False)
        self.d_in = sae.cfg.d_in
        self.is_transcoder = hasattr(sae.cfg, "d_out")
        # Defaults are left out, so that an option which a later SAELens adds does not change a stored digest.
        defaults = {option.name: option.default for option in fields(sae.cfg)}
        settings = {name: value for name, value in sae.cfg.to_dict().items() if name not in _INCIDENTAL}
        self.settings = {name: value for name, value in settings.items() if value != defaults.get(name)}
        self.expects_scaling = sae.cfg.normalize_activations == "expected_average_only_in"
        self._require_finite()
        rescaled = getattr(sae.cfg, "rescale_acts_by_decoder_norm", False)
        self.register_buffer("_rescaled", torch.nn.functional.normalize(sae.W_dec, dim=-1) if rescaled else None, False)
        self._require_usable()

    @property
    def directions(self) -> Float[Tensor, "feature d_out"]:  # type: ignore[override]
        directions: Tensor = self.sae.W_dec if self._rescaled is None else self._rescaled
        return directions

    def encode(self, x: Float[Tensor, "token d_in"]) -> Float[Tensor, "token feature"]:
        features: Tensor = self.sae.encode(x)
        return features

    def reconstruct(
        self, x: Float[Tensor, "token d_in"], features: Float[Tensor, "token feature"]
    ) -> Float[Tensor, "token d_out"]:
        self.sae.run_time_activation_norm_fn_in(x)  # it leaves the factors that `decode` takes away again
        output: Tensor = self.sae.decode(features)
        return output + x @ self.sae.W_skip.T if hasattr(self.sae, "W_skip") else output

    def gain(self, x: Float[Tensor, "token d_in"]) -> Float[Tensor, "token 1"]:
        if self.is_transcoder:  # SAELens does not scale its output back
            return super().gain(x)
        self.sae.run_time_activation_norm_fn_in(x)
        ends = self.sae.run_time_activation_norm_fn_out(x.new_tensor([0.0, 1.0]).expand(len(x), 2))
        gain: Tensor = ends[:, 1:] - ends[:, :1]
        return gain

    def _require_finite(self) -> None:
        for name, weight in self.sae.state_dict().items():
            if weight.isnan().any() or (name.startswith("W_") and weight.isinf().any()):
                raise MechdxError(f"The dictionary's `{name}` has values that are not finite.")

    def _require_usable(self) -> None:
        """Raise unless a token's features are its own, and `directions` say what each adds to SAELens's output."""
        kind = self.sae.cfg.architecture()
        generator = torch.Generator().manual_seed(0)
        x = torch.randn(4, self.d_in, generator=generator)
        change = torch.rand(4, len(self.directions), generator=generator)
        refusal = (
            f"SAELens's {kind!r} dictionaries are not supported: a pass may hold any part of a prompt, so a token's "
            "features must depend on that token alone, and each must add a fixed direction"
        )
        try:
            features = self.encode(x)
            decoded = self.reconstruct(x, features + change) - self.reconstruct(x, features)
            is_linear = _agree(change @ self.directions * self.gain(x), decoded)
            is_by_token = _agree(self.encode(x[-1:]), features[-1:])
        except (IndexError, RuntimeError, ValueError) as error:
            raise MechdxError(f"{refusal} ({first_line(error)}).") from error
        if not (is_linear and is_by_token):
            raise MechdxError(f"{refusal}.")


def _agree(ours: Tensor, theirs: Tensor) -> bool:
    return ours.shape == theirs.shape and bool((ours - theirs).abs().max() <= _TOLERANCE * theirs.abs().max())
