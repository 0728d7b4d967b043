"""Generation: greedy or sampled, and against a contrasting input if there is one."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from mechdx.engine.worker.decoding.joined_cache import SPARE
from mechdx.engine.worker.decoding.joining import begin_after, joined
from mechdx.engine.worker.decoding.steps import begin, step

if TYPE_CHECKING:
    from typing import NotRequired, TypedDict

    from jaxtyping import Float, Int
    from torch import Tensor

    from mechdx.engine.worker.decoding.steps import StepState
    from mechdx.engine.worker.decoding.types import PromptGroup, StepSettings, WritingBatch, WrittenReply
    from mechdx.engine.worker.types import Advance, Envoy, Layout

    class SamplingSettings(StepSettings):
        joining: bool
        """Whether the rows of caches can be joined."""
        temperature: float
        """0 is greedy."""
        top_p: float
        top: int
        """How many of the likeliest tokens to keep at each step."""
        alpha: NotRequired[float]
        """With a contrasting input, this and `beta` are those of `contrasted`."""
        beta: NotRequired[float]

    class SamplingOutput(TypedDict):
        cases: list[list[WrittenReply]]
        passes: int

    Running = tuple[list[StepState], list[int]]
    """The state of some prompts and of their contrasts, and its row for each reply that continues it."""


def write(
    root: Envoy, layout: Layout, cases: list[WritingBatch], settings: SamplingSettings, advance: Advance | None = None
) -> SamplingOutput:
    """Write the replies of each batch, in the order of its groups."""
    written = [_write_batch(root, layout, batch, settings, advance, 1 / len(cases)) for batch in cases]
    return {"cases": [replies for replies, _ in written], "passes": sum(passes for _, passes in written)}


def _write_batch(
    root: Envoy, layout: Layout, batch: WritingBatch, settings: SamplingSettings, advance: Advance | None, share: float
) -> tuple[list[WrittenReply], int]:
    """Return a batch's replies, and the number of passes. Rows leave as they end, and waiting ones take their place."""
    groups = batch["groups"]
    room = [size for group in groups for size in group["room"]]
    generators = [torch.Generator().manual_seed(seed) for group in groups for seed in group["seeds"]]
    replies: list[WrittenReply] = [{"ids": [], "logprobs": [], "top": [], "ended": False} for _ in room]
    prefixes: dict[int, StepState] = {}
    running: list[Running] = []
    active: list[int] = []
    n_groups = n_begun = passes = 0
    while active or n_groups < len(groups):
        while n_groups < len(groups) and len(active) + len(groups[n_groups]["rows"]) <= batch["most_rows"]:
            group = groups[n_groups]
            running.append((_begin_group(root, layout, groups, n_groups, prefixes, settings), group["rows"]))
            active += range(n_begun, n_begun + len(group["rows"]))
            n_begun += len(group["rows"])
            passes += len(group["inputs"])
            n_groups += 1
        sides = range(len(running[0][0]))
        logits = [torch.cat([states[side]["logits"][rows] for states, rows in running]) for side in sides]
        tokens = _choose(logits, [generators[index] for index in active], settings)
        left = sum(room[index] - len(replies[index]["ids"]) for index in active)
        _append_tokens([replies[index] for index in active], tokens, logits[0], settings)
        goes_on = [not replies[index]["ended"] and len(replies[index]["ids"]) < room[index] for index in active]
        active = [index for index, kept in zip(active, goes_on, strict=True) if kept]
        still_left = [room[index] - len(replies[index]["ids"]) for index in active]
        flags = iter(goes_on)
        running = [(states, kept) for states, rows in running if (kept := [row for row in rows if next(flags)])]
        if active:
            running = [_step_all(root, layout, running, tokens[goes_on], max(still_left), settings)]
            passes += len(sides)
        if advance:
            advance(share * (left - sum(still_left)) / sum(room))
    return replies, passes


