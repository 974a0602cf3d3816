"""Jobs write a hollow reference, and get the experts that it lacks from the source. `model/hollow.py` explains it."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from quantmill import files
from quantmill.backends import placement
from quantmill.formats import gguf_header
from quantmill.formats.imatrix import COUNTS, SUMS
from quantmill.jobs.costs import TORCH_BYTES, Cost, Workload
from quantmill.jobs.harness import Job
from quantmill.model import folder
from quantmill.model.stored import StoredTensor, TensorType
from quantmill.records.jobs import Spec
from quantmill.records.results import WeightsResult
from quantmill.runtimes.llamacpp import gguf_files
from quantmill.runtimes.llamacpp.engine import Engine
from quantmill.runtimes.llamacpp.layout import shared_library

if TYPE_CHECKING:
    from quantmill.model.hollow import Holes


def has_holes(spec: Spec) -> bool:
    """Say whether a job's reference is hollow. One that is derived from the source, or a stand-in, never is."""
    return "experts" in spec.parents and spec.parents["reference"].step == "convert"


def holes_of(weights: WeightsResult, name: str) -> "Holes":
    from quantmill.model.checkpoint import Checkpoint
    from quantmill.model.hollow import Holes

    with folder.view(weights, name, weights=True) as source:
        return Holes(Checkpoint(source))


def reference_tensors(job: Job) -> list[StoredTensor]:
    """Return the tensors of a job's reference, all of which can be read."""
    tensors = gguf_files.tensors(job.engine, job.file("reference"))
    if not has_holes(job.spec):
        return tensors
    return holes_of(job.result("experts", WeightsResult), job.spec.key["model"]).filled(tensors)


def add_holes(engine: Engine, holes: "Holes", path: Path) -> None:
    """Give the GGUF that was converted without some experts a hole for each of their tensors."""
    header, data_bytes = holes.added_to(gguf_header.read(path), gguf_files.tensors(engine, path))
    with files.staged(path) as staged, staged.open("wb") as file:
        header_bytes = file.write(header.to_bytes())
        gguf_header.append_data(path, file)
        file.truncate(header_bytes + data_bytes)


def quantize_experts(job: Job, output: Path, matrix: Path | None) -> None:
    """Finish a stock file of a hollow reference. llama-quantize has chosen the experts' types, and rounded zeros."""
    if not has_holes(job.spec):
        return
    from quantmill.model.hollow import SourceTensor

    engine = job.engine
    ggml = ctypes.CDLL(str(next(engine.layout.library.parent.glob(shared_library("ggml-base") + "*"))))
    targets = {tensor.name: tensor for tensor in gguf_files.tensors(engine, output)}
    entries = {tensor.name: tensor for tensor in gguf_files.tensors(engine, matrix)} if matrix else {}
    with output.open("r+b") as file, ThreadPoolExecutor(job.threads) as pool:
        for source in (tensor for tensor in reference_tensors(job) if isinstance(tensor, SourceTensor)):
            target = targets[source.name]
            encode = partial(_encoded, ggml, source, engine.tensor_types[target.kind], entries)
            file.seek(target.offset)
            file.writelines(pool.map(encode, range(source.matrices)))


def _encoded(
    ggml: ctypes.CDLL, source: StoredTensor, kind: TensorType, entries: dict[str, StoredTensor], expert: int
) -> memoryview:
    """Return one expert's matrix as llama-quantize would write it, from the function that it calls."""
    from quantmill.model.values import read_rows

    weights = read_rows(source, expert * source.rows, source.rows, "cpu").numpy()
    packed, importance = np.empty(kind.bytes_for(weights.size), np.uint8), _importance(entries, source.name, expert)
    sizes = map(ctypes.c_int64, (0, source.rows, source.columns))
    weighted = None if importance is None else importance.ctypes
    ggml.ggml_quantize_chunk(kind.number, weights.ctypes, packed.ctypes, *sizes, weighted)
    return packed.data


def _importance(entries: dict[str, StoredTensor], name: str, expert: int) -> NDArray[Any] | None:
    """Return the mean squares of an expert's inputs, or ones if it had none."""
    if name + SUMS not in entries:
        return None
    sums, count = (np.frombuffer(entries[name + part].read_bytes(expert, 1), "<f4") for part in (SUMS, COUNTS))
    return sums / count if count[0] > 0 else np.ones_like(sums)


def hole_bytes(work: Workload) -> int:
    """Return the part of a hollow reference that takes no disk."""
    return 2 * sum([block.experts for block in work.shapes.blocks if block.experts][1:])


def with_experts(work: Workload, cost: Cost) -> Cost:
    """Add the reading of the source to the cost of a job that rounds all weights, if its reference is hollow."""
    if not has_holes(work.spec):
        return cost
    seconds = cost.seconds + placement.reading_seconds(work)
    return cost._replace(memory_bytes=cost.memory_bytes + TORCH_BYTES, seconds=seconds)
