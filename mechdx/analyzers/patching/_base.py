"""The base of the patching analyzers: a source, its corruption, a metric, and the report of the effect."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
from annotated_types import Ge

from mechdx.analyzers.base.analyzer import Analyzer, Prepared
from mechdx.analyzers.base.estimates import format_bounds
from mechdx.analyzers.base.options import OfAStack
from mechdx.analyzers.base.types import Measurement, Signal
from mechdx.core.case import MEDIA, Case
from mechdx.core.errors import CaseError, RemoteFailure
from mechdx.core.formatting import averaged, bracketed, capitalized, count
from mechdx.core.journal import Journal
from mechdx.core.validation import Count, NonNegative
from mechdx.engine.attribution import Contrast
from mechdx.engine.inputs.answer_tokens import Metric, Target, opener_caveats
from mechdx.engine.inputs.pairs import Corruption, Pair, PairKind, make_pair, without_media
from mechdx.engine.inputs.prompt_form import form_texts
from mechdx.engine.inputs.scored_positions import Scored, check_scored, listed
from mechdx.engine.inputs.spans import ranges
from mechdx.engine.sweeps import Scores, Sweep
from mechdx.models.base import Capability
from mechdx.models.batching import Item, batched
from mechdx.stats import bootstrap

if TYPE_CHECKING:
    from mechdx.engine.model import WhiteBoxModel

EFFECT_SIGNALS = (
    Signal("clean", "The clean run's score.", bad="low", from_correctness=True),
    Signal("corrupted", "The corrupted run's score.", from_correctness=True),
    Signal("effect", "The clean score minus the corrupted one.", from_correctness=True),
)


class _MetricInfo(NamedTuple):
    """What the report needs to know of a built-in metric."""

    name: str
    """What a finding calls the metric."""
    min_effect: float
    """The smallest effect that is worth dividing by."""


_METRICS = {
    "margin": _MetricInfo("logit difference", 1.0),
    "logprob": _MetricInfo("log-probability", 1.0),
    "prob": _MetricInfo("probability", 0.05),
    "prob_diff": _MetricInfo("probability difference", 0.05),
    "kl": _MetricInfo("KL divergence from the clean run", 0.05),
}
_MIN_MEAN_EFFECT = 0.05
"""The smallest effect on a mean over positions that is worth dividing by. Most positions take no part in an effect."""


@dataclass(frozen=True)
class CaseWithPair:
    """A prepared case of an analyzer that will need the case again, for a second round."""

    case: Case = field(repr=False)
    pair: Pair


@dataclass(frozen=True)
class PairedScores:
    """One case's clean and corrupted inputs, and their scores with and without patches."""

    pair: Pair
    scores: Scores
    weak: bool
    """Whether the effect is too small to divide by."""

    @property
    def effect(self) -> float:
        """The clean score minus the corrupted one."""
        return self.scores.clean - self.scores.corrupted


@dataclass(frozen=True)
class Effect:
    """The corruption's effect over all cases."""

    summary: dict[str, Any]
    sentence: str
    weak: bool
    noise: float
    """Changes of score no larger than this are rounding."""


@contextmanager
def tolerate_server_failure(journal: Journal, work: str) -> Iterator[None]:
    """Turn a server failure in a second round into a caveat, so that what was measured is still reported."""
    try:
        yield
    except RemoteFailure as failure:
        journal.caveat(f"The server failed before {work} in all cases; the rest are null. {failure}")


def source_phrase(cases: Sequence[PairedScores]) -> str:
    """Return how a finding names the cases' source, such as "the image"."""
    names = {case.pair.source_name for case in cases}
    name = names.pop() if len(names) == 1 else "source"
    if name is None:
        return "the changed text"
    return f"the {name}" if name in (*MEDIA, "source") else f"the span {name!r}"


def last_phrase(case: PairedScores) -> str:
    """Return how a finding names the span `last`, without an article."""
    if case.pair.clean.answer_at is not None:
        return "answer position"
    return "scored stretch" if case.pair.scoring.positions else "last token"


