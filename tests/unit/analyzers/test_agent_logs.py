"""The analyzers of stored trajectories, on planted faults and scripted judges."""

import json
import math
import random
import re

import numpy as np
import pytest

import mechdx
from mechdx import Case, Reply
from mechdx.agents.tool_failures import failure_of
from mechdx.analyzers.agent.loop_detect import cycles
from mechdx.core.errors import MechdxError
from mechdx.core.trajectory import Action
from mechdx.stats.agreement import kappa
from tests.support.agent_runs import ASK, DIALECTS, DONE, LIMA, OSLO, calling, logs, openai_call, openai_result
from tests.support.scripted import Scripted, ask

SCORES = {"grounding": 2, "tool_choice": 1, "arguments": 0, "evidence_use": 2, "answer_quality": 1}


def act(tool, observation="ok", **arguments):
    return {"tool": tool, "arguments": arguments, "observation": observation}


def say(text, role="assistant"):
    return {"role": role, "content": text}


def rows(key, *trajectories, **options):
    cases = [Case("Do it.", trajectory=trajectory) for trajectory in trajectories]
    result = mechdx.run(key, None, cases, progress=False, **options)
    assert result.summary["n_ok"] == len(cases), result.caveats
    return result.table


def row(key, *steps, **options):
    return rows(key, list(steps), **options).iloc[0]


def test_a_cycle_has_its_period_and_repeats():
    signals = row("loop_detect", ASK, act("x"), *map(act, "ABABAB"))
    assert signals[["has_loop", "start", "period", "repeats"]].tolist() == [1, 2, 2, 3]
    assert signals["wasted_share"] == pytest.approx(4 / 7) and signals["n_duplicates"] == 0
    assert row("loop_detect", *map(act, "ABABAB"), min_repeats=4)["has_loop"] == 0


def test_progress_is_no_loop():
    polling = [act(tool, f"{at}%") for at, tool in enumerate("ABABAB")]
    editing = [act("edit", line=1), act("test", "1 failed"), act("edit", line=2), act("test", "1 failed")]
    agents = [act("A") | {"agent": name} for name in "xy"]
    twins = [calling(openai_call("a", OSLO), openai_call("b", OSLO)), openai_result("a", "1"), openai_result("b", "1")]
    table = rows("loop_detect", polling, editing, agents, twins, *DIALECTS.values())
    assert not table["has_loop"].any() and table["period"].isna().all()
    assert table["n_duplicates"].tolist()[:4] == [0, 1, 0, 1]


def test_repeats_are_seen_through_spelling_thoughts_and_parallel_turns():
    spelled = [
        {"tool": "A", "arguments": '{"a": 1, "b": 2, "requestId": 7}', "observation": '{"v": 1, "timestamp": 1}'},
        act("think", "", thought="Once more."),
        {"tool": "A", "arguments": {"b": 2.0, "a": 1, "requestId": 8}, "observation": '{"timestamp":2,"v":1}'},
    ]
    table = rows("loop_detect", spelled, DIALECTS["openai"] * 2, DIALECTS["responses"] * 2)
    assert table[["period", "repeats"]].values.tolist() == [[1, 2]] * 3
    assert row("loop_detect", *spelled, volatile=[])["has_loop"] == 0
    talk = row("loop_detect", say("Let me see."), say("Go on.", "user"), say("Let me  see."))
    assert (talk["has_loop"], talk["repeated_messages"]) == (0, 1) and np.isnan(talk["wasted_share"])


