"""A corpus job has the model write its generated windows, on the fastest file that writes as the reference does."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from quantmill import files
from quantmill.backends import transformers
from quantmill.config.gguf_types import FLOAT_TYPES, HIGHEST_BITS, HIGHEST_TYPE
from quantmill.corpus import generate
from quantmill.corpus.generate import OpenWindow
from quantmill.errors import QuantmillError
from quantmill.jobs.costs import TORCH_BYTES, Cost, Workload
from quantmill.jobs.harness import Job
from quantmill.records.results import FileResult
from quantmill.runtimes.llamacpp import tools
from quantmill.runtimes.llamacpp.runtime import open_runtime
from quantmill.system.machine import Machine, this_machine

_CACHED_TOKEN_BYTES = 400_000  # A token takes 130 kB in the cache of a usual 8B model, and 330 kB in that of a 70B.
_BUILT_TOKEN_BYTES = 80  # A corpus is held as Python's lists until it is saved.
_FEWEST_TOKENS_FOR_COPY = 8192  # Fewer would not repay the time that an 8-bit copy takes to make.


def write(job: Job, drafts: Sequence[OpenWindow]) -> None:
    """Finish these windows."""
    if not drafts:
        return
    # Every sequence gets the cache of the longest, so long requests are answered apart from the others.
    usual = [draft for draft in drafts if draft.domain != "long"]
    long = [draft for draft in drafts if draft.domain == "long"]
    groups = [group for group in (usual, long) if group]
    if transformers.is_unconverted(job.spec):
        _write_in_transformers(job, groups)
        return
    with _writing_file(job, sum(draft.length for draft in drafts)) as path:
        for group in groups:
            _write_in_engine(job, path, group)


def cost(work: Workload, tokens: int, generated: float, length: int) -> Cost:
    """Estimate a job that writes `generated` of its tokens. Each takes as long as two that are read."""
    cached_tokens = _cache_for(work.machine, work.file_bytes)
    steps = generated / generate.batch_size(math.ceil(generated / length), length, cached_tokens)
    seconds = 5 + work.running_seconds(2 * generated, passes=steps)
    if transformers.is_unconverted(work.spec):
        return Cost(8 * tokens, work.loaded_bytes + _BUILT_TOKEN_BYTES * tokens, seconds)
    is_unquantized = work.file_bytes >= 1.9 * work.counts.parameters
    is_copied = is_unquantized and _gains_from_copy(work.machine, work.file_bytes, tokens)
    copy_bytes = int(work.counts.parameters * HIGHEST_BITS / 8) if is_copied else 0
    return Cost(8 * tokens, TORCH_BYTES + work.file_bytes + _BUILT_TOKEN_BYTES * tokens, seconds, copy_bytes)


def _write_in_transformers(job: Job, groups: Sequence[Sequence[OpenWindow]]) -> None:
    runtime = transformers.reference_runtime(job)
    if runtime.walks:
        raise QuantmillError(
            "the model is too large for transformers to write text with on this hardware; "
            "calibrate and evaluate on corpora without `builtin: generated`"
        )
    for drafts in groups:
        generate.write(runtime, drafts, generate.batch_size(len(drafts), max(draft.length for draft in drafts)))


def _write_in_engine(job: Job, path: Path, drafts: Sequence[OpenWindow]) -> None:
    length, cached_tokens = max(draft.length for draft in drafts), generate.USUAL_CACHED_TOKENS
    if job.engine.gpus:
        cached_tokens = _cache_for(this_machine(), files.size_bytes(path))
    size = generate.batch_size(len(drafts), length, cached_tokens)
    padded = generate.padded_size(size, length) if _gains_from_blas(job) else 0
    with open_runtime(job.engine, path, length=length, sequences=padded or size) as runtime:
        generate.write(runtime, drafts, size, padded)


@contextmanager
def _writing_file(job: Job, tokens: int) -> Iterator[Path]:
    """Yield the job's reference or stand-in, or a temporary copy at 8 bits if that writes faster."""
    path, reference = job.file("reference"), job.result("reference", FileResult)
    is_unquantized = set(reference.tensor_types.values()) <= set(FLOAT_TYPES)
    machine = this_machine() if job.engine.gpus else None
    if not is_unquantized or _gains_from_blas(job) or not _gains_from_copy(machine, files.size_bytes(path), tokens):
        yield path
        return
    with files.scratch(job.spec.link.artifact) as folder:
        copy = folder / "writer.gguf"
        tools.quantize(job.engine, path, None, HIGHEST_TYPE, copy, pins=dict.fromkeys(reference.wide_tensors, "BF16"))
        yield copy


def _gains_from_copy(machine: Machine | None, file_bytes: int, tokens: int) -> bool:
    """Weights in the host's memory are multiplied, or fetched by a GPU, almost twice as fast at 8 bits."""
    return tokens >= _FEWEST_TOKENS_FOR_COPY and file_bytes > (machine.gpu_room_bytes if machine else 0)


def _gains_from_blas(job: Job) -> bool:
    """Say whether the engine has BLAS but no kernels for this CPU, as the packaged one does. Experts never use BLAS."""
    engine, tensors = job.engine, job.result("reference", FileResult).tensor_types
    return (
        engine.uses_blas and "AVX2" in engine.info.missing_cpu_features and not any("_exps" in name for name in tensors)
    )


def _cache_for(machine: Machine, file_bytes: int) -> int:
    """Return the tokens of the writer's KV cache, which grows with what its weights leave free of the GPUs."""
    room_bytes = machine.gpu_room_bytes
    if 0 < room_bytes < file_bytes / 4:  # Each step then fetches most weights from the host, so steps must be few.
        return 2 * generate.USUAL_CACHED_TOKENS
    return max(generate.USUAL_CACHED_TOKENS, int((room_bytes - file_bytes) / _CACHED_TOKEN_BYTES))
