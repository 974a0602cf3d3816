"""This module reads the importance matrices that llama-imatrix writes: GGUFs, and the `.dat` files that came before."""

import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantmill.errors import QuantmillError

SUMS, COUNTS = ".in_sum2", ".counts"


class ImportanceMatrix(NamedTuple):
    # Each tensor has its sums of squares, and what they are divided by: one count, or one for each expert.
    entries: dict[str, tuple[NDArray[Any], NDArray[Any]]]
    chunks: int
    length: int  # The older form does not give the length of a chunk, so it has 0.


def read(path: Path) -> ImportanceMatrix:
    """Open a matrix. Its values are mapped, so this reads little more than the names."""
    if not path.is_file():
        raise QuantmillError(f"{path} is not a file; give `own`, `shared` or a path, which starts from {Path.cwd()}")
    problem = f"{path} is not an importance matrix, or is cut short; name a file that llama-imatrix wrote"
    try:
        data = np.memmap(path, mode="r")
        found = _read_gguf(path) if bytes(data[:4]) == b"GGUF" else _read_dat(data.data)
    except (ValueError, LookupError, OverflowError, struct.error) as error:
        raise QuantmillError(problem) from error
    if not found.entries:
        raise QuantmillError(problem)
    return found


def _read_gguf(path: Path) -> ImportanceMatrix:
    import gguf  # It is slow to import.

    reader = gguf.GGUFReader(path)
    tensors = {tensor.name: tensor.data.ravel() for tensor in reader.tensors}
    names = [name.removesuffix(SUMS) for name in tensors if name.endswith(SUMS)]
    chunks, length = (reader.fields[f"imatrix.{key}"].contents() for key in ("chunk_count", "chunk_size"))
    entries = {name: (tensors[name + SUMS], tensors[name + COUNTS]) for name in names}
    return ImportanceMatrix(entries, chunks, length)


def _read_dat(data: memoryview) -> ImportanceMatrix:
    offset, entries = 0, {}

    def take(size_bytes: int) -> memoryview:
        nonlocal offset
        if (offset := offset + size_bytes) > len(data):
            raise ValueError("The file ends too early.")
        return data[offset - size_bytes : offset]

    def number() -> int:
        return int.from_bytes(take(4), "little")

    for _ in range(number()):
        name, calls = str(take(number()), "utf-8"), number()
        entries[name] = np.frombuffer(take(4 * number()), "<f4"), np.array([max(calls, 1)], "<f4")
        if not name:
            raise ValueError("An entry has no name.")
    chunks = number() if offset < len(data) else 0
    return ImportanceMatrix(entries, chunks, 0)
