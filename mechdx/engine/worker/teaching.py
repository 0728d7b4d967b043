"""Fitting small edits so that a model gives the right answers, and stays as it was on neutral text.

The loss is the cross-entropy of each example's answer, plus the KL divergence from the unedited model on one neutral
passage a step. The edits are made by `worker.edits`, as an edited model makes them.

Adam is not given the edits' own values, but changes to them in natural units. What is written is measured in the
spread of the residual stream, so one learning rate serves all models. What a low-rank edit reads is whitened, or the
few directions that dominate a site, such as an attention sink's, would take all of each step.
"""

from __future__ import annotations

from functools import partial
from math import ceil
from typing import TYPE_CHECKING

import torch

from mechdx.engine.worker.attention import to_device
from mechdx.engine.worker.edits import apply_edits
from mechdx.engine.worker.executor import apply
from mechdx.engine.worker.fitting import advance_share, edited_pass, example_batches, in_parts, store_examples, train
from mechdx.engine.worker.sites import unembed
from mechdx.engine.worker.sweep.batches import group_runs, start_runs

if TYPE_CHECKING:
    from typing import Literal, NotRequired, TypedDict

    from jaxtyping import Float
    from torch import Tensor

    from mechdx.engine.worker.fitting import Schedule, StoredBatch
    from mechdx.engine.worker.types import Actions, Advance, Envoy, JobCase, Layout, PassOutput, Run, Settings, SiteKey

    class Example(JobCase):
        role: Literal["fit", "held_out", "neutral"]
        positions: list[int]
        """Those whose next token counts, from the end."""
        shared: int
        """How many first tokens it has in common with all examples of its role."""
        answer: NotRequired[list[int]]
        """The token wanted after each of them. A neutral passage has none."""
        reference: NotRequired[Tensor]
        """Of a neutral passage, the unedited model's final states there."""

    class TeachingSettings(Settings):
        op: Literal["scale", "add", "low_rank"]
        sites: list[SiteKey]
        rank: int
        sampled_rows: int
        neutral_weight: float

    class Learner(TypedDict):
        """One site's edit, while it is fitted."""

        start: Tensor
        change: Tensor
        """What Adam sees."""
        unit: float
        whitening: NotRequired[Float[Tensor, "size size"]]

    class Taught(TypedDict):
        values: list[Tensor]
        """For each site, the `value` of its edit."""
        losses: list[float]
        held_out: list[tuple[float, bool]]
        """Of each such example, its loss, and whether greedy decoding would give its answer."""
        passes: int
        drifts: list[float]
        halved: list[int]


_STORING_SHARE = 0.1
_READING_SPEED = 24
"""A step turns what a low-rank edit reads by about this many times the learning rate, whatever the site's size."""
_SAMPLED_TOKENS = 64
_SAMPLED_BATCHES = 64
"""A site's covariance is taken from at most so many tokens of an example, and so many batches."""


def teach(
    root: Envoy,
    layout: Layout,
    examples: list[Example],
    settings: TeachingSettings,
    schedule: Schedule,
    advance: Advance | None = None,
) -> Taught:
    """Fit an edit at each site on the "fit" examples, and score the "held_out" ones under them."""
    settings = {**settings, "halved": []}
    examples = [example.copy() for example in examples]
    with torch.no_grad():
        stored, samples = _store(root, layout, examples, settings)
        advance_share(advance, _STORING_SHARE, 1)
        generator = torch.Generator().manual_seed(schedule["seed"])
        learners = [_learner(samples, number, settings, generator) for number in range(len(settings["sites"]))]
        logprobs = partial(_logprobs, root, layout, examples, learners, settings)
        passages = [(batch, row) for batch in stored["neutral"] for row in range(len(batch["numbers"]))]
        history = train(
            [learner["change"] for learner in learners],
            stored["fit"],
            partial(_answer_losses, examples, logprobs),
            schedule,
            settings,
            partial(advance_share, advance, 1 - _STORING_SHARE),
            partial(_divergence, root, layout, examples, logprobs, passages, settings["neutral_weight"]),
        )
        scores = {}
        for batch in stored["held_out"]:
            for rows in in_parts(batch, list(range(len(batch["runs"])))):
                for row, predicted in zip(rows, logprobs(batch, rows), strict=True):
                    answer = examples[number := batch["numbers"][row]]["answer"]
                    scores[number] = (float(_surprisal(predicted, answer)), predicted.argmax(-1).tolist() == answer)
        batches = [batch for of_role in stored.values() for batch in of_role]
        return {
            "values": [_value(learner, settings["op"]).cpu() for learner in learners],
            "losses": history,
            "held_out": [scores[number] for number in sorted(scores)],
            "passes": 2 * (len(batches) + len(history)),
            "drifts": [batch["drift"] for batch in batches if batch["cut"] or batch["drift"]],
            "halved": settings["halved"],
        }


