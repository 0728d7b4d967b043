"""The one executor: a pass described as data becomes an nnsight trace.

A pass is a dict:

    entry       "model", or "decoder" to enter past the embeddings and the media towers
    inputs      keyword arguments for that module
    actions     {(layer, name): [action, ...]}, done in order
    scored      how many final positions to return; 0 stops after the last action
    unembed     whether a decoder pass also returns logits (default: yes)
    offset      the position at which `inputs` start
    joins       {layer: [residual, ...]}: rows that join the batch there. Layers before the first are skipped,
                and `inputs` only supply the masks and positions, for one row, that all rows share
    cache       the state of the positions before `offset`, with `cache_rows`: which of its rows each row continues
    trim        whether the last MLP runs on the scored positions alone

An action is a dict with an `op`: "read" a copy; "touch", the edit that changes nothing; "disturb", an edit that
must change something; or "copy" / "add" `value` (position, ...) into one `row`, over `ranges` of positions, for
one `head` or all.
"""

from __future__ import annotations

from typing import Any

import nnsight
import torch

from mechdx.engine.graph import Spec
from mechdx.engine.graph.caches import for_layer, is_cache
from mechdx.engine.graph.sandbox import stop
from mechdx.engine.graph.sites import first, handle, main_input, module_at, peek, unembed


def forward(root: Any, layout: Spec, plan: Spec) -> Spec:
    """Run a pass. Returns `reads` by (layer, name), and of `logits`, `hidden` and `cache` those that it has."""
    module, inputs = module_at(root, layout["decoder"]), plan["inputs"]
    if plan["entry"] == "model":
        module, inputs = root, model_inputs(layout, inputs, plan["scored"])
    elif layout["sandbox"]:  # only the whole model can be traced there, so the decoder's arguments are swapped in
        module, inputs = root, model_inputs(layout, _one_token(), 1)
    with torch.no_grad():  # noqa: SIM117 - nnsight reads a trace's source, and needs the `with` to itself
        with module.trace(**inputs) as tracer:
            out = nnsight.save(_walk(root, layout, plan))
            stop(root, tracer)
    result: Spec = out
    return result


def decoder_inputs(root: Any, layout: Spec, inputs: Spec) -> Spec:
    """Run the model, towers and all, up to its decoder, and return what the decoder was called with."""
    with torch.no_grad():  # noqa: SIM117
        with root.trace(**model_inputs(layout, inputs, 1)) as tracer:
            call = nnsight.save(list(module_at(root, layout["decoder"]).inputs))
            stop(root, tracer)
    named = {**dict(zip(layout["decoder_args"], call[0], strict=False)), **call[1]}
    mask = named.get("attention_mask")
    if isinstance(mask, torch.Tensor) and mask.ndim == 2 and mask.all():
        del named["attention_mask"]  # it hides nothing, and without it the rest serve any batch and any suffix
    return {name: value for name, value in named.items() if value is not None}


def generate(root: Any, layout: Spec, inputs: Spec) -> Any:
    """What transformers' `generate` returns."""
    with root.trace(fn=root.generate, **inputs) as tracer:
        out = nnsight.save([tracer.result])
    return out[0]


def apply(root: Any, function: Any, *args: Any) -> Any:
    """`function(*args)`, at a moment when it may call modules: inside a trace, before the model starts."""
    with torch.no_grad():  # noqa: SIM117
        with root.trace(**_one_token()) as tracer:
            out = nnsight.save([function(*args)])
            stop(root, tracer)
    return out[0]


def model_inputs(layout: Spec, inputs: Spec, scored: int) -> Spec:
    return {**inputs, "use_cache": False, **({"logits_to_keep": max(scored, 1)} if layout["keeps_logits"] else {})}


def placed(value: Any, module: Any) -> Any:
    """A tensor on the module's device. Where the weights are out of reach, whoever holds them moves it."""
    movable = isinstance(value, torch.Tensor) and module.device is not None and module.device.type != "meta"
    return value.to(module.device) if movable else value


def _one_token() -> Spec:
    return {"input_ids": torch.zeros(1, 1, dtype=torch.long), "use_cache": False}


