"""In MLX's number format, each group of weights has a 16-bit scale and a 16-bit bias."""

from dataclasses import dataclass

import torch
from torch import Tensor

from quantmill.quant.uniform import Scales, Uniform

# For each number of bits, the search starts from these shares of a group's range.
_SHARES = {2: (0.85, 0.7, 0.55), 3: (0.95, 0.86, 0.77), 4: (1, 0.95, 0.9), 5: (1, 0.97), 6: (1, 0.985), 8: (1,)}
_REFITS = 2
_LEAST_SCALE = 2.0**-24


@dataclass(frozen=True)
class Affine(Uniform):
    """The bias is the value of the lowest level. It is free, so `Scales.zero` is not a whole number."""

    group: int
    dtype: torch.dtype

    @property
    def name(self) -> str:
        return f"INT{self.bits}_G{self.group}"

    @property
    def weight_bits(self) -> float:
        return self.bits + 2 * 8 * self.dtype.itemsize / self.group

    def stored(self, levels: Tensor, scales: Scales) -> tuple[Tensor, Tensor, Tensor]:
        """Return the codes, the scales and the biases that a file holds."""
        codes = levels.view(torch.uint8) + (-self.lowest)
        return codes, scales.scale.to(self.dtype), ((self.lowest - scales.zero) * scales.scale).to(self.dtype)

    def _fit(self, groups: Tensor, cost: Tensor | None) -> Scales:
        """Try some spans of each group's range, and then fit the best one's scale and bias to its levels."""
        low, high, steps = groups.amin(3), groups.amax(3), self.highest - self.lowest
        spans = [(high - low) * share for share in _SHARES[self.bits]]
        best = self._storable(spans[0] / steps, (low + high - spans[0]) / 2)
        least = self._loss(groups, cost, best)
        for span in [*spans[1:], *[None] * _REFITS]:
            aims = self._regressed(groups, cost, best) if span is None else (span / steps, (low + high - span) / 2)
            better = (loss := self._loss(groups, cost, tried := self._storable(*aims))) < least
            best = Scales(tried.scale.where(better, best.scale), tried.zero.where(better, best.zero), best.unit)
            least = loss.where(better, least)
        return best

    def _storable(self, scale: Tensor, bias: Tensor) -> Scales:
        scale, bias = scale.clamp(min=_LEAST_SCALE).to(self.dtype).float(), bias.to(self.dtype).float()
        return Scales(scale, self.lowest - bias / scale, torch.ones_like(scale[:, :, :1]))

    def _regressed(self, groups: Tensor, cost: Tensor | None, scales: Scales) -> tuple[Tensor, Tensor]:
        """Return the scale and the bias with the least squared error, if each weight keeps its level."""
        levels = self.nearest(torch.addcdiv(scales.zero[..., None], groups, scales.scale[..., None]))
        shares = torch.full_like(groups[:, :1], 1 / self.group) if cost is None else cost / cost.sum(3, keepdim=True)
        middle, mean = (levels * shares).sum(3), (groups * shares).sum(3)
        weighted = levels.sub_(middle[..., None]) * shares
        scale = (weighted * groups).sum(3) / (weighted * levels).sum(3).clamp_(min=1e-12)
        return scale, mean - scale * (middle - self.lowest)
