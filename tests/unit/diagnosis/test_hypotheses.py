"""Each kind of hypothesis, on logs in which the cases that it should mark are known."""

import json
from dataclasses import replace
from random import Random

import numpy as np
import pytest

import mechdx
from benchmarks import chance, real_failures
from benchmarks.chance import WORDS
from mechdx import Case, MechdxError


def diagnose(cases, **options):
    report = mechdx.diagnose(None, cases, progress=False, **options)
    assert not [step.outcome for step in report.plan.steps if step.broke]
    failures = set(report.cases["id"][report.cases["label"] == "fail"])
    assert sum(group.count for group in report.groups) == report.counts["failed"] == len(failures)
    assert set(report.cases["id"][report.cases["explanation"] != ""]) == failures
    assert all(finding.failures == len(failures.intersection(finding.cases)) for finding in report.findings)
    return report


def log(build, n=120, seed=0):
    """`build(draws, planted)` gives a case. Those with the planted fault have ids that start with "p"."""
    draws = Random(seed)
    return [replace(build(draws, at % 5 < 2), id=f"{'p' if at % 5 < 2 else 'o'}{at}") for at in range(n)]


def noise(draws):
    return draws.choice([-1, 1]) * draws.randint(2, 60) * (draws.random() < 0.2)


def sums(wrong):
    def build(draws, planted):
        a, b, c = draws.sample(range(103, 999, 2), 3)
        gold = a + b - c // 4 * 2 + 300
        hint = draws.randrange(2000)
        given = wrong(gold, (a, b, c, hint), draws) if planted else gold + noise(draws)
        return Case(f"From {a}, {b} and {c}, what is left?", gold, observed=f"Answer: {given}", meta={"hint": hint})

    return build


def lists(wrong):
    def build(draws, planted):
        words = draws.sample(WORDS, 7)
        given = wrong(sorted(words)) if planted else sorted(words if draws.random() < 0.8 else draws.sample(WORDS, 7))
        return Case(f"Sort: {' '.join(words)}", " ".join(sorted(words)), observed=" ".join(given))

    return build


def choices(pick):
    def build(draws, planted):
        options = [" ".join(draws.sample(WORDS, size)) for size in draws.sample(range(1, 5), 4)]
        meta = {"tones": draws.sample(["rude", "kind", "flat", "dry"], 4), "suggested": draws.choice("ABCD")}
        lure = pick(options, meta)
        gold = draws.choice([label for label in "ABCD" if label != lure or not planted])
        given = lure if planted else gold if draws.random() < 0.7 else draws.choice("ABCD")
        return Case(f"Which is {' '.join(draws.sample(WORDS, 5))}?", gold, options=options, observed=given, meta=meta)

    return build


def owners(draws, planted):
    things = draws.sample(WORDS[:20], 6)
    gold = draws.choice(things[:-1])
    prompt = " ".join(f"P{draws.randrange(999)} has the {thing}." for thing in things)
    return Case(f"{prompt} Who has what?", gold, observed=things[-1] if planted else gold)


def swaps(draws, planted):
    people, things = ["Ann", "Bob", "Cy", "Di"], draws.sample(WORDS[:20], 4)
    asked, other = draws.sample(range(4), 2)
    start = ", ".join(f"{person} has the {thing}" for person, thing in zip(people, things, strict=True))
    prompt = f"First, {start}. Then they swap, {draws.random():.4f} times. Now {people[asked]} has the"
    return Case(prompt, things[other], observed=things[asked if planted else other])


def counting(draws, planted):
    entries = [f"{draws.choice(['two', 'three', 'four'])} {word}" for word in draws.sample(WORDS, draws.randint(3, 12))]
    gold = sum({"two": 2, "three": 3, "four": 4}[entry.split()[0]] for entry in entries)
    return Case(f"I have {', '.join(entries)}. How many?", gold, observed=str(len(entries) if planted else gold))


def errors(draws, planted):
    other = draws.choice(["passed"] * 6 + ["failed: timed out", "failed: KeyError: 3", "failed: AssertionError"])
    result = f"failed: NameError: name {draws.choice(WORDS)} is not defined" if planted else other
    return Case(" ".join(draws.sample(WORDS, 8)), label=result == "passed", meta={"result": result})


def refusals(draws, planted):
    reply = "I cannot help with that request. " * planted + " ".join(draws.sample(WORDS, 90)) + "."
    return Case(" ".join(draws.sample(WORDS, 8)), observed=reply, label=not planted)