def _store(
    root: Envoy, layout: Layout, examples: list[Example], settings: TeachingSettings
) -> tuple[dict[str, list[StoredBatch]], dict[SiteKey, Tensor]]:
    """Return the examples' batches by role, and some tokens' values at the sites and the residuals before them.

    An example is drawn only a few times, so storing its residual would cost more than it saves. Only the neutral ones
    are all run here, for their `reference`; of each other batch a sample is, which also checks its shared prefix.
    """
    sites = settings["sites"]
    wanted = sites if settings["op"] == "scale" else [*sites, *((layer, "resid_pre") for layer, _ in sites)]
    reads: Actions = {site: [{"op": "read", "keep": partial(_some_tokens, _SAMPLED_TOKENS)}] for site in wanted}
    whole: TeachingSettings = {
        **settings,
        "shortcuts": [name for name in settings["shortcuts"] if name != "skip_layers"],
    }
    stored: dict[str, list[StoredBatch]] = {}
    samples: dict[SiteKey, list[Tensor]] = {site: [] for site in reads}
    for role in ("fit", "held_out", "neutral"):
        numbers = [number for number, example in enumerate(examples) if example["role"] == role]
        runs = [start_runs(root, layout, examples[number], settings["shortcuts"])[0] for number in numbers]
        number_of = {id(run): number for number, run in zip(numbers, runs, strict=True)}
        stored[role] = []
        for group in group_runs(runs, "share_batches" in settings["shortcuts"]):
            n_sampled = {"fit": ceil(settings["sampled_rows"] * len(group) / len(runs)), "held_out": 1}.get(
                role, len(group)
            )
            shared = [examples[number_of[id(run)]]["shared"] for run in group]
            checked = []
            for batch, out in store_examples(root, layout, group[:n_sampled], 0, shared, reads, whole):
                checked.append(batch)
                for site, values in samples.items():
                    if role != "held_out" and len(values) < (1 if settings["op"] == "scale" else _SAMPLED_BATCHES):
                        values.append(out["reads"][site].flatten(0, 1))
                for row, run in enumerate(batch["runs"] if role == "neutral" else ()):
                    example = examples[number_of[id(run)]]
                    example["reference"] = _states(out, row, example).clone()
            cut = min(batch["cut"] for batch in checked)
            computed: list[Run] = [{**run, "length": run["length"] - cut} for run in group]
            stored[role].append(
                {
                    "numbers": [number_of[id(run)] for run in group],
                    "runs": group,
                    "layer": 0,
                    "cut": cut,
                    "drift": max(batch.get("drift", 0.0) for batch in checked),
                    "most_rows": max(map(len, example_batches(layout, computed, settings))),
                }
            )
    return stored, {site: torch.cat(values) for site, values in samples.items()}


def _some_tokens(most: int, value: Float[Tensor, "row position ..."]) -> Tensor:
    """Return the values at up to `most` positions, evenly spread from the first to the last."""
    positions = torch.linspace(0, value.shape[1] - 1, min(most, value.shape[1])).round().long()
    return value[:, to_device(positions, value)].float()


