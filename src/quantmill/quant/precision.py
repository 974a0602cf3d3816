"""One device computes, and on some devices products are faster in bfloat16.

Any device but "cpu" is an accelerator. Nothing else names one, so the tests can put a stand-in in the place of CUDA.
"""

import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

_FEWEST_VECTORS = 32  # With fewer, setting up for a new shape takes longer than the product.


def usual_device() -> str:
    """Return the device to compute on. A Mac's GPU is left to llama.cpp, as torch cannot tell its free memory."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return accelerator.type if accelerator and accelerator.type != "mps" else "cpu"


def free_bytes(device: str, index: int | None = None) -> int:
    """Return the memory that this process can still take on an accelerator, with what torch has kept for reuse."""
    _module(device).empty_cache()
    return int(_module(device).mem_get_info(index)[0])


def count(device: str) -> int:
    """Return the number of accelerators of this kind, or 0 for the CPU."""
    return 0 if device == "cpu" else int(_module(device).device_count())


def halves(vectors: Tensor) -> bool:
    """Say whether to multiply these in bfloat16, which is several times as fast where a device has instructions."""
    return vectors.numel() >= _FEWEST_VECTORS * vectors.shape[-1] and _has_bfloat16(vectors.device.type)


def halved(vectors: Tensor) -> Tensor:
    """Return vectors [count, size] in bfloat16. On a CPU zeros follow them, since each new count compiles a kernel."""
    spare = -len(vectors) % _FEWEST_VECTORS if vectors.is_cpu else 0
    return torch.nn.functional.pad(vectors.bfloat16(), (0, 0, 0, spare)) if spare else vectors.bfloat16()


@contextmanager
def wide_products() -> Iterator[None]:
    """Have oneDNN compute a CPU's large float32 products, since torch's usual library leaves AMD's AVX-512 unused.

    torch hands them to oneDNN only if it may round them to bfloat16, which it does with AMX and on ARM.
    """
    products = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before = products.fp32_precision
    if torch.cpu._is_avx512_bf16_supported() and not torch.cpu._is_amx_tile_supported():
        products.fp32_precision = "bf16"
    try:
        yield
    finally:
        products.fp32_precision = before


@cache
def _has_bfloat16(device: str) -> bool:
    if device != "cpu":
        return bool(_module(device).is_bf16_supported(including_emulation=False))
    if not torch.backends.mkldnn.is_available():
        return False
    if platform.machine() == "aarch64":  # On x86-64 this would also count CPUs that only emulate the type.
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return bool(torch.cpu._is_avx512_bf16_supported())


def _module(device: str) -> Any:
    return torch.get_device_module(device)
