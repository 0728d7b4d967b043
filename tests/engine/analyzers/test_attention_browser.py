"""The weights that `attention` keeps for its browser, against those that transformers returns."""

import numpy as np
import torch
from numpy.testing import assert_allclose

from mechdx.analyzers.attention import _browser
from tests.support import tiny
from tests.support.helpers import analyze


def test_a_long_prompt_keeps_its_first_and_last_tokens_within_the_bound(model, words, monkeypatch):
    monkeypatch.setattr(_browser, "MOST_WEIGHTS", 2 * 8 * 6**2)
    prompts = [tiny.CASES[0].prompt, "When Mary and John"]
    result = analyze("attention", model, prompts, layers=[0, 2])
    weights = result.arrays["browser_weight"]
    assert weights.size == _browser.MOST_WEIGHTS and "the last ones" in result.views[-1].subtitle
    twin = tiny.llama(attn_implementation="eager")
    long, short = result.plot("browser").data["examples"]
    for index, (prompt, shown) in enumerate(zip(prompts, (long, short), strict=True)):
        ids = words.encode(prompt)
        positions = sorted({0, *range(len(ids))[-5:]})
        assert (shown["positions"], shown["tokens"]) == (positions, [words.decode(ids[at]) for at in positions])
        native = torch.cat(twin(torch.tensor([ids]), output_attentions=True).attentions).detach().numpy()[[0, 2]]
        expected = native[:, :, positions][..., positions]
        assert_allclose(weights[index, ..., : len(positions), : len(positions)], expected, atol=5e-4)
        assert_allclose(np.ravel(shown["weights"]) / 1000, expected.ravel(), atol=1e-3)
        assert_allclose(np.ravel(shown.get("elsewhere", 0)) / 1000 - (1 - expected.sum(-1).ravel()), 0, atol=2e-3)
