"""The time that an engine takes to decode with each tensor type, for `gguf_types.DECODE_TIMES`.

python -m benchmarks.decode, in the folder of a finished run. It times the types that the first model can have.

The time does not depend on the weights, so each file is the model's header and zeros.
"""

import os
import tempfile
from pathlib import Path

from quantmill.config import gguf_types
from quantmill.methods.tuned import budget
from quantmill.records.jobs import Manifest
from quantmill.records.results import EngineResult
from quantmill.runtimes.llamacpp import bench, gguf_files
from quantmill.runtimes.llamacpp.engine import Engine


def main() -> None:
    manifest, seconds = Manifest.load(), {}
    engine = Engine(manifest.jobs[0].link.load(EngineResult).request, os.cpu_count() or 1)
    reference = manifest.rows[0].file.artifact
    tensors = gguf_files.tensors(engine, reference)
    names = budget.quantized_names(engine, reference, tensors)
    narrow = any(tensor.columns % 256 for tensor in tensors if tensor.name in names)
    for kind in gguf_types.NARROW_TYPES if narrow else gguf_types.DECODE_TIMES:
        with tempfile.TemporaryDirectory() as scratch:
            gguf_files.start_file(engine, reference, path := Path(scratch, "zeros.gguf"), dict.fromkeys(names, kind))
            (run,) = bench.run(
                engine, path, engine.offload(path, 256), prompt=0, generate=12, depth=0, repetitions=3
            ).tests
            seconds[kind] = 1 / max(run["samples_ts"])
    for kind, found in seconds.items():
        print(f"{kind:8} {found / seconds['Q4_0'] * gguf_types.DECODE_TIMES['Q4_0']:.2f}")


if __name__ == "__main__":
    main()
