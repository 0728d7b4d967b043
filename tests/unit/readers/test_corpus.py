"""A corpus as a stream of documents."""

import gzip
import json
import tracemalloc

import pandas as pd
import pytest

from mechdx import Case, MechdxError
from mechdx.readers.corpus import documents

TEXT = "Größe und Maß,\nzwei Zeilen.\n\n \n第二段\n"


def read(source):
    return [(case.id, case.prompt) for case in documents(source)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz"])
def test_a_text_file_is_its_paragraphs(tmp_path, name, encoding):
    content = TEXT.replace("\n", "\r\n").encode(encoding)
    (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith("gz") else content)
    assert read(tmp_path / name) == [(f"{name}:1", "Größe und Maß,\nzwei Zeilen."), (f"{name}:5", "第二段")]


def test_a_folder_of_json_lines_and_texts(tmp_path):
    records = [{"text": "one", "meta": {"set": "web"}}, {"text": "two", "id": 7, "label": "spam"}]
    (tmp_path / "a.jsonl").write_text("\n\n".join(map(json.dumps, records)))
    (tmp_path / "b.txt").write_text("three")
    assert [(case.id, case.prompt, case.meta) for case in documents(tmp_path)] == [
        ("a.jsonl:1", "one", {"file": "a.jsonl", "set": "web"}),
        ("7", "two", {"file": "a.jsonl", "label": "spam"}),
        ("b.txt:1", "three", {"file": "b.txt"}),
    ]


def test_cases_and_tables_are_read_as_cases(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"question": "One?", "answer": "1"}')
    for source in (tmp_path / "a.jsonl", pd.DataFrame({"text": ["One?"]}), Case("One?"), iter([{"prompt": "One?"}])):
        assert [prompt for _, prompt in read(source)] == ["One?"]
    assert [prompt for _, prompt in read(["a", Case("b"), {"text": None}])] == ["a", "b", ""]


def test_a_file_without_line_breaks_is_never_held_whole(tmp_path):
    (tmp_path / "a.txt").write_text("größer " * 3_000_000, encoding="utf-8")
    stream = documents(tmp_path / "a.txt")
    tracemalloc.start()
    n_letters = sum(case.prompt.count("ö") for case in stream)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert n_letters == 3_000_000 and peak < 2e6


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n{"text": ', "line 2: this is not JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"body": "b"}', "line 2: the record has no `text`"),
        ("a.txt", b"a " * 2**20 + b"\xf6", "not utf-8 text throughout"),
        ("a.txt.gz", b"plain", "Cannot read"),
        ("a.txt", b"\n\n", "no documents"),
    ],
    ids=range(5),
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(MechdxError, match=message):
        read(tmp_path / name)
