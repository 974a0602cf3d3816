"""Trying whether the columns of matrices can be scaled for free, because a neighbour can take the inverse.

Whether a block then still computes the same is tried, not assumed: clamps, biases and residual branches can prevent it.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from quantmill.model.hooks import MatmulHooks

TOKENS = 32

_TOLERANCE = 1e-3


class Trial:
    def __init__(
        self, run: Callable[[], Tensor], model: nn.Module, parameters: Mapping[str, Tensor], norms: Iterable[str]
    ) -> None:
        """`run` gives what the block adds to a few hidden states, and `norms` names the weights of its norms."""
        self._run, self._outputs, self._inputs = run, dict[str, Tensor](), dict[str, Tensor]()
        with ExitStack() as hooks, MatmulHooks(parameters, self._note_input):
            for name in norms:
                norm = model.get_submodule(name.rpartition(".")[0])
                hooks.enter_context(norm.register_forward_hook(partial(self._note_output, name)))
            self._expected = run()

    def reads(self, parameter: str, norm: str) -> bool:
        vector, output = self._inputs.get(parameter), self._outputs.get(norm)
        if vector is None or output is None or len(vector) != output.shape[1]:
            return False
        return bool((output == vector).all(1).any())

    def harmless(self, columns: int, *changes: Callable[[Tensor], None]) -> bool:
        """Powers of two can be undone exactly, and these are large enough to run into any clamp."""
        scales = 2.0 ** (torch.arange(columns, device=self._expected.device) * 5 % 13 - 6)
        for change in changes:
            change(scales)
        errors = (self._run() - self._expected).norm(dim=-1) / self._expected.norm(dim=-1)
        for change in changes:
            change(1 / scales)
        return bool((errors < _TOLERANCE).all())

    def _note_output(self, name: str, _module: nn.Module, _inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor):
            self._outputs[name] = output.reshape(-1, output.shape[-1])

    def _note_input(self, name: str, _matrix: int, vectors: Tensor) -> None:
        self._inputs.setdefault(name, vectors.reshape(-1, vectors.shape[-1])[0])


def divide_norm(weights: Tensor, offset: float, scales: Tensor) -> None:
    """Some norms multiply by 1 + weights."""
    weights.add_(offset).div_(scales).sub_(offset)


def divide_rows(matrices: Tensor, rows: Tensor | slice, scales: Tensor) -> None:
    """`scales` is one set for all matrices, or one for each."""
    for matrix, own in zip(matrices, scales.expand(len(matrices), -1), strict=True):
        matrix[rows] /= own[:, None]


def multiply_columns(consumers: Sequence[tuple[Tensor, Tensor | slice]], scales: Tensor) -> None:
    """Each consumer is matrices, and the rows of them that are meant."""
    for matrices, rows in consumers:
        for matrix, own in zip(matrices, scales.expand(len(matrices), -1), strict=True):
            matrix[rows] *= own
