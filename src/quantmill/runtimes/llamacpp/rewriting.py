"""This module writes one GGUF from another or from its shards, with the same tensors and some metadata changed."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

from quantmill.config.gguf_types import shard_names
from quantmill.errors import QuantmillError
from quantmill.model.stored import StoredTensor, padded
from quantmill.runtimes.llamacpp import tables
from quantmill.runtimes.llamacpp.library import Library

_CHUNK_BYTES = 1 << 24


def is_split(library: Library, path: Path) -> bool:
    """Say whether a GGUF has the metadata of a shard, which `llama-gguf-split --merge` also leaves in its file."""
    return any(key.startswith("split.") for key in library.call("keys", str(path)))


def check_whole(library: Library, first_shard: Path) -> list[StoredTensor]:
    """Refuse a GGUF with a missing or truncated shard, and return the tensors of all its shards."""
    tables.outline(library, first_shard)
    tensors = [
        t for name in shard_names(first_shard.name) for t in tables.tensors(library, first_shard.with_name(name))
    ]
    for tensor in tensors:
        if tensor.offset + tensor.size_bytes > tensor.path.stat().st_size:
            raise QuantmillError(f"{tensor.path} is truncated, in {tensor.name}; download it again")
    return tensors


def rewrite(library: Library, source: Path, target: Path, values: Mapping[str, int | str]) -> None:
    """Write a GGUF with new metadata `values`.

    If the header does not shrink, `target` may be `source`, to save disk.
    """
    tensors = check_whole(library, source)
    shards = [str(source.with_name(name)) for name in shard_names(source.name)]
    dropped = [key for key in library.call("keys", shards[0]) if key.startswith("split.") or key == "general.alignment"]
    with tempfile.NamedTemporaryFile() as header, target.open("r+b" if target == source else "wb") as file:
        library.call("write_joined_header", shards, header.name, dict(values), dropped)
        placed = tables.tensors(library, Path(header.name))
        for old, new in reversed(list(zip(tensors, placed, strict=True))):
            if (old.path, old.offset) != (target, new.offset):
                _move(old, file.fileno(), new.offset)
        file.write(Path(header.name).read_bytes())
        file.truncate(placed[-1].offset + padded(placed[-1].size_bytes))


def _move(tensor: StoredTensor, target: int, offset: int) -> None:
    """Copy a tensor to a new offset, starting from its end, so that nothing is overwritten before it is read."""
    padding = bytes(padded(tensor.size_bytes) - tensor.size_bytes)
    with tensor.path.open("rb") as source:
        for start in reversed(range(0, tensor.size_bytes, _CHUNK_BYTES)):
            data = (
                os.pread(source.fileno(), min(_CHUNK_BYTES, tensor.size_bytes - start), tensor.offset + start) + padding
            )
            if os.pwrite(target, data, offset + start) != len(data):
                raise QuantmillError(f"cannot write all of {tensor.name}; free some disk space")
            padding = b""
