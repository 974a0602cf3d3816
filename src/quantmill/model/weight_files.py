"""This module finds out what a weight file holds, without torch and without running any of it."""

import json
import math
import pickletools
import re
import struct
import zipfile
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from quantmill.errors import QuantmillError

_TENSOR_PARTS = re.compile(
    r"collections OrderedDict|torch \w+|torch\.(_utils|_tensor|storage) (_rebuild_\w+|\w+Storage)"
)
_FLOAT_STORAGES = {"torch HalfStorage": "F16", "torch BFloat16Storage": "BF16", "torch FloatStorage": "F32"}
_PACKED_STORAGES = re.compile(r"torch (ByteStorage|CharStorage|IntStorage|float8_\w+)")
_UNPACKED_TYPES = ("BF16", "F16", "F32", "F64", "I64", "BOOL")
_MASKS = ("attention.bias", "attn.bias")  # Old checkpoints store their causal masks as bytes.
# torch.compile, activation checkpointing and FSDP can wrap any module. The others wrap only the whole model.
_INNER_WRAPPER = re.compile(r"(?<![^.])_(orig_mod|(checkpoint|fsdp|offload)_wrapped_module|(fpw|forward)_module)\.")
_OUTER_WRAPPERS = re.compile(r"^(module\.|base_model\.model\.|pretrained_model\.)+")


def check(paths: Iterable[Path]) -> None:
    for path in paths:
        {".safetensors": safetensors_header, ".bin": _pickled_names}.get(path.suffix, _check_gguf)(path)


def safetensors_header(path: Path) -> dict[str, Any]:
    """Return the description of each tensor in a file, after checking that all their bytes are there."""
    size_bytes = path.stat().st_size
    try:
        with path.open("rb") as file:
            (length,) = struct.unpack("<Q", file.read(8))
            tensors: dict[str, Any] = json.loads(file.read(min(length, 100_000_000)))
        tensors.pop("__metadata__", None)
        needed = 8 + length + max((tensor["data_offsets"][1] for tensor in tensors.values()), default=0)
    except (ValueError, struct.error) as error:
        raise not_whole(path, "safetensors") from error
    if size_bytes < needed:
        raise QuantmillError(f"{path} is truncated, at {size_bytes} of {needed} bytes; download it again")
    return tensors


def dtypes(paths: Iterable[Path]) -> dict[str, str]:
    """Return the type of each tensor in the safetensors files among these."""
    headers = (safetensors_header(path) for path in paths if path.suffix == ".safetensors")
    return {name: tensor["dtype"] for header in headers for name, tensor in header.items()}


def packed(types: Mapping[str, str]) -> list[str]:
    """List the tensors whose types show that they are no plain weights."""
    return [name for name, kind in types.items() if kind not in _UNPACKED_TYPES and not name.endswith(_MASKS)]


def is_quantized(types: Mapping[str, str]) -> bool:
    return bool(packed(types)) or any(name.endswith(".weight_scale") for name in types)


def holds_quantized(path: Path) -> bool:
    """Say whether a weight file has any quantized tensor."""
    if path.suffix == ".bin":
        return any(map(_PACKED_STORAGES.fullmatch, _pickled_names(path)))
    return is_quantized(dtypes([path]))


def scale_of(name: str, names: Collection[str]) -> str | None:
    """Return the name of an 8-bit tensor's scales, in any of the layouts that FP8 models are released in."""
    candidates = [f"{name}_scale_inv", f"{name}_scale"]
    if name.endswith(".weight"):
        candidates += [name.removesuffix("weight") + own for own in ("scale", "qscale_weight")]
    return next((candidate for candidate in candidates if candidate in names), None)


def is_usual_fp8(types: Mapping[str, str]) -> bool:
    """Say whether each packed tensor is FP8 with a `_scale_inv` of floats, which converters and transformers read."""
    return all(
        types[name].startswith("F8") and types.get(f"{name}_scale_inv") in _UNPACKED_TYPES for name in packed(types)
    )


