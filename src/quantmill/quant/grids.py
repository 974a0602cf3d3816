"""Each of ggml's number formats is a grid, which fits scales to a few columns, rounds them, and packs the result.

Weights are laid out [matrices, columns, rows], so that whatever belongs to one row broadcasts along the last axis.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from quantmill.quant import packing

STEP = 32  # This many columns are rounded together, which is a whole number of groups in every format here.

SUPERBLOCK = 256
_HALF_RANGE = (2.0**-24, 65504.0)
_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)

Tries = tuple[tuple[float, ...], ...]


class Rounded(NamedTuple):
    values: Tensor  # The engine decodes these values, [matrices, step, rows].
    parts: tuple[Tensor, ...]  # These are stored in the file, each as [matrices, any, rows].


class Grid(Hashable, Protocol):
    @property
    def step(self) -> int:
        """Return the number of columns that `round` takes."""

    def units(self, weights: Tensor) -> Tensor:
        """Return the scales that several steps share and so must be settled first, as [matrices, steps, any, rows]."""

    def round(self, weights: Tensor, importance: Tensor, units: Tensor) -> Rounded:
        """Round one step, given the cost of squared error in each column: `importance` is [matrices, step]."""

    def pack(self, parts: tuple[Tensor, ...]) -> Tensor:
        """Pack the parts of all steps, each [matrices, steps, any, rows], into uint8 [matrices, rows, bytes]."""


@dataclass(frozen=True)
class BlockGrid:
    """A weight is scale * level - minimum, with a scale and a minimum for each group.

    In a block of 256, scales and minima are integer multiples of two float16 units. In a block of 32 they are float16.
    """

    name: str
    group: int
    lowest: int  # This is the lowest level. The formats that start at 0 are those with a minimum.
    highest: int
    tries: Tries  # Each gives the level for a group's extreme weight or, with a minimum, for its least and greatest.
    multiples: tuple[int, int] | None = None
    reach: float = 1.0  # A block's largest scale is this many times the one that spans its widest group.
    step: int = STEP

    @property
    def _has_minimum(self) -> bool:
        return self.lowest == 0

    @property
    def _is_uneven(self) -> bool:
        return self.name.startswith("IQ4")

    def units(self, weights: Tensor) -> Tensor:
        matrices, columns, rows = weights.shape
        if self.multiples is None:
            return weights.new_empty(matrices, columns // STEP, 0, rows)
        groups = weights.view(matrices, columns // SUPERBLOCK, -1, self.group, rows)
        low, high = groups.amin(3).clamp_(max=0), groups.amax(3)
        if self._has_minimum:
            widest = torch.stack([(high - low).amax(2) / self.highest, low.amin(2).abs()], 2) / self.multiples[1]
        else:
            extreme = _extreme(low.amin(2, keepdim=True), high.amax(2, keepdim=True))
            widest = extreme.expand(-1, -1, 2, -1) / (self.lowest * self.multiples[0])
        return as_half(self.reach * widest).repeat_interleave(SUPERBLOCK // STEP, 1)

    def round(self, weights: Tensor, importance: Tensor, units: Tensor) -> Rounded:
        matrices, _, rows = weights.shape
        groups = weights.view(matrices, -1, self.group, 1, rows)  # The fourth axis is for candidates.
        cost = importance.reshape(-1, 1, self.group)
        scale, minimum = self._best(groups, cost, *self._storable(*self._candidates(groups), units))
        if self.multiples is None:  # Scales that are integer multiples gain next to nothing from refitting.
            scales, minima = self._storable(*self._least_squares(groups, cost, scale, minimum), units)
            scale, minimum = self._best(groups, cost, torch.cat([scale, scales], 3), torch.cat([minimum, minima], 3))
        levels = self._nearest(self._in_levels(groups, scale, minimum))
        parts = (levels.view_as(weights).to(torch.int8), scale.flatten(1, 3), minimum.flatten(1, 3), units)
        return Rounded(levels.mul_(scale).sub_(minimum).view_as(weights), parts)

    def pack(self, parts: tuple[Tensor, ...]) -> Tensor:
        matrices, steps, _, rows = parts[0].shape
        per_block = SUPERBLOCK // STEP if self.multiples else 1
        levels, scales, minima, units = (
            part.permute(0, 3, 1, 2).reshape(matrices * rows * steps // per_block, per_block * part.shape[2])
            for part in parts
        )
        if self.multiples:
            units = units[:, :2]
            scales, minima = scales / units[:, :1], minima / units[:, 1:]
        else:
            units = torch.cat([scales, -minima], 1)
        codes = levels.contiguous().view(torch.uint8) + (-self.lowest)
        if self._is_uneven:
            codes = _iq4_tables(codes.device)[1].expand(len(codes), -1).gather(1, codes.long())
        blocks = packing.Blocks(codes, scales.round().short(), minima.round().short(), units.half().contiguous())
        return packing.pack(self.name, blocks).view(matrices, rows, -1)

    def _candidates(self, groups: Tensor) -> tuple[Tensor, Tensor]:
        tries = _on_device(self.tries, groups.device)
        low, high = groups.amin(2, keepdim=True), groups.amax(2, keepdim=True)
        if not self._has_minimum:
            scales = _extreme(low, high) / tries
            return scales, torch.zeros_like(scales)
        if self.multiples:
            low.clamp_(max=0)
        scales = (high - low) / (tries[:, 1:] - tries[:, :1])
        return scales, scales * tries[:, :1] - low

    def _storable(self, scales: Tensor, minima: Tensor, units: Tensor) -> tuple[Tensor, Tensor]:
        """Return the nearest scales and minima that the format holds. A scale is never zero, so it can divide."""
        if self.multiples is None:
            return as_half(scales), as_half(minima) if self._has_minimum else minima
        scale_unit, minimum_unit = units[:, None, :1, None], units[:, None, 1:, None]
        multiples = scales / scale_unit
        if not self._has_minimum:
            multiples = multiples.abs().round_().clamp_(min=1).copysign_(multiples)
            return multiples.clamp_(*self.multiples).mul_(scale_unit), minima
        scales = multiples.round_().clamp_(1, self.multiples[1]).mul_(scale_unit)
        return scales, (minima / minimum_unit).round_().clamp_(*self.multiples).mul_(minimum_unit)

    def _best(self, groups: Tensor, cost: Tensor, scales: Tensor, minima: Tensor) -> tuple[Tensor, Tensor]:
        exact = self._in_levels(groups, scales, minima)
        errors = _weighted(cost, exact.sub_(self._nearest(exact)).square_()).mul_(scales.square())
        best = position_of_least(errors)
        return scales.gather(3, best), minima.gather(3, best)

    def _least_squares(self, groups: Tensor, cost: Tensor, scale: Tensor, minimum: Tensor) -> tuple[Tensor, Tensor]:
        """Return the scale and minimum that suit the levels best."""
        levels = self._nearest(self._in_levels(groups, scale, minimum))
        shares = cost / cost.sum(-1, keepdim=True)
        mean_level = _weighted(shares, levels) if self._has_minimum else 0
        levels -= mean_level
        scale = _weighted(shares, levels * groups) / _weighted(shares, levels.square()).clamp_(min=1e-12)
        return scale, scale * mean_level - _weighted(shares, groups) if self._has_minimum else minimum

    def _in_levels(self, groups: Tensor, scales: Tensor, minima: Tensor) -> Tensor:
        inverse = scales.reciprocal()
        return torch.addcmul(minima * inverse, groups, inverse) if self._has_minimum else groups * inverse

    def _nearest(self, exact: Tensor) -> Tensor:
        clamped = exact.clamp(self.lowest, self.highest)
        if not self._is_uneven:
            return clamped.round_()
        halves = clamped.sub_(self.lowest).mul_(2).long().view(-1, self.group * exact.shape[-1])
        return _iq4_tables(exact.device)[0].expand(len(halves), -1).gather(1, halves).view_as(exact)


def _weighted(cost: Tensor, values: Tensor) -> Tensor:
    """Return the weighted sum over each group."""
    return torch.bmm(cost, values.view(len(cost), cost.shape[2], -1)).view_as(values[:, :, :1])


def _extreme(low: Tensor, high: Tensor) -> Tensor:
    return torch.maximum(high, -low).copysign_(high + low)


def position_of_least(errors: Tensor) -> Tensor:
    """Return where along the last axis but one the errors, which are lost and must not be negative, are least.

    The position replaces the lowest bits of each error, because a plain minimum is far faster than `argmin`.
    """
    count = errors.shape[-2]
    room, positions = 2 ** (count - 1).bit_length(), torch.arange(count, dtype=torch.int32, device=errors.device)
    marked = errors.view(torch.int32).bitwise_and_(-room).bitwise_or_(positions[:, None])
    return marked.amin(-2, keepdim=True).bitwise_and_(room - 1).long()


def as_half(values: Tensor) -> Tensor:
    """Round the values to float16, but to neither zero nor infinity."""
    return values.abs().clamp_(*_HALF_RANGE).half().float().copysign_(values)


@cache
def _on_device(tries: Tries, device: torch.device) -> Tensor:
    return torch.tensor(tries, dtype=torch.float32, device=device)


@cache
def _iq4_tables(device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the nearest level for each half unit above the lowest, and the code for each whole one."""
    levels = torch.tensor(_IQ4_LEVELS, dtype=torch.float32, device=device)
    middles = torch.arange(_IQ4_LEVELS[0] + 0.25, _IQ4_LEVELS[-1] + 0.5, 0.5, device=device)
    codes = (middles[:, None] - levels).abs().argmin(1)
    return levels[codes], codes[::2].to(torch.uint8)


