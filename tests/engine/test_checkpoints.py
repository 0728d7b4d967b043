"""Runs that save as they go: what is resumed, what never is, and what a full disk or a kill leaves."""

import dataclasses
import errno
import json
import os
import signal
import subprocess
import sys
import threading
from functools import partial

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import mechdx
from mechdx import Case, MechdxError
from mechdx.cli import app
from mechdx.core.digest import Unnamable, digest
from mechdx.engine import jobs
from mechdx.engine.model import WhiteBoxModel
from tests.support import tiny
from tests.support.contract import TEXT_ANALYZERS, enough, quick
from tests.support.helpers import trace

CASES = [*tiny.CASES, tiny.SHORT]


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setitem(jobs.SAVED_WORK, "cpu", 1.0)


def assert_identical(ours, theirs):
    assert ours.arrays.identical(theirs.arrays) and ours.table.equals(theirs.table)
    assert (ours.finding, ours.checks) == (theirs.finding, theirs.checks)


def counts(result):
    return tuple(result.about["calls"].get(name, 0) for name in ("resumed_jobs", "saved_jobs"))


def test_ctrl_c_loses_only_the_piece_in_hand(model, tmp_path, monkeypatch):
    run = partial(trace, model, CASES, by="position", component="head")
    whole = run(checkpoint=tmp_path / "whole")
    n_pieces = counts(whole)[1]
    assert n_pieces > len(CASES), "a single case is divided too"
    np.testing.assert_allclose(whole.arrays["patched"], run().arrays["patched"], atol=1e-4)

    def interrupted(self, *args, execute=WhiteBoxModel.execute, **local):
        if len(list(tmp_path.glob("part/*.job"))) == 3:
            raise KeyboardInterrupt
        return execute(self, *args, **local)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(WhiteBoxModel, "execute", interrupted)
        run(checkpoint=tmp_path / "part")
    resumed = run(checkpoint=tmp_path / "part")
    assert counts(resumed) == (3, n_pieces - 3)
    assert_identical(resumed, whole)
    assert "passes" not in run(checkpoint=tmp_path / "part", memory=0.5).about["calls"]


KILLED = """
import os, signal, sys
import mechdx
from mechdx.engine import jobs
from tests.support import tiny

jobs.SAVED_WORK["cpu"], replace, saves = 1.0, os.replace, []
def dying(*paths):
    saves.append(paths)
    os.kill(os.getpid(), signal.SIGKILL) if len(saves) == 3 else replace(*paths)
os.replace = dying
model = mechdx.load(tiny.llama(), tokenizer=tiny.tokenizer())
mechdx.run("causal_trace", model, [*tiny.CASES, tiny.SHORT], min_effect=0, checkpoint=sys.argv[1])
"""


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
@pytest.mark.thorough
def test_another_process_resumes_after_a_kill_in_the_middle_of_a_save(words, tmp_path):
    died = subprocess.run([sys.executable, "-c", KILLED, tmp_path / "killed"], check=False, capture_output=True)
    assert died.returncode == -signal.SIGKILL, died.stderr
    model = mechdx.load(tiny.llama(), tokenizer=words)
    resumed, whole = (trace(model, CASES, checkpoint=tmp_path / name) for name in ("killed", "whole"))
    assert counts(resumed) == (2, counts(whole)[1] - 2)
    assert_identical(resumed, whole)


@TEXT_ANALYZERS
def test_every_white_box_analyzer_resumes_to_the_same_result(model, analyzer, tmp_path):
    cases, run = enough(analyzer, tiny.WIDE), partial(analyzer(**quick(analyzer)).run, model, progress=False)
    first, second = (run(cases, checkpoint=tmp_path) for _ in range(2))
    assert first.summary["n_ok"] == len(cases) and counts(first)[1]
    assert counts(second) == (sum(counts(first)), 0)
    assert_identical(second, first)


def test_replies_of_a_local_model_are_kept_too(model, tmp_path):
    run = partial(mechdx.run, "self_consistency", model, CASES, n_samples=2, max_new_tokens=3, progress=False)
    first, second = run(checkpoint=tmp_path), run(checkpoint=tmp_path)
    assert counts(second) == (counts(first)[1], 0) != (0, 0) and second.table.equals(first.table)


