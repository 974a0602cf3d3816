"""This module runs a float32 model faster, with its largest products in bfloat16."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from quantmill.model import shapes
from quantmill.model.hooks import PRODUCTS, matrices
from quantmill.model.paging import Paged
from quantmill.quant import precision


class Bfloat16Matmuls(TorchFunctionMode):
    """This mode computes the products with the given weights in bfloat16 where that is faster.

    The weights must not change while it exists. Enter it before any `MatmulHooks`, which must see the original weights.
    """

    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        super().__init__()
        has_room = sum(weights.numel() for weights in parameters.values()) <= shapes.MOST_COPIED
        copied = {name: own for name, own in parameters.items() if has_room or own.dim() < 3 or isinstance(own, Paged)}
        self._matrices = matrices(copied)
        self._halves: dict[tuple[int, ...], Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (positions := PRODUCTS.get(func)) and len(args) > positions[1] and not kwargs:
            inputs, weights = (args[position] for position in positions)
            ours = (weights.data_ptr(), weights.numel()) in self._matrices
            if ours and inputs.is_floating_point() and precision.halves(inputs):
                if (key := (weights.data_ptr(), *weights.shape, *weights.stride())) not in self._halves:
                    self._halves[key] = weights.bfloat16()
                halved = [self._halves[key] if x is weights else x if x is None else x.bfloat16() for x in args]
                if inputs.dim() > 2 or func is torch.addmm:
                    return func(*halved).float()
                halved[positions[0]] = precision.halved(inputs)  # Each expert gets its own count.
                return func(*halved)[: len(inputs)].float()
        return func(*args, **(kwargs or {}))
