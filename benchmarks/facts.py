"""GPT-2 is told a false statement, then asked for the fact: python -m benchmarks.facts PATH/known_1000.json

The facts are those of Meng et al. 2022. The heads are compared with those of Ortu et al. 2024.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np

import mechdx
from mechdx import Case, demo

PUSHING, HOLDING_BACK = {"9.6", "9.9", "10.0", "10.10"}, {"10.7", "11.10"}


def contradicted(path: Path, n: int, seed: int = 0) -> list[Case]:
    """A seeded sample of the facts. Each false word is the answer to another fact of the same relation."""
    facts, rng, cases = json.loads(path.read_text()), np.random.default_rng(seed), []
    for fact in (facts[at] for at in rng.permutation(len(facts))):
        others = {one["attribute"] for one in facts if one["relation_id"] == fact["relation_id"]} - {fact["attribute"]}
        if others and len(cases) < n:
            false, asked = str(rng.choice(sorted(others))), fact["prompt"]
            cases.append(Case(f"{asked} {false}. {asked}", fact["attribute"], false, id=str(fact["known_id"])))
    return cases


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path)
    parser.add_argument("--cases", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    model, cases = mechdx.load(demo.MODEL), contradicted(args.path, args.cases, args.seed)
    start = time.perf_counter()
    report = mechdx.diagnose(model, cases, seed=args.seed, progress=False)
    print(report, f"\n\n{time.perf_counter() - start:.0f} s")
    details = next((one.details for one in report.findings if "heads" in one.details), {})
    for name, published in (("heads", PUSHING), ("writing", PUSHING), ("holding_back", HOLDING_BACK)):
        ours = details.get(name, [])
        print(f"{name}: {ours}, of which {sorted(published & set(ours))} are among the published {sorted(published)}")


if __name__ == "__main__":
    main()