def _walk(root: Any, layout: Spec, plan: Spec) -> Spec:
    actions, joins, scored = plan.get("actions", {}), plan.get("joins", {}), plan["scored"]
    final = len(layout["layers"]) - 1 if scored else max(layer for layer, _ in actions)
    reads: dict[tuple[int, str], torch.Tensor] = {}
    start, idle = min(joins, default=0), None
    if layout["sandbox"] and plan["entry"] == "decoder":
        module_at(root, layout["decoder"]).inputs = ((), plan["inputs"])
    for action in actions.get((-1, "embeddings"), ()):
        _edit(handle(root, action["site"]), action, 0)
    for index, layer in enumerate(layout["layers"][: final + 1]):
        module = module_at(root, layer["path"])
        if index < start:
            idle = module.input if idle is None else idle
            module.skip((idle, *[None] * (layer["arity"] - 1)) if layer["arity"] else idle)
            continue
        if index in joins or plan.get("cache") is not None:
            _enter(module, index, plan, index > start)
        flat = any(site.get("flat") and (index, name) in actions for name, site in layer["sites"].items())
        rows = module.input.shape[0] if flat else None
        inside = (index, "neurons") in actions or (index, "router") in actions
        trim = plan.get("trim") and index == final and layer["mlp"] and not inside
        for name, site in layer["sites"].items():
            if trim and name in ("mlp_out", "resid_post"):
                trim = _trim_mlp(module_at(root, layer["mlp"]), scored)
            site = {**site, "rows": rows} if flat else site
            for action in actions.get((index, name), ()):
                if action["op"] == "read":
                    reads[index, name] = peek(root, site).clone()
                else:
                    _edit(handle(root, site), action, plan.get("offset", 0))
    if not scored:
        return {"reads": reads}
    if plan["entry"] == "model":
        return {"reads": reads, "logits": root.output["logits"][:, -scored:].clone()}
    output = module_at(root, layout["decoder"]).output
    out: Spec = {"reads": reads, "hidden": first(output)[:, -scored:].clone()}
    if plan.get("unembed", True):
        out["logits"] = unembed(root, layout, out["hidden"])
    if plan["inputs"].get("use_cache") and plan.get("cache") is None:
        out["cache"] = output.get("past_key_values")
    return out


def _edit(target: torch.Tensor, action: Spec, offset: int) -> None:
    if action["op"] == "disturb":
        target.neg_().add_(torch.linspace(-1, 1, target.shape[-1] + 1)[1:].to(target))
    elif action["op"] != "touch":
        head = () if action.get("head") is None else (action["head"],)
        for start, end in action["ranges"]:
            start, end = max(start, offset), min(end, offset + target.shape[1])
            if start < end:
                part = target[(action["row"], slice(start - offset, end - offset), *head)]
                value = action["value"][(slice(start, end), *head)]
                (part.copy_ if action["op"] == "copy" else part.add_)(value)


def _enter(module: Any, index: int, plan: Spec, started: bool) -> None:
    """Hand a layer the rows that join there, and its part of the prefix's cache."""
    args, kwargs = module.inputs
    hidden = main_input(args, kwargs)
    if joining := plan.get("joins", {}).get(index):
        hidden = torch.cat([hidden, torch.stack(joining)]) if started else torch.stack(joining)
        args, kwargs = ((hidden, *args[1:]), kwargs) if args else (args, {**kwargs, next(iter(kwargs)): hidden})
    if plan.get("cache") is not None:
        if not any(is_cache(value) for value in (*args, *kwargs.values())):
            raise ValueError(f"layer {index} is not handed the cache")
        cache = for_layer(plan["cache"], index, plan["cache_rows"][: len(hidden)])
        args = tuple(cache if is_cache(value) else value for value in args)
        kwargs = {name: cache if is_cache(value) else value for name, value in kwargs.items()}
    module.inputs = (args, kwargs)


def _trim_mlp(mlp: Any, scored: int) -> bool:
    """Nothing reads the last layer's other positions. Returns False: there is nothing left to trim."""
    whole = mlp.input
    mlp.input = whole[:, -scored:].contiguous()
    output = mlp.output
    padded = torch.nn.functional.pad(first(output), (0, 0, whole.shape[1] - scored, 0))
    mlp.output = padded if isinstance(output, torch.Tensor) else (padded, *output[1:])
    return False
