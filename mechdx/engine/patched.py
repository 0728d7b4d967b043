"""`mechdx.patch`: real nnsight traces, with the same names on every architecture."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from numbers import Integral
from types import CodeType
from typing import Any

from jaxtyping import Float
from nnsight.intervention.tracer import InterleavingTracer, Invoker
from nnsight.tracing.tracer import WithBlockNotFoundError
from torch import Tensor

from mechdx.core.case import MEDIA, Case
from mechdx.core.errors import CheckFailed, MechdxError
from mechdx.core.result import Check
from mechdx.core.sites import NAMES
from mechdx.engine.encoding import Encoded
from mechdx.engine.graph.edits import FRAME, with_edits
from mechdx.engine.graph.executor import generate, generation_options
from mechdx.engine.graph.verify import unembed_apart
from mechdx.engine.grids import Grid
from mechdx.engine.model import WhiteBoxModel, evaluating
from mechdx.engine.names import Names
from mechdx.engine.spans import case_spans

_ONE_AT_A_TIME = "Trace prompts of unequal length one at a time"
_NO_CACHE = (
    "In NDIF's sandbox, a layer whose input is touched keeps no keys and values for later steps. While generating, "
    "use the `resid_post` of the layer before, or pass use_cache=False."
)


class Patched(Names):
    """A model opened for hand-written traces.

        with m.trace("When Mary and John went to the store, John gave a drink to"):
            z = m.layers[9].heads.save()

    Whatever is not defined here is looked up on the nnsight model, `m.nnsight`.
    """

    def __init__(self, model: WhiteBoxModel) -> None:
        Names.__init__(self, with_edits(model.root, model.layout, None), model.layout)
        self.loaded = model
        self._traced = self.nnsight
        """The envoy of the latest trace, which holds an edited model's edits for that trace's input."""

    def __reduce__(self) -> tuple[Any, ...]:
        """A remote trace takes along only what its body can use."""
        state = {name: value for name, value in vars(self).items() if name not in ("loaded", "_traced")}
        return object.__new__, (Names,), {**state, "nnsight": self._traced}

    def trace(self, x: Any = None, **kwargs: Any) -> Any:
        """A forward pass over text, a list of texts, token ids or `Case`s. Ragged batches are padded on the left.

        With no input, give each prompt to `tracer.invoke`. Other keywords go to the model.
        """
        return self._tracer(x, kwargs)

    def generate(self, x: Any = None, **kwargs: Any) -> Any:
        """Generate under a trace: `tracer.iter` picks steps, and `tracer.result` is the ids, prompt included.

        Outside a `with`, it returns those ids. Keywords go to transformers' `generate`.
        """
        kwargs = {"pad_token_id": self.tokenizer.pad_token_id, **kwargs}
        kwargs = generation_options(self.layout, kwargs)
        tracer = self._tracer(x, {**kwargs, "fn": self.loaded.root.generate})
        try:
            tracer.capture()
        except WithBlockNotFoundError:
            return self.loaded.execute(generate, {**tracer.kwargs, FRAME: tracer.frame})
        return tracer

    def unembed(self, h: Float[Tensor, "... d_model"]) -> Float[Tensor, "... vocab"]:
        """A residual through the final norm and the output head, with any scaling and soft cap."""
        if not self.refusals:
            self._check(self.loaded.example)
        if self.nnsight.interleaver.interleaving or not self.loaded.remote:
            return Names.unembed(self, h)
        self.require("unembed")
        logits: Tensor = self.loaded.execute(unembed_apart, h)
        return logits

    def tokens(self, x: Any) -> list[str] | list[list[str]]:
        """The tokens that the model would see, as text: one list, or for a batch a list a prompt, without padding."""
        words = [self.loaded.encoder.words(encoded.ids) for encoded in self._encode(x)]
        return words if _is_batch(_as_lists(x)) else words[0]

    def spans(self, case: Case) -> dict[str, list[int]]:
        """The positions of each medium, each named span and the `last` token; and of a text pair's `source`."""
        if not isinstance(case, Case):
            raise MechdxError(f"`spans` takes a Case; got {case!r:.80}.")
        return case_spans(self.loaded.encoder, case, self._encode(case)[0], [])

    def grids(self, case: Case) -> dict[str, list[Grid]]:
        """For each medium, its patch grids or time axes: one an item, or one a tile. Empty where none is known."""
        (encoded,) = self._encode(case)
        return {medium: self.loaded.encoder.grids(encoded, medium) for medium in encoded.media}

    @property
    def checks(self) -> list[Check]:
        """The verdicts so far. The first trace of each kind of input adds its own."""
        return self.loaded.checks.known()

    def __repr__(self) -> str:
        return f"Patched({self.loaded.name!r}, {len(self.layers)} layers)"

    def _tracer(self, x: Any, kwargs: dict[str, Any]) -> Any:
        if kwargs.pop("remote", False) and not self.loaded.remote:
            raise MechdxError("This model was loaded to run here. For NDIF, use mechdx.patch(name, remote=True).")
        if x is None and "input_ids" in kwargs:
            x = {name: kwargs.pop(name) for name in list(kwargs) if isinstance(kwargs[name], Tensor)}
        # Prompts given to `invoke` arrive inside the trace, where no check can run, and a tokenizer's own output
        # is passed on as it is. Stock prompts stand in for both.
        ready = x is None or (isinstance(x, Mapping) and "input_ids" in x)
        attends_media = any(edit.source in MEDIA for edit in self.loaded.encoder.attended)
        _refuse_unplaced(attends_media, x, kwargs)
        batch = self._encode(["One, two.", "One, two, three, four, five."] if ready else x)
        batch = [self.loaded.example] if ready and self.loaded.example.media else batch
        self._check(batch[0])
        padding = self.loaded.checks.of_padding(batch) if len({len(one) for one in batch}) > 1 else None
        if padding and not ready:
            self.loaded.checks.require(padding, _ONE_AT_A_TIME)
        inputs = dict(x or {}) if ready else self.loaded.inputs(batch)
        self.media_sites = {} if ready else self.loaded.media_sites(batch)
        if "fn" in kwargs:
            inputs.pop("position_ids", None)  # generation counts them from the mask, step by step
            if self.layout["sandbox"] and kwargs.get("use_cache", True):
                self.refusals["resid_pre"] = _NO_CACHE
        backend = kwargs.pop("backend", None) or self.loaded.trace_backend()
        frame, ids = inputs.pop(FRAME, None), inputs.get("input_ids")
        self.shape = None if ids is None else tuple(ids.shape)
        self.cached_steps = "fn" in kwargs and kwargs.get("use_cache", True)
        self._traced = with_edits(self.loaded.root, self.layout, frame)
        tracer = self._traced.trace(
            **{**inputs, **kwargs}, backend=backend, tracer_cls=_RemoteTracer if self.loaded.remote else _Tracer
        )
        tracer.padding = padding and self.loaded.checks.refusal(padding, _ONE_AT_A_TIME)
        tracer.lengths, tracer.chat, tracer.frame = set(), self.loaded.encoder.chat, frame
        tracer.attends_media = attends_media
        if not self.loaded.remote:
            tracer.patched = self
        return tracer

    def _check(self, example: Encoded) -> None:
        present = [name for name in NAMES if any(name in layer.names for layer in self.layers)]
        names = [*present, "unembed", "attention", *(f"{medium}_tokens" for medium in example.media)]
        found = self.loaded.checks.of(example, names)
        self.refusals = {name: self.loaded.checks.refusal(found[name]) for name in names}

    def _encode(self, x: Any) -> list[Encoded]:
        x = _as_lists(x)
        if isinstance(x, list | tuple) and not x:
            raise MechdxError("There is nothing to trace: the input is empty.")
        return [self._encode_one(_as_lists(item)) for item in (x if _is_batch(x) else [x])]

    def _encode_one(self, item: Any) -> Encoded:
        encoder = self.loaded.encoder
        if isinstance(item, list | tuple) and item and all(isinstance(token, Integral) for token in item):
            size = self.loaded.layout["vocabulary"]
            if not all(0 <= token < size for token in item):
                raise MechdxError(f"Token ids run from 0 to {size - 1}; got {min(item)} to {max(item)}.")
            return encoder.fitting(Encoded([int(token) for token in item]))
        if not isinstance(item, Case | str) and not (isinstance(item, list | tuple) and not _is_batch(item)):
            raise MechdxError(f"A trace takes text, messages, token ids, a Case or a list of them; got {item!r:.80}.")
        return encoder.encode_case(item if isinstance(item, Case) else Case(item))


