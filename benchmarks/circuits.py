"""Circuits by EAP-IG: python -m benchmarks.circuits [FILE] [--ioi FILE]

With the first file, 200-edge circuits for the greater-than task; with the second, MIB's CPR and CMD on IOI. They are
greater_than_data.csv and ioi_llama.csv from github.com/hannamw/EAP-IG (MIT; Hanna et al. 2024), or some of their rows.
"""

import argparse
import csv
import resource
import sys
import time
from pathlib import Path

import mechdx
from benchmarks.timing import hardware
from benchmarks.workloads import ioi, ioi_from
from mechdx import Case

YEARS = [f"{year:02d}" for year in range(100)]


def greater_than(path: Path) -> list[Case]:
    """Later years are right and the others wrong. The start token is the one that TransformerLens adds."""
    with path.open(newline="") as file:
        rows = [(row["clean"], row["corrupted"], int(row["label"]) + 1) for row in csv.DictReader(file)]
    start = "<|endoftext|>"
    return [Case(start + clean, YEARS[year:], YEARS[:year], start + corrupted) for clean, corrupted, year in rows]


def mib_areas(path: Path, device: str) -> None:
    model, cases = mechdx.load("openai-community/gpt2", device=device, dtype="float32"), ioi_from(path)
    summary = mechdx.run("circuit", model, cases, areas=True, sizes=200, progress=False).summary
    low, high = summary["cpr_interval"]
    print("\n| Scores | Pairs | CPR | 95% interval | CMD |")
    print("|---|---|---|---|---|")
    areas = f"{summary['cpr']:.2f} | {low:.2f} to {high:.2f} | {summary['cmd']:.3f}"
    print(f"| EAP-IG, 5 steps | {summary['n_ok']} | {areas} |")


def small_circuits(path: Path, device: str) -> None:
    small = mechdx.load("HuggingFaceTB/SmolLM2-135M-Instruct", chat=False, device=device, dtype="float32")
    start = time.perf_counter()
    edges = mechdx.run("circuit", small, ioi("When", "When"), progress=False).summary["n_edges"]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)
    print(f"SmolLM2-135M, IOI, {edges:,} edges: {time.perf_counter() - start:.0f} s, {peak:.1f} GB at the peak\n")

    model, cases = mechdx.load("openai-community/gpt2", device=device, dtype="float32"), greater_than(path)
    print("| Scores | Whole model | 200 edges | Kept | Faithfulness with 0, 200 and all edges | Time |")
    print("|---|---|---|---|---|---|")
    for name, steps in (("EAP-IG, 5 steps", 5), ("plain EAP", 1)):
        start = time.perf_counter()
        result = mechdx.run("circuit", model, cases, metric="prob_diff", sizes=200, ig_steps=steps, progress=False)
        whole, kept = result.summary["clean"], result.summary["circuit_score"]
        curve = ", ".join(f"{value:.3g}" for value in result.arrays["faithfulness"].values)
        taken = time.perf_counter() - start
        print(f"| {name} | {whole:.3f} | {kept:.3f} | {kept / whole:.0%} | {curve} | {taken:.0f} s |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, nargs="?")
    parser.add_argument("--ioi", type=Path)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    if not (args.file or args.ioi):
        parser.error("give at least one of the two files")
    print(hardware(args.device, "float32") + "\n")
    if args.file:
        small_circuits(args.file, args.device)
    if args.ioi:
        mib_areas(args.ioi, args.device)


if __name__ == "__main__":
    main()
