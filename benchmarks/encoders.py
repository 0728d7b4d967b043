"""A sweep of BERT's heads beside a batched loop of whole passes: python -m benchmarks.encoders

The loop is what an expert would write with torch hooks. One pass holds a layer's twelve patches of every case.
"""

import argparse
import statistics
import sys
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers

import mechdx
from benchmarks.timing import hardware, timed
from mechdx import Case

CAPITALS = {"France": "paris", "Italy": "rome", "Spain": "madrid", "Japan": "tokyo"}
TEMPLATE = "Everybody knows that the capital of {} is [MASK]."


def capital_cases() -> list[Case]:
    countries = list(CAPITALS)
    return [
        Case(TEMPLATE.format(country), CAPITALS[country], CAPITALS[other], TEMPLATE.format(other))
        for country, other in zip(countries, countries[1:] + countries[:1], strict=True)
    ]


def looped_margins(module: Any, words: Any, cases: list[Case]) -> np.ndarray:
    """Return the margins as [case, layer, head]."""
    clean, corrupted = (
        words([getattr(case, side) for case in cases], return_tensors="pt")["input_ids"].to(module.device)
        for side in ("prompt", "corrupted")
    )
    answers = torch.tensor([words.convert_tokens_to_ids([case.expected, case.foil]) for case in cases])
    mask = clean[0].tolist().index(words.mask_token_id)
    n_heads = module.config.num_attention_heads
    projections = [layer.attention.output.dense for layer in module.bert.encoder.layer]
    kept: list[torch.Tensor] = []
    hooks = [part.register_forward_pre_hook(lambda _, args: kept.append(args[0])) for part in projections]
    module(clean)
    for hook in hooks:
        hook.remove()

    def restore(donor: torch.Tensor, _: Any, args: tuple[torch.Tensor]) -> torch.Tensor:
        heads = args[0].unflatten(0, (n_heads, -1)).unflatten(-1, (n_heads, -1)).clone()
        for head in range(n_heads):
            heads[head, :, :, head] = donor.unflatten(-1, (n_heads, -1))[:, :, head]
        return heads.reshape(args[0].shape)

    margins = []
    for projection, donor in zip(projections, kept, strict=True):
        with projection.register_forward_pre_hook(partial(restore, donor)):
            logits = module(corrupted.repeat(n_heads, 1)).logits[:, mask].cpu()
        right, wrong = logits.gather(1, answers.repeat(n_heads, 1)).T
        margins.append((right - wrong).reshape(n_heads, -1))
    return torch.stack(margins).permute(2, 0, 1).numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bert", default="google-bert/bert-base-uncased")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    transformers.logging.set_verbosity_error()

    cases = capital_cases()
    model = mechdx.load(args.bert, device=args.device, dtype="float32")
    peer = transformers.BertForMaskedLM.from_pretrained(args.bert).to(args.device)
    sweep = partial(mechdx.run, "causal_trace", model, cases, component="heads", progress=False)
    loop = partial(looped_margins, peer, transformers.AutoTokenizer.from_pretrained(args.bert), cases)
    first, result = timed(sweep)
    rounds = [(timed(sweep)[0], *timed(loop)) for _ in range(args.repeats)]
    ours, theirs = (statistics.median(times[side] for times in rounds) for side in (0, 1))
    gap = float(np.abs(result.arrays["patched"].values - rounds[0][2]).max())
    print(f"{hardware(args.device, 'float32')}; {len(cases)} pairs, 144 heads\n")
    print(
        "| mechdx | First call, with its checks | Batched loop | Speed-up | Largest difference |\n|---|---|---|---|---|"
    )
    print(f"| {ours:.2f} s | {first:.2f} s | {theirs:.2f} s | **{theirs / ours:.1f}x** | {gap:.0e} |")
    if not gap <= 1e-3:
        sys.exit("The sides differ by more than 1e-3.")


if __name__ == "__main__":
    main()
