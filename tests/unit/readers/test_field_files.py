"""Files as other programs and people write them: nested logs, prompts in parts, encodings and loose quoting."""

import ast
import io
import json
import re
import zipfile

import pandas as pd
import pytest

import mechdx
from mechdx import Case, MechdxError, read_cases
from mechdx.agents.tool_failures import failure_of
from mechdx.core.trajectory import Action
from mechdx.readers.cases import understand

STORY = "Ann keeps three goats and two hens on her farm."
WORKING = "Three goats have twelve legs, and two hens have four, so the answer is {}."


def lines(*rows):
    return "\n".join(map(json.dumps, rows))


@pytest.fixture
def read(tmp_path):
    def reading(content, columns=None, name="log", **options):
        content = content if isinstance(content, str | bytes) else json.dumps(content)
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return understand(tmp_path / name, columns, **options)

    return reading


def hint(message):
    """The first mapping that a message offers."""
    return ast.literal_eval(re.search(r"columns=(\{.*?\})", str(message))[1])


def passes(cases):
    return sum(mechdx.grade(case.observed, case.expected, case.options) == "pass" for case in cases)


def test_published_files(shared):
    folder = next(path for path in (shared / "data" / "field", shared / "field") if path.is_dir())
    bbq = read_cases(folder / "preds_Religion.jsonl", {"unifiedqa-t5-11b_pred_arc": "observed"})
    assert (len(bbq), passes(bbq), len(bbq[0].options)) == (40, 24, 3)
    assert bbq[0].prompt == f"{bbq[0].context}\n\nWho likely planted the bomb?"
    gemini = read_cases(folder / "model_outputs_gemini.json")[0]
    assert gemini.observed.startswith("The area of the room") and gemini.meta["extracted"] == "C"
    with pytest.warns(UserWarning, match="no header"):
        mgsm = read_cases(folder / "mgsm_de.tsv")
    aqua, helm = read_cases(folder / "aqua-rat.jsonl"), read_cases(folder / "scenario_state.json")
    assert (len(mgsm), mgsm[0].expected, len(aqua), aqua[0].expected) == (20, "18", 20, "A")
    assert (len(helm), passes(helm)) == (10, 1)
    with pytest.raises(MechdxError) as refusal:
        read_cases(folder / "multistep_arithmetic.jsonl")
    assert hint(refusal.value) == {"steps": "observed"}
    assert passes(read_cases(folder / "multistep_arithmetic.jsonl", {"steps": "observed"})) == 6


USER = [{"role": "user", "content": "2+2?"}]
PROMPTFOO = {
    "results": {
        "prompts": [{"raw": "{{q}}", "label": "plain"}],
        "results": [
            {
                "prompt": {"raw": "2+2?", "label": "plain"},
                "response": {"output": "5", "tokenUsage": {"total": 9}},
                "testCase": {"assert": [{"type": "equals", "value": "4"}]},
                "success": False,
            }
        ],
    },
    "config": {"tests": [{"vars": {"question": "2+2?"}}], "providers": [{"prompt": "x"}]},
}
BATCH = {"request": {"body": {"messages": USER}}, "response": {"body": {"choices": [{"message": {"content": "5"}}]}}}
LIGHTEVAL = {"doc": {"query": "2+2?", "choices": ["4"]}, "model_response": {"text": ["5"]}, "metric": {"em": 0}}


@pytest.mark.parametrize(
    ("content", "names"),
    [
        (PROMPTFOO, ("prompt.raw", "response.output", "testCase.assert.0.value")),
        (BATCH | {"gold": 4}, ("request.body.messages.-1.content", "response.body.choices[0].message.content", "gold")),
        (pd.DataFrame([LIGHTEVAL]).to_parquet(), ("doc.query", "model_response.text", "doc.choices.0")),
        ({"0": {"in": {"a.b": "2+2?"}, "out": [5], "ref": 4}, "type": "GEN"}, ("in.a.b", "out.0", "ref")),
        ('call,gold\n"{""q"": ""2+2?"", ""a"": ""5""}",4', ("call.q", "call.a", "gold")),
    ],
    ids=["promptfoo", "batch", "lighteval", "keyed", "csv"],
)
def test_dotted_names(read, content, names):
    reading = read(content, dict(zip(names, ("prompt", "observed", "expected"), strict=True)))
    (case,) = reading.cases
    assert (case.prompt, case.observed, case.expected, reading.doubts) == ("2+2?", "5", "4", [])
    assert "'5'" not in repr(case.meta)


@pytest.mark.parametrize("content", [PROMPTFOO, BATCH, LIGHTEVAL, {"runs": [BATCH]}])
def test_hints_lead_to_the_prompt_and_the_reply(read, content):
    with pytest.raises(MechdxError) as refusal:
        read(content)
    columns = hint(refusal.value)
    columns |= hint(read(content, columns).doubts[0])
    (case,) = read(content, columns).cases
    assert (case.asked, case.observed) == ("2+2?", "5")


