"""Dictionaries on disk, read into SAELens's objects.

SAELens reads its own folders and sparsify's. Gemma Scope and Qwen-Scope it reads only from the hub, and sparsify's
transcoders not at all, so for those this module hands it the configuration and the weights.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from mechdx.core.errors import MechdxError, first_line
from mechdx.core.formatting import abridged_list

Converted = tuple[dict[str, Any], dict[str, Tensor]]
"""A configuration and weights, as SAELens's loaders return them."""

_WEIGHT_FILES = ("sae_weights.safetensors", "sae.safetensors", "params.npz", "params.safetensors", "*.pt")
_GEMMA_HOOKS = {"res": "hook_resid_post", "mlp": "hook_mlp_out", "att": "attn.hook_z"}
_GEMMA_2_HOOKS = {"resid_post": "hook_resid_post", "mlp_out": "hook_mlp_out", "attn_out": "attn.hook_z"}


def read_folder(path: Path, k: int | None) -> Any:
    """Return the dictionary in a folder, or the one that a file belongs to, in float32 on the CPU."""
    from sae_lens import SAE
    from sae_lens.loading.pretrained_sae_loaders import sae_lens_disk_loader

    file = _weights_file(path.absolute())
    converters: dict[str, Callable[[Path], Converted]] = {
        "sae_weights.safetensors": lambda file: sae_lens_disk_loader(file.parent, "cpu", {"dtype": "float32"}),
        "sae.safetensors": _sparsify,
        "params.npz": _gemma_scope,
        "params.safetensors": _gemma_scope_2,
    }
    convert = converters.get(file.name, partial(_qwen_scope, k))
    try:
        return SAE.load_from_disk(file, dtype="float32", converter=lambda *_, **__: convert(file))
    except MechdxError:
        raise
    except Exception as error:  # each library has its own for a damaged file
        raise MechdxError(f"Cannot read the dictionary in {file.parent} ({first_line(error)}).") from error


def _weights_file(path: Path) -> Path:
    """Return the one file of weights that a path means."""
    if path.is_file() and any(map(path.match, _WEIGHT_FILES)):
        return path
    folder = path.parent if path.name in ("cfg.json", "config.json") else path
    for depth in ("", "*/", "*/*/", "*/*/*/", "*/*/*/*/"):
        found = next(filter(None, (sorted(folder.glob(depth + name)) for name in _WEIGHT_FILES)), [])
        if len(found) == 1:
            return found[0]
        if found:
            names = [str((file if file.suffix == ".pt" else file.parent).relative_to(folder)) for file in found]
            raise MechdxError(f"{folder} holds several dictionaries. Give one as `sae_id`: {abridged_list(names)}.")
    raise MechdxError(
        f"{path} holds no dictionary. mechdx looks for SAELens's sae_weights.safetensors, sparsify's sae.safetensors, "
        "Gemma Scope's params.npz or params.safetensors, and Qwen-Scope's layerN.sae.pt."
    )


def _sparsify(file: Path) -> Converted:
    """Read a folder that is named after a module, whose output an autoencoder reads and whose input a transcoder."""
    from sae_lens.loading.pretrained_sae_loaders import sparsify_disk_loader

    module = file.parent.name
    config, training = _json(file.with_name("cfg.json")), _json(file.parent.with_name("config.json"))
    is_transcoder = bool(config.get("transcode") or training.get("transcode") or config.get("skip_connection"))
    if not is_transcoder and re.fullmatch(r"embed_tokens|layers[._]\d+(\.(mlp|attn|self_attn|attention))?", module):
        read: Converted = sparsify_disk_loader(file.parent, "cpu", {"dtype": "float32", "prepend_bos": None})
        return read
    if config.get("activation", "topk") != "topk" or config.get("signed"):
        raise MechdxError(f"Of sparsify's activations only plain top-k can be read, and {file.parent} has another.")
    stored = load_file(file)
    weights = {"W_enc": stored["encoder.weight"].T, "b_enc": stored["encoder.bias"]}
    weights |= {name: stored[name] for name in ("W_dec", "b_dec", "W_skip") if name in stored}
    settings = {"k": config["k"], "apply_b_dec_to_input": not is_transcoder}
    metadata = {"model_name": training.get("model")}
    if re.search(r"[._]\d", module) and is_transcoder:
        metadata |= {"hook_name": f"{module}.input", "hook_name_out": f"{module}.output"}
    elif re.search(r"[._]\d", module):
        metadata["hook_name"] = module
    return _converted("topk", is_transcoder, weights, settings, metadata)


