"""The runs of a job: their inputs and noise, and the batches that they are made in."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from math import ceil
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch

from mechdx.engine.worker.edits import FRAME
from mechdx.engine.worker.executor import (
    apply,
    decoder_inputs,
    edits_layer_input,
    entry_of,
    forward,
    placed,
    with_encoder_output,
)
from mechdx.engine.worker.sites import module_at
from mechdx.engine.worker.stacks import ENCODER_OUTPUT, is_per_row
from mechdx.engine.worker.verdicts import out_of_memory

if TYPE_CHECKING:
    from mechdx.engine.worker.types import (
        Actions,
        AfterPrefix,
        ByteSizes,
        Envoy,
        JobCase,
        KVCache,
        Layout,
        ModelInputs,
        Noise,
        Pass,
        PassInput,
        Run,
        Settings,
        SiteKey,
        WriteAction,
    )

    Item = TypeVar("Item")
    Result = TypeVar("Result")


_SOURCE_LENGTH = 1500
"""The positions that an encoder is taken to have, in estimates of memory. These are Whisper's."""


def site_bytes(name: str, length: int, sizes: ByteSizes) -> int:
    """Return a generous estimate of what one token's value at a site takes, in a run of this length."""
    if name.endswith("pattern"):
        return (length if name == "pattern" else _SOURCE_LENGTH) * sizes["pair"]
    if name == "features":
        return sizes["features"]
    return sizes["vector"] * (8 if name == "neurons" or "." in name else 1)


def with_given(reads: dict[SiteKey, torch.Tensor], given: dict[SiteKey, torch.Tensor]) -> dict[SiteKey, torch.Tensor]:
    """Return a run's values, with the given ones in their place. A single number stands for a whole site."""
    return {site: given[site].to(value).expand_as(value) if site in given else value for site, value in reads.items()}


def stored_bytes(case: JobCase, settings: Settings) -> int:
    """Return about how much memory the stored values of a case's runs take."""
    length: int = case["inputs"][0]["input_ids"].shape[1]
    logits = (case["score"]["scored"] - 1) * settings["bytes"]["logits"] // 2  # and a reference for KL
    return len(case["runs"]) * (length * settings["bytes"]["stored"] + logits)


def chunks(cases: Sequence[JobCase], settings: Settings) -> Iterator[list[JobCase]]:
    """Yield neighbouring cases, as many at a time as the budget can store the activations of."""
    chunk: list[JobCase] = []
    stored = 0
    for case in cases:
        size = stored_bytes(case, settings)
        if chunk and stored + size > settings["store_bytes"]:
            yield chunk
            chunk = []
            stored = 0
        chunk.append(case)
        stored += size
    yield chunk


def with_embedding_std(
    root: Envoy, layout: Layout, cases: Sequence[JobCase], settings: Settings
) -> tuple[list[JobCase], float | None]:
    """Return the cases with each noise's `std` of "vocabulary" made a number; and that number, if it is known."""
    std = settings.get("embedding_std")
    settled: list[JobCase] = []
    for case in cases:
        runs = list(case["runs"])
        for index, run in enumerate(runs):
            if "noise" in run and run["noise"].get("std") == "vocabulary":
                std = std or embedding_std(root, layout)
                runs[index] = {**run, "noise": {**run["noise"], "std": std}}
        settled.append({**case, "entered": case.get("entered", []), "runs": runs})
    return settled, std


def start_runs(root: Envoy, layout: Layout, case: JobCase, shortcuts: Sequence[str]) -> list[Run]:
    """Return a case's runs, ready to be made. With `decoder_entry`, this is the only time that its towers run."""
    starts: list[PassInput]
    if "decoder_entry" in shortcuts:
        entered = case.get("entered", [])  # the caller's own list is filled, for its next job with this case
        entered += [decoder_inputs(root, layout, inputs) for inputs in case["inputs"][len(entered) :]]
        starts = [entry_of(layout, inputs) for inputs in entered]
    else:
        starts = [{"entry": "model", "inputs": inputs} for inputs in case["inputs"]]
    runs: list[Run] = []
    for request in case["runs"]:
        start = starts[request["input"]]
        length = case["inputs"][request["input"]]["input_ids"].shape[1]
        noise = {}
        if "noise" in request and request["noise"].get("in_source"):
            start = _with_noisy_source(root, layout, start, request["noise"])
        elif request.get("noise"):
            noise = draw_noise(root, layout, start, request["noise"])
        # In a sandbox, a layer whose input is touched fills a copy of the cache, so such a run leaves none.
        loses_cache = layout["sandbox"] and (noise or edits_layer_input(layout))
        runs.append(
            {
                "entry": start["entry"],
                "inputs": start["inputs"],
                "length": length,
                "scored": case["score"]["scored"],
                "noise": noise,
                "quiet": min(request["noise"].get("positions") or [0]) if noise else length,
                "reusable": "reuse_prefix" in shortcuts and not loses_cache and "stack" not in layout,
            }
        )
    return runs


