"""The check that a run reaches its GPUs. The GPU is a stand-in for nvidia-smi, which nothing can compute on."""

import pytest
import torch

from quantmill.config import config_file
from quantmill.errors import QuantmillError
from quantmill.jobs import gpu_check
from quantmill.plan import resolver
from quantmill.plan.graph import Plan
from quantmill.runtimes.llamacpp.engine import Engine
from quantmill.system import locks
from support import machines
from support.project import Project, small_config


@pytest.fixture
def planned(engine, llama, here):
    def planned(cuda=None, **keys):
        own = {"path": str(engine.layout.tools.parent), "cuda": cuda}
        config = config_file.parse(small_config(llama, [{"method": "fp8"}], engine=own, **keys))
        return Plan(config, resolver.resolve(config, here / "lock.json")).manifest

    return planned


def jobs(manifest, *steps):
    found = [spec for spec in manifest.jobs if spec.step in steps]
    assert found
    return found


def stand_in_torch(monkeypatch, folder, cuda, warning=""):
    """The trial imports this torch, which finds no GPU, as the real one does with a driver that is too old."""
    (folder / "torch.py").write_text(f"""if True:
        import types, warnings
        __version__, version = "2.13.0+local", types.SimpleNamespace(cuda={cuda!r})
        cuda = types.SimpleNamespace(is_available=lambda: {warning!r} and warnings.warn({warning!r}))""")
    monkeypatch.setenv("PYTHONPATH", str(folder))


@pytest.mark.parametrize(
    ("built", "card", "driver", "message"),
    [
        ("13.0", "8.0", "12.2", "driver supports only 12.2.*--torch-backend cu126 torch==2.13.0`"),
        ("13.0", "7.0", "13.0", "cards before Turing.*cu126"),
        ("12.6", "12.0", "13.0", "older than the card.*cu130"),
        ("13.0", "12.0", "12.8", "driver supports only 12.8; install an NVIDIA driver"),
        (None, "8.9", "13.1", "built without CUDA.*cu130"),
        ("13.0", "8.9", "13.1", "CUDA unknown error.*modprobe"),
    ],
)
def test_a_torch_that_misses_the_gpu_is_refused_with_its_cure(planned, here, monkeypatch, built, card, driver, message):
    manifest = planned()
    machines.with_gpu(monkeypatch, here, card, driver)
    stand_in_torch(monkeypatch, here, built, "CUDA unknown error")
    with pytest.raises(QuantmillError, match=message):
        gpu_check.check(manifest, jobs(manifest, "parity"))


def test_an_engine_that_misses_the_gpu_is_refused_unless_that_is_waived(planned, engine, here, monkeypatch):
    if engine.gpus:
        pytest.skip("this engine has a GPU")
    manifest, waived = planned(), planned(cuda=False)
    machines.with_gpu(monkeypatch, here)
    with pytest.raises(QuantmillError, match=r"cannot use the GPU \(it finds none\).*GGML_CUDA=ON.*cuda: false"):
        gpu_check.check(manifest, jobs(manifest, "reference_scores"))
    gpu_check.check(waived, jobs(waived, "reference_scores"))
    assert waived.engine == manifest.engine
    monkeypatch.setattr(Engine, "gpus", ["NVIDIA Test"])
    gpu_check.check(manifest, jobs(manifest, "reference_scores"))


def test_vllm_is_refused_before_it_is_installed(planned, here, monkeypatch):
    manifest = planned(vllm=True)
    monkeypatch.setenv("QUANTMILL_CACHE", str(here / "cache"))
    machines.with_gpu(monkeypatch, here, driver="13.0")
    gpu_check.check(manifest, jobs(manifest, "vllm_load"))
    machines.with_gpu(monkeypatch, here, driver="12.8")
    with pytest.raises(QuantmillError, match=r"vLLM .* driver supports only 12\.8"):
        gpu_check.check(manifest, jobs(manifest, "vllm_load"))


def test_each_gpu_job_of_a_cluster_checks_its_own_node(planned, here, monkeypatch):
    (manifest := planned()).save()
    monkeypatch.setenv(locks.NODE_VARIABLE, "1")
    machines.with_gpu(monkeypatch, here, driver="12.2")
    stand_in_torch(monkeypatch, here, "13.0")
    gpu_check.before_job(*jobs(manifest, "convert"))
    with pytest.raises(QuantmillError, match="cu126"):
        gpu_check.before_job(*jobs(manifest, "parity"))
    with pytest.raises(QuantmillError, match="cu126"):
        gpu_check.check_node(manifest)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(QuantmillError, match="shows none on the node"):
        gpu_check.check_node(manifest)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="this torch has a GPU")
def test_a_run_stops_before_its_first_job(llama, tmp_path, monkeypatch):
    machines.with_gpu(monkeypatch, tmp_path)
    project = Project(tmp_path / "project", small_config(llama))
    assert project.run(status=1) == set()
    assert "cannot use the NVIDIA Test" in project.output and 'CUDA_VISIBLE_DEVICES=""' in project.output
