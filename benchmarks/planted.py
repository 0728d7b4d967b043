"""How often `diagnose` finds a planted fault, and how often it confirms one that is not there.

python -m benchmarks.planted [--seeds 20] [--random 200] [--only NAME ...]
"""

import argparse
import time

import mechdx
from benchmarks.faults import FAULTS, random_failures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20, help="runs of each fault")
    parser.add_argument("--random", type=int, default=200, help="runs with random failures")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--only", nargs="*", choices=FAULTS, default=list(FAULTS))
    parser.add_argument("--skip", nargs="*", choices=FAULTS, default=[])
    options = parser.parse_args()

    for name in (name for name in options.only if name not in options.skip):
        start, found, remedied = time.perf_counter(), 0, 0
        for seed in range(options.first, options.first + options.seeds):
            model, cases, is_it = FAULTS[name](seed)
            report = mechdx.diagnose(model, cases, seed=seed, progress=False)
            top = next((one for one in report.findings if one.confirmed), None)
            found += (hit := top is not None and is_it(top))
            remedied += report.remedy is not None
            if not hit:
                print(f"  missed, seed {seed}: {top.headline if top else report.verdict}")
        each = (time.perf_counter() - start) / max(options.seeds, 1)
        print(f"{name}: top in {found} of {options.seeds}, a remedy in {remedied}; {each:.1f} s a run", flush=True)

    false = 0
    for seed in range(options.first, options.first + options.random):
        model, cases, _ = random_failures(seed)
        report = mechdx.diagnose(model, cases, seed=seed, progress=False)
        if claims := [one.text for one in (*report.findings, *report.remedies) if one.confirmed]:
            false += 1
            print(f"  false, seed {seed}: {claims[0]}")
    print(f"random failures: a finding or a remedy confirmed in {false} of {options.random}")


if __name__ == "__main__":
    main()