def group_runs(runs: Sequence[Run], share: bool) -> list[list[Run]]:
    """Return groups of runs that can be in one batch without padding. Unless they may `share`, each is alone."""
    if not share:
        return [[run] for run in runs]
    groups: list[list[Run]] = []
    for run in runs:
        group = next((group for group in groups if _differ_in_tokens_alone(group[0], run)), None)
        if group is None:
            groups.append([run])
        else:
            group.append(run)
    return groups


def stacked(group: Sequence[Run]) -> ModelInputs:
    """Return the inputs of a group of runs as one batch."""
    inputs = dict(group[0]["inputs"])
    for name in inputs:
        if is_per_row(name, inputs):
            inputs[name] = torch.cat([run["inputs"][name] for run in group])
    return inputs


def grow(
    root: Envoy,
    layout: Layout,
    group: Sequence[Run],
    cache: KVCache,
    start: int,
    stop: int,
    edits: Actions | None = None,
) -> KVCache:
    """Return the group's cache of the positions before `stop`, from the `cache` of those before `start`.

    `edits` are made in place of the runs' noise, and gradients pass from the cache to them.
    """
    inputs = _window(stacked(group), start, stop, group[0]["length"])
    plan: Pass = {
        "entry": "decoder",
        "inputs": {**inputs, "cache": cache, "use_cache": True},
        "actions": edits or noise_actions(list(enumerate(group))),
        "gradients": bool(edits) and torch.is_grad_enabled(),
        "offset": start,
        "scored": 1,
        "unembed": False,
    }
    return forward(root, layout, plan)["cache"]


