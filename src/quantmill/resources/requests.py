"""The cores, memory, time and GPUs that a job asks for, on a workstation or on a cluster."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from quantmill.jobs.costs import cost
from quantmill.records.jobs import Spec
from quantmill.resources.workloads import Workloads
from quantmill.system import devices, slurm

BENCHMARKS = ("speed", "timing")
_WHOLE_MODEL = (
    "corpus",
    "imatrix",
    "reference_scores",
    "divergence",
    "task",
    "solve",
    "long_context",
    "chat",
    "reload",
)
_BLOCK_AT_A_TIME = ("parity", "calibrate", "tuned", "sensitivity", "checkpoint", "fold")
GPU_STEPS = (*BENCHMARKS, *_WHOLE_MODEL, *_BLOCK_AT_A_TIME)
_ONE_CORE = ("convert", "existing")

_MEMORY_MARGIN = 1.3
_SNAKEMAKE_BYTES = 300_000_000  # of the two processes that start a job on a node
_CUDA_BYTES = 2 * 10**9  # of the host's memory, assumed
_TIME_MARGIN, _SPARE_MINUTES = 3, 10
_GPU_MARGIN, _GPU_BUFFER_BYTES = 1.1, 3 * 10**9
_USUAL_GPU_MB, _USUAL_NODE_GPUS = 40_000, 8
_MOST_CORES, _CORES_PER_GPU, _PARAMETERS_PER_CORE = 32, 8, 250_000_000


@dataclass(frozen=True)
class Request:
    threads: int
    resources: dict[str, int | str | None]


def _uses_gpu(spec: Spec) -> bool:
    if spec.step == "corpus":
        sources = spec.settings["corpus"]["sources"]
        return "carried" not in spec.settings and any(source.get("builtin") == "generated" for source in sources)
    return spec.step in GPU_STEPS or bool(spec.settings.get("gpu"))


def _gpu_count(workloads: Workloads, spec: Spec, gpu_bytes: int, growth: int = 1) -> int:
    """Enough to hold the model that the job runs."""
    if spec.step not in (*BENCHMARKS, *_WHOLE_MODEL):
        return 1
    work = workloads.of(spec, 1, gpu=True)
    held_bytes = 2 * work.bulk.parameters if work.in_transformers else work.file_bytes
    return math.ceil(growth * _GPU_MARGIN * held_bytes / max(gpu_bytes - _GPU_BUFFER_BYTES, gpu_bytes / 2))


def memory_bytes(workloads: Workloads, spec: Spec, cores: int, *, gpu: bool) -> int:
    return int(_MEMORY_MARGIN * cost(spec.step, workloads.of(spec, cores, gpu=gpu)).memory_bytes) + gpu * _CUDA_BYTES


@dataclass
class Workstation:
    """With several GPUs, a job takes those that it needs and their share of the cores. Otherwise it runs alone."""

    workloads: Workloads
    cores: int
    gpus: int
    gpu_bytes: int = field(default_factory=lambda: devices.gpu_bytes() or _USUAL_GPU_MB * 10**6)

    def request(self, spec: Spec, _attempt: int = 1) -> Request:
        serial = spec.step in _ONE_CORE or (spec.step == "corpus" and not _uses_gpu(spec))
        threads, gpus = 1 if serial else self.cores, 0
        if self.gpus and _uses_gpu(spec):
            needed = _gpu_count(self.workloads, spec, self.gpu_bytes)
            gpus = self.gpus if spec.step in BENCHMARKS else min(needed, self.gpus)
            threads = max(self.cores * gpus // self.gpus, 1)
        needed_bytes = memory_bytes(self.workloads, spec, threads, gpu=bool(gpus))
        return Request(threads, {"mem_mb": math.ceil(needed_bytes / 1e6), "gpu": gpus})


@dataclass
class Cluster:
    workloads: Workloads
    profile: Mapping[str, Any]  # its default resources
    nodes: list[slurm.Node] | None

    def place(self, spec: Spec) -> tuple[bool, str | None]:
        """Whether it is for a GPU node, and of which type."""
        kind = spec.key["variant"].partition("@")[2] if spec.step in BENCHMARKS else spec.settings.get("gpu_type")
        return _uses_gpu(spec), kind or None

    def partition(self, gpu: bool) -> str | None:
        name = (gpu and self.profile.get("gpu_partition")) or self.profile.get("slurm_partition")
        return str(name) if name else None

    def most_gpus(self, kind: str | None = None) -> int:
        if self.nodes is None:
            return _USUAL_NODE_GPUS
        found = slurm.select(self.nodes, self.partition(True), kind)
        return max(node.gpus[kind] if kind else sum(node.gpus.values()) for node in found)

    def request(self, spec: Spec, attempt: int = 1) -> Request:
        (wants_gpu, kind), growth = self.place(spec), 2 ** (attempt - 1)
        gpu_bytes = int(self.profile.get("gpu_memory_mb", _USUAL_GPU_MB)) * 10**6
        gpus = min(_gpu_count(self.workloads, spec, gpu_bytes, growth), self.most_gpus(kind)) if wants_gpu else 0
        parameters = self.workloads.of(spec, 1, gpu=False).bulk.parameters if spec.step != "build" else math.inf
        threads = int(min(max(parameters / _PARAMETERS_PER_CORE, 2), _CORES_PER_GPU * gpus or _MOST_CORES))
        threads = 1 if spec.step in _ONE_CORE else threads

        node = None
        if self.nodes is not None:
            found = slurm.select(self.nodes, self.partition(wants_gpu), kind)
            node = max((node for node in found if sum(node.gpus.values()) >= gpus), key=lambda node: node.memory_mb)
            threads = min(threads, node.cores)
        needed_bytes = memory_bytes(self.workloads, spec, threads, gpu=bool(gpus)) + _SNAKEMAKE_BYTES
        seconds = cost(spec.step, self.workloads.of(spec, threads, gpu=bool(gpus))).seconds
        memory_mb = growth * math.ceil(needed_bytes / 2**20)  # SLURM's megabytes
        minutes = growth * math.ceil(_SPARE_MINUTES + _TIME_MARGIN * seconds / 60)
        alone = f"--exclusive {self.profile.get('slurm_extra', '')}".strip()
        return Request(
            threads,
            {
                "mem_mb": min(memory_mb, node.memory_mb) if node else memory_mb,
                "runtime": min(minutes, node.minutes) if node and node.minutes else minutes,
                "gpu": gpus,
                "gpu_model": kind,
                "slurm_partition": self.partition(wants_gpu),
                "slurm_extra": alone if spec.step in BENCHMARKS else self.profile.get("slurm_extra"),
                "nodes": 1,
                "tasks": 0 if gpus else 1,  # the plugin would otherwise start the job once for each GPU
                "turn": 1,  # of which a node has one, so the jobs of a group run one after another
            },
        )
