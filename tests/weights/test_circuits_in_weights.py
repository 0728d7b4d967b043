"""Published circuits of GPT-2, read off its weights."""

import pytest
import torch

import mechdx
from mechdx.models.catalog import TESTED_MODELS

pytestmark = [pytest.mark.weights, pytest.mark.slow]

NAMES = [" Mary", " John", " Tom", " James", " Anna", " Paul", " Sarah", " Michael", " Lisa", " David"]


@pytest.fixture(scope="module")
def gpt2():
    return mechdx.patch(TESTED_MODELS[0], device="cpu")


def test_the_previous_token_head_leads_k_composition_into_each_induction_head(gpt2):
    scores = gpt2.composition("K")
    for layer, head in ((5, 1), (5, 5), (6, 9), (7, 2), (7, 10)):
        assert scores.sel(to_layer=layer, to_head=head).to_series().idxmax() == (4, 11)


def test_the_entropy_neurons_write_most_into_the_unembeddings_null_space(gpt2):
    folded = gpt2.folded()
    W_out, null_space = folded.layers[11].W_out, torch.linalg.svd(folded.W_U, full_matrices=False).U[:, -12:]
    share = (W_out @ null_space).norm(dim=1) / W_out.norm(dim=1)
    assert set(share.topk(7).indices.tolist()) == {584, 1611, 2044, 2123, 2870, 2910, 2378}


def test_a_name_mover_promotes_the_name_it_reads_and_a_negative_one_suppresses_it(gpt2):
    for name in NAMES:
        assert name in gpt2.promoted_tokens("9.9", name, top=5)["token"].tolist()
        assert name in gpt2.promoted_tokens("11.10", name, top=None)["token"].tail(5).tolist()
