"""What a mean or resample ablation takes from its reference cases. `worker.templates` says where it goes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from os.path import commonprefix
from typing import TYPE_CHECKING, Any

import numpy as np

from mechdx.core.case import Case
from mechdx.core.errors import CaseError, MechdxError
from mechdx.core.journal import Journal
from mechdx.core.progress import progress_bar
from mechdx.engine.activations import collected
from mechdx.engine.inputs.encoded import Form
from mechdx.engine.inputs.prompt_form import chat_for_all
from mechdx.engine.inputs.spans import own_text
from mechdx.engine.job_types import MeasureRequest
from mechdx.engine.worker.measures.collect import norms, rows_and_sum
from mechdx.engine.worker.templates import counterparts
from mechdx.models.batching import batched, case_ids

if TYPE_CHECKING:
    from mechdx.engine.checked_model import CheckedModel

Sites = list[tuple[int, str]]
ValuesBySite = dict[tuple[int, str], Any]
"""An array for each (layer, name)."""
Template = tuple[int | None, ...]

SINK = 5.0
"""A token is an attention sink if in some layer its residual is this many times as long as the median token's.

Besides the first token, that is often the first full stop: 10 times on SmolLM2-135M and 11 on Pythia-70M.
"""
_POSITIONS_AT_ONCE = 2048


@dataclass(frozen=True)
class Reference:
    """A reference case, with its tokens."""

    case: Case
    form: Form
    prompt: list[int]
    response: list[int]
    words: list[int]
    """The positions of the user's own words, which are neither template nor media."""
    media: list[int]


def encode_references(model: CheckedModel, cases: Sequence[Case]) -> list[Reference]:
    """Return the cases of an ablation's `over` with their tokens, all in one form."""
    chat = chat_for_all(model.encoder, cases)
    references = []
    for case, name in zip(cases, case_ids(cases, Journal()), strict=True):
        try:
            encoded = model.encoder.encode_case(case, chat=chat)
        except CaseError as error:
            raise MechdxError(f"Case {name} of `over` cannot be used. {error}") from None
        length = len(encoded) - encoded.reply
        words = own_text(model.encoder, case, encoded) or list(range(len(encoded)))
        media = [position for positions in encoded.media.values() for position in positions]
        references.append(Reference(case, encoded.form, encoded.ids[:length], encoded.ids[length:], words, media))
    return references


def mean_values(
    model: CheckedModel, references: list[Reference], sites: Sites, progress: bool = True
) -> tuple[ValuesBySite, Template]:
    """Return each site's means over the references, and the template that says which position each is for.

    There is a mean for each position of the shortest reference; and last, the mean of ordinary tokens. That also stands
    at a position where some reference has no counterpart. A sink counts only towards a position at which every
    reference has one.
    """
    template = _template(min(references, key=lambda reference: len(reference.prompt)), _shared_tokens(references))
    n_response = _shared_response(references)
    journal = Journal()
    positions = np.array([_positions_in(reference, template, n_response) for reference in references])
    with progress_bar("activations", 2 * len(references), journal, progress):
        sinks = list(_sinks(model, references, journal))
        is_sink = np.array([np.isin(row, list(own_sinks)) for row, own_sinks in zip(positions, sinks, strict=True)])
        counted = (positions >= 0).all(0) & (~is_sink | is_sink.all(0))
        requests = [
            {"positions": row.clip(0).tolist(), "summed": sorted({*reference.words, *reference.media} - own_sinks)}
            for reference, row, own_sinks in zip(references, positions, sinks, strict=True)
        ]
        if model.has_cross_attention and not any(request["summed"] for request in requests):
            requests = [request | {"summed": [0]} for request in requests]  # a lone start token has read the prompt
        n_ordinary = sum(len(request["summed"]) for request in requests)
        if not n_ordinary:
            raise _only_first_tokens()
        weights = np.pad(counted / counted.sum(0).clip(1), ((0, 0), (0, 1)), constant_values=1 / n_ordinary)
        means: ValuesBySite = dict.fromkeys(sites, 0.0)
        for weight, values in zip(
            weights, _measure(model, references, requests, sites, rows_and_sum, journal), strict=True
        ):
            means = {site: means[site] + (value.T * weight).T for site, value in zip(sites, values, strict=True)}
    for mean in means.values():
        mean[np.flatnonzero(~counted.any(0))] = mean[-1]
    return means, template


