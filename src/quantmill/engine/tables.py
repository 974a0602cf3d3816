"""What a GGUF file's header says, read and written by the engine itself."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from quantmill.engine.library import Library
from quantmill.model.stored import StoredTensor, TensorType, padded


def types(library: Library) -> dict[str, TensorType]:
    return {name: TensorType(*fields) for name, fields in library.call("types").items()}


def tensors(library: Library, path: Path) -> list[StoredTensor]:
    return [StoredTensor(path, *fields) for fields in library.call("tensors", str(path))]


def start_file(library: Library, source: Path, target: Path, kinds: Mapping[str, str]) -> list[StoredTensor]:
    """Write the header of `source` with these tensor types, and room for the data. Returns where each tensor goes."""
    known, elements = types(library), Counter[str]()
    for tensor in tensors(library, source):
        elements[kinds.get(tensor.name, tensor.kind)] += tensor.elements
    # Programs show the file type as a label. Each names a recipe, so take the one that is named after the main type.
    ((main, _),) = elements.most_common(1)
    label = "ALL_F32" if main == "F32" else f"MOSTLY_{main}" + ("_M" if main in ("Q3_K", "Q4_K", "Q5_K") else "")
    numbers = {name: known[kind].number for name, kind in kinds.items()}
    library.call("write_header", str(source), str(target), numbers, label)
    placed = tensors(library, target)
    with target.open("r+b") as file:
        file.truncate(placed[-1].offset + padded(placed[-1].size_bytes))
    return placed
