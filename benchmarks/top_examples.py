"""Pythia-70m's German neuron, and memory against the corpus's length: python -m benchmarks.top_examples DATA

DATA is a folder with field/mgsm_de.tsv, gsm8k/test.jsonl and mmlu/*.csv.
"""

import argparse
import csv
import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

import mechdx
from benchmarks.timing import hardware, timed

MODEL = "EleutherAI/pythia-70m"
MODES: dict[str, dict[str, Any]] = {"one neuron": {"sites": "neurons.0.1"}, "a search of layer 0": {"layers": 0}}
"""Memory is measured in the first layer, where a long corpus is quickest."""
_LOT = 256
"""The documents that are taken from a stream at a time."""


def mixed_corpus(data: Path) -> list[dict[str, str]]:
    """German problems from MGSM, and English ones from GSM8K and MMLU."""

    def lines(path: Path) -> list[str]:
        return path.read_text(encoding="utf-8").splitlines(keepends=True)

    german = [line.split("\t")[0] for line in lines(data / "field" / "mgsm_de.tsv")]
    english = [json.loads(line)["question"] for line in lines(data / "gsm8k" / "test.jsonl")]
    english += [row[0] for path in sorted(data.glob("mmlu/*.csv")) for row in csv.reader(lines(path))]
    return [{"text": text, "language": name} for name, texts in (("de", german), ("en", english)) for text in texts]


def german_neuron(data: Path, seeds: int) -> None:
    model, corpus = mechdx.load(MODEL, device="cpu"), mixed_corpus(data)
    print(mechdx.run("top_examples", model, corpus, sites="neurons.3.669", by="language", progress=False).finding)
    for seed in range(seeds):
        seconds, result = timed(
            lambda seed=seed: mechdx.run("top_examples", model, corpus, by="language", seed=seed, progress=False)  # type: ignore[misc]
        )
        scores = result.arrays["separation"].sel(group="de")
        rank = int((scores >= scores.sel(layer=3, neuron=669)).sum())
        print(f"seed {seed}: 3.669 is number {rank} of {scores.size:,}; {seconds:.0f} s; {result.summary['sites'][0]}")


def memory(data: Path, mode: str, n_documents: int) -> None:
    """Stream documents that never repeat, and note the process's memory each time that a further lot is asked for."""
    words = " ".join(record["text"] for record in mixed_corpus(data)).split()
    draws = random.Random(0)

    def stream() -> Iterator[str]:
        for index in range(n_documents + 1):
            if index and index % _LOT == 0:
                print(f"{mode}: {psutil.Process().memory_info().rss / 1e6:,.0f} MB after {index:,} documents")
            yield " ".join(draws.choices(words, k=40))

    result = mechdx.run("top_examples", mechdx.load(MODEL, device="cpu"), stream(), progress=False, **MODES[mode])
    print(f"{mode}: {result.summary['n_tokens']:,} tokens in all")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", type=int, default=2, help="Searches for the German neuron; 0 leaves it out.")
    parser.add_argument("--documents", type=int, default=5120)
    options = parser.parse_args()
    print(hardware("cpu", "float32"))
    for mode in MODES:
        memory(options.data, mode, options.documents)
    if options.seeds:
        german_neuron(options.data, options.seeds)


if __name__ == "__main__":
    main()
