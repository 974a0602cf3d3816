"""This module asks llama-quantize for each tensor's type, using a sparse GGUF that has a header and no data."""

import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from quantmill.config.gguf_types import FLOAT_TYPES
from quantmill.errors import QuantmillError
from quantmill.model.stored import padded
from quantmill.records.outline import Outline
from quantmill.runtimes.llamacpp import tools
from quantmill.runtimes.llamacpp.engine import Engine

_HALVES = ("F16", "BF16")


@contextmanager
def stand_in(outline: Outline) -> Iterator[Path]:
    """Yield a sparse GGUF of an outline.

    Quantized tensors become F16, except MXFP4, in which some models are released.
    """
    import gguf  # It is slow to import.
    import numpy as np

    kinds = {t.name: t.kind if t.kind in (*FLOAT_TYPES, "MXFP4") else "F16" for t in outline.tensors}
    sizes = outline.tensor_bytes(kinds)
    vocabulary = {"vocab_size": outline.vocabulary}
    with tempfile.TemporaryDirectory() as scratch:
        writer = gguf.GGUFWriter(path := Path(scratch) / "outline.gguf", outline.architecture)
        writer.add_tokenizer_model("none")
        for key, value in (outline.metadata | vocabulary).items():
            add = {bool: "bool", int: "uint32", float: "float32", str: "string", list: "array"}[type(value)]
            if not isinstance(value, int) or 0 <= value < 2**32:
                getattr(writer, f"add_{add}")(f"{outline.architecture}.{key}", value)
        for tensor in outline.tensors:
            kind = gguf.GGMLQuantizationType[kinds[tensor.name]]
            writer.add_tensor_info(tensor.name, tensor.shape[::-1], np.dtype("f4"), sizes[tensor.name], kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        writer.close()
        with path.open("r+b") as file:
            file.truncate(padded(path.stat().st_size) + sum(map(padded, sizes.values())))
        yield path


def recipes(engine: Engine, outline: Outline, kinds: Iterable[str], *, imatrix: bool) -> dict[str, dict[str, str]]:
    """Return the type of every tensor in each of these stock types. A 16-bit file keeps the converter's layout."""
    kinds = list(dict.fromkeys(kinds))
    found = {
        kind: {t.name: kind if t.is_matrix and t.kind != "MXFP4" else t.kind for t in outline.tensors}
        for kind in kinds
        if kind in _HALVES
    }
    if rest := [kind for kind in kinds if kind not in found]:
        with stand_in(outline) as path, ThreadPoolExecutor(engine.threads) as pool:
            try:
                found |= zip(
                    rest,
                    pool.map(lambda kind: tools.recipe(engine, path, kind, with_imatrix=imatrix), rest),
                    strict=True,
                )
            except QuantmillError as error:
                raise QuantmillError(
                    f"llama.cpp {engine.version} cannot size this {outline.architecture} model ({error}); "
                    "name a config whose `engine` is newer"
                ) from error
    return found
