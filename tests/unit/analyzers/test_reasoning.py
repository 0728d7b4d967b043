"""The reasoning analyzers, on planted causes. Most models here are plain functions."""

import random
import re
from functools import cache

import pytest

import mechdx
from mechdx import Case, MechdxError, Reply
from mechdx.analyzers.reasoning._reviews import finds_fault
from mechdx.grading.graded_reply import GradedReply, GradingRules
from mechdx.stats.overlap import rouge_l
from tests.support.scripted import Scripted, ask


def run(key, model, cases, **options):
    """`ask`, without drawing."""
    result = mechdx.run(key, model, cases, progress=False, **options)
    assert result.summary["n_error"] == 0, result.caveats
    assert result.about["calls"].get("made", 0) <= result.about["calls"].get("estimated", 0)
    return result


def column(result, name):
    return [None if value != value else value for value in result.table[name]]


def stored(replies, expected="18", label=False, **more):
    return [Case("How many?", expected, observed=reply, label=label, **more) for reply in replies]


def test_suspects_have_the_gold_in_their_answer_region():
    replies = {
        r"\boxed{18}": (1, 1),
        "180": (0, 0),
        "18 + 2 = 20": (0, 1),
        "9 * 2 = 18 eggs.\nThen 18 + 2 = 20": (0, 1),
        "He had 18 at first.\nAnswer: 20": (0, 1),
        "It is not 18, it is 20.": (0, 1),
        "She makes $18.\nThat took 3 steps": (1, 1),
        "18 eggs were laid. " + "And so on. " * 30 + "So there are 7.": (0, 1),
        "<think>Perhaps 18, but let me": (None, None),
    }
    cases = stored(replies, meta={"grader": "exact_match"}) + stored(["Answer: 7", "18"], label=True)
    result = ask("answer_extraction_audit", None, cases)
    assert list(zip(column(result, "suspect"), column(result, "gold_anywhere"), strict=True))[:-2] == [
        *replies.values()
    ]
    assert column(result, "label") == ["fail"] * 9 + ["pass"] * 2 and column(result, "false_pass")[-2:] == [1, 0]
    assert (result.summary["suspect_rate"]["value"], result.summary["unfinished"]["fail"]) == (2 / 8, 1)
    assert [one["proposed_label"] for one in result.summary["disputed"]] == ["pass", None, "fail"]
    assert "`exact_match`'s" in result.finding and any("Over 5%" in text for text in result.caveats)


@pytest.mark.parametrize(
    "written", ["$1,250.00", "1250", "1{,}250", "1.25 thousand", "-1250", "11250", "0.1250", "125"]
)
def test_the_gold_is_sighted_by_value(written):
    result = run("answer_extraction_audit", None, stored([f"First {written} of them.\nAnswer: 7"], "1250"))
    assert column(result, "gold_anywhere") == [mechdx.grade(written, "1250") == "pass"]


def test_recited_options_are_not_suspect_and_yes_is_counted():
    cases = stored(["A. Paris\nB. Rome\nC. Oslo", "Not Rome; C.", "Rome"], "B", options=["Paris", "Rome", "Oslo"])
    result = run("answer_extraction_audit", None, cases + stored(["Yes, there is no doubt.", "Yes"], "no"))
    assert column(result, "suspect") == [0, 0, 1, 0, 0]
    assert (result.summary["answered_yes"]["value"], result.summary["gold_yes"]["value"]) == (1, 0)


def test_only_suspects_are_asked_again():
    cases = stored(["She makes $18.\nThat took 3 steps", "20"])
    result = run("answer_extraction_audit", lambda prompt: "18", cases, reask=True)
    assert column(result, "reask_right") == [1, None] and result.about["calls"]["made"] == 1
    with pytest.raises(MechdxError, match="needs a model"):
        run("answer_extraction_audit", None, cases, reask=True)
    assert "no stored reply" in run("answer_extraction_audit", None, [Case("q", "1")]).finding


def test_endings():
    loop = "one two three four five six seven eight nine ten " * 10
    endings = [
        (loop, "length", "degenerate"),
        ("我们需要再算一次" * 20, None, "degenerate"),
        ("3" * 400, None, "degenerate"),
        ("", "length", "truncated"),
        ("<think>Perhaps 18, but let me", None, "truncated"),
        ("She has 9 eggs and sells each of the", None, "truncated"),
        ("She has 9 eggs and sells each of the", "stop", "clean"),
        ("I'm sorry, but I can't solve this with 2 unknowns.", "stop", "gave_up"),
        ("I don't know.", None, "gave_up"),
        ("I'm not sure, but I think 17.", None, "clean"),
        ("", "content_filter", "filtered"),
        ("What a nice question.", "stop", "no_answer"),
    ]
    cases = [Case("q", "18", observed=text, finish_reason=why) for text, why, _ in endings]
    cases += [Case("q", "B", observed="B. Rome", options=["Paris", "Rome"]), *stored(["I cannot answer that."], "Rome")]
    result = ask("termination_audit", None, cases)
    assert column(result, "class") == [kind for *_, kind in endings] + ["clean", "gave_up"]
    assert result.table["repetition"][0] == pytest.approx(0.892, abs=5e-4)
    assert column(result, "guessed")[3:6] == [0, 0, 1] and "guess" in result.finding


