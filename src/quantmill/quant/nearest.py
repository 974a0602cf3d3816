"""The nearest codeword of a vector can be found without trying them all.

Space is cut into cells, and each cell lists the few codewords that lie nearest to its centre. Only those are compared
with a vector, by the true weighted distance. Vectors are laid out [sets, width, count].
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

_CENTRES_AT_ONCE = 1024


class Cells(NamedTuple):
    """Each axis is cut into equal `parts` between `low` and `high`, and the outer two reach to infinity."""

    low: float
    high: float
    parts: int
    listed: int  # Each cell lists this many codewords. It is a power of two.


@dataclass(frozen=True)
class Finder:
    cells: Cells
    origin: float  # A packed coordinate counts units up from the origin.
    unit: float
    words: Tensor  # Each int32 of [listed, cells] holds all the coordinates of one codeword.
    codes: Tensor  # These are the indices of those codewords, [cells * listed].
    strides: Tensor  # These turn the parts that a vector lies in into the number of its cell, [1, 1, width].
    places: Tensor  # These are the values of the lowest bit of each packed coordinate, [width, 1].
    masks: Tensor
    slots: Tensor

    @staticmethod
    def build(book: Tensor, cells: Cells, device: torch.device) -> "Finder":
        """Prepare to search a codebook [codewords, width]. The CPU builds the tables, so all devices agree on them."""
        width, side = book.shape[1], (cells.high - cells.low) / cells.parts
        axis = cells.low + side * (torch.arange(cells.parts) + 0.5)
        centres, lengths = torch.cartesian_prod(*[axis] * width), book.square().sum(1)
        codes = torch.cat(
            [
                torch.addmm(lengths, some, book.T, alpha=-2).topk(cells.listed, largest=False).indices
                for some in centres.split(_CENTRES_AT_ONCE)
            ]
        )
        bits = 32 // width
        origin, unit = float(book.min()), float(book.max() - book.min()) / (2 ** (bits - 1) - 2)
        places = 2 ** (bits * torch.arange(width))
        words = (((book - origin) / unit).round().long() * places).sum(1).int()
        tables = (
            words[codes].T.contiguous(),
            codes.flatten().int(),
            (cells.parts ** torch.arange(width - 1, -1, -1)).float()[None, None],
            places.float()[:, None],
            (places * (2 ** (bits - 1) - 1)).int()[None, :, None],
            torch.arange(cells.listed, dtype=torch.int32)[:, None],
        )
        return Finder(cells, origin, unit, *(table.to(device) for table in tables))

    def search(self, vectors: Tensor, costs: Tensor) -> tuple[Tensor, Tensor]:
        """Return each vector's weighted squared distance from its codeword, and where `codes` has that codeword.

        `costs` weighs the coordinates of each set, as [sets, width]. Both results are [sets, count].
        """
        (sets, width, count), (low, high, parts, listed) = vectors.shape, self.cells
        position = (vectors - low).mul_(parts / (high - low)).clamp_(0, parts - 1).floor_()
        cell = torch.bmm(self.strides.expand(sets, -1, -1), position).long()
        words = self.words.expand(sets, -1, -1).gather(2, cell.expand(-1, listed, -1))
        # A coordinate is masked but not shifted down. The vector is scaled up to meet it, which saves a pass.
        scales = self.places / self.unit
        offsets = (words.view(sets, 1, -1) & self.masks).float().view(sets, width, listed, count)
        offsets.sub_(torch.addcmul(-self.origin * scales, vectors, scales)[:, :, None]).square_()
        distances = torch.bmm(costs[:, None] / scales.T.square(), offsets.view(sets, width, -1)).view(sets, listed, -1)
        # The slot replaces the lowest bits of each distance, as a plain minimum is far faster than one with a position.
        least = distances.view(torch.int32).bitwise_and_(-listed).bitwise_or_(self.slots).amin(1)
        return least.view(torch.float32), torch.add(least & (listed - 1), cell[:, 0], alpha=listed)
