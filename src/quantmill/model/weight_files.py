"""What a weight file holds, read without torch and without running any of it."""

import json
import math
import pickletools
import re
import struct
import zipfile
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from quantmill.errors import QuantmillError

_TENSOR_PARTS = re.compile(
    r"collections OrderedDict|torch \w+|torch\.(_utils|_tensor|storage) (_rebuild_\w+|\w+Storage)"
)
_STORAGES = {"torch HalfStorage": "F16", "torch BFloat16Storage": "BF16", "torch FloatStorage": "F32"}


def check(paths: Iterable[Path]) -> None:
    for path in paths:
        {".safetensors": safetensors_header, ".bin": _pickled_types}.get(path.suffix, _check_gguf)(path)


def safetensors_header(path: Path) -> dict[str, Any]:
    """The tensors of a file, after checking that all their bytes are there."""
    size_bytes = path.stat().st_size
    try:
        with path.open("rb") as file:
            (length,) = struct.unpack("<Q", file.read(8))
            tensors: dict[str, Any] = json.loads(file.read(min(length, 100_000_000)))
        tensors.pop("__metadata__", None)
        needed = 8 + length + max((tensor["data_offsets"][1] for tensor in tensors.values()), default=0)
    except (ValueError, struct.error) as error:
        raise _not_whole(path, "safetensors") from error
    if size_bytes < needed:
        raise QuantmillError(f"{path} is truncated, at {size_bytes} of {needed} bytes; download it again")
    return tensors


def _check_gguf(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise _not_whole(path, "GGUF")


def _pickled_types(path: Path) -> set[str]:
    """Every loader uses `weights_only`. This says beforehand which file it would refuse, and why."""
    with path.open("rb") as file:
        if file.read(1) == b"\x80":
            raise QuantmillError(f"{path} is a bare pickle, as torch wrote before 1.6; save the model as safetensors")
    try:
        with zipfile.ZipFile(path) as archive:
            pickle = archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
        named = {str(argument) for code, argument, _ in pickletools.genops(pickle) if code.name == "GLOBAL"}
    except (zipfile.BadZipFile, StopIteration, ValueError) as error:
        raise _not_whole(path, "PyTorch") from error
    if code := sorted(name.replace(" ", ".") for name in named if not _TENSOR_PARTS.fullmatch(name)):
        raise QuantmillError(
            f"{path} holds more than tensors: loading it would run {code[0]}; name a release with safetensors"
        )
    return {_STORAGES[name] for name in named if name in _STORAGES}


def _not_whole(path: Path, kind: str) -> QuantmillError:
    return QuantmillError(f"{path} is not a {kind} file (a Git LFS pointer, or cut short); download it again")


def lossless_type(folder: Path) -> str:
    """The GGUF type that holds the unquantized weights exactly, but for a few in F32, as norms and routers may be."""
    elements: Counter[str] = Counter()
    for path in folder.glob("*.safetensors"):
        for name, tensor in safetensors_header(path).items():
            if tensor["dtype"] in ("BF16", "F16", "F32", "F64") and "scale" not in name and len(tensor["shape"]) > 1:
                elements[tensor["dtype"]] += math.prod(tensor["shape"])
    for path in folder.glob("*.bin"):  # only the size of the whole file is known
        for kind in (kinds := _pickled_types(path)) - {"F32"} or kinds:
            elements[kind] += path.stat().st_size
    usual = max(elements, key=elements.__getitem__, default="BF16")
    return usual if usual in ("BF16", "F16") and not {"BF16", "F16"} <= elements.keys() else "F32"
