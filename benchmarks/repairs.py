"""Repairs of SmolLM2-135M-Instruct's own failures: python -m benchmarks.repairs [TASK ...] [--seeds 0 1 2]

`diagnose` runs with its defaults and a budget in time. The remedy that `report.apply` uses is then tried on fresh
cases whose prompts the diagnosis has not seen, and on the task in other words.
"""

import argparse
import re
import time
from random import Random

import mechdx
from benchmarks.chat_failures import MODEL, TASKS, Row
from mechdx import Case
from mechdx.diagnosis.evaluator import Evaluator
from mechdx.models.budget import CallBudget

REWORDINGS = {
    "owners": [(r"(\w+) has the (\w+)\.", r"The \2 belongs to \1."), (r"So (\w+) has the", r"What \1 owns is the")],
    "choice": [(r"Which is (.+)\?", r"Pick the word that names \1."), (r"(?m)^([ABC])\.", r"\1)")],
    "sums": [(r"12 \+ 13 = 25\n(\d+) \+ (\d+) = ", r"The sum of 12 and 13 is 25.\nThe sum of \1 and \2 is ")],
}
FRESH = 200
REWORDED = 50


def case_of(row: Row, rewordings: list[tuple[str, str]]) -> Case:
    prompt = row["prompt"]
    for pattern, replacement in rewordings:
        prompt = re.sub(pattern, replacement, prompt)
    return Case(prompt, row["expected"], response=row.get("start"))


def accuracy(model: mechdx.Model, cases: list[Case]) -> float:
    """Return the share of the cases whose generated reply is graded right."""
    return float(Evaluator(model, cases, CallBudget(), progress=False).right(cases).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="*", default=list(REWORDINGS), help=", ".join(TASKS))
    parser.add_argument("--cases", type=int, default=160)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--budget", default="10 minutes")
    parser.add_argument("--out", help="A folder for the reports.")
    args = parser.parse_args()
    for task in args.tasks:
        for seed in args.seeds:
            draws = Random(f"{task} {seed}")
            rows = list({row["prompt"]: row for row in (TASKS[task](draws) for _ in range(1000))}.values())
            cases = [case_of(row, []) for row in rows[: args.cases]]
            fresh = rows[args.cases :][:FRESH]
            model = mechdx.load(MODEL, chat=rows[0].get("chat", False))
            began = time.monotonic()
            report = mechdx.diagnose(model, cases, args.budget, seed=seed, progress=False)
            print(f"\n{task}, seed {seed}, {time.monotonic() - began:.0f} s: {report.verdict}")
            for finding in report.findings:
                if finding.confirmed:
                    print(f"- {finding.headline} {finding.sureness}")
            for remedy in report.remedies:
                print(f"- {remedy.text}")
            if args.out:
                report.save(f"{args.out}/{task}-{seed}")
            if report.remedy is None:
                continue
            repaired = report.apply(model)
            print(f"fresh: {accuracy(repaired, [case_of(row, []) for row in fresh]):.1%} of {len(fresh)}")
            if task in REWORDINGS:
                reworded = [case_of(row, REWORDINGS[task]) for row in fresh[:REWORDED]]
                print(f"reworded: {accuracy(model, reworded):.0%} to {accuracy(repaired, reworded):.0%}")
            print(f"harm: {report.remedy.harm:+.3f} nats", flush=True)


if __name__ == "__main__":
    main()
