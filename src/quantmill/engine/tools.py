"""llama-imatrix and llama-quantize."""

import re
import shutil
import tempfile
from pathlib import Path

from quantmill.engine.core import BATCH_TOKENS, Engine
from quantmill.errors import QuantmillError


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


def quantize(engine: Engine, model: Path, matrix: Path, kind: str, output: Path) -> None:
    # The file records the matrix's path as it was given, so give its bare name.
    arguments = [model.absolute(), output.absolute(), kind, engine.threads]
    engine.run("llama-quantize", "--imatrix", matrix.name, *arguments, cwd=matrix.parent)


def recipe(engine: Engine, model: Path, kind: str, *, with_imatrix: bool = True) -> dict[str, str]:
    """The type that each tensor would get in a stock file."""
    import gguf  # slow to import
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
        options = ["--dry-run", "--allow-requantize", *["--imatrix", matrix] * with_imatrix]
        report = engine.sizing.run("llama-quantize", *options, model, kind, with_errors=True)
    lines = re.findall(r"^\[ *\d+/ *\d+\] +(\S+) +- .*?type = +(\w+),.*?MiB(?: -> .*?\((\w+)\))?", report, re.MULTILINE)
    if not lines:
        raise QuantmillError("engine: `llama-quantize --dry-run` listed no tensors; use another version")
    return {name: (new or old).upper() for name, old, new in lines}