class _Tracer(InterleavingTracer):  # type: ignore[misc]
    """nnsight's tracer, with our encoding for `invoke` and dropout off while it runs."""

    patched: Patched
    padding: str | None
    lengths: set[int]
    attends_media: bool

    def invoke(self, x: Any = None, **kwargs: Any) -> Any:
        _refuse_unplaced(self.attends_media, x, kwargs)
        if x is None or (isinstance(x, Mapping) and "input_ids" in x):
            return Invoker(self, **(x or {}), **kwargs)
        batch = self.patched._encode(x)
        if batch[0].media:
            raise MechdxError("nnsight cannot batch invokes that have media. Trace a list of the cases instead.")
        if any(one.sources for one in batch):
            raise MechdxError("`Attend` cannot follow a span among invokes. Trace a list of the cases instead.")
        self.lengths.update(map(len, batch))
        if self.padding and len(self.lengths) > 1:
            raise CheckFailed(self.padding)
        inputs = self.patched.loaded.inputs(batch)
        inputs.pop(FRAME, None)
        if self.patched.loaded.edits and any(one.reply for one in batch):
            raise MechdxError("An edited model takes a forced `response` in `trace`, and not in an invoke.")
        inputs.pop("position_ids", None)  # nnsight counts them once it has padded all the invokes together
        return Invoker(self, **inputs, **kwargs)

    def execute(self, code: CodeType) -> None:
        packed: list[tuple[str, Tensor, int]] = []
        self.patched.packed = packed
        with evaluating(self.patched.loaded.module):
            try:
                InterleavingTracer.execute(self, code)
            except PermissionError as error:  # code that travels cannot name our own errors
                if error.errno is not None:
                    raise
                raise MechdxError(f"{error.args[0]}.") from None
        for name in {name for name, watch, version in packed if watch._version != version}:
            warnings.warn(
                f"`{name}` was changed in place after the trace had moved on, which has no effect on the model. "
                "Edit each name before you touch the next.",
                stacklevel=4,
            )


