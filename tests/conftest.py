"""Fixtures for every tier. Those with a model import torch when they are first used, and not before."""

import gc
import sys
import warnings

import pytest

import mechdx
from mechdx import cli, read_cases
from tests.support.helpers import trace
from tests.support.paths import SHARED

pytest.register_assert_rewrite("tests.support.contract", "tests.support.oracle")

TEXT_MODELS = ["llama", "qwen3_5", *(pytest.param(name, marks=pytest.mark.thorough) for name in ("gpt2", "mistral"))]


@pytest.fixture(scope="session", autouse=True)
def cache_folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MECHDX_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def words():
    from tests.support import tiny

    return tiny.tokenizer()


@pytest.fixture(scope="session")
def model(words):
    """A tiny Llama, for tests that do not change it."""
    from tests.support import tiny

    return mechdx.load(tiny.llama(), tokenizer=words)


@pytest.fixture(scope="session", params=TEXT_MODELS)
def family(request, words):
    """Each tiny text model, loaded, beside a twin that nnsight has never touched."""
    from tests.support import tiny

    build = tiny.TEXT_MODELS[request.param]
    return mechdx.load(build(), tokenizer=words), build()


@pytest.fixture(scope="session")
def mixture(words):
    """A tiny mixture of experts, loaded, beside a twin that nnsight has never touched."""
    from tests.support import tiny

    return mechdx.load(tiny.mixtral(), tokenizer=words), tiny.mixtral()


@pytest.fixture(scope="session", params=TEXT_MODELS)
def smooth(request, words):
    """For integrals along a path. A random Qwen3.5 all but jumps wherever a head's normed output passes near zero."""
    from tests.support import tiny

    changes = {"rms_norm_eps": 0.01} if request.param == "qwen3_5" else {}
    return mechdx.load(tiny.TEXT_MODELS[request.param](**changes), tokenizer=words)


@pytest.fixture(scope="session")
def vlm():
    from tests.support import tiny

    module, processor = tiny.vlm()
    return mechdx.load(module, tokenizer=processor), *tiny.vlm()


@pytest.fixture(scope="session")
def folder(tmp_path_factory, words):
    """A tiny model saved as a checkpoint."""
    from tests.support import tiny

    path = tmp_path_factory.mktemp("checkpoint")
    tiny.llama().save_pretrained(path)
    words.save_pretrained(path)
    return path


@pytest.fixture(scope="session")
def result(model):
    from tests.support import tiny

    return trace(model, [*tiny.CASES, mechdx.Case("the same", corrupted="the same", id="same")])


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("the public data in ../shared/data is absent")
    return SHARED


def pytest_addoption(parser):
    parser.addoption("--device", default="cuda", help="for tests/gpu/test_gpu.py")
    parser.addoption("--dtype", default="bfloat16", help="for its models of full size")


def pytest_collection_finish():
    """Python's collector would otherwise walk all of torch and transformers again every few tests."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def read(tmp_path):
    def from_content(content, **options):
        path = tmp_path / "cases.txt"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_cases(path, **options)

    return from_content


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["mechdx", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop, warnings.catch_warnings(action="ignore"):
            cli.main()
        return stop.value.code, *capsys.readouterr()

    return run
