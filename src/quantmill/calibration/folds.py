"""A fold is a set of scales on a matrix's columns whose inverse the norm or matrix before it can take.

Each fold is tried on the block, because a clamp, a bias or a residual branch can make it change the block's output.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from quantmill.model.hooks import MatmulHooks
from quantmill.model.matrices import Matrix

_TOLERANCE = 1e-3


class Norm(NamedTuple):
    name: str
    parameter: str
    offset: float  # The norm multiplies by its weights plus this.


class Fold(NamedTuple):
    """The columns of the consumers are multiplied by the scales, and the outputs of the producer are divided."""

    producer: Norm | Matrix
    biases: list[str]  # These parameters of the producer are divided too.
    consumers: list[Matrix]

    def apply(self, parameters: Mapping[str, Tensor], scales: Tensor) -> None:
        """Change the weights in place. `scales` has one set for all of a tensor's experts, or one for each."""
        producer, biases = self.producer, [parameters[name] for name in self.biases]
        if isinstance(producer, Norm):
            for values, offset in [(parameters[producer.parameter], producer.offset), *((b, 0.0) for b in biases)]:
                values.add_(offset).div_(scales).sub_(offset)
        else:
            for view in [producer.view(parameters), *(bias.view(*producer.shape[:2], 1) for bias in biases)]:
                for weights, own in zip(view, scales.expand(len(view), -1), strict=True):
                    weights[producer.rows] /= own[:, None]
        for matrix in self.consumers:
            for weights, own in zip(matrix.view(parameters), scales.expand(matrix.shape[0], -1), strict=True):
                weights[matrix.rows] *= own


def search(
    run: Callable[[], Tensor],
    model: nn.Module,
    parameters: Mapping[str, Tensor],
    matrices: Sequence[Matrix],
    quantized: Collection[str],
    norms: Sequence[Norm],
    feeders: Callable[[Matrix], Iterable[Matrix]],
    biases: Collection[str] = (),
) -> list[Fold]:
    """Return the folds into `quantized` matrices that keep `run`, which gives what the block adds to a few tokens.

    The producers to try are the `norms`, with whichever `matrices` read them, and the `feeders` of each matrix.
    A producer's bias is folded with it only if `biases` names it.
    """
    inputs, outputs = dict[str, Tensor](), dict[str, Tensor]()

    def note_input(parameter: str, _index: int, vectors: Tensor) -> None:
        inputs.setdefault(parameter, vectors.reshape(-1, vectors.shape[-1])[0])

    def note_output(parameter: str, _module: nn.Module, _inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor):
            outputs[parameter] = output.reshape(-1, output.shape[-1])

    def reads(matrix: Matrix, norm: str) -> bool:
        vector, output = inputs.get(matrix.parameter), outputs.get(norm)
        if vector is None or output is None or len(vector) != output.shape[1]:
            return False
        return isinstance(matrix.columns, slice) and bool((output == vector).all(1).any())

    names = dict.fromkeys(norm.parameter for norm in norms)
    with ExitStack() as hooks, MatmulHooks(parameters, note_input):
        for name in names:
            module = model.get_submodule(name.rpartition(".")[0])
            hooks.enter_context(module.register_forward_hook(partial(note_output, name)))
        expected = run()

    places: list[tuple[Iterable[Norm | Matrix], list[Matrix]]] = [
        ([norm for norm in norms if norm.parameter == name], [m for m in matrices if reads(m, name)]) for name in names
    ]
    folds = []
    for producers, consumers in places + [(feeders(matrix), [matrix]) for matrix in matrices]:
        for producer in producers if any(matrix.name in quantized for matrix in consumers) else ():
            own = (producer.parameter.removesuffix("weight") + "bias", f"{producer.parameter}_bias")
            fold = Fold(producer, [name for name in own if name in biases], consumers)
            if _keeps_output(fold, parameters, run, expected):
                folds.append(fold)
                break
    return folds


def _keeps_output(fold: Fold, parameters: Mapping[str, Tensor], run: Callable[[], Tensor], expected: Tensor) -> bool:
    """Try scales that are large enough to run into any clamp. As powers of two, they can be undone exactly."""
    scales = 2.0 ** (torch.arange(fold.consumers[0].shape[2], device=expected.device) * 5 % 13 - 6)
    inexact = [fold.producer.parameter, *fold.biases] if isinstance(fold.producer, Norm) else []  # An offset rounds.
    originals = {name: parameters[name].clone() for name in inexact}
    fold.apply(parameters, scales)
    errors = (run() - expected).norm(dim=-1) / expected.norm(dim=-1)
    fold.apply(parameters, 1 / scales)
    for name, original in originals.items():
        parameters[name].copy_(original)
    return bool((errors < _TOLERANCE).all())
