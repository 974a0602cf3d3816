"""Each job kind estimates its disk, memory and time in these terms. docs/benchmarks.md compares them with a run."""

from dataclasses import dataclass
from typing import NamedTuple

from quantmill import registry
from quantmill.records.jobs import Spec
from quantmill.records.outline import Outline, Tensor
from quantmill.registry.method import GGUF

PYTHON_BYTES, TORCH_BYTES = 200_000_000, 900_000_000
LIBRARY_BYTES = 450_000_000  # A job takes this much if it imports torch or a tokenizer but runs no model with them.
CORE_FLOPS, _GPU_FLOPS = 6e10, 2e13  # llama.cpp and torch reach these rates on a prompt.
_PACKAGED_ENGINE_SLOWDOWN = 1.5
_CORE_WEIGHTS_PER_SECOND = 2e7  # llama-quantize has this rate with an importance matrix.
_DISK_BYTES_PER_SECOND = 3e8  # Files are read, written and hashed at this rate.
_BATCH_TOKENS = 512
_POOLED_ELEMENTS = 2**28


class Cost(NamedTuple):
    disk_bytes: int
    memory_bytes: int
    seconds: float
    scratch_bytes: int = 0  # The job takes this much more disk while it runs.


def trivial(_work: "Workload") -> Cost:
    """Return the cost of a job that only reads a few small files."""
    return Cost(0, PYTHON_BYTES, 1)


class ParameterCounts(NamedTuple):
    """These counts of a model's weights are all that the cost of a job depends on."""

    parameters: int
    active: float  # One token passes through this many.
    hidden: int
    vocabulary: int
    outer: int  # This many lie outside the blocks.
    block: int
    largest: int  # The largest tensor has this many.
    hessians: list[int]  # These are the numbers of entries in each block's Hessians.


def parameter_counts(outline: Outline | None, parameters: int) -> ParameterCounts:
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


@dataclass
class Workload:
    """This is how much one job has to do, and what it has to do it with."""

    spec: Spec
    cores: int
    gpu: bool
    native: bool  # The engine is built for the machine.
    counts: ParameterCounts
    file_bytes: int = 0  # This is the size of the file that the job makes, or else runs.
    tokens: int = 0  # This is the size of the corpus that the job makes, or else reads.

    @property
    def backend(self) -> registry.Backend:
        file = self.spec.parents.get("file")
        return registry.backend_for(self.spec.kind.runs or (file.kind.format if file else GGUF))

    @property
    def token_seconds(self) -> float:
        return 2 * self.counts.active / (_GPU_FLOPS if self.gpu else CORE_FLOPS * self.cores)

    def running_seconds(self, tokens: float) -> float:
        """Estimate the time to load the file and read this many tokens of prompt."""
        return 2 + tokens * self.token_seconds * (1 if self.native or self.gpu else _PACKAGED_ENGINE_SLOWDOWN)

    @property
    def copying_seconds(self) -> float:
        return self.file_bytes / _DISK_BYTES_PER_SECOND

    @property
    def rounding_seconds(self) -> float:
        """Estimate the time that llama-quantize takes to round the model."""
        return self.counts.parameters / _CORE_WEIGHTS_PER_SECOND / self.cores

    @property
    def logit_bytes(self) -> int:
        """Return the size of one batch's logits in float32."""
        return 4 * _BATCH_TOKENS * self.counts.vocabulary

    @property
    def loaded_bytes(self) -> int:
        """Estimate the memory of a job that runs the file and reads its logits."""
        return self.backend.memory_bytes(self) + PYTHON_BYTES + 3 * self.logit_bytes

    @property
    def walk_bytes(self) -> int:
        """Estimate the memory of a job that runs the model one block at a time and gathers Hessians."""
        counts = self.counts
        return TORCH_BYTES + max(6 * (counts.outer + counts.block), 8 * counts.block + 12 * max(counts.hessians))

    @property
    def walk_scratch_bytes(self) -> int:
        """Estimate the disk that a walk forwards and back takes for its activations."""
        hessians = self.counts.hessians
        return 2 * self.tokens * self.counts.hidden * (2 + len(hessians) // 4) + sum(hessians) // 2


def _hessian_entries(tensor: Tensor) -> int:
    """Count the entries of a tensor's output Hessian, and of its input Hessian unless another tensor owns that."""
    if not tensor.is_matrix:
        return 0
    columns, rows, matrices = [*tensor.shape, 1][:3]
    if "ffn_gate" in tensor.name or "ffn_up" in tensor.name:
        return ("ffn_gate" in tensor.name) * columns**2 * (1 if matrices * columns**2 > _POOLED_ELEMENTS else matrices)
    return rows**2 + matrices * columns**2 * (".attn_k." not in tensor.name and ".attn_v." not in tensor.name)
