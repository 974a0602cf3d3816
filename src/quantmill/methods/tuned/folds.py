"""This module names the places of a GGUF block that may take a fold: its norms and its up projections."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from quantmill.methods.calibration.folds import Norm
from quantmill.model.matrices import Matrix
from quantmill.model.stored import StoredTensor
from quantmill.model.values import read_rows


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


def up_projections(matrices: Sequence[Matrix], down: Matrix) -> list[Matrix]:
    """Return the matrix whose rows give the inputs of `down`, if that is a down projection."""
    name = down.name.replace(".ffn_down", ".ffn_up")
    return [up for up in matrices if up.name == name != down.name and up.shape[:2] == down.shape[::2]]
