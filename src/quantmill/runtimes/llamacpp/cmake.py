"""Building llama.cpp for this machine."""

import os
import shutil
from pathlib import Path

from quantmill.errors import QuantmillError
from quantmill.runtimes.llamacpp import layout, process
from quantmill.system import devices

# The server and its web interface, which download things as they build, stay off.
_OPTIONS = {
    "CMAKE_BUILD_TYPE": "Release",
    "CMAKE_BUILD_RPATH_USE_ORIGIN": "ON",
    "BUILD_SHARED_LIBS": "ON",
    "GGML_NATIVE": "ON",
    **dict.fromkeys(("LLAMA_BUILD_TESTS", "LLAMA_BUILD_EXAMPLES", "LLAMA_BUILD_SERVER", "LLAMA_BUILD_APP"), "OFF"),
    **dict.fromkeys(("LLAMA_CURL", "LLAMA_OPENSSL"), "OFF"),
}
_OPTIONAL_TOOLS = ("fit-params", "gguf-split", "perplexity")


def check_source(source: Path) -> None:
    for name in ("CMakeLists.txt", "include/llama.h", layout.CONVERTER):
        if not (source / name).is_file():
            raise QuantmillError(f"engine.source: {source} has no {name}; point it at the top of a llama.cpp tree")


def build(source: Path, work: Path, prefix: Path, *, cuda: bool, threads: int) -> None:
    """Build in `work`, which a later call resumes, then copy all that the engine needs to `prefix`."""
    check_source(source)
    if not shutil.which("cmake"):
        raise QuantmillError("engine: building llama.cpp needs CMake and a C++ compiler; install them")
    options = _OPTIONS | {"GGML_CUDA": "ON" if cuda else "OFF"}
    if cuda:
        compilers = (os.environ.get("CUDACXX", "nvcc"), "/usr/local/cuda/bin/nvcc")
        if not (nvcc := next(filter(None, map(shutil.which, compilers)), None)):
            raise QuantmillError(
                "engine: a CUDA build needs nvcc; install the CUDA toolkit, or set engine.cuda to false"
            )
        options["CMAKE_CUDA_COMPILER"] = nvcc
        if not devices.visible_gpus():
            # There is no GPU to compile for, and perhaps no driver to link to. PTX runs on any newer card.
            options |= {"CMAKE_CUDA_ARCHITECTURES": "75-virtual;80-virtual", "GGML_CUDA_NO_VMM": "ON"}
        if chosen := os.environ.get("CUDAARCHS"):  # CMake's own variable, which llama.cpp would override
            options["CMAKE_CUDA_ARCHITECTURES"] = chosen

    (work / "CMakeCache.txt").unlink(missing_ok=True)  # it names the tree, which may have moved since a failed build
    process.run(["cmake", "-S", source, "-B", work, *(f"-D{name}={value}" for name, value in options.items())])
    extras = [f"llama-{tool}" for tool in _OPTIONAL_TOOLS if (source / "tools" / tool).is_dir()]
    process.run(["cmake", "--build", work, "--parallel", threads, "--target", *layout.TOOLS, *extras])

    shutil.copytree(work / "bin", prefix / "bin", symlinks=True)
    shutil.copy(source / layout.CONVERTER, prefix)
    for folder in ("include", "ggml/include", "models/templates", *layout.CONVERTER_PACKAGES):
        if (source / folder).is_dir():
            shutil.copytree(source / folder, prefix / folder)
