"""A transformers model, by name or live, as a white-box model."""

import copy
import os
from typing import Any

import torch
import transformers
from nnsight import Envoy, TransformersModel

from mechdx.core.errors import MechdxError, first_line
from mechdx.core.loading import LoadOptions
from mechdx.core.specs import ModelSpec
from mechdx.engine.batches import collate
from mechdx.engine.encoding import Encoded, Encoder
from mechdx.engine.examples import TEXT, stock_case
from mechdx.engine.model import WhiteBoxModel, evaluating

from . import hub
from .layout import find_layout
from .media import ProcessorMedia
from .overrides import override_for

_FOR_ANY_MODEL = (
    "device",
    "dtype",
    "tokenizer",
    "chat",
    "thinking",
    "revision",
    "trust_remote_code",
    "adapter",
    "layout",
)


def load_transformers(model: Any, options: LoadOptions, spec: ModelSpec | None = None) -> WhiteBoxModel:
    options.refuse_others("the transformers backend of this version of mechdx", *_FOR_ANY_MODEL)
    given, thinking = options.tokenizer, options.thinking
    if spec is not None:
        model, thinking = spec.repo, spec.thinking if thinking is None else thinking
    with hub.quiet():
        if isinstance(model, str | os.PathLike):
            whole, name = hub.load_weights(os.path.expanduser(model), options, spec)
        else:
            whole, own = _unwrap(model)
            given = own if given is None else given
            name = whole.name_or_path or type(whole).__name__
            _check_live(name, whole, options)
        override = override_for(whole, options.layout)
        module = whole.get_submodule(override.get("root", ""))
        preprocessor = _preprocessor(given, whole, module.config, options)
        tokenizer = getattr(preprocessor, "tokenizer", preprocessor)
        encoder = Encoder(
            preprocessor,
            chat=options.chat,
            thinking=thinking,
            context=_context(module.config),
            rules=None if preprocessor is tokenizer else ProcessorMedia(preprocessor, module.config, override),
        )
        with evaluating(module):
            root = _wrap(module, tokenizer)
            layout, example = _probe(root, encoder, override)
    revision = options.revision or getattr(whole.config, "_commit_hash", None)
    return WhiteBoxModel(
        name=name, backend="transformers", root=root, layout=layout, encoder=encoder, revision=revision, example=example
    )


def _context(config: Any) -> int | None:
    text = config.get_text_config(decoder=True)
    sizes = (getattr(text, name, None) for name in ("max_position_embeddings", "max_seq_len", "context_length"))
    return next((size for size in sizes if isinstance(size, int) and size > 0), None)


def _probe(root: Any, encoder: Encoder, override: dict[str, Any]) -> tuple[dict[str, Any], Encoded]:
    """Find the layout on a few tokens of text, or with an image for a model that will not run without one."""
    module = root._module
    needs_image = hasattr(module.config, "qformer_config") and encoder.rules is not None
    example = (
        encoder.encode_case(stock_case("image")) if needs_image else Encoded((encoder.continuation("", TEXT) * 7)[:7])
    )
    try:
        return find_layout(root, collate([example], 0, module.dtype, False), override), example
    except MechdxError:
        raise
    except Exception as error:
        raise MechdxError(
            f"{type(module).__name__} fails on a short test input, so it cannot be traced ({first_line(error)})."
        ) from error


def _unwrap(model: Any) -> tuple[Any, Any]:
    """The transformers model inside what the user handed in, and the tokenizer or processor that came with it."""
    own = None
    if isinstance(model, Envoy):
        if not getattr(model, "dispatched", True):
            model.dispatch()
        own = vars(model).get("processor") or vars(model).get("tokenizer")
        model = model._module
    model = getattr(model, "_orig_mod", model)  # a compiled graph has no modules to stop at
    if hasattr(model, "get_base_model"):  # PEFT puts its layers inside the model that it wraps
        if model.active_peft_config.is_prompt_learning:
            raise MechdxError("Prompt-learning adapters add positions of their own, and are not supported. LoRA is.")
        model = model.get_base_model()
    if not isinstance(model, transformers.PreTrainedModel):
        raise MechdxError(f"A {type(model).__name__} is not a transformers model. Pass the one that it was made from.")
    return model, own


def _check_live(name: str, module: Any, options: LoadOptions) -> None:
    hub.refuse_out_of_scope(name, module.config)
    if options.adapter is not None:
        raise MechdxError(
            "mechdx leaves a live model as it is. Load the adapter into it first, or pass the model's name."
        )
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


def _preprocessor(given: Any, module: Any, config: Any, options: LoadOptions) -> Any:
    if given is None or isinstance(given, str | os.PathLike):
        preprocessor = hub.load_preprocessor(os.fspath(given or module.name_or_path), config, options)
    elif isinstance(getattr(given, "tokenizer", given), transformers.PreTrainedTokenizerBase):
        preprocessor = copy.deepcopy(given)  # nnsight sets its padding side and token
    else:
        raise MechdxError(f"`tokenizer` takes a transformers tokenizer or processor; got a {type(given).__name__}.")
    return preprocessor


def _wrap(module: Any, tokenizer: Any) -> Any:
    """nnsight builds a pipeline around the model, which would move it to a GPU unless told where it is."""
    place = {} if getattr(module, "hf_device_map", None) else {"device": module.device}
    return TransformersModel(module, task="text-generation", tokenizer=tokenizer, **place)