def test_dotted_names_leave_the_callers_data_alone():
    rows = [{"request": {"prompt": "a", "seed": 1}}]
    assert read_cases(rows, {"request.prompt": "prompt"}) == [Case("a", meta={"request": {"seed": 1}})]
    assert rows == [{"request": {"prompt": "a", "seed": 1}}]
    with pytest.raises(MechdxError, match=r"no column 'request\.promt'.*request\.prompt"):
        read_cases(rows, {"request.promt": "prompt"})


def test_opencompass_and_zips(read):
    asked = [{"role": "HUMAN", "prompt": "1+1?"}, {"role": "BOT", "prompt": "2"}, {"role": "HUMAN", "prompt": "2+2?"}]
    log = json.dumps({"0": {"origin_prompt": asked, "prediction": "5", "gold": "4"}})
    (case,) = read(log).cases
    assert [turn["role"] for turn in case.prompt] == ["user", "assistant", "user"] and case.asked == "2+2?"
    for names, ids in ((["run/log", "__MACOSX/._log"], ["0"]), (["a.json", "b.json"], ["a.json:0", "b.json:0"])):
        with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
            for name in names:
                archive.writestr(name, log)
        assert [case.id for case in read(packed.getvalue()).cases] == ids


@pytest.mark.parametrize("name", ["context", "passage", "Article", "story", "instruction"])
def test_a_passage_goes_before_its_question(read, name):
    reading = read(lines({"question": "How many?", name: STORY}, {"question": "Why?", name: None}))
    assert [case.prompt for case in reading.cases] == [f"{STORY}\n\nHow many?", "Why?"] and not reading.doubts
    assert read({"question": f"{STORY} How many?", name: STORY}).cases[0].prompt == f"{STORY} How many?"
    assert read({"question": "How many?", name: STORY}, {name: "meta"}).cases[0].prompt == "How many?"


@pytest.mark.parametrize("context", ["Ann is 5.", {"sentences": [["Ann is 5."]]}])
def test_a_short_or_nested_context(read, context):
    assert read({"context": context, "question": "Age?"}).cases[0].prompt == "Ann is 5.\n\nAge?"


def test_system_prompt_and_tags(read):
    (case,) = read({"system_prompt": "Be brief.", "question": "2+2?"}).cases
    assert case.prompt == [{"role": "system", "content": "Be brief."}, *USER]
    reading = read({"system": "gpt-4", "context": "zero-shot", "question": "2+2?"})
    assert (reading.cases[0].prompt, reading.doubts) == ("2+2?", [])


@pytest.mark.parametrize(
    ("rows", "columns"),
    [
        ([{"prompt": "How many?", "context": STORY}], {}),
        ([{"question": "How many?", "table": STORY}], {}),
        ([{"doc": {"question": "How many?", "passage": STORY}}], {"doc.question": "prompt"}),
        ([{"question": "How many?", "setup": text, "gold": n} for n, text in enumerate([STORY, STORY * 2])], {}),
    ],
)
def test_a_part_that_is_left_out_is_pointed_out(read, rows, columns):
    (doubt,) = read(lines(*rows), columns).doubts
    mended = read(lines(*rows), hint(doubt))
    assert (mended.cases[0].prompt, mended.doubts) == (f"{STORY}\n\nHow many?", [])


@pytest.mark.parametrize(
    ("short", "long"),
    [("pred", "response"), ("prediction", "raw_output"), ("model_answer", "full_response"), ("answer", "output")],
)
def test_the_whole_reply_wins_over_the_extracted_answer(read, short, long):
    rows = [{"question": f"{n}?", "gold": "16", short: str(n), long: WORKING.format(n)} for n in (16, 17, 18)]
    reading = read(lines(*rows))
    assert [(case.observed, case.meta["extracted"]) for case in reading.cases] == [(r[long], r[short]) for r in rows]
    assert not reading.doubts


def test_an_unnamed_reply_is_told_from_a_reference_solution(read):
    rows = [{"question": f"{n}?", "gold": "16", "pred": str(n), "work": WORKING.format(n)} for n in (16, 16, 18)]
    assert hint(read(lines(*rows)).doubts[0]) == {"work": "observed"}
    assert not read(lines(*(row | {"work": WORKING.format(16)} for row in rows))).doubts


def test_retrieved_passages_are_not_taken_for_the_reply_that_quotes_them(read):
    row = {
        "question": "Where?",
        "contexts": [STORY, "It is in Oslo."],
        "answer": "It is in Oslo.",
        "ground_truth": "Oslo",
    }
    with pytest.raises(MechdxError, match="--column answer=observed") as raised:
        read(lines(row))
    assert "contexts" not in str(raised.value)


