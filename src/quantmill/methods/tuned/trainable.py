"""Training changes only the floats of a GGUF: the units of its quantized blocks, its norms and its routers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor, nn

from quantmill.calibration.folds import Norm
from quantmill.methods.tuned.decoding import read_blocks, slabs
from quantmill.model.matrices import Matrix
from quantmill.model.stored import StoredTensor
from quantmill.model.values import read_rows
from quantmill.quant import precision, scaled

# A step changes a unit by at most about this share of its tensor's relative rounding error.
_UNIT_RATE = 0.012
_NORM_RATE, _ROUTER_RATE = 4e-4, 2e-4  # These are shares of a norm's weight, and of a router's typical one.
# A minimum is about twice as large as its group's weights, so its unit moves half as fast.
_MINIMUM_SHARE = 0.5


class Trainable(ABC):
    """An optimizer moves `changes`, which start at zero, by steps of about `rate`."""

    stored: StoredTensor
    changes: Tensor
    rate: float

    @abstractmethod
    def take_gradient(self) -> Tensor:
        """Return the gradient of the changes since the last call."""

    @abstractmethod
    def apply(self) -> None:
        """Let the model run with the changes as they are now."""

    @abstractmethod
    def write(self, file: BinaryIO) -> None:
        """Write the changed tensor over the stored one."""


class FloatTensor(Trainable):
    """A norm or a router stays a parameter of the model, and autograd gives its gradient."""

    def __init__(
        self, stored: StoredTensor, view: Matrix, offset: float, module: nn.Module, device: str, *, is_norm: bool
    ) -> None:
        self.stored, self._view, self._offset, self._module = stored, view, offset, module
        self._start = read_rows(stored, 0, stored.rows, device)
        self._sizes = self._start.abs() if is_norm else self._start.square().mean().sqrt()
        self.changes, self.rate = torch.zeros_like(self._start), _NORM_RATE if is_norm else _ROUTER_RATE

    @staticmethod
    def of_norm(stored: StoredTensor, norm: Norm, module: nn.Module, device: str) -> "FloatTensor":
        view = Matrix(norm.name, norm.parameter, (1, 1, stored.columns), fused=False, transposed=False)
        return FloatTensor(stored, view, norm.offset, module, device, is_norm=True)

    def take_gradient(self) -> Tensor:
        parameter = self._module.get_parameter(self._view.parameter)
        gradient, parameter.grad = parameter.grad, None
        if gradient is None:
            return torch.zeros_like(self.changes)
        return self._view.weights({self._view.parameter: torch.atleast_2d(gradient)})[0] * self._sizes

    def apply(self) -> None:
        parameter = self._module.get_parameter(self._view.parameter).requires_grad_()
        matrix = {self._view.parameter: torch.atleast_2d(parameter.data)}
        self._view.assign(matrix, 0, slice(None), self._values() - self._offset)

    def write(self, file: BinaryIO) -> None:
        file.seek(self.stored.offset)
        file.write(self._values().cpu().numpy().data)

    def _values(self) -> Tensor:
        return self._start + self._sizes * self.changes


class QuantizedTensor(Trainable):
    """The first change of each block scales all its weights. A second one, if it has minima, scales only those."""

    def __init__(self, stored: StoredTensor, view: Matrix, device: str | None, scratch: Path) -> None:
        """Without a device, the levels are kept in a file in `scratch`, and the rest on the host."""
        self.stored, self.view = stored, view
        if device:
            levels = torch.empty(stored.elements, dtype=torch.int8, device=device)
        else:
            levels = torch.from_file(str(scratch / stored.name), shared=True, size=stored.elements, dtype=torch.int8)
        multiples, units = [], []
        for first, blocks in _slabs(stored):
            unpacked = scaled.unpack(stored.kind, blocks)
            levels[first * stored.columns :][: unpacked.levels.numel()] = unpacked.levels.flatten().to(levels.device)
            multiples.append(unpacked.multiples.to(levels.device))
            units.append(unpacked.units.to(levels.device))
        self._multiples, self._units = (
            torch.cat(own).unflatten(0, (stored.matrices, -1)) for own in (multiples, units)
        )
        self._levels = levels.view(*self._multiples.shape[:-1], scaled.GROUP)
        self.changes, self._gradient = torch.zeros_like(self._units), torch.zeros_like(self._units)
        relative_error = 2 ** (0.9 - 8 * stored.size_bytes / stored.elements)
        self.rate = _UNIT_RATE * relative_error

    @staticmethod
    def held_bytes(stored: StoredTensor) -> int:
        """Count the levels and multiples, and five floats for each unit, of which the optimizer has two."""
        return stored.elements + stored.elements // 4 + 40 * stored.elements // scaled.block_size(stored.kind)

    def product(self, inputs: Tensor, matrix: int) -> Tensor:
        """Multiply inputs [..., columns] with one of the matrices."""
        vectors = inputs.reshape(-1, inputs.shape[-1])[:, self.view.columns]
        outputs: Tensor = _Product.apply(vectors, self, matrix)  # type: ignore[no-untyped-call]
        return outputs.view(*inputs.shape[:-1], -1)

    def weights(self, matrix: int, like: Tensor) -> Tensor:
        """Decode one of the matrices, onto the device and in the type of `like`."""
        scales = self._multiples[matrix].to(like.device) * self._changed_units(matrix).to(like.device)
        values = self._levels[matrix].to(like.device).float().mul_(scales[..., :1])
        if scales.shape[-1] > 1:
            values += scales[..., 1:]
        return values.flatten(1).to(like.dtype)

    def learn(self, matrix: int, weights: Tensor, gradient: Tensor) -> None:
        """Add the gradient of one matrix's weights to that of the changes."""
        units = self._units[matrix].to(gradient.device)
        found = [(gradient * weights).view(*units.shape[:2], -1).sum(2, dtype=torch.float32)]
        if units.shape[-1] > 1:
            minima = _MINIMUM_SHARE * self._multiples[matrix, ..., 1].to(gradient.device) * units[..., 1]
            found.append((gradient.view(*minima.shape, -1).sum(3, dtype=torch.float32) * minima).sum(2))
        self._gradient[matrix] += torch.stack(found, 2)[:, :, None].to(self._gradient.device)

    def take_gradient(self) -> Tensor:
        gradient, self._gradient = self._gradient, torch.zeros_like(self._gradient)
        return gradient

    def apply(self) -> None:
        """Each product reads the changes anew."""

    def write(self, file: BinaryIO) -> None:
        units = self._changed_units(slice(None)).flatten(0, 1)[:, :, 0].cpu()
        for first, blocks in _slabs(self.stored):
            file.seek(self.stored.offset + first * self.stored.row_bytes)
            file.write(scaled.with_units(self.stored.kind, blocks, units[first : first + len(blocks)]).numpy().data)

    def _changed_units(self, matrices: int | slice) -> Tensor:
        changes = self.changes[matrices]
        gains = 1 + changes[..., :1]
        if changes.shape[-1] > 1:
            gains = torch.cat([gains, gains + _MINIMUM_SHARE * changes[..., 1:]], -1)
        units: Tensor = self._units[matrices] * gains
        return units.half().float()  # These are the units that the file will have.


class _Product(torch.autograd.Function):
    """The weights are decoded again on the way back, so that only the inputs are kept between the passes."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, tensor: QuantizedTensor, matrix: int) -> Tensor:
        vectors = precision.halved(inputs) if precision.halves(inputs) else inputs
        context.save_for_backward(vectors)
        context.tensor, context.matrix = tensor, matrix
        return (vectors @ tensor.weights(matrix, vectors).T)[: len(inputs)].to(torch.float32, copy=True)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (vectors,), tensor = context.saved_tensors, context.tensor
        slopes = gradient if vectors.dtype == gradient.dtype else precision.halved(gradient)
        weights = tensor.weights(context.matrix, vectors)
        tensor.learn(context.matrix, weights, slopes.T @ vectors)
        return (slopes @ weights)[: len(gradient)].float(), None, None


def _slabs(stored: StoredTensor) -> Iterator[tuple[int, Tensor]]:
    return ((first, read_blocks(stored, first, count)) for first, count in slabs(stored))
