"""Where SmolLM2-135M-Instruct loses the right answer: python -m benchmarks.lost_answers [TASK ...]

The model answers seeded cases of `benchmarks.chat_failures`' tasks. The mechanism step then runs alone, and its leads
are confirmed as in `diagnose`.
"""

import argparse
import time
from random import Random

import numpy as np

import mechdx
from benchmarks.chat_failures import MODEL, TASKS
from mechdx.diagnosis import split
from mechdx.diagnosis.evaluator import Evaluator
from mechdx.diagnosis.mechanism import step
from mechdx.diagnosis.selection import LeadSet
from mechdx.diagnosis.study import StepOutput, Study
from mechdx.models.budget import CallBudget

REPLY_TOKENS = 12
"""A chat reply has to end by itself, or it counts as cut off."""


def study_of(task: str, n: int, seed: int) -> Study:
    draws = Random(f"{task} {seed}")
    rows = [TASKS[task](draws) for _ in range(n)]
    model = mechdx.load(MODEL, chat=rows[0].get("chat", False))
    cases = [
        mechdx.Case(row["prompt"], row["expected"], response=row.get("start"), id=str(at))
        for at, row in enumerate(rows)
    ]
    tokens = REPLY_TOKENS if rows[0].get("chat") else rows[0]["tokens"]
    evaluator = Evaluator(model, cases, CallBudget(), max_new_tokens=tokens, progress=False)
    cases = [outcome.case for outcome in evaluator.graded(cases)]
    failed = np.array([{"fail": 1, "pass": 0}.get(str(case.label), np.nan) for case in cases])
    groups = np.unique([case.asked for case in cases], return_inverse=True)[1]
    return Study(
        evaluator=evaluator,
        cases=cases,
        failed=failed,
        margins=np.full(n, np.nan),
        groups=groups,
        clusters=groups,
        confirming=split.halves(cases, groups, failed, seed),
        seed=seed,
        progress=False,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="*", default=["owners", "choice", "sums"], help=", ".join(TASKS))
    parser.add_argument("--cases", type=int, default=140)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--calls", type=int, default=740, help="for the step; with 199 it only observes")
    args = parser.parse_args()
    for task in args.tasks:
        study = study_of(task, args.cases, args.seed)
        assert study.model is not None
        planned = step.planned(study.model, study.cases, args.calls)
        assert not isinstance(planned, str), planned
        start = time.process_time()
        output = step.investigate(study, planned, StepOutput())
        seconds = time.process_time() - start
        print(f"\n{task}: {np.nansum(study.failed):.0f} failures, {seconds:.0f} CPU s. {output.outcome}")
        lead_set = LeadSet(study)
        for key, lead in output.leads:
            lead_set.add(key, lead)
        for tested in lead_set.confirm():
            held_out = tested.half(True)
            shown = f"{tested.marked[held_out].sum()} of {held_out.sum()} held out, p = {tested.p:.2g}"
            print(f"- {tested.lead.headline} ({shown}) {dict(tested.lead.details)}", flush=True)


if __name__ == "__main__":
    main()
