import copy
import gc
from pathlib import Path

import pytest
import torch

import mechdx
from tests import tiny

pytest.register_assert_rewrite("tests.contract", "tests.oracle")

SHARED = Path(__file__).parents[2] / "shared" / "data"


@pytest.fixture(scope="session", autouse=True)
def cache_folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MECHDX_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def words():
    return tiny.tokenizer()


@pytest.fixture(scope="session")
def model(words):
    """A tiny Llama, for tests that do not change it."""
    return mechdx.load(tiny.llama(), tokenizer=words)


@pytest.fixture(scope="session", params=tiny.TEXT_MODELS)
def family(request, words):
    """Each tiny text model, loaded, beside a twin that nnsight has never touched."""
    build = tiny.TEXT_MODELS[request.param]
    return mechdx.load(build(), tokenizer=words), build()


@pytest.fixture(scope="session", params=tiny.TEXT_MODELS)
def smooth(request, words):
    """For integrals along a path. A random Qwen3.5 all but jumps wherever a head's normed output passes near zero."""
    changes = {"rms_norm_eps": 0.01} if request.param == "qwen3_5" else {}
    return mechdx.load(tiny.TEXT_MODELS[request.param](**changes), tokenizer=words)


@pytest.fixture(scope="session")
def vlm():
    module, processor = tiny.vlm()
    return mechdx.load(module, tokenizer=processor), *tiny.vlm()


@pytest.fixture(scope="session")
def folder(tmp_path_factory, words):
    """A tiny model saved as a checkpoint."""
    path = tmp_path_factory.mktemp("checkpoint")
    tiny.llama().save_pretrained(path)
    words.save_pretrained(path)
    return path


@pytest.fixture(scope="session")
def result(model):
    return trace(model, [*tiny.CASES, mechdx.Case("the same", corrupted="the same", id="same")])


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("the public data in ../shared/data is absent")
    return SHARED


def trace(model, cases, **options):
    """Random models have effects of any size, so no effect counts as weak unless a test says so."""
    return mechdx.run("causal_trace", model, cases, progress=False, **{"min_effect": 0} | options)


def remember_pictures(smolvlm):
    """Tests show a model the same few pictures dozens of times, and its tower is most of the work."""
    tower, seen = smolvlm.model.vision_model.forward, {}

    def remembering(pixel_values, **others):
        key = pixel_values.numpy().tobytes()
        with torch.no_grad():
            return copy.copy(seen.get(key) or seen.setdefault(key, tower(pixel_values, **others)))

    smolvlm.model.vision_model.forward = remembering


def token(words, text):
    (only,) = words.encode(text, add_special_tokens=False)
    return only


def analyze(key, model, cases, **options):
    weak = {"min_effect": 0} if hasattr(mechdx.registry.analyzers.get(key), "min_effect") else {}
    result = mechdx.run(key, model, cases, progress=False, **weak | options)
    assert result.summary["n_error"] == 0, result.caveats
    return result


def pytest_addoption(parser):
    parser.addoption("--device", default="cuda", help="for tests/test_gpu.py")
    parser.addoption("--dtype", default="bfloat16", help="for its models of full size")


def pytest_collection_finish():
    """Python's collector would otherwise walk all of torch and transformers again every few tests."""
    gc.collect()
    gc.freeze()
