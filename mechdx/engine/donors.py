"""Values to patch in that come from no second prompt: zeros, means over cases, or another model's run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from mechdx.core.case import Case
from mechdx.core.edits import Splice
from mechdx.core.errors import MechdxError
from mechdx.core.journal import Journal
from mechdx.core.sites import Site
from mechdx.core.stacks import DESCRIPTIONS
from mechdx.engine.capture import measure_runs
from mechdx.engine.inputs.pairs import Given, Pair
from mechdx.engine.job_types import JobOptions, Measured, MeasureRequest
from mechdx.engine.model_sites import site_shape, sites_in

if TYPE_CHECKING:
    from mechdx.engine.checked_model import CheckedModel
    from mechdx.engine.references import Template, ValuesBySite
    from mechdx.engine.worker.types import SiteKey


def zeroed(pairs: Sequence[Pair], sites: Sequence[SiteKey]) -> list[Pair]:
    """Return the pairs, given zeros at these sites."""
    import torch

    zeros = Given(dict.fromkeys(sites, torch.zeros(())))
    return [replace(pair, given=zeros) for pair in pairs]


@dataclass(frozen=True)
class Means:
    """Sites' means over some cases, position by position, as `Ablate(to="mean")` takes them."""

    values: ValuesBySite
    template: Template

    @classmethod
    def over(cls, model: CheckedModel, cases: Sequence[Case], sites: list[SiteKey]) -> Means:
        from mechdx.engine.references import encode_references, mean_values

        return cls(*mean_values(model, encode_references(model, cases), sites, progress=False))

    def given_to(self, pair: Pair) -> Pair:
        """Return the pair, given the mean that belongs to each of its tokens."""
        import torch

        from mechdx.engine.worker.templates import value_rows

        *rows, reply = value_rows(self.template, pair.clean.ids[: len(pair.clean) - pair.clean.reply], "mean")
        rows += range(reply, reply + pair.clean.reply)
        values = {site: torch.tensor(np.take(mean, rows, 0, mode="clip")) for site, mean in self.values.items()}
        return replace(pair, given=Given(values))


def across_models(
    clean: CheckedModel,
    corrupted: CheckedModel,
    pairs: Sequence[Pair],
    sites: list[SiteKey],
    direction: str,
    options: JobOptions,
    journal: Journal,
) -> list[Pair]:
    """Return the pairs, given the values of the model that is patched from: `clean` in denoising, else `corrupted`.

    Either way, the tokens to score are settled on the clean model's run.
    """
    from mechdx.engine.worker.measures.collect import whole_run

    def runs(model: CheckedModel, at: list[SiteKey], more: Sequence[MeasureRequest]) -> list[Measured]:
        work = [(pair.clean, {"score": pair.score, **extra}) for pair, extra in zip(pairs, more, strict=True)]
        names = list(dict.fromkeys(name for _, name in at))
        with model.in_use():
            return list(measure_runs(model, whole_run, names, work, {**options, "sites": at}, journal, weight=0))

    donors = references = runs(clean, sites if direction == "denoising" else [], [{}] * len(pairs))
    if direction != "denoising":
        donors = runs(corrupted, sites, [{"aim_at": run["logits"]} for run in references])
    return [
        replace(pair, given=Given(dict(zip(sites, donor["values"], strict=True)), donor["score"], reference["logits"]))
        for pair, donor, reference in zip(pairs, donors, references, strict=True)
    ]


def require_match(model: CheckedModel, source: CheckedModel, sites: Sequence[SiteKey]) -> None:
    """Raise an error that names the mismatch, unless one model's values at these sites can go into the other."""

    def require(what: str, ours: object, theirs: object) -> None:
        if ours != theirs:
            raise MechdxError(
                f"`source_model` does not match the model in {what}: {theirs} in {source.name}, and {ours} in "
                f"{model.name}. Use two models of one architecture and tokenizer, such as a fine-tune and its base."
            )

    require("its kind", DESCRIPTIONS[model.stack_kind], DESCRIPTIONS[source.stack_kind])
    labels = [getattr(one.encoder, "class_names", []) for one in (model, source)]
    require("the number of its labels", *map(len, labels))
    for number, names in enumerate(zip(*labels, strict=True)):
        require(f"label {number}", *map(repr, names))
    require("width", model.layout["width"], source.layout["width"])
    require("the number of layers", model.n_layers, source.n_layers)
    require("the size of its vocabulary", model.layout["vocabulary"], source.layout["vocabulary"])
    ours, theirs = _ordinary_tokens(model), _ordinary_tokens(source)
    if (token := min((n for n in ours.keys() & theirs.keys() if ours[n] != theirs[n]), default=None)) is not None:
        require(f"its tokens, such as number {token}", repr(ours[token]), repr(theirs[token]))
    for layer, name in sites:
        if name == "features":
            spliced = [[edit for edit in one.edits if isinstance(edit, Splice)] for one in (model, source)]
            require("its dictionary", *([edit for edit in edits if edit.site.layer == layer] for edits in spliced))
        shapes = [site_shape(one, sites_in(one, Site(name, layer))[0]) for one in (model, source)]
        require(
            f"the shape of `{name}` in layer {layer}", *(shape[:1] if name == "pattern" else shape for shape in shapes)
        )


def _ordinary_tokens(model: CheckedModel) -> dict[int, str]:
    """Return the tokens by id, but for the added ones: a fine-tune may give its base's reserved tokens new names."""
    tokenizer = model.encoder.tokenizer
    added = set(tokenizer.get_added_vocab().values())
    return {number: token for token, number in tokenizer.get_vocab().items() if number not in added}
