"""This module turns the `engine` key into a build on disk, which is downloaded or compiled once and then cached."""

import json
import os
import platform
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from quantmill import files
from quantmill.config.engine import EngineSettings
from quantmill.errors import QuantmillError
from quantmill.records.results import EngineRequest
from quantmill.runtimes.llamacpp import archives, cmake, conda, git, github, layout, toolchain
from quantmill.schema import Strict, fingerprint
from quantmill.system import devices, disks, locks

_CODE_SUFFIXES = {".c", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".inc", ".inl", ".in", ".cmake", ".txt", ".py"}
_MARKER = "provenance.json"  # It is written last, so it says that the build is whole.


class Provenance(Strict):
    origin: str
    version: str
    commit: str | None


def local_identity(config: EngineSettings) -> str:
    """Return a hash that changes when the engine does. A release or a git ref has its commit instead."""
    if config.path:
        found = _own_build(config)
        parts = [*(found.tools / tool for tool in layout.TOOLS), *found.headers, found.converter]
        names = map(layout.shared_library, ("llama*", "ggml*"))
        parts += sorted(path for name in names for path in found.library.parent.glob(name))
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


def for_sizing(request: EngineRequest | None) -> EngineRequest:
    """Return an engine that tells sizes without being compiled: this one, its archive for the CPU, or the packaged."""
    if request and is_ready(request := decide_cuda(request)):
        return request
    if request and request.release and not _obstacle(for_cpu := _with(request, cuda=False, backend=None), fetch=True):
        return for_cpu
    if request and not request.config.is_packaged:
        print("The config's engine is not set up yet, so sizes are those of the packaged one", file=sys.stderr)
    return default_request()


def decide_cuda(request: EngineRequest) -> EngineRequest:
    """Choose the GPUs' backend for this machine, unless the config has."""
    if request.config.cuda is not None:
        return request
    decided = for_node(request)
    if request.release and not (decided.config.cuda or decided.config.backend):
        return _with(decided, backend=archives.other_backend(request.release))
    return decided


def for_node(request: EngineRequest) -> EngineRequest:
    """Choose CUDA or the CPU for this node of a cluster, since a CUDA engine may not load without a driver."""
    return _with_cuda(request, bool(devices.visible_gpus()))


def _with_cuda(request: EngineRequest, cuda: bool) -> EngineRequest:
    if request.config.path or request.config.cuda is False:
        return request
    return _with(request, cuda=cuda and not request.config.backend)


def _with(request: EngineRequest, **settings: object) -> EngineRequest:
    return request.model_copy(update={"config": request.config.model_copy(update=settings)})


def fetch_for_nodes(request: EngineRequest, *, gpus: bool) -> None:
    """Download all that a cluster's nodes need to set the engine up, since they may have no network."""
    for gpu in sorted({False, gpus}):
        wanted, was_planned = _with_cuda(request, gpu), nodes_must_build(request, gpu=gpu)
        if not compiles(wanted, fetch=True):
            provide(wanted, 1)
        elif nodes_must_build(request, gpu=gpu):
            if not was_planned:
                raise QuantmillError(
                    f"engine.release: the archive does not run here ({_obstacle(wanted, fetch=False)}); cure that, "
                    "or run the same command again, which has the nodes build llama.cpp"
                )
            _source(wanted)
            toolchain.provide(cuda=bool(wanted.config.cuda), portable=True)


def nodes_must_build(request: EngineRequest, *, gpu: bool) -> bool:
    """Say whether a cluster's CPU or GPU nodes still lack a build, of which one serves every kind of such node."""
    wanted = _with_cuda(request, gpu)
    return compiles(wanted) and not (_built_prefix(wanted, portable=True) / _MARKER).exists()


def compiles(request: EngineRequest, *, fetch: bool = False) -> bool:
    """Say whether the engine is built from source. Without `fetch`, an archive that is not here yet is not tried."""
    config = request.config
    return bool(config.git or config.source or (request.release and _obstacle(request, fetch=fetch)))


def _archive(request: EngineRequest) -> archives.Archive | None:
    backend = "cuda" if request.config.cuda else request.config.backend
    return archives.choose(request.release, backend) if request.release else None


def _obstacle(request: EngineRequest, *, fetch: bool) -> str | None:
    """Say why a release's archive does not run on this machine, or return None."""
    if locks.on_node() and _archive(request):  # The submit host has chosen, since a node may have no network.
        prefix = _archive_prefix(request)
        return archives.trial(prefix) if (prefix / _MARKER).exists() else "it does not suit the submit host"
    if reason := archives.obstacle(_archive(request)):
        return reason
    prefix = _archive_prefix(request)
    if fetch:
        _install_once(prefix, lambda: _unpack(request, prefix))
    return archives.trial(prefix) if (prefix / _MARKER).exists() else None


