"""The one executor: a pass that is described as data, a `types.Pass`, becomes an nnsight trace."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

import nnsight
import torch

from mechdx.engine.worker.attention import to_device
from mechdx.engine.worker.attention_edits import EDITED_AT, attend, attend_unformed, weigh
from mechdx.engine.worker.edits import (
    FRAME,
    apply_edits,
    edit_features,
    edit_other_stacks,
    edits_at,
    edits_features_at,
    other_stacks,
    weights_at,
    with_edits,
    without_frame,
)
from mechdx.engine.worker.kv_cache import CACHE_NAMES, caches_in, for_layer, is_cache, without_updates
from mechdx.engine.worker.nnsight_compat import release, stop
from mechdx.engine.worker.shortcuts import (
    answer_call,
    answers_call,
    attention_edits_of,
    can_hold,
    fuse_gelu,
    mixing_rows,
    narrow_mixer,
    touches_module,
    trim,
    unpad_rule,
    untrim,
    widen_heads,
)
from mechdx.engine.worker.sites import (
    by_token,
    first,
    handle,
    in_own_shape,
    main_input,
    module_at,
    peek,
    unembed,
    unformed,
)
from mechdx.engine.worker.stacks import ARGUMENT, ENCODER_OUTPUT, narrow_head, own_arguments, scored_logits
from mechdx.engine.worker.tower_calls import reuse_towers

if TYPE_CHECKING:
    from mechdx.engine.worker.types import (
        Actions,
        Envoy,
        Frame,
        Layer,
        LayerRoute,
        Layout,
        ModelInputs,
        Pass,
        PassInput,
        PassOutput,
        ProbeAction,
        Reads,
        ResolvedSite,
        SiteAction,
        SiteKey,
        WriteAction,
    )


def forward(root: Envoy, layout: Layout, plan: Pass) -> PassOutput:
    """Run a pass, and return what it read and those of its logits, final state and cache that it has."""
    if plan["entry"] != "decoder":
        module = root
        inputs = model_inputs(layout, plan["inputs"], plan["scored"])
        if plan.get("stepping"):
            inputs["use_cache"] = True
    elif layout["sandbox"]:  # only the whole model can be traced there, so the decoder's arguments are swapped in
        module = root
        inputs = model_inputs(layout, _one_token(), 1)
    else:
        module = module_at(root, layout["decoder"])
        inputs = _decoder_arguments(layout, plan["inputs"])
    with torch.set_grad_enabled(plan.get("gradients", False)):  # noqa: SIM117 - a trace needs its `with` to itself
        with module.trace(**inputs) as tracer:
            if plan.get("reuse_towers"):
                reuse_towers(root, layout, plan["inputs"], tracer)
            out = nnsight.save(_run_pass(root, layout, plan))
            stop(root, tracer)
    release(tracer)
    result: PassOutput = out
    return result


def entry_of(layout: Layout, entered: ModelInputs) -> PassInput:
    """Return the start of a pass from what `decoder_inputs` gave."""
    return {"entry": "stack" if "stack" in layout else "decoder", "inputs": entered}


def with_encoder_output(root: Envoy, layout: Layout, inputs: ModelInputs, actions: Actions) -> ModelInputs:
    """Run the encoder of an encoder-decoder with these actions, and return the inputs with its output among them."""
    stack = layout["stack"]
    edited = other_stacks(layout, inputs.get(FRAME), later=False)
    source, frame = edited[0] if edited else (stack["source"], None)
    positions = torch.zeros(len(inputs["input_ids"]), max(frame["lengths"]) if frame else 1)
    plan: Pass = {
        "entry": "model",
        "inputs": {**inputs, "input_ids": positions, FRAME: frame},
        "scored": 1,
        "actions": actions,
    }
    with torch.no_grad():  # noqa: SIM117
        with root.trace(**model_inputs(layout, inputs, 1)) as tracer:
            _run_layers(root, source, plan)
            output = nnsight.save(first(module_at(root, stack["encoder"]).output))
            stop(root, tracer)
    release(tracer)
    return {**inputs, ENCODER_OUTPUT: output}


def decoder_inputs(root: Envoy, layout: Layout, inputs: ModelInputs) -> ModelInputs:
    """Run the model up to its decoder, and return what the decoder was called with.

    Towers that have seen the same media are skipped. For any other stack, return the inputs of a pass with the
    entry "stack".
    """
    if "stack" in layout:
        return with_encoder_output(root, layout, inputs, {}) if "source" in layout["stack"] else inputs
    with torch.no_grad():  # noqa: SIM117
        with root.trace(**model_inputs(layout, inputs, 1)) as tracer:
            reuse_towers(root, layout, inputs, tracer)
            edit_other_stacks(root, layout, inputs.get(FRAME), len(inputs["input_ids"]), later=False)
            call = nnsight.save(list(module_at(root, layout["decoder"]).inputs))
            stop(root, tracer)
    release(tracer)
    return _named_arguments(layout, call, inputs.get(FRAME))


def _named_arguments(layout: Layout, call: Any, frame: Frame | None) -> ModelInputs:
    """Return the inputs of a decoder pass, from the (args, kwargs) that the decoder was called with."""
    args, kwargs = call
    named = {**dict(zip(layout["decoder_args"], args, strict=False)), **kwargs, FRAME: frame}
    mask = named.get("attention_mask")
    if isinstance(mask, torch.Tensor) and mask.ndim == 2 and mask.all():
        del named["attention_mask"]  # it hides nothing, and without it the rest serve any batch and any suffix
    return {name: value for name, value in named.items() if value is not None}


def count_positions(root: Envoy, layout: Layout, inputs: ModelInputs) -> int:
    """Return how many patches or frames a stack makes of one input; for an encoder-decoder, its encoder."""
    first_stack: Layout = {**layout["stack"].get("source", layout), "edits": {}}
    actions: Actions = {(0, "resid_pre"): [{"op": "read"}]}
    reads = forward(root, first_stack, {"entry": "model", "inputs": inputs, "scored": 0, "actions": actions})["reads"]
    return int(reads[0, "resid_pre"].shape[1])


def generate(root: Envoy, layout: Layout, inputs: ModelInputs) -> Any:
    """Return what transformers' `generate` returns, with the layout's standing edits made."""
    model = with_edits(root, layout, inputs.get(FRAME))
    with model.trace(fn=root.generate, **generation_options(layout, without_frame(inputs))) as tracer:
        out = nnsight.save([tracer.result])
    return out[0]


def generation_options(layout: Layout, given: ModelInputs) -> ModelInputs:
    """Return the arguments of `generate`, with those that tracing this model needs."""
    options = dict(given)
    if "logits_to_keep" in layout["decoder_args"]:
        options.setdefault("logits_to_keep", 0)  # or its last layers would see the prompt's final token alone
    if layout["sandbox"] and edits_layer_input(layout):
        options["use_cache"] = False  # a layer whose input is touched keeps no keys and values there
    return options


def edits_layer_input(layout: Layout) -> bool:
    """Return whether a standing edit changes the residual that enters a layer."""
    return any(name == "resid_pre" for _, name in layout.get("edits", {}))


def apply(root: Envoy, function: Callable[..., Any], *args: Any) -> Any:
    """Return `function(*args)`, run at a moment when it may call modules: inside a trace, before the model starts."""
    with torch.no_grad():  # noqa: SIM117
        with root.trace(**_one_token()) as tracer:
            out = nnsight.save([function(*args)])
            stop(root, tracer)
    release(tracer)
    return out[0]


def model_inputs(layout: Layout, inputs: ModelInputs, scored: int) -> ModelInputs:
    """Return the whole model's arguments for a pass without a cache that needs the last `scored` logits."""
    arguments = own_arguments(layout, inputs) if "stack" in layout else {**without_frame(inputs), "use_cache": False}
    if layout["keeps_logits"]:
        arguments["logits_to_keep"] = max(scored, 1)
    return arguments


