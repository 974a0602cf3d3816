"""The tensors of GGUF files are listed and laid out here, by the sizes that an engine gives their types."""

import math
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from quantmill.config.gguf_types import RECIPES, shard_names
from quantmill.errors import QuantmillError
from quantmill.formats import gguf_header
from quantmill.formats.gguf_header import ALIGNMENT_KEY, Header, TensorEntry
from quantmill.model.stored import StoredTensor, padded
from quantmill.records.outline import Outline, Tensor
from quantmill.runtimes.llamacpp.c_headers import Headers
from quantmill.runtimes.llamacpp.engine import Engine

_CHUNK_BYTES = 1 << 24
_WRITTEN_VERSION = 3


def tensors(engine: Engine, path: Path) -> list[StoredTensor]:
    return _stored(engine, gguf_header.read(path), path)


def _stored(engine: Engine, header: Header, path: Path) -> list[StoredTensor]:
    """Return where the tensors lie in a file with this header. llama.cpp wants them end to end, in whole blocks."""
    kinds = {kind.number: name for name, kind in engine.tensor_types.items()}
    start, offset, found = len(header.to_bytes()), 0, []
    for entry in header.tensors:
        if entry.type_number not in kinds:
            raise QuantmillError(
                f"{path}: llama.cpp {engine.version} does not know the type of {entry.name}; use a newer engine"
            )
        kind = kinds[entry.type_number]
        columns, rows, *more = (*entry.shape, 1, 1)
        if entry.offset != offset or columns % engine.tensor_types[kind].block:
            raise QuantmillError(f"the header of {path} is damaged at {entry.name}; download it again")
        size_bytes = engine.tensor_types[kind].bytes_for(math.prod(entry.shape))
        found.append(StoredTensor(path, entry.name, kind, math.prod(more), rows, columns, start + offset, size_bytes))
        offset += header.padded(size_bytes)
    return found


def _laid_out(engine: Engine, header: Header, entries: Iterable[TensorEntry]) -> Header:
    """Return the header with these tensors end to end. As in ggml, a shape loses its trailing ones."""
    kinds = {kind.number: kind for kind in engine.tensor_types.values()}
    placed, offset = [], 0
    for entry in entries:
        shape = entry.shape
        while len(shape) > 1 and shape[-1] == 1:
            shape = shape[:-1]
        placed.append(entry._replace(shape=shape, offset=offset))
        offset += header.padded(kinds[entry.type_number].bytes_for(math.prod(shape)))
    return replace(header, tensors=placed)


def _with_appended(header: Header, values: Mapping[str, int | str]) -> Header:
    """Put these keys last, in this order and with their usual types, as ggml does."""
    for key, value in values.items():
        header = header.with_values({key: None}).with_values({key: value})
    return header


def block_sizes(engine: Engine) -> dict[str, list[int]]:
    return {name: [kind.block, kind.block_bytes] for name, kind in engine.tensor_types.items()}


def _shards(first_shard: Path) -> dict[Path, Header]:
    """Read the header of each shard of a GGUF, which may have only one."""
    shards = [first_shard.with_name(name) for name in shard_names(first_shard.name)]
    for shard in shards:
        if not shard.is_file():
            raise QuantmillError(f"the shard {shard} is missing; put all the shards in one folder")
    headers = {shard: gguf_header.read(shard) for shard in shards}
    if headers[shards[0]].metadata().get("split.count", 1) > len(shards):
        raise QuantmillError(
            f"{first_shard} is one of several shards; give them their names again, as in x-00001-of-00002.gguf"
        )
    return headers