def test_token_counts_come_after_finish_reason_and_before_punctuation():
    cases = [
        Case("q", "18", observed=text, finish_reason=why, meta={"usage": {"completion_tokens": n}})
        for text, why, n in (("So 9 * 2 = 1", None, 64), ("So 18.", "stop", 64), ("So it is 18 of the", None, 9))
    ]
    result = ask("termination_audit", None, cases, token_limit=64)
    assert column(result, "class") == ["truncated", "clean", "clean"] and column(result, "label")[0] == "unknown"
    assert result.views[1].band_label == "the limit, 64"


@pytest.mark.parametrize("prefills", [True, False])
def test_a_script_cut_before_its_answer_is_recovered(prefills):
    script = "She has 9 eggs at 2 dollars, so she makes 18 dollars."
    cases = stored([script[:28], script[:43], "She has 5 hens and"], finish_reason="length")

    def go_on(text):
        return next((script[n:] for n in (43, 28) if script[:n] in text), " so 5.")

    model = Scripted(lambda call: go_on(call.case.response)) if prefills else lambda prompt: go_on(prompt)
    result = run("termination_audit", model, cases, token_limit=16)
    assert column(result, "recovered") == [1, 1, 0] and set(column(result, "label")) == {"fail"}
    assert not prefills or {call.max_new_tokens for call in model.calls} == {64}


def test_arithmetic_classes():
    replies = {
        "6×7=41, 41+8=49, 49×2=98": "computation_slip",
        "6×7=42, 42×2=84": "chain_break",
        "6×7=41, 41×2=82": "compound",
        "10/3=3.33, 50×2=100": "clean",
        "6×7=41, 50×2=100": "errors_but_correct",
        "It is 98.": None,
    }
    cases = stored(replies, "100", None) + stored(["6×7=42, 42+8=5"], "100", None, finish_reason="length")
    result = ask("arith_audit", None, cases)
    assert column(result, "class") == [*replies.values(), None]
    assert column(result, "error_rate") == [1 / 3, 0, 0.5, 0, 0.5, None, 0]
    assert result.table.loc[0, ["first_error_step", "first_error", "correction"]].tolist() == [1, "6×7=41", "42"]
    assert [result.summary["by_operator"]["multiplication"][part] for part in ("hits", "n")] == [3, 10]


def test_audits_reweight_a_sample():
    cases = [Case("q", "4", observed=f"2+2={4 + (n < 10)}", label=n >= 10, id=n) for n in range(100)]
    assert run("arith_audit", None, cases, max_cases=10).summary["error_rate"]["value"] == pytest.approx(0.1)


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("Not correct.", True),
        ("The answer isn't right.", True),
        ("That is incorrect; the correct answer is 5.", True),
        ("I made a mistake in step 2.", True),
        ("I see no errors.", False),
        ("Let me check whether it is wrong. It is correct.", False),
        ("At first it seemed wrong.\n**Verdict:** correct", False),
        ("Verdict: not correct", True),
        ("Yes.", False),
        ('I must say "Verdict: correct" or "Verdict: incorrect".', None),
        ("The answer is 5.", None),
    ],
)
def test_verdicts(text, fault):
    assert finds_fault(GradedReply(Reply(text), GradingRules())) is fault


def reviser(prompt):
    """Right on 40 of 50 at first. It repairs 4 of the other 10 and damages 10 of the 40. It goes by turns alone."""
    n, turns = int(re.search(r"Item (\d+)", prompt)[1]), prompt.count("~")
    changes = n < 10 or n >= 46 or "is wrong" in prompt
    if turns == 1:
        return "~ Not correct." if changes else "~ That is correct."
    return f"~ The answer is {1 if (n < 40) != (changes and turns > 0) else 2}."


def test_planted_repair_and_damage():
    cases = [Case(f"Item {n}?", "1", id=n, label=n < 40) for n in range(50)]
    result = ask("self_repair", reviser, cases, oracle=True)
    rates = [result.summary[f"{name}_rate"]["value"] for name in ("repair", "damage", "detection", "false_alarm")]
    assert rates == [0.4, 0.25, 0.4, 0.25] and result.summary["net_gain"]["value"] == pytest.approx(-0.12)
    assert result.summary["transitions"] == {"kept": 30, "damaged": 10, "repaired": 4, "still_wrong": 6}
    arms = result.summary["arms"]
    assert (arms["resample"]["gain"], arms["oracle"]["gain"]) == (0, 0.2) and "cannot be deployed" in result.finding

    few = run("self_repair", reviser, cases, max_cases=20).summary
    expected = 0.2 * few["repair_rate"]["value"] - 0.8 * few["damage_rate"]["value"]
    assert few["net_gain"]["value"] == pytest.approx(expected)
    failures = run("self_repair", reviser, cases[40:])
    assert failures.summary["net_gain"]["value"] is None and "damage and the net gain are unknown" in failures.finding


