"""Where the columns of matrices can be scaled for free, because a neighbour can take the inverse.

That neighbour is the norm whose output the matrices read, or the up projection before a down projection. Whether the
block then still computes the same is tried, not assumed: clamps, biases and residual branches can all prevent it.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from quantmill.methods.tuned.matching import Match
from quantmill.model.stored import StoredTensor
from quantmill.model.taps import Taps
from quantmill.model.values import read_rows

_TOLERANCE = 1e-3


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
    outputs: dict[str, Tensor] = {}
    inputs: dict[str, Tensor] = {}

    def note_output(name: str, _module: nn.Module, _inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor):
            outputs[name] = output.reshape(-1, output.shape[-1])

    def note_input(name: str, _matrix: int, vectors: Tensor) -> None:
        inputs.setdefault(name, vectors.reshape(-1, vectors.shape[-1])[0])

    with ExitStack() as hooks, Taps(parameters, note_input):
        for _, name, _ in norms:
            norm = model.get_submodule(name.rpartition(".")[0])
            hooks.enter_context(norm.register_forward_hook(partial(note_output, name)))
        expected = run()

    def reads(match: Match, norm: str) -> bool:
        vector, output = inputs.get(match.parameter), outputs.get(norm)
        if vector is None or output is None or len(vector) != output.shape[1]:
            return False
        return isinstance(match.columns, slice) and bool((output == vector).all(1).any())

    def harmless(consumers: Sequence[Match], divide: Callable[[Tensor], None]) -> bool:
        """Powers of two can be undone exactly, and these are large enough to run into any clamp."""
        if not any(match.tensor.name in quantized for match in consumers):
            return False
        scales = 2.0 ** (torch.arange(consumers[0].tensor.columns, device=expected.device) * 5 % 13 - 6)
        for factors in (scales, 1 / scales):
            divide(factors)
            for match in consumers:
                for matrix in match.matrices(parameters):
                    matrix[match.rows] *= factors
            if factors is scales:
                errors = (run() - expected).norm(dim=-1) / expected.norm(dim=-1)
        return bool((errors < _TOLERANCE).all())

    folds = []
    for tensor, name, offset in norms:
        weights, original = parameters[name], parameters[name].clone()
        consumers = [match for match in matches if reads(match, name)]
        if harmless(consumers, partial(_divide_norm, weights, offset)):
            folds.append(Fold(tensor, consumers))
        weights.copy_(original)
    by_name = {match.tensor.name: match for match in matches}
    for name, down in by_name.items():
        up = by_name.get(name.replace(".ffn_down", ".ffn_up"), down)
        fits = up is not down and (up.tensor.matrices, up.tensor.rows) == (down.tensor.matrices, down.tensor.columns)
        if fits and harmless([down], partial(_divide_rows, up.matrices(parameters), up.rows)):
            folds.append(Fold(up.tensor.name, [down]))
    return folds


def _divide_norm(weights: Tensor, offset: float, scales: Tensor) -> None:
    weights.add_(offset).div_(scales).sub_(offset)


def _divide_rows(matrices: Tensor, rows: Tensor | slice, scales: Tensor) -> None:
    for matrix in matrices:
        matrix[rows] /= scales[:, None]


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