def outline(engine: Engine, path: Path) -> tuple[Outline, int]:
    """Return a GGUF's outline and its size in bytes, over all its shards. Only the headers need to be there."""
    shards, stored, size_bytes = _shards(path), list[StoredTensor](), 0
    for shard, header in shards.items():
        own = _stored(engine, header, shard)
        size_bytes += _end(own) if own else shard.stat().st_size
        stored += own
    metadata = next(iter(shards.values())).metadata()
    architecture = str(metadata.get("general.architecture"))
    prefix = f"{architecture}."
    found = Outline(
        architecture=architecture,
        metadata={key.partition(".")[2]: value for key, value in metadata.items() if key.startswith(prefix)},
        tensors=[Tensor(name=t.name, kind=t.kind, shape=[t.columns, t.rows, t.matrices]) for t in stored],
        header_bytes=size_bytes - sum(tensor.size_bytes for tensor in stored),
        block_sizes=block_sizes(engine),
    )
    return found, size_bytes


def _end(stored: Sequence[StoredTensor]) -> int:
    return stored[-1].offset + padded(stored[-1].size_bytes)


def start_file(
    engine: Engine,
    source: Path,
    target: Path,
    kinds: Mapping[str, str],
    recipe: str | None = None,
    marks: Sequence[str] = (),
) -> list[StoredTensor]:
    """Write the header of `source` with these tensor types and room for the data, and return the tensors' places."""
    header, entries, elements = gguf_header.read(source), [], Counter[str]()
    for entry, tensor in zip(header.tensors, _stored(engine, header, source), strict=True):
        kind = kinds.get(tensor.name, tensor.kind)
        entries.append(entry._replace(type_number=engine.tensor_types[kind].number))
        elements[kind] += tensor.elements
    # Programs show the file type as a label. Each names a recipe, so take the one that is named after the main type.
    ((main, _),) = elements.most_common(1)
    file_type = _file_type(engine, RECIPES.get(recipe, recipe) if recipe else main)
    header = _with_appended(header, {**dict.fromkeys(marks, True), "general.file_type": file_type})
    header = _laid_out(engine, header, entries)
    placed = _stored(engine, header, target)
    with target.open("wb") as file:
        file.write(header.to_bytes())
        file.truncate(_end(placed))
    return placed


def _file_type(engine: Engine, recipe: str) -> int:
    if recipe in ("Q3_K", "Q4_K", "Q5_K"):
        recipe += "_M"
    label = "ALL_F32" if recipe == "F32" else f"MOSTLY_{recipe}"
    return Headers(engine.layout.headers).constant(f"LLAMA_FTYPE_{label}")


def is_split(path: Path) -> bool:
    """Say whether a GGUF has the metadata of a shard, which `llama-gguf-split --merge` also leaves in its file."""
    return any(key.startswith("split.") for key in gguf_header.read(path).entries)


def check_whole(engine: Engine, first_shard: Path) -> list[StoredTensor]:
    """Refuse a GGUF with a missing or truncated shard, and return the tensors of all its shards."""
    stored = [tensor for shard, header in _shards(first_shard).items() for tensor in _stored(engine, header, shard)]
    for tensor in stored:
        if tensor.offset + tensor.size_bytes > tensor.path.stat().st_size:
            raise QuantmillError(f"{tensor.path} is truncated, in {tensor.name}; download it again")
    return stored


def rewrite(engine: Engine, source: Path, target: Path, values: Mapping[str, int | str]) -> None:
    """Write one GGUF from another or from its shards, with these new `values` in its metadata.

    If the header does not shrink, `target` may be `source`, to save disk.
    """
    stored, headers = check_whole(engine, source), list(_shards(source).values())
    dropped = [ALIGNMENT_KEY, *(key for key in headers[0].entries if key.startswith("split."))]
    header = replace(headers[0].with_values(dict.fromkeys(dropped)), version=_WRITTEN_VERSION)
    header = _laid_out(engine, _with_appended(header, values), (entry for own in headers for entry in own.tensors))
    placed = _stored(engine, header, target)
    with target.open("r+b" if target == source else "wb") as file:
        for old, new in reversed(list(zip(stored, placed, strict=True))):
            if (old.path, old.offset) != (target, new.offset):
                _move(old, file.fileno(), new.offset)
        file.write(header.to_bytes())
        file.truncate(_end(placed))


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
