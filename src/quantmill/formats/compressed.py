"""This module packs and unpacks compressed-tensors checkpoints, through the library of that name."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from compressed_tensors import __version__
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.format import infer_module_format
from compressed_tensors.quantization import (
    QuantizationArgs,
    QuantizationConfig,
    QuantizationScheme,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp
from compressed_tensors.utils.match import match_name, match_named_modules
from torch import Tensor

from quantmill.errors import QuantmillError
from quantmill.quant.floats import TILE, Float4, Nvfp4, TiledFloat8
from quantmill.quant.uniform import Uniform

METHOD = "compressed-tensors"
EXPERTS = r"re:.*experts\.\d+\..*"
# A checkpoint that transformers cannot load by itself has this key in its settings. It says how to join the experts.
OWN_KEY, FORMAT_VERSION = "quantmill", 1

PARTS = ("weight", "weight_packed", "weight_scale", "weight_zero_point", "weight_shape", "weight_global_scale")
ACTIVATION_PARTS = ("input_scale", "input_zero_point", "input_global_scale", "q_scale", "k_scale", "v_scale")
_FP8_HIGHEST = 448


def scheme_of(grid: Uniform, activations: bool, targets: Sequence[str] = ("Linear",)) -> Any:
    """Describe a grid to the library. Activations are scaled token by token, or in the groups of a block format."""
    if isinstance(grid, Float4 | TiledFloat8):
        preset = "NVFP4" if isinstance(grid, Nvfp4) else "MXFP4" if isinstance(grid, Float4) else "FP8_BLOCK"
        scheme = preset_name_to_scheme(preset, list(targets))
        scheme.format = infer_module_format(torch.nn.Linear, scheme)
        scheme.input_activations = scheme.input_activations if activations else None
        return scheme
    kind = "float" if grid.floating else "int"
    strategy = "tensor" if grid.per_tensor else "group" if grid.group else "channel"
    weights = QuantizationArgs(
        num_bits=grid.bits, type=kind, symmetric=grid.symmetric, strategy=strategy, group_size=grid.group
    )
    inputs = QuantizationArgs(num_bits=8, type=kind, strategy="token", dynamic=True) if activations else None
    scheme = QuantizationScheme(targets=list(targets), weights=weights, input_activations=inputs)
    scheme.format = infer_module_format(torch.nn.Linear, scheme)
    return scheme


def pack(scheme: Any, values: Tensor, scale: Tensor, zero: Tensor, dtype: torch.dtype) -> dict[str, Tensor]:
    """Return the tensors that store one matrix, whose `values` lie on the levels already."""
    if scheme.weights.strategy == "tensor":
        scale, zero = scale[0, :1], zero[0, :1]
    elif scheme.weights.strategy == "block":
        scale = scale[::TILE]
    parts = {"weight": values, "weight_scale": scale}
    if not scheme.weights.symmetric:
        parts["weight_zero_point"] = zero.to(torch.int8)
    packed = BaseCompressor.get_value_from_registry(scheme.format.value).compress(parts, scheme)
    return dict(packed) | {"weight_scale": scale.to(dtype)}


def pack_float4(grid: Float4, levels: Tensor, scale: Tensor) -> dict[str, Tensor]:
    """Return the tensors that store one matrix. A code has the sign in its highest bit, and even columns come first."""
    size = levels.abs()
    codes = (torch.minimum(2 * size, size + 2).clamp_(max=7) + 8 * (levels < 0)).to(torch.uint8)
    packed = {"weight_packed": codes[:, ::2] | codes[:, 1::2] << 4}
    if not isinstance(grid, Nvfp4):
        return packed | {"weight_scale": (scale.log2().round() + 127).to(torch.uint8)}
    stored = (scale / grid.unit).to(torch.float8_e4m3fn)
    return packed | {"weight_scale": stored, "weight_global_scale": scale.new_full([1], 1 / grid.unit)}


def input_scale(peak: Tensor) -> dict[str, Tensor]:
    """Return what an NVFP4 layer stores of its inputs, whose largest magnitude then gets the greatest scale."""
    return {"input_global_scale": (6 * _FP8_HIGHEST / peak.clamp(min=1e-6)).reshape(1)}


def cache_scales(peaks: Tensor, dtype: torch.dtype) -> dict[str, Tensor]:
    """Return an attention layer's scales. They leave room for twice the peaks, which costs a float no precision."""
    scales = (2 * peaks / _FP8_HIGHEST).clamp(min=1e-6).to(dtype)
    return {"k_scale": scales[:1], "v_scale": scales[1:]}


