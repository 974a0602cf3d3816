"""The disk, memory and time of one job, from the shape of its model. docs/benchmarks.md compares them with a run."""

from dataclasses import dataclass
from typing import NamedTuple

from quantmill.records.accuracy import PROGRAM_MEMORY_BYTES
from quantmill.records.outline import Outline, Tensor

_CORE_FLOPS, _GPU_FLOPS = 6e10, 2e13  # that llama.cpp and torch reach on a prompt
_DEFAULT_ENGINE_SLOWDOWN = 1.5
_CORE_WEIGHTS_PER_SECOND = 2e7  # of llama-quantize with an importance matrix
_DISK_BYTES_PER_SECOND = 3e8  # read, written and hashed
_PYTHON_BYTES, _TORCH_BYTES = 200_000_000, 900_000_000
_LIBRARY_BYTES = 450_000_000  # of a step that imports torch or a tokenizer, and runs no model of transformers
_BATCH_TOKENS = 512
_SKETCH_BYTES = 4100
_POOLED_ELEMENTS = 2**28


class Cost(NamedTuple):
    disk_bytes: int = 0
    memory_bytes: int = _PYTHON_BYTES
    seconds: float = 1
    scratch_bytes: int = 0  # on disk, while it runs


class ParameterCounts(NamedTuple):
    """A model's counts of weights."""

    parameters: int
    active: float  # for one token
    hidden: int
    vocabulary: int
    outer: int  # outside the blocks
    block: int
    largest: int  # tensor
    hessians: list[int]  # the entries of each block's


