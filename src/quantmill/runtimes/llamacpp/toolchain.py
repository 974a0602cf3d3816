"""This module finds the programs that fetch and build llama.cpp, and takes those that are lacking from conda-forge."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import yaml

from quantmill import files, paths
from quantmill.errors import QuantmillError
from quantmill.runtimes.llamacpp import conda
from quantmill.schema import fingerprint
from quantmill.system import devices, disks, process
from quantmill.system.devices import Version

_OLDEST_CMAKE = (3, 18)  # llama.cpp's CUDA backend asks for this version.
_CONDA_PLATFORMS = {"x86_64": "linux-64"}
_PACKAGED_CUDA = devices.version(conda.CUDA)
# This gives the oldest CUDA that compiles for a compute capability. Earlier cards need no more than llama.cpp does.
_OLDEST_CUDA: dict[Version, Version] = {
    **dict.fromkeys([(8, 9), (9, 0)], (11, 8)),
    **dict.fromkeys([(10, 0), (12, 0)], (12, 8)),
    **dict.fromkeys([(10, 3), (12, 1)], (12, 9)),
    (11, 0): (13, 0),
}
_CLUSTER_CARDS = {(7, 0), (12, 0)}  # The submit host cannot see a cluster's cards, so it allows for old and new ones.
# A portable build has code for every generation of CPU, of which these flags ask for the newest.
_NEWEST_CPU = {"x86_64": ["-mavxvnni", "-mamx-int8"], "aarch64": ["-march=armv9.2-a+sme"]}


@dataclass(frozen=True)
class Toolchain:
    """A toolchain is the environment to run CMake in, and the CMake variables that select its programs."""

    environment: dict[str, str]
    options: dict[str, str]


def git() -> str:
    """Return the path of git, which is installed first if the machine has none. A new Mac has only a stub of it."""
    return "git" if _version("git") else str(_install(["git"]) / "bin/git")


def lacking(*, cuda: bool, portable: bool = False) -> list[str]:
    """Return the groups of envs/toolchain.yaml that a build needs and this machine does not have."""
    no_nvcc = cuda and not _can_use_nvcc(devices.capabilities() | (_CLUSTER_CARDS if portable else set()))
    missing = {
        "compiler": no_nvcc or not _has_compiler(portable),  # conda-forge's nvcc may refuse the machine's own.
        "cmake": _version("cmake") < _OLDEST_CMAKE,
        "ninja": not (shutil.which("ninja") or shutil.which("make")),
        "nvcc": no_nvcc,
    }
    return [group for group, needed in missing.items() if needed]


def provide(*, cuda: bool, portable: bool = False) -> Toolchain:
    """Return a complete toolchain, in which the machine's own programs are used wherever they will do."""
    environment, options = dict(os.environ), {}
    groups = lacking(cuda=cuda, portable=portable)
    if "compiler" in groups and devices.is_mac():
        raise QuantmillError(
            f"engine: this Mac has no compiler for llama.cpp; run `xcode-select --install`, or {conda.USE_PACKAGED}"
        )
    if groups:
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
        options["CMAKE_CUDA_COMPILER"] = str(prefix / "bin/nvcc" if "nvcc" in groups else _nvcc())
    if shutil.which("ninja", path=environment.get("PATH")):
        environment["CMAKE_GENERATOR"] = "Ninja"
    return Toolchain(environment, options)


def _nvcc() -> str | None:
    return shutil.which(os.environ.get("CUDACXX", "nvcc")) or shutil.which("/usr/local/cuda/bin/nvcc")


def _can_use_nvcc(cards: set[Version]) -> bool:
    """Say whether the machine's nvcc suits these cards, the driver and the C++ compiler. If not, conda-forge's must."""
    if nvcc := _nvcc():
        problem = _mismatch(_version(nvcc), cards) or _compiler_error(nvcc)
        if not problem:
            return True
        print(f"{nvcc} is not used, as {problem}", file=sys.stderr)
    if problem := _mismatch(_PACKAGED_CUDA, cards):
        raise QuantmillError(
            f"engine: llama.cpp cannot be built with conda-forge's toolkit, as {problem}; update the NVIDIA driver, "
            "name a toolkit that suits it and the card with CUDACXX, or set `cuda: false` under `engine`"
        )
    return False


def _mismatch(toolkit: Version, cards: set[Version]) -> str | None:
    if not toolkit:
        return None
    name, driver = f"CUDA {devices.dotted(toolkit)}", devices.driver_cuda()
    needed = max((_OLDEST_CUDA.get(card, ()) for card in cards), default=())
    if toolkit < needed:
        return f"{name} is too old for the newest card, which needs {devices.dotted(needed)}"
    if devices.drops_a_card(toolkit, cards):
        return f"{name} does not support cards before Turing"
    if driver and driver[0] < toolkit[0]:
        return f"{name} is too new for the driver, which supports {devices.dotted(driver)}"
    return None


def _compiler_error(nvcc: str) -> str | None:
    """Compile a line, since a toolkit refuses a C++ compiler or a glibc that is newer than itself."""
    host = ["-ccbin", os.environ["CUDAHOSTCXX"]] if os.environ.get("CUDAHOSTCXX") else []
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "trial.cu").write_text("#include <cmath>\n#include <functional>\n#include <cublas_v2.h>\n")
        command = [nvcc, *host, "-std=c++17", "-c", "trial.cu"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    return f"it cannot compile here ({process.essence(done.stderr.splitlines())})" if done.returncode else None


def _has_compiler(portable: bool) -> bool:
    """Say whether there is a compiler that takes C++17, under one of the names that CMake looks for."""
    named = shlex.split(os.environ.get("CXX", ""))
    command = named or [next(filter(shutil.which, ("c++", "g++", "clang++")), "c++")]
    if not shutil.which(command[0]):
        return False
    command += _NEWEST_CPU.get(platform.machine(), []) if portable else []
    command += ["-std=c++17", "-E", "-x", "c++", "-"]
    return subprocess.run(command, input=b"#include <filesystem>\n", capture_output=True).returncode == 0


def _version(program: str) -> Version:
    return devices.version(devices.output_of(program, "--version"))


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
