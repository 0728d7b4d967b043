"""Dictionaries that SAELens has trained briefly on Pythia-70m. Training takes minutes, once."""

import pytest
import torch

import mechdx
from mechdx import MechdxError, Splice
from tests.support import dictionaries
from tests.support.helpers import token, trace

pytestmark = [pytest.mark.weights, pytest.mark.slow]

NAME = "EleutherAI/pythia-70m"
CASE = mechdx.Case("<|endoftext|>The keys to the cabinet", "are", "is", "<|endoftext|>The key to the cabinet")


@pytest.fixture(scope="module")
def pythia():
    return mechdx.load(NAME, dtype="float32")


@torch.no_grad()
def test_features_and_patches_are_those_of_saelens_and_a_hook(pythia):
    import sae_lens
    import transformers as tf

    folder = dictionaries.trained_folder()
    sae, twin = sae_lens.SAE.load_from_disk(folder), tf.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    words = pythia.encoder.tokenizer
    clean, corrupted = (torch.tensor([words.encode(text)]) for text in (CASE.prompt, CASE.corrupted))
    features = sae.encode(twin(clean, output_hidden_states=True).hidden_states[4])
    spliced = pythia.edited(Splice(mechdx.load_dictionary(folder)))
    cached = mechdx.patch(spliced).cache(CASE, "features.3", "logits")
    print("largest difference of features:", float((cached["features.3"] - features).abs().max()))
    torch.testing.assert_close(cached["features.3"], features, atol=1e-4, rtol=0)
    assert torch.equal(cached["logits"], mechdx.patch(pythia).cache(CASE, "logits")["logits"])

    result = trace(spliced, [CASE], component="features")
    for feature in abs(result.arrays["recovery"][0]).values.argsort()[-3:]:

        def patch(_, __, x, feature=feature):
            patched = sae.encode(x)
            patched[..., feature] = features[..., feature]
            return sae.decode(patched) + (x - sae(x))

        with twin.gpt_neox.layers[3].register_forward_hook(patch):
            logits = twin(corrupted).logits[0, -1]
        margin = float(logits[token(words, " are")] - logits[token(words, " is")])
        # Pythia's logits are near 1,000, where float32 has steps of 1e-4.
        assert result.arrays["patched"][0, 0, feature] == pytest.approx(margin, abs=2e-3)
        assert abs(margin - result.arrays["corrupted"][0]) > 0.05


@pytest.mark.parametrize("site", ["resid_post.2", "resid_post.4"])
def test_a_wrong_layer_is_caught(pythia, site):
    with pytest.raises(MechdxError, match=r"wrong layer: at resid_post\.3"):
        pythia.edited(Splice(mechdx.load_dictionary(dictionaries.trained_folder(), site=site)))


def test_missing_centring_is_caught(pythia):
    folder = dictionaries.trained_folder(centred=True)
    with pytest.raises(MechdxError, match="missing centring"):
        pythia.edited(Splice(mechdx.load_dictionary(folder)))
    pythia.edited(Splice(mechdx.load_dictionary(folder, centre=True)))
