"""`compare` on functions and stored logs whose differences are known."""

import json
from dataclasses import replace

import pandas as pd
import pytest
from scipy.stats import binomtest
from typer.testing import CliRunner

import mechdx
from mechdx import Case, MechdxError, Reply
from mechdx.cli import app
from tests.support import tiny

CASES = [Case(f"Say {n}.", str(n), id=f"q{n}", meta={"topic": "abcd"[n % 4], "other": n // 4 % 2}) for n in range(160)]


def failing(where):
    def model(prompt):
        n = int(prompt[4:-1])
        return str(n + bool(where(n)))

    return model


BASE, TUNED = failing(lambda n: n % 4 == 1 and n > 20), failing(lambda n: n % 4 == 2 and n < 100)
FIXED, BROKEN = ([f"q{n}" for n in numbers] for numbers in (range(21, 160, 4), range(2, 100, 4)))


def log(model):
    return [replace(case, observed=model(case.asked)) for case in CASES]


@pytest.mark.parametrize(
    "given", [(BASE, TUNED, CASES), (log(BASE), log(TUNED)[::-1]), (log(BASE), TUNED), (BASE, TUNED, log(BASE))]
)
def test_changes_that_cancel_show_in_their_slices(given, tmp_path):
    found = mechdx.compare(*given, progress=False)
    assert (found.fixed, found.broken) == (FIXED, BROKEN)
    assert found.p == pytest.approx(binomtest(35, 60).pvalue) and "chance could explain" in found.finding
    levels = {entry["where"]: entry["gain"] for entry in found.slices if "` is “" in entry["where"]}
    assert levels == {"whose `topic` is “b”": 35 / 40, "whose `topic` is “c”": -25 / 40}
    again = mechdx.read_result(found.save(tmp_path))
    assert again.to_dict() == found.to_dict() and all(again.plot(view.name).data for view in again.views)
    colours = [bar.marker.color for name in ("accuracy", "changes") for bar in again.plot(name).data]
    assert len(set(colours)) == 4


def test_a_gain_everywhere_is_no_slices():
    found = mechdx.compare(failing(lambda n: n % 3 == 0), failing(lambda n: False), CASES, progress=False)
    assert "a real gain" in found.finding and not found.slices


def test_logs_are_paired_by_prompt_when_ids_are_row_numbers_and_by_id_when_prompts_changed():
    renumbered = [replace(case, id=f"q{at}") for at, case in enumerate(log(TUNED)[:9:-1])]
    found = mechdx.compare(log(BASE), renumbered)
    assert found.broken == BROKEN[2:] and "no counterpart: 10 cases of the first" in found.caveats[0]
    found = mechdx.compare(log(BASE), [replace(case, prompt=f"Please: {case.prompt}") for case in log(TUNED)])
    assert found.broken == BROKEN and "paired by their ids" in found.caveats[0]
    with pytest.raises(MechdxError, match="no case in common"):
        mechdx.compare(log(BASE), [Case("Other?", "x", id="q1", label=True)])
    with pytest.raises(MechdxError, match="compared on `cases`"):
        mechdx.compare(BASE, TUNED)


def test_replies_that_are_now_cut_off_are_broken_and_said_to_be():
    def cut(prompt):
        return Reply("Let me", "length") if int(prompt[4:-1]) % 4 == 0 else BASE(prompt)

    found = mechdx.compare(BASE, cut, CASES, progress=False)
    assert len(found.broken) == 40 and "a real loss" in found.finding and found.is_loss
    assert "In 40 of the 40 broken cases the reply is cut off" in found.finding


def test_it_says_how_the_broken_cases_are_wrong_and_can_fail_a_job(command, tmp_path):
    negating = [replace(case, observed=f"-{case.expected}") if n % 3 == 1 else case for n, case in enumerate(log(BASE))]
    found = mechdx.compare(log(BASE), negating)
    (finding,) = found.findings
    assert sorted(finding.cases) == sorted(found.broken) and "the right size and the wrong sign" in found.finding
    assert "It answers “-4” where the right answer is “4”" in found.table.set_index("id")["explanation"]["q4"]
    assert mechdx.read_result(found.save(tmp_path / "stored")).summary["findings"] == found.summary["findings"]
    for name, cases in (("old", log(BASE)), ("new", negating), ("other", log(TUNED))):
        rows = [{"question": case.asked, "gold": case.expected, "prediction": case.observed} for case in cases]
        pd.DataFrame(rows).to_csv(tmp_path / f"{name}.csv", index=False)
    runs = [("old", "new", "--fail-on-loss"), ("new", "old", "--fail-on-loss"), ("other", "old", "--fail-on-loss")]
    statuses = [command("compare", tmp_path / f"{a}.csv", tmp_path / f"{b}.csv", flag)[0] for a, b, flag in runs]
    assert statuses == [3, 0, 0]


def test_a_loss_on_one_word_or_on_large_numbers():
    before = [Case(f"{'Coins' if n % 3 else 'Pens'}: {n * 37 % 1900:,}?", n, label=n % 7 > 0) for n in range(200)]
    for broken, wording in (
        (lambda case: "Pens" in case.asked, "“pens”"),
        (lambda case: "," in case.asked, "1,000 or more"),
    ):
        after = [replace(case, label=case.label == "pass" and not broken(case)) for case in before]
        assert wording in mechdx.compare(before, after).slices[0]["where"]
        assert wording in mechdx.diagnose(None, after, progress=False).findings[0].headline


def test_an_edited_model_beside_the_original(words):
    model = mechdx.load(tiny.gpt2(), tokenizer=words)
    found = mechdx.compare(model, model.edited(mechdx.Scale("attn_out", -3)), tiny.CASES, progress=False)
    traced = mechdx.run("causal_trace", model, tiny.CASES, progress=False).table["clean"]
    table = found.table.set_index("id").sort_index()
    assert table["margin_a"].tolist() == pytest.approx(traced.tolist(), abs=1e-4)
    assert (table["margin_a"] != table["margin_b"]).all() and "reply_a" not in table


def test_the_command(tmp_path):
    for name, model in (("old", BASE), ("new", TUNED)):
        rows = [{"id": c.id, "question": c.asked, "gold": c.expected, "prediction": c.observed} for c in log(model)]
        pd.DataFrame(rows).to_csv(tmp_path / f"{name}.csv", index=False)
    files = [str(tmp_path / name) for name in ("old.csv", "new.csv")]
    done = CliRunner().invoke(app, ["compare", *files, "--json", "--out", str(tmp_path / "out")])
    data = json.loads(done.stdout)
    assert (data["summary"]["fixed"], data["summary"]["broken"]) == (35, 25) and "old.csv" in data["finding"]
    assert (tmp_path / "out" / "index.html").is_file()


def test_a_loss_on_one_class_is_not_blamed_on_what_goes_with_it():
    def case(at, breaks):
        gold = ("cancel", "track", "refund", "return")[at % 4]
        prompt = f"Order {at}" + " please, as soon as you can" * (at % 4 > 1)
        return Case(prompt, gold, observed="other" if breaks and gold == "cancel" and at % 20 else gold)

    changes = mechdx.compare(*([case(at, breaks) for at in range(200)] for breaks in (False, True)))
    assert "In the 50 cases whose right answer is “cancel” it goes from 100% to 20%" in changes.finding
    assert any("words" in part["where"] for part in changes.slices) and "words" not in changes.finding


def test_a_cause_is_named_once_and_related_cases_are_counted():
    def case(at, breaks):
        locale = "en-IN" if at // 40 % 4 == 0 else "en-US"
        return Case(f"{at % 40}?", label=not (breaks and locale == "en-IN"), id=str(at), meta={"locale": locale})

    changes = mechdx.compare(*([case(at, breaks) for at in range(320)] for breaks in (False, True)))
    assert changes.finding.count("`locale` is “en-IN”") == 1
    assert "In the tests, related cases count as one: 320 cases form 40 groups." in changes.caveats
