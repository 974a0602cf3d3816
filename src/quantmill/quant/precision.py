"""This module decides which device computes, and where products in bfloat16 are faster."""

from functools import cache

import torch
from torch import Tensor

_FEWEST_VECTORS = 32  # With fewer, setting up for a new shape takes longer than the product.


def usual_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def halves(vectors: Tensor) -> bool:
    """Say whether to multiply these in bfloat16, which is several times as fast where a device has instructions."""
    return vectors.numel() >= _FEWEST_VECTORS * vectors.shape[-1] and _has_bfloat16(vectors.device.type)


@cache
def _has_bfloat16(device: str) -> bool:
    if device == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported())
