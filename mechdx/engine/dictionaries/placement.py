"""A dictionary placed in one model: the sites that it reads and writes, and the functions that the worker calls."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, cast

import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from mechdx.core.errors import MechdxError
from mechdx.core.sites import AXES, RESIDUALS, Site
from mechdx.core.stacks import DESCRIPTIONS, StackKind
from mechdx.engine.checked_model import CheckedModel
from mechdx.engine.dictionaries.coder import Coder, Convention
from mechdx.engine.dictionaries.hook_names import BEFORE_ACTIVATION, MLP_INPUT, NORM_INPUTS, NORMALIZED
from mechdx.engine.model_sites import site_shape, sites_in

if TYPE_CHECKING:
    from mechdx.engine.worker.types import SplicedDictionary


@dataclass(frozen=True)
class Placement:
    """A coder between two sites of a model's layer, which are one for an autoencoder."""

    coder: Coder
    reads: Site
    writes: Site
    centres_input: bool
    centres_output: bool
    epsilon: float | None
    """If the input is divided by its root mean square, as inside a norm: what is added to the mean square."""

    def spliced(self, n_active: float | None) -> SplicedDictionary:
        """Return the dictionary as a layout holds it. `n_active` is from its fit, if that was measured."""
        n_features = len(self.coder.directions)
        return {
            "reads": self.reads.name,
            "writes": self.writes.name,
            "encode": self.encode,
            "write": self.write,
            "n_features": n_features,
            "n_active": n_features if n_active is None else n_active,
        }

    def input_of(self, read: Float[Tensor, "row position ..."]) -> Float[Tensor, "token d_in"]:
        """Return the value of `reads` as the coder was trained on it."""
        x = _as_vectors(read, self.reads, self.centres_input)
        if self.coder.directions.device != x.device:
            with torch.inference_mode(False):
                self.coder.to(x.device)
        return x if self.epsilon is None else x * (x.square().mean(-1, keepdim=True) + self.epsilon).rsqrt()

    def target_of(self, written: Float[Tensor, "row position ..."]) -> Float[Tensor, "token d_out"]:
        """Return the value of `writes` as the coder was trained to give it."""
        return _as_vectors(written, self.writes, self.centres_output)

    def encode(self, read: Float[Tensor, "row position ..."]) -> Float[Tensor, "row position feature"]:
        with torch.autocast(read.device.type, enabled=False):
            return rearrange(self.coder.encode(self.input_of(read)), "(row at) f -> row at f", row=len(read))

    def write(self, read: Tensor, written: Tensor, change: Float[Tensor, "row position feature"]) -> Tensor:
        """Return the value of `writes` after a change of the features. What they do not explain stays as it is."""
        x = self.input_of(read)
        change, directions = rearrange(change, "row at f -> (row at) f"), self.coder.directions
        if not change.requires_grad:  # a gradient is wanted for the unchanged features too
            changed = change.ne(0).any(0)
            if not changed.all():
                change, directions = change[:, changed], directions[changed]
        with torch.autocast(x.device.type, enabled=False):
            return self.added(written, change @ directions * self.coder.gain(x))

    def added(self, written: Tensor, vectors: Float[Tensor, "token d_out"]) -> Tensor:
        """Return the value of `writes` with a vector added at each token."""
        total = written.to(torch.float32, copy=True)
        part = total if self.writes.index is None else total[:, :, self.writes.index]
        part += vectors.reshape(part.shape).to(part.device)
        return total.to(written.dtype)


def unedited(model: Any) -> CheckedModel:
    """Return the model that a dictionary is placed in and measured on, or raise if none can run there."""
    if not isinstance(model, CheckedModel):
        raise MechdxError(f"{model.name} is a black box, so it has no features. Pass a model with open weights.")
    if model.remote:
        raise MechdxError(
            "A dictionary cannot be used on NDIF: it runs through SAELens, which the server lacks, and its weights "
            "would go with every job. Load the model without `remote`."
        )
    if model.stack_kind != StackKind.DECODER:
        raise MechdxError(
            f"A dictionary is for {DESCRIPTIONS[StackKind.DECODER]}, and this is {DESCRIPTIONS[model.stack_kind]}."
        )
    return cast(CheckedModel, model.checks.model)


