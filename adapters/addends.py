"""Finds what a layer adds to its residual.

`attn_out` and `mlp_out` are whichever outputs turn out to be added, so norms after a block and residual multipliers
need no table of architectures. Where a norm follows the sum, as in BERT, `resid_mid` is the sum before that norm.
"""

from __future__ import annotations

from itertools import product
from typing import TYPE_CHECKING

from .layer_recording import is_linear
from .probe import is_attention_call
from .residual_sums import adds_up, coefficients

if TYPE_CHECKING:
    from mechdx.engine.worker.types import ResidualSum

    from .layer_recording import LayerRecording
    from .probe import Event


_TOTALS = {"attn_out": "resid_mid", "cross_attn_out": "resid_cross", "mlp_out": "_summed"}
"""What the residual is called once each has been added, unless it is the layer's output."""


class _Sum:
    """`total` is `base` plus the `addends`. `factors` multiply the base and then each addend."""

    def __init__(self, base: Event, addends: tuple[Event, ...], total: Event, factors: list[float]) -> None:
        self.base = base
        self.addends = addends
        self.total = total
        self.factors = factors


def find_addends(layer: LayerRecording, mixer: str | None, sublayers: dict[str, Event]) -> dict[str, ResidualSum]:
    """Add what the layer's sublayers write, and the residuals between. Return the sum that checks each.

    `sublayers` has, in order, the name of each attention's addend and the earliest output that may be it.
    """
    sums: dict[str, ResidualSum] = {}
    base_name = "resid_pre"
    for name in (*sublayers, "mlp_out"):
        base = layer.events[base_name]
        if base is layer.exit:
            break
        candidates = layer.residual_shaped("output", sublayers[name].order - 1 if name in sublayers else base.order)
        if name in sublayers and not layer.probes.is_decoder_only:
            candidates = _before_next_matrix(layer, sublayers[name], candidates)
        choices: list[tuple[Event, ...]] = [(event,) for event in candidates]
        match = _find_sum(layer, base, choices, earliest=True) or _find_sum_after_norm(layer, base, choices)
        if match is None:
            return _find_parallel_addends(layer, mixer, candidates) if mixer and name == "attn_out" else sums
        calls = (event for event in layer.inside if is_attention_call(event.op))
        if name == "mlp_out" and any(base.order < call.order < match.total.order for call in calls):
            break  # what is added here comes from a further attention
        if match.base is not base:
            base_name = f"_normed_{base_name}"
            layer.add(base_name, match.base)
        sums |= _add_sum(layer, (name,), base_name, match)
        base_name = sums[name]["total"]
    return sums


def _before_next_matrix(layer: LayerRecording, output: Event, candidates: list[Event]) -> list[Event]:
    """Return the candidates up to the next linear map after an attention's `output`. Later ones are not its own."""
    later = (event for event in layer.inside if event.order > output.order and is_linear(layer.module(event.path)))
    end = next((event.order for event in later), layer.exit.order)
    return [event for event in candidates if event.order < end]


def _find_sum_after_norm(layer: LayerRecording, before: Event, choices: list[tuple[Event, ...]]) -> _Sum | None:
    """Return a sum whose base is the output of the norm that the last sum, `before`, went into."""
    normed = layer.probes.plain.get((before.path, None, "output"))
    if before is layer.entry or normed is None or layer.probes.rows(normed) is None:
        return None
    later = [
        addends for addends in choices if addends[0].order > normed.order and not layer.same_rows(addends[0], normed)
    ]
    return _find_sum(layer, normed, later, earliest=True)


def output_factor(layer: LayerRecording) -> float | None:
    """Return the factor that the residual gets after the MLP is added; None if unclear.

    What else joins it before that factor, as Gemma 4's per-layer input does, becomes the site `_late_out`.
    """
    if "_summed" not in layer.events:
        return 1.0
    summed = layer.events["_summed"]
    later = [event for event in layer.residual_shaped("output", summed.order) if event is not layer.exit]
    choices = [(), *((event,) for event in later if not layer.same_rows(event, summed))]
    final_sum = _find_sum(layer, summed, choices, earliest=False)
    if final_sum is None:
        return None
    factor, *others = final_sum.factors
    if others and abs(others[0] / factor - 1) < 4 * layer.probes.eps:
        layer.add("_late_out", final_sum.addends[0])
    return factor


def _find_parallel_addends(layer: LayerRecording, mixer: str, candidates: list[Event]) -> dict[str, ResidualSum]:
    """Do the work of `find_addends` for a layer whose attention and MLP run side by side."""
    attention = [event for event in candidates if event.within(mixer)] or candidates
    others = [event for event in layer.residual_shaped("output", 0) if not event.within(mixer)]
    both = _find_sum(layer, layer.entry, list(product(attention, others)), earliest=False)
    return _add_sum(layer, ("attn_out", "mlp_out"), "resid_pre", both) if both else {}


def _find_sum(layer: LayerRecording, base: Event, choices: list[tuple[Event, ...]], earliest: bool) -> _Sum | None:
    """Return the choice of addends that makes a later tensor out of `base`, preferring late and unscaled ones.

    With `earliest` the total is the first such tensor that enters a module; otherwise only the layer's output is tried.
    """
    totals = layer.residual_shaped("input", base.order) if earliest else []
    for total in [*totals, layer.exit]:
        if total is not layer.exit and layer.same_rows(total, base):
            continue
        possible = [
            addends
            for addends in reversed(choices)
            if all(event.order < total.order and not layer.same_rows(event, total) for event in addends)
        ]
        terms = [[layer.rows(event) for event in (base, *addends)] for addends in possible]
        for addends, parts in zip(possible, terms, strict=True):
            if adds_up(layer.rows(total), parts, layer.probes.eps):
                return _Sum(base, addends, total, [1.0] * len(parts))
        for addends, parts in zip(possible, terms, strict=True):
            if factors := coefficients(layer.rows(total), parts, layer.probes.eps):
                return _Sum(base, addends, total, factors)
    return None


def _add_sum(layer: LayerRecording, names: tuple[str, ...], base: str, match: _Sum) -> dict[str, ResidualSum]:
    """Give the addends their `names` and the total its own, and return the sum under each name that it checks."""
    gain, *factors = match.factors
    for name, event, factor in zip(names, match.addends, factors, strict=True):
        site = layer.add(name, event)
        if factor != 1:
            site["scale"] = factor
    if match.total is layer.exit:
        total = "resid_post"
    else:
        total = _TOTALS[names[-1]]
        # The skip connection holds this very tensor, so only a write in place reaches it.
        layer.add(total, match.total)["in_place"] = True
    identity: ResidualSum = {"parts": [base, *names], "gain": gain, "total": total}
    sums = dict.fromkeys(names, identity)
    if base in ("resid_mid", "resid_cross"):
        sums[base] = identity
    return sums