def bulk(outline: Outline | None, parameters: int) -> ParameterCounts:
    tensors = outline.tensors if outline else []
    usual = {"expert_used_count": 1, "expert_count": 1, "embedding_length": 4096, "vocab_size": 150_000}
    used, experts, hidden, vocabulary = (outline.number(k, 0, n) if outline else n for k, n in usual.items())
    active = parameters - sum(t.elements for t in tensors if "_exps" in t.name) * (1 - used / experts)
    blocks: dict[int | None, list[Tensor]] = {}
    for tensor in tensors:
        blocks.setdefault(tensor.layer, []).append(tensor)
    outer = sum(tensor.elements for tensor in blocks.pop(None, [])) or parameters // 8
    block = max((sum(t.elements for t in some) for some in blocks.values()), default=parameters // 32)
    largest = max((tensor.elements for tensor in tensors), default=outer)
    hessians = [sum(map(_hessian_entries, some)) for some in blocks.values()] or [parameters // 24] * 32
    return ParameterCounts(parameters, active, hidden, vocabulary, outer, block, largest, hessians)


_NO_MODEL = bulk(None, 0)


@dataclass
class Workload:
    cores: int
    gpu: bool
    native: bool  # the engine is built for the machine
    ready: bool = False  # and is there already
    bulk: ParameterCounts = _NO_MODEL
    file_bytes: int = 0  # that the job makes, or else runs
    tokens: int = 0
    in_transformers: bool = False  # it runs the whole model there


def cost(step: str, work: Workload) -> Cost:
    if step == "build":  # a compiler for each core; CUDA's kernels are assumed to take ten times as long
        return Cost(
            1_500_000_000, work.cores * (3 if work.gpu else 1) * 10**9, (6500 if work.gpu else 650) / work.cores
        )
    if step == "engine":
        return Cost() if work.ready else Cost(1_500_000_000, 10**9, 650 / work.cores if work.native else 20)
    if step in ("weights", "download"):
        return Cost(work.file_bytes, _TORCH_BYTES, 5)
    parameters, active, hidden, vocabulary, outer, block, largest, hessians = work.bulk
    token_seconds = 2 * active / (_GPU_FLOPS if work.gpu else _CORE_FLOPS * work.cores)
    running = 2 + work.tokens * token_seconds * (1 if work.native or work.gpu else _DEFAULT_ENGINE_SLOWDOWN)
    loaded_bytes = work.file_bytes + _PYTHON_BYTES + 12 * _BATCH_TOKENS * vocabulary
    if work.in_transformers:
        loaded_bytes += _TORCH_BYTES + (2 if work.gpu else 4) * parameters
    scoring_bytes = loaded_bytes + 6 * _BATCH_TOKENS * vocabulary  # in two lanes
    copying, rounding = (
        work.file_bytes / _DISK_BYTES_PER_SECOND,
        parameters / _CORE_WEIGHTS_PER_SECOND / work.cores,
    )
    walk_bytes = _TORCH_BYTES + max(6 * (outer + block), 8 * block + 12 * max(hessians))
    scratch_bytes = 2 * work.tokens * hidden * (2 + len(hessians) // 4) + sum(hessians) // 2
    return {
        "convert": Cost(work.file_bytes, _LIBRARY_BYTES + 8 * largest, 8 + 2 * copying),
        "parity": Cost(
            0, _TORCH_BYTES + 5 * (outer + block), 10 + 2 * copying + 512 * active / _CORE_FLOPS / work.cores
        ),
        "unpack": Cost(2 * parameters, _TORCH_BYTES + 6 * parameters, 20 + 10 * copying),
        "corpus": Cost(8 * work.tokens, _TORCH_BYTES + work.file_bytes if work.tokens else _LIBRARY_BYTES, 5 + running),
        "imatrix": Cost(parameters // 500, loaded_bytes, running),
        "stock": Cost(work.file_bytes, _LIBRARY_BYTES + 7 * largest, 2 + copying + rounding),
        "calibrate": Cost(
            sum(hessians),
            walk_bytes,
            20 + 1.2 * work.tokens * token_seconds + rounding * (0.5 if work.gpu else 8),
            scratch_bytes,
        ),
        "tuned": Cost(
            work.file_bytes,
            _PYTHON_BYTES + _LIBRARY_BYTES + 6 * max(hessians),
            4 + copying + rounding * (0.3 if work.gpu else 2),
        ),
        "sensitivity": Cost(0, walk_bytes, 20 + 2 * work.tokens * token_seconds + 2 * rounding, 4 * scratch_bytes),
        "checkpoint": Cost(
            work.file_bytes,
            walk_bytes,
            10 + work.tokens * token_seconds + copying + rounding * (0.3 if work.gpu else 2),
            4 * work.tokens * hidden,
        ),
        "existing": Cost(0, work.file_bytes + _PYTHON_BYTES, 2 + 3 * copying),
        "reload": Cost(0, loaded_bytes, 8 + 2 * copying),
        "fold": Cost(work.file_bytes, walk_bytes, 20 + work.tokens * token_seconds + 5 * copying, work.file_bytes),
        "timing": Cost(0, loaded_bytes, 5 + 2 * running),
        "reference_scores": Cost(work.tokens * min(_SKETCH_BYTES, vocabulary // 5), scoring_bytes, 1.5 * running),
        "divergence": Cost(0, scoring_bytes, 1.2 * running),
        "speed": Cost(0, work.file_bytes + _PYTHON_BYTES, running),
        "task_data": Cost(0, _TORCH_BYTES, 10),
        "task": Cost(0, _PYTHON_BYTES + loaded_bytes, 5 + running),
        "solve": Cost(0, _PYTHON_BYTES + loaded_bytes, 5 + running),
        "long_context": Cost(0, loaded_bytes, 3 * running),
        "execute": Cost(0, _PYTHON_BYTES + PROGRAM_MEMORY_BYTES),
        "chat": Cost(0, _PYTHON_BYTES + _LIBRARY_BYTES + work.file_bytes, 3 + running),
    }.get(step, Cost())


def _hessian_entries(tensor: Tensor) -> int:
    """Of its inputs, unless another tensor has the same ones, and of its outputs."""
    if not tensor.is_matrix:
        return 0
    columns, rows, matrices = [*tensor.shape, 1][:3]
    if "ffn_gate" in tensor.name or "ffn_up" in tensor.name:
        return ("ffn_gate" in tensor.name) * columns**2 * (1 if matrices * columns**2 > _POOLED_ELEMENTS else matrices)
    return rows**2 + matrices * columns**2 * (".attn_k." not in tensor.name and ".attn_v." not in tensor.name)
