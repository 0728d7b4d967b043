"""A transformers model, by name or live, as a white-box model."""

import copy
import os
from typing import Any

import torch
import transformers
from nnsight import Envoy, TransformersModel

from mechdx.core.errors import MechdxError
from mechdx.core.loading import LoadOptions
from mechdx.engine.encoding import Encoder
from mechdx.engine.model import WhiteBoxModel

from . import hub
from .layout import find_layout

_FOR_ANY_MODEL = ("device", "dtype", "tokenizer", "chat", "thinking", "revision", "trust_remote_code")


def load_transformers(model: Any, options: LoadOptions) -> WhiteBoxModel:
    options.refuse_others("the transformers backend of this version of mechdx", *_FOR_ANY_MODEL)
    given = options.tokenizer
    with hub.quiet():
        if isinstance(model, str | os.PathLike):
            name = os.path.expanduser(model)
            module = hub.load_weights(name, options)
        else:
            module, own = _unwrap(model)
            given = own if given is None else given
            name = module.name_or_path or type(module).__name__
            _check_live(name, module, options)
        preprocessor = _preprocessor(given, module, options)
        root = _wrap(module, getattr(preprocessor, "tokenizer", preprocessor))
    text = module.config.get_text_config(decoder=True)
    image = getattr(module.config, "image_token_id", None)
    encoder = Encoder(
        preprocessor,
        chat=options.chat,
        thinking=options.thinking,
        context=getattr(text, "max_position_embeddings", None),
        media_tokens={} if image is None else {"image": image},
    )
    revision = options.revision or getattr(module.config, "_commit_hash", None)
    return WhiteBoxModel(
        name=name, backend="transformers", root=root, layout=find_layout(root), encoder=encoder, revision=revision
    )


def _unwrap(model: Any) -> tuple[Any, Any]:
    """The transformers model inside what the user handed in, and the tokenizer or processor that came with it."""
    own = None
    if isinstance(model, Envoy):
        if not getattr(model, "dispatched", True):
            model.dispatch()
        own = vars(model).get("processor") or vars(model).get("tokenizer")
        model = model._module
    model = getattr(model, "_orig_mod", model)  # a compiled graph has no modules to stop at
    if not isinstance(model, transformers.PreTrainedModel):
        raise MechdxError(f"A {type(model).__name__} is not a transformers model. Pass the one that it was made from.")
    return model, own


def _check_live(name: str, module: Any, options: LoadOptions) -> None:
    hub.refuse_out_of_scope(name, module.config)
    if not module.can_generate():
        raise MechdxError(f"{type(module).__name__} has no output head for text. Pass a causal language model.")
    moved = (
        options.device not in (None, "auto")
        and torch.empty(0, device=hub.parse_device(options.device)).device != module.device
    )
    if moved or hub.parse_dtype(options.dtype) not in (None, "auto", module.dtype):
        raise MechdxError(
            f"The model is {module.dtype} on {module.device}, and mechdx leaves a live model as it is. "
            "Move it with `.to(...)` first, and leave out `device` and `dtype`."
        )


def _preprocessor(given: Any, module: Any, options: LoadOptions) -> Any:
    if given is None or isinstance(given, str | os.PathLike):
        preprocessor = hub.load_preprocessor(os.fspath(given or module.name_or_path), module.config, options)
    elif isinstance(getattr(given, "tokenizer", given), transformers.PreTrainedTokenizerBase):
        preprocessor = copy.deepcopy(given)  # nnsight sets its padding side and token
    else:
        raise MechdxError(f"`tokenizer` takes a transformers tokenizer or processor; got a {type(given).__name__}.")
    return preprocessor


def _wrap(module: Any, tokenizer: Any) -> Any:
    """nnsight builds a pipeline around the model, which would move it to a GPU and may switch its mode."""
    modes = [(part, part.training) for part in module.modules()]
    place = {} if getattr(module, "hf_device_map", None) else {"device": module.device}
    try:
        return TransformersModel(module, task="text-generation", tokenizer=tokenizer, **place)
    finally:
        for part, training in modes:
            part.training = training
