"""A diagnosis of a function or an endpoint that is interrupted, and resumed from its checkpoint."""

import logging
import os
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from dataclasses import dataclass

import pytest

import mechdx
from mechdx import Case
from tests.support.standins import StandIn, error, isolate

CASES = [Case(f"What is {n} plus 1?", str(n + 1)) for n in range(24)]
LOG = logging.getLogger(__name__)
"""Calls are counted through a logger, which is no part of what a function depends on."""


class Calls(logging.Handler):
    made, stop_at = 0, None

    def emit(self, record):
        if self.made == self.stop_at:
            self.stop_at = None
            raise KeyboardInterrupt
        self.made += 1


@pytest.fixture
def calls(monkeypatch, tmp_path):
    isolate(monkeypatch, tmp_path / "cache")
    monkeypatch.setattr(LOG, "propagate", False)
    LOG.addHandler(handler := Calls())
    yield handler
    LOG.removeHandler(handler)


def adding(prompt):
    LOG.error("asked")
    n = int(prompt.partition("What is ")[2].split()[0])
    return f"The answer is {n + 1 + (n % 3 == 0 and 'step' not in prompt)}."


def judging(prompt):
    LOG.error("asked")
    gold, reply = prompt.split("```")[1::2][-2:]
    return "Yes" if f" {gold.strip()}." in reply else "No"


def diagnose(model, folder, cases=CASES, budget=None, **options):
    return mechdx.diagnose(model, cases, budget, progress=False, checkpoint=folder, **options)


def interrupt(calls, after, *args, **options):
    calls.made, calls.stop_at = 0, after
    with pytest.raises(KeyboardInterrupt):
        diagnose(*args, **options)


def assert_same(ours, theirs):
    assert ours.cases.equals(theirs.cases) and ours.plan == theirs.plan
    assert (ours.verdict, ours.caveats, repr(ours.remedies)) == (theirs.verdict, theirs.caveats, repr(theirs.remedies))
    assert {key: r.finding for key, r in ours.results.items()} == {key: r.finding for key, r in theirs.results.items()}
    assert ours.about["calls"] | {"reused": 0} == theirs.about["calls"] | {"reused": 0}


@pytest.mark.parametrize("judged", [False, True])
def test_no_call_is_made_twice_however_often_it_is_interrupted(calls, tmp_path, judged):
    options = {"grader": mechdx.load(judging) if judged else None}
    options["cases"] = [Case(f"What is {n} plus 1?", str(n + 1)) for n in range(48)]
    whole, total = diagnose(adding, None, **options), calls.made
    assert total > 100, "analyzers and remedies make calls too"
    for after in (5, 70, total - 76):
        interrupt(calls, after, adding, tmp_path / "saved", **options)
    calls.made = 0
    resumed = diagnose(adding, tmp_path / "saved", **options)
    assert calls.made == 1 and resumed.about["calls"]["reused"] == total - 1
    assert_same(resumed, whole)
    assert not list((tmp_path / "saved").iterdir()), "a finished run's replies could be another model's next time"


@pytest.mark.parametrize("cache", [False, None, True])
def test_an_endpoint_is_resumed_after_an_outage(calls, tmp_path, cache):
    def script(request):
        return error(402, "Pay.") if len(server.requests) > limit else "The answer is 4."

    limit, folder = 10**6, tmp_path / "saved"
    with StandIn(script) as server:
        whole, total = diagnose(server.load(cache=False), None, budget=60), len(server.requests)
        limit, server.requests = 15, []
        assert diagnose(server.load(cache=cache, concurrency=1, api_key="sk-secret"), folder, budget=60).incomplete
        assert [b"sk-secret" in path.read_bytes() for path in folder.iterdir()] == [False]
        limit, server.requests = 10**6, []
        assert_same(diagnose(server.load(cache=cache), folder, budget=60), whole)
        assert len(server.requests) == total - 15


