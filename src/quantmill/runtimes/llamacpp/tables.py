"""This module reads and writes the headers of GGUF files, through the engine's own library."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from quantmill.config.gguf_types import RECIPES, shard_names
from quantmill.errors import QuantmillError
from quantmill.model.stored import StoredTensor, TensorType, padded
from quantmill.records.outline import Outline, Tensor
from quantmill.runtimes.llamacpp.library import Library


def types(library: Library) -> dict[str, TensorType]:
    return {name: TensorType(*fields) for name, fields in library.call("types").items()}


def tensors(library: Library, path: Path) -> list[StoredTensor]:
    return [StoredTensor(path, *fields) for fields in library.call("tensors", str(path))]


def block_sizes(library: Library) -> dict[str, list[int]]:
    return {name: [kind.block, kind.block_bytes] for name, kind in types(library).items()}


def outline(library: Library, path: Path) -> tuple[Outline, int]:
    """Return a GGUF's outline and its size in bytes, over all its shards. Only the headers need to be there."""
    shards = [path.with_name(name) for name in shard_names(path.name)]
    if lost := next((shard for shard in shards if not shard.is_file()), None):
        raise QuantmillError(f"the shard {lost} is missing; put all the shards in one folder")
    try:
        metadata, parts = library.call("metadata", str(shards[0])), [tensors(library, shard) for shard in shards]
    except QuantmillError as error:
        raise QuantmillError(f"{path}: {error}; download it again, or use a newer engine") from error
    architecture, stored = str(metadata.get("general.architecture")), [tensor for part in parts for tensor in part]
    if metadata.get("split.count", 1) > len(shards):
        raise QuantmillError(
            f"{path} is one of several shards; give them their names again, as in x-00001-of-00002.gguf"
        )
    sizes = [
        part[-1].offset + padded(part[-1].size_bytes) if part else shard.stat().st_size
        for part, shard in zip(parts, shards, strict=True)
    ]
    found = Outline(
        architecture=architecture,
        metadata={
            key.partition(".")[2]: value for key, value in metadata.items() if key.startswith(f"{architecture}.")
        },
        tensors=[Tensor(name=t.name, kind=t.kind, shape=[t.columns, t.rows, t.matrices]) for t in stored],
        header_bytes=sum(sizes) - sum(tensor.size_bytes for tensor in stored),
        block_sizes=block_sizes(library),
    )
    return found, sum(sizes)


def start_file(
    library: Library,
    source: Path,
    target: Path,
    kinds: Mapping[str, str],
    recipe: str | None = None,
    marks: Sequence[str] = (),
) -> list[StoredTensor]:
    """Write the header of `source` with these tensor types and room for the data, and return the tensors' places."""
    known, elements = types(library), Counter[str]()
    for tensor in tensors(library, source):
        elements[kinds.get(tensor.name, tensor.kind)] += tensor.elements
    # Programs show the file type as a label. Each names a recipe, so take the one that is named after the main type.
    ((main, _),) = elements.most_common(1)
    recipe = RECIPES.get(recipe, recipe) if recipe else main
    label = "ALL_F32" if recipe == "F32" else f"MOSTLY_{recipe}" + "_M" * (recipe in ("Q3_K", "Q4_K", "Q5_K"))
    numbers = {name: known[kind].number for name, kind in kinds.items()}
    library.call("write_header", str(source), str(target), numbers, label, list(marks))
    placed = tensors(library, target)
    with target.open("r+b") as file:
        file.truncate(placed[-1].offset + padded(placed[-1].size_bytes))
    return placed
