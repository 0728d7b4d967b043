"""`mechdx.patch`: real nnsight traces, with the same names on every architecture."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from types import CodeType
from typing import TYPE_CHECKING, Any, Literal, cast

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechdx.core.case import MEDIA, Case
from mechdx.core.errors import MechdxError, suggest
from mechdx.core.journal import Check
from mechdx.core.positions import ENDLESS
from mechdx.core.sites import NAMES, Site
from mechdx.core.stacks import STACK_NAMES
from mechdx.core.validation import Count, check_option
from mechdx.engine.inputs.attended_spans import sources_of
from mechdx.engine.inputs.encoded import Encoded, row_starts
from mechdx.engine.inputs.spans import case_spans
from mechdx.engine.model import WhiteBoxModel
from mechdx.engine.module_sites import module_site
from mechdx.engine.tracing.cache import Cache, parse_site, run_with_cache
from mechdx.engine.tracing.inputs import (
    as_lists,
    encode,
    is_batch,
    is_ragged,
    is_tokenized,
    refuse_raw_media,
    tokenized_inputs,
    unpadded,
    warn_of_absences,
)
from mechdx.engine.tracing.keywords import forward_keywords, generate_keywords, refuse_unknown
from mechdx.engine.tracing.local_state import PADDED_SPANS, LocalState
from mechdx.engine.tracing.other_stacks import OtherStack, names_in
from mechdx.engine.tracing.sites import Names
from mechdx.engine.tracing.sizes import SIZES
from mechdx.engine.tracing.tracers import SPAN_IN_INVOKE, RemoteTracer, Tracer
from mechdx.engine.weights.access import prepare_for_trace, read_weight, with_weights
from mechdx.engine.weights.composition import composition
from mechdx.engine.weights.folded import Folded
from mechdx.engine.weights.promotion import promoted_tokens
from mechdx.engine.worker.checks.run import unembed_outside_trace
from mechdx.engine.worker.edits import FRAME, with_edits
from mechdx.engine.worker.executor import generate, generation_options
from mechdx.engine.worker.nnsight_compat import (
    WithBlockNotFoundError,
    is_tracing,
)
from mechdx.engine.worker.stacks import own_arguments
from mechdx.engine.worker.types import ModelInputs
from mechdx.media.grids import Grid

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

Spans = dict[str, list[int]]

_NNSIGHT_KEYWORDS = {"backend", "remote"}
_ONE_AT_A_TIME = "Trace prompts of unequal length one at a time"
_STOCK_PROMPTS = ["One, two.", "One, two, three, four, five."]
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
        self.loaded = model
        self._local = LocalState()
        self.follow_model()

    def __reduce__(self) -> tuple[Any, ...]:
        """A remote trace takes along only what its body can use."""
        state = {name: value for name, value in vars(self).items() if name not in ("loaded", "_local")}
        return object.__new__, (Names,), {**state, "nnsight": self._local.traced or self.nnsight}

    def trace(self, x: Any = None, *, chat: bool | None = None, **kwargs: Any) -> Any:
        """Open a trace of one forward pass. Ragged batches are padded: a decoder's on the left, others' on the right.

        Args:
            x: Text, messages, token ids, a `Case`, a list of any of these, or a tokenizer's output. With no input, give
                each prompt to `tracer.invoke`.
            chat: False leaves the chat template out.
            **kwargs: Go to the model. Those that it does not have are refused.
        """
        with self.loaded.live.in_use(check_changes=True):
            refuse_unknown("trace", kwargs, forward_keywords(self.loaded.module) | _NNSIGHT_KEYWORDS)
            return self._make_tracer(x, chat, kwargs)

    def generate(self, x: Any = None, *, chat: bool | None = None, **kwargs: Any) -> Any:
        """Generate under a trace: `tracer.iter` picks steps, and `tracer.result` is the ids, prompt included.

        Outside a `with`, it returns those ids.

        Args:
            x: The input, as `trace` takes it.
            chat: False leaves the chat template out.
            **kwargs: Go to transformers' `generate`.
        """
        with self.loaded.live.in_use(check_changes=True):
            if self.loaded.stack_kind.gives_one_answer:
                raise MechdxError(f"{self.loaded.name} writes no replies. Use `m.trace`, and read `m.logits`.")
            refuse_unknown("generate", kwargs, generate_keywords(self.loaded.module) | _NNSIGHT_KEYWORDS)
            layout = self.loaded.layout
            if (reason := layout.get("whole_inputs")) and kwargs.setdefault("use_cache", False):
                raise MechdxError(f"This model cannot generate with a cache, as {reason}. Leave `use_cache` out.")
            kwargs = generation_options(layout, {"pad_token_id": self.tokenizer.pad_token_id, **kwargs})
            tracer = self._make_tracer(x, chat, {**kwargs, "fn": self.loaded.root.generate})
            try:
                tracer.capture()
            except WithBlockNotFoundError:
                return self.loaded.execute(generate, {**tracer.kwargs, FRAME: tracer.frame})
            return tracer

    def cache(self, x: Any, *sites: Any, chat: bool | None = None, **kwargs: Any) -> Cache:
        """Run one pass without gradients, and return its values by site: `m.cache(x)["heads.1"]`.

        Args:
            x: The input, as `trace` takes it.
            *sites: What to keep, such as "heads", "resid_post.8" or a module's path. By default, every standard name.
            chat: False leaves the chat template out.
            **kwargs: Go to the model.
        """
        if is_tracing(self.nnsight):
            raise MechdxError("`m.cache` makes a pass of its own. Call it outside the trace.")
        if x is None and "input_ids" not in kwargs:
            raise MechdxError("There is nothing to trace: the input is empty.")
        parsed = [parse_site(site, self.loaded.layout) for site in sites]
        parsed = [module_site(self.loaded, site) for site in parsed]
        return run_with_cache(self, self.trace(x, chat=chat, **kwargs), parsed)

    def folded(self, center: bool = True) -> Folded:
        """Return the weights under the same names, with each norm folded into the matrices beside it.

        Args:
            center: Whether to take out the means that the model's predictions do not depend on.
        """
        check_option("center", center, bool)
        return Folded(self.loaded, center)

    def composition(self, kind: Literal["Q", "K", "V"]) -> xr.DataArray:
        """Return how strongly later heads read each head's output, as (layer, head, to_layer, to_head).

        The scores are those of Elhage et al. (2021) on folded, centred weights, and 0 unless `to_layer` is later.

        Args:
            kind: Whether the later head's queries, keys or values read.
        """
        check_option("kind", kind, Literal["Q", "K", "V"])
        subject = f"{kind}-composition"
        return with_weights(self.loaded, subject, lambda weights: composition(weights, kind), fold=True, center=True)

    def promoted_tokens(self, site: Any, source: str | int | None = None, *, top: int | None = 10) -> pd.DataFrame:
        """Return the tokens whose logits a neuron or a head raises most on the direct path: `token`, `id`, `logit`.

        Args:
            site: A neuron, as "neurons.11.584", or a head, as "9.9".
            source: For a head, the token that it attends to, as text or an id. It is run after a start token.
            top: How many to return. None gives all, so that those at the end are the most suppressed.
        """
        check_option("source", source, str | int | None)
        check_option("top", top, Count | None)
        if source is not None and is_tracing(self.nnsight):
            raise MechdxError("For a head, `promoted_tokens` makes a pass of its own. Call it outside the trace.")
        return promoted_tokens(
            self.loaded, site, source, top, lambda ids, layer: self.cache(ids, ("v", layer))["v", layer][0]
        )

    def unembed(self, h: Float[Tensor, "... d_model"]) -> Float[Tensor, "... vocab"]:
        """Return the logits of a residual: through the final norm and the output head, with any scaling and soft cap.

        Args:
            h: Residual vectors, with any leading axes. It can be called inside or outside a trace.
        """
        if is_tracing(self.nnsight):
            return Names.unembed(self, h)
        with self.loaded.in_use():
            self.check_names()
            if not self.loaded.remote:
                return Names.unembed(self, h)
            self.require("unembed")
            logits: Tensor = self.loaded.execute(unembed_outside_trace, h)
            return logits

    def tokens(self, x: Any, *, chat: bool | None = None, **unknown: Any) -> list[str] | list[list[str]]:
        """Return the tokens that the model would see, as text: one list, or for a batch a list for each prompt.

        Args:
            x: The input, as `trace` takes it. Padding is left out.
            chat: False leaves the chat template out.
        """
        refuse_unknown("tokens", unknown, ())
        words = [self.loaded.encoder.position_labels(encoded) for encoded in encode(self.loaded, x, chat)]
        return words if is_batch(as_lists(x)) else words[0]

    def spans(self, cases: Case | Sequence[Case], *, chat: bool | None = None, **unknown: Any) -> Spans | list[Spans]:
        """Return the positions of each medium, each named span, the `last` token and a text pair's `source`.

        Args:
            cases: One case; or a list, for the positions in each row of `m.trace(cases)`, with its padding counted.
            chat: False leaves the chat template out.
        """
        refuse_unknown("spans", unknown, ())
        listed = list(cases) if isinstance(cases, Sequence) else [cases]
        if not all(isinstance(case, Case) for case in listed):
            raise MechdxError(f"`spans` takes a Case or a list of them; got {cases!r:.80}.")
        batch = encode(self.loaded, listed, chat)
        width = max(map(len, batch))
        starts = row_starts(batch)
        if is_tracing(self.nnsight) and any(self._local.is_padded(encoded, width) for encoded in batch):
            raise MechdxError(f"This trace pads its prompts, so these positions would be off. {PADDED_SPANS}")
        rows = [
            {
                name: [start + position for position in positions]
                for name, positions in case_spans(self.loaded.encoder, case, encoded, []).items()
            }
            for case, encoded, start in zip(listed, batch, starts, strict=True)
        ]
        if isinstance(cases, Case):
            self._local.unpadded_spans.add(tuple(batch[0].ids))
            return rows[0]
        self._local.unpadded_spans.clear()
        return rows

    def mask(
        self, x: Any, span: str | None = None, *, chat: bool | None = None, **unknown: Any
    ) -> Bool[Tensor, "batch position"]:
        """Return which positions of `m.trace(x)` are tokens and not padding.

        Args:
            x: The input, as `trace` takes it.
            span: The name of a span of the cases, to mark only its positions.
            chat: False leaves the chat template out.
        """
        refuse_unknown("mask", unknown, ())
        batch = encode(self.loaded, x, chat)
        self._local.unpadded_spans.clear()
        own_positions = torch.arange(max(map(len, batch))) - torch.tensor(row_starts(batch))[:, None]
        tokens = (own_positions >= 0) & (own_positions < torch.tensor(list(map(len, batch)))[:, None])
        if span is None:
            return tokens
        chosen = torch.zeros_like(tokens)
        rows = cast("list[Spans]", self.spans([x] if isinstance(x, Case) else x, chat=chat))
        for index, spans in enumerate(rows):
            if span not in spans:
                raise MechdxError(f"Case {index} has no span {span!r}.{suggest(span, spans)}")
            chosen[index, spans[span]] = True
        return chosen

    def grids(self, case: Case, *, chat: bool | None = None, **unknown: Any) -> dict[str, list[Grid]]:
        """Return each medium's patch grids or time axes: one for each item or tile, and none where that is unknown.

        Args:
            case: A case with media.
            chat: False leaves the chat template out.
        """
        refuse_unknown("grids", unknown, ())
        if not isinstance(case, Case):
            raise MechdxError(f"`grids` takes one Case; got {case!r:.80}.")
        (encoded,) = encode(self.loaded, case, chat)
        return {medium: self.loaded.encoder.grids(encoded, medium) for medium in encoded.media}

    @property
    def checks(self) -> list[Check]:
        """The verdicts so far. The first trace of each kind of input adds its own."""
        return self.loaded.checks.known()

    @property
    def tokenizer(self) -> Any:
        return self.loaded.encoder.tokenizer

    def __getattr__(self, name: str) -> Any:
        """Return the names of another stack, as `m.encoder` or `m.vision`; or whatever else `Names` has."""
        if name not in STACK_NAMES or len(self.loaded.stacks) < 2:
            return Names.__getattr__(self, name)
        if name not in self._local.stacks:
            if is_tracing(self.nnsight):
                raise MechdxError(f"`m.{name}` has not been checked yet. Touch it once before the trace.")
            self._open_stack(name).wanted.update(NAMES)
        stack = self._local.stacks[name]
        return self if stack.loaded.stack_name == self.loaded.stack_name else stack

    def _open_stack(self, name: str) -> OtherStack:
        if name not in self._local.stacks:
            self._local.stacks[name] = OtherStack(self.loaded.stack(name))
        return self._local.stacks[name]

    def _begin(self, batch: Sequence[Encoded], code: CodeType) -> list[tuple[str, Tensor, int]]:
        """Check the other stacks' names that a trace's body may use, as no check can run in it. Return `packed`."""
        self.packed = []
        words = names_in(code)
        for name in words & self.loaded.stacks.keys() if len(self.loaded.stacks) > 1 else ():
            self._open_stack(name).wanted.update(words & set(NAMES))
        for stack in self._local.stacks.values():
            if stack.loaded.stack_name != self.loaded.stack_name:
                stack.start_trace(batch, self.packed)
        return self.packed

    def __repr__(self) -> str:
        return f"Patched({self.loaded.name!r}, {len(self.layers)} layers)"

    def follow_model(self) -> None:
        with self.loaded.live.in_use():
            if self._local.opened is not self.loaded.live.opened:
                Names.__init__(self, with_edits(self.loaded.root, self.loaded.layout, None), self.loaded.layout)
                self._local.opened = self.loaded.live.opened
            self.layout = self.loaded.layout  # a module may have been named since

    def check_names(self) -> None:
        with self.loaded.live.in_use():
            self.follow_model()
            if not self.refusals:
                self._check_names(self.loaded.example)

    def read_weight(self, layer: int | None, name: str) -> Any:
        return read_weight(self.loaded, layer, name)

    def note_value(self, label: str, value: Tensor) -> None:
        self._local.handed_out[id(value), label] = value

    def _make_tracer(self, x: Any, chat: bool | None, kwargs: dict[str, Any]) -> Any:
        """Encode the input, check the names on it, and return nnsight's tracer. With "fn" in `kwargs` it generates."""
        self.follow_model()
        generating = "fn" in kwargs
        if kwargs.pop("remote", False) and not self.loaded.remote:
            raise MechdxError("This model was loaded to run here. For NDIF, use mechdx.patch(name, remote=True).")
        if x is None and "input_ids" in kwargs:
            x = {name: kwargs.pop(name) for name in list(kwargs) if isinstance(kwargs[name], Tensor)}
        attends_media = any(source.name in MEDIA for source in sources_of(self.loaded.encoder.attended))
        refuse_raw_media(attends_media, x, kwargs)
        n_new = (kwargs.get("max_new_tokens") or ENDLESS) if generating else 0
        layout = self.loaded.layout
        is_encoded_here = not (x is None or is_tokenized(x))
        if "stack" in layout and x is None:
            raise MechdxError("This model's inputs cannot be split among invokes. Trace a list of them instead.")
        if not is_encoded_here and self.loaded.edits and ("stack" in layout or "other_stacks" in layout):
            raise MechdxError("This model's edits need to know each stack's positions. Trace text or a Case.")
        inputs, padding_refusal = self._prepare_inputs(x, chat, generating, n_new)
        prepare_for_trace(self.loaded)
        if generating:
            inputs.pop("position_ids", None)  # generation counts them from the mask, step by step
        self.cached_steps = generating and kwargs.get("use_cache", True)
        if self.cached_steps and self.layout["sandbox"]:
            self.refusals["resid_pre"] = _NO_CACHE
        backend = kwargs.pop("backend", None) or self.loaded.trace_backend()
        frame = inputs.pop(FRAME, None)
        ids = inputs.get("input_ids")
        self.shape = None if ids is None else tuple(ids.shape)
        if "stack" in layout and is_encoded_here:
            inputs = {name: value for name, value in own_arguments(layout, inputs).items() if name != "use_cache"}
        self._local.traced = with_edits(self.loaded.root, self.layout, frame)
        tracer = self._local.traced.trace(
            **{**inputs, **kwargs}, backend=backend, tracer_cls=RemoteTracer if self.loaded.remote else Tracer
        )
        tracer.padding_refusal = padding_refusal
        tracer.chat = self.loaded.encoder.chat and chat is not False
        tracer.generating = generating
        tracer.n_new = n_new
        tracer.frame = frame
        tracer.attends_media = attends_media
        if self.loaded.remote:
            tracer.keywords = forward_keywords(self.loaded.module)
        else:
            tracer.loaded, tracer.local = self.loaded, self._local
            tracer.begin = partial(self._begin, self._local.batch)
        return tracer

    def _prepare_inputs(
        self, x: Any, chat: bool | None, generating: bool, n_new: int
    ) -> tuple[ModelInputs, str | None]:
        """Run the checks for this input. Return the model's inputs, and why invokes may not be padded, if so."""
        checks = self.loaded.checks
        if x is None or is_tokenized(x):
            # Prompts given to `invoke` arrive inside the trace, where no check can run, and a tokenizer's own output
            # is passed on as it is. Stock prompts stand in for both.
            batch = [self.loaded.example]
            if not self.loaded.example.items:
                batch = encode(self.loaded, _STOCK_PROMPTS, chat, generating)
            self._local.start_trace([])
            self._check_names(batch[0])
            padding = checks.check_padding(batch) if is_ragged(batch) else None
            self.media_sites = {}
            if x is not None:
                warn_of_absences(self.loaded, unpadded(x), n_new)
            elif self.loaded.remote and sources_of(self.loaded.encoder.attended):
                raise MechdxError(SPAN_IN_INVOKE)
            return tokenized_inputs(self.loaded, x or {}), checks.refusal(padding, _ONE_AT_A_TIME) if padding else None
        batch = encode(self.loaded, x, chat, generating)
        self._local.start_trace(batch)
        self._check_names(batch[0])
        if is_ragged(batch) and (padding := checks.check_padding(batch)):
            checks.require(padding, _ONE_AT_A_TIME)
        warn_of_absences(self.loaded, batch, n_new)
        inputs = self.loaded.inputs(batch)
        self.media_sites = self.loaded.media_sites(batch)
        return inputs, None

    def _check_names(self, example: Encoded) -> None:
        """Check every name on this kind of input, and note why any of them may not be used."""
        present = [name for name in NAMES if any(name in layer.names for layer in self.layers)]
        modules = {name for layer in self.layout["layers"] for name in layer["sites"] if Site(name).is_module}
        names = [*present, *sorted(modules), "unembed", "attention", *self.loaded.media_sites([example])]
        verdicts = self.loaded.checks.of(example, names)
        self.refusals = {name: self.loaded.checks.refusal(verdicts[name]) for name in names}
        measured = {name for name, _ in SIZES.values() if name in present and not self.refusals[name]}
        self.shapes = {name: self.loaded.checks.found(example, name) for name in measured}
