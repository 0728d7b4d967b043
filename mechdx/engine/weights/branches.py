"""What attention and an MLP have in common: maps that read the residual, and one that writes to it."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from mechdx.engine.weights.norms import Norm, norm_at, step_between
from mechdx.engine.weights.projections import Affine, named_projections, projection_of
from mechdx.engine.weights.recording import Mismatch, Recording
from mechdx.engine.worker.types import Branch


@dataclass(frozen=True)
class Writer:
    """An output projection, with the path of any norm after it, and the factor that follows that norm."""

    affine: Affine
    norm: str | None = None
    factor: float = 1.0

    def folded(self, recording: Recording) -> Affine:
        """Return the projection with the norm after it folded in."""
        if self.norm is None:
            return self.affine.widened()
        return norm_at(recording, self.norm).folded_into_writer(self.affine).times(self.factor)


def branch_of(recording: Recording, index: int, name: str) -> Branch:
    """Return how the "mixer" or the "mlp" of a layer reads the residual."""
    branch = recording.layout["layers"][index]["branches"].get(name)
    if branch is None:
        raise Mismatch(f"more than a norm lies between the residual and the {name} of layer {index}")
    return branch


def input_norm(recording: Recording, index: int, name: str) -> Norm | None:
    """Return the norm through which the "mixer" or the "mlp" of a layer reads the residual, if there is one."""
    path = branch_of(recording, index, name)["norm"]
    return None if path is None else norm_at(recording, path)


def find_writer(recording: Recording, index: int, source: str, target: str) -> Writer:
    """Return the projection that turns the site `source` into the site `target`. A multiplier is part of it."""
    layer = recording.layout["layers"][index]
    if target not in layer["sites"]:
        raise Mismatch(f"the layer has no `{target}` to check it against")
    x, real = recording.site(index, source).flatten(2), recording.site(index, target)
    factor = layer["sites"][target].get("scale", 1.0)
    site = layer["sites"][source]
    if site["at"] == "input":
        affine = projection_of(recording, recording.call_of(site["path"]))
    else:  # a hook point, whose parent holds the matrix
        named = named_projections(recording, site["path"].rpartition(".")[0])
        name = "W_O" if source == "heads" else "W_out"
        if name not in named:
            raise Mismatch(f"no projection of `{source}` was found")
        affine = named[name]
    image: Tensor = affine(x)
    if not recording.agree(image * factor, real):
        calls = recording.calls_within(layer["path"])
        if norm := step_between(recording, calls, image, real / factor):
            norm_at(recording, norm.path)  # it raises if the step is anything else
            return Writer(affine, norm.path, factor)
    recording.require(image * factor, real, f"the projection of `{source}` does not reproduce `{target}`")
    return Writer(affine.times(factor))
