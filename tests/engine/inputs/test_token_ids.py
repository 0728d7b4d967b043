"""Token ids as a prompt, and a forced response as the thing that differs."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import mechdx
from mechdx import Case, MechdxError
from mechdx.core.errors import CaseError
from mechdx.diagnosis.mechanism.foils import contested
from mechdx.models.protocol import Call
from mechdx.models.scheduler import get_replies
from tests.support import oracle, tiny
from tests.support.contract import TEXT_ANALYZERS, assert_same_result, enough, quick
from tests.support.helpers import analyze, token, trace

IDS = Case([7, 300, 41, 280, 99], {"token_ids": 50}, {"token_ids": 60}, [7, 300, 42, 280, 99], spans={"it": (2, 4)})
REASONED = Case("Tom or Ann?", "Mary", "John", response="a book Tom gave to", corrupted_response="a book Ann gave to")


def as_ids(words, case):
    return replace(case, prompt=words.encode(case.prompt), corrupted=case.corrupted and words.encode(case.corrupted))


def test_ids_reach_the_model_as_they_are():
    words, twin = tiny.tokenizer(chat=True, adds="<s> $A"), tiny.llama()
    spelled_out = [token(words, letter) for letter in "Mary"]
    case = replace(IDS, prompt=spelled_out + IDS.prompt, corrupted=torch.tensor([spelled_out + IDS.corrupted]))
    result = trace(mechdx.load(tiny.llama(), tokenizer=words), [case])
    patcher = oracle.Patcher(twin, case.prompt, case.corrupted, "resid_pre", oracle.margin(50, 60))
    oracle.assert_agrees(result.arrays["patched"][0], patcher)
    assert not any("completion" in caveat for caveat in result.caveats)


@pytest.mark.slow
@TEXT_ANALYZERS
def test_the_ids_of_a_text_give_its_numbers(model, words, analyzer):
    texts = [replace(case, id=str(number)) for number, case in enumerate(enough(analyzer, tiny.WIDE))]
    ours, reference = (
        analyzer(**quick(analyzer)).run(model, cases, progress=False)
        for cases in ([as_ids(words, case) for case in texts], texts)
    )
    assert set(ours.table["status"]) == {"ok"}
    assert_same_result(ours, reference)


def test_a_span_among_ids_is_of_positions(model, words):
    text = Case("After Tom and Ann gave a drink to", "Mary", "John", id="a", spans={"it": "Tom and Ann"})
    start = len(words.encode("After"))
    ours = trace(model, [replace(as_ids(words, text), spans={"it": range(start, start + 3)})], by="span")
    assert_same_result(ours, trace(model, [text], by="span"))


def test_a_result_keeps_the_ids(model, tmp_path):
    trace(model, [IDS], layers=0).save(tmp_path)
    assert json.loads(mechdx.read_result(tmp_path).table["token_ids"][0]) == IDS.prompt


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "csv"])
def test_files_keep_the_ids(tmp_path, kind):
    row = {"input_ids": IDS.prompt, "corrupted": IDS.corrupted, "expected": {"token_ids": 50}, "spans": {"it": [2, 4]}}
    frame, path = pd.DataFrame([row]), tmp_path / f"cases.{kind}"
    if kind == "jsonl":
        frame.to_json(path, orient="records", lines=True)
    else:
        getattr(frame, f"to_{kind}")(path, index=False)
    (case,) = mechdx.read_cases(path)
    assert (case.prompt, case.corrupted, case.spans) == (IDS.prompt, IDS.corrupted, IDS.spans)
    assert case.expected.replace("'", '"') == IDS.expected


def test_a_written_list_of_numbers_stays_text(read):
    with pytest.warns(UserWarning, match="name the column `input_ids`"):
        assert read('prompt,expected\n"[3, 1, 2]",6\n')[0].prompt == "[3, 1, 2]"


def test_what_needs_words_says_so(model):
    function = mechdx.load(lambda prompt: pytest.fail("it was called"))
    for asked in (model, function):
        assert "token ids" in analyze("self_consistency", asked, [IDS]).table["reason"][0]
    with pytest.raises(CaseError, match="takes only text"):
        get_replies(function, [Call(IDS)])
    with pytest.raises(MechdxError, match="some of these are token ids"):
        mechdx.diagnose(function, [IDS])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"corrupted": "text"}, "same form"),
        ({"expected": 50}, "a token or a text"),
        ({"response": "So"}, "among the ids"),
        ({"prompt": [[1, 2], [3, 4]]}, "2 rows"),
        ({"prompt": [1, -100]}, "no id is negative"),
        ({"prompt": [1.0, 2.0]}, "or of token ids"),
        ({"spans": {"it": (2, 6)}}, "5 tokens"),
        ({"meta": {"attention_mask": np.array([1, 1, 1, 1, 0])}}, "padding"),
        ({"prompt": "text", "corrupted": None, "spans": {}}, "the prompt is not"),
    ],
)
def test_mistakes(changes, message):
    with pytest.raises(MechdxError, match=message):
        replace(IDS, **changes)


def test_ids_outside_the_vocabulary_and_padding_are_noticed():
    words = tiny.tokenizer()
    words.pad_token = "</s>"
    whole = replace(IDS, meta={"attention_mask": [1.0] * 5})
    cases = [replace(IDS, prompt=[512] * 5), replace(IDS, expected={"token_ids": 512}), whole]
    model = mechdx.load(tiny.llama(), tokenizer=words)
    result = trace(model, cases, layers=0)
    assert result.table["reason"][:2].str.contains("from 0 to 511").all() and result.table["status"][2] == "ok"
    padded = trace(model, [replace(IDS, prompt=[7, 300, 41, 1, 1])], layers=0)
    assert ["padding" in " ".join(one.caveats) for one in (result, padded)] == [False, True]


def test_a_corrupted_response_follows_the_template():
    words = tiny.tokenizer(chat=True)
    opening = words.apply_chat_template(
        [{"role": "user", "content": REASONED.prompt}], add_generation_prompt=True, tokenize=False
    )
    result = trace(mechdx.load(tiny.llama(), tokenizer=words), [REASONED])
    runs = [words.encode(opening + response) for response in (REASONED.response, REASONED.corrupted_response)]
    assert result.table["corrupted_text"][0] == opening + REASONED.corrupted_response
    assert len(runs[0]) == len(runs[1])
    margin = oracle.margin(token(words, " Mary"), token(words, " John"))
    oracle.assert_agrees(result.arrays["patched"][0], oracle.Patcher(tiny.llama(), *runs, "resid_pre", margin), sites=9)


@pytest.mark.slow
@TEXT_ANALYZERS
def test_a_corrupted_response_is_the_same_text_in_a_prompt(model, analyzer):
    if analyzer.why_not(None, tiny.WIDE):
        pytest.skip("it takes no pairs")
    split = []
    for case in tiny.WIDE:
        (prompt, response), (_, corrupted) = (text.split(" went ") for text in (case.prompt, case.corrupted))
        split.append(Case(f"{prompt} went", case.expected, case.foil, response=response, corrupted_response=corrupted))
    ours, reference = (
        analyzer(**quick(analyzer)).run(model, [replace(case, id=case.expected) for case in cases], progress=False)
        for cases in (split, tiny.WIDE)
    )
    assert_same_result(ours, reference)


def test_a_diagnosis_continues_both_responses_alike(model):
    failed = replace(REASONED, foil=None, observed="a book Tom gave to him. The answer is John", label="fail")
    case = contested(model, failed)
    assert case.corrupted_response == case.response.replace("Tom", "Ann") != REASONED.corrupted_response


def test_equal_responses_have_nothing_to_trace(model):
    result = trace(model, [replace(REASONED, corrupted_response=REASONED.response)])
    assert "prompts and responses are identical" in result.table["reason"][0]