def _learner(
    samples: dict[SiteKey, Tensor], number: int, settings: TeachingSettings, generator: torch.Generator
) -> Learner:
    """Return the edit of one of the sites as it starts, which is as no change."""
    site = settings["sites"][number]
    values = samples[site]
    learner: Learner
    if settings["op"] == "scale":
        start = values.new_ones(values.shape[1], 1)
        learner = {"start": start, "change": torch.zeros_like(start), "unit": 1.0}
    else:
        residuals = samples[site[0], "resid_pre"].flatten(1)
        spread = float((residuals - residuals.median(0).values).square().mean(1).median().sqrt())
        start = torch.zeros_like(values[0])
        learner = {"start": start, "change": start.clone(), "unit": spread}
    if settings["op"] == "low_rank":
        flat = values.flatten(1).cpu().double()
        size = flat.shape[1]
        variances, axes = torch.linalg.eigh(flat.T @ flat / len(flat))
        floor = flat.square().mean(1).median().clamp_min(1e-12)  # what no sample shows is not read strongly
        whitening = (axes * (variances + floor).rsqrt()).T.float().to(values.device) / size**0.5
        learner["whitening"] = _READING_SPEED * whitening
        read = torch.randn(settings["rank"], size, generator=generator).to(values) @ whitening
        learner["start"] = torch.stack([read, torch.zeros_like(read)])
        learner["change"] = torch.zeros_like(learner["start"])
    return learner


def _value(learner: Learner, op: str) -> Tensor:
    """Return an edit's `value` as it is now."""
    if op != "low_rank":
        return learner["start"] + learner["unit"] * learner["change"]
    read, write = learner["change"]
    with torch.autocast(read.device.type, enabled=False):
        return learner["start"] + torch.stack([read @ learner["whitening"], learner["unit"] * write])


def _edit(op: str, value: Tensor, target: Tensor) -> None:
    apply_edits(target, [{"op": op, "value": value, "index": None, "on": "both"}], None, target.shape[1])


def _logprobs(
    root: Envoy,
    layout: Layout,
    examples: list[Example],
    learners: list[Learner],
    settings: TeachingSettings,
    batch: StoredBatch,
    rows: list[int],
) -> list[Float[Tensor, "position vocab"]]:
    """Run some rows under the edits, and return each one's log-probabilities at its `positions`."""
    op = settings["op"]
    edits = {site: partial(_edit, op, _value(one, op)) for site, one in zip(settings["sites"], learners, strict=True)}
    out = edited_pass(root, layout, batch, rows, edits, False, in_prefix=True)
    states = [_states(out, place, examples[batch["numbers"][row]]) for place, row in enumerate(rows)]
    return list(_read_out(root, layout, batch, torch.cat(states)).split([len(one) for one in states]))


def _states(out: PassOutput, row: int, example: Example) -> Float[Tensor, "position size"]:
    """Return a row's final states at its `positions`; or its logits, if the pass was the whole model's."""
    values = (out["hidden"] if "hidden" in out else out["logits"])[row]
    return values[to_device(example["positions"], values)]


def _read_out(root: Envoy, layout: Layout, batch: StoredBatch, states: Tensor) -> Float[Tensor, "position vocab"]:
    """Return the log-probabilities that a batch's `_states` stand for."""
    if batch["runs"][0]["entry"] == "decoder":
        states = apply(root, _unembedded, root, layout, states)
    return states.float().log_softmax(-1)


def _unembedded(root: Envoy, layout: Layout, states: Tensor) -> Tensor:
    with torch.set_grad_enabled(states.requires_grad):
        return unembed(root, layout, states[None])[0]


def _surprisal(logprobs: Float[Tensor, "position vocab"], answer: list[int]) -> Float[Tensor, ""]:
    return -logprobs.gather(-1, to_device(answer, logprobs)[:, None]).sum()


def _answer_losses(
    examples: list[Example], logprobs: partial[list[Tensor]], batch: StoredBatch, rows: list[int]
) -> Float[Tensor, "row"]:
    answers = [examples[batch["numbers"][row]]["answer"] for row in rows]
    return torch.stack([_surprisal(*pair) for pair in zip(logprobs(batch, rows), answers, strict=True)])


def _divergence(
    root: Envoy,
    layout: Layout,
    examples: list[Example],
    logprobs: partial[list[Tensor]],
    passages: list[tuple[StoredBatch, int]],
    weight: float,
    step: int,
) -> Float[Tensor, ""]:
    """Return the weighted KL divergence a token from the unedited model, on this step's neutral passage."""
    batch, row = passages[step % len(passages)]
    reference = _read_out(root, layout, batch, examples[batch["numbers"][row]]["reference"])
    terms = reference.exp() * (reference - logprobs(batch, [row])[0])
    return weight * terms.masked_fill(reference.isneginf(), 0).sum(-1).mean()
