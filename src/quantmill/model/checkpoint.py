"""This module reads the tensors of a model's folder one at a time, and unpacks the quantized ones."""

import copy
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from quantmill.errors import QuantmillError
from quantmill.formats import blocks, experts, mlx, mlx_families, sinq
from quantmill.model import folder as model_files
from quantmill.model import weight_files

_Reader = Callable[[], Tensor]

_EIGHT_BITS = ("F8", "I8", "U8")
_ACTIVATION_SCALES = re.compile(r"((input|activation|_proj\.output|\.k|\.v|\.kv)_scale(_inv)?|\.qscale_act)$")


class Checkpoint:
    """These are a model's stored tensors, under the `keys` that they would have unquantized and without wrappers."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._readers = folder, dict[str, _Reader]()
        self._unpacked: set[str] = set()
        self.activation_scales: dict[str, _Reader] = {}  # These are stored beside the weights, and are not in `keys`.
        self.dtype = {"BF16": torch.bfloat16, "F16": torch.float16}.get(
            weight_files.lossless_type(folder), torch.float32
        )
        types: dict[str, str] = {}
        for path in sorted(folder.glob("*.safetensors")):
            types |= (own := weight_files.dtypes([path]))
            self._readers |= {key: partial(_read, path.resolve(), key) for key in own}  # The folder may be temporary.
        for path in sorted(folder.glob("*.bin")):  # A pickle is loaded without running its code.
            types |= (own := {key: _type_name(tensor) for key, tensor in _pickled(path).items()})
            self._readers |= {key: partial(_read_pickled, path.resolve(), key) for key in own}
        plain_names = weight_files.unwrapped(self._readers)
        self._readers = {name: self._readers[key] for key, name in plain_names.items()}
        self._types = {name: types[key] for key, name in plain_names.items()}
        config = model_files.read_json(folder / "config.json")
        settings = model_files.quantization(config)
        readers = {"mxfp4": self._mxfp4, sinq.METHOD: self._sinq, "compressed-tensors": self._compressed}
        if "quant_method" not in settings and mlx_families.is_quantized(config):
            self._mlx(config)
        elif (folder / sinq.SIDECAR).exists():  # The `sinq` package does not say so in config.json.
            self._sinq(settings)
        else:
            readers.get(settings.get("quant_method", ""), self._fp8)(settings)
        if unscaled := self._eight_bit_keys():
            raise QuantmillError(
                f"{unscaled[0]} is stored in 8 bits, and has no scale in a layout that quantmill reads; "
                "name a release that is unquantized"
            )
        self.keys = sorted(self._readers)

    def read(self, key: str) -> Tensor:
        """Return a tensor as it is stored, or unpacked if it is quantized."""
        return self._readers[key]()

    def plain(self, key: str) -> Tensor:
        """Return a tensor as an unquantized checkpoint would store it."""
        return self.read(key).to(self.dtype) if key in self._unpacked else self.read(key)

    def renamed(self, keys: Mapping[str, str]) -> "Checkpoint":
        """Return a checkpoint with only these keys, each of which reads the stored tensor that it maps to."""
        other = copy.copy(self)
        other._readers, other.keys = {key: self._readers[own] for key, own in keys.items()}, sorted(keys)
        other._unpacked = {key for key, own in keys.items() if own in self._unpacked}
        return other

    def replaced(self, tensors: Mapping[str, Tensor]) -> "Checkpoint":
        """Return a checkpoint in which these keys have other values."""
        other = copy.copy(self)
        other._readers = self._readers | {key: tensor.detach for key, tensor in tensors.items()}
        return other

    def _stems(self, suffix: str) -> list[str]:
        return [key.removesuffix(suffix) for key in self._readers if key.endswith(suffix)]

    def _join(self, key: str, parts: Sequence[str], unpack: Callable[..., Tensor]) -> None:
        if missing := [part for part in parts if part not in self._readers]:
            raise QuantmillError(f"the weights lack {missing[0]}; download them again")
        readers = [self._readers.pop(part) for part in parts]
        self._readers[key] = lambda: unpack(*(reader() for reader in readers))
        self._unpacked.add(key)

    def _mxfp4(self, _settings: Mapping[str, object]) -> None:
        for stem in self._stems("_blocks"):
            self._join(stem, [f"{stem}_blocks", f"{stem}_scales"], blocks.unpack_mxfp4)

    def _eight_bit_keys(self) -> list[str]:
        """List the 8-bit tensors that are not unpacked yet."""
        packed = (key for key in weight_files.packed(self._types) if self._types[key].startswith(_EIGHT_BITS))
        return [key for key in packed if key in self._readers and key not in self._unpacked]

    def _fp8(self, settings: Mapping[str, Any]) -> None:
        """Join FP8 tensors with their scales. ModelOpt's checkpoints may have no settings to announce them.

        The products are rounded as in a converted GGUF, whose tensors are found among the parameters by their values.
        """

        def unpack(key: str, weights: Tensor, scales: Tensor) -> Tensor:
            try:
                return blocks.unpack_fp8(weights, scales, settings.get("weight_block_size")).to(self.dtype)
            except ValueError as error:
                raise QuantmillError(f"cannot unpack {key}, as {error}; check `weight_block_size`") from error

        readable = ("F8", "I8") if settings.get("quant_method") == "fp8" else "F8"
        for key in self._eight_bit_keys():
            if self._types[key].startswith(readable) and (scale := weight_files.scale_of(key, self._readers)):
                self._join(key, [key, scale], partial(unpack, key))
        if self._unpacked:
            self._readers = {key: read for key, read in self._readers.items() if not _ACTIVATION_SCALES.search(key)}

    def _sinq(self, _settings: Mapping[str, object]) -> None:
        def unpack(settings: Mapping[str, object], *parts: Tensor) -> Tensor:
            return sinq.unpack(dict(zip(sinq.PARTS, parts, strict=True)), settings)

        for stem, layer in model_files.read_json(self.folder / sinq.SIDECAR).items():
            key = stem if "experts" in layer["meta"] else f"{stem}.weight"
            self._join(key, [f"{stem}.{part}" for part in sinq.PARTS], partial(unpack, layer["meta"]))

    def _mlx(self, config: Mapping[str, Any]) -> None:
        family, settings = mlx_families.family(config), config[mlx_families.KEY]
        self.dtype = (
            torch.float16 if model_files.text_config(dict(config)).get("dtype") == "float16" else torch.bfloat16
        )
        for stem in self._stems(".scales"):
            unpack = partial(mlx.unpack, mlx_families.layer_settings(settings, stem)["bits"])
            self._join(f"{stem}.weight", [f"{stem}.{part}" for part in mlx.PARTS], unpack)
        for name in dict.fromkeys(map(family.name, list(self._readers))):
            self._join(name, family.keys(name), partial(mlx.from_stored, family, name))
        self._unpacked -= {name for name in self._readers if name.endswith(mlx.EXACT)}

    def _compressed(self, settings: Mapping[str, object]) -> None:
        from quantmill.formats import compressed

        reader = compressed.Reader(settings)

        def unpack(stem: str, names: Sequence[str], *parts: Tensor) -> Tensor:
            return reader.unpack(stem, dict(zip(names, parts, strict=True)))

        if self._stems(".weight_g_idx"):
            raise QuantmillError("the source's groups are permuted (g_idx), which cannot be read; name another release")
        for stem in self._stems(".weight_scale"):
            names = [part for part in compressed.PARTS if f"{stem}.{part}" in self._readers]
            self._join(f"{stem}.weight", [f"{stem}.{part}" for part in names], partial(unpack, stem, names))
        for key in [key for key in self._readers if key.rpartition(".")[2] in compressed.ACTIVATION_PARTS]:
            self.activation_scales[key] = self._readers.pop(key)
        for key, fused in reader.fused_experts.items():
            layers = [f"{layer}.weight" for layer in experts.layers(fused["name"], fused["experts"])]
            self._join(key, layers, partial(experts.join, fused["experts"], fused["transposed"]))


def _read(path: Path, key: str) -> Tensor:
    with safe_open(path, framework="pt") as file:
        return file.get_tensor(key)  # type: ignore[no-any-return]


def _pickled(path: Path) -> dict[str, Tensor]:
    return dict(torch.load(path, map_location="cpu", mmap=True, weights_only=True))


def _type_name(tensor: Tensor) -> str:
    """Return as much of the name that safetensors has for a tensor's type as tells whether it is packed."""
    if tensor.is_floating_point():
        return "F8" if tensor.element_size() == 1 else "F32"
    return {torch.int8: "I8", torch.uint8: "U8"}.get(tensor.dtype, "I64")


def _read_pickled(path: Path, key: str) -> Tensor:
    return _pickled(path)[key]