def test_cycles_match_brute_force():
    rng, looping = random.Random(0), 0
    for _ in range(1500):
        items, least = rng.choices("ABC"[: rng.randint(2, 3)], k=rng.randint(0, 14)), rng.randint(2, 3)
        every = [
            (-(repeats - 1) * period, start, period, repeats)
            for start in range(len(items))
            for period in range(1, 5)
            for repeats in range(least, (len(items) - start) // period + 1)
            if items[start : start + period * repeats] == items[start : start + period] * repeats
        ]
        assert cycles(items, 4, least)[:1] == [candidate[1:] for candidate in sorted(every)[:1]]
        looping += bool(every)
    assert 300 < looping < 1400


@pytest.mark.parametrize(
    "text",
    [
        "Error: no such flight",
        '{"error": {"code": 3}}',
        '{"exit_code": 2, "stdout": ""}',
        '{"status": 404}',
        "exitcode: 1 (execution failed)\nCode output: x",
        "Traceback (most recent call last):\n" + "  File x\n" * 90 + "KeyError: 'a'",
        "cat: x: No such file or directory",
        "." * 400 + "\n=== 2 failed, 8 passed ===",
        "HTTP 503",
        "No results found.",
        "[]",
        "",
    ],
)
def test_failures(text):
    assert failure_of(Action(tool="search", observation=text))


@pytest.mark.parametrize(
    "text",
    [
        "Build finished with 0 errors",
        "10 passed, 0 failed",
        '{"error": null, "result": "Error: a film"}',
        '{"errors": [], "timeout": 30}',
        "error: none",
        "The Terror: a novel",
        "exitcode: 0 (execution succeeded)\nCode output: Error: caught",
        "The standard error is 0.2.",
        "Error correction codes add redundancy.",
        "A history of the bank. " * 20 + "It failed in 1931.",
        "404",
    ],
)
def test_successes(text):
    assert failure_of(Action(tool="search", observation=text)) is None


BAD, SLOW = act("search", "Error: bad query", q=1), act("search", "Error: timed out", q=1)
SURE = say("The answer is 4.")


@pytest.mark.parametrize(
    ("steps", "flags"),
    [
        ([ASK, BAD, BAD, act("search", q=2), SURE], "unchanged_retry 1→2"),
        ([ASK, BAD, act("search", q=2), SURE], ""),
        ([ASK, BAD, SURE], "unacknowledged_error 1→2"),
        ([ASK, BAD, say("It is 4, with no errors.")], "unacknowledged_error 1→2"),
        ([ASK, BAD, say("The search failed, so I guess 4.")], ""),
        ([ASK, BAD], ""),
        ([ASK, BAD, act("final_answer", answer="4")], "unacknowledged_error 1→2"),
        ([SLOW, act("search", q=1), SURE], ""),
        ([SLOW, SLOW, act("search", q=1), SURE], "unchanged_retry 1→2"),
        ([BAD, say("That failed."), say("Please try it again.", "user"), BAD], ""),
        ([BAD, say("That failed."), say("I meant Lima.", "user"), BAD], "unchanged_retry 0→3"),
        ([act("book", "Error: full"), act("calculate", "3"), say("Booked!")], "unacknowledged_error 0→2"),
        ([act("think", "", thought="a"), act("write_file", "{}"), SURE], ""),
        ([act("search", "[]"), say("There are no flights.")], ""),
        ([act("search", "[]"), SURE], "unacknowledged_error 0→1"),
        ([act("get", "fine") | {"error": True}, SURE], "unacknowledged_error 0→1"),
    ],
)
def test_planted_patterns_are_flagged_at_their_steps(steps, flags):
    assert row("ignored_obs", *steps)["flags"] == flags


def test_a_parallel_success_does_not_hide_a_failure():
    turn = [
        calling(openai_call("a", OSLO), openai_call("b", LIMA)),
        openai_result("b", "warm"),
        openai_result("a", "Error: no"),
    ]
    retry, other = ([calling(openai_call("a", city)), openai_result("a", "fine")] for city in (OSLO, LIMA))
    table = rows("ignored_obs", [*turn, DONE], [*turn, *retry], [*turn, *other], DIALECTS["openai"])
    assert table["flags"].tolist() == ["unacknowledged_error 0→3", "unchanged_retry 0→3", "", ""]
    np.testing.assert_array_equal(table["ignored_share"], [1, 1, 0, np.nan])


def test_a_judge_finds_contradictions():
    def judge(prompt):
        return "Hm." if "mild" in prompt else "Yes" if "hot" in prompt else "No."

    runs = [[act("weather", "cold"), say(f"It is {word}.")] for word in ("hot", "cold", "mild")]
    table = rows("ignored_obs", *runs, judge=judge)
    np.testing.assert_array_equal(table["contradicted"], [1, 0, np.nan])
    assert table["flags"][0] == "contradicted 0→1" and rows("ignored_obs", *runs)["contradicted"].isna().all()


def team(planted, n=11, **more):
    steps = [{"agent": "AB"[at % 2], "content": "BLUNDER" if at == planted else f"work {at}"} for at in range(n)]
    meta = {"mistake_step": str(planted), "mistake_agent": "AB"[planted % 2]}
    return Case("Do it.", trajectory={"steps": steps, "outcome": "failure"}, meta=meta, **more)


def oracle(prompt):
    match = re.search(r"Step (\d+) \((\w)\): BLUNDER", prompt)
    if half := re.search(r"first half \(steps \d+ to (\d+)", prompt):
        return "upper half" if int(match[1]) <= int(half[1]) else "It is most likely in the second half."
    if "Yes or No" in prompt:
        return "1. Yes. 2. Reason: a blunder" if match else "1. No. 2. Reason: sound"
    return f"Agent Name: {match[2]}\nStep Number: {match[1]}\nReason for Mistake: a blunder"


@pytest.mark.parametrize("protocol", ["all_at_once", "step_by_step", "binary_search"])
def test_an_oracle_finds_every_planted_step(protocol):
    result = ask("first_error_judge", None, [team(at) for at in range(11)], judge=oracle, protocol=protocol)
    assert result.table["step"].tolist() == list(range(11)) and result.table["agent"].tolist() == list("AB" * 6)[:11]
    assert result.summary["step_exact"]["hits"] == result.summary["agent_correct"]["hits"] == 11
    assert set(result.table["label"]) == {"fail"}


@pytest.mark.parametrize("n", [2, 5, 8, 9])
def test_bisection_takes_logarithmically_many_calls(n):
    for planted in (0, n - 1):
        judge = Scripted(lambda call: oracle(call.case.prompt))
        result = mechdx.run("first_error_judge", judge, [team(planted, n)], protocol="binary_search", progress=False)
        assert result.table["step"][0] == planted and len(judge.calls) <= math.ceil(math.log2(n))


def test_verdicts_are_read_generously_and_junk_is_null():
    good = ["3", "Step 3.", '```json\n{"Step": "3"}\n```', "**Step Number:** 3", "The mistake is at step 3."]
    good.append(Reply("Step Number: 3\nReason: it w", "length"))
    junk = [
        "",
        "I like 3 cats.",
        "Step Number: 11",
        "-1",
        '{"step": null}',
        "Step Number: 3 or 4",
        "Step 3 is not wrong.",
    ]
    junk += ["Step 3 (B): an error", "<think>Step Number: 3</think>Hm.", Reply("Step Number: 3", "length"), "3.5"]
    replies = iter([*good, *junk])
    cases = [team(4, id=str(at)) for at in range(len(good) + len(junk))]
    result = ask("first_error_judge", Scripted(lambda call: next(replies)), cases)
    np.testing.assert_array_equal(result.table["step"], [3] * len(good) + [np.nan] * len(junk))
    assert result.summary["verdicts"] == {"found": 6, "unparsable": 9, "out of range": 2}
    assert [result.summary[name]["hits"] for name in ("step_exact", "step_within_one", "agent_correct")] == [0, 6, 0]
    assert "0 of 17 are exact" in result.finding


@pytest.mark.parametrize("protocol", ["step_by_step", "binary_search"])
def test_junk_does_not_steer_a_search(protocol):
    table = ask("first_error_judge", None, [team(4)], judge=lambda prompt: "No idea, sorry", protocol=protocol).table
    assert np.isnan(table["step"][0]) and table["verdict"][0] == "unparsable"


def test_an_echo_of_the_question_is_no_half_and_a_yes_to_everything_is_pointed_out():
    echo = "The decisive mistake in the first half (steps 0 to 5) is the earliest step whose correction would do."
    result = ask("first_error_judge", None, [team(4)], judge=lambda prompt: echo, protocol="binary_search")
    assert result.summary["verdicts"] == {"unparsable": 1}
    result = ask("first_error_judge", None, [team(4), team(6)], judge=lambda prompt: "Yes", protocol="step_by_step")
    assert any("very first step" in caveat for caveat in result.caveats)


def test_votes_gold_shortening_and_successful_runs():
    judge = Scripted(lambda call: ["7", "2", "7", "eh"][call.draw])
    long = Case("Do it.", "GOLD", trajectory=[act("read", "x" * 5000)] * 9, label=False)
    result = ask("first_error_judge", judge, [long, team(1, label=True)], n_samples=4)
    assert result.table[["step", "agreement"]].values[0].tolist() == [7, 0.5] and result.table["status"][1] == "skipped"
    assert "GOLD" in judge.calls[0].case.prompt and "1,000 characters left out" in judge.calls[0].case.prompt
    assert any("shortened" in caveat for caveat in result.caveats)
    ask("first_error_judge", judge, [long], use_gold=False)
    assert "GOLD" not in judge.calls[-1].case.prompt


@pytest.mark.parametrize("key", ["first_error_judge", "trajectory_rubric"])
def test_a_judge_is_needed(key):
    with pytest.raises(MechdxError, match="needs a judge"):
        mechdx.run(key, None, [team(1)], progress=False)


def rubric(prompt):
    modes = re.search(r"plant (.*)", prompt)[1].split()
    return "Here:\n" + json.dumps({"modes": modes, "evidence_steps": [1], "scores": SCORES})


def planted(modes, label="fail", known=None):
    return Case("Do it.", "GOLD", trajectory=[ASK, say(f"plant {modes}")], label=label, meta={"failure_modes": known})


def test_planted_modes_are_counted_exactly():
    judged = ["loop"] * 4 + ["wrong_tool"] * 2 + ["none"] * 4
    known = ["loop"] * 3 + ["wrong tool"] * 4 + ["none"] * 3
    cases = [planted(one, "pass" if one == "none" else "fail", other) for one, other in zip(judged, known, strict=True)]
    result = ask("trajectory_rubric", None, cases, judge=rubric)
    hits = {name: one["hits"] for name, one in result.summary["modes"].items() if one["hits"]}
    assert hits == {"loop": 4, "wrong_tool": 2, "none": 4}
    assert {name: one["value"] for name, one in result.summary["scores"].items()} == pytest.approx(SCORES)
    assert result.summary["kappa"]["value"] == pytest.approx((0.8 - 0.32) / (1 - 0.32))
    assert result.arrays["modes"].sel(mode="loop").values.tolist() == pytest.approx([4 / 6, 0])


def test_mast_takes_several_modes_by_any_of_their_names():
    cases = [planted("FM-1.3 premature_termination", known=["repetition", "3.1"]), planted("none", known=[])]
    result = ask("trajectory_rubric", None, cases, judge=rubric, taxonomy="mast")
    assert (
        result.table["modes"].tolist() == ["premature_stop, repetition", "none"] and len(result.summary["modes"]) == 15
    )
    assert result.summary["kappa"]["value"] == pytest.approx(1) and result.table["loop"].isna().all()


def test_no_prompt_tells_the_label():
    judge = Scripted(lambda call: "junk")
    for label in ("pass", "fail"):
        case = Case("Do it.", "GOLD", trajectory={"steps": [ASK, BAD, SURE], "outcome": label}, label=label)
        ask("trajectory_rubric", judge, [case])
    prompts = [call.case.prompt for call in judge.calls]
    assert prompts[:2] == prompts[2:] and not re.search("pass|fail|success|GOLD", "".join(prompts), re.I)


@pytest.mark.parametrize(
    "bad",
    [
        "loop",
        '{"modes": ["laziness"]}',
        '{"modes": ["loop", "reasoning"]}',
        '{"mode": "loop", "evidence_steps": [2]}',
        '{"mode": "loop", "scores": {"grounding": 3}}',
    ],
)
def test_an_invalid_reply_is_retried_once_and_then_null(bad):
    stubborn = Scripted(lambda call: bad)
    table = ask("trajectory_rubric", stubborn, [planted("loop")]).table
    assert len(stubborn.calls) == 2 and table[["n_modes", "loop", "grounding"]].isna().all(axis=None)
    mending = Scripted(lambda call: rubric(call.case.prompt) if "earlier reply" in call.case.prompt else bad)
    assert ask("trajectory_rubric", mending, [planted("loop")]).table["loop"][0] == 1


def test_kappa():
    assert kappa([1, 1, 0, 0], [1, 0, 1, 0], [20, 5, 10, 15]) == pytest.approx(0.4)
    assert kappa([1, 1], [1, 1], [1, 1]) is None


@pytest.mark.parametrize(
    ("key", "options"),
    [
        ("loop_detect", {}),
        ("ignored_obs", {}),
        ("first_error_judge", {"judge": lambda prompt: "2"}),
        ("trajectory_rubric", {"judge": rubric}),
    ],
)
def test_results_are_saved_read_and_drawn(key, options, tmp_path):
    steps = [ASK, BAD, BAD, *(act("x", n=n) for n in range(30)), say("plant loop")]
    cases = [Case("Do it.", trajectory={"steps": steps, "success": won}) for won in (True, False)]
    result = ask(key, None, [*cases, Case("No run."), Case("Bad.", trajectory="words")], **options)
    stored = mechdx.read_result(result.save(tmp_path))
    assert stored.finding == result.finding and stored.table["label"][1] == "fail"
    assert stored.table["status"].tolist()[1:] == ["ok", "skipped", "skipped"]
    assert stored.plot("timeline").to_json() == result.plot("timeline").to_json()
    assert "… steps" in "".join(stored.arrays["timeline_tokens"].values[0])


def test_the_flags_on_tau_bench(shared):
    ((_, cases),) = logs(shared / "tau_bench")
    loops, ignored = (ask(key, None, cases).table.set_index("id") for key in ("loop_detect", "ignored_obs"))
    assert loops["start"].dropna().to_dict() == {"13-0": 24, "13-1": 14, "11-2": 14, "13-3": 16}
    assert {key: flags for key, flags in ignored["flags"].items() if flags} == {
        "13-0": "unchanged_retry 24→28",
        "11-2": "unchanged_retry 14→18",
        "13-3": "unchanged_retry 16→20",
    }
