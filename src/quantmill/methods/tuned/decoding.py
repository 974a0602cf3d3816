"""A tuned GGUF runs in transformers once its tensors are decoded into the parameters that they came from."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from quantmill.calibration.folds import Norm
from quantmill.methods import gguf_layout
from quantmill.model.matrices import Matrix
from quantmill.model.stored import StoredTensor
from quantmill.model.streamed import StreamedModel
from quantmill.model.values import FLOATS, read_rows
from quantmill.quant import scaled

_SLAB_ELEMENTS = 2**22


class RoundedModel:
    """The `reference` tensors are found among the parameters by their values, and show where the `rounded` ones go.

    So a part's views and norms must be asked for while it still has its original values. A block has an index, and
    what lies outside the blocks has None.
    """

    def __init__(self, model: StreamedModel, reference: Sequence[StoredTensor], rounded: Sequence[StoredTensor]):
        self.model = model
        self.reference = {tensor.name: tensor for tensor in reference}
        self.rounded = {tensor.name: tensor for tensor in rounded}
        self.layout = gguf_layout.GgufLayout(model, reference, {tensor.name for tensor in reference if tensor.rows > 1})

    def views(self, index: int | None, parameters: Mapping[str, Tensor]) -> list[Matrix]:
        return [view for view in self.layout.matrices(index, parameters) if view.name in self.rounded]

    def norms(self, index: int | None, parameters: Mapping[str, Tensor]) -> list[Norm]:
        return gguf_layout.norms(gguf_layout.in_part(self.reference.values(), index), parameters)

    def load_matrix(self, view: Matrix, parameters: Mapping[str, Tensor]) -> None:
        stored = self.rounded[view.name]
        for first, count in slabs(stored):
            if stored.kind in FLOATS:
                values = read_rows(stored, first, count, "cpu")
            else:
                values = scaled.decode(stored.kind, read_blocks(stored, first, count))
            matrix, row = divmod(first, stored.rows)
            view.assign(parameters, matrix, slice(row, row + count), values.to(self.model.device))

    def load_norm(self, norm: Norm, parameters: Mapping[str, Tensor]) -> None:
        parameters[norm.parameter].copy_(read_rows(self.rounded[norm.name], 0, 1, self.model.device)[0] - norm.offset)


def slabs(stored: StoredTensor) -> Iterator[tuple[int, int]]:
    """Yield the first row and the number of rows of slabs, each of which lies within one of the tensor's matrices."""
    height = max(1, _SLAB_ELEMENTS // stored.columns)
    for matrix in range(stored.matrices):
        for row in range(0, stored.rows, height):
            yield matrix * stored.rows + row, min(height, stored.rows - row)


def read_blocks(stored: StoredTensor, first_row: int, rows: int) -> Tensor:
    """Return some rows of a quantized tensor as uint8 [rows, blocks, bytes]."""
    data = torch.frombuffer(stored.read_bytes(first_row, rows), dtype=torch.uint8)
    return data.view(rows, stored.columns // scaled.block_size(stored.kind), -1)
