"""Reading and writing a standard name inside a trace. Hand-written traces and the executor both come through here."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from nnsight.intervention.eproperty import WriteBack
from nnsight.intervention.interleaver import Mediator

from mechdx.engine.graph import Spec
from mechdx.engine.graph.attention import arguments, mix, probabilities

if TYPE_CHECKING:
    from jaxtyping import Float
    from torch import Tensor


def peek(root: Any, site: Spec) -> Tensor:
    """The site's value, for reading only."""
    waiting = _waiting(root, site)
    value: Tensor = _fetch(root, site)[0] if waiting is None else waiting.view
    return value


def handle(root: Any, site: Spec) -> Tensor:
    """The site's value, as a tensor that the rest of the pass will be computed from.

    It is a copy that goes back into the model when the trace moves on. So edits in place take effect, gradients
    reach it, and it never aliases the value of another name. Asking again gives the same tensor.
    """
    waiting = _waiting(root, site)
    if waiting is None:
        location = _location(root, site)
        mediator = Mediator.current(location)
        occurrence = mediator.wanted(location)
        value, served = _fetch(root, site)
        value = value.clone()
        waiting = WriteBack(partial(_pack, site, served, value), value, site["name"], location, occurrence)
        mediator.transform = waiting
    held: Tensor = waiting.view
    return held


def assign(root: Any, site: Spec, value: Tensor) -> None:
    """Replace the site's value, leaving alone any tensor that was read from it before."""
    value = value.to(handle(root, site)).clone()
    waiting = _waiting(root, site)
    served = waiting.fn.args[1]
    Mediator.current(waiting.location).transform = waiting._replace(fn=partial(_pack, site, served, value), view=value)


def unembed(root: Any, layout: Spec, normed: Float[Tensor, "... d_model"]) -> Float[Tensor, "... vocab"]:
    """The output head, with the model's scaling and soft cap. Call it inside a trace."""
    return finish_logits(layout, root.get(layout["head"])(normed))


def finish_logits(layout: Spec, raw: Tensor) -> Tensor:
    logits: Tensor = raw if layout["scale"] == 1 else raw * layout["scale"]
    return torch.tanh(logits / layout["softcap"]) * float(layout["softcap"]) if layout["softcap"] else logits


def first(output: Any) -> Tensor:
    """A module's main result, whether it comes alone or with others."""
    tensor: Tensor = output if isinstance(output, torch.Tensor) else output[0]
    return tensor


def _owner(root: Any, site: Spec) -> Any:
    module = root.get(site["path"])
    return getattr(module.source, site["op"]) if "op" in site else module


def _location(root: Any, site: Spec) -> str:
    return f"{_owner(root, site).path}.{'input' if site['at'] == 'input' else 'output'}"


def _waiting(root: Any, site: Spec) -> Any:
    """The copy of this site that was handed out and has not gone back yet, if there is one."""
    location = _location(root, site)
    mediator = Mediator.current(location)
    waiting = mediator.transform
    return waiting if waiting and waiting.key == (site["name"], location, mediator.wanted(location)) else None


def _fetch(root: Any, site: Spec) -> tuple[Tensor, Any]:
    """The value in its standard shape, and what `_pack` needs to put it back."""
    owner = _owner(root, site)
    if site["at"] == "attention":
        call = arguments(*owner.inputs)
        return probabilities(call), (call, owner.output)
    if site["at"] == "input":
        served = owner.inputs
        value = served[0][0] if served[0] else next(iter(served[1].values()))
    else:
        served = owner.output
        value = first(served)
    return (value.unflatten(-1, (site["heads"], -1)) if "heads" in site else value), served


def _pack(site: Spec, served: Any, value: Tensor) -> Any:
    if site["at"] == "attention":
        call, output = served
        return (mix(value, call), *output[1:])
    # Copied again: some models go on to work in place, which must not reach a value that the user saved.
    value = (value.flatten(-2) if "heads" in site else value).clone(memory_format=torch.contiguous_format)
    if site["at"] == "input":
        args, kwargs = served
        return ((value, *args[1:]), kwargs) if args else (args, {**kwargs, next(iter(kwargs)): value})
    return value if isinstance(served, torch.Tensor) else (value, *served[1:])
