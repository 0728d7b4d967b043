"""Is a sabotaged head of GPT-2 the top confirmed finding? python -m benchmarks.planted_head --seeds 10

With --neuron a neuron is sabotaged instead.
With --random nothing is sabotaged and the failures are labels swapped at random, so nothing should be confirmed.
"""

import argparse
import copy
import time
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch

import mechdx
from mechdx import Case, demo
from mechdx.core.journal import Journal
from mechdx.diagnosis.margins import margins

NAMES = ["Mary", "John", "Tom", "James", "Anna", "Paul", "Kate", "Mark"]
NAMES += ["Alice", "Bob", "Sarah", "David", "Laura", "Peter", "Emma", "Jack"]
PLACES = ["store", "park", "school", "office", "station", "garden"]
THINGS = ["drink", "book", "ring", "ball", "key", "letter"]
TEMPLATES = (
    "When {0} and {1} went to the {place}, {giver} gave a {thing} to",
    "After {0} and {1} got to the {place}, {giver} handed a {thing} to",
)
FACTORS = (-8.0, -4.0, 8.0)
NEURON_FACTOR = 1000.0
BREAKS = 0.5
"""A sabotage counts if it leaves at most this share of a dozen other prompts of the task right."""


@cache
def sound() -> Any:
    return mechdx.load(demo.MODEL, device="cpu")


def task(rng: np.random.Generator, n: int) -> list[Case]:
    """Indirect objects, after Wang et al. 2023, with no `corrupted` prompt."""
    cases = []
    for _ in range(n):
        names = [str(name) for name in rng.choice(NAMES, 2, replace=False)]
        receiver, giver = names[:: rng.choice([1, -1])]
        words = {"place": rng.choice(PLACES), "thing": rng.choice(THINGS), "giver": giver}
        cases.append(Case(str(rng.choice(TEMPLATES)).format(*names, **words), receiver, giver))
    return cases


def swapped(case: Case) -> Case:
    return replace(case, expected=case.foil, foil=case.expected)


def unrelated(rng: np.random.Generator, n: int) -> list[Case]:
    """Plain facts, half of them with a wrong `expected` answer."""
    facts = demo.facts()
    plain = [replace(facts[at], prompt=facts[at].asked.rpartition(". ")[2]) for at in rng.permutation(len(facts))[:n]]
    return [swapped(case) if at % 2 else case for at, case in enumerate(plain)]


def shuffled(rng: np.random.Generator, cases: list[Case]) -> list[Case]:
    return [replace(cases[at], id=f"case-{place}") for place, at in enumerate(rng.permutation(len(cases)))]


def in_weights(layer: int, head: int, factor: float) -> Any:
    module = copy.deepcopy(pristine())
    with torch.no_grad():
        module.transformer.h[layer].attn.c_proj.weight[64 * head : 64 * (head + 1)] *= factor
    return mechdx.load(module, tokenizer=sound().encoder.tokenizer)


@cache
def pristine() -> Any:
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(demo.MODEL, dtype=torch.float32)


def planted(seed: int) -> tuple[Any, list[Case], str]:
    """The first head and factor, in a seeded order of all, that break the task. Odd seeds change the weights."""
    rng = np.random.default_rng(seed)
    probes = task(rng, 12)
    cases = shuffled(rng, task(rng, 70) + unrelated(rng, 30))
    for draw in rng.permutation(144 * len(FACTORS)):
        (layer, head), factor = divmod(int(draw) % 144, 12), FACTORS[draw // 144]
        model = sound().edited(mechdx.Scale(f"{layer}.{head}", factor))
        if np.mean([margin.value > 0 for margin in margins(model, probes, Journal())]) <= BREAKS:
            return in_weights(layer, head, factor) if seed % 2 else model, cases, f"{layer}.{head}"
    raise RuntimeError("No sabotage breaks the task.")


def planted_neuron(seed: int) -> tuple[Any, list[Case], str]:
    """The first neuron, in a seeded order, that breaks the task when its output weights are multiplied."""
    rng = np.random.default_rng(seed)
    probes = task(rng, 12)
    cases = shuffled(rng, task(rng, 70) + unrelated(rng, 30))
    for draw in rng.permutation(12 * 3072):
        layer, neuron = divmod(int(draw), 3072)
        model = sound().edited(mechdx.Scale(f"neurons.{layer}.{neuron}", NEURON_FACTOR))
        if np.mean(np.array(margins(model, probes, Journal())) > 0) <= BREAKS:
            module = copy.deepcopy(pristine())
            with torch.no_grad():
                module.transformer.h[layer].mlp.c_proj.weight[neuron] *= NEURON_FACTOR
            return mechdx.load(module, tokenizer=sound().encoder.tokenizer), cases, f"{layer}.{neuron}"
    raise RuntimeError("No sabotage breaks the task.")


def at_random(seed: int) -> tuple[Any, list[Case]]:
    rng = np.random.default_rng(seed)
    return sound(), shuffled(rng, [swapped(case) if rng.random() < 0.35 else case for case in task(rng, 100)])


def found(report: Any, unit: str, kind: str = "heads") -> bool:
    """Whether the top finding is confirmed, and names that head or neuron first."""
    top = report.findings[0] if report.findings else None
    return top is not None and top.confirmed and top.details.get(kind, [])[:1] == [unit]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--random", action="store_true")
    parser.add_argument("--neuron", action="store_true")
    parser.add_argument("--budget", type=int, help="rows through the model")
    args = parser.parse_args()
    plant, kind = (planted_neuron, "neuron") if args.neuron else (planted, "head")
    hits = 0
    for seed in range(args.first, args.first + args.seeds):
        model, cases, head = (*at_random(seed), None) if args.random else plant(seed)
        start = time.perf_counter()
        report = mechdx.diagnose(model, cases, args.budget, seed=seed, progress=False)
        hit = any(one.confirmed for one in report.findings) if head is None else found(report, head, f"{kind}s")
        hits += hit
        top = report.findings[0].headline if report.findings else "no finding"
        print(f"seed {seed}, {kind} {head}: {hit} in {time.perf_counter() - start:.0f} s. {top}", flush=True)
    print(f"{'Something was confirmed' if args.random else 'The cause was found'} in {hits} of {args.seeds} runs.")


if __name__ == "__main__":
    main()
