"""Gives a Flax Gemma a transformers tokenizer, which is made from the `gemma` library's own if that is passed."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import transformers
from tokenizers import AddedToken
from transformers.tokenization_utils_base import generate_merges

from mechdx.core.errors import MechdxError, first_line
from mechdx.engine.probe_inputs import TEXT
from mechdx.models.loading import LoadOptions

from .. import hub
from ..backend import base_classes

_TURN_MARKERS = (("<|turn>", "<turn|>"), ("<start_of_turn>", "<end_of_turn>"))
_REPLY_ENDINGS = ("<eos>", "<turn|>", "<end_of_turn>", "<|tool_response>")
_SAMPLE = f" {TEXT}\n\n\tdef f(x):\n    return x  + 1234.5  # naïve 東京 🙂 <b>"
_TEMPLATE = r"""
{{- bos_token }}
{%- set thinks = enable_thinking is defined and enable_thinking %}
{%- if thinks and messages[0].role != "system" %}{{ "OPENsystem\n<|think|>CLOSE\n" }}{% endif %}
{%- for message in messages %}
    {%- if message.role not in ("system", "user", "assistant") or message.content is not string %}
        {{- raise_exception("only the system's, the user's and the assistant's text can be written") }}
    {%- endif %}
    {{- "OPEN" + message.role.replace("assistant", "model") + "\n" }}
    {%- if thinks and loop.first and message.role == "system" %}{{ "<|think|>" }}{% endif %}
    {{- message.content + "CLOSE\n" }}
{%- endfor %}
{%- if add_generation_prompt %}{{ "OPENmodel\n" }}{% endif %}
""".strip()
"""A conversation as the library's `ChatSampler` writes it, given the markers that open and close a turn."""


def is_library_tokenizer(tokenizer: Any) -> bool:
    """Return whether `tokenizer` is one of `gm.text`."""
    return "gemma.Tokenizer" in base_classes(tokenizer)


def tokenizer_for(model: Any, config: Any, options: LoadOptions) -> Any:
    """Return `options.tokenizer` as a transformers tokenizer, or raise if it cannot be the Flax model's."""
    given = options.tokenizer
    name = type(model).__name__
    if given is None:
        raise MechdxError(
            f"{name} comes without a tokenizer. Pass `tokenizer`: one of `gm.text`, a transformers tokenizer, or the "
            "hub id or folder of one."
        )
    if is_library_tokenizer(given):
        if model.INFO.tokenizer_version not in (None, given.VERSION):
            raise MechdxError(
                f"{name} needs the tokenizer of Gemma {model.INFO.tokenizer_version}, and got a {type(given).__name__}."
            )
        tokenizer = _convert(given, options)
    else:
        preprocessor = hub.own_preprocessor(given, name, config, options)
        tokenizer = getattr(preprocessor, "tokenizer", preprocessor)
        tokenizer.chat_template = preprocessor.chat_template or tokenizer.chat_template
    if 0 not in tokenizer.all_special_ids:
        raise MechdxError(
            f"{name} masks the token 0 as padding, and in this tokenizer that is {tokenizer.decode([0])!r}. "
            "Pass the model's own tokenizer."
        )
    return tokenizer


def end_tokens(tokenizer: Any) -> list[int]:
    """Return the tokens at which a Gemma's reply ends. The Flax model has no generation settings to name them."""
    vocabulary = tokenizer.get_vocab()
    return [vocabulary[ending] for ending in _REPLY_ENDINGS if ending in vocabulary]


def _convert(library: Any, options: LoadOptions) -> Any:
    """Return a library tokenizer as a transformers one, which has the offsets and the template that mechdx needs."""
    pieces = _read_pieces(library)
    vocabulary = {piece.piece: index for index, piece in enumerate(pieces)}
    scores = {piece.piece: piece.score for piece in pieces if piece.type == piece.NORMAL}
    pad, eos, bos, unknown = (piece.piece for piece in pieces[:4])
    tokenizer = transformers.GemmaTokenizer(
        vocab=vocabulary,
        merges=generate_merges(vocabulary, scores),
        pad_token=pad,
        eos_token=eos,
        bos_token=bos,
        unk_token=unknown,
        mask_token=None,
    )
    tokenizer.add_bos_token = True
    markers = next((pair for pair in _TURN_MARKERS if pair[0] in vocabulary), ())
    special = [piece.piece for piece in pieces if piece.type == piece.CONTROL or piece.piece in markers]
    tokenizer.add_special_tokens({"extra_special_tokens": special})
    # SentencePiece finds these whole, after it has replaced the spaces.
    whole = [piece.piece for piece in pieces if piece.type == piece.USER_DEFINED and piece.piece not in markers]
    tokenizer.add_tokens([AddedToken(piece, normalized=True) for piece in whole])
    if tokenizer.encode(_SAMPLE) != library.encode(_SAMPLE, add_bos=True):
        raise MechdxError(
            f"{library.path} does not split text as a Gemma's vocabulary does, so its conversion would give other "
            "tokens. Pass a transformers tokenizer."
        )
    if options.thinking and "<|think|>" not in vocabulary:
        raise MechdxError(f"`thinking=True` was given, but {type(library).__name__} has no token that turns it on.")
    if markers:
        template = _TEMPLATE.replace("OPEN", markers[0]).replace("CLOSE", markers[1])
        tokenizer.chat_template = template if "<|think|>" in vocabulary else template.replace("enable_thinking", "none")
    return tokenizer


def _read_pieces(library: Any) -> list[Any]:
    """Return a library tokenizer's SentencePiece entries, with any `custom_tokens`. Nothing is downloaded."""
    from gemma.gm.utils._file_cache import maybe_get_from_cache
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    is_read = "_sp" in vars(library)
    if not is_read and not Path(maybe_get_from_cache(remote_file_path=library.path, cache_subdir="tokenizer")).exists():
        raise MechdxError(
            f"The tokenizer's vocabulary, {library.path}, is no file on this machine, and mechdx does not fetch it. "
            "Give the tokenizer a local `path`, or have it read its file first with `tokenizer.encode('')`."
        )
    try:
        return list(ModelProto.FromString(library._sp.serialized_model_proto()).pieces)
    except (OSError, RuntimeError) as error:
        raise MechdxError(f"{library.path} is not a SentencePiece model ({first_line(error)}).") from error
