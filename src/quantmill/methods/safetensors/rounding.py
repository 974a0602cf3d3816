"""What a method does to the matrices of one block."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from quantmill.config.expansion import Scheme
from quantmill.errors import QuantmillError
from quantmill.fit.groups import SINQ_METHODS
from quantmill.methods.safetensors.seen import ActivationStatistics
from quantmill.model.matrices import Matrix
from quantmill.quant import balance, solver
from quantmill.quant.factor import factorize
from quantmill.quant.uniform import Scales, Uniform

COMPENSATED = ("gptq", "adaptive")

_STEP = 64
_CHUNK_ELEMENTS = 2**24


class Rounded(NamedTuple):
    """For SINQ's 2D tiling the matrices are bands of rows."""

    grid: Uniform
    levels: Tensor  # [matrices, rows, columns]
    scales: Scales
    columns: Tensor | None = None  # [matrices, columns]: SINQ's second scale

    def values(self, matrices: slice = slice(None)) -> Tensor:
        values = Scales(*(part[matrices] for part in self.scales)).values(self.levels[matrices].float())
        return values if self.columns is None else values.mul_(self.columns[matrices, None])


def grid_for(scheme: Scheme, matrix: Matrix, bits: int, group: int | None, dtype: torch.dtype) -> Uniform:
    """transformers reads no zero points for the experts of a compressed-tensors checkpoint."""
    if scheme.method in SINQ_METHODS:
        return Uniform(bits, group, None, symmetric=False, range=scheme.range)
    options = {"per_tensor": scheme.granularity == "tensor", "floating": scheme.method == "fp8"}
    return Uniform(bits, group, dtype, scheme.symmetric or matrix.fused, scheme.range, **options)


def round_all(
    scheme: Scheme, grids: Mapping[Matrix, Uniform], parameters: Mapping[str, Tensor], seen: ActivationStatistics
) -> Iterator[tuple[Matrix, Rounded]]:
    for matrix in grids:
        if not parameters[matrix.name].isfinite().all():
            raise QuantmillError(f"{matrix.name} holds NaN or infinity; check the model's weights")
    for readers in seen.by_input(list(grids)):
        if scheme.method in COMPENSATED and readers[0].name in seen.owners:
            yield from _compensated(readers, grids, parameters, seen)
            continue
        for matrix in readers:
            grid, weights = grids[matrix], matrix.view(parameters)
            importance = seen.importance(matrix) if scheme.method in ("awq", "asinq") else None
            chunks = [
                (weights[some], None if importance is None else importance[some]) for some in _chunks(*matrix.shape)
            ]
            if scheme.method in SINQ_METHODS:
                yield matrix, _joined([_balanced(grid, *chunk, square=scheme.tiling == "2d") for chunk in chunks])
            else:
                yield matrix, _joined([_plain(grid, *chunk) for chunk in chunks])


def _plain(grid: Uniform, weights: Tensor, importance: Tensor | None) -> Rounded:
    scales = grid.fit(weights, importance)
    return Rounded(grid, _compact(grid, grid.levels(weights, scales)), scales)


def _balanced(grid: Uniform, weights: Tensor, importance: Tensor | None, *, square: bool) -> Rounded:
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
    return _plain(grid, weights / columns[:, None], cost)._replace(columns=columns)


def _compensated(
    readers: Sequence[Matrix],
    grids: Mapping[Matrix, Uniform],
    parameters: Mapping[str, Tensor],
    seen: ActivationStatistics,
) -> Iterator[tuple[Matrix, Rounded]]:
    """Matrices that read one input share its factor."""
    factor = factorize(seen.moments[seen.owners[readers[0].name]], _STEP, together=1)
    for matrix in readers:
        grid, weights, parts = grids[matrix], matrix.view(parameters), []
        for some in _chunks(*matrix.shape):
            scales = grid.fit(weights[some], factor[some].importance.sqrt())
            levels = solver.onto_levels(weights[some], grid, scales, factor[some])
            parts.append(Rounded(grid, _compact(grid, levels), scales))
        yield matrix, _joined(parts)


def _chunks(matrices: int, rows: int, columns: int) -> list[slice]:
    count = max(1, _CHUNK_ELEMENTS // (rows * columns))
    return [slice(first, first + count) for first in range(0, matrices, count)]


def _compact(grid: Uniform, levels: Tensor) -> Tensor:
    return levels.to(torch.float8_e4m3fn if grid.floating else torch.int8)


def _joined(parts: Sequence[Rounded]) -> Rounded:
    scales = Scales(*map(torch.cat, zip(*(part.scales for part in parts), strict=True)))
    columns = [part.columns for part in parts if part.columns is not None]
    return Rounded(
        parts[0].grid, torch.cat([part.levels for part in parts]), scales, torch.cat(columns) if columns else None
    )