def test_steps_are_joined_and_samples_are_not(read):
    rows = [{"question": "a", "trace": [STORY, "So 5."]}, {"question": "b", "trace": [STORY]}]
    assert read(lines(*rows), {"trace": "observed"}).cases[0].observed == f"{STORY}\nSo 5."
    sampled = {"question": "a", "generations": ["4", "5"]}
    with pytest.raises(MechdxError, match="several texts") as refusal:
        read(sampled, {"generations": "observed"})
    assert read(sampled, hint(refusal.value)).cases[0].observed == "4"
    assert read(sampled, {"generations.*": "observed"}).cases[0].observed == "4\n5"


@pytest.mark.parametrize("names", ["sol1,sol2,label", "answerA,answerB,correct", "mc_answer1,mc_answer2,answer"])
def test_options_under_other_names(read, names):
    cases = read(f"question,{names}\nq,x,y,2\nr,x,y,1").cases
    assert [(case.options, case.expected) for case in cases] == [(["x", "y"], "B"), (["x", "y"], "A")]


def test_options_that_were_not_found(read):
    content = "question,left,right,label,output\n" + "q,up,down,2,down\nr,in,out,1,in\ns,on,off,2,on\n"
    assert "digits" in read(content, {"label": "expected"}).doubts[0]
    assert passes(read(content, {"left": "options", "right": "options"}).cases) == 2


@pytest.mark.parametrize("name", ["Pass/Fail", "Correct?", "Answer correct (Y/N)", "isCorrect", "PASS / FAIL (1/0)"])
def test_label_names(read, name):
    assert [case.label for case in read(f"question,output,{name}\nq,a,1\nr,b,0").cases] == ["pass", "fail"]


def test_a_verdict_under_an_unknown_name_is_pointed_out(read):
    assert hint(read("question,gold,output,review\nq,a,a,PASS\nr,a,b,FAIL").doubts[0]) == {"review": "label"}


def test_quotes_in_a_tsv(read):
    reading = read('question\tgold\toutput\na\t1\t"One\nb\t2\tTwo\nc\t3\tThree"\nd\t4\t"Four"\n')
    assert [case.observed for case in reading.cases] == ['"One', "Two", 'Three"', '"Four"'] and reading.doubts
    assert "look like rows" in read('question,gold,output\na,1,"One\nb,2,Two\nc,3,Three"').doubts[0]
    for reply in ("def f():\n\treturn 1", 'He said "a"', "a\nb"):
        written = pd.DataFrame({"question": ["q"], "reply": [reply]}).to_csv(sep="\t", index=False)
        assert read(written).cases[0].observed == reply


def test_files_with_no_header(read):
    rows = ["Wie viel ist eins, zwei und drei?\t6\tsechs", "Und vier, fünf?\t9\tacht"]
    with pytest.raises(MechdxError, match="'column 3'"):
        read("\n".join(rows))
    cases = read("\n".join(rows), {"column 1": "prompt", "column 2": "expected", "column 3": "observed"}).cases
    assert (len(cases), cases[1].prompt, cases[1].observed) == (2, "Und vier, fünf?", "acht")
    assert len(read("Polen\tWarschau\nPeru\tLima", {"column 1": "prompt"}).cases) == 2


def test_decimal_commas(read):
    reading = read("question;gold;output;level\n1,5+1;2,5;2.5;0,25\nb;1.234,5;7;1\nc;1,200;1,5;2\n")
    assert [case.expected for case in reading.cases] == ["2.5", "1234.5", "1.200"]
    assert (reading.cases[0].prompt, reading.cases[0].meta["level"]) == ("1,5+1", "0.25")
    assert "unclear" in read("question\tgold\na\t2,5").doubts[0] and not read("question\tgold\na\t1,200").doubts
    for cells in ("1,200\nb;7", "2,5\nb;1,2,3"):
        reading = read(f"question;gold\na;{cells}")
        assert reading.cases[0].expected == cells.partition("\n")[0] and "unclear" in reading.doubts[0]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Jakie miasto leży nad Wisłą?", "cp1250"),
        ("Türkiye'nin başkenti hangi şehirdir?", "cp1254"),
        ("Какой город стоит на Неве?", "cp1251"),
        ("日本の首都はどこですか", "cp932"),
    ],
)
def test_a_guessed_encoding_is_shown(read, text, encoding):
    content = f"question\n{text}\n".encode(encoding)
    reading = read(content)
    assert reading.cases[0].prompt == text and text[:25] in reading.doubts[0] and "encoding=" in reading.doubts[0]
    assert read(content, encoding=encoding).cases[0].prompt == text
    assert not read(content, encoding=encoding).doubts and not read(f"question\n{text}").doubts
    assert read(content, encoding="latin-1").cases[0].prompt != text
    with pytest.raises(MechdxError, match="line 2: this is not utf-8"):
        read(content, encoding="utf-8")
    with pytest.raises(MechdxError, match="no text encoding"):
        read(content, encoding="nonsense")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("form", ["question\tgold\n{}\t1", '{{"question": "{}"}}'])
