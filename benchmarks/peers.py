"""The same sweeps by TransformerLens, and by nnsight as an expert would write them. Each gives [case, site] margins.

A peer is a generator. It first does what it does once, and yields; then it yields the scores of the given sites.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import Any

import nnsight
import numpy as np
import torch

from benchmarks.workloads import Pair, Site
from mechdx import Case

BATCH_TOKENS = {"cpu": 1536, "cuda": 2**15}


def lens_sweep(lens: Any, sweep: Callable[..., Any], hook: str, cases: list[Case]) -> np.ndarray:
    clean, corrupted = (
        lens.to_tokens([getattr(case, side) for case in cases], prepend_bos=False) for side in ("prompt", "corrupted")
    )
    answers = [[lens.to_single_token(f" {name}") for name in (case.expected, case.foil)] for case in cases]
    columns = torch.tensor(answers, device=clean.device)
    margins = []

    def metric(logits: torch.Tensor) -> torch.Tensor:
        right, wrong = logits[:, -1].float().gather(1, columns).T
        margins.append(right - wrong)
        return margins[-1].mean()

    _, cache = lens.run_with_cache(clean, names_filter=lambda name: name.endswith(hook))
    means = sweep(lens, corrupted, cache, metric)
    return torch.stack(margins, dim=1).reshape(len(cases), *means.shape).cpu().numpy()


def lens_loop(lens: Any, kind: str, pairs: list[Pair], sites: list[Site]) -> Iterator[Any]:
    """One `run_with_hooks` a site, on all cases at once, as its `patching` functions do. Padding is on the right."""
    width, device = max(len(pair.clean) for pair in pairs), next(lens.parameters()).device
    clean, corrupted = (
        torch.tensor([pair[side] + [0] * (width - len(pair[side])) for pair in pairs], device=device) for side in (0, 1)
    )
    hook = {"heads": "attn.hook_z", "paths": "attn.hook_z", "knockout": "attn.hook_attn_scores"}
    name = f"blocks.{{}}.{hook.get(kind, 'hook_resid_pre')}".format
    cached = partial(lens.run_with_cache, names_filter=[name(layer) for layer in range(lens.cfg.n_layers)])
    tokens, donor, own = corrupted, None, None
    if kind == "knockout":
        tokens, pairs = torch.cat([clean, corrupted]), pairs * 2
    elif kind == "paths":
        tokens, donor, own = clean, cached(corrupted)[1], cached(clean)[1]
    else:
        donor = cached(clean)[1]
    yield

    def patch(site: Site, layer: int, value: torch.Tensor, hook: Any) -> torch.Tensor:
        if kind == "knockout":
            value[:, :, site.positions[0] + 1 :, site.positions[0]] = -torch.inf  # type: ignore[index]
            return value
        value = (value if own is None else own[hook.name]).clone()
        at = (slice(None), list(site.positions)) if site.positions else (slice(None), slice(None), site.head)
        if layer in site.layers:
            value[at] = donor[hook.name][at]  # type: ignore[index]
        return value

    scores = []
    for site in sites:
        layers = range(site.layers[0], lens.cfg.n_layers) if kind == "paths" else site.layers
        logits = lens.run_with_hooks(tokens, fwd_hooks=[(name(i), partial(patch, site, i)) for i in layers])
        scores.append(_margins(logits[range(len(pairs)), [len(pair.clean) - 1 for pair in pairs]], pairs))
    yield torch.stack(scores, 1).cpu().numpy()


def expert_loop(model: Any, kind: str, pairs: list[Pair], sites: list[Site]) -> Iterator[Any]:
    """Cases of one length and the sites of one layer share batches, with no padding. The layers below a patch are
    skipped, and so is a site that lies before the first difference. Only the last position is unembedded.
    """
    gpt2 = hasattr(model._module, "transformer")
    layers = list(model.transformer.h if gpt2 else model.model.layers)
    mixer = attrgetter("attn" if gpt2 else "self_attn")
    outlet = attrgetter("attn.c_proj" if gpt2 else "self_attn.o_proj")
    n_heads, device, dtype = model._module.config.num_attention_heads, model._module.device, model._module.dtype
    run = {"use_cache": False, "logits_to_keep": 1}

    def cache(ids: list[list[int]]) -> Any:
        tokens = torch.tensor(ids, device=device)
        with model.trace(tokens, **run):
            kept = nnsight.save({"tokens": tokens, "resid": [], "heads": []})
            for layer in layers:
                kept["resid"].append(layer.input)
                if kind in ("heads", "paths"):
                    kept["heads"].append(outlet(layer).input.unflatten(-1, (n_heads, -1)))
            kept["logits"] = model.output.logits[:, -1]
        return kept

    def patched(base: Any, donor: Any, rows: list[tuple[int, Site]]) -> torch.Tensor:
        cases, first = torch.tensor([case for case, _ in rows], device=device), rows[0][1]
        start, length, every = first.layers[0], base["tokens"].shape[1], torch.arange(len(rows), device=device)
        hidden = base["resid"][start][cases]
        for row, (case, site) in enumerate(rows if kind in ("positions", "spans") else ()):
            hidden[row, list(site.positions or ())] = donor["resid"][start][case, list(site.positions or ())]
        with model.trace(base["tokens"][cases], **run):
            for layer in layers[:start]:
                layer.skip(hidden)
            layers[start].input = hidden
            for index in range(start, len(layers)) if kind == "paths" else first.layers if kind == "heads" else ():
                heads = base["heads"][index][cases]
                if index == start:
                    which = torch.tensor([site.head for _, site in rows], device=device)
                    heads[every, :, which] = donor["heads"][index][cases, :, which]
                outlet(layers[index]).input = heads.flatten(2)
            for index in first.layers if kind == "knockout" else ():
                mask = torch.full((1, 1, length, length), -torch.inf, device=device, dtype=dtype).triu(1)
                mask[..., first.positions[0] + 1 :, first.positions[0]] = -torch.inf  # type: ignore[index]
                args, kwargs = mixer(layers[index]).inputs
                mixer(layers[index]).inputs = (args, {**kwargs, "attention_mask": mask})
            logits = nnsight.save(model.output.logits[:, -1])
        return logits  # type: ignore[no-any-return]

    pairs = pairs + [pair._replace(clean=pair.corrupted, corrupted=pair.clean) for pair in pairs] * (kind == "knockout")
    groups = []
    for length in {len(pair.clean) for pair in pairs}:
        cases = [case for case, pair in enumerate(pairs) if len(pair.clean) == length]
        runs = [cache([pairs[case][side] for case in cases]) for side in ((0,) if kind == "knockout" else (0, 1))]
        groups.append((cases, length, *(runs * 2 if kind == "knockout" else runs if kind == "paths" else runs[::-1])))
    yield

    scores = torch.empty(len(pairs), len(sites), device=device)
    for cases, length, base, donor in groups:
        scores[cases] = _margins(base["logits"], [pairs[case] for case in cases])[:, None]
        for _, alike in groupby(enumerate(sites), key=lambda item: item[1].layers):
            rows = [
                (row, place, site)
                for place, site in alike
                for row, case in enumerate(cases)
                if not site.positions or site.positions[-1] >= pairs[case].first
            ]
            n = min(-(-len(rows) * length // BATCH_TOKENS[device.type]), len(rows))
            for some in (rows[index * len(rows) // n : (index + 1) * len(rows) // n] for index in range(n)):
                logits = patched(base, donor, [(row, site) for row, _, site in some])
                chosen = [cases[row] for row, _, _ in some]
                scores[chosen, [place for _, place, _ in some]] = _margins(logits, [pairs[case] for case in chosen])
    yield scores.cpu().numpy()


def _margins(logits: torch.Tensor, pairs: list[Pair]) -> torch.Tensor:
    right, wrong = logits.float().gather(1, torch.tensor([pair.answers for pair in pairs], device=logits.device)).T
    margins: torch.Tensor = right - wrong
    return margins
