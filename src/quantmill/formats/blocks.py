"""This module unpacks the block formats that models are released in: MXFP4, and FP8 with a scale for each tile."""

from collections.abc import Sequence

import torch
from torch import Tensor

_FP4 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_EXPONENT_BIAS = 127


def unpack_mxfp4(blocks: Tensor, exponents: Tensor) -> Tensor:
    """Unpack [experts, rows, blocks, 16] into gpt-oss's [experts, columns, rows]. bfloat16 holds every value."""
    table = torch.tensor([*_FP4, *(-value for value in _FP4)])
    experts, rows, count, width = blocks.shape
    dense = torch.empty(experts, 2 * count * width, rows, dtype=torch.bfloat16)
    for target, pairs, exponent in zip(dense, blocks, exponents, strict=True):
        codes = torch.stack([pairs & 15, pairs >> 4], -1).flatten(2)
        scales = torch.exp2(exponent.float() - _EXPONENT_BIAS)
        target.copy_(table[codes.int()].mul_(scales[..., None]).flatten(1).T)
    return dense


def unpack_fp8(weights: Tensor, scales: Tensor, tile: Sequence[int] | None) -> Tensor:
    """Multiply FP8 weights by the scales of their tiles, the last of which may be cut short."""
    scales = scales.float()
    if tile and scales.dim() >= 2:
        for axis in (-2, -1):
            scales = scales.repeat_interleave(tile[axis], axis).narrow(axis, 0, weights.shape[axis])
    return weights.float().mul_(scales)
