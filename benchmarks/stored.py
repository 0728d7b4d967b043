"""Stored cases through the audits that need no model, from a file to their results: python -m benchmarks.stored

Each size runs in a process of its own. The peer is pandas reading the same file, the least that an audit does.
"""

import argparse
import json
import random
import resource
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

import mechdx

AUDITS = ("answer_extraction_audit", "termination_audit", "arith_audit")


def made_up(index: int) -> dict[str, object]:
    """A worked solution of about GSM8K's length. Some have a slip, some are cut off, and some are mislabelled."""
    draws = random.Random(index)
    shown = true = draws.randrange(10, 500)
    lines = []
    for day in range(draws.randrange(3, 7)):
        more, slip = draws.randrange(2, 900), draws.random() < 0.1
        total = shown + more + slip
        lines.append(f"On day {day + 1} she packs {more} more, so she has {shown} + {more} = {total} boxes.")
        shown, true = total, true + more
    text, cut = "\n".join([*lines, draws.choice(["Answer: {}", "So she has {} boxes."]).format(shown)]), index % 20 == 0
    return {
        "prompt": f"Problem {index}: how many boxes has she packed in the end?",
        "expected": str(true),
        "observed": text[: len(text) // 2] if cut else text,
        "finish_reason": "length" if cut else "stop",
        "label": shown == true and not cut and index % 50 != 1,
    }


def from_gsm8k(path: Path, n: int) -> list[dict[str, object]]:
    """Its model solutions over and over, each copy made distinct so that no cache helps."""
    cases = mechdx.read_cases(path)
    picked = ((index, cases[index % len(cases)]) for index in range(n))
    return [
        {
            "prompt": f"{index}. {c.prompt}",
            "expected": c.expected,
            "observed": f"Try #{index}:\n{c.observed}",
            "label": c.label,
        }
        for index, c in picked
    ]


def measure(path: str) -> None:
    start = time.perf_counter()
    cases = mechdx.read_cases(path)
    figures = {"reading": time.perf_counter() - start}
    for key in AUDITS:
        start = time.perf_counter()
        result = mechdx.run(key, None, cases, progress=False)
        figures[key] = time.perf_counter() - start
        if result.summary["n_error"] or result.summary["n_ok"] < 0.9 * len(cases):
            sys.exit(f"{key} did not analyze the cases: {result.caveats}")
    print(json.dumps({**figures, "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--gsm8k", type=Path, help="GSM8K's example_model_solutions.jsonl, in place of made-up cases")
    parser.add_argument("--only", metavar="FILE", help="measure one file, and print JSON")
    args = parser.parse_args()
    if args.only:
        return measure(args.only)

    print(f"| Cases | pandas reads it | `read_cases` | {' | '.join(f'`{key}`' for key in AUDITS)} | Peak memory |")
    print("|---" * 7 + "|")
    with TemporaryDirectory() as folder:
        for n in args.sizes:
            path, rows = (
                Path(folder, "cases.jsonl"),
                from_gsm8k(args.gsm8k, n) if args.gsm8k else map(made_up, range(n)),
            )
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))
            start = time.perf_counter()
            pd.read_json(path, lines=True)
            peer = time.perf_counter() - start
            command = [sys.executable, "-m", "benchmarks.stored", "--only", str(path)]
            *times, peak = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout).values()
            print(f"| {n:,} | {' | '.join(f'{one:.1f} s' for one in (peer, *times))} | {peak:.2f} GB |", flush=True)
    return None


if __name__ == "__main__":
    main()
