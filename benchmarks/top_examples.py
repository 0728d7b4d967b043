"""Pythia-70m's German neuron, and memory against the corpus's length: python -m benchmarks.top_examples DATA

DATA is a folder with field/mgsm_de.tsv, gsm8k/test.jsonl and mmlu/*.csv. Each length runs in a process of its own.
"""

import argparse
import csv
import json
import random
import resource
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import mechdx
from benchmarks.timing import hardware, timed

MODEL = "EleutherAI/pythia-70m"
MODES: dict[str, dict[str, Any]] = {"one neuron": {"sites": "neurons.0.1"}, "a search of layer 0": {"layers": 0}}
"""Memory is measured in the first layer, where a long corpus is quickest."""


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


def shuffled_words(data: Path, n_documents: int) -> Iterator[str]:
    """Documents that never repeat, made as they are asked for."""
    words = " ".join(record["text"] for record in mixed_corpus(data)).split()
    draws = random.Random(0)
    return (" ".join(draws.choices(words, k=250)) for _ in range(n_documents))


def memory(data: Path, mode: str, n_documents: int) -> None:
    model = mechdx.load(MODEL, device="cpu")
    result = mechdx.run("top_examples", model, shuffled_words(data, n_documents), progress=False, **MODES[mode])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    print(f"{mode}: {result.summary['n_tokens']:,} tokens, peak memory {peak:,.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--documents", type=int, nargs="*", default=[64, 512])
    parser.add_argument("--mode", choices=MODES, help="Measure only this, at the first length.")
    options = parser.parse_args()
    if options.mode:
        memory(options.data, options.mode, options.documents[0])
        return
    print(hardware("cpu", "float32"))
    german_neuron(options.data, options.seeds)
    for mode in MODES:
        for n_documents in options.documents:
            arguments = [str(options.data), "--mode", mode, "--documents", str(n_documents)]
            subprocess.run([sys.executable, "-m", "benchmarks.top_examples", *arguments], check=True)


if __name__ == "__main__":
    main()
