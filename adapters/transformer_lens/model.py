"""A TransformerLens model, a `HookedTransformer` or a `TransformerBridge`, as a white-box model."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from mechdx.core.errors import MechdxError
from mechdx.engine.base import evaluating
from mechdx.engine.live import Live, Opened, fingerprint
from mechdx.engine.model import WhiteBoxModel
from mechdx.engine.user_code import user_code
from mechdx.engine.worker.sweep.run import difference
from mechdx.engine.worker.types import Layer, Layout, ModelInputs, ResolvedSite, Verdict
from mechdx.engine.worker.verdicts import compare
from mechdx.models.catalog import ModelSpec
from mechdx.models.loading import LoadOptions

from .. import hub
from ..backend import is_lens
from ..conversion import compared_part, last_logits, reference_ids
from ..tasks import require_decoder_only
from ..transformers_model import ModelParts, check_live, describe_module, obtain_model, open_module
from ..wrappers import has_activated_lora, unwrap, without_envoy
from .convert import to_lens
from .shell import HookedShell, attention_sites, hooked_layout

_NO_REFERENCE_CAVEAT = (
    "This TransformerLens model was handed in without the transformers model that it came from. The checks compare "
    "with its own forward pass, so they cannot see a fault in its conversion. If its weights were centred or folded, "
    "raw logits and activations differ from the original's by constants; margins and probabilities do not."
)

EndTokens = int | list[int] | None


class LensModel(WhiteBoxModel):
    """A white-box model that runs through TransformerLens."""

    def __init__(self, **parts: Any) -> None:
        WhiteBoxModel.__init__(self, backend="transformer_lens", **parts)
        self.caveats = (_NO_REFERENCE_CAVEAT,) if self.live.opened.reference is None else ()

    @property
    def lens(self) -> Any:
        """The TransformerLens model."""
        return self.live.opened.lens

    def describe(self) -> dict[str, Any]:
        return WhiteBoxModel.describe(self) | {"runtime": type(self.lens).__name__}

    def check_forward(self, probe: ModelInputs, tolerance: float) -> dict[str, Verdict]:
        """Also compare the path through TransformerLens with the original model, or else with its own forward."""
        reference = self.live.opened.reference
        subject = "the path through TransformerLens"
        ids = (probe["input_ids"] if reference is None else reference[0]).to(self.module.device)
        with torch.no_grad(), self.in_use(), evaluating(self.lens):
            logits = last_logits(self.module, ids)
            if reference is None:
                name = "own forward"
                expected = compared_part(self.lens(ids, attention_mask=torch.ones_like(ids)))
                verdict = compare(difference(logits, expected), tolerance, subject, "the model's own logits")
            else:
                name = "transformers"
                _, expected = reference
                verdict = compare(difference(logits, expected), tolerance, subject, "the transformers model's logits")
                if not verdict["passed"]:
                    verdict["advice"] = "Leave `backend` out; or if you changed `model.lens`, pass that to `load`"
        return {name: {**verdict, "tolerance": tolerance}, **WhiteBoxModel.check_forward(self, probe, tolerance)}


def load_lens(model: Any, options: LoadOptions, spec: ModelSpec | None) -> LensModel:
    """Return a white-box model of a TransformerLens model, or of a transformers model that is converted to one."""
    if not is_lens(model):
        return _load_converted(model, options, spec)
    options.refuse_others("a TransformerLens model", "device", "dtype", "tokenizer", "chat", "thinking")
    lens = without_envoy(model)
    name = lens.cfg.model_name
    given = lens.tokenizer if options.tokenizer is None else options.tokenizer
    if given is None:
        raise MechdxError("The TransformerLens model has no tokenizer. Pass one as `tokenizer`.")
    preprocessor = hub.own_preprocessor(given, name, None, options)
    if options.tokenizer is None:
        _drop_added_start_token(preprocessor, options)
    end_tokens = getattr(preprocessor, "tokenizer", preprocessor).eos_token_id
    check_live(_module_of(lens, end_tokens), options)
    parts = _describe(lens, end_tokens, name, preprocessor, options, spec)
    return LensModel(
        live=Live(lambda root: _open(without_envoy(model), root, end_tokens, parts, options), [model]), **parts
    )


def _load_converted(model: Any, options: LoadOptions, spec: ModelSpec | None) -> LensModel:
    """Load a transformers model through TransformerLens. One that the user holds is converted again when it changes."""
    held, name, preprocessor = obtain_model(model, options, spec)
    require_decoder_only(name, unwrap(held)[0].config, "TransformerLens")
    ours = isinstance(model, str | os.PathLike)
    tokenizer = getattr(preprocessor, "tokenizer", preprocessor)
    end_tokens = unwrap(held)[0].generation_config.eos_token_id
    lens, reference = _convert(held, tokenizer, ours)
    parts = _describe(lens, end_tokens, name, preprocessor, options, spec)
    original = None if ours else held  # a model that we loaded cannot change, so its memory is let go
    converted_at = None if ours else fingerprint([held])

    def open_lens(root: Any) -> Opened:
        nonlocal lens, reference, converted_at
        if original is not None and fingerprint([original]) != converted_at:
            lens, reference = _convert(original, tokenizer, ours)
            converted_at = fingerprint([original])
        return replace(_open(lens, root, end_tokens, parts, options), reference=reference)

    return LensModel(live=Live(open_lens, [lens if ours else held]), **parts)


def _convert(held: Any, tokenizer: Any, ours: bool) -> tuple[Any, tuple[Tensor, Tensor]]:
    """Return the TransformerLens model, and the token ids and logits that it has to reproduce."""
    module, _ = unwrap(held)
    if has_activated_lora(module) or any(map(user_code, without_envoy(held).modules())):
        raise MechdxError(
            "The model has an Activated LoRA, or a hook or `forward` of your own, which a conversion to "
            "TransformerLens would lose. Leave `backend` out."
        )
    ids = reference_ids(module.config, tokenizer)
    reference = ids, last_logits(module, ids)
    with hub.quiet():
        return to_lens(module, tokenizer, ours=ours), reference


def _module_of(lens: Any, end_tokens: EndTokens) -> Any:
    """Return the TransformerLens model as a module that is called like a transformers model."""
    return lens.original_model if hasattr(lens, "original_model") else HookedShell(lens, end_tokens)


def _describe(
    lens: Any, end_tokens: EndTokens, name: str, preprocessor: Any, options: LoadOptions, spec: ModelSpec | None
) -> ModelParts:
    if not hasattr(lens, "original_model"):
        preprocessor = getattr(preprocessor, "tokenizer", preprocessor)
    return describe_module(_module_of(lens, end_tokens), name, preprocessor, options, spec)


def _open(lens: Any, root: Any, end_tokens: EndTokens, parts: ModelParts, options: LoadOptions) -> Opened:
    """Return a TransformerLens model as it is now, ready for traces."""
    if user_code(lens):
        raise MechdxError(
            f"mechdx runs the parts of a {type(lens).__name__}, so a hook or `forward` on the whole would be left "
            "out, as would a global one. Put it on a hook point, with `add_hook`."
        )
    module = _module_of(lens, end_tokens)
    if isinstance(module, HookedShell):
        opened = open_module(module, None, root, parts, options, hooked_layout(module, lens.cfg))
    else:
        opened = open_module(module, None, root, parts, options)
        _add_hook_points(opened.layout, module)
    return replace(opened, lens=lens)


def _drop_added_start_token(tokenizer: Any, options: LoadOptions) -> None:
    """Undo TransformerLens's making every tokenizer add a start token: a text means the same on every backend."""
    with suppress(MechdxError), hub.quiet():
        original = hub.own_preprocessor(None, tokenizer.name_or_path, None, options)
        if original("a")["input_ids"] == tokenizer("a")["input_ids"][1:]:
            tokenizer.add_bos_token = False