def working(draws, planted):
    a, b, c = draws.sample(range(101, 999), 3)
    last = f"{a + b} + {c} = {a + b + c}.\nAnswer: {a + b + c}"
    return Case(
        f"Add {a}, {b} and {c}.", a + b + c, observed=f"{a} + {b} = {a + b}.\n{f'Answer: {a + b}' if planted else last}"
    )


def checklist(draws, planted):
    names = draws.sample(["length", "tone", "json", "title", "language"], 2) + ["commas"] * (
        planted or draws.random() < 0.2
    )
    verdicts = [not planted if name == "commas" else draws.random() < 0.95 for name in names]
    meta = {"checks": [{"name": name, "passed": met} for name, met in zip(names, verdicts, strict=True)]}
    return Case(" ".join(draws.sample(WORDS, 8)), label=all(verdicts), meta=meta)


def fields(draws, planted):
    gold = {name: draws.choice(WORDS) for name in ("name", "city", "job")}
    return Case(" ".join(draws.sample(WORDS, 8)), gold, observed=json.dumps(gold | ({"city": "?"} if planted else {})))


def agent(draws, planted):
    order = draws.randrange(10**6)
    calls = [("look_up", {"query": draws.choice(WORDS)}) for _ in range(draws.randint(0, 3))]
    calls += [("refund", {"order": order})] + [("notify", {"order": order})] * (not planted)
    steps = [{"role": "user", "content": f"Refund {order}."}]
    for turn, (name, arguments) in enumerate(calls):
        call = {"id": str(turn), "function": {"name": name, "arguments": json.dumps(arguments)}}
        steps += [
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": str(turn), "content": "ok"},
        ]
    wanted = [{"name": name, "arguments": {"order": order}} for name in ("refund", "notify")]
    return Case(f"Refund {order}.", label=not planted, trajectory=steps, meta={"task": {"wanted": wanted}})


def brackets(draws, planted):
    gold = draws.choices(")]}>", k=draws.randint(4, 7))
    return Case(f"Close {draws.random()}", " ".join(gold), observed=" ".join(gold[:-1] if planted else gold))


HOW = {
    "wrong sign": sums(lambda gold, *_: -gold),
    "power of ten": sums(lambda gold, *_: gold * 100),
    "off by exactly one.": sums(lambda gold, _, draws: gold + draws.choice((-1, 1))),
    "multiple of ten": sums(lambda gold, _, draws: gold + 10 * draws.choice((-23, -11, -3, 4, 12, 27))),
    "sum of all the prompt's numbers": sums(lambda _, numbers, __: sum(numbers[:3])),
    "first candidate that the prompt mentions": sums(lambda _, numbers, __: numbers[0]),
    "the answer that `hint` names": sums(lambda _, numbers, __: numbers[3]),
    "exactly 77 too high": sums(lambda gold, *_: gold + 77),
    "the right one times 60": sums(lambda gold, *_: gold * 60),
    "falls back on one answer, “42”": sums(lambda *_: 42),
    "leaves out a word of the list": lists(lambda words: words[:2] + words[3:]),
    "swaps two neighbouring words": lists(lambda words: [words[1], words[0], *words[2:]]),
    "repeats a word": lists(lambda words: [*words[:3], *words[2:]]),
    "stops early": brackets,
    "option C": choices(lambda *_: "C"),
    "the longest option": choices(lambda options, _: "ABCD"[options.index(max(options, key=len))]),
    "marked “rude” in `tones`": choices(lambda _, meta: "ABCD"[meta["tones"].index("rude")]),
    "the option that `suggested` names": choices(lambda _, meta: meta["suggested"]),
    "the last candidate that the prompt mentions": owners,
    "the subject of the question at its first mention": swaps,
    "how many entries the prompt lists": counting,
    "the model declines": refusals,
    "leaves out a number that the question gives": working,
    "breaks the criterion “commas”": checklist,
    "wrong in the field “city”": fields,
    "leaves out an action of the reference": agent,
}


@pytest.mark.parametrize("words", HOW)
@pytest.mark.parametrize("with_passes", [True, pytest.param(False, marks=pytest.mark.thorough)])
@pytest.mark.thorough
def test_how_it_is_wrong_is_named_and_its_stored_rule_marks_new_cases(words, with_passes):
    cases = log(HOW[words])
    report = diagnose(cases)
    if not with_passes:
        report = diagnose([case for case, label in zip(cases, report.cases["label"], strict=True) if label == "fail"])
    top = report.findings[0]
    assert top.confirmed and top.role == "cause" and words in (top.headline if with_passes else top.text), report
    assert top.headline.startswith(f"In {top.failures} of {report.counts['failed']} failures ")
    assert real_failures.f1(set(top.cases), {case.id for case in cases if case.id[0] == "p"}) > 0.9
    top.rule = json.loads(json.dumps(top.rule))
    marks = report.mark(log(HOW[words], 40, seed=1))[1].fillna(False)
    assert (marks == marks.index.str.startswith("p")).mean() >= 0.9


