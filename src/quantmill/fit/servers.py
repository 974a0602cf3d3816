"""This module lists the programs that serve a file. `fit`, the recommendations and the site offer those in `SERVERS`.

A further one needs an entry here, its placement in `memory.place` and its command in `advice.command`, and the same
two in the site's model.js.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from quantmill.config.gguf_types import CACHE_BITS

LLAMA_CPP, VLLM, MLX_LM = "llama.cpp", "vllm", "mlx-lm"
_LOOPBACK = ("--host", "127.0.0.1")


@dataclass(frozen=True)
class Server:
    title: str
    purpose: str
    layout: str  # It loads the rows of a catalog that have this layout.
    loads_source: bool  # It also loads the model's own safetensors.
    caches: Mapping[str, float]  # These are the bits of a value in each type of cache.
    small_caches: tuple[str, ...]  # These types are suggested when memory is short, the best first.
    offloads: bool  # It can keep a part of the model in the host's memory.
    address: tuple[str, ...]  # These words end each of its commands, so that only this machine can reach it.
    caveat: str | None = None


SERVERS = {
    LLAMA_CPP: Server(
        title="llama.cpp",
        purpose="GGUF files, on any GPU, a Mac or a CPU. Ollama and LM Studio load the same files.",
        layout="gguf",
        loads_source=False,
        caches=CACHE_BITS,
        small_caches=("q8_0", "q4_0"),
        offloads=True,
        address=(*_LOOPBACK, "--port", "8080"),  # The default port differs between releases.
    ),
    VLLM: Server(
        title="vLLM",
        purpose="Safetensors files, on GPUs that serve many users at once.",
        layout="compressed-tensors",
        loads_source=True,
        caches={"f16": 16.0, "bf16": 16.0, "fp8": 8.0},
        small_caches=("fp8",),
        offloads=False,
        address=_LOOPBACK,
        caveat="estimates of vLLM's memory are checked against published logs only, and those of its speed not at all",
    ),
    MLX_LM: Server(
        title="mlx-lm",
        purpose="MLX files, on a Mac with Apple silicon.",
        layout="mlx",
        loads_source=False,
        caches={"f16": 16.0},
        small_caches=(),
        offloads=False,
        address=_LOOPBACK,
        caveat="the working memory and the speeds of mlx-lm are taken to be those of llama.cpp on the same Mac, and "
        "were never measured; its server sets no limit to the context",
    ),
}