def n_tokens(inputs: ModelInputs) -> int:
    """Return the number of positions in a model's or a decoder's inputs."""
    usual: list[Any] = [inputs.get(name) for name in ("input_ids", "inputs_embeds", "hidden_states")]
    batched = next(value for value in (*usual, *inputs.values()) if getattr(value, "ndim", 0) > 1)
    return int(batched.shape[1])


def placed(value: Any, module: Envoy) -> Any:
    """Return a tensor on the module's device. Where the weights are out of reach, whoever holds them moves it."""
    movable = isinstance(value, torch.Tensor) and module.device is not None and module.device.type != "meta"
    return value.to(module.device) if movable else value


def _decoder_arguments(layout: Layout, inputs: ModelInputs) -> ModelInputs:
    """Return a pass's inputs, with its "cache" under the name that this decoder has for it."""
    cache_name = next((name for name in CACHE_NAMES if name in layout["decoder_args"]), "past_key_values")
    return {cache_name if name == "cache" else name: value for name, value in without_frame(inputs).items()}


def _one_token() -> ModelInputs:
    return {"input_ids": torch.zeros(1, 1, dtype=torch.long), "use_cache": False}


def _run_pass(root: Envoy, layout: Layout, plan: Pass) -> PassOutput:
    """The body of the trace. It has to ask for the model's values in the order in which they are computed."""
    if layout["sandbox"] and plan["entry"] == "decoder":
        module_at(root, layout["decoder"]).inputs = ((), _decoder_arguments(layout, plan["inputs"]))
    if plan.get("positions") is not None:  # nnsight would take their first axis for the batch, so they go in here
        args, kwargs = root.inputs
        root.inputs = (args, {**kwargs, "position_ids": plan["positions"]})
    frame = plan["inputs"].get(FRAME)
    if plan["entry"] != "decoder" and not plan.get("offset") and ENCODER_OUTPUT not in plan["inputs"]:
        edit_other_stacks(root, layout, frame, len(plan["inputs"]["input_ids"]), later=False)
    positions = None
    if plan.get("stepping") and "stack" not in layout:
        positions = module_at(root, layout["decoder"]).inputs[1].get("position_ids")
    for action in cast("list[ProbeAction]", plan.get("actions", {}).get((-1, "embeddings"), ())):
        _edit(handle(root, action["site"]), action, plan)

    out: PassOutput = {"reads": _run_layers(root, layout, plan)}
    scored = plan["scored"]
    if not scored:
        return out
    if plan.get("until_decoder"):
        decoder = layout["stack"]["feeds"]
        return {**out, "entered": _named_arguments(decoder, module_at(root, decoder["decoder"]).inputs, None)}
    if plan["entry"] != "decoder":
        edit_other_stacks(root, layout, frame, len(plan["inputs"]["input_ids"]), later=True)
    if plan["entry"] == "stack":
        narrow_head(root, layout, plan["inputs"], scored)
    if plan["entry"] != "decoder":
        output = root.output
        out["logits"] = scored_logits(output["logits"], plan["inputs"], scored).clone()
        if plan.get("stepping"):
            out["cache"] = caches_in(output)
            out["positions"] = positions
        return out
    output = module_at(root, layout["decoder"]).output
    out["hidden"] = first(output)[:, -scored:].clone()
    if plan.get("unembed", True):
        out["logits"] = unembed(root, layout, out["hidden"])
    if plan["inputs"].get("use_cache") and plan.get("cache") is None:
        out["cache"] = next(iter(caches_in(output).values()), None)
    return out


