"""Which heads or neurons to scale, and by how much: a screen of all, exact trials of the best, then sets of them.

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
from mechdx.core.sites import Site
from mechdx.core.stacks import StackKind
from mechdx.diagnosis.mechanism.context import MechanismContext
from mechdx.diagnosis.mechanism.swamping import swamping_neurons
from mechdx.diagnosis.mechanism.units import Units, layers_with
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
NEURONS = 5
"""The most neurons that the gradient puts forward as harmful."""
VERIFIED = 20
"""The most cases on which those units are silenced."""
TRIED = 40
"""The most cases on which sets of units are scaled."""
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
"""Sizes and factors, in the order in which a budget buys them. A negative size counts the units that help."""
_RUNNERS_UP = 2
_NEURON_TRIALS = ((1, 0.0), (3, 0.0), (1, -1.0), (5, -1.0))
_RIVAL = 0.5
"""A neuron gets an exact trial if its slope is this share of the most harmful head's."""
_NEGATIONS = (-2.0, -1.0)


def most_rows(n_heads: int, cases: int) -> int:
    """Return the forward rows that a search takes when nothing limits it."""
    screen = 2 * min(SLOPES, cases) + min(SCREENED, cases) * (2 + n_heads)
    trials = 1 + len(_NEGATIONS) + len(_TRIAL_ORDER) + len(_NEURON_TRIALS) + 2 * _RUNNERS_UP
    return screen + min(VERIFIED, cases) * (1 + min(SHORTLIST, n_heads) + NEURONS) + min(TRIED, cases) * trials


@dataclass(frozen=True)
class Scaled:
    """A trial: these units' outputs are multiplied at every position."""

    units: Units
    factor: float

    def variant(self) -> Variant:
        return tuple(Scale(unit, self.factor) for unit in self.units)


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
    shortlist: list[Site] = field(default_factory=list)
    """From the unit that does most harm to the one that helps most."""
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

    def change(self, unit: Site) -> float:
        """Return the change in the failures' mean margin when the unit is silenced."""
        after = self.scaled[silenced(unit)]
        return float(np.mean([after[row] - self.margins[row] for row in after if self.margins[row] <= 0] or [0]))

    @property
    def holding_back(self) -> list[Site]:
        """Units without which the failures are clearly worse."""
        changes = {unit: self.change(unit) for unit in self.shortlist}
        floor = max(map(abs, changes.values()), default=0) / 4
        return sorted((unit for unit in changes if changes[unit] < -floor), key=changes.__getitem__)[:3]


def silenced(unit: Site) -> Scaled:
    return Scaled((unit,), 0.0)


