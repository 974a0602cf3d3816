"""This module makes a model whose weights were unpacked round its activations and its cache as its checkpoint asks."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from quantmill.errors import QuantmillError
from quantmill.formats import compressed
from quantmill.model import caches, folder
from quantmill.model.checkpoint import Checkpoint
from quantmill.model.hooks import PRODUCTS
from quantmill.runtimes.transformers.packed import PackedWeight

_BLOCK = re.compile(r"\.(\d+)\.")


def quantize(model: Any, checkpoint: Checkpoint) -> None:
    """Add the hooks. As with transformers' own, a layer whose `quantization_enabled` is false rounds nothing."""
    settings = folder.quantization(folder.read_json(checkpoint.folder / "config.json"))
    if "config_groups" not in settings:
        return
    arguments = compressed.Reader(settings).input_arguments(model)
    scales = {_place(key): read for key, read in checkpoint.activation_scales.items()}

    def rounder(layer: nn.Module, name: str, how: Any) -> Callable[[Tensor], Tensor]:
        read = scales.get(_place(f"{name}.input_global_scale"))
        if how.strategy == "tensor_group" and not read:
            raise QuantmillError(f"the weights lack the input_global_scale of {name}; download them again")
        return partial(_rounded, layer, how, read() if read else None)

    for name, layer in model.named_modules():
        if how := arguments.get(name):
            layer.register_forward_pre_hook(partial(_before_linear, rounder(layer, name, how)))
        elif (how := arguments.get(compressed.EXPERTS)) and compressed.OWN_KEY in settings and name.endswith("experts"):
            is_kept = any(re.match(each[3:], f"{name}.0.") for each in settings["ignore"] if each.startswith("re:"))
            own = [key for key, values in layer.named_parameters(recurse=False) if values.dim() == 3 and not is_kept]
            rounders = {key: rounder(layer, f"{name}.{key}", how) for key in own}
            layer.forward = partial(_run_experts, layer, layer.forward, rounders)
    for name, layer in caches.attention_layers(model.get_decoder()).items():
        if found := [read() for kind in "kv" if (read := scales.get(_place(f"{name}.{kind}_scale")))]:
            caches.intercept(layer, partial(_rounded_cache, layer, found))


def _place(name: str) -> tuple[str, ...]:
    """Reduce a name to what the model and its checkpoint agree on. A layer's experts all have the same scales."""
    block = found[1] if (found := _BLOCK.search(name)) else ""
    *parents, layer, kind = name.split(".")
    if "experts" in parents:
        return block, "experts", str(layer in ("down_proj", "w2")), kind
    is_shared = any("shared" in parent for parent in parents)
    return (block, kind) if kind in ("k_scale", "v_scale") else (block, str(is_shared), layer, kind)


def _is_on(layer: nn.Module) -> bool:
    return getattr(layer, "quantization_enabled", True)


def _rounded(layer: nn.Module, arguments: Any, scale: Tensor | None, inputs: Tensor) -> Tensor:
    if not (_is_on(layer) and inputs.numel()):
        return inputs
    return compressed.rounded_inputs(inputs, arguments, layer, None if scale is None else scale.to(inputs.device))


def _before_linear(rounder: Callable[[Tensor], Tensor], _layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return rounder(inputs[0])


def _rounded_cache(layer: nn.Module, scales: list[Tensor], keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    if not _is_on(layer):
        return keys, values
    return compressed.rounded_cache(keys, scales[0].to(keys)), compressed.rounded_cache(values, scales[1].to(values))


def _run_experts(layer: nn.Module, forward: Any, rounders: Mapping[str, Any], *arguments: Any, **keywords: Any) -> Any:
    with _RoundedProducts([(layer.get_parameter(name), rounder) for name, rounder in rounders.items()]):
        return forward(*arguments, **keywords)


class _RoundedProducts(TorchFunctionMode):
    """This mode rounds what is multiplied with any part of some tensors, as eager experts do it."""

    def __init__(self, rounders: list[tuple[Tensor, Callable[[Tensor], Tensor]]]) -> None:
        super().__init__()
        self._rounders = rounders

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (func is torch.bmm or PRODUCTS.get(func) == (0, 1)) and len(args) > 1:
            for weights, rounder in self._rounders:
                if _is_part(args[1], weights):
                    args = (rounder(args[0]), *args[1:])
        return func(*args, **(kwargs or {}))


def _is_part(part: Tensor, weights: Tensor) -> bool:
    if isinstance(weights, PackedWeight):
        return weights.holds(part)
    return 0 <= part.data_ptr() - weights.data_ptr() < weights.nbytes
