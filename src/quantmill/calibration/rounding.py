"""Whole parameters are rounded onto a uniform grid in three ways: to the nearest level, as GPTQ does, or as SINQ does.

The levels and scales that come out belong to no file format.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from quantmill.calibration.memory import SLAB_ELEMENTS
from quantmill.calibration.store import Statistics
from quantmill.model.matrices import Matrix
from quantmill.quant import balance, solver
from quantmill.quant.factor import Factor
from quantmill.quant.floats import Float4
from quantmill.quant.uniform import FixedScales, Scales, Uniform
from quantmill.quant.wavefront import Wavefront

_CHUNK_ELEMENTS = 2**24  # Experts are rounded together up to this many weights.


class Unrounded(NamedTuple):
    """This is what a method is given to round: one matrix, or those of some experts."""

    weights: Tensor  # Its shape is [matrices, rows, columns].
    grid: Uniform
    importance: Tensor | None  # This is the cost of squared error in each column, if calibration reached the matrix.
    inputs: Factor | None = None  # This is then the factor of the inputs' Hessian, if the method needs Hessians.
    outputs: Factor | None = None  # This is that of the outputs, if rows are to make up for each other too.


class RoundedMatrices(NamedTuple):
    """These are the levels and scales of some matrices. For SINQ's 2D tiling each band of rows counts as a matrix."""

    grid: Uniform
    levels: Tensor  # Its shape is [matrices, rows, columns].
    scales: Scales
    columns: Tensor | None = None  # These are SINQ's second scales, [matrices, columns].

    def values(self, matrices: slice = slice(None), rows: slice = slice(None)) -> Tensor:
        scales = Scales(*(part[matrices, rows] for part in self.scales))
        values = scales.values(self.levels[matrices, rows].float())
        return values if self.columns is None else values.mul_(self.columns[matrices, None])

    def save(self, path: Path) -> None:
        """Store matrices that have no `columns`."""
        arrays = {"levels": self.levels, **self.scales._asdict()}
        save_file({name: array.contiguous().to("cpu", copy=True) for name, array in arrays.items()}, path)

    @staticmethod
    def load(path: Path, grid: Uniform, device: str) -> "RoundedMatrices":
        arrays = {name: array.to(device) for name, array in load_file(path).items()}
        return RoundedMatrices(grid, arrays.pop("levels"), Scales(**arrays))

    def assign(self, weights: Tensor) -> None:
        """Overwrite the weights [matrices, rows, columns] with their rounded values, a slab at a time."""
        bands = len(self.levels) // len(weights)
        for index, matrix in enumerate(weights):
            if bands > 1:
                matrix.copy_(self.values(slice(index * bands, (index + 1) * bands)).view_as(matrix))
            else:
                for rows in _slabs(matrix[None]):
                    matrix[rows] = self.values(slice(index, index + 1), rows)[0]


