"""Finds a transformers model's parts from its structure. It reads no weights, and proves nothing: the checks do."""

import inspect
import re
from typing import Any

from torch import nn

from mechdx.core.errors import MechdxError

Spec = dict[str, Any]

_MIXER = re.compile(r"(self_|linear_)?(attn|attention)|mixer")
_MLP = re.compile(r"mlp|ffn|feed_forward|block_sparse_moe")
_PROJECTIONS = ("o_proj", "out_proj", "c_proj", "dense", "wo")
_HEAD_COUNTS = ("num_v_heads", "num_heads", "num_attention_heads")
_FINAL_NORM = re.compile(r"norm|ln_f")


def find_layout(root: Any) -> Spec:
    """The layout of an nnsight model, in the form that `mechdx.engine.graph` describes."""
    model = root._module
    config = model.config.get_text_config(decoder=True)
    paths = {module: path for path, module in model.named_modules()}
    head, embed = model.get_output_embeddings(), model.get_input_embeddings()
    stack = _find_stack(model, paths, embed, config)
    if head is None or stack is None:
        lacking = "output head" if head is None else "list of decoder layers"
        raise MechdxError(f"{type(model).__name__} has no {lacking}. Pass a causal language model with its head.")
    decoder_path = paths[stack].rpartition(".")[0]
    decoder = model.get_submodule(decoder_path)
    norms = [paths[child] for name, child in decoder.named_children() if _FINAL_NORM.search(name)]
    accepted = inspect.signature(type(model).forward).parameters
    return {
        "decoder": decoder_path,
        "decoder_args": list(inspect.signature(type(decoder).forward).parameters)[1:],
        "embed": paths[embed],
        "final_norm": norms[-1] if norms else None,
        "head": paths[head],
        "scale": (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1),
        "softcap": getattr(config, "final_logit_softcapping", None),
        "keeps_logits": "logits_to_keep" in accepted,
        "takes_positions": "position_ids" in accepted,
        "width": config.hidden_size,
        "vocabulary": embed.num_embeddings,
        "layers": [_layer(root, paths, layer, config) for layer in stack],
    }


def _find_stack(model: nn.Module, paths: dict[nn.Module, str], embed: nn.Module, config: Any) -> Any:
    """The list of as many layers as the text config has that lies nearest the token embedding, not a tower's."""
    depth, home = getattr(config, "num_hidden_layers", None), paths[embed].split(".")
    stacks = [module for module in model.modules() if isinstance(module, nn.ModuleList) and len(module) == depth]

    def nearness(stack: nn.Module) -> tuple[int, int]:
        steps = paths[stack].split(".")
        return next((i for i, (a, b) in enumerate(zip(steps, home, strict=False)) if a != b), 0), -len(steps)

    return max(stacks, key=nearness, default=None)


def _layer(root: Any, paths: dict[nn.Module, str], layer: nn.Module, config: Any) -> Spec:
    mixer = next((child for name, child in layer.named_children() if _MIXER.fullmatch(name)), None)
    mlp = next((child for name, child in layer.named_children() if _MLP.fullmatch(name)), None)
    sites: dict[str, Spec] = {"resid_pre": {"path": paths[layer], "at": "input"}}
    kind = "none"
    if mixer is not None:
        calls = [name for name in root.get(paths[mixer]).source.names if name.startswith("attention_interface")]
        kind = "linear" if hasattr(mixer, "conv1d") else "softmax"
        if calls:
            sites["pattern"] = {"path": paths[mixer], "at": "attention", "op": calls[-1]}
        projection = next((getattr(mixer, name) for name in _PROJECTIONS if hasattr(mixer, name)), None)
        heads = next((n for owner in (mixer, config) for name in _HEAD_COUNTS if (n := getattr(owner, name, 0))), 0)
        if projection is not None and heads:
            sites["heads"] = {"path": paths[projection], "at": "input", "heads": heads}
        sites["attn_out"] = {"path": paths[mixer], "at": "output"}
    if mlp is not None:
        sites["mlp_out"] = {"path": paths[mlp], "at": "output"}
    sites["resid_post"] = {"path": paths[layer], "at": "output"}
    return {
        "path": paths[layer],
        "kind": kind,
        "mixer": None if mixer is None else paths[mixer],
        "mlp": None if mlp is None else paths[mlp],
        "sites": {name: {"name": name, **site} for name, site in sites.items()},
    }
