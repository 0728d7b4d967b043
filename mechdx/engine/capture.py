"""Plain runs of many cases, reduced beside the model."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING

import numpy as np

from mechdx.core.case import Case
from mechdx.core.errors import CaseError
from mechdx.core.journal import Journal
from mechdx.core.stacks import StackKind
from mechdx.engine.inputs.answer_tokens import Target, scoring
from mechdx.engine.inputs.attended_spans import note_absent
from mechdx.engine.inputs.encoded import Encoded
from mechdx.engine.inputs.prompt_form import form_caveats, pose
from mechdx.engine.inputs.spans import case_spans, differing, find_spans
from mechdx.engine.job_types import JobOptions, Measure, Measured, MeasureRequest
from mechdx.engine.jobs import in_jobs

if TYPE_CHECKING:
    from mechdx.engine.checked_model import CheckedModel
    from mechdx.engine.worker.types import Score


@dataclass(frozen=True)
class EncodedCase:
    """A case as one stack of the model receives it."""

    case: Case
    encoded: Encoded
    spans: dict[str, list[int]]
    """Each medium and named span, a pair's `source`, and `last`."""
    caveats: list[str] = field(default_factory=list)
    score: Score | None = None
    """Its margin, as `worker.scores` takes it."""
    lead: list[int] = field(default_factory=list)
    """The final tokens, if they were forced because the answers begin alike."""
    labels: dict[int, str] = field(default_factory=dict)
    """What the scored tokens read as within their answers."""

    @property
    def asked(self) -> str:
        """What the case asks, or the text that its token ids decode to."""
        return self.encoded.text if self.encoded.from_ids else self.case.asked

    @property
    def has_gold(self) -> bool:
        """Whether its margin is that of an expected answer, and not of the model's own prediction."""
        return bool(self.score and self.score["spellings"])


def encoded_case(model: CheckedModel, case: Case, encoded: Encoded | None = None) -> EncodedCase:
    """Return the case with its spans found, in the form in which it is scored unless `encoded` has another."""
    caveats: list[str] = []
    if encoded is None:
        encoded = pose(model.encoder, case)
        caveats += form_caveats(model.encoder, encoded)
    return EncodedCase(case, encoded, case_spans(model.encoder, case, encoded, caveats), caveats)


def source_of(model: CheckedModel, prepared: EncodedCase) -> EncodedCase:
    """Return a case of an encoder-decoder's decoder as the encoder receives it: the keys of cross-attention."""
    case = prepared.case
    assert prepared.encoded.source is not None
    source = replace(prepared.encoded.source, final=prepared.encoded)
    caveats: list[str] = []
    spans = {**source.media, **find_spans(model.encoder, case, source, case.spans, caveats), "last": []}
    if case.corrupted is not None:
        corrupted = model.encoder.encode(case.corrupted, source.items, None, form=prepared.encoded.form)
        spans = {"source": differing(source.ids, corrupted.all_ids[0]), **spans}
    return EncodedCase(case, source, spans, caveats)


def has_answer_position(model: CheckedModel, cases: Sequence[Case]) -> bool:
    """Return whether the stack reads every case's answer at a position: its last token, a mask or a pooled token."""
    if model.stack_kind != StackKind.MASKED:
        return bool(model.example.last)
    for case in cases:
        with suppress(CaseError):  # it is reported when the case is prepared
            if not model.encoder.encode_case(case).last:
                return False
    return True


def with_margin(model: CheckedModel, case_input: EncodedCase, target: Target | None) -> EncodedCase:
    """Return the case with the margin to score it by, and with any tokens that its answers begin with forced."""
    choose = partial(model.choose_spelling, case_input.encoded)
    scored = scoring(model.encoder, case_input.case, case_input.encoded, "margin", target, choose)
    encoded = model.encoder.fitting(case_input.encoded.followed_by(scored.lead))
    caveats = [caveat.removesuffix(" metric='logprob' scores all of it.") for caveat in scored.caveats]
    spans = {**case_input.spans, "last": encoded.last}
    return replace(
        case_input,
        encoded=encoded,
        spans=spans,
        caveats=case_input.caveats + caveats,
        score=scored.score,
        lead=scored.lead,
        labels=scored.labels,
    )


def with_noisy_pixels(encoded: Encoded, signal: float, seed: int) -> Encoded:
    """Return the input with its images' pixels as √signal · pixels + √(1 − signal) · Gaussian noise."""
    names = [name for name in encoded.tensors if name.startswith("pixel_values") and "video" not in name]
    if not names:
        raise CaseError("The processor gives no pixels that could be noised.")
    rng = np.random.default_rng(seed)
    noised = {}
    for name in names:
        pixels = encoded.tensors[name].float()
        noise = pixels.new_tensor(rng.standard_normal(tuple(pixels.shape), np.float32))
        noised[name] = signal**0.5 * pixels + (1 - signal) ** 0.5 * noise
    return replace(encoded, tensors=encoded.tensors | noised)


def measure_runs(
    model: CheckedModel,
    measure: Measure,
    names: Sequence[str],
    work: Sequence[tuple[Encoded, MeasureRequest]],
    options: JobOptions,
    journal: Journal,
    weight: float = 1.0,
) -> Iterator[Measured]:
    """Run each input, and yield what `measure` keeps of it. See `worker.measures.collect`.

    Args:
        model: The model.
        measure: A function of `engine.worker.measures`.
        names: The checks that the measure rests on.
        work: Each input, with whatever else the measure needs to know of it.
        options: The measure's own settings; may also hold `shortcuts` and `memory`.
        journal: Takes checks, caveats and progress.
        weight: How much of the progress bar an input stands for.
    """
    from mechdx.engine.worker.measures.collect import collect

    options = {**options, "look": measure}
    note_absent(model.encoder.attended, (encoded for encoded, _ in work), journal)
    for _, group in groupby(work, key=lambda item: item[0].media.keys()):
        same_media = list(group)
        shortcuts = model.checks.before_sweep(
            same_media[0][0], ["resid_pre"], options.get("shortcuts", True), journal, names
        )
        settings = {**model.settings(options.get("memory")), **options, "shortcuts": shortcuts}
        settings["tolerance"] = model.checks.tolerance(same_media[0][0])
        jobs = [
            {"inputs": [model.inputs([encoded])], "runs": [{"input": 0}], "score": {"scored": 1}, **request}
            for encoded, request in same_media
        ]
        for _, out in in_jobs(model, collect, jobs, settings, journal, weight):
            yield from out["cases"]
