"""Three floating formats of safetensors variants have other scales than those of `Uniform`.

NVFP4 and MXFP4 store a weight as one of ±0, 0.5, 1, 1.5, 2, 3, 4 and 6, times the scale of its group. Each is also a
grid for the solver, which chooses a group's scale when its turn comes, for the weights as they then stand.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from quantmill.quant.grids import Rounded
from quantmill.quant.uniform import Scales, Uniform

TILE = 128

_EXPONENT_BITS = 0x7F800000
_ROUNDER = 1.5 * 2**22  # Added to a float32 below 2, this leaves it a multiple of a half.
_LEAST = 2.0**-60
_NORMAL_CODES = (8, 126)  # These are the bytes of the least and the greatest normal E4M3 number.


@dataclass(frozen=True)
class Float4(Uniform):
    bits: int = 4
    group: int = 32
    dtype: torch.dtype | None = None
    floating: bool = True

    @property
    def step(self) -> int:
        return self.group

    @property
    def unit(self) -> float:
        """Return the factor that all the stored scales of a matrix are multiplied by."""
        return 1.0

    def candidates(self, peaks: Tensor) -> Tensor:
        """Return the scales [matrices, any, rows] to try for groups with these peaks [matrices, 1, rows]."""
        raise NotImplementedError

    def nearest(self, exact: Tensor) -> Tensor:
        clamped = exact.clamp(-6, 6)
        power = (clamped.view(torch.int32) & _EXPONENT_BITS).view(torch.float32).clamp_(min=1)
        return clamped.add_(power, alpha=_ROUNDER).sub_(power, alpha=_ROUNDER)

    def units(self, weights: Tensor) -> Tensor:
        return weights.new_empty(len(weights), weights.shape[1] // self.step, 0, weights.shape[2])

    def round(self, weights: Tensor, importance: Tensor, units: Tensor) -> Rounded:
        scales = self.candidates(weights.abs().amax(1, keepdim=True))
        exact = weights[:, None] / scales[:, :, None]
        losses = (importance[:, None, None] @ exact.sub_(self.nearest(exact)).square_())[:, :, 0] * scales.square()
        scale = scales.gather(1, losses.min(1, keepdim=True).indices)
        levels = self.nearest(weights / scale)
        return Rounded(levels * scale, ((2 * levels).to(torch.int8), scale))

    def pack(self, parts: tuple[Tensor, ...]) -> Tensor:
        """Return each row's doubled levels, and then its scales, as bytes that `unpack` reads."""
        return torch.cat([part.flatten(1, 2).mT.contiguous().view(torch.uint8) for part in parts], 2)

    def unpack(self, packed: Tensor) -> tuple[Tensor, Scales]:
        columns = packed.shape[2] * self.group // (self.group + 4)
        scale = packed[:, :, columns:].contiguous().view(torch.float32)
        scales = Scales(scale, torch.zeros_like(scale), torch.full_like(scale[:, :, :1], self.unit))
        return packed[:, :, :columns].view(torch.int8) / 2, scales


@dataclass(frozen=True)
class Mxfp4(Float4):
    """A group has 32 weights, and its scale is a power of two."""

    def candidates(self, peaks: Tensor) -> Tensor:
        spanning = (peaks / 6).clamp_(min=_LEAST).log2_().ceil_().exp2_()
        return torch.cat([spanning, spanning / 2], 1)


@dataclass(frozen=True)
class Nvfp4(Float4):
    """A group has 16 weights, and its scale is an E4M3 number times the unit."""

    group: int = 16
    largest: float = 1.0  # No weight of the matrices that share the unit has a greater magnitude.

    @property
    def unit(self) -> float:
        """A power of two keeps every value exact in bfloat16. It leaves room for scales above the spanning one."""
        return 2.0 ** math.ceil(math.log2(max(self.largest, _LEAST) / (6 * 256)))

    def candidates(self, peaks: Tensor) -> Tensor:
        """Try every scale that takes a group's largest weight to between about 3.6 and 7."""
        spanning = (peaks / (6 * self.unit)).clamp_(max=448).to(torch.float8_e4m3fn).view(torch.uint8)
        codes = (spanning + torch.arange(-2, 7, device=peaks.device)[:, None]).clamp_(*_NORMAL_CODES)
        return codes.to(torch.uint8).view(torch.float8_e4m3fn).float().mul_(self.unit)


@dataclass(frozen=True)
class TiledFloat8(Uniform):
    """This is FP8 with a scale for each tile of 128 rows and columns. The last rows may make a shorter tile."""

    def fit(self, weights: Tensor, importance: Tensor | None = None) -> Scales:
        rows = weights.shape[1]
        peaks = functional.pad(weights.unflatten(2, (-1, TILE)).abs().amax(3), (0, 0, 0, -rows % TILE))
        scale = (peaks.unflatten(1, (-1, TILE)).amax(2) / self.highest).clamp_(min=2.0**-24).to(self.dtype).float()
        scale = scale.repeat_interleave(TILE, 1)[:, :rows]
        return Scales(scale, torch.zeros_like(scale), scale[:, :, :1])
