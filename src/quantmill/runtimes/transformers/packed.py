"""A packed weight looks like a tensor to transformers, and is unpacked only for the product that needs it.

Renaming, stacking and joining leave it packed, so transformers' own loader turns stored tensors into parameters.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from quantmill.errors import QuantmillError
from quantmill.formats import sinq
from quantmill.model import folder as model_files
from quantmill.model.checkpoint import Checkpoint

aten: Any = torch.ops.aten

_BAND_WEIGHTS = 2**20  # A matrix that can be cut between its rows is multiplied in bands of this many weights.
_MOST_BANDS = 64


@dataclass(frozen=True, eq=False)
class _Matrix:
    """This is one matrix, or one expert's, as the stored tensors that `unpack` takes."""

    parts: tuple[Tensor, ...]
    unpack: Callable[..., Tensor]
    has_rows: bool = False  # Each part has one entry for each row, so any rows can be unpacked by themselves.

    def values(self) -> Tensor:
        return self.unpack(*self.parts)

    def rows(self, index: slice | Tensor) -> "_Matrix":
        return replace(self, parts=tuple(part[index] for part in self.parts))

    def transposed(self) -> "_Matrix":
        unpack = self.unpack
        return _Matrix(self.parts, lambda *parts: unpack(*parts).mT)


def _joined(matrices: Sequence[_Matrix], dimension: int) -> _Matrix:
    steps = [(matrix.unpack, len(matrix.parts)) for matrix in matrices]

    def unpack(*parts: Tensor) -> Tensor:
        rest = iter(parts)
        return torch.cat([step(*(next(rest) for _ in range(count))) for step, count in steps], dimension)

    return _Matrix(tuple(part for matrix in matrices for part in matrix.parts), unpack)


class PackedWeight(Tensor):
    """This is a matrix, or a stack of experts' matrices. Any operation that cannot leave it packed gets its values."""

    matrices: Sequence[_Matrix]

    def __new__(cls, like: Tensor, requires_grad: bool = False) -> "PackedWeight":
        """Copy a packed weight, as accelerate does it with the class of any parameter that it moves."""
        assert isinstance(like, PackedWeight)
        return like._with()

    @classmethod
    def of(cls, matrices: Sequence[_Matrix], shape: Sequence[int], dtype: torch.dtype) -> "PackedWeight":
        with torch.inference_mode(False):  # A view of a parameter cannot be an inference tensor.
            weight = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=matrices[0].parts[0].device)
        weight.matrices = matrices
        return weight

    def _with(self, matrices: Sequence[_Matrix] = (), shape: Sequence[int] = ()) -> "PackedWeight":
        return self.of(matrices or self.matrices, shape or self.shape, self.dtype)

    def _parts(self) -> dict[int, Tensor]:
        return {id(part): part for matrix in self.matrices for part in matrix.parts}

    @property
    def stored_bytes(self) -> int:
        return sum(part.nbytes for part in self._parts().values())

    def holds(self, other: Tensor) -> bool:
        """Say whether the other tensor is this weight, or one of its experts."""
        return isinstance(other, PackedWeight) and other.matrices[0] in self.matrices

    def unpacked(self) -> Tensor:
        if self.dim() == 2:
            return self.matrices[0].values().to(self.dtype)
        values = torch.empty(self.shape, dtype=self.dtype, device=self.device)
        for index, matrix in enumerate(self.matrices):
            values[index] = matrix.values()
        return values

    def numpy(self, *, force: bool = False) -> Any:
        return self.unpacked().numpy(force=force)

    def tolist(self) -> Any:
        return self.unpacked().tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PackedWeight({list(self.shape)}, {self.dtype}, {self.device}, {self.stored_bytes} bytes)"

    # With these two, `Module.to` exchanges a whole parameter. Otherwise it would leave `matrices` where they were.
    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return [], (self.matrices, self.dtype)

    @staticmethod
    def __tensor_unflatten__(_tensors: Any, context: Any, shape: Sequence[int], _strides: Any) -> "PackedWeight":
        return PackedWeight.of(context[0], shape, context[1])

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if func is functional.linear and isinstance(args[1], cls) and not kwargs:
                return _linear(*args)
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func in _OWN and (result := _OWN[func](*args, **kwargs)) is not None:
            return result
        if func._schema.is_mutable and isinstance(args[0], cls):
            raise QuantmillError("a packed weight cannot be changed; load the model with `packed=False`")
        with torch.inference_mode(torch.is_inference_mode_enabled() and not func.is_view), torch.no_grad():
            args, kwargs = tree_map_only(cls, cls.unpacked, (args, kwargs))
            return func(*args, **kwargs)


