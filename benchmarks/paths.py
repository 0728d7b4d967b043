"""GPT-2's known paths and circuits: python -m benchmarks.paths FILE

FILE is greater_than_data.csv, as for `benchmarks.circuits`.
"""

import argparse
import random
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import mechdx
from benchmarks.circuits import YEARS, greater_than
from benchmarks.timing import hardware
from benchmarks.workloads import ioi
from mechdx import Case

IOI_HEADS = [
    *("9.9", "10.0", "9.6"),  # name movers
    *("10.10", "10.6", "10.2", "10.1", "11.2", "9.7", "9.0", "11.9"),  # backup name movers
    *("10.7", "11.10"),  # negative name movers
    *("7.3", "7.9", "8.6", "8.10"),  # S-inhibition
    *("5.5", "5.8", "5.9", "6.9"),  # induction
    *("0.1", "0.10", "3.0"),  # duplicate token
    *("2.2", "4.11"),  # previous token
]
"""GPT-2's circuit for indirect object identification (Wang et al. 2023)."""


def ioi_with(subject: str = "Mark") -> list[Case]:
    """IOI prompts whose corruption has three other names, as in Wang et al. 2023. `subject` is the third."""
    corrupted = f"<|endoftext|>When Paul and Kate went to the store, {subject} gave a drink to"
    return [replace(case, corrupted=corrupted) for case in ioi("<|endoftext|>When", "")]


def other_heads() -> list[str]:
    """As many heads as the IOI circuit has, drawn from the rest."""
    others = [name for layer in range(12) for head in range(12) if (name := f"{layer}.{head}") not in IOI_HEADS]
    return random.Random(0).sample(others, len(IOI_HEADS))


def year_logits(tokenizer: Any) -> Callable[[Any, Case], Any]:
    """The metric: the mean logit of the later years, minus that of the others."""
    tokens = [tokenizer.encode(year)[0] for year in YEARS]

    def difference(logits: Any, case: Case) -> Any:
        n_wrong = len(case.foil or ())
        return logits[..., tokens[n_wrong:]].mean() - logits[..., tokens[:n_wrong]].mean()

    return difference


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--cases", type=int, default=24)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    print(hardware(args.device, "float32") + "\n")
    model = mechdx.load("openai-community/gpt2", device=args.device, dtype="float32")

    for name, cases, options in [
        ("the IOI heads", ioi_with(), {"nodes": IOI_HEADS}),
        ("without MLPs", ioi_with(), {"nodes": IOI_HEADS, "keep_mlps": False}),
        ("other heads", ioi_with(), {"nodes": other_heads()}),
        ("a longer corrupted prompt", ioi_with("Mark Smith"), {"nodes": IOI_HEADS}),
    ]:
        summary = mechdx.run("circuit", model, cases, ig_steps=1, progress=False, **options).summary
        low, high = summary["faithfulness_interval"]
        print(f"{name}: faithfulness {summary['faithfulness']:.2f} ({low:.2f} to {high:.2f})", flush=True)

    cases = greater_than(args.file)[: args.cases]
    metric = year_logits(model.encoder.tokenizer)
    mlps = mechdx.run("path_patching", model, cases, senders="mlp_out", metric=metric, progress=False)
    print("\nEach MLP's direct effect:", mlps.arrays["mean_drop"].values.round(2), flush=True)
    neurons = mechdx.run("path_patching", model, cases, senders="neurons.10", metric="prob_diff", progress=False)
    print(neurons.arrays["mean_share"].to_series().nlargest(10).round(4).to_string())


if __name__ == "__main__":
    main()
