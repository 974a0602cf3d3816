"""Distillation tunes gains: one for each row of a matrix, and one for each weight of a norm."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from quantmill.calibration.folds import Norm
from quantmill.model import hooks
from quantmill.model.bfloat16 import Bfloat16Matmuls
from quantmill.model.matrices import Matrix
from quantmill.model.stored import StoredTensor
from quantmill.model.values import read_rows
from quantmill.quant.rescaling import rescaled

_ROWS_AT_ONCE = 4096


@dataclass
class Gains:
    """A gain is 1 plus its change. A parameter's changes are [matrices, rows], and a norm's [1, weights]."""

    matrices: list[Matrix] = field(default_factory=list)
    norms: list[Norm] = field(default_factory=list)
    changes: dict[str, Tensor] = field(default_factory=dict)
    tunable: dict[str, Tensor] = field(default_factory=dict)  # This is 0 for a parameter's rows that are not rounded.

    def add(self, matrices: Sequence[Matrix], norms: Sequence[Norm], parameters: Mapping[str, Tensor]) -> None:
        self.matrices += matrices
        self.norms += norms
        for matrix in matrices:
            rows = matrix.view(parameters)[:, :, 0]
            self.tunable.setdefault(matrix.parameter, torch.zeros_like(rows))[:, matrix.rows] = 1
        self.tunable |= {norm.parameter: torch.ones_like(parameters[norm.parameter])[None] for norm in norms}
        for name in self.tunable.keys() - self.changes.keys():
            self.changes[name] = torch.zeros_like(self.tunable[name], requires_grad=True)

    @contextmanager
    def applied(self, parameters: Mapping[str, Tensor]) -> Iterator[None]:
        """Run a part with its gains, and let backward passes add to the gradients of their changes.

        The part's norms stay changed, so it must be read again before its next use.
        """
        norms = [(norm, parameters[norm.parameter]) for norm in self.norms if norm.parameter in parameters]
        plain = [weights + norm.offset for norm, weights in norms]
        for (norm, weights), before in zip(norms, plain, strict=True):
            weights.addcmul_(before, self.changes[norm.parameter][0].detach()).requires_grad_()
        with Bfloat16Matmuls(parameters), _RowGains(parameters, self.changes):
            yield
        for (norm, weights), before in zip(norms, plain, strict=True):
            if weights.grad is not None:
                self.changes[norm.parameter].grad = (weights.grad * before)[None]

    def write(self, targets: Mapping[str, StoredTensor], blocks: Mapping[str, int]) -> None:
        """Multiply the tensors of a file by their gains. `blocks` gives the bytes of a block of each type."""
        gains = {name: 1 + change.detach() for name, change in self.changes.items()}
        with next(iter(targets.values())).path.open("r+b") as file:
            for norm in self.norms:
                file.seek((target := targets[norm.name]).offset)
                file.write((read_rows(target, 0, 1, "cpu") * gains[norm.parameter].cpu()).numpy().data)
            for matrix in self.matrices:
                target, rows = targets[matrix.name], gains[matrix.parameter][:, matrix.rows].flatten().cpu()
                file.seek(target.offset)
                for index, own in enumerate(rows.split(_ROWS_AT_ONCE)):
                    stored = torch.frombuffer(target.read_bytes(index * _ROWS_AT_ONCE, len(own)), dtype=torch.uint8)
                    file.write(rescaled(target.kind, stored.view(len(own), -1, blocks[target.kind]), own).numpy().data)


class _RowGains(TorchFunctionMode):
    """This mode scales the outputs of products, so that no gradient of a whole matrix is needed."""

    def __init__(self, parameters: Mapping[str, Tensor], changes: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._matrices = hooks.matrices({name: own for name, own in parameters.items() if name in changes})
        self._changes = changes

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if found := hooks.product(func, args, self._matrices):
            name, index, _ = found
            biases = [own for at, own in enumerate(args) if at not in hooks.PRODUCTS[func] and own is not None]
            return torch.addcmul(output, output - biases[0] if biases else output, self._changes[name][index])
        return output
