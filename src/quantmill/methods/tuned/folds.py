"""Where a GGUF's matrices can be scaled for free: against the norm that they read, or the up projection before them."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from quantmill.methods.tuned.matching import Match
from quantmill.model.folds import Trial, divide_norm, divide_rows, multiply_columns
from quantmill.model.stored import StoredTensor
from quantmill.model.values import read_rows


class Fold(NamedTuple):
    producer: str  # a norm, whose weights are divided by the scales, or a matrix, whose rows are
    consumers: list[Match]


def find(
    run: Callable[[], Tensor],
    model: nn.Module,
    parameters: Mapping[str, Tensor],
    tensors: Sequence[StoredTensor],
    matches: Sequence[Match],
    quantized: Collection[str],
) -> list[Fold]:
    """`run` gives what the block adds to a few hidden states."""
    norms = list(_norms(tensors, parameters))
    trial = Trial(run, model, parameters, [name for _, name, _ in norms])

    def harmless(consumers: Sequence[Match], divide: Callable[[Tensor], None]) -> bool:
        if not any(match.tensor.name in quantized for match in consumers):
            return False
        multiply = partial(multiply_columns, [(match.matrices(parameters), match.rows) for match in consumers])
        return trial.harmless(consumers[0].tensor.columns, divide, multiply)

    folds = []
    for tensor, name, offset in norms:
        weights, original = parameters[name], parameters[name].clone()
        consumers = [
            match for match in matches if isinstance(match.columns, slice) and trial.reads(match.parameter, name)
        ]
        if harmless(consumers, partial(divide_norm, weights, offset)):
            folds.append(Fold(tensor, consumers))
        weights.copy_(original)
    by_name = {match.tensor.name: match for match in matches}
    for name, down in by_name.items():
        up = by_name.get(name.replace(".ffn_down", ".ffn_up"), down)
        fits = up is not down and (up.tensor.matrices, up.tensor.rows) == (down.tensor.matrices, down.tensor.columns)
        if fits and harmless([down], partial(divide_rows, up.matrices(parameters), up.rows)):
            folds.append(Fold(up.tensor.name, [down]))
    return folds


def _norms(tensors: Sequence[StoredTensor], parameters: Mapping[str, Tensor]) -> Iterator[tuple[str, str, float]]:
    """The tensor, its parameter, and what the converter added to it. Norms that cannot be told apart are left out."""
    found = []
    for tensor in tensors:
        if tensor.name.endswith("norm.weight") and tensor.kind == "F32" and tensor.elements == tensor.columns:
            stored = read_rows(tensor, 0, 1, "cpu")[0]
            found += [
                (tensor.name, name, offset)
                for name, parameter in parameters.items()
                for offset in (0.0, 1.0)
                if parameter.shape == stored.shape and torch.allclose(parameter.cpu() + offset, stored, 1e-5, 0)
            ]
    for entry in found:
        if sum(entry[0] == other[0] or entry[1] == other[1] for other in found) == 1:
            yield entry
