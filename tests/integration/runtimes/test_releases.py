"""Prebuilt releases, from a stand-in for GitHub. With a recent `--engine`, the archive holds that very build."""

import ctypes.util
import shutil

import pytest

from quantmill.config import config_file
from quantmill.errors import QuantmillError
from quantmill.jobs.sizes import Sizer
from quantmill.plan import resolver
from quantmill.plan.graph import Plan
from quantmill.records import lock
from quantmill.runtimes.llamacpp import archives, layout, provision
from quantmill.runtimes.llamacpp.engine import Engine
from quantmill.runtimes.llamacpp.runtime import open_runtime
from quantmill.system import devices, locks
from support import machines, standin_github
from support.project import source_tree
from support.standin_github import NIGHTLY, STABLE


def small_archive(engine, folder, **scripts):
    """Pack scripts that start an engine's programs. Its library is there by name only."""
    starters = {tool: f'exec "{engine.layout.tools / tool}" "$@"' for tool in layout.TOOLS}
    starters |= {"libllama.so": "", "libllama.dylib": ""} | scripts
    paths = [machines.program(folder / "packed" / name, script) for name, script in starters.items()]
    return standin_github.pack(paths, f"llama-{NIGHTLY}", folder / "small.tar.gz")


@pytest.fixture
def hub(engine, here, monkeypatch):
    monkeypatch.setenv("QUANTMILL_CACHE", str(here / "the cache"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    machines.linux(monkeypatch)
    hub = standin_github.GitHub(here, source_tree(engine, here / "tree"), small_archive(engine, here))
    with standin_github.serve(hub) as variables:
        monkeypatch.setenv(*variables.popitem())
        yield hub


@pytest.fixture
def planned(llama, here):
    def planned(update=False, **engine):
        config = config_file.parse({"models": [str(llama)], "engine": engine})
        return Plan(config, resolver.resolve(config, here / "lock.json", update=update)).manifest.engine

    return planned


def test_a_packed_build_scores_as_the_build_does(engine, llama_gguf, planned, here, monkeypatch):
    if (engine.layout.tools.parent / "conda-meta").exists():
        pytest.skip("the packaged engine is not laid out as a release is")
    monkeypatch.setenv("QUANTMILL_CACHE", str(here / "the cache"))
    hub = standin_github.release_of(engine.layout, here)
    with standin_github.serve(hub) as variables:
        monkeypatch.setenv(*variables.popitem())
        fetched = Engine(provision.decide_cuda(planned(release="latest", cuda=False)), 2)
    assert (fetched.info.origin, fetched.version, fetched.info.commit) == ("release", STABLE, hub.commit)
    assert fetched.layout.library.is_relative_to(here)
    with open_runtime(engine, llama_gguf, length=8) as own, open_runtime(fetched, llama_gguf, length=8) as other:
        assert (next(own.logits([1, 5, 9])) == next(other.logits([1, 5, 9]))).all()


def test_the_stable_release_is_pinned_and_downloaded_once(hub, planned, here):
    request = planned(release="auto")
    pins = lock.read(here / "lock.json")
    assert pins.engines == {"llama.cpp@auto": hub.commit} and pins.releases == {"llama.cpp@auto": request.release}
    assert (request.release.tag, request.release.nightly, len(request.release.archives)) == (STABLE, NIGHTLY, 12)
    assert planned(release=STABLE) == request

    hub.latest = "b101"
    standin_github.git_in(hub.tree, "tag", "b101")
    assert planned(release="auto") == request
    assert "Q4_K_M" in Sizer(request).engine.types()
    found, provenance = provision.provide(provision.decide_cuda(request), 1)
    assert provenance.origin == "release" and found.converter.is_file() and not (here / "builds").exists()
    assert hub.downloads == [f"llama-{NIGHTLY}-bin-ubuntu-x64.tar.gz"]
    assert planned(update=True, release="auto").release.tag == "b101"
    with pytest.raises(QuantmillError, match=r"has no release v9\.9\.9"):
        planned(release="v9.9.9")


def test_an_archive_with_another_digest_is_not_unpacked(hub, planned, here):
    request = provision.decide_cuda(planned(release="latest"))
    hub.releases[NIGHTLY][f"llama-{NIGHTLY}-bin-ubuntu-x64.tar.gz"] += b"\0"
    with pytest.raises(QuantmillError, match="has the SHA-256"):
        provision.provide(request, 1)
    assert not provision.is_ready(request) and not list((here / "the cache").rglob("llama-*"))


def test_without_github_only_an_unnamed_engine_becomes_the_packaged_one(hub, planned, capsys):
    hub.status = 403
    with pytest.raises(QuantmillError, match=r"GitHub cannot be reached \(HTTP status 403\).*--engine packaged"):
        planned(release="latest")
    assert planned(release="auto") == planned()
    (line,) = capsys.readouterr().err.splitlines()
    assert "GitHub cannot be reached" in line and "packaged" in line

    hub.status = None
    assert planned(release="auto") == planned() and not capsys.readouterr().err
    assert planned(update=True, release="auto").release.tag == STABLE
    hub.status = 503
    with pytest.raises(QuantmillError, match="GitHub cannot be reached"):
        planned(update=True, release="auto")


def test_where_the_archive_does_not_start_its_commit_is_built(hub, planned, engine, here, capsys):
    broken = {"llama-imatrix": "echo 'error while loading shared libraries: libssl.so.3' >&2; exit 127"}
    hub.releases[NIGHTLY] = dict.fromkeys(hub.releases[NIGHTLY], small_archive(engine, here, **broken))
    request = planned(release="latest", cuda=False)
    with pytest.raises(QuantmillError, match=r"libssl\.so\.3.*run the same command again"):
        provision.fetch_for_nodes(request, gpus=False)
    assert provision.nodes_must_build(request, gpu=False)
    built = Engine(request, 1)
    assert (built.info.origin, built.version, built.info.commit) == ("git", STABLE, hub.commit)
    assert "libssl.so.3" in capsys.readouterr().err and (here / "builds").read_text() == "native=ON cuda=OFF\n"


def test_a_cpu_backend_that_does_not_load_is_noticed(hub, planned, engine, here):
    archive = small_archive(engine, here, **{"libggml-cpu-x64.so": ""})
    hub.releases[NIGHTLY] = dict.fromkeys(hub.releases[NIGHTLY], archive)
    assert provision.compiles(planned(release="latest", cuda=False), fetch=True)


def test_unlike_nodes_share_one_archive_and_need_no_network(hub, planned, here, monkeypatch):
    request = planned(release="latest")
    provision.fetch_for_nodes(request, gpus=True)
    assert not provision.nodes_must_build(request, gpu=True)
    hub.status, found = 503, set()
    monkeypatch.setenv(locks.NODE_VARIABLE, "1")
    for card in ("7.0", "9.0"):
        machines.with_gpu(monkeypatch, here, card)
        monkeypatch.setattr(devices, "cpu_flags", lambda card=card: [card])
        found.add(provision.provide(provision.for_node(request), 1)[0].tools)
    assert len(found) == 1 and (found.pop() / "libcudart.so.12").exists()


def test_unlike_nodes_share_one_build(hub, planned, here, monkeypatch):
    machines.linux(monkeypatch, glibc="2.28")
    monkeypatch.setenv("CXX", shutil.which("true"))
    request = planned(release="latest")
    provision.fetch_for_nodes(request, gpus=False)
    hub.status = 503
    monkeypatch.setenv(locks.NODE_VARIABLE, "1")
    for flags in (["avx2"], ["avx512f"]):
        monkeypatch.setattr(devices, "cpu_flags", lambda flags=flags: flags)
        provision.provide(provision.for_node(request), 1)
    assert (here / "builds").read_text() == "native=OFF cuda=OFF\n" and not hub.downloads
    assert not provision.nodes_must_build(request, gpu=False)


def test_each_machine_gets_the_archive_that_runs_on_it(hub, planned, here, monkeypatch):
    def chosen(processor, glibc, *gpu):
        machines.linux(monkeypatch, processor, glibc)
        if gpu:
            machines.with_gpu(monkeypatch, here, *gpu)
        archive = archives.choose(release, "cuda" if gpu else None)
        return archives.obstacle(archive) or archive.name.removeprefix(f"llama-{NIGHTLY}-bin-")

    release = planned(release="latest").release
    assert chosen("aarch64", "2.39") == "ubuntu-arm64.tar.gz"
    assert "needs glibc 2.34" in chosen("x86_64", "2.28") and "has none" in chosen("ppc64le", "2.39")
    assert chosen("x86_64", "2.39", "7.0", "13.0") == "ubuntu-cuda-12.8-x64.tar.gz"
    assert chosen("x86_64", "2.39", "8.9", "12.2") == "ubuntu-cuda-12.8-x64.tar.gz"
    assert "needs a driver for CUDA 12.8" in chosen("x86_64", "2.39", "8.0", "12.2")
    assert "needs glibc 2.38" in chosen("x86_64", "2.35", "8.9", "13.0")
    assert chosen("aarch64", "2.39", "12.1", "13.0") == "ubuntu-cuda-13.5-arm64.tar.gz"


def test_an_amd_card_gets_rocm_if_that_version_is_installed_and_else_vulkan(hub, planned, here, monkeypatch):
    def backend(rocm, **settings):
        (here / ".info/version").write_text(rocm)
        return provision.decide_cuda(planned(release="latest", **settings)).config.backend

    (here / ".info").mkdir()
    monkeypatch.setenv("ROCM_PATH", str(here))
    monkeypatch.setattr(devices, "other_gpu_makers", lambda: {"AMD"})
    monkeypatch.setattr(ctypes.util, "find_library", lambda name: f"lib{name}.so.1")
    assert [backend("10.0.1-20"), backend("7.2.0"), backend("10.0.1", cuda=False)] == ["rocm", "vulkan", None]


def test_a_mac_sizes_files_with_its_own_archive(hub, planned, monkeypatch):
    request = planned(release="latest")
    machines.mac(monkeypatch)
    sizer = Sizer(request)
    assert sizer.engine.layout.library.name == "libllama.dylib"
    assert hub.downloads == [f"llama-{NIGHTLY}-bin-macos-arm64.tar.gz"]