def rounded_inputs(inputs: Tensor, arguments: Any, layer: torch.nn.Module, global_scale: Tensor | None) -> Tensor:
    scale, zero = compute_dynamic_scales_and_zp(inputs, arguments, layer, global_scale)
    return fake_quantize(inputs, scale, zero, arguments, global_scale=global_scale)  # type: ignore[no-any-return]


def rounded_cache(values: Tensor, scale: Tensor) -> Tensor:
    return (values / scale).clamp_(-_FP8_HIGHEST, _FP8_HIGHEST).to(torch.float8_e4m3fn).to(values.dtype) * scale


def describe(schemes: Sequence[Any], ignored: Sequence[str], *, cache: bool) -> dict[str, Any]:
    """Return the `quantization_config` for config.json. With `cache`, it asks for an FP8 cache with stored scales."""
    formats = {scheme.format.value for scheme in schemes}
    config = QuantizationConfig(
        config_groups={f"group_{index}": scheme for index, scheme in enumerate(schemes)},
        format=formats.pop() if len(formats) == 1 else "mixed-precision",
        quantization_status="compressed",
        ignore=list(ignored),
        kv_cache_scheme=QuantizationArgs(num_bits=8, type="float", strategy="tensor") if cache else None,
    )
    return dict(config.model_dump(mode="json")) | {"version": __version__}


def has_float4(settings: Mapping[str, Any]) -> bool:
    weights = (group.get("weights") or {} for group in settings.get("config_groups", {}).values())
    return any((own.get("type"), own.get("num_bits")) == ("float", 4) for own in weights)


def is_plain(settings: Mapping[str, Any], *, has_experts: bool) -> bool:
    """Say whether quantmill runs a checkpoint as transformers does: with its weights in order, and no fixed scales."""
    if settings.get("transform_config") or (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
        return False
    for group in settings.get("config_groups", {}).values():
        inputs = group.get("input_activations")
        if (group.get("weights") or {}).get("actorder") in ("group", "dynamic", True) or group.get(
            "output_activations"
        ):
            return False
        if inputs and (has_experts or not inputs.get("dynamic")):
            return False
    return True


class Reader:
    def __init__(self, settings: Mapping[str, Any]) -> None:
        if (
            settings.get("transform_config")
            or (settings.get("sparsity_config") or {}).get("format", "dense") != "dense"
        ):
            raise QuantmillError("the source is rotated or sparse, which quantmill cannot undo; name a plain release")
        own = settings.get(OWN_KEY, {})
        if own.get("format_version", 1) > FORMAT_VERSION:
            raise QuantmillError("this checkpoint is from a newer quantmill; upgrade it")
        self.fused_experts: Mapping[str, Mapping[str, Any]] = own.get("fused_experts", {})
        self._config = QuantizationConfig.model_validate({k: v for k, v in settings.items() if k in _CONFIG_KEYS})

    def input_arguments(self, model: torch.nn.Module) -> dict[str, Any]:
        """Return how each linear layer rounds its inputs, and under `EXPERTS` how the experts do."""
        found: dict[str, Any] = {}
        for scheme in (scheme for scheme in self._config.config_groups.values() if scheme.input_activations):
            layers = match_named_modules(model, scheme.targets, self._config.ignore)
            names = [name for name, layer in layers if isinstance(layer, torch.nn.Linear)]
            names += [EXPERTS] * bool({EXPERTS, "Linear"} & set(scheme.targets))
            found |= dict.fromkeys(names, scheme.input_activations)
        return found

    def unpack(self, module: str, parts: Mapping[str, Tensor]) -> Tensor:
        schemes = [scheme for scheme in self._config.config_groups.values() if scheme.weights]
        named = (scheme for scheme in schemes if any(match_name(module, target) for target in scheme.targets))
        scheme = next(named, None) or next((scheme for scheme in schemes if "Linear" in scheme.targets), None)
        if scheme is None:
            raise QuantmillError(f"{module} is quantized, but no group in config.json covers it; check that file")
        if parts["weight_scale"].dtype in (torch.bfloat16, torch.float16):
            parts = {**parts, "weight_scale": parts["weight_scale"].float()}
        compressor = BaseCompressor.get_value_from_registry(scheme.format or self._config.format)
        return torch.as_tensor(compressor.decompress(dict(parts), scheme)["weight"]).float()


_CONFIG_KEYS = ("config_groups", "format", "ignore", "quantization_status")