def place(model: CheckedModel, coder: Coder, convention: Convention) -> Placement:
    """Return the coder's place in a model, or raise if the model has no such sites or they are of another width."""
    reads, writes = _in_model(model, convention.reads), _in_model(model, convention.writes)
    layer = model.layout["layers"][reads.key[0]]
    names = list(layer["sites"])
    if convention.writes.name in NORMALIZED:
        raise MechdxError(f"{convention.writes} lies inside a norm, so a dictionary can read it, but not write it.")
    if names.index(reads.name) > names.index(writes.name):
        raise MechdxError(f"A transcoder cannot read {reads} and write {writes}, which {model.name} computes earlier.")
    for site, width, verb in ((reads, coder.d_in, "reads"), (writes, coder.directions.shape[1], "writes")):
        if (size := math.prod(site_shape(model, site))) != width:
            trained = f" It was trained on {convention.model_name}." if convention.model_name else ""
            raise MechdxError(
                f"The dictionary {verb} vectors of {width}, and {site} of {model.name} has {size}, so it belongs to "
                f"another model or site.{trained}"
            )
    centres_output = convention.centre and writes.name not in AXES
    if convention.reads.name not in NORMALIZED:
        is_residual = reads.name in RESIDUALS or convention.reads.name in NORM_INPUTS
        return Placement(
            coder, reads, writes, centres_output and (reads == writes or is_residual), centres_output, None
        )
    norm = model.module.get_submodule(layer["sites"][reads.name]["path"])
    epsilon = getattr(norm, "eps", None) or getattr(norm, "variance_epsilon", 1e-5)
    return Placement(coder, reads, writes, subtracts_mean(norm), centres_output, epsilon)


def subtracts_mean(norm: torch.nn.Module) -> bool:
    """Return whether a norm is a LayerNorm, torch's or TransformerLens's, and not an RMSNorm."""
    return isinstance(norm, torch.nn.LayerNorm) or type(norm).__name__ in ("LayerNorm", "LayerNormPre")


def _in_model(model: CheckedModel, site: Site) -> Site:
    """Return a dictionary's site under the name that this model has for it."""
    if site.name == "features":
        raise MechdxError("A dictionary cannot read or write another's features.")
    (index,) = Site("resid_pre", site.layer).layers_in(model.layout)
    layer = model.layout["layers"][index]
    branch_name = (NORM_INPUTS | NORMALIZED | dict.fromkeys((MLP_INPUT, BEFORE_ACTIVATION), "mlp")).get(site.name)
    if branch_name is None:
        return sites_in(model, site)[0]
    branch = layer["branches"].get(branch_name)
    side = "input"
    if site.name == MLP_INPUT:
        path = layer["mlp"] or (branch and layer["sites"][branch["inlets"][0]]["path"])
    elif site.name == BEFORE_ACTIVATION:
        path, side = _first_projection(model, layer["mlp"]), "output"
    else:
        path = branch and branch["norm"]
    if not path:
        raise MechdxError(f"No module of {model.name} was found for {site}. Give its path as `site`.")
    return sites_in(model, replace(site, name=f"{path.removeprefix(layer['path'] + '.')}.{side}"))[0]


def _first_projection(model: CheckedModel, mlp: str | None) -> str | None:
    """Return the path of the module whose output the MLP's activation takes."""
    children = dict(model.module.get_submodule(mlp).named_children()) if mlp else {}
    name = next((name for name in ("hook_pre", "gate_proj", *children) if name in children), None)
    return name and f"{mlp}.{name}"


def _as_vectors(value: Float[Tensor, "row position ..."], site: Site, centre: bool) -> Float[Tensor, "token d"]:
    part = value if site.index is None else value[:, :, site.index]
    vectors = rearrange(part.float(), "row at ... -> (row at) (...)")
    return vectors - vectors.mean(-1, keepdim=True) if centre else vectors