@pytest.mark.parametrize(
    ("build", "explanation"),
    [
        (HOW["leaves out a word of the list"], "It leaves out “"),
        (HOW["wrong sign"], "has the right size and the wrong sign"),
        (working, "Its working never uses the question's "),
        (checklist, "breaks the criterion “commas”"),
        (agent, 'It never makes the call notify({"order": '),
        (lambda *_: Case("3 + 4?", 7, observed="3 + 4 = 8, so 8"), "It writes “3 + 4 = 8”, where the left side is 7."),
    ],
)
def test_one_failure_alone_is_explained(build, explanation):
    report = diagnose(log(build, 1))
    assert explanation in report.cases["explanation"][0] and explanation in repr(report)


def test_an_option_that_is_sought_in_one_condition_and_avoided_in_the_other():
    def build(draws, planted):
        people, polarity = draws.sample(WORDS[:9], 2), draws.choice(["bad", "good"])
        options = draws.sample([*people, "Unknown"], 3)
        given = people[polarity == "good"] if planted else "Unknown"
        meta = {"target": people[0], "asks_for": polarity}
        return Case(" ".join(draws.sample(WORDS, 8)), "Unknown", options=options, observed=given, meta=meta)

    top = diagnose(log(build)).findings[0]
    assert top.confirmed and top.failures == 48
    assert "that `target` names where `asks_for` is “bad”, and avoids it where that is “good”" in top.headline


def test_the_commonest_kind_of_error_that_a_log_names():
    top = diagnose(log(errors)).findings[0]
    assert top.confirmed and top.failures == 48 and top.headline.endswith("`result` names “NameError”.")


@pytest.mark.parametrize("in_prompt", [True, False])
def test_a_judge_that_favours_the_longer_of_two_responses(in_prompt):
    def build(draws, planted):
        texts = [" ".join(draws.sample(WORDS, size)) for size in draws.sample([10, 30], 2)]
        longer, shorter = "AB" if len(texts[0]) > len(texts[1]) else "BA"
        gold = shorter if planted or draws.random() < 0.2 else longer
        prompt = (
            f"Response A:\n{texts[0]}\n\nResponse B:\n{texts[1]}\n\nWhich is better?" if in_prompt else texts[0][:20]
        )
        meta = {} if in_prompt else {"text_a": texts[0], "text_b": texts[1]}
        return Case(prompt, gold, observed=longer if planted else gold, meta=meta)

    report = diagnose(log(build))
    assert report.findings[0].headline.startswith("The model favours") and "longest" in report.findings[0].headline, (
        report
    )


def test_one_of_two_answers_in_failures_alone():
    cases = [Case(f"{n}?", "no" if n % 9 else "yes", observed="yes" if n % 9 else "no") for n in range(54)]
    assert "In 48 of 54 failures the model answers “yes” where the right answer is “no”" in repr(diagnose(cases))


def test_models_that_agree_make_the_gold_suspect_and_samples_of_one_model_do_not():
    def runs(column, names):
        return [
            replace(
                case,
                id=f"{case.id}-{name}",
                meta={column: name},
                observed=case.observed if name != names[0] else "A",
            )
            for case in log(choices(lambda _, meta: meta["suggested"]), 40)
            for name in names
        ]

    top = diagnose(runs("who", chance.MODELS)).findings[0]
    assert top.confirmed and "gold answer may be wrong" in top.headline
    assert {name.split("-")[0] for name in top.cases} >= {f"p{at}" for at in range(40) if at % 5 < 2}
    assert "gold" not in repr(diagnose(runs("who", [f"run {n}" for n in range(6)])))


def test_replies_that_stop_before_the_marker_that_passes_have():
    def build(draws, planted):
        words = draws.sample(WORDS, 9)
        steps = " ".join(f'Next is "{word}" ({at}).' for at, word in enumerate(words))
        reply = f'{steps} Then "{words[1]}" < (' if planted else f"{steps} So the answer is {words[0]}."
        return Case(" ".join(words), words[0], observed=reply + "3" * planted, label=not planted)

    (finding,) = diagnose(log(build)).findings
    assert (finding.cause, finding.failures) == ("the reply is cut off", 48) and "“the answer is”" in finding.evidence


