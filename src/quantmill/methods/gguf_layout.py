"""Each tensor of a GGUF is a view of one of transformers' parameters, and is calibrated as that view.

Converters rename, split, transpose and reorder weights, by rules of each architecture. The values stay, so they are
what is compared.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from quantmill.calibration import stages
from quantmill.calibration.folds import Fold, Norm, search
from quantmill.calibration.layout import Layout
from quantmill.calibration.memory import shapes_of
from quantmill.calibration.source import ModelAndText
from quantmill.calibration.walk import CalibrationWalk
from quantmill.config.gguf_types import FLOAT_TYPES, candidates
from quantmill.methods.recipes import quantized_names
from quantmill.model import prediction
from quantmill.model.matrices import Matrix
from quantmill.model.shapes import ModelShapes
from quantmill.model.stored import EMBEDDINGS, HEAD, StoredTensor
from quantmill.model.streamed import StreamedModel
from quantmill.model.tokenizer import Tokenizer
from quantmill.model.values import read_rows
from quantmill.quant.codebooks import GGUF_GRIDS
from quantmill.quant.grids import Grid
from quantmill.runtimes.llamacpp import gguf_files
from quantmill.runtimes.llamacpp.engine import Engine
from quantmill.runtimes.llamacpp.vocabulary import open_vocabulary

_COMPARED_ROWS = 64
_PREDICTION_OUTER = (".nextn.embed_tokens.weight", ".nextn.shared_head_head.weight")
_TABLES, _HEADS = (EMBEDDINGS, _PREDICTION_OUTER[0]), (HEAD, _PREDICTION_OUTER[1])


def prepare_calibration(
    engine: Engine,
    source: ModelAndText,
    reference: Path,
    folder: Path,
    max_memory_bytes: int | None = None,
    tensors: Sequence[StoredTensor] = (),
) -> stages.Calibration:
    """Prepare the calibration of a model that was converted to the GGUF `reference`. A hollow one needs `tensors`."""
    layout = GgufLayout.read(engine, source.model(), reference, tensors)
    with open_vocabulary(engine, reference) as vocabulary:
        return stages.prepare(layout, Tokenizer(vocabulary), source.windows, folder, max_memory_bytes)


class GgufLayout(Layout):
    """The GGUF's `quantized` tensors are measured, and so is any parameter that they do not add up to."""

    def __init__(self, model: StreamedModel, tensors: Sequence[StoredTensor], quantized: Collection[str]) -> None:
        super().__init__(model)
        self._tensors, self._quantized = tensors, quantized

    @staticmethod
    def read(
        engine: Engine, model: StreamedModel, reference: Path, tensors: Sequence[StoredTensor] = ()
    ) -> "GgufLayout":
        tensors = tensors or gguf_files.tensors(engine, reference)
        return GgufLayout(model, tensors, quantized_names(engine, reference, tensors))

    def shapes(self) -> ModelShapes:
        parts = (self._measured(block) for block in [None, *range(len(self.model.decoder_blocks))])
        return shapes_of(self.model, [{t.name: (t.matrices, t.rows, t.columns) for t in part} for part in parts])

    def matrices(self, block: int | None, parameters: Mapping[str, Tensor]) -> list[Matrix]:
        views = self._views(block, parameters)
        return views + [whole for whole in super().matrices(block, parameters) if not _add_up_to(whole, views)]

    def grids(self, name: str, columns: int) -> dict[str, Grid]:
        if name not in self._quantized:
            return super().grids(name, columns)
        return {kind: GGUF_GRIDS[kind] for kind in candidates(columns, two_bit=True) if kind in GGUF_GRIDS}

    def folds(self, walk: CalibrationWalk, block: int, parameters: Mapping[str, Tensor]) -> list[Fold]:
        """Try the block's norms and its up projections."""
        tensors = self._part(block)
        views, run = match(tensors, parameters), partial(walk.residual, block)
        places = norms(tensors, parameters), partial(_up_projections, views)
        return search(run, self.model.module, parameters, views, self._quantized, *places)

    def prediction_layer(self) -> tuple[prediction.PredictionLayer, Layout] | None:
        layer = prediction.find(self.model, self._tensors)
        if not layer:
            return None
        own = in_part(self._tensors, len(self.model.decoder_blocks))
        return layer, _PredictionLayout(self.model, own, self._quantized)

    def _part(self, block: int | None) -> list[StoredTensor]:
        return in_part(self._tensors, block)

    def _measured(self, block: int | None) -> list[StoredTensor]:
        return [tensor for tensor in self._part(block) if tensor.name in self._quantized]

    def _views(self, block: int | None, parameters: Mapping[str, Tensor]) -> list[Matrix]:
        """The head can have the embeddings' values, so it is compared only with its own parameter."""
        tensors = self._measured(block)
        own = {name: parameter for name, parameter in parameters.items() if parameter is self.model.head_weights}
        heads = match([tensor for tensor in tensors if tensor.name.endswith(_HEADS)], own) if block is None else []
        others = match([t for t in tensors if block is not None or not t.name.endswith(_HEADS)], parameters)
        if heads:
            others = [replace(view, is_multiplied=not view.name.endswith(_TABLES)) for view in others]
        return [replace(view, is_looked_up=False) for view in heads] + others


