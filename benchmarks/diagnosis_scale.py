"""How the time of `diagnose` grows with stored cases: python -m benchmarks.diagnosis_scale [LOG ...]

Each size runs in a process of its own, and is timed from the file to the report, with the imports. Beside made-up
worked solutions, each LOG is repeated to the size, every copy made distinct so that no cache helps.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import mechdx
from benchmarks.stored import made_up

SCRIPT = "import sys, mechdx; mechdx.diagnose(None, sys.argv[1], progress=False)"


def repeated(path: Path, n: int) -> list[dict[str, object]]:
    cases = mechdx.read_cases(path)
    rows = []
    for index in range(n):
        case = cases[index % len(cases)]
        row = {"prompt": f"{index}. {case.asked}", "expected": case.expected, "options": case.options}
        rows.append(
            {**case.meta, **row, "observed": f"{case.observed}{' ' * (index // len(cases))}", "label": case.label}
        )
    return [{name: value for name, value in row.items() if value is not None} for row in rows]


def seconds(rows: list[dict[str, object]]) -> float:
    with TemporaryDirectory() as folder:
        path = Path(folder) / "log.jsonl"
        path.write_text("\n".join(map(json.dumps, rows)))
        start = time.perf_counter()
        subprocess.run([sys.executable, "-c", SCRIPT, path], check=True)
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("logs", nargs="*", type=Path)
    parser.add_argument("--cases", type=int, default=1000)
    args = parser.parse_args()
    print(f"| Log | {args.cases:,} cases | {10 * args.cases:,} cases | Growth |\n|---|---|---|---|")
    for path in (None, *args.logs):
        sizes = (args.cases, 10 * args.cases)
        few, many = (seconds(repeated(path, n) if path else [*map(made_up, range(n))]) for n in sizes)
        print(
            f"| {path.stem if path else 'made up'} | {few:.1f} s | {many:.1f} s | **{many / few:.1f}x** |", flush=True
        )


if __name__ == "__main__":
    main()
