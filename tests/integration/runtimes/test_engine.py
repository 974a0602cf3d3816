import os
import re
import shutil

import gguf
import numpy as np
import pytest

from quantmill.config import config_file, matrix
from quantmill.config.engine import EngineSettings
from quantmill.corpus.windows import Window
from quantmill.errors import QuantmillError
from quantmill.evaluate import verify
from quantmill.methods import stock
from quantmill.model import tokenizer
from quantmill.plan import resolver
from quantmill.records.results import EngineRequest
from quantmill.runtimes.llamacpp import conda, git, layout, provision, toolchain, tools
from quantmill.runtimes.llamacpp.c_headers import Headers
from quantmill.runtimes.llamacpp.engine import Offload
from quantmill.runtimes.llamacpp.runtime import open_runtime
from quantmill.runtimes.runtime import TokenRun
from quantmill.system import devices
from support import tiny
from support.project import engine_for, mirror_engine, replace, source_tree
from support.standin_github import git_in


def test_the_default_engine_describes_itself(engine, pytestconfig):
    if pytestconfig.getoption("engine"):
        pytest.skip("another engine was named")
    assert set(engine.types()) == set(matrix.PINNED_TYPES)
    assert re.fullmatch(r"b\d{4}", engine.info.commit) and engine.info.origin == "conda"
    assert "SSE3" in engine.info.cpu_features
    assert ("AVX2" in engine.info.missing_cpu_features) == ("avx2" in devices.cpu_flags())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("uint32_t n_seq_max;", "uint32_t n_seq_max; uint32_t one_more;", "does not describe"),
        ("uint32_t n_seq_max;", "uint32_t n_seq_max; novel_t one_more;", "cannot verify the type `novel_t`"),
        ("llama_backend_init", "llama_backend_start", "cannot verify the function llama_backend_init"),
    ],
)
def test_headers_of_another_build_are_refused(engine, tmp_path, old, new, message):
    header = mirror_engine(engine, tmp_path) / "include/llama.h"
    replace(header, header.read_text().replace(old, new))
    with pytest.raises(QuantmillError, match=message):
        _ = engine_for(path=str(tmp_path)).info


def test_a_build_that_lacks_a_part_is_refused(engine, tmp_path):
    (mirror_engine(engine, tmp_path) / "bin" / layout.CONVERTER).unlink()
    with pytest.raises(QuantmillError, match=r"name one with engine\.converter"):
        engine_for(path=str(tmp_path))
    assert engine_for(path=str(tmp_path), converter=str(engine.layout.converter)).info.origin == "path"


@pytest.mark.parametrize(
    ("banner", "commit"),
    [
        ("version: 9222 (9a532ae4b)", "9a532ae4b"),
        ("version: 1.0.0-dev (build 12, commit 0123abc)", "0123abc"),
        ("version: 1.0.0-dev (build 0, commit unknown)", None),
    ],
)
def test_an_own_build_is_known_by_the_commit_compiled_into_it(engine, tmp_path, banner, commit):
    (mirror_engine(engine, tmp_path) / "conda-meta").unlink()
    replace(tmp_path / "bin/llama-imatrix", f"#!/bin/sh\necho '{banner}' >&2")
    assert engine_for(path=str(tmp_path)).info.commit == commit


@pytest.fixture
def tree(engine, tmp_path, monkeypatch):
    monkeypatch.setenv("QUANTMILL_CACHE", str(tmp_path / "the cache"))
    source = source_tree(engine, tmp_path / "llama source")
    (source / layout.CONVERTER).write_text("# this tree's own")
    return source


def test_a_source_tree_is_built_once_and_again_when_edited(tree):
    built = engine_for(source=str(tree), cuda=False)
    assert "Q4_K_M" in built.types() and built.layout.converter.read_text() == "# this tree's own"
    assert engine_for(source=str(tree), cuda=False).layout == built.layout
    assert (tree.parent / "builds").read_text() == "native=ON cuda=OFF\n"
    (tree / layout.CONVERTER).write_text("# edited")
    assert engine_for(source=str(tree), cuda=False).layout.converter.read_text() == "# edited"


def test_a_visible_gpu_selects_a_cuda_build(tree, monkeypatch):
    monkeypatch.setattr(devices, "visible_gpus", lambda: ["a GPU"])
    request = provision.decide_cuda(EngineRequest(config=EngineSettings(source=str(tree)), identity="x"))
    monkeypatch.setenv("CUDACXX", shutil.which("true"))
    provision.provide(request, 1)
    assert (tree.parent / "builds").read_text() == "native=ON cuda=ON\n"


