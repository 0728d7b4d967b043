"""GPT-2's top IOI heads by gradients and exact confirmation, against a whole sweep: python -m benchmarks.screening"""

import argparse
import statistics
import sys
import warnings
from functools import partial

import numpy as np
import torch
from transformer_lens import patching
from transformer_lens.model_bridge import TransformerBridge

import mechdx
from benchmarks.peers import lens_sweep
from benchmarks.timing import hardware, timed
from benchmarks.workloads import ioi


def top_ten(effects: np.ndarray) -> set[int]:
    return set(np.argsort(-np.nan_to_num(np.abs(effects)).ravel())[:10].tolist())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpt2", default="openai-community/gpt2")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)
    patching.tqdm = lambda steps: steps

    cases = ioi("<|endoftext|>When", "<|endoftext|>When")
    model = mechdx.load(args.gpt2, device=args.device, dtype="float32")
    lens = TransformerBridge.boot_transformers(args.gpt2, device=args.device).eval()
    screen = partial(mechdx.run, "attribution_patching", model, cases, component="head", ig_steps=1, progress=False)
    summary = screen().summary  # runs the native-logit checks
    lens([case.prompt for case in cases])

    def ours() -> np.ndarray:
        return screen().arrays["recovery"].values

    before = [timed(ours) for _ in range(3)]
    peer, margins = timed(partial(lens_sweep, lens, patching.get_act_patch_attn_head_out_all_pos, "hook_z", cases))
    runs = before + [timed(ours) for _ in range(3)]
    time, confirmed = statistics.median(time for time, _ in runs), runs[0][1]
    exact = (margins.mean(0) - summary["corrupted"]) / summary["effect"]
    gap = float(np.nanmax(np.abs(confirmed - exact))) * abs(summary["effect"])

    print(hardware(args.device, "float32") + "\n")
    print(
        "| TransformerLens's exact sweep | Screening and confirming | Speed-up | Of its top 10 | Largest difference |"
    )
    print("|---|---|---|---|---|")
    found = len(top_ten(confirmed) & top_ten(exact))
    print(f"| {peer:.2f} s | {time:.2f} s | **{peer / time:.1f}x** | {found} | {gap:.0e} |")
    if not gap <= 1e-3:
        sys.exit("The confirmed heads differ from the sweep's by more than 1e-3.")


if __name__ == "__main__":
    main()
