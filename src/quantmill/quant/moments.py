"""A Hessian is the sum of the second moments of the vectors that enter a matrix, or of its outputs' gradients."""

from dataclasses import dataclass

import torch
from torch import Tensor

from quantmill.quant import precision
from quantmill.quant.sinks import Sinks

_STRIP = 256
_LEAST_WEIGHT = 1e-4


@dataclass
class Moments:
    """This holds sums of outer products for each of a tensor's matrices. A tensor of experts has one matrix for each.

    Every vector is first scaled to unit length, since its length says little about how much the output depends on it.
    """

    counts: list[int]
    diagonal: Tensor  # Its shape is [matrices, size].
    strips: list[Tensor]  # These hold the lower triangle, each as [Hessians, rows, columns].
    squares: Tensor  # These sum the squares of the vectors as they came, as an importance matrix does.

    @staticmethod
    def empty(matrices: int, size: int, device: torch.device, hessians: int | None = None) -> "Moments":
        """Start with a Hessian for each matrix. With one in all they pool it, and with none only diagonals are kept."""
        hessians = matrices if hessians is None else hessians
        ends = [(start, min(start + _STRIP, size)) for start in range(0, size if hessians else 0, _STRIP)]
        strips = [torch.zeros(hessians, stop - start, stop, device=device) for start, stop in ends]
        diagonal = torch.zeros(matrices, size, device=device)
        return Moments([0] * matrices, diagonal, strips, diagonal.clone())

    @property
    def pooled(self) -> bool:
        return len(self.strips[0]) < len(self.counts)

    def add(self, vectors: Tensor, matrix: int = 0, weights: Tensor | None = None, *, rough: bool = False) -> None:
        """Add vectors [count, size]. With `weights`, each is scaled to that length in place of 1."""
        lengths = vectors.norm(dim=1, keepdim=True).clamp_(min=1e-20)
        if weights is not None:
            lengths /= weights[:, None].abs().clamp(min=_LEAST_WEIGHT)
        unit = vectors / lengths
        self.counts[matrix] += len(unit)
        halved = rough and self.strips and precision.halves(unit)
        # The contiguous layout is a third faster in bfloat16.
        self._add_products(precision.halved(unit).T.contiguous() if halved else unit.T, matrix)
        self.diagonal[matrix] += unit.square_().sum(0)
        self.squares[matrix] += lengths[:, 0].square() @ unit

    def add_sinks(self, sinks: Sinks) -> None:
        """Give sinks their share. A Hessian that experts pool is left alone, as a sink says nothing of the others."""
        scale = self.diagonal.sum().sqrt()
        for matrix in sinks.matrices.unique().tolist():
            vectors = sinks.vectors[sinks.matrices == matrix] * scale
            if not self.pooled:
                self._add_products(vectors.T, matrix)
            self.diagonal[matrix] += vectors.square().sum(0)

    def _add_products(self, factors: Tensor, matrix: int) -> None:
        """Add the outer products of the columns of `factors` to a matrix's Hessian."""
        for strip in self.strips:
            _, height, stop = strip.shape
            strip[0 if self.pooled else matrix] += factors[stop - height : stop] @ factors[:stop].T

    def merge(self, other: "Moments", weight: float = 1.0) -> None:
        self.counts = [ours + theirs for ours, theirs in zip(self.counts, other.counts, strict=True)]
        for ours, theirs in zip([self.diagonal, *self.strips], [other.diagonal, *other.strips], strict=True):
            ours.add_(theirs, alpha=weight)

    def cast(self, dtype: torch.dtype) -> "Moments":
        """Return the moments in another type. The error of bfloat16 is far below the damping that is added later."""
        return Moments(self.counts, self.diagonal, [strip.to(dtype) for strip in self.strips], self.squares)

    def dense(self, matrices: slice) -> Tensor:
        size = self.diagonal.shape[1]
        dense = self.diagonal.new_empty(len(self.strips[0][matrices]), size, size)
        for strip in self.strips:
            _, height, stop = strip.shape
            dense[:, :stop, stop - height : stop] = strip[matrices].mT
            dense[:, stop - height : stop, :stop] = strip[matrices]
        return dense
