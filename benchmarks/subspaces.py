"""One learned direction at two sites of GPT-2, on IOI: python -m benchmarks.subspaces FILE

FILE is ioi_llama.csv from github.com/hannamw/EAP-IG (MIT; Hanna et al. 2024), or some of its rows.
"""

import argparse
import random
import time
from dataclasses import replace
from pathlib import Path

import mechdx
from benchmarks.timing import hardware
from benchmarks.workloads import ioi_from
from mechdx import Case


def with_random_labels(cases: list[Case]) -> list[Case]:
    draws = random.Random(0)
    return [replace(case, expected=case.foil, foil=case.expected) if draws.random() < 0.5 else case for case in cases]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    print(hardware(args.device, "float32") + "\n")

    model, cases = mechdx.load("openai-community/gpt2", device=args.device, dtype="float32"), ioi_from(args.file)
    print("| Site | Held out | Flipped | 95% interval | Whole site | Random | Drop | Whole site | Verdict | Time |")
    print("|---|---|---|---|---|---|---|---|---|---|")
    for site, note, pairs in (
        ("resid_post.8", "", cases),
        ("neurons.8", "", cases),
        ("resid_post.8", ", random labels", with_random_labels(cases)),
    ):
        start = time.perf_counter()
        summary = mechdx.run("subspace", model, pairs, site=site, progress=False).summary
        low, high = summary["flipped_interval"]
        print(
            f"| `{site}`{note} | {summary['n_test']} | {summary['flipped']:.0%} | {low:.0%} to {high:.0%} "
            f"| {summary['whole_flipped']:.0%} | {summary['random_flipped']:.0%} "
            f"| {summary['drop']:.2f} | {summary['whole_drop']:.2f} | {summary['verdict']} "
            f"| {time.perf_counter() - start:.0f} s |",
            flush=True,
        )


if __name__ == "__main__":
    main()
