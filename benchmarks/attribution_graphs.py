"""Attribution graphs of GPT-2's neurons, and the methods compared: python -m benchmarks.attribution_graphs FILE

FILE is greater_than_data.csv from github.com/hannamw/EAP-IG (MIT; Hanna et al. 2024).
"""

import argparse
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import mechdx
from benchmarks.circuits import greater_than
from benchmarks.timing import hardware, timed
from benchmarks.workloads import ragged
from mechdx import Case

METHODS: dict[str, dict[str, Any]] = {
    "integrated gradients, refined": {"method": "ig"},
    "integrated gradients, once": {"method": "ig", "refine": False},
    "relevance rules": {"method": "relp"},
    "plain gradient": {"method": "gradient"},
}
PROMPTS = [
    Case("The Eiffel Tower is located in the city of", "Paris", "London"),
    Case("Michael Jordan plays the sport of", "basketball", "football"),
    Case("The keys to the cabinet", "are", "is"),
    replace(ragged(1)[0], corrupted=None),
]


def with_defaults(graph: partial[mechdx.Result], cases: list[Case]) -> None:
    start = time.process_time()
    seconds, result = timed(partial(graph, cases, metric="prob_diff"))
    print(f"{result.finding}\n\nFaithfulness interval: {np.round(result.summary['faithfulness_interval'], 2)}")
    print(f"{len(cases)} cases: {seconds:.0f} s, and {time.process_time() - start:.0f} s of CPU time\n", flush=True)


def on_task(graph: partial[mechdx.Result], title: str, cases: list[Case], metric: str) -> None:
    print(f"| {title} | Kept by 50 | Kept by 200 | Correlation |\n|---|---|---|---|")
    for name, options in METHODS.items():
        result = graph(cases, metric=metric, sizes=[50, 200], faithful=0, n_patched=4, **options)
        small, large = result.arrays["faithfulness"].values
        print(f"| {name} | {small:.0%} | {large:.0%} | {result.summary['correlation']:.2f} |", flush=True)
    print()


def on_prompts(graph: partial[mechdx.Result]) -> None:
    print("| Single prompts, zeroed | Drop in margin without 20 | Correlation |\n|---|---|---|")
    for name, options in METHODS.items():
        summaries = [graph([case], sizes=20, **options).summary for case in PROMPTS]
        drops = ", ".join(f"{one['scores']['clean'] - one['scores']['without_graph']:.1f}" for one in summaries)
        correlations = ", ".join(f"{one['correlation']:.2f}" for one in summaries)
        print(f"| {name} | {drops} | {correlations} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--cases", type=int, default=128, help="the first rows of the file, for the timed run")
    parser.add_argument("--only", choices=["defaults", "tasks", "prompts"])
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    print(hardware(args.device, "float32") + "\n")
    model, cases = mechdx.load("openai-community/gpt2", device=args.device, dtype="float32"), greater_than(args.file)
    graph = partial(mechdx.run, "attribution_graph", model, progress=False)
    if args.only in (None, "defaults"):
        with_defaults(graph, cases[: args.cases])
    if args.only in (None, "prompts"):
        on_prompts(graph)
    if args.only in (None, "tasks"):
        on_task(graph, "Greater-than, the last 48 rows", cases[-48:], "prob_diff")
        on_task(graph, "IOI, 24 pairs", ragged(24), "margin")


if __name__ == "__main__":
    main()
