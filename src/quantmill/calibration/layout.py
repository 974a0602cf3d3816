"""A layout says which weight matrices a calibration measures, each as a view of one of transformers' parameters."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from quantmill.calibration.folds import Fold
from quantmill.calibration.memory import shapes_for
from quantmill.calibration.walk import CalibrationWalk
from quantmill.model import matrices
from quantmill.model.matrices import Matrix
from quantmill.model.prediction import PredictionLayer
from quantmill.model.shapes import ModelShapes
from quantmill.model.streamed import StreamedModel
from quantmill.quant.grids import STEP, Grid
from quantmill.quant.uniform import FixedScales, Uniform

_TRIAL_BITS = (3, 4, 5)


class Layout:
    """By default each linear layer, and the embeddings, is measured whole and under its parameter's name.

    A file format that splits or reorders the parameters subclasses this, so that its own tensors are measured.
    """

    def __init__(self, model: StreamedModel) -> None:
        self.model = model
        layers = [matrices.upright(model, matrix) for matrix in matrices.linear_layers(model)]
        self._whole = [*layers, matrices.embeddings(model)]

    def shapes(self) -> ModelShapes:
        return shapes_for(self.model, self._whole)

    def matrices(self, block: int | None, parameters: Mapping[str, Tensor]) -> list[Matrix]:
        """Return the matrices of a block that the caller holds, or with None those outside the blocks."""
        return [matrix for matrix in self._whole if matrix.parameter in parameters]

    def grids(self, name: str, columns: int) -> dict[str, Grid]:
        """Return the grids on which some rows of a matrix are rounded on trial."""
        step = math.gcd(columns, STEP)
        return {f"INT{bits}": FixedScales(Uniform(bits, step, torch.float32), step) for bits in _TRIAL_BITS}

    def folds(self, walk: CalibrationWalk, block: int, parameters: Mapping[str, Tensor]) -> list[Fold]:
        """Return the folds whose scales are to be stored, for a writer that never runs the model."""
        return []

    def prediction_layer(self) -> tuple[PredictionLayer, "Layout"] | None:
        """Return a layer for multi-token prediction that is to be measured too, and its layout as a model's."""
        return None
