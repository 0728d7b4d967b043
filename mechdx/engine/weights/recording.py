"""The short run that weights are proved on: what every module got and gave, and every site's value."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from inspect import ismethod
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from mechdx.core.errors import CheckFailed, MechdxError
from mechdx.core.formatting import abridged_list
from mechdx.core.sites import NAMES
from mechdx.engine.added_sites import without_added_sites
from mechdx.engine.checked_model import CheckedModel
from mechdx.engine.inputs.encoded import Encoded
from mechdx.engine.user_code import is_users, user_code
from mechdx.engine.worker.executor import model_inputs
from mechdx.engine.worker.nnsight_compat import observe_values, torch_module
from mechdx.engine.worker.sites import first, main_input, module_at, peek
from mechdx.engine.worker.types import Envoy, Layout, SiteKey

_N_POSITIONS = 5
"""No model is likely to have as many heads, so the two axes can be told apart."""


class Mismatch(CheckFailed):
    """A weight did not reproduce what the model computed."""


@dataclass
class Call:
    """One call of a module, with its main tensors on the CPU. Either is None if it is no floating tensor."""

    path: str
    input: Tensor | None
    device: torch.device | None
    output: Tensor | None = None


@dataclass
class Recording:
    """One run of a model."""

    root: Envoy
    layout: Layout
    ids: Int[Tensor, "row position"]
    refusals: Mapping[str, str | None]
    """For each standard name, why it may not be used, or None."""
    tolerance: float
    calls: list[Call] = field(default_factory=list)
    """In the order in which they began."""
    sites: dict[SiteKey, Tensor] = field(default_factory=dict)

    def site(self, layer: int, name: str) -> Tensor:
        """Return a site's value in float32, or raise if the name has failed its native-logit check."""
        self.require_name(name)
        return self.sites[layer, name].float()

    def require_name(self, name: str) -> None:
        """Raise if a name has failed its native-logit check."""
        if refusal := self.refusals.get(name):
            raise CheckFailed(refusal)

    def module(self, path: str) -> nn.Module:
        module: nn.Module = torch_module(module_at(self.root, path))
        return module

    def run(self, call: Call, x: Tensor) -> Tensor:
        """Return what the module of `call` now gives for `x`, on that module's device."""
        assert call.input is not None
        return first(module_at(self.root, call.path)(x.to(call.device, call.input.dtype)))

    def call_of(self, path: str) -> Call:
        """Return a module's first call."""
        for call in self.calls:
            if call.path == path:
                return call
        raise Mismatch(f"the module {path} did not run")

    def calls_within(self, path: str) -> list[Call]:
        """Return the calls of the modules inside the one at `path` that turned a floating tensor into another."""
        calls = (call for call in self.calls if is_within(call.path, path) and call.path != path)
        return [call for call in calls if call.input is not None and call.output is not None]

    def agree(self, found: Tensor | None, real: Tensor | None) -> bool:
        """Return whether two tensors hold the same values in the same order, within the tolerance."""
        if found is None or real is None or found.numel() != real.numel():
            return False
        return relative_error(found, real) <= self.tolerance

    def require(self, found: Tensor, real: Tensor, claim: str) -> None:
        """Raise unless `found` agrees with `real`. `claim` says what does not hold otherwise."""
        if found.numel() != real.numel():
            raise Mismatch(f"{claim} (it has shape {tuple(found.shape)}, against {tuple(real.shape)})")
        self.require_small(relative_error(found, real), claim)

    def require_small(self, error: float, claim: str) -> None:
        """Raise unless a relative error is within the tolerance."""
        if not error <= self.tolerance:
            raise Mismatch(f"{claim} (relative error {error:.2g}, tolerance {self.tolerance:.2g})")

    def refuse_user_code(self, paths: Iterable[str]) -> None:
        """Raise if the user's code runs in these modules. It may act on other inputs than this run's."""
        hooked = [
            name
            for path in paths
            for name, module in self.module(path).named_modules(prefix=path)
            if _is_hooked(module)
        ]
        if hooked:
            raise MechdxError(
                f"a hook or `forward` of your own is on {abridged_list(hooked)}, and what it does is in no matrix. "
                "Read the weights while it is removed"
            )