def _add_hook_points(layout: Layout, module: Any) -> None:
    """Complete a bridge's layout.

    A bridge is the transformers model with parts replaced, so probing finds all but what is inside attention.
    """
    paths = {part: path for path, part in module.named_modules()}
    layout["head_weights"] = {"weight": "weight", "bias": "bias", "transposed": False}
    n_kv_heads = getattr(module.config.get_text_config(decoder=True), "num_key_value_heads", None)
    for layer in layout["layers"]:
        attention = module.get_submodule(layer["mixer"] or "")
        if "heads" in layer["sites"] and all(hasattr(attention, name) for name in ("hook_pattern", *"qkv")):
            _add_attention_hooks(layer, attention, paths, n_kv_heads)


def _add_attention_hooks(layer: Layer, attention: Any, paths: dict[Any, str], n_kv_heads: int | None) -> None:
    """Insert `q`, `k`, `v` and `pattern` before the layer's `heads`, and give its inlets their roles."""
    hooks = {name: paths[getattr(attention, name).hook_out] for name in "qkv"}
    rotated = hasattr(attention, "hook_rot_q")
    n_heads = layer["sites"]["heads"]["heads"]
    added = attention_sites(paths[attention], hooks["v"], rotated)
    added["v"]["heads"] = n_kv_heads or n_heads
    for name, count in (("q", n_heads), ("k", n_kv_heads or n_heads)):
        if rotated:
            added[name]["transposed"] = True
        else:
            added[name]["path"] = hooks[name]
            added[name]["heads"] = count
    ordered: list[tuple[str, ResolvedSite]] = list(layer["sites"].items())
    before_heads = list(layer["sites"]).index("heads")
    ordered[before_heads:before_heads] = [(name, {**site, "name": name}) for name, site in added.items()]
    layer["sites"] = dict(ordered)

    if "mixer" in layer["branches"]:
        roles = {paths[getattr(attention, name)]: name for name in "qkv"}
        for inlet in layer["branches"]["mixer"]["inlets"]:
            site = layer["sites"][inlet]
            if site["path"] in roles:
                site["role"] = roles[site["path"]]
