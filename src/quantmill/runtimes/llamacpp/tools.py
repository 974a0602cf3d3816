"""This module runs llama-imatrix, llama-quantize and llama-gguf-split."""

import re
import shutil
import sys
import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path

from quantmill.config.gguf_types import FLOAT_TYPES, HIGHEST_TYPE, RECIPES
from quantmill.errors import QuantmillError
from quantmill.runtimes.llamacpp import provision
from quantmill.runtimes.llamacpp.engine import BATCH_TOKENS, Engine


def imatrix(engine: Engine, model: Path, text: str, output: Path, *, chunks: int, length: int) -> None:
    offload = engine.offload(model, length)
    with tempfile.TemporaryDirectory() as scratch:
        # The matrix records the name of its text, and every quantized file repeats it: keep it free of local paths.
        (Path(scratch) / "calibration.txt").write_text(text, encoding="utf-8", newline="")
        engine.run(
            "llama-imatrix",
            *("-m", model.absolute(), "-f", "calibration.txt", "-o", "imatrix.gguf", "-t", engine.threads),
            *("-c", length, "-b", min(length, BATCH_TOKENS), "--chunks", chunks, "--output-frequency", chunks + 1),
            *("--parse-special", "--no-escape", "--no-ppl", *offload.arguments()),
            cwd=Path(scratch),
        )
        if not (written := Path(scratch) / "imatrix.gguf").exists():
            raise QuantmillError("llama-imatrix wrote no matrix; its output is in the log")
        shutil.move(written, output)


def quantize(
    engine: Engine,
    model: Path,
    matrix: Path | None,
    kind: str,
    output: Path,
    *,
    again: bool = False,
    grow: bool = False,
    pins: Mapping[str, str] | None = None,
) -> None:
    """Run llama-quantize.

    Set `again` if the model already has quantized tensors. Those that would not shrink are then copied, unless they may
    `grow`. `pins` fixes the types of single tensors.
    """
    # The file records the matrix's path as it was given, so give its bare name.
    options = [*["--allow-requantize"] * again, *(["--imatrix", matrix.name] if matrix else [])]
    found = changes(engine, model, kind, with_imatrix=bool(matrix)) if again and not grow else {}
    types = {name: old for name, (old, new) in found.items() if stays(old, new)} | dict(pins or {})
    patterns = [f"^{re.escape(name)}$={pinned.lower()}" for name, pinned in types.items()]
    if pins and kind == "F16":  # llama-quantize ignores the patterns unless the file's type is quantized.
        patterns, kind = [*patterns, ".*=f16"], "Q8_0"
        options += ["--override-kv", "general.file_type=int:1"]
    options += [word for pattern in patterns for word in ("--tensor-type", pattern)]
    arguments = [model.absolute(), output.absolute(), RECIPES.get(kind, kind), engine.threads]
    engine.run("llama-quantize", *options, *_recipe_flags(kind, types), *arguments, cwd=(matrix or model).parent)


def _recipe_flags(kind: str, pinned: Collection[str] = ()) -> list[str]:
    """Return the flags that turn a type into a publishers' recipe. They would override a pinned tensor's type."""
    flags = {"token_embd.weight": "--token-embedding-type", "output.weight": "--output-tensor-type"}
    wanted = (flag for name, flag in flags.items() if kind in RECIPES and name not in pinned)
    return [word for flag in wanted for word in (flag, HIGHEST_TYPE.lower())]


def recipe(engine: Engine, model: Path, kind: str, *, with_imatrix: bool = True) -> dict[str, str]:
    """Return the type that each tensor would get in a stock file."""
    found = changes(engine, model, kind, with_imatrix=with_imatrix)
    return {name: old if stays(old, new) else new for name, (old, new) in found.items()}


def stays(old: str, new: str) -> bool:
    return old not in FLOAT_TYPES and bits(new) >= bits(old)


def bits(kind: str) -> float:
    """Return a tensor type's bits per weight. A type that is newer than the gguf package is very small, and gets 0."""
    from gguf import GGML_QUANT_SIZES

    return next((8 * size / block for known, (block, size) in GGML_QUANT_SIZES.items() if known.name == kind), 0.0)


def changes(engine: Engine, model: Path, kind: str, *, with_imatrix: bool) -> dict[str, tuple[str, str]]:
    """Return each tensor's present type, and the type that llama-quantize would give it."""
    import gguf  # It is slow to import.
    import numpy as np

    with tempfile.TemporaryDirectory() as scratch:
        # Some recipes depend on whether there is an importance matrix, but none on what it holds.
        writer = gguf.GGUFWriter(matrix := Path(scratch) / "imatrix.gguf", "imatrix")
        writer.add_array("imatrix.datasets", ["none"])
        for key in ("chunk_count", "chunk_size"):
            writer.add_uint32(f"imatrix.{key}", 1)
        for part in ("in_sum2", "counts"):
            writer.add_tensor(f"none.{part}", np.ones(1, np.float32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        options = ["--dry-run", "--allow-requantize", *["--imatrix", matrix] * with_imatrix, *_recipe_flags(kind)]
        report = engine.sizing.run("llama-quantize", *options, model, RECIPES.get(kind, kind), with_errors=True)
    lines = re.findall(r"^\[ *\d+/ *\d+\] +(\S+) +- .*?type = +(\w+),.*?MiB(?: -> .*?\((\w+)\))?", report, re.MULTILINE)
    if not lines:
        raise QuantmillError("engine: `llama-quantize --dry-run` listed no tensors; use another version")
    return {name: (old.upper(), (new or old).upper()) for name, old, new in lines}


def split(engine: Engine, model: Path, stem: Path, most_bytes: int) -> None:
    """Split a GGUF into shards whose names start with `stem`."""
    if not (engine.layout.tools / "llama-gguf-split").exists():
        print(f"llama.cpp {engine.version} has no llama-gguf-split, so the default engine's is used", file=sys.stderr)
        engine = Engine(provision.default_request(), engine.threads)
    size = f"{max(most_bytes // 10**6, 1)}M"
    engine.run("llama-gguf-split", "--split-max-size", size, model.absolute(), stem.absolute())
