"""The factor of a Hessian says how the unrounded weights can make up for a rounding error.

With H = L'L and L lower triangular, an error e costs |Le|^2. Strip k of L sees only the steps up to k, so each step can
be aimed at the value that cancels what the earlier ones have left.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from quantmill.quant.moments import Moments

_DENSE_ELEMENTS = 2**24  # The Hessians that are factorized together have at most this many entries.
_RETRIES = 12
_MOST_PANEL = 256
_CHOLESKY_PANEL = 512


@dataclass(frozen=True)
class Factor:
    """Where `order` and `strips` have one matrix and the others several, experts share their correlations."""

    step: int
    order: Tensor  # This is [matrices, size]. The costliest columns come first, when most are left to compensate.
    strips: Tensor  # These are the rows of L in that order, `step` at a time, as bfloat16 [matrices, any].
    spread: Tensor  # This is [matrices, size], and the Hessian is diag(spread) L'L diag(spread).
    diagonal: Tensor  # This is the diagonal of L'L, [matrices, size].

    def __getitem__(self, matrices: slice) -> "Factor":
        own = matrices if len(self.order) > 1 else slice(None)
        return Factor(self.step, self.order[own], self.strips[own], self.spread[matrices], self.diagonal[matrices])

    @staticmethod
    def join(factors: Sequence["Factor"]) -> "Factor":
        if len(factors) == 1:
            return factors[0]
        fields = [
            torch.cat([getattr(factor, name).expand(len(factor.spread), -1) for factor in factors])
            for name in ("order", "strips", "spread", "diagonal")
        ]
        return Factor(factors[0].step, *fields)

    @property
    def importance(self) -> Tensor:
        return self.diagonal * self.spread.square()

    @property
    def panel(self) -> int:
        """Return the columns of a panel, which has the most steps that divide the columns evenly, up to a limit."""
        steps = self.order.shape[1] // self.step
        return self.step * next(count for count in range(_MOST_PANEL // self.step, 0, -1) if steps % count == 0)

    def scaled(self, columns: Tensor) -> "Factor":
        """Return the factor for weights whose columns were multiplied by these scales."""
        return replace(self, spread=self.spread / columns)

    def regrouped(self, step: int) -> "Factor":
        """Return the factor of the same Hessian for a grid that rounds `step` columns at a time, costliest first."""
        is_shared = len(self.order) < len(self.spread)
        order = _costliest_first(self.importance.mean(0, keepdim=True) if is_shared else self.importance, step)
        places = self.order.argsort(1).gather(1, order)
        strips, count = [], max(1, _DENSE_ELEMENTS // order.shape[1] ** 2)
        for first in range(0, len(order), count):
            matrices = slice(first, first + count)
            lower = self[matrices]._lower()
            hessian = lower.mT @ lower
            del lower
            strips.append(_cholesky(hessian, places[matrices], step))
        return replace(self, step=step, order=order, strips=torch.cat(strips))

    def feedback(self) -> list[tuple[Tensor, Tensor]]:
        """Return, for each step, the map from earlier errors to its correction, and the cost of its own errors."""
        steps = []
        for start, strip in self.lower_strips():
            own = strip[:, :, start:]
            identity = torch.eye(own.shape[1], device=own.device)
            inverse = torch.linalg.solve_triangular(own, identity, upper=False)
            steps.append((inverse @ strip[:, :, :start], own.square().sum(1)))
        return steps

    def panel_feedback(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield what `feedback` gives for a panel at a time, with the maps padded to the panel's end."""
        strips, panel, count = self._strips(), self.panel, self.panel // self.step
        for stop in range(panel, self.order.shape[1] + 1, panel):
            lower = self.spread.new_zeros(len(self.order), count, self.step, stop)
            own = lower.new_empty(*lower.shape[:3], self.step)
            for index, (start, strip) in enumerate(itertools.islice(strips, count)):
                lower[:, index, :, :start], own[:, index] = strip[:, :, :start], strip[:, :, start:]
            identity = torch.eye(self.step, device=own.device)
            inverse = torch.linalg.solve_triangular(own, identity, upper=False)
            yield (inverse @ lower).flatten(1, 2), own.square().sum(2).flatten(1)

    def compensated_importance(self) -> Tensor:
        """Return the cost of squared error in each column, once the later steps have made up for what they can."""
        costs = torch.cat([strip[:, :, start:].float().square().sum(1) for start, strip in self._strips()], 1)
        return costs.gather(1, self.order.argsort(1)) * self.spread.square()

    def spread_errors(self, misses: Tensor) -> Tensor:
        """Return the errors [matrices, rows, columns] that compensation leaves, if its steps have these misses."""
        order, spread = self.order[:, None].expand_as(misses), self.spread[:, None]
        errors, panel = (misses * spread).gather(2, order).mT.contiguous(), self.panel
        for feedback, _ in self.panel_feedback():
            start, own = feedback.shape[2] - panel, errors[:, feedback.shape[2] - panel : feedback.shape[2]]
            own -= feedback[:, :, :start] @ errors[:, :start]
            own.copy_(torch.linalg.solve_triangular(feedback[:, :, start:], own, upper=False, unitriangular=True))
        return torch.empty_like(misses).scatter_(2, order, errors.mT).div_(spread)

    def solve(self, rows: Tensor) -> Tensor:
        """Return `rows` [matrices, any, size] times the inverse of the Hessian."""
        order, spread, lower = self.order[:, None].expand_as(rows), self.spread[:, None], self._lower()
        halfway = torch.linalg.solve_triangular(lower, (rows / spread).gather(2, order), upper=False, left=False)
        solved = torch.linalg.solve_triangular(lower.mT, halfway, upper=True, left=False)
        return torch.empty_like(rows).scatter_(2, order, solved).div_(spread)

    def lower_strips(self) -> Iterator[tuple[int, Tensor]]:
        return ((start, strip.float()) for start, strip in self._strips())

    def _lower(self) -> Tensor:
        size = self.order.shape[1]
        lower = self.spread.new_zeros(len(self.order), size, size)
        for start, strip in self._strips():
            lower[:, start : start + self.step, : strip.shape[2]] = strip
        return lower

    def _strips(self) -> Iterator[tuple[int, Tensor]]:
        size, offset = self.order.shape[1], 0
        for start in range(0, size, self.step):
            stop = min(start + self.step, size)
            elements = (stop - start) * stop
            yield start, self.strips[:, offset : offset + elements].view(-1, stop - start, stop)
            offset += elements


