"""Each job kind estimates its disk, memory and time in these terms. docs/benchmarks.md compares them with a run."""

from dataclasses import dataclass
from typing import NamedTuple

from quantmill.config.methods import GGUF
from quantmill.jobs.backend import Runner, runner_for
from quantmill.model.shapes import ModelShapes
from quantmill.records.jobs import Spec
from quantmill.records.outline import Outline
from quantmill.records.vllm import LOAD, VLLM, LoadResult
from quantmill.system.machine import Machine

PYTHON_BYTES, TORCH_BYTES = 200_000_000, 900_000_000
LIBRARY_BYTES = 450_000_000  # A job takes this much if it imports torch or a tokenizer but runs no model with them.
CORE_FLOPS = 6e10  # llama.cpp and torch reach this rate on a prompt.
_PACKAGED_ENGINE_SLOWDOWN = 1.5
_CORE_WEIGHTS_PER_SECOND = 2e7  # llama-quantize has this rate with an importance matrix.
_DISK_BYTES_PER_SECOND = 3e8  # Files are read, written and hashed at this rate.
_PAGING_BYTES_PER_SECOND, _PCIE_BYTES_PER_SECOND = 1e9, 2e10  # These rates are assumed.
_PAGEABLE_BYTES_PER_SECOND = 1e10  # torch is assumed to copy from memory that is not pinned at this rate.
# benchmarks/experts.py counts the bytes of a GPU's memory that are touched for each weight, and the launches.
_TURN_BYTES = 60  # This is for a paged expert's turn on one batch, with its launches.
_BATCH_TOKENS = 512


class Cost(NamedTuple):
    disk_bytes: int
    memory_bytes: int
    seconds: float
    scratch_bytes: int = 0  # The job takes this much more disk while it runs.
    paged_bytes: int = 0  # This part of its memory is experts that stay on the host while a GPU computes.


def as_limit(size_bytes: int) -> str:
    """Write a size as `max_memory` takes it, rounded up so that it is enough."""
    return f"{-(-size_bytes // 10**8) / 10:.1f} GB"


def trivial(_work: "Workload") -> Cost:
    """Return the cost of a job that only reads a few small files."""
    return Cost(0, PYTHON_BYTES, 1)


class ParameterCounts(NamedTuple):
    """These counts of a model's weights decide the cost of most jobs."""

    parameters: int
    active: float  # One token passes through this many.
    hidden: int
    vocabulary: int
    outer: int  # This many lie outside the blocks.
    block: int  # The largest block has this many.
    largest: int  # The largest tensor has this many.


def parameter_counts(outline: Outline | None, parameters: int, shapes: ModelShapes) -> ParameterCounts:
    tensors = outline.tensors if outline else []
    usual = {"expert_used_count": 1, "expert_count": 1, "embedding_length": 4096, "vocab_size": 150_000}
    used, experts, hidden, vocabulary = (outline.number(k, 0, n) if outline else n for k, n in usual.items())
    active = parameters - sum(t.elements for t in tensors if "_exps" in t.name) * (1 - used / experts)
    outer, block = shapes.outer.parameters, max(block.parameters for block in shapes.blocks)
    largest = max((tensor.elements for tensor in tensors), default=outer)
    return ParameterCounts(parameters, active, hidden, vocabulary, outer, block, largest)


@dataclass
class Workload:
    """This is how much one job has to do, and what it has to do it with."""

    spec: Spec
    cores: int
    machine: Machine  # It has no GPUs if the job uses none.
    native: bool  # The engine is built for the machine.
    counts: ParameterCounts
    shapes: ModelShapes
    limit_bytes: int | None = None  # This is the `max_memory` that binds the job.
    file_bytes: int = 0  # This is the size of the file that the job makes, or else runs.
    source_bytes: int = 0  # This is the size of the weights that a walk reads.
    tokens: int = 0  # This is the size of the corpus that the job makes, or else reads.
    length: int = 0  # Each window of that corpus has this many tokens.

    @property
    def gpu(self) -> bool:
        return bool(self.machine.gpu_bytes)

    @property
    def room_bytes(self) -> int:
        """Return the memory of the device that a job computes on with torch."""
        return self.machine.gpu_bytes[0] if self.gpu else self.machine.ram_bytes

    @property
    def is_for_vllm(self) -> bool:
        """Say whether the job gives its file to vLLM. Until the load check has run, it is taken to succeed."""
        load = self.spec.parents.get(LOAD)
        if not load:
            return False
        found = load.find(LoadResult)
        return found is None or found.status == "loaded"

    @property
    def backend(self) -> Runner:
        file = self.spec.parents.get("file") or self.spec.parents.get("reference")
        own = VLLM if self.is_for_vllm else file.kind.format if file else None
        return runner_for(self.spec.kind.runs or own or GGUF)

    @property
    def token_seconds(self) -> float:
        return 2 * self.counts.active / (self.machine.gpu_flops if self.gpu else CORE_FLOPS * self.cores)

    def running_seconds(self, tokens: float, *, passes: float | None = None) -> float:
        """Estimate the time to load the file and read this many tokens, by default in the batches of a prompt."""
        reading_seconds = self.backend.reading_seconds(self, tokens, passes or max(1, tokens / _BATCH_TOKENS))
        slowdown = 1 if self.native or self.gpu else _PACKAGED_ENGINE_SLOWDOWN
        return 2 + reading_seconds + tokens * self.token_seconds * slowdown

    def fetching_seconds(self, size_bytes: int, tokens: float, passes: float) -> float:
        """Estimate the time to load weights, and to fetch them for each pass from wherever they found room."""
        on_gpus = min(size_bytes, self.machine.gpu_room_bytes)
        on_disk = max(size_bytes - on_gpus - self.machine.ram_bytes, 0)
        pass_seconds = on_gpus / self.machine.gpu_bytes_per_second + self.paging_seconds(on_disk)
        if self.gpu:
            pass_seconds += (size_bytes - on_gpus) / _PCIE_BYTES_PER_SECOND
        touched = min(1, tokens / passes * self.counts.active / self.counts.parameters)  # Few tokens use few experts.
        return self.paging_seconds(size_bytes) + passes * touched * pass_seconds

    @property
    def turn_seconds(self) -> float:
        """Estimate the time for every expert of the model to come from the host and take its turn on a batch."""
        weights = sum(block.experts for block in self.shapes.blocks)
        return weights * (2 / _PAGEABLE_BYTES_PER_SECOND + _TURN_BYTES / self.machine.gpu_bytes_per_second)

    def solving_seconds(self, touched_bytes: float, launch_seconds: float) -> float:
        """Estimate a GPU's time for work on every weight, given what each takes of its memory and of the host."""
        return self.counts.parameters * (touched_bytes / self.machine.gpu_bytes_per_second + launch_seconds)

    @staticmethod
    def paging_seconds(size_bytes: float) -> float:
        return size_bytes / _PAGING_BYTES_PER_SECOND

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

    def bounded(self, memory_bytes: int) -> int:
        """Hold a mere guess to `max_memory`. The job then reads the true shapes, and keeps the limit or refuses it."""
        return min(memory_bytes, self.limit_bytes) if self.limit_bytes and self.shapes.guessed else memory_bytes
