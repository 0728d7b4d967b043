"""A SmolLM2 head sweep on our two paths and by TransformerLens's own functions: python -m benchmarks.runtimes

It needs TransformerLens 3, for `HookedTransformer`. The peer runs on the very model that mechdx built, so it too has
the folded norms and the weights laid out for speed.
"""

import argparse
import statistics
import sys
import warnings
from functools import partial

import numpy as np
import torch
from transformer_lens import patching

import mechdx
from benchmarks.peers import lens_sweep
from benchmarks.timing import hardware, timed
from benchmarks.workloads import ioi


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=3, help="our two paths take turns; the peer runs once")
    parser.add_argument("--no-peer", action="store_true")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)
    patching.tqdm = lambda steps: steps

    load = partial(mechdx.load, args.model, chat=False, device=args.device, dtype="float32")
    models = {backend: load(backend=backend) for backend in ("transformers", "transformer_lens")}
    lens, words = models["transformer_lens"].lens, models["transformers"].encoder.tokenizer
    if type(lens).__name__ != "HookedTransformer":
        sys.exit("This needs TransformerLens 3. `make bench` runs it with that.")
    cases = ioi("When", "When")
    cases = [case for case in cases if len(words.encode(case.prompt)) == len(words.encode(cases[0].prompt))]

    sweeps = {name: partial(_heads, model, cases) for name, model in models.items()}
    reference, _ = (sweep() for sweep in sweeps.values())  # runs the native-logit checks
    rounds = [{name: timed(sweep) for name, sweep in sweeps.items()} for _ in range(args.rounds)]
    rows = {
        "mechdx on transformers": [one["transformers"] for one in rounds],
        "mechdx on `HookedTransformer`": [one["transformer_lens"] for one in rounds],
    }
    if not args.no_peer:
        peer = partial(lens_sweep, lens, patching.get_act_patch_attn_head_out_all_pos, "hook_z", cases)
        rows["TransformerLens `get_act_patch_attn_head_out_all_pos`"] = [timed(peer)]

    print(f"{hardware(args.device, 'float32')}; {len(cases)} pairs, {reference[0].size} heads\n")
    print("| Path | Time | Speed-up over the last | Largest difference |\n|---|---|---|---|")
    times = {name: statistics.median(time for time, _ in runs) for name, runs in rows.items()}
    gaps = {name: max(float(np.abs(values - reference).max()) for _, values in runs) for name, runs in rows.items()}
    for name, runs in rows.items():
        spread = f" ({min(runs, key=_time)[0]:.2f} to {max(runs, key=_time)[0]:.2f})" if runs[1:] else ""
        ratio = list(times.values())[-1] / times[name]
        print(f"| {name} | {times[name]:.2f} s{spread} | **{ratio:.2f}x** | {gaps[name]:.0e} |")
    if not max(gaps.values()) <= 1e-3:
        sys.exit("The paths differ by more than 1e-3.")


def _heads(model: mechdx.Model, cases: list[mechdx.Case]) -> np.ndarray:
    return mechdx.run("causal_trace", model, cases, component="head", progress=False).arrays["patched"].values


def _time(run: tuple[float, np.ndarray]) -> float:
    return run[0]


if __name__ == "__main__":
    main()
