"""Which heads to scale, and by how much: a screen of all, exact trials of the best, then sets of them.

Only the discovery half is looked at.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain, zip_longest
from typing import TypeVar

import numpy as np

from mechdx.core.edits import Scale
from mechdx.core.progress import progress_bar
from mechdx.diagnosis.mechanism.context import Head, Heads, MechanismContext
from mechdx.engine.attribution import Contrast
from mechdx.engine.interventions import Variant
from mechdx.engine.sweeps import Sweep
from mechdx.models.base import Capability
from mechdx.stats.bootstrap import Floats

Item = TypeVar("Item")

SCREENED = 4
"""The most failures on which every head is silenced."""
SHORTLIST = 20
"""The most heads that go on from the screen."""
VERIFIED = 20
"""The most cases on which those heads are silenced."""
TRIED = 40
"""The most cases on which sets of heads are scaled."""
SLOPES = 24
"""At most this many failures give gradients."""
NEARLY = 0.85
"""A smaller set is preferred if it fixes this share of what the best one does."""
_TRIAL_ORDER = (
    *((1, factor) for factor in (0.0, -1.0)),
    *((size, -1.0) for size in (3, 5)),
    (3, 0.0),
    (-2, 2.0),
    (1, -0.5),
    (1, 0.5),
    (2, -1.0),
    (8, -1.0),
    (5, -0.5),
    (-1, 2.0),
    (2, 0.0),
    (5, 0.0),
    (-4, 2.0),
    (1, 0.25),
    (4, -1.0),
)
"""Sizes and factors, in the order in which a budget buys them. A negative size counts the heads that help."""
_RUNNERS_UP = 2
_NEGATIONS = (-2.0, -1.0)


def most_rows(n_heads: int, cases: int) -> int:
    """Return the forward rows that a search takes when nothing limits it."""
    screen = 2 * min(SLOPES, cases) + min(SCREENED, cases) * (1 + n_heads)
    trials = 1 + len(_NEGATIONS) + len(_TRIAL_ORDER) + _RUNNERS_UP
    return screen + min(VERIFIED, cases) * (1 + min(SHORTLIST, n_heads)) + min(TRIED, cases) * trials


@dataclass(frozen=True)
class Scaled:
    """A trial: these heads' outputs are multiplied at every position. A head of None is the layer's whole site."""

    heads: Heads
    factor: float

    def variant(self, context: MechanismContext) -> Variant:
        return tuple(Scale(context.site_of(head), self.factor) for head in self.heads)


@dataclass
class Search:
    """All that was measured, by the cases' rows."""

    margins: dict[int, float] = field(default_factory=dict)
    """The margins of the model as it is."""
    scaled: dict[Scaled, dict[int, float]] = field(default_factory=dict)
    """The margins under each trial."""
    earned: dict[Scaled, dict[int, float]] = field(default_factory=dict)
    """As `scaled`, without the gains that come with a less likely answer: wrecking a model also lifts a margin."""
    failing: float = 0.5
    """The share of the discovery half that fails. Among the cases tried it is larger."""
    shortlist: list[Head] = field(default_factory=list)
    """From the head that does most harm to the one that helps most."""
    verified: list[int] = field(default_factory=list)
    """The cases on which the shortlist was silenced."""
    trials: list[Scaled] = field(default_factory=list)
    tried: list[int] = field(default_factory=list)
    """The cases on which the `trials` were run."""
    chosen: Scaled | None = None

    def gains(self, trial: Scaled, rows: Sequence[int]) -> Floats:
        """Return each case's gain in margin, on a scale that flattens far from zero so that no one case decides."""
        before = np.array([self.margins[row] for row in rows])
        after = np.array([self.earned[trial][row] for row in rows])
        unit = float(np.mean(np.abs(list(self.margins.values())))) or 1.0
        return np.asarray(np.tanh(after / unit) - np.tanh(before / unit))

    def overall(self, values: Floats, rows: Sequence[int]) -> float:
        """Return the mean of `values`, weighted as if failures were as common in `rows` as in the discovery half."""
        failed = np.array([self.margins[row] <= 0 for row in rows])
        sides = ((failed, self.failing), (~failed, 1 - self.failing))
        return float(sum(share * values[side].mean() for side, share in sides if side.any()))

    def flips(self, trial: Scaled) -> Floats:
        """Return, for each case tried, 1 if the trial fixes it, −1 if it breaks it, and else 0."""
        before, after = (
            np.array([margins[row] for row in self.tried]) > 0 for margins in (self.margins, self.earned[trial])
        )
        return np.asarray(after.astype(float) - before)

    def change(self, head: Head) -> float:
        """Return the change in the failures' mean margin when the head is silenced."""
        after = self.scaled[silenced(head)]
        return float(np.mean([after[row] - self.margins[row] for row in after if self.margins[row] <= 0] or [0]))

    @property
    def holding_back(self) -> list[Head]:
        """Heads without which the failures are clearly worse."""
        changes = {head: self.change(head) for head in self.shortlist}
        floor = max(map(abs, changes.values()), default=0) / 4
        return sorted((head for head in changes if changes[head] < -floor), key=changes.__getitem__)[:3]