def search(
    context: MechanismContext, state: Search, allowance: int, suspects: Sequence[Site], writers: Units = ()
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

    leaders, neurons = _by_slope(context, failing[: min(SLOPES, allowance // 16)])
    mlps = layers_with(context.model, "neurons") if context.model.stack_kind == StackKind.DECODER else []
    neurons = _interleaved(swamping_neurons(context, mlps, failing[: min(SCREENED, allowance // 32)])[:2], neurons)
    if n := min(SCREENED, len(failing), left() * 2 // 5 // (1 + len(heads))):
        leaders = _by_silence(context, state, heads, failing[:n]) + leaders
    elif left() // 3 >= 2 * (1 + context.model.n_layers + len(heads) // context.model.n_layers):
        leaders += _by_layer(context, state, failing[:2], left() // 3)
    size = min(SHORTLIST, max(int((left() / 2) ** 0.5), 2))
    neurons = neurons[: min(max(size // 3, 1), NEURONS)]
    shortlist = [*neurons, *_interleaved(*leaders, suspects)[:size]]
    state.verified = mixed[: min(VERIFIED, left() * 2 // 5 // (1 + len(shortlist)))]
    if not (shortlist and state.verified):
        return
    _measure(context, state, "silencing units", [silenced(unit) for unit in shortlist], state.verified)
    harm = {unit: state.overall(state.gains(silenced(unit), state.verified), state.verified) for unit in shortlist}
    state.shortlist = sorted(shortlist, key=lambda unit: -harm[unit])

    trials = _planned_trials([unit for unit in state.shortlist if harm[unit] > 0], state.holding_back, len(heads) // 2)
    negated = [Scaled(writers, factor) for factor in _NEGATIONS if writers]
    trials = list(dict.fromkeys([*trials[:2], *negated, *trials[2:]]))
    state.tried = mixed[: min(TRIED, max(left() // (1 + len(trials)), min(16, left() // 4)))]
    if not (trials and state.tried):
        return
    trials = trials[: left() // len(state.tried) - 1]
    _measure(context, state, "scaling units", trials, state.tried)
    state.trials = trials
    state.chosen = _smallest_good_trial(state, trials)


def _measure(
    context: MechanismContext, state: Search, title: str, trials: Sequence[Scaled], rows: Sequence[int]
) -> None:
    """Run the trials that these rows lack, and record their margins."""
    wanted = {row: [trial for trial in trials if row not in state.scaled.get(trial, ())] for row in rows}
    wanted = {row: missing for row, missing in wanted.items() if missing}
    sweep = Sweep(direction="clean", watch=True)
    variants = {trial: trial.variant() for trial in trials}
    work = [(context.pairs[row], [variants[trial] for trial in missing]) for row, missing in wanted.items()]
    swept = context.sweep(title, sweep, work)
    for (row, missing), scores in zip(wanted.items(), swept, strict=True):
        state.margins[row] = scores.clean
        earned = np.where(scores.also["probability"] < 1, np.minimum(scores.patched, scores.clean), scores.patched)
        for trial, raw, kept in zip(missing, scores.patched, np.nan_to_num(earned, nan=-np.inf), strict=True):
            state.scaled.setdefault(trial, {})[row] = float(raw)
            state.earned.setdefault(trial, {})[row] = float(kept)


def _by_slope(context: MechanismContext, rows: list[int]) -> tuple[list[list[Site]], list[Site]]:
    """Return rankings of the heads by the gradient (harmful, helpful, either way), and the neurons that rival them."""
    model = context.model
    heads = context.heads
    if not rows or model.lacks(Capability.GRADIENTS, prove=False):
        return [], []
    inputs_by_media = {tuple(context.pairs[row].clean.media): context.pairs[row].clean for row in rows}
    if not all(model.checks.of(encoded, ["gradients"])["gradients"].passed for encoded in inputs_by_media.values()):
        return [], []
    mlps = [(layer, "neurons") for layer in layers_with(model, "neurons")]
    if mlps and not all(model.checks.of(one, ["neurons"])["neurons"].passed for one in inputs_by_media.values()):
        mlps = []
    sites = [*mlps, *dict.fromkeys(head.key for head in heads)]
    context.spend(2 * len(rows))
    contrast = Contrast(model=model, journal=context.journal, noise_scale=0, shortcuts=True, memory=None)
    with model.in_use(), progress_bar("screening units", len(rows), context.journal, context.study.progress):
        slopes = np.nan_to_num(list(contrast.slopes([context.pairs[row] for row in rows], sites)))
    harm, size = -slopes.mean(0), np.abs(slopes).mean(0)
    at_heads = ([sites.index(head.key) for head in heads], [head.index or 0 for head in heads])
    rankings = [_ranked(heads, harm[at_heads]), _ranked(heads, -harm[at_heads])[:3], _ranked(heads, size[at_heads])[:2]]

    def strongest_neurons(scores: Floats, floor: float, most: int) -> list[Site]:
        of_neurons = scores[: len(mlps)]
        places, indices = np.unravel_index(np.argsort(-of_neurons, None, kind="stable")[:most], of_neurons.shape)
        cells = zip(places.tolist(), indices.tolist(), strict=True)
        return [Site("neurons", mlps[place][0], index) for place, index in cells if scores[place, index] > floor]

    # Zeroing a strong neuron is a long step, so a large slope counts whatever its sign.
    harmful = strongest_neurons(harm, _RIVAL * max(harm[at_heads].max(), 0), NEURONS)
    return rankings, _interleaved(harmful, strongest_neurons(size, size[at_heads].max(), 2))


def _by_silence(context: MechanismContext, state: Search, heads: Sequence[Site], rows: list[int]) -> list[list[Site]]:
    """Return rankings by silencing each head.

    A head that is far too strong saturates what follows, so the gradient misses it and only an exact trial shows it.
    """
    _measure(context, state, "screening heads", [silenced(head) for head in heads], rows)
    gains = np.array([state.gains(silenced(head), rows) for head in heads])
    return [_ranked(heads, gains.mean(1)), _ranked(heads, gains.max(1))[:3], _ranked(heads, -gains.mean(1))[:2]]


def _by_layer(context: MechanismContext, state: Search, rows: list[int], allowance: int) -> list[list[Site]]:
    """Return a ranking where not every head can be tried: layers are silenced, then the heads of the worst."""
    layers: dict[int, Units] = {}
    for head in context.heads:
        layers[head.key[0]] = (*layers.get(head.key[0], ()), head)
    trials = [Scaled(heads, 0.0) for heads in layers.values()]
    _measure(context, state, "screening layers", trials, rows)
    trials.sort(key=lambda trial: -state.gains(trial, rows).mean())
    heads = [head for trial in trials for head in trial.units][: allowance // len(rows) - len(trials) - 2]
    return _by_silence(context, state, heads, rows)[:1] if heads else []


def _planned_trials(harming: list[Site], helping: list[Site], largest: int) -> list[Scaled]:
    """Return the scalings to try. No set has over `largest` units, so that a control of as many others exists."""

    def trials_of(order: Sequence[tuple[int, float]], neurons: bool) -> list[Scaled]:
        harmful, helpful = ([unit for unit in units if _is_neuron(unit) == neurons] for units in (harming, helping))
        sets = [Scaled(tuple((harmful if n > 0 else helpful)[: min(abs(n), largest)]), factor) for n, factor in order]
        return sets + [Scaled((unit,), 0.0 if neurons else -1.0) for unit in harmful[1 : 1 + _RUNNERS_UP]]

    heads, neurons = trials_of(_TRIAL_ORDER, False), trials_of(_NEURON_TRIALS, True)
    early = 1 if harming and _is_neuron(harming[0]) else 0
    trials = [*neurons[:early], *heads[:4], *_interleaved(neurons[early:], heads[4:])]
    return [trial for trial in dict.fromkeys(trials) if trial.units]


def _is_neuron(unit: Site) -> bool:
    return unit.name == "neurons"


def _smallest_good_trial(state: Search, trials: Sequence[Scaled]) -> Scaled | None:
    """Return the trial with the fewest units among those that do nearly as well as the best.

    Among thousands, some neuron helps by breaking a circuit that it has no part in, above all if it is negated. So
    neurons have to beat the heads or mend every case, and negated ones count only if nothing else does nearly as well.
    """
    net = {trial: state.overall(state.flips(trial), state.tried) for trial in trials}
    if not (good := [trial for trial in trials if 0 < net[trial] >= NEARLY * max(net.values())]):
        return None
    of_heads = max((net[trial] for trial in trials if not _is_neuron(trial.units[0])), default=0)
    enough = min(of_heads, state.failing - 1e-6)
    good = [trial for trial in good if not _is_neuron(trial.units[0]) or net[trial] > enough + 1e-9]
    good = [trial for trial in good if trial.factor >= 0 or not _is_neuron(trial.units[0])] or good
    rank = {unit: place for place, unit in enumerate(state.shortlist)}
    units = min(good, key=lambda trial: (len(trial.units), trial.factor > 1, rank.get(trial.units[0], -1))).units
    same_units = (trial for trial in good if trial.units == units)
    return max(same_units, key=lambda trial: (net[trial], state.overall(state.gains(trial, state.tried), state.tried)))


def _ranked(units: Sequence[Site], scores: Floats) -> list[Site]:
    return [units[index] for index in np.argsort(-scores, kind="stable")]


def _interleaved(*rankings: Iterable[Item]) -> list[Item]:
    """Return the first of each ranking, then the second of each, and so on, without repeats."""
    return [item for item in dict.fromkeys(chain.from_iterable(zip_longest(*rankings))) if item is not None]
