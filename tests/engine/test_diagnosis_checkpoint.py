"""A diagnosis of an open model that is interrupted, and resumed from its checkpoint."""

from dataclasses import replace

import pytest

import mechdx
from mechdx.engine.jobs import _Jobs
from tests.engine.test_mechanism import known_to
from tests.support import tiny


class Jobs:
    """The jobs that reach the model, by their function's name. Ctrl-C comes once there have been `stop_at`."""

    def __init__(self, monkeypatch):
        self.run, self.stop_at = [], None
        run_job = _Jobs._run_job

        def counted(jobs, *args):
            if len(self.run) == self.stop_at:
                raise KeyboardInterrupt
            self.run.append(jobs.function.__name__)
            return run_job(jobs, *args)

        monkeypatch.setattr(_Jobs, "_run_job", counted)


def test_no_job_is_run_twice(model, words, tmp_path, monkeypatch):
    cases, jobs = known_to(tiny.llama(), words, 40), Jobs(monkeypatch)

    def diagnose(folder, factor=-12, budget=700):
        edited = model.edited(mechdx.Scale("1.2", factor))
        return mechdx.diagnose(edited, cases, budget, max_new_tokens=2, progress=False, checkpoint=tmp_path / folder)

    whole, unbroken = diagnose("whole"), jobs.run
    assert "head_scaling" in whole.results and len(unbroken) > 8
    jobs.run = []
    for jobs.stop_at in (1, len(unbroken) // 2, len(unbroken) - 1):
        with pytest.raises(KeyboardInterrupt):
            diagnose("part")
    jobs.stop_at = None
    resumed = diagnose("part")
    assert jobs.run == unbroken
    assert resumed.cases.equals(whole.cases) and resumed.plan == whole.plan and repr(resumed) == repr(whole)
    assert resumed.about == whole.about and resumed.caveats == whole.caveats
    assert all(result.arrays.identical(whole.results[key].arrays) for key, result in resumed.results.items())
    assert not diagnose("part", factor=1, budget=40).counts["failed"], "other edits are given none of it"


def test_the_replies_of_a_model_and_of_its_judge_are_saved(model, words, tmp_path, monkeypatch):
    cases, jobs = [replace(case, foil=None) for case in known_to(tiny.llama(), words, 2)], Jobs(monkeypatch)
    monkeypatch.setattr("mechdx.engine.replies.MAX_NEW_TOKENS", 2)
    monkeypatch.setattr("mechdx.analyzers.base.judges._grading_question", lambda reply, *_: mechdx.Case(f"So {reply}"))
    monkeypatch.setattr("mechdx.analyzers.base.judges.read_verdict", lambda reply: True)
    judge = model.edited(mechdx.Scale("1.2", 0))
    counts = []
    for _ in range(2):
        mechdx.diagnose(model, cases, 2, grader=judge, progress=False, checkpoint=tmp_path)
        counts.append(len(jobs.run))
    assert counts[1] == counts[0] > 1