def silenced(head: Head) -> Scaled:
    return Scaled((head,), 0.0)


def search(
    context: MechanismContext, state: Search, allowance: int, suspects: Sequence[Head], writers: Heads = ()
) -> None:
    """Fill in `state`, with at most `allowance` rows. `suspects` get an exact trial whatever the screen says.

    The `writers` of the wrong answer are negated together: they stand in for each other, so one alone does little.
    """
    study = context.study
    heads = context.heads
    rows = study.rows(confirming=False)
    failing = context.traceable(rows[study.failed[rows] == 1], TRIED)
    passing = context.traceable(rows[study.failed[rows] == 0], min(TRIED // 2, len(failing)))
    mixed = _interleaved(failing[::2], failing[1::2], passing)
    state.failing = float(study.failed[rows].mean())
    made = study.evaluator.call_budget.made

    def left() -> int:
        return allowance - (study.evaluator.call_budget.made - made)

    leaders = _by_slope(context, failing[: min(SLOPES, allowance // 16)])
    if n := min(SCREENED, len(failing), left() * 2 // 5 // (1 + len(heads))):
        leaders = _by_silence(context, state, heads, failing[:n]) + leaders
    elif left() // 3 >= 2 * (1 + context.model.n_layers + len(heads) // context.model.n_layers):
        leaders += _by_layer(context, state, failing[:2], left() // 3)
    size = min(SHORTLIST, max(int((left() / 2) ** 0.5), 2))
    shortlist = _interleaved(*leaders, suspects)[:size]
    state.verified = mixed[: min(VERIFIED, left() * 2 // 5 // (1 + size))]
    if not (shortlist and state.verified):
        return
    _measure(context, state, "silencing heads", [silenced(head) for head in shortlist], state.verified)
    harm = {head: state.overall(state.gains(silenced(head), state.verified), state.verified) for head in shortlist}
    state.shortlist = sorted(shortlist, key=lambda head: -harm[head])

    trials = _planned_trials([head for head in state.shortlist if harm[head] > 0], state.holding_back, len(heads) // 2)
    negated = [Scaled(writers, factor) for factor in _NEGATIONS if writers]
    trials = list(dict.fromkeys([*trials[:2], *negated, *trials[2:]]))
    state.tried = mixed[: min(TRIED, max(left() // (1 + len(trials)), min(16, left() // 4)))]
    if not (trials and state.tried):
        return
    trials = trials[: left() // len(state.tried) - 1]
    _measure(context, state, "scaling heads", trials, state.tried)
    state.trials = trials
    state.chosen = _smallest_good_trial(state, trials)


def _measure(
    context: MechanismContext, state: Search, title: str, trials: Sequence[Scaled], rows: Sequence[int]
) -> None:
    """Run the trials that these rows lack, and record their margins."""
    wanted = {row: [trial for trial in trials if row not in state.scaled.get(trial, ())] for row in rows}
    wanted = {row: missing for row, missing in wanted.items() if missing}
    sweep = Sweep(direction="clean", watch=True)
    variants = {trial: trial.variant(context) for trial in trials}
    work = [(context.pairs[row], [variants[trial] for trial in missing]) for row, missing in wanted.items()]
    swept = context.sweep(title, sweep, work)
    for (row, missing), scores in zip(wanted.items(), swept, strict=True):
        state.margins[row] = scores.clean
        earned = np.where(scores.also["probability"] < 1, np.minimum(scores.patched, scores.clean), scores.patched)
        for trial, raw, kept in zip(missing, scores.patched, np.nan_to_num(earned, nan=-np.inf), strict=True):
            state.scaled.setdefault(trial, {})[row] = float(raw)
            state.earned.setdefault(trial, {})[row] = float(kept)


def _by_slope(context: MechanismContext, rows: list[int]) -> list[list[Head]]:
    """Return rankings by the gradient: heads that harm, heads that help, and heads that matter either way."""
    model = context.model
    heads = context.heads
    if not rows or model.lacks(Capability.GRADIENTS, prove=False):
        return []
    inputs_by_media = {tuple(context.pairs[row].clean.media): context.pairs[row].clean for row in rows}
    if not all(model.checks.of(encoded, ["gradients"])["gradients"].passed for encoded in inputs_by_media.values()):
        return []
    layers = sorted({layer for layer, _ in heads})
    context.spend(2 * len(rows))
    contrast = Contrast(model=model, journal=context.journal, noise_scale=0, shortcuts=True, memory=None)
    with model.in_use(), progress_bar("screening heads", len(rows), context.journal, context.study.progress):
        grids = list(contrast.slopes([context.pairs[row] for row in rows], [(layer, context.site) for layer in layers]))
    slopes = np.nan_to_num([[grid[layers.index(layer), head or 0] for layer, head in heads] for grid in grids])
    mean = slopes.mean(0)
    return [_ranked(heads, -mean), _ranked(heads, mean)[:3], _ranked(heads, np.abs(slopes).mean(0))[:2]]


def _by_silence(context: MechanismContext, state: Search, heads: Sequence[Head], rows: list[int]) -> list[list[Head]]:
    """Return rankings by silencing each head.

    A head that is far too strong saturates what follows, so the gradient misses it and only an exact trial shows it.
    """
    _measure(context, state, "screening heads", [silenced(head) for head in heads], rows)
    gains = np.array([state.gains(silenced(head), rows) for head in heads])
    return [_ranked(heads, gains.mean(1)), _ranked(heads, gains.max(1))[:3], _ranked(heads, -gains.mean(1))[:2]]


def _by_layer(context: MechanismContext, state: Search, rows: list[int], allowance: int) -> list[list[Head]]:
    """Return a ranking where not every head can be tried: layers are silenced, then the heads of the worst."""
    layers: dict[int, Heads] = {}
    for head in context.heads:
        layers[head[0]] = (*layers.get(head[0], ()), head)
    trials = [Scaled(heads, 0.0) for heads in layers.values()]
    _measure(context, state, "screening layers", trials, rows)
    trials.sort(key=lambda trial: -state.gains(trial, rows).mean())
    heads = [head for trial in trials for head in trial.heads][: allowance // len(rows) - len(trials) - 2]
    return _by_silence(context, state, heads, rows)[:1] if heads else []


def _planned_trials(harming: list[Head], helping: list[Head], largest: int) -> list[Scaled]:
    """Return the scalings to try. No set has over `largest` heads, so that a control of as many others exists."""
    trials = [
        Scaled(tuple((harming if n > 0 else helping)[: min(abs(n), largest)]), factor) for n, factor in _TRIAL_ORDER
    ]
    trials += [Scaled((head,), -1.0) for head in harming[1 : 1 + _RUNNERS_UP]]
    return [trial for trial in dict.fromkeys(trials) if trial.heads]


def _smallest_good_trial(state: Search, trials: Sequence[Scaled]) -> Scaled | None:
    """Return the trial with the fewest heads among those that do nearly as well as the best."""
    net = {trial: state.overall(state.flips(trial), state.tried) for trial in trials}
    if not (good := [trial for trial in trials if 0 < net[trial] >= NEARLY * max(net.values())]):
        return None
    rank = {head: place for place, head in enumerate(state.shortlist)}
    heads = min(good, key=lambda trial: (len(trial.heads), trial.factor > 1, rank.get(trial.heads[0], -1))).heads
    same_heads = (trial for trial in good if trial.heads == heads)
    return max(same_heads, key=lambda trial: (net[trial], state.overall(state.gains(trial, state.tried), state.tried)))


def _ranked(heads: Sequence[Head], scores: Floats) -> list[Head]:
    return [heads[index] for index in np.argsort(-scores, kind="stable")]


def _interleaved(*rankings: Iterable[Item]) -> list[Item]:
    """Return the first of each ranking, then the second of each, and so on, without repeats."""
    return [item for item in dict.fromkeys(chain.from_iterable(zip_longest(*rankings))) if item is not None]
