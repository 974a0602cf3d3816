"""This module finds the parts of a llama.cpp build in a source tree, a build folder or an install prefix."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from quantmill.errors import QuantmillError
from quantmill.system import devices, process

TOOLS = ("llama-quantize", "llama-imatrix", "llama-bench")
HEADERS = ("llama.h", "ggml.h", "ggml-backend.h", "gguf.h")
CONVERTER = "convert_hf_to_gguf.py"
CONVERTER_PACKAGES = ("conversion", "gguf-py")  # These lie beside the script, in the trees that have them.


@dataclass(frozen=True)
class BuildLayout:
    tools: Path
    library: Path
    headers: tuple[Path, ...]
    converter: Path

    def environment(self, threads: int = 1, *, as_users_run_it: bool = False) -> dict[str, str]:
        """Return the environment for the build's programs. It has no LLAMA_ARG_*, so only the config counts."""
        env = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_ARG_")}
        if inherited := env.get("LD_LIBRARY_PATH"):  # It outranks the search path built into the programs.
            env["LD_LIBRARY_PATH"] = f"{self.library.parent}:{inherited}"
        if (self.tools.parent / "conda-meta").is_dir():
            # conda-forge's CPU build has a Vulkan backend, which would take GPUs that the job was not given.
            env["GGML_DISABLE_VULKAN"] = "1"
        if not as_users_run_it:  # Huge pages save a twentieth of the time, which a measured speed must not show.
            env.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")
        return env | dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(threads))

    def loading_error(self, backend: str) -> str | None:
        """Say why a backend's library does not load. llama.cpp itself passes over such a library in silence."""
        for path in sorted(self.tools.glob(f"libggml-{backend}*.so"))[:1]:
            command = [sys.executable, "-ISc", "import ctypes, sys; ctypes.CDLL(sys.argv[1])", str(path)]
            done = subprocess.run(command, env=self.environment(), capture_output=True, text=True, errors="replace")
            if done.returncode:
                return process.essence(done.stderr.splitlines()).removeprefix("OSError: ")
        return None


def shared_library(name: str) -> str:
    return f"lib{name}.{'dylib' if devices.is_mac() else 'so'}"


def discover(folder: Path, converter: Path | None = None) -> BuildLayout:
    folder = folder.expanduser().absolute()
    if not folder.is_dir():
        raise QuantmillError(f"engine.path: {folder} is not a folder; point it at a llama.cpp build")

    def find(name: str, places: Iterable[Path], fix: str) -> Path:
        for place in places:
            if (place / name).is_file():
                return place / name
        raise QuantmillError(f"engine.path: found no {name} for the build in {folder}; {fix}")

    tools = find(TOOLS[0], [folder / "bin", folder / "build/bin", folder], "build llama.cpp's tools there").parent
    for tool in TOOLS:
        find(tool, [tools], "build that target too")
    prefix = tools.parent
    libraries = [tools, prefix / "lib", prefix / "lib64"]
    library = find(shared_library("llama"), libraries, "build with -DBUILD_SHARED_LIBS=ON")
    roots = [*_configured_source(prefix), folder, prefix, prefix.parent]
    includes = [root / include for root in roots for include in ("include", "ggml/include")]
    headers = tuple(find(name, includes, "keep the build inside its source tree, or install it") for name in HEADERS)
    if converter is None:
        converter = find(CONVERTER, [tools, *roots], "name one with engine.converter")
    elif not (converter := converter.expanduser().absolute()).is_file():
        raise QuantmillError(f"engine.converter: {converter} is not a file; point it at a {CONVERTER}")
    # The library's dependencies are beside the real file.
    return BuildLayout(tools, library.resolve(), headers, converter)


def copy_from_source(source: Path, prefix: Path) -> None:
    """Copy what an engine needs besides its programs: the headers, the converter and the chat templates."""
    shutil.copy(source / CONVERTER, prefix)
    for folder in ("include", "ggml/include", "models/templates", *CONVERTER_PACKAGES):
        if (source / folder).is_dir():
            shutil.copytree(source / folder, prefix / folder)
    for header in source.glob("tools/mtmd/mtmd*.h"):
        shutil.copy(header, prefix / "include")


def _configured_source(build: Path) -> list[Path]:
    cache = build / "CMakeCache.txt"
    text = cache.read_text(errors="replace") if cache.is_file() else ""
    return [Path(source) for source in re.findall(r"^CMAKE_HOME_DIRECTORY:INTERNAL=(.+)$", text, re.MULTILINE)]
