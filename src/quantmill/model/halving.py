"""Running a float32 model faster, with its largest products in bfloat16."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from quantmill.model.taps import PRODUCTS, matrices
from quantmill.quant import precision

_STRIP = 128  # queries


class Halving(TorchFunctionMode):
    """Makes attention and the products with these weights in bfloat16 where that pays.

    The weights must not change while it is kept. Enter it before any `Taps`, which must see the weights themselves.
    """

    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._matrices = matrices(parameters)
        self._halves: dict[tuple[int, ...], Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (positions := PRODUCTS.get(func)) and len(args) > positions[1] and not kwargs:
            inputs, weights = (args[position] for position in positions)
            ours = (weights.data_ptr(), weights.numel()) in self._matrices
            if ours and inputs.is_floating_point() and precision.halves(inputs):
                if (key := (weights.data_ptr(), *weights.shape, *weights.stride())) not in self._halves:
                    self._halves[key] = weights.bfloat16()
                halved = (self._halves[key] if x is weights else x if x is None else x.bfloat16() for x in args)
                return func(*halved).float()
        if func is functional.scaled_dot_product_attention and len(args) == 3 and _is_plain(args[0], kwargs or {}):
            return _causal_attention(*args, scale=kwargs.get("scale"))
        return func(*args, **(kwargs or {}))


def _is_plain(query: Tensor, options: Mapping[str, Any]) -> bool:
    causal = options.get("is_causal") and options.get("attn_mask") is None and not options.get("dropout_p")
    return bool(causal) and query.device.type == "cpu" and query.dim() == 4 and precision.halves(query)


def _causal_attention(query: Tensor, key: Tensor, value: Tensor, *, scale: float | None) -> Tensor:
    """torch's fused kernel for a CPU gains nothing from bfloat16, and these plain products do."""
    windows, heads, length, size = query.shape
    query, key, value = (query * (scale or size**-0.5)).bfloat16(), key.bfloat16(), value.bfloat16()
    outputs = []
    for start in range(0, length, _STRIP):
        stop = min(start + _STRIP, length)
        grouped = query[:, :, start:stop].reshape(windows, key.shape[1], -1, size)
        future = torch.full((stop - start, stop), -torch.inf, dtype=query.dtype).triu_(start + 1)
        scores = grouped @ key[:, :, :stop].mT + future.repeat(heads // key.shape[1], 1)
        outputs.append((scores.softmax(-1) @ value[:, :, :stop]).view(windows, heads, stop - start, -1))
    return torch.cat(outputs, 2).float()
