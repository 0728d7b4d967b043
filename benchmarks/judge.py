"""What a trained judge proposes, and what of it holds: python -m benchmarks.judge JUDGE [--base-url URL] [--log FILE]

Without `--log` the cause is planted, and only its meaning shows it: sums about animals fail four times in five, and
the others one time in ten. The user's question then asks for that cause outright.
"""

import argparse
import time
from random import Random

import mechdx
from mechdx import Case

ANIMALS = (
    "dogs horses tigers rabbits goats wolves monkeys zebras ducks foxes lions bears frogs owls camels pigs cows cats"
)
THINGS = "pens cups keys hats books rings maps boxes coins lamps bags chairs spoons nails bricks shirts clocks plates"
QUESTION = "Is the prompt about animals?"


def planted(n: int, seed: int) -> list[Case]:
    draws, cases = Random(seed), []
    for _ in range(n):
        is_animal = draws.random() < 0.45
        what = draws.choice((ANIMALS if is_animal else THINGS).split())
        a, b = draws.randint(11, 80), draws.randint(11, 80)
        fails = draws.random() < (0.8 if is_animal else 0.1)
        given = a + b + fails * draws.choice([-1, 1]) * draws.randint(1, 20)
        cases.append(Case(f"I see {a} {what}, and then {b} more. How many are there?", a + b, observed=str(given)))
    return cases


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("judge", help="anything that mechdx.load takes")
    parser.add_argument("--base-url")
    parser.add_argument("--log", help="a stored log, of which a seeded sample is taken")
    parser.add_argument("--cases", type=int, default=80)
    args = parser.parse_args()
    judge = mechdx.load(args.judge, **({"base_url": args.base_url, "concurrency": 1} if args.base_url else {}))
    cases = Random(0).sample(mechdx.read_cases(args.log), args.cases) if args.log else planted(args.cases, 0)
    start = time.perf_counter()
    report = mechdx.diagnose(None, cases, judge=judge, questions=[] if args.log else [QUESTION])
    print(f"{report}\n\n{report.about['calls']['made']} calls in {time.perf_counter() - start:.0f} s")
    for key, result in report.results.items():
        if result.analyzer == "question":
            print(f"{key}: {result.finding}")


if __name__ == "__main__":
    main()
