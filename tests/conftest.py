import gc
import json
import os
from contextlib import nullcontext

import hypothesis
import pytest

from quantmill.jobs.sizes import Sizer
from quantmill.runtimes.llamacpp.library import open_library
from support import standin_github, standin_vllm, strict_device, tiny, warm
from support.project import engine_for, request_for

os.environ["SLURM_CONF"] = os.devnull  # No test is to reach a cluster that this machine belongs to.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Otherwise each job would compile the package again.
warm.use_for_converter()

# Every run draws the same examples, and none fails for being slow.
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=[hypothesis.HealthCheck.too_slow]
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--engine", metavar="DIR", help="test on this llama.cpp build, in place of the default engine")
    parser.addoption("--vllm", metavar="DIR", help="test on the vLLM of this environment, in place of a stand-in")


def pytest_collection_finish():
    gc.freeze()  # The garbage collector would otherwise visit all of torch and transformers again and again.


@pytest.fixture(scope="session", autouse=True)
def without_github():
    """No test is to reach GitHub, so a new project gets the packaged engine."""
    with standin_github.unreachable() as variables:
        os.environ.update(variables)
        yield


@pytest.fixture(autouse=True)
def device_usage(request):
    """Attach the strict device for a test whose `device` names it, and yield what it has done."""
    device = getattr(getattr(request.node, "callspec", None), "params", {}).get("device")
    with strict_device.attached() if device == strict_device.NAME else nullcontext() as usage:
        yield usage


@pytest.fixture(scope="session")
def engine(pytestconfig):
    """Return the engine under test. The default one comes from the same cache that users' runs keep it in."""
    return engine_for(path=pytestconfig.getoption("engine"))


@pytest.fixture(scope="session")
def vllm_path(pytestconfig, tmp_path_factory):
    return pytestconfig.getoption("vllm") or str(standin_vllm.environment(tmp_path_factory.mktemp("vllm") / "env"))


@pytest.fixture(scope="session")
def library(engine):
    with open_library(engine.layout) as opened:
        yield opened


@pytest.fixture(scope="session")
def sizer(pytestconfig):
    return Sizer(request_for(path=path) if (path := pytestconfig.getoption("engine")) else None)


@pytest.fixture(scope="session")
def outline_of(sizer, tmp_path_factory):
    def outline_of(config):
        (path := tmp_path_factory.mktemp("config") / "config.json").write_text(json.dumps(config))
        return sizer.from_config(path)

    return outline_of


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