def unwrapped(names: Collection[str]) -> dict[str, str]:
    """Map each stored name of a tensor to the name that it has without the wrappers of a training run."""
    plain = {name: _OUTER_WRAPPERS.sub("", _INNER_WRAPPER.sub("", name)) for name in names}
    if not any(".lora_" in name for name in names):  # Beside an adapter, `base_layer` is only a part of the weight.
        plain = {name: own.replace(".base_layer.", ".") for name, own in plain.items()}
    # Lightning saves the module that has the model as its attribute `model`.
    if all(own.startswith("model.") for own in plain.values()) and any(
        own.startswith(("model.model.", "model.lm_head.")) for own in plain.values()
    ):
        plain = {name: own.removeprefix("model.") for name, own in plain.items()}
    if twice := [own for own, count in Counter(plain.values()).items() if count > 1]:
        both = " and ".join(name for name, own in plain.items() if own == twice[0])
        raise QuantmillError(f"the weights hold {both}, which are the same tensor; keep only the one that was trained")
    return plain


def wrapped_name(folder: Path) -> str | None:
    """Return the name of a tensor in a model's folder that has a wrapper's prefix, if there is one."""
    names = [name for path in sorted(folder.glob("*.safetensors")) for name in safetensors_header(path)]
    for path in sorted(folder.glob("*.bin")):
        texts = (argument for code, argument in _pickle_of(path) if "UNICODE" in code)
        names += dict.fromkeys(text for text in texts if text.endswith((".weight", ".bias")))
    return next((name for name, own in unwrapped(names).items() if name != own), None)


def _check_gguf(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise not_whole(path, "GGUF")


def _pickle_of(path: Path) -> list[tuple[str, str]]:
    """Return the instructions of a PyTorch file's pickle, each with its argument."""
    with path.open("rb") as file:
        if file.read(1) == b"\x80":
            raise QuantmillError(f"{path} is a bare pickle, as torch wrote before 1.6; save the model as safetensors")
    try:
        with zipfile.ZipFile(path) as archive:
            pickle = archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
        return [(code.name, str(argument)) for code, argument, _ in pickletools.genops(pickle)]
    except (zipfile.BadZipFile, StopIteration, ValueError) as error:
        raise not_whole(path, "PyTorch") from error


def _pickled_names(path: Path) -> set[str]:
    """Return the classes and functions that a PyTorch file names. If `weights_only` would refuse it, say why."""
    named = {argument for code, argument in _pickle_of(path) if code == "GLOBAL"}
    if code := sorted(name.replace(" ", ".") for name in named if not _TENSOR_PARTS.fullmatch(name)):
        raise QuantmillError(
            f"{path} holds more than tensors: loading it would run {code[0]}; name a release with safetensors"
        )
    return named


def not_whole(path: Path, kind: str) -> QuantmillError:
    return QuantmillError(f"{path} is not a {kind} file (a Git LFS pointer, or cut short); download it again")


def lossless_type(folder: Path) -> str:
    """Return the GGUF type that holds the unquantized weights exactly. Norms and routers stay in F32 with any type."""
    elements: Counter[str] = Counter()
    for path in folder.glob("*.safetensors"):
        for name, tensor in safetensors_header(path).items():
            if tensor["dtype"] in ("BF16", "F16", "F32", "F64") and "scale" not in name and len(tensor["shape"]) > 1:
                elements[tensor["dtype"]] += math.prod(tensor["shape"])
    for path in folder.glob("*.bin"):  # Only the size of the whole file is known.
        kinds = {_FLOAT_STORAGES[name] for name in _pickled_names(path) if name in _FLOAT_STORAGES}
        for kind in kinds - {"F32"} or kinds:
            elements[kind] += path.stat().st_size
    usual = max(elements, key=elements.__getitem__, default="BF16")
    return usual if usual in ("BF16", "F16") and not {"BF16", "F16"} <= elements.keys() else "F32"