def factorize(moments: Moments, step: int, *, together: int, scales: Tensor | None = None) -> Factor:
    """Damp and factorize Hessians, in runs of `together` columns ordered for weights that `scales` will multiply."""
    size, device = moments.diagonal.shape[1], moments.diagonal.device
    sums, counts = moments.diagonal, torch.tensor(moments.counts, device=device)[:, None]
    own = _damped(sums, counts)
    if moments.pooled:
        sums, counts = sums.sum(0, keepdim=True), counts.sum(0, keepdim=True)
    diagonal, totals = _damped(sums, counts), sums.sum(1).clamp(min=1e-20)
    order = _costliest_first(diagonal if scales is None else diagonal / scales[: len(diagonal)].square(), together)
    strips, count = [], max(1, _DENSE_ELEMENTS // size**2)
    for first in range(0, len(diagonal), count):
        matrices = slice(first, first + count)
        hessian = moments.dense(matrices).div_(totals[matrices, None, None])
        hessian.diagonal(dim1=1, dim2=2).copy_(diagonal[matrices])
        strips.append(_cholesky(hessian, order[matrices], step))
    return Factor(step, order, torch.cat(strips), (own / diagonal).sqrt(), diagonal.expand_as(own).contiguous())


def importance(moments: Moments) -> Tensor:
    """Return the damped diagonal of the Hessians, which is the cost of squared error in each column."""
    return _damped(moments.diagonal, torch.tensor(moments.counts, device=moments.diagonal.device)[:, None])


def _damped(sums: Tensor, counts: Tensor) -> Tensor:
    """Damp a diagonal heavily, which carries over to other text best, and the more so the fewer tokens it has."""
    size = sums.shape[1]
    shares = sums / sums.sum(1, keepdim=True).clamp(min=1e-20)
    typical = shares.median(1, keepdim=True).values.clamp(min=1e-3 / size)
    return 1.01 * shares + typical * (0.1 + 3 * size / counts.clamp(min=1))


def _costliest_first(diagonal: Tensor, together: int) -> Tensor:
    runs = diagonal.view(len(diagonal), -1, together).sum(2).argsort(dim=1, descending=True, stable=True)
    return (runs[:, :, None] * together + torch.arange(together, device=runs.device)).flatten(1)


def _cholesky(hessian: Tensor, order: Tensor, step: int) -> Tensor:
    """Return the strips of L, which is Cholesky's factor in the reverse order read backwards. `hessian` is lost."""
    backwards, size = order.flip(1), order.shape[1]
    for matrix, positions in zip(hessian, backwards, strict=True):
        torch.gather(matrix.index_select(0, positions), 1, positions.expand(size, -1), out=matrix)
    for attempt in range(_RETRIES):
        lower, failures = _in_panels(hessian) if hessian.is_cpu else torch.linalg.cholesky_ex(hessian)
        if not failures.any():
            break
        hessian.diagonal(dim1=1, dim2=2).mul_(1 + 0.02 * 4**attempt * (failures[:, None] > 0))
    else:
        raise ValueError("the Hessian is not finite")
    strips = (lower.mT[:, max(0, stop - step) : stop, max(0, stop - step) :] for stop in range(size, 0, -step))
    return torch.cat([strip.flip(1, 2).bfloat16().flatten(1) for strip in strips], 1)


def _in_panels(hessian: Tensor) -> tuple[Tensor, Tensor]:
    """Return what `cholesky_ex` does. Most of the work is then in products, which some CPUs run thrice as fast."""
    lower, failures = torch.zeros_like(hessian), torch.zeros(len(hessian), dtype=torch.bool)
    for start in range(0, hessian.shape[1], _CHOLESKY_PANEL):
        own, stop = slice(start, start + _CHOLESKY_PANEL), start + _CHOLESKY_PANEL
        for whole, done in zip(hessian, lower, strict=True):
            torch.sub(whole[start:, own], done[start:, :start] @ done[own, :start].T, out=done[start:, own])
        lower[:, own, own], failed = torch.linalg.cholesky_ex(lower[:, own, own])
        failures |= failed > 0
        lower[:, stop:, own] = torch.linalg.solve_triangular(
            lower[:, own, own].mT, lower[:, stop:, own], upper=True, left=False
        )
    return lower, failures