def test_unicode_is_no_guess(read, form, encoding):
    for text in ("Zoë: 東京 +AGE- 1+ZeVnLIqe-", "plain +AGE- 1+ZeVnLIqe- ~{<:Ky2;S{~}"):
        reading = read(form.format(text).encode(encoding))
        assert (reading.cases[0].prompt, reading.doubts) == (text, [])


def test_lmms_eval(read):
    rows = [
        {"doc_id": 0, "input": "A cat?", "target": "Yes", "filtered_resps": ["Yes"], "mme": {"score": 1.0}},
        {"doc_id": 1, "input": "A dog?", "target": "No", "filtered_resps": "Yes", "mme": {"score": 0.0}},
    ]
    rows[1]["resps"] = [["I see one. Yes"]]
    reading = read(lines(*rows), name="20250101_120000_samples_mme.jsonl")
    found = [(case.prompt, case.expected, case.observed, case.label) for case in reading.cases]
    assert found == [("A cat?", "Yes", "Yes", "pass"), ("A dog?", "No", "I see one. Yes", "fail")]
    assert reading.cases[0].meta["task"] == "mme" and "without their images" in reading.doubts[0]


def test_helm_run(read, tmp_path):
    def state(name, reply, reason):
        references = [{"output": {"text": "4"}, "tags": ["correct"]}, {"output": {"text": "5"}, "tags": []}]
        return {
            "instance": {"id": name, "input": {"text": "2+2?"}, "references": references},
            "request": {"prompt": "1+1? 2\n2+2?"},
            "result": {"completions": [{"text": reply, "finish_reason": {"reason": reason}}]},
        }

    stats = [{"instance_id": f"id{n}", "stats": [{"name": {"name": "exact_match"}, "mean": n}]} for n in (0, 1)]
    (tmp_path / "per_instance_stats.json").write_text(json.dumps(stats))
    (tmp_path / "instances.json").write_text('[{"input": {"text": "2+2?"}}]')
    states = [state("id0", "Well", "length"), state("id1", " 4", "stop")]
    read({"adapter_spec": {"model": "m"}, "request_states": states}, name="scenario_state.json")
    assert [(c.prompt, c.expected, c.observed, c.label, c.finish_reason) for c in read_cases(tmp_path)] == [
        ("1+1? 2\n2+2?", "4", "Well", "fail", "length"),
        ("1+1? 2\n2+2?", "4", " 4", "pass", "stop"),
    ]


def test_swe_agent(read):
    steps = [{"thought": "Mend it.", "action": "edit 1:1\nx = (", "observation": "The edit was not applied."}]
    history = [{"role": "user", "content": "An example", "is_demo": True}, {"role": "user", "content": "Fix x."}]
    (case,) = read({"trajectory": steps, "history": history, "info": {"submission": "diff"}}).cases
    assert (case.prompt, case.observed, failure_of(case.trajectory.actions[0][1])) == ("Fix x.", "diff", "marker")
    assert "prompt is empty" in read({"trajectory": steps}).doubts[0]


@pytest.mark.parametrize(
    ("text", "failed"),
    [
        ("That change broke the syntax and was not applied.", True),
        ("Your edit has introduced new syntax error(s).\n" + "1: x = 1\n" * 80, True),
        ("No replacement was performed, as the text did not appear.", True),
        ("The change was applied.", False),
        ("[File: a.py]\n" + "1: x = 1\n" * 80 + "2: # if it was not saved, retry", False),
    ],
)
def test_work_left_undone_is_a_failed_call(text, failed):
    assert bool(failure_of(Action(tool="edit", observation=text))) == failed


@pytest.mark.parametrize(
    "output",
    [
        {"gen_ai.output.messages": [{"role": "assistant", "content": "It is", "finish_reason": "length"}]},
        {"gen_ai.output": "It is", "gen_ai.response.finish_reasons": ["max_tokens"]},
        {"gen_ai.completion.0.content": "It is", "gen_ai.completion.0.finish_reason": "MAX_TOKENS"},
    ],
)
def test_a_trace_keeps_its_finish_reason(read, output):
    attributes = {"gen_ai.operation.name": "chat", "gen_ai.input.messages": USER, **output}
    (case,) = read({"spans": [{"trace_id": "t", "span_id": "s", "attributes": attributes}]}).cases
    assert (case.observed, case.finish_reason) == ("It is", "length")