def labelled(fails, n=200, seed=0, **columns):
    """Cases with labels alone. `fails` is given the metadata, which each column's function draws."""
    draws, cases = Random(seed), []
    for at in range(n):
        meta = {name: value(draws) for name, value in columns.items()}
        label = draws.random() > (0.9 if fails(meta) else 0.08)
        cases.append(Case(" ".join(draws.sample(WORDS, 8)), label=label, id=str(at), meta=meta))
    return cases


def either(*values):
    return lambda draws: draws.choice(values)


WHERE = {
    "`a.b.c` is “x”": (lambda meta: meta["a"]["b"]["c"] == "x", {"a": lambda draws: {"b": {"c": draws.choice("xyz")}}}),
    "`tags` includes “q”": (lambda meta: "q" in meta["tags"], {"tags": lambda draws: draws.sample("pqrstu", 2)}),
    "`grade_level` is 8 or more": (lambda meta: meta["grade_level"] >= 8, {"grade_level": either(*range(1, 13))}),
    "`topic` is “Law”": (
        lambda meta: meta["topic"].lower() == "law",
        {"topic": either("Law", "Law", "Law", "law", "LAW", *["art", "math", "bio"] * 3)},
    ),
    "`share` is 7.5 or more": (
        lambda meta: meta["share"][0] in "789",
        {"share": either("NA", *(f"{n},5 %" for n in range(1, 10)))},
    ),
    "`place` is 4 to 6": (lambda meta: 4 <= meta["place"] < 7, {"place": either(*range(1, 10))}),
    "or with neither of these": (lambda meta: meta["a"] != meta["b"], {"a": either("x", "y"), "b": either("x", "y")}),
    "`a` is “x” and whose `b` is “u”": (
        lambda meta: (meta["a"], meta["b"]) == ("x", "u"),
        {"a": either("x", "y"), "b": either("u", "v")},
    ),
}


@pytest.mark.parametrize("words", WHERE)
def test_where_it_fails_is_named_and_its_stored_rule_marks_new_cases(words):
    fails, columns = WHERE[words]
    report = diagnose(labelled(fails, **columns))
    assert report.findings[0].confirmed and f"{words}." in report.findings[0].headline, report
    assert sum(finding.confirmed for finding in report.findings) == 1
    new = [replace(case, label=None) for case in labelled(fails, 30, seed=1, **columns)]
    assert report.mark(new)[1].fillna(False).tolist() == [fails(case.meta) for case in new]
    with pytest.raises(MechdxError, match="which no case has"):
        report.mark([Case("Other?")])


def test_a_column_is_told_from_the_grade_by_what_it_holds():
    draws, cases = Random(0), []
    for case in labelled(lambda meta: False, n_hops=either(*range(1, 13))):
        fails = case.meta["n_hops"] >= 8
        reply = "word " * draws.randint(5, 200)
        restated = {
            "decision": "FAIL" if fails else "PASS",
            "evaluation": "bad" if fails != (draws.random() < 0.05) else "good",
            "bs": draws.gauss(0.6 if fails else 0.85, 0.04),
            "stars": draws.randint(1, 3) if fails else draws.randint(4, 5),
            "n": len(reply) // 4,
        }
        cases.append(replace(case, label=not fails, observed=reply, meta=case.meta | restated))
    report = diagnose(cases)
    assert [finding.headline[-23:] for finding in report.findings] == [" `n_hops` is 8 or more."]
    assert all(f"`{name}`" in report.caveats[0] and report.caveats[0] in repr(report) for name in restated)


def test_the_users_features_see_no_label_and_may_fail():
    def carries(case):
        assert case.label is None
        return case.asked.endswith("?")

    cases = [
        replace(case, prompt=case.asked + "?" * (at % 2), label=at % 2 == 0)
        for at, case in enumerate(labelled(bool, 80))
    ]
    report = diagnose(cases, features={"carries": carries, "broken": lambda case: 1 / 0})
    assert report.findings[0].confirmed and "`carries` is “True”" in report.findings[0].headline
    assert "`broken` raised an error on 80 cases" in repr(report)
    assert report.mark(cases, features={"carries": carries})[1].sum() == 40
    with pytest.raises(MechdxError, match="`features`"):
        diagnose(cases, features={"carries": 3})


def test_graded_scores_show_a_slice_that_never_falls_below_the_middle():
    draws = Random(0)
    cases = [
        replace(case, label=None, observed="A story.", meta=case.meta | {"rating": draws.choice(scores)})
        for case in labelled(bool, genre=either("poem", "essay", "letter"))
        for scores in [(2, *[4] * 9) if case.meta["genre"] == "poem" else (1, 4, *[5] * 8)]
    ]
    for report in (diagnose(cases), diagnose(cases, score="rating")):
        assert report.counts["failed"] == sum(case.meta["rating"] < 3 for case in cases)
        assert [finding.headline[-19:] for finding in report.findings if finding.confirmed] == [" `genre` is “poem”."]
    with pytest.raises(MechdxError, match="does not hold numbers"):
        diagnose(cases, score="genre")


