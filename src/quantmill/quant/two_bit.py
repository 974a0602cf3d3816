"""Q2_0 gives rows that divide only by 64 a type below 4 bits. A weight is -1, 0, 1 or 2 times its block's scale."""

import torch
from torch import Tensor

from quantmill.quant import packing
from quantmill.quant.grids import STEP, Rounded, as_half

BLOCK = 64

_LOWEST, _HIGHEST = -1, 2
_TRIES = (0.85, 1.0, 1.15, 1.3, 1.5, 1.8, 2.3, 3.0, 4.0)  # A block's scale is tried at these multiples of its RMS.


class TwoBitGrid:
    """A block spans two steps, so its scale is settled before any rounding. Its sign picks the side that reaches 2."""

    step = STEP

    def units(self, weights: Tensor) -> Tensor:
        matrices, _, rows = weights.shape
        blocks = weights.view(matrices, -1, BLOCK, rows)
        typical = blocks.square().mean(2, keepdim=True).sqrt_()
        best, least = as_half(typical), torch.full_like(typical, torch.inf)
        for multiple in (sign * size for size in _TRIES for sign in (1, -1)):
            scales = as_half(multiple * typical)
            errors = _levels(blocks, scales).mul_(scales).sub_(blocks).square_().sum(2, keepdim=True)
            best, least = torch.where(errors < least, scales, best), torch.minimum(errors, least)
        return best.repeat_interleave(BLOCK // STEP, 1)

    def round(self, weights: Tensor, importance: Tensor, units: Tensor) -> Rounded:
        levels = _levels(weights, units)
        return Rounded(levels * units, (levels.to(torch.int8), units))

    def pack(self, parts: tuple[Tensor, ...]) -> Tensor:
        levels, units = (part.permute(0, 3, 1, 2) for part in parts)
        codes = packing.bit_fields(levels.reshape(-1, BLOCK) - _LOWEST, 2, 1)
        scales = units.flatten().half().view(torch.uint8).view(len(codes), -1)[:, :2]  # Both steps have the same.
        return torch.cat([scales, codes], 1).view(*levels.shape[:2], -1)


def decode(blocks: Tensor) -> Tensor:
    """Return the values [rows, columns] of blocks [rows, blocks, bytes], which the gguf package cannot decode."""
    scales = blocks[:, :, :2].contiguous().view(torch.float16).float()
    codes = blocks[:, :, 2:, None] >> torch.arange(0, 8, 2, dtype=torch.uint8) & 3
    return ((codes.flatten(2).float() + _LOWEST) * scales).flatten(1)


def _levels(weights: Tensor, scales: Tensor) -> Tensor:
    return (weights / scales).round_().clamp_(_LOWEST, _HIGHEST)