class _RemoteTracer(InterleavingTracer):  # type: ignore[misc]
    """On a server, `invoke` has only nnsight's own encoding, which knows no chat template."""

    padding: str | None
    chat: bool
    attends_media: bool

    def invoke(self, x: Any = None, **kwargs: Any) -> Any:
        _refuse_unplaced(self.attends_media, x, kwargs)
        texts = [x] if isinstance(x, str) else x if isinstance(x, list) else []
        if self.chat and any(isinstance(text, str) for text in texts):
            raise MechdxError("A remote `invoke` cannot apply the chat template. Give it ids, or trace a list instead.")
        if self.padding:
            raise CheckFailed(self.padding)
        return Invoker(self, *([] if x is None else [x]), **kwargs)


def _refuse_unplaced(attends_media: bool, x: Any, kwargs: dict[str, Any]) -> None:
    given = [*(x if hasattr(x, "keys") else ()), *kwargs]
    media = [name for name in given if any(word in name for word in ("pixel", "features", *MEDIA))]
    if media and attends_media:
        raise MechdxError(f"`Attend` cannot find a medium that is given as `{media[0]}`. Trace a Case that has it.")


def _as_lists(x: Any) -> Any:
    return x.tolist() if hasattr(x, "tolist") else x


def _is_batch(x: Any) -> bool:
    """A list of inputs, as opposed to one input that is a list of token ids or of messages."""
    return isinstance(x, Sequence) and not isinstance(x, str) and bool(x) and not isinstance(x[0], Integral | Mapping)