def unused_embedding(module):
    module.model.embed_tokens.weight.data[-1] += 1  # no prompt has this token, so only the weights show it


def rare_hook(module):
    module.model.layers[1].mlp.register_forward_hook(lambda _, args, out: out * (1 + (len(out) > 99)))


def attribute(module):
    module.model.norm.variance_epsilon = 0.5  # neither a weight nor in the config, so only the logits show it


@pytest.mark.parametrize("change", [unused_embedding, rare_hook, attribute, torch.nn.Module.double])
def test_a_changed_model_is_never_answered_from_the_checkpoint(words, tmp_path, change):
    model = mechdx.load(tiny.llama(), tokenizer=words)
    trace(model, CASES[:1], checkpoint=tmp_path)
    assert counts(trace(model, CASES[:1], checkpoint=tmp_path))[0]
    change(model.module)
    assert not counts(trace(model, CASES[:1], checkpoint=tmp_path))[0]


def test_nor_is_a_changed_case_option_edit_or_metric(model, tmp_path):
    noised, column = Case("The capital of France is", "Paris", "Rome", spans={"subject": "France"}), [3]

    def metric(logits):
        return logits[0, column[0]]

    def resumed(model=model, case=CASES[0], **options):
        return counts(trace(model, [case], checkpoint=tmp_path, **options))[0]

    runs = [
        {},
        {"case": dataclasses.replace(CASES[0], foil="Tom")},
        {"case": dataclasses.replace(CASES[0], corrupted=tiny.WIDE[0].corrupted)},
        {"direction": "noising"},
        {"component": "mlp_out"},
        {"metric": "logprob"},
        {"metric": metric},
        {"metric": lambda logits: logits[0, 3] * 2},
        {"model": model.edited(mechdx.Scale("1.2", 0.5))},
        {"model": model.edited(mechdx.Scale("1.2", 0.6))},
        {"case": noised},
        {"case": noised, "seed": 1},
        {"case": noised, "noise_scale": 2},
    ]
    assert not any(resumed(**options) for options in runs)
    assert all(resumed(**options) for options in runs)
    column[0] = 4
    assert not resumed(metric=metric)


def test_a_changed_picture_is_not_resumed(vlm, tmp_path):
    cases = [Case("a cat?", "Yes", "No", image=tiny.picture(seed)) for seed in (0, 1, 0)]
    assert [bool(counts(trace(vlm[0], [case], checkpoint=tmp_path))[0]) for case in cases] == [False, False, True]


def test_a_function_is_known_by_its_code_and_by_all_that_it_uses():
    def built(source):
        scope = {"__name__": "__main__"}
        exec(source, scope)
        return digest(scope["f"])

    sources = [
        f"import numpy\nK = numpy.array([{k}])\nclass C:\n  def m(self): return {m}\nc = C()\nc.a = {a}\n"
        f"def g(x): return x + {g}\ndef f(x, d={d}): return [g(K) for _ in x] + c.m() + f(x)"
        for k, m, a, g, d in np.vstack([np.zeros(5), np.eye(5)])
    ]
    assert len({built(source) for source in sources}) == len(sources) and built(sources[0]) == built(sources[0])
    with pytest.raises(Unnamable):
        digest(partial(print, threading.Lock()))


def test_a_metric_that_cannot_be_read_runs_unsaved(model, tmp_path):
    lock = threading.Lock()
    result = trace(model, CASES[:1], metric=lambda logits: lock and logits[0, 3], checkpoint=tmp_path)
    assert result.summary["n_ok"] == 1 and not list(tmp_path.iterdir())
    assert any("not saved as it goes" in caveat for caveat in result.caveats)


def test_a_damaged_file_is_computed_again(model, tmp_path):
    first = trace(model, CASES, checkpoint=tmp_path)
    cut, flipped = sorted(tmp_path.glob("*.job"))[:2]
    cut.write_bytes(cut.read_bytes()[:100])
    flipped.write_bytes(flipped.read_bytes()[:-1] + b"?")
    second = trace(model, CASES, checkpoint=tmp_path)
    assert counts(second) == (counts(first)[1] - 2, 2) and any("damaged" in caveat for caveat in second.caveats)
    assert_identical(second, first)


