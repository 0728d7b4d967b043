"""Pythia-70m's German neuron (Quirke et al. 2023), among public German and English problems."""

import pytest

import mechdx
from benchmarks.top_examples import MODEL, mixed_corpus
from tests.support.helpers import analyze

pytestmark = [pytest.mark.weights, pytest.mark.slow]


def test_a_search_by_language_finds_the_german_neuron(shared):
    result = analyze("top_examples", mechdx.load(MODEL), iter(mixed_corpus(shared)), by="language", target_group="de")
    best = result.summary["sites"][0]
    assert best["site"] == "neurons.3.669" and best["p"] < 1e-6
    assert result.arrays["example_group"][0].values.tolist() == ["de"] * 10