def _run_layers(root: Envoy, layout: Layout, plan: Pass) -> Reads:
    """Go through the layers that the pass needs, skipping those before its first row joins."""
    joins = plan.get("joins", {})
    first_layer = min(joins, default=0)
    last_layer = len(layout["layers"]) - 1 if plan["scored"] else max(layer for layer, _ in plan.get("actions", {}))
    n_rows = 0 if joins else len(plan.get("runs", ()))
    reads: Reads = {}
    placeholder = None  # what a skipped layer returns
    for index, layer in enumerate(layout["layers"][: last_layer + 1]):
        module = module_at(root, layer["path"])
        if index < first_layer and "reshapes" in layer:  # what lies between stages needs the right shapes
            if not layer["reshapes"]:
                module.skip(_as_output(layer, module.input))
            continue
        if index in plan.get("skipped", {}) and not layer.get("hands_on"):
            stored = plan["skipped"][index]
            output = in_own_shape(layer["sites"]["resid_post"], stored[to_device(plan["runs"], stored)], module.input)
            module.skip(_as_output(layer, output))
            continue
        if index < first_layer and "feeds" in layout.get("stack", ()) and "skipped" not in plan:
            # A tower's decoder may take this layer's output, and none is stored.
            _run_layer(root, layout, plan, index, reads, {"n_rows": 0, "mixing": [0], "answered": False})
            continue
        if index < first_layer:
            if (
                placeholder is None and plan["entry"] == "stack" and layer.get("hands_on")
            ):  # the first layer makes what the others pass along
                placeholder = module.output
                continue
            if placeholder is None:
                placeholder = _as_output(layer, module.input)
            module.skip(placeholder)
            continue
        n_rows += len(joins.get(index, ()))
        route: LayerRoute = {
            "n_rows": n_rows,
            "mixing": mixing_rows(plan, index, n_rows),
            "answered": answers_call(layout, plan, index),
        }
        if index in joins or plan.get("cache") is not None:
            _enter_layer(module, layer, index, plan, index > first_layer, route)
        _run_layer(root, layout, plan, index, reads, route)
    return reads