@dataclass
class ParameterStatistics:
    """This reads what calibration found for the parameters of one block, and allows for the folds made in it since."""

    stored: Statistics | None
    device: str
    scaled_columns: dict[str, Tensor] = field(default_factory=dict)  # A fold has multiplied the columns by these.
    scaled_rows: set[str] = field(default_factory=set)
    _last: tuple[object, Factor] | None = None  # Neighbours such as Q, K and V read one input, and share its factor.

    def importance(self, matrix: Matrix) -> Tensor | None:
        """Return the cost of squared error in each column, as [matrices, columns], if any token reached the matrix."""
        if not (self.stored and (names := self.stored.covering(matrix.name))):
            return None
        return self.stored.importance(names[0], self.device) / self.scaled_columns.get(matrix.name, 1.0) ** 2

    def unreached(self, matrix: Matrix) -> list[str]:
        """Name the matrix, or those of its experts, that no token of a calibration reached."""
        if not self.stored:
            return []
        names = self.stored.covering(matrix.name)
        if not names:
            return [matrix.name]
        return [f"{matrix.name}[{index}]" for index in self.stored.tensors[names[0]].unreached]

    def factors(self, matrix: Matrix, step: int) -> tuple[Factor | None, Factor | None]:
        """Return the factors of the inputs and the outputs, for a grid that rounds `step` columns at a time."""
        if not (self.stored and (names := self.stored.covering(matrix.name))):
            return None, None
        scales = self.scaled_columns.get(matrix.name)
        key = (self.stored.tensors[names[0]].inputs, step, id(scales))
        if not self._last or self._last[0] != key:
            self._last = None  # This frees the old factor before the new one is read.
            inputs = self.stored.inputs(names[0], slice(None), self.device)
            self._last = key, (inputs if scales is None else inputs.scaled(scales)).regrouped(step)
        if matrix.name in self.scaled_rows:
            return self._last[1], None
        return self._last[1], self.stored.parameter_outputs(matrix.name, self.device)

    def round(
        self,
        matrix: Matrix,
        weights: Tensor,
        grid: Uniform,
        way: Callable[[Unrounded], RoundedMatrices],
        *,
        hessians: bool,
    ) -> RoundedMatrices:
        """Give `way` the weights of a matrix with their statistics, a few experts at a time."""
        importance, step = self.importance(matrix), grid.step if isinstance(grid, Float4) else 1
        inputs, outputs = self.factors(matrix, step) if hessians else (None, None)
        parts, count = [], max(1, _CHUNK_ELEMENTS // weights[0].numel())
        for first in range(0, len(weights), count):
            some = slice(first, first + count)
            own_importance = None if importance is None else importance[some]
            parts.append(way(Unrounded(weights[some], grid, own_importance, inputs[some] if inputs else None, outputs)))
        return _joined(parts, 0)


def nearest(weights: Tensor, grid: Uniform, importance: Tensor | None = None) -> RoundedMatrices:
    """Round each weight to its nearest level. The grid's search for scales heeds the importance of the columns."""
    if isinstance(grid, Float4):
        costs = torch.ones_like(weights[:, 0]) if importance is None else importance
        levels, scales = grid.unpack(solver.plain(weights, grid, costs).packed)
        return RoundedMatrices(grid, _compact(grid, levels), scales)
    scales = grid.fit(weights, importance)
    return RoundedMatrices(grid, _compact(grid, grid.levels(weights, scales)), scales)


def compensated(given: Unrounded) -> RoundedMatrices:
    """Round as GPTQ does, and pass each error on to later columns and rows. Without a factor, none is passed on."""
    wavefront = Wavefront(given.inputs) if given.inputs else None
    slabs = [slice(None)] if given.outputs else _slabs(given.weights)
    return _joined([_solve(given._replace(weights=given.weights[:, rows]), wavefront) for rows in slabs], 1)


def _solve(given: Unrounded, wavefront: Wavefront | None) -> RoundedMatrices:
    weights, grid, _, inputs, outputs = given
    if not (wavefront and inputs):
        return nearest(weights, grid)
    if isinstance(grid, Float4):  # A group's scale is chosen when its turn comes.
        levels, scales = grid.unpack(wavefront.solve(weights, grid, outputs).packed)
        return RoundedMatrices(grid, _compact(grid, levels), scales)
    scales, fixed = grid.fit(weights, inputs.importance.sqrt()), FixedScales(grid)
    packed = wavefront.solve(weights, fixed, outputs, fixed.spread(scales, weights.shape[2])).packed
    return RoundedMatrices(grid, _compact(grid, packed.view(torch.float16)), scales)


def balanced(weights: Tensor, grid: Uniform, importance: Tensor | None, *, square: bool) -> RoundedMatrices:
    """Give the columns scales of their own as SINQ does, and round what is left to the nearest level."""
    group, width = grid.group or 1, weights.shape[2]
    if square:
        importance = None if importance is None else importance.repeat_interleave(weights.shape[1] // group, 0)
        weights = weights.reshape(-1, group, width)
    columns = balance.sinkhorn(weights, group)
    if importance is not None:
        even = [weights / columns[:, None]]
        columns = columns / balance.column_scales(even, importance * columns.square(), balance.AWARE, group)
    columns = columns.half().float()
    cost = None if importance is None else importance * columns.square()
    return nearest(weights / columns[:, None], grid, cost)._replace(columns=columns)


def _compact(grid: Uniform, levels: Tensor) -> Tensor:
    return levels.to(torch.float8_e4m3fn if grid.floating else torch.int8)


def _slabs(weights: Tensor) -> Iterator[slice]:
    """Cut the rows of a tall matrix, such as the embeddings, into slabs."""
    height = max(1, SLAB_ELEMENTS // weights.shape[2])
    return (slice(first, first + height) for first in range(0, weights.shape[1], height))


def _joined(parts: Sequence[RoundedMatrices], axis: int) -> RoundedMatrices:
    if len(parts) == 1:
        return parts[0]
    scales = Scales(*(torch.cat(arrays, axis) for arrays in zip(*(part.scales for part in parts), strict=True)))
    levels = torch.cat([part.levels for part in parts], axis)
    columns = [part.columns for part in parts if part.columns is not None]
    return RoundedMatrices(parts[0].grid, levels, scales, torch.cat(columns) if columns else None)
