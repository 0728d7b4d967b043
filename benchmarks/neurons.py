"""GPT-2's neurons, exactly and by a screen, beside TransformerLens and plain forwards: python -m benchmarks.neurons

TransformerLens costs the same at every neuron, so its loop is timed on every eighth and scaled up.
"""

import argparse
import statistics
import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from transformer_lens.model_bridge import TransformerBridge

import mechdx
from benchmarks.timing import hardware, timed
from benchmarks.workloads import ioi
from mechdx import Case

Neuron = tuple[int, int]
SWEEPS = {
    "256 neurons of MLP 10": [(10, neuron) for neuron in range(0, 3072, 12)],
    "256 neurons, evenly over the layers": [divmod(number, 3072) for number in range(0, 36_864, 144)],
}
_EVERY = 8


def tokens(lens: Any, cases: list[Case], side: str) -> torch.Tensor:
    ids: torch.Tensor = lens.to_tokens([getattr(case, side) for case in cases], prepend_bos=False)
    return ids


def lens_margins(lens: Any, cases: list[Case], cache: Any, neurons: list[Neuron]) -> np.ndarray:
    """One `run_with_hooks` a neuron, on all cases at once. The margins are [case, neuron]."""
    corrupted = tokens(lens, cases, "corrupted")
    answers = [[lens.to_single_token(f" {name}") for name in (case.expected, case.foil)] for case in cases]

    def patch(neuron: int, value: torch.Tensor, hook: Any) -> torch.Tensor:
        value[..., neuron] = cache[hook.name][..., neuron]
        return value

    margins = []
    for layer, neuron in neurons:
        hooks = [(f"blocks.{layer}.mlp.hook_post", partial(patch, neuron))]
        right, wrong = lens.run_with_hooks(corrupted, fwd_hooks=hooks)[:, -1].cpu().gather(1, torch.tensor(answers)).T
        margins.append(right - wrong)
    return torch.stack(margins, 1).numpy()


def median_seconds(work: Callable[[], Any], times: int) -> float:
    return statistics.median(timed(work)[0] for _ in range(times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpt2", default="openai-community/gpt2")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)

    cases = ioi("<|endoftext|>When", "<|endoftext|>When")
    model = mechdx.load(args.gpt2, device=args.device, dtype="float32")
    lens = TransformerBridge.boot_transformers(args.gpt2, device=args.device).eval()
    clean = tokens(lens, cases, "prompt")
    screen = partial(mechdx.run, "attribution_patching", model, cases, component="neurons", confirm=32, progress=False)
    screen()  # runs the native-logit checks
    lens(clean)
    print(f"{hardware(args.device, 'float32')}; {len(cases)} IOI pairs\n")

    print("| Exact sweep | mechdx | TransformerLens | Speed-up | Largest difference |\n|---|---|---|---|---|")
    gaps = []
    for title, neurons in SWEEPS.items():
        sites = [f"neurons.{layer}.{neuron}" for layer, neuron in neurons]
        sweep = partial(mechdx.run, "causal_trace", model, cases, sites=sites, progress=False)
        before, result = timed(sweep)
        caching, (_, cache) = timed(partial(lens.run_with_cache, clean))
        looping, margins = timed(partial(lens_margins, lens, cases, cache, neurons[::_EVERY]))
        ours, peer = (before + timed(sweep)[0]) / 2, caching + looping * _EVERY
        gaps.append(float(np.abs(result.arrays["patched"].values[:, ::_EVERY] - margins).max()))
        print(f"| {title} | {ours:.2f} s | ~{peer:.1f} s | **{peer / ours:.1f}x** | {gaps[-1]:.0e} |", flush=True)

    print("\n| Screen of 36,864, top 32 confirmed | mechdx | A plain forward | In forwards |\n|---|---|---|---|")
    for title, options in {"5 steps (the default)": {}, "1 step": {"ig_steps": 1}}.items():
        forward = median_seconds(partial(model.module, clean), 5)
        ours = median_seconds(partial(screen, **options), 3)
        forward = (forward + median_seconds(partial(model.module, clean), 5)) / 2
        print(f"| {title} | {ours:.2f} s | {forward:.3f} s | **{ours / forward:.0f}** |", flush=True)
    if not max(gaps) <= 1e-3:
        sys.exit("The sides differ by more than 1e-3.")


if __name__ == "__main__":
    main()