def _as_output(layer: Layer, residual: torch.Tensor) -> torch.Tensor | tuple[torch.Tensor | None, ...]:
    """Return a residual in the form in which the layer returns its own."""
    return (residual, *[None] * (layer["arity"] - 1)) if layer["arity"] else residual


def _enter_layer(module: Envoy, layer: Layer, index: int, plan: Pass, has_rows: bool, route: LayerRoute) -> None:
    """Hand a layer the rows that join there, and its part of the prefix's cache."""
    args, kwargs = module.inputs
    hidden = main_input(args, kwargs)
    if joining := plan.get("joins", {}).get(index):
        joined = torch.stack(joining)
        site = layer["sites"]["resid_pre"]
        if plan["entry"] == "stack" or "streams" in site:  # a stack's inputs have every row already
            joined = in_own_shape(site, joined, hidden)
        hidden = torch.cat([hidden, joined], int(site.get("streams") == 0)) if has_rows else joined
        if args:
            args = (hidden, *args[1:])
        else:
            kwargs = {**kwargs, next(iter(kwargs)): hidden}
    if plan.get("cache") is not None:
        if not any(is_cache(value) for value in (*args, *kwargs.values())):
            raise ValueError(f"layer {index} is not handed the cache")
        rows = plan["cache_rows"][: len(hidden)]
        if index in plan.get("held", {}):
            rows = rows[to_device(route["mixing"], rows)]
        cache = without_updates(plan["cache"]) if route["answered"] else for_layer(plan["cache"], index, rows)
        args = tuple(cache if is_cache(value) else value for value in args)
        kwargs = {name: cache if is_cache(value) else value for name, value in kwargs.items()}
    module.inputs = (args, kwargs)


def _run_layer(root: Envoy, layout: Layout, plan: Pass, index: int, reads: Reads, route: LayerRoute) -> None:
    """Go through a layer's sites in order. Each shortcut or attention edit is made ahead of the site it affects."""
    layer = layout["layers"][index]
    actions = plan.get("actions", {})
    edits = layout.get("edits", {})
    touched = [name for name in layer["sites"] if (index, name) in actions or (index, name) in edits]
    attention_edits = attention_edits_of(plan, index)
    holds_rows = index in plan.get("held", {})
    is_plain = touches_module(layout, plan, index)
    trims = bool(plan.get("trim")) and index == len(layout["layers"]) - 1 and not is_plain
    may_shorten_mlp = bool(layer["mlp"]) and not {"router", "experts"} & set(touched) and not is_plain
    gelu = layer.get("gelu") if plan.get("fuse") and may_shorten_mlp else None
    rule = layer.get("delta_rule") if plan.get("unpad") and not (attention_edits or is_plain) else None
    if not (touched or trims or gelu or rule or attention_edits or holds_rows or route["answered"]):
        return

    has_flat_site = any(layer["sites"][name].get("flat") for name in touched)
    batch_size = None
    if has_flat_site:
        batch_size = len(plan["inputs"]["input_ids"] if "stack" in layout else module_at(root, layer["path"]).input)
    end = plan.get("offset", 0) + n_tokens(plan["inputs"])
    frame = plan["inputs"].get(FRAME)
    # These three are each done once, ahead of the first site that calls for them.
    pending_weights = weights_at(layout, index)
    pending_narrowing = holds_rows
    pending_mlp = may_shorten_mlp and bool(trims or gelu)
    for name, site in layer["sites"].items():
        key = (index, name)
        if pending_narrowing and f"{site['path']}.".startswith(f"{layer['mixer']}."):
            narrow_mixer(root, layer, route["mixing"])
            pending_narrowing = False
        if rule and name == "heads":
            unpad_rule(root, rule, n_tokens(plan["inputs"]))
        if pending_weights and name in ("_mixing", "pattern"):  # these are formed from the scores
            weigh(root, site, pending_weights, frame, end)
            pending_weights = []
        if pending_mlp and name == "neurons" and name in touched:  # they have to keep all their positions
            _run_mlp(root, layer, 0, gelu)
            pending_mlp = False
        if pending_mlp and name in ("mlp_out", "resid_post"):
            _run_mlp(root, layer, plan["scored"] if trims else 0, gelu)
            pending_mlp = False
        if route["answered"] and name == "pattern":
            answer_call(root, layer, plan, index, route["mixing"], trims)
        elif attention_edits and name == EDITED_AT[layer["kind"]]:
            if site["at"] == "attention" and key not in actions:
                attend_unformed(root, site, attention_edits, end)
            else:
                attend(root, layer, attention_edits, end)

        if has_flat_site:
            site = {**site, "rows": batch_size}
        if site.get("padded"):
            site = {**site, "length": plan["inputs"][ARGUMENT + "input_ids"].shape[1]}
        site_actions = cast("list[SiteAction]", actions.get(key, ()))
        for action in site_actions:
            if action.get("early"):
                _act(root, site, key, action, plan, reads)
        if key in edits and name not in ("pattern", "features"):
            _make_edits(root, layout, plan, site, key, route["n_rows"])
        if holds_rows and name == "heads":
            widen_heads(root, layer, plan, index, route["mixing"], route["n_rows"])
        for action in site_actions:
            if not action.get("early"):
                _act(root, site, key, action, plan, reads)
        if trims and name == "heads" and site["at"] == "input" and can_hold(layer) and not layout["sandbox"]:
            projection = module_at(root, site["path"])
            untrim(projection, trim(projection, plan["scored"]))


