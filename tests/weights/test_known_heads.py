"""Heads with a published role in BERT and Whisper, as `attention` finds them."""

import shutil
import subprocess

import pytest

import mechdx
from mechdx import Case
from tests.support.helpers import analyze

pytestmark = [pytest.mark.weights, pytest.mark.slow]

SENTENCES = [  # the first four Harvard sentences (IEEE 1969)
    "The birch canoe slid on the smooth planks.",
    "Glue the sheet to the dark blue background.",
    "It's easy to tell the depth of a well.",
    "These days a chicken leg is a rare dish.",
]


def ranked(scores):
    return list(scores.to_series().sort_values(ascending=False).items())


def test_berts_head_2_0_attends_to_the_next_token_and_its_separator_is_a_sink():
    """Clark et al. 2019, who count from 1."""
    model = mechdx.load("google-bert/bert-base-uncased")
    result = analyze("attention", model, SENTENCES)
    best = dict(ranked(result.arrays["next_token_mean"])[:2])
    print(best, result.finding)
    assert best[2, 0] > 0.9
    assert analyze("attention_sink", model, SENTENCES).summary["other_sinks"][repr(" [SEP]")] == len(SENTENCES)


@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng makes the speech")
def test_whispers_alignment_heads_are_in_the_more_diagonal_half(tmp_path):
    """They are not the top six: some heads that were not chosen for timing follow the sound in order too."""
    files = [tmp_path / f"{index}.wav" for index in range(len(SENTENCES))]
    for file, sentence in zip(files, SENTENCES, strict=True):
        subprocess.run(["espeak-ng", "-s", "130", "-w", file, sentence], check=True)
    model = mechdx.load("openai/whisper-tiny")
    result = analyze("attention", model, [Case(audio=file) for file in files])
    heads = ranked(result.arrays["diagonality_mean"])
    print(heads, result.table["reply"].tolist(), result.finding)
    published = {tuple(head) for head in model.module.generation_config.alignment_heads}
    assert len(published) == 6 and len(heads) == 24
    assert published <= {head for head, _ in heads[:12]}
