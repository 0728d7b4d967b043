"""The demo, the notebooks and the README's code, as a newcomer meets them."""

import re
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest

import mechdx

pytestmark = pytest.mark.weights

ROOT = Path(__file__).parents[1]
PUBLISHED = {
    "02_ioi_circuit": {  # Wang et al. 2023
        "name movers": {"9.9", "9.6", "10.0"},
        "negative movers": {"10.7", "11.10"},
        "S-inhibition heads": {"7.3", "7.9", "8.6", "8.10"},
    }
}


def test_demo(tmp_path):
    done = subprocess.run([sys.executable, "-m", "mechdx", "demo"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.startswith("Plan") or "\nPlan" in done.stderr
    assert "cases [" in done.stderr and "cases [" not in done.stdout  # the progress bar
    report = mechdx.read_report(tmp_path / "mechdx-demo")
    top = report.findings[0]
    assert top.confirmed and top.text in done.stdout
    assert len({"9.6", "9.9", "10.0", "10.10"} & set(top.details["heads"])) >= 2  # as in Ortu et al. 2024
    assert report.remedy.after > report.remedy.controlled + 0.3
    assert top.headline in (tmp_path / "mechdx-demo" / "index.html").read_text()


@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.name)
def test_notebook(path, tmp_path, monkeypatch):
    monkeypatch.setenv("JUPYTER_PATH", str(Path(sys.prefix, "share", "jupyter")))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    notebook = nbformat.read(path, as_version=4)
    nbclient.NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    shown = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("application/vnd.plotly.v1+json" in data for data in shown)
    assert any("Checks against the native logits" in data.get("text/html", "") for data in shown)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    printed = "".join(output["text"] for output in outputs if output.get("name") == "stdout")
    for called, heads in PUBLISHED.get(path.stem, {}).items():
        assert set(re.search(f"^{called}: (.*)", printed, flags=re.MULTILINE)[1].split()) == heads


def test_code_in_the_readme_and_the_manual(tmp_path):
    text = "".join(path.read_text() for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))))
    blocks = re.findall(r"```python\n(.*?)```", text, flags=re.DOTALL)
    (tmp_path / "readme.py").write_text("\n".join(blocks))
    done = subprocess.run([sys.executable, "readme.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "the corruption moves the margin" in done.stdout