def _gemma_scope(file: Path) -> Converted:
    """Read a file whose path is as published: gemma-scope-2b-pt-res/layer_20/width_16k/average_l0_71/params.npz."""
    with np.load(file, allow_pickle=False) as arrays:
        weights = {re.sub("^w_", "W_", name): torch.from_numpy(arrays[name]) for name in arrays}
    layer = _last(r"layer_(\d+)", file)
    kind = _last(r"gemma-scope-[^/]*?-(res|mlp|att|transcoders)\b", file)
    metadata: dict[str, Any] = {"prepend_bos": True}
    if layer and kind == "transcoders":
        metadata |= {
            "hook_name": f"blocks.{layer}.ln2.hook_normalized",
            "hook_name_out": f"blocks.{layer}.hook_mlp_out",
        }
    elif layer and kind:
        metadata["hook_name"] = f"blocks.{layer}.{_GEMMA_HOOKS[kind]}"
    return _converted("jumprelu", kind == "transcoders", weights, {}, metadata)


def _gemma_scope_2(file: Path) -> Converted:
    """Read a file whose path is as published, resid_post/layer_12_width_16k_l0_medium, or whose config names hooks."""
    names = {"w_enc": "W_enc", "w_dec": "W_dec", "affine_skip_connection": "W_skip"}
    weights = {names.get(name, name): weight for name, weight in load_file(file).items()}
    if "W_skip" in weights:
        weights["W_skip"] = weights["W_skip"].T
    config = _json(file.with_name("config.json"))
    layer = _last(r"layer_(\d+)", file)
    kind = _last(r"/(resid_post|mlp_out|attn_out|transcoder)(?:_all)?/layer_", file)
    hooks = config.get("hf_hook_point_in"), config.get("hf_hook_point_out")
    if layer and kind == "transcoder":
        hooks = f"blocks.{layer}.mlp.hook_in", f"blocks.{layer}.hook_mlp_out"
    elif layer and kind:
        hooks = f"blocks.{layer}.{_GEMMA_2_HOOKS[kind]}", None
    metadata = {"hook_name": hooks[0], "hook_name_out": hooks[1], "model_name": config.get("model_name")}
    is_transcoder = hooks[1] not in (None, hooks[0]) or "W_skip" in weights
    return _converted("jumprelu", is_transcoder, weights, {}, metadata | {"prepend_bos": True})


def _qwen_scope(k: int | None, file: Path) -> Converted:
    """Read a file whose path is as published: SAE-Res-Qwen3-8B-Base-W64K-L0_50/layer12.sae.pt. No code in it is run."""
    try:
        stored = torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:
        raise MechdxError(
            f"{file} is damaged, or holds more than tensors. Such a pickle could run code, so it is not opened."
        ) from error
    if not isinstance(stored, dict) or stored.keys() != {"W_enc", "b_enc", "W_dec", "b_dec"}:
        raise MechdxError(f"{file} is no Qwen-Scope file, which holds W_enc, b_enc, W_dec and b_dec alone.")
    k = k or int(_last(r"L0_(\d+)", file) or 0)
    if not k:
        raise MechdxError(f"{file} does not say how many features are active, nor does its path. Give that as `k`.")
    weights = {**stored, "W_enc": stored["W_enc"].T, "W_dec": stored["W_dec"].T}
    layer = re.match(r"layer(\d+)\.", file.name)
    metadata = {"hook_name": layer and f"blocks.{layer[1]}.hook_resid_post"}
    return _converted("topk", False, weights, {"k": k}, metadata)


def _converted(
    activation: str, is_transcoder: bool, weights: dict[str, Tensor], settings: dict[str, Any], metadata: dict[str, Any]
) -> Converted:
    """Return weights that have SAELens's names and shapes, with the configuration that they imply."""
    import sae_lens

    d_in, n_features = weights["W_enc"].shape
    config = {"architecture": activation, "d_in": d_in, "d_sae": n_features, "apply_b_dec_to_input": False, **settings}
    if is_transcoder:
        skip = "_skip" if "W_skip" in weights else ""
        config |= {"architecture": f"{activation}{skip}_transcoder", "d_out": weights["W_dec"].shape[1]}
    config |= {"dtype": "float32", "device": "cpu", "metadata": {**metadata, "sae_lens_version": sae_lens.__version__}}
    return config, {name: weight.detach().float() for name, weight in weights.items()}


def _json(file: Path) -> dict[str, Any]:
    return json.loads(file.read_bytes()) if file.is_file() else {}


def _last(pattern: str, file: Path) -> str | None:
    """Return what a pattern's group matches nearest to the end of a path."""
    return next(reversed(re.findall(pattern, file.as_posix())), None)