def in_batches(rows: list[Item], row_bytes: int, row_tokens: int, settings: Settings) -> Iterator[list[Item]]:
    """Yield the rows in as few batches, of even size, as the budget allows."""
    most = 1
    if "share_batches" in settings["shortcuts"]:
        most = max(1, min(settings["batch_bytes"] // row_bytes, settings["batch_tokens"] // max(row_tokens, 1)))
    n_batches = ceil(len(rows) / most)
    for index in range(n_batches):
        yield rows[index * len(rows) // n_batches : (index + 1) * len(rows) // n_batches]


def halving(
    batches: Iterable[list[Item]], work: Callable[[list[Item]], Result], settings: Settings
) -> Iterator[tuple[list[Item], Result]]:
    """Yield each batch with `work(batch)`. This is the worker's one way to recover when memory runs out.

    Then that batch and the later ones are done in parts of half its size, which is added to `settings["halved"]`.
    If a single row does not fit, the error goes to the caller of the job.
    """
    most = None
    for batch in batches:
        while batch:
            part = batch[:most]
            try:
                result = work(part)
            except Exception as error:
                if len(part) == 1 or not out_of_memory(error):
                    raise
                most = len(part) // 2
                settings["halved"].append(most)
                continue  # tried again outside this block, as the error holds the failed pass's tensors
            batch = batch[len(part) :]
            yield part, result


def after_prefix(inputs: ModelInputs, cut: int, length: int, prefix: KVCache, rows: torch.Tensor) -> AfterPrefix:
    """Return the entries of a pass that starts at `cut`, with each row continuing its one of the prefix's `rows`."""
    rest = {**_window(inputs, cut, length, length), "cache": prefix, "use_cache": True}
    return {"inputs": rest, "offset": cut, "cache": prefix, "cache_rows": rows}


def noise_actions(rows: Sequence[tuple[int, Run]]) -> Actions:
    """Return the actions that add each run's noise to its row of a batch."""
    actions: Actions = {}
    for row, run in rows:
        for site, action in run["noise"].items():
            in_row: WriteAction = {**action, "row": row, "early": True}
            actions.setdefault(site, []).append(in_row)
    return actions


def noised(root: Envoy, layout: Layout, start: PassInput, noise: Noise) -> Actions:
    """Return the actions that add this noise to a pass of one row."""
    run: Run = {"entry": start["entry"], "inputs": start["inputs"], "noise": draw_noise(root, layout, start, noise)}
    return noise_actions([(0, run)])


def embedding_std(root: Envoy, layout: Layout) -> float:
    """Return the standard deviation of all token embeddings. The module is called, as weights may be out of reach."""
    return float(apply(root, _embedding_std, module_at(root, layout["embed"]), layout["vocabulary"]))


def input_routes(layout: Layout, reinjected: Sequence[int]) -> list[SiteKey]:
    """Return where the input enters: the first layer, those that get features again, and layers' side inputs."""
    routes = [(index, "resid_pre") for index in (0, *reinjected)]
    for index, layer in enumerate(layout["layers"]):
        routes += [(index, name) for name in layer["sites"] if name.startswith("_side")]
    return routes


def draw_noise(root: Envoy, layout: Layout, start: PassInput, noise: Noise) -> dict[SiteKey, WriteAction]:
    """Return the actions that add `noise` to the embeddings of the pass that has this `start`.

    Every other route by which those tokens enter gets noise too, in its own standard deviations: a layer's side
    inputs, and the features that are added again before some layers.
    """
    positions = noise.get("positions")
    generator = torch.Generator().manual_seed(noise["seed"])
    reinjected = noise.get("reinjected", ())
    routes = input_routes(layout, reinjected) if positions else [(0, "resid_pre")]
    wanted = routes + [(index - 1, "resid_post") for index in reinjected]
    reading: Actions = {site: [{"op": "read", "early": site in routes}] for site in wanted}
    plan: Pass = {"entry": start["entry"], "inputs": start["inputs"], "actions": reading, "scored": 0}
    reads = forward(root, layout, plan)["reads"]
    actions: dict[SiteKey, WriteAction] = {}
    for site in routes:
        layer, name = site
        entering = reads[site][0]
        if name == "resid_pre" and layer in reinjected:
            entering = entering - reads[layer - 1, "resid_post"][0]
        if positions is None:
            value = entering * torch.randint(-1, 2, entering.shape, generator=generator).to(entering)
            value = value * torch.finfo(entering.dtype).eps
        else:
            given_std = cast("float | None", noise["std"]) if site == routes[0] else None
            std = given_std or float(entering[positions].float().std())
            value = torch.zeros_like(entering)
            draw = torch.randn(len(positions), entering.shape[-1], generator=generator)
            value[positions] = (draw * (noise["scale"] * std)).to(value)
        actions[site] = {"op": "add", "ranges": [(0, len(value))], "value": value}
    return actions


def _with_noisy_source(root: Envoy, layout: Layout, start: PassInput, noise: Noise) -> PassInput:
    """Return the start of a decoder's pass, after its encoder has run with noise on its embeddings."""
    inputs = {name: value for name, value in start["inputs"].items() if name != ENCODER_OUTPUT}
    actions = noised(root, layout["stack"]["source"], {"entry": "model", "inputs": inputs}, noise)
    return {"entry": start["entry"], "inputs": with_encoder_output(root, layout, inputs, actions)}


def _embedding_std(embed: Envoy, vocabulary: int) -> float:
    total = squares = count = 0.0
    for ids in placed(torch.arange(vocabulary), embed).split(4096):
        vectors = embed(ids[None]).float()
        total += float(vectors.sum())
        squares += float(vectors.square().sum())
        count += vectors.numel()
    return float((squares / count - (total / count) ** 2) ** 0.5)


def _window(inputs: ModelInputs, start: int, stop: int, length: int) -> ModelInputs:
    """Return the decoder's arguments for a stretch of their `length` positions."""
    window = {}
    for name, value in inputs.items():
        if name in ("position_ids", "cache_position"):
            window[name] = value[..., start:stop]
        elif isinstance(value, torch.Tensor) and value.ndim > 1 and value.shape[1] == length:
            window[name] = value[:, start:stop]
        elif isinstance(value, torch.Tensor | dict | list | tuple) and name != FRAME:
            raise ValueError(f"the decoder's argument `{name}` cannot be cut at a position")
        else:
            window[name] = value
    return window


def _differ_in_tokens_alone(run: Run, other: Run) -> bool:
    return (
        (run["length"], run["scored"], run["reusable"]) == (other["length"], other["scored"], other["reusable"])
        and run["inputs"].keys() == other["inputs"].keys()
        and all(
            value.shape == other["inputs"][name].shape
            if is_per_row(name, run["inputs"])
            else _equal(value, other["inputs"][name])
            for name, value in run["inputs"].items()
        )
    )


def _equal(left: Any, right: Any) -> bool:
    """Return whether two arguments, which may be containers of tensors, are the same."""
    if type(left) is not type(right):
        return False
    if isinstance(left, torch.Tensor):
        return left.shape == right.shape and torch.equal(left, right)
    if isinstance(left, dict):
        return left.keys() == right.keys() and all(_equal(left[key], right[key]) for key in left)
    if isinstance(left, list | tuple):
        return len(left) == len(right) and all(map(_equal, left, right))
    return bool(left == right)
