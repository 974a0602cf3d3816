"""This module finds what an importance matrix does not cover, and repairs blocks that have no importance."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantmill.errors import QuantmillError
from quantmill.model.stored import StoredTensor
from quantmill.runtimes.llamacpp import tables
from quantmill.runtimes.llamacpp.library import Library

_SUMS, _COUNTS = ".in_sum2", ".counts"
_BLOCK = 16  # No tensor type has fewer weights sharing a scale.
_FLOOR = 1e-4  # A block without importance gets this share of the mean.


def unreached(library: Library, path: Path) -> dict[str, list[int]]:
    """Return the experts that no calibration token reached, for each tensor that some token did reach."""
    counts = {name: _values(count).ravel() for name, (_, count) in _entries(library, path).items()}
    return {name: np.flatnonzero(found == 0).tolist() for name, found in counts.items() if found.any()}


def mend(library: Library, path: Path) -> list[str]:
    """Give a little importance to blocks with none, which have no best scale, and return the tensors changed."""
    mended = []
    for name, (stored, counts) in _entries(library, path).items():
        sums, reached = _values(stored), _values(counts).ravel() > 0
        if not np.isfinite(sums).all():
            raise QuantmillError(
                f"the importance of {name} is not finite, so the model overflows on this text; "
                "check its weights, or calibrate on other text"
            )
        if stored.columns % _BLOCK == 0:
            blocks = sums.reshape(len(reached), -1, _BLOCK)
            if (dead := ~blocks.any(axis=-1) & reached[:, None]).any():
                floors = _FLOOR * blocks.mean(axis=(1, 2), keepdims=True)
                with path.open("r+b") as file:
                    file.seek(stored.offset)
                    file.write(
                        np.where(dead[..., None], np.where(floors > 0, floors, 1), blocks).astype("<f4").tobytes()
                    )
                mended.append(name)
    return mended


def _entries(library: Library, path: Path) -> dict[str, tuple[StoredTensor, StoredTensor]]:
    with path.open("rb") as file:
        tensors = {t.name: t for t in tables.tensors(library, path)} if file.read(4) == b"GGUF" else {}
    names = [name.removesuffix(_SUMS) for name in tensors if name.endswith(_SUMS)]
    if not names or any(name + _COUNTS not in tensors for name in names):
        raise QuantmillError(
            f"engine: this llama-imatrix does not write its matrix as a GGUF with {_SUMS} and {_COUNTS} tensors, so "
            "what it covers is unknown; use a newer llama.cpp, or remove `engine` for the default one"
        )
    return {name: (tensors[name + _SUMS], tensors[name + _COUNTS]) for name in names}


def _values(tensor: StoredTensor) -> NDArray[Any]:
    return np.frombuffer(tensor.read_bytes(0, tensor.matrices * tensor.rows), "<f4")
