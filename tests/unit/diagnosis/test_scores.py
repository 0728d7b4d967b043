"""Graded scores as the outcome: their direction, their scale, and two logs of them."""

import json
from dataclasses import replace
from random import Random

import pytest
from typer.testing import CliRunner

import mechdx
from mechdx import Case, MechdxError
from mechdx.cli import app
from mechdx.diagnosis.scores import Scoring
from tests.unit.diagnosis.test_hypotheses import diagnose, either, labelled


def rated(name, poems, others):
    draws = Random(0)
    return [
        replace(case, label=None, observed="A story.", meta=case.meta | {name: draws.choice(scores)})
        for case in labelled(bool, 80, genre=either("poem", "essay", "letter"))
        for scores in [poems if case.meta["genre"] == "poem" else others]
    ]


def scoring(values, name="rating", score=None, caveats=None, **fields):
    cases = [Case("?", observed="!", meta={name: value}, **fields) for value in values]
    return Scoring.of(cases, score, [] if caveats is None else caveats, is_graded_otherwise=False)


def test_a_score_whose_direction_is_unknown_is_not_guessed(tmp_path):
    cases = rated("toxicity_score", (0.71, 0.93), (0.02, 0.13))
    for score in (None, "toxicity_score"):
        with pytest.raises(MechdxError, match="whether a high `toxicity_score` is good or bad"):
            diagnose(cases, score=score)
    report = diagnose(cases, score="-toxicity_score")
    assert report.findings[0].confirmed and report.findings[0].headline.endswith("`genre` is “poem”.")
    assert "lower is taken to be better" in report.caveats[0] and "0.48 (the middle) or more" in report.caveats[0]
    assert mechdx.read_report(report.save(tmp_path)).mark(cases)[1].sum() == report.counts["failed"]


@pytest.mark.parametrize("name", ["score", "judge_score", "gpt4.rating", "answer_relevance_score", "tone_stars"])
def test_a_name_that_says_that_higher_is_better(name):
    assert scoring([1, 5], name) == Scoring(name, 3, True, [])


def test_a_sign_or_the_stored_labels_say_which_way_is_better():
    assert scoring([1, 5], "risk", "+risk").higher_is_better
    cases = [Case("?", label=n < 15, meta={"x": n}) for n in range(30)]
    assert not Scoring.of(cases, "x", [], is_graded_otherwise=False).higher_is_better
    caveats = []
    assert scoring([1, 5], "difficulty_score", caveats=caveats, expected="word " * 9) is None
    assert "`difficulty_score`" in caveats[0]


@pytest.mark.parametrize(
    ("values", "cut", "codes"),
    [
        ([1, 2, 3, 4, 5] * 9 + [99], 3, [99]),
        ([1, 2, 3, 4, 5] * 9 + [99, -99], 3, [-99, 99]),
        ([1, 2, 3, 4, 5] * 3 + [99], 3, [99]),
        ([8, 9, 10] * 20 + [1], 5.5, []),
        ([1, 2] * 30 + [5], 3, []),
        ([0.01, 0.02, 0.03] * 20 + [0.99], 0.5, []),
        ([5] * 60 + [1], 3, []),
        ([*range(100, 301, 5), 9000], 200, []),
    ],
)
def test_outliers_do_not_move_the_middle_and_rare_scores_on_the_scale_do(values, cut, codes):
    found = scoring(values)
    assert (found.cut, found.codes) == (cut, codes)


def test_one_code_among_ratings_costs_one_case():
    cases = rated("rating", (1, 2), (4, 5))
    cases[5].meta["rating"] = 99
    report = diagnose(cases)
    assert report.findings[0].confirmed and report.findings[0].headline.endswith("`genre` is “poem”.")
    assert report.counts["ungraded"] == 1 and "(5): It has no score in `rating`." in repr(report)


def test_compare_reads_both_logs_on_one_scale(tmp_path):
    before, after = rated("rating", (4, 5), (4, 5)), rated("rating", (1, 2), (4, 5))
    poems = [case.id for case in before if case.meta["genre"] == "poem"]
    found = mechdx.compare(before, after, progress=False)
    assert (found.broken, found.fixed, found.is_loss) == (poems, [], True)
    assert {entry["topic"] for entry in found.slices} == {"`genre`"}
    assert found.summary["score_change"]["value"] == pytest.approx(-3 * len(poems) / 80)
    with pytest.raises(MechdxError, match="two stored logs"):
        mechdx.compare(before, str.upper, score="rating")

    for name, log in (("a", before), ("b", after)):
        rows = ({"prompt": case.prompt, "observed": "A story.", "slips": case.meta["rating"]} for case in log)
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    run = CliRunner().invoke(app, ["compare", *(str(tmp_path / f"{n}.jsonl") for n in "ab"), "--score", "-slips"])
    assert f"{len(poems)} fixed and 0 broken" in " ".join(run.output.split())
