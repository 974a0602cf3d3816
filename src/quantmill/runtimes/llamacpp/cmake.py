"""This module builds llama.cpp for this machine with CMake."""

import os
import shutil
from pathlib import Path

from quantmill.errors import QuantmillError
from quantmill.runtimes.llamacpp import layout, toolchain
from quantmill.system import devices, process

_OPTIONS = {
    "CMAKE_BUILD_TYPE": "Release",
    "CMAKE_BUILD_RPATH_USE_ORIGIN": "ON",
    "BUILD_SHARED_LIBS": "ON",
    "GGML_NATIVE": "ON",
    **dict.fromkeys(("LLAMA_BUILD_TESTS", "LLAMA_BUILD_EXAMPLES", "LLAMA_BUILD_APP"), "OFF"),
    "LLAMA_BUILD_SERVER": "ON",
    # The server's web interface is downloaded as it builds, so it stays off, under its old names and its new ones.
    **{f"LLAMA_{how}_{name}": "OFF" for how in ("BUILD", "USE_PREBUILT") for name in ("UI", "WEBUI")},
    **dict.fromkeys(("LLAMA_CURL", "LLAMA_OPENSSL"), "OFF"),
}
_OPTIONAL_TOOLS = ("fit-params", "gguf-split", "perplexity", "server")


def check_source(source: Path) -> None:
    for name in ("CMakeLists.txt", "include/llama.h", layout.CONVERTER):
        if not (source / name).is_file():
            raise QuantmillError(f"engine.source: {source} has no {name}; point it at the top of a llama.cpp tree")


def build(source: Path, work: Path, prefix: Path, *, cuda: bool, threads: int) -> None:
    """Build in `work`, which a later call resumes, then copy all that the engine needs to `prefix`."""
    check_source(source)
    tools = toolchain.provide(cuda=cuda)
    options = _OPTIONS | tools.options | {"GGML_CUDA": "ON" if cuda else "OFF"}
    if cuda:
        if not devices.visible_gpus():
            # There is no GPU to compile for, and perhaps no driver to link to. PTX runs on any newer card.
            options |= {"CMAKE_CUDA_ARCHITECTURES": "75-virtual;80-virtual", "GGML_CUDA_NO_VMM": "ON"}
        if chosen := os.environ.get("CUDAARCHS"):  # llama.cpp would override this variable of CMake's.
            options["CMAKE_CUDA_ARCHITECTURES"] = chosen

    (work / "CMakeCache.txt").unlink(missing_ok=True)  # It names the tree, which may have moved since a failed build.
    variables = [f"-D{name}={value}" for name, value in options.items()]
    process.run(["cmake", "-S", source, "-B", work, *variables], env=tools.environment)
    extras = [f"llama-{tool}" for tool in _OPTIONAL_TOOLS if (source / "tools" / tool).is_dir()]
    extras += ["mtmd"] * (source / "tools/mtmd").is_dir()
    command = ["cmake", "--build", work, "--parallel", threads, "--target", *layout.TOOLS, *extras]
    process.run(command, env=tools.environment, name="the compiler", follow_output=True)

    shutil.copytree(work / "bin", prefix / "bin", symlinks=True)
    shutil.copy(source / layout.CONVERTER, prefix)
    for folder in ("include", "ggml/include", "models/templates", *layout.CONVERTER_PACKAGES):
        if (source / folder).is_dir():
            shutil.copytree(source / folder, prefix / folder)
    for header in source.glob("tools/mtmd/mtmd*.h"):
        shutil.copy(header, prefix / "include")
