"""How long it takes to start, as whole processes: python -m benchmarks.startup

The peers are a Python that does nothing, and the import of the libraries that users know.
"""

import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

COMMANDS = {
    "python -c pass": ([sys.executable, "-c", "pass"], 15),
    "import mechdx": ([sys.executable, "-c", "import mechdx"], 15),
    "mechdx --help": ([str(Path(sys.executable).with_name("mechdx")), "--help"], 15),
    "import nnsight": ([sys.executable, "-c", "import nnsight"], 3),
    "import transformer_lens": ([sys.executable, "-c", "import transformer_lens"], 3),
}


def seconds(command: list[str], folder: str) -> float:
    start = time.perf_counter()
    subprocess.run(command, cwd=folder, capture_output=True, check=True)
    return time.perf_counter() - start


def main() -> None:
    print("| Command | Median, s | Slowest, s | Runs |\n|---|---|---|---|")
    with TemporaryDirectory() as folder:
        for name, (command, runs) in COMMANDS.items():
            _warm_up, *times = (seconds(command, folder) for _ in range(1 + runs))
            print(f"| `{name}` | {median(times):.3f} | {max(times):.3f} | {runs} |", flush=True)


if __name__ == "__main__":
    main()
