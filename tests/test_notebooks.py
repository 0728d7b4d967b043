"""Each notebook, run from top to bottom in an empty folder."""

import re
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest

pytestmark = pytest.mark.weights

ROOT = Path(__file__).parents[1]
PUBLISHED = {
    "02_ioi_circuit": {  # Wang et al. 2023
        "name movers": {"9.9", "9.6", "10.0"},
        "negative movers": {"10.7", "11.10"},
        "S-inhibition heads": {"7.3", "7.9", "8.6", "8.10"},
    }
}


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