@dataclass(frozen=True, kw_only=True)
class PatchingAnalyzer(OfAStack, Analyzer[Prepared]):
    """The base of analyzers that compare a clean run with a corrupted one, and patch between the two.

    A subclass builds each case's `pair` in `prepare`, and runs a `sweep` or a `contrast` in `measure`, where it wraps
    the scores with `measurement`. Its `conclude` starts from the `effect` over all cases.
    """

    family: ClassVar[str] = "patching"
    evidence: ClassVar[Literal["observational", "interventional"]] = "interventional"
    requires: ClassVar[frozenset[Capability]] = frozenset({Capability.HIDDEN_STATES, Capability.LOGITS})
    applies_to_modalities: ClassVar[frozenset[str]] = frozenset({"text", *MEDIA})

    source: str | None = None
    """The span, column or medium to study. By default: where a pair differs, else the medium, else the one span."""
    corruption: Corruption | None = None
    """By default "pair" if the case has a counterfactual, else "gray" (or silence) for media and "noise" for text."""
    metric: Metric = "margin"
    """Or a function from the answer position's logits to a number; it is given `case` too if it names it."""
    scored: Scored | None = None
    """Take the metric over "all" positions, these positions, or those that predict a named span's tokens."""
    target: Target | None = None
    """Explain the `expected` answer (the default if there is one) or the model's own prediction."""
    min_effect: NonNegative | None = None
    """Below it, ratios are null. By default 1 for an answer's margin or logprob, 0 for a function, else 0.05."""
    n_noise: Count = 3
    """Draws of noise to average over."""
    noise_scale: NonNegative = 3.0
    """The noise's size, in standard deviations of the embeddings."""
    shortcuts: bool = True
    """False takes the plain path: one whole forward pass a site."""
    memory: Annotated[float, Ge(0.001)] | None = None
    """Gigabytes that a sweep plans for, beside the weights. By default 2 on a CPU, and half of what a GPU has free."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_scored(self.scored, self.metric, self.target)

    @property
    def score_name(self) -> str:
        """What findings and plots call the metric."""
        if callable(self.metric):
            return "score"
        return _METRICS[self.metric].name if self.scored is None else f"mean {_METRICS[self.metric].name}"

    @property
    def threshold(self) -> float:
        """The smallest effect that is divided by: `min_effect`, or the metric's default."""
        if self.min_effect is not None:
            return self.min_effect
        if callable(self.metric):
            return 0.0
        return _METRICS[self.metric].min_effect if self.scored is None else _MIN_MEAN_EFFECT

    @property
    def corruption_kind(self) -> PairKind | None:
        """How a case's pair is made."""
        return self.corruption

    def resolve_options(self, model: WhiteBoxModel, cases: Sequence[Case]) -> Self:
        model.prefetch_spellings(cases, lambda case: self.pair(model, case).clean, self.checked_names)
        scored = self.scored if isinstance(self.scored, str | None) else listed(self.scored)
        return replace(self, min_effect=self.threshold, scored=scored)

    def pair(self, model: WhiteBoxModel, case: Case) -> Pair:
        """Return a case's clean and corrupted inputs, with the way to score them."""
        return make_pair(
            model,
            case,
            source=self.source,
            corruption=self.corruption_kind,
            metric=self.metric,
            target=self.target,
            scored=self.scored,
            noise_seeds=[case.seed(self.seed, "noise", draw) for draw in range(self.n_noise)],
        )

    def sweep(self, **options: Any) -> Sweep:
        """Return a sweep of exact patches under this analyzer's options, and these further fields of `Sweep`."""
        return Sweep(noise_scale=self.noise_scale, shortcuts=self.shortcuts, memory=self.memory, **options)

    def contrast(self, model: WhiteBoxModel, journal: Journal, weight: float = 1.0) -> Contrast:
        """Return the runner of gradient estimates and circuits, under this analyzer's options."""
        return Contrast(
            model=model,
            journal=journal,
            weight=weight,
            noise_scale=self.noise_scale,
            shortcuts=self.shortcuts,
            memory=self.memory,
        )

    def revisit(
        self, model: WhiteBoxModel, items: Sequence[Item], journal: Journal, activity: str
    ) -> Iterator[tuple[list[Item], list[Pair]]]:
        """Yield batches of items with their pairs, for a second round that depends on all cases' first.

        Args:
            model: The model to run.
            items: Objects with a `case`. The progress bar goes back by their number.
            journal: Receives the progress.
            activity: What the progress bar calls this round.
        """
        journal.advance(-len(items))
        for batch in batched(items, model):
            journal.announce(activity)
            yield batch, [self.pair(model, item.case) for item in batch]  # type: ignore[attr-defined]

    def subtitle(self, model: WhiteBoxModel, cases: Sequence[PairedScores], effect: Effect) -> str:
        """Return a plot's subtitle: the model, the number of cases and the two mean scores."""
        scores = f"clean {effect.summary['clean']:+.2f}, corrupted {effect.summary['corrupted']:+.2f}"
        return f"{model.name} · {count(len(cases), 'case')} · {self.score_name}: {scores}"

    @property
    def checked_names(self) -> list[str]:
        """The names of the checks that the model must pass before it is measured."""
        return ["resid_pre"]

    def measurement(self, model: WhiteBoxModel, pair: Pair, scores: Scores) -> Measurement:
        """Return one case's measurement of the effect, with a `PairedScores` as its data.

        Args:
            model: The model that was run.
            pair: The case's inputs.
            scores: What a sweep or a contrast gave for them.
        """
        effect = scores.clean - scores.corrupted
        if not math.isfinite(effect):
            raise CaseError(f"The scores are not finite (clean {scores.clean}, corrupted {scores.corrupted}).")
        paired = PairedScores(without_media(pair), scores, self._is_weak(effect, scores.noise))
        texts = self.scored_texts(model, pair, scores)
        caveats = list(pair.caveats)
        if paired.weak and abs(effect) >= self.threshold:
            caveats.append("The effect is within the dtype's own noise, so the case's own ratios are null.")
        elif paired.weak:
            caveats.append(
                f"The effect is too weak to divide by (min_effect={self.threshold:g}), so the raw scores are kept "
                "and the case's own ratios are null."
            )
        if self._prefers_foil(scores.clean):
            caveats.append("The clean run already prefers the foil, or another token, to the expected answer.")
        if pair.scoring.score.get("spellings") == [] and (pair.clean.final or pair.clean).answer_at is None:
            caveats += opener_caveats(texts["scored_for"])
        signals: dict[str, float | None] = {"clean": scores.clean, "corrupted": scores.corrupted, "effect": effect}
        return Measurement(signals, paired, caveats, texts)

    def scored_texts(self, model: WhiteBoxModel, pair: Pair, scores: Scores) -> dict[str, str]:
        """Return a case's columns of text: what was run, and which tokens were scored."""
        words = {
            name: [pair.scoring.labels.get(token) or model.encoder.words([token])[0] for token in ids]
            for name in ("for", "against")
            if (ids := scores.tokens[name])
        }
        if "answer" in pair.scoring.score:
            words = {"for": [model.encoder.text.joined(pair.scoring.score["answer"])]}
        if "next_tokens" in pair.scoring.score:
            words = {"for": [model.encoder.text.joined(pair.scoring.score["next_tokens"])]}
        texts = {f"scored_{name}": " | ".join(spellings) for name, spellings in words.items()}
        texts |= form_texts(model.encoder, pair.clean)
        if pair.scoring.positions:
            stretches = ranges(pair.scoring.positions)
            texts["scored_positions"] = ", ".join(f"{a} to {b - 1}" if b > a + 1 else str(a) for a, b in stretches)
        if pair.scoring.lead:
            texts["forced"] = "".join(model.encoder.labels(pair.scoring.lead))
        if pair.corrupted is not None:
            texts["corrupted_text"] = form_texts(model.encoder, pair.corrupted)["text"]
            if pair.shifted:
                texts["alignment"] = (
                    f"{len(pair.clean)} clean and {len(pair.corrupted)} corrupted tokens, aligned on the first "
                    f"{pair.alignment[0][2]} and the last {pair.alignment[1][2]}"
                )
        return texts

    def effect(self, model: WhiteBoxModel, cases: Sequence[PairedScores], journal: Journal) -> Effect:
        """Return the corruption's effect over all cases.

        Args:
            model: The model that was run.
            cases: The data that `measurement` gave each case.
            journal: Receives the caveats that concern the whole run.
        """
        clean = float(np.mean([case.scores.clean for case in cases]))
        corrupted = float(np.mean([case.scores.corrupted for case in cases]))
        estimate = bootstrap.mean(np.array([case.effect for case in cases]), self.seed)
        effect = float(estimate.value)
        noise = max(case.scores.noise for case in cases)
        weak = self._is_weak(effect, noise) or all(case.weak for case in cases)
        figures = bracketed(averaged(len(cases)), format_bounds(estimate, "{:.2f}".format))
        sentence = f"{self.contrast_phrase(model, clean, corrupted)}, an effect of {effect:.2f}{figures}."
        if weak:
            cancel = "" if all(case.weak for case in cases) else "The cases' effects cancel or are diluted. "
            limit = f"It has to reach {self.threshold:g} (`min_effect`)"
            if self.threshold < noise:
                limit = f"Rounding alone moves it by {noise:.2g}"
            sentence = f"There is too little to trace: {sentence} {cancel}{limit}."
        sentence = capitalized(sentence)
        if self._prefers_foil(clean):
            has_foil = any(spelling["against"] for case in cases for spelling in case.pair.scoring.score["spellings"])
            rival = "the foil" if has_foil else f"another {model.stack_kind.output}"
            on_average = " on average" if len(cases) > 1 else ""
            sentence += f" The model is wrong here: the clean run prefers {rival} to the expected answer{on_average}."

        if any(case.pair.corruption == "noise" for case in cases):
            journal.caveat("Noise takes a model off its usual inputs; a `corrupted` prompt gives firmer evidence.")
        if len({case.effect > 0 for case in cases if not case.weak}) > 1:
            journal.caveat("The effect is positive in some cases and negative in others, so the means partly cancel.")
        if noise > 0.01 * abs(effect):
            journal.caveat(
                f"In {model.describe()['dtype']}, rounding alone moved the {self.score_name} by up to "
                f"{noise:.2g}. Smaller differences mean nothing; float32 resolves them."
            )
        summary = {
            "clean": clean,
            "corrupted": corrupted,
            "effect": effect,
            "effect_interval": [estimate.low, estimate.high],
            "n_weak": sum(case.weak for case in cases),
            "rounding_noise": noise,
        }
        return Effect(summary, sentence, weak, noise)

    def contrast_phrase(self, model: WhiteBoxModel, clean: float, corrupted: float) -> str:
        """Return how a finding states the two mean scores."""
        return f"the corruption moves the {self.score_name} from {clean:+.2f} to {corrupted:+.2f}"

    def shortcut_checks(self, *sites: str) -> list[str]:
        """Return the checks that a sweep's shortcuts need at these sites; none if shortcuts are off."""
        return [f"sweep:{site}" for site in sites] if self.shortcuts else []

    def _is_weak(self, effect: float, noise: float) -> bool:
        """Return whether an effect is below the threshold, or within rounding noise."""
        return abs(effect) < self.threshold or abs(effect) <= noise

    def _prefers_foil(self, clean: float) -> bool:
        """Return whether a clean score says that another token beats the expected one."""
        return self.metric in ("margin", "prob_diff") and clean < 0
