"""Which of transformers' parameters each GGUF tensor was made from.

Converters rename, split, transpose and reorder weights, by rules of each architecture. The values stay, so they are
what is compared.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from quantmill.config.gguf_types import FLOAT_TYPES
from quantmill.model.stored import StoredTensor
from quantmill.model.values import read_rows

_COMPARED_ROWS = 64


@dataclass(frozen=True)
class Match:
    tensor: StoredTensor
    parameter: str
    transposed: bool
    rows: Tensor | slice  # the parameter's row for each of the tensor's
    columns: Tensor | slice

    def matrices(self, parameters: Mapping[str, Tensor]) -> Tensor:
        """A view of the whole parameter as [matrices, rows, columns]."""
        return _oriented(parameters[self.parameter], self.transposed)

    def weights(self, parameters: Mapping[str, Tensor]) -> Tensor:
        return self.matrices(parameters)[:, self.rows][:, :, self.columns]


def match(tensors: Iterable[StoredTensor], parameters: Mapping[str, Tensor]) -> list[Match]:
    """A tensor whose values the converter changed, or that transformers does not have, is left out."""
    found = []
    for tensor in tensors:
        if tensor.kind in FLOAT_TYPES and (views := list(_views(tensor, parameters))):
            found += [hit] if (hit := _identical(tensor, views) or _rearranged(tensor, views)) else []
    return found


def _oriented(parameter: Tensor, transposed: bool) -> Tensor:
    matrices = parameter if parameter.dim() == 3 else parameter[None]
    return matrices.mT if transposed else matrices


def _views(tensor: StoredTensor, parameters: Mapping[str, Tensor]) -> Iterator[tuple[str, bool, Tensor]]:
    """The first matrix of each parameter that could hold the tensor."""
    for transposed in (False, True):
        for name, parameter in parameters.items():
            if parameter.dim() in (2, 3):
                matrices, rows, columns = (view := _oriented(parameter, transposed)).shape
                enough = rows == 1 if tensor.rows == 1 else rows >= tensor.rows  # a vector is no part of a matrix
                if enough and (matrices, columns) == (tensor.matrices, tensor.columns):
                    yield name, transposed, view[0]


def _identical(tensor: StoredTensor, views: list[tuple[str, bool, Tensor]]) -> Match | None:
    """The usual case: a whole parameter, or one half of a fused one."""
    rows = range(tensor.rows - 1, -1, -(tensor.rows // _COMPARED_ROWS | 1))
    sample = torch.cat([read_rows(tensor, row, 1, views[0][2].device) for row in rows])
    for name, transposed, matrix in views:
        for start in (0, len(matrix) - tensor.rows):
            if torch.equal(matrix[[start + row for row in rows]], sample):
                return Match(tensor, name, transposed, slice(start, start + tensor.rows), slice(None))
    return None


def _rearranged(tensor: StoredTensor, views: list[tuple[str, bool, Tensor]]) -> Match | None:
    stored = read_rows(tensor, 0, tensor.rows, views[0][2].device)
    wanted = _signatures(stored)
    for name, transposed, matrix in views:
        if (rows := _positions(wanted, _signatures(matrix))) is None:
            continue
        if torch.equal(source := matrix[rows], stored):
            return Match(tensor, name, transposed, rows, slice(None))
        if (columns := _positions(_signatures(stored.T), _signatures(source.T))) is not None:
            return Match(tensor, name, transposed, rows, columns)
    return None


def _signatures(matrix: Tensor) -> Tensor:
    """A hash of each row that does not depend on the order of its values."""
    sums = []
    for rows in matrix.split(256):
        bits = rows.contiguous().view(torch.int32).long()
        bits ^= bits >> 16
        sums.append((bits * bits * bits).sum(1))
    return torch.cat(sums)


def _positions(wanted: Tensor, among: Tensor) -> Tensor | None:
    ordered, order = among.sort(stable=True)
    positions = order[torch.searchsorted(ordered, wanted).clamp(max=len(among) - 1)]
    return positions if torch.equal(among[positions], wanted) else None
