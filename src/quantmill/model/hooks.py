"""Hooks see what a model multiplies its weights with, in whatever module that happens."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

# Each function takes its input and its weights at these positions among its arguments.
PRODUCTS: dict[Any, tuple[int, int]] = {
    functional.linear: (0, 1),
    functional.embedding: (0, 1),
    torch.matmul: (0, 1),
    Tensor.matmul: (0, 1),
    Tensor.__matmul__: (0, 1),
    torch.addmm: (1, 2),
}

# A watcher gets a parameter's name, the index of its matrix, and the input, which for an embedding is token ids. It
# may return a function, which is later called with the gradient of the output.
Watcher = Callable[[str, int, Tensor], Callable[[Tensor], None] | None]


def matrices(parameters: Mapping[str, Tensor]) -> dict[tuple[int, int], tuple[str, int]]:
    return {
        (matrix.data_ptr(), matrix.numel()): (name, index)
        for name, parameter in parameters.items()
        if parameter.dim() in (2, 3)
        for index, matrix in enumerate(parameter if parameter.dim() == 3 else [parameter])
    }


def product(func: Any, args: Any, known: Mapping[tuple[int, int], tuple[str, int]]) -> tuple[str, int, Tensor] | None:
    """If a call multiplies with one of the `known` matrices, return its parameter's name, its index and the input."""
    if (positions := PRODUCTS.get(func)) and len(args) > positions[1]:
        inputs, weights = (args[position] for position in positions)
        if found := known.get((weights.data_ptr(), weights.numel())):
            return *found, inputs
    return None


class MatmulHooks(TorchFunctionMode):
    """This mode shows a watcher each product with these weights. It knows even one expert's slice, by its address."""

    def __init__(self, parameters: Mapping[str, Tensor], watcher: Watcher) -> None:
        super().__init__()
        self._watcher = watcher
        self._matrices = matrices(parameters)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        listener = None
        if found := product(func, args, self._matrices):
            with torch.no_grad():
                listener = self._watcher(*found)
        output = func(*args, **(kwargs or {}))
        if listener and torch.is_grad_enabled():  # An indexer, which only ranks tokens, runs without gradients.
            if not output.requires_grad:
                output = output.requires_grad_().clone()  # A leaf could not be changed in place.
            output.register_hook(listener)
        return output
