"""A transformers model, by name or live, as a white-box model."""

import os
import warnings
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
    return WhiteBoxModel(backend="transformers", **describe_module(*obtain(model, options, spec), options, spec))


def obtain(model: Any, options: LoadOptions, spec: ModelSpec | None) -> tuple[Any, str, Any]:
    """The transformers model, what to call it, and its tokenizer or processor."""
    options.refuse_others("a model that runs here", *_FOR_ANY_MODEL)
    given = options.tokenizer
    with hub.quiet():
        if isinstance(model, str | os.PathLike):
            whole, name = hub.load_weights(spec.repo if spec else os.path.expanduser(model), options, spec)
        else:
            whole, own = _unwrap(model)
            given = own if given is None else given
            name = whole.name_or_path or type(whole).__name__
            check_live(name, whole, options)
        config = whole.get_submodule(override_for(whole, options.layout).get("root", "")).config
        return whole, name, hub.own_preprocessor(given, whole.name_or_path, config, options)


def describe_module(
    whole: Any, name: str, preprocessor: Any, options: LoadOptions, spec: ModelSpec | None, layout: Any = None
) -> dict[str, Any]:
    """The arguments of a `WhiteBoxModel`. The layout is found by probing, unless it is given."""
    override = override_for(whole, options.layout)
    module = whole.get_submodule(override.get("root", ""))
    with hub.quiet(), evaluating(module):
        encoder = make_encoder(preprocessor, module.config, override, options, spec)
        root, example = _wrap(module, encoder.tokenizer), probing_example(module.config, encoder)
        layout = layout or _probe(root, example, override)
    revision = options.revision or getattr(whole.config, "_commit_hash", None)
    return {"name": name, "root": root, "layout": layout, "encoder": encoder, "revision": revision, "example": example}


def make_encoder(
    preprocessor: Any, config: Any, override: dict[str, Any], options: LoadOptions, spec: ModelSpec | None
) -> Encoder:
    return Encoder(
        preprocessor,
        chat=options.chat,
        thinking=spec.thinking if spec and options.thinking is None else options.thinking,
        context=_context(config),
        rules=ProcessorMedia(preprocessor, config, override) if hasattr(preprocessor, "tokenizer") else None,
    )


def probing_example(config: Any, encoder: Encoder) -> Encoded:
    """A few tokens of text, or with an image for a model that will not run without one."""
    if hasattr(config, "qformer_config") and encoder.rules is not None:
        return encoder.encode_case(stock_case("image"))
    return Encoded((encoder.continuation("", TEXT) * 7)[:7])


def _context(config: Any) -> int | None:
    text = config.get_text_config(decoder=True)
    sizes = (getattr(text, name, None) for name in ("max_position_embeddings", "max_seq_len", "context_length"))
    return next((size for size in sizes if isinstance(size, int) and size > 0), None)


def _probe(root: Any, example: Encoded, override: dict[str, Any]) -> dict[str, Any]:
    module = root._module
    try:
        return find_layout(root, collate([example], 0, module.dtype, False), override)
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


def check_live(name: str, module: Any, options: LoadOptions) -> None:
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


class _Offloaded(TransformersModel):  # type: ignore[misc]
    """nnsight moves inputs to the first weight's device, which for an offloaded one is "meta"."""

    device = None


def _wrap(module: Any, tokenizer: Any) -> Any:
    """nnsight builds a pipeline around the model, which would move it to a GPU unless told where it is."""
    place = {} if getattr(module, "hf_device_map", None) else {"device": module.device}
    wrapper = _Offloaded if next(module.parameters()).is_meta else TransformersModel
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Module .* has a submodule named")
        return wrapper(module, task="text-generation", tokenizer=tokenizer, **place)