def drawn_values(
    model: CheckedModel, references: list[Reference], sites: Sites, seed: int
) -> tuple[ValuesBySite, Template | None]:
    """Return each site's value at every position of the reference that `seed` draws, and that one's template."""
    drawn = references[np.random.default_rng(abs(seed)).integers(len(references))]
    n_tokens = len(drawn.prompt) + len(drawn.response)
    if n_tokens == 1:
        raise _only_first_tokens()
    request = {"positions": list(range(n_tokens)), "summed": []}
    (values,) = _measure(model, [drawn], [request], sites, rows_and_sum, Journal())
    template = _template(drawn, _shared_tokens(references))
    if all(reference.prompt == drawn.prompt for reference in references):  # nothing shows which words are fixed
        template = tuple(None if position in drawn.words else token for position, token in enumerate(template))
    from_start = not drawn.response and all(token is None for token in template[1:])
    return {site: value[:-1] for site, value in zip(sites, values, strict=True)}, None if from_start else template


def _shared_tokens(references: list[Reference]) -> set[int]:
    return set.intersection(*(set(reference.prompt) for reference in references))


def _template(reference: Reference, shared: set[int]) -> Template:
    """Return a reference's prompt, with None for each token that not all references have."""
    return tuple(token if token in shared else None for token in reference.prompt)


def _shared_response(references: list[Reference]) -> int:
    """Return how many positions of the references' forced responses correspond."""
    responses = [reference.response for reference in references]
    return len(responses[0] if len(set(map(len, responses))) == 1 else commonprefix(responses))


def _positions_in(reference: Reference, template: Template, n_response: int) -> list[int]:
    """Return the reference's counterpart of each position of the template, or -1; then its response's positions."""
    own = {row: position for position, row in enumerate(counterparts(template, reference.prompt, fill=False))}
    end = len(reference.prompt)
    return [own.get(row, -1) for row in range(len(template))] + list(range(end, end + n_response))


def _sinks(model: CheckedModel, references: list[Reference], journal: Journal) -> Iterator[set[int]]:
    """Yield the positions of each reference's attention sinks: the first token, and any words that are like it."""
    residuals = [(layer, "resid_post") for layer in range(model.n_layers)]
    measured = _measure(model, references, [{}] * len(references), residuals, norms, journal)
    for reference, by_layer in zip(references, measured, strict=True):
        lengths = np.stack(by_layer)
        words = [position for position in reference.words if position] or [0]
        usual = np.quantile(lengths[:, words], 0.5, axis=1, method="lower")
        yield {0, *(position for position in words if (lengths[:, position] > SINK * usual).any())}


def _measure(
    model: CheckedModel,
    references: list[Reference],
    requests: list[MeasureRequest],
    sites: Sites,
    keep: Callable[..., Any],
    journal: Journal,
) -> Iterator[list[np.ndarray]]:
    """Yield what `keep` makes of each site in each reference. Only a few references are held in memory at a time."""
    remaining = iter(requests)
    batch_size = max(1, _POSITIONS_AT_ONCE // (1 + len(requests[0].get("positions", ()))))
    for batch in batched(references, model):
        for start in range(0, len(batch), batch_size):
            encoded = [model.encoder.in_form(item.case, item.form) for item in batch[start : start + batch_size]]
            work = list(zip(encoded, remaining, strict=False))
            for out in collected(model, work, {"sites": sites, "keep": keep}, journal):
                yield [value.numpy() for value in out["values"]]


def _only_first_tokens() -> MechdxError:
    return MechdxError(
        "`over` offers a first token and nothing else, and a first token's activations are unlike any other's. "
        "Give prompts of two or more tokens."
    )