def _spaced(first: float, last: float, count: int) -> list[float]:
    return [first + (last - first) * index / (count - 1) for index in range(count)]


def _extremes(*spans: tuple[float, float, int]) -> Tries:
    return tuple((level,) for span in spans for level in _spaced(*span))


def _ranges(highest: int, inside: float, outside: float) -> Tries:
    margins = _spaced(-inside, outside, 4)
    return tuple((-below, highest + above) for below in margins for above in margins)


GRIDS: dict[str, Grid] = {
    grid.name: grid
    for grid in (
        BlockGrid("Q2_K", 16, 0, 3, _ranges(3, 0.1, 0.7), (0, 15), reach=0.92),
        BlockGrid("Q3_K", 16, -4, 3, _extremes((-4.7, -3.1, 10)), (-32, 31), reach=1.1),
        BlockGrid("Q4_K", 32, 0, 15, _ranges(15, 0.3, 0.6), (0, 63), reach=1.05),
        BlockGrid("Q5_K", 32, 0, 31, _ranges(31, 0.5, 0.5), (0, 63), reach=1.03),
        BlockGrid("Q6_K", 16, -32, 31, _extremes((-32.2, -28, 12)), (-128, 127), reach=1.15),
        BlockGrid("IQ4_XS", 32, -127, 113, _extremes((-140, -104, 6), (100, 125, 4)), (-32, 31), reach=1.2),
        BlockGrid("IQ4_NL", 32, -127, 113, _extremes((-140, -108, 5), (102, 124, 3))),
        BlockGrid("Q4_0", 32, -8, 7, _extremes((-8.8, -6.8, 8))),
        BlockGrid("Q4_1", 32, 0, 15, _ranges(15, 0.3, 0.6)),
        BlockGrid("Q5_0", 32, -16, 15, _extremes((-16.5, -14.1, 8))),
        BlockGrid("Q5_1", 32, 0, 31, _ranges(31, 0.5, 0.5)),
        BlockGrid("Q8_0", 32, -127, 127, _extremes((-127, -123, 4))),
    )
}
