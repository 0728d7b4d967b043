"""A TransformerLens model, a `HookedTransformer` or a `TransformerBridge`, as a white-box model."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Any

import torch
from jaxtyping import Float, Int
from nnsight import Envoy
from torch import Tensor

from mechdx.core.errors import MechdxError
from mechdx.core.loading import LoadOptions
from mechdx.core.specs import ModelSpec
from mechdx.engine.examples import TEXT
from mechdx.engine.graph import Spec
from mechdx.engine.graph.sweep import difference
from mechdx.engine.graph.verdicts import compare
from mechdx.engine.model import WhiteBoxModel, evaluating

from . import hub
from .backend import is_lens
from .lens_convert import to_lens
from .lens_shell import HookedShell, attention_sites, hooked_layout
from .transformers_model import check_live, describe_module, obtain

_REFERENCE_TOKENS = 96
_ONLY_ITSELF = (
    "This TransformerLens model was handed in without the transformers model that it came from. The checks compare "
    "with its own forward pass, so they cannot see a fault in its conversion. If its weights were centred or folded, "
    "raw logits and activations differ from the original's by constants; margins and probabilities do not."
)

Logits = Float[Tensor, "1 position vocab"]


class LensModel(WhiteBoxModel):
    def __init__(self, *, lens: Any, reference: tuple[Tensor, Tensor] | None, **parts: Any) -> None:
        """`reference` is some token ids and the transformers model's logits for them, taken before it was let go."""
        WhiteBoxModel.__init__(self, backend="transformer_lens", **parts)
        self.lens, self._reference = lens, reference
        self.caveats = (_ONLY_ITSELF,) if reference is None else ()

    def describe(self) -> dict[str, Any]:
        return WhiteBoxModel.describe(self) | {"runtime": type(self.lens).__name__}

    def vouch(self, probe: Spec, tolerance: float) -> dict[str, Spec]:
        ids = probe["input_ids"] if self._reference is None else self._reference[0]
        ids, subject = ids.to(self.module.device), "the path through TransformerLens"
        with torch.no_grad(), self.in_use(), evaluating(self.lens):
            ours = _final(self.module(input_ids=ids, use_cache=False).logits)
            if self._reference is None:
                own = _final(self.lens(ids, attention_mask=torch.ones_like(ids)))
                name, verdict = (
                    "own forward",
                    compare(difference(ours, own), tolerance, subject, "the model's own logits"),
                )
            else:
                gap = difference(ours, self._reference[1])
                name, verdict = "transformers", compare(gap, tolerance, subject, "the transformers model's logits")
        return {name: {**verdict, "tolerance": tolerance}, **WhiteBoxModel.vouch(self, probe, tolerance)}


def load_lens(model: Any, options: LoadOptions, spec: ModelSpec | None) -> LensModel:
    reference = None
    if is_lens(model):
        options.refuse_others("a TransformerLens model", "device", "dtype", "tokenizer", "chat", "thinking")
        lens = model._module if isinstance(model, Envoy) else model
        name, given = lens.cfg.model_name, lens.tokenizer if options.tokenizer is None else options.tokenizer
        if given is None:
            raise MechdxError("The TransformerLens model has no tokenizer. Pass one as `tokenizer`.")
        preprocessor = hub.own_preprocessor(given, name, None, options)
        if options.tokenizer is None:
            _without_added_start(preprocessor, options)
        end = getattr(preprocessor, "tokenizer", preprocessor).eos_token_id
    else:
        module, name, preprocessor = obtain(model, options, spec)
        tokenizer, end = getattr(preprocessor, "tokenizer", preprocessor), module.generation_config.eos_token_id
        reference = _reference(module, tokenizer)
        with hub.quiet():
            lens = to_lens(module, tokenizer, ours=isinstance(model, str | os.PathLike))
    if hasattr(lens, "original_model"):
        module, layout = lens.original_model, None
    else:
        module = HookedShell(lens, end)
        layout, preprocessor = hooked_layout(module, lens.cfg), getattr(preprocessor, "tokenizer", preprocessor)
    if reference is None:
        check_live(name, module, options)
    parts = describe_module(module, name, preprocessor, options, spec, layout)
    if layout is None:
        _add_hook_points(parts["layout"], module)
    return LensModel(lens=lens, reference=reference, **parts)


def _without_added_start(tokenizer: Any, options: LoadOptions) -> None:
    """TransformerLens makes every tokenizer add a start token. A text is to mean the same on every backend."""
    with suppress(MechdxError), hub.quiet():
        original = hub.own_preprocessor(None, tokenizer.name_or_path, None, options)
        if original("a")["input_ids"] == tokenizer("a")["input_ids"][1:]:
            tokenizer.add_bos_token = False


def _reference(module: Any, tokenizer: Any) -> tuple[Int[Tensor, "1 position"], Logits]:
    context = getattr(module.config.get_text_config(decoder=True), "max_position_embeddings", None)
    length = min(_REFERENCE_TOKENS, context or _REFERENCE_TOKENS)
    ids = torch.tensor([(tokenizer.encode(TEXT, add_special_tokens=False) * length)[:length]])
    with torch.no_grad(), evaluating(module):
        return ids, _final(module(input_ids=ids.to(module.device), use_cache=False).logits)


def _final(logits: Logits) -> Logits:
    return logits[:, -4:].float().cpu()


def _add_hook_points(layout: Spec, module: Any) -> None:
    """A bridge is the transformers model with parts replaced, so probing finds all but what is inside attention."""
    paths = {part: path for path, part in module.named_modules()}
    layout["head_weights"] = {"weight": "weight", "bias": "bias", "transposed": False}
    shared = getattr(module.config.get_text_config(decoder=True), "num_key_value_heads", None)
    for layer in layout["layers"]:
        attention = module.get_submodule(layer["mixer"] or "")
        if "heads" not in layer["sites"] or not all(hasattr(attention, name) for name in ("hook_pattern", *"qkv")):
            continue
        hooks = {name: paths[getattr(attention, name).hook_out] for name in "qkv"}
        rotated = hasattr(attention, "hook_rot_q")
        found, heads = attention_sites(paths[attention], hooks["v"], rotated), layer["sites"]["heads"]["heads"]
        found["v"]["heads"] = shared or heads
        for name, count in (("q", heads), ("k", shared or heads)):
            found[name] |= {"transposed": True} if rotated else {"path": hooks[name], "heads": count}
        ordered, at = list(layer["sites"].items()), list(layer["sites"]).index("heads")
        ordered[at:at] = [(name, {"name": name, **site}) for name, site in found.items()]
        layer["sites"] = dict(ordered)
        roles = {paths[getattr(attention, name)]: {"role": name} for name in "qkv"}
        for inlet in layer["branches"].get("mixer", {}).get("inlets", ()):
            layer["sites"][inlet] |= roles.get(layer["sites"][inlet]["path"], {})