def _linear(inputs: Tensor, weight: PackedWeight, bias: Tensor | None = None) -> Tensor:
    """Multiply a large matrix, such as the head, a band of rows at a time."""
    matrix, (count, width) = weight.matrices[0], weight.shape
    step = max(_BAND_WEIGHTS // width, -(-count // _MOST_BANDS))
    if not matrix.has_rows or count <= step:
        return functional.linear(inputs, weight, bias)
    outputs = []
    for first in range(0, count, step):
        rows = slice(first, first + step)
        band = weight._with([matrix.rows(rows)], (min(step, count - first), width))
        outputs.append(functional.linear(inputs, band, None if bias is None else bias[rows]))
    return torch.cat(outputs, -1)


def _converted(weight: PackedWeight, dtype: torch.dtype | None = None, device: Any = None, **_: Any) -> Tensor | None:
    if dtype and not dtype.is_floating_point:
        return None
    matrices = weight.matrices
    if device is not None and torch.device(device) != weight.device:
        moved = {key: part.to(device) for key, part in weight._parts().items()}  # Experts may share their parts.
        matrices = [replace(matrix, parts=tuple(moved[id(part)] for part in matrix.parts)) for matrix in matrices]
    return PackedWeight.of(matrices, weight.shape, dtype or weight.dtype)


def _expert(weight: PackedWeight, dimension: int, index: int) -> Tensor | None:
    return weight._with([weight.matrices[index]], weight.shape[1:]) if (weight.dim(), dimension) == (3, 0) else None


def _transposed(weight: PackedWeight, first: int = 0, second: int = 1) -> Tensor | None:
    if {first % weight.dim(), second % weight.dim()} != {weight.dim() - 2, weight.dim() - 1}:
        return None
    *experts, rows, columns = weight.shape
    return weight._with([matrix.transposed() for matrix in weight.matrices], (*experts, columns, rows))


def _stacked(weights: Sequence[PackedWeight], dimension: int = 0) -> Tensor | None:
    if dimension or not all(isinstance(weight, PackedWeight) and weight.dim() == 2 for weight in weights):
        return None
    return weights[0]._with([weight.matrices[0] for weight in weights], (len(weights), *weights[0].shape))


def _concatenated(weights: Sequence[PackedWeight], dimension: int = 0) -> Tensor | None:
    from_end = dimension % weights[0].dim() - weights[0].dim()
    if from_end < -2 or not all(isinstance(weight, PackedWeight) for weight in weights):
        return None
    shape = list(weights[0].shape)
    shape[from_end] = sum(weight.shape[from_end] for weight in weights)
    experts = zip(*(weight.matrices for weight in weights), strict=True)
    return weights[0]._with([_joined(halves, from_end) for halves in experts], shape)


def _embedded(weight: PackedWeight, ids: Tensor, *_: Any) -> Tensor | None:
    if not weight.matrices[0].has_rows:
        return None
    return weight.matrices[0].rows(ids.flatten()).values().to(weight.dtype).view(*ids.shape, weight.shape[1])


def _batch_product(inputs: Tensor, weight: Tensor) -> Tensor | None:
    if not isinstance(weight, PackedWeight):
        return None
    return torch.stack(
        [own @ matrix.values().to(own.dtype) for own, matrix in zip(inputs, weight.matrices, strict=True)]
    )


# These operations need not unpack a whole weight. Each returns None for arguments with which it must.
_OWN: dict[Any, Callable[..., Tensor | None]] = {
    aten.alias.default: PackedWeight._with,
    aten.detach.default: PackedWeight._with,
    aten.clone.default: lambda weight, **_: weight._with(),
    aten._to_copy.default: _converted,
    aten.select.int: _expert,
    aten.t.default: _transposed,
    aten.transpose.int: _transposed,
    aten.stack.default: _stacked,
    aten.cat.default: _concatenated,
    aten.embedding.default: _embedded,
    aten.bmm.default: _batch_product,
}


class PackedCheckpoint(Checkpoint):
    """This reads each quantized matrix, and each stack of experts, as a `PackedWeight`."""

    def __init__(self, folder: Path) -> None:
        self._shapes: dict[Any, torch.Size] = {}
        super().__init__(folder)

    def _join(self, key: str, parts: Sequence[str], unpack: Callable[..., Tensor]) -> None:
        super()._join(key, parts, partial(self._packed, key, unpack))

    def _sinq(self, _settings: Mapping[str, object]) -> None:
        """SINQ interleaves the experts of a layer, so each is unpacked from the parts of them all."""

        def unpack(settings: Mapping[str, Any], expert: int | None, *parts: Tensor) -> Tensor:
            return sinq.unpack(dict(zip(sinq.PARTS, parts, strict=True)), settings, expert)

        def stack(key: str, settings: Mapping[str, Any], *parts: Tensor) -> Tensor:
            parts = tuple(part.clone() for part in parts)
            matrices = [_Matrix(parts, partial(unpack, settings, index)) for index in range(settings["experts"])]
            return PackedWeight.of(matrices, (len(matrices), *self._shape(key, matrices[0])), torch.float32)

        for stem, layer in model_files.read_json(self.folder / sinq.SIDECAR).items():
            names = [f"{stem}.{part}" for part in sinq.PARTS]
            if "experts" in layer["meta"]:
                super()._join(stem, names, partial(stack, stem, layer["meta"]))
            else:
                self._join(f"{stem}.weight", names, partial(unpack, layer["meta"], None))

    def _packed(self, key: str, unpack: Callable[..., Tensor], *parts: Tensor) -> Tensor:
        is_plain = all(part.is_floating_point() and part.element_size() > 1 for part in parts)
        if is_plain or len(parts) == 1:  # These only need joining, which leaves them packed if they are.
            return unpack(*parts)
        parts = tuple(part.clone() for part in parts)  # Each would otherwise keep its whole file mapped.
        has_shape = any(part.dim() == 1 and not part.is_floating_point() for part in parts)  # It has two entries.
        has_rows = not has_shape and all(part.dim() and len(part) == len(parts[0]) for part in parts)
        if parts[0].dim() == 2:
            matrix = _Matrix(parts, unpack, has_rows)
            shape = (
                (len(parts[0]), self._shape(key, matrix.rows(slice(1)))[1]) if has_rows else self._shape(key, matrix)
            )
            return PackedWeight.of([matrix], shape, torch.float32)
        if parts[0].dim() == 1 or not has_rows:
            return unpack(*parts)

        def expert(index: int, *stored: Tensor) -> Tensor:
            return unpack(*(part[index : index + 1] for part in stored))[0]

        matrices = [_Matrix(parts, partial(expert, index)) for index in range(len(parts[0]))]
        return PackedWeight.of(matrices, (len(matrices), *self._shape(key, matrices[0])), torch.float32)

    def _shape(self, key: str, matrix: _Matrix) -> torch.Size:
        """Return a matrix's shape. Only the first of its kind is unpacked for that, and not every block's."""
        kind = (re.sub(r"\.\d+\.", ".", key), *(part.shape for part in matrix.parts))
        if kind not in self._shapes:
            self._shapes[kind] = matrix.values().shape
        return self._shapes[kind]
