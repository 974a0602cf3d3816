"""The plain loop of GPTQ takes a step of columns, and a band of rows, at a time. The solver is held to its results."""

import torch
from torch import Tensor

from quantmill.quant.factor import Factor
from quantmill.quant.grids import Grid
from quantmill.quant.solver import Solution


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