def test_a_full_disk_stops_the_saving_and_not_the_run(model, tmp_path, monkeypatch, capsys):
    earlier = trace(model, CASES[:1], checkpoint=tmp_path)
    earlier.save(tmp_path)
    files = {path: path.read_bytes() for path in tmp_path.iterdir()}

    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    result = mechdx.run("causal_trace", model, CASES, min_effect=0, by="position", checkpoint=tmp_path)
    assert result.summary["n_ok"] == 3 and counts(result) == (counts(earlier)[1], 0)
    assert (
        capsys.readouterr().err.count("No space left")
        == sum("No space left" in caveat for caveat in result.caveats)
        == 1
    )
    with pytest.raises(MechdxError, match="No space left"):
        result.save(tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == files


def test_bad_folders_and_runs_that_save_nothing(model, tmp_path):
    (tmp_path / "file").write_text("mine")
    for given, message in ((tmp_path / "file", "not a folder"), (True, "a folder's path"), ("", "a folder's path")):
        with pytest.raises(MechdxError, match=message):
            trace(model, CASES, checkpoint=given)
    stored = [Case("2 + 2?", "4", observed="2 + 2 = 5")]
    result = mechdx.run("arith_audit", None, stored, checkpoint=tmp_path / "unused", progress=False)
    assert any("Nothing was saved" in caveat for caveat in result.caveats)


def test_a_sweep_says_how_long_it_will_take(model, monkeypatch, capsys):
    seconds = partial(lambda key, cases, **options: mechdx.estimate(key, model, cases, **options).seconds)
    early = [dataclasses.replace(case, corrupted=case.prompt.replace(" and ", " to ")) for case in tiny.CASES]
    with monkeypatch.context() as patch:
        patch.setattr(model, "execute", lambda *_, **__: pytest.fail("the model was run"))
        for key in ("causal_trace", "path_patching", "attention_knockout", "attention_temperature"):
            assert seconds(key, tiny.WIDE * 5) == pytest.approx(5 * seconds(key, tiny.WIDE))
            assert seconds(key, tiny.WIDE, shortcuts=False) > seconds(key, tiny.WIDE)
        assert seconds("causal_trace", early) > 3 * seconds("causal_trace", tiny.CASES)
    mechdx.run("causal_trace", model, tiny.CASES)
    assert "expects to take" not in capsys.readouterr().err
    monkeypatch.setattr("mechdx.engine.cost_model._rate", lambda *_: 1e4)
    expected = seconds("causal_trace", tiny.CASES)
    mechdx.run("causal_trace", model, tiny.CASES)
    assert f"causal_trace expects to take about {round(expected / 60)} minutes" in capsys.readouterr().err


def test_command_line(folder, tmp_path):
    rows = [{name: getattr(case, name) for name in ("prompt", "expected", "foil", "corrupted")} for case in tiny.CASES]
    (tmp_path / "cases.json").write_text(json.dumps(rows))
    command = ["run", "causal_trace", str(tmp_path / "cases.json"), "--model", str(folder)]
    command += ["--checkpoint", str(tmp_path / "kept")]
    assert "It expects to take about 1 second." in CliRunner().invoke(app, [*command, "--dry-run"]).stdout
    assert not (tmp_path / "kept").exists()
    first, second = (json.loads(CliRunner().invoke(app, [*command, "--json"]).stdout) for _ in range(2))
    assert second["about"]["calls"]["resumed_jobs"] == first["about"]["calls"]["saved_jobs"]
    assert second["table"] == first["table"]


@pytest.mark.parametrize("runtime", [{"remote": "local"}, {"backend": "transformer_lens"}])
def test_other_runtimes_resume_too(words, tmp_path, runtime):
    first, second = (
        trace(mechdx.load(tiny.llama(), tokenizer=words, **runtime), CASES[:1], checkpoint=tmp_path) for _ in range(2)
    )
    assert counts(second) == (counts(first)[1], 0) != (0, 0)
    assert_identical(second, first)
