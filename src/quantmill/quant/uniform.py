"""In the number formats of safetensors variants, a weight is (level - zero) * scale.

Scales are settled before any rounding, so columns can be rounded in any order. Weights are [matrices, rows, columns].
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from quantmill.quant.grids import Rounded

BYTE_STEPS = 255

_FP8_HIGHEST = 448
_PERCENTILE = 0.999
_TRIES = 10
# For each number of bits, the search for scales narrows a group's range down to this share.
_NARROWEST = {2: 0.4, 3: 0.55, 4: 0.7, 5: 0.82, 6: 0.88, 8: 0.91}
_LEAST_SCALE = 2.0**-24
_CPU_CHUNK_ELEMENTS, _GPU_CHUNK_ELEMENTS = 2**17, 2**25


class Scales(NamedTuple):
    scale: Tensor  # This and `zero` are [matrices, rows, groups].
    zero: Tensor
    unit: Tensor  # Scales that are stored as bytes are multiples of this, [matrices, rows, 1].

    def values(self, levels: Tensor) -> Tensor:
        grouped = levels.unflatten(2, (self.scale.shape[2], -1))
        return torch.sub(grouped, self.zero[..., None]).mul_(self.scale[..., None]).flatten(2)


@dataclass(frozen=True)
class Uniform:
    bits: int
    group: int | None  # With None, a whole row is one group.
    dtype: torch.dtype | None  # The scales have this type. With None they are bytes, and zeros are fractional.
    symmetric: bool = True
    range: str = "mse"
    per_tensor: bool = False
    floating: bool = False  # The levels are then those of FP8.

    @property
    def lowest(self) -> int:
        return -_FP8_HIGHEST if self.floating else -(1 << self.bits - 1)

    @property
    def highest(self) -> int:
        return _FP8_HIGHEST if self.floating else (1 << self.bits - 1) - 1

    @property
    def zero_step(self) -> float:
        return 1 if self.dtype else (self.highest - self.lowest) / BYTE_STEPS

    def fit(self, weights: Tensor, importance: Tensor | None = None) -> Scales:
        """Fit each group's scale and zero. `importance` [matrices, columns] is the cost of squared error."""
        matrices, rows, columns = weights.shape
        if self.per_tensor:
            found = [self._fit(matrix.reshape(1, 1, 1, -1), None) for matrix in weights]
            return Scales(*(torch.cat(part).expand(-1, rows, -1) for part in zip(*found, strict=True)))
        shape = (-1, self.group or columns)
        cost = None if importance is None else importance[:, None].unflatten(2, shape)
        elements = _CPU_CHUNK_ELEMENTS if weights.is_cpu else _GPU_CHUNK_ELEMENTS
        chunks = weights.split(max(1, elements // (matrices * columns)), 1)
        found = [self._fit(chunk.contiguous().unflatten(2, shape), cost) for chunk in chunks]
        return Scales(*(torch.cat(part, 1) for part in zip(*found, strict=True)))

    def levels(self, weights: Tensor, scales: Scales) -> Tensor:
        grouped = weights.unflatten(2, (scales.scale.shape[2], -1))
        return self.nearest(torch.addcdiv(scales.zero[..., None], grouped, scales.scale[..., None])).flatten(2)

    def nearest(self, exact: Tensor) -> Tensor:
        clamped = exact.clamp(self.lowest, self.highest)
        return clamped.to(torch.float8_e4m3fn).float() if self.floating else clamped.round_()

    def _fit(self, groups: Tensor, cost: Tensor | None) -> Scales:
        low, high = self._bounds(groups)
        unit = ((high - low).amax(2, keepdim=True) / (self.highest - self.lowest) / BYTE_STEPS).clamp(min=_LEAST_SCALE)
        best = self._spanning(low, high, unit)
        if self.range != "mse":
            return best
        least = self._loss(groups, cost, best)
        for attempt in range(1, _TRIES):
            share = 1 - (1 - _NARROWEST[self.bits]) * attempt / (_TRIES - 1)
            tried = self._spanning(share * low, share * high, unit)
            better = (loss := self._loss(groups, cost, tried)) < least
            best = Scales(tried.scale.where(better, best.scale), tried.zero.where(better, best.zero), unit)
            least = torch.minimum(least, loss)
        return best

    def _bounds(self, groups: Tensor) -> tuple[Tensor, Tensor]:
        """Return the least and the greatest value that each group's levels must span, which always include 0."""
        if self.range != "percentile":
            return groups.amin(3).clamp_(max=0), groups.amax(3).clamp_(min=0)
        if self.symmetric:
            return -(high := _percentile(groups.abs())), high
        return -_percentile(-groups).clamp_(min=0), _percentile(groups).clamp_(min=0)

    def _spanning(self, low: Tensor, high: Tensor, unit: Tensor) -> Scales:
        span = self.highest - self.lowest
        scale = torch.maximum(low / self.lowest, high / self.highest) if self.symmetric else (high - low) / span
        if self.dtype:
            scale = scale.clamp_(min=_LEAST_SCALE).to(self.dtype).float()
        else:
            scale = (scale / unit).round_().clamp_(1, BYTE_STEPS).mul_(unit)
        if self.symmetric:
            return Scales(scale, torch.zeros_like(scale), unit)
        steps = (-low / scale).clamp_(0, span).div_(self.zero_step).round_()
        return Scales(scale, steps.mul_(self.zero_step).add_(self.lowest), unit)

    def _loss(self, groups: Tensor, cost: Tensor | None, scales: Scales) -> Tensor:
        exact = torch.addcmul(scales.zero[..., None], groups, scales.scale[..., None].reciprocal())
        errors = exact.sub_(self.nearest(exact)).square_()
        return (errors if cost is None else errors.mul_(cost)).sum(3).mul_(scales.scale.square())


@dataclass(frozen=True)
class FixedScales:
    """This is a uniform format as a grid for the solver. Its scales are settled first, so a step can be one column."""

    format: Uniform
    step: int = 1

    def units(self, weights: Tensor) -> Tensor:
        return self.spread(self.format.fit(weights.mT), weights.shape[1])

    def spread(self, scales: Scales, columns: int) -> Tensor:
        """Return the scale and the zero of each step, as [matrices, steps, 2, rows]."""
        groups = torch.stack([scales.scale.mT, scales.zero.mT], 2)
        return groups.repeat_interleave(columns // self.step // groups.shape[1], 1)

    def round(self, weights: Tensor, importance: Tensor, units: Tensor) -> Rounded:
        scale, zero = units.split(1, 1)
        levels = self.format.nearest(torch.addcdiv(zero, weights, scale))
        stored = levels.half()
        return Rounded(levels.sub_(zero).mul_(scale), (stored,))

    def pack(self, parts: tuple[Tensor, ...]) -> Tensor:
        """Return the levels as the bytes of float16 numbers, which hold them all exactly."""
        return parts[0].flatten(1, 2).mT.contiguous().view(torch.uint8)


def _percentile(groups: Tensor) -> Tensor:
    """Return each group's percentile as `torch.quantile` would, which refuses large tensors."""
    position = (1 - _PERCENTILE) * (groups.shape[3] - 1)
    largest = groups.topk(int(position) + 2, dim=3).values
    return torch.lerp(largest[..., -2], largest[..., -1], position % 1)
