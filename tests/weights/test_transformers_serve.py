"""SmolLM2 behind `transformers serve`, which has no log-probabilities."""

import sys
from pathlib import Path

import numpy as np
import pytest

import mechdx
from mechdx import Capability, Case, MechdxError
from tests.support.servers import SMOL, TEXT_ANALYZERS, assert_runs, serving

pytestmark = [pytest.mark.weights, pytest.mark.slow]


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    command = [Path(sys.executable).with_name("transformers"), "serve", SMOL, "--device", "cpu", "--dtype", "float32"]
    with serving(command, tmp_path_factory.mktemp("serve") / "log") as url:
        yield url


def load(url, **options):
    return mechdx.load(f"openai:{SMOL}", base_url=url, cache=True, **options)


@pytest.fixture(scope="module")
def sampling(url):
    model = load(url, extra_body={"generation_config": '{"do_sample": true}'})
    assert model.lacks(Capability.LOGPROBS)
    return model


def test_replies(url):
    (whole,), (cut,) = (load(url).replies(["Capital of France?"], max_new_tokens=n)[0] for n in (20, 2))
    assert (whole.text, whole.outcome, whole.notes) == ("The capital of France is Paris.", "complete", [])
    assert (cut.text, cut.outcome, cut.usage["reply_tokens"]) == ("The capital", "truncated", 2)


def test_it_samples_only_when_told_to(url, sampling):
    for model, varied in ((load(url), False), (sampling, True)):
        (replies,) = model.replies(["Say a word."], n=3, temperature=5, max_new_tokens=3)
        assert (len({reply.text for reply in replies}) > 1) == varied


@pytest.mark.slow
def test_what_it_lacks_is_said(url):
    with pytest.raises(MechdxError, match=r"needs log-probabilities.*sent none"):
        mechdx.run("logprob_entropy", load(url), ["Hello"], max_new_tokens=2, progress=False)
    with pytest.raises(MechdxError, match="ignores image"):
        load(url).replies([Case("What is this?", image=np.zeros((8, 8, 3), np.uint8))], max_new_tokens=2)
    with pytest.raises(MechdxError, match="does not know this model"):
        mechdx.load("openai:other", base_url=url).replies(["Hello"])


@pytest.mark.slow
@pytest.mark.parametrize("analyzer", TEXT_ANALYZERS, ids=lambda analyzer: analyzer.key)
def test_analyzers(analyzer, sampling):
    if Capability.LOGPROBS in analyzer.requires:
        assert "lacks: it was asked for them, and sent none" in analyzer.why_not(sampling)
    else:
        assert_runs(analyzer, sampling, n_cases=1, max_new_tokens=4)