def _archive_prefix(request: EngineRequest) -> Path:
    archive = _archive(request)
    assert archive and request.release
    # Another project's lock may pin another digest or commit under the same name.
    digests = [digest for name, digest in sorted(request.release.archives.items()) if name.endswith(archive.name)]
    return _engines() / f"release-{fingerprint([request.identity, digests])[:16]}"


def _built_prefix(request: EngineRequest, *, portable: bool) -> Path:
    """A native build runs only on the kind of machine that it was built for, and a portable one on every node."""
    cuda, cards = request.config.cuda, os.environ.get("CUDAARCHS")
    machine: list[object]
    if portable:
        machine = [platform.machine(), cuda and cards]
    else:
        machine = [devices.cpu_flags(), cuda and [devices.visible_gpus(), cards]]
    return _engines() / f"built-{fingerprint([request.identity, cuda, machine])[:16]}"


def _prefix(request: EngineRequest) -> Path:
    if compiles(request):
        return _built_prefix(request, portable=locks.on_node())
    if request.release:
        return _archive_prefix(request)
    return _engines() / f"conda-{fingerprint(conda.pins(bool(request.config.cuda)))[:16]}"


def _engines() -> Path:
    return files.cache_dir() / "engines"


def is_ready(request: EngineRequest) -> bool:
    if request.config.release and not request.release:  # It is not pinned yet.
        return False
    return bool(request.config.path) or (_prefix(request) / _MARKER).exists()


def provide(request: EngineRequest, threads: int) -> tuple[layout.BuildLayout, Provenance]:
    if request.config.path:
        found = _own_build(request.config)
        return found, _identify(found, "path", request)
    if request.config.release and not request.release:
        raise QuantmillError("engine.release: the lock pins no release yet; use `quantmill lock`")
    is_compiled, prefix = compiles(request, fetch=True), _prefix(request)
    _install_once(prefix, lambda: _build(request, prefix, threads) if is_compiled else _install(request, prefix))
    return layout.discover(prefix), Provenance.model_validate_json((prefix / _MARKER).read_text())


def _install_once(prefix: Path, install: Callable[[], Provenance]) -> None:
    marker = prefix / _MARKER
    disks.install_once(
        "llama.cpp", prefix, marker.exists, lambda: files.write_text(marker, install().model_dump_json())
    )


def unreachable(error: github.UnreachableError) -> QuantmillError:
    return QuantmillError(
        f"engine.release: GitHub cannot be reached ({error}); run again, name a mirror in {github.MIRROR_VARIABLE}, "
        f"or {conda.USE_PACKAGED}"
    )


def _unpack(request: EngineRequest, prefix: Path) -> Provenance:
    archive = _archive(request)
    assert archive and request.release
    try:
        archives.unpack(request.release, archive, prefix / "bin")
    except github.UnreachableError as error:
        raise unreachable(error) from error
    layout.copy_from_source(_source(request), prefix)
    return Provenance(origin="release", version=request.release.tag, commit=request.identity)


def _install(request: EngineRequest, prefix: Path) -> Provenance:
    cuda = bool(request.config.cuda)
    print(f"Installing llama.cpp for {'CUDA' if cuda else 'the CPU'} from conda-forge, once", file=sys.stderr)
    conda.install(prefix, conda.pins(cuda), cuda=cuda)
    return _identify(layout.discover(prefix), "conda", request)


def _build(request: EngineRequest, prefix: Path, threads: int) -> Provenance:
    config, cuda = request.config, bool(request.config.cuda)
    if request.release:
        reason = f"The archive of llama.cpp {request.release.tag} does not run here ({_obstacle(request, fetch=False)})"
        if config.backend:
            raise QuantmillError(f"engine.backend: {reason}; build it yourself as `path`, or set `cuda: false` instead")
        print(f"{reason}. To compile nothing, {conda.USE_PACKAGED}", file=sys.stderr)
    print(f"Building llama.cpp for {'CUDA' if cuda else 'the CPU'}, once; this takes minutes", file=sys.stderr)
    source, work = _source(request), prefix.with_suffix(".work")
    if config.source:
        provenance = Provenance(origin="source", version=f"tree {request.identity[:12]}", commit=git.head(source))
    else:
        version = config.release or (git.release(source) if config.ref == git.LATEST else None) or config.ref or "HEAD"
        provenance = Provenance(origin="git", version=version, commit=request.identity)
    cmake.build(source, work / "build", prefix, cuda=cuda, portable=locks.on_node(), threads=threads)
    files.remove(work)
    return provenance


def _source(request: EngineRequest) -> Path:
    """Return the engine's source tree, which is checked out first if it comes from a repository."""
    if request.config.source:
        return Path(request.config.source).expanduser().absolute()
    tree = _engines() / f"source-{request.identity[:16]}"

    def install() -> None:
        files.sweep(tree)
        with files.staged(tree) as part:
            git.checkout(request.config.git or github.repository(), request.identity, part)

    disks.install_once("llama.cpp", tree, tree.exists, install)
    return tree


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