def _make_edits(root: Envoy, layout: Layout, plan: Pass, site: ResolvedSite, key: SiteKey, n_rows: int) -> None:
    """Make a site's standing edits, and then those of the features that are written to it."""
    index, name = key
    frame = plan["inputs"].get(FRAME)
    end = plan.get("offset", 0) + n_tokens(plan["inputs"])
    # The rows that join here were stored with the edits made.
    n_joining = len(plan.get("joins", {}).get(index, ())) if name == "resid_pre" else 0
    target = handle(root, site)
    apply_edits(target[: len(target) - n_joining], edits_at(layout, key), frame, end)
    if not edits_features_at(layout, key):
        return
    site = {**layout["layers"][index]["sites"]["features"], "rows": site.get("rows")}
    features = edit_features(root, site, edits_at(layout, (index, "features")), frame, end, n_joining)
    if n_joining and (index, "features") in plan["stored"]:
        stored = plan["stored"][index, "features"][:, plan.get("offset", 0) :]
        features[-n_joining:] = stored[to_device(plan["runs"][n_rows - n_joining : n_rows], stored)]


def _run_mlp(root: Envoy, layer: Layer, kept_positions: int, gelu: str | None) -> None:
    """Run the MLP on its last `kept_positions` (0 for all), and with the GELU at the path `gelu` fused."""
    if kept_positions:
        mlp = module_at(root, layer["mlp"])
        dropped = trim(mlp, kept_positions)
    if gelu:
        fuse_gelu(module_at(root, gelu))
    if kept_positions:
        untrim(mlp, dropped)


def _act(root: Envoy, site: ResolvedSite, key: SiteKey, action: SiteAction, plan: Pass, reads: Reads) -> None:
    if action["op"] == "read":
        reads[action.get("as", key)] = action.get("keep", torch.clone)(peek(root, site))
    elif action["op"] == "rows":
        reads[action.get("as", key)] = action["keep"](unformed(root, site))
    elif action["op"] == "keep":
        reads[action.get("as", key)] = handle(root, site).requires_grad_(True)
    elif action["op"] == "copy" or action["op"] == "add":
        _write(by_token(key[1], handle(root, site), n_tokens(plan["inputs"])), action, plan.get("offset", 0))
    else:
        _edit(handle(root, site), action, plan)


def _edit(target: torch.Tensor, action: SiteAction, plan: Pass) -> None:
    """Change a site's value in place. For "touch" it is enough that the value was handed out."""
    offset = plan.get("offset", 0)
    if action["op"] == "call":
        action["function"](target)
    elif action["op"] == "edit":
        apply_edits(target[action["row"]][None], [action["edit"]], None, offset + target.shape[1])
    elif action["op"] == "disturb":
        target.neg_().add_(torch.linspace(-1, 1, target.shape[-1] + 1)[1:].to(target))


def _write(target: torch.Tensor, action: WriteAction, offset: int) -> None:
    """Copy or add the action's value into those of its positions that the pass has. It starts at `offset`."""
    index = action.get("index")
    shift = action.get("shift", 0)
    for wanted_start, wanted_end in action["ranges"]:
        start = max(wanted_start, offset)
        end = min(wanted_end, offset + target.shape[1])
        if start >= end:
            continue
        in_pass = slice(start - offset, end - offset)
        in_value = slice(start + shift, end + shift)
        if index is None:
            part, value = target[action["row"], in_pass], action["value"][in_value]
        else:
            part, value = target[action["row"], in_pass, index], action["value"][in_value, index]
        value = value[..., -part.shape[-1] :] if part.ndim > 1 else value  # a sliding window has dropped the first keys
        if action["op"] == "copy":
            part.copy_(value)
        else:
            part.add_(value)
