"""Installs the last commit outside the checkout, as users do, and runs it: python -m tools.installs [STEP...]

base    the wheel and a git URL, on each Python, without extras: diagnoses a stored log
local   the wheel with [local], at the versions that pip chooses: runs the demo. A git URL must give the same files
extras  each extra on its own, on the newer Python: pip must find versions that fit together. Nothing is installed
oldest  the lower bounds in pyproject.toml: the base install on its own, and then tests and the demo on those of [local]

The wheel is built from the sdist. Nothing may reach stderr but the plan and progress bars.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).parents[1]
PYTHONS = ("3.11", "3.13")
HEAVY = ("torch", "torchvision", "nnsight")
"""Installed without their dependencies: on Linux those are gigabytes of CUDA, which .venv already has."""
TESTS = ("traces", "exactness", "checks", "edits", "generation", "circuit", "mechanism", "media")
OWN = re.compile(r"\s*$|Plan\b|- |[^|]+: +\d+%\|.*\| ([\d.]+/\d+ cases )?\[[\d:]+<[\d:?]+(\]|, (?!.*(it|B)/s))")
"""What mechdx itself writes to stderr: the plan, and bars that show no rate, unlike those of its libraries."""
FILES = """
import importlib.metadata as m, json
print(json.dumps({str(f): f.hash.value for f in m.files("mechdx") if f.hash and f.parts[0] == "mechdx"}))
"""


def run(*command: str | Path, cwd: Path | None = None, **variables: str) -> subprocess.CompletedProcess[str]:
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    require(done.returncode == 0, f"{' '.join(map(str, command))}\n{done.stdout[-6000:]}\n{done.stderr[-6000:]}")
    return done


def require(holds: object, otherwise: str) -> None:
    if not holds:
        sys.exit(f"FAILED: {otherwise}")


def bounds(requirements: list[str]) -> dict[str, str]:
    """For each name that has a lower bound, a requirement of exactly that release."""
    found = (re.match(r"([\w-]+)>=([\d.]+)", one) for one in requirements)
    return {one[1]: f"{one[1]}=={one[2]}" for one in found if one}


def versions(python: Path, *names: str, **variables: str) -> str:
    code = f"from importlib.metadata import version; print(*(n + ' ' + version(n) for n in {names}), sep=', ')"
    return run(python, "-c", code, cwd=python.parent, **variables).stdout.strip()


class Workshop:
    """A folder with a clone, its wheel, and environments, which are reused if they are there."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.clone = folder, folder / "clone"
        shutil.rmtree(self.clone, ignore_errors=True)
        run("git", "clone", "--quiet", ROOT, self.clone)
        run(sys.executable, "-m", "build", cwd=self.clone)
        (wheel,) = self.clone.glob("dist/*.whl")
        # The pip that comes with Python 3.11 takes no git URL without a host.
        self.sources = {"wheel": wheel.as_uri(), "git URL": f"git+{self.clone.as_uri()}".replace("//", "//localhost")}
        self.project = tomllib.loads((self.clone / "pyproject.toml").read_text())["project"]

    def base(self) -> None:
        for version in PYTHONS:
            python = self.environment(f"base-{version}", version)
            for source in self.sources:
                self.install(python, source)
                self.diagnose(python)
                print(f"Python {version}, from the {source}: diagnosed a log ({versions(python, 'numpy', 'pandas')}).")

    def local(self) -> None:
        python, files = self.environment(f"local-{PYTHONS[0]}", PYTHONS[0]), []
        for source in reversed(self.sources):
            self.install(python, source, "[local]")
            files.append(json.loads(run(python, "-c", FILES, cwd=self.folder).stdout))
        require(files[0] and files[0] == files[1], "the wheel and the git URL install different files")
        self.demo(python)
        print(f"Python {PYTHONS[0]}, [local]: ran the demo ({versions(python, 'torch', 'transformers', 'nnsight')}).")

    def extras(self) -> None:
        python = self.environment(f"base-{PYTHONS[-1]}", PYTHONS[-1])
        for extra in (extras := self.project["optional-dependencies"]):
            run(python, "-m", "pip", "install", "--dry-run", f"mechdx[{extra}] @ {self.sources['wheel']}")
        print(f"Python {PYTHONS[-1]}: these extras resolve: {', '.join(extras)}.")

    def oldest_base(self) -> None:
        python, oldest = self.environment("oldest-base", PYTHONS[0]), bounds(self.project["dependencies"])
        self.install(python, "wheel", "", *oldest.values())
        self.diagnose(python)
        print(f"Lower bounds: diagnosed a log ({versions(python, *oldest)}).")

    def oldest_tests(self) -> None:
        path = self.beside()
        chosen = (next((self.clone / "tests" / "engine").rglob(f"test_{name}.py")) for name in TESTS)
        pytest = (
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "-p",
            "pytest_timeout",
            "-m",
            "not weights and not slow",
            *chosen,
        )
        # The newer huggingface_hub in .venv declares a pytest plugin that the older one lacks.
        done = run(*pytest, cwd=self.clone, PYTHONPATH=path, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
        print("Lower bounds:", done.stdout.splitlines()[-1])

    def oldest_demo(self) -> None:
        path, python = self.beside(), Path(sys.executable)
        self.demo(python, PYTHONPATH=path)
        print(f"Lower bounds: ran the demo ({versions(python, *HEAVY, 'transformers', PYTHONPATH=path)}).")

    def beside(self) -> str:
        """A PYTHONPATH that puts the clone, and the oldest model libraries, ahead of what .venv has."""
        oldest, target = bounds(self.project["optional-dependencies"]["local"]), self.folder / "oldest"
        pip = (sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--target", target)
        if not (target / "torch").is_dir():
            run(*pip, oldest["transformers"])
            run(*pip, "--no-deps", *(oldest[name] for name in HEAVY))
        return os.pathsep.join(map(str, (self.clone, target)))

    def environment(self, name: str, version: str) -> Path:
        if not (self.folder / name).is_dir():
            run(interpreter(version, self.folder), "-m", "venv", self.folder / name)
        return self.folder / name / "bin" / "python"

    def install(self, python: Path, source: str, extra: str = "", *pins: str) -> None:
        run(python, "-m", "pip", "uninstall", "--yes", "mechdx")
        run(python, "-m", "pip", "install", "--no-compile", f"mechdx{extra} @ {self.sources[source]}", *pins)
        home = run(python, "-c", "import mechdx; print(mechdx.__file__)", cwd=self.folder).stdout.strip()
        require(Path(home).is_relative_to(python.parents[1]), f"mechdx is imported from {home}")

    def diagnose(self, python: Path) -> None:
        """Two causes are planted: slips of arithmetic, and right answers that are labelled wrong."""
        code = "import importlib.util as u; print(u.find_spec('torch'))"
        require(run(python, "-c", code).stdout.strip() == "None", "the base install has torch")
        with TemporaryDirectory(dir=self.folder) as name:
            rows = []
            for n in range(200):
                said = n + 7 + (n % 4 == 0)
                reply = f"{n} + 7 = {said}. Answer: {said}"
                right = n % 4 != 0 and n % 10 != 1
                rows.append({"question": f"What is {n} + 7?", "gold": n + 7, "prediction": reply, "correct": right})
            Path(name, "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
            findings = self.report(python, Path(name), "diagnose", "log.jsonl")
        found = {one["analyzer"] for one in findings if one["confirmed"]}
        require(found >= {"arith_audit", "answer_extraction_audit"}, f"the planted causes were not found: {findings}")

    def demo(self, python: Path, **variables: str) -> None:
        with TemporaryDirectory(dir=self.folder) as name:
            top = self.report(python, Path(name), "demo", **variables)[0]
        require(top["confirmed"] and top["details"].get("writing"), f"the demo named no heads: {top}")
        print(top["text"])

    def report(self, python: Path, cwd: Path, *arguments: str, **variables: str) -> list[dict]:
        """The findings of a command that writes a report."""
        done = run(python.with_name("mechdx"), *arguments, "--out", "report", cwd=cwd, **variables)
        (self.folder / f"{python.parents[1].name}-{arguments[0]}.txt").write_text(done.stderr + done.stdout)
        noise = [line for line in done.stderr.splitlines() if not OWN.match(line)]
        require(not noise, "\n".join(["library noise:", *noise]))
        require("<html" in (cwd / "report" / "index.html").read_text(), "the report has no page")
        return json.loads((cwd / "report" / "report.json").read_text())["findings"]


@cache
def interpreter(version: str, folder: Path) -> Path:
    """From PATH, from pyenv, or else from conda-forge."""
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    for found in (shutil.which(f"python{version}"), *pyenv.glob(f"versions/{version}.*/bin/python")):
        if found and subprocess.run([found, "--version"], capture_output=True).returncode == 0:
            return Path(found)
    require(shutil.which("micromamba"), f"there is no Python {version}. Install it, or micromamba to fetch it")
    prefix = folder / f"python-{version}"
    run("micromamba", "create", "--yes", "--prefix", prefix, "--channel", "conda-forge", f"python={version}")
    return prefix / "bin" / "python"


def main() -> None:
    steps = ("base", "local", "extras", "oldest_base", "oldest_tests", "oldest_demo")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("steps", nargs="*", help=f"any of {', '.join(steps)}, or the start of a name; by default all")
    parser.add_argument("--keep", type=Path, help="work in this folder, and leave its environments for the next run")
    given = parser.parse_args()
    for name in (name for name in given.steps if not any(step.startswith(name) for step in steps)):
        parser.error(f"there is no step {name!r}")
    with TemporaryDirectory() as name:
        folder = (given.keep or Path(name)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        workshop = Workshop(folder)
        for step in (step for step in steps if step.startswith(tuple(given.steps) or "")):
            getattr(workshop, step)()
            sys.stdout.flush()


if __name__ == "__main__":
    main()