def _begin_group(
    root: Envoy,
    layout: Layout,
    groups: list[PromptGroup],
    index: int,
    prefixes: dict[int, StepState],
    settings: SamplingSettings,
) -> list[StepState]:
    """Run a group's prompts. `prefixes` is left with the states that later groups go on from."""
    group = groups[index]
    if group["continues"]:
        before = [prefixes[prefix] for prefix in group["continues"]]
        states = [begin_after(root, layout, group["inputs"][0], before, min(max(group["room"], default=0), SPARE))]
    else:
        states = [begin(root, layout, inputs, settings["cached"]) for inputs in group["inputs"]]
    prefixes[index] = states[0]
    for unneeded in prefixes.keys() - {prefix for later in groups[index + 1 :] for prefix in later["continues"]}:
        del prefixes[unneeded]
    return states


def _step_all(
    root: Envoy,
    layout: Layout,
    running: list[Running],
    tokens: Int[Tensor, "row"],
    left: int,
    settings: SamplingSettings,
) -> Running:
    """Take one step of all replies together. The longest may have `left` more tokens."""
    states, rows = running[0]
    copied = None
    if len(running) > 1 or rows != list(range(len(states[0]["logits"]))):
        if settings["joining"]:
            parts = [[(held[side], rows, 0) for held, rows in running] for side in range(len(states))]
            states = [joined(layout, side, min(left, SPARE)) for side in parts]
        else:
            copied = torch.tensor(rows)
    return [step(root, layout, state, tokens, copied) for state in states], list(range(len(tokens)))


def _append_tokens(
    replies: list[WrittenReply],
    tokens: Int[Tensor, "row"],
    logits: Float[Tensor, "row vocab"],
    settings: SamplingSettings,
) -> None:
    """Add each row's token to its reply, or mark the reply as ended."""
    logprobs = logits.log_softmax(-1)
    chosen = logprobs.gather(-1, tokens[:, None])[:, 0].tolist()
    top_logprobs, top_tokens = (part.tolist() for part in logprobs.topk(min(settings["top"], logprobs.shape[-1])))
    for row, (reply, token) in enumerate(zip(replies, tokens.tolist(), strict=True)):
        if token in settings["ends"]:
            reply["ended"] = True
            continue
        reply["ids"].append(token)
        reply["logprobs"].append(chosen[row])
        if settings["top"]:
            reply["top"].append((top_tokens[row], top_logprobs[row]))


def contrasted(
    clean: Float[Tensor, "... vocab"], distorted: Float[Tensor, "... vocab"], alpha: float, beta: float
) -> Float[Tensor, "... vocab"]:
    """Return visual contrastive decoding's logits: −inf where the clean probability is below `beta` × the largest."""
    implausible = clean < clean.amax(-1, keepdim=True) + clean.new_tensor(beta).log()
    return (clean + alpha * (clean - distorted)).masked_fill(implausible | clean.isneginf(), -torch.inf)


def _choose(logits: list[Tensor], generators: list[torch.Generator], settings: SamplingSettings) -> Int[Tensor, "row"]:
    """Return each row's next token. A second entry of `logits` is the contrast.

    Each row has a random stream of its own, so what it writes does not depend on its neighbours.
    """
    scores = logits[0].clone()
    scores[:, settings["banned"]] = -torch.inf
    if not scores.amax(-1).isfinite().all():
        raise ValueError("the model's logits are not finite")
    if len(logits) > 1:
        scores = contrasted(scores, logits[1], settings["alpha"], settings["beta"])
    if not settings["temperature"]:
        return scores.argmax(-1)
    weights = (scores / settings["temperature"]).softmax(-1)
    if settings["top_p"] < 1:
        weights = weights * nucleus(weights, settings["top_p"])
    totals = weights.cpu().cumsum(-1, dtype=torch.float64)
    points = (
        torch.stack([torch.rand(1, generator=generator, dtype=torch.float64) for generator in generators])
        * totals[:, -1:]
    )
    return torch.searchsorted(totals, points, right=True)[:, 0].to(scores.device)


def nucleus(probabilities: Float[Tensor, "... vocab"], mass: float) -> Tensor:
    """Return whether each token is among the fewest that hold `mass` together."""
    ranked, order = probabilities.sort(-1, descending=True)
    inside = ranked.cumsum(-1) - ranked < mass
    return torch.zeros_like(inside).scatter(-1, order, inside)
