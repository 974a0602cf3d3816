"""This module builds llama.cpp with CMake."""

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
_PORTABLE = {"GGML_NATIVE": "OFF", "GGML_BACKEND_DL": "ON", "GGML_CPU_ALL_VARIANTS": "ON"}
_FOR_MAC = {"CMAKE_BUILD_WITH_INSTALL_RPATH": "ON", "CMAKE_INSTALL_RPATH": "@loader_path"}  # It has no $ORIGIN.
_CLUSTER_CARDS = ("70-virtual", "80-real", "80-virtual", "90-real")  # The code for 8.0 also runs on 8.6 and 8.9.
_OPTIONAL_TOOLS = ("fit-params", "gguf-split", "perplexity", "server")


def check_source(source: Path) -> None:
    for name in ("CMakeLists.txt", "include/llama.h", layout.CONVERTER):
        if not (source / name).is_file():
            raise QuantmillError(f"engine.source: {source} has no {name}; point it at the top of a llama.cpp tree")


def build(source: Path, work: Path, prefix: Path, *, cuda: bool, portable: bool, threads: int) -> None:
    """Build in `work`, which a later call resumes, then copy all that the engine needs to `prefix`.

    A `portable` build serves all of a cluster's nodes: it picks its CPU code when it starts, and suits more cards.
    """
    check_source(source)
    tools = toolchain.provide(cuda=cuda, portable=portable)
    options = _OPTIONS | tools.options | {"GGML_CUDA": "ON" if cuda else "OFF"}
    if portable:
        options |= _PORTABLE
    if devices.is_mac():
        options |= _FOR_MAC
    if cuda:
        options |= _cuda_options(portable=portable)

    (work / "CMakeCache.txt").unlink(missing_ok=True)  # It names the tree, which may have moved since a failed build.
    variables = [f"-D{name}={value}" for name, value in options.items()]
    process.run(["cmake", "-S", source, "-B", work, *variables], env=tools.environment)
    extras = [f"llama-{tool}" for tool in _OPTIONAL_TOOLS if (source / "tools" / tool).is_dir()]
    extras += ["mtmd"] * (source / "tools/mtmd").is_dir()
    command = ["cmake", "--build", work, "--parallel", threads, "--target", *layout.TOOLS, *extras]
    process.run(command, env=tools.environment, name="the compiler", follow_output=True)

    shutil.copytree(work / "bin", prefix / "bin", symlinks=True)
    layout.copy_from_source(source, prefix)


def _cuda_options(*, portable: bool) -> dict[str, str]:
    """Choose the cards to compile for. PTX runs on any newer card, but only with a driver as new as the toolkit."""
    cards = [f"{major}{minor}-real" for major, minor in sorted(devices.capabilities())]
    options = {}
    if not devices.visible_gpus():  # There is no GPU to compile for, and perhaps no driver to link to.
        cards, options = ["75-virtual", "80-virtual"], {"GGML_CUDA_NO_VMM": "ON"}
    elif portable:
        cards = list(dict.fromkeys([*cards, *_CLUSTER_CARDS]))
    if chosen := os.environ.get("CUDAARCHS") or ";".join(cards):  # llama.cpp would override CMake's own variable.
        options["CMAKE_CUDA_ARCHITECTURES"] = chosen
    return options
