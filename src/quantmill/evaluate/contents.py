"""This module reads a GGUF once, to hash it and to find the largest value of each unquantized tensor."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from quantmill.errors import QuantmillError
from quantmill.model.stored import StoredTensor

_CHUNK_BYTES = 1 << 20
# Without their sign, floats sort as their bits do. Each type has an integer dtype here, the bits of infinity, and the
# bits of F16's largest value.
_FLOATS = {"F16": ("<u2", 0x7C00, 0x7BFF), "BF16": ("<u2", 0x7F80, 0x477F), "F32": ("<u4", 0x7F800000, 0x477FE000)}


class GgufContents(NamedTuple):
    sha256: str
    tensors_sha256: str
    wide_tensors: list[str]


def read(path: Path, tensors: Sequence[StoredTensor]) -> GgufContents:
    """Hash a GGUF, refuse NaNs and infinities, and name the matrices beyond F16's range.

    `tensors` are in file order.
    """
    ends, wide = [*(tensor.offset for tensor in tensors[1:]), path.stat().st_size], []
    with path.open("rb") as file:
        whole, data = hashlib.sha256(file.read(tensors[0].offset)), hashlib.sha256()
        for tensor, end in zip(tensors, ends, strict=True):
            dtype, infinite, largest = _FLOATS.get(tensor.kind, (None, 1, 0))
            peak = 0
            for start in range(tensor.offset, end, _CHUNK_BYTES):
                whole.update(chunk := file.read(min(_CHUNK_BYTES, end - start)))
                data.update(chunk)
                if dtype:
                    values = np.frombuffer(chunk[: max(tensor.offset + tensor.size_bytes - start, 0)], dtype)
                    peak = max(peak, int((values << 1).max(initial=0)) >> 1)
            if peak >= infinite:
                what = "NaN" if peak > infinite else "infinite values"
                raise QuantmillError(f"{tensor.name} holds {what}; check the source's weights, or name a sound copy")
            if peak > largest and tensor.rows > 1:
                wide.append(tensor.name)
    return GgufContents(whole.hexdigest(), data.hexdigest(), wide)