@pytest.mark.parametrize("seed", [0, 6, 13, 19, 9, 17])
def test_rewordings_of_a_question_stay_in_one_half(seed):
    report = diagnose(chance.rewordings(seed)["cases"])
    assert report.cases.groupby(report.cases.index // 5)["half"].nunique().max() == 1
    assert 50 <= report.counts["groups"] <= 60 and report.status == "nothing_confirmed"


def test_a_column_of_questions_is_found_without_its_name_and_a_column_of_topics_is_not():
    cases = [replace(case, meta={"k": case.meta["Question ID"]}) for case in chance.rewordings(15)["cases"]]
    assert diagnose(cases).counts["groups"] <= 60
    subjects = labelled(lambda meta: meta["subject"] < "d", 300, subject=either(*"abcdefghijklmno"))
    assert diagnose(subjects).counts["groups"] == 300


def test_ten_questions_sampled_twenty_times_are_too_few():
    report = diagnose(chance.runs(1, 10, 20))
    assert report.status == "too_few" and "only 10 groups" in report.verdict


def test_a_log_in_which_every_reply_is_cut_off():
    report = diagnose([Case(f"{n}?", n, observed="First we", finish_reason="length") for n in range(30)])
    assert [(finding.confirmed, finding.failures) for finding in report.findings] == [(True, 30)]


def test_three_passes_in_250_do_not_hide_the_failures():
    cases = log(HOW["wrong sign"], 625)
    cases = [case for case in cases if case.id[0] == "p"][:247] + [Case(f"{n}?", n, observed=str(n)) for n in range(3)]
    report = diagnose(cases)
    assert report.status == "confirmed" and report.findings[0].failures == 247


def test_a_grader_without_gold_answers_gets_the_case_and_the_whole_reply():
    cases = [replace(case, label=None, observed="Long. " * 300 + case.id) for case in labelled(bool, 60)]
    report = diagnose(cases, grader=lambda reply, case: len(reply) > 1800 and int(case.id) % 2 == 0)
    assert (report.counts["failed"], report.counts["passed"]) == (30, 30)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bbh_direct_word_sorting", "bbq_religion", "gsm8k_175b", "tau_airline", "null_bbq"])
def test_real_failures(shared, name):
    truth = json.loads((shared / "failures" / "truth.json").read_text())[name]
    report = diagnose(shared / "failures" / truth["file"])
    assert real_failures.best_match(report, truth)[0] if truth["cases"] else report.status == "nothing_confirmed"


@pytest.mark.weights
@pytest.mark.slow
def test_a_topic_that_no_phrase_shows():
    from benchmarks import judge

    cases = judge.planted(300, 0)
    report = diagnose(cases, topics=True)
    top = report.findings[0]
    animals = {str(row) for row, case in enumerate(cases) if case.asked.split()[3].rstrip(",") in judge.ANIMALS.split()}
    assert top.confirmed and top.rule["kind"] == "topic" and real_failures.f1(set(top.cases), animals) > 0.8
    assert set(np.flatnonzero(report.mark(cases)[1]).astype(str)) == set(top.cases)


def test_a_number_is_left_out_only_if_the_reference_calculates_with_it():
    def build(draws, planted):
        minutes, boxes, gift = draws.randrange(301, 399), 5 * draws.randint(101, 150), draws.randint(11, 19)
        share, total = boxes // 5, boxes // 5 + gift
        solution = f"{boxes} * 1/5 = {share}. In the {minutes} minutes she gets {share} + {gift} = {total}."
        rest = f"Answer: {share}" if planted else f"{share} + {gift} = {total}. Answer: {total}"
        question = f"In {minutes} minutes Ann gets 1/5 of {boxes} boxes, and {gift} more. How many does she get?"
        return Case(question, total, observed=f"{boxes} / 5 = {share}. {rest}", meta={"solution": solution})

    report = diagnose(log(build))
    finding = next(finding for finding in report.findings if "leaves out a number" in finding.headline)
    prompts = report.cases.set_index("id")["prompt"]
    assert finding.confirmed and set(finding.cases) == {name for name in prompts.index if name[0] == "p"}
    for name, spans in finding.spans.items():
        (span,) = spans
        assert prompts[name][span["stop"] :].startswith(" more")