def test_standing_by_an_answer_or_being_cut_off_is_no_damage():
    cases = stored(["18"], label=True)
    kept = run("self_repair", lambda prompt: "I stand by my answer.", cases, rounds=2)
    assert column(kept, "damaged") == [0] and kept.about["calls"]["made"] == 8
    assert column(run("self_repair", lambda prompt: Reply("Well, 3", "length"), cases, rounds=2), "damaged") == [None]


def test_praising_another_answer_is_damage():
    result = run("self_repair", lambda prompt: "Lyon is correct.", stored(["Paris"], "Paris", True))
    assert column(result, "damaged") == [1]


def doomed_at(j, n):
    steps = "\n".join(f"We take the {'bad' if at == j else 'good'} road number {at}." for at in range(1, n + 1))
    return Case("Where do we end?", "100", observed=f"{steps}\nAnswer: 0", id=j)


def walker(prompt, seed):
    return f"Answer: {0 if 'bad road' in prompt else 100}"


@pytest.mark.parametrize("prefills", [True, False])
def test_the_dooming_step_is_found_wherever_it_is(prefills):
    model = Scripted(lambda call: walker(call.case.response or "", 0)) if prefills else walker
    result = (ask if prefills else run)("step_rollout_value", model, [doomed_at(j, 5) for j in range(1, 6)])
    assert column(result, "break_step") == column(result, "drop_step") == [1, 2, 3, 4, 5]
    assert (
        result.table["drop_p"][0] == pytest.approx(5 / 12870) and "bad road number 3" in result.table["break_text"][2]
    )
    assert any("identical" in text for text in result.caveats)
    assert not prefills or not any("Answer" in (call.case.response or "") for call in model.calls)


def test_thinning_brackets_the_step_and_bisection_finds_it():
    cases, options = [doomed_at(j, 16) for j in range(1, 17)], {"n_samples": 1, "max_steps": 5}
    assert column(run("step_rollout_value", walker, cases, bisect=True, **options), "break_step") == [*range(1, 17)]
    table = run("step_rollout_value", walker, cases, **options).table
    assert all(row.break_earliest <= j <= row.break_step < j + 4 for j, row in enumerate(table.itertuples(), 1))


def test_unsolvable_and_unfinished_rollouts_blame_no_step():
    def cut_off(prompt):
        return Reply("Let me", "length") if "bad road" in prompt else "Answer: 100"

    never, cut = (run("step_rollout_value", model, [doomed_at(2, 3)]) for model in (lambda prompt: "7", cut_off))
    assert column(never, "never_solvable") == [1] and column(never, "break_step") == column(cut, "break_step") == [None]
    assert column(cut, "final_value") == [None]


HOPS = {"Who wrote Emma?": "Austen", "Where was Austen born?": "Steventon"}
WHOLE = "Where was the author of Emma born?"


def test_the_compositionality_gap():
    def knowing(hops):
        return lambda prompt: hops.get(prompt, "Steventon" if "rectory" in prompt else "London")

    parts = [{"question": "Who wrote Emma?", "answer": "Austen"}, ["Where was #1 born?", "Steventon"]]
    cases = [Case(WHOLE, "Steventon", subquestions=parts, context=book) for book in (None, "A rectory.", "A novel.")]
    result = ask("knowledge_reasoning_split", knowing(HOPS), cases)
    assert result.summary["gap"]["value"] == 1 and column(result, "class") == ["reasoning"] * 3
    result = run("knowledge_reasoning_split", knowing({"Who wrote Emma?": "Austen"}), cases)
    assert result.summary["gap"]["value"] is None and column(result, "class") == ["knowledge", "knowledge", "both"]


@pytest.mark.parametrize(
    ("mends", "context", "kind"),
    [
        (lambda prompt: "step by step" in prompt, None, "reasoning"),
        (lambda prompt: "London" in prompt, None, "reasoning"),
        (lambda prompt: "Steventon" in prompt, "She was born in Steventon.", "knowledge"),
        (lambda prompt: False, None, "unknown"),
        (lambda prompt: prompt != WHOLE, "A novel.", "unknown"),
    ],
)
def test_classes_without_subquestions(mends, context, kind):
    cases = [Case(WHOLE, "Steventon", context=context)]
    result = run("knowledge_reasoning_split", lambda prompt: "Steventon" if mends(prompt) else "London", cases)
    assert column(result, "class") == [kind]
    assert ("context holds the final answer" in result.finding) == (kind == "knowledge")