class _PredictionLayout(GgufLayout):
    """The tensors of a prediction layer make a model of one block, with embeddings and a head of its own."""

    def matrices(self, block: int | None, parameters: Mapping[str, Tensor]) -> list[Matrix]:
        return self._views(block, parameters)

    def prediction_layer(self) -> None:
        return None

    def _part(self, block: int | None) -> list[StoredTensor]:
        wants_outer = block is None
        return [tensor for tensor in self._tensors if tensor.name.endswith(_PREDICTION_OUTER) == wants_outer]


def match(tensors: Iterable[StoredTensor], parameters: Mapping[str, Tensor]) -> list[Matrix]:
    """Return each tensor's place in a parameter, unless the converter changed its values or transformers lacks it."""
    found = []
    for tensor in tensors:
        views = list(_candidates(tensor, parameters)) if tensor.kind in FLOAT_TYPES else []
        if views and (matrix := _identical(tensor, views) or _rearranged(tensor, views)):
            found.append(matrix)
    return found


def norms(tensors: Sequence[StoredTensor], parameters: Mapping[str, Tensor]) -> list[Norm]:
    """Find each norm's parameter, and what the converter added to it. Norms with equal weights are left out."""
    found = []
    for tensor in tensors:
        if tensor.name.endswith("norm.weight") and tensor.kind == "F32" and tensor.elements == tensor.columns:
            stored = read_rows(tensor, 0, 1, "cpu")[0]
            found += [
                Norm(tensor.name, name, offset)
                for name, parameter in parameters.items()
                for offset in (0.0, 1.0)
                if parameter.shape == stored.shape and torch.allclose(parameter.cpu() + offset, stored, 1e-5, 0)
            ]
    return [a for a in found if sum(a.name == b.name or a.parameter == b.parameter for b in found) == 1]


def in_part(tensors: Iterable[StoredTensor], index: int | None) -> list[StoredTensor]:
    """Return the tensors of a block, or with None those outside the blocks."""
    if index is None:
        return [tensor for tensor in tensors if not tensor.name.startswith("blk.")]
    return [tensor for tensor in tensors if tensor.name.startswith(f"blk.{index}.")]


def _add_up_to(whole: Matrix, views: Sequence[Matrix]) -> bool:
    """Say whether the views hold each row of a parameter once, with its columns in their order."""
    own = [view for view in views if view.parameter == whole.parameter]
    is_alike = all(view.shape[::2] == whole.shape[::2] and isinstance(view.columns, slice) for view in own)
    return is_alike and sum(view.shape[1] for view in own) == whole.shape[1]


def _up_projections(matrices: Sequence[Matrix], down: Matrix) -> list[Matrix]:
    """Return the matrix whose rows give the inputs of `down`, if that is a down projection."""
    name = down.name.replace(".ffn_down", ".ffn_up")
    return [up for up in matrices if up.name == name != down.name and up.shape[:2] == down.shape[::2]]


def _candidates(tensor: StoredTensor, parameters: Mapping[str, Tensor]) -> Iterator[tuple[Matrix, Tensor]]:
    """Yield each parameter that could hold the tensor, with the values of its first matrix."""
    shape = (tensor.matrices, tensor.rows, tensor.columns)
    for transposed in (False, True):
        for name, parameter in parameters.items():
            if parameter.dim() in (2, 3):
                candidate = Matrix(tensor.name, name, shape, parameter.dim() == 3, transposed)
                matrices, rows, columns = (view := candidate.view(parameters)).shape
                enough = rows == 1 if tensor.rows == 1 else rows >= tensor.rows  # A vector is no part of a matrix.
                if enough and (matrices, columns) == (tensor.matrices, tensor.columns):
                    yield candidate, view[0]


def _identical(tensor: StoredTensor, views: list[tuple[Matrix, Tensor]]) -> Matrix | None:
    """Look for the tensor as a whole parameter or as one half of a fused one, which is the usual case."""
    rows = range(tensor.rows - 1, -1, -(tensor.rows // _COMPARED_ROWS | 1))
    sample = torch.cat([read_rows(tensor, row, 1, views[0][1].device) for row in rows])
    for candidate, values in views:
        for start in (0, len(values) - tensor.rows):
            if torch.equal(values[[start + row for row in rows]], sample):
                return replace(candidate, rows=slice(start, start + tensor.rows))
    return None


def _rearranged(tensor: StoredTensor, views: list[tuple[Matrix, Tensor]]) -> Matrix | None:
    stored = read_rows(tensor, 0, tensor.rows, views[0][1].device)
    wanted = _signatures(stored)
    for candidate, values in views:
        if (rows := _positions(wanted, _signatures(values))) is None:
            continue
        if torch.equal(source := values[rows], stored):
            return replace(candidate, rows=rows)
        if (columns := _positions(_signatures(stored.T), _signatures(source.T))) is not None:
            return replace(candidate, rows=rows, columns=columns)
    return None


def _signatures(matrix: Tensor) -> Tensor:
    """Return a hash of each row that does not depend on the order of its values."""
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
