"""Every kind of site by plain torch hooks and a hand-written attention. It shares no code with mechdx."""

from contextlib import ExitStack

import torch
import transformers as tf
from transformers.masking_utils import eager_mask

from tests.support import oracle

_CHANGES = {}


def _attention(module, query, key, value, attention_mask, scaling=None, **_):
    def changed(name, tensor):  # by token
        return _CHANGES.get((module.layer_idx, name), lambda x: x)(tensor.transpose(1, 2).clone()).transpose(1, 2)

    query, key, value = changed("q", query), changed("k", key), changed("v", value)
    key, value = (one.repeat_interleave(query.shape[1] // one.shape[1], 1) for one in (key, value))
    scores = query @ key.mT * (scaling or query.shape[-1] ** -0.5) + attention_mask
    return (changed("pattern", scores.softmax(-1)) @ value).transpose(1, 2).contiguous(), None


tf.AttentionInterface.register("by_hand", _attention)
tf.AttentionMaskInterface.register("by_hand", eager_mask)


def _on_input(module, change):
    return module.register_forward_pre_hook(lambda _, args: (change(args[0].clone()), *args[1:]))


def _on_experts(experts, change):
    def mixed(module, args, _):
        tokens, chosen, weights = args
        dense = change(torch.zeros(len(tokens), module.num_experts).scatter(1, chosen, weights)[None])[0]
        gate, up = torch.einsum("td,efd->tef", tokens, module.gate_up_proj).chunk(2, -1)
        return torch.einsum("tef,edf,te->td", module.act_fn(gate) * up, module.down_proj, dense)

    return experts.register_forward_hook(mixed)


def _on_router(gate, change):
    def routed(module, _, out):
        logits = change(out[0].clone()[None])[0]
        weights, chosen = logits.softmax(-1).topk(module.top_k)
        return logits, weights / weights.sum(-1, keepdim=True), chosen

    return gate.register_forward_hook(routed)


def _hook(model, index, name, change):
    layer = oracle.layers_of(model)[index]
    if name == "heads":
        return oracle.hook(model, index, "head", change)
    if name in ("resid_pre", "resid_post", "attn_out", "mlp_out"):
        return oracle.hook(model, index, name, lambda x: change(x[:, :, 0])[:, :, None])
    if name == "resid_mid":  # in place, since the skip connection holds the same tensor
        norm = layer.ln_2 if hasattr(layer, "ln_2") else layer.post_attention_layernorm
        return norm.register_forward_pre_hook(lambda _, args: (args[0].copy_(change(args[0].clone())),))
    if name == "neurons":
        return _on_input(layer.mlp.c_proj if hasattr(layer.mlp, "c_proj") else layer.mlp.down_proj, change)
    if name in ("router", "experts"):
        return _on_router(layer.mlp.gate, change) if name == "router" else _on_experts(layer.mlp.experts, change)
    path, _, side = name.rpartition(".")
    if side == "input":
        return _on_input(layer.get_submodule(path), change)
    return layer.get_submodule(path).register_forward_hook(lambda _, args, out: change(out.clone()))


def final_logits(model, ids, changes):
    """The last position's logits. `changes` maps (layer, name) to a function of the value as [1, position, ...]."""
    model.set_attn_implementation("by_hand")
    with ExitStack() as stack:
        stack.callback(model.set_attn_implementation, "sdpa")
        stack.callback(_CHANGES.clear)
        for (index, name), change in changes.items():
            if name in ("q", "k", "v", "pattern"):
                _CHANGES[index, name] = change
            else:
                stack.enter_context(_hook(model, index, name, change))
        return model(input_ids=torch.tensor([ids]), use_cache=False).logits[0, -1]


@torch.no_grad()
def value_at(model, ids, site):
    kept = []
    final_logits(model, ids, {site: lambda x: kept.append(x.clone()) or x})
    return kept[0][0]


@torch.no_grad()
def patched_logits(model, ids, site, donor, positions=slice(None), unit=None):
    """The last position's logits with `donor`, as [position, ...], written over part of a site."""
    part = (positions,) if unit is None else (positions, unit)

    def write(x):
        x[0][part] = donor.expand_as(x[0])[part]
        return x

    return final_logits(model, ids, {site: write})


def gradient_at(model, ids, site, score):
    """The gradient of `score(logits)` by a site's value, as [position, ...]."""
    nudge = torch.zeros_like(value_at(model, ids, site), requires_grad=True)
    (gradient,) = torch.autograd.grad(score(final_logits(model, ids, {site: lambda x: x + nudge})), nudge)
    return gradient