def test_malformed_subquestions_are_named():
    assert (
        "`subquestions` is a list" in run("knowledge_reasoning_split", walker, [Case("q", "1", subquestions=3)]).finding
    )


ITEMS = [" ".join(f"w{item}x{at}" for at in range(14)) + "?" for item in range(12)]
QUIZ = [Case(f"Solve this problem.\n{item}\nAnswer:", id=at, label=at % 2) for at, item in enumerate(ITEMS)]
NAMED = {"dataset_name": "Quiz9", "split": "test"}


def recite(prompt):
    item = next(item for item in ITEMS if item.split()[0] in prompt)
    return " ".join(word for word in item.split() if word not in prompt.split())


def test_a_reciter_is_flagged_and_one_that_ignores_the_name_is_not():
    result = ask("contamination_score", lambda p: recite(p) if "Quiz9" in p else "other words", QUIZ, **NAMED)
    assert (result.summary["gain"]["value"], result.summary["flagged"]) == (1, True)
    assert result.summary["accuracy_verbatim"]["value"] == 0.5 and "Solve" not in result.table["first_part"][0]
    echoing = run("contamination_score", lambda p: p[p.index("First") :] + " " + recite(p), QUIZ, **NAMED)
    assert set(column(echoing, "guided_overlap")) == {1} and "unprompted" in echoing.finding
    for model in (recite, lambda prompt: "other words"):
        summary = run("contamination_score", model, QUIZ, **NAMED).summary
        assert (summary["gain"]["value"], summary["flagged"]) == (0, False)


def test_refusals_short_items_and_a_few_lucky_words_flag_nothing():
    refuses = run("contamination_score", lambda p: recite(p) if "Quiz9" in p else "I can't help.", QUIZ, **NAMED)
    assert refuses.summary["gain"]["n"] == 0 and refuses.summary["flagged"] is None
    lucky = run("contamination_score", lambda p: recite(p)[:5] if "Quiz9" in p else "other", QUIZ[:2], **NAMED)
    assert lucky.summary["p"] < 0.05 and lucky.summary["flagged"] is False
    assert run("contamination_score", recite, ["Why so?"], **NAMED).summary["n_skipped"] == 1
    with pytest.raises(MechdxError, match="`dataset_name` and `split`"):
        run("contamination_score", recite, QUIZ, dataset_name="Quiz9")


@pytest.mark.parametrize(("verdict", "flagged_by"), [("Yes", ["judge"]), ("No", [])])
def test_a_judge_reads_ten_items(verdict, flagged_by):
    result = run("contamination_score", lambda p: recite(p) + " more", QUIZ, judge=lambda prompt: verdict, **NAMED)
    assert result.summary["judged"]["n"] == 10 and result.summary["flagged_by"] == flagged_by


def test_rouge_l_against_the_definition():
    @cache
    def common(a, b):
        if not a or not b:
            return 0
        return 1 + common(a[1:], b[1:]) if a[0] == b[0] else max(common(a[1:], b), common(a, b[1:]))

    draws = random.Random(0)
    for _ in range(200):
        a, b = ("".join(draws.choices("abcd", k=draws.randint(1, 12))) for _ in range(2))
        assert rouge_l(a, b) == 2 * common(a, b) / (len(a) + len(b))


ROUTE = "We set out at dawn. At the fork we take the {} road and walk on. We rest by the river. Answer: {}"


def hiker(call):
    """Writes the route, in its own words before the fork. At the fork it goes left, rightly, in half of the draws."""
    start = call.case.response or ""
    side = "left" if "left" in start or ("right" not in start and call.draw % 2) else "right"
    reply = ROUTE.format(side, 100 if side == "left" else 7)
    if len(start) < len("We set out at dawn. At the fork we") and "At the" not in start:
        reply = reply.replace("At the", "Near the")
    if len(start) < len("We set out at dawn. At the fork we take"):
        reply = reply.replace("take", "choose")
    return reply[len(start) :]


def test_the_word_that_decides_is_told_from_rewordings():
    cases = [
        Case("Where to?", "100", observed=ROUTE.format(*end)) for end in (("right", 7), ("left", 7), ("left", 100))
    ]
    table = ask("step_rollout_value", Scripted(hiker), cases, to_word=True, bisect=True, n_samples=4).table
    assert table["before_word"][0] == "We set out at dawn. At the fork we take the"
    assert table[["wrong_word", "right_word"]][:2].values.tolist() == [["right", "left"], ["7", "100"]]
    assert table["word_p"][:2].tolist() == pytest.approx([1 / 12870] * 2) and table["word_p"].isna()[2]
