"""This module turns the `engine` key into a build on disk, which is installed or compiled once and then cached."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

from quantmill import files
from quantmill.config.engine import EngineSettings
from quantmill.records.results import EngineRequest
from quantmill.runtimes.llamacpp import cmake, conda, git, layout, toolchain
from quantmill.schema import Strict, fingerprint
from quantmill.system import devices, disks

_CODE_SUFFIXES = {".c", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".inc", ".inl", ".in", ".cmake", ".txt", ".py"}
_MARKER = "provenance.json"  # It is written last, so it says that the build is whole.


class Provenance(Strict):
    origin: str
    version: str
    commit: str | None


def local_identity(config: EngineSettings) -> str:
    """Return a hash that changes when the engine does. An engine from git is identified by its commit instead."""
    if config.path:
        found = _own_build(config)
        parts = [*(found.tools / tool for tool in layout.TOOLS), *found.headers, found.converter]
        parts += sorted(path for name in ("libllama*.so", "libggml*.so") for path in found.library.parent.glob(name))
        for package in layout.CONVERTER_PACKAGES:
            parts += sorted((found.converter.parent / package).rglob("*.py"))
        return fingerprint(files.digests(parts))
    if config.source:
        source = Path(config.source).expanduser()
        cmake.check_source(source)
        parts = [path for path in files.walk(source) if path.suffix in _CODE_SUFFIXES]
        return fingerprint([[str(path.relative_to(source)) for path in parts], files.digests(parts)])
    return fingerprint([conda.pins(cuda) for cuda in (False, True) if config.cuda in (None, cuda)])


def default_request() -> EngineRequest:
    """Return the request for the packaged CPU engine, which needs no build."""
    config = EngineSettings.model_validate({"cuda": False})
    return EngineRequest(config=config, identity=local_identity(config))


def decide_cuda(request: EngineRequest) -> EngineRequest:
    return request if request.config.cuda is not None else for_node(request)


def for_node(request: EngineRequest) -> EngineRequest:
    """Choose CUDA or the CPU for this node of a cluster, since a CUDA engine does not load without a driver."""
    return _with_cuda(request, bool(devices.visible_gpus()))


def _with_cuda(request: EngineRequest, cuda: bool) -> EngineRequest:
    if request.config.path or request.config.cuda is False:
        return request
    return EngineRequest(config=request.config.model_copy(update={"cuda": cuda}), identity=request.identity)


def fetch_for_nodes(request: EngineRequest, *, gpus: bool) -> None:
    """Download all that a cluster's nodes need to set the engine up, since they may have no network."""
    if request.config.git:
        _checkout(request)
    for wanted in (_with_cuda(request, cuda) for cuda in {False, gpus}):
        if not (request.config.git or request.config.source):
            provide(wanted, 1)
        elif not is_ready(wanted):
            toolchain.provide(cuda=bool(wanted.config.cuda))


def _checkout(request: EngineRequest) -> Path:
    tree = files.cache_dir() / "engines" / f"source-{request.identity[:16]}"

    def install() -> None:
        files.sweep(tree)
        with files.staged(tree) as part:
            git.checkout(str(request.config.git), request.identity, part)

    disks.install_once("llama.cpp", tree, tree.exists, install)
    return tree


def _prefix(request: EngineRequest) -> Path:
    config = request.config
    if config.git or config.source:  # A native build runs only on the kind of machine that it was built for.
        machine = [devices.cpu_flags(), config.cuda and [devices.visible_gpus(), os.environ.get("CUDAARCHS")]]
        name = f"built-{fingerprint([request.identity, config.cuda, machine])[:16]}"
    else:
        name = f"conda-{fingerprint(conda.pins(bool(config.cuda)))[:16]}"
    return files.cache_dir() / "engines" / name


def is_ready(request: EngineRequest) -> bool:
    return bool(request.config.path) or (_prefix(request) / _MARKER).exists()


def provide(request: EngineRequest, threads: int) -> tuple[layout.BuildLayout, Provenance]:
    config = request.config
    if config.path:
        found = _own_build(config)
        return found, _identify(found, "path", request)

    prefix = _prefix(request)
    marker = prefix / _MARKER

    def install() -> None:
        files.write_text(marker, _install(request, prefix, threads).model_dump_json())

    disks.install_once("llama.cpp", prefix, marker.exists, install)
    return layout.discover(prefix), Provenance.model_validate_json(marker.read_text())


def _install(request: EngineRequest, prefix: Path, threads: int) -> Provenance:
    config, cuda = request.config, bool(request.config.cuda)
    target = "CUDA" if cuda else "the CPU"
    if not (config.git or config.source):
        print(f"Installing llama.cpp for {target} from conda-forge, once", file=sys.stderr)
        conda.install(prefix, conda.pins(cuda), cuda=cuda)
        return _identify(layout.discover(prefix), "conda", request)

    print(f"Building llama.cpp for {target}, once; this takes minutes", file=sys.stderr)
    work = prefix.with_suffix(".work")
    if config.git:
        source = _checkout(request)
        version = (git.release(source) if config.ref == git.LATEST else None) or config.ref or "HEAD"
        provenance = Provenance(origin="git", version=version, commit=request.identity)
    else:
        source = Path(config.source or "").expanduser().absolute()
        provenance = Provenance(origin="source", version=f"tree {request.identity[:12]}", commit=git.head(source))
    cmake.build(source, work / "build", prefix, cuda=cuda, threads=threads)
    files.remove(work)
    return provenance


def _own_build(config: EngineSettings) -> layout.BuildLayout:
    return layout.discover(Path(config.path or ""), Path(config.converter) if config.converter else None)


def _identify(build: layout.BuildLayout, origin: str, request: EngineRequest) -> Provenance:
    """Name a finished build. A conda package gets llama.cpp's release tag, as its programs report another commit."""
    for path in build.tools.parent.glob("conda-meta/llama.cpp-*.json"):
        package = json.loads(path.read_text())
        tag = f"b{package['version']}"
        return Provenance(origin=origin, version=f"{tag} {package['build']}", commit=tag)
    return Provenance(origin=origin, version=f"binaries {request.identity[:12]}", commit=_compiled_commit(build))


def _compiled_commit(build: layout.BuildLayout) -> str | None:
    """Ask the programs for their commit, since the tree beside them may have moved on since they were built."""
    command = [str(build.tools / "llama-imatrix"), "--version"]
    said = subprocess.run(command, env=build.environment(), capture_output=True, text=True, errors="replace")
    found = re.search(r"^version: .*\b([0-9a-f]{7,40})\)", said.stdout + said.stderr, re.MULTILINE)
    return found[1] if found else None
