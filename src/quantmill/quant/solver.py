"""Rounding matrices onto a grid, plainly or so that each error is made up for by the weights still to be rounded.

Columns are taken a step at a time, as in GPTQ, and each step's scales are fitted to the weights as they then stand.
Given the Hessian of the outputs too, rows are taken a band at a time in the same way.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from quantmill.quant.factor import Factor
from quantmill.quant.grids import Grid
from quantmill.quant.uniform import Scales, Uniform


class Solution(NamedTuple):
    packed: Tensor  # uint8 [matrices, rows, bytes]
    errors: Tensor  # [matrices, rows, columns]: the weights less what `packed` decodes to
    costs: Tensor  # [matrices, rows]: the errors as the Hessian of the inputs weighs them


def rows_at_once(device: torch.device) -> int:
    """Over all matrices. A CPU wants the candidates of a step in its cache, and a GPU wants few, large calls."""
    return 1024 if device.type == "cpu" else 131072


def plain(weights: Tensor, grid: Grid, importance: Tensor) -> Solution:
    """`weights` is [matrices, rows, columns], and `importance` the diagonal of the Hessian."""
    matrices, rows, _ = weights.shape
    columns = weights.mT.contiguous()
    steps, importance = columns.view(-1, grid.step, rows), importance.reshape(-1, grid.step)
    count = max(1, rows_at_once(weights.device) // rows)
    batches = zip(
        *(tensor.split(count) for tensor in (steps, importance, grid.units(columns).flatten(0, 1))), strict=True
    )
    rounded = [grid.round(*batch) for batch in batches]
    errors = (steps - torch.cat([step.values for step in rounded])).view_as(columns)
    parts = [
        torch.cat(part).unflatten(0, (matrices, -1)) for part in zip(*(step.parts for step in rounded), strict=True)
    ]
    costs = importance.view(matrices, 1, -1) @ errors.square()
    return Solution(grid.pack(tuple(parts)), errors.mT, costs[:, 0])


def onto_levels(weights: Tensor, grid: Uniform, scales: Scales, inputs: Factor) -> Tensor:
    """With scales that are settled, single columns can make up for each other. Returns the levels."""
    matrices, _, columns = weights.shape
    order, index = inputs.order.expand(matrices, -1), torch.arange(matrices, device=weights.device)[:, None]
    scale, zero, spread = scales.scale.mT.contiguous(), scales.zero.mT.contiguous(), inputs.spread.gather(1, order)
    errors = weights.mT[index, order]  # each column holds its weights until it is rounded
    levels = torch.empty_like(errors)
    for start, strip in inputs.lower_strips():
        stop = strip.shape[2]
        groups = order[:, start:stop] // (columns // scale.shape[1])
        strip = strip / strip[:, :, start:].diagonal(dim1=1, dim2=2)[:, :, None]
        exact = torch.addcdiv(zero[index, groups], errors[:, start:stop], scale[index, groups])
        sizes = scale[index, groups] * spread[:, start:stop, None]  # of a level, as the factor measures errors
        pending = strip[:, :, :start] @ errors[:, :start]
        for at, (aim, size, earlier) in enumerate(zip(*(t.split(1, 1) for t in (exact, sizes, pending)), strict=True)):
            column = start + at
            earlier.baddbmm_(strip[:, at : at + 1, start:column], errors[:, start:column])
            level = levels[:, column : column + 1] = grid.nearest(torch.addcdiv(aim, earlier, size))
            torch.mul(aim - level, size, out=errors[:, column : column + 1])
    return levels[index, order.argsort(1)].mT


class GPTQ:
    """Holds what the Hessians of some matrices give, so that they can be rounded onto several grids."""

    def __init__(self, inputs: Factor) -> None:
        self._step, self._feedback = inputs.step, inputs.feedback()
        order = inputs.order.expand_as(inputs.spread)
        self._spread = inputs.spread.gather(1, order).view(len(order), -1, self._step, 1)
        self._order = order[:, :: self._step] // self._step
        self._matrices = torch.arange(len(order), device=order.device)[:, None]

    def solve(self, weights: Tensor, grid: Grid, outputs: Factor | None = None) -> Solution:
        """`weights` is [matrices, rows, columns]."""
        if outputs is None:
            return self._columns(weights, grid)
        order = outputs.order.expand(len(weights), -1)
        errors = weights[self._matrices, order]  # each band holds its weights until it is rounded
        packed, costs = [], []
        for feedback, _ in outputs.feedback():
            _, height, start = feedback.shape
            correction = feedback @ errors[:, :start]
            band = self._columns(errors[:, start : start + height] + correction, grid)
            errors[:, start : start + height] = band.errors - correction
            packed.append(band.packed)
            costs.append(band.costs)
        back = (self._matrices, order.argsort(1))
        return Solution(torch.cat(packed, 1)[back], errors[back], torch.cat(costs, 1)[back])

    def _columns(self, weights: Tensor, grid: Grid) -> Solution:
        matrices, rows, _ = weights.shape
        natural = weights.mT.contiguous()
        units = grid.units(natural)[self._matrices, self._order]
        errors = natural.view(matrices, -1, self._step, rows)[self._matrices, self._order]  # as `errors` above
        costs, steps = weights.new_zeros(matrices, 1, rows), []
        for index, (feedback, importance) in enumerate(self._feedback):
            spread, original = self._spread[:, index], errors[:, index]
            aim = torch.addcdiv(original, feedback @ errors[:, :index].flatten(1, 2), spread)
            importance = importance * spread[:, :, 0].square()
            rounded = grid.round(aim, importance, units[:, index])
            costs.baddbmm_(importance[:, None], aim.sub_(rounded.values).square_())
            original.sub_(rounded.values).mul_(spread)
            steps.append(rounded.parts)
        back = (self._matrices, self._order.argsort(1))
        packed = grid.pack(tuple(torch.stack(part, 1)[back] for part in zip(*steps, strict=True)))
        return Solution(packed, errors.div_(self._spread)[back].flatten(1, 2).mT, costs[:, 0])
