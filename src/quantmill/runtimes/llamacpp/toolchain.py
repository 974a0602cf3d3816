"""This module finds the programs that fetch and build llama.cpp, and takes those that are lacking from conda-forge."""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import yaml

from quantmill import files, paths
from quantmill.errors import QuantmillError
from quantmill.runtimes.llamacpp import conda
from quantmill.schema import fingerprint
from quantmill.system import disks

_OLDEST_CMAKE = (3, 18)  # llama.cpp's CUDA backend asks for this version.
_CONDA_PLATFORMS = {"x86_64": "linux-64"}


@dataclass(frozen=True)
class Toolchain:
    """A toolchain is the environment to run CMake in, and the CMake variables that select its programs."""

    environment: dict[str, str]
    options: dict[str, str]


def git() -> str:
    """Return the path of git, which is installed first if the machine has none."""
    return shutil.which("git") or str(_install(["git"]) / "bin/git")


def lacking(*, cuda: bool) -> list[str]:
    """Return the groups of envs/toolchain.yaml that a build needs and this machine does not have."""
    no_nvcc = cuda and not _nvcc()
    missing = {
        "compiler": no_nvcc or not _has_compiler(),  # conda-forge's nvcc may refuse the machine's own compiler.
        "cmake": _cmake_version() < _OLDEST_CMAKE,
        "ninja": not (shutil.which("ninja") or shutil.which("make")),
        "nvcc": no_nvcc,
    }
    return [group for group, needed in missing.items() if needed]


def provide(*, cuda: bool) -> Toolchain:
    """Return a complete toolchain, in which the machine's own programs are used wherever they will do."""
    environment, options = dict(os.environ), {}
    if groups := lacking(cuda=cuda):
        prefix = _install(groups)
        environment["PATH"] = os.pathsep.join([str(prefix / "bin"), *os.get_exec_path()])
        if "compiler" in groups:
            # The environment is not activated, because its flags would compile for a CPU of 2004. The programs need
            # its libstdc++ and libgomp, and an old-style search path keeps those ahead of any in LD_LIBRARY_PATH.
            environment |= {"CC": "gcc", "CXX": "g++", "LDFLAGS": "-Wl,--disable-new-dtags"}
            options["CMAKE_BUILD_RPATH"] = str(prefix / "lib")
        if "nvcc" in groups:
            options["CMAKE_CUDA_HOST_COMPILER"] = str(prefix / "bin/g++")
    if cuda:
        options["CMAKE_CUDA_COMPILER"] = _nvcc() or str(prefix / "bin/nvcc")
    if shutil.which("ninja", path=environment.get("PATH")):
        environment["CMAKE_GENERATOR"] = "Ninja"
    return Toolchain(environment, options)


def _nvcc() -> str | None:
    return shutil.which(os.environ.get("CUDACXX", "nvcc")) or shutil.which("/usr/local/cuda/bin/nvcc")


def _has_compiler() -> bool:
    """Say whether there is a compiler that takes C++17, under one of the names that CMake looks for."""
    named = shlex.split(os.environ.get("CXX", ""))
    command = named or [next(filter(shutil.which, ("c++", "g++", "clang++")), "c++")]
    if not shutil.which(command[0]):
        return False
    command += ["-std=c++17", "-E", "-x", "c++", "-"]
    return subprocess.run(command, input=b"#include <filesystem>\n", capture_output=True).returncode == 0


def _cmake_version() -> tuple[int, ...]:
    said = shutil.which("cmake") and subprocess.run(["cmake", "--version"], capture_output=True, text=True).stdout
    found = re.search(r"(\d+)\.(\d+)", said or "")
    return tuple(map(int, found.groups())) if found else ()


def _install(groups: Sequence[str]) -> Path:
    """Install these groups into the cache unless they are there, and return the environment's folder."""
    listed = yaml.safe_load(paths.bundled("envs/toolchain.yaml").read_text())
    subdir = _CONDA_PLATFORMS.get(platform.machine(), f"linux-{platform.machine()}")
    specs = [spec.format(platform=subdir) for group in groups for spec in listed["groups"][group]]
    prefix = files.cache_dir() / "engines" / f"tools-{fingerprint(specs)[:16]}"
    marker = prefix / "complete"

    def install() -> None:
        print(f"Installing what this machine lacks from conda-forge, once: {', '.join(groups)}", file=sys.stderr)
        try:
            conda.create(prefix, listed["channels"], specs, cuda="nvcc" in groups)
        except QuantmillError as error:
            raise QuantmillError(
                f"engine: this machine lacks tools to build llama.cpp ({', '.join(groups)}), and conda-forge "
                f"cannot supply them ({error}); install them, or {conda.USE_PACKAGED}"
            ) from error
        marker.touch()

    disks.install_once("build tools", prefix, marker.exists, install)
    return prefix
