"""This module writes importance matrices, finds what they do not cover, and repairs blocks without importance."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantmill.errors import QuantmillError
from quantmill.formats.imatrix import COUNTS, SUMS
from quantmill.model.stored import StoredTensor
from quantmill.runtimes.llamacpp import gguf_files
from quantmill.runtimes.llamacpp.engine import Engine

_BLOCK = 16  # No tensor type has fewer weights sharing a scale.
_FLOOR = 1e-4  # A block without importance gets this share of the mean.


def unreached(engine: Engine, path: Path) -> dict[str, list[int]]:
    """Return the experts that no calibration token reached, for each tensor that some token did reach."""
    counts = {name: _values(count).ravel() for name, (_, count) in _entries(engine, path).items()}
    return {name: np.flatnonzero(found == 0).tolist() for name, found in counts.items() if found.any()}


def write(path: Path, entries: Mapping[str, Sequence[NDArray[Any]]], corpus: str, windows: int, length: int) -> None:
    """Write an importance matrix. Each tensor has sums of squares [matrices, columns] and a count for each matrix."""
    from gguf import GGUFWriter

    writer = GGUFWriter(path, "imatrix")
    writer.add_type("imatrix")
    writer.add_array("imatrix.datasets", [corpus])
    writer.add_uint32("imatrix.chunk_count", windows)
    writer.add_uint32("imatrix.chunk_size", length)
    for name, (sums, counts) in entries.items():
        writer.add_tensor(name + SUMS, sums.astype("<f4"))
        writer.add_tensor(name + COUNTS, counts.astype("<f4")[:, None])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def check(engine: Engine, model: Path, path: Path) -> list[str]:
    """Mend the importance matrix of a model, and return warnings about what it does not cover."""
    mended, covered = mend(engine, path), unreached(engine, path)
    blocks = {tensor.name.split(".")[1] for tensor in gguf_files.tensors(engine, model) if tensor.name[:4] == "blk."}
    warnings = []
    if mended:
        warnings.append(f"{len(mended)} tensors, such as {mended[0]}, have blocks of zero importance, which is raised")
    if partial := [name for name, experts in covered.items() if experts]:
        warnings.append(f"calibration missed experts in {len(partial)} tensors, such as {partial[0]}; use more text")
    if idle := sorted(blocks - {name.split(".")[1] for name in covered}):
        warnings.append(f"calibration never ran block {', '.join(idle)}, as happens to a prediction layer")
    return warnings


def mend(engine: Engine, path: Path) -> list[str]:
    """Give a little importance to blocks with none, which have no best scale, and return the tensors changed."""
    mended = []
    for name, (stored, counts) in _entries(engine, path).items():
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


def _entries(engine: Engine, path: Path) -> dict[str, tuple[StoredTensor, StoredTensor]]:
    with path.open("rb") as file:
        tensors = {t.name: t for t in gguf_files.tensors(engine, path)} if file.read(4) == b"GGUF" else {}
    names = [name.removesuffix(SUMS) for name in tensors if name.endswith(SUMS)]
    if not names or any(name + COUNTS not in tensors for name in names):
        raise QuantmillError(
            f"engine: this llama-imatrix does not write its matrix as a GGUF with {SUMS} and {COUNTS} tensors, so "
            "what it covers is unknown; use a newer llama.cpp, or remove `engine` for the default one"
        )
    return {name: (tensors[name + SUMS], tensors[name + COUNTS]) for name in names}


def _values(tensor: StoredTensor) -> NDArray[Any]:
    return np.frombuffer(tensor.read_bytes(0, tensor.matrices * tensor.rows), "<f4")