def test_a_cuda_build_without_a_gpu_is_made_for_any_card(tree, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("CUDACXX", shutil.which("true"))
    engine_for(source=str(tree), cuda=True)
    assert (tree.parent / "builds").read_text() == "native=ON cuda=ON75-virtual;80-virtual\n"


def test_a_git_ref_is_built_at_its_commit(tree):
    for words in (["init"], ["add", "."], ["commit", "-m", "one"], ["tag", "-a", "b1", "-m", "b1"]):
        git_in(tree, *words)
    tagged = git_in(tree, "rev-parse", "HEAD")
    (tree / layout.CONVERTER).write_text("# later")
    assert git.head(tree) == f"{tagged}-dirty"
    git_in(tree, "commit", "-am", "two")

    built = engine_for(git.resolve(str(tree), "b1"), git=str(tree), ref="b1", cuda=False)
    assert built.info.commit == tagged and built.layout.converter.read_text() == "# this tree's own"
    with pytest.raises(QuantmillError, match='no tag or branch "b2"'):
        git.resolve(str(tree), "b2")


def test_latest_is_a_release_and_no_nightly_build(tree, tmp_path):
    git_in(tree, "init")
    commits = {}
    for tag in ("v1.9.0", "b100", "v1.10.0", "v1.11.0-rc1", "b101"):
        git_in(tree, "commit", "--allow-empty", "-m", tag)
        git_in(tree, "tag", "-a", tag, "-m", tag)
        commits[tag] = git_in(tree, "rev-parse", "HEAD")
    assert git.resolve(str(tree), "latest") == commits["v1.10.0"]
    git.checkout(str(tree), commits["v1.10.0"], tmp_path / "checkout")
    assert git.release(tmp_path / "checkout") == "v1.10.0"


def test_latest_is_the_highest_release_and_stays_pinned_until_it_is_updated(tree, llama, tmp_path):
    def release(tag):
        git_in(tree, "commit", "--allow-empty", "-m", tag)
        git_in(tree, "tag", "-a", tag, "-m", tag)
        return git_in(tree, "rev-parse", "HEAD")

    def pinned(**how):
        config = config_file.parse({"models": [str(llama)], "engine": {"git": str(tree), "ref": "latest"}})
        return resolver.resolve(config, tmp_path / "lock.json", **how).engine

    git_in(tree, "init")
    git_in(tree, "add", ".")
    release("bugfix")
    with pytest.raises(QuantmillError, match="has no release tag"):
        pinned()
    newest, _, _ = map(release, ("b10000", "b9999", "b20000-test"))
    assert pinned() == newest
    newer = release("b10001")
    assert pinned() == newest and pinned(update=True) == newer == pinned()
    assert engine_for(newest, git=str(tree), ref="latest", cuda=False).version == "b10000"


def test_only_the_tools_that_a_machine_lacks_are_installed(tmp_path, monkeypatch):
    def have(name, script=""):
        (tmp_path / name).touch()
        replace(tmp_path / name, f"#!/bin/sh\n{script}")

    def create(prefix, _channels, specs, *, cuda):
        installed.append(" ".join(specs))
        prefix.mkdir()

    installed = []
    monkeypatch.setattr(conda, "create", create)
    monkeypatch.setattr(os, "environ", {"PATH": str(tmp_path), "QUANTMILL_CACHE": str(tmp_path / "cache")})
    monkeypatch.setattr(toolchain, "_nvcc", lambda: None)
    assert toolchain.provide(cuda=False) == toolchain.provide(cuda=False) and toolchain.git().endswith("/bin/git")
    assert len(installed) == 2 and all(name in installed[0] for name in ("gxx", "sysroot_linux", "cmake", "ninja"))
    have("make")
    have("c++", "exit 1")
    have("cmake", "echo cmake version 3.9.6")
    assert toolchain.lacking(cuda=False) == ["compiler", "cmake"]
    have("c++")
    have("cmake", "echo cmake version 4.0.1")
    assert toolchain.provide(cuda=False).options == {} and len(installed) == 2
    assert toolchain.provide(cuda=True).options["CMAKE_CUDA_COMPILER"].startswith(str(tmp_path / "cache"))
    assert "cuda-nvcc" in installed[2] and "gxx" in installed[2] and "cmake" not in installed[2]


def test_a_partial_offload_is_passed_on_in_each_tools_spelling():
    pattern = r"blk\.7\.ffn_(up|down)_exps"
    offload = Offload.parse(f'-c 512 -ngl 20 -ts 12,8 -ot "{pattern}=CPU,x=CUDA1"\n')
    assert offload.partial and not Offload.parse("-c 512 -ngl -1\n").partial
    assert offload.arguments() == ["-ngl", "20", "-ts", "12,8", "-ot", f"{pattern}=CPU,x=CUDA1"]
    assert offload.arguments(bench=True) == ["-ngl", "20", "-ts", "12/8", "-ot", f"{pattern}=CPU;x=CUDA1"]


def test_an_abort_in_the_library_becomes_a_message(engine, llama_gguf):
    with pytest.raises(QuantmillError, match=r"libllama crashed.*GGML_ASSERT"):  # noqa: SIM117
        with open_runtime(engine, llama_gguf, length=1024) as runtime:
            runtime.library.call("drop", 1000)  # There is no such sequence.


def test_a_batch_goes_through_llama_process_where_the_engine_has_it(engine, llama_gguf, tmp_path):
    def logits_without(function):
        header = mirror_engine(engine, tmp_path / function) / "include/llama.h"
        replace(header, header.read_text().replace(f" {function}(", " removed("))
        with open_runtime(engine_for(path=str(tmp_path / function)), llama_gguf, length=64, sequences=2) as runtime:
            return np.concatenate(list(runtime.feed([TokenRun(1, [1, 5, 9, 7], 2), TokenRun(0, [1, 8], 1)])))

    if not Headers(engine.layout.headers).declares("llama_process"):
        pytest.skip("this engine is older than llama_process")
    assert np.array_equal(logits_without("llama_decode"), logits_without("llama_process"))


def test_the_trial_computation_runs_on_a_real_backend(library):
    assert library.call("compute", True) == [42.0]


def test_a_damaged_file_does_not_pass_verification(engine, llama_gguf, tmp_path):
    copy = shutil.copy(llama_gguf, tmp_path / "damaged.gguf")
    reader = gguf.GGUFReader(copy, "r+")
    next(tensor for tensor in reader.tensors if tensor.name == "blk.1.ffn_norm.weight").data[3] = np.nan
    reader.data.flush()
    with pytest.raises(QuantmillError, match=r"blk\.1\.ffn_norm\.weight"):
        verify.read_back(engine, copy, "BF16")
    copy.write_bytes(llama_gguf.read_bytes()[:-1000])
    with pytest.raises(QuantmillError, match="cannot load the file"):
        verify.read_back(engine, copy, "BF16")


def test_stock_files_are_described_as_they_are(engine, spm, tmp_path, caplog):
    source = tiny.model(tmp_path / "odd", spm, intermediate_size=288)
    reference, encoder = tiny.convert(engine, source), tokenizer.load(tiny.pinned(source), "odd")
    text = encoder.text(tiny.prose(0, 100))
    for count in (1, 5):
        cut = [text[start * 63 :][:63] for start in range(count)]
        windows = [Window(source=0, text=encoder.decode(tokens), tokens=[1, *tokens]) for tokens in cut]
        stock.importance_matrix(engine, reference, windows, 1, tmp_path / "matrix.gguf")
        counts = [tensor for tensor in gguf.GGUFReader(tmp_path / "matrix.gguf").tensors if ".counts" in tensor.name]
        assert {tensor.data.item() for tensor in counts} == {count * 64}

    for kind, fallbacks in [("Q4_K_M", 2), ("IQ3_M", 2), ("Q5_0", 0)]:
        path = tmp_path / f"{kind}.gguf"
        tools.quantize(engine, reference, tmp_path / "matrix.gguf", kind, path)
        assert caplog.text.count("falling back to") == fallbacks
        caplog.clear()
        found, tensors = verify.read_back(engine, path, kind), gguf.GGUFReader(path).tensors
        assert len(found.fallback_tensors) == fallbacks
        assert found.tensor_types == {tensor.name: tensor.tensor_type.name for tensor in tensors}
        assert found.bpw == 8 * sum(t.n_bytes for t in tensors) / sum(t.n_elements for t in tensors)
        assert str(tmp_path).encode() not in path.read_bytes()
