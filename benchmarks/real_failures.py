"""Whether `diagnose` names the known causes of real models' failures: python -m benchmarks.real_failures FOLDER

The folder has stored logs and `truth.json`, which gives each log's `file`, its `failures`, its `cause` in words with
the `cases` that it explains, and any `other_causes`. A log with no cases has failures by chance alone.

A set is found if one of the top three confirmed findings marks a cause's cases with an F1 of 0.6 or more, which is
also more than marking every failure gets, unless the set has a `note`. Whether the words fit is for the reader to say.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import mechdx


def f1(marked: set[str], true: set[str]) -> float:
    return 2 * len(marked & true) / (len(marked) + len(true))


def best_match(report: mechdx.Report, truth: dict[str, Any]) -> tuple[bool, float, float, int, str]:
    """Return whether the set is found; and of the best match its F1, the F1 to beat, its rank and its cause."""
    failures = set(truth["failures"])
    matches = [(False, 0.0, 0.0, 0, truth["cause"])]
    for rank, finding in enumerate([finding for finding in report.findings if finding.confirmed][:3], 1):
        for cause in (truth, *truth.get("other_causes", ())):
            score, rival = (f1(marked, set(cause["cases"])) for marked in (set(finding.cases) & failures, failures))
            matches.append((score >= 0.6 and ("note" in truth or score > rival), score, rival, rank, cause["cause"]))
    return max(matches, key=lambda match: (match[0], match[0] and match[4] == truth["cause"], match[1]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", metavar="SET")
    parser.add_argument("--seeds", type=int, default=1, help="of the halves; the headlines are those of seed 0")
    parser.add_argument("--whole", action="store_true", help="print each report")
    args = parser.parse_args()
    sets = json.loads((args.folder / "truth.json").read_text())
    found = [0] * args.seeds
    for name in args.only or sets:
        truth, start = sets[name], time.perf_counter()
        cases = mechdx.read_cases(args.folder / truth["file"])
        reports = [mechdx.diagnose(None, cases, seed=seed, progress=False) for seed in range(args.seeds)]
        seconds = (time.perf_counter() - start) / args.seeds
        confirmed = [finding for finding in reports[0].findings if finding.confirmed]
        if not truth["cases"]:
            alarms = sum(report.status == "confirmed" for report in reports)
            print(f"\n{name}: failures by chance; something confirmed with {alarms} of {args.seeds} seeds")
        else:
            matches = [best_match(report, truth) for report in reports]
            found = [total + match[0] for total, match in zip(found, matches, strict=True)]
            hit, score, rival, rank, cause = matches[0]
            print(
                f"\n{name}: {'found' if hit else 'MISSED'} by finding {rank}, F1 {score:.2f} (every failure: "
                f"{rival:.2f}); found with {sum(match[0] for match in matches)} of {args.seeds} seeds; {seconds:.1f} s"
                f"\n   Known: {cause}"
            )
        for rank, finding in enumerate(confirmed[:3], 1):
            print(f"{rank:>2} {finding.headline}", flush=True)
        if args.whole:
            print(reports[0])
    print(f"\nFound, by seed: {found} of {sum(bool(sets[name]['cases']) for name in args.only or sets)}")


if __name__ == "__main__":
    main()
