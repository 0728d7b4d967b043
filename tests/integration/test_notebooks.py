"""Each notebook, run from top to bottom in an empty folder, and what its prose says of the outputs."""

import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

import nbclient
import nbformat
import pytest

from tests.support.paths import ROOT

FOLDER = ROOT / "notebooks"


@dataclass
class Shown:
    text: str
    plots: int
    comparisons: int

    def line(self, start):
        return re.search(f"^{re.escape(start)}(.*)", self.text, flags=re.MULTILINE)[1].strip()

    def number(self, start):
        return float(re.search(r"[-+]?\d+\.\d+", self.line(start))[0])


@pytest.fixture(scope="module")
def kernel():
    """One for all, since importing torch and transformers takes as long as a notebook."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JUPYTER_PATH", str(Path(sys.prefix, "share", "jupyter")))
        patch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
        client = nbclient.NotebookClient(nbformat.v4.new_notebook(), timeout=600, kernel_name="python3")
        with client.setup_kernel():
            yield client


@pytest.fixture
def run(kernel, tmp_path):
    def execute(name, after=""):
        notebook = kernel.nb = nbformat.read(FOLDER / f"{name}.ipynb", as_version=4)
        kernel.reset_execution_trackers()
        setup = f"import os\nos.chdir({str(tmp_path)!r})\n%reset -f"
        notebook.cells = [nbformat.v4.new_code_cell(setup), *notebook.cells, nbformat.v4.new_code_cell(after)]
        for index, cell in enumerate(notebook.cells):
            kernel.execute_cell(cell, index)
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
        noise = [output.text for output in outputs if output.get("name") == "stderr"]
        assert not [text for text in noise if not text.startswith("Plan")]
        data = [output.get("data", {}) for output in outputs]
        return Shown(
            "".join(output.get("text") or f"{output.get('data', {}).get('text/plain', '')}\n" for output in outputs),
            sum("application/vnd.plotly.v1+json" in one for one in data),
            sum("mechdx comparison" in one.get("text/html", "") for one in data),
        )

    return execute


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.ipynb")), ids=lambda path: path.stem)
def test_each_is_tested_here_and_stored_without_outputs(path):
    assert f'run("{path.stem}"' in Path(__file__).read_text()
    assert not any(cell.get("outputs") for cell in nbformat.read(path, as_version=4).cells)


def test_api_and_logs(run):
    """It comes first, while the kernel has no torch."""
    shown = run("05_api_and_logs", after="import sys\nassert 'torch' not in sys.modules")
    assert re.match("The model is distracted.*neighbour", shown.line("1. [confirmed, intervention]"))
    assert "the answer is the sum of all the prompt's numbers" in shown.line("2. [confirmed, correlation]")
    assert "concentrated" not in shown.text.partition("From as it is")[0]  # the longer prompts are the same cases
    assert "0 broken, a real gain" in shown.line("From as it is to mended") and shown.comparisons == 1
    assert "61 of 61 (100%) fail" in shown.line("[correlation]") and "\n[intervention]" not in shown.text


@pytest.mark.weights
def test_first_trace(run):
    shown = run("01_first_trace")
    assert "the last token carries most of it from layer 9" in shown.text and shown.plots == 2
    assert re.search(r"^\[\(0\.\d+, ' Alice'\)", shown.text, flags=re.MULTILINE)


@pytest.mark.weights
@pytest.mark.slow
def test_ioi_circuit(run):
    shown = run("02_ioi_circuit")
    published = {  # Wang et al. 2023
        "name movers:": {"9.9", "9.6", "10.0"},
        "negative movers:": {"10.7", "11.10"},
        "S-inhibition heads:": {"7.3", "7.9", "8.6", "8.10"},
    }
    assert {called: set(shown.line(called).split()) for called in published} == published
    whole = shown.number("without nothing:")
    assert shown.number("without S-inhibition:") < whole / 2 < shown.number("without name movers:") and shown.plots
    assert shown.number("the circuit alone:") > 0.6 * whole


@pytest.mark.weights
@pytest.mark.slow
def test_false_yes(run):
    shown = run("03_false_yes")
    assert "Yes, there is a bee" in shown.text and "The image carries most of the effect up to layer 8" in shown.text
    assert 0 < shown.number("no bud:") < shown.number("a bee in the dahlia photo:") < 1 and shown.plots == 2
    for refused in ("a cat in the dahlia photo:", "a bee in the pagoda photo:", "no blooms:", "the bloom alone:"):
        assert shown.number(refused) < 0
    assert "flower +" in shown.line("the bloom alone:")
    leads = [shown.number(f"bee over hummingbird, at best, in {photo}:") for photo in ("dahlia", "drawn")]
    assert leads[0] < 0.2 and leads[1] > 3
    rows = re.findall(r"^[a-z ]+ region +(.*)", shown.text, flags=re.MULTILINE)
    bee, drawn_bee, flower, hummingbird, vase, _ = zip(*(map(float, row.split()) for row in rows), strict=True)
    assert [sum(gain >= 3 for gain in gains) for gains in (bee, drawn_bee, flower)] == [0, 3, 7]
    assert all(1 < gains[-1] < 2 for gains in (bee, flower, hummingbird, vase))
    assert shown.number("same tokens, hummingbird:") > shown.number("same tokens, vase:") > 0
    assert "bee" not in shown.line("listed in dahlia:") and "bee" in shown.line("listed in drawn:")


@pytest.mark.weights
@pytest.mark.slow
def test_hybrid_qwen(run):
    shown = run("04_hybrid_qwen")
    assert "heads" in shown.line("linear:") and "pattern" not in shown.line("linear:") and shown.plots == 1
    assert shown.number("by mechdx:") == pytest.approx(shown.number("by hooks:"), abs=2e-4)
    assert abs(shown.number("by hooks:") - shown.number("corrupted:")) > 0.1
    assert shown.number("cut in softmax and linear:") == 0 and abs(shown.number("cut in softmax:")) > 0.01


@pytest.mark.weights
@pytest.mark.slow
def test_attribution_graph(run):
    shown = run("07_attribution_graph")
    assert "held-out cases" in shown.text and shown.plots
    assert set(shown.line("the three strongest writers are in layers").split()) <= {
        "8",
        "9",
        "10",
        "11",
    }  # Hanna et al.
    assert re.search(r"^neuron: neurons\.10\.\d+\n(The famine lasted from the year 16[5-9].*\n){5}", shown.text, re.M)
    assert shown.line("the strongest reader is in layer") == "0"
    whole = shown.number("unedited:")
    assert shown.number("without the graph's late neurons:") < whole / 2
    assert shown.number("without their neighbours:") == pytest.approx(whole, abs=0.05)


@pytest.mark.weights
@pytest.mark.slow
def test_ndif(run):
    shown = run("06_ndif", after="assert where.about['calls']['jobs'] == 1")
    assert re.search(r"head \S+ gives 0\.[5-9]\d to ' France'", shown.text) and shown.plots == 2
