import os
from pathlib import Path

import pytest

from quantmill.config import models
from quantmill.engine import provision
from quantmill.engine.core import Engine
from quantmill.records.results import EngineRequest
from tests import tiny


def pytest_addoption(parser):
    parser.addoption("--engine", metavar="DIR", help="test on this llama.cpp build, in place of the default engine")


@pytest.fixture(scope="session")
def engine(pytestconfig):
    """The default engine comes from the same cache that users' runs have it in."""
    own = pytestconfig.getoption("engine")
    config = models.Engine(path=own and str(Path(own).absolute()))
    request = provision.decide_cuda(EngineRequest(config=config, identity=provision.local_identity(config)))
    return Engine(request, min(4, os.cpu_count()))


@pytest.fixture(scope="session")
def bpe(tmp_path_factory):
    return tiny.bpe_tokenizer(tmp_path_factory.mktemp("bpe"))


@pytest.fixture(scope="session")
def spm(tmp_path_factory):
    return tiny.sentencepiece_tokenizer(tmp_path_factory.mktemp("spm"))


@pytest.fixture(scope="session")
def llama(tmp_path_factory, spm):
    return tiny.model(tmp_path_factory.mktemp("models") / "tiny llama", spm)


@pytest.fixture(scope="session")
def llama_gguf(engine, llama):
    return tiny.convert(engine, llama)


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path
