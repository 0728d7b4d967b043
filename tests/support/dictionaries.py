"""Dictionaries for tests: small ones that need no SAELens, and one that SAELens has trained briefly on a real model."""

import tempfile
from pathlib import Path

import torch

import mechdx
from mechdx.engine.dictionaries.coder import Coder, Convention
from mechdx.engine.dictionaries.dictionary import Dictionary
from mechdx.engine.dictionaries.hook_names import hook_site
from mechdx.engine.dictionaries.placement import _in_model
from mechdx.engine.model_sites import site_shape

CACHE = Path(tempfile.gettempdir(), "mechdx-test-dictionaries")


class TopK(Coder):
    """features = the `k` largest of relu((x - b_in) W_enc), and output = features W_dec + b_dec."""

    def __init__(self, W_enc, W_dec, b_in, b_dec, k):
        super().__init__()
        for name, weight in {"W_enc": W_enc, "directions": W_dec, "b_in": b_in, "b_dec": b_dec}.items():
            self.register_buffer(name, weight.clone())
        self.d_in = len(W_enc)
        self.settings = self.k = k

    def encode(self, x):
        top = ((x - self.b_in) @ self.W_enc).topk(self.k)
        return x.new_zeros(*x.shape[:-1], len(self.directions)).scatter(-1, top.indices, top.values.relu())

    def reconstruct(self, x, features):
        return features @ self.directions + self.b_dec


def random_dictionary(model, site, output_site=None, n_features=48, k=6, seed=0):
    """It fits nothing, so use `Splice(dictionary, check=False)`. `.coder` has the weights, for plain hooks."""
    reads, writes = hook_site(site), hook_site(output_site or site)
    d_in, d_out = (torch.Size(site_shape(model, _in_model(model, one))).numel() for one in (reads, writes))
    generator = torch.Generator().manual_seed(seed)
    shapes = [(d_in, n_features), (n_features, d_out), (d_in,), (d_out,)]
    weights = [torch.randn(shape, generator=generator) / d_in**0.5 for shape in shapes]
    return Dictionary(TopK(*weights, k), Convention(reads, writes))


def fitted_dictionary(model, site, k=12, centred=False, **convention):
    """A tiny model's principal components at a site, with both signs. It passes the check of its fit."""
    ids = torch.randint(2, 300, (16, 48), generator=torch.Generator().manual_seed(0))
    x = mechdx.patch(model).cache(ids.tolist(), site)[site][:, 1:].flatten(2).flatten(0, 1).float()
    x = x - x.mean(-1, keepdim=True) if centred else x
    _, _, axes = torch.linalg.svd(x - x.mean(0), full_matrices=False)
    both = torch.cat([axes, -axes])
    coder = TopK(both.T, both, x.mean(0), x.mean(0), k)
    return Dictionary(coder, Convention(hook_site(site), hook_site(site), **convention))


def spliced(model, site, output_site=None, **options):
    """Return the model with a random dictionary spliced in, and the dictionary."""
    dictionary = random_dictionary(model, site, output_site, **options)
    return model.edited(mechdx.Splice(dictionary, check=False)), dictionary


def own_samples(name, n_rows=256, length=64):
    """Return token ids that a real model has written after its start token. They are kept on disk."""
    import transformers as tf

    path = CACHE / f"{name.replace('/', '--')}-{n_rows}x{length}.pt"
    if not path.exists():
        module = tf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        start = torch.full((64, 1), module.config.bos_token_id)
        options = {"do_sample": True, "top_k": 200, "min_new_tokens": length, "max_new_tokens": length}
        torch.manual_seed(0)
        parts = [module.generate(start, attention_mask=start * 0 + 1, **options) for _ in range(n_rows // 64)]
        CACHE.mkdir(exist_ok=True)
        torch.save(torch.cat(parts), path)
    return torch.load(path, weights_only=True)


def train(x, hook_name, folder, n_features=2048, k=32, steps=300, **metadata):
    """Train a top-k autoencoder with SAELens on vectors [token, d], and save it."""
    import sae_lens
    from sae_lens.config import SAETrainerConfig
    from sae_lens.saes.sae import SAEMetadata
    from sae_lens.training.sae_trainer import SAETrainer

    torch.manual_seed(0)
    config = sae_lens.TopKTrainingSAEConfig(
        d_in=x.shape[1],
        d_sae=n_features,
        k=k,
        normalize_activations="expected_average_only_in",
        metadata=SAEMetadata(hook_name=hook_name, **metadata),
    )
    batches = iter(lambda: x[torch.randint(len(x), (256,))], None)
    settings = SAETrainerConfig(256 * steps, 256, lr=2e-3, lr_end=2e-3, n_batches_for_norm_estimate=10)
    SAETrainer(settings, sae_lens.TopKTrainingSAE(config), batches).fit().save_inference_model(folder)
    return folder


def trained_folder(name="EleutherAI/pythia-70m", layer=3, centred=False):
    """Return the folder of an autoencoder of `resid_post`, trained on a real model's own samples. It is kept on disk.

    Its configuration does not say whether it is `centred`.
    """
    import transformers as tf

    folder = CACHE / f"{name.replace('/', '--')}-{layer}{'-centred' * centred}"
    if (folder / "cfg.json").exists():
        return folder
    decoder = tf.AutoModel.from_pretrained(name, dtype=torch.float32)
    with torch.no_grad():
        runs = (decoder(rows, output_hidden_states=True) for rows in own_samples(name).split(32))
        x = torch.cat([run.hidden_states[layer + 1][:, 1:].flatten(0, 1) for run in runs])
    x = x[x.norm(dim=-1) < 5 * x.norm(dim=-1).median()]
    x = x - x.mean(-1, keepdim=True) if centred else x
    return train(x, f"blocks.{layer}.hook_resid_post", folder, model_name=name, prepend_bos=True)
