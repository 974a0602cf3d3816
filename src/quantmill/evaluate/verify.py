"""This module reads a GGUF back, to check that it loads and gives finite output, and to record what it holds."""

from collections import Counter
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np

from quantmill.calibration.sweep import LENGTH, TOGETHER, Sweep
from quantmill.corpus import prompts
from quantmill.errors import QuantmillError
from quantmill.evaluate import contents
from quantmill.model.stored import TensorType
from quantmill.records.results import FileResult
from quantmill.runtimes.llamacpp import gguf_files
from quantmill.runtimes.llamacpp.engine import Engine
from quantmill.runtimes.llamacpp.runtime import LlamaRuntime, open_runtime

_PROBE_TOKENS = 8


def read_back(
    engine: Engine, path: Path, kind: str | None, *, recipe: bool = True, sweep: Sweep | None = None
) -> FileResult:
    """Check and describe a GGUF.

    `kind` is the type that llama-quantize was given or, if `recipe` is false, a mere label. None stands for the file's
    commonest tensor type. The result of a `sweep` over first tokens is recorded, and raises nothing if it fails.
    """
    tensors, types = gguf_files.tensors(engine, path), engine.tensor_types
    found = contents.read(path, tensors)
    with (
        open_for_sweep(engine, path)
        if sweep
        else open_runtime(engine, path, length=_PROBE_TOKENS, check=True) as runtime
    ):
        tokens = runtime.tokenize(prompts.probe_text(), add_special=True)[:_PROBE_TOKENS]
        if not all(np.isfinite(logits).all() for logits in runtime.logits(tokens)):
            raise QuantmillError(
                f"the {kind or 'GGUF'} file loads, but its output is not finite; check the weights, or use BF16"
            )
        swept = sweep.check(runtime) if sweep else None
    kind = kind or Counter(tensor.kind for tensor in tensors if tensor.rows > 1).most_common(1)[0][0]
    block = _nominal_block(kind, types) if recipe else 1

    parameters = sum(tensor.elements for tensor in tensors)
    return FileResult(
        type=kind,
        bytes=path.stat().st_size,
        **found._asdict(),
        parameters=parameters,
        bpw=8 * sum(tensor.size_bytes for tensor in tensors) / parameters,
        tensor_types={tensor.name: tensor.kind for tensor in tensors},
        # What is never quantized, such as a norm, stays F32, and what a source has in MXFP4 stays so.
        fallback_tensors=[t.name for t in tensors if t.columns % block and t.kind not in ("F32", "MXFP4")],
        engine=engine.info,
        first_tokens=swept,
    )


def open_for_sweep(engine: Engine, path: Path) -> AbstractContextManager[LlamaRuntime]:
    return open_runtime(engine, path, length=TOGETHER * LENGTH, sequences=TOGETHER, shared=True, check=True)


def _nominal_block(kind: str, types: Mapping[str, TensorType]) -> int:
    """Return the block size of the tensor type that a recipe is named after, such as Q4_K for Q4_K_M."""
    prefixes = (kind[:length] for length in range(len(kind), -1, -1))
    return next(found.block for prefix in prefixes for name, found in types.items() if name.startswith(prefix))