def record(model: CheckedModel) -> Recording:
    """Run the model on a few tokens. Call it outside a trace, with the model in use."""
    root, layout = model.root, without_added_sites(model.layout)
    names = [name for name in NAMES if any(name in layer["sites"] for layer in layout["layers"])] + ["unembed"]
    checks = model.checks.of(model.example, names)
    refusals = {name: model.checks.refusal(checks[name]) for name in names}
    ids = model.example.ids
    batch = [model.example] if model.example.media else [Encoded(ids[:_N_POSITIONS]), Encoded(ids[-_N_POSITIONS:])]
    inputs = model_inputs(layout, model.inputs(batch), len(batch[0]))
    tolerance = max(1e-4, 4 * torch.finfo(model.setup[0]).eps)
    recording = Recording(root, layout, inputs["input_ids"].cpu(), refusals, tolerance)
    unfinished: dict[str, Call] = {}

    def observe(source: str, at: str, served: Any) -> None:
        path = source.removeprefix(root.path).lstrip(".")
        if at != "output":
            value = main_input(*served)
            unfinished[path] = Call(path, _cpu_copy(value), getattr(value, "device", None))
            recording.calls.append(unfinished[path])
        elif path in unfinished:
            value = served.get("logits") if isinstance(served, dict) else served
            unfinished.pop(path).output = _cpu_copy(value[0] if isinstance(value, tuple | list) and value else value)

    left_out = ["generator", *layout["towers"]]  # the first is nnsight's own
    paths = {envoy.path: envoy.path.removeprefix(root.path).lstrip(".") for envoy in root.modules()}
    modules = [full for full, path in paths.items() if not any(is_within(path, outer) for outer in left_out)]
    with torch.no_grad():  # noqa: SIM117 - a trace needs its `with` to itself
        with root.trace(**inputs) as tracer:
            observe_values(tracer, observe, modules, include_inputs=True)
            _read_sites(recording)
    return recording


def is_within(path: str, outer: str) -> bool:
    """Return whether the module at `path` is the one at `outer`, or inside it."""
    return not outer or f"{path}.".startswith(f"{outer}.")


def relative_error(found: Tensor, real: Float[Tensor, "... d"]) -> float:
    """Return the largest distance between two tensors' vectors, each as a share of the real one's length."""
    real = real.float()
    distance = (found.to(real).reshape(real.shape) - real).norm(dim=-1)
    return float((distance / real.norm(dim=-1).clamp_min(1e-12)).nan_to_num(torch.inf).max())


def best_factor(found: Tensor, real: Tensor) -> float:
    """Return the number by which `found` comes closest to `real`."""
    found, real = found.cpu().double().flatten(), real.double().flatten()
    return float(found @ real / (found @ found).clamp_min(1e-300))


def _is_hooked(module: nn.Module) -> bool:
    """Return whether the user's code runs in a module. A `TransformerBridge` hooks its norms with its own methods."""
    return any(is_users(code) or not ismethod(code) for code in user_code(module))


def _read_sites(recording: Recording) -> None:
    for index, layer in enumerate(recording.layout["layers"]):
        for name, site in layer["sites"].items():
            if name.startswith("_feed") or recording.refusals.get(name, "unchecked") is None:
                value = peek(recording.root, {**site, "rows": len(recording.ids)})
                recording.sites[index, name] = value.detach().to("cpu", copy=True)


def _cpu_copy(value: Any) -> Tensor | None:
    if not isinstance(value, Tensor) or not value.is_floating_point() or value.is_meta:
        return None
    return value.detach().to("cpu", copy=True)
