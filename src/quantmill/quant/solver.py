"""This module rounds matrices onto a grid, plainly or so that the unrounded weights make up for each error.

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
    packed: Tensor  # This is uint8 [matrices, rows, bytes].
    errors: Tensor  # These are the weights less what `packed` decodes to, [matrices, rows, columns].
    costs: Tensor  # These are the errors as the Hessian of the inputs weighs them, [matrices, rows].


def rows_at_once(device: torch.device) -> int:
    """Return how many rows to round together. A CPU wants a step in its cache, and a GPU wants few, large calls."""
    return 1024 if device.type == "cpu" else 131072


def plain(weights: Tensor, grid: Grid, importance: Tensor) -> Solution:
    """Round weights [matrices, rows, columns] without compensation. `importance` is the diagonal of the Hessian."""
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
    """Return the levels that GPTQ gives with fixed scales, with which single columns can make up for each other."""
    matrices, _, columns = weights.shape
    order, index = inputs.order.expand(matrices, -1), torch.arange(matrices, device=weights.device)[:, None]
    scale, zero, spread = scales.scale.mT.contiguous(), scales.zero.mT.contiguous(), inputs.spread.gather(1, order)
    errors = weights.mT[index, order]  # Each column holds its weights until it is rounded.
    levels = torch.empty_like(errors)
    for start, strip in inputs.lower_strips():
        stop = strip.shape[2]
        groups = order[:, start:stop] // (columns // scale.shape[1])
        strip = strip / strip[:, :, start:].diagonal(dim1=1, dim2=2)[:, :, None]
        strip = strip.expand(matrices, -1, -1)  # Experts that pool their Hessian have one strip for all.
        exact = torch.addcdiv(zero[index, groups], errors[:, start:stop], scale[index, groups])
        sizes = scale[index, groups] * spread[:, start:stop, None]  # These are in the factor's units.
        pending = strip[:, :, :start] @ errors[:, :start]
        for at, (aim, size, earlier) in enumerate(zip(*(t.split(1, 1) for t in (exact, sizes, pending)), strict=True)):
            column = start + at
            earlier.baddbmm_(strip[:, at : at + 1, start:column], errors[:, start:column])
            level = levels[:, column : column + 1] = grid.nearest(torch.addcdiv(aim, earlier, size))
            torch.mul(aim - level, size, out=errors[:, column : column + 1])
    return levels[index, order.argsort(1)].mT


class GPTQ:
    """This prepares the error feedback of some matrices once, so that they can be rounded onto several grids."""

    def __init__(self, inputs: Factor) -> None:
        self._step, self._feedback = inputs.step, inputs.feedback()
        order = inputs.order.expand_as(inputs.spread)
        self._spread = inputs.spread.gather(1, order).view(len(order), -1, self._step, 1)
        self._order = order[:, :: self._step] // self._step
        self._matrices = torch.arange(len(order), device=order.device)[:, None]

    def solve(self, weights: Tensor, grid: Grid, outputs: Factor | None = None) -> Solution:
        """Round weights [matrices, rows, columns]. With the factor of the outputs' Hessian, rows compensate too."""
        if outputs is None:
            return self._columns(weights, grid)
        order = outputs.order.expand(len(weights), -1)
        errors = weights[self._matrices, order]  # Each band holds its weights until it is rounded.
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
        errors = natural.view(matrices, -1, self._step, rows)[self._matrices, self._order]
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
