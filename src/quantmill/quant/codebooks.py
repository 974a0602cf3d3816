"""These grids round to the IQ1, IQ2 and IQ3 types, which store each run of 4 or 8 weights as an index into a codebook.

A weight is unit * odd multiple * codeword * sign. The unit is a float16 for each block of 256 weights, and the multiple
belongs to a group of 16 or 32. The nearest codewords are found for each multiple that is worth trying.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from quantmill.config.gguf_types import TWO_BIT_TYPE
from quantmill.quant.grids import GRIDS, STEP, SUPERBLOCK, Grid, Rounded, as_half, position_of_least
from quantmill.quant.nearest import Cells, Finder
from quantmill.quant.packing import bit_fields
from quantmill.quant.two_bit import TwoBitGrid

_SIGN_RUN = 8  # The signs of this many weights are stored together.
# A block's scales reach past its largest weight by the first of these factors, and a group's tries centre on no less
# than the second. Otherwise an outlier would be cut short, and such weights are often the most important ones.
_BLOCK_PEAK, _GROUP_PEAK = 1.05, 0.92
_TRIES = 4  # This many multiples are tried, around the one that is estimated for a group.
_SHIFT = 0.125  # The IQ1 types move a codeword up or down by this much.


class _Fields(NamedTuple):
    """These are the stored fields of some blocks, each as integers [blocks, any]."""

    codes: Tensor  # For the IQ1 types, the bit above the codebook's index says that the shift is negative.
    signs: Tensor  # Each is a byte with a bit set for every negative weight of a run of 8.
    scales: Tensor  # The odd multiple is 2 * scale + 1.
    unit: Tensor  # These are the bits of the float16.


@dataclass(frozen=True)
class CodebookGrid:
    name: str
    group: int
    factor: float  # The engine multiplies the stored unit by this.
    layout: Callable[[_Fields], list[Tensor]]
    cells: Cells
    sign_bits: int = 8  # With 7, each run has an even number of minuses. With 0, the codewords are shifted instead.
    shift_group: int = 0  # This many weights share the direction of the shift.
    gain: float = 1.03  # The best scale is about this many times the one that gives a group's fourth moment.
    reach: float = 1.15  # A block's largest scale is this many times the one that its widest group needs.
    step: int = STEP

    @property
    def _highest_scale(self) -> int:
        return 15 if self.sign_bits else 7

    def units(self, weights: Tensor) -> Tensor:
        matrices, columns, rows = weights.shape
        groups = weights.view(matrices, columns // SUPERBLOCK, -1, self.group, rows)
        widest = self._matching_scale(groups, 3, _BLOCK_PEAK / self.reach).amax(2, keepdim=True)
        units = as_half(self.reach * widest / (self.factor * (2 * self._highest_scale + 1)))
        return units.repeat_interleave(SUPERBLOCK // STEP, 1)

    def round(self, weights: Tensor, importance: Tensor, units: Tensor) -> Rounded:
        matrices, _, rows = weights.shape
        book, unit = _codebook(self.name, weights.device), self.factor * units[:, :, None]
        signs = self._signs(weights, importance)
        targets = (weights * signs).view(matrices, -1, self.group, rows)

        # Scales are [matrices, groups, tries, rows].
        lowest = (self._matching_scale(targets, 2, _GROUP_PEAK)[:, :, None] / unit).sub_(_TRIES).div_(2).round_()
        lowest.clamp_(0, self._highest_scale + 1 - _TRIES)
        scales = lowest + torch.arange(_TRIES, device=weights.device)[:, None]
        sizes = unit * (2 * scales + 1)

        errors, places, shifts = self._search(targets, importance, sizes)
        best = position_of_least(errors)
        places = places.gather(3, best[:, :, None].expand(-1, -1, places.shape[2], -1, -1))
        codes = _finder(self.name, self.cells, weights.device).codes.index_select(0, places.flatten()).view_as(places)
        if shifts is not None:
            codes += len(book) // 2 * shifts.gather(3, best[:, :, None].expand_as(places))
        words = book.index_select(0, codes.flatten()).view(-1, rows, book.shape[1]).mT.reshape(targets.shape)
        values = words.mul_(sizes.gather(2, best)).view_as(weights).mul_(signs)
        scales = scales.gather(2, best)[:, :, 0].to(torch.uint8)
        return Rounded(values, (codes.view(matrices, -1, rows).short(), _sign_bytes(signs), scales, units))

    def pack(self, parts: tuple[Tensor, ...]) -> Tensor:
        matrices, steps, _, rows = parts[0].shape
        blocks = matrices * rows * steps * STEP // SUPERBLOCK
        codes, signs, scales, units = (part.permute(0, 3, 1, 2).reshape(blocks, -1) for part in parts)
        fields = _Fields(codes.long(), signs.long(), scales.long(), units[:, :1].half().view(torch.int16).long())
        return torch.cat(self.layout(fields), 1).view(matrices, rows, -1)

    def _matching_scale(self, groups: Tensor, axis: int, peak: float) -> Tensor:
        """Estimate each group's best scale from its mean fourth power, or from `peak` times its largest weight."""
        squares, (usual, largest) = groups.square(), _levels(self.name)
        spanning = squares.amax(axis).sqrt_().mul_(peak / largest)
        matching = squares.square_().mean(axis).sqrt_().sqrt_().mul_(self.gain / usual)
        return torch.maximum(matching, spanning) if self.sign_bits else matching  # IQ1 has no level for outliers.

    def _signs(self, weights: Tensor, importance: Tensor) -> Tensor:
        """Return each weight's sign. Where a run needs an even number of minuses, its cheapest weight gives way."""
        if not self.sign_bits:
            return torch.ones_like(weights)
        runs = weights.unflatten(1, (-1, _SIGN_RUN))
        signs = torch.ones_like(runs).copysign_(runs)
        if self.sign_bits < _SIGN_RUN:
            cheapest = position_of_least(runs.abs().mul_(importance.view(len(runs), -1, _SIGN_RUN, 1)))
            signs.scatter_(2, cheapest, signs.gather(2, cheapest) * signs.prod(2, keepdim=True))
        return signs.flatten(1, 2)

    def _search(self, targets: Tensor, importance: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """Find the nearest codeword of every vector at every size.

        Return each group's error as [matrices, groups, tries, rows]. The codewords' places in the finder, and for the
        IQ1 types whether each is shifted down, are [matrices, groups, vectors, tries, rows].
        """
        finder = _finder(self.name, self.cells, targets.device)
        (matrices, groups, tries, rows), width = sizes.shape, len(finder.places)
        vectors = (targets[:, :, :, None] / sizes[:, :, None]).view(-1, width, tries * rows)
        costs, shape = importance.reshape(-1, width), (matrices, groups, -1, tries, rows)
        if not self.shift_group:
            errors, places = (found.view(shape) for found in finder.search(vectors, costs))
            return errors.sum(2).mul_(sizes.square()), places, None
        up, down = ([found.view(shape) for found in finder.search(vectors - s, costs)] for s in (_SHIFT, -_SHIFT))
        gain = up[0] - down[0]
        lowered = (gain.sum(2, keepdim=True) if self.shift_group > width else gain).gt(0).expand_as(gain)
        errors, places = (torch.where(lowered, *pair) for pair in zip(down, up, strict=True))
        return errors.sum(2).mul_(sizes.square()), places, lowered.int()


def _sign_bytes(signs: Tensor) -> Tensor:
    """Return a byte for each run of signs [matrices, step, rows], with a bit set for every minus."""
    halves = 0.5 * 2.0 ** torch.arange(_SIGN_RUN, device=signs.device)[:, None]
    return torch.sum(signs.unflatten(1, (-1, _SIGN_RUN)) * halves, 2).neg_().add_(255 / 2).to(torch.uint8)


@cache
def _finder(name: str, cells: Cells, device: torch.device) -> Finder:
    book = _codebook(name, torch.device("cpu"))
    return Finder.build(book[: len(book) // 2] - _SHIFT if name.startswith("IQ1") else book, cells, device)


@cache
def _levels(name: str) -> tuple[float, float]:
    """Return the fourth root of a codebook's mean fourth power, and its largest level."""
    book = _codebook(name, torch.device("cpu"))
    return float(book.square().square_().mean()) ** 0.25, float(book.max())


@cache
def _codebook(name: str, device: torch.device) -> Tensor:
    """Return a type's codewords from the gguf package. Those of IQ1 come twice, shifted up and then down."""
    from gguf import quants

    (kind := getattr(quants, name)).init_grid()
    book = torch.tensor(kind.grid[0, 0], device=device)
    return torch.cat([book + _SHIFT, book - _SHIFT]) if name.startswith("IQ1") else book


def _bytes(values: Tensor, count: int) -> Tensor:
    """Store each value in `count` bytes, the lowest first."""
    return torch.stack([(values >> 8 * index) & 255 for index in range(count)], 2).flatten(1).to(torch.uint8)


def _joined(values: Tensor, bits: int) -> Tensor:
    """Join each four values of `bits` bits into one, with the first in the lowest bits."""
    fours: Tensor = (values & (2**bits - 1)).unflatten(1, (-1, 4))
    return fours[..., 0] | fours[..., 1] << bits | fours[..., 2] << 2 * bits | fours[..., 3] << 3 * bits


def _signs_and_scale(fields: _Fields) -> Tensor:
    return _joined(fields.signs, 7) | fields.scales << 28


def _iq2_xxs(f: _Fields) -> list[Tensor]:
    return [_bytes(f.unit, 2), _bytes(torch.stack([_joined(f.codes, 8), _signs_and_scale(f)], 2).flatten(1), 4)]


def _iq2_xs(f: _Fields) -> list[Tensor]:
    return [_bytes(f.unit, 2), _bytes(f.codes | (f.signs & 127) << 9, 2), bit_fields(f.scales, 4, 1)]


def _iq2_s(f: _Fields) -> list[Tensor]:
    high = bit_fields(f.codes >> 8, 2, 1)
    return [_bytes(f.unit, 2), _bytes(f.codes, 1), _bytes(f.signs, 1), high, bit_fields(f.scales, 4, 1)]


def _iq3_xxs(f: _Fields) -> list[Tensor]:
    return [_bytes(f.unit, 2), _bytes(f.codes, 1), _bytes(_signs_and_scale(f), 4)]


def _iq3_s(f: _Fields) -> list[Tensor]:
    high = bit_fields(f.codes >> 8, 1, 1)
    return [_bytes(f.unit, 2), _bytes(f.codes, 1), high, _bytes(f.signs, 1), bit_fields(f.scales, 4, 1)]


def _iq1_s(f: _Fields) -> list[Tensor]:
    high = _joined(f.codes >> 8, 3) | f.scales << 12 | f.codes[:, ::4] >> 11 << 15
    return [_bytes(f.unit, 2), _bytes(f.codes, 1), _bytes(high, 2)]


def _iq1_m(f: _Fields) -> list[Tensor]:
    """This type has no field for its unit, and spreads it over the top four bits of each word of scales."""
    nibbles = torch.cat([(f.unit >> 4 * index) & 15 for index in range(4)], 1)
    return [_bytes(f.codes, 1), bit_fields(f.codes >> 8, 4, 1), _bytes(_joined(f.scales, 3) | nibbles << 12, 2)]


_IQ1_CELLS, _IQ2_CELLS = Cells(-1.3, 1.3, 4, 8), Cells(2, 46, 4, 8)

CODEBOOK_GRIDS = {
    grid.name: grid
    for grid in (
        CodebookGrid("IQ1_S", 32, 1, _iq1_s, _IQ1_CELLS, sign_bits=0, shift_group=32, gain=0.95),
        CodebookGrid("IQ1_M", 16, 1, _iq1_m, _IQ1_CELLS, sign_bits=0, shift_group=8, gain=0.95),
        CodebookGrid("IQ2_XXS", 32, 1 / 8, _iq2_xxs, _IQ2_CELLS, sign_bits=7),
        CodebookGrid("IQ2_XS", 16, 1 / 8, _iq2_xs, _IQ2_CELLS, sign_bits=7),
        CodebookGrid("IQ2_S", 16, 1 / 8, _iq2_s, _IQ2_CELLS),
        CodebookGrid("IQ3_XXS", 32, 1 / 4, _iq3_xxs, Cells(0, 72, 18, 4), sign_bits=7, gain=1.13),
        CodebookGrid("IQ3_S", 32, 1, _iq3_s, Cells(0, 17, 17, 4), gain=1.16),
    )
}

GGUF_GRIDS: dict[str, Grid] = {**GRIDS, **CODEBOOK_GRIDS, TWO_BIT_TYPE: TwoBitGrid()}
