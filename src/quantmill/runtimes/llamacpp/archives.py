"""This module chooses the archive of a llama.cpp release that suits this machine, and unpacks it.

A Linux archive picks its CPU code when it starts, so one serves every kind of x86-64 or ARM node.
"""

import ctypes.util
import os
import platform
import re
import subprocess
import sys
import tarfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

from quantmill import files
from quantmill.records.lock import ARCHIVE, EngineRelease
from quantmill.runtimes.llamacpp import github, layout
from quantmill.system import devices, process
from quantmill.system.devices import Version

_PROCESSORS = {"x86_64": "x64", "aarch64": "arm64", "arm64": "arm64"}
_RUNTIME = "cudart-"  # An archive for CUDA has a companion, with this before its name, that holds CUDA's libraries.
# The archives for x86-64 CPUs and Vulkan are built on Ubuntu 22.04, and the others on 24.04.
_OLDER_GLIBC, _NEWER_GLIBC = (2, 34), (2, 38)
# Other cards get PTX, which a driver compiles only if it is at least as new as the archive's CUDA.
_CARDS_WITH_MACHINE_CODE = {(8, 6), (8, 9), (12, 0), (12, 1)}


class Archive(NamedTuple):
    name: str
    backend: str | None  # It is None for the CPU, and for Metal.
    toolkit: Version  # This is the version of CUDA or ROCm that it was built with.


def choose(release: EngineRelease, backend: str | None) -> Archive | None:
    """Return this platform's archive for a backend. Of those for CUDA, the oldest runs with the most drivers."""
    wanted = ("macos" if devices.is_mac() else "ubuntu", backend, _PROCESSORS.get(platform.machine()))
    names = (re.fullmatch(ARCHIVE, name) for name in release.archives if not name.startswith(_RUNTIME))
    found = [
        Archive(name[0], backend, devices.version(name["toolkit"] or ""))
        for name in names
        if name and name.group("system", "backend", "processor") == wanted
    ]
    return min(found, key=lambda archive: archive.toolkit, default=None)


def obstacle(archive: Archive | None) -> str | None:
    """Say why an archive cannot run on this machine, as far as that is known without downloading it."""
    if not archive:
        return f"the release has none for this backend on {platform.system()} {platform.machine()}"
    if devices.is_mac():
        return None
    is_older = platform.machine() == "x86_64" and archive.backend in (None, "vulkan")
    needed, own = _OLDER_GLIBC if is_older else _NEWER_GLIBC, devices.version(platform.libc_ver()[1])
    if own < needed:
        return f"it needs glibc {devices.dotted(needed)}, and this machine has {devices.dotted(own) or 'none'}"
    return _cuda_obstacle(archive.toolkit) if archive.backend == "cuda" else None


def _cuda_obstacle(toolkit: Version) -> str | None:
    cards, driver = devices.capabilities(), devices.driver_cuda()
    if devices.drops_a_card(toolkit, cards):
        return f"its CUDA {devices.dotted(toolkit)} does not support cards before Turing"
    needed = toolkit[:1] if cards <= _CARDS_WITH_MACHINE_CODE else toolkit
    if driver and driver < needed:
        return f"it needs a driver for CUDA {devices.dotted(toolkit)}, and this one is for {devices.dotted(driver)}"
    return None


def other_backend(release: EngineRelease) -> str | None:
    """Return the backend for this machine's AMD or Intel card, if it has one and the libraries that drive it."""
    makers = devices.other_gpu_makers()
    rocm, stated = choose(release, "rocm"), Path(os.environ.get("ROCM_PATH", "/opt/rocm"), ".info/version")
    has_rocm = rocm and stated.is_file() and devices.version(stated.read_text())[:1] == rocm.toolkit[:1]
    if "AMD" in makers and has_rocm and not obstacle(rocm):
        return "rocm"
    if makers and ctypes.util.find_library("vulkan") and not obstacle(choose(release, "vulkan")):
        return "vulkan"
    return None


def unpack(release: EngineRelease, archive: Archive, tools: Path) -> None:
    """Download an archive and any companion, and put their programs and libraries in the new folder `tools`."""
    print(f"Downloading llama.cpp {release.tag}, once: {archive.name}", file=sys.stderr)
    tools.mkdir(parents=True)
    for name in filter(release.archives.__contains__, (archive.name, _RUNTIME + archive.name)):
        with files.scratch(tools) as scratch:
            github.download(release, name, scratch / name)
            with tarfile.open(scratch / name) as opened:
                opened.extractall(scratch / "unpacked", filter="data")
            for path in list(scratch.glob("unpacked/*/*")):
                path.rename(tools / path.name)


@cache
def trial(prefix: Path) -> str | None:
    """Start an unpacked archive, and return what goes wrong. It needs the system's libstdc++, libgomp and OpenSSL."""
    build = layout.discover(prefix)
    command = [str(build.tools / "llama-imatrix"), "--version"]
    try:
        done = subprocess.run(command, env=build.environment(), capture_output=True, text=True, errors="replace")
    except OSError as error:
        return f"its programs do not start: {error.strerror}"
    if done.returncode:
        return str(process.failure("llama-imatrix", done.returncode, done.stderr.splitlines()))
    return build.loading_error("cpu")
