"""Patching any stack with plain torch hooks, at modules that are named by hand. It shares no code with the package."""

from contextlib import ExitStack

import torch
import transformers as tf

Modules = dict[str, tuple[str, str]]
"""For a standard name: its module's path, with {} for the layer, and "input" or "output"."""


def _within(layers, **names):
    placed = {name: (f"{layers}.{{}}.{path}", side) for name, (path, side) in names.items()}
    return {"resid_pre": (f"{layers}.{{}}", "input"), "resid_post": (f"{layers}.{{}}", "output"), **placed}


def _sublayers(attention, mlp, cross=None):
    """Return the names on both sides of each sublayer's last projection."""
    names = {"heads": (attention, "input"), "attn_out": (attention, "output")}
    names |= {"neurons": (mlp, "input"), "mlp_out": (mlp, "output")}
    return names | ({"cross_heads": (cross, "input"), "cross_attn_out": (cross, "output")} if cross else {})


def bert_modules(layers):
    inlets = {name[0]: (f"attention.self.{name}", "output") for name in ("query", "key", "value")}
    return _within(layers, **inlets, **_sublayers("attention.output.dense", "output.dense"))


def vit_modules(layers, projection="self_attn.out_proj"):
    inlets = {name: (f"{projection.partition('.')[0]}.{name}_proj", "output") for name in "qkv"}
    return _within(layers, **inlets, **_sublayers(projection, "mlp.fc2"))


def bart_modules(layers):
    return _within(layers, **_sublayers("self_attn.out_proj", "fc2", "decoder" in layers and "encoder_attn.out_proj"))


def t5_modules(side):
    cross = side == "decoder" and "layer.1.EncDecAttention.o"
    mlp = f"layer.{2 if cross else 1}.DenseReluDense.wo"
    return _within(f"{side}.block", **_sublayers("layer.0.SelfAttention.o", mlp, cross))


def patched_logits(twin, place, layer, clean, corrupted, positions=slice(None), unit=slice(None), n_units=1):
    """Return the corrupted run's logits, with one site restored from the clean run. Tiles' positions run on."""
    path, side = place
    module, kept = twin.get_submodule(path.format(layer)), []

    def swap(value):
        parts = value.clone().reshape(-1, n_units, value.shape[-1] // n_units)
        if kept:
            parts[positions, unit] = kept[0][positions, unit]
        kept.append(parts.clone())
        return parts.reshape(value.shape)

    def before(_, args, kwargs):
        if args:
            return (swap(args[0]), *args[1:]), kwargs
        name = next(iter(kwargs))
        return args, kwargs | {name: swap(kwargs[name])}

    def after(_, args, out):
        return swap(out) if isinstance(out, torch.Tensor) else (swap(out[0]), *out[1:])

    if side == "input":
        hook = module.register_forward_pre_hook(before, with_kwargs=True)
    else:
        hook = module.register_forward_hook(after)
    with torch.no_grad(), hook:
        twin(**clean)
        return twin(**corrupted).logits


def run_hooked(twin, arguments, changes):
    """Return the logits with a function applied at each (place, layer). One that returns None changes nothing."""

    def before(change):
        return lambda _, args: None if (new := change(args[0])) is None else (new, *args[1:])

    def after(change):
        def hook(_, args, out):
            new = change(out if isinstance(out, torch.Tensor) else out[0])
            return new if new is None or isinstance(out, torch.Tensor) else (new, *out[1:])

        return hook

    with ExitStack() as hooks:
        for ((path, side), layer), change in changes.items():
            module = twin.get_submodule(path.format(layer))
            register = module.register_forward_pre_hook if side == "input" else module.register_forward_hook
            hooks.enter_context(register((before if side == "input" else after)(change)))
        return twin(**arguments).logits


def values_at(twin, arguments, sites):
    """Return the values at some (place, layer)s, and the logits, all in one graph of gradients."""
    values = {}
    logits = run_hooked(
        twin, arguments, {site: lambda value, site=site: values.update({site: value}) for site in sites}
    )
    return [values[site] for site in sites], logits


def eager(module):
    """Return the model, set to form its attention weights."""
    for part in module.modules():
        if isinstance(part, tf.PreTrainedModel):
            part.config._attn_implementation = "eager"
    return module


def logits_with_cell_restored(twin, path, side, sides, n_class_tokens, grid, cell):
    """Return the corrupted run's logits in a model of stages. `cell` is a (row, column), or None for a class token."""
    kept = []

    def part(value):
        if cell is None:
            return value[:, :n_class_tokens]
        if n_class_tokens is not None:
            scale = round(((value.shape[1] - n_class_tokens) / grid[0] / grid[1]) ** 0.5)
            value = value[:, n_class_tokens:].unflatten(1, (grid[0] * scale, -1)).permute(0, 3, 1, 2)
        return value.chunk(grid[0], 2)[cell[0]].chunk(grid[1], 3)[cell[1]]

    def swap(value):
        kept.append(value.clone())
        part(kept[-1]).copy_(part(kept[0]))
        return kept[-1].clone()

    module = twin.get_submodule(path)
    if side == "resid_pre":
        hook = module.register_forward_pre_hook(lambda _, args: (swap(args[0]), *args[1:]))
    else:
        hook = module.register_forward_hook(
            lambda _, args, out: (swap(out[0]), *out[1:]) if isinstance(out, tuple) else swap(out)
        )
    with torch.no_grad(), hook:
        twin(**sides[0])
        return twin(**sides[1]).logits[0]