@dataclass
class Adder:
    step: object

    def __call__(self, prompt):
        LOG.error("asked")
        return f"The answer is {int(prompt.split()[2]) + (self.step if isinstance(self.step, int) else 1)}."


def test_another_model_or_other_cases_get_nothing(calls, tmp_path):
    interrupt(calls, 20, Adder(1), tmp_path)
    assert "reused" not in diagnose(Adder(1), tmp_path, CASES[1:]).about["calls"]
    assert diagnose(Adder(1), tmp_path).about["calls"]["reused"] == 20
    interrupt(calls, 20, Adder(1), tmp_path)
    changed = diagnose(Adder(2), tmp_path)
    assert changed.counts["passed"] == 0 and any("Adder has changed" in caveat for caveat in changed.caveats)


def test_a_function_that_cannot_be_read_is_saved_only_under_a_name(calls, tmp_path):
    opaque = Adder(threading.Lock())
    interrupt(calls, 20, opaque, tmp_path)
    report = diagnose(opaque, tmp_path)
    assert "reused" not in report.about["calls"] and any("name its version" in text for text in report.caveats)
    interrupt(calls, 20, mechdx.load(opaque, cache="v1"), tmp_path)
    assert diagnose(mechdx.load(opaque, cache="v1"), tmp_path).about["calls"]["reused"] == 20


@pytest.mark.parametrize("whole_file", [False, True])
def test_what_is_damaged_is_asked_again(calls, tmp_path, whole_file):
    (tmp_path / "notes.txt").write_text("mine")
    interrupt(calls, 23, Adder(1), tmp_path)
    (path,) = tmp_path.glob("*.replies")
    if whole_file:
        path.write_bytes(b"?" * 5000)
    else:
        with closing(sqlite3.connect(path)) as database, database:
            database.execute("UPDATE replies SET reply = replace(reply, 'is 7.', 'is 8.')")
    report = diagnose(Adder(1), tmp_path)
    assert report.counts["passed"] == 24 and report.about["calls"].get("reused", 0) == (0 if whole_file else 22)
    assert any("damaged" in caveat for caveat in report.caveats) == whole_file
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_time_buys_the_calls_that_it_bought_at_first(calls, tmp_path, capsys):
    clocked = {"budget": "1 s", "checkpoint": tmp_path}
    calls.stop_at = 15
    with pytest.raises(KeyboardInterrupt):
        mechdx.diagnose(Adder(1), CASES, **clocked)
    assert mechdx.diagnose(Adder(1), CASES, progress=False, **clocked).plan.budget in capsys.readouterr().err


KILLED = """
import os, sys
import mechdx

def adding(prompt):
    n = int(prompt.split()[2])
    os.write(1, b".")
    if os.environ["KILL"] and os.fstat(1).st_size == 11:
        os.kill(os.getpid(), 9)
    return f"The answer is {n + 1}."

cases = [mechdx.Case(f"What is {n} plus 1?", str(n + 1)) for n in range(24)]
assert mechdx.diagnose(adding, cases, checkpoint=sys.argv[1], progress=False).about["calls"]["made"] == 24
"""


def test_the_command_takes_a_checkpoint(calls, tmp_path, command):
    (tmp_path / "log.jsonl").write_text('{"prompt": "1 + 1?", "expected": "2", "observed": "2"}')
    code, _, said = command("diagnose", tmp_path / "log.jsonl", "--out", tmp_path / "out", "--checkpoint", __file__)
    assert code and "not a folder" in " ".join(said.split())


def test_a_killed_process_loses_only_the_call_in_hand(tmp_path):
    with (tmp_path / "calls").open("ab") as log:
        command = [sys.executable, "-c", KILLED, tmp_path / "saved"]
        ended = [subprocess.run(command, stdout=log, env=os.environ | {"KILL": kill}).returncode for kill in ("1", "")]
    assert ended[0] != 0 and ended[1] == 0 and (tmp_path / "calls").stat().st_size == 24 + 1
