"""This module unpacks the block formats that models are released in: MXFP4, and FP8 with a scale for each tile."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_FP4 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_EXPONENT_BIAS = 127


def unpack_mxfp4(blocks: Tensor, exponents: Tensor) -> Tensor:
    """Unpack [experts, rows, blocks, 16] into gpt-oss's [experts, columns, rows]. bfloat16 holds every value."""
    experts, rows, count, width = blocks.shape
    dense = torch.empty(experts, 2 * count * width, rows, dtype=torch.bfloat16)
    for target, pairs, exponent in zip(dense, blocks, exponents, strict=True):
        scales = torch.exp2(exponent.float() - _EXPONENT_BIAS)
        target.copy_(_fp4_values(pairs).flatten(2).mul_(scales[..., None]).flatten(1).T)
    return dense


def unpack_fp8(weights: Tensor, scales: Tensor, tile: Sequence[int] | None) -> Tensor:
    """Multiply 8-bit weights by the scales of their tiles, of their rows, or of the whole matrix.

    Scales of bytes are powers of two. Weights of signed bytes are pairs of FP4 values, as DeepSeek-V4's experts are.
    """
    values = _fp4_values(weights.view(torch.uint8)).flatten(-2) if weights.dtype == torch.int8 else weights.float()
    factors = torch.exp2(scales.float() - _EXPONENT_BIAS) if scales.dtype == torch.uint8 else scales.float()
    if factors.dim() > values.dim():  # ModelOpt keeps a dimension of one for each side of a tile.
        factors = factors.squeeze((1, 3))
    factors = factors.reshape(factors.shape + (1,) * (values.dim() - factors.dim()))
    sides = [1] * (values.dim() - 2) + list(tile or (1, 1))
    for axis, (length, count, side) in enumerate(zip(values.shape, factors.shape, sides, strict=True)):
        if count == 1:
            continue
        if math.ceil(length / side) != count:  # Only the tiles that the config names may be cut short.
            side, rest = divmod(length, count)
            if rest:
                raise ValueError(f"{list(scales.shape)} scales do not tile {list(values.shape)} weights")
        factors = factors.repeat_interleave(side, axis).narrow(axis, 0, length)
    return values.mul_(factors)


def _fp4_values(pairs: Tensor) -> Tensor:
    """Return the two values of each byte along a new last dimension, the low half first."""
    table = torch.tensor([*_FP4, *(-value for value in _FP4)])
    return table[torch.stack([pairs & 15, pairs >> 4], -1).int()]
