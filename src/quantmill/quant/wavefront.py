"""The solver rounds matrices so that the unrounded weights make up for each error, in few and large operations.

Columns are taken a step at a time, as in GPTQ, and each step's scales are fitted to the weights as they then stand.
A panel is a few steps, and gets the errors of all earlier panels in one product. Given the Hessian of the outputs too,
rows are cut into bands that pass errors on in the same way. A band then needs only to stay one panel behind the band
before it, so a whole diagonal of tiles is rounded at once.
"""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from quantmill.quant import precision
from quantmill.quant.factor import Factor
from quantmill.quant.grids import Grid
from quantmill.quant.replay import Replayer
from quantmill.quant.solver import Solution


class Wavefront:
    """This prepares the error feedback of some matrices once, so that several slabs of their rows can use it."""

    def __init__(self, inputs: Factor, replayer: Replayer | None = None) -> None:
        matrices, self._step = len(inputs.spread), inputs.step
        self._replayer, self._panel = replayer or Replayer(), inputs.panel
        self._type = torch.bfloat16 if precision.halves(inputs.spread.expand(self._panel, -1, -1)) else torch.float32
        order = inputs.order.expand(matrices, -1)
        self._order = order[:, :: self._step] // self._step
        self._matrices = torch.arange(matrices, device=order.device)[:, None]
        self._spread = inputs.spread.gather(1, order).view(matrices, -1, self._panel, 1)

        self._earlier, within, costs = [], [], []
        for feedback, cost in inputs.panel_feedback():
            self._earlier.append(feedback[:, :, : -self._panel].to(self._type).contiguous())
            within.append(feedback[:, :, -self._panel :].clone())
            costs.append(cost)
        # Between panels, errors are in the factor's units, which experts may share. Within one they are weights.
        self._within = torch.stack(within, 1) * self._spread.mT / self._spread
        self._importance = torch.stack(costs, 1) * self._spread[..., 0].square()

    def solve(
        self, weights: Tensor, grid: Grid, outputs: Factor | None = None, units: Tensor | None = None
    ) -> Solution:
        """Round weights [matrices, rows, columns]. With the factor of the outputs' Hessian, rows compensate too.

        `units` are the scales that are settled first, if the caller has fitted better ones than the grid would.
        """
        (matrices, rows, columns), panels = weights.shape, len(self._earlier)
        height, above = (outputs.step, self._row_feedback(outputs)) if outputs else (rows, [])
        if outputs:
            row_order = outputs.order.expand(matrices, -1)
            weights = functional.pad(weights[self._matrices, row_order], (0, 0, 0, -rows % height))
            if units is not None:
                units = units.gather(3, row_order[:, None, None].expand_as(units))
                units = functional.pad(units, (0, -rows % height), value=1)
        bands, natural = weights.shape[1] // height, weights.mT.contiguous()

        def tiled(steps: Tensor) -> Tensor:
            """Put steps [matrices, steps, any, rows] in order, as [matrices, panels, steps, any, bands, height]."""
            ordered = steps[self._matrices, self._order]
            return ordered.view(matrices, panels, self._panel // self._step, steps.shape[2], bands, height)

        def diagonal(tiles: Tensor, time: int) -> Tensor:
            """Return a view of the tiles that are due, the last band first, as [matrices, tiles, ..., height]."""
            strides, band, panel = tiles.stride(), due[0], time - due[0]
            shape = (matrices, len(due), *tiles.shape[2:-2], height)
            offset = tiles.storage_offset() + panel * strides[1] + band * strides[-2]
            return tiles.as_strided(shape, (strides[0], strides[1] - strides[-2], *strides[2:-2], 1), offset)

        units = tiled(grid.units(natural) if units is None else units)
        errors = tiled(natural.view(matrices, -1, self._step, bands * height)).flatten(2, 3)  # These start as weights.
        del natural, weights
        passed_on = errors.new_empty(bands, matrices, columns, height, dtype=self._type)
        passed_down = torch.empty_like(errors, dtype=self._type).flatten(3) if above else errors
        costs, parts = errors.new_zeros(matrices, bands, height), list[Tensor]()

        for time in range(panels + bands - 1):
            due = range(min(time, bands - 1), max(time - panels, -1), -1)
            own = slice(time - due[0], time - due[-1] + 1)
            original = diagonal(errors, time)
            base, carried = original.clone(), torch.empty_like(original)
            for tile, band in enumerate(due):
                if band:
                    base[:, tile] += passed_down[:, time - band, :, : band * height] @ above[band]
                earlier = self._earlier[time - band]
                carried[:, tile] = earlier @ passed_on[band, :, : earlier.shape[2]] if time > band else 0
            aims = torch.addcdiv(base, carried, self._spread[:, own])
            given = (base, aims, self._within[:, own], self._importance[:, own], diagonal(units, time))
            values, cost, *found = self._replayer.run(
                grid, partial(_round_panel, grid), [t.flatten(0, 1) for t in given]
            )
            original -= values.view_as(base)
            left = base.sub_(values.view_as(base))
            for tile, band in enumerate(due):
                panel = time - band
                columns_done = passed_on[band, :, panel * self._panel : (panel + 1) * self._panel]
                torch.mul(left[:, tile], self._spread[:, panel], out=columns_done)
            if above:
                diagonal(passed_down.view_as(errors), time).copy_(original)
            costs[:, due[-1] : due[0] + 1] += cost.view(matrices, -1, height).flip(1)
            parts = parts or [part.new_empty(matrices, panels, *part.shape[1:-1], bands, height) for part in found]
            for whole, part in zip(parts, found, strict=True):
                diagonal(whole, time).copy_(part.unflatten(0, (matrices, -1)))

        back = (self._matrices, self._order.argsort(1))
        packed = grid.pack(tuple(part.flatten(4).flatten(1, 2)[back] for part in parts))
        errors = errors.view(matrices, -1, self._step, bands * height)[back].flatten(1, 2).mT
        solution = Solution(packed, errors, costs.flatten(1))
        return Solution(*(part[self._matrices, row_order.argsort(1)] for part in solution)) if outputs else solution

    def _row_feedback(self, outputs: Factor) -> list[Tensor]:
        """Return, for each band, the map from the errors of the rows above it to its correction."""
        padded = (functional.pad(own, (0, 0, 0, outputs.step - own.shape[1])) for own, _ in outputs.feedback())
        return [feedback.to(self._type).mT for feedback in padded]


def _round_panel(grid: Grid, base: Tensor, aims: Tensor, within: Tensor, costs: Tensor, units: Tensor) -> list[Tensor]:
    """Round tiles [tiles, panel, height]. Return their values, the rows' costs, and the stored parts.

    Errors count from `base`, and `aims` already make up for those of the earlier panels.
    Nothing here waits for the device, so a GPU can replay it.
    """
    left, misses, steps = torch.empty_like(base), torch.empty_like(base), []
    for index, start in enumerate(range(0, base.shape[1], grid.step)):
        own = slice(start, start + grid.step)
        aim = torch.baddbmm(aims[:, own], within[:, own, :start], left[:, :start])
        rounded = grid.round(aim, costs[:, own], units[:, index])
        torch.sub(base[:, own], rounded.values, out=left[:, own])
        torch.sub(aim, rounded.values, out=misses[:, own])
        steps.append((rounded.values, *rounded.parts))
    values, *parts = (torch.stack(part, 1) for part in zip(*steps, strict=True))
    return [values, costs[:, None] @ misses.square_(), *parts]
