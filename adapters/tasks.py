"""What a transformers model is for, told from transformers' own tables of classes."""

from __future__ import annotations

from typing import Any, Literal

import transformers
from transformers.models.auto import modeling_auto

from mechdx.core.errors import MechdxError
from mechdx.core.stacks import StackKind

Medium = Literal["text", "image", "audio"]

_TASKS = {
    "AutoModelForSpeechSeq2Seq": ("SPEECH_SEQ_2_SEQ", "ForSpeechSeq2Seq", StackKind.CROSS_DECODER),
    "AutoModelForSeq2SeqLM": ("SEQ_TO_SEQ_CAUSAL_LM", "ForSeq2SeqLM", StackKind.CROSS_DECODER),
    "AutoModelForImageTextToText": ("IMAGE_TEXT_TO_TEXT", "ForImageTextToText", StackKind.CROSS_DECODER),
    "AutoModelForMaskedLM": ("MASKED_LM", "ForMaskedLM", StackKind.MASKED),
    "AutoModelForSequenceClassification": (
        "SEQUENCE_CLASSIFICATION",
        "ForSequenceClassification",
        StackKind.CLASSIFIER,
    ),
    "AutoModelForImageClassification": ("IMAGE_CLASSIFICATION", "ForImageClassification", StackKind.CLASSIFIER),
    "AutoModelForAudioClassification": ("AUDIO_CLASSIFICATION", "ForAudioClassification", StackKind.CLASSIFIER),
}
"""By the class that loads them: the name of their table, how custom classes' names end, and their kind of stack."""
_MEDIA: dict[str, Medium] = {"pixel_values": "image", "input_features": "audio", "input_values": "audio"}
_SUPPORTED = (
    "mechdx takes causal and masked language models, encoder-decoders, and classifiers of text, images and audio"
)


def kind_of(module: Any) -> StackKind:
    """Return the kind of the stack that feeds a model's output head, or raise if mechdx cannot score that head."""
    config = module.config
    _refuse_nested_encoder_decoder(type(module).__name__, config)
    if task := _task_of([cls.__name__ for cls in type(module).__mro__], config):
        return _TASKS[task][2]
    if not module.can_generate():
        raise MechdxError(f"{type(module).__name__} has no output head that mechdx can score: {_SUPPORTED}.")
    if is_encoder_decoder(config):
        return StackKind.CROSS_DECODER
    if _reads_both_ways(config):
        raise MechdxError(
            f"{type(module).__name__} reads both ways, and has a causal model's head. Load it as a masked model."
        )
    return StackKind.DECODER


def auto_class(name: str, config: Any, text_only: bool) -> Any:
    """Return the transformers `AutoModel` class that loads a checkpoint with its output head."""
    _refuse_nested_encoder_decoder(name, config)
    saved = getattr(config, "architectures", None) or []
    if task := _task_of(saved, config):
        return getattr(transformers, task)
    autos = ["AutoModelForMultimodalLM", "AutoModelForImageTextToText", "AutoModelForCausalLM"]
    if is_encoder_decoder(config):
        autos = [task for task, (_, _, kind) in _TASKS.items() if kind == StackKind.CROSS_DECODER]
    elif _reads_both_ways(config):
        autos = ["AutoModelForMaskedLM"]
    elif text_only:
        autos.reverse()
    has_other_head = any(kind.endswith(("ForTokenClassification", "ForQuestionAnswering", "ForCTC")) for kind in saved)
    for auto in () if has_other_head else autos:
        if type(config) in getattr(transformers, auto)._model_mapping or auto in getattr(config, "auto_map", {}):
            return getattr(transformers, auto)
    raise MechdxError(f"{name} ({(saved or [config.model_type])[0]}) has no head that mechdx can score: {_SUPPORTED}.")


def require_decoder_only(name: str, config: Any, runtime: str) -> None:
    """Raise unless the model is a decoder-only language model, as a `runtime` other than transformers needs."""
    saved = getattr(config, "architectures", None) or []
    _refuse_nested_encoder_decoder(name, config)
    if is_encoder_decoder(config) or _reads_both_ways(config) or _task_of(saved, config):
        raise MechdxError(f"{name} is no decoder-only language model, and mechdx runs only those on {runtime}.")


def medium_of(module: Any) -> Medium:
    """Return what the first stack of a classifier or an encoder-decoder takes."""
    if _task_of([cls.__name__ for cls in type(module).__mro__], module.config) == "AutoModelForImageClassification":
        return "image"  # whatever its main input is called
    return _MEDIA.get(module.main_input_name, "text")


def is_encoder_decoder(config: Any) -> bool:
    return bool(getattr(config, "is_encoder_decoder", False))


def _task_of(class_names: list[str], config: Any) -> str | None:
    """Return the task whose table has one of these classes. The encoder-decoders' tables hold other models too."""
    for task, (table, ending, kind) in _TASKS.items():
        if kind == StackKind.CROSS_DECODER and not is_encoder_decoder(config):
            continue
        entries = getattr(modeling_auto, f"MODEL_FOR_{table}_MAPPING_NAMES").values()
        members = {name for entry in entries for name in ([entry] if isinstance(entry, str) else entry)}
        if any(name in members or name.endswith(ending) for name in class_names):
            return None if kind == StackKind.MASKED and getattr(config, "causal", False) else task
    return None


def _reads_both_ways(config: Any) -> bool:
    return type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)


def _refuse_nested_encoder_decoder(name: str, config: Any) -> None:
    if is_encoder_decoder(getattr(config, "text_config", None)) and not is_encoder_decoder(config):
        raise MechdxError(
            f"{name} feeds a picture to an encoder-decoder through a third stack, which mechdx cannot trace."
        )
